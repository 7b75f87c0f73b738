//! The rows that no run has yet. Checkpoints bound them.

use std::collections::BTreeMap;
use std::ops::{Bound, RangeInclusive};

use super::row::{KeyRow, RowKey, RowKind};

/// The rest of each row: its offset, value and kind.
type Table = BTreeMap<RowKey, (u64, u64, RowKind)>;

#[derive(Default)]
pub(crate) struct Pending {
    open: Table,
    /// Those that a checkpoint is writing, or failed to write.
    sealed: Table,
}

fn to_row(
    (&(stream, key, order), &(offset, value, kind)): (&RowKey, &(u64, u64, RowKind)),
) -> KeyRow {
    KeyRow {
        stream,
        key,
        order,
        offset,
        value,
        kind,
    }
}

fn put(table: &mut Table, row: KeyRow) {
    let rest = (row.offset, row.value, row.kind);
    let stored = table.entry(row.sort_key()).or_insert(rest);
    if stored.0 < row.offset {
        *stored = rest;
    }
}

impl Pending {
    pub fn len(&self) -> usize {
        self.open.len() + self.sealed.len()
    }

    pub fn insert(&mut self, row: KeyRow) {
        put(&mut self.open, row);
    }

    /// Sets the rows so far aside for a checkpoint.
    pub fn seal(&mut self) {
        if self.sealed.is_empty() {
            std::mem::swap(&mut self.open, &mut self.sealed);
        }
        for row in std::mem::take(&mut self.open).iter().map(to_row) {
            put(&mut self.sealed, row);
        }
    }

    /// The first `count` sealed rows after `last`.
    pub fn sealed_after(&self, last: Option<RowKey>, count: usize) -> Vec<KeyRow> {
        let from = last.map_or(Bound::Unbounded, Bound::Excluded);
        let rest = self.sealed.range((from, Bound::Unbounded));
        rest.take(count).map(to_row).collect()
    }

    pub fn forget_sealed(&mut self) {
        self.sealed.clear();
    }

    /// The first `count` rows in `keys`, and perhaps more, in no order.
    pub fn first(&self, keys: RangeInclusive<RowKey>, count: usize) -> Vec<KeyRow> {
        let tables = [&self.sealed, &self.open].into_iter();
        let rows = tables.flat_map(|table| table.range(keys.clone()).take(count));
        rows.map(to_row).collect()
    }

    pub fn last(&self, keys: RangeInclusive<RowKey>) -> Option<KeyRow> {
        let tables = [&self.sealed, &self.open].into_iter();
        let rows = tables.filter_map(|table| table.range(keys.clone()).next_back());
        rows.map(to_row).max_by_key(|row| (row.order, row.offset))
    }

    pub fn all(&self) -> Vec<KeyRow> {
        self.sealed.iter().chain(&self.open).map(to_row).collect()
    }
}
