//! Runs a shard's tasks in turns, between which the reactor polls I/O and fires timers.
//!
//! glommio sees them all as one task, so a turn is bounded however many are ready.
//!
//! ```text
//! turn       what runs in one turn, and the wait for the reactor
//! tasks      the executor's tasks, and their wakers
//! ready      the order of those that are ready
//! activity   how long turns have taken
//! ```

mod activity;
mod ready;
mod tasks;
#[cfg(test)]
mod tests;
mod turn;

pub use activity::{Activity, Stall, activity};
pub use tasks::drop_tasks;
pub use turn::PREEMPT_NEVER;
pub(crate) use turn::{end_turn, spawn};
