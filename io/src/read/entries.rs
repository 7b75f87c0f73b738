//! Reads entries from segments: neighbours share one read, several reads are in flight, and every
//! entry is verified before anyone sees it.

use std::ops::Range;
use std::rc::Rc;

use bytes::Bytes;
use millrace_runtime::pace;

use super::traffic::SHORT_READ_BYTES;
use crate::api::{Entry, Key};
use crate::dir::Dir;
use crate::error::{DamageKind, ReadError};
use crate::format::{BLOCK, ENTRY_HEADER_BYTES, PartialEntry, Position, StoredEntry};
use crate::in_order::InOrder;
use crate::index::cursor::{Cursor, Source};
use crate::index::item::Item;
use crate::manifest::{Segment, Version};
use crate::shared::Shared;

/// Reading over a gap this small is cheaper than a second read.
const GAP_BYTES_MAX: u64 = 8 << 10;
const READ_BYTES_MAX: u64 = 256 << 10;
const READS_IN_FLIGHT_MAX: usize = 32;
const BYTES_IN_FLIGHT_MAX: u64 = 1 << 20;
/// Bounds the work of one call when entries are tiny.
pub(super) const ENTRIES_MAX: usize = 4096;
/// The same, when each takes a search of its own.
const SCATTERED_MAX: usize = 128;

/// What it takes to read an entry: an index item, or less.
pub(crate) trait Located {
    fn position(&self) -> Position;
    fn data_bytes(&self) -> usize;

    /// The offset in its segment at which it ends.
    fn end(&self) -> u64 {
        self.position().offset + (ENTRY_HEADER_BYTES + self.data_bytes()) as u64
    }
}

impl Located for Item {
    fn position(&self) -> Position {
        self.position
    }

    fn data_bytes(&self) -> usize {
        self.data_bytes as usize
    }
}

/// One read, which covers some consecutive items of a list.
#[derive(Clone)]
pub(crate) struct Extent {
    pub segment: Rc<Segment>,
    pub bytes: Range<u64>,
    pub items: Range<usize>,
}

impl Extent {
    /// The read that serves `items[first]` and as many of the next as lie close behind it.
    pub fn covering(items: &[impl Located], first: usize, segment: Rc<Segment>) -> Self {
        let start = items[first].position().offset / BLOCK * BLOCK;
        let (mut end, mut after) = (items[first].end(), first + 1);
        while let Some(next) = items.get(after)
            && next.position().segment == segment.id
            && (end..=end + GAP_BYTES_MAX).contains(&next.position().offset)
            && next.end() - start <= READ_BYTES_MAX
        {
            (end, after) = (next.end(), after + 1);
        }
        Self {
            segment,
            bytes: start..end.next_multiple_of(BLOCK),
            items: first..after,
        }
    }

    pub fn len(&self) -> u64 {
        self.bytes.end - self.bytes.start
    }

    /// Verifies one of its items in the bytes that were read.
    pub fn entry<'a>(
        &self,
        dir: &Dir,
        buffer: &'a [u8],
        item: &impl Located,
    ) -> Result<StoredEntry<'a>, ReadError> {
        let offset = item.position().offset;
        buffer
            .get((offset - self.bytes.start) as usize..)
            .and_then(|bytes| StoredEntry::decode(bytes, self.segment.nonce, offset))
            .filter(|stored| stored.data.len() == item.data_bytes())
            .ok_or_else(|| {
                dir.damage(self.segment.name(), offset, DamageKind::Entry)
                    .into()
            })
    }
}

/// How many of a stream's items to select. The first is taken whatever its size.
#[derive(Clone, Copy)]
pub(super) struct Bounds {
    pub items_max: usize,
    pub bytes_max: usize,
    /// A lower limit in bytes, which the first `items_min` may pass.
    pub share_bytes: usize,
    pub items_min: usize,
}

impl Bounds {
    fn new(items_max: usize, bytes_max: usize) -> Self {
        Self {
            items_max: items_max.min(ENTRIES_MAX),
            bytes_max,
            share_bytes: bytes_max,
            items_min: 0,
        }
    }

    /// Whether one more item may follow `count` others, and bring them to `bytes`.
    fn admits(&self, count: usize, bytes: usize) -> bool {
        let is_within_share = count < self.items_min || bytes <= self.share_bytes;
        count < self.items_max && (count == 0 || (bytes <= self.bytes_max && is_within_share))
    }
}

/// The items that one read will return.
struct Selection {
    items: Vec<Item>,
    bytes: usize,
    bounds: Bounds,
}

