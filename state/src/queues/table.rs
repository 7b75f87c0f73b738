//! The queues of one lane, and the indexes over their spans.
//!
//! - Spans never overlap, and all lie below their queue's cursor.
//! - Of the spans with one key, only the first is not held back, and that one is a single message.
//! - Only [`Queues::put`] and [`Queues::remove`] touch the indexes and the loads, so a checkpoint
//!   stores neither.

use std::ops::Range;
use std::sync::Arc;

use imbl::OrdMap;
use millrace_model::queue::MessageState;
use millrace_model::{Offset, PartitionId, ProducerId};
use serde::{Deserialize, Serialize};

use super::group::QueueId;
use super::history::{History, HistoryRow};
use crate::codec::DecodeError;
use crate::footprint::{Footprint, Kind, map_bytes, shared_bytes};
use crate::table::Table;

/// Runs of messages that one queue, and one lane, may hold back behind their keys.
const QUEUE_HELD_MAX: u64 = 100_000;
const LANE_HELD_MAX: u64 = 200_000;
/// A reset adds this to a queue's lease versions, so that no old receipt matches a new lease.
const VERSIONS_PER_RESET: u32 = 1 << 16;
/// The spans that a leader lets one trim, or one step of a deletion, drop.
pub(super) const DROPPED_SPANS_MAX: usize = 256;

/// What an unsettled message takes in memory, if it is a span of its own.
pub const MESSAGE_BYTES: usize = Table::<(QueueId, Offset), Span>::ROW_BYTES
    + 2 * Table::<(QueueId, i64, Offset), ()>::ROW_BYTES;

/// How far a queue has got.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Progress {
    /// The first offset that the group has not looked at.
    pub cursor: Offset,
    /// Set in a dead-letter partition, to the end of what was redriven.
    pub limit: Option<Offset>,
    /// The key of the message at the cursor, if there was no room to hold that back.
    pub stalled_on: Option<u64>,
    pub acked: u64,
    pub dead: u64,
    pub skipped: u64,
    pub expired: u64,
    #[serde(skip)]
    pub load: Load,
}

/// What counts against the caps.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Load {
    /// Messages in spans that are not held back. Each could come to be a span of its own.
    pub out: u64,
    /// Spans that are held back.
    pub held_spans: u64,
}

/// Consecutive unsettled messages with the same key and state.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Span {
    pub end: Offset,
    /// Set in an ordered group, for messages that have a key.
    pub key: Option<u64>,
    pub state: SpanState,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum SpanState {
    HeldBack,
    /// No longer held back, and not yet delivered.
    Ready,
    /// Delivered. The lease may have ended.
    Leased(Lease),
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Lease {
    pub attempt: u32,
    /// The lease's version. It rises with each delivery and each extension, so it tells a message's
    /// receipts apart.
    pub version: u32,
    pub until_ms: i64,
    /// The back-off after it. `None` on the last attempt.
    pub pause_ms: Option<u32>,
    pub worker: Arc<str>,
    /// The nonce of the extension that made this lease, to recognise a retry. Otherwise 0.
    pub nonce: u64,
    /// The producer id of the open transaction that has acknowledged it. Until that is over, the
    /// lease does not end.
    pub ack_transaction: Option<ProducerId>,
}

impl SpanState {
    pub fn at(&self, now_ms: i64) -> MessageState {
        match self {
            Self::HeldBack => MessageState::HeldBack,
            Self::Ready => MessageState::Ready,
            Self::Leased(lease) if lease.is_live(now_ms) => MessageState::Leased,
            Self::Leased(lease) => match lease.due_ms() {
                Some(due_ms) if due_ms <= now_ms => MessageState::Ready,
                Some(_) => MessageState::Retrying,
                None => MessageState::Dead,
            },
        }
    }
}

impl Lease {
    pub fn is_live(&self, now_ms: i64) -> bool {
        now_ms < self.until_ms || self.ack_transaction.is_some()
    }

    pub fn due_ms(&self) -> Option<i64> {
        Some(self.until_ms.saturating_add(self.pause_ms?.into()))
    }
}

#[derive(Serialize, Deserialize)]
pub(crate) enum Row {
    Queue(QueueId, Progress),
    Span(QueueId, Offset, Span),
    Acks(QueueId, HistoryRow),
    DeadLetters(QueueId, HistoryRow),
    Resets(QueueId, u16),
}

/// Every queue of a lane. The catalog bounds the queues, and the caps on leases the spans.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Queues {
    pub(super) progress: Table<QueueId, Progress>,
    pub(super) spans: Table<(QueueId, Offset), Span>,
    /// The spans that will be delivered, by when.
    pub(super) due: Table<(QueueId, i64, Offset), ()>,
    /// The spans on their last attempt, by when it ends.
    pub(super) exhausted: Table<(i64, QueueId, Offset), ()>,
    /// The spans of each key, in order.
    pub(super) by_key: Table<(QueueId, u64, Offset), ()>,
    /// The spans of each open transaction.
    pub(super) by_transaction: Table<(ProducerId, QueueId, Offset), ()>,
    /// Messages that were neither dead-lettered nor acknowledged under their first lease, with the
    /// lease version that settled them.
    pub(super) acks: History,
    /// Dead-lettered messages.
    pub(super) dead_letters: History,
    /// How often each queue was reset, if it ever was.
    pub(super) resets: OrdMap<QueueId, u16>,
    pub(super) load: Load,
    /// The text of the spans' workers.
    worker_bytes: usize,
}

