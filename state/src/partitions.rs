//! The partitions of one lane: which exist, which offsets each holds, and how long it keeps them.

use millrace_model::{Offset, PartitionId, TopicId};
use serde::{Deserialize, Serialize};

use crate::error::Error;
use crate::table::Table;

pub use crate::settings::Rules;

/// What a partition takes in memory: its row, its part of a page, its rule in the log's two
/// checkpoints, and what retention keeps of it.
pub const PARTITION_BYTES: usize = size_of::<(PartitionId, Partition)>() + 16 + 2 * 56 + 16;

/// The readable offsets of a partition, `start..end`, and the stored size of its batches.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Extent {
    pub start: Offset,
    pub end: Offset,
    /// How many of `end_bytes` are gone: those below `start`, and those known to be compacted away.
    pub start_bytes: u64,
    /// Bytes ever appended.
    pub end_bytes: u64,
    /// The first offset of the oldest open transaction.
    pub first_unstable: Option<Offset>,
}

impl Extent {
    /// Every transaction with a record below this offset has ended.
    pub fn stable_end(&self) -> Offset {
        self.first_unstable
            .map_or(self.end, |held| held.max(self.start))
    }

    /// The size of the batches that are still stored.
    pub fn bytes(&self) -> u64 {
        self.end_bytes.saturating_sub(self.start_bytes)
    }

    /// The error for a request that names `offset` where this extent does not allow it.
    pub fn out_of_range(&self, offset: Offset) -> Error {
        Error::OffsetOutOfRange {
            requested: offset,
            earliest: self.start,
            latest: self.end,
        }
    }
}

/// One partition on its lane.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Partition {
    pub topic: TopicId,
    pub rules: Rules,
    pub extent: Extent,
    /// While it has `index_keys`: the offset from which the key index has all its records.
    pub indexed_from: Option<Offset>,
    /// A 64-bit Bloom filter of the producers whose state here was dropped.
    pub(crate) forgotten_producers: u64,
}

/// One lane's part of a topic change. The catalog repeats it until the lane confirms it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PartitionChange {
    /// Rises with each topic change, so that a repeated or late change is ignored.
    pub sequence: u64,
    pub topic: TopicId,
    pub rules: Rules,
    /// The topic's partitions on this lane, old and new.
    pub partitions: Vec<PartitionId>,
    /// The partitions, on any lane, that the change deletes.
    pub retired: Vec<PartitionId>,
}

impl PartitionChange {
    /// Whether the lane has nothing to do for it.
    pub fn is_empty(&self) -> bool {
        self.partitions.is_empty() && self.retired.is_empty()
    }

    /// The same change in pieces of at most `count` new and `count` retired partitions. If it
    /// retires any, so does the last piece.
    pub fn pieces(&self, count: usize) -> impl ExactSizeIterator<Item = Self> {
        let total = self
            .partitions
            .len()
            .max(self.retired.len())
            .div_ceil(count)
            .max(1);
        let skipped = total - self.retired.len().div_ceil(count);
        let nth =
            move |ids: &[PartitionId], at| ids.chunks(count).nth(at).unwrap_or_default().to_vec();
        (0..total).map(move |at| Self {
            partitions: nth(&self.partitions, at),
            retired: at
                .checked_sub(skipped)
                .map_or(Vec::new(), |at| nth(&self.retired, at)),
            ..*self
        })
    }
}

/// Deletes a partition's records below `start`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Trim {
    pub partition: PartitionId,
    pub start: Offset,
    pub start_bytes: u64,
}

/// Every partition of a lane. The catalog's partition limit bounds it.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Partitions {
    pub(crate) by_id: Table<PartitionId, Partition>,
    pub(crate) id_max: PartitionId,
}

impl Partitions {
    /// The partition, unless it was deleted.
    pub fn get(&self, id: PartitionId) -> Result<&Partition, Error> {
        self.by_id.get(&id).ok_or(Error::PartitionRetired)
    }

    /// In the order of their ids.
    pub fn iter(&self) -> impl Iterator<Item = (PartitionId, &Partition)> {
        self.by_id.iter().map(|(id, partition)| (*id, partition))
    }

    /// The same, from `first` on.
    pub fn starting_at(
        &self,
        first: PartitionId,
    ) -> impl Iterator<Item = (PartitionId, &Partition)> {
        self.by_id
            .range(first..)
            .map(|(id, partition)| (*id, partition))
    }

    pub fn count(&self) -> usize {
        self.by_id.len()
    }

    /// Ids reach a lane in rising order, so one at or below this that is absent was deleted.
    pub fn id_max(&self) -> PartitionId {
        self.id_max
    }

    pub(crate) fn change_partitions(&mut self, change: &PartitionChange) {
        for id in &change.retired {
            self.by_id.remove(id);
        }
        for &id in &change.partitions {
            self.define(id, change.topic, change.rules);
        }
    }

    /// Makes a partition, or changes its rules.
    pub fn define(&mut self, id: PartitionId, topic: TopicId, rules: Rules) {
        let mut partition = self.by_id.get(&id).copied().unwrap_or(Partition {
            topic,
            rules,
            extent: Extent::default(),
            indexed_from: None,
            forgotten_producers: 0,
        });
        partition.rules = rules;
        let indexed_from = partition.indexed_from.unwrap_or(partition.extent.end);
        partition.indexed_from = rules.index_keys.then_some(indexed_from);
        self.by_id.insert(id, partition);
        self.id_max = self.id_max.max(id);
    }

    /// Moves a partition's end forward to at least here.
    pub fn extend(&mut self, id: PartitionId, end: Offset, end_bytes: u64) {
        if let Some(Partition { extent, .. }) = self.by_id.get_mut(&id) {
            extent.end = extent.end.max(end);
            extent.end_bytes = extent.end_bytes.max(end_bytes);
        }
    }

    pub(crate) fn trim(&mut self, trim: &Trim) {
        if let Some(Partition { extent, .. }) = self.by_id.get_mut(&trim.partition) {
            extent.start = extent.start.max(trim.start.min(extent.end));
            extent.start_bytes = extent.start_bytes.max(trim.start_bytes);
        }
    }
}
