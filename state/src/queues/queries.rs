//! Read-only queries on a lane's queues. A change that one returns takes effect when its entry is
//! applied.

use std::ops::Range;

use millrace_model::batch::Record;
use millrace_model::queue::{MessageState, MessageStatus, QueueCounts};
use millrace_model::receipt::Receipt;
use millrace_model::{Offset, PartitionId, ProducerId};

use super::group::{QueueGroup, QueueId};
use super::pick::{self, BatchSource, Demand, PickContext, Picked};
use super::settle::{self, Settlement, Verdict};
use super::table::{Queues, SpanState};
use crate::error::Error;

/// The most due spans that one estimate counts. It bounds how many workers are woken at once.
const ESTIMATE_SPANS_MAX: usize = 256;

/// What a POP would find in a queue.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ReadyEstimate {
    /// About how many messages are ready. If 0, none is.
    pub ready: u64,
    /// When the next retry is due, if none is ready.
    pub due_ms: Option<i64>,
}

/// Messages whose last attempt has ended, or will.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Exhausted {
    pub queue: QueueId,
    pub offsets: Range<Offset>,
    pub attempts: u32,
    pub until_ms: i64,
}

impl Queues {
    /// Picks from one queue, and lowers `demand` by what it got.
    pub fn pick(
        &self,
        context: PickContext<'_>,
        batches: &impl BatchSource,
        demand: &mut Demand,
    ) -> Picked {
        pick::pick(self, context, batches, demand)
    }

    /// Checks a request about the messages of `receipt`, which names `group`.
    pub fn check_receipt(
        &self,
        group: &QueueGroup,
        receipt: &Receipt,
        settlement: Settlement,
        now_ms: i64,
    ) -> Result<Verdict, Error> {
        settle::check_receipt(self, group, receipt, settlement, now_ms)
    }

    /// Whether the queue has had an entry.
    pub fn contains(&self, queue: QueueId) -> bool {
        self.progress.contains_key(&queue)
    }

    /// How many of a dead-letter partition's `readable` offsets were never redriven.
    pub fn not_redriven(&self, queue: QueueId, readable: Range<Offset>) -> u64 {
        let limit = self.progress.get(&queue).and_then(|own| own.limit);
        let from = readable.start.max(limit.unwrap_or_default());
        readable.end.distance_from(from)
    }

    /// A cheap estimate for waking workers, within the partition's `readable` offsets.
    pub fn estimate_ready(
        &self,
        queue: QueueId,
        readable: Range<Offset>,
        now_ms: i64,
    ) -> ReadyEstimate {
        let unread = self.unread(queue, readable);
        let (mut ready, mut due_ms) = (unread.end - unread.start, None);
        if let Some(key) = self.progress.get(&queue).and_then(|own| own.stalled_on)
            && self.first_of_key(queue, key).is_some()
            && !self.may_hold(queue, 0)
        {
            ready = 0;
        }
        let due = (queue, i64::MIN, Offset::ZERO)..=(queue, i64::MAX, Offset::MAX);
        for (&(_, at_ms, first), ()) in self.due.range(due).take(ESTIMATE_SPANS_MAX) {
            if at_ms > now_ms {
                due_ms = Some(at_ms);
                break;
            }
            ready += self.spans[&(queue, first)].end - first;
        }
        ReadyEstimate { ready, due_ms }
    }

    /// The messages on their last attempt, in the order in which those end, from `from_ms` on.
    pub fn exhausted(&self, from_ms: i64) -> impl Iterator<Item = Exhausted> {
        let rows = self
            .exhausted
            .range((from_ms, QueueId::default(), Offset::ZERO)..);
        rows.filter_map(|(&(until_ms, queue, first), ())| {
            let span = &self.spans[&(queue, first)];
            let SpanState::Leased(lease) = &span.state else {
                return None;
            };
            Some(Exhausted {
                queue,
                offsets: first..span.end,
                attempts: lease.attempt,
                until_ms,
            })
        })
    }

    /// The queues in which this producer's open transaction has acknowledged messages.
    pub fn acked_in_transaction(&self, producer: ProducerId) -> impl Iterator<Item = QueueId> {
        let rows = self
            .by_transaction
            .range((producer, QueueId::default(), Offset::ZERO)..);
        rows.map_while(move |(&(found, queue, _), ())| (found == producer).then_some(queue))
    }

    /// The lowest of the `readable` offsets that is not settled.
    pub fn oldest(&self, queue: QueueId, readable: Range<Offset>) -> Option<Offset> {
        let first = self.within(queue, Offset::ALL).next();
        (first.map(|(offsets, _)| offsets.start))
            .or(Offset::each(self.unread(queue, readable)).next())
    }

    /// Counts that add up to the queue's. There is one for each span, so that the caller can pause.
    pub fn counts(
        &self,
        queue: QueueId,
        readable: Range<Offset>,
        now_ms: i64,
    ) -> impl Iterator<Item = QueueCounts> {
        let progress = self.progress.get(&queue).copied().unwrap_or_default();
        let unread = self.unread(queue, readable);
        let totals = QueueCounts {
            ready: unread.end - unread.start,
            acked: progress.acked,
            dead: progress.dead,
            skipped: progress.skipped,
            expired: progress.expired,
            ..QueueCounts::default()
        };
        let spans = self.within(queue, Offset::ALL).map(move |(offsets, span)| {
            let mut counts = QueueCounts::default();
            let count = match span.state.at(now_ms) {
                MessageState::Ready => &mut counts.ready,
                MessageState::Leased => &mut counts.leased,
                MessageState::HeldBack => &mut counts.held_back,
                _ => &mut counts.retrying,
            };
            *count = offsets.end - offsets.start;
            counts
        });
        std::iter::once(totals).chain(spans)
    }

    /// What `group` has done with `record`, which is in `partition`.
    pub fn message_status(
        &self,
        group: &QueueGroup,
        partition: PartitionId,
        record: &Record<'_>,
        passes_filter: bool,
        now_ms: i64,
    ) -> MessageStatus {
        let (queue, offset) = (
            QueueId {
                partition,
                group: group.id,
            },
            Offset(record.offset),
        );
        let found = self.within(queue, offset.only()).next();
        let unsettled = found.map(|(_, span)| &span.state);
        let cursor = self
            .progress
            .get(&queue)
            .map_or(Offset::ZERO, |own| own.cursor);
        let is_behind = |key| self.first_of_key(queue, key).is_some();
        let state = match unsettled {
            Some(span_state) => span_state.at(now_ms),
            None if self.dead_letters.version_of(queue, offset).is_some() => MessageState::Dead,
            None if self.acks.version_of(queue, offset).is_some() => MessageState::Acked,
            None if !passes_filter => MessageState::Skipped,
            None if offset >= cursor => match group.order_key(record.key).is_some_and(is_behind) {
                true => MessageState::HeldBack,
                false => MessageState::Ready,
            },
            None if offset < self.dead_letters.floor(queue) => MessageState::Settled,
            None => MessageState::Acked,
        };
        let lease = match unsettled {
            Some(SpanState::Leased(lease)) => Some(lease),
            _ => None,
        };
        let live = lease.filter(|_| state == MessageState::Leased);
        let paused = lease.filter(|_| state == MessageState::Retrying);
        MessageStatus {
            group: group.name.clone(),
            state,
            attempt: lease.map_or(0, |lease| lease.attempt),
            worker: live.map(|lease| lease.worker.to_string()),
            until_ms: (live.map(|lease| lease.until_ms)).or(paused.and_then(|it| it.due_ms())),
        }
    }
}