/// Adds `row` to `index`, or removes it.
fn mark<T: Ord + Clone>(index: &mut Table<T, ()>, row: T, is_in: bool) {
    match is_in {
        true => index.insert(row, ()),
        false => index.remove(&row),
    };
}

impl Queues {
    /// In the order of their partitions.
    pub fn ids(&self) -> impl Iterator<Item = QueueId> {
        self.progress.iter().map(|(queue, _)| *queue)
    }

    /// The messages that are leased or wait for a retry.
    pub fn leased_count(&self) -> u64 {
        self.load.out
    }

    /// The same, in one queue.
    pub fn leased_in(&self, queue: QueueId) -> u64 {
        self.progress.get(&queue).map_or(0, |own| own.load.out)
    }

    /// A lease on many messages is counted as if each were settled apart, which cannot be refused.
    pub(crate) fn count_bytes(&self, footprint: &mut Footprint) {
        let messages = self
            .load
            .out
            .saturating_add(self.load.held_spans)
            .min(u32::MAX.into());
        footprint[Kind::Queues] += messages as usize * MESSAGE_BYTES
            + self.worker_bytes
            + self.progress.bytes()
            + map_bytes(&self.resets);
        footprint[Kind::History] += self.acks.bytes() + self.dead_letters.bytes();
    }

    pub(crate) fn dismantle(self) -> impl Iterator<Item = ()> {
        (self.progress.dismantle())
            .chain(self.spans.dismantle())
            .chain(self.due.dismantle())
            .chain(self.exhausted.dismantle())
            .chain(self.by_key.dismantle())
            .chain(self.by_transaction.dismantle())
            .chain(self.acks.dismantle())
            .chain(self.dead_letters.dismantle())
    }

    pub(super) fn in_partition(&self, partition: PartitionId) -> impl Iterator<Item = QueueId> {
        let (first, last) = QueueId::bounds(partition);
        self.progress.range(first..=last).map(|row| *row.0)
    }

    pub(super) fn spans_in(
        &self,
        partition: PartitionId,
    ) -> impl Iterator<Item = (&(QueueId, Offset), &Span)> {
        let (first, last) = QueueId::bounds(partition);
        self.spans
            .range((first, Offset::ZERO)..=(last, Offset::MAX))
    }

