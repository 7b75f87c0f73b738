//! The timers that are nearly due, in a leader's memory. No I/O and no clock: the caller brings both.
//!
//! - For each partition it has **every** timer and recall up to one key, those in flight too, and
//!   only those may fire. A load from the log moves that key on; a new timer that is not kept
//!   here moves it back.
//! - Outside a load it holds nothing past that key, so all that it holds soon leaves.

use std::collections::{BTreeMap, BTreeSet};

use bytes::Bytes;
use millrace_state::PartitionId;
use millrace_state::held::{TimerKey, Timers};

/// Timers are read from the log between this long and twice this long before they are due.
pub const LOOKAHEAD_MS: i64 = 100;
/// What an entry costs here beyond its records.
const OVERHEAD_BYTES: usize = 128;

/// The record batch of the timers under one key.
#[derive(Clone, Debug, PartialEq)]
pub struct TimerBatch(pub Bytes);

impl TimerBatch {
    fn cost(&self) -> usize {
        self.0.len() + OVERHEAD_BYTES
    }
}

/// What a load read: every key in use up to `through`, with `None` for a recall.
pub struct Loaded {
    pub entries: Vec<(TimerKey, Option<TimerBatch>)>,
    pub through: TimerKey,
}

struct Window {
    timers: BTreeMap<TimerKey, TimerBatch>,
    recalls: BTreeSet<TimerKey>,
    known_through: TimerKey,
    /// During a load, the furthest that it may claim to have made known.
    ceiling: Option<TimerKey>,
    /// After a failed load, when to try again.
    retry_ms: i64,
    /// While a batch is being stored, the time from which on no timer may fire.
    fence_ms: Option<i64>,
}

impl Window {
    fn new(known_through: TimerKey) -> Self {
        Self {
            timers: BTreeMap::new(),
            recalls: BTreeSet::new(),
            known_through,
            ceiling: None,
            retry_ms: 0,
            fence_ms: None,
        }
    }

    /// The last key that is worth keeping.
    fn reach(&self) -> TimerKey {
        self.ceiling.unwrap_or(self.known_through)
    }

    fn fire_ms(&self) -> Option<i64> {
        let first = self.timers.keys().next();
        first
            .filter(|key| **key <= self.known_through)
            .map(|key| key.due_ms())
            .filter(|due_ms| self.fence_ms.is_none_or(|fence_ms| *due_ms < fence_ms))
    }

    fn load_ms(&self) -> Option<i64> {
        let is_wanted = self.ceiling.is_none() && self.known_through < TimerKey::END;
        is_wanted.then(|| (self.known_through.due_ms() - LOOKAHEAD_MS).max(self.retry_ms))
    }

    /// Returns the bytes that it freed.
    fn drop_beyond_reach(&mut self) -> usize {
        let beyond = TimerKey(self.reach().0 + 1);
        self.recalls.split_off(&beyond);
        self.timers
            .split_off(&beyond)
            .values()
            .map(TimerBatch::cost)
            .sum()
    }
}

#[derive(Default)]
pub struct DueTimers {
    /// The schedules, as they were at the last reset, that have no window yet.
    unopened: Timers,
    /// Any other partition that has none has no timers.
    windows: BTreeMap<PartitionId, Window>,
    fires: BTreeSet<(i64, PartitionId)>,
    loads: BTreeSet<(i64, PartitionId)>,
    pub bytes: usize,
    /// Tells the loads of an earlier term from those of this one.
    pub generation: u64,
}

impl DueTimers {
    /// Starts afresh, knowing only how far each partition has fired.
    pub fn reset(&mut self, unopened: Timers) {
        *self = Self {
            unopened,
            generation: self.generation + 1,
            ..Self::default()
        };
    }

    /// Takes in one more of the partitions that it was reset with. Returns whether there was one.
    pub fn open_next(&mut self) -> bool {
        let next = self.unopened.schedules().next().map(|(id, _)| id);
        next.inspect(|id| self.edit(*id, |_, _| ())).is_some()
    }

    fn edit<T>(&mut self, id: PartitionId, edit: impl FnOnce(&mut Window, &mut usize) -> T) -> T {
        if let Some(schedule) = self.unopened.take_schedule(id).filter(|it| it.has_more()) {
            self.edit_window(id, |window, _| window.known_through = schedule.fired);
        }
        self.edit_window(id, edit)
    }

