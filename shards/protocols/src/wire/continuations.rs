//! Where one connection's CONSUME replies ended.
//!
//! A read starts at its group's commit if that is later than its own offset, and the commit may
//! live on another core. A client that goes on from its last reply has had that checked.
//!
//! A reply has no field for the records that a filter passed over, so that is kept here too.

use std::hash::BuildHasher;
use std::ops::Range;

use millrace_state::PartitionId;
use millrace_state::filter::Filter;
use millrace_state::groups::MemberHash;
use rustc_hash::{FxBuildHasher, FxHashMap};

/// Reads of further partitions look the commit up each time.
const READERS_MAX: usize = 1024;
/// The bytes of filter text that one connection's notes may hold. The oldest note goes first.
const FILTER_BYTES_MAX: usize = 16 << 10;

/// A group reading a partition. The name is hashed to keep it small; a collision can only make
/// a client get the offset that it asked for.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Reader(u64, PartitionId);

impl Reader {
    pub fn new(group: &str, partition: PartitionId) -> Self {
        Self(FxBuildHasher.hash_one(group), partition)
    }
}

/// The commit must be checked again when this changes.
pub(super) fn member_filter_hash(member: Option<MemberHash>, filter: &Filter) -> u64 {
    FxBuildHasher.hash_one((member, filter.tags(), filter.sql()))
}

#[derive(Default)]
pub struct Continuations {
    /// With the offset, a hash of the member and the filter that were checked with the commit.
    ends: FxHashMap<Reader, (u64, u64)>,
    /// For each reader with a filter, offsets that hold no match.
    skipped: Vec<(Reader, Filter, Range<u64>)>,
}

impl Continuations {
    pub(super) fn continues(&self, reader: Reader, offset: u64, member_filter_hash: u64) -> bool {
        self.ends.get(&reader) == Some(&(offset, member_filter_hash))
    }

    pub(super) fn ended_at(&mut self, reader: Reader, offset: u64, member_filter_hash: u64) {
        if self.ends.len() < READERS_MAX || self.ends.contains_key(&reader) {
            self.ends.insert(reader, (offset, member_filter_hash));
        }
    }

    /// The first offset from `offset` on that may match `filter`.
    pub(super) fn skip(&self, reader: Reader, filter: &Filter, offset: u64) -> u64 {
        let covers = |(own, with, range): &&(Reader, Filter, Range<u64>)| {
            *own == reader && with == filter && range.contains(&offset)
        };
        self.skipped
            .iter()
            .find(covers)
            .map_or(offset, |note| note.2.end)
    }

    pub(super) fn note_skipped(&mut self, reader: Reader, filter: Filter, offsets: Range<u64>) {
        if filter.is_all() {
            return;
        }
        self.skipped.retain(|note| note.0 != reader);
        // Readers with the same filter share it, and count it once.
        let known = self.skipped.last().filter(|note| note.1 == filter);
        let filter = known.map_or(filter, |note| note.1.clone());
        self.skipped.push((reader, filter, offsets));
        while self.skipped.len() > READERS_MAX || self.filter_bytes() > FILTER_BYTES_MAX {
            self.skipped.remove(0);
        }
    }

    fn filter_bytes(&self) -> usize {
        let shared = self.skipped.chunk_by(|one, other| one.1 == other.1);
        let texts = shared.flat_map(|notes| [notes[0].1.tags(), notes[0].1.sql()]);
        texts.flatten().map(str::len).sum()
    }

    /// The connection itself has committed `offset`, which may be past its last reply.
    pub(super) fn committed(&mut self, reader: Reader, offset: u64) {
        if self.ends.get(&reader).is_some_and(|&(end, _)| end < offset) {
            self.ends.remove(&reader);
        }
    }
}
