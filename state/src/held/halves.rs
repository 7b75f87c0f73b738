//! Half messages: records that wait for their producer's decision, and the checks made of them.

use std::sync::Arc;

use imbl::{OrdMap, OrdSet};
use millrace_model::PartitionId;
use serde::{Deserialize, Serialize};

use super::recent::{HeldId, RecentOutcomes};
use crate::error::{Error, HalfDecision, HeldError};
use crate::footprint::{map_row_bytes, shared_bytes};

/// The undecided half messages of one lane, parked ones included.
pub const HALVES_MAX: usize = 32_768;
/// After this many checks and one more interval, a half message is parked.
pub const CHECKS_MAX: u32 = 15;
const DECISIONS_REMEMBERED: usize = 32_768;
/// Bounds the work of one entry.
const EXPIRIES_MAX: usize = 1024;

/// An undecided half message.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Half {
    /// Counts the lane's half messages, and finds its body in the log.
    pub number: u64,
    /// The producer group that is asked to decide it.
    pub group: Arc<str>,
    /// By the wall clock. Only for display.
    pub prepared_ms: i64,
    /// In lane time.
    pub next_check_ms: i64,
    pub check_interval_ms: u32,
    pub checks: u32,
}

impl Half {
    /// What it takes in memory.
    pub fn bytes(&self) -> usize {
        map_row_bytes::<HeldId, Self>()
            + map_row_bytes::<(Arc<str>, i64, HeldId), ()>()
            + shared_bytes(self.group.len())
    }

    /// Whether it has checks left, and the time of the next has come.
    pub fn is_due(&self, now_ms: i64) -> bool {
        self.checks < CHECKS_MAX && self.next_check_ms <= now_ms
    }

    /// Whether its last check has gone unanswered too.
    pub fn is_parked(&self, now_ms: i64) -> bool {
        self.checks >= CHECKS_MAX && self.next_check_ms <= now_ms
    }

    fn check_key(&self, id: HeldId) -> (Arc<str>, i64, HeldId) {
        (self.group.clone(), self.next_check_ms, id)
    }
}

/// The half messages of a lane.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Halves {
    pub(super) pending: OrdMap<HeldId, Half>,
    /// Each with the lane's time when it was made.
    pub(super) decided: RecentOutcomes<(HalfDecision, i64), DECISIONS_REMEMBERED>,
    pub(super) next_number: u64,
    pub(super) pending_bytes: usize,
    /// The half messages that have checks left, by group and by the time of the next check.
    by_next_check: OrdSet<(Arc<str>, i64, HeldId)>,
}

impl Halves {
    /// `None` once it is decided.
    pub fn get(&self, id: HeldId) -> Option<&Half> {
        self.pending.get(&id)
    }

    /// The undecided ones, parked ones included.
    pub fn count(&self) -> usize {
        self.pending.len()
    }

    /// The undecided ones from `first` on, in the order of their ids.
    pub fn starting_at(&self, first: HeldId) -> impl Iterator<Item = (HeldId, &Half)> {
        self.pending.range(first..).map(|(id, half)| (*id, half))
    }

    /// A group's coming checks and their times, soonest first.
    pub fn upcoming_checks(&self, group: &Arc<str>) -> impl Iterator<Item = (i64, HeldId)> {
        let first = (group.clone(), i64::MIN, HeldId::default());
        let last = (group.clone(), i64::MAX, (PartitionId(u64::MAX), u64::MAX));
        self.by_next_check
            .range(first..=last)
            .map(|(_, at, id)| (*at, *id))
    }

    /// The next group that has checks to come, or the first, with the time of its soonest.
    pub fn group_after(&self, group: Option<Arc<str>>) -> Option<(Arc<str>, i64)> {
        let next = match group {
            Some(group) => {
                (self.by_next_check).get_next(&(group, i64::MAX, (PartitionId(u64::MAX), u64::MAX)))
            }
            None => self.by_next_check.get_min(),
        };
        next.map(|(group, check_ms, _)| (group.clone(), *check_ms))
    }

    /// The number for a new half message, or `None` if this one is a repeat.
    pub fn check_prepare(&self, id: HeldId) -> Result<Option<u64>, Error> {
        if self.pending.contains_key(&id) || self.decided.get(id).is_some() {
            return Ok(None);
        }
        match self.count() < HALVES_MAX {
            true => Ok(Some(self.next_number)),
            false => Err(Error::limit_exceeded(
                "a lane's undecided half messages",
                HALVES_MAX,
            )),
        }
    }

    /// The earlier decision if this request repeats it, or `None` if the message is undecided.
    pub fn check_settle(&self, id: HeldId, commits: bool) -> Result<Option<HalfDecision>, Error> {
        match self.decided.get(id).map(|(made, _)| made) {
            Some(made) if commits == (made != HalfDecision::RolledBack) => Ok(Some(made)),
            Some(made) => Err(HeldError::AlreadySettled(made).into()),
            None if self.pending.contains_key(&id) => Ok(None),
            None => Err(HeldError::HalfNotFound.into()),
        }
    }

    /// Whether `ExpireProducers { before_ms }` would forget a decision.
    pub fn any_decided_before(&self, before_ms: i64) -> bool {
        (self.decided.oldest()).is_some_and(|(_, decided_ms)| decided_ms < before_ms)
    }

    pub(crate) fn expire(&mut self, before_ms: i64) {
        for _ in 0..EXPIRIES_MAX {
            if !self.any_decided_before(before_ms) {
                return;
            }
            self.decided.forget_oldest();
        }
    }

    pub(super) fn insert(&mut self, id: HeldId, half: Half) {
        self.next_number = self.next_number.max(half.number.saturating_add(1));
        if half.checks < CHECKS_MAX {
            self.by_next_check.insert(half.check_key(id));
        }
        self.pending_bytes += half.bytes();
        self.pending_bytes -= self.pending.insert(id, half).map_or(0, |old| old.bytes());
    }

    fn remove(&mut self, id: HeldId) -> Option<Half> {
        let half = self.pending.remove(&id)?;
        self.pending_bytes -= half.bytes();
        self.by_next_check.remove(&half.check_key(id));
        Some(half)
    }

    pub(super) fn check(&mut self, id: HeldId, wall_ms: i64) {
        if let Some(mut half) = self.remove(id) {
            half.checks = half.checks.saturating_add(1);
            half.next_check_ms = wall_ms.saturating_add(half.check_interval_ms.into());
            self.insert(id, half);
        }
    }

    pub(super) fn settle(&mut self, id: HeldId, decision: HalfDecision, time_ms: i64) {
        if self.remove(id).is_some() {
            self.decided.note(id, (decision, time_ms));
        }
    }

    pub(crate) fn of(&self, partition: PartitionId) -> impl Iterator<Item = HeldId> {
        let own = self.pending.range((partition, 0)..=(partition, u64::MAX));
        own.map(|(id, _)| *id)
    }

    pub(super) fn retire(&mut self, partition: PartitionId, most: usize) -> usize {
        let ids = Vec::from_iter(self.of(partition).take(most));
        ids.iter().for_each(|id| _ = self.remove(*id));
        ids.len()
    }
}
