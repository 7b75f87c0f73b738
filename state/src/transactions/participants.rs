//! The transactions that are open on one lane, by producer, and what each has pending there.
//!
//! A transaction ends on a lane with a marker in each partition that it wrote to, and then one
//! [`ParticipantStep::Close`], which settles everything else.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use imbl::OrdMap;
use millrace_model::{LaneId, Offset, PartitionId, ProducerId};
use serde::{Deserialize, Serialize};

use super::aborted::{Abort, Aborts};
use super::types::{Participant, Transactor, Visibility, WriteCounts, check_limit};
use crate::codec::DecodeError;
use crate::error::{Error, TxnError};
use crate::footprint::{Footprint, Kind};
use crate::offsets::Commit;
use crate::partitions::Partitions;
use crate::producers::{Decision, Producer, Verdict};
use crate::reserve::Room;
use crate::table::Table;

/// The memory that a lane's open transactions may take.
const OPEN_BYTES_MAX: usize = 16 << 20;
/// What a transaction, a partition, a group or an offset takes beside its text.
const ROW_BYTES: usize = 256;
/// A transaction's id, and the first node of each of its maps. The lane's limit leaves them out.
const UNLISTED_BYTES: usize = 4 * ROW_BYTES;
/// What a transaction takes on a lane before it has anything pending there.
pub const OPENING_BYTES: usize = 2 * ROW_BYTES + UNLISTED_BYTES;
/// The most producers whose last closed transaction is remembered. For any other, a late enlistment
/// opens an empty transaction, which stays until the lane asks its coordinator.
const CLOSED_MAX: usize = 16_384;
/// The most runs of sequence numbers kept for one partition. A repeat of an older run is refused.
const RUNS_MAX: usize = 8;

/// Names a transaction to a participant.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Enlistment {
    pub who: Transactor,
    pub number: u64,
    pub coordinator: LaneId,
}

/// The Wire v2 group member that sent a transaction's offsets.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Member {
    pub topic: String,
    pub id: String,
    pub generation: u64,
}

/// An entry's change to one producer's transaction.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum ParticipantStep {
    Enlist(Enlistment, Vec<Participant>),
    Stage {
        group: Arc<str>,
        member: Option<Member>,
        commits: Vec<Commit>,
    },
    /// The member was checked for the last time.
    Seal,
    Close {
        epoch: i64,
        number: u64,
        decision: Decision,
        is_revoked: bool,
    },
}

/// A transaction's part of one partition.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
struct PartitionWrites {
    first_offset: Option<Offset>,
    last_offset: Offset,
    /// The partition's size before the first record.
    start_bytes: u64,
    /// Wire v2's sequence numbers, as runs from first to last.
    sequences: Vec<(u64, u64)>,
}

/// A transaction's offsets for one group.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Staged {
    /// Set if the member is checked again before a commit.
    pub member: Option<Member>,
    pub commits: BTreeMap<PartitionId, Commit>,
}

/// A transaction that is open on this lane.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct OpenTransaction {
    pub id: Arc<str>,
    pub epoch: i64,
    pub number: u64,
    pub coordinator: LaneId,
    pub since_ms: i64,
    pub groups: BTreeMap<Arc<str>, Staged>,
    pub is_sealed: bool,
    writes_by_partition: BTreeMap<PartitionId, PartitionWrites>,
    records: u64,
    bytes: usize,
}

impl OpenTransaction {
    /// What it takes in memory.
    pub fn bytes(&self) -> usize {
        self.bytes + UNLISTED_BYTES
    }

    /// Whether `participant` is enlisted already. The lane itself always is.
    pub fn has(&self, participant: &Participant) -> bool {
        match participant {
            Participant::Partition { id, .. } => self.writes_by_partition.contains_key(id),
            Participant::Group { name, .. } => self.groups.contains_key(name),
            Participant::Lane(_) => true,
        }
    }

