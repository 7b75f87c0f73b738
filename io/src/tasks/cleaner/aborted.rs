//! The aborted transactions among the records that one pass maps. Those that the owner has
//! forgotten are found from their markers, so the size of its table changes nothing.

use std::collections::BTreeMap;
use std::ops::Range;

use super::ledger::Ledger;
use super::walk::Walk;
use crate::compaction::{Abort, Role};
use crate::error::JobError;
use crate::shared::Shared;

#[derive(Default)]
pub(super) struct Aborted {
    /// From a producer and its marker's offset to the transaction's first offset.
    by_marker: BTreeMap<(i64, u64), u64>,
}

/// The aborts that overlap `offsets`, which is cut short to keep their number down.
struct Search {
    offsets: Range<u64>,
    by_first: BTreeMap<u64, Abort>,
    count_max: usize,
}

impl Search {
    fn add(&mut self, abort: Abort) {
        if abort.marker_offset > self.offsets.start && abort.first_offset < self.offsets.end {
            self.by_first.insert(abort.first_offset, abort);
        }
        // Those that span the start were all open at once, which bounds them.
        if self.by_first.len() > self.count_max
            && let Some(last) = self.by_first.last_entry()
            && *last.key() > self.offsets.start
        {
            self.offsets.end = last.remove().first_offset;
        }
    }
}

impl Aborted {
    /// Finds about `count_max` at most. Also returns the offset below which it has them all, which
    /// is past the start of `offsets`.
    pub async fn find(
        shared: &Shared,
        ledger: &mut Ledger,
        stream: u64,
        offsets: Range<u64>,
        count_max: usize,
    ) -> Result<(Self, u64), JobError> {
        if offsets.is_empty() {
            return Ok((Self::default(), offsets.end));
        }
        let owner = shared.owner.compactable();
        let aborts = owner.aborts(stream);
        let forgotten = offsets.start..aborts.forgotten_through.map_or(0, |last| last + 1);
        let mut search = Search {
            offsets,
            by_first: BTreeMap::new(),
            count_max,
        };
        for abort in aborts.known {
            search.add(abort);
            shared.pace().await?;
        }
        let mut walk = Walk::new(shared, stream, forgotten);
        while let Some(entries) = walk.entries(ledger).await? {
            for (item, entry) in entries {
                if let Role::Marker {
                    producer,
                    first_offset,
                    is_abort: true,
                } = owner.role(&entry.data)
                {
                    search.add(Abort {
                        producer,
                        first_offset,
                        marker_offset: item.place.last_offset,
                    });
                }
                shared.pace().await?;
            }
        }
        let by_marker = (search.by_first.into_values())
            .map(|abort| ((abort.producer, abort.marker_offset), abort.first_offset))
            .collect();
        Ok((Self { by_marker }, search.offsets.end))
    }

    pub fn len(&self) -> usize {
        self.by_marker.len()
    }

    /// Whether the entry of this role that ends at `offset` is aborted.
    pub fn has(&self, role: Role, offset: u64) -> bool {
        let Role::Transactional { producer } = role else {
            return false;
        };
        let mut later = (self.by_marker).range((producer, offset)..=(producer, u64::MAX));
        later.next().is_some_and(|(_, first)| *first <= offset)
    }
}
