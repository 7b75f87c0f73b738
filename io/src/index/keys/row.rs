//! One row of the key index, and how rows sort.

use serde::{Deserialize, Serialize};

/// What rows sort by: stream, key and order.
pub(crate) type RowKey = (u64, u128, u64);

/// When a row may be dropped, besides when its stream is dead.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum RowKind {
    /// Once its offset is before the stream's start, or compaction has passed a later row of its key.
    Record,
    /// The same, but its record may yet be withdrawn, so it takes the place of no other.
    Tentative,
    /// Once its offset is before the stream's start, unless it is the last row of its key.
    Head,
}

/// One row of the key index. Of two with the same stream, key and order, the greater offset counts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct KeyRow {
    pub stream: u64,
    pub key: u128,
    /// Sorts the rows of one key.
    pub order: u64,
    pub offset: u64,
    /// Stored and returned, never interpreted.
    pub value: u64,
    pub kind: RowKind,
}

impl KeyRow {
    pub(crate) fn sort_key(&self) -> RowKey {
        (self.stream, self.key, self.order)
    }

    pub(crate) fn has_key_of(&self, other: &Self) -> bool {
        (self.stream, self.key) == (other.stream, other.key)
    }
}

/// Sorts rows, and of those with the same sort key keeps the one with the greatest offset.
pub(crate) fn sort(rows: &mut Vec<KeyRow>) {
    rows.sort_by_key(|row| (row.sort_key(), std::cmp::Reverse(row.offset)));
    rows.dedup_by_key(|row| row.sort_key());
}
