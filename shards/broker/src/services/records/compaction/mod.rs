//! The leader's decisions on compacted partitions: how far to compact, when tombstones go, and how
//! large the partitions are. All are entries, so replicas agree; each one's cleaner does the work.
//!
//! A partition has one pass at a time. When the leader's own cleaner has finished it, the partition
//! is measured, held to its size limit, and may get the next.

mod compactor;
mod replicas;
mod review;
mod size;
mod window;

pub(super) use compactor::{may_have_gaps, run};
pub(super) use replicas::CleanOffsets;
