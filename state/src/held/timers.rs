//! What a lane remembers of its timers: a few numbers for each partition, however many there are.
//!
//! A partition's timers lie in the log's index in the order of their [`TimerKey`]s, and fire in that
//! order. So one slot says which have fired, and a new timer always gets a later one.

use std::ops::Range;
use std::sync::Arc;

use imbl::OrdMap;
use millrace_model::PartitionId;
use millrace_model::timer::{DELAY_MS_MAX, TIMER_COUNT_BITS};
use serde::{Deserialize, Serialize};

use super::recent::{HeldId, RecentOutcomes};
use crate::error::Error;

/// The latest recalls of a lane that are known without reading the log.
pub const RECALLS_REMEMBERED: usize = 4096;
/// The most interrupted batches in one partition. Only a crash or an election in the middle of a
/// batch adds one.
const INTERRUPTED_BATCHES_MAX: usize = 4096;
/// What a partition that has had timers takes in memory, with the leader's window on them.
pub const SCHEDULE_BYTES: usize = 640;
/// Enough until the year 2109.
const TIME_BITS: u32 = 42;
const ID_BITS: u32 = TIME_BITS + TIMER_COUNT_BITS;

/// A place in a partition's schedule: a due time, an id, and whether a recall or timers lie there.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct TimerKey(pub u128);

impl TimerKey {
    /// How many low bits a slot takes. In a key of the index, the partition id is above them.
    pub const BITS: u32 = TIME_BITS + ID_BITS + 1;
    /// The last slot of all, at which [`TimerKey::next`] stops.
    pub const END: Self = Self((1 << Self::BITS) - 1);
    /// The partition ids that fit beside a slot in a key of the index.
    pub const PARTITIONS_MAX: u64 = 1 << 28;

    /// Where the mark of a recall goes: before its timer, so that no reader meets that first.
    pub fn of_recall(due_ms: i64, id: u64) -> Self {
        let due_ms = due_ms.clamp(0, (1 << TIME_BITS) - 1) as u128;
        Self(due_ms << (ID_BITS + 1) | u128::from(id.min((1 << ID_BITS) - 1)) << 1)
    }

    /// Where the timers go that are due together, and whose last id is this.
    pub fn of_timers(due_ms: i64, last_id: u64) -> Self {
        Self(Self::of_recall(due_ms, last_id).0 | 1)
    }

    /// The last slot that is due at `due_ms`.
    pub fn end_of(due_ms: i64) -> Self {
        Self::of_timers(due_ms, u64::MAX)
    }

    pub fn due_ms(self) -> i64 {
        (self.0 >> (ID_BITS + 1)) as i64
    }

    /// The ids of the `count` timers that lie here.
    pub fn ids(self, count: u32) -> Range<u64> {
        let end = ((self.0 >> 1) as u64 & ((1 << ID_BITS) - 1)) + 1;
        end.saturating_sub(count.into())..end
    }

    pub fn is_recall(self) -> bool {
        self.0 & 1 == 0
    }

    pub fn previous(self) -> Self {
        Self(self.0.saturating_sub(1))
    }

    pub fn next(self) -> Self {
        Self(self.0 + 1).min(Self::END)
    }
}

/// The timers of a batch that has not been accepted.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
struct Unaccepted {
    ids: Range<u64>,
    last: TimerKey,
}

/// One partition's timers.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Schedule {
    /// Everything up to here has fired or been passed.
    pub fired: TimerKey,
    /// The latest slot in use.
    pub last: TimerKey,
    /// How many timers are still to fire.
    pub pending: u64,
    next_id: u64,
    /// In the order of their ids. All but the batch being written were cut short, and never fire.
    unaccepted: Vec<Unaccepted>,
}

impl Schedule {
    /// Whether the log has anything of it that has not been passed.
    pub fn has_more(&self) -> bool {
        self.fired < self.last
    }

    /// Whether this stored timer belongs to a whole batch.
    pub fn is_accepted(&self, id: u64) -> bool {
        let at = self.unaccepted.partition_point(|batch| batch.ids.end <= id);
        !(self.unaccepted.get(at)).is_some_and(|batch| batch.ids.contains(&id))
    }
}

/// The timers of a lane. The catalog's partition limit bounds it.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Timers {
    pub(super) schedules: OrdMap<PartitionId, Arc<Schedule>>,
    /// The sum over `schedules`.
    pending: u64,
    pub(super) recalled: RecentOutcomes<(), RECALLS_REMEMBERED>,
    /// No forgotten recall has an id from here on. Kept only once every node can store it.
    pub(super) recalls_known_from: Option<u64>,
}

impl Timers {
    /// `None` for a partition that has had no timer.
    pub fn schedule(&self, partition: PartitionId) -> Option<&Schedule> {
        self.schedules.get(&partition).map(|schedule| &**schedule)
    }

    /// In the order of their partitions.
    pub fn schedules(&self) -> impl Iterator<Item = (PartitionId, &Schedule)> {
        self.schedules
            .iter()
            .map(|(id, schedule)| (*id, &**schedule))
    }

    /// Whether any timer is still to fire.
    pub fn any_pending(&self) -> bool {
        self.pending > 0
    }

    /// How many are.
    pub fn pending(&self) -> u64 {
        self.pending
    }

