//! A lane's time: what its entries are stamped with, and what their age is judged by. This reads
//! the host's clocks for the rules in [`millrace_state::clock`].
//!
//! - A new leader goes on from the last stamp, plus the time since it applied that.
//! - The leader's clock is stored before the next entry that is stamped, so no stamp is ever taken
//!   for one of an earlier term.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use millrace_state::clock::{Clock, NewTimers, Peers, Reading, STORE_PERIOD_MS};
use millrace_state::entry::Change;

use super::Lane;

const READ_PERIOD: Duration = Duration::from_secs(1);
/// A wall clock that is off by less is not worth a warning.
const ERROR_MS_MIN: u64 = 1000;
/// For this long after a step, what the other nodes say may be of the clock before it.
const JUDGING_MS: i64 = 500;

/// A *base* is lane time less the host's monotonic time.
#[derive(Default)]
pub(super) struct Timekeeper {
    applied_ms: Cell<i64>,
    /// From when `applied_ms` was applied.
    applied_base_ms: Cell<i64>,
    /// Set while this replica leads, as is `clock`.
    leader_base_ms: Cell<Option<i64>>,
    clock: RefCell<Option<Clock>>,
    is_unstored: Cell<bool>,
    stored_ms: Cell<i64>,
    read_ms: Cell<i64>,
    /// The wall clock less the monotonic one, as last seen.
    wall_base_ms: Cell<Option<i64>>,
    unjudged_until_ms: Cell<i64>,
}

impl Lane {
    /// The lane's time: the `time_ms` of an entry that is proposed now. Leases, timeouts and
    /// check-backs run on it. It is no time since 1970: see [`Lane::wall_ms_of`].
    pub fn stamp_ms(&self) -> i64 {
        let base_ms =
            self.time
                .leader_base_ms
                .get()
                .unwrap_or_else(|| match self.state().clock() {
                    Some(_) => self.time.applied_base_ms.get(),
                    None => self.host.wall_ms() - self.monotonic_ms(),
                });
        base_ms.saturating_add(self.monotonic_ms())
    }

    /// Whatever was stamped before this is surely older than `age_ms`. All deletion by age compares
    /// with it.
    pub fn cutoff_ms(&self, age_ms: u64) -> i64 {
        let cutoff_ms = self.with_clock(|clock| clock.cutoff_ms(self.stamp_ms(), age_ms));
        cutoff_ms.unwrap_or(i64::MIN)
    }

    /// A stamp or a deadline as a time since 1970, to show to clients.
    pub fn wall_ms_of(&self, lane_ms: i64) -> i64 {
        (self.with_clock(|clock| clock.wall_ms(lane_ms))).unwrap_or(lane_ms)
    }

    /// The time since 1970 by which timers fire.
    pub(super) fn firing_ms(&self) -> i64 {
        let reading = self.reading();
        (self.with_clock(|clock| clock.firing_ms(reading))).unwrap_or(reading.wall_ms)
    }

    /// Whether timers have only a clock that the other nodes call wrong.
    pub(super) fn is_clock_outvoted(&self) -> bool {
        self.peers() == Peers::Ahead
            && self.with_clock(|clock| clock.is_outvoted(self.reading())) == Some(true)
    }

    /// On the leader: the time since 1970 that new timers count from.
    pub(super) fn take_timers_ms(&self, new: NewTimers) -> i64 {
        let (reading, proposed) = (self.reading(), self.proposed_state());
        let has_timers = || proposed.held().timers.any_pending();
        let mut clock = self.time.clock.borrow_mut();
        clock.as_mut().map_or(reading.wall_ms, |clock| {
            let error_ms = clock.error_ms(reading);
            let taken_ms = clock.take_timers(reading, new, has_timers);
            (self.time.is_unstored).update(|was| was || clock.error_ms(reading) != error_ms);
            taken_ms
        })
    }

    fn with_clock<T>(&self, look: impl FnOnce(&Clock) -> T) -> Option<T> {
        match &*self.time.clock.borrow() {
            Some(clock) => Some(look(clock)),
            None => self.state().clock().map(look),
        }
    }

    fn monotonic_ms(&self) -> i64 {
        self.host.now().as_millis() as i64
    }

    fn peers(&self) -> Peers {
        if !self.context.is_clustered() {
            return Peers::Agree;
        }
        let (time, now_ms) = (&self.time, self.monotonic_ms());
        let base_ms = self.host.wall_ms().saturating_sub(now_ms);
        let before_ms = time.wall_base_ms.replace(Some(base_ms));
        if before_ms.is_some_and(|before_ms| before_ms.abs_diff(base_ms) >= ERROR_MS_MIN) {
            time.unjudged_until_ms.set(now_ms + JUDGING_MS);
        }
        match now_ms < time.unjudged_until_ms.get() {
            true => Peers::Unsure,
            false => self.context.cluster_status.borrow().clocks,
        }
    }