    fn edit_window<T>(
        &mut self,
        id: PartitionId,
        edit: impl FnOnce(&mut Window, &mut usize) -> T,
    ) -> T {
        let window = self
            .windows
            .entry(id)
            .or_insert_with(|| Window::new(TimerKey::END));
        let before = (window.fire_ms(), window.load_ms());
        let result = edit(window, &mut self.bytes);
        for (queue, old, new) in [
            (&mut self.fires, before.0, window.fire_ms()),
            (&mut self.loads, before.1, window.load_ms()),
        ] {
            if old != new {
                old.inspect(|at| _ = queue.remove(&(*at, id)));
                queue.extend(new.map(|at| (at, id)));
            }
        }
        if window.timers.is_empty()
            && window.known_through == TimerKey::END
            && window.ceiling.is_none()
            && window.fence_ms.is_none()
        {
            self.windows.remove(&id);
        }
        result
    }

    /// When the next timer that it holds is due, and where.
    pub fn next_fire(&self) -> Option<(i64, PartitionId)> {
        self.fires.first().copied()
    }

    /// When the next load should start, and where.
    pub fn next_load(&self) -> Option<(i64, PartitionId)> {
        self.loads.first().copied()
    }

    /// Notes new timers. It keeps them if they are nearly due, and there is room for a `copy`.
    pub fn add(
        &mut self,
        partition: PartitionId,
        key: TimerKey,
        now_ms: i64,
        copy: Option<impl FnOnce() -> TimerBatch>,
    ) {
        let is_near = key.due_ms() <= now_ms.saturating_add(2 * LOOKAHEAD_MS);
        self.edit(partition, |window, bytes| match copy.filter(|_| is_near) {
            _ if key > window.reach() => {}
            Some(copy) => *bytes += window.timers.entry(key).or_insert_with(copy).cost(),
            None => {
                window.known_through = window.known_through.min(key.previous());
                window.ceiling = window.ceiling.map(|_| key.previous());
                *bytes -= window.drop_beyond_reach();
            }
        });
    }

    /// Holds back the timers that are due at `fence_ms` or later, or with `None` lets them go.
    pub fn set_fence(&mut self, partition: PartitionId, fence_ms: Option<i64>) {
        self.edit(partition, |window, _| window.fence_ms = fence_ms);
    }

    pub fn add_recall(&mut self, partition: PartitionId, key: TimerKey) {
        self.edit(partition, |window, _| {
            if key <= window.reach() {
                window.recalls.insert(key);
            }
        });
    }

    /// Returns the key to read from. Whatever was proposed before this call must be applied first.
    pub fn begin_load(&mut self, partition: PartitionId) -> TimerKey {
        self.edit(partition, |window, _| {
            window.ceiling = Some(TimerKey::END);
            window.known_through.next()
        })
    }

    /// Ends a load with what it read, or with the time at which to try again.
    pub fn end_load(&mut self, partition: PartitionId, loaded: Result<Loaded, i64>) {
        self.edit(partition, |window, bytes| {
            match (window.ceiling.take(), loaded) {
                (None, _) => {}
                (_, Err(retry_ms)) => window.retry_ms = retry_ms,
                (Some(ceiling), Ok(Loaded { entries, through })) => {
                    window.known_through = through.min(ceiling);
                    for (key, timers) in entries {
                        let Some(timers) = timers else {
                            window.recalls.insert(key);
                            continue;
                        };
                        *bytes += timers.cost();
                        *bytes -= window
                            .timers
                            .insert(key, timers)
                            .map_or(0, |old| old.cost());
                    }
                }
            }
            *bytes -= window.drop_beyond_reach();
        });
    }

    /// Takes a partition's next timers if they are due, with the keys of the recalls among them.
    pub fn pop_due(
        &mut self,
        partition: PartitionId,
        now_ms: i64,
    ) -> Option<(TimerKey, TimerBatch, Vec<TimerKey>)> {
        self.edit(partition, |window, bytes| {
            window.fire_ms().filter(|due_ms| *due_ms <= now_ms)?;
            let (key, timers) = window.timers.pop_first()?;
            *bytes -= timers.cost();
            let recalls = window.recalls.extract_if(..key, |_| true).collect();
            Some((key, timers, recalls))
        })
    }

    /// Drops a partition that was deleted.
    pub fn forget(&mut self, partition: PartitionId) {
        self.edit(partition, |window, bytes| {
            *bytes -= window.timers.values().map(TimerBatch::cost).sum::<usize>();
            *window = Window::new(TimerKey::END);
        });
    }
}
