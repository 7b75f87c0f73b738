//! Reads many streams in one pass over the log.
//!
//! Streams that were written together lie interleaved, so a read of one fetches a block for each
//! small entry. Here their entries are read in the order in which they lie, and share large reads.
//!
//! Each stream is assured a few entries, so that none starves. The rest of the bytes go to the
//! oldest entries, which keeps the streams abreast, and so the next read dense too.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::collections::binary_heap::PeekMut;
use std::rc::Rc;

use bytes::Bytes;
use millrace_runtime::{join_all, pace, pace_nth};

use super::entries::{self, Bounds, ENTRIES_MAX, Located};
use crate::api::Entry;
use crate::error::ReadError;
use crate::format::Position;
use crate::index::item::Item;
use crate::manifest::Version;
use crate::shared::Shared;

/// Fewer would not repay the search of the index.
const ASSURED_ENTRIES: usize = 8;
/// A stream is also assured an equal part of the bytes, divided by this.
const ASSURED_DIVISOR: usize = 4;
/// Streams that are searched for at once, and the most that their shares may total. That bounds a step.
const GROUP_STREAMS_MAX: usize = 32;
const GROUP_BYTES_MAX: usize = 1 << 20;

/// One stream of [`Log::read_many`](crate::Log::read_many).
#[derive(Clone, Copy, Debug)]
pub struct StreamRead {
    pub stream: u64,
    pub from_offset: u64,
    /// As for [`Log::read`](crate::Log::read).
    pub bytes_max: usize,
    /// How much of it to consider, if that is more than an equal part. The shares should total
    /// somewhat more than the whole read, so that the oldest entries can be preferred.
    pub share_bytes: usize,
}

type StreamResult = Result<Vec<Bytes>, ReadError>;

/// An index item, cut down since a read has tens of thousands.
#[derive(Clone, Copy)]
struct Row {
    position: Position,
    data_bytes: u32,
    /// Its stream's place among those that are read.
    owner: u32,
}

impl Located for Row {
    fn position(&self) -> Position {
        self.position
    }

    fn data_bytes(&self) -> usize {
        self.data_bytes as usize
    }
}

/// What a stream has from its offset on.
enum Source {
    Memory(Vec<Bytes>),
    Disk(Vec<Item>),
}

/// The entries on disk that one stream may get.
#[derive(Default)]
struct Candidates {
    rows: Vec<Row>,
    /// How many it gets for certain.
    assured: usize,
    /// How many it has got.
    chosen: usize,
}

struct Plan {
    /// This and the next have an element for each stream so far.
    results: Vec<StreamResult>,
    candidates: Vec<Candidates>,
    /// What no stream has been given.
    spare_bytes: usize,
    /// The whole, divided among all the streams.
    equal_bytes: usize,
    /// Whether no stream has been given an entry.
    is_empty: bool,
}

pub(crate) async fn read(
    shared: &Shared,
    reads: &[StreamRead],
    bytes_max: usize,
) -> Vec<StreamResult> {
    let version = shared.version();
    let mut plan = Plan {
        results: Vec::new(),
        candidates: Vec::new(),
        spare_bytes: bytes_max,
        equal_bytes: bytes_max / reads.len().max(1),
        is_empty: true,
    };
    plan.search(shared, &version, reads).await;
    let rows = plan.choose().await;
    let mut results = plan.results;
    let mut take = |row: &Row, entry: Entry| {
        if let Ok(found) = &mut results[row.owner as usize] {
            found.push(entry.data);
        }
    };
    if entries::fetch(shared, &version, &rows, &mut take)
        .await
        .is_err()
    {
        read_apart(shared, reads, &rows, &mut results).await;
    }
    results
}

impl Plan {
    /// Adds streams in order while there is room for them.
    async fn search(&mut self, shared: &Shared, version: &Rc<Version>, reads: &[StreamRead]) {
        // After a checkpoint, items that were in memory are in a run that `version` lacks.
        while self.results.len() < reads.len() && Rc::ptr_eq(version, &shared.version()) {
            let (equal_bytes, mut group_bytes) = (self.equal_bytes, 0_usize);
            let rest = reads[self.results.len()..].iter().take(GROUP_STREAMS_MAX);
            let group = rest.map_while(|read| {
                let has_room = group_bytes < GROUP_BYTES_MAX;
                let share_bytes = read.share_bytes.max(equal_bytes).min(read.bytes_max);
                group_bytes = group_bytes.saturating_add(share_bytes);
                has_room.then(|| {
                    find(
                        shared,
                        version,
                        StreamRead {
                            share_bytes,
                            ..*read
                        },
                    )
                })
            });
            let sources = join_all(group).await;
            if !sources.into_iter().all(|source| self.add(source)) {
                return;
            }
            pace().await;
        }
    }

