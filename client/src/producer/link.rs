//! A producer's connection to one node, or to any, and the requests that are on it.
//!
//! Every request gets exactly one answer: its reply, or the connection's end.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use bytes::Bytes;
use futures_lite::FutureExt;
use futures_lite::future::Boxed;
use millrace_wire::v2::extension::{PublishRecords, decode_publish_reply};
use millrace_wire::v2::{self, Acks, Command, RequestWriter};

use super::buffer::{Buffer, QueueId};
use super::queue::Attempt;
use crate::connection::Connection;
use crate::error::Error;
use crate::nodes::Route;
use crate::pool::Pool;
use crate::producer::config::ProducerConfig;
use crate::retry::{Backoff, after};
use crate::sync::lock;
use crate::topics;

/// A leader that has failed is left alone until its lanes have had time to elect another.
const LEADER_RETRY_DELAY: Duration = Duration::from_millis(500);

/// What all of a producer's links share.
pub(super) struct Shared {
    pub pool: Pool,
    pub config: ProducerConfig,
    pub producer_id: String,
    pub buffer: Arc<Mutex<Buffer>>,
}

enum State {
    Down { retry_at: Instant },
    Dialing(Boxed<Result<Connection, Error>>),
    Up(Box<Connection>),
}

enum Request {
    Publish(QueueId),
    Leaders(Arc<str>),
}

pub(super) struct Link {
    pub route: Route,
    /// Why it takes no requests. If it is up all the same, it closes once its own are answered.
    pub outage: Option<Error>,
    state: State,
    backoff: Backoff,
    requests: BTreeMap<u64, Request>,
    /// Since when `requests` have gone without any answer.
    silent_since: Instant,
    /// Checks on the node while the silence lasts.
    probe: Option<Boxed<Error>>,
}

impl Link {
    pub fn new(shared: &Shared, route: Route, now: Instant) -> Self {
        Self {
            route,
            outage: None,
            state: State::Down { retry_at: now },
            backoff: Backoff::new(shared.pool.config()),
            requests: BTreeMap::new(),
            silent_since: now,
            probe: None,
        }
    }

    /// Whether it is down, and may be dialed.
    pub fn is_due(&self, now: Instant) -> bool {
        matches!(self.state, State::Down { retry_at } if now >= retry_at)
    }

    pub fn dial(&mut self, shared: &Shared) {
        let (pool, route) = (shared.pool.clone(), self.route.clone());
        self.state = State::Dialing(async move { pool.connection(&route).await }.boxed());
    }

    /// The id of its next request, if it can take more now.
    pub fn next_request_id(&self) -> Option<u64> {
        match &self.state {
            State::Up(connection) if connection.is_flushed() && self.outage.is_none() => {
                Some(connection.next_request_id())
            }
            _ => None,
        }
    }

    /// When its next timer is due.
    pub fn deadline(&self, shared: &Shared, now: Instant) -> Option<Instant> {
        match self.state {
            State::Down { retry_at } => Some(retry_at).filter(|at| *at > now),
            _ if self.requests.is_empty() => None,
            _ => {
                let probe_at = after(self.silent_since, shared.pool.probe_delay());
                let give_up_at = after(self.silent_since, shared.pool.config().request_timeout);
                Some(if now < probe_at {
                    probe_at.min(give_up_at)
                } else {
                    give_up_at
                })
            }
        }
    }

    /// Finishes connecting, writes what is queued and takes in replies.
    pub fn poll(&mut self, shared: &Shared, cx: &mut Context<'_>, now: Instant) {
        if let Err(error) = self.try_poll(shared, cx, now) {
            self.disconnect(shared, error, now);
        }
    }