impl Selection {
    fn new(bounds: Bounds) -> Self {
        Self {
            items: Vec::new(),
            bytes: 0,
            bounds,
        }
    }

    /// Takes the next item in order. Returns false if there was no room for it.
    fn push(&mut self, version: &Version, item: &Item) -> bool {
        let is_repeat = self
            .items
            .last()
            .is_some_and(|last| last.key() >= item.key());
        if is_repeat || version.segment(item.position.segment).is_none() {
            return true;
        }
        self.bytes += item.data_bytes as usize;
        let fits = self.bounds.admits(self.items.len(), self.bytes);
        if fits {
            self.items.push(*item);
        }
        fits
    }
}

/// As many of a stream's unwritten items as a selection could take, and the one that would end it.
/// They must be taken with the version, before a checkpoint can move them into a newer run.
fn unwritten(shared: &Shared, version: &Version, from: Key, bounds: Bounds) -> Vec<Item> {
    let mut selection = Selection::new(bounds);
    let recent = shared.recent.borrow();
    let refused = recent
        .all_from(from)
        .find(|item| !selection.push(version, item));
    selection.items.extend(refused);
    selection.items
}

async fn select(
    shared: &Shared,
    version: &Version,
    from: Key,
    unwritten: &[Item],
    bounds: Bounds,
) -> Result<Vec<Item>, ReadError> {
    let mut selection = Selection::new(bounds);
    let mut unwritten = unwritten.iter().peekable();
    let mut cursor = Cursor::new(
        Source::Cache(shared.index_reader()),
        &version.runs,
        from..=(from.0, u64::MAX),
    );
    while selection.items.len() < bounds.items_max {
        let items = match cursor.next(&|fence| version.may_hold(fence)).await {
            Ok(Some(items)) => items,
            Ok(None) => {
                unwritten.all(|item| selection.push(version, item));
                break;
            }
            Err(error) if selection.items.is_empty() => return Err(error),
            Err(_) => break,
        };
        // In an unordered stream, unwritten items fall between those of the runs.
        let has_room = items.iter().all(|item| {
            let earlier = || unwritten.next_if(|next| next.key() < item.key());
            (std::iter::from_fn(earlier).chain([item])).all(|item| selection.push(version, item))
        });
        if !has_room {
            break;
        }
    }
    Ok(selection.items)
}

/// A stream's items from an offset on. `version` must be the current one when this is first polled.
pub(super) async fn select_current(
    shared: &Shared,
    version: &Version,
    from: Key,
    bounds: Bounds,
) -> Result<Vec<Item>, ReadError> {
    let unwritten = unwritten(shared, version, from, bounds);
    select(shared, version, from, &unwritten, bounds).await
}

/// The first `count` items of a stream from an offset on, or a few thousand if `count` is more.
pub(crate) async fn items(
    shared: &Shared,
    from: Key,
    count: usize,
) -> Result<Vec<Item>, ReadError> {
    select_current(
        shared,
        &shared.version(),
        from,
        Bounds::new(count, usize::MAX),
    )
    .await
}

pub(crate) async fn read_each(
    shared: &Shared,
    stream: u64,
    offsets: &[u64],
    bytes_max: usize,
) -> Result<(Vec<Bytes>, usize), ReadError> {
    let (version, one) = (shared.version(), Bounds::new(1, usize::MAX));
    let offsets = &offsets[..offsets.len().min(SCATTERED_MAX)];
    let of_offset = |offset: &u64| unwritten(shared, &version, (stream, *offset), one);
    let unwritten: Vec<_> = offsets.iter().map(of_offset).collect();
    let (mut selection, mut done) = (Selection::new(Bounds::new(ENTRIES_MAX, bytes_max)), 0);
    for (&offset, unwritten) in offsets.iter().zip(&unwritten) {
        let last = selection.items.last();
        if last.is_none_or(|last| last.place.last_offset < offset) {
            let found = select(shared, &version, (stream, offset), unwritten, one).await?;
            if !found.iter().all(|item| selection.push(&version, item)) {
                break;
            }
        }
        done += 1;
        pace().await;
    }
    let mut found = Vec::with_capacity(selection.items.len());
    let mut take = |_: &Item, entry: Entry| found.push(entry.data);
    fetch(shared, &version, &selection.items, &mut take).await?;
    Ok((found, done))
}