    /// The partitions that it has joined, each with its first record's offset if it has one.
    pub fn partitions(&self) -> impl Iterator<Item = (PartitionId, Option<Offset>)> {
        (self.writes_by_partition.iter()).map(|(id, writes)| (*id, writes.first_offset))
    }

    /// The offset of its first record in a partition, until its marker is there.
    pub fn first_offset(&self, partition: PartitionId) -> Option<Offset> {
        self.writes_by_partition.get(&partition)?.first_offset
    }

    pub fn write_counts(&self) -> WriteCounts {
        let offsets = self.groups.values().map(|it| it.commits.len() as u64);
        WriteCounts {
            records: self.records,
            offsets: offsets.sum(),
        }
    }
}

/// A batch or a marker that a transaction has appended to a partition.
pub(crate) struct AppendedBatch<'a> {
    pub partition: PartitionId,
    pub producer: Producer<&'a str>,
    pub base_offset: Offset,
    pub count: u32,
    pub bytes: u64,
}

/// The last transaction of a producer that ended on this lane.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Closed {
    epoch: i64,
    number: u64,
    is_revoked: bool,
    write_counts: WriteCounts,
    time_ms: i64,
}

/// A lane's side of transactions: those open on it, each producer's last closed one, and aborts.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Participants {
    pub(super) open: OrdMap<ProducerId, Arc<OpenTransaction>>,
    open_bytes: usize,
    /// Each partition's first offsets of open transactions, with their producers.
    first_open_offsets: OrdMap<(PartitionId, Offset), ProducerId>,
    pub(super) closed: Table<ProducerId, Closed>,
    closed_by_age: Table<(i64, ProducerId), ()>,
    pub(crate) aborts: Aborts,
}

fn participant_bytes(participant: &Participant) -> usize {
    match participant {
        Participant::Group { name, .. } => ROW_BYTES + name.len(),
        _ => ROW_BYTES,
    }
}

fn commit_bytes(commit: &Commit) -> usize {
    ROW_BYTES + commit.metadata.len()
}

/// What these participants and offsets add to a transaction's memory.
pub fn pending_bytes(added: &[Participant], commits: &[Commit]) -> usize {
    (added.iter().map(participant_bytes))
        .chain(commits.iter().map(commit_bytes))
        .sum()
}

impl Participants {
    pub(crate) fn count_bytes(&self, footprint: &mut Footprint) {
        footprint[Kind::Transactions] += self.open_bytes + self.open.len() * UNLISTED_BYTES;
        footprint[Kind::History] +=
            self.closed.bytes() + self.closed_by_age.bytes() + self.aborts.bytes();
    }

    pub fn get(&self, producer: ProducerId) -> Option<&Arc<OpenTransaction>> {
        self.open.get(&producer)
    }

