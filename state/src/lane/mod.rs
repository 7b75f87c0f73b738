//! The whole durable state of one lane, and the fold that builds it.

mod checkpoint;

use std::iter::once;
use std::sync::Arc;

use millrace_model::{Offset, PartitionId, ProducerId};

use crate::clock::{Clock, PeerClocks, Reading};
use crate::compaction::Compactions;
use crate::entry::{Change, Entry, Records};
use crate::error::Error;
use crate::footprint::{Footprint, Kind};
use crate::groups::Groups;
use crate::held::{HeldChange, HeldRecords};
use crate::kafka_groups;
use crate::locks::Locks;
use crate::offsets::{Commit, OffsetChange, Offsets};
use crate::partitions::{PARTITION_BYTES, PartitionChange, Partitions};
use crate::producers::{Decision, Producer, Producers, Verdict, Write};
use crate::queues::Queues;
use crate::streams::{PlacedEvent, Streams};
use crate::transactions::{
    AppendedBatch, Coordinator, OpenTransaction, ParticipantStep, Participants, Visibility,
};

/// See [`LaneState::exceeds_piece`].
const PIECE_ROWS_MAX: usize = 512;

/// The state of a lane after some prefix of its log.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct LaneState {
    time_ms: i64,
    clock: Option<Arc<Clock>>,
    partition_change_sequence: u64,
    partitions: Partitions,
    compactions: Compactions,
    producers: Producers,
    offsets: Offsets,
    kafka_groups: kafka_groups::Records,
    groups: Groups,
    /// How many names `offsets`, `kafka_groups` and `groups` have between them.
    group_count: usize,
    queues: Queues,
    transactions: Coordinator,
    participants: Participants,
    held: HeldRecords,
    streams: Streams,
    locks: Locks,
}

/// Where an applied record batch lies in its partition.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Appended {
    pub partition: PartitionId,
    pub last_offset: Offset,
    /// The bytes ever appended to the partition, this batch included.
    pub end_bytes: u64,
    /// Whether the partition's keys are indexed.
    pub is_indexed: bool,
}

impl LaneState {
    /// The time of the latest entry. It never falls.
    pub fn time_ms(&self) -> i64 {
        self.time_ms
    }

    /// `None` until every node speaks protocol 3.
    pub fn clock(&self) -> Option<&Clock> {
        self.clock.as_deref()
    }

    pub fn partitions(&self) -> &Partitions {
        &self.partitions
    }

    pub fn compactions(&self) -> &Compactions {
        &self.compactions
    }

    /// The sequence of the last topic change that reached this lane.
    pub fn partition_change_sequence(&self) -> u64 {
        self.partition_change_sequence
    }

    /// Lets a repair make up for lost entries. Everything else must use [`Self::apply`].
    pub fn repair_partitions(&mut self) -> &mut Partitions {
        &mut self.partitions
    }

    /// Tells the lane of a stamp that a repair found. If the lane's clock was lost, it gets a new
    /// one with no downtime, so that its stamps are not read as times since 1970.
    pub fn repair_time(&mut self, stamp_ms: i64, had_clock: bool) {
        self.time_ms = self.time_ms.max(stamp_ms);
        if had_clock && stamp_ms > 0 && self.clock.is_none() {
            let reading = Reading {
                lane_ms: stamp_ms,
                wall_ms: stamp_ms,
                // No clock was read, so this must not count as a reading.
                peers: PeerClocks::Behind,
            };
            self.clock = Some(Arc::new(Clock::begin(0, reading)));
        }
    }

    pub fn producers(&self) -> &Producers {
        &self.producers
    }

    /// The Wire v2 groups.
    pub fn groups(&self) -> &Groups {
        &self.groups
    }

    pub fn queues(&self) -> &Queues {
        &self.queues
    }

    /// The timers and half messages.
    pub fn held(&self) -> &HeldRecords {
        &self.held
    }

