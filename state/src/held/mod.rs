//! Held records: timers and half messages. They are stored without an offset, and live until they
//! are settled, whatever their topic's retention.
//!
//! The bodies stay in the log. A record is released by an ordinary append that carries its body and
//! a [`HeldStep`], so that it cannot be both appended and still held.

mod halves;
mod recent;
#[cfg(test)]
mod tests;
mod timers;

use std::sync::Arc;

use millrace_model::{Offset, PartitionId};
use serde::{Deserialize, Serialize};

use crate::footprint::{Footprint, Kind};
use crate::producers::Producer;

pub use halves::{CHECKS_MAX, HALVES_MAX, Half, Halves};
pub use recent::HeldId;
pub use timers::{RECALLS_REMEMBERED, SCHEDULE_BYTES, Schedule, TimerKey, Timers};

pub use crate::error::{HalfDecision, HeldError};

/// What an entry that appends nothing does to held records.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum HeldChange<'a> {
    /// Stores the entry's body: timers with consecutive ids that are due together. They count only
    /// once their batch is accepted, so a crash between its entries leaves none of it.
    Hold {
        partition: PartitionId,
        due_ms: i64,
        first_id: u64,
        count: u32,
        opens_batch: bool,
    },
    /// Accepts the open batch, all of whose records are timers. Its producer is remembered with
    /// their ids in place of offsets.
    Accept {
        partition: PartitionId,
        first_id: u64,
        count: u32,
        #[serde(borrow)]
        producer: Producer<&'a str>,
    },
    /// Withdraws a timer. The entry stays in the log as a mark, just before the timer's own.
    Recall {
        timer: HeldId,
        due_ms: i64,
    },
    /// Moves past timers of which none is to be delivered.
    Pass {
        partition: PartitionId,
        through: TimerKey,
    },
    /// Stores the entry's body as a half message.
    Prepare {
        id: HeldId,
        half: Half,
    },
    /// Counts one check of each, at a lane time.
    Check {
        ids: Vec<HeldId>,
        wall_ms: i64,
    },
    RollBack(HeldId),
}

/// What an append does to its partition's held records.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum HeldStep {
    /// It holds the undelayed records of the open batch of timers, and accepts that batch.
    Accepts,
    /// Its records are the timers up to here.
    Fires(TimerKey),
    /// Its record is this half message.
    Commits(u64),
}

/// The held records of one lane.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct HeldRecords {
    pub timers: Timers,
    pub halves: Halves,
}

#[derive(Serialize, Deserialize)]
pub(crate) enum Row {
    Schedule(PartitionId, Arc<Schedule>),
    Recalled(recent::Row<()>),
    HalfCount(u64),
    Half(HeldId, Half),
    /// No longer written. The decision gets the time of its checkpoint.
    DecidedUndated(recent::Row<HalfDecision>),
    Decided(recent::Row<(HalfDecision, i64)>),
    RecallsKnownFrom(u64),
}

impl HeldRecords {
    pub(crate) fn count_bytes(&self, footprint: &mut Footprint) {
        footprint[Kind::HalfMessages] += self.halves.pending_bytes;
        footprint[Kind::Topics] += self.timers.schedules.len() * SCHEDULE_BYTES;
        footprint[Kind::History] += self.halves.decided.bytes() + self.timers.recalled.bytes();
    }

    pub(crate) fn apply(&mut self, change: &HeldChange<'_>, time_ms: i64) {
        match *change {
            HeldChange::Hold {
                partition,
                due_ms,
                first_id,
                count,
                opens_batch,
            } => {
                let ids = first_id..first_id.saturating_add(count.into());
                self.timers.hold(partition, due_ms, ids, opens_batch);
            }
            HeldChange::Accept { partition, .. } => self.timers.accept(partition),
            HeldChange::Recall { timer, .. } => self.timers.recall(timer),
            HeldChange::Pass { partition, through } => self.timers.pass(partition, through, 0),
            HeldChange::Prepare { id, ref half } => self.halves.insert(id, half.clone()),
            HeldChange::Check { ref ids, wall_ms } => {
                ids.iter().for_each(|id| self.halves.check(*id, wall_ms))
            }
            HeldChange::RollBack(id) => self.halves.settle(id, HalfDecision::RolledBack, time_ms),
        }
    }

    /// Applies the step of an append of `count` records at `offset`.
    pub(crate) fn step(
        &mut self,
        partition: PartitionId,
        step: HeldStep,
        offset: Offset,
        count: u32,
        time_ms: i64,
    ) {
        match step {
            HeldStep::Accepts => self.timers.accept(partition),
            HeldStep::Fires(through) => self.timers.pass(partition, through, count),
            HeldStep::Commits(id) => {
                (self.halves).settle((partition, id), HalfDecision::Committed { offset }, time_ms)
            }
        }
    }

    /// Drops a deleted partition's timers, and up to `most` of its half messages. Returns how many.
    pub(crate) fn retire(&mut self, partition: PartitionId, most: usize) -> usize {
        self.timers.take_schedule(partition);
        self.halves.retire(partition, most)
    }

    pub(crate) fn into_rows(self) -> impl Iterator<Item = Row> {
        let schedules = self.timers.schedules.into_iter();
        let halves = self.halves.pending.into_iter();
        (schedules.map(|(id, schedule)| Row::Schedule(id, schedule)))
            .chain(self.timers.recalled.into_rows().map(Row::Recalled))
            .chain(self.timers.recalls_known_from.map(Row::RecallsKnownFrom))
            .chain([Row::HalfCount(self.halves.next_number)])
            .chain(halves.map(|(id, half)| Row::Half(id, half)))
            .chain(self.halves.decided.into_rows().map(Row::Decided))
    }

    pub(crate) fn restore(&mut self, row: Row, time_ms: i64) {
        match row {
            Row::Schedule(id, schedule) => self.timers.restore(id, schedule),
            Row::Recalled(row) => self.timers.recalled.restore(row),
            Row::RecallsKnownFrom(first) => self.timers.recalls_known_from = Some(first),
            Row::HalfCount(count) => self.halves.next_number = count,
            Row::Half(id, half) => self.halves.insert(id, half),
            Row::DecidedUndated((place, id, decision)) => {
                self.halves
                    .decided
                    .restore((place, id, (decision, time_ms)))
            }
            Row::Decided(row) => self.halves.decided.restore(row),
        }
    }
}
