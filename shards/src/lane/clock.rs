//! A lane's time: what its entries are stamped with, and what their age is judged by.

use std::time::Duration;

use super::Lane;

/// A step of the wall clock beyond this is taken for a mistake.
pub(crate) const JUMP_MS: i64 = 5 * 60 * 1000;
/// Time for an operator to put the clock right before it deletes anything.
const JUMP_PAUSE: Duration = Duration::from_secs(3600);

/// Tells whether the wall clock can be trusted, by comparing it with the monotonic one.
#[derive(Clone, Copy)]
pub(super) struct ClockWatch {
    skew_ms: i64,
    jumped_at: Option<Duration>,
}

impl ClockWatch {
    pub fn new(now: Duration, wall_ms: i64) -> Self {
        Self {
            skew_ms: wall_ms - now.as_millis() as i64,
            jumped_at: None,
        }
    }

    /// False from a forward jump until it is undone or [`JUMP_PAUSE`] has passed.
    fn trusts(&mut self, now: Duration, wall_ms: i64) -> bool {
        let current = Self::new(now, wall_ms);
        if current.skew_ms - self.skew_ms > JUMP_MS
            && now < *self.jumped_at.get_or_insert(now) + JUMP_PAUSE
        {
            return false;
        }
        *self = current;
        true
    }
}

impl Lane {
    /// On the leader: the `time_ms` of an entry that is proposed now.
    pub fn stamp_ms(&self) -> i64 {
        self.ahead().time_ms().max(self.host.wall_ms())
    }

    /// On the leader: whatever was stamped before this is surely older than `age_ms`. Prefer it to
    /// `expiry_ms() - age_ms`, which cannot count downtime or a lane time that was far ahead.
    pub fn cutoff_ms(&self, age_ms: u64) -> i64 {
        self.expiry_ms().saturating_sub_unsigned(age_ms)
    }

    /// On the leader: whatever was stamped `t` is surely at least `expiry_ms() - t` old. All
    /// deletion by age compares with this. It may stand still, and it may be before a stamp.
    pub fn expiry_ms(&self) -> i64 {
        let (mut clock, wall_ms) = (self.clock.get(), self.host.wall_ms());
        let trusted = clock.trusts(self.host.now(), wall_ms) && !self.replica.is_clock_ahead();
        self.clock.set(clock);
        if self.counters.clock_jumped.replace(!trusted) == trusted {
            let lane = self.id.0;
            if trusted {
                tracing::info!(lane, "retention by time has resumed");
            } else {
                tracing::warn!(
                    lane,
                    "retention by time is paused: the wall clock jumped forward within the last \
                     hour, or is ahead of the other nodes' clocks"
                );
            }
        }
        if trusted { wall_ms } else { 0 }
    }
}