    pub fn offsets(&self) -> &Offsets {
        &self.offsets
    }

    pub fn locks(&self) -> &Locks {
        &self.locks
    }

    pub fn kafka_groups(&self) -> &kafka_groups::Records {
        &self.kafka_groups
    }

    /// The transactional ids that this lane coordinates.
    pub fn transactions(&self) -> &Coordinator {
        &self.transactions
    }

    /// The transactions that touch this lane.
    pub fn participants(&self) -> &Participants {
        &self.participants
    }

    /// How a read-committed consumer must treat an applied batch.
    pub fn visibility(&self, records: &Records<'_>) -> Visibility {
        match (records.producer, records.producer.transaction()) {
            (
                Producer::Marker {
                    decision,
                    first_offset,
                    ..
                },
                _,
            ) => Visibility::Marker {
                decision,
                first_offset,
            },
            (_, Some(producer)) => {
                self.visibility_of(records.partition, producer, records.base_offset)
            }
            (_, None) => Visibility::Visible,
        }
    }

    /// The same, of a record that `producer` wrote in a transaction.
    pub fn visibility_of(
        &self,
        partition: PartitionId,
        producer: ProducerId,
        offset: Offset,
    ) -> Visibility {
        self.participants.visibility(partition, producer, offset)
    }

    pub fn streams(&self) -> &Streams {
        &self.streams
    }

    /// As [`Self::salvage`].
    pub fn repair_streams(&mut self) -> &mut Streams {
        &mut self.streams
    }

    /// The events that have taken effect. Whoever applies entries must take them after each.
    pub fn take_final_events(&mut self) -> Vec<PlacedEvent> {
        self.streams.take_final()
    }

    /// Checks a batch of `count` records against its transaction and its producer's sequence
    /// numbers.
    pub fn check_append(
        &self,
        partition: PartitionId,
        producer: &Producer<&str>,
        count: u32,
    ) -> Result<Verdict, Error> {
        let state = self.partitions.get(partition)?;
        if let Some(verdict) = self.participants.check_append(partition, producer, count)? {
            return Ok(verdict);
        }
        match producer.batch_sequence() {
            Some(batch_sequence) => self.producers.check(
                partition,
                state,
                batch_sequence,
                count,
                self.offsets.has_retired_before(partition),
            ),
            None => Ok(Verdict::Append { duplicates: 0 }),
        }
    }

    /// About the memory that it takes, if it shares none with a clone.
    pub fn footprint(&self) -> Footprint {
        let mut footprint = Footprint::default();
        footprint[Kind::Topics] =
            self.partitions.count() * PARTITION_BYTES + self.compactions.bytes();
        footprint[Kind::Producers] = self.producers.bytes();
        footprint[Kind::Commits] = self.offsets.bytes();
        footprint[Kind::Groups] =
            self.groups.bytes() + self.kafka_groups.bytes() + self.locks.bytes();
        self.queues.count_bytes(&mut footprint);
        self.transactions.count_bytes(&mut footprint);
        self.participants.count_bytes(&mut footprint);
        self.held.count_bytes(&mut footprint);
        self.streams.count_bytes(&mut footprint);
        footprint
    }

    /// Drops it, a little for each step.
    pub fn dismantle(self) -> impl Iterator<Item = ()> {
        (self.partitions.by_id.dismantle())
            .chain(self.compactions.by_partition.dismantle())
            .chain(self.producers.dismantle())
            .chain(self.queues.dismantle())
            .chain(self.offsets.dismantle())
            .chain(self.locks.dismantle())
            .chain(self.transactions.dismantle())
            .chain(once(self.kafka_groups).map(drop))
            .chain(once(self.groups).map(drop))
            .chain(once(self.participants).map(drop))
            .chain(once(self.held).map(drop))
            .chain(once(self.streams).map(drop))
    }

