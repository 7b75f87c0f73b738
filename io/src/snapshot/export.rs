//! Reads a snapshot out of a running log.

use std::collections::{BTreeSet, VecDeque};
use std::rc::Rc;
use std::time::Duration;

use millrace_runtime::{Task, pace};

use super::part::Part;
use crate::api::{Entry, Key};
use crate::copy;
use crate::error::ReadError;
use crate::format::{FRAME_HEADER_BYTES, frame_header};
use crate::index::cursor::{Cursor, Source};
use crate::index::item::Item;
use crate::index::keys::cursor::KeyCursor;
use crate::index::keys::row::{KeyRow, RowKind};
use crate::index::run::Fence;
use crate::liveness::Liveness;
use crate::manifest::Version;
use crate::read::entries;
use crate::shared::Shared;

const PIECE_BYTES: usize = 1 << 20;
const PIECE_CHUNK_BYTES: usize = 128 << 10;
/// A piece of many small entries ends after this long, since its receiver waits only seconds for it.
const PIECE_TIME: Duration = Duration::from_millis(500);
/// The entries that are read between two looks at the clock.
const STEP_ITEMS: usize = 256;
/// An upper bound on a part's size without its payload.
const PART_BYTES: usize = 96;
/// About as many rows go in one piece, since each is sorted and encoded in one slice.
const PIECE_ROWS: usize = 4096;

/// A lane as it was at one applied index. The files that it needs stay on disk until it is dropped.
pub struct Export {
    shared: Rc<Shared>,
    version: Rc<Version>,
    index: u64,
    term: u64,
    /// Becomes `liveness` with the first piece.
    pending_liveness: Option<Task<Liveness>>,
    liveness: Liveness,
    chunks: Option<Box<dyn Iterator<Item = Vec<u8>>>>,
    key_cursor: KeyCursor,
    /// The rows that no run of `version` has.
    pending_rows: Vec<KeyRow>,
    /// The first row of the entry after `index`. A restored backup never gets that entry.
    first_row_ahead: Option<KeyRow>,
    /// The items that no run of `version` has.
    recent: Vec<Item>,
    /// The segments being sent and the key to go on from, then the first segment after them.
    group: Option<(BTreeSet<u64>, Key)>,
    next_segment: u64,
    /// The next entries to send, in the order that they lie in.
    queued: VecDeque<Item>,
    pieces: u64,
    is_done: bool,
}

fn put(piece: &mut Vec<u8>, part: &Part, bytes: &[u8]) {
    postcard::to_io(part, &mut *piece).expect("a part is plain data");
    piece.extend_from_slice(bytes);
}

impl Export {
    pub(crate) fn new(shared: Rc<Shared>) -> Self {
        let (index, term) = {
            let applied = &shared.writer.borrow().unapplied;
            (applied.applied_index, applied.applied_term)
        };
        let (frozen, version) = (shared.owner.freeze(), shared.version());
        let recent = shared.recent.borrow().unwritten();
        let pending_rows = shared.key_rows.borrow().all();
        Self {
            key_cursor: KeyCursor::new(&version.key_runs),
            pending_rows,
            first_row_ahead: shared.first_row_ahead.get(),
            shared,
            version,
            index,
            term,
            pending_liveness: Some(frozen.liveness),
            liveness: Liveness::default(),
            chunks: Some(frozen.chunks),
            recent,
            group: None,
            next_segment: 0,
            queued: VecDeque::new(),
            pieces: 0,
            is_done: false,
        }
    }

    /// The last entry that the snapshot covers.
    pub fn index(&self) -> u64 {
        self.index
    }

    /// That entry's term.
    pub fn term(&self) -> u64 {
        self.term
    }

    /// The next piece for [`Import::put`](super::Import::put): about 1 MiB, or one larger entry.
    /// After an error, or a call that was dropped midway, start a new export.
    pub async fn next(&mut self) -> Result<Option<Vec<u8>>, ReadError> {
        if self.is_done {
            return Ok(None);
        }
        let mut piece = vec![0; FRAME_HEADER_BYTES];
        if let Some(liveness) = self.pending_liveness.take() {
            self.liveness = liveness.await;
            piece = Part::append_start(self.index, self.term, &self.liveness, piece).await;
        } else if !self.put_chunks(&mut piece).await {
            let added = self.put_rows_or_entries(&mut piece).await;
            self.shared.record_damage(added)?;
        }
        let header = frame_header(self.pieces, &piece[FRAME_HEADER_BYTES..]);
        piece[..FRAME_HEADER_BYTES].copy_from_slice(&header);
        self.pieces += 1;
        Ok(Some(piece))
    }

