//! A first-come, first-served allowance of bytes on one core. A full budget makes callers wait.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::rc::{Rc, Weak};

use crate::signal::Signal;

/// A limit on bytes in use. Its queue holds at most one waiter for each waiting task.
pub struct Budget {
    limit: usize,
    used: Cell<usize>,
    waiters: RefCell<VecDeque<Weak<Waiter>>>,
}

struct Waiter {
    bytes: usize,
    permit: Cell<Option<Permit>>,
    granted: Signal,
}

/// Bytes taken from a [`Budget`] until this is dropped.
pub struct Permit {
    budget: Rc<Budget>,
    bytes: Cell<usize>,
}

impl Budget {
    pub fn new(limit: usize) -> Rc<Self> {
        Rc::new(Self {
            limit,
            used: Cell::new(0),
            waiters: RefCell::default(),
        })
    }

    pub fn limit(&self) -> usize {
        self.limit
    }

    pub fn used(&self) -> usize {
        self.used.get()
    }

    /// Whether anyone is waiting for bytes.
    pub fn is_contended(&self) -> bool {
        let waiters = self.waiters.borrow();
        waiters.iter().any(|waiter| waiter.strong_count() > 0)
    }

    /// Whether `bytes` would be granted without a wait.
    pub fn can_reserve(&self, bytes: usize) -> bool {
        self.waiters.borrow().is_empty() && self.fits(bytes)
    }

    /// Waits for `bytes`. More than the limit is granted when nothing else is in use.
    pub async fn reserve(self: &Rc<Self>, bytes: usize) -> Permit {
        if self.can_reserve(bytes) {
            return self.charge(bytes);
        }
        // Dropped after the waiter, whose cancellation may let those behind it through.
        let _regrant = self.charge(0);
        let waiter = Rc::new(Waiter {
            bytes,
            permit: Cell::new(None),
            granted: Signal::default(),
        });
        self.waiters.borrow_mut().push_back(Rc::downgrade(&waiter));
        self.grant();
        waiter.granted.wait().await;
        waiter.permit.take().expect("a granted waiter has a permit")
    }

    /// Counts bytes that are in use already, even past the limit.
    pub fn charge(self: &Rc<Self>, bytes: usize) -> Permit {
        self.used.set(self.used() + bytes);
        Permit {
            budget: self.clone(),
            bytes: Cell::new(bytes),
        }
    }

    fn fits(&self, bytes: usize) -> bool {
        self.used() == 0 || self.used() + bytes <= self.limit
    }

    fn grant(self: &Rc<Self>) {
        let mut waiters = self.waiters.borrow_mut();
        while let Some(first) = waiters.front() {
            if let Some(waiter) = first.upgrade() {
                if !self.fits(waiter.bytes) {
                    return;
                }
                waiter.permit.set(Some(self.charge(waiter.bytes)));
                waiter.granted.raise();
            }
            waiters.pop_front();
        }
    }
}

impl Permit {
    pub fn bytes(&self) -> usize {
        self.bytes.get()
    }

    /// Changes the permit to `bytes`, now that the real size is known.
    pub fn resize(&self, bytes: usize) {
        let budget = &self.budget;
        budget
            .used
            .set(budget.used() - self.bytes.replace(bytes) + bytes);
        budget.grant();
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        self.resize(0);
    }
}

#[cfg(test)]
mod tests {
    use futures_lite::future::{block_on, poll_once};

    use super::*;

    #[test]
    fn a_cancelled_waiter_lets_the_smaller_ones_behind_it_through() {
        let budget = Budget::new(10);
        let _held = budget.charge(5);
        let (mut large, mut small) = (Box::pin(budget.reserve(9)), Box::pin(budget.reserve(1)));
        assert!(block_on(poll_once(&mut large)).is_none());
        assert!(block_on(poll_once(&mut small)).is_none());
        drop(large);
        assert!(block_on(poll_once(&mut small)).is_some());
    }

    #[test]
    fn waiters_are_served_in_order_and_one_that_gives_up_holds_nothing() {
        let budget = Budget::new(10);
        let first = block_on(budget.reserve(8));
        let mut abandoned = Box::pin(budget.reserve(9));
        let mut large = Box::pin(budget.reserve(10));
        let mut small = Box::pin(budget.reserve(1));
        for waiting in [&mut abandoned, &mut large, &mut small] {
            assert!(block_on(poll_once(waiting)).is_none());
        }
        drop(abandoned);
        drop(first);
        assert_eq!(budget.used(), 10);
        assert!(block_on(poll_once(&mut small)).is_none());
        drop(large);
        assert_eq!(block_on(small).bytes(), 1);
        assert_eq!(budget.used(), 0);
    }
}