    /// Whether these partitions have more producers, queues, leases and half messages than one
    /// [`Change::PartitionPiece`] drops. That entry must then be repeated.
    pub fn exceeds_piece(&self, retired: &[PartitionId]) -> bool {
        let rows = retired.iter().flat_map(|&id| {
            (self.producers.of(id).map(drop))
                .chain(self.queues.rows_in(id))
                .chain(self.held.halves.of(id).map(drop))
        });
        rows.take(PIECE_ROWS_MAX + 1).count() > PIECE_ROWS_MAX
    }

    /// Whether [`Change::Upgrade`] has been applied.
    pub fn is_upgraded(&self) -> bool {
        self.producers.upgraded_after.is_some()
    }

    /// Whether `ExpireProducers { before_ms }` would forget anything.
    pub fn has_expired(&self, before_ms: i64) -> bool {
        self.producers.idle_since(before_ms, 1) > 0
            || self.held.halves.any_decided_before(before_ms)
    }

    /// Folds in the next entry, whose body has `body_bytes` bytes. The leader made the checks.
    pub fn apply(&mut self, entry: &Entry<'_>, body_bytes: usize) -> Option<Appended> {
        self.time_ms = self.time_ms.max(entry.time_ms);
        match &entry.change {
            Change::Records(records) => return self.append(records, body_bytes),
            Change::Held(change) => self.apply_held(change),
            Change::Clock(clock) => {
                self.clock = Some(clock.clone());
                self.held.timers.track_forgotten_recalls();
            }
            Change::PartitionChange(change) => self.change_partitions(change, true),
            Change::PartitionPiece(piece) => self.change_partitions(piece, false),
            Change::Trim(trims) => {
                for trim in trims {
                    self.partitions.trim(trim);
                    self.queues.trim(trim.partition, &self.partitions);
                }
                let is_upgraded = self.is_upgraded();
                let aborts = &mut self.participants.aborts;
                match is_upgraded {
                    true => {
                        aborts.prune_some(trims.iter().map(|it| it.partition), &self.partitions)
                    }
                    false => aborts.prune(&self.partitions),
                }
            }
            Change::Compact(changes) => self.compactions.apply(changes, &self.partitions),
            Change::Queue(change) => self.queues.apply(change, &self.partitions),
            Change::Coordinator { id, wall_ms, step } => {
                self.transactions.apply(id, step, *wall_ms)
            }
            Change::Participant { producer, step } => {
                let (time_ms, partitions) = (self.time_ms, &mut self.partitions);
                if let Some((open, decision)) = self
                    .participants
                    .apply(*producer, step, time_ms, partitions)
                {
                    self.store_offsets(&open, decision);
                }
                // Do this even if it is not open here: a repair may have lost only its enlistment.
                if let ParticipantStep::Close { decision, .. } = *step {
                    self.end_transaction(*producer, decision);
                }
            }
            Change::ExpireProducers { before_ms } => {
                self.held.halves.expire(*before_ms);
                self.producers.expire(*before_ms, &mut self.partitions);
            }
            Change::ForgetProducers { count } => {
                (self.producers).forget(*count as usize, &mut self.partitions);
            }
            Change::Upgrade => {
                (self.producers.upgraded_after).get_or_insert(self.partitions.id_max);
            }
            Change::Offsets { group, change } => self.change_offsets(group, change),
            Change::Group { group, state } => {
                self.change_groups(&[group], |own| own.groups.put(group, state.clone()))
            }
            Change::GroupMembers { group, change } => {
                self.change_groups(&[group], |own| own.groups.change_members(group, change))
            }
            Change::Locks {
                group,
                owner,
                partitions,
            } => self.locks.apply(group, *owner, partitions),
            Change::GroupFilter { group, filter } => self.groups.put_filter(group, filter.clone()),
            Change::ResetQueue { queue, offset } => {
                self.queues.reset(*queue, *offset, &self.partitions)
            }
            Change::DeleteGroup { group } => self.change_groups(&[group], |own| {
                own.groups.remove(group);
                own.offsets.delete_group(group);
                own.kafka_groups.remove(group);
            }),
            Change::Snapshot(snapshot) => {
                if self.partitions.get(snapshot.partition).is_ok() {
                    self.streams
                        .pass_snapshot(snapshot.partition, snapshot.number);
                }
            }
            Change::KafkaGroup { group, record } => {
                let is_new = !self.has_group(group);
                let dropped = self.kafka_groups.store(group, record, self.time_ms);
                let is_gone = dropped
                    .as_ref()
                    .is_some_and(|(_, name)| !self.has_group(name));
                self.group_count =
                    (self.group_count + usize::from(is_new)).saturating_sub(is_gone.into());
                if let Some((emptied_ms, group)) = dropped.filter(|_| self.is_upgraded()) {
                    self.offsets.note_use(&group, emptied_ms);
                }
            }
        }
        None
    }

