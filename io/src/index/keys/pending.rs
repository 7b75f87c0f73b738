//! The rows that no run has yet. Checkpoints bound them.

use std::collections::BTreeMap;
use std::ops::{Bound, RangeInclusive};

use super::run::{KeyRun, KeyRunWriter};
use super::{KeyRow, RowKey, RowKind};
use crate::error::JobError;
use crate::shared::{Pacer, Shared};

/// The rest of each row: its offset, value and kind.
type Table = BTreeMap<RowKey, (u64, u64, RowKind)>;

#[derive(Default)]
pub(crate) struct Pending {
    open: Table,
    /// Those that a checkpoint is writing, or failed to write.
    sealed: Table,
}

fn whole(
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
    let held = table.entry(row.sort_key()).or_insert(rest);
    if held.0 < row.offset {
        *held = rest;
    }
}

impl Pending {
    pub fn len(&self) -> usize {
        self.open.len() + self.sealed.len()
    }

    pub fn insert(&mut self, row: KeyRow) {
        put(&mut self.open, row);
    }

    /// Sets the rows so far apart for [`write_sealed`].
    pub fn seal(&mut self) {
        if self.sealed.is_empty() {
            std::mem::swap(&mut self.open, &mut self.sealed);
        }
        for row in std::mem::take(&mut self.open).iter().map(whole) {
            put(&mut self.sealed, row);
        }
    }

    pub fn forget_sealed(&mut self) {
        self.sealed.clear();
    }

    /// The first `count` rows in `keys`, and perhaps more, in no order.
    pub fn first(&self, keys: RangeInclusive<RowKey>, count: usize) -> Vec<KeyRow> {
        let tables = [&self.sealed, &self.open].into_iter();
        let rows = tables.flat_map(|table| table.range(keys.clone()).take(count));
        rows.map(whole).collect()
    }

    pub fn last(&self, keys: RangeInclusive<RowKey>) -> Option<KeyRow> {
        let tables = [&self.sealed, &self.open].into_iter();
        let rows = tables.filter_map(|table| table.range(keys.clone()).next_back());
        rows.map(whole).max_by_key(|row| (row.order, row.offset))
    }

    pub fn all(&self) -> Vec<KeyRow> {
        self.sealed.iter().chain(&self.open).map(whole).collect()
    }
}

/// Writes the sealed rows as a run, if there are any.
pub(crate) async fn write_sealed(shared: &Shared, id: u64) -> Result<Option<KeyRun>, JobError> {
    let (mut pacer, mut run) = (Pacer::new(shared), KeyRunWriter::new(id));
    loop {
        let from = run.last().map_or(Bound::Unbounded, Bound::Excluded);
        let rows: Vec<_> = {
            let sealed = &shared.key_rows.borrow().sealed;
            let rest = sealed.range((from, Bound::Unbounded));
            rest.take(512).map(whole).collect()
        };
        if rows.is_empty() {
            return run.finish(&shared.dir).await;
        }
        run.extend(&shared.dir, &rows).await?;
        pacer.items(2 * rows.len()).await?;
    }
}
