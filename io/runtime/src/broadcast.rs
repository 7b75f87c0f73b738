//! The way to wake many tasks on the same core.

use std::cell::{Cell, RefCell};
use std::pin::Pin;
use std::task::{Context, Poll, Waker};

use futures_lite::future::yield_now;
use slab::Slab;

/// An event that any number of tasks wait for. A [`crate::Signal`] wakes only one.
#[derive(Default)]
pub struct Broadcast {
    raises: Cell<u64>,
    /// One for each wait that has been polled and not dropped.
    wakers: RefCell<Slab<Waker>>,
}

impl Broadcast {
    pub fn raise(&self) {
        self.raises.set(self.raises.get() + 1);
        for (_, waker) in &*self.wakers.borrow() {
            waker.wake_by_ref();
        }
    }

    /// As [`Broadcast::raise`], for so many waiters that they must be woken a few dozen at a time.
    pub async fn raise_in_turns(&self) {
        self.raises.set(self.raises.get() + 1);
        let (keys, mut woken) = (self.wakers.borrow().capacity(), 0);
        for key in 0..keys {
            if self
                .wakers
                .borrow()
                .get(key)
                .map(Waker::wake_by_ref)
                .is_some()
            {
                woken += 1;
                if woken % 32 == 0 {
                    yield_now().await;
                }
            }
        }
    }

    /// Whether it has ever been raised.
    pub fn is_raised(&self) -> bool {
        self.raises.get() > 0
    }

    /// Resolves once it has ever been raised.
    pub fn wait(&self) -> impl Future<Output = ()> {
        self.wait_past(0)
    }

    /// Resolves once it is raised after this call.
    pub fn wait_for_next(&self) -> impl Future<Output = ()> {
        self.wait_past(self.raises.get())
    }

    fn wait_past(&self, raises: u64) -> Wait<'_> {
        Wait {
            broadcast: self,
            raises,
            key: None,
        }
    }
}

struct Wait<'a> {
    broadcast: &'a Broadcast,
    raises: u64,
    key: Option<usize>,
}

impl Future for Wait<'_> {
    type Output = ();

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<()> {
        if self.broadcast.raises.get() > self.raises {
            return Poll::Ready(());
        }
        let mut wakers = self.broadcast.wakers.borrow_mut();
        match self.key {
            Some(key) => wakers[key].clone_from(cx.waker()),
            None => self.key = Some(wakers.insert(cx.waker().clone())),
        }
        Poll::Pending
    }
}

impl Drop for Wait<'_> {
    fn drop(&mut self) {
        if let Some(key) = self.key {
            // Dropped outside the borrow: it may be the last reference to a task that waits here.
            let waker = self.broadcast.wakers.borrow_mut().remove(key);
            drop(waker);
        }
    }
}

#[cfg(test)]
mod tests {
    use futures_lite::future::{block_on, poll_once};

    use super::*;

    #[test]
    fn each_wait_sees_the_raise_and_leaves_no_waker_behind() {
        let broadcast = Broadcast::default();
        let mut waits = [(); 3].map(|()| Box::pin(broadcast.wait_for_next()));
        for is_raised in [false, false, true] {
            if is_raised {
                broadcast.raise();
            }
            for wait in &mut waits {
                assert_eq!(block_on(poll_once(wait)).is_some(), is_raised);
            }
            assert_eq!(broadcast.wakers.borrow().len(), 3);
        }
        drop(waits);
        assert!(block_on(poll_once(broadcast.wait())).is_some());
        assert!(block_on(poll_once(broadcast.wait_for_next())).is_none());
        assert!(broadcast.wakers.borrow().is_empty());
    }
}
