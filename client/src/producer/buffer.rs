//! What a producer's callers and its thread share, under one lock: the choice
//! of partition, the byte budget, and a queue for each partition written to.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

use millrace_model::topic::partition_for_key;

use super::delivery::{Delivery, register};
use super::queue::{Answer, Attempt, Queue, Settled};
use crate::error::{Error, SendError};
use crate::nodes::Route;
use crate::producer::config::ProducerConfig;
use crate::record::{Record, now_ms};
use crate::retry::Backoff;
use crate::topics::next_with_leader;

/// What a batch costs beside its records.
const BATCH_OVERHEAD_BYTES: usize = 512;
/// How soon a busy producer notices added partitions.
const PARTITION_COUNT_LIFETIME: Duration = Duration::from_secs(30);
/// How soon it notices that a leader has moved. Until then the old one forwards its batches.
const LEADERS_LIFETIME: Duration = Duration::from_secs(1);

/// A queue's place in [`Buffer::queues`].
pub(super) type QueueId = usize;

struct Topic {
    name: Arc<str>,
    /// Of each partition. There is at least one.
    leaders: Vec<Route>,
    /// Whether a partition has ever had a route, which on a single node none has.
    is_clustered: bool,
    refresh_at: Instant,
    queues: BTreeMap<u32, QueueId>,
    /// Takes the keyless records until its batch is sent or full.
    sticky_partition: u32,
}

impl Topic {
    fn lifetime(&self) -> Duration {
        match self.is_clustered {
            true => LEADERS_LIFETIME,
            false => PARTITION_COUNT_LIFETIME,
        }
    }

    fn leader(&self, partition: u32) -> Route {
        self.leaders.get(partition as usize).cloned().flatten()
    }
}

pub(super) struct Buffer {
    config: ProducerConfig,
    backoff: Backoff,
    topics: BTreeMap<Arc<str>, Topic>,
    queues: Vec<Queue>,
    /// Exactly the queues that are not empty, next to be served first.
    active: VecDeque<QueueId>,
    used_bytes: usize,
    first_failure: Option<SendError>,
    blocked_senders: Vec<Waker>,
    driver: Option<Waker>,
    closed: bool,
}

impl Buffer {
    pub fn new(config: ProducerConfig, backoff: Backoff) -> Self {
        Self {
            config,
            backoff,
            topics: BTreeMap::new(),
            queues: Vec::new(),
            active: VecDeque::new(),
            used_bytes: 0,
            first_failure: None,
            blocked_senders: Vec::new(),
            driver: None,
            closed: false,
        }
    }

    pub fn set_leaders(&mut self, topic: &str, leaders: Vec<Route>) {
        let (now, count) = (Instant::now(), leaders.len() as u32);
        let entry = self.topics.entry(topic.into());
        let topic = entry.or_insert_with_key(|name| Topic {
            name: name.clone(),
            leaders: Vec::new(),
            is_clustered: false,
            refresh_at: now,
            queues: BTreeMap::new(),
            sticky_partition: fastrand::u32(..count),
        });
        topic.is_clustered |= leaders.iter().any(Option::is_some);
        topic.leaders = leaders;
        topic.refresh_at = now + topic.lifetime();
        topic.sticky_partition = next_with_leader(&topic.leaders, topic.sticky_partition);
        for &id in topic.queues.values() {
            self.queues[id].leader = topic.leader(self.queues[id].partition);
        }
        self.wake_driver();
    }

    /// Buffers a record of at most `bytes`. `None` means that the topic, or
    /// the partition that the record names, is not known.
    pub fn poll_push(
        &mut self,
        cx: &mut Context<'_>,
        topic: &str,
        record: &Record<'_>,
        mut bytes: usize,
    ) -> Poll<Option<Delivery>> {
        if self.used_bytes > 0 && self.used_bytes + bytes > self.config.buffer_bytes_max {
            register(&mut self.blocked_senders, cx.waker());
            return Poll::Pending;
        }
        let Some(id) = self.route(topic, record, bytes) else {
            return Poll::Ready(None);
        };
        let queue = &mut self.queues[id];
        let opens_batch = !queue.takes(record, bytes, self.config.batch_bytes_max);
        if opens_batch {
            if queue.is_empty() {
                self.active.push_back(id);
            }
            queue.open(Instant::now(), bytes);
            bytes += BATCH_OVERHEAD_BYTES;
        }
        self.used_bytes += bytes;
        let delivery = queue.push(record, record.timestamp_ms.unwrap_or_else(now_ms), bytes);
        if opens_batch {
            self.wake_driver();
        }
        Poll::Ready(Some(delivery))
    }

