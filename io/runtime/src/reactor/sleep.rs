//! Hands the thread back to glommio, for one pass of its reactor or for a sleep.
//!
//! glommio cannot wait for an epoll or another ring, but it can read an eventfd. So the shard's ring
//! polls the epoll, and signals the notifier for that and for every transfer.

use std::future::poll_fn;
use std::mem::ManuallyDrop;
use std::os::fd::{AsFd, AsRawFd, FromRawFd};
use std::pin::Pin;
use std::rc::Rc;
use std::task::Poll;
use std::time::{Duration, Instant};

use futures_lite::future::{or, pending};
use glommio::io::BufferedFile;
use glommio::timer::Timer;

use super::Reactor;
use crate::host::Task;

pub(crate) struct Sleeper {
    /// It outlasts a sleep that a timer ends, since cancelling it could lose a notification.
    reading: Option<Task<()>>,
    /// The notifier's descriptor, which the notifier closes.
    eventfd: Rc<ManuallyDrop<BufferedFile>>,
    reactor: Rc<Reactor>,
}

impl Sleeper {
    pub fn new(reactor: Rc<Reactor>) -> Self {
        // SAFETY: `reactor` keeps the descriptor open, and this file is never dropped.
        let eventfd = unsafe { BufferedFile::from_raw_fd(reactor.notifier.as_raw_fd()) };
        Self {
            reading: None,
            eventfd: Rc::new(ManuallyDrop::new(eventfd)),
            reactor,
        }
    }

    /// Sleeps until the reactor may have something, or `deadline` at the latest. `has_work` says
    /// whether another thread has added work. False if glommio did not get to run.
    pub async fn sleep(
        &mut self,
        deadline: Option<Instant>,
        has_work: impl FnOnce() -> bool,
    ) -> bool {
        let (reactor, mut has_waited) = (self.reactor.clone(), false);
        reactor.changed.lower();
        reactor.notifier.begin_sleep();
        if !has_work() && reactor.ring.begin_sleep(reactor.sockets.as_fd()) {
            let deadline = deadline.into_iter().chain(reactor.timers.next()).min();
            let timer = async {
                match deadline {
                    Some(at) => _ = Timer::new(at.saturating_duration_since(Instant::now())).await,
                    None => pending().await,
                }
            };
            let woken = or(or(self.notified(), reactor.changed.wait()), timer);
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

    async fn notified(&mut self) {
        let reading = self.reading.get_or_insert_with(|| {
            let eventfd = self.eventfd.clone();
            Box::pin(async move { drop(eventfd.read_at(0, size_of::<u64>()).await) })
        });
        reading.await;
        self.reading = None;
    }
}

/// Lets glommio's reactor make one pass, and its other tasks run. Only that reactor fires timers.
pub(crate) async fn run_glommio(reactor: &Reactor) {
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
        reactor.changed.watch(cx);
        Poll::Pending
    })
    .await;
    // A wake-up while the caller runs would end its next pass before that began.
    reactor.changed.unwatch();
}
