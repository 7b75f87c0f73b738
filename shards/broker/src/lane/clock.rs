//! A lane's time: what its entries are stamped with, and what their age is judged by. This reads
//! the host's clocks for the rules in [`millrace_state::clock`].
//!
//! - A new leader goes on from the last stamp, plus the time since it applied that.
//! - The leader's clock is stored before the next entry that is stamped, so no stamp is ever taken
//!   for one of an earlier term.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::time::Duration;

use millrace_replication::cluster::Context;
use millrace_replication::replica::Replica;
use millrace_runtime::Counter;
use millrace_state::clock::{Clock, NewTimers, PeerClocks, Reading, STORE_PERIOD_MS};
use millrace_state::{LaneId, LaneState};

/// The first protocol in which the clock is stored.
pub(super) const PROTOCOL: u16 = 3;
pub(super) const READ_PERIOD: Duration = Duration::from_secs(1);
/// A wall clock that is off by less is not worth a warning.
const ERROR_MS_MIN: u64 = 1000;
/// For this long after a step, what the other nodes say may be of the clock before it.
const JUDGING_MS: i64 = 500;

/// A *base* is lane time less the host's monotonic time.
pub struct LaneClock {
    /// Whether the leader does not trust the wall clock now, and how often it has come to that.
    pub is_doubted: Cell<bool>,
    pub doubts: Counter,
    id: LaneId,
    context: Rc<Context>,
    replica: Rc<Replica<LaneState>>,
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

impl LaneClock {
    pub(super) fn new(id: LaneId, context: Rc<Context>, replica: Rc<Replica<LaneState>>) -> Self {
        Self {
            id,
            context,
            replica,
            doubts: Counter::default(),
            clock: RefCell::default(),
            is_doubted: Cell::default(),
            applied_ms: Cell::default(),
            applied_base_ms: Cell::default(),
            leader_base_ms: Cell::default(),
            is_unstored: Cell::default(),
            stored_ms: Cell::default(),
            read_ms: Cell::default(),
            wall_base_ms: Cell::default(),
            unjudged_until_ms: Cell::default(),
        }
    }

