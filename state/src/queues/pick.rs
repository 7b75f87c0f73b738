//! Which messages of one queue a POP gets: those that are due again, then new ones.

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::Arc;

use millrace_model::batch::Record;
use serde::{Deserialize, Serialize};

use super::fold::{Act, Step, Take};
use super::table::{Progress, Stand};
use super::{QueueChange, QueueGroup, QueueId, Queues};
use crate::Error;

/// One pick looks at this many records and batches, so that a filter cannot stall its core.
const LOOKS_MAX: usize = 4096;
/// What a span of its own costs to make, in looks.
const SPAN_LOOKS: usize = 8;
/// Runs of messages that one queue, and one lane, may hold back behind their keys.
const QUEUE_HELD_MAX: u64 = 100_000;
const LANE_HELD_MAX: u64 = 200_000;
/// On a shard that is at its cap, a queue may still have this share of it, up to twice the cap in
/// all, so that the leases of a group that was abandoned do not stop the others.
const FLOOR_SHARE: u64 = 2000;
/// What a message may take in a reply beside its key, value and headers.
const MESSAGE_OVERHEAD_BYTES: usize = 128;

/// The records of one partition that are in memory.
pub trait Shelf {
    /// Some of the messages at `offset` and after, and the offset up to which there are no others.
    /// `None` if they must be read first.
    fn at(&self, offset: u64) -> Option<(impl Iterator<Item = Record<'_>>, u64)>;
}

/// What a POP still wants.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Demand {
    pub count: u32,
    /// The message that uses these up is the last.
    pub bytes: usize,
    pub invisible_ms: u32,
    pub worker: Arc<str>,
}

impl Demand {
    pub fn is_met(&self) -> bool {
        self.count == 0 || self.bytes == 0
    }
}

/// Consecutive messages under one lease.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Grant {
    pub offsets: Range<u64>,
    pub attempt: u32,
    pub turn: u32,
}

/// Why a pick ended.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Stop {
    /// The demand is met, or the queue has nothing more.
    Done,
    /// Pick again, once other work has had its turn.
    Paused,
    /// Pick again, with this offset on the shelf. Its neighbours are wanted too if it `is_new`.
    Missing { offset: u64, is_new: bool },
    /// There are more messages, and a cap holds them back.
    Capped(Error),
}

/// What one pick leased, until when, and why it went no further.
#[derive(Debug)]
pub struct Picked {
    /// To propose, before any other pick.
    pub change: Option<QueueChange>,
    pub grants: Vec<Grant>,
    pub until_ms: i64,
    pub stop: Stop,
}

struct Picker<'a> {
    queues: &'a Queues,
    group: &'a QueueGroup,
    queue: QueueId,
    first_turn: u32,
    demand: &'a mut Demand,
    take: Take,
    grants: Vec<Grant>,
    /// The queue's messages that are out, with the steps so far.
    load: u64,
    /// Those that this pick has added.
    held_spans: u64,
    shard_load: u64,
    shard_load_max: u64,
    /// Those that this pick has begun.
    keys: BTreeSet<u64>,
    looks: usize,
}

impl Queues {
    /// Picks from `queue` within its partition's `readable` offsets, and lowers `demand` by what it
    /// got. Retries count as due by `due_ms`, and leases run from `now_ms`. `shard_load` is the sum
    /// of [`Queues::load`] over the shard, and its cap.
    pub fn pick(
        &self,
        (group, queue, readable): (&QueueGroup, QueueId, Range<u64>),
        shelf: &impl Shelf,
        demand: &mut Demand,
        (due_ms, now_ms): (i64, i64),
        shard_load: (u64, u64),
    ) -> Picked {
        let progress = self.progress.get(&queue);
        let unseen = self.unseen(queue, readable);
        let mut picker = Picker {
            queues: self,
            group,
            queue,
            first_turn: self.first_turn(queue),
            take: Take {
                seen: unseen.start..unseen.start,
                stalled_on: None,
                skipped: 0,
                until_ms: now_ms.saturating_add(demand.invisible_ms.into()),
                worker: demand.worker.clone(),
                steps: Vec::new(),
            },
            demand,
            grants: Vec::new(),
            load: progress.map_or(0, |progress| progress.load.out),
            held_spans: 0,
            shard_load: shard_load.0,
            shard_load_max: shard_load.1,
            keys: BTreeSet::new(),
            looks: 0,
        };
        let stop = (picker.pick_due(shelf, due_ms))
            .and_then(|()| picker.pick_new(shelf, unseen.end))
            .err();
        let Picker { take, grants, .. } = picker;
        let is_same = |progress: &Progress| progress.stalled_on == take.stalled_on;
        let is_change =
            !progress.is_some_and(is_same) || !take.seen.is_empty() || !take.steps.is_empty();
        let until_ms = take.until_ms;
        let act = Act::Take(take);
        Picked {
            change: is_change.then_some(QueueChange { queue, act }),
            grants,
            until_ms,
            stop: stop.unwrap_or(Stop::Done),
        }
    }

    /// Whether there is room to hold back another run, after `added` more.
    pub(super) fn may_hold(&self, queue: QueueId, added: u64) -> bool {
        let own = self.progress.get(&queue);
        own.map_or(0, |own| own.load.held_spans) + added < QUEUE_HELD_MAX
            && self.load.held_spans + added < LANE_HELD_MAX
    }

