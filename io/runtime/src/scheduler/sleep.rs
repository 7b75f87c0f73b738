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

use crate::reactor::{Notifier, Reactor};

/// glommio 0.9 can go to sleep although it has just woken a task, and it sees none of the shard's
/// sockets and timers. So each wait leaves it later timers, which end such a sleep.
async fn backstop(after: Duration) {
    let [soon, late] = [1, 100].map(|millis| Timer::new(after + Duration::from_millis(millis)));
    or(soon, late).await;
}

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
        drop(eventfd.read_at(0, size_of::<u64>()).await);
        reactor.upgrade().inspect(|reactor| reactor.changed.raise());
    }
}

impl Sleeper {
    pub fn new(reactor: Rc<Reactor>) -> Self {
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
            let timer = async {
                match deadline {
                    Some(at) => {
                        let left = at.saturating_duration_since(Instant::now());
                        or(async { _ = Timer::new(left).await }, backstop(left)).await;
                    }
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
    let pass = poll_fn(|cx| {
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
        reactor.changed.watch(cx);
        Poll::Pending
    });
    or(pass, backstop(Duration::ZERO)).await;
    // A wake-up while the caller runs would end its next pass before that began.
    reactor.changed.unwatch();
}