/// Gives `take` the entries of `items` in order, up to the first fault.
pub(crate) async fn fetch<T: Located>(
    shared: &Shared,
    version: &Version,
    items: &[T],
    take: &mut dyn FnMut(&T, Entry),
) -> Result<(), ReadError> {
    let bytes: usize = items.iter().map(T::data_bytes).sum();
    let (is_long, traffic) = (bytes > SHORT_READ_BYTES, &shared.read_traffic);
    let _gathered = match is_long {
        true => Some(traffic.gather(bytes).await),
        false => None,
    };
    let (mut pieces, mut reads) = (pieces(version, items).peekable(), InOrder::new());
    let (mut partial, mut bytes_in_flight) = (None, 0);
    loop {
        while reads.len() < READS_IN_FLIGHT_MAX
            && bytes_in_flight < BYTES_IN_FLIGHT_MAX
            && let Some(piece) = pieces.peek()
        {
            let handle = match shared.dir.reader(piece.extent.segment.name()).await {
                Ok(handle) => handle,
                Err(_) if reads.len() > 0 => break,
                Err(error) => return Err(error),
            };
            let mut turn = None;
            if is_long && (shared.is_active() || traffic.has_other_writes(shared.host.now())) {
                let write_bytes = shared.writer.borrow().unflushed_bytes;
                turn = traffic
                    .turn(piece.len, bytes, write_bytes, reads.len() == 0)
                    .await;
                if turn.is_none() {
                    break;
                }
            }
            let piece = pieces.next().expect("it was peeked at");
            bytes_in_flight += piece.len as u64;
            let read = handle.file.read(piece.start, piece.len);
            reads.push((piece, handle, turn), read);
        }
        let Some(((piece, handle, turn), result)) = reads.next().await else {
            return Ok(());
        };
        let buffer = handle.finish_read(piece.start, piece.len, result).await?;
        drop(turn);
        bytes_in_flight -= piece.len as u64;
        shared.count(|stats| stats.read_bytes += piece.len as u64);
        let items = &items[piece.extent.items.clone()];
        if piece.len as u64 == piece.extent.len() {
            for item in items {
                let stored = piece.extent.entry(&shared.dir, &buffer, item)?;
                take(item, stored.with_data(Bytes::copy_from_slice(stored.data)));
            }
        } else if let Some(entry) = piece.add_to(&mut partial, &shared.dir, &buffer, &items[0])? {
            take(&items[0], entry);
        }
        drop(buffer);
        pace().await;
    }
}

/// One request to the disk: a whole extent, or a part of one that has a single large entry.
struct Piece {
    extent: Extent,
    start: u64,
    len: usize,
}

fn pieces(version: &Version, items: &[impl Located]) -> impl Iterator<Item = Piece> {
    let mut next = 0;
    let extents = std::iter::from_fn(move || {
        let segment = version.segment(items.get(next)?.position().segment);
        let extent = Extent::covering(items, next, segment.expect("it was selected").clone());
        next = extent.items.end;
        Some(extent)
    });
    extents.flat_map(|extent| {
        extent
            .bytes
            .clone()
            .step_by(READ_BYTES_MAX as usize)
            .map(move |start| Piece {
                len: (extent.bytes.end - start).min(READ_BYTES_MAX) as usize,
                extent: extent.clone(),
                start,
            })
    })
}

impl Piece {
    /// Adds what was read to the entry of `item`, and gives that once it is whole.
    fn add_to(
        &self,
        partial: &mut Option<PartialEntry>,
        dir: &Dir,
        buffer: &[u8],
        item: &impl Located,
    ) -> Result<Option<Entry>, ReadError> {
        let (segment, offset) = (&self.extent.segment, item.position().offset);
        let damage = || dir.damage(segment.name(), offset, DamageKind::Entry);
        let entry = match partial.take() {
            Some(mut entry) => {
                entry.add(buffer);
                entry
            }
            None => (buffer.get((offset - self.start) as usize..))
                .and_then(|first| PartialEntry::begin(first, item.data_bytes()))
                .ok_or_else(damage)?,
        };
        if self.start + (self.len as u64) < self.extent.bytes.end {
            *partial = Some(entry);
            return Ok(None);
        }
        Ok(Some(
            entry.finish(segment.nonce, offset).ok_or_else(damage)?,
        ))
    }
}

/// The entries before any fault are returned. The read that starts at the fault reports it.
pub(crate) async fn read(
    shared: &Shared,
    from: Key,
    bytes_max: usize,
) -> Result<Vec<Bytes>, ReadError> {
    let (version, bounds) = (shared.version(), Bounds::new(ENTRIES_MAX, bytes_max));
    let items = select_current(shared, &version, from, bounds).await?;
    let mut found = Vec::with_capacity(items.len());
    let mut take = |_: &Item, entry: Entry| found.push(entry.data);
    match fetch(shared, &version, &items, &mut take).await {
        Err(error) if found.is_empty() => Err(error),
        _ => Ok(found),
    }
}
