//! The queues of one lane, and the indexes over their spans.
//!
//! - Spans never overlap, and all lie below their queue's cursor.
//! - Of the spans with one key, only the first is not held back, and that one is a single message.
//! - Only [`Queues::put`] and [`Queues::remove`] touch the indexes and the loads, so a checkpoint
//!   stores neither.

use std::ops::Range;
use std::sync::Arc;

use imbl::{OrdMap, OrdSet};
use serde::{Deserialize, Serialize};

use super::QueueGroupId;
use super::memory::{Memory, Visibility};
use crate::PartitionId;
use crate::codec::DecodeError;

/// One group's queue in one partition.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct QueueId {
    pub partition: PartitionId,
    pub group: QueueGroupId,
}

/// How far a queue has got.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Progress {
    /// The first offset that the group has not looked at.
    pub cursor: u64,
    /// Set in a dead-letter partition, to the end of what was redriven.
    pub limit: Option<u64>,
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

/// Consecutive messages that are not settled, and are alike.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Span {
    pub end: u64,
    /// Set in an ordered group, for messages that have a key.
    pub key: Option<u64>,
    pub stand: Stand,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Stand {
    HeldBack,
    /// It was held back, and its turn has come.
    Next,
    /// Delivered. The lease may have ended.
    Out(Lease),
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Lease {
    pub attempt: u32,
    /// Rises with each delivery and each extension, so it tells a message's receipts apart.
    pub turn: u32,
    pub until_ms: i64,
    /// The back-off after it. `None` on the last attempt.
    pub pause_ms: Option<u32>,
    pub worker: Arc<str>,
    /// Of the extension that made it, by which a retry of that is known. Otherwise 0.
    pub nonce: u64,
    /// The producer id of the open transaction that has acknowledged it. Until that is over, the
    /// lease does not end.
    pub pledge: Option<i64>,
}

impl Lease {
    pub fn is_live(&self, now_ms: i64) -> bool {
        now_ms < self.until_ms || self.pledge.is_some()
    }

    pub fn due_ms(&self) -> Option<i64> {
        Some(self.until_ms.saturating_add(self.pause_ms?.into()))
    }
}

#[derive(Serialize, Deserialize)]
pub(crate) enum Row {
    Queue(QueueId, Progress),
    Span(QueueId, u64, Span),
    Acks(QueueId, Visibility),
    Deaths(QueueId, Visibility),
    Resets(QueueId, u16),
}

/// Every queue of a lane. The catalog bounds the queues, and the caps on leases the spans.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Queues {
    pub(super) progress: OrdMap<QueueId, Progress>,
    pub(super) spans: OrdMap<(QueueId, u64), Span>,
    /// The spans that will be delivered, by when.
    pub(super) due: OrdSet<(QueueId, i64, u64)>,
    /// The spans on their last attempt, by when it ends.
    pub(super) exhausted: OrdSet<(i64, QueueId, u64)>,
    /// The spans of each key, in order.
    pub(super) chains: OrdSet<(QueueId, u64, u64)>,
    /// The spans of each open transaction.
    pub(super) pledged: OrdSet<(i64, QueueId, u64)>,
    /// Messages settled by anything but a death or their first lease, with the turn that did it.
    pub(super) acks: Memory,
    /// Dead messages.
    pub(super) deaths: Memory,
    /// How often each queue was reset, if it ever was.
    pub(super) resets: OrdMap<QueueId, u16>,
    pub(super) load: Load,
}

fn mark<T: Ord + Clone>(index: &mut OrdSet<T>, row: T, is_in: bool) {
    match is_in {
        true => index.insert(row),
        false => index.remove(&row),
    };
}

impl Queues {
    /// In the order of their partitions.
    pub fn ids(&self) -> impl Iterator<Item = QueueId> {
        self.progress.keys().copied()
    }

    /// The messages that are leased or wait for a retry.
    pub fn load(&self) -> u64 {
        self.load.out
    }

    pub(super) fn in_partition(&self, partition: PartitionId) -> Vec<QueueId> {
        let at = |group| QueueId {
            partition,
            group: QueueGroupId(group),
        };
        Vec::from_iter(self.progress.range(at(0)..=at(u64::MAX)).map(|row| *row.0))
    }

