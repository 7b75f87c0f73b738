//! What a lane knows of the true time. `docs/clocks.md` has the design. The leader brings the
//! readings, and stores the whole [`Clock`] in an entry.
//!
//! *Lane time* stamps every entry. It follows the leader's monotonic clock, and stands still while
//! no replica runs, so a difference of lane times is never more than the time that really passed.
//! An *offset* is a time since 1970 less the lane time. The true offset is fixed within a leader's
//! term, and rises between terms by the downtime.
//!
//! No clock is taken to be wrong for a whole hour. So the lowest offset read in the last hour is
//! not above the true one now, and the highest is not below that of any term which began before
//! that hour. Their difference is downtime that has surely passed.
//!
//! Timers are due at times since 1970, so they cannot use lane time, and they cannot wait an hour
//! after every restart as deletion does. They use lane time plus an offset of their own, which
//! follows a short downtime at once, and any other step of the wall clock after an hour.

#[cfg(test)]
mod tests;

use serde::{Deserialize, Serialize};

/// A leader stores its clock at least this often, or an idle lane's time would be lost at a restart.
pub const STORE_PERIOD_MS: i64 = 60_000;
/// A reading covers the time until the next one, if the gap is at most this.
const READING_MS_MAX: i64 = 2 * STORE_PERIOD_MS;
/// Any period of this length includes a correct reading.
const WINDOW_MS: i64 = 3_600_000 + READING_MS_MAX;
/// Two readings of an unchanged clock may differ by this, since the two clocks are read in turn.
const NOISE_MS: i64 = 50;
/// A new leader treats a forward step of the clock of up to this much as downtime.
const RESTART_MS_MAX: i64 = 15 * 60_000;
/// A timer that is meant to fire at once may name a time up to this far in the past.
const SENDING_MS_MAX: i64 = 60_000;
const SPANS_MAX: usize = 32;
const TERMS_MAX: usize = 64;

/// What the other nodes' wall clocks say of this one's.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum PeerClocks {
    /// Too few have been heard, or they differ by a little.
    #[default]
    Unsure,
    /// Most are within a second of it, or there are no others.
    Agree,
    /// It is far ahead of at least half of them.
    Ahead,
    /// It is far behind most of them.
    Behind,
}

/// The leader's clocks at one moment.
#[derive(Clone, Copy, Debug)]
pub struct Reading {
    pub lane_ms: i64,
    pub wall_ms: i64,
    pub peers: PeerClocks,
}

impl Reading {
    fn offset_ms(&self) -> i64 {
        self.wall_ms.saturating_sub(self.lane_ms)
    }
}

/// What a batch of timers asks for.
#[derive(Clone, Copy, Debug, Default)]
pub struct NewTimers {
    pub delay_ms_max: u64,
    /// The latest of the times since 1970 that it names.
    pub date_ms_max: Option<i64>,
}

/// The range of the offsets that were read from one lane time until the next span begins.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
struct Span {
    from_ms: i64,
    offset_ms_min: i64,
    offset_ms_max: i64,
}

impl Span {
    /// A span without an offset means that nothing is known of the clock in that time.
    fn new(from_ms: i64, offset_ms: Option<i64>) -> Self {
        Self {
            from_ms,
            offset_ms_min: offset_ms.unwrap_or(i64::MIN),
            offset_ms_max: offset_ms.unwrap_or(i64::MAX),
        }
    }

    fn join(self, later: Self) -> Self {
        Self {
            from_ms: self.from_ms,
            offset_ms_min: self.offset_ms_min.min(later.offset_ms_min),
            offset_ms_max: self.offset_ms_max.max(later.offset_ms_max),
        }
    }
}

/// A leader's term.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
struct Term {
    from_ms: i64,
    /// The true offset was no more than this, in this term and all before it.
    offset_ms_max: i64,
    /// As last read. It is only for showing times.
    read_offset_ms: i64,
}

impl Term {
    fn new(reading: Reading) -> Self {
        Self {
            from_ms: reading.lane_ms,
            offset_ms_max: i64::MAX,
            read_offset_ms: reading.offset_ms(),
        }
    }
}

