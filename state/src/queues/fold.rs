//! The entries that change a lane's queues. The leader has made every check, and read the clock.

use std::ops::Range;
use std::sync::Arc;

use millrace_model::{Offset, PartitionId, ProducerId};
use serde::{Deserialize, Serialize};

use super::group::QueueId;
use super::table::{DROPPED_SPANS_MAX, Lease, Progress, Queues, Span, SpanState};
use crate::partitions::Partitions;

/// The first protocol that has starts, releases, extensions that keep a receipt, and RocketMQ's
/// groups.
pub const QUEUE_VERBS_PROTOCOL: u16 = 3;
/// The lease version recorded for a deleted message. No receipt has it.
const NO_VERSION: u32 = 0;

/// What one entry does to one queue. A queue begins at its partition's start with its first entry.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct QueueChange {
    pub(super) queue: QueueId,
    pub(super) action: Action,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) enum Action {
    Pop(Pop),
    Ack(Range<Offset>),
    /// Replaces leases with ones that end at another time.
    Renew {
        offsets: Range<Offset>,
        until_ms: i64,
        nonce: u64,
    },
    /// Acknowledges messages if this producer's open transaction commits.
    TransactionalAck {
        offsets: Range<Offset>,
        producer: ProducerId,
    },
    /// Lets the group read a dead-letter partition as far as this offset.
    Redrive(Offset),
    Delete,
    /// Changes when leases end, and keeps their versions.
    Prolong {
        offsets: Range<Offset>,
        until_ms: i64,
    },
    /// Ends leases, and replaces the back-off after them.
    Release {
        offsets: Range<Offset>,
        at_ms: i64,
        nonce: u64,
        retry: Retry,
    },
}

/// One POP's work in one queue.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Pop {
    /// The offsets that it looked at for the first time.
    pub read: Range<Offset>,
    pub stalled_on: Option<u64>,
    pub skipped: u64,
    pub until_ms: i64,
    pub worker: Arc<str>,
    pub steps: Vec<(Range<Offset>, Step)>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) enum Step {
    Lease {
        key: Option<u64>,
        attempt: u32,
        version: u32,
        pause_ms: Option<u32>,
    },
    Hold {
        key: u64,
    },
    /// Compaction has removed them.
    Compacted,
}

/// Part of the entry that appends dead letters, so that the same entry removes them from their
/// queue.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct DeadLettering {
    pub queue: QueueId,
    pub first: Offset,
    pub count: u32,
}

/// When a message that was released comes again.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Retry {
    /// In place of the group's back-off. After its last attempt it is dead all the same.
    After { delay_ms: u32 },
    /// It is dead, whatever attempts it has left.
    Never,
}

impl QueueChange {
    /// Makes the dead letters of `queue`'s partition, as far as `end`, ready for its group again.
    pub fn redrive(queue: QueueId, end: Offset) -> Self {
        let action = Action::Redrive(end);
        Self { queue, action }
    }

    /// Gives up messages that compaction has removed.
    pub fn drop_compacted(queue: QueueId, offsets: Range<Offset>) -> Self {
        let action = Action::Pop(Pop {
            read: Range::default(),
            stalled_on: None,
            skipped: 0,
            until_ms: 0,
            worker: Arc::default(),
            steps: vec![(offsets, Step::Compacted)],
        });
        Self { queue, action }
    }

    /// What every node must speak before this is written.
    pub fn protocol(&self) -> u16 {
        match self.action {
            Action::Prolong { .. } | Action::Release { .. } => QUEUE_VERBS_PROTOCOL,
            _ => 1,
        }
    }

    pub fn queue(&self) -> QueueId {
        self.queue
    }
}

impl Queues {
    /// The next step in forgetting a queue whose group is deleted. Most take one.
    pub fn plan_deletion(&self, queue: QueueId) -> QueueChange {
        let action = match self.within(queue, Offset::ALL).nth(DROPPED_SPANS_MAX) {
            Some((offsets, _)) => Action::Ack(Offset::ZERO..offsets.start),
            None => Action::Delete,
        };
        QueueChange { queue, action }
    }

