//! The eventfd that a sleeping shard waits on.

use std::io;
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, fence};

use rustix::event::{EventfdFlags, eventfd};

/// A thread adds work and then calls `notify`. The shard calls `begin_sleep` and then looks for work.
/// Each has a fence between its two steps, so one of them sees the other.
pub(crate) struct Notifier {
    eventfd: OwnedFd,
    is_asleep: AtomicBool,
}

impl Notifier {
    pub(super) fn new() -> io::Result<Self> {
        Ok(Self {
            eventfd: eventfd(0, EventfdFlags::CLOEXEC)?,
            is_asleep: AtomicBool::new(false),
        })
    }

    pub fn notify(&self) {
        fence(SeqCst);
        if self.is_asleep.load(Relaxed) && self.is_asleep.swap(false, Relaxed) {
            // It could fail only with 2^64 notifications unread.
            _ = rustix::io::write(&self.eventfd, &1_u64.to_ne_bytes());
        }
    }

    pub fn begin_sleep(&self) {
        self.is_asleep.store(true, Relaxed);
        fence(SeqCst);
    }

    pub fn end_sleep(&self) {
        self.is_asleep.store(false, Relaxed);
    }
}

impl AsRawFd for Notifier {
    fn as_raw_fd(&self) -> RawFd {
        self.eventfd.as_raw_fd()
    }
}
