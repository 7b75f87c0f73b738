//! The unanswered batches of one partition, and the rules for retrying them.
//! No I/O and no clock: the caller brings both.
//!
//! - Batches are resolved oldest first. After a failure nothing is sent until
//!   every batch in flight is answered.
//! - A batch that may be stored is sent again only under the same epoch and
//!   sequence. Giving up on a numbered batch would leave a gap, so the epoch
//!   rises; other batches that may be stored then fail as unknown.
//! - A broker that has forgotten a producer accepts any sequence, so batches
//!   overlap only shortly after an acknowledgement in this epoch.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use millrace_model::Outcome;
use millrace_model::batch::BatchBuilder;

use super::delivery::{BatchResult, Delivery};
use crate::error::{Error, SendError};
use crate::nodes::Route;
use crate::producer::config::ProducerConfig;
use crate::record::Record;
use crate::retry::{Backoff, after};

/// Within what the broker remembers of a producer's recent batches.
const IN_FLIGHT_MAX: usize = 5;
/// With this many in flight, a batch waits to be filled.
const IN_FLIGHT_BEFORE_FILLING: usize = 2;
const OVERLAP_AFTER_ACK: Duration = Duration::from_secs(5);

/// The broker's reply to one attempt: the last record's offset, if known.
pub(super) type Answer = Result<Option<u64>, Error>;

enum Body {
    Open(BatchBuilder),
    Sealed(Arc<Vec<u8>>),
}

enum Stage {
    Waiting,
    InFlight { request_id: u64 },
    Answered(Answer),
}

struct Batch {
    body: Body,
    stage: Stage,
    batch_result: Arc<BatchResult>,
    count: u32,
    /// Either all of its records are timers, or none.
    is_delayed: bool,
    /// What it holds of the producer's buffer.
    bytes: usize,
    deadline: Instant,
    /// Given at the first attempt in an epoch.
    sequence: Option<u64>,
    /// Whether some attempt ended with an unknown outcome.
    maybe_stored: bool,
}

impl Batch {
    fn outcome(&self) -> Outcome {
        match self.maybe_stored || matches!(self.stage, Stage::InFlight { .. }) {
            true => Outcome::Unknown,
            false => Outcome::NotAccepted,
        }
    }
}

/// One batch to put on the wire.
pub(super) struct Attempt {
    pub topic: Arc<str>,
    pub partition: u32,
    pub epoch: i64,
    pub sequence: u64,
    pub is_delayed: bool,
    pub batch: Arc<Vec<u8>>,
}

/// What [`Queue::settle`] resolved.
#[derive(Default)]
pub(super) struct Settled {
    pub freed_bytes: usize,
    pub first_failure: Option<SendError>,
}

pub(super) struct Queue {
    pub topic: Arc<str>,
    pub partition: u32,
    /// Where its batches should go.
    pub leader: Route,
    /// Where the last one went. Batches in flight are all on one route, which keeps their order.
    pub sent_to: Route,
    idempotent: bool,
    delivery_timeout: Duration,
    batches: VecDeque<Batch>,
    epoch: i64,
    next_sequence: u64,
    acked_at: Option<Instant>,
    backoff: Backoff,
    paused_until: Option<Instant>,
    /// The last retryable failure, to explain a timeout.
    retryable: Option<Error>,
}

impl Queue {
    pub fn new(topic: Arc<str>, partition: u32, config: &ProducerConfig, backoff: Backoff) -> Self {
        Self {
            topic,
            partition,
            leader: None,
            sent_to: None,
            idempotent: config.idempotent,
            delivery_timeout: config.delivery_timeout,
            batches: VecDeque::new(),
            epoch: 0,
            next_sequence: 1,
            acked_at: None,
            backoff,
            paused_until: None,
            retryable: None,
        }
    }

    pub fn is_empty(&self) -> bool {
        self.batches.is_empty()
    }

    /// Whether no batch is in flight.
    pub fn is_drained(&self) -> bool {
        let mut front = self.batches.iter().take(IN_FLIGHT_MAX);
        !front.any(|batch| matches!(batch.stage, Stage::InFlight { .. }))
    }

