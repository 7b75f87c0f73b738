//! [`Share::Work`]: what a shard's requests hold while they run.
//!
//! A request often learns its size step by step. If each waited for more while it held some, all
//! could wait for ever. So one that cannot grow moves to the overdraft, where it is alone and never
//! waits again. The next moves there once its reply has left.

use std::cell::{Cell, RefCell};
use std::rc::Rc;

use millrace_runtime::{Budget, Permit};

use crate::budgets::Memory;
use crate::memory::Share;
use crate::options::Options;

/// A request may hold this much without asking.
pub const FREE_BYTES: usize = 32 << 10;

pub struct WorkMemory {
    requests: Rc<Budget>,
    overdraft: Rc<Budget>,
    /// For one step, such as expanding a batch, on behalf of a request that may hold a [`Reservation`].
    /// Whoever holds some of it must wait for no other part of [`Share::Work`].
    pub steps: Rc<Budget>,
}

impl WorkMemory {
    pub fn new(options: &Options, memory: &Memory) -> Rc<Self> {
        Self::with_bytes(options.share_bytes(Share::Work), memory)
    }

    fn with_bytes(bytes: usize, memory: &Memory) -> Rc<Self> {
        Rc::new(Self {
            requests: memory.budget(bytes / 10 * 4),
            overdraft: memory.budget(bytes / 10 * 3),
            steps: memory.budget(bytes / 10 * 3),
        })
    }

    pub fn used(&self) -> usize {
        self.requests.used() + self.overdraft.used() + self.steps.used()
    }

    /// Whether a request is waiting for what others hold.
    pub fn is_contended(&self) -> bool {
        self.requests.is_contended() || self.overdraft.is_contended()
    }

    /// An empty reservation. A request has only one, and it must not wait for another client while
    /// that holds anything.
    pub fn reservation(self: &Rc<Self>) -> Reservation {
        Reservation {
            memory: self.clone(),
            bytes: Cell::new(0),
            permit: RefCell::new(None),
            is_overdrawn: Cell::new(false),
        }
    }
}

/// The memory of one request, until this is dropped.
pub struct Reservation {
    memory: Rc<WorkMemory>,
    bytes: Cell<usize>,
    permit: RefCell<Option<Permit>>,
    is_overdrawn: Cell<bool>,
}

impl Reservation {
    pub fn bytes(&self) -> usize {
        self.bytes.get()
    }

    /// Whether it is so large that it holds part of the budget.
    pub fn is_large(&self) -> bool {
        self.permit.borrow().is_some()
    }

    /// Waits until the request may hold `bytes` more.
    pub async fn grow(&self, bytes: usize) {
        let total = self.bytes.get() + bytes;
        self.bytes.set(total);
        if total > FREE_BYTES && !self.try_resize(total) {
            // Boxed, or every request would carry room for it.
            Box::pin(self.wait_for(total)).await;
        }
    }

    /// Gives `bytes` back.
    pub fn shrink(&self, bytes: usize) {
        self.bytes.update(|held| held.saturating_sub(bytes));
        match self.bytes.get() {
            ..=FREE_BYTES => {
                self.is_overdrawn.set(false);
                self.permit.take();
            }
            held => (self.permit.borrow().iter()).for_each(|permit| permit.resize(held)),
        }
    }

    /// Empties it, and gives what it held, for the reply to hold.
    pub fn take(&self) -> Option<Permit> {
        self.bytes.set(0);
        self.is_overdrawn.set(false);
        self.permit.take()
    }

    fn try_resize(&self, total: usize) -> bool {
        let (requests, permit) = (&self.memory.requests, self.permit.borrow());
        let fits = |permit: &&Permit| {
            self.is_overdrawn.get() || requests.used() - permit.bytes() + total <= requests.limit()
        };
        let resized = permit.as_ref().filter(fits).map(|it| it.resize(total));
        resized.is_some()
    }

    async fn wait_for(&self, total: usize) {
        let (requests, overdraft) = (&self.memory.requests, &self.memory.overdraft);
        let may_queue = !self.is_large() || requests.can_reserve(total);
        let permit = if may_queue && total <= requests.limit() {
            requests.reserve(total).await
        } else {
            let permit = overdraft.reserve(overdraft.limit()).await;
            permit.resize(total);
            self.is_overdrawn.set(true);
            permit
        };
        self.permit.replace(Some(permit));
    }
}

#[cfg(test)]
mod tests {
    use futures_lite::future::{block_on, poll_once};

    use super::*;

    const MIB: usize = 1 << 20;

    #[test]
    fn requests_that_fill_the_budget_and_all_need_more_go_on_one_at_a_time() {
        let memory = WorkMemory::with_bytes(25 * MIB, &Memory::new(&Options::default()));
        let (first, second) = (memory.reservation(), memory.reservation());
        block_on(first.grow(4 * MIB));
        block_on(second.grow(3 * MIB));
        block_on(first.grow(20 * MIB));
        let mut waiting = Box::pin(second.grow(20 * MIB));
        assert!(block_on(poll_once(&mut waiting)).is_none());
        block_on(first.grow(MIB));

        let reply = first.take();
        assert!(block_on(poll_once(&mut waiting)).is_none());
        drop(reply);
        block_on(waiting);
        assert_eq!(memory.used(), 23 * MIB);
    }

    #[test]
    fn a_small_request_takes_nothing() {
        let memory = WorkMemory::with_bytes(MIB, &Memory::new(&Options::default()));
        let (wide, small) = (memory.reservation(), memory.reservation());
        block_on(wide.grow(50 * MIB));
        block_on(small.grow(FREE_BYTES));
        assert!(small.take().is_none());
    }
}
