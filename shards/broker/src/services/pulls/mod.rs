//! What RocketMQ's pull consumers need beside a fetch.
//!
//! ```text
//! on the shard that took the request   tracker   merges a group's commits, and learns of its resets
//! on the partition's lane              locks     gives a partition to one consumer of a group
//! ```

mod locks;
mod tracker;

use crate::routing::Handler;

pub use locks::{ChangeLocks, LockAction, LockTable};
pub use tracker::{GroupPartition, PullTracker, Pulling};

pub fn calls() -> Vec<Handler> {
    vec![Handler::of::<ChangeLocks>()]
}