    /// In the order of their producers.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = (ProducerId, &Arc<OpenTransaction>)> {
        self.open.iter().map(|(producer, open)| (*producer, open))
    }

    pub fn aborts(&self) -> &Aborts {
        &self.aborts
    }

    /// The first offsets of the open transactions in a partition, in order, with their producers.
    pub fn first_open_offsets(
        &self,
        partition: PartitionId,
    ) -> impl Iterator<Item = (Offset, ProducerId)> {
        let found = self
            .first_open_offsets
            .range((partition, Offset::ZERO)..=(partition, Offset::MAX));
        found.map(|((_, offset), producer)| (*offset, *producer))
    }

    /// The transaction of `who`, if it takes changes here.
    pub fn check_open(&self, who: &Transactor) -> Result<&Arc<OpenTransaction>, Error> {
        let open = self.in_epoch(who.producer, who.epoch)?;
        Ok((open.id == who.id)
            .then_some(open)
            .ok_or(TxnError::NotEnlisted)?)
    }

    /// As [`Self::check_open`], for a caller that knows no transactional id.
    fn in_epoch(
        &self,
        producer: ProducerId,
        requested: i64,
    ) -> Result<&Arc<OpenTransaction>, Error> {
        let refusal = match (self.get(producer), self.closed.get(&producer)) {
            (Some(open), _) if open.epoch == requested => return Ok(open),
            (Some(open), _) if open.epoch > requested => TxnError::Fenced {
                current: open.epoch,
                requested,
            },
            (_, Some(closed)) if closed.epoch > requested => TxnError::Fenced {
                current: closed.epoch,
                requested,
            },
            (_, Some(closed)) if closed.epoch == requested && closed.is_revoked => {
                TxnError::Revoked
            }
            _ => TxnError::NotEnlisted,
        };
        Err(refusal.into())
    }

    /// Whether this transaction, or a later one of its producer, has ended here or been replaced.
    pub fn is_past(&self, producer: ProducerId, number: u64) -> bool {
        self.get(producer).is_some_and(|open| open.number > number)
            || (self.closed.get(&producer)).is_some_and(|closed| closed.number >= number)
    }

    /// What a transaction has written here, while it is the producer's latest.
    pub fn write_counts(&self, producer: ProducerId, number: u64) -> WriteCounts {
        match (self.get(producer), self.closed.get(&producer)) {
            (Some(open), _) if open.number == number => open.write_counts(),
            (_, Some(closed)) if closed.number == number => closed.write_counts,
            _ => WriteCounts::default(),
        }
    }

    /// In bytes, under the limit on a lane's open transactions.
    pub fn room(&self) -> Room {
        Room::of(self.open_bytes, OPEN_BYTES_MAX)
    }

    /// Whether there is room for a transaction with these further participants and offsets.
    pub fn check_capacity(&self, added: &[Participant], commits: &[Commit]) -> Result<(), Error> {
        check_limit(
            "the bytes of a lane's open transactions",
            self.open_bytes + 2 * ROW_BYTES + pending_bytes(added, commits),
            OPEN_BYTES_MAX,
        )
    }

    /// The producers and numbers of the transactions that may yet commit offsets of `group`, with
    /// the partitions. Unless `counts_unsealed`, those are left out that a rebalance would refuse.
    pub fn pending_offsets(
        &self,
        group: &str,
        counts_unsealed: bool,
    ) -> impl Iterator<Item = ((ProducerId, u64), &BTreeMap<PartitionId, Commit>)> {
        self.iter().filter_map(move |(producer, open)| {
            let staged = open.groups.get(group)?;
            let counts = counts_unsealed || open.is_sealed || staged.member.is_none();
            counts.then_some(((producer, open.number), &staged.commits))
        })
    }

    /// Checks a transactional batch. `None` leaves it to the rules of idempotence.
    pub(crate) fn check_append(
        &self,
        partition: PartitionId,
        producer: &Producer<&str>,
        count: u32,
    ) -> Result<Option<Verdict>, Error> {
        let (open, first) = match *producer {
            Producer::Transactional { id, epoch, .. } => (self.in_epoch(id, epoch.into())?, None),
            Producer::NamedTransactional {
                id,
                epoch,
                sequence,
                ..
            } => (self.in_epoch(id, epoch)?, Some(sequence)),
            _ => return Ok(None),
        };
        let writes = open
            .writes_by_partition
            .get(&partition)
            .ok_or(TxnError::NotEnlisted)?;
        let Some(first) = first else { return Ok(None) };
        let last = first.saturating_add(u64::from(count).saturating_sub(1));
        let highest = writes.sequences.last().map_or(0, |run| run.1);
        if first > highest {
            return Ok(Some(Verdict::Append { duplicates: 0 }));
        }
        let last_offset = writes.last_offset;
        match (writes.sequences.iter()).any(|run| run.0 <= first && last <= run.1) {
            true => Ok(Some(Verdict::Duplicate { last_offset })),
            false => Err(Error::SequenceGap {
                expected: highest.saturating_add(1),
                got: first,
            }),
        }
    }

    pub(crate) fn visibility(
        &self,
        partition: PartitionId,
        producer: ProducerId,
        offset: Offset,
    ) -> Visibility {
        let writes = self
            .get(producer)
            .and_then(|it| it.writes_by_partition.get(&partition));
        match writes.and_then(|writes| writes.first_offset) {
            Some(first_offset) if first_offset <= offset => Visibility::Open,
            _ => self.aborts.visibility(partition, producer, offset),
        }
    }

    /// Notes a transaction's batch or marker, which `partitions` already counts.
    pub(crate) fn append(&mut self, batch: &AppendedBatch<'_>, partitions: &mut Partitions) {
        let (partition, offset) = (batch.partition, batch.base_offset);
        let Some((producer, extent)) =
            (batch.producer.transaction()).zip(partitions.get(partition).ok().map(|it| it.extent))
        else {
            return;
        };
        let open = self.open.get_mut(&producer).map(Arc::make_mut);
        if let Producer::Marker {
            decision,
            first_offset,
            ..
        } = batch.producer
        {
            let writes = open.and_then(|open| open.writes_by_partition.remove(&partition));
            self.first_open_offsets.remove(&(partition, first_offset));
            if decision == Decision::Abort {
                let start_bytes = writes.map_or(0, |writes| writes.start_bytes);
                let abort = Abort {
                    partition,
                    producer,
                    first_offset,
                    marker_offset: offset,
                    span_bytes: extent.end_bytes.saturating_sub(start_bytes),
                };
                self.aborts.add(abort, partitions);
            }
            return self.update_stable_end(partition, partitions);
        }
        let Some(open) = open else { return };
        open.records = open.records.saturating_add(batch.count.into());
        let writes = open.writes_by_partition.entry(partition).or_default();
        writes.last_offset = extent.end.previous();
        if let Producer::NamedTransactional { sequence, .. } = batch.producer {
            writes.note_sequences(sequence, batch.count);
        }
        if writes.first_offset.is_none() {
            writes.first_offset = Some(offset);
            writes.start_bytes = extent.end_bytes.saturating_sub(batch.bytes);
            self.first_open_offsets
                .insert((partition, offset), producer);
            self.update_stable_end(partition, partitions);
        }
    }

    fn update_stable_end(&self, id: PartitionId, partitions: &mut Partitions) {
        if let Some(partition) = partitions.by_id.get_mut(&id) {
            partition.extent.first_unstable =
                self.first_open_offsets(id).next().map(|(offset, _)| offset);
        }
    }

    /// Returns the transaction that the step ends, if any.
    pub(crate) fn apply(
        &mut self,
        producer: ProducerId,
        step: &ParticipantStep,
        time_ms: i64,
        partitions: &mut Partitions,
    ) -> Option<(Arc<OpenTransaction>, Decision)> {
        match step {
            ParticipantStep::Enlist(enlistment, added) => {
                self.enlist(producer, enlistment, added, time_ms);
            }
            ParticipantStep::Stage {
                group,
                member,
                commits,
            } => {
                let open = Arc::make_mut(self.open.get_mut(&producer)?);
                let (before, staged) = (open.bytes, open.groups.get_mut(group)?);
                if let (None, Some(member)) = (&staged.member, member) {
                    open.bytes += member.id.len() + member.topic.len();
                    staged.member = Some(member.clone());
                }
                for commit in commits {
                    let old = staged.commits.insert(commit.partition, commit.clone());
                    open.bytes += commit_bytes(commit);
                    open.bytes -= old.as_ref().map_or(0, commit_bytes);
                }
                self.open_bytes = self.open_bytes + open.bytes - before;
            }
            ParticipantStep::Seal => Arc::make_mut(self.open.get_mut(&producer)?).is_sealed = true,
            &ParticipantStep::Close {
                epoch,
                number,
                decision,
                is_revoked,
            } => {
                let closed = Closed {
                    epoch,
                    number,
                    is_revoked,
                    write_counts: self.write_counts(producer, number),
                    time_ms,
                };
                self.remember(producer, closed);
                let open = self.open.remove(&producer)?;
                self.open_bytes -= open.bytes;
                // Entries remain here only if a partition was deleted, or a repair lost a marker.
                for (partition, first_offset) in open.partitions() {
                    if let Some(offset) = first_offset {
                        self.first_open_offsets.remove(&(partition, offset));
                        self.update_stable_end(partition, partitions);
                    }
                }
                return Some((open, decision));
            }
        }
        None
    }

    fn enlist(
        &mut self,
        producer: ProducerId,
        new: &Enlistment,
        added: &[Participant],
        time_ms: i64,
    ) {
        let open = Arc::make_mut(self.open.entry(producer).or_insert_with(|| {
            Arc::new(OpenTransaction {
                id: new.who.id.clone(),
                epoch: new.who.epoch,
                number: new.number,
                coordinator: new.coordinator,
                since_ms: time_ms,
                groups: BTreeMap::new(),
                is_sealed: false,
                writes_by_partition: BTreeMap::new(),
                records: 0,
                bytes: 0,
            })
        }));
        let mut bytes = if open.bytes == 0 { 2 * ROW_BYTES } else { 0 };
        for participant in BTreeSet::from_iter(added.iter().filter(|one| !open.has(one))) {
            bytes += participant_bytes(participant);
            match participant {
                Participant::Partition { id, .. } => {
                    _ = open.writes_by_partition.entry(*id).or_default()
                }
                Participant::Group { name, .. } => _ = open.groups.entry(name.clone()).or_default(),
                Participant::Lane(_) => {}
            }
        }
        open.bytes += bytes;
        self.open_bytes += bytes;
    }

    pub(crate) fn remember(&mut self, producer: ProducerId, closed: Closed) {
        if let Some(old) = self.closed.insert(producer, closed) {
            self.closed_by_age.remove(&(old.time_ms, producer));
        } else if self.closed.len() > CLOSED_MAX
            && let Some((&(time_ms, oldest), ())) = self.closed_by_age.first()
        {
            self.closed_by_age.remove(&(time_ms, oldest));
            self.closed.remove(&oldest);
        }
        self.closed_by_age.insert((closed.time_ms, producer), ());
        assert_eq!(self.closed.len(), self.closed_by_age.len());
        assert!(self.closed.len() <= CLOSED_MAX);
    }

    pub(crate) fn restore(
        &mut self,
        producer: ProducerId,
        open: Arc<OpenTransaction>,
    ) -> Result<(), DecodeError> {
        // Later steps subtract from this count and from the lane's total, so it must not be too
        // small.
        let staged = open
            .groups
            .values()
            .flat_map(|staged| staged.commits.values());
        let possible = staged.map(commit_bytes).sum()..=u32::MAX as usize;
        if !possible.contains(&open.bytes) || self.open.contains_key(&producer) {
            return Err(DecodeError::Contradiction);
        }
        for (partition, first_offset) in open.partitions() {
            let hold = first_offset.map(|offset| ((partition, offset), producer));
            self.first_open_offsets.extend(hold);
        }
        self.open_bytes += open.bytes;
        self.open.insert(producer, open);
        Ok(())
    }
}

impl PartitionWrites {
    fn note_sequences(&mut self, first: u64, count: u32) {
        let last = first.saturating_add(u64::from(count).saturating_sub(1));
        match self.sequences.last_mut() {
            Some(run) if run.1.checked_add(1) == Some(first) => run.1 = last,
            _ => self.sequences.push((first, last)),
        }
        if self.sequences.len() > RUNS_MAX {
            self.sequences.remove(0);
        }
    }
}
