//! The leader's task that reads timers ahead from the log, and appends them when they are due.

use std::rc::Rc;
use std::time::Duration;

use futures_lite::future::{or, yield_now};
use millrace_model::batch::{Batch, BatchBuilder};
use millrace_model::steps::at_once;
use millrace_replication::{Responder, held_index};
use millrace_runtime::{is_slice_spent, pace};
use millrace_state::entry::Change;
use millrace_state::held::{HeldChange, HeldStep, TimerKey};
use millrace_state::settings::Durability;
use millrace_state::{Error, PartitionId};

use super::due_timers::{LOOKAHEAD_MS, Loaded, TimerBatch};
use super::feature::Timers;
use crate::services::pending::{body_of, release};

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

impl Timers {
    pub(super) async fn fire_timers(self: Rc<Self>) {
        loop {
            while self.due_timers.borrow_mut().open_next() {
                pace().await;
            }
            self.wakeup.lower();
            let now_ms = self.lane.clock.firing_ms();
            let next_ms = match self.lane.check_writable().and_then(|()| self.check_clock()) {
                Ok(()) => [self.fire_next(now_ms), self.load_next(now_ms)]
                    .into_iter()
                    .flatten()
                    .min(),
                Err(_) => {
                    let due_timers = self.due_timers.borrow();
                    due_timers
                        .next_fire()
                        .or(due_timers.next_load())
                        .map(|_| now_ms + RETRY_MS)
                }
            };
            let pause_ms = next_ms.map_or(IDLE_MS, |at_ms| (at_ms - now_ms).min(SLEEP_MS_MAX));
            // Any timer ends an idle pause, which is too long to notice a step of the clock.
            (self.wake_ms).set(next_ms.map_or(i64::MAX, |_| now_ms + pause_ms));
            match u64::try_from(pause_ms) {
                Ok(pause_ms @ 1..) => {
                    let rest = self
                        .lane
                        .host
                        .sleep(Duration::from_millis(pause_ms - 1).max(LAST_STEP));
                    or(self.wakeup.wait(), rest).await;
                }
                _ => yield_now().await,
            }
        }
    }

    fn may_fire(&self) -> bool {
        let bytes_max = match self.lane.replica.has_backpressure() {
            true => FIRING_BYTES_BUSY,
            false => FIRING_BYTES_MAX,
        };
        self.firing_bytes.get() < bytes_max
    }

    /// Fires a slice of what is due. Returns when to go on, unless the task will be woken for that.
    fn fire_next(self: &Rc<Self>, now_ms: i64) -> Option<i64> {
        let next = || self.due_timers.borrow().next_fire();
        let mut bytes = 0;
        while bytes < BATCH_BYTES
            && self.may_fire()
            && let Some((_, partition)) = next().filter(|(due_ms, _)| *due_ms <= now_ms)
        {
            bytes += self.fire(partition, now_ms);
            if is_slice_spent() {
                break;
            }
        }
        if bytes > 0 {
            self.firing_bytes.update(|firing| firing + bytes);
            let own = self.clone();
            let applied = Responder::calling(move |_| {
                let firing = own.firing_bytes.get();
                own.firing_bytes.set(firing - bytes);
                if firing >= FIRING_BYTES_BUSY {
                    own.wakeup.raise();
                }
            });
            self.lane
                .reply_when(Durability::Replicated, applied, Ok(()));
        }
        next().map(|(due_ms, _)| due_ms).filter(|_| self.may_fire())
    }

