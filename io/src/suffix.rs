//! The suffix of the log that the cleaner has not broken, from which applied entries can be read by
//! index for a follower that is behind.
//!
//! Each of the log's own segments remembers the first applied entry in it. Marks in memory only
//! shorten the scan from there.

use std::collections::VecDeque;
use std::rc::Rc;

use crate::api::Entry;
use crate::error::{DamageKind, ReadError};
use crate::format::{BLOCK, Position};
use crate::manifest::{Origin, Segment, Version};
use crate::scan::Scanner;
use crate::shared::Shared;

const MARK_SPACING_BYTES: u64 = 1 << 20;
const MARKS_MAX: usize = 4096;
const RESUMES_MAX: usize = 16;
/// Ends a call that has found something, however much of what it read was padding.
const SCAN_BYTES_MAX: u64 = 8 << 20;

/// An index, and the start of a flush that is not after that entry's.
type Mark = (u64, Position);

#[derive(Default)]
pub(crate) struct Suffix {
    /// Left as entries are applied, by rising index.
    marks: VecDeque<Mark>,
    /// Where the latest reads ended.
    resumes: VecDeque<Mark>,
    /// The owner wants the entries from this index on kept, within this many bytes.
    pub keep: Option<(u64, u64)>,
    /// The same, whatever their size.
    pub hold: Option<u64>,
}

impl Suffix {
    pub fn note_applied(
        &mut self,
        version: &Version,
        index: u64,
        entry: Position,
        flush: Position,
    ) {
        let last = self
            .marks
            .back()
            .map(|(_, position)| *position)
            .filter(|last| last.segment == entry.segment);
        let offset = if flush.segment == entry.segment {
            flush.offset
        } else {
            BLOCK
        };
        match last {
            Some(last) if offset < last.offset + MARK_SPACING_BYTES => return,
            Some(_) => {}
            None => version
                .segment(entry.segment)
                .expect("it is not yet cleaned")
                .note_applied(index),
        }
        if self.marks.len() == MARKS_MAX {
            self.marks.pop_front();
        }
        self.marks.push_back((index, Position { offset, ..entry }));
    }

    fn start_offset(&self, segment: u64, index: u64) -> u64 {
        let mark = self
            .marks
            .range(..self.marks.partition_point(|(marked, _)| *marked <= index))
            .next_back();
        let usable = self
            .resumes
            .iter()
            .chain(mark)
            .filter(|(marked, at)| *marked <= index && at.segment == segment);
        usable.map(|(_, at)| at.offset).max().unwrap_or(BLOCK)
    }
}

/// The segments of the suffix, in order.
fn segments(version: &Version) -> impl DoubleEndedIterator<Item = &Rc<Segment>> {
    let first = version
        .segments
        .partition_point(|segment| segment.id < version.unbroken_from);
    version.segments[first..]
        .iter()
        .filter(|segment| segment.origin == Origin::Log)
}

fn holder(version: &Version, index: u64) -> Option<&Rc<Segment>> {
    segments(version).rfind(|segment| (1..=index).contains(&segment.first_applied.get()))
}

pub(crate) fn first_index(shared: &Shared) -> u64 {
    let version = shared.version();
    let first = segments(&version)
        .map(|segment| segment.first_applied.get())
        .find(|index| *index > 0);
    first
        .unwrap_or(u64::MAX)
        .min(shared.writer.borrow().unapplied.applied_index + 1)
}

/// The first segment that the cleaner must leave alone for the sake of followers.
pub(crate) fn kept_from(shared: &Shared) -> u64 {
    let suffix = shared.suffix.borrow();
    let wishes = [suffix.keep, suffix.hold.map(|index| (index, u64::MAX))];
    let kept = wishes
        .into_iter()
        .flatten()
        .map(|wish| kept_for(shared, wish));
    kept.min().unwrap_or(u64::MAX)
}

fn kept_for(shared: &Shared, (index, mut bytes_left): (u64, u64)) -> u64 {
    if index > shared.writer.borrow().unapplied.applied_index || shared.space.borrow().is_full {
        return u64::MAX;
    }
    let version = shared.version();
    let (first, end) = (
        holder(&version, index).map_or(0, |segment| segment.id),
        version.older().replay.position.segment,
    );
    let mut kept_from = u64::MAX;
    for segment in segments(&version)
        .rev()
        .filter(|segment| (first..end).contains(&segment.id))
    {
        let Some(left) = bytes_left.checked_sub(segment.bytes.get()) else {
            break;
        };
        (kept_from, bytes_left) = (segment.id, left);
    }
    kept_from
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
    let resumes = &mut shared.suffix.borrow_mut().resumes;
    if resumes.len() == RESUMES_MAX {
        resumes.pop_front();
    }
    resumes.push_back((
        next_index(&found),
        Position {
            segment: segment.id,
            offset,
        },
    ));
    Ok(found)
}
