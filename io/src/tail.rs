//! Decides what the end of the checksum chain means, and cuts a torn tail.
//!
//! | Past the end of the chain                                  | Verdict                      |
//! |------------------------------------------------------------|------------------------------|
//! | a header or a checkpoint says that more was durable        | damage: refuse to open       |
//! | no header of this log                                      | the log ends here            |
//! | the next flush's header, without all its entries           | torn: cut                    |
//! | only later headers, none of which says that more was durable | torn out of order: cut     |

use crate::dir::{Appender, Dir, Name};
use crate::disk::BLOCK_BYTES;
use crate::error::{Damage, DamageKind, IoError, JobError};
use crate::format::{BLOCK, FlushHeader, Link, Position};
use crate::scan::Scanner;
use crate::writer::OpenSegment;

const TORN_FILES_MAX: usize = 4;
const TORN_BYTES_MAX: u64 = 8 << 20;
/// A later segment that starts with this many zeros has never been written to.
const UNUSED_BYTES: u64 = 8 << 20;

/// What lies past the end of the chain.
pub(crate) struct Beyond {
    /// The flush headers there, in order, up to the first that proves damage.
    pub headers: Vec<FlushHeader>,
    /// The furthest position that anything says was durable.
    pub durable: Position,
}

/// Searches `segments`, of which the first holds `end`.
pub(crate) async fn search(
    segments: &[OpenSegment],
    end: Position,
    durable: Position,
) -> Result<Beyond, IoError> {
    let mut beyond = Beyond {
        headers: Vec::new(),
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
                if let Some(header) = FlushHeader::decode(block, open.segment.nonce, position) {
                    beyond.durable = beyond.durable.max(header.durable);
                    beyond.headers.push(header);
                    if header.durable > end {
                        return Ok(beyond);
                    }
                }
                offset += BLOCK;
            }
        }
    }
    Ok(beyond)
}

impl Beyond {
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

    /// Saves the torn flushes as file `id` if there is room, then erases their headers.
    pub async fn cut(&self, dir: &Dir, segments: &[OpenSegment], id: u64) -> Result<(), JobError> {
        let holder = |header: &FlushHeader| {
            let id = header.start.position.segment;
            segments
                .iter()
                .find(|open| open.segment.id == id)
                .expect("it was found there")
        };
        let saved = async {
            let names = dir.list().await?;
            let torn = names.iter().filter(|name| matches!(name, Name::Torn(_)));
            for name in torn.rev().skip(TORN_FILES_MAX - 1) {
                dir.remove(*name).await?;
            }
            let mut file = Appender::create(dir, Name::Torn(id), id, 0).await?;
            file.pad_to_block();
            for header in &self.headers {
                let start = header.start.position.offset;
                let room = TORN_BYTES_MAX.saturating_sub(file.position());
                let end = header.end().position.offset.min(start + room);
                file.put(&holder(header).handle.read_range(start, end).await?)
                    .await?;
            }
            file.finish().await?;
            dir.sync().await
        };
        let saved_to = match saved.await {
            Ok(()) => dir.path_of(Name::Torn(id)).display().to_string(),
            Err(JobError::Io(error)) => format!("nowhere ({error})"),
            Err(error) => return Err(error),
        };
        for header in &self.headers {
            let (open, position) = (holder(header), header.start.position.offset);
            let file = dir.path_of(open.segment.name());
            tracing::warn!(file = %file.display(), position, saved_to, "cut a flush that was never durable");
            open.handle.zero(position, BLOCK_BYTES).await?;
        }
        Ok(())
    }
}
