//! Reads applied entries by their Raft index, for a follower that is behind.

use crate::api::Entry;
use crate::error::{DamageKind, ReadError};
use crate::format::Position;
use crate::scan::Scanner;
use crate::shared::Shared;
use crate::suffix::{holder, segments};

/// Ends a call that has found something, however much of what it read was padding.
const SCAN_BYTES_MAX: u64 = 8 << 20;

pub(crate) fn first_index(shared: &Shared) -> u64 {
    let version = shared.version();
    let first = segments(&version)
        .map(|segment| segment.first_applied.get())
        .find(|index| *index > 0);
    first
        .unwrap_or(u64::MAX)
        .min(shared.writer.borrow().unapplied.applied_index + 1)
}

/// Reads no further than the end of the segment that holds `from_index`.
pub(crate) async fn entries(
    shared: &Shared,
    from_index: u64,
    bytes_max: usize,
    is_current: &dyn Fn(u64, u64) -> bool,
) -> Result<Vec<Entry>, ReadError> {
    let (applied_index, durable) = {
        let writer = shared.writer.borrow();
        (writer.unapplied.applied_index, writer.durable.position)
    };
    let segment = holder(&shared.version(), from_index).cloned();
    let Some(segment) = segment.filter(|_| from_index <= applied_index) else {
        return Ok(Vec::new());
    };
    let mut scanner = Scanner::gentle(shared.dir.reader(segment.name()).await?, &segment);
    if durable.segment == segment.id {
        scanner.bytes = durable.offset;
    }
    let mut offset = shared.suffix.borrow().start_offset(segment.id, from_index);
    let (mut found, mut bytes, scan_end) = (Vec::new(), 0, offset + SCAN_BYTES_MAX);
    let next_index = |found: &Vec<Entry>| from_index + found.len() as u64;
    'flushes: while found.is_empty() || (offset < scan_end && next_index(&found) <= applied_index) {
        let Some(header) = scanner.header(offset).await? else {
            break;
        };
        let Some(entries) = scanner.entries(&header).await? else {
            break;
        };
        for (_, entry) in entries {
            if entry.index != next_index(&found) {
                continue;
            }
            if entry.index > applied_index
                || (bytes + entry.data.len() > bytes_max && !found.is_empty())
            {
                break 'flushes;
            }
            if is_current(entry.index, entry.term) {
                bytes += entry.data.len();
                found.push(entry);
            }
        }
        offset = header.end().position.offset;
    }
    if found.is_empty() {
        return Err(shared
            .dir
            .damage(segment.name(), offset, DamageKind::Flush)
            .into());
    }
    let flush = Position {
        segment: segment.id,
        offset,
    };
    shared
        .suffix
        .borrow_mut()
        .note_read(next_index(&found), flush);
    Ok(found)
}
