//! Ways for the tasks of one core to wake each other.

use std::cell::Cell;
use std::future::{Future, poll_fn};
use std::task::{Context, Poll, Waker};

use millrace_io::host::{Host, Task};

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

/// Runs `future` here if it need not wait, and as a task of its own otherwise.
pub fn run_or_spawn(host: &dyn Host, future: impl Future<Output = ()> + 'static) {
    let mut task: Task<()> = Box::pin(future);
    let mut cx = Context::from_waker(Waker::noop());
    if task.as_mut().poll(&mut cx).is_pending() {
        host.spawn(task);
    }
}

/// Runs a few futures at once, and returns their outputs in order.
pub async fn join_all<F: Future>(futures: impl IntoIterator<Item = F>) -> Vec<F::Output> {
    let pin = |future: F| (Box::pin(future), None);
    let mut slots: Vec<_> = futures.into_iter().map(pin).collect();
    poll_fn(|cx| {
        let mut progress = Poll::Ready(());
        for (future, output) in slots.iter_mut().filter(|(_, output)| output.is_none()) {
            match future.as_mut().poll(cx) {
                Poll::Ready(value) => *output = Some(value),
                Poll::Pending => progress = Poll::Pending,
            }
        }
        progress
    })
    .await;
    slots.into_iter().filter_map(|(_, output)| output).collect()
}
