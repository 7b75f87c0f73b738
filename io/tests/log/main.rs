//! The log through its public interface, on the simulated disk.

mod cleaning;
mod compaction;
mod inspect;
mod keys;
mod model;
mod reading;
mod recovery;
mod replication;
mod slow_removals;
mod space;
mod support;
