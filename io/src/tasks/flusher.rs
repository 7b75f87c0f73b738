//! The task that polls the writer's flushes until they are durable.
//!
//! It never drops a write. One that stops short or finds no space is written again from its own
//! bytes, and any other failure stops the log.

use std::future::poll_fn;
use std::rc::Rc;
use std::task::{Context, Poll};
use std::time::Duration;

use millrace_runtime::Task;
use millrace_runtime::disk::Unwritten;

use crate::shared::{Phase, Shared};

/// How long a lane is idle before it writes the empty flush that vouches for the others.
const PROOF_DELAY: Duration = Duration::from_millis(10);

pub(crate) async fn run(shared: Rc<Shared>) {
    let mut timer = None;
    poll_fn(|cx| poll(&shared, &mut timer, cx)).await;
}

fn poll(shared: &Shared, timer: &mut Option<Task<()>>, cx: &mut Context<'_>) -> Poll<()> {
    let mut writer = shared.writer.borrow_mut();
    shared.signals.writer.watch(cx);
    loop {
        if shared.is_halted() {
            return Poll::Ready(());
        }
        writer.issue_flushes();
        match writer.poll_oldest(cx) {
            Poll::Ready(Some((flush, Ok(())))) => writer.mark_durable(flush),
            Poll::Ready(Some((flush, Err(cause)))) => match cause.downcast::<Unwritten>() {
                Ok(rest) => {
                    let pause = rest.lacked_space().then(|| shared.ask_for_space());
                    writer.write_rest(flush, rest, pause);
                }
                Err(cause) => shared.fail(flush.handle.error("write", cause)),
            },
            Poll::Pending => return Poll::Pending,
            Poll::Ready(None) => {
                let due = writer.is_drained()
                    && writer.needs_idle_flush()
                    && poll_idle(shared, writer.flushed_at, timer, cx).is_ready();
                if !(due && writer.issue_flush()) {
                    shared.signals.closer.raise();
                    return Poll::Pending;
                }
            }
        }
    }
}

/// Ready once the lane has been idle long enough. One timer serves many flushes: it is set again
/// only when it has run out.
fn poll_idle(
    shared: &Shared,
    flushed_at: Duration,
    timer: &mut Option<Task<()>>,
    cx: &mut Context<'_>,
) -> Poll<()> {
    while shared.phase.get() != Phase::Draining {
        if let Some(sleep) = timer {
            std::task::ready!(sleep.as_mut().poll(cx));
        }
        let left = (flushed_at + PROOF_DELAY).saturating_sub(shared.host.now());
        if left.is_zero() {
            break;
        }
        *timer = Some(shared.host.sleep(left));
    }
    *timer = None;
    Poll::Ready(())
}
