//! Questions about a lane's queues that change nothing.

use std::ops::Range;

use millrace_model::batch::Record;
use millrace_model::queue::{MessageState, QueueCounts, QueueStanding};

use super::table::Stand;
use super::{QueueGroup, QueueId, Queues};

/// Enough due spans to wake as many workers as one hint should.
const OUTLOOK_SPANS_MAX: usize = 256;

/// What a POP would find in a queue.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Outlook {
    /// About how many messages are ready. If 0, none is.
    pub ready: u64,
    /// When the next retry is due, if none is ready.
    pub due_ms: Option<i64>,
}

/// Messages whose last attempt has ended, or will.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Exhausted {
    pub queue: QueueId,
    pub offsets: Range<u64>,
    pub attempts: u32,
    pub until_ms: i64,
}

impl Queues {
    /// Whether the queue has had an entry.
    pub fn contains(&self, queue: QueueId) -> bool {
        self.progress.contains_key(&queue)
    }

    /// How many of a dead-letter partition's `readable` offsets were never redriven.
    pub fn not_redriven(&self, queue: QueueId, readable: Range<u64>) -> u64 {
        let limit = self.progress.get(&queue).and_then(|own| own.limit);
        let from = readable.start.max(limit.unwrap_or(0));
        readable.end.saturating_sub(from)
    }

    /// A cheap estimate for waking workers, within the partition's `readable` offsets.
    pub fn outlook(&self, queue: QueueId, readable: Range<u64>, now_ms: i64) -> Outlook {
        let unseen = self.unseen(queue, readable);
        let (mut ready, mut due_ms) = (unseen.end - unseen.start, None);
        if let Some(key) = self.progress.get(&queue).and_then(|own| own.stalled_on)
            && self.head_of(queue, key).is_some()
            && !self.may_hold(queue, 0)
        {
            ready = 0;
        }
        let due = (queue, i64::MIN, 0)..=(queue, i64::MAX, u64::MAX);
        for &(_, at_ms, first) in self.due.range(due).take(OUTLOOK_SPANS_MAX) {
            if at_ms > now_ms {
                due_ms = Some(at_ms);
                break;
            }
            ready += self.spans[&(queue, first)].end - first;
        }
        Outlook { ready, due_ms }
    }

    /// The messages on their last attempt, in the order in which those end, from `from_ms` on.
    pub fn exhausted(&self, from_ms: i64) -> impl Iterator<Item = Exhausted> {
        let rows = self.exhausted.range((from_ms, QueueId::default(), 0)..);
        rows.filter_map(|&(until_ms, queue, first)| {
            let span = &self.spans[&(queue, first)];
            let Stand::Out(lease) = &span.stand else {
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
    pub fn acked_in_transaction(&self, producer: i64) -> impl Iterator<Item = QueueId> {
        let rows = self.pledged.range((producer, QueueId::default(), 0)..);
        rows.map_while(move |&(found, queue, _)| (found == producer).then_some(queue))
    }

    /// The lowest of the `readable` offsets that is not settled.
    pub fn oldest(&self, queue: QueueId, readable: Range<u64>) -> Option<u64> {
        let first = self.within(queue, 0..u64::MAX).next();
        (first.map(|(offsets, _)| offsets.start)).or(self.unseen(queue, readable).next())
    }

    /// Counts that add up to the queue's. There is one for each span, so that the caller can pause.
    pub fn counts(
        &self,
        queue: QueueId,
        readable: Range<u64>,
        now_ms: i64,
    ) -> impl Iterator<Item = QueueCounts> {
        let progress = self.progress.get(&queue).copied().unwrap_or_default();
        let unseen = self.unseen(queue, readable);
        let totals = QueueCounts {
            ready: unseen.end - unseen.start,
            acked: progress.acked,
            dead: progress.dead,
            skipped: progress.skipped,
            expired: progress.expired,
            ..QueueCounts::default()
        };
        let spans = self.within(queue, 0..u64::MAX).map(move |(offsets, span)| {
            let mut counts = QueueCounts::default();
            let count = match span.stand.state(now_ms) {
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

    /// Where `record`, of `queue`'s partition, stands with `group`.
    pub fn standing(
        &self,
        (group, queue): (&QueueGroup, QueueId),
        record: &Record<'_>,
        now_ms: i64,
    ) -> QueueStanding {
        let offset = record.offset;
        let found = self.within(queue, offset..offset.saturating_add(1)).next();
        let stand = found.map(|(_, span)| &span.stand);
        let cursor = self.progress.get(&queue).map_or(0, |own| own.cursor);
        let is_behind = |key| self.head_of(queue, key).is_some();
        let state = match stand {
            Some(stand) => stand.state(now_ms),
            None if self.deaths.turn_of(queue, offset).is_some() => MessageState::Dead,
            None if self.acks.turn_of(queue, offset).is_some() => MessageState::Acked,
            None if !group.passes(record) => MessageState::Skipped,
            None if offset >= cursor => match group.order_key(record.key).is_some_and(is_behind) {
                true => MessageState::HeldBack,
                false => MessageState::Ready,
            },
            None if offset < self.deaths.floor(queue) => MessageState::Settled,
            None => MessageState::Acked,
        };
        let lease = match stand {
            Some(Stand::Out(lease)) => Some(lease),
            _ => None,
        };
        let live = lease.filter(|_| state == MessageState::Leased);
        let paused = lease.filter(|_| state == MessageState::Retrying);
        QueueStanding {
            group: group.name.clone(),
            state,
            attempt: lease.map_or(0, |lease| lease.attempt),
            worker: live.map(|lease| lease.worker.to_string()),
            until_ms: (live.map(|lease| lease.until_ms)).or(paused.and_then(|it| it.due_ms())),
        }
    }
}

impl Stand {
    fn state(&self, now_ms: i64) -> MessageState {
        match self {
            Self::HeldBack => MessageState::HeldBack,
            Self::Next => MessageState::Ready,
            Self::Out(lease) if lease.is_live(now_ms) => MessageState::Leased,
            Self::Out(lease) => match lease.due_ms() {
                Some(due_ms) if due_ms <= now_ms => MessageState::Ready,
                Some(_) => MessageState::Retrying,
                None => MessageState::Dead,
            },
        }
    }
}
