//! What a shard polls between two turns, without entering glommio's reactor.
//!
//! One pass of that reactor enters the kernel up to ten times. So a shard has its own epoll, ring and
//! timers, and goes to glommio to sleep, to open and sync files, and for its blocking thread.
//!
//! ```text
//! sockets    which sockets are ready, by one edge-triggered epoll
//! ring       reads and writes of files
//! timers     deadlines
//! notifier   the eventfd that ends a sleep, for the ring and for other threads
//! ```

mod notifier;
mod ring;
mod sockets;
mod timers;

use std::cell::Cell;
use std::io;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Instant;

use glommio::io::{BufferedFile, DmaBuffer};

pub(crate) use self::notifier::Notifier;
use self::ring::Ring;
pub(crate) use self::ring::Transfer;
use self::sockets::Sockets;
pub(crate) use self::sockets::Watch;
use self::timers::Timers;
use crate::signal::Signal;

/// Only the thread that made it uses it.
pub(crate) struct Reactor {
    pub sockets: Sockets,
    pub ring: Ring,
    pub timers: Timers,
    pub notifier: Arc<Notifier>,
    /// Raised to end a sleep.
    pub changed: Signal,
    glommio_operations: Cell<usize>,
}

impl Reactor {
    pub fn new() -> io::Result<Self> {
        let notifier = Arc::new(Notifier::new()?);
        Ok(Self {
            sockets: Sockets::new()?,
            ring: Ring::new(&notifier)?,
            timers: Timers::default(),
            notifier,
            changed: Signal::default(),
            glommio_operations: Cell::new(0),
        })
    }

    /// Wakes the tasks whose sockets, transfers or timers are ready. It never waits.
    pub fn poll(&self, now: Instant) {
        self.ring.submit();
        self.sockets.poll();
        // The kernel posts completions on its way out of a system call, such as the one above.
        self.ring.reap();
        self.timers.fire(now);
    }

    /// Moves all of `buffer` or a first part, and gives it back.
    pub async fn transfer(
        &self,
        transfer: Transfer,
        file: Rc<BufferedFile>,
        position: u64,
        buffer: DmaBuffer,
    ) -> (io::Result<usize>, DmaBuffer) {
        self.changed.raise();
        self.ring.transfer(transfer, file, position, buffer).await
    }

    /// Runs an operation that only glommio's reactor can complete.
    pub async fn in_glommio<T>(&self, operation: impl Future<Output = T>) -> T {
        struct Counted<'a>(&'a Cell<usize>);
        impl Drop for Counted<'_> {
            fn drop(&mut self) {
                self.0.update(|count| count - 1);
            }
        }
        self.glommio_operations.update(|count| count + 1);
        let _counted = Counted(&self.glommio_operations);
        operation.await
    }

    pub fn waits_for_glommio(&self) -> bool {
        self.glommio_operations.get() > 0
    }
}