    /// Whether the newest batch is unsent and can take `bytes` more.
    pub fn has_room(&self, bytes: usize, batch_bytes_max: usize) -> bool {
        matches!(self.batches.back(), Some(Batch { body: Body::Open(builder), .. })
            if builder.size() + bytes <= batch_bytes_max)
    }

    /// As [`Queue::has_room`], for a record that must also be of the batch's kind.
    pub fn takes(&self, record: &Record<'_>, bytes: usize, batch_bytes_max: usize) -> bool {
        let is_alike = |batch: &Batch| batch.is_delayed == record.when.is_some();
        self.has_room(bytes, batch_bytes_max) && self.batches.back().is_some_and(is_alike)
    }

    /// Starts a batch, to be followed by a [`Queue::push`].
    pub fn open(&mut self, now: Instant, first_record_bytes: usize) {
        self.batches.push_back(Batch {
            body: Body::Open(BatchBuilder::with_capacity(first_record_bytes)),
            stage: Stage::Waiting,
            batch_result: BatchResult::new(self.topic.clone(), self.partition),
            is_delayed: false,
            count: 0,
            bytes: 0,
            deadline: after(now, self.delivery_timeout),
            sequence: None,
            maybe_stored: false,
        });
    }

    /// Adds a record, which holds `bytes` of the buffer, to the open batch.
    pub fn push(&mut self, record: &Record<'_>, timestamp_ms: i64, bytes: usize) -> Delivery {
        let batch = self.batches.back_mut().expect("a batch was opened");
        let Body::Open(builder) = &mut batch.body else {
            unreachable!("only an open batch has room");
        };
        if let Some(when) = record.when {
            let (name, value) = when.header();
            let timer = (name.as_bytes(), Some(value.as_bytes()));
            let headers = record.headers.iter().copied().chain([timer]);
            builder.push_with(timestamp_ms, record.key, record.value, headers);
            batch.is_delayed = true;
        } else {
            builder.push(timestamp_ms, record.key, record.value, &record.headers);
        }
        batch.bytes += bytes;
        batch.count += 1;
        batch.batch_result.delivery(batch.count - 1, record.when)
    }

    /// One delivery for each unresolved batch.
    pub fn pending(&self) -> impl Iterator<Item = Delivery> {
        self.batches
            .iter()
            .map(|batch| batch.batch_result.delivery(0, None))
    }

    /// The next batch that may be sent, which is then in flight as `request_id`.
    pub fn next_attempt(&mut self, now: Instant, request_id: u64) -> Option<Attempt> {
        let recently_acked = self.acked_at.is_some_and(|at| now < at + OVERLAP_AFTER_ACK);
        let window = if recently_acked || !self.idempotent {
            IN_FLIGHT_MAX
        } else {
            1
        };
        let mut front = self.batches.iter().take(IN_FLIGHT_MAX);
        let failed = front.any(|batch| matches!(batch.stage, Stage::Answered(Err(_))));
        if failed || self.paused_until.is_some_and(|until| now < until) {
            return None;
        }
        let mut front = self.batches.iter().take(window);
        let index = front.position(|batch| matches!(batch.stage, Stage::Waiting))?;
        let is_newest = index + 1 == self.batches.len();
        let batch = &mut self.batches[index];
        let bytes = match &mut batch.body {
            Body::Open(_) if is_newest && index >= IN_FLIGHT_BEFORE_FILLING => return None,
            Body::Open(builder) => Arc::new(std::mem::take(builder).finish()),
            Body::Sealed(bytes) => bytes.clone(),
        };
        batch.body = Body::Sealed(bytes.clone());
        batch.stage = Stage::InFlight { request_id };
        if self.idempotent && batch.sequence.is_none() {
            batch.sequence = Some(self.next_sequence);
            self.next_sequence += u64::from(batch.count);
        }
        Some(Attempt {
            topic: self.topic.clone(),
            partition: self.partition,
            epoch: self.epoch,
            sequence: batch.sequence.unwrap_or(0),
            is_delayed: batch.is_delayed,
            batch: bytes,
        })
    }