    /// The `readable` offsets that the group has yet to look at.
    pub(super) fn unseen(&self, queue: QueueId, readable: Range<u64>) -> Range<u64> {
        let Some(progress) = self.progress.get(&queue) else {
            return readable.start..readable.end.max(readable.start);
        };
        let end = readable.end.min(progress.limit.unwrap_or(u64::MAX));
        progress.cursor..end.max(progress.cursor)
    }
}

impl Picker<'_> {
    fn look(&mut self) -> Result<(), Stop> {
        self.looks += 1;
        match self.demand.is_met() {
            true => Err(Stop::Done),
            false if self.looks + SPAN_LOOKS * self.take.steps.len() > LOOKS_MAX => {
                Err(Stop::Paused)
            }
            false => Ok(()),
        }
    }

    fn pick_due(&mut self, shelf: &impl Shelf, due_ms: i64) -> Result<(), Stop> {
        let (queues, queue) = (self.queues, self.queue);
        let due = (queue, i64::MIN, 0)..=(queue, due_ms, u64::MAX);
        for &(_, _, first) in queues.due.range(due) {
            let span = &queues.spans[&(queue, first)];
            let (attempt, turn) = match &span.stand {
                Stand::Out(lease) => (lease.attempt + 1, lease.turn.saturating_add(1)),
                _ => (1, self.first_turn),
            };
            let mut offset = first;
            while offset < span.end {
                self.look()?;
                let is_new = false;
                let (records, next) = shelf.at(offset).ok_or(Stop::Missing { offset, is_new })?;
                for record in records.take_while(|record| record.offset < span.end) {
                    self.step(offset..record.offset, Step::Lose);
                    self.look()?;
                    self.lease(&record, span.key, attempt, turn);
                    offset = record.offset + 1;
                }
                self.step(offset..next.min(span.end), Step::Lose);
                offset = next;
            }
        }
        // The next messages of their keys come free only when this entry is applied.
        match self.take.steps.iter().any(|(_, step)| *step == Step::Lose) {
            true => Err(Stop::Paused),
            false => Ok(()),
        }
    }

    fn pick_new(&mut self, shelf: &impl Shelf, end: u64) -> Result<(), Stop> {
        while self.take.seen.end < end {
            self.look()?;
            let (offset, is_new) = (self.take.seen.end, true);
            let (records, next) = shelf.at(offset).ok_or(Stop::Missing { offset, is_new })?;
            for record in records.take_while(|record| record.offset < end) {
                self.look()?;
                self.admit(&record)?;
                self.take.seen.end = record.offset + 1;
            }
            self.take.seen.end = next.min(end);
        }
        Ok(())
    }

    fn admit(&mut self, record: &Record<'_>) -> Result<(), Stop> {
        if !self.group.passes(record) {
            self.take.skipped += 1;
            return Ok(());
        }
        let capped = |limit: &'static str, maximum| {
            let limit = limit.into();
            Err(Stop::Capped(Error::LimitExceeded { limit, maximum }))
        };
        let key = self.group.order_key(record.key);
        let is_busy =
            |key: &u64| self.keys.contains(key) || self.queues.head_of(self.queue, *key).is_some();
        if let Some(key) = key.filter(is_busy) {
            if !self.queues.may_hold(self.queue, self.held_spans) {
                self.take.stalled_on = Some(key);
                return Err(Stop::Done);
            }
            let steps = self.take.steps.len();
            self.step(record.offset..record.offset + 1, Step::Hold { key });
            self.held_spans += (self.take.steps.len() - steps) as u64;
            return Ok(());
        }
        let has_floor = self.load < self.shard_load_max / FLOOR_SHARE;
        if self.shard_load >= self.shard_load_max.saturating_mul(1 + u64::from(has_floor)) {
            return capped("broker.max_queue_leases", self.shard_load_max);
        }
        let leases_max = self.group.settings.leases_max.into();
        if self.load >= leases_max {
            return capped("max_leases", leases_max);
        }
        self.keys.extend(key);
        self.load += 1;
        self.shard_load += 1;
        self.lease(record, key, 1, self.first_turn);
        Ok(())
    }

    fn lease(&mut self, record: &Record<'_>, key: Option<u64>, attempt: u32, turn: u32) {
        let offsets = record.offset..record.offset + 1;
        let step = Step::Lease {
            key,
            attempt,
            turn,
            pause_ms: self.group.settings.pause_ms(attempt),
        };
        self.step(offsets.clone(), step);
        match self.grants.last_mut() {
            Some(last)
                if (last.offsets.end, last.attempt, last.turn)
                    == (offsets.start, attempt, turn) =>
            {
                last.offsets.end = offsets.end;
            }
            _ => self.grants.push(Grant {
                offsets,
                attempt,
                turn,
            }),
        }
        self.demand.count -= 1;
        let bytes = record.size() + MESSAGE_OVERHEAD_BYTES;
        self.demand.bytes = self.demand.bytes.saturating_sub(bytes);
    }

    fn step(&mut self, offsets: Range<u64>, step: Step) {
        match self.take.steps.last_mut() {
            _ if offsets.is_empty() => {}
            Some((last, same)) if (last.end, *same) == (offsets.start, step) => {
                last.end = offsets.end;
            }
            _ => self.take.steps.push((offsets, step)),
        }
    }
}

impl QueueGroup {
    pub(super) fn passes(&self, record: &Record<'_>) -> bool {
        let filter = self.filter.as_ref();
        filter.is_none_or(|filter| filter.is_all() || filter.matches(record.headers.clone()))
    }
}
