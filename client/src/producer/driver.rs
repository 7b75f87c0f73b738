//! A producer's thread: it owns the connection and moves batches over it.
//!
//! - Every request gets exactly one answer: its reply, or the connection's end.
//! - It connects only while records wait, and ends once the producer is
//!   dropped and they are all resolved.

use std::collections::BTreeMap;
use std::future::poll_fn;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll};
use std::time::Instant;

use async_io::Timer;
use futures_lite::{FutureExt, future};
use millrace_wire::v2::extension::{PublishRecords, decode_publish_reply};
use millrace_wire::v2::{self, Command, RequestWriter};

use super::ProducerConfig;
use super::buffer::{Buffer, QueueId};
use super::queue::Attempt;
use crate::admin::decode_partition_count;
use crate::client::lock;
use crate::connection::Connection;
use crate::retry::{Backoff, after};
use crate::{Acks, Bytes, Client, Error};

/// How much is encoded for one write to the socket.
const WRITE_BYTES: usize = 256 * 1024;

enum Link {
    Down { retry_at: Instant },
    Dialing(future::Boxed<Result<Connection, Error>>),
    Up(Box<Connection>),
}

enum Request {
    Publish(QueueId),
    PartitionCount(Arc<str>),
}

pub(super) struct Driver {
    client: Client,
    config: ProducerConfig,
    producer_id: String,
    buffer: Arc<Mutex<Buffer>>,
    link: Link,
    backoff: Backoff,
    /// Why the link is not up.
    outage: Option<Error>,
    requests: BTreeMap<u64, Request>,
    /// Since when `requests` have gone without any answer.
    silent_since: Instant,
    timer: Timer,
    timer_at: Option<Instant>,
}

impl Driver {
    pub fn new(
        client: Client,
        config: ProducerConfig,
        producer_id: String,
        buffer: Arc<Mutex<Buffer>>,
    ) -> Self {
        let now = Instant::now();
        Self {
            backoff: Backoff::new(client.config()),
            client,
            config,
            producer_id,
            buffer,
            link: Link::Down { retry_at: now },
            outage: None,
            requests: BTreeMap::new(),
            silent_since: now,
            timer: Timer::never(),
            timer_at: None,
        }
    }

    pub fn run(mut self) {
        async_io::block_on(poll_fn(|cx| self.poll(cx)));
    }

    fn poll(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        loop {
            let now = Instant::now();
            if let Err(error) = self.poll_link(cx, now) {
                self.disconnect(error, now);
            }
            let mut buffer = lock(&self.buffer);
            let mut wake_at = buffer.settle(now, self.outage.as_ref());
            if buffer.is_finished() {
                return Poll::Ready(());
            }
            let mut wake_by = |at: Instant| wake_at = Some(wake_at.map_or(at, |w| w.min(at)));
            match &self.link {
                Link::Up(connection) if connection.is_flushed() => {
                    let first_id = connection.next_request_id();
                    let attempts = buffer.take_attempts(now, first_id, WRITE_BYTES);
                    if !attempts.is_empty() {
                        let topics = attempts.iter().map(|(_, attempt)| &attempt.topic);
                        let stale = topics.filter(|topic| buffer.take_refresh(topic, now));
                        let stale = stale.cloned().collect();
                        drop(buffer);
                        if let Err(error) = self.enqueue(attempts, stale, now) {
                            self.disconnect(error, now);
                        }
                        continue;
                    }
                }
                Link::Down { retry_at } if !buffer.is_idle() && now >= *retry_at => {
                    let client = self.client.clone();
                    self.link = Link::Dialing(async move { client.connection().await }.boxed());
                    continue;
                }
                Link::Down { retry_at } if !buffer.is_idle() => wake_by(*retry_at),
                _ => {}
            }
            if !self.requests.is_empty() {
                wake_by(self.silence_deadline());
            }
            buffer.park_driver(cx.waker());
            drop(buffer);
            if self.sleep_until(cx, wake_at).is_pending() {
                return Poll::Pending;
            }
        }
    }

