//! Event streams, as far as a lane's state knows them. Their versions are in the log's key index,
//! so this holds only the events of open transactions, and where each partition's snapshots end.

use std::collections::BTreeSet;

use imbl::OrdMap;
use millrace_model::{Offset, PartitionId, ProducerId};
use serde::{Deserialize, Serialize};

use crate::error::Error;
use crate::footprint::{Footprint, Kind, map_bytes, map_row_bytes};

pub use crate::error::StreamError;

/// The events that a lane's open transactions may hold together.
pub const RESERVED_EVENTS_MAX: usize = 32_768;

/// What each takes in memory.
pub const RESERVED_EVENT_BYTES: usize = map_row_bytes::<(ProducerId, PartitionId, Offset), Event>()
    + map_row_bytes::<(PartitionId, KeyHash), Reservation>()
    + map_row_bytes::<(PartitionId, KeyHash), PlacedEvent>();

/// The 128-bit hash that stands for a stream's key, or for an event id within a stream.
pub type KeyHash = u128;

/// The stream and version of an event. A record whose entry lacks this has no version, whatever its
/// headers say.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Event {
    pub stream: KeyHash,
    pub version: u64,
    pub identity: Option<Identity>,
}

/// Distinguishes a retry from a different event.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Identity {
    pub id: KeyHash,
    /// A digest of all that a retry must repeat.
    pub content: u64,
}

/// An event and its place.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PlacedEvent {
    pub partition: PartitionId,
    pub offset: Offset,
    pub event: Event,
}

/// A stream's state at one version. Its entry's body is a batch of one record.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Snapshot {
    pub partition: PartitionId,
    /// Counts the partition's snapshots. They take none of its offsets.
    pub number: u64,
    pub stream: KeyHash,
    pub version: u64,
}

/// The open transaction that has appended to a stream, and the version that it has reached.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Reservation {
    pub producer: ProducerId,
    pub version: u64,
}

#[derive(Serialize, Deserialize)]
pub(crate) enum Row {
    Reserved(ProducerId, PlacedEvent),
    Snapshots(PartitionId, u64),
}

/// A lane's events that await their transaction's end, and its count of each partition's snapshots.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Streams {
    reserved: OrdMap<(ProducerId, PartitionId, Offset), Event>,
    reservations: OrdMap<(PartitionId, KeyHash), Reservation>,
    /// The reserved events that have ids, by those.
    reserved_ids: OrdMap<(PartitionId, KeyHash), PlacedEvent>,
    /// How many each partition has had, if any.
    snapshots: OrdMap<PartitionId, u64>,
    /// The events that have taken effect since [`Streams::take_final`].
    finalized: Vec<PlacedEvent>,
}

impl Streams {
    pub(crate) fn count_bytes(&self, footprint: &mut Footprint) {
        footprint[Kind::Transactions] += self.reserved.len() * RESERVED_EVENT_BYTES;
        footprint[Kind::Topics] += map_bytes(&self.snapshots);
    }

    /// Set while an open transaction has appended to the stream, which shuts other writers out.
    pub fn reservation(&self, partition: PartitionId, stream: KeyHash) -> Option<Reservation> {
        self.reservations.get(&(partition, stream)).copied()
    }

    /// The event of an open transaction that has this id.
    pub fn reserved_with(&self, partition: PartitionId, id: KeyHash) -> Option<PlacedEvent> {
        self.reserved_ids.get(&(partition, id)).copied()
    }

    pub fn reserved_count(&self) -> usize {
        self.reserved.len()
    }

    /// Refuses if no transaction may append another event.
    pub fn check_capacity(&self) -> Result<(), Error> {
        match self.reserved.len() < RESERVED_EVENTS_MAX {
            true => Ok(()),
            false => Err(Error::limit_exceeded(
                "events in a lane's open transactions",
                RESERVED_EVENTS_MAX,
            )),
        }
    }

    /// The [`Snapshot::number`] that the partition's next snapshot takes.
    pub fn next_snapshot(&self, partition: PartitionId) -> u64 {
        self.snapshots.get(&partition).copied().unwrap_or(0)
    }

    /// The partitions that have snapshots, in order.
    pub fn snapshotted(&self) -> impl ExactSizeIterator<Item = PartitionId> {
        self.snapshots.keys().copied()
    }

    /// Makes sure that the next snapshot is numbered after this one.
    pub fn pass_snapshot(&mut self, partition: PartitionId, number: u64) {
        let next = self.snapshots.entry(partition).or_default();
        *next = number.saturating_add(1).max(*next);
    }

