//! Hands the thread back to glommio, for one pass of its reactor or for a sleep.
//!
//! glommio cannot wait for an epoll or another ring, but it can read an eventfd. So the shard's ring
//! polls the epoll, and signals the notifier for that and for every transfer.

use std::future::poll_fn;
use std::mem::ManuallyDrop;
use std::os::fd::{AsFd, AsRawFd, FromRawFd};
use std::pin::Pin;
use std::rc::{Rc, Weak};
use std::sync::Arc;
use std::task::Poll;
use std::time::{Duration, Instant};

use futures_lite::future::{or, pending};
use glommio::io::BufferedFile;
use glommio::timer::Timer;

use super::backstop::{self, with_backstop};
use crate::reactor::{Notifier, Reactor};

pub(super) struct Sleeper {
    /// Dropping it cancels it.
    _reading: glommio::Task<()>,
    reactor: Rc<Reactor>,
}

/// Raises `changed` for each notification. It is a task of its own, because glommio keeps a waker for
/// every poll of a read that is pending, and panics at 32,767.
async fn read_notifications(notifier: Arc<Notifier>, reactor: Weak<Reactor>) {
    // SAFETY: `notifier` keeps the descriptor open, and this file is never dropped.
    let eventfd = ManuallyDrop::new(unsafe { BufferedFile::from_raw_fd(notifier.as_raw_fd()) });
    loop {
        drop(with_backstop(eventfd.read_at(0, size_of::<u64>())).await);
        reactor.upgrade().inspect(|reactor| reactor.changed.raise());
    }
}

impl Sleeper {
    pub fn new(reactor: Rc<Reactor>) -> Self {
        backstop::start();
        let reading = read_notifications(reactor.notifier.clone(), Rc::downgrade(&reactor));
        Self {
            _reading: glommio::spawn_local(reading),
            reactor,
        }
    }

    /// Sleeps until the reactor may have something, or `deadline` at the latest. `has_work` says
    /// whether another thread has added work. False if glommio did not get to run.
    pub async fn sleep(&self, deadline: Option<Instant>, has_work: impl FnOnce() -> bool) -> bool {
        let (reactor, mut has_waited) = (&self.reactor, false);
        reactor.changed.lower();
        reactor.notifier.begin_sleep();
        if !has_work() && reactor.ring.begin_sleep(reactor.sockets.as_fd()) {
            let deadline = deadline.into_iter().chain(reactor.timers.next()).min();
            backstop::arm(deadline.unwrap_or_else(Instant::now));
            let timer = async {
                match deadline {
                    Some(at) => _ = Timer::new(at.saturating_duration_since(Instant::now())).await,
                    None => pending().await,
                }
            };
            let woken = or(reactor.changed.wait(), timer);
            let note_wait = async {
                has_waited = true;
                pending().await
            };
            or(woken, note_wait).await;
            reactor.changed.unwatch();
        }
        reactor.ring.end_sleep();
        reactor.notifier.end_sleep();
        has_waited
    }
}

/// Lets glommio's reactor make one pass, and its other tasks run. Only that reactor fires timers.
pub(super) async fn run_glommio(reactor: &Reactor) {
    let (mut timer, mut delay) = (None, Duration::from_nanos(250));
    poll_fn(|cx| {
        if timer.is_some() {
            return Poll::Ready(());
        }
        // A timer that is due at its first poll never reaches the reactor.
        while Pin::new(timer.insert(Timer::new(delay)))
            .poll(cx)
            .is_ready()
        {
            delay *= 2;
        }
        backstop::arm(Instant::now());
        reactor.changed.watch(cx);
        Poll::Pending
    })
    .await;
    // A wake-up while the caller runs would end its next pass before that began.
    reactor.changed.unwatch();
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;

    use futures_lite::future::poll_once;
    use glommio::io::OpenOptions;
    use glommio::{LocalExecutorBuilder, Placement};
    use rustix::thread::{CpuSet, sched_getaffinity};

    use super::*;
    use crate::disk::BLOCK_BYTES;
    use crate::reactor::Transfer;
    use crate::scheduler::PREEMPT_NEVER;

    async fn pass_while_flushes_complete() {
        let (reactor, dir) = (Reactor::new().unwrap(), tempfile::tempdir().unwrap());
        let mut options = OpenOptions::new();
        options.write(true).create(true).custom_flags(libc::O_DSYNC);
        let file = Rc::new(options.buffered_open(dir.path().join("log")).await.unwrap());
        // SAFETY: `file` keeps the descriptor open.
        let descriptor = unsafe { std::os::fd::BorrowedFd::borrow_raw(file.as_raw_fd()) };
        // An old tmpfs refuses, and has no interrupts either.
        _ = rustix::fs::fcntl_setfl(descriptor, rustix::fs::OFlags::DIRECT);
        let flush = |block: u64| {
            let mut buffer = glommio::allocate_dma_buffer(BLOCK_BYTES);
            buffer.as_bytes_mut().fill(1);
            let position = block * BLOCK_BYTES as u64;
            Box::pin(reactor.transfer(Transfer::Flush, file.clone(), position, buffer))
        };
        let mut flushes = Vec::from_iter((0..16).map(flush));
        let end = Instant::now() + Duration::from_secs(2);
        while Instant::now() < end {
            reactor.poll(Instant::now());
            for (block, running) in (0..).zip(&mut flushes) {
                if let Some((written, _)) = poll_once(running.as_mut()).await {
                    assert_eq!(written.unwrap(), BLOCK_BYTES);
                    *running = flush(block);
                }
            }
            run_glommio(&reactor).await;
        }
    }

    /// Which core takes the disk's interrupts is not known, so two are tried.
    #[test]
    fn every_pass_of_glommio_ends_while_another_core_finishes_transfers() {
        let allowed = sched_getaffinity(None).unwrap();
        let cores = (0..CpuSet::MAX_CPU).filter(|core| allowed.is_set(*core));
        for core in cores.take(2) {
            let (sender, ended) = mpsc::channel();
            let builder = LocalExecutorBuilder::new(Placement::Fixed(core));
            let shard = builder.preempt_timer(PREEMPT_NEVER).spawn(async move || {
                pass_while_flushes_complete().await;
                sender.send(()).unwrap();
            });
            assert_eq!(ended.recv_timeout(Duration::from_secs(120)), Ok(()));
            shard.unwrap().join().unwrap();
        }
    }
}
