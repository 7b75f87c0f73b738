//! The time that timers go by. Their due times are times since 1970, so they cannot use lane time,
//! and they cannot wait an hour after every restart as deletion does.
//!
//! It is lane time plus an offset, which takes up a short downtime at once, and any other step of
//! the wall clock once that has held for an hour.

use super::{Clock, NOISE_MS, Peers, Reading, WINDOW_MS, is_near};

/// A new leader takes a clock that has moved on by no more than this for downtime.
const RESTART_MS_MAX: i64 = 15 * 60_000;
/// A producer that asks for a timer at once names a time that has passed by this much at most.
const SENDING_MS_MAX: i64 = 60_000;

/// What a batch of timers asks for.
#[derive(Clone, Copy, Debug, Default)]
pub struct NewTimers {
    pub delay_ms_max: u64,
    /// The latest of the times since 1970 that it names.
    pub date_ms_max: Option<i64>,
}

impl Clock {
    /// After [`Clock::begin`]: takes the time since the last stamp for a downtime, as a restart does.
    pub fn resume_timers_from(&mut self, last_ms: i64, reading: Reading) {
        self.timer_offset_ms = last_ms.min(reading.wall_ms).saturating_sub(reading.lane_ms);
        self.is_resuming = true;
        self.resume_timers(reading);
    }

    pub(super) fn resume_timers(&mut self, reading: Reading) {
        if self.may_resume(reading) && reading.peers == Peers::Agree {
            (self.timer_offset_ms, self.is_resuming) = (reading.offset_ms(), false);
        }
    }

    fn may_resume(&self, reading: Reading) -> bool {
        self.is_resuming && (-NOISE_MS..=RESTART_MS_MAX).contains(&self.error_ms(reading))
    }

    /// How far the wall clock is ahead of the time that timers go by.
    pub fn error_ms(&self, reading: Reading) -> i64 {
        reading.offset_ms().saturating_sub(self.timer_offset_ms)
    }

    fn timer_ms(&self, reading: Reading) -> i64 {
        match is_near(self.error_ms(reading), 0) {
            true => reading.wall_ms,
            false => reading.lane_ms.saturating_add(self.timer_offset_ms),
        }
    }

    /// Whether timers go by a clock that the other nodes call wrong, for want of a better one.
    pub fn is_outvoted(&self, reading: Reading) -> bool {
        reading.peers == Peers::Ahead && !self.is_confirmed() && self.error_ms(reading) <= NOISE_MS
    }

    /// Timers that are due by this time may fire.
    pub fn firing_ms(&self, reading: Reading) -> i64 {
        match reading.peers {
            Peers::Behind => self.timer_ms(reading),
            _ => self.timer_ms(reading).min(reading.wall_ms),
        }
    }

    /// The time that new timers count from. `has_timers` says whether the lane has any pending.
    pub fn take_timers(
        &mut self,
        reading: Reading,
        new: NewTimers,
        has_timers: impl FnOnce() -> bool,
    ) -> i64 {
        if self.may_resume(reading) {
            // The next reading may accept it.
            return reading.wall_ms;
        }
        let timer_ms = self.timer_ms(reading);
        let is_far = self.error_ms(reading).unsigned_abs() > RESTART_MS_MAX as u64;
        let is_wall_wrong = matches!(reading.peers, Peers::Ahead | Peers::Behind)
            || reading.offset_ms() < self.offset_ms_min.saturating_sub(NOISE_MS)
            || self.is_confirmed()
            || (is_far && self.is_timer_offset_firm && !self.is_resuming);
        if is_wall_wrong || timer_ms == reading.wall_ms {
            return timer_ms;
        }
        // Either may be right. A delay that is still running when the later time is accepted must
        // count from that, or it would be cut short.
        let end_ms = reading.lane_ms.saturating_add_unsigned(new.delay_ms_max);
        let is_long = end_ms >= self.doubted_until_ms(reading.lane_ms);
        let has_date = new.date_ms_max >= Some(reading.wall_ms.saturating_sub(SENDING_MS_MAX));
        if reading.wall_ms < timer_ms || ((is_long || has_date) && !has_timers()) {
            (self.timer_offset_ms, self.is_timer_offset_firm) = (reading.offset_ms(), false);
            return reading.wall_ms;
        }
        if is_long { reading.wall_ms } else { timer_ms }
    }

    /// The lane time before which no window can raise the timers' offset.
    fn doubted_until_ms(&self, now_ms: i64) -> i64 {
        let limit_ms = self.timer_offset_ms.saturating_add(NOISE_MS);
        let higher = (self.spans.iter().rev()).take_while(|span| span.offset_ms_min > limit_ms);
        let since_ms = higher.last().map_or(now_ms, |span| span.from_ms);
        since_ms.saturating_add(WINDOW_MS)
    }
}
