//! The leader's task that reads timers ahead from the log, and appends them when they are due.

use std::rc::Rc;
use std::time::Duration;

use futures_lite::future::{or, yield_now};
use millrace_state::entry::Change;
use millrace_state::held::{HeldChange, Slot, Step};
use millrace_state::settings::Durability;
use millrace_state::{Error, PartitionId};
use millrace_wire::batch::{Batch, BatchBuilder};

use super::due_timers::{LOOKAHEAD_MS, Loaded, Timers};
use super::{body_of, keys};
use crate::lane::{Lane, damaged};
use crate::mesh::Responder;

const DUE_TIMERS_BYTES_MAX: usize = 8 << 20;
const LOADS_MAX: usize = 4;
const LOAD_BYTES: usize = 256 << 10;
/// Timers of one partition that are due together join it in batches of about this size.
const BATCH_BYTES: usize = 64 << 10;
/// For timers that have fired and are not yet applied.
const FIRING_BYTES_MAX: usize = 1 << 20;
/// The same while the log holds producers back. Timers go on, or a busy producer would starve them.
const FIRING_BYTES_BUSY: usize = 64 << 10;
/// Bounds how long a step of the wall clock goes unnoticed.
const SLEEP_MS_MAX: i64 = 1000;
/// The wall clock is read in whole milliseconds, so the last one is crossed in steps of this.
const LAST_STEP: Duration = Duration::from_micros(250);
const IDLE_MS: i64 = 60_000;
/// After a failed read, or while the lane takes no records or distrusts its clock.
const RETRY_MS: i64 = 50;
const DAMAGED_RETRY_MS: i64 = 5000;

impl Lane {
    /// Called when the lane begins or ceases to lead.
    pub(in crate::lane) fn reset_timers(&self) {
        let proposed = self.proposed_state();
        (self.held.due_timers.borrow_mut()).reset(proposed.held().timers.schedules());
        self.held.roused.raise();
    }

    pub(super) fn has_room_for_due_timers(&self) -> bool {
        self.held.due_timers.borrow().bytes
            < (self.options.lane_bytes(1) / 16).min(DUE_TIMERS_BYTES_MAX)
    }

    pub(super) fn rouse_if_sooner(&self) {
        let due_timers = self.held.due_timers.borrow();
        let mut times = due_timers
            .next_fire()
            .into_iter()
            .chain(due_timers.next_load());
        if times.any(|(at_ms, _)| at_ms < self.held.wake_ms.get()) {
            self.held.roused.raise();
        }
    }

    pub(in crate::lane) async fn fire_timers(self: Rc<Self>) {
        loop {
            self.held.roused.lower();
            let now_ms = self.firing_ms();
            let next_ms = match self.check_writable().and_then(|()| self.check_clock()) {
                Ok(()) => [self.fire_next(now_ms), self.load_next(now_ms)]
                    .into_iter()
                    .flatten()
                    .min(),
                Err(_) => {
                    let due_timers = self.held.due_timers.borrow();
                    due_timers
                        .next_fire()
                        .or(due_timers.next_load())
                        .map(|_| now_ms + RETRY_MS)
                }
            };
            let pause_ms = next_ms.map_or(IDLE_MS, |at_ms| (at_ms - now_ms).min(SLEEP_MS_MAX));
            // Any timer ends an idle pause, which is too long to notice a step of the clock.
            (self.held.wake_ms).set(next_ms.map_or(i64::MAX, |_| now_ms + pause_ms));
            match u64::try_from(pause_ms) {
                Ok(pause_ms @ 1..) => {
                    let rest = self
                        .host
                        .sleep(Duration::from_millis(pause_ms - 1).max(LAST_STEP));
                    or(self.held.roused.wait(), rest).await;
                }
                _ => yield_now().await,
            }
        }
    }

    fn may_fire(&self) -> bool {
        let bytes_max = match self.replica.is_busy() {
            true => FIRING_BYTES_BUSY,
            false => FIRING_BYTES_MAX,
        };
        self.held.firing_bytes.get() < bytes_max
    }

    /// Fires a slice of what is due. Returns when to go on, unless the task will be roused for that.
    fn fire_next(self: &Rc<Self>, now_ms: i64) -> Option<i64> {
        let next = || self.held.due_timers.borrow().next_fire();
        let mut bytes = 0;
        while bytes < BATCH_BYTES
            && self.may_fire()
            && let Some((_, partition)) = next().filter(|(due_ms, _)| *due_ms <= now_ms)
        {
            bytes += self.fire(partition, now_ms);
        }
        if bytes > 0 {
            self.held.firing_bytes.update(|firing| firing + bytes);
            let lane = self.clone();
            let applied = Responder::calling(move |_| {
                let firing = lane.held.firing_bytes.get();
                lane.held.firing_bytes.set(firing - bytes);
                if firing >= FIRING_BYTES_BUSY {
                    lane.held.roused.raise();
                }
            });
            self.reply_when(Durability::Replicated, applied, Ok(()));
        }
        next().map(|(due_ms, _)| due_ms).filter(|_| self.may_fire())
    }