    /// One item for each of a partition's spans and queues.
    pub(crate) fn rows_in(&self, partition: PartitionId) -> impl Iterator<Item = ()> {
        (self.spans_in(partition).map(drop)).chain(self.in_partition(partition).map(drop))
    }

    /// Whether any group reads the partition as a queue.
    pub fn has_any_in(&self, partition: PartitionId) -> bool {
        self.in_partition(partition).next().is_some()
    }

    /// Where to trim a partition first, if a trim to `start` would drop too many spans at once.
    pub fn trim_step(&self, partition: PartitionId, start: Offset) -> Option<Offset> {
        let mut spans = self
            .in_partition(partition)
            .flat_map(|queue| self.overlapping(queue, Offset::ZERO..start));
        spans
            .nth(DROPPED_SPANS_MAX)
            .map(|(_, span)| span.end)
            .filter(|end| *end < start)
    }

    /// The spans that hold any of `offsets`, each with those that it holds.
    pub(super) fn within(
        &self,
        queue: QueueId,
        offsets: Range<Offset>,
    ) -> impl Iterator<Item = (Range<Offset>, &Span)> {
        let found = self.overlapping(queue, offsets.clone());
        found.map(move |(first, span)| (first.max(offsets.start)..span.end.min(offsets.end), span))
    }

    fn overlapping(
        &self,
        queue: QueueId,
        offsets: Range<Offset>,
    ) -> impl Iterator<Item = (Offset, &Span)> {
        let from = match self.spans.get_prev(&(queue, offsets.start)) {
            Some((&(id, first), span)) if id == queue && span.end > offsets.start => first,
            _ => offsets.start,
        };
        let to = if offsets.is_empty() {
            from
        } else {
            offsets.end
        };
        let found = self.spans.range((queue, from)..(queue, to));
        found.map(|(&(_, first), span)| (first, span))
    }

    /// The first offset of the first span with this key.
    pub(super) fn first_of_key(&self, queue: QueueId, key: u64) -> Option<Offset> {
        let (&(id, found, first), ()) = self.by_key.get_next(&(queue, key, Offset::ZERO))?;
        ((id, found) == (queue, key)).then_some(first)
    }

    pub(super) fn put(&mut self, queue: QueueId, first: Offset, span: Span) {
        assert!(first < span.end, "a span is not empty");
        self.index(queue, first, &span, true);
        let replaced = self.spans.insert((queue, first), span);
        assert!(replaced.is_none(), "spans do not overlap");
    }

    pub(super) fn remove(&mut self, queue: QueueId, first: Offset) -> Option<Span> {
        let span = self.spans.remove(&(queue, first))?;
        self.index(queue, first, &span, false);
        Some(span)
    }

    /// Takes `offsets` out of the spans that hold them, and returns those parts.
    pub(super) fn split_out(
        &mut self,
        queue: QueueId,
        offsets: Range<Offset>,
    ) -> Vec<(Offset, Span)> {
        let firsts = Vec::from_iter(self.overlapping(queue, offsets.clone()).map(|row| row.0));
        let cut = |first: Offset| {
            let mut span = self.remove(queue, first)?;
            if first < offsets.start {
                let end = offsets.start;
                self.put(
                    queue,
                    first,
                    Span {
                        end,
                        ..span.clone()
                    },
                );
            }
            if span.end > offsets.end {
                self.put(queue, offsets.end, span.clone());
                span.end = offsets.end;
            }
            Some((first.max(offsets.start), span))
        };
        firsts.into_iter().filter_map(cut).collect()
    }

