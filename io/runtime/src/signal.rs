//! The way for one task to wake another on the same core.

use std::cell::Cell;
use std::future::poll_fn;
use std::task::{Context, Poll, Waker};

/// A flag that one task waits on.
#[derive(Default)]
pub struct Signal {
    raised: Cell<bool>,
    waker: Cell<Option<Waker>>,
}

impl Signal {
    pub fn raise(&self) {
        self.raised.set(true);
        if let Some(waker) = self.waker.take() {
            waker.wake();
        }
    }

    pub fn lower(&self) {
        self.raised.set(false);
    }

    pub fn is_raised(&self) -> bool {
        self.raised.get()
    }

    /// Wakes the calling task at the next `raise`.
    pub fn watch(&self, cx: &Context<'_>) {
        let known = self.waker.take().filter(|old| old.will_wake(cx.waker()));
        self.waker.set(known.or_else(|| Some(cx.waker().clone())));
    }

    /// Undoes [`Signal::watch`].
    pub(crate) fn unwatch(&self) {
        self.waker.take();
    }

    /// Resolves once the flag is up, and leaves it up.
    pub async fn wait(&self) {
        poll_fn(|cx| {
            if self.is_raised() {
                return Poll::Ready(());
            }
            self.watch(cx);
            Poll::Pending
        })
        .await;
    }

    /// Resolves once the flag is up, and lowers it.
    pub async fn take(&self) {
        self.wait().await;
        self.raised.set(false);
    }
}
