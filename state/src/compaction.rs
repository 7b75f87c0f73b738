//! How far each of a lane's partitions is to be compacted. The leader decides, and each replica's
//! cleaner carries it out.
//!
//! A tombstone's time starts when every replica has removed the values before it. A reader that saw
//! one of them, on any replica, then has the whole of `tombstone_retention` to reach the tombstone.

use millrace_model::{Offset, PartitionId};
use serde::{Deserialize, Serialize};

use crate::partitions::{Extent, Partitions};
use crate::table::Table;

/// Passes closer together than `tombstone_retention` divided by this are merged, so a tombstone may
/// stay that much longer.
const SLACK_DIVISOR: u64 = 8;
const PASSES_MAX: usize = 2 * SLACK_DIVISOR as usize + 4;
const MILLION: u128 = 1_000_000;

/// A place between two batches of a partition.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Boundary {
    pub offset: Offset,
    /// Bytes ever appended below it.
    pub bytes: u64,
}

impl Boundary {
    pub fn end_of(extent: &Extent) -> Self {
        Self {
            offset: extent.end,
            bytes: extent.end_bytes,
        }
    }
}

/// Every replica had compacted below `end` by this time.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
struct Finished {
    end: Offset,
    time_ms: i64,
}

/// What has been decided for one partition. Its offsets never fall.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Compacted {
    /// Below this, only each key's last record stays.
    pub end: Boundary,
    /// Below this, tombstones go too, and markers whose records have gone.
    pub tombstone_end: Offset,
    /// The passes beyond `tombstone_end`, oldest first.
    passes: Vec<Finished>,
    /// The partition's end before any decision. Release 0.1.0 compacted without saying how far.
    first_end: Boundary,
}

impl Compacted {
    /// For a partition of which nothing has been decided yet.
    pub fn new(extent: &Extent) -> Self {
        Self {
            first_end: Boundary::end_of(extent),
            ..Self::default()
        }
    }

    /// Compaction has removed nothing from here on.
    pub fn gaps_end(&self) -> Boundary {
        self.end.max(self.first_end)
    }

    /// Every replica is known to have compacted below this.
    pub fn finished_end(&self) -> Offset {
        self.passes.last().map_or(self.tombstone_end, |it| it.end)
    }

    /// Notes that every replica has compacted below `end` by now.
    pub fn finish(&mut self, end: Offset, now_ms: i64, tombstone_ms: u64) {
        let end = end.min(self.end.offset);
        if end <= self.finished_end() {
            return;
        }
        // Merging the last pass into this one only makes its tombstones stay longer.
        let is_close = |[before, _]: &[Finished; 2]| {
            now_ms.abs_diff(before.time_ms) < tombstone_ms / SLACK_DIVISOR
        };
        if self.passes.len() >= PASSES_MAX || self.passes.last_chunk().is_some_and(is_close) {
            self.passes.pop();
        }
        self.passes.push(Finished {
            end,
            time_ms: now_ms,
        });
    }

    /// Allows the removal of the tombstones of passes that had finished by `cutoff_ms`.
    pub fn expire(&mut self, cutoff_ms: i64) {
        // Values that were gone at an earlier pass were gone at a later one too.
        if let Some(last) = self.passes.iter().rposition(|it| it.time_ms <= cutoff_ms) {
            self.tombstone_end = self.passes[last].end;
            self.passes.drain(..=last);
        }
    }

    /// The byte position where the uncompacted part begins.
    pub fn dirty_from(&self, extent: &Extent) -> u64 {
        self.end.bytes.max(extent.start_bytes)
    }

    /// The byte position at which the uncompacted part reaches this share of the partition.
    pub fn due_at(&self, extent: &Extent, dirty_millionths: u32) -> u64 {
        let clean_bytes = u128::from(self.end.bytes.saturating_sub(extent.start_bytes));
        let dirty = u128::from(dirty_millionths).min(MILLION);
        let dirty_bytes = (clean_bytes * dirty).div_ceil((MILLION - dirty).max(1));
        let dirty_bytes = u64::try_from(dirty_bytes).unwrap_or(u64::MAX);
        self.dirty_from(extent).saturating_add(dirty_bytes.max(1))
    }
}

/// The partitions that are compacted, or have been.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Compactions {
    pub(crate) by_partition: Table<PartitionId, Compacted>,
}

impl Compactions {
    pub(crate) fn bytes(&self) -> usize {
        self.by_partition.bytes() + self.by_partition.len() * 4 * size_of::<Finished>()
    }

    pub fn get(&self, partition: PartitionId) -> Option<&Compacted> {
        self.by_partition.get(&partition)
    }

    /// In the order of their ids.
    pub fn iter(&self) -> impl Iterator<Item = (PartitionId, &Compacted)> {
        self.by_partition.iter().map(|(id, own)| (*id, own))
    }

    pub(crate) fn apply(&mut self, changes: &[(PartitionId, Compacted)], of: &Partitions) {
        for (id, compacted) in changes.iter().filter(|(id, _)| of.get(*id).is_ok()) {
            self.by_partition.insert(*id, compacted.clone());
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn a_tombstone_stays_for_its_time_and_not_much_longer(
            pauses in prop::collection::vec(0..400i64, 1..200),
            tombstone_ms in 0..2000u64,
        ) {
            let (mut compacted, mut now_ms) = (Compacted::default(), 0);
            // When each offset had been compacted everywhere.
            let mut finished_ms = Vec::new();
            for pause in pauses {
                now_ms += pause;
                compacted.end.offset += 1;
                compacted.finish(Offset::MAX, now_ms, tombstone_ms);
                finished_ms.push(now_ms);
                compacted.expire(now_ms - tombstone_ms as i64);
                prop_assert!(compacted.passes.len() <= PASSES_MAX);
                prop_assert_eq!(compacted.finished_end(), compacted.end.offset);
                let longest_ms = tombstone_ms + tombstone_ms / SLACK_DIVISOR;
                for (offset, at) in (0..).zip(&finished_ms) {
                    match Offset(offset) < compacted.tombstone_end {
                        true => prop_assert!(now_ms - at >= tombstone_ms as i64),
                        false => prop_assert!(now_ms - at <= longest_ms as i64),
                    }
                }
            }
        }
    }

    #[test]
    fn a_pass_is_due_when_the_dirty_bytes_are_their_share_of_what_is_stored() {
        let mut compacted = Compacted::default();
        let mut extent = Extent::default();
        assert_eq!(compacted.due_at(&extent, 1_000_000), 1);
        // Of 1,000 bytes, 300 are left.
        (compacted.end.bytes, extent.start_bytes) = (1000, 700);
        let due = [0, 250_000, 500_000, 900_000].map(|ratio| compacted.due_at(&extent, ratio));
        assert_eq!(due, [1001, 1100, 1300, 3700]);
    }
}