    fn index(&mut self, queue: QueueId, first: Offset, span: &Span, is_in: bool) {
        if let Some(key) = span.key {
            mark(&mut self.by_key, (queue, key, first), is_in);
        }
        match &span.state {
            SpanState::HeldBack => {}
            SpanState::Ready => mark(&mut self.due, (queue, i64::MIN, first), is_in),
            SpanState::Leased(lease) => match (lease.ack_transaction, lease.due_ms()) {
                (Some(producer), _) => {
                    mark(&mut self.by_transaction, (producer, queue, first), is_in)
                }
                (None, Some(due_ms)) => mark(&mut self.due, (queue, due_ms, first), is_in),
                (None, None) => mark(&mut self.exhausted, (lease.until_ms, queue, first), is_in),
            },
        }
        if let SpanState::Leased(lease) = &span.state {
            match is_in {
                true => self.worker_bytes += shared_bytes(lease.worker.len()),
                false => self.worker_bytes -= shared_bytes(lease.worker.len()),
            }
        }
        let own = &mut self.progress.get_or_insert(queue, Progress::default()).load;
        for load in [own, &mut self.load] {
            let (total, amount) = match span.state {
                SpanState::HeldBack => (&mut load.held_spans, 1),
                _ => (&mut load.out, span.end - first),
            };
            *total = if is_in {
                total.wrapping_add(amount)
            } else {
                total.wrapping_sub(amount)
            };
        }
    }

    pub(crate) fn into_rows(self) -> impl Iterator<Item = Row> {
        let (queues, spans) = (self.progress.into_rows(), self.spans.into_rows());
        let (acks, dead_letters) = (self.acks.into_rows(), self.dead_letters.into_rows());
        (queues.map(|(queue, progress)| Row::Queue(queue, progress)))
            .chain(spans.map(|((queue, first), span)| Row::Span(queue, first, span)))
            .chain(acks.map(|(queue, row)| Row::Acks(queue, row)))
            .chain(dead_letters.map(|(queue, row)| Row::DeadLetters(queue, row)))
            .chain((self.resets.into_iter()).map(|(queue, count)| Row::Resets(queue, count)))
    }

    pub(crate) fn restore(&mut self, row: Row) -> Result<(), DecodeError> {
        // The indexes and the loads are right only if each row is new, and spans do not overlap.
        let is_sound = match &row {
            Row::Queue(queue, _) => !self.progress.contains_key(queue),
            Row::Span(queue, first, span) => {
                *first < span.end && self.overlapping(*queue, *first..span.end).next().is_none()
            }
            Row::Acks(..) | Row::DeadLetters(..) | Row::Resets(..) => true,
        };
        if !is_sound {
            return Err(DecodeError::Contradiction);
        }
        match row {
            Row::Queue(queue, progress) => _ = self.progress.insert(queue, progress),
            Row::Span(queue, first, span) => self.put(queue, first, span),
            Row::Acks(queue, row) => self.acks.restore(queue, row),
            Row::DeadLetters(queue, row) => self.dead_letters.restore(queue, row),
            Row::Resets(queue, count) => _ = self.resets.insert(queue, count),
        }
        Ok(())
    }

    /// Whether there is room to hold back another run, after `added` more.
    pub(super) fn may_hold(&self, queue: QueueId, added: u64) -> bool {
        let own = self.progress.get(&queue);
        own.map_or(0, |own| own.load.held_spans) + added < QUEUE_HELD_MAX
            && self.load.held_spans + added < LANE_HELD_MAX
    }

    /// The `readable` offsets that the group has yet to look at.
    pub(super) fn unread(&self, queue: QueueId, readable: Range<Offset>) -> Range<Offset> {
        let Some(progress) = self.progress.get(&queue) else {
            return readable.start..readable.end.max(readable.start);
        };
        let end = readable.end.min(progress.limit.unwrap_or(Offset::MAX));
        progress.cursor..end.max(progress.cursor)
    }

    /// The version of a message's first lease. Most messages are acknowledged under it.
    pub(super) fn first_version(&self, queue: QueueId) -> u32 {
        1 + VERSIONS_PER_RESET * u32::from(self.resets.get(&queue).copied().unwrap_or(0))
    }

    /// From this offset on, a settled message of which nothing is remembered had only one lease.
    pub(super) fn floor(&self, queue: QueueId) -> Offset {
        self.acks.floor(queue).max(self.dead_letters.floor(queue))
    }
}