    /// Notes how a request ended, unless its batch was given up meanwhile.
    pub fn answer(&mut self, id: u64, mut answer: Answer) {
        let mut front = self.batches.iter_mut().take(IN_FLIGHT_MAX);
        let found =
            front.find(|b| matches!(b.stage, Stage::InFlight { request_id } if request_id == id));
        let Some(batch) = found else { return };
        if let Err(error) = &answer {
            if error.code() != Some("duplicate_offset_unknown") {
                batch.maybe_stored |= error.outcome() == Outcome::Unknown;
            } else if batch.maybe_stored {
                answer = Ok(None);
            }
        }
        batch.stage = Stage::Answered(answer);
    }

    /// Resolves what can be resolved. `outage` is why there is no connection.
    pub fn settle(&mut self, now: Instant, outage: Option<&Error>, settled: &mut Settled) {
        self.paused_until.take_if(|until| now >= *until);
        while let Some(head) = self.batches.front() {
            match &head.stage {
                Stage::Answered(Ok(last_offset)) => {
                    let first =
                        last_offset.and_then(|last| last.checked_sub(u64::from(head.count) - 1));
                    if head.sequence.is_some() {
                        self.acked_at = Some(now);
                    }
                    head.batch_result.resolve(Ok(first));
                    settled.freed_bytes += head.bytes;
                    self.batches.pop_front();
                    self.backoff.reset();
                    self.retryable = None;
                }
                Stage::Answered(Err(error)) if self.is_drained() || now >= head.deadline => {
                    self.recover(error.clone(), now, settled);
                }
                _ if now >= head.deadline => {
                    let cause = outage.or(self.retryable.as_ref()).cloned();
                    let cause = cause.unwrap_or(Error::Timeout(self.delivery_timeout));
                    self.give_up(&cause, settled);
                }
                _ => break,
            }
        }
    }

    /// When [`Queue::settle`] next has something to do unprompted.
    pub fn deadline(&self) -> Option<Instant> {
        let expiry = self.batches.front()?.deadline;
        Some(self.paused_until.map_or(expiry, |until| until.min(expiry)))
    }

    /// Deals with the failure of the oldest batch.
    fn recover(&mut self, error: Error, now: Instant, settled: &mut Settled) {
        let head = &self.batches[0];
        let out_of_step = matches!(
            error.code(),
            Some("idempotency_gap" | "duplicate_offset_unknown")
        );
        if now >= head.deadline {
            self.give_up(&error, settled);
        } else if out_of_step && head.sequence.is_some() && !head.maybe_stored {
            // The partition does not know our past, as after a truncation.
            self.restart_sequences(&error, settled);
            self.pause(error, now);
        } else if error.is_retryable() && (self.idempotent || !head.maybe_stored) {
            let affected = if self.idempotent { IN_FLIGHT_MAX } else { 1 };
            for batch in self.batches.iter_mut().take(affected) {
                if matches!(batch.stage, Stage::Answered(Err(_))) {
                    batch.stage = Stage::Waiting;
                }
            }
            self.pause(error, now);
        } else {
            self.give_up(&error, settled);
        }
    }

    fn pause(&mut self, error: Error, now: Instant) {
        // A later failure in the same round does not lengthen the pause.
        if self.paused_until.is_none() {
            self.paused_until = Some(after(now, self.backoff.pause()));
        }
        self.acked_at = None;
        self.retryable = Some(error);
    }

    fn give_up(&mut self, cause: &Error, settled: &mut Settled) {
        let head = self.batches.pop_front().expect("the caller saw it");
        fail(&head, cause, settled);
        if head.sequence.is_some() {
            self.restart_sequences(cause, settled);
        }
    }

    fn restart_sequences(&mut self, cause: &Error, settled: &mut Settled) {
        (self.epoch, self.next_sequence, self.acked_at) = (self.epoch + 1, 1, None);
        self.batches.retain_mut(|batch| {
            batch.sequence = None;
            match (&batch.stage, batch.outcome()) {
                (Stage::Answered(Ok(_)), _) => {}
                (_, Outcome::NotAccepted) => batch.stage = Stage::Waiting,
                (_, Outcome::Unknown) => {
                    fail(batch, cause, settled);
                    return false;
                }
            }
            true
        });
    }
}

fn fail(batch: &Batch, cause: &Error, settled: &mut Settled) {
    let error = SendError {
        outcome: batch.outcome(),
        cause: cause.clone(),
    };
    settled.freed_bytes += batch.bytes;
    settled.first_failure.get_or_insert_with(|| error.clone());
    batch.batch_result.resolve(Err(error));
}
