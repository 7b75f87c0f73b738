//! The suffix of the log that the cleaner has not broken, from which applied entries can be read by
//! index for a follower that is behind.
//!
//! Each of the log's own segments remembers the first applied entry in it. Marks in memory only
//! shorten the scan from there.

use std::collections::VecDeque;
use std::rc::Rc;

use crate::format::{BLOCK, Position};
use crate::manifest::{Origin, Segment, Version};

const MARK_SPACING_BYTES: u64 = 1 << 20;
const MARKS_MAX: usize = 4096;
const RESUMES_MAX: usize = 16;

/// An index, and the start of a flush that is not after that entry's.
type Mark = (u64, Position);

/// A request to keep the entries from `index` on, within `bytes_max` of segments.
#[derive(Clone, Copy)]
pub(crate) struct Keep {
    pub index: u64,
    pub bytes_max: u64,
}

#[derive(Default)]
pub(crate) struct Suffix {
    /// Left as entries are applied, by rising index.
    marks: VecDeque<Mark>,
    /// Where the latest reads ended.
    resumes: VecDeque<Mark>,
    pub keep: Option<Keep>,
    /// The owner wants the entries from this index on kept, whatever their size.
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

    /// Remembers that a read which ended before `index` can go on from `flush`.
    pub fn note_read(&mut self, index: u64, flush: Position) {
        if self.resumes.len() == RESUMES_MAX {
            self.resumes.pop_front();
        }
        self.resumes.push_back((index, flush));
    }

    /// Where in `segment` to start scanning for the entry at `index`.
    pub fn start_offset(&self, segment: u64, index: u64) -> u64 {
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
pub(crate) fn segments(version: &Version) -> impl DoubleEndedIterator<Item = &Rc<Segment>> {
    let first = version
        .segments
        .partition_point(|segment| segment.id < version.unbroken_from);
    version.segments[first..]
        .iter()
        .filter(|segment| segment.origin == Origin::Log)
}

pub(crate) fn holder(version: &Version, index: u64) -> Option<&Rc<Segment>> {
    segments(version).rfind(|segment| (1..=index).contains(&segment.first_applied.get()))
}
