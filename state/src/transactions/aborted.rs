//! The aborted transactions of a lane's partitions.
//!
//! The table is a cache: an abort's marker holds the same facts, and stays as long as its records.
//! So the oldest rows are evicted, and a partition keeps only the offset below which readers must
//! look for markers, and how far ahead.

use std::ops::RangeInclusive;

use imbl::{OrdMap, Vector};
use millrace_model::{Offset, PartitionId, ProducerId};
use serde::{Deserialize, Serialize};

use super::types::Visibility;
use crate::footprint::{heap_bytes, map_bytes};
use crate::partitions::Partitions;
use crate::table::Table;

/// The most rows for short transactions, and again for long ones. They are separate so that many
/// short ones cannot evict a long one and force readers to scan far ahead.
pub const ABORTS_MAX: usize = 32_768;
const SHORT_BYTES_MAX: u64 = 1 << 20;
const PRUNED_MAX: usize = 512;

/// One transaction's aborted records in one partition.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Abort {
    pub partition: PartitionId,
    pub producer: ProducerId,
    pub first_offset: Offset,
    pub marker_offset: Offset,
    /// The partition's bytes from the first record through the marker.
    pub span_bytes: u64,
}

/// Bounds on the aborts of a partition that were evicted from the table.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Horizon {
    /// The offset of their last marker.
    pub offset: Offset,
    /// The longest distance from a first record to its marker.
    pub span_bytes: u64,
}

/// A lane's latest aborts, with a [`Horizon`] for each partition whose older ones were dropped.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Aborts {
    /// From partition, producer and marker to the first offset.
    by_marker: Table<(PartitionId, ProducerId, Offset), Offset>,
    /// The short and the long, oldest first.
    pub(super) queues: [Vector<Abort>; 2],
    pub(super) horizons: OrdMap<PartitionId, Horizon>,
}

impl Aborts {
    /// Pairs of transaction and partition.
    pub fn count(&self) -> usize {
        self.by_marker.len()
    }

    pub(super) fn bytes(&self) -> usize {
        self.by_marker.bytes()
            + self.count() * heap_bytes(size_of::<Abort>())
            + map_bytes(&self.horizons)
    }

    /// Zero unless rows were dropped whose records the partition still keeps.
    pub fn horizon(&self, partition: PartitionId) -> Horizon {
        self.horizons.get(&partition).copied().unwrap_or_default()
    }

    /// The producer and the offsets, from the first through the marker, of each row of a partition.
    pub fn of(
        &self,
        partition: PartitionId,
    ) -> impl Iterator<Item = (ProducerId, RangeInclusive<Offset>)> {
        let keys =
            (partition, ProducerId::MIN, Offset::ZERO)..=(partition, ProducerId::MAX, Offset::MAX);
        let rows = self.by_marker.range(keys);
        rows.map(|((_, producer, marker), first)| (*producer, *first..=*marker))
    }

    /// For a record whose transaction has ended.
    pub(crate) fn visibility(
        &self,
        partition: PartitionId,
        producer: ProducerId,
        offset: Offset,
    ) -> Visibility {
        let later = (partition, producer, offset)..=(partition, producer, Offset::MAX);
        match self.by_marker.range(later).next() {
            Some((_, &first_offset)) if first_offset <= offset => {
                Visibility::Aborted { first_offset }
            }
            _ if offset < self.horizon(partition).offset => Visibility::Forgotten,
            _ => Visibility::Visible,
        }
    }

    pub(crate) fn add(&mut self, abort: Abort, partitions: &Partitions) {
        let kind = usize::from(abort.span_bytes > SHORT_BYTES_MAX);
        if self.queues[kind].len() >= ABORTS_MAX
            && let Some(oldest) = self.pop(kind)
            && oldest.is_retained(partitions)
        {
            let horizon = self.horizons.entry(oldest.partition).or_default();
            horizon.offset = horizon.offset.max(oldest.marker_offset);
            horizon.span_bytes = horizon.span_bytes.max(oldest.span_bytes);
        }
        self.restore(abort);
    }

    /// Whether [`Self::prune_some`] has rows left to drop.
    pub fn has_deleted(&self, partitions: &Partitions) -> bool {
        (self.queues.iter().filter_map(Vector::front)).any(|abort| !abort.is_retained(partitions))
    }

    /// Drops the oldest rows for as long as their records are deleted too.
    pub(crate) fn prune(&mut self, partitions: &Partitions) {
        let all = Vec::from_iter(self.horizons.keys().copied());
        self.prune_up_to(usize::MAX, all.into_iter(), partitions);
    }

    /// The same in bounded time, once the `changed` partitions are trimmed or deleted.
    pub(crate) fn prune_some(
        &mut self,
        changed: impl Iterator<Item = PartitionId>,
        partitions: &Partitions,
    ) {
        self.prune_up_to(PRUNED_MAX, changed, partitions);
    }

    fn prune_up_to(
        &mut self,
        most: usize,
        changed: impl Iterator<Item = PartitionId>,
        partitions: &Partitions,
    ) {
        for kind in 0..self.queues.len() {
            for _ in 0..most {
                if (self.queues[kind].front()).is_none_or(|abort| abort.is_retained(partitions)) {
                    break;
                }
                self.pop(kind);
            }
        }
        for id in changed {
            if let Some(horizon) = self.horizons.get(&id)
                && !(partitions.get(id)).is_ok_and(|it| it.extent.start < horizon.offset)
            {
                self.horizons.remove(&id);
            }
        }
    }

    fn pop(&mut self, kind: usize) -> Option<Abort> {
        let abort = self.queues[kind].pop_front()?;
        self.by_marker.remove(&abort.key());
        Some(abort)
    }

    pub(crate) fn restore(&mut self, abort: Abort) {
        self.queues[usize::from(abort.span_bytes > SHORT_BYTES_MAX)].push_back(abort);
        self.by_marker.insert(abort.key(), abort.first_offset);
    }

    pub(crate) fn restore_horizon(&mut self, partition: PartitionId, horizon: Horizon) {
        self.horizons.insert(partition, horizon);
    }
}

impl Abort {
    fn key(&self) -> (PartitionId, ProducerId, Offset) {
        (self.partition, self.producer, self.marker_offset)
    }

    fn is_retained(&self, partitions: &Partitions) -> bool {
        (partitions.get(self.partition)).is_ok_and(|it| it.extent.start < self.marker_offset)
    }
}