    /// Moving a timer costs a system call, so one that is due too soon stays.
    fn sleep_until(&mut self, cx: &mut Context<'_>, wake_at: Option<Instant>) -> Poll<()> {
        if let Some(at) = wake_at.filter(|at| self.timer_at.is_none_or(|set| *at < set)) {
            self.timer.set_at(at);
            self.timer_at = Some(at);
        }
        self.timer.poll(cx).map(|_| self.timer_at = None)
    }

    fn silence_deadline(&self) -> Instant {
        after(self.silent_since, self.client.config().request_timeout)
    }

    /// Finishes connecting, writes what is queued and takes in replies.
    fn poll_link(&mut self, cx: &mut Context<'_>, now: Instant) -> Result<(), Error> {
        if let Link::Dialing(dialing) = &mut self.link
            && let Poll::Ready(connection) = dialing.poll(cx)
        {
            self.link = Link::Up(Box::new(connection?));
            self.outage = None;
        }
        let Link::Up(connection) = &mut self.link else {
            return Ok(());
        };
        // Replies come first: a broker may refuse a request and then close.
        while let Poll::Ready(reply) = connection.poll_reply(cx) {
            let reply = reply?;
            let id = reply.request_id;
            let request = self.requests.remove(&id);
            let request = request.ok_or_else(|| Error::protocol("it answers no request"))?;
            answer(&self.buffer, id, request, reply.into_result());
            self.silent_since = now;
            self.backoff.reset();
        }
        connection.write_some(cx)?;
        if self.config.acks == Acks::None && connection.is_flushed() {
            let publishes = |_: &u64, request: &mut Request| matches!(request, Request::Publish(_));
            for (id, request) in self.requests.extract_if(.., publishes) {
                if let Request::Publish(queue) = request {
                    lock(&self.buffer).answer(queue, id, Ok(None));
                    self.silent_since = now;
                    self.backoff.reset();
                }
            }
        }
        if !self.requests.is_empty() && now >= self.silence_deadline() {
            return Err(Error::Timeout(self.client.config().request_timeout));
        }
        Ok(())
    }

    fn enqueue(
        &mut self,
        attempts: Vec<(QueueId, Attempt)>,
        stale_topics: Vec<Arc<str>>,
        now: Instant,
    ) -> Result<(), Error> {
        let Link::Up(connection) = &mut self.link else {
            unreachable!("attempts are taken only for a live connection");
        };
        if self.requests.is_empty() {
            self.silent_since = now;
        }
        // All are noted first, so that a failure part of the way answers all.
        let publishes = attempts.iter().map(|(queue, _)| Request::Publish(*queue));
        self.requests
            .extend((connection.next_request_id()..).zip(publishes));
        for (_, attempt) in attempts {
            let request = PublishRecords {
                topic: &attempt.topic,
                partition: attempt.partition,
                acks: self.config.acks,
                idempotent: self.config.idempotent,
                producer: v2::Producer {
                    id: if self.config.idempotent {
                        &self.producer_id
                    } else {
                        ""
                    },
                    epoch: attempt.epoch,
                    sequence: attempt.sequence,
                },
                batch: &attempt.batch,
            };
            connection.enqueue(Command::PUBLISH_RECORDS, |out| request.encode(out))?;
        }
        for topic in stale_topics {
            let id = connection.enqueue(Command::METADATA, |out| {
                RequestWriter::new(out).field("topic", &topic);
            })?;
            self.requests.insert(id, Request::PartitionCount(topic));
        }
        Ok(())
    }

    fn disconnect(&mut self, error: Error, now: Instant) {
        for (id, request) in std::mem::take(&mut self.requests) {
            answer(&self.buffer, id, request, Err(error.clone()));
        }
        let retry_at = after(now, self.backoff.pause());
        (self.link, self.outage) = (Link::Down { retry_at }, Some(error));
    }
}

fn answer(buffer: &Mutex<Buffer>, id: u64, request: Request, reply: Result<Bytes, Error>) {
    match request {
        Request::Publish(queue) => {
            let last_offset = reply.and_then(|reply| Ok(Some(decode_publish_reply(&reply)?)));
            lock(buffer).answer(queue, id, last_offset);
        }
        Request::PartitionCount(topic) => {
            if let Ok(count) = reply.and_then(|reply| decode_partition_count(&reply)) {
                lock(buffer).set_partition_count(&topic, count);
            }
        }
    }
}
