//! Reading a topic as a work queue.

mod admin;
mod pop;
mod settle;
mod worker;

pub use admin::QueueOptions;
pub use pop::{Message, PopOptions};
pub use settle::QueueReceipt;
pub use worker::{Job, Worker, WorkerConfig};

/// Whole milliseconds, rounded up. The broker refuses what is out of its range.
fn millis(duration: std::time::Duration) -> u128 {
    duration.as_nanos().div_ceil(1_000_000)
}