    /// The spans that hold any of `offsets`, each with those that it holds.
    pub(super) fn within(
        &self,
        queue: QueueId,
        offsets: Range<u64>,
    ) -> impl Iterator<Item = (Range<u64>, &Span)> {
        let found = self.overlapping(queue, offsets.clone());
        found.map(move |(first, span)| (first.max(offsets.start)..span.end.min(offsets.end), span))
    }

    fn overlapping(
        &self,
        queue: QueueId,
        offsets: Range<u64>,
    ) -> impl Iterator<Item = (u64, &Span)> {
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
    pub(super) fn head_of(&self, queue: QueueId, key: u64) -> Option<u64> {
        let &(id, found, first) = self.chains.get_next(&(queue, key, 0))?;
        ((id, found) == (queue, key)).then_some(first)
    }

    pub(super) fn put(&mut self, queue: QueueId, first: u64, span: Span) {
        self.index(queue, first, &span, true);
        self.spans.insert((queue, first), span);
    }

    pub(super) fn remove(&mut self, queue: QueueId, first: u64) -> Option<Span> {
        let span = self.spans.remove(&(queue, first))?;
        self.index(queue, first, &span, false);
        Some(span)
    }

    /// Takes `offsets` out of the spans that hold them, and returns those parts.
    pub(super) fn carve(&mut self, queue: QueueId, offsets: Range<u64>) -> Vec<(u64, Span)> {
        let firsts = Vec::from_iter(self.overlapping(queue, offsets.clone()).map(|row| row.0));
        let cut = |first: u64| {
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

    fn index(&mut self, queue: QueueId, first: u64, span: &Span, is_in: bool) {
        if let Some(key) = span.key {
            mark(&mut self.chains, (queue, key, first), is_in);
        }
        match &span.stand {
            Stand::HeldBack => {}
            Stand::Next => mark(&mut self.due, (queue, i64::MIN, first), is_in),
            Stand::Out(lease) => match (lease.pledge, lease.due_ms()) {
                (Some(producer), _) => mark(&mut self.pledged, (producer, queue, first), is_in),
                (None, Some(due_ms)) => mark(&mut self.due, (queue, due_ms, first), is_in),
                (None, None) => mark(&mut self.exhausted, (lease.until_ms, queue, first), is_in),
            },
        }
        let own = &mut self.progress.entry(queue).or_default().load;
        for load in [own, &mut self.load] {
            let (total, amount) = match span.stand {
                Stand::HeldBack => (&mut load.held_spans, 1),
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
        let (queues, spans) = (self.progress.into_iter(), self.spans.into_iter());
        let (acks, deaths) = (self.acks.into_rows(), self.deaths.into_rows());
        (queues.map(|(queue, progress)| Row::Queue(queue, progress)))
            .chain(spans.map(|((queue, first), span)| Row::Span(queue, first, span)))
            .chain(acks.map(|(queue, visibility)| Row::Acks(queue, visibility)))
            .chain(deaths.map(|(queue, visibility)| Row::Deaths(queue, visibility)))
            .chain((self.resets.into_iter()).map(|(queue, count)| Row::Resets(queue, count)))
    }

    pub(crate) fn restore(&mut self, row: Row) -> Result<(), DecodeError> {
        // The indexes and the loads are right only if each row is new, and spans do not overlap.
        let is_sound = match &row {
            Row::Queue(queue, _) => !self.progress.contains_key(queue),
            Row::Span(queue, first, span) => {
                *first < span.end && self.overlapping(*queue, *first..span.end).next().is_none()
            }
            Row::Acks(..) | Row::Deaths(..) | Row::Resets(..) => true,
        };
        if !is_sound {
            return Err(DecodeError::Contradiction);
        }
        match row {
            Row::Queue(queue, progress) => _ = self.progress.insert(queue, progress),
            Row::Span(queue, first, span) => self.put(queue, first, span),
            Row::Acks(queue, visibility) => self.acks.restore(queue, visibility),
            Row::Deaths(queue, visibility) => self.deaths.restore(queue, visibility),
            Row::Resets(queue, count) => _ = self.resets.insert(queue, count),
        }
        Ok(())
    }
}
