//! Time, randomness and tasks, supplied by the caller so that a seeded simulator can drive the
//! same code as a real core.

use std::future::Future;
use std::pin::Pin;
use std::time::Duration;

/// A future that stays on the core that made it.
pub type Task<T> = Pin<Box<dyn Future<Output = T>>>;

/// Whose work goes first on a busy core.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Class {
    /// Raft's timers and messages, and the flushes that they wait for.
    Raft,
    Request,
    /// What no client waits for.
    Background,
}

/// One core's view of the world outside its disk.
pub trait Host {
    /// Monotonic time since an arbitrary moment that all cores of a process share.
    fn now(&self) -> Duration;
    /// As [`Host::now`] was when the running task was last polled or paced. It costs no reading of the
    /// clock, and suits statistics, but never a deadline or a lease.
    fn recent(&self) -> Duration {
        self.now()
    }
    /// Milliseconds since the Unix epoch. It can jump either way.
    fn wall_ms(&self) -> i64;
    /// A number that clients cannot predict.
    fn random(&self) -> u64;
    /// Resolves no sooner than `duration` after this call. The reactor polls I/O meanwhile.
    fn sleep(&self, duration: Duration) -> Task<()>;
    /// Queues `task` behind the tasks that are ready now. It never runs inside this call.
    #[track_caller]
    fn spawn(&self, task: Task<()>);
    /// As [`Host::spawn`], which is for requests. A simulated host runs tasks in any order.
    #[track_caller]
    fn spawn_in(&self, _class: Class, task: Task<()>) {
        self.spawn(task);
    }
}
