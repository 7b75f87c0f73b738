//! Reads a range of keys across unordered streams, as if they were one sorted table.

use std::ops::RangeInclusive;

use bytes::Bytes;

use super::entries;
use crate::api::{Entry, Key};
use crate::error::ReadError;
use crate::index::cursor::{Cursor, Source};
use crate::index::item::Item;
use crate::shared::Shared;

/// Bounds the work of one scan when entries are tiny.
const ENTRIES_MAX: usize = 1024;

/// What [`Log::scan`](crate::Log::scan) read.
#[derive(Clone, Debug, Default)]
pub struct Scanned {
    /// Each with its stream and offset, in that order, and verified.
    pub entries: Vec<((u64, u64), Bytes)>,
    /// The first key of the range that is in use and was not read.
    pub next: Option<(u64, u64)>,
}

/// The first items of a range, up to and including the first that is not to be read.
struct Selection {
    items: Vec<Item>,
    bytes: usize,
    bytes_max: usize,
    through: Key,
    is_closed: bool,
}

impl Selection {
    /// Takes the next item in order. Returns whether it wants more.
    fn push(&mut self, item: &Item) -> bool {
        let is_new = self.items.last().is_none_or(|last| last.key() < item.key());
        if is_new && !self.is_closed {
            self.bytes += item.data_bytes as usize;
            self.is_closed = item.key() > self.through
                || self.items.len() == ENTRIES_MAX
                || (self.bytes > self.bytes_max && !self.items.is_empty());
            self.items.push(*item);
        }
        !self.is_closed
    }
}

pub(crate) async fn scan(
    shared: &Shared,
    keys: RangeInclusive<Key>,
    through: Key,
    bytes_max: usize,
) -> Result<Scanned, ReadError> {
    let new = || Selection {
        items: Vec::new(),
        bytes: 0,
        bytes_max,
        through,
        is_closed: false,
    };
    // Taken with the version, before a checkpoint can move these items into a newer run.
    let (version, mut recent, mut selection) = (shared.version(), new(), new());
    let is_present = |item: &&Item| version.segment(item.position.segment).is_some();
    (shared.recent.borrow().unordered_in(keys.clone()))
        .filter(is_present)
        .all(|item| recent.push(item));
    let mut recent = recent.items.iter().peekable();
    let mut cursor = Cursor::new(Source::Cache(shared.index_reader()), &version.runs, keys);
    while !selection.is_closed
        && let Some(items) = cursor.next(&|fence| version.may_hold(fence)).await?
    {
        items.iter().filter(is_present).all(|item| {
            let earlier = || recent.next_if(|next| next.key() < item.key());
            (std::iter::from_fn(earlier).chain([item])).all(|item| selection.push(item))
        });
    }
    recent.all(|item| selection.push(item));

    let wanted = &selection.items[..selection.items.len() - usize::from(selection.is_closed)];
    let mut entries = Vec::with_capacity(wanted.len());
    let mut take = |item: &Item, entry: Entry| entries.push((item.key(), entry.data));
    match entries::fetch(shared, &version, wanted, &mut take).await {
        Err(error) if entries.is_empty() => Err(error),
        // The scan that starts at a fault reports it.
        _ => Ok(Scanned {
            next: selection.items.get(entries.len()).map(Item::key),
            entries,
        }),
    }
}