    /// Removes a partition's schedule.
    pub fn take_schedule(&mut self, partition: PartitionId) -> Option<Arc<Schedule>> {
        let schedule = self.schedules.remove(&partition)?;
        self.pending = self.pending.wrapping_sub(schedule.pending);
        Some(schedule)
    }

    pub(super) fn restore(&mut self, partition: PartitionId, schedule: Arc<Schedule>) {
        self.take_schedule(partition);
        self.pending = self.pending.wrapping_add(schedule.pending);
        self.schedules.insert(partition, schedule);
    }

    /// Whether this is one of the last [`RECALLS_REMEMBERED`] timers recalled.
    pub fn was_recalled(&self, timer: HeldId) -> bool {
        self.recalled.get(timer).is_some()
    }

    /// Whether this timer may have been recalled too long ago for [`Self::was_recalled`] to know.
    pub fn may_have_forgotten(&self, id: u64) -> bool {
        match self.recalls_known_from {
            Some(first) => id < first,
            None => self.recall_count() > RECALLS_REMEMBERED as u64,
        }
    }

    pub(crate) fn track_forgotten_recalls(&mut self) {
        if self.recalls_known_from.is_none() {
            let ends = self.schedules.values().map(|schedule| schedule.next_id);
            let end = ends.max().filter(|_| self.may_have_forgotten(0));
            self.recalls_known_from = Some(end.unwrap_or(0));
        }
    }

    /// How many timers have ever been recalled.
    pub fn recall_count(&self) -> u64 {
        self.recalled.total()
    }

    /// The id for the first timer of a new batch. Its time part is after the current millisecond,
    /// so that no delay is cut short, and after every timer that has fired.
    pub fn first_id(&self, partition: PartitionId, now_ms: i64) -> Result<u64, Error> {
        let unused = Schedule::default();
        let schedule = self.schedule(partition).unwrap_or(&unused);
        let taken_ms = now_ms.max(schedule.fired.due_ms()).saturating_add(1);
        if taken_ms >= (1 << TIME_BITS) - 2 * DELAY_MS_MAX as i64 {
            return Err(Error::invalid_delay(
                "the broker's clock is past the year 2107",
            ));
        }
        if partition.0 >= TimerKey::PARTITIONS_MAX {
            let maximum = TimerKey::PARTITIONS_MAX as usize;
            return Err(Error::limit_exceeded(
                "the ids of partitions with timers",
                maximum,
            ));
        }
        if schedule.unaccepted.len() >= INTERRUPTED_BATCHES_MAX {
            return Err(Error::limit_exceeded(
                "interrupted batches of timers",
                INTERRUPTED_BATCHES_MAX,
            ));
        }
        Ok(schedule.next_id.max((taken_ms as u64) << TIMER_COUNT_BITS))
    }

    fn edit(&mut self, partition: PartitionId, edit: impl FnOnce(&mut Schedule)) {
        if let Some(schedule) = self.schedules.get_mut(&partition).map(Arc::make_mut) {
            let others = self.pending.wrapping_sub(schedule.pending);
            edit(schedule);
            self.pending = others.wrapping_add(schedule.pending);
        }
    }

    pub(super) fn hold(&mut self, id: PartitionId, due_ms: i64, ids: Range<u64>, opens: bool) {
        // If a repair has lost the schedule, the log still has earlier timers that have fired.
        // None of this batch is due before the time in its ids.
        let new = || {
            let taken_ms = (ids.start >> TIMER_COUNT_BITS) as i64;
            Arc::new(Schedule {
                fired: TimerKey::of_recall(taken_ms.min(due_ms), 0).previous(),
                ..Schedule::default()
            })
        };
        let schedule = Arc::make_mut(self.schedules.entry(id).or_insert_with(new));
        let last = TimerKey::of_timers(due_ms, ids.end.saturating_sub(1));
        schedule.last = schedule.last.max(last);
        schedule.next_id = schedule.next_id.max(ids.end);
        match schedule.unaccepted.last_mut().filter(|_| !opens) {
            Some(open) => (open.ids.end, open.last) = (ids.end, open.last.max(last)),
            None => schedule.unaccepted.push(Unaccepted { ids, last }),
        }
    }

    pub(super) fn accept(&mut self, partition: PartitionId) {
        self.edit(partition, |schedule| {
            if let Some(open) = schedule.unaccepted.pop() {
                let count = open.ids.end.saturating_sub(open.ids.start);
                schedule.pending = schedule.pending.saturating_add(count);
            }
        });
    }

    pub(super) fn recall(&mut self, timer: HeldId) {
        self.edit(timer.0, |schedule| {
            schedule.pending = schedule.pending.saturating_sub(1)
        });
        if let Some((_, forgotten)) = self.recalled.note(timer, ())
            && let Some(first) = &mut self.recalls_known_from
        {
            *first = forgotten.saturating_add(1).max(*first);
        }
    }

    pub(super) fn pass(&mut self, partition: PartitionId, through: TimerKey, fired: u32) {
        self.edit(partition, |schedule| {
            schedule.fired = schedule.fired.max(through);
            schedule.unaccepted.retain(|batch| batch.last > through);
            // This corrects the count if a repair has lost timers.
            schedule.pending = match schedule.has_more() {
                true => schedule.pending.saturating_sub(fired.into()),
                false => 0,
            };
        });
    }
}
