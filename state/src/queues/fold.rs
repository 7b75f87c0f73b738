//! The entries that change a lane's queues. The leader has made every check, and read the clock.

use std::ops::Range;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::table::{Lease, Progress, Span, Stand};
use super::{QueueId, Queues};
use crate::PartitionId;
use crate::partitions::Partitions;

/// A reset moves a queue's turns on by this many, so that no old receipt fits a new lease.
const TURNS_PER_RESET: u32 = 1 << 16;
/// Remembered of a message that was deleted. No receipt has it.
const NO_TURN: u32 = 0;

/// What one entry does to one queue. A queue begins at its partition's start with its first entry.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct QueueChange {
    pub(super) queue: QueueId,
    pub(super) act: Act,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) enum Act {
    Take(Take),
    Ack(Range<u64>),
    /// Replaces leases with ones that end at another time.
    Renew {
        offsets: Range<u64>,
        until_ms: i64,
        nonce: u64,
    },
    /// Acknowledges messages if this producer's open transaction commits.
    TransactionalAck {
        offsets: Range<u64>,
        producer: i64,
    },
    /// Lets the group read a dead-letter partition as far as this offset.
    Redrive(u64),
    Delete,
}

/// One POP's work in one queue.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Take {
    /// The offsets that it looked at for the first time.
    pub seen: Range<u64>,
    pub stalled_on: Option<u64>,
    pub skipped: u64,
    pub until_ms: i64,
    pub worker: Arc<str>,
    pub steps: Vec<(Range<u64>, Step)>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) enum Step {
    Lease {
        key: Option<u64>,
        attempt: u32,
        turn: u32,
        pause_ms: Option<u32>,
    },
    Hold {
        key: u64,
    },
    /// Compaction has removed them.
    Lose,
}

/// Rides on the entry that appends dead letters, so that they leave their queue in the same step.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct DeadLettering {
    pub queue: QueueId,
    pub first: u64,
    pub count: u32,
}

impl QueueChange {
    /// Makes the dead letters of `queue`'s partition, as far as `end`, ready for its group again.
    pub fn redrive(queue: QueueId, end: u64) -> Self {
        let act = Act::Redrive(end);
        Self { queue, act }
    }

    /// Forgets a queue whose group is deleted.
    pub fn delete(queue: QueueId) -> Self {
        let act = Act::Delete;
        Self { queue, act }
    }

    /// Gives up messages that compaction has removed.
    pub fn lose(queue: QueueId, offsets: Range<u64>) -> Self {
        let act = Act::Take(Take {
            seen: 0..0,
            stalled_on: None,
            skipped: 0,
            until_ms: 0,
            worker: Arc::default(),
            steps: vec![(offsets, Step::Lose)],
        });
        Self { queue, act }
    }

    pub fn queue(&self) -> QueueId {
        self.queue
    }
}

impl Queues {
    pub(crate) fn apply(&mut self, QueueChange { queue, act }: &QueueChange, of: &Partitions) {
        let (queue, Ok(partition)) = (*queue, of.get(queue.partition)) else {
            return;
        };
        let progress = self.progress.entry(queue).or_insert(Progress {
            cursor: partition.extent.start,
            ..Progress::default()
        });
        match act {
            Act::Take(take) => {
                // After a repair, earlier entries may be lost: records that this one names, or
                // leases on those before them. Neither may make the group pass over a message.
                let kept = |offset: u64| offset.min(partition.extent.end);
                let (first, end) = (progress.cursor, kept(take.seen.start));
                progress.cursor = first.max(kept(take.seen.end));
                progress.stalled_on = take.stalled_on;
                progress.skipped = progress.skipped.saturating_add(take.skipped);
                if first < end {
                    let (key, stand) = (None, Stand::Next);
                    self.carve(queue, first..end);
                    self.put(queue, first, Span { end, key, stand });
                }
                for (offsets, step) in &take.steps {
                    self.take_step(queue, offsets.start..kept(offsets.end), *step, take);
                }
            }
            Act::Ack(offsets) => self.ack(queue, offsets.clone()),
            Act::Renew {
                offsets,
                until_ms,
                nonce,
            } => self.amend(queue, offsets.clone(), |lease| {
                lease.turn = lease.turn.saturating_add(1);
                (lease.until_ms, lease.nonce) = (*until_ms, *nonce);
            }),
            Act::TransactionalAck { offsets, producer } => {
                self.amend(queue, offsets.clone(), |lease| {
                    lease.pledge = Some(*producer);
                });
            }
            Act::Redrive(end) => progress.limit = progress.limit.max(Some(*end)),
            Act::Delete => self.delete(queue),
        }
    }