    fn route(&mut self, topic: &str, record: &Record<'_>, bytes: usize) -> Option<QueueId> {
        let topic = self.topics.get_mut(topic)?;
        let count = topic.leaders.len() as u32;
        let partition = match (record.partition, record.key) {
            (Some(partition), _) => (partition < count).then_some(partition)?,
            (None, Some(key @ [_, ..])) => partition_for_key(key, count),
            (None, _) => {
                if let Some(&id) = topic.queues.get(&topic.sticky_partition)
                    && self.queues[id].takes(record, bytes, self.config.batch_bytes_max)
                {
                    return Some(id);
                }
                topic.sticky_partition = match topic.is_clustered {
                    true => next_with_leader(&topic.leaders, topic.sticky_partition + 1),
                    false => (topic.sticky_partition + 1) % count,
                };
                topic.sticky_partition
            }
        };
        Some(*topic.queues.entry(partition).or_insert_with(|| {
            let mut queue = Queue::new(topic.name.clone(), partition, &self.config, self.backoff);
            queue.leader = topic.leaders[partition as usize].clone();
            self.queues.push(queue);
            self.queues.len() - 1
        }))
    }

    pub fn pending(&self) -> Vec<Delivery> {
        let queues = self.active.iter().map(|id| &self.queues[*id]);
        queues.flat_map(Queue::pending).collect()
    }

    pub fn take_failure(&mut self) -> Option<SendError> {
        self.first_failure.take()
    }

    /// No more records will come.
    pub fn close(&mut self) {
        self.closed = true;
        self.wake_driver();
    }

    /// Fills `routes` with the leaders that records wait for, each once.
    pub fn list_leaders(&self, routes: &mut Vec<Route>) {
        routes.clear();
        for queue in self.active.iter().map(|id| &self.queues[*id]) {
            if !routes.contains(&queue.leader) {
                routes.push(queue.leader.clone());
            }
        }
    }

    pub fn is_finished(&self) -> bool {
        self.closed && self.active.is_empty()
    }

    /// Asks to be woken by the next new batch, or by closing.
    pub fn park_driver(&mut self, waker: &Waker) {
        self.driver = Some(waker.clone());
    }

    fn wake_driver(&mut self) {
        if let Some(driver) = self.driver.take() {
            driver.wake();
        }
    }

    pub fn answer(&mut self, id: QueueId, (route, request_id): (&Route, u64), answer: Answer) {
        let queue = &mut self.queues[id];
        // Its batch was given up, and the id may mean another on the route that is now in use.
        if queue.sent_to != *route {
            return;
        }
        let code = answer.as_ref().err().and_then(Error::code);
        // The topic may have been made again in another shape, or its leader may have gone.
        let is_stale = matches!(
            code,
            Some("topic_not_found" | "partition_not_found" | "idempotency_gap")
        ) || (answer.as_ref().is_err_and(Error::is_retryable)
            && self
                .topics
                .get(&queue.topic)
                .is_some_and(|topic| topic.is_clustered));
        if is_stale && let Some(topic) = self.topics.get_mut(&queue.topic) {
            topic.refresh_at = Instant::now();
        }
        queue.answer(request_id, answer);
    }

    /// Resolves what is answered or overdue, and says when to call again.
    pub fn settle(&mut self, now: Instant, outage: Option<&Error>) -> Option<Instant> {
        let mut settled = Settled::default();
        self.active.retain(|id| {
            self.queues[*id].settle(now, outage, &mut settled);
            !self.queues[*id].is_empty()
        });
        self.first_failure = self.first_failure.take().or(settled.first_failure);
        self.used_bytes -= settled.freed_bytes;
        if settled.freed_bytes > 0 {
            self.blocked_senders.drain(..).for_each(Waker::wake);
        }
        let queues = self.active.iter().map(|id| &self.queues[*id]);
        queues.filter_map(Queue::deadline).min()
    }

    /// About `bytes_max` of batches to send on `route`, as consecutive requests from
    /// `first_request_id`. Partitions take turns. Those of `failed` leaders go to any node.
    pub fn take_attempts(
        &mut self,
        now: Instant,
        (route, first_request_id): (&Route, u64),
        failed: &[Route],
        bytes_max: usize,
    ) -> Vec<(QueueId, Attempt)> {
        let (mut attempts, mut bytes) = (Vec::new(), 0);
        for _ in 0..self.active.len() {
            if bytes >= bytes_max {
                break;
            }
            let id = self.active[0];
            self.active.rotate_left(1);
            let request_id = first_request_id + attempts.len() as u64;
            let queue = &mut self.queues[id];
            let wanted = if failed.contains(&queue.leader) {
                &None
            } else {
                &queue.leader
            };
            if wanted == route
                && (queue.sent_to == *route || queue.is_drained())
                && let Some(attempt) = queue.next_attempt(now, request_id)
            {
                queue.sent_to.clone_from(route);
                bytes += attempt.batch.len();
                attempts.push((id, attempt));
            }
        }
        attempts
    }

    /// Whether to ask for this topic's partitions now; true once a lifetime.
    pub fn take_refresh(&mut self, topic: &str, now: Instant) -> bool {
        let due = self.topics.get_mut(topic).filter(|t| now >= t.refresh_at);
        due.map(|topic| topic.refresh_at = now + topic.lifetime())
            .is_some()
    }
}
