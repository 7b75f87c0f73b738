//! Which messages of one queue a POP gets: those that are due again, then new ones.

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::Arc;

use millrace_model::Offset;
use millrace_model::batch::Record;
use serde::{Deserialize, Serialize};

use super::fold::{Action, Pop, QueueChange, Step};
use super::group::{QueueGroup, QueueId};
use super::table::{Progress, Queues, SpanState};
use crate::error::Error;

/// One pick examines at most this many records and batches, so that a filter cannot stall its core.
const WORK_MAX: usize = 4096;
/// Making a span costs as much as examining this many records.
const SPAN_WORK: usize = 8;
/// Hashing or comparing this many bytes costs as much as examining a record.
const WORK_BYTES: usize = 128;
/// When a shard is at its lease cap, each queue may still hold the cap divided by this, up to twice
/// the cap in total. An abandoned group's leases then cannot block the other groups.
const FLOOR_SHARE: u64 = 2000;
/// What a message may take in a reply beside its key, value and headers.
const MESSAGE_OVERHEAD_BYTES: usize = 128;

/// The records of one partition that are in memory.
pub trait BatchSource {
    /// Some of the messages at `offset` and after, and the offset up to which there are no others.
    /// `None` if they must be read first.
    fn at(&self, offset: Offset) -> Option<(impl Iterator<Item = Record<'_>>, Offset)>;
}

/// What a POP still wants.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Demand {
    pub count: u32,
    /// The message that reaches this size is the last one delivered.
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
    pub offsets: Range<Offset>,
    pub attempt: u32,
    /// The lease's version.
    pub version: u32,
}

/// Why a pick ended.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum PickEnd {
    /// The demand is met, or the queue has nothing more.
    Done,
    /// Pick again, once other work has had its turn.
    Paused,
    /// Read the batch at this offset, and pick again. If it `is_new`, the following batches are
    /// needed too.
    Missing { offset: Offset, is_new: bool },
    /// The next message takes this much of a reply, and there is less room.
    Needs { bytes: usize },
    /// The message at this offset has so many headers that the caller must test it against the
    /// filter. Pick again with its verdict.
    Untested(Offset),
    /// There are more messages, and a cap holds them back.
    Capped(Error),
    /// There are more messages, and no memory to take them on.
    NoRoom,
}

/// What one pick leased, until when, and why it went no further.
#[derive(Debug)]
pub struct Picked {
    /// To propose, before any other pick.
    pub change: Option<QueueChange>,
    pub grants: Vec<Grant>,
    /// What the granted messages take in a reply, at most.
    pub reply_bytes: usize,
    pub until_ms: i64,
    pub end: PickEnd,
}

/// Where and when a pick happens.
pub struct PickContext<'a> {
    pub group: &'a QueueGroup,
    pub queue: QueueId,
    /// The offsets of the partition that may be delivered.
    pub readable: Range<Offset>,
    /// Retries that are due by this time are delivered.
    pub due_ms: i64,
    /// New leases run from this time.
    pub now_ms: i64,
    /// The sum of [`Queues::leased_count`] over the shard.
    pub shard_load: u64,
    pub shard_load_max: u64,
    /// How many more messages there is the memory to lease or hold back.
    pub room: u64,
    /// How many bytes of messages there is the memory to deliver.
    pub reply_room: usize,
    /// Whether the message at an offset passes the filter, after [`PickEnd::Untested`].
    pub verdict: Option<(Offset, bool)>,
}

struct Picker<'a> {
    queues: &'a Queues,
    group: &'a QueueGroup,
    queue: QueueId,
    first_version: u32,
    demand: &'a mut Demand,
    pop: Pop,
    grants: Vec<Grant>,
    /// The queue's leased and retrying messages, including those of this pick.
    load: u64,
    /// The held-back spans that this pick has added.
    held_spans: u64,
    shard_load: u64,
    shard_load_max: u64,
    room: u64,
    reply_room: usize,
    verdict: Option<(Offset, bool)>,
    /// The keys that this pick has leased a message of.
    keys: BTreeSet<u64>,
    work: usize,
}

