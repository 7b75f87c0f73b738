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

#[cfg(test)]
mod tests;
mod timers;

use serde::{Deserialize, Serialize};

pub use timers::NewTimers;

/// A leader stores its clock at least this often, or an idle lane's time would be lost at a restart.
pub const STORE_PERIOD_MS: i64 = 60_000;
/// A reading stands for the time until the next, if that comes within this.
const READING_MS_MAX: i64 = 2 * STORE_PERIOD_MS;
/// Any stretch of this length has a right reading.
const WINDOW_MS: i64 = 3_600_000 + READING_MS_MAX;
/// Two readings of an unchanged clock may differ by this, since the two clocks are read in turn.
const NOISE_MS: i64 = 50;
const SPANS_MAX: usize = 32;
const TERMS_MAX: usize = 64;

/// What the other nodes' wall clocks say of this one's.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Peers {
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
    pub peers: Peers,
}

impl Reading {
    fn offset_ms(&self) -> i64 {
        self.wall_ms.saturating_sub(self.lane_ms)
    }
}

/// The range of the offsets that were read from one lane time until the next span begins.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
struct Span {
    from_ms: i64,
    offset_ms_min: i64,
    offset_ms_max: i64,
}

impl Span {
    /// Without an offset it stands for time in which nothing is known of the clock.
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
    /// What the stamps before `began_ms` say of that. This node's own wrong clock may have made
    /// them, so it counts only once the other nodes agree with it.
    stamped_offset_ms: Option<i64>,
    /// Covers the last [`WINDOW_MS`], oldest first.
    spans: Vec<Span>,
    term: Term,
    /// Earlier terms, each with its last stamp. Leaving one out only makes its stamps seem younger.
    ended: Vec<(i64, Term)>,
    /// The offset that timers go by.
    timer_offset_ms: i64,
    /// Timers have yet to make up for the downtime before this term.
    is_resuming: bool,
    /// Their offset has been confirmed, and has since only made up for short downtimes.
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
            // The one whose stamps lose least by it, and of equals the latest.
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
        let is_outvoted = matches!(reading.peers, Peers::Ahead | Peers::Behind);
        self.add_span(Span::new(lane_ms, (!is_outvoted).then_some(offset_ms)));
        if !is_near(offset_ms, self.term.read_offset_ms) {
            self.term.read_offset_ms = offset_ms;
        }
        if let Some(stamped_ms) =
            (self.stamped_offset_ms).take_if(|_| reading.peers == Peers::Agree)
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

    /// Draws the conclusions from the readings since `start_ms`, one of which was right.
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

    /// What is known to lie between two ended terms.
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

fn is_near(one_ms: i64, other_ms: i64) -> bool {
    one_ms.abs_diff(other_ms) <= NOISE_MS as u64
}
