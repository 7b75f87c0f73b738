//! The first batches that a connection's producers have sent, until they are known to be stored.
//!
//! A partition that may have forgotten a producer takes it at any sequence. If its first batch is
//! refused and its second is already on the way, only the connection can tell that it must not.

use std::hash::BuildHasher;

use millrace_wire::batch::Batch;
use rustc_hash::{FxBuildHasher, FxHashSet};

/// At this many, all are dropped, since some may belong to producers that have given up.
const PENDING_MAX: usize = 4096;

/// A hash of a producer id, a topic and a partition number.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Key(u64);

#[derive(Clone, Default)]
pub(crate) struct FirstBatches(FxHashSet<Key>);

/// A batch that is a pending first one, or follows one.
#[derive(Clone, Copy)]
pub(super) struct Opening {
    pub key: Key,
    pub follows_first: bool,
}

impl FirstBatches {
    /// Notes a batch that has arrived, whatever becomes of it.
    pub(super) fn arrive(&mut self, topic: &str, number: i32, records: &[u8]) -> Option<Opening> {
        let batch = Batch::parse(records).ok()?;
        let (id, follows_first) = (batch.producer_id(), batch.base_sequence() != 0);
        if id < 0 || (follows_first && self.0.is_empty()) {
            return None;
        }
        let key = Key(FxBuildHasher.hash_one((id, topic, number)));
        if !follows_first {
            if self.0.len() == PENDING_MAX {
                self.0.clear();
            }
            self.0.insert(key);
        }
        (self.0.contains(&key)).then_some(Opening { key, follows_first })
    }

    /// The partition has stored a batch of the producer, and so knows which comes next.
    pub(super) fn stored(&mut self, key: Key) {
        self.0.remove(&key);
        if self.0.is_empty() {
            self.0.shrink_to_fit();
        }
    }
}