    fn reading(&self) -> Reading {
        Reading {
            lane_ms: self.stamp_ms(),
            wall_ms: self.host.wall_ms(),
            peers: self.peers(),
        }
    }

    /// Called whenever entries may have been applied.
    pub(super) fn note_applied_time(&self) {
        let time_ms = self.state().time_ms();
        if self.time.applied_ms.replace(time_ms) != time_ms {
            (self.time.applied_base_ms).set(time_ms.saturating_sub(self.monotonic_ms()));
        }
    }

    /// Called when the lane begins or ceases to lead.
    pub(super) fn reset_clock(&self, is_leading: bool) {
        let time = &self.time;
        self.note_applied_time();
        time.is_unstored.set(is_leading);
        if !is_leading {
            time.leader_base_ms.set(None);
            time.clock.take();
            return self.report_clock(None);
        }
        let (last_ms, stored) = (time.applied_ms.get(), self.state().clock().cloned());
        let (monotonic_ms, wall_ms) = (self.monotonic_ms(), self.host.wall_ms());
        // Followers know a new term's entries by their later stamps.
        let mut lane_ms = (time.applied_base_ms.get().saturating_add(monotonic_ms))
            .max(last_ms.saturating_add(1));
        if stored.is_none() {
            // A leader of an older release may follow, and take the stamps for wall-clock times.
            lane_ms = lane_ms.max(wall_ms);
        }
        let reading = Reading {
            lane_ms,
            wall_ms,
            peers: self.peers(),
        };
        let clock = match stored {
            Some(mut clock) => {
                clock.resume(last_ms, reading);
                clock
            }
            None => {
                let mut clock = Clock::begin(last_ms, reading);
                // In a cluster the other nodes check the clock.
                if !self.context.is_clustered() && self.state().held().timers.any_pending() {
                    clock.resume_timers_from(last_ms, reading);
                }
                clock
            }
        };
        time.clock.replace(Some(clock));
        (time.leader_base_ms).set(Some(lane_ms.saturating_sub(monotonic_ms)));
        time.read_ms.set(lane_ms);
        time.stored_ms.set(lane_ms);
    }

    /// Comes before every entry. Until all nodes know its kind, the clock lasts only for the term.
    #[inline]
    pub(super) fn store_clock_if_changed(&self) {
        if self.time.is_unstored.get() {
            self.store_clock();
        }
    }

    #[cold]
    fn store_clock(&self) {
        // A starting node's catalog may be behind its lanes.
        let may_store = self.proposed_state().clock().is_some()
            || self.context.catalog().cluster().protocol() >= 3;
        if may_store && let Some(clock) = self.with_clock(Clock::clone) {
            self.time.is_unstored.set(false);
            self.time.stored_ms.set(self.stamp_ms());
            self.propose_entry(Change::Clock(Arc::new(clock)), Vec::new());
        }
    }

    pub(super) async fn read_clock(self: Rc<Self>) {
        let time = &self.time;
        loop {
            self.host.sleep(READ_PERIOD).await;
            let (reading, Some(mut clock)) = (self.reading(), time.clock.borrow().clone()) else {
                continue;
            };
            clock.read(time.read_ms.replace(reading.lane_ms), reading);
            let error_ms = clock.error_ms(reading);
            let is_wrong = matches!(reading.peers, Peers::Ahead | Peers::Behind)
                || error_ms.unsigned_abs() >= ERROR_MS_MIN;
            self.report_clock(is_wrong.then_some((error_ms, reading.peers)));
            if time.clock.replace(Some(clock)) != *time.clock.borrow() {
                time.is_unstored.set(true);
            }
            let is_due = reading.lane_ms.saturating_sub(time.stored_ms.get()) >= STORE_PERIOD_MS;
            if is_due && self.check_writable().is_ok() {
                self.store_clock();
            }
        }
    }

    /// Logs and counts the start of a doubt, which has the wall clock's error, and logs its end.
    fn report_clock(&self, doubt: Option<(i64, Peers)>) {
        let lane = self.id.0;
        match (self.counters.clock_jumped.replace(doubt.is_some()), doubt) {
            (false, Some((ahead_ms, peers))) => {
                self.counters.clock_doubts.add(1);
                tracing::warn!(
                    lane,
                    ahead_ms,
                    ?peers,
                    "the wall clock is not trusted: it has stepped, the lane was down for long, or \
                     other nodes disagree. Nothing expires by it until it has held for an hour"
                );
            }
            (true, None) if self.replica.has_served() => {
                tracing::info!(lane, "the wall clock is trusted again");
            }
            _ => {}
        }
    }
}