/// See the [module](self).
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Clock {
    /// Stamps before this are wall-clock times, from before the lane had a clock.
    began_ms: i64,
    /// The true offset is at least this now.
    offset_ms_min: i64,
    /// The lower bound that stamps before `began_ms` imply. This node's clock may have been wrong
    /// when it made them, so it is used only once the other nodes agree with that clock.
    stamped_offset_ms: Option<i64>,
    /// Covers the last [`WINDOW_MS`], oldest first.
    spans: Vec<Span>,
    term: Term,
    /// Earlier terms, each with its last stamp. Leaving one out only makes its stamps seem younger.
    ended: Vec<(i64, Term)>,
    /// The offset that timers go by.
    timer_offset_ms: i64,
    /// The timers' offset does not yet include the downtime before this term.
    is_resuming: bool,
    /// The timers' offset was confirmed, and has since changed only by short downtimes.
    is_timer_offset_firm: bool,
}

impl Clock {
    /// The clock of a lane that has had none, and whose stamps reach `last_ms`. Lane time begins at
    /// or after both that and the wall clock.
    pub fn begin(last_ms: i64, reading: Reading) -> Self {
        let mut clock = Self {
            began_ms: if last_ms > 0 {
                reading.lane_ms
            } else {
                i64::MIN
            },
            offset_ms_min: 0_i64.saturating_sub(reading.lane_ms),
            stamped_offset_ms: Some(last_ms.min(reading.wall_ms).saturating_sub(reading.lane_ms)),
            spans: Vec::new(),
            term: Term::new(reading),
            ended: Vec::new(),
            timer_offset_ms: reading.offset_ms(),
            is_resuming: false,
            is_timer_offset_firm: false,
        };
        clock.read(reading.lane_ms, reading);
        clock
    }

    /// Begins a new leader's term. The last stamp of the one before is `last_ms`.
    pub fn resume(&mut self, last_ms: i64, reading: Reading) {
        let ended = std::mem::replace(&mut self.term, Term::new(reading));
        self.ended.push((last_ms, ended));
        if self.ended.len() > TERMS_MAX {
            // Drop the term followed by the least downtime; on a tie, the latest.
            let least = (0..TERMS_MAX)
                .rev()
                .min_by_key(|at| self.downtime_after(*at));
            self.ended.remove(least.unwrap_or(0));
        }
        self.is_resuming = true;
        self.read(last_ms, reading);
    }

    /// Takes a reading. The one before it was at `previous_ms`.
    pub fn read(&mut self, previous_ms: i64, reading: Reading) {
        let (lane_ms, offset_ms) = (reading.lane_ms, reading.offset_ms());
        if lane_ms.saturating_sub(previous_ms) > READING_MS_MAX {
            self.add_span(Span::new(previous_ms, None));
        }
        let is_outvoted = matches!(reading.peers, PeerClocks::Ahead | PeerClocks::Behind);
        self.add_span(Span::new(lane_ms, (!is_outvoted).then_some(offset_ms)));
        if !is_near(offset_ms, self.term.read_offset_ms) {
            self.term.read_offset_ms = offset_ms;
        }
        if let Some(stamped_ms) =
            (self.stamped_offset_ms).take_if(|_| reading.peers == PeerClocks::Agree)
        {
            self.offset_ms_min = self.offset_ms_min.max(stamped_ms.min(offset_ms));
        }
        self.resume_timers(reading);

        let start_ms = lane_ms.saturating_sub(WINDOW_MS);
        let begun = self.spans.partition_point(|span| span.from_ms <= start_ms);
        if let Some(ended) = begun.checked_sub(1) {
            self.spans.drain(..ended);
            let window = self.spans.iter().copied().reduce(Span::join);
            window.inspect(|window| self.confirm(start_ms, window));
        }
    }

    fn add_span(&mut self, span: Span) {
        let is_same = |last: &Span| {
            is_near(last.offset_ms_min, span.offset_ms_min)
                && is_near(last.offset_ms_max, span.offset_ms_max)
        };
        if self.spans.last().is_some_and(is_same) {
            return;
        }
        self.spans.push(span);
        if self.spans.len() > SPANS_MAX {
            // The shortest pair, since the span that joins them is of use only once both have passed.
            let length_ms =
                |at: &usize| self.spans[at + 2].from_ms.abs_diff(self.spans[*at].from_ms);
            let at = (0..SPANS_MAX - 1).min_by_key(length_ms).unwrap_or(0);
            let later = self.spans.remove(at + 1);
            self.spans[at] = self.spans[at].join(later);
        }
    }

