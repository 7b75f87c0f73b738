//! An allowance of bytes on one core. A full budget makes callers wait.
//!
//! Callers are served in order, but a little of the budget is kept for small reservations, so that
//! they pass the large ones that wait.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::rc::{Rc, Weak};

use crate::signal::Signal;

/// Where the pool that takes reservations of any size is, after those for tiny and small ones.
const MAIN: usize = 2;

/// A limit on bytes in use. Its queues hold at most one waiter for each waiting task.
pub struct Budget {
    limit: Cell<usize>,
    pools: [Pool; MAIN + 1],
    /// Numbers the waiters.
    arrivals: Cell<u64>,
}

#[derive(Default)]
struct Pool {
    limit: Cell<usize>,
    reservation_max: Cell<usize>,
    used: Cell<usize>,
    /// Those for which this is the first pool that takes their size.
    waiters: RefCell<VecDeque<Weak<Waiter>>>,
}

struct Waiter {
    bytes: usize,
    arrival: u64,
    permit: Cell<Option<Permit>>,
    granted: Signal,
}

/// Bytes taken from a [`Budget`] until this is dropped.
pub struct Permit {
    budget: Rc<Budget>,
    bytes: Cell<usize>,
    pool: Cell<usize>,
}

impl Pool {
    fn fits(&self, bytes: usize) -> bool {
        self.used.get() == 0 || self.used.get() + bytes <= self.limit.get()
    }

    /// The first waiter that has not given up.
    fn first(&self) -> Option<Rc<Waiter>> {
        let mut waiters = self.waiters.borrow_mut();
        while waiters.pop_front_if(|it| it.strong_count() == 0).is_some() {}
        waiters.front()?.upgrade()
    }
}

impl Budget {
    pub fn new(limit: usize) -> Rc<Self> {
        let budget = Rc::new(Self {
            limit: Cell::new(0),
            pools: Default::default(),
            arrivals: Cell::new(0),
        });
        budget.set_limit(limit);
        budget
    }

    /// What is in use stays so, even past a lower limit.
    pub fn set_limit(self: &Rc<Self>, limit: usize) {
        self.set_reduced_limit(limit, limit);
    }

    /// As [`Budget::set_limit`], but the room for small reservations stays that of `full_limit`, up to
    /// half of `limit`.
    pub fn set_reduced_limit(self: &Rc<Self>, limit: usize, full_limit: usize) {
        self.limit.set(limit);
        let (mut rest, small) = (limit, (full_limit / 8).min(limit / 2));
        for (pool, (most, count)) in self.pools.iter().zip([(limit / 256, 16), (small, 1)]) {
            pool.reservation_max.set(most);
            pool.limit.set(most * count);
            rest -= most * count;
        }
        self.pools[MAIN].reservation_max.set(usize::MAX);
        self.pools[MAIN].limit.set(rest);
        self.grant();
    }

    pub fn limit(&self) -> usize {
        self.limit.get()
    }

    pub fn used(&self) -> usize {
        self.pools.iter().map(|pool| pool.used.get()).sum()
    }

    /// Whether anyone is waiting for bytes.
    pub fn is_contended(&self) -> bool {
        self.pools.iter().any(|pool| pool.first().is_some())
    }

    /// Whether `bytes` would be granted without a wait.
    pub fn can_reserve(&self, bytes: usize) -> bool {
        self.free_pool(bytes).is_some()
    }

    /// `bytes`, if they need no wait.
    pub fn try_reserve(self: &Rc<Self>, bytes: usize) -> Option<Permit> {
        Some(self.take(self.free_pool(bytes)?, bytes))
    }

    /// Waits for `bytes`. More than the limit is granted when only small reservations are in use.
    pub async fn reserve(self: &Rc<Self>, bytes: usize) -> Permit {
        if let Some(permit) = self.try_reserve(bytes) {
            return permit;
        }
        // Dropped after the waiter, whose cancellation may let those behind it through.
        let _regrant = self.charge(0);
        let waiter = Rc::new(Waiter {
            bytes,
            arrival: self.arrivals.replace(self.arrivals.get() + 1),
            permit: Cell::new(None),
            granted: Signal::default(),
        });
        let waiters = &self.pools[self.pool_of(bytes)].waiters;
        waiters.borrow_mut().push_back(Rc::downgrade(&waiter));
        waiter.granted.wait().await;
        waiter.permit.take().expect("a granted waiter has a permit")
    }

    /// Counts bytes that are in use already, even past the limit.
    pub fn charge(self: &Rc<Self>, bytes: usize) -> Permit {
        self.take(MAIN, bytes)
    }

    fn take(self: &Rc<Self>, pool: usize, bytes: usize) -> Permit {
        self.pools[pool].used.update(|used| used + bytes);
        Permit {
            budget: self.clone(),
            bytes: Cell::new(bytes),
            pool: Cell::new(pool),
        }
    }

    /// No bytes at all are a wait for the budget to be within its limit.
    fn pool_of(&self, bytes: usize) -> usize {
        let takes = |pool: &Pool| (1..=pool.reservation_max.get()).contains(&bytes);
        self.pools.iter().position(takes).unwrap_or(MAIN)
    }