/// Picks from one queue, and lowers `demand` by what it got.
pub(super) fn pick(
    queues: &Queues,
    context: PickContext<'_>,
    batches: &impl BatchSource,
    demand: &mut Demand,
) -> Picked {
    let PickContext {
        group,
        queue,
        readable,
        due_ms,
        now_ms,
        shard_load,
        shard_load_max,
        room,
        reply_room,
        verdict,
    } = context;
    let progress = queues.progress.get(&queue);
    let unread = queues.unread(queue, readable);
    let mut picker = Picker {
        queues,
        group,
        queue,
        first_version: queues.first_version(queue),
        pop: Pop {
            read: unread.start..unread.start,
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
        shard_load,
        shard_load_max,
        room,
        reply_room,
        verdict,
        keys: BTreeSet::new(),
        work: 0,
    };
    let end = (picker.pick_due(batches, due_ms))
        .and_then(|()| picker.pick_new(batches, unread.end))
        .err();
    let reply_bytes = reply_room - picker.reply_room;
    let Picker { pop, grants, .. } = picker;
    let is_same = |progress: &Progress| progress.stalled_on == pop.stalled_on;
    let is_change = !progress.is_some_and(is_same) || !pop.read.is_empty() || !pop.steps.is_empty();
    let until_ms = pop.until_ms;
    let action = Action::Pop(pop);
    Picked {
        change: is_change.then_some(QueueChange { queue, action }),
        grants,
        reply_bytes,
        until_ms,
        end: end.unwrap_or(PickEnd::Done),
    }
}

impl Picker<'_> {
    fn spend_work(&mut self) -> Result<(), PickEnd> {
        self.work += 1;
        match self.demand.is_met() {
            true => Err(PickEnd::Done),
            false if self.work + SPAN_WORK * self.pop.steps.len() > WORK_MAX => {
                Err(PickEnd::Paused)
            }
            false => Ok(()),
        }
    }

    fn pick_due(&mut self, batches: &impl BatchSource, due_ms: i64) -> Result<(), PickEnd> {
        let (queues, queue) = (self.queues, self.queue);
        let due = (queue, i64::MIN, Offset::ZERO)..=(queue, due_ms, Offset::MAX);
        for (&(_, _, first), ()) in queues.due.range(due) {
            let span = &queues.spans[&(queue, first)];
            let (attempt, version) = match &span.state {
                SpanState::Leased(lease) => (lease.attempt + 1, lease.version.saturating_add(1)),
                _ => (1, self.first_version),
            };
            let mut offset = first;
            while offset < span.end {
                self.spend_work()?;
                let is_new = false;
                let (records, next) = batches
                    .at(offset)
                    .ok_or(PickEnd::Missing { offset, is_new })?;
                for record in records.take_while(|record| record.offset < span.end.0) {
                    let found = Offset(record.offset);
                    self.step(offset..found, Step::Compacted);
                    self.spend_work()?;
                    self.check_reply_room(&record)?;
                    self.lease(&record, span.key, attempt, version);
                    offset = found.next();
                }
                self.step(offset..next.min(span.end), Step::Compacted);
                offset = next;
            }
        }
        // The next messages of their keys come free only when this entry is applied.
        let steps = &self.pop.steps;
        match steps.iter().any(|(_, step)| *step == Step::Compacted) {
            true => Err(PickEnd::Paused),
            false => Ok(()),
        }
    }

    fn pick_new(&mut self, batches: &impl BatchSource, end: Offset) -> Result<(), PickEnd> {
        while self.pop.read.end < end {
            self.spend_work()?;
            let (offset, is_new) = (self.pop.read.end, true);
            let (records, next) = batches
                .at(offset)
                .ok_or(PickEnd::Missing { offset, is_new })?;
            for record in records.take_while(|record| record.offset < end.0) {
                self.spend_work()?;
                self.admit(&record)?;
                self.pop.read.end = Offset(record.offset).next();
            }
            self.pop.read.end = next.min(end);
        }
        Ok(())
    }

    fn passes(&mut self, record: &Record<'_>) -> Result<bool, PickEnd> {
        if self
            .group
            .filter
            .as_ref()
            .is_none_or(|filter| filter.is_all())
        {
            return Ok(true);
        }
        let offset = Offset(record.offset);
        if record.headers.len() > WORK_MAX {
            return (self.verdict.filter(|(tested, _)| *tested == offset))
                .map(|(_, passes)| passes)
                .ok_or(PickEnd::Untested(offset));
        }
        let header_bytes = record.encoded_bytes() - record.value.map_or(0, <[u8]>::len);
        self.work += record.headers.len() / 4 + header_bytes / WORK_BYTES;
        Ok(self.group.passes(record))
    }

    fn check_reply_room(&self, record: &Record<'_>) -> Result<(), PickEnd> {
        match reply_bytes(record) {
            bytes if bytes > self.reply_room => Err(PickEnd::Needs { bytes }),
            _ => Ok(()),
        }
    }

    fn admit(&mut self, record: &Record<'_>) -> Result<(), PickEnd> {
        if !self.passes(record)? {
            self.pop.skipped += 1;
            return Ok(());
        }
        self.room = self.room.checked_sub(1).ok_or(PickEnd::NoRoom)?;
        let capped = |limit: &'static str, maximum| {
            let limit = limit.into();
            Err(PickEnd::Capped(Error::LimitExceeded { limit, maximum }))
        };
        let key = self.group.order_key(record.key);
        self.work += key.and(record.key).map_or(0, <[u8]>::len) / WORK_BYTES;
        let is_busy = |key: &u64| {
            self.keys.contains(key) || self.queues.first_of_key(self.queue, *key).is_some()
        };
        if let Some(key) = key.filter(is_busy) {
            if !self.queues.may_hold(self.queue, self.held_spans) {
                self.pop.stalled_on = Some(key);
                return Err(PickEnd::Done);
            }
            let steps = self.pop.steps.len();
            self.step(Offset(record.offset).only(), Step::Hold { key });
            self.held_spans += (self.pop.steps.len() - steps) as u64;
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
        self.check_reply_room(record)?;
        self.keys.extend(key);
        self.load += 1;
        self.shard_load += 1;
        self.lease(record, key, 1, self.first_version);
        Ok(())
    }

    fn lease(&mut self, record: &Record<'_>, key: Option<u64>, attempt: u32, version: u32) {
        let offsets = Offset(record.offset).only();
        let step = Step::Lease {
            key,
            attempt,
            version,
            pause_ms: self.group.settings.pause_ms(attempt),
        };
        self.step(offsets.clone(), step);
        match self.grants.last_mut() {
            Some(last)
                if (last.offsets.end, last.attempt, last.version)
                    == (offsets.start, attempt, version) =>
            {
                last.offsets.end = offsets.end;
            }
            _ => self.grants.push(Grant {
                offsets,
                attempt,
                version,
            }),
        }
        self.demand.count -= 1;
        let bytes = reply_bytes(record);
        self.reply_room -= bytes;
        self.demand.bytes = self.demand.bytes.saturating_sub(bytes);
    }

    fn step(&mut self, offsets: Range<Offset>, step: Step) {
        match self.pop.steps.last_mut() {
            _ if offsets.is_empty() => {}
            Some((last, same)) if (last.end, *same) == (offsets.start, step) => {
                last.end = offsets.end;
            }
            _ => self.pop.steps.push((offsets, step)),
        }
    }
}

fn reply_bytes(record: &Record<'_>) -> usize {
    record.encoded_bytes() + MESSAGE_OVERHEAD_BYTES
}
