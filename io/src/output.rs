//! Writes entries that are already committed into new segments, one for each class of expiry. The
//! cleaner, an import and a repair all make their segments this way.
//!
//! Such a segment is a chain of flushes like any other, so one reader serves every kind.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::collections::btree_map::Entry as MapEntry;
use std::rc::Rc;

use crate::api::Entry;
use crate::dir::{Appender, BACKGROUND_IO_BYTES, Dir, Name};
use crate::error::{IoError, JobError};
use crate::format::{BLOCK, ENTRY_HEADER_BYTES, FLUSH_HEADER_BYTES, FlushHeader, Link, Position};
use crate::liveness::StreamRule;
use crate::manifest::{Origin, Segment};

/// Streams of one class lose their entries at about the same age.
fn class_of(rule: Option<&StreamRule>) -> u8 {
    match rule {
        Some(StreamRule {
            compaction: Some(_),
            ..
        }) => u8::MAX,
        Some(StreamRule {
            retention_ms: Some(ms),
            ..
        }) => (ms / 10_000 + 1).ilog(4).min(12) as u8,
        _ => u8::MAX - 1,
    }
}

/// A segment whose contents are durable, though not yet its name, and the bytes of its entries.
pub(crate) type Finished = (Rc<Segment>, u64);

struct Output {
    segment: Segment,
    file: Appender,
    head: Link,
    entries: Vec<Entry>,
    flush_bytes: usize,
    entry_bytes: u64,
}

impl Output {
    async fn create(dir: &Dir, (id, nonce): (u64, u64), class: u8) -> Result<Self, IoError> {
        let mut file = Appender::create(dir, Name::Segment(id), id, nonce).await?;
        file.pad_to_block();
        Ok(Self {
            segment: Segment::new(id, nonce, Origin::Cleaner { class }, 0),
            file,
            head: Link {
                position: Position {
                    segment: id,
                    offset: BLOCK,
                },
                previous: 0,
            },
            entries: Vec::new(),
            flush_bytes: FLUSH_HEADER_BYTES,
            entry_bytes: 0,
        })
    }

    async fn flush(&mut self) -> Result<(), IoError> {
        let mut header = FlushHeader {
            nonce: self.segment.nonce,
            start: self.head,
            ..FlushHeader::default()
        };
        let parts = header.encode_apart(self.entries.iter());
        self.entries.clear();
        (self.head, self.flush_bytes) = (header.end(), FLUSH_HEADER_BYTES);
        for part in parts {
            self.file.put(&part).await?;
        }
        Ok(())
    }

    async fn finish(mut self) -> Result<Finished, JobError> {
        if !self.entries.is_empty() {
            self.flush().await?;
        }
        let bytes = Cell::new(self.file.finish().await?);
        Ok((
            Rc::new(Segment {
                initialized_bytes: bytes.clone(),
                bytes,
                ..self.segment
            }),
            self.entry_bytes,
        ))
    }
}

pub(crate) struct Outputs {
    segment_bytes: u64,
    open: BTreeMap<u8, Output>,
    finished: Vec<Finished>,
}

impl Outputs {
    /// A segment is ended once it reaches `segment_bytes`.
    pub fn new(segment_bytes: u64) -> Self {
        Self {
            segment_bytes,
            open: BTreeMap::new(),
            finished: Vec::new(),
        }
    }

    /// Returns where the entry will lie, and whether this call wrote to the disk. `identify` gives
    /// the id and nonce of a new segment.
    pub async fn push(
        &mut self,
        dir: &Dir,
        rule: Option<&StreamRule>,
        entry: Entry,
        identify: impl FnOnce() -> (u64, u64),
    ) -> Result<(Position, bool), JobError> {
        let mut open = match self.open.entry(class_of(rule)) {
            MapEntry::Occupied(open) => open,
            MapEntry::Vacant(open) => {
                let output = Output::create(dir, identify(), *open.key()).await?;
                open.insert_entry(output)
            }
        };
        let output = open.get_mut();
        let mut position = output.head.position;
        position.offset += output.flush_bytes as u64;
        let bytes = ENTRY_HEADER_BYTES + entry.data.len();
        output.flush_bytes += bytes;
        output.entry_bytes += bytes as u64;
        output.entries.push(entry);
        if position.offset + bytes as u64 >= self.segment_bytes {
            self.finished.push(open.remove().finish().await?);
        } else if output.flush_bytes >= BACKGROUND_IO_BYTES {
            output.flush().await?;
        } else {
            return Ok((position, false));
        }
        Ok((position, true))
    }

    pub async fn finish(mut self) -> Result<Vec<Finished>, JobError> {
        for output in self.open.into_values() {
            self.finished.push(output.finish().await?);
        }
        Ok(self.finished)
    }
}
