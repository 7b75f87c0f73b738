//! One queue worker. Each ACK goes out together with the next POP, and a message counts once its
//! ACK is confirmed.

use std::rc::Rc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{MutexGuard, PoisonError};

use futures_lite::future::{poll_fn, yield_now};

use super::BenchError;
use super::check::Checker;
use super::connection::Connection;
use super::load::{Core, Shared};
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
struct Held {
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
            connection: Connection::open(&*shared.protocol, server, false)?,
            queue: Queue::new(plan, server),
            filler: Filler::new(),
            was_over: false,
        })
    }

    pub(super) async fn run(mut self) -> Result<(), BenchError> {
        let (core, mut held) = (self.core.clone(), Held::default());
        let shared = &core.shared;
        loop {
            let (requests, mut sent_bytes) = (self.queue.requests(&held.receipts)?, 0);
            let connection = &mut self.connection;
            poll_fn(|context| connection.poll_send(context, &requests, &mut sent_bytes)).await?;
            if held.receipts.count > 0 {
                let frame_bytes = poll_fn(|context| connection.poll_frame(context)).await?;
                Queue::check_acked(connection.take(frame_bytes), &held.receipts)?;
                self.count(&held);
            }
            let connection = &mut self.connection;
            let frame_bytes = poll_fn(|context| connection.poll_frame(context)).await?;
            held = self.take(frame_bytes)?;
            // An empty queue after the last publish leaves only what other workers hold, and a
            // message that never came must show as lost.
            if held.receipts.count == 0 && self.has_ended() {
                break;
            }
            yield_now().await;
        }
        if shared.workers_done.fetch_add(1, Relaxed) + 1 == shared.plan.args.consumers {
            let checker = std::mem::take(&mut *checker(shared));
            core.tally.borrow_mut().checkers.push(checker.unordered());
        }
        Ok(())
    }

    /// True from the second call after the producers have finished, since the POP before the first
    /// may have ended ahead of their last records.
    fn has_ended(&mut self) -> bool {
        let is_over = self.core.shared.end_offsets.get().is_some();
        std::mem::replace(&mut self.was_over, is_over)
    }

    fn count(&self, held: &Held) {
        let shared = &self.core.shared;
        let now_ns = shared.now_ns();
        shared.consumed_records.fetch_add(held.records, Relaxed);
        if !shared.plan.consumes_live() || now_ns >= shared.warm_ns() {
            let consumed = &mut self.core.tally.borrow_mut().consumed;
            consumed.count(held.records, held.bytes, now_ns);
        }
    }

    fn take(&mut self, frame_bytes: usize) -> Result<Held, BenchError> {
        let (shared, tally) = (&self.core.shared, &mut *self.core.tally.borrow_mut());
        let (now_ns, live) = (shared.now_ns(), shared.plan.consumes_live());
        let (mut checker, mut held) = (checker(shared), Held::default());
        let reply = self.connection.take(frame_bytes);
        held.receipts = Queue::messages(reply, |partition, record| {
            let start = shared.start_offsets.get(partition as usize);
            if start.is_none_or(|start| record.offset < *start) {
                return;
            }
            let value = record.value.unwrap_or_default();
            held.records += 1;
            held.bytes += value.len() as u64;
            let Some(stamp) = self.filler.verify(value) else {
                return checker.see_corrupt();
            };
            checker.see(partition, stamp.producer_tag, stamp.sequence);
            if live && stamp.age_ns(now_ns) + shared.warm_ns() <= now_ns {
                tally.end_to_end.record(stamp.age_ns(now_ns));
            }
        })?;
        Ok(held)
    }
}