    /// Returns whether there were any left.
    async fn put_chunks(&mut self, piece: &mut Vec<u8>) -> bool {
        while piece.len() < PIECE_CHUNK_BYTES
            && let Some(chunks) = &mut self.chunks
        {
            let Some(chunk) = chunks.next() else {
                self.chunks = None;
                break;
            };
            put(
                piece,
                &Part::Chunk {
                    bytes: chunk.len() as u32,
                },
                &chunk,
            );
            pace().await;
        }
        piece.len() > FRAME_HEADER_BYTES
    }

    async fn put_rows_or_entries(&mut self, piece: &mut Vec<u8>) -> Result<(), ReadError> {
        let mut rows = Vec::new();
        while rows.len() < PIECE_ROWS {
            let more = self.key_cursor.next(&self.shared.dir).await?;
            if more.is_empty() {
                let count = self.pending_rows.len().min(PIECE_ROWS);
                rows.extend(self.pending_rows.drain(..count));
                break;
            }
            rows.extend(more);
        }
        if rows.is_empty() {
            return self.put_entries(piece).await;
        }
        if let Some(first) = self.first_row_ahead {
            rows.retain(|it| {
                it.stream != first.stream || it.offset < first.offset || it.kind == RowKind::Head
            });
        }
        put(piece, &Part::Rows(rows), &[]);
        Ok(())
    }

    async fn put_entries(&mut self, piece: &mut Vec<u8>) -> Result<(), ReadError> {
        while self.queued.is_empty() {
            let Some(mut items) = self.next_items().await? else {
                put(piece, &Part::End, &[]);
                self.is_done = true;
                return Ok(());
            };
            items.retain(|item| {
                !self
                    .liveness
                    .is_dead(item.place.stream, item.place.last_offset)
            });
            pace().await;
            items.sort_unstable_by_key(|item| item.position);
            self.queued = items.into();
        }
        let (mut items, mut bytes) = (Vec::new(), 0);
        let size = |item: &Item| item.data_bytes as usize + PART_BYTES;
        for item in &self.queued {
            if bytes > 0 && bytes + size(item) > PIECE_BYTES {
                break;
            }
            bytes += size(item);
            items.push(*item);
        }
        piece.reserve(bytes);
        let mut found = Vec::with_capacity(items.len());
        let mut take = |item: &Item, entry: Entry| found.push((*item, entry));
        let deadline = self.shared.host.now() + PIECE_TIME;
        for step in items.chunks(STEP_ITEMS) {
            entries::fetch(&self.shared, &self.version, step, &mut take).await?;
            self.queued.drain(..step.len());
            if self.shared.host.now() >= deadline {
                break;
            }
        }
        for (item, entry) in found {
            let part = Part::Entry {
                place: item.place,
                index: entry.index,
                term: entry.term,
                kind: entry.kind,
                bytes: item.data_bytes,
            };
            put(piece, &part, &[]);
            copy::extend(piece, &entry.data).await;
        }
        Ok(())
    }

    /// The next neighbouring segments, as many as have `items_max` items together.
    fn next_group(&mut self, items_max: usize) -> BTreeSet<u64> {
        let (mut group, mut items) = (BTreeSet::new(), 0);
        while let Some(segment) = self.version.segment_from(self.next_segment) {
            items += self
                .version
                .runs
                .iter()
                .filter_map(|run| run.segments.get(&segment.id))
                .sum::<u64>();
            if items > items_max as u64 && !group.is_empty() {
                break;
            }
            group.insert(segment.id);
            self.next_segment = segment.id + 1;
        }
        group
    }

    async fn next_items(&mut self) -> Result<Option<Vec<Item>>, ReadError> {
        // They are sorted in one step.
        let items_max = (self.shared.limits.recent_items / 2).min(16 << 10);
        let (group, from) = self
            .group
            .take()
            .unwrap_or_else(|| (self.next_group(items_max), (0, 0)));
        if group.is_empty() {
            return Ok(Some(std::mem::take(&mut self.recent)).filter(|items| !items.is_empty()));
        }
        let wanted = |fence: &Fence| fence.touches(&group) && fence.may_be_live(&self.liveness);
        let mut cursor = Cursor::new(
            Source::Disk(&self.shared.dir),
            &self.version.runs,
            from..=*Cursor::ALL.end(),
        );
        let mut found: Vec<Item> = Vec::new();
        while let Some(items) = cursor.next(&wanted).await? {
            found.extend(
                items
                    .iter()
                    .filter(|item| group.contains(&item.position.segment)),
            );
            pace().await;
            if found.len() > items_max {
                self.group = found.pop().map(|next| (group, next.key()));
                break;
            }
        }
        Ok(Some(found))
    }
}