    /// The lane's time: the `time_ms` of an entry that is proposed now. Leases, timeouts and
    /// check-backs run on it. It is no time since 1970: see [`LaneClock::wall_ms_of`].
    pub fn stamp_ms(&self) -> i64 {
        let base_ms =
            self.leader_base_ms
                .get()
                .unwrap_or_else(|| match self.replica.state().clock() {
                    Some(_) => self.applied_base_ms.get(),
                    None => self.context.host.wall_ms() - self.monotonic_ms(),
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
    pub fn firing_ms(&self) -> i64 {
        let reading = self.reading();
        (self.with_clock(|clock| clock.firing_ms(reading))).unwrap_or(reading.wall_ms)
    }

    /// Whether timers have only a clock that the other nodes call wrong.
    pub fn is_clock_outvoted(&self) -> bool {
        self.peers() == PeerClocks::Ahead
            && self.with_clock(|clock| clock.is_outvoted(self.reading())) == Some(true)
    }

    /// On the leader: the time since 1970 that new timers count from.
    pub fn take_timers_ms(&self, new: NewTimers, has_timers: impl Fn() -> bool) -> i64 {
        let reading = self.reading();
        let mut clock = self.clock.borrow_mut();
        clock.as_mut().map_or(reading.wall_ms, |clock| {
            let error_ms = clock.error_ms(reading);
            let taken_ms = clock.take_timers(reading, new, has_timers);
            (self.is_unstored).update(|was| was || clock.error_ms(reading) != error_ms);
            taken_ms
        })
    }

    fn with_clock<T>(&self, look: impl FnOnce(&Clock) -> T) -> Option<T> {
        match &*self.clock.borrow() {
            Some(clock) => Some(look(clock)),
            None => self.replica.state().clock().map(look),
        }
    }

    fn monotonic_ms(&self) -> i64 {
        self.context.host.now().as_millis() as i64
    }

    fn peers(&self) -> PeerClocks {
        if !self.context.is_clustered() {
            return PeerClocks::Agree;
        }
        let now_ms = self.monotonic_ms();
        let base_ms = self.context.host.wall_ms().saturating_sub(now_ms);
        let before_ms = self.wall_base_ms.replace(Some(base_ms));
        if before_ms.is_some_and(|before_ms| before_ms.abs_diff(base_ms) >= ERROR_MS_MIN) {
            self.unjudged_until_ms.set(now_ms + JUDGING_MS);
        }
        match now_ms < self.unjudged_until_ms.get() {
            true => PeerClocks::Unsure,
            false => self.context.cluster_status.borrow().clocks,
        }
    }

    fn reading(&self) -> Reading {
        Reading {
            lane_ms: self.stamp_ms(),
            wall_ms: self.context.host.wall_ms(),
            peers: self.peers(),
        }
    }

    /// Called whenever entries may have been applied.
    pub fn note_applied(&self) {
        let time_ms = self.replica.state().time_ms();
        if self.applied_ms.replace(time_ms) != time_ms {
            (self.applied_base_ms).set(time_ms.saturating_sub(self.monotonic_ms()));
        }
    }

    /// Called when the lane begins or ceases to lead.
    pub fn reset(&self, is_leading: bool) {
        self.note_applied();
        self.is_unstored.set(is_leading);
        if !is_leading {
            self.leader_base_ms.set(None);
            self.clock.take();
            return self.report_clock(None);
        }
        let (last_ms, stored) = (self.applied_ms.get(), self.replica.state().clock().cloned());
        let (monotonic_ms, wall_ms) = (self.monotonic_ms(), self.context.host.wall_ms());
        // Followers know a new term's entries by their later stamps.
        let mut lane_ms = (self.applied_base_ms.get().saturating_add(monotonic_ms))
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
                if !self.context.is_clustered() && self.replica.state().held().timers.any_pending()
                {
                    clock.resume_timers_from(last_ms, reading);
                }
                clock
            }
        };
        self.clock.replace(Some(clock));
        (self.leader_base_ms).set(Some(lane_ms.saturating_sub(monotonic_ms)));
        self.read_ms.set(lane_ms);
        self.stored_ms.set(lane_ms);
    }

    /// Whether the clock has changed since it was last stored.
    pub(super) fn is_unstored(&self) -> bool {
        self.is_unstored.get()
    }

    /// The clock for the entry that the lane is about to propose.
    pub(super) fn take_for_storing(&self) -> Option<Clock> {
        let clock = self.with_clock(Clock::clone)?;
        self.is_unstored.set(false);
        self.stored_ms.set(self.stamp_ms());
        Some(clock)
    }

    /// Compares the clocks, once in each [`READ_PERIOD`]. Says whether the clock is due for storing.
    pub(super) fn read(&self) -> bool {
        let (reading, Some(mut clock)) = (self.reading(), self.clock.borrow().clone()) else {
            return false;
        };
        clock.read(self.read_ms.replace(reading.lane_ms), reading);
        let error_ms = clock.error_ms(reading);
        let is_wrong = matches!(reading.peers, PeerClocks::Ahead | PeerClocks::Behind)
            || error_ms.unsigned_abs() >= ERROR_MS_MIN;
        self.report_clock(is_wrong.then_some((error_ms, reading.peers)));
        if self.clock.replace(Some(clock)) != *self.clock.borrow() {
            self.is_unstored.set(true);
        }
        reading.lane_ms.saturating_sub(self.stored_ms.get()) >= STORE_PERIOD_MS
    }

    /// Logs and counts the start of a doubt, which has the wall clock's error, and logs its end.
    fn report_clock(&self, doubt: Option<(i64, PeerClocks)>) {
        let lane = self.id.0;
        match (self.is_doubted.replace(doubt.is_some()), doubt) {
            (false, Some((ahead_ms, peers))) => {
                self.doubts.add(1);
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
