//! Decides what the end of the checksum chain means, and cuts a torn tail.
//!
//! | Past the end of the chain                                  | Verdict                      |
//! |------------------------------------------------------------|------------------------------|
//! | a header or a checkpoint says that more was durable        | damage: refuse to open       |
//! | no trace of a flush                                        | the log ends here            |
//! | the next flush's header, without all its entries           | torn: cut                    |
//! | only the copy of its header, or a header that is damaged   | torn: cut                    |
//! | only later flushes, none of which says that more was durable | torn out of order: cut     |
//!
//! A last flush that was durable and then damaged looks torn too. So before the cut, the owner is
//! given an upper bound on its contents.

use std::collections::BTreeMap;

use millrace_runtime::disk::BLOCK_BYTES;

use crate::api::TornTail;
use crate::dir::{Appender, Dir, Name};
use crate::error::{Damage, DamageKind, IoError, JobError};
use crate::format::{BLOCK, ENTRY_HEADER_BYTES, FlushHeader, Link, Position};
use crate::open_segment::OpenSegment;
use crate::scan::Scanner;

const TORN_FILES_MAX: usize = 4;
const TORN_BYTES_MAX: u64 = 8 << 20;
/// A later segment that starts with this many zeros has never been written to.
const UNUSED_BYTES: u64 = 8 << 20;

/// What lies past the end of the chain.
pub(crate) struct Tail {
    /// The flush headers there, in order, up to the first that proves damage.
    headers: Vec<FlushHeader>,
    /// Every flush that has left a trace, by its start. `None` if it cannot be read.
    flushes: BTreeMap<Position, Option<FlushHeader>>,
    /// The furthest position that anything says was durable.
    durable: Position,
}

/// Searches `segments`, of which the first holds `end`.
pub(crate) async fn search(
    segments: &[OpenSegment],
    end: Position,
    durable: Position,
) -> Result<Tail, IoError> {
    let mut tail = Tail {
        headers: Vec::new(),
        flushes: BTreeMap::new(),
        durable,
    };
    for open in segments {
        let mut scanner = Scanner::new(open.handle.clone(), &open.segment);
        let is_later = open.segment.id != end.segment;
        let (mut offset, mut is_blank) = (if is_later { BLOCK } else { end.offset }, is_later);
        while offset < scanner.bytes && !(is_blank && offset > UNUSED_BYTES) {
            let bytes = scanner.peek(offset).await?;
            if bytes.is_empty() {
                break;
            }
            for block in bytes.chunks(BLOCK_BYTES) {
                is_blank = is_blank && *block == [0; BLOCK_BYTES];
                let position = Position {
                    segment: open.segment.id,
                    offset,
                };
                let nonce = open.segment.nonce;
                if let Some(header) = FlushHeader::decode(block, nonce, position) {
                    tail.durable = tail.durable.max(header.durable);
                    tail.headers.push(header);
                    tail.flushes.insert(position, Some(header));
                    if header.durable > end {
                        return Ok(tail);
                    }
                } else if FlushHeader::is_damaged(block, nonce) {
                    tail.flushes.insert(position, None);
                }
                // A cut by 0.1.0 leaves copies, and the log may have gone on over their flushes.
                let copy = FlushHeader::decode_copy(block, nonce, position);
                if let Some(copy) = copy.filter(|copy| copy.start.position >= end) {
                    let known = tail.flushes.entry(copy.start.position).or_default();
                    known.get_or_insert(copy);
                }
                offset += BLOCK;
            }
        }
    }
    Ok(tail)
}

impl Tail {
    /// The damage, if more was durable than the chain reaches.
    pub fn damage(&self, dir: &Dir, segments: &[OpenSegment], end: Link) -> Option<Damage> {
        if self.durable <= end.position {
            return None;
        }
        // The broken flush is at the end of the chain, or else first in the next segment.
        let here = end.position.segment;
        let went_on_here = self.durable.segment == here
            || self.headers.first().is_some_and(|header| {
                let start = header.start;
                start.position.segment == here
                    || (start.position.offset == BLOCK && start.previous != end.previous)
            });
        Some(match segments.get(1) {
            Some(next) if !went_on_here => {
                dir.damage(next.segment.name(), BLOCK, DamageKind::Flush)
            }
            _ => dir.damage(
                segments[0].segment.name(),
                end.position.offset,
                DamageKind::Flush,
            ),
        })
    }