    fn take_step(&mut self, queue: QueueId, mut offsets: Range<u64>, step: Step, take: &Take) {
        let (key, stand) = match step {
            Step::Lease {
                key,
                attempt,
                turn,
                pause_ms,
            } => {
                let lease = Lease {
                    attempt,
                    turn,
                    until_ms: take.until_ms,
                    pause_ms,
                    worker: take.worker.clone(),
                    nonce: 0,
                    pledge: None,
                };
                (key, Stand::Out(lease))
            }
            Step::Hold { key } => {
                if let Some((&(id, first), before)) = self.spans.get_prev(&(queue, offsets.start))
                    && (id, before.end, before.key) == (queue, offsets.start, Some(key))
                    && before.stand == Stand::HeldBack
                {
                    offsets.start = first;
                }
                (Some(key), Stand::HeldBack)
            }
            Step::Lose => {
                for (offsets, _) in self.settle(queue, offsets, |progress| &mut progress.expired) {
                    self.acks.note(queue, offsets, NO_TURN);
                }
                return;
            }
        };
        let (first, end) = (offsets.start, offsets.end);
        self.carve(queue, offsets);
        if first < end {
            self.put(queue, first, Span { end, key, stand });
        }
        // The message before it may have been lost in this same entry.
        if let Step::Hold { key } = step {
            self.promote(queue, key);
        }
    }

    fn amend(&mut self, queue: QueueId, offsets: Range<u64>, edit: impl Fn(&mut Lease)) {
        for (first, mut span) in self.carve(queue, offsets) {
            if let Stand::Out(lease) = &mut span.stand {
                edit(lease);
            }
            self.put(queue, first, span);
        }
    }

    fn ack(&mut self, queue: QueueId, offsets: Range<u64>) {
        for (offsets, turn) in self.settle(queue, offsets, |progress| &mut progress.acked) {
            if turn != self.first_turn(queue) || offsets.start < self.floor(queue) {
                self.acks.note(queue, offsets, turn);
            }
        }
    }

    /// The turn of a message's first lease, by which most are acknowledged.
    pub(super) fn first_turn(&self, queue: QueueId) -> u32 {
        1 + TURNS_PER_RESET * u32::from(self.resets.get(&queue).copied().unwrap_or(0))
    }

    /// Makes every message from `offset` on new again, and counts as skipped the unsettled ones
    /// before it.
    pub(crate) fn reset(&mut self, queue: QueueId, offset: u64, of: &Partitions) {
        let Ok(extent) = of.get(queue.partition).map(|found| found.extent) else {
            return;
        };
        let offset = offset.min(extent.end).max(extent.start);
        let spans = self.carve(queue, 0..u64::MAX).into_iter();
        let passed = spans.map(|(first, span)| span.end.min(offset).saturating_sub(first));
        let progress = self.progress.entry(queue).or_insert(Progress {
            cursor: extent.start,
            ..Progress::default()
        });
        let skipped = passed.fold(offset.saturating_sub(progress.cursor), u64::saturating_add);
        progress.skipped = progress.skipped.saturating_add(skipped);
        (progress.cursor, progress.stalled_on) = (offset, None);
        for memory in [&mut self.acks, &mut self.deaths] {
            memory.remove(queue);
            memory.raise_floor(queue, offset);
        }
        let resets = self.resets.entry(queue).or_default();
        *resets = resets.wrapping_add(1);
    }