    /// Appends one batch of a partition's due timers. Returns the bytes that it dealt with.
    fn fire(&self, partition: PartitionId, now_ms: i64) -> usize {
        let (mut due_timers, proposed) = (self.held.due_timers.borrow_mut(), self.proposed_state());
        let Some(schedule) = proposed.held().timers.schedule(partition) else {
            due_timers.forget(partition);
            return 0;
        };
        let (mut fired, mut through, mut bytes) = (BatchBuilder::new(), schedule.fired, 0);
        while bytes < BATCH_BYTES
            && let Some((slot, Timers(stored), recalls)) = due_timers.pop_due(partition, now_ms)
        {
            (through, bytes) = (slot, bytes + stored.len());
            // The leader made this batch, and the log has verified it.
            let Ok(batch) = Batch::parse(&stored) else {
                continue;
            };
            let records = batch.records_in(batch.body()).flatten();
            for (record, id) in records.zip(slot.ids(batch.count())) {
                let recall = Slot::of_recall(slot.due_ms(), id);
                if schedule.is_accepted(id) && recalls.binary_search(&recall).is_err() {
                    fired.push_with(record.timestamp, record.key, record.value, record.headers);
                }
            }
        }
        drop((due_timers, proposed));
        match fired.count() {
            0 => self.propose(
                Change::Held(HeldChange::Pass { partition, through }),
                Vec::new(),
            ),
            count => {
                self.held.fired.add(count.into());
                // A partition that has a schedule exists.
                _ = self.release(partition, (fired.finish(), count), Step::Fires(through));
            }
        }
        bytes
    }

    /// Starts the loads that are due. Returns when to go on, unless a load or a firing must end first.
    fn load_next(self: &Rc<Self>, now_ms: i64) -> Option<i64> {
        while self.held.loads.get() < LOADS_MAX && self.has_room_for_due_timers() {
            let mut due_timers = self.held.due_timers.borrow_mut();
            let (at_ms, partition) = due_timers.next_load()?;
            if at_ms > now_ms {
                return Some(at_ms);
            }
            let (from, generation) = (due_timers.begin_load(partition), due_timers.generation);
            self.held.loads.update(|loads| loads + 1);
            let lane = self.clone();
            self.host.spawn(Box::pin(async move {
                let loaded = lane.load_timers(partition, from).await;
                let loaded = loaded.map_err(|error| lane.retry_time(partition, &error));
                let mut due_timers = lane.held.due_timers.borrow_mut();
                if due_timers.generation == generation {
                    due_timers.end_load(partition, loaded);
                }
                lane.held.loads.update(|loads| loads - 1);
                lane.held.roused.raise();
            }));
        }
        None
    }

    fn retry_time(&self, partition: PartitionId, error: &Error) -> i64 {
        let Error::StorageDamaged { .. } = error else {
            return self.firing_ms() + RETRY_MS;
        };
        tracing::error!(lane = self.id.0, partition = partition.0, %error, "timers cannot be read");
        self.firing_ms() + DAMAGED_RETRY_MS
    }

    async fn load_timers(&self, partition: PartitionId, from: Slot) -> Result<Loaded, Error> {
        self.caught_up().await?;
        let mut loaded = Loaded {
            slots: Vec::new(),
            through: Slot::END,
        };
        if self.state().held().timers.schedule(partition).is_none() {
            return Ok(loaded);
        }
        let key = |slot| keys::of_slot(partition, slot);
        let horizon = Slot::end_of(self.firing_ms() + 2 * LOOKAHEAD_MS);
        let scan = self
            .log()
            .scan(key(from)..=key(Slot::END), key(horizon), LOAD_BYTES);
        let scanned = scan.await.map_err(damaged)?;
        for (key, data) in &scanned.entries {
            let slot = keys::slot_at(*key);
            let timers = (!slot.is_recall()).then(|| body_of(data).map(Timers));
            loaded.slots.push((slot, timers.transpose()?));
        }
        if let Some(next) = scanned.next {
            loaded.through = keys::slot_at(next).previous();
        }
        Ok(loaded)
    }
}
