//! What Millrace's code runs on: an executor, a clock, a disk and sockets, real or simulated, and
//! the tools for tasks that share one core.
//!
//! Code above this crate sees only [`Host`] and [`disk::Disk`]. [`uring`] supplies them for real,
//! and [`sim`] from a seed.

pub mod channel;
pub mod disk;
pub mod net;
pub mod sim;
pub mod uring;

mod broadcast;
mod budget;

mod host;

mod metrics;
mod mutex;
mod pace;
mod reactor;
mod scheduler;
mod signal;
mod task;

pub use broadcast::Broadcast;
pub use budget::{Budget, Permit};
pub use host::{Class, Host, Task};
pub use metrics::{Counter, Metric, MetricKind};
pub use mutex::{Mutex, MutexGuard};
pub use pace::{collect_paced, is_slice_spent, pace, pace_nth};
pub use scheduler::Spin;
pub use signal::Signal;
pub use task::{join_all, run_or_spawn};
