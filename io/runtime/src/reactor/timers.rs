//! The deadlines that a shard's tasks wait for.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::future::poll_fn;
use std::task::{Poll, Waker};
use std::time::Instant;

use crate::signal::Signal;

type Key = (Instant, u64);

/// One entry for each wait that has been polled, and has neither fired nor been dropped.
#[derive(Default)]
pub(crate) struct Timers {
    waiting: RefCell<BTreeMap<Key, Waker>>,
    serial: Cell<u64>,
}

struct Entry<'a>(&'a Timers, Key);

impl Drop for Entry<'_> {
    fn drop(&mut self) {
        // Dropped outside the borrow: it may be the last reference to a task that has timers.
        let waker = self.0.waiting.borrow_mut().remove(&self.1);
        drop(waker);
    }
}

impl Timers {
    /// Raises `changed` once it waits.
    pub async fn wait_until(&self, deadline: Instant, changed: &Signal) {
        if Instant::now() >= deadline {
            return;
        }
        let entry = Entry(self, (deadline, self.serial.replace(self.serial.get() + 1)));
        let waker = poll_fn(|cx| Poll::Ready(cx.waker().clone())).await;
        self.waiting.borrow_mut().insert(entry.1, waker);
        changed.raise();
        poll_fn(|cx| {
            let replaced = match self.waiting.borrow_mut().get_mut(&entry.1) {
                None => return Poll::Ready(()),
                Some(waker) if waker.will_wake(cx.waker()) => None,
                Some(waker) => Some(std::mem::replace(waker, cx.waker().clone())),
            };
            drop(replaced);
            Poll::Pending
        })
        .await;
    }

    pub fn next(&self) -> Option<Instant> {
        let waiting = self.waiting.borrow();
        waiting.first_key_value().map(|(key, _)| key.0)
    }

    pub(super) fn fire(&self, now: Instant) {
        while self.next().is_some_and(|deadline| deadline <= now) {
            let first = self.waiting.borrow_mut().pop_first();
            first.into_iter().for_each(|(_, waker)| waker.wake());
        }
    }
}