    /// From this offset on, a settled message of which nothing is remembered had only one lease.
    pub(super) fn floor(&self, queue: QueueId) -> u64 {
        self.acks.floor(queue).max(self.deaths.floor(queue))
    }

    /// Removes the unsettled messages among `offsets`, counts them in `total`, and lets the next of
    /// each key go. Returns them with their turns.
    fn settle(
        &mut self,
        queue: QueueId,
        offsets: Range<u64>,
        total: fn(&mut Progress) -> &mut u64,
    ) -> Vec<(Range<u64>, u32)> {
        let carved = self.carve(queue, offsets);
        let finish = |(first, span): (u64, Span)| {
            let total = total(self.progress.entry(queue).or_default());
            *total = total.saturating_add(span.end - first);
            span.key
                .into_iter()
                .for_each(|key| self.promote(queue, key));
            match span.stand {
                Stand::Out(lease) => (first..span.end, lease.turn),
                _ => (first..span.end, NO_TURN),
            }
        };
        carved.into_iter().map(finish).collect()
    }

    fn promote(&mut self, queue: QueueId, key: u64) {
        if let Some(first) = self.head_of(queue, key)
            && self.spans[&(queue, first)].stand == Stand::HeldBack
        {
            for (first, span) in self.carve(queue, first..first + 1) {
                let stand = Stand::Next;
                self.put(queue, first, Span { stand, ..span });
            }
        }
    }

    pub(crate) fn dead_letter(&mut self, dead_lettering: DeadLettering) {
        let DeadLettering { queue, first, .. } = dead_lettering;
        let offsets = first..first.saturating_add(dead_lettering.count.into());
        for (offsets, _) in self.settle(queue, offsets, |progress| &mut progress.dead) {
            self.deaths.note(queue, offsets, NO_TURN);
        }
    }

    /// Ends the transaction of `producer`. An abort leaves each lease as it was before the pledge.
    pub(crate) fn conclude(&mut self, producer: i64, commits: bool) {
        while let Some(&(found, queue, first)) =
            self.pledged.get_next(&(producer, QueueId::default(), 0))
            && found == producer
        {
            let offsets = first..self.spans[&(queue, first)].end;
            match commits {
                true => self.ack(queue, offsets),
                false => self.amend(queue, offsets, |lease| lease.pledge = None),
            }
        }
    }

    /// Counts as expired what the queues of `partition` had not settled below its start.
    pub(crate) fn trim(&mut self, partition: PartitionId, of: &Partitions) {
        let start = of.get(partition).map_or(0, |found| found.extent.start);
        for queue in self.in_partition(partition) {
            let lost = self.settle(queue, 0..start, |progress| &mut progress.expired);
            if let Some((offsets, _)) = lost.last() {
                self.acks.raise_floor(queue, offsets.end);
            }
            self.acks.forget_below(queue, start);
            self.deaths.forget_below(queue, start);
            let progress = self.progress.entry(queue).or_default();
            let wanted_end = progress.limit.map_or(start, |limit| limit.min(start));
            let passed = wanted_end.saturating_sub(progress.cursor);
            progress.expired = progress.expired.saturating_add(passed);
            progress.stalled_on = progress.stalled_on.filter(|_| progress.cursor >= start);
            progress.cursor = progress.cursor.max(start);
        }
    }

    pub(crate) fn retire(&mut self, partition: PartitionId) {
        for queue in self.in_partition(partition) {
            self.delete(queue);
        }
    }

    fn delete(&mut self, queue: QueueId) {
        self.carve(queue, 0..u64::MAX);
        self.acks.remove(queue);
        self.deaths.remove(queue);
        self.resets.remove(&queue);
        self.progress.remove(&queue);
    }
}