    /// Whether the first flush to cut is the next of the chain. `None` if there is none.
    pub fn is_in_order(&self, end: Link) -> Option<bool> {
        let (position, header) = self.flushes.first_key_value()?;
        Some(header.map_or(*position == end.position, |it| {
            it.start.previous == end.previous
        }))
    }

    /// The most that the flushes to cut can have held, after a chain that reaches `index`.
    pub async fn bound(
        &self,
        segments: &[OpenSegment],
        mut end: Link,
        mut index: u64,
    ) -> Result<TornTail, IoError> {
        let mut cut = TornTail {
            is_legible: self
                .flushes
                .values()
                .next_back()
                .is_none_or(Option::is_some),
            ..TornTail::default()
        };
        for header in self.flushes.values().flatten() {
            let (start, state) = (header.start.position, header.hard_state);
            let mut count = u64::from(header.entries);
            if header.start.previous != end.previous {
                count += bytes_between(segments, end.position, start) / ENTRY_HEADER_BYTES as u64;
            }
            let open = holder(segments, start);
            let mut scanner = Scanner::gentle(open.handle.clone(), &open.segment);
            let entries = scanner.entries(header).await?.unwrap_or_default();
            let last = entries.last().map(|(_, entry)| (entry.term, entry.index));
            let log_end = last.unwrap_or((state.term, index.saturating_add(count)));
            if count > 0 {
                cut.log_end = cut.log_end.max(log_end);
            }
            (cut.term, cut.vote) = (cut.term, cut.vote).max((state.term, state.vote));
            (end, index) = (header.end(), log_end.1);
        }
        Ok(cut)
    }

    /// Saves the torn flushes as file `id` if there is room, then erases their headers.
    pub async fn cut(&self, dir: &Dir, segments: &[OpenSegment], id: u64) -> Result<(), JobError> {
        let spans = self.flushes.iter().map(|(start, header)| {
            let (open, offset) = (holder(segments, *start), start.offset);
            let end = header.map_or(offset + BLOCK, |header| header.end().position.offset);
            (open, offset, end.min(open.segment.bytes.get()))
        });
        let saved = async {
            let names = dir.list().await?;
            let torn = names.iter().filter(|name| matches!(name, Name::Torn(_)));
            for name in torn.rev().skip(TORN_FILES_MAX - 1) {
                dir.remove(*name).await?;
            }
            let mut file = Appender::create(dir, Name::Torn(id), id, 0).await?;
            file.pad_to_block();
            for (open, start, end) in spans.clone() {
                let room = TORN_BYTES_MAX.saturating_sub(file.position());
                let bytes = open.handle.read_range(start, end.min(start + room)).await?;
                file.put(&bytes).await?;
            }
            file.finish().await?;
            dir.sync().await
        };
        let saved_to = match saved.await {
            Ok(()) => dir.path_of(Name::Torn(id)).display().to_string(),
            Err(JobError::Io(error)) => format!("nowhere ({error})"),
            Err(error) => return Err(error),
        };
        for (open, position, end) in spans {
            let file = dir.path_of(open.segment.name());
            tracing::warn!(file = %file.display(), position, saved_to, "cut a flush that is not whole");
            open.handle.zero(position, BLOCK_BYTES).await?;
            if end - BLOCK > position {
                open.handle.zero(end - BLOCK, BLOCK_BYTES).await?;
            }
        }
        Ok(())
    }
}

fn holder(segments: &[OpenSegment], position: Position) -> &OpenSegment {
    let mut all = segments.iter();
    let found = all.find(|open| open.segment.id == position.segment);
    found.expect("it was found there")
}

fn bytes_between(segments: &[OpenSegment], from: Position, to: Position) -> u64 {
    let passed = segments.iter().map(|open| &open.segment);
    let passed = passed.filter(|segment| (from.segment..to.segment).contains(&segment.id));
    let bytes: u64 = passed.map(|segment| segment.bytes.get()).sum();
    (bytes + to.offset).saturating_sub(from.offset)
}
