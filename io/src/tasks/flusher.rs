//! Polls the writer's flushes until they are durable.
//!
//! The owner does that as it waits for them, so a flush passes through no other task. The task here
//! takes over when the log stalls or closes, and writes the flush that vouches for the last one.
//!
//! It never drops a write. One that stops short or finds no space is written again from its own
//! bytes, and any other failure stops the log.

use std::future::poll_fn;
use std::rc::Rc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use millrace_runtime::Task;
use millrace_runtime::disk::Unwritten;

use crate::shared::{Phase, Shared};
use crate::writer::Writer;

/// How long a lane is idle before it writes the empty flush that vouches for the others.
const PROOF_DELAY: Duration = Duration::from_millis(10);

pub(crate) async fn run(shared: Rc<Shared>) {
    let mut timer = None;
    poll_fn(|cx| poll(&shared, &mut timer, cx)).await;
}

/// Issues what flushes it can, and notes those that are durable. Ready once none is in flight.
fn advance(shared: &Shared, writer: &mut Writer, cx: &mut Context<'_>) -> Poll<()> {
    while !shared.is_halted() {
        writer.issue_flushes();
        match ready!(writer.poll_oldest(cx)) {
            Some((flush, Ok(()))) => writer.mark_durable(flush),
            Some((flush, Err(cause))) => match cause.downcast::<Unwritten>() {
                Ok(rest) => {
                    let pause = rest.lacked_space().then(|| shared.ask_for_space());
                    writer.write_rest(flush, rest, pause);
                }
                Err(cause) => shared.fail(flush.handle.error("write", cause)),
            },
            None => return Poll::Ready(()),
        }
    }
    Poll::Pending
}

/// The owner's turn. It is woken for the flushes in flight, until the task next polls them.
pub(crate) fn poll_as_owner(shared: &Shared, cx: &mut Context<'_>) {
    let mut writer = shared.writer.borrow_mut();
    if advance(shared, &mut writer, cx).is_ready() {
        let needs_timer =
            !writer.has_idle_timer && writer.is_drained() && writer.needs_idle_flush();
        if needs_timer || shared.phase.get() == Phase::Draining {
            shared.signals.writer.raise();
        }
    }
}

fn poll(shared: &Shared, timer: &mut Option<Task<()>>, cx: &mut Context<'_>) -> Poll<()> {
    let mut writer = shared.writer.borrow_mut();
    shared.signals.writer.watch(cx);
    loop {
        let durable = writer.durable;
        let is_idle = advance(shared, &mut writer, cx).is_ready();
        if writer.durable != durable {
            shared.signals.owner.raise();
        }
        if shared.is_halted() {
            return Poll::Ready(());
        }
        let is_needed = writer.is_drained() && writer.needs_idle_flush();
        let is_due = is_needed && poll_idle(shared, writer.flushed_at, timer, cx).is_ready();
        if !is_needed {
            *timer = None;
        }
        writer.has_idle_timer = timer.is_some();
        if !(is_due && writer.issue_flush()) {
            if is_idle {
                shared.signals.closer.raise();
            }
            return Poll::Pending;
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
            ready!(sleep.as_mut().poll(cx));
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