    /// Narrows the bounds on the offset, given that one reading since `start_ms` was correct.
    fn confirm(&mut self, start_ms: i64, window: &Span) {
        let (low_ms, high_ms) = (window.offset_ms_min, window.offset_ms_max);
        // A step that lasts, with no restart, hides no downtime: the clock before it was behind.
        let step_ms = low_ms.saturating_sub(self.term.offset_ms_max).max(0);
        let terms = self.ended.iter_mut().map(|(_, term)| term);
        for term in terms.chain([&mut self.term]) {
            if term.from_ms <= start_ms {
                term.offset_ms_max = term.offset_ms_max.saturating_add(step_ms).min(high_ms);
            }
        }
        self.offset_ms_min = self.offset_ms_min.max(low_ms).min(high_ms);
        self.timer_offset_ms = self.timer_offset_ms.max(low_ms).min(high_ms);
        if self.is_confirmed() {
            (self.is_resuming, self.is_timer_offset_firm) = (false, true);
        }
        for at in (1..self.ended.len()).rev() {
            if self.ended[at].1.offset_ms_max < i64::MAX && self.downtime_after(at - 1) <= NOISE_MS
            {
                self.ended.remove(at - 1);
            }
        }
    }

    /// The known downtime between ended term `at` and the next.
    fn downtime_after(&self, at: usize) -> i64 {
        let offset_ms = |at: usize| self.ended[at].1.offset_ms_max;
        offset_ms(at + 1).saturating_sub(offset_ms(at))
    }

    /// Whether this term's true offset is known.
    pub fn is_confirmed(&self) -> bool {
        is_near(self.offset_ms_min, self.term.offset_ms_max)
    }

    /// At lane time `now_ms`, whatever was stamped before the result is older than `age_ms`.
    pub fn cutoff_ms(&self, now_ms: i64, age_ms: u64) -> i64 {
        let by_uptime_ms = now_ms.saturating_sub_unsigned(age_ms);
        let with_downtime = |&(last_ms, term): &(i64, Term)| {
            let downtime_ms = self.offset_ms_min.saturating_sub(term.offset_ms_max);
            let downtime_ms = downtime_ms.saturating_sub(2 * NOISE_MS).max(0);
            (by_uptime_ms.saturating_add(downtime_ms)).min(last_ms.saturating_add(1))
        };
        match self
            .ended
            .iter()
            .map(with_downtime)
            .fold(by_uptime_ms, i64::max)
        {
            cutoff_ms if cutoff_ms >= self.began_ms => cutoff_ms,
            _ => (by_uptime_ms.saturating_add(self.offset_ms_min)).min(self.began_ms),
        }
    }

    /// A stamp or a deadline as a time since 1970, to show to people. Nothing may expire by it.
    pub fn wall_ms(&self, lane_ms: i64) -> i64 {
        let ended = self.ended.iter().find(|(last_ms, _)| lane_ms <= *last_ms);
        let term = ended.map_or(&self.term, |(_, term)| term);
        match lane_ms < self.began_ms {
            true => lane_ms,
            false => lane_ms.saturating_add(term.read_offset_ms),
        }
    }
}

/// The time that timers go by.
impl Clock {
    /// After [`Clock::begin`]: takes the time since the last stamp for a downtime, as a restart does.
    pub fn resume_timers_from(&mut self, last_ms: i64, reading: Reading) {
        self.timer_offset_ms = last_ms.min(reading.wall_ms).saturating_sub(reading.lane_ms);
        self.is_resuming = true;
        self.resume_timers(reading);
    }

    fn resume_timers(&mut self, reading: Reading) {
        if self.may_resume(reading) && reading.peers == PeerClocks::Agree {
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

    /// Whether timers use an unconfirmed clock that the other nodes say is ahead.
    pub fn is_outvoted(&self, reading: Reading) -> bool {
        reading.peers == PeerClocks::Ahead
            && !self.is_confirmed()
            && self.error_ms(reading) <= NOISE_MS
    }

    /// Timers that are due by this time may fire.
    pub fn firing_ms(&self, reading: Reading) -> i64 {
        match reading.peers {
            PeerClocks::Behind => self.timer_ms(reading),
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
        let is_wall_wrong = matches!(reading.peers, PeerClocks::Ahead | PeerClocks::Behind)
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

fn is_near(one_ms: i64, other_ms: i64) -> bool {
    one_ms.abs_diff(other_ms) <= NOISE_MS as u64
}
