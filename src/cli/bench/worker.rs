//! One queue worker. Each ACK goes out together with the next POP, and a message counts once its
//! ACK is confirmed.

use std::rc::Rc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{MutexGuard, PoisonError};

use futures_lite::future::{poll_fn, yield_now};

use super::check::Checker;
use super::connection::Connection;
use super::error::BenchError;
use super::phase::{Core, Shared};
use super::protocol::queue::{Queue, Receipts};
use super::values::{Filler, producer_tag};

pub(super) struct Worker {
    core: Rc<Core>,
    connection: Connection,
    queue: Queue,
    filler: Filler,
    was_over: bool,
}

/// What one POP gave.
#[derive(Default)]
struct Popped {
    receipts: Receipts,
    records: u64,
    bytes: u64,
}

/// Any worker may get any message, so all share one checker.
fn checker(shared: &Shared) -> MutexGuard<'_, Checker> {
    (shared.queue_checker.lock()).unwrap_or_else(PoisonError::into_inner)
}

impl Worker {
    /// Workers are spread over the partitions' leaders, and take from all partitions.
    pub(super) fn connect(core: &Rc<Core>, number: u32) -> Result<Self, BenchError> {
        let (shared, plan) = (&core.shared, &core.shared.plan);
        for partition in (0..shared.start_offsets.len() as u32).filter(|_| number == 0) {
            for producer in 0..plan.args.producers {
                checker(shared).expect(partition, producer_tag(plan.run, producer));
            }
        }
        let server = shared.leaders[number as usize % shared.leaders.len()];
        Ok(Self {
            core: core.clone(),
            connection: Connection::open(core, server)?,
            queue: Queue::new(plan, server),
            filler: Filler::new(),
            was_over: false,
        })
    }

    pub(super) async fn run(mut self) -> Result<(), BenchError> {
        let (core, mut popped) = (self.core.clone(), Popped::default());
        let shared = &core.shared;
        loop {
            let (requests, mut sent_bytes) = (self.queue.requests(&popped.receipts)?, 0);
            let connection = &mut self.connection;
            poll_fn(|context| connection.poll_send(context, &requests, &mut sent_bytes)).await?;
            if popped.receipts.count > 0 {
                let frame_bytes = poll_fn(|context| connection.poll_frame(context)).await?;
                Queue::check_acked(connection.take(frame_bytes), &popped.receipts)?;
                self.count(&popped);
            }
            let connection = &mut self.connection;
            let frame_bytes = poll_fn(|context| connection.poll_frame(context)).await?;
            popped = self.take(frame_bytes)?;
            // An empty queue after the last publish leaves only what other workers hold, and a
            // message that never came must show as lost.
            if popped.receipts.count == 0 && self.has_ended() {
                break;
            }
            yield_now().await;
        }
        if shared.workers_done.fetch_add(1, Relaxed) + 1 == shared.plan.args.consumers {
            let checker = std::mem::take(&mut *checker(shared));
            core.counts.borrow_mut().checkers.push(checker.unordered());
        }
        Ok(())
    }

    /// True from the second call after the producers have finished, since the POP before the first
    /// may have ended ahead of their last records.
    fn has_ended(&mut self) -> bool {
        let is_over = self.core.shared.end_offsets.get().is_some();
        std::mem::replace(&mut self.was_over, is_over)
    }

    fn count(&self, popped: &Popped) {
        let shared = &self.core.shared;
        let now_ns = shared.now_ns();
        shared.consumed_records.fetch_add(popped.records, Relaxed);
        if !shared.plan.consumes_live() || now_ns >= shared.warm_ns() {
            let consumed = &mut self.core.counts.borrow_mut().consumed;
            consumed.count(popped.records, popped.bytes, now_ns);
        }
    }

    fn take(&mut self, frame_bytes: usize) -> Result<Popped, BenchError> {
        let (shared, counts) = (&self.core.shared, &mut *self.core.counts.borrow_mut());
        let (now_ns, live) = (shared.now_ns(), shared.plan.consumes_live());
        let (mut checker, mut popped) = (checker(shared), Popped::default());
        let reply = self.connection.take(frame_bytes);
        popped.receipts = Queue::messages(reply, |partition, record| {
            let start = shared.start_offsets.get(partition as usize);
            if start.is_none_or(|start| record.offset < *start) {
                return;
            }
            let value = record.value.unwrap_or_default();
            popped.records += 1;
            popped.bytes += value.len() as u64;
            let Some(stamp) = self.filler.verify(value) else {
                return checker.see_corrupt();
            };
            checker.see(partition, stamp.producer_tag, stamp.sequence);
            if live && stamp.age_ns(now_ns) + shared.warm_ns() <= now_ns {
                counts.end_to_end.record(stamp.age_ns(now_ns));
            }
        })?;
        Ok(popped)
    }
}