    pub(crate) fn apply(&mut self, QueueChange { queue, action }: &QueueChange, of: &Partitions) {
        let (queue, Ok(partition)) = (*queue, of.get(queue.partition)) else {
            return;
        };
        let progress = self.progress.get_or_insert(
            queue,
            Progress {
                cursor: partition.extent.start,
                ..Progress::default()
            },
        );
        match action {
            Action::Pop(pop) => {
                // A repair may have lost earlier entries: the records that this one names, or the
                // leases on records before them. In neither case may the group skip a message.
                let kept = |offset: Offset| offset.min(partition.extent.end);
                let (first, end) = (progress.cursor, kept(pop.read.start));
                progress.cursor = first.max(kept(pop.read.end));
                progress.stalled_on = pop.stalled_on;
                progress.skipped = progress.skipped.saturating_add(pop.skipped);
                if first < end {
                    let (key, state) = (None, SpanState::Ready);
                    self.split_out(queue, first..end);
                    self.put(queue, first, Span { end, key, state });
                }
                for (offsets, step) in &pop.steps {
                    self.apply_step(queue, offsets.start..kept(offsets.end), *step, pop);
                }
            }
            Action::Ack(offsets) => self.ack(queue, offsets.clone()),
            Action::Renew {
                offsets,
                until_ms,
                nonce,
            } => self.edit_leases(queue, offsets.clone(), |lease| {
                lease.version = lease.version.saturating_add(1);
                (lease.until_ms, lease.nonce) = (*until_ms, *nonce);
            }),
            Action::Prolong { offsets, until_ms } => {
                self.edit_leases(queue, offsets.clone(), |lease| lease.until_ms = *until_ms);
            }
            Action::Release {
                offsets,
                at_ms,
                nonce,
                retry,
            } => self.edit_leases(queue, offsets.clone(), |lease| {
                lease.version = lease.version.saturating_add(1);
                (lease.until_ms, lease.nonce) = (*at_ms, *nonce);
                lease.pause_ms = match *retry {
                    Retry::After { delay_ms } => lease.pause_ms.and(Some(delay_ms)),
                    Retry::Never => None,
                };
            }),
            Action::TransactionalAck { offsets, producer } => {
                self.edit_leases(queue, offsets.clone(), |lease| {
                    lease.ack_transaction = Some(*producer);
                });
            }
            Action::Redrive(end) => progress.limit = progress.limit.max(Some(*end)),
            Action::Delete => self.delete(queue),
        }
    }

    fn apply_step(&mut self, queue: QueueId, mut offsets: Range<Offset>, step: Step, pop: &Pop) {
        let (key, state) = match step {
            Step::Lease {
                key,
                attempt,
                version,
                pause_ms,
            } => {
                let lease = Lease {
                    attempt,
                    version,
                    until_ms: pop.until_ms,
                    pause_ms,
                    worker: pop.worker.clone(),
                    nonce: 0,
                    ack_transaction: None,
                };
                (key, SpanState::Leased(lease))
            }
            Step::Hold { key } => {
                if let Some((&(id, first), before)) = self.spans.get_prev(&(queue, offsets.start))
                    && (id, before.end, before.key) == (queue, offsets.start, Some(key))
                    && before.state == SpanState::HeldBack
                {
                    offsets.start = first;
                }
                (Some(key), SpanState::HeldBack)
            }
            Step::Compacted => {
                for (offsets, _) in self.settle(queue, offsets, |progress| &mut progress.expired) {
                    self.acks.record(queue, offsets, NO_VERSION);
                }
                return;
            }
        };
        let (first, end) = (offsets.start, offsets.end);
        self.split_out(queue, offsets);
        if first < end {
            self.put(queue, first, Span { end, key, state });
        }
        // The message before it may have been lost in this same entry.
        if let Step::Hold { key } = step {
            self.release_next(queue, key);
        }
    }

    fn edit_leases(&mut self, queue: QueueId, offsets: Range<Offset>, edit: impl Fn(&mut Lease)) {
        for (first, mut span) in self.split_out(queue, offsets) {
            if let SpanState::Leased(lease) = &mut span.state {
                edit(lease);
            }
            self.put(queue, first, span);
        }
    }

    fn ack(&mut self, queue: QueueId, offsets: Range<Offset>) {
        for (offsets, version) in self.settle(queue, offsets, |progress| &mut progress.acked) {
            if version != self.first_version(queue) || offsets.start < self.floor(queue) {
                self.acks.record(queue, offsets, version);
            }
        }
    }

    /// Makes every message from `offset` on new again, and counts as skipped the unsettled ones
    /// before it.
    pub(crate) fn reset(&mut self, queue: QueueId, offset: Offset, of: &Partitions) {
        let Ok(extent) = of.get(queue.partition).map(|found| found.extent) else {
            return;
        };
        let offset = offset.min(extent.end).max(extent.start);
        let spans = self.split_out(queue, Offset::ALL).into_iter();
        let passed = spans.map(|(first, span)| span.end.min(offset).distance_from(first));
        let progress = self.progress.get_or_insert(
            queue,
            Progress {
                cursor: extent.start,
                ..Progress::default()
            },
        );
        let skipped = passed.fold(offset.distance_from(progress.cursor), u64::saturating_add);
        progress.skipped = progress.skipped.saturating_add(skipped);
        (progress.cursor, progress.stalled_on) = (offset, None);
        for history in [&mut self.acks, &mut self.dead_letters] {
            history.remove(queue);
            history.raise_floor(queue, offset);
        }
        let resets = self.resets.entry(queue).or_default();
        *resets = resets.wrapping_add(1);
    }