    /// Commits or aborts the queue acks and the events of a producer's transaction.
    fn end_transaction(&mut self, producer: ProducerId, decision: Decision) {
        self.queues
            .end_transaction(producer, decision == Decision::Commit);
        self.streams
            .end_transaction(producer, decision == Decision::Commit);
    }

    fn append(&mut self, records: &Records<'_>, body_bytes: usize) -> Option<Appended> {
        let partition = records.partition;
        let state = self.partitions.by_id.get_mut(&partition)?;
        let (is_indexed, extent) = (state.indexed_from.is_some(), &mut state.extent);
        let last_delta = records.count.checked_sub(1)?;
        let last_offset = records.base_offset.checked_add(last_delta.into())?;
        extent.end = extent.end.max(last_offset.next());
        extent.end_bytes = extent.end_bytes.saturating_add(body_bytes as u64);
        let end_bytes = extent.end_bytes;
        if let Some(dead_lettering) = records.dead_letters {
            self.queues.dead_letter(dead_lettering);
        }

        if let Some(step) = records.held {
            self.held.step(
                partition,
                step,
                records.base_offset,
                records.count,
                self.time_ms,
            );
        }
        if let Some(batch_sequence) = records.producer.batch_sequence() {
            let write = Write {
                partition,
                batch_sequence,
                offset: records.base_offset,
                count: records.count,
            };
            self.producers
                .record(write, self.time_ms, &mut self.partitions);
        }
        if records.producer.transaction().is_some() {
            let batch = AppendedBatch {
                partition,
                producer: records.producer,
                base_offset: records.base_offset,
                count: records.count,
                bytes: body_bytes as u64,
            };
            self.participants.append(&batch, &mut self.partitions);
        }
        if let Some(event) = records.event {
            let offset = records.base_offset;
            self.streams.append(
                PlacedEvent {
                    partition,
                    offset,
                    event,
                },
                records.producer.transaction(),
            );
        }
        Some(Appended {
            is_indexed,
            partition,
            last_offset,
            end_bytes,
        })
    }

    fn apply_held(&mut self, change: &HeldChange<'_>) {
        self.held.apply(change, self.time_ms);
        if let HeldChange::Accept {
            partition,
            first_id,
            count,
            producer,
        } = *change
            && let Some(batch_sequence) = producer.batch_sequence()
        {
            let write = Write {
                partition,
                batch_sequence,
                offset: Offset(first_id),
                count,
            };
            self.producers
                .record(write, self.time_ms, &mut self.partitions);
        }
    }

