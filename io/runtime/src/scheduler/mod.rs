//! Runs a shard's tasks in turns, between which the reactor polls I/O and fires timers.
//!
//! glommio sees them all as one task, so a turn is bounded however many are ready.
//!
//! ```text
//! runner     the loop of turns, polls and sleeps
//! spin       whether an idle shard polls or sleeps
//! sleep      how glommio is made to wait for the shard's own reactor
//! backstop   what ends a sleep of glommio's with a task ready
//! turn       what runs in one turn
//! tasks      the executor's tasks, and their wakers
//! ready      the order of those that are ready
//! activity   how long turns and waits have taken
//! ```

mod activity;
mod backstop;
mod ready;
mod runner;
mod sleep;
mod spin;
mod tasks;
#[cfg(test)]
pub(crate) mod tests;
mod turn;

pub use activity::{Activity, Stall, activity};
pub(crate) use backstop::with_backstop;
pub use runner::{PREEMPT_NEVER, drop_tasks, set_spin};
pub(crate) use runner::{reactor, spawn, start_reactor};
pub use spin::Spin;
