//! A first-come, first-served lock for the tasks of one core. It may be held across an await.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::rc::{Rc, Weak};

use crate::signal::Signal;

/// Lets one task at a time through a section. Its queue has one entry for each waiting task.
#[derive(Default)]
pub struct Mutex(Rc<Queue>);

#[derive(Default)]
struct Queue {
    is_locked: Cell<bool>,
    waiters: RefCell<VecDeque<Weak<Waiter>>>,
}

/// It owns the guard from the moment of the handover, so a waiter that is dropped passes it on.
#[derive(Default)]
struct Waiter {
    guard: Cell<Option<MutexGuard>>,
    granted: Signal,
}

/// Holds a [`Mutex`] until it is dropped.
pub struct MutexGuard(Rc<Queue>);

impl Mutex {
    pub fn try_lock(&self) -> Option<MutexGuard> {
        (!self.0.is_locked.replace(true)).then(|| MutexGuard(self.0.clone()))
    }

    pub async fn lock(&self) -> MutexGuard {
        if let Some(guard) = self.try_lock() {
            return guard;
        }
        let waiter = Rc::new(Waiter::default());
        self.0
            .waiters
            .borrow_mut()
            .push_back(Rc::downgrade(&waiter));
        waiter.granted.wait().await;
        waiter.guard.take().expect("a woken waiter has the guard")
    }
}

impl Drop for MutexGuard {
    fn drop(&mut self) {
        let next = {
            let mut waiters = self.0.waiters.borrow_mut();
            std::iter::from_fn(|| waiters.pop_front()).find_map(|waiter| waiter.upgrade())
        };
        match next {
            Some(waiter) => {
                waiter.guard.set(Some(Self(self.0.clone())));
                waiter.granted.raise();
            }
            None => self.0.is_locked.set(false),
        }
    }
}

#[cfg(test)]
mod tests {
    use futures_lite::future::{block_on, poll_once};

    use super::*;

    #[test]
    fn the_lock_goes_to_the_longest_waiter_that_is_still_there() {
        let mutex = Mutex::default();
        let held = mutex.try_lock().unwrap();
        let mut waiters = [(); 4].map(|()| Box::pin(mutex.lock()));
        for waiter in &mut waiters {
            assert!(block_on(poll_once(waiter)).is_none());
        }
        let [gone, gone_after_handover, mut third, mut fourth] = waiters;
        drop(gone);
        drop(held);
        drop(gone_after_handover);
        assert!(mutex.try_lock().is_none());
        assert!(block_on(poll_once(&mut fourth)).is_none());
        drop(block_on(poll_once(&mut third)).unwrap());
        drop(block_on(poll_once(&mut fourth)).unwrap());
        assert!(mutex.try_lock().is_some());
    }
}