    /// Appends one batch of a partition's due timers. Returns the bytes that it dealt with.
    fn fire(&self, partition: PartitionId, now_ms: i64) -> usize {
        let (mut due_timers, proposed) = (self.due_timers.borrow_mut(), self.lane.proposed_state());
        let Some(schedule) = proposed.held().timers.schedule(partition) else {
            due_timers.forget(partition);
            return 0;
        };
        let (mut fired, mut through, mut bytes) = (BatchBuilder::new(), schedule.fired, 0);
        while bytes < BATCH_BYTES
            && let Some((key, TimerBatch(stored), recalls)) = due_timers.pop_due(partition, now_ms)
        {
            (through, bytes) = (key, bytes + stored.len());
            // The leader made this batch, and the log has verified it.
            let Ok(batch) = Batch::parse(&stored) else {
                continue;
            };
            let records = batch.records_in(batch.body()).flatten();
            for (record, id) in records.zip(key.ids(batch.count())) {
                let recall = TimerKey::of_recall(key.due_ms(), id);
                if schedule.is_accepted(id) && recalls.binary_search(&recall).is_err() {
                    at_once(async |steps| fired.push_record(&record, steps).await);
                }
            }
        }
        drop((due_timers, proposed));
        match fired.count() {
            0 => self.lane.propose(
                Change::Held(HeldChange::Pass { partition, through }),
                Vec::new(),
            ),
            count => {
                self.fired.add(count.into());
                // A partition that has a schedule exists.
                _ = release(
                    &self.lane,
                    partition,
                    fired.finish(),
                    count,
                    HeldStep::Fires(through),
                );
            }
        }
        bytes
    }

    /// Starts the loads that are due. Returns when to go on, unless a load or a firing must end first.
    fn load_next(self: &Rc<Self>, now_ms: i64) -> Option<i64> {
        while self.loads.get() < LOADS_MAX && self.has_room_for_due_timers() {
            let mut due_timers = self.due_timers.borrow_mut();
            let (at_ms, partition) = due_timers.next_load()?;
            if at_ms > now_ms {
                return Some(at_ms);
            }
            let (from, generation) = (due_timers.begin_load(partition), due_timers.generation);
            self.loads.update(|loads| loads + 1);
            let own = self.clone();
            self.lane.host.spawn(Box::pin(async move {
                let loaded = own.load_timers(partition, from).await;
                let loaded = loaded.map_err(|error| own.retry_time(partition, &error));
                let mut due_timers = own.due_timers.borrow_mut();
                if due_timers.generation == generation {
                    due_timers.end_load(partition, loaded);
                }
                own.loads.update(|loads| loads - 1);
                own.wakeup.raise();
            }));
        }
        None
    }

    fn retry_time(&self, partition: PartitionId, error: &Error) -> i64 {
        let Error::StorageDamaged { .. } = error else {
            return self.lane.clock.firing_ms() + RETRY_MS;
        };
        tracing::error!(lane = self.lane.id.0, partition = partition.0, %error, "timers cannot be read");
        self.lane.clock.firing_ms() + DAMAGED_RETRY_MS
    }

    async fn load_timers(&self, partition: PartitionId, from: TimerKey) -> Result<Loaded, Error> {
        self.lane.caught_up().await?;
        let mut loaded = Loaded {
            entries: Vec::new(),
            through: TimerKey::END,
        };
        if self
            .lane
            .state()
            .held()
            .timers
            .schedule(partition)
            .is_none()
        {
            return Ok(loaded);
        }
        let index_key = |key| held_index::of_timer(partition, key);
        let horizon = TimerKey::end_of(self.lane.clock.firing_ms() + 2 * LOOKAHEAD_MS);
        let scan = self.lane.log().scan(
            index_key(from)..=index_key(TimerKey::END),
            index_key(horizon),
            LOAD_BYTES,
        );
        let scanned = scan.await.map_err(Error::damaged)?;
        for (at, data) in &scanned.entries {
            let key = held_index::timer_at(*at);
            let timers = (!key.is_recall()).then(|| body_of(data).map(TimerBatch));
            loaded.entries.push((key, timers.transpose()?));
        }
        if let Some(next) = scanned.next {
            loaded.through = held_index::timer_at(next).previous();
        }
        Ok(loaded)
    }
}
