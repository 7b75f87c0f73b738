//! Reads entries from segments: neighbours share one read, several reads are in flight, and every
//! entry is verified before anyone sees it.

use std::ops::Range;
use std::rc::Rc;

use bytes::Bytes;

use crate::dir::Dir;
use crate::error::{DamageKind, ReadError};
use crate::format::{BLOCK, StoredEntry};
use crate::index::cursor::{Cursor, Source};
use crate::index::{Item, Key};
use crate::manifest::{Segment, Version};
use crate::shared::Shared;
use crate::task::InOrder;

/// Reading over a gap this small is cheaper than a second read.
const GAP_BYTES_MAX: u64 = 8 << 10;
const READ_BYTES_MAX: u64 = 256 << 10;
const READS_IN_FLIGHT_MAX: usize = 32;
const BYTES_IN_FLIGHT_MAX: u64 = 1 << 20;
/// Bounds the work of one call when entries are tiny.
const ENTRIES_MAX: usize = 4096;

/// One read, which covers some consecutive items of a list.
pub(crate) struct Extent {
    pub segment: Rc<Segment>,
    pub bytes: Range<u64>,
    pub items: Range<usize>,
}

impl Extent {
    /// The read that serves `items[first]` and as many of the next as lie close behind it.
    pub fn covering(items: &[Item], first: usize, segment: Rc<Segment>) -> Self {
        let start = items[first].position.offset / BLOCK * BLOCK;
        let (mut end, mut after) = (
            items[first].position.offset + items[first].stored_bytes(),
            first + 1,
        );
        while let Some(next) = items.get(after)
            && next.position.segment == segment.id
            && (end..=end + GAP_BYTES_MAX).contains(&next.position.offset)
            && next.position.offset + next.stored_bytes() - start <= READ_BYTES_MAX
        {
            (end, after) = (next.position.offset + next.stored_bytes(), after + 1);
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
        item: &Item,
    ) -> Result<StoredEntry<'a>, ReadError> {
        let offset = item.position.offset;
        buffer
            .get((offset - self.bytes.start) as usize..)
            .and_then(|bytes| StoredEntry::decode(bytes, self.segment.nonce, offset))
            .filter(|stored| stored.data.len() == item.data_bytes as usize)
            .ok_or_else(|| {
                dir.damage(self.segment.name(), offset, DamageKind::Entry)
                    .into()
            })
    }
}

/// The items that one read will return.
struct Selection {
    items: Vec<Item>,
    bytes: usize,
    bytes_max: usize,
}

impl Selection {
    /// Takes items in order. Returns whether there is room for more.
    fn extend(&mut self, version: &Version, items: &[Item]) -> bool {
        for item in items {
            let is_repeat = self
                .items
                .last()
                .is_some_and(|last| last.key() >= item.key());
            if is_repeat || version.segment(item.position.segment).is_none() {
                continue;
            }
            self.bytes += item.data_bytes as usize;
            if self.items.len() == ENTRIES_MAX
                || (self.bytes > self.bytes_max && !self.items.is_empty())
            {
                return false;
            }
            self.items.push(*item);
        }
        true
    }
}

async fn select(
    shared: &Shared,
    version: &Version,
    from: Key,
    bytes_max: usize,
) -> Result<Vec<Item>, ReadError> {
    // Taken with the version, before a checkpoint can move these items into a newer run.
    let mut recent = Selection {
        items: Vec::new(),
        bytes: 0,
        bytes_max,
    };
    recent.extend(version, shared.recent.borrow().items_from(from));

    let mut selection = Selection {
        items: Vec::new(),
        bytes: 0,
        bytes_max,
    };
    let mut cursor = Cursor::new(
        Source::Cache(shared),
        &version.runs,
        from..=(from.0, u64::MAX),
    );
    loop {
        match cursor.next(&|fence| version.may_hold(fence)).await {
            Ok(Some(items)) if selection.extend(version, items) => {}
            Ok(None) => {
                selection.extend(version, &recent.items);
                return Ok(selection.items);
            }
            Err(error) if selection.items.is_empty() => return Err(error),
            Ok(Some(_)) | Err(_) => return Ok(selection.items),
        }
    }
}

/// Gives `take` the entries of `items` in order, up to the first fault.
pub(crate) async fn fetch(
    shared: &Shared,
    version: &Version,
    items: &[Item],
    take: &mut dyn FnMut(&Item, StoredEntry<'_>),
) -> Result<(), ReadError> {
    let mut reads = InOrder::new();
    let (mut next, mut bytes_in_flight) = (0, 0);
    loop {
        while next < items.len()
            && reads.len() < READS_IN_FLIGHT_MAX
            && bytes_in_flight < BYTES_IN_FLIGHT_MAX
        {
            let segment = version
                .segment(items[next].position.segment)
                .expect("it was selected");
            let extent = Extent::covering(items, next, segment.clone());
            let handle = match shared.dir.reader(segment.name()).await {
                Ok(handle) => handle,
                Err(_) if reads.len() > 0 => break,
                Err(error) => return Err(error),
            };
            (next, bytes_in_flight) = (extent.items.end, bytes_in_flight + extent.len());
            let read = handle.file.read(extent.bytes.start, extent.len() as usize);
            reads.push((extent, handle), read);
        }
        let Some(((extent, handle), result)) = reads.next().await else {
            return Ok(());
        };
        let buffer = result.map_err(|cause| handle.error("read", cause))?;
        bytes_in_flight -= extent.len();
        shared.count(|stats| stats.read_bytes += extent.len());
        for item in &items[extent.items.clone()] {
            take(item, extent.entry(&shared.dir, &buffer, item)?);
        }
    }
}

/// The entries before any fault are returned. The read that starts at the fault reports it.
pub(crate) async fn read(
    shared: &Shared,
    from: Key,
    bytes_max: usize,
) -> Result<Vec<Bytes>, ReadError> {
    let version = shared.version();
    let items = select(shared, &version, from, bytes_max).await?;
    let mut found = Vec::with_capacity(items.len());
    let mut take =
        |_: &Item, stored: StoredEntry<'_>| found.push(Bytes::copy_from_slice(stored.data));
    match fetch(shared, &version, &items, &mut take).await {
        Err(error) if found.is_empty() => Err(error),
        _ => Ok(found),
    }
}
