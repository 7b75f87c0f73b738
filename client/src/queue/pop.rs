//! Taking messages from a queue.

use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use millrace_model::batch;
use millrace_model::queue::{POP_WAIT_MS_MAX, QueueStart};
use millrace_model::receipt::{Leased, Receipt};
use millrace_wire::v2::{Command, RequestWriter};

use crate::error::Error;
use crate::filter::Filter;
use crate::pool::Pool;
use crate::queue::settle::QueueReceipt;
use crate::record::ConsumedRecord;
use crate::retry::{Retries, after, millis, within};

/// What to ask of a queue. Every POP of a group must give the same `filter` and `ordered`.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct PopOptions {
    /// The most messages, up to 1,000. Default: 1.
    pub count: u32,
    /// How long they are hidden from the group, from 10 ms to 12 h. Default: 30 s.
    pub invisible: Duration,
    /// How long to wait while none is ready. Default: not at all.
    pub wait: Duration,
    /// Messages that it does not pass are skipped for the whole group. Default: none.
    pub filter: Filter,
    /// Whether a message must wait until the one before it with its key is settled. Default: no.
    pub ordered: bool,
    /// Shown as the holder of the leases. Default: the connection's address.
    pub worker: Option<String>,
    /// Where the group starts, if this is its first POP. Default: at the earliest record.
    pub start: QueueStart,
}

impl Default for PopOptions {
    fn default() -> Self {
        Self {
            count: 1,
            invisible: Duration::from_secs(30),
            wait: Duration::ZERO,
            filter: Filter::default(),
            ordered: false,
            worker: None,
            start: QueueStart::Earliest,
        }
    }
}

/// A record under a lease.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Message {
    /// The record. One that was redriven comes from the dead-letter topic.
    pub record: ConsumedRecord,
    /// Which delivery this is, from 1.
    pub attempt: u32,
    /// Settles it, or extends its lease.
    pub receipt: QueueReceipt,
    /// When the lease ends by the broker's clock, in milliseconds since the Unix epoch.
    pub until_ms: i64,
}

pub(crate) async fn pop(
    pool: &Pool,
    topic: &str,
    group: &str,
    options: &PopOptions,
) -> Result<Vec<Message>, Error> {
    let (deadline, timeout) = (
        after(Instant::now(), options.wait),
        pool.config().request_timeout,
    );
    let mut retries = Retries::new(pool.config());
    loop {
        let began = Instant::now();
        let wait = deadline.saturating_duration_since(began);
        let wait = wait.min(Duration::from_millis(POP_WAIT_MS_MAX.into()));
        let mut payload = Vec::new();
        RequestWriter::new(&mut payload)
            .field("topic", topic)
            .field("group", group)
            .field("count", options.count)
            .field("invisible_ms", millis(options.invisible))
            .field("wait_ms", millis(wait))
            .optional("tags", options.filter.tags.as_ref())
            .optional("where", options.filter.sql.as_ref())
            .optional("ordered", options.ordered.then_some(true))
            .optional(
                "start",
                Some(options.start).filter(|it| *it != QueueStart::Earliest),
            )
            .optional("worker", options.worker.as_ref());
        let attempt = pool.attempt(&None, Command::POP, &payload);
        match within(wait.saturating_add(timeout), attempt).await {
            Ok([reply]) if reply.is_empty() && Instant::now() < deadline => {}
            Ok([reply]) => return decode(&reply),
            Err(error) => {
                // Time spent waiting for messages is not time spent failing.
                if began.elapsed().min(wait) > timeout / 2 {
                    retries = Retries::new(pool.config());
                }
                retries.pause_after(error).await?;
            }
        }
    }
}

fn decode(reply: &Bytes) -> Result<Vec<Message>, Error> {
    let (mut messages, mut topic) = (Vec::new(), Arc::<str>::default());
    for leased in Leased::decode_all(reply)? {
        if *topic != *leased.topic {
            topic = leased.topic.into();
        }
        let (lease, mut skip) = (leased.lease, 0);
        messages.reserve((lease.count as usize).min(leased.batches.len()));
        for batch in batch::batches(leased.batches) {
            let batch = batch.map_err(Error::protocol)?;
            for record in batch.records_in(batch.body()) {
                let (record, count) = (record.map_err(Error::protocol)?, 1);
                messages.push(Message {
                    record: ConsumedRecord::from_stored(&topic, leased.partition, reply, record),
                    attempt: leased.attempt,
                    receipt: QueueReceipt(Receipt { lease, skip, count }),
                    until_ms: leased.until_ms,
                });
                skip += 1;
            }
        }
        if skip != lease.count {
            return Err(Error::protocol("a lease lacks some of its messages"));
        }
    }
    Ok(messages)
}
