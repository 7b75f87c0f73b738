//! The first batches that a connection's producers have sent, until they are known to be stored.
//!
//! A partition that may have forgotten a producer takes it at any sequence. If its first batch is
//! refused and its second is already on the way, only the connection can tell that it must not.

use std::hash::BuildHasher;
use std::time::Duration;

use millrace_model::batch::Batch;
use millrace_state::producers::ACTIVE_MS;
use rustc_hash::{FxBuildHasher, FxHashMap};

/// At this many, all are dropped, since some may belong to producers that have given up.
const PENDING_MAX: usize = 4096;

/// A hash of a producer id, a topic and a partition number.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Key(u64);

/// Each with the time until which it counts. One may be stored through another connection, and its
/// producer then forgotten.
#[derive(Clone, Default)]
pub struct FirstBatches(FxHashMap<Key, Duration>);

/// A batch that is a pending first one, or follows one.
#[derive(Clone, Copy)]
pub(super) struct FirstBatchState {
    pub key: Key,
    pub follows_first: bool,
}

impl FirstBatches {
    /// Notes a batch that has arrived, whatever becomes of it.
    pub(super) fn note_arrival(
        &mut self,
        topic: &str,
        number: i32,
        records: &[u8],
        now: impl Fn() -> Duration,
    ) -> Option<FirstBatchState> {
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
            self.0
                .insert(key, now() + Duration::from_millis(ACTIVE_MS as u64));
        }
        let is_pending = self.0.get(&key).is_some_and(|until| now() < *until);
        is_pending.then_some(FirstBatchState { key, follows_first })
    }

    /// The partition has stored a batch of the producer, and so knows which comes next.
    pub(super) fn stored(&mut self, key: Key) {
        self.0.remove(&key);
        if self.0.is_empty() {
            self.0.shrink_to_fit();
        }
    }
}