    fn free_pool(&self, bytes: usize) -> Option<usize> {
        if self.pools[MAIN].fits(bytes) && !self.is_contended() {
            return Some(MAIN);
        }
        let own = self.pool_of(bytes);
        let pool = &self.pools[own];
        (own != MAIN && pool.fits(bytes) && pool.first().is_none()).then_some(own)
    }

    fn grant(self: &Rc<Self>) {
        let grant_first = |of: &Pool, waiter: &Waiter, from: usize| {
            of.waiters.borrow_mut().pop_front();
            waiter.permit.set(Some(self.take(from, waiter.bytes)));
            waiter.granted.raise();
        };
        let firsts = || (self.pools.iter()).filter_map(|pool| Some((pool, pool.first()?)));
        while let Some((pool, oldest)) = firsts().min_by_key(|(_, waiter)| waiter.arrival)
            && self.pools[MAIN].fits(oldest.bytes)
        {
            grant_first(pool, &oldest, MAIN);
        }
        for (at, pool) in self.pools[..MAIN].iter().enumerate() {
            while let Some(first) = pool.first().filter(|it| pool.fits(it.bytes)) {
                grant_first(pool, &first, at);
            }
        }
    }
}

impl Permit {
    pub fn bytes(&self) -> usize {
        self.bytes.get()
    }

    /// Whether anyone waits for its budget.
    pub fn is_contended(&self) -> bool {
        self.budget.is_contended()
    }

    /// Moves `bytes` of it to a permit of their own.
    pub fn split(&self, bytes: usize) -> Self {
        self.bytes.set(self.bytes() - bytes);
        Self {
            budget: self.budget.clone(),
            bytes: Cell::new(bytes),
            pool: self.pool.clone(),
        }
    }

    /// Changes the permit to `bytes`, now that the real size is known.
    pub fn resize(&self, bytes: usize) {
        let (pools, before) = (&self.budget.pools, self.bytes.replace(bytes));
        let pool = &pools[self.pool.get()];
        pool.used.update(|used| used - before);
        if bytes > pool.reservation_max.get() {
            self.pool.set(MAIN);
        }
        pools[self.pool.get()].used.update(|used| used + bytes);
        if pools.iter().any(|pool| !pool.waiters.borrow().is_empty()) {
            self.budget.grant();
        }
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
    fn a_small_reservation_still_passes_large_ones_under_a_reduced_limit() {
        let budget = Budget::new(8000);
        budget.set_reduced_limit(2000, 8000);
        let _large = block_on(budget.reserve(4000));
        assert!(budget.can_reserve(1000) && !budget.can_reserve(1001));
    }

    #[test]
    fn a_cancelled_waiter_lets_the_smaller_ones_behind_it_through() {
        let budget = Budget::new(10);
        let _held = budget.charge(5);
        let (mut large, mut small) = (Box::pin(budget.reserve(9)), Box::pin(budget.reserve(2)));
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
        let mut small = Box::pin(budget.reserve(2));
        for waiting in [&mut abandoned, &mut large, &mut small] {
            assert!(block_on(poll_once(waiting)).is_none());
        }
        drop(abandoned);
        drop(first);
        assert_eq!(budget.used(), 10);
        assert!(block_on(poll_once(&mut small)).is_none());
        drop(large);
        assert_eq!(block_on(small).bytes(), 2);
        assert_eq!(budget.used(), 0);
    }

    #[test]
    fn small_reservations_pass_large_ones_and_do_not_keep_them_out() {
        let budget = Budget::new(1600);
        let held = block_on(budget.reserve(1300));
        let mut large = Box::pin(budget.reserve(1600));
        assert!(block_on(poll_once(&mut large)).is_none());
        let small = Vec::from_iter(std::iter::from_fn(|| budget.try_reserve(100)));
        let tiny = Vec::from_iter(std::iter::from_fn(|| budget.try_reserve(6)));
        assert_eq!((small.len(), tiny.len(), budget.used()), (2, 16, 1596));
        drop(held);
        assert!(block_on(poll_once(&mut large)).is_some());
    }

    #[test]
    fn any_mix_stays_within_the_limit_and_every_waiter_is_served() {
        for seed in 0..200 {
            let (mut rng, budget) = (fastrand::Rng::with_seed(seed), Budget::new(4096));
            let (mut waiting, mut held) = (Vec::new(), Vec::<Permit>::new());
            for step in 0.. {
                match rng.u8(..8) {
                    0..4 if step < 300 => {
                        let most = [16, 256, 3000][rng.usize(..3)];
                        waiting.push(Box::pin(budget.reserve(rng.usize(..=most))));
                    }
                    4 if !waiting.is_empty() && step < 300 => {
                        drop(waiting.remove(rng.usize(..waiting.len())));
                    }
                    _ if !held.is_empty() => drop(held.swap_remove(rng.usize(..held.len()))),
                    _ => {}
                }
                waiting.retain_mut(|it| block_on(poll_once(it)).map(|it| held.push(it)).is_none());
                assert!(budget.used() <= budget.limit(), "seed {seed}");
                assert!(waiting.is_empty() || !held.is_empty(), "seed {seed}");
                if step >= 300 && held.is_empty() {
                    break;
                }
            }
            assert_eq!(budget.used(), 0);
        }
    }
}