    /// Returns false, and leaves the stream out, if not even its first entry fits.
    fn add(&mut self, source: Result<Source, ReadError>) -> bool {
        let mut candidates = Candidates::default();
        let result = match source {
            Ok(Source::Memory(mut found)) => {
                let Some(count) = self.assure(found.iter().map(Bytes::len), usize::MAX) else {
                    return false;
                };
                found.truncate(count);
                Ok(found)
            }
            Ok(Source::Disk(items)) => {
                let sizes = items.iter().map(Item::data_bytes);
                let Some(count) = self.assure(sizes, self.equal_bytes / ASSURED_DIVISOR) else {
                    return false;
                };
                let row = |item: &Item| Row {
                    position: item.position,
                    data_bytes: item.data_bytes,
                    owner: self.results.len() as u32,
                };
                (candidates.rows, candidates.assured) = (items.iter().map(row).collect(), count);
                Ok(Vec::with_capacity(items.len()))
            }
            Err(error) => Err(error),
        };
        self.results.push(result);
        self.candidates.push(candidates);
        true
    }

    /// Sets bytes aside for a stream's first entries, and counts them. `None` if it has some, and none fits.
    fn assure(
        &mut self,
        sizes: impl Iterator<Item = usize>,
        assured_bytes: usize,
    ) -> Option<usize> {
        let (mut count, mut total) = (0, 0);
        for bytes in sizes {
            total += bytes;
            let is_assured = count < ASSURED_ENTRIES || total <= assured_bytes;
            if !is_assured || (bytes > self.spare_bytes && !self.is_empty) {
                return (count > 0).then_some(count);
            }
            (self.spare_bytes, self.is_empty) = (self.spare_bytes.saturating_sub(bytes), false);
            count += 1;
        }
        Some(count)
    }

    /// The rows to read, in the log's order as far as that keeps each stream's own.
    async fn choose(&mut self) -> Vec<Row> {
        let mut streams = std::mem::take(&mut self.candidates);
        let head = |row: &Row| Reverse((row.position, row.owner));
        let mut heads =
            BinaryHeap::from_iter(streams.iter().filter_map(|it| it.rows.first().map(head)));
        let mut rows = Vec::new();
        loop {
            pace_nth(rows.len()).await;
            let Some(mut oldest) = heads.peek_mut() else {
                return rows;
            };
            let Reverse((_, owner)) = *oldest;
            let stream = &mut streams[owner as usize];
            let row = stream.rows[stream.chosen];
            let cost = if stream.chosen < stream.assured {
                0
            } else {
                row.data_bytes()
            };
            if let Some(spare_bytes) = self.spare_bytes.checked_sub(cost) {
                self.spare_bytes = spare_bytes;
                rows.push(row);
                stream.chosen += 1;
                if let Some(next) = stream.rows.get(stream.chosen) {
                    *oldest = head(next);
                    continue;
                }
            }
            PeekMut::pop(oldest);
        }
    }
}

async fn find(shared: &Shared, version: &Version, read: StreamRead) -> Result<Source, ReadError> {
    let StreamRead {
        stream,
        from_offset,
        bytes_max,
        share_bytes,
    } = read;
    let cached = (shared.recent.borrow()).read_cached(stream, from_offset, share_bytes);
    if let Some(found) = cached {
        return Ok(Source::Memory(found));
    }
    let bounds = Bounds {
        items_max: ENTRIES_MAX,
        bytes_max,
        share_bytes,
        items_min: ASSURED_ENTRIES,
    };
    let items = entries::select_current(shared, version, (stream, from_offset), bounds).await;
    shared.record_damage(items).map(Source::Disk)
}

/// After a fault, each stream that has got nothing is read alone, so that only its own faults fail it.
async fn read_apart(
    shared: &Shared,
    reads: &[StreamRead],
    rows: &[Row],
    results: &mut [StreamResult],
) {
    let mut missing_bytes = vec![None; results.len()];
    for row in rows {
        if results[row.owner as usize]
            .as_ref()
            .is_ok_and(Vec::is_empty)
        {
            *missing_bytes[row.owner as usize].get_or_insert(0) += row.data_bytes();
        }
    }
    let missing = Vec::from_iter(
        (0..)
            .zip(missing_bytes)
            .filter_map(|(at, bytes)| Some((at, bytes?))),
    );
    for group in missing.chunks(GROUP_STREAMS_MAX) {
        let read = |&(at, bytes): &(usize, usize)| {
            entries::read(shared, (reads[at].stream, reads[at].from_offset), bytes)
        };
        for (&(at, _), result) in group.iter().zip(join_all(group.iter().map(read)).await) {
            results[at] = shared.record_damage(result);
        }
        pace().await;
    }
}
