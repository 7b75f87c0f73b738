//! Where one connection's CONSUME replies ended.
//!
//! A read starts at its group's commit if that is later than its own offset, and the commit may
//! live on another core. A client that goes on from its last reply has had that checked.

use std::hash::BuildHasher;

use millrace_state::PartitionId;
use rustc_hash::{FxBuildHasher, FxHashMap};

/// Reads of further partitions look the commit up each time.
const READERS_MAX: usize = 1024;

/// A group reading a partition. The name is hashed to keep it small; a collision can only make
/// a client get the offset that it asked for.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Reader(u64, PartitionId);

impl Reader {
    pub fn new(group: &str, partition: PartitionId) -> Self {
        Self(FxBuildHasher.hash_one(group), partition)
    }
}

#[derive(Default)]
pub(crate) struct Continuations(FxHashMap<Reader, u64>);

impl Continuations {
    pub(super) fn continues(&self, reader: Reader, offset: u64) -> bool {
        self.0.get(&reader) == Some(&offset)
    }

    pub(super) fn ended_at(&mut self, reader: Reader, offset: u64) {
        if self.0.len() < READERS_MAX || self.0.contains_key(&reader) {
            self.0.insert(reader, offset);
        }
    }

    /// The connection itself has committed `offset`, which may be past its last reply.
    pub(super) fn committed(&mut self, reader: Reader, offset: u64) {
        if self.0.get(&reader).is_some_and(|&end| end < offset) {
            self.0.remove(&reader);
        }
    }
}
