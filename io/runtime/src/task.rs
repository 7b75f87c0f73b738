//! Running futures on one core.

use std::future::{Future, poll_fn};
use std::task::{Context, Poll, Waker};

use crate::host::{Host, Task};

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
    let mut running: Vec<_> = futures.into_iter().map(pin).collect();
    poll_fn(|cx| {
        let mut progress = Poll::Ready(());
        for (future, output) in running.iter_mut().filter(|(_, output)| output.is_none()) {
            match future.as_mut().poll(cx) {
                Poll::Ready(value) => *output = Some(value),
                Poll::Pending => progress = Poll::Pending,
            }
        }
        progress
    })
    .await;
    running
        .into_iter()
        .filter_map(|(_, output)| output)
        .collect()
}