    fn try_poll(
        &mut self,
        shared: &Shared,
        cx: &mut Context<'_>,
        now: Instant,
    ) -> Result<(), Error> {
        if let State::Dialing(dialing) = &mut self.state
            && let Poll::Ready(connection) = dialing.poll(cx)
        {
            (self.state, self.outage) = (State::Up(Box::new(connection?)), None);
        }
        let State::Up(connection) = &mut self.state else {
            return Ok(());
        };
        let (pool, unanswered) = (&shared.pool, self.requests.len());
        // Replies come first: a broker may refuse a request and then close.
        while let Poll::Ready(reply) = connection.poll_reply(cx) {
            let reply = reply?;
            let id = reply.request_id;
            let request = self.requests.remove(&id);
            let request = request.ok_or_else(|| Error::protocol("it answers no request"))?;
            let result = reply.into_result();
            match &result {
                Err(error) if error.is_node_local() && pool.nodes().is_cluster() => {
                    self.outage = Some(error.clone());
                }
                _ => self.backoff.reset(),
            }
            shared.answer((&self.route, id), request, result);
        }
        connection.write_some(cx)?;
        if shared.config.acks == Acks::None && connection.is_flushed() {
            let publishes = |_: &u64, request: &mut Request| matches!(request, Request::Publish(_));
            for (id, request) in self.requests.extract_if(.., publishes) {
                if let Request::Publish(queue) = request {
                    lock(&shared.buffer).answer(queue, (&self.route, id), Ok(None));
                    self.backoff.reset();
                }
            }
        }
        if self.requests.len() < unanswered {
            (self.silent_since, self.probe) = (now, None);
        }
        if self.requests.is_empty() {
            return self.outage.clone().map_or(Ok(()), Err);
        }
        let (silence, limit) = (now - self.silent_since, pool.config().request_timeout);
        if silence >= limit {
            return Err(Error::Timeout(limit));
        }
        if silence >= pool.probe_delay() && pool.nodes().is_cluster() {
            let probe = self.probe.get_or_insert_with(|| {
                let (pool, address) = (pool.clone(), connection.address().clone());
                async move { pool.probe(&address).await }.boxed()
            });
            if let Poll::Ready(error) = probe.poll(cx) {
                return Err(error);
            }
        }
        Ok(())
    }

    /// Queues batches, from [`Link::next_request_id`] on, and asks where these topics are led.
    pub fn send(
        &mut self,
        shared: &Shared,
        attempts: Vec<(QueueId, Attempt)>,
        stale_topics: Vec<Arc<str>>,
        now: Instant,
    ) {
        if self.requests.is_empty() {
            self.silent_since = now;
        }
        if let Err(error) = self.enqueue(shared, attempts, stale_topics) {
            self.disconnect(shared, error, now);
        }
    }

    fn enqueue(
        &mut self,
        Shared {
            config,
            producer_id,
            ..
        }: &Shared,
        attempts: Vec<(QueueId, Attempt)>,
        stale_topics: Vec<Arc<str>>,
    ) -> Result<(), Error> {
        let State::Up(connection) = &mut self.state else {
            unreachable!("attempts are taken only for a live connection");
        };
        // All are noted first, so that a failure part of the way answers all.
        let publishes = attempts.iter().map(|(queue, _)| Request::Publish(*queue));
        self.requests
            .extend((connection.next_request_id()..).zip(publishes));
        for (_, attempt) in attempts {
            let request = PublishRecords {
                topic: &attempt.topic,
                partition: attempt.partition,
                acks: config.acks,
                idempotent: config.idempotent,
                producer: v2::Producer {
                    id: if config.idempotent { producer_id } else { "" },
                    epoch: attempt.epoch,
                    sequence: attempt.sequence,
                },
                batch: &attempt.batch,
            };
            let command = match attempt.is_delayed {
                true => Command::SCHEDULE_RECORDS,
                false => Command::PUBLISH_RECORDS,
            };
            connection.enqueue(command, |out| request.encode(out))?;
        }
        for topic in stale_topics {
            let id = connection.enqueue(Command::LOCATE_TOPIC, |out| {
                RequestWriter::new(out).field("topic", &topic);
            })?;
            self.requests.insert(id, Request::Leaders(topic));
        }
        Ok(())
    }

    fn disconnect(&mut self, shared: &Shared, error: Error, now: Instant) {
        if let State::Up(connection) = &self.state {
            shared.pool.note_failure(connection.address(), &error);
        }
        for (id, request) in std::mem::take(&mut self.requests) {
            shared.answer((&self.route, id), request, Err(error.clone()));
        }
        let rest = self
            .route
            .as_ref()
            .map_or(Duration::ZERO, |_| LEADER_RETRY_DELAY);
        let retry_at = after(now, self.backoff.pause().max(rest));
        (self.state, self.outage, self.probe) = (State::Down { retry_at }, Some(error), None);
    }
}

impl Shared {
    fn answer(&self, id: (&Route, u64), request: Request, reply: Result<Bytes, Error>) {
        match request {
            Request::Publish(queue) => {
                let last_offset = reply.and_then(|reply| Ok(Some(decode_publish_reply(&reply)?)));
                lock(&self.buffer).answer(queue, id, last_offset);
            }
            Request::Leaders(topic) => {
                if let Ok(leaders) =
                    reply.and_then(|reply| topics::decode_leaders(&self.pool, &reply))
                {
                    lock(&self.buffer).set_leaders(&topic, leaders);
                }
            }
        }
    }
}