    /// Removes the unsettled messages among `offsets`, counts them in `total`, and releases the
    /// next message of each key. Returns them with their lease versions.
    fn settle(
        &mut self,
        queue: QueueId,
        offsets: Range<Offset>,
        total: fn(&mut Progress) -> &mut u64,
    ) -> Vec<(Range<Offset>, u32)> {
        let carved = self.split_out(queue, offsets);
        let finish = |(first, span): (Offset, Span)| {
            let total = total(self.progress.get_or_insert(queue, Progress::default()));
            *total = total.saturating_add(span.end - first);
            span.key
                .into_iter()
                .for_each(|key| self.release_next(queue, key));
            match span.state {
                SpanState::Leased(lease) => (first..span.end, lease.version),
                _ => (first..span.end, NO_VERSION),
            }
        };
        carved.into_iter().map(finish).collect()
    }

    fn release_next(&mut self, queue: QueueId, key: u64) {
        if let Some(first) = self.first_of_key(queue, key)
            && self.spans[&(queue, first)].state == SpanState::HeldBack
        {
            for (first, span) in self.split_out(queue, first.only()) {
                let state = SpanState::Ready;
                self.put(queue, first, Span { state, ..span });
            }
        }
    }

    pub(crate) fn dead_letter(&mut self, dead_lettering: DeadLettering) {
        let DeadLettering { queue, first, .. } = dead_lettering;
        let offsets = first..first.saturating_add(dead_lettering.count.into());
        for (offsets, _) in self.settle(queue, offsets, |progress| &mut progress.dead) {
            self.dead_letters.record(queue, offsets, NO_VERSION);
        }
    }

    /// Ends the transaction of `producer`. A commit applies its acks; an abort leaves each lease as
    /// it was before the ack.
    pub(crate) fn end_transaction(&mut self, producer: ProducerId, commits: bool) {
        while let Some((&(found, queue, first), ())) =
            self.by_transaction
                .get_next(&(producer, QueueId::default(), Offset::ZERO))
            && found == producer
        {
            let offsets = first..self.spans[&(queue, first)].end;
            match commits {
                true => self.ack(queue, offsets),
                false => self.edit_leases(queue, offsets, |lease| lease.ack_transaction = None),
            }
        }
    }

    /// Counts as expired what the queues of `partition` had not settled below its start.
    pub(crate) fn trim(&mut self, partition: PartitionId, of: &Partitions) {
        let start = of
            .get(partition)
            .map_or(Offset::ZERO, |found| found.extent.start);
        for queue in Vec::from_iter(self.in_partition(partition)) {
            let lost = self.settle(queue, Offset::ZERO..start, |progress| &mut progress.expired);
            if let Some((offsets, _)) = lost.last() {
                self.acks.raise_floor(queue, offsets.end);
            }
            self.acks.forget_below(queue, start);
            self.dead_letters.forget_below(queue, start);
            let progress = self.progress.get_or_insert(queue, Progress::default());
            let wanted_end = progress.limit.map_or(start, |limit| limit.min(start));
            let passed = wanted_end.distance_from(progress.cursor);
            progress.expired = progress.expired.saturating_add(passed);
            progress.stalled_on = progress.stalled_on.filter(|_| progress.cursor >= start);
            progress.cursor = progress.cursor.max(start);
        }
    }

    /// Drops up to `most` of a deleted partition's spans and queues, and returns how many.
    pub(crate) fn retire(&mut self, partition: PartitionId, most: usize) -> usize {
        let spans = Vec::from_iter(self.spans_in(partition).take(most).map(|(key, _)| *key));
        spans
            .iter()
            .for_each(|&(queue, first)| _ = self.remove(queue, first));
        let queues = Vec::from_iter(self.in_partition(partition).take(most - spans.len()));
        queues.iter().for_each(|queue| self.delete(*queue));
        spans.len() + queues.len()
    }

    fn delete(&mut self, queue: QueueId) {
        self.split_out(queue, Offset::ALL);
        self.acks.remove(queue);
        self.dead_letters.remove(queue);
        self.resets.remove(&queue);
        self.progress.remove(&queue);
    }
}
