//! Which partition each of a connection's offsets came from.
//!
//! A queue is named by topic and number alone. Once its topic is truncated or made anew, the offset
//! that a consumer holds is of another log, and reading from it would skip records.

use std::collections::HashMap;
use std::hash::BuildHasher;

use millrace_broker::api::GroupQueue;
use millrace_model::PartitionId;
use millrace_state::Error;

/// At this many, all are forgotten, and those in use come back with their next pulls.
const QUEUES_MAX: usize = 1024;

/// By a hash of group, topic and number.
#[derive(Default)]
pub(super) struct Origins(HashMap<u64, PartitionId>);

impl Origins {
    fn key(&self, queue: GroupQueue<'_>) -> u64 {
        (self.0.hasher()).hash_one((queue.group, &queue.topic.name, queue.partition))
    }

    /// Whether the client's offset in `queue` is of a partition that has been replaced.
    pub fn is_stale(&self, queue: GroupQueue<'_>) -> Result<bool, Error> {
        let now = queue.topic.partition(queue.partition)?.id;
        Ok(self.0.get(&self.key(queue)).is_some_and(|old| *old != now))
    }

    /// Notes that the client is given an offset of the queue as it is now.
    pub fn renew(&mut self, queue: GroupQueue<'_>) -> Result<(), Error> {
        let (key, now) = (self.key(queue), queue.topic.partition(queue.partition)?.id);
        if self.0.len() >= QUEUES_MAX && !self.0.contains_key(&key) {
            self.0.clear();
        }
        self.0.insert(key, now);
        Ok(())
    }
}