    /// Returns the events that have taken effect. The caller must take them after applying each
    /// entry.
    pub fn take_final(&mut self) -> Vec<PlacedEvent> {
        std::mem::take(&mut self.finalized)
    }

    /// The event takes effect now, or if it is in a `transaction`, when that commits.
    pub(crate) fn append(&mut self, placed: PlacedEvent, transaction: Option<ProducerId>) {
        let Some(producer) = transaction else {
            return self.finalized.push(placed);
        };
        let PlacedEvent {
            partition,
            offset,
            event,
        } = placed;
        if let Some(identity) = event.identity {
            self.reserved_ids.insert((partition, identity.id), placed);
        }
        let version = event.version;
        self.reserved.insert((producer, partition, offset), event);
        (self.reservations).insert((partition, event.stream), Reservation { producer, version });
    }

    /// Ends a producer's transaction.
    pub(crate) fn end_transaction(&mut self, producer: ProducerId, commits: bool) {
        let own = (producer, PartitionId(0), Offset::ZERO)
            ..=(producer, PartitionId(u64::MAX), Offset::MAX);
        let ended: Vec<_> = self.reserved.range(own).map(|(at, _)| *at).collect();
        for at in ended {
            let placed = self.release(at);
            self.finalized.extend(placed.filter(|_| commits));
        }
    }

    fn release(&mut self, at: (ProducerId, PartitionId, Offset)) -> Option<PlacedEvent> {
        let (event, (_, partition, offset)) = (self.reserved.remove(&at)?, at);
        self.reservations.remove(&(partition, event.stream));
        if let Some(identity) = event.identity {
            self.reserved_ids.remove(&(partition, identity.id));
        }
        Some(PlacedEvent {
            partition,
            offset,
            event,
        })
    }

    pub(crate) fn retire(&mut self, partitions: &[PartitionId]) {
        for partition in partitions {
            self.snapshots.remove(partition);
        }
        let has_events = |id: &PartitionId| {
            self.reservations
                .get_next(&(*id, 0))
                .is_some_and(|(at, _)| at.0 == *id)
        };
        let partitions = BTreeSet::from_iter(partitions.iter().copied().filter(has_events));
        if partitions.is_empty() {
            return;
        }
        let all = self.reserved.keys().copied();
        let gone: Vec<_> = all.filter(|at| partitions.contains(&at.1)).collect();
        gone.into_iter().for_each(|at| _ = self.release(at));
    }

    pub(crate) fn into_rows(self) -> impl Iterator<Item = Row> {
        let reserved = |((producer, partition, offset), event)| {
            let placed = PlacedEvent {
                partition,
                offset,
                event,
            };
            Row::Reserved(producer, placed)
        };
        let snapshots = self.snapshots.into_iter();
        (self.reserved.into_iter().map(reserved))
            .chain(snapshots.map(|(partition, count)| Row::Snapshots(partition, count)))
    }

    pub(crate) fn restore(&mut self, row: Row) {
        match row {
            Row::Reserved(producer, placed) => self.append(placed, Some(producer)),
            Row::Snapshots(partition, count) => _ = self.snapshots.insert(partition, count),
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        /// A step is a producer, of which 0 is in no transaction, a stream, and what to do.
        #[test]
        fn final_versions_have_no_gap_or_repeat_through_aborts_and_checkpoints(
            steps in prop::collection::vec((0..3_i64, 0..3_usize, 0..6), 0..80),
        ) {
            let (mut streams, mut heads, partition) = (Streams::default(), [0; 3], PartitionId(1));
            for (offset, (producer, stream, action)) in (0..).zip(steps) {
                let held = streams.reservation(partition, stream as u128);
                match action {
                    0 | 1 => streams.end_transaction(ProducerId(producer), action == 0),
                    _ if held.is_some_and(|held| held.producer != ProducerId(producer)) => {}
                    _ => {
                        let version = held.map_or(heads[stream], |held| held.version) + 1;
                        let event = Event { stream: stream as u128, version, identity: None };
                        let transaction = Some(producer).filter(|producer| *producer > 0);
                        streams.append(PlacedEvent { partition, offset: Offset(offset), event }, transaction.map(ProducerId));
                    }
                }
                for PlacedEvent { event, .. } in streams.take_final() {
                    heads[event.stream as usize] += 1;
                    prop_assert_eq!(event.version, heads[event.stream as usize]);
                }
                let mut restored = Streams::default();
                streams.clone().into_rows().for_each(|row| restored.restore(row));
                prop_assert_eq!(&restored, &streams);
            }
            streams.retire(&[partition]);
            prop_assert_eq!(streams, Streams::default());
        }
    }
}