    fn change_partitions(&mut self, change: &PartitionChange, is_last: bool) {
        if change.sequence <= self.partition_change_sequence {
            return;
        }
        self.partitions.change_partitions(change);
        if is_last {
            self.partition_change_sequence = change.sequence;
        }
        if change.retired.is_empty() {
            return;
        }
        if self.is_upgraded() {
            (self.participants.aborts).prune_some(change.retired.iter().copied(), &self.partitions);
        } else {
            self.participants.aborts.prune(&self.partitions);
        }
        if is_last {
            let readers = Vec::from_iter(
                self.groups
                    .reading(change.topic)
                    .map(|(name, _)| name.clone()),
            );
            self.change_groups(&readers, |own| {
                own.groups.change_partitions(change, own.time_ms)
            });
        }
        self.streams.retire(&change.retired);
        let committers = Vec::from_iter(self.offsets.groups_in_any(&change.retired));
        self.change_groups(&committers, |own| own.offsets.retire(&change.retired));
        let mut rows_left = if is_last { usize::MAX } else { PIECE_ROWS_MAX };
        for &partition in &change.retired {
            self.compactions.by_partition.remove(&partition);
            rows_left -= self.producers.retire(partition, rows_left);
            rows_left -= self.queues.retire(partition, rows_left);
            rows_left -= self.held.retire(partition, rows_left);
        }
    }
}

/// The count of groups, which several tables share.
impl LaneState {
    /// Whether a group of any protocol, or a commit, is stored under this name.
    pub fn has_group(&self, group: &str) -> bool {
        self.offsets.has_group(group)
            || self.kafka_groups.get(group).is_some()
            || self.groups.get(group).is_ok()
    }

    /// Takes one step in filing wide commits, which no reader can tell. False if there are none.
    pub fn file_commits(&mut self) -> bool {
        let group = self.offsets.unfiled_group().cloned();
        group
            .inspect(|group| self.offsets.file_some(group))
            .is_some()
    }

    /// How many names [`Self::has_group`] holds for.
    pub fn group_count(&self) -> usize {
        self.group_count
    }

    /// When the group last committed, or gained or lost a member. `None` if it is not stored.
    pub fn group_used_ms(&self, group: &str) -> Option<i64> {
        let commits = self.offsets.of_group(group).map(|commit| commit.time_ms);
        let wire = self.groups.get(group).map(|group| group.rebalanced_ms());
        (commits
            .chain(wire)
            .chain(self.kafka_groups.stored_ms(group)))
        .max()
    }

    /// [`Self::group_used_ms`] of every group. A group may come more than once.
    pub fn groups_used_ms(&self) -> impl Iterator<Item = (i64, &str)> {
        let kafka = self.kafka_groups.iter().map(|(name, _)| &**name);
        let names = (self.offsets.groups())
            .chain(self.groups.names())
            .chain(kafka);
        names.filter_map(|name| Some((self.group_used_ms(name)?, name)))
    }

    /// Makes a change that can add or remove only the groups with these names.
    fn change_groups<T>(
        &mut self,
        names: &[impl AsRef<str>],
        change: impl FnOnce(&mut Self) -> T,
    ) -> T {
        let count = |state: &Self| {
            names
                .iter()
                .filter(|name| state.has_group(name.as_ref()))
                .count()
        };
        let before = count(self);
        let result = change(self);
        self.group_count = (self.group_count + count(self)).saturating_sub(before);
        result
    }

    fn change_offsets(&mut self, group: &str, change: &OffsetChange) {
        self.change_groups(&[group], |own| {
            own.offsets.apply(group, change, own.time_ms)
        });
    }

    fn store_offsets(&mut self, open: &OpenTransaction, decision: Decision) {
        for (group, staged) in open.groups.iter().filter(|_| decision == Decision::Commit) {
            let mut commits = Vec::from_iter(staged.commits.values().cloned());
            // A Wire v2 offset never falls, even behind a commit that came after the last check.
            if staged.member.is_some() {
                let rises =
                    |it: &Commit| self.offsets.check_rising(group, std::slice::from_ref(it));
                commits.retain(|commit| rises(commit).is_ok());
            }
            self.change_offsets(group, &OffsetChange::Commit(commits));
        }
    }
}
