//! A producer's thread: it owns the connections and moves batches over them.
//!
//! - A batch goes to its partition's leader. While that cannot be reached it goes to any other node,
//!   which holds it through the election and forwards it.
//! - It connects only while records wait, and ends once the producer is
//!   dropped and they are all resolved.

use std::future::poll_fn;
use std::task::{Context, Poll};
use std::time::Instant;

use async_io::Timer;
use futures_lite::FutureExt;

use super::link::{Link, Shared};
use crate::nodes::Route;
use crate::sync::lock;

/// How much is encoded for one write to a socket.
const WRITE_BYTES: usize = 256 * 1024;

pub(super) struct Driver {
    shared: Shared,
    /// One for each route in use. One that is down and not needed is forgotten.
    links: Vec<Link>,
    /// The routes that waiting records need.
    wanted: Vec<Route>,
    /// Those of them whose links have failed.
    failed: Vec<Route>,
    timer: Timer,
    timer_at: Option<Instant>,
}

impl Driver {
    pub fn new(shared: Shared) -> Self {
        Self {
            shared,
            links: Vec::new(),
            wanted: Vec::new(),
            failed: Vec::new(),
            timer: Timer::never(),
            timer_at: None,
        }
    }

    pub fn run(mut self) {
        async_io::block_on(poll_fn(|cx| self.poll(cx)));
    }

    fn poll(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        'progress: loop {
            let (now, shared) = (Instant::now(), &self.shared);
            self.links
                .iter_mut()
                .for_each(|link| link.poll(shared, cx, now));
            let mut buffer = lock(&shared.buffer);
            let last_resort = self.links.iter().find(|link| link.route.is_none());
            let settle_at = buffer.settle(now, last_resort.and_then(|link| link.outage.as_ref()));
            if buffer.is_finished() {
                return Poll::Ready(());
            }

            buffer.list_leaders(&mut self.wanted);
            let failed = self.links.iter().filter(|link| link.outage.is_some());
            let failed = failed.filter(|link| self.wanted.contains(&link.route));
            self.failed.clear();
            self.failed.extend(failed.map(|link| link.route.clone()));
            self.wanted.extend(self.failed.first().map(|_| None));
            self.links
                .retain(|link| self.wanted.contains(&link.route) || !link.is_due(now));
            for route in &self.wanted {
                if self.links.iter().all(|link| link.route != *route) {
                    self.links.push(Link::new(shared, route.clone(), now));
                }
            }

            for link in &mut self.links {
                if link.is_due(now) {
                    link.dial(shared);
                    continue 'progress;
                }
                let Some(first_id) = link
                    .next_request_id()
                    .filter(|_| self.wanted.contains(&link.route))
                else {
                    continue;
                };
                let attempts =
                    buffer.take_attempts(now, (&link.route, first_id), &self.failed, WRITE_BYTES);
                if !attempts.is_empty() {
                    let topics = attempts.iter().map(|(_, attempt)| &attempt.topic);
                    let stale = topics.filter(|topic| buffer.take_refresh(topic, now));
                    let stale = stale.cloned().collect();
                    drop(buffer);
                    link.send(shared, attempts, stale, now);
                    self.links.rotate_left(1);
                    continue 'progress;
                }
            }
            buffer.park_driver(cx.waker());
            drop(buffer);
            let deadlines = self
                .links
                .iter()
                .filter_map(|link| link.deadline(shared, now));
            let wake_at = deadlines.chain(settle_at).min();
            if self.sleep_until(cx, wake_at).is_pending() {
                return Poll::Pending;
            }
        }
    }

    /// Moving a timer costs a system call, so one that is due too soon stays.
    fn sleep_until(&mut self, cx: &mut Context<'_>, wake_at: Option<Instant>) -> Poll<()> {
        if let Some(at) = wake_at.filter(|at| self.timer_at.is_none_or(|set| *at < set)) {
            self.timer.set_at(at);
            self.timer_at = Some(at);
        }
        self.timer.poll(cx).map(|_| self.timer_at = None)
    }
}
