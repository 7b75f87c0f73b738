//! Whether a shard with nothing to do polls or sleeps. It reads no clock.
//!
//! Polling saves a wake-up, which costs tens of microseconds. It loses if the wait is long, or if what
//! the shard waits for needs its core. So [`Spin::Auto`] polls while all of these hold:
//!
//! - Nearly all of the last waits of this kind were short.
//! - It has saved more time than it has lost. A competing process or a CPU quota takes the core away.
//! - In the last trial, flushes were no slower with polling. A busy hypervisor can make them so.
//!
//! When polling has cost time, it pauses for [`PAUSE_FACTOR`] times as long.

use std::time::{Duration, Instant};

/// The longest that a shard polls for a flush. Beyond this, a wake-up is a small part of the wait.
const FLUSH_POLL_MAX: Duration = Duration::from_micros(600);
/// The same for a flush that comes [`RARE_INTERVAL`] or more after the last. A shard with so little to
/// do should look idle, and a disk that has rested is often slow.
const RARE_FLUSH_POLL_MAX: Duration = Duration::from_micros(150);
const RARE_INTERVAL: Duration = Duration::from_millis(5);
/// The same for anything else, such as a client's next request.
const OTHER_POLL_MAX: Duration = Duration::from_micros(200);
/// Of the last sixteen waits.
const LONG_WAITS_MAX: u32 = 2;

const PAUSE_FACTOR: u32 = 64;
const PAUSE_MAX: Duration = Duration::from_secs(10);

/// One poll takes this long only if the thread was not running.
const LOST_MIN: Duration = Duration::from_micros(500);
/// Polling pauses when this much more has been lost than one part in [`PAUSE_FACTOR`].
const LOST_MAX: Duration = Duration::from_millis(6);
/// How much of the time that polling has saved is kept to set against later losses.
const SAVED_MAX: Duration = Duration::from_millis(50);
/// Any host takes a core now and then. After this much polling in peace, a pause is an eighth as long.
const CALM: Duration = Duration::from_millis(500);

/// A trial waits for this many flushes each way, by turns.
const TRIAL_PAIRS: usize = 9;
/// From one trial to the next. So few flushes then go unpolled that they do not show in p99.
const TRIAL_INTERVAL_FLUSHES: u32 = 4000;
/// The same after a failed trial, since the next may pass by chance. It doubles with each that passes.
const RETRIAL_INTERVAL_FLUSHES: u32 = 125;

/// How long a shard polls before it sleeps.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Spin {
    /// For as long as that pays.
    Auto,
    For(Duration),
}

/// What an idle shard expects.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Wait {
    Flush,
    RareFlush,
    Other,
}

impl Wait {
    fn poll_max(self) -> Duration {
        match self {
            Self::Flush => FLUSH_POLL_MAX,
            Self::RareFlush => RARE_FLUSH_POLL_MAX,
            Self::Other => OTHER_POLL_MAX,
        }
    }
}

/// A wait that is over.
#[derive(Clone, Copy, Debug)]
pub(super) struct Waited {
    pub wait: Wait,
    pub began: Instant,
    pub ended: Instant,
    pub was_polled: bool,
    /// The longest time from one poll to the next.
    pub longest_poll: Duration,
    pub ended_in_flush: bool,
}

/// The recent waits of one kind.
#[derive(Clone, Copy)]
struct History {
    /// A bit for each, set if it outlasted [`Wait::poll_max`].
    long: u16,
    paused_until: Instant,
}

pub(super) struct Policy {
    pub spin: Spin,
    /// How often polling has been paused.
    pub pauses: u64,
    histories: [History; 3],
    /// When the last wait for a flush ended.
    flushed_at: Instant,
    /// What a wake-up costs, by the trials so far.
    wake_up: Option<Duration>,
    saved: Duration,
    lost: Duration,
    lost_at: Instant,
    /// When the last pause for a lost core ends.
    resumed_at: Option<Instant>,
    trial_interval: u32,
    flushes_to_trial: u32,
    /// The waits of the trial under way. Those at even places were polled.
    trial: Vec<Duration>,
}

impl Policy {
    pub fn new(spin: Spin, now: Instant) -> Self {
        let history = History {
            long: u16::MAX,
            paused_until: now,
        };
        Self {
            spin,
            pauses: 0,
            histories: [history; 3],
            flushed_at: now,
            wake_up: None,
            saved: Duration::ZERO,
            lost: Duration::ZERO,
            lost_at: now,
            resumed_at: None,
            trial_interval: TRIAL_INTERVAL_FLUSHES,
            flushes_to_trial: 0,
            trial: Vec::with_capacity(2 * TRIAL_PAIRS),
        }
    }

    /// The kind of a wait that begins `now`.
    pub fn classify(&self, is_flushing: bool, now: Instant) -> Wait {
        match is_flushing {
            true if now < self.flushed_at + RARE_INTERVAL => Wait::Flush,
            true => Wait::RareFlush,
            false => Wait::Other,
        }
    }

    /// How long to poll for a wait that begins `now`.
    pub fn poll_time(&self, wait: Wait, now: Instant) -> Duration {
        match self.spin {
            Spin::For(time) => time,
            Spin::Auto if !self.pays(wait, now) => Duration::ZERO,
            Spin::Auto if wait == Wait::Flush && self.trial.len() % 2 == 1 => Duration::ZERO,
            Spin::Auto => wait.poll_max(),
        }
    }

    fn pays(&self, wait: Wait, now: Instant) -> bool {
        let history = self.histories[wait as usize];
        history.long.count_ones() <= LONG_WAITS_MAX && now >= history.paused_until
    }

    pub fn note(&mut self, waited: Waited) {
        if self.spin != Spin::Auto {
            return;
        }
        let (wait, now) = (waited.wait, waited.ended);
        if wait != Wait::Other {
            self.flushed_at = now;
        }
        if wait == Wait::Flush && waited.ended_in_flush && self.pays(wait, waited.began) {
            self.note_flush(now - waited.began, now);
        }
        let was_long = now - waited.began > wait.poll_max();
        if waited.was_polled && !was_long {
            // Only half counts, since a trial is a small sample.
            self.saved = SAVED_MAX.min(self.saved + self.wake_up.unwrap_or_default() / 2);
        }
        let long = &mut self.histories[wait as usize].long;
        *long = *long << 1 | u16::from(was_long);
        // The waits may be long only because it polls, and would then start it again at once.
        if waited.was_polled && long.count_ones() > LONG_WAITS_MAX {
            let cost = wait.poll_max() * (LONG_WAITS_MAX + 1);
            self.pause(&[wait], now, cost * PAUSE_FACTOR);
        }
        if waited.longest_poll >= LOST_MIN {
            self.note_lost(waited.longest_poll, now);
        }
    }

    fn note_lost(&mut self, time: Duration, now: Instant) {
        let allowed = (now - std::mem::replace(&mut self.lost_at, now)) / PAUSE_FACTOR;
        let covered = time.min(self.saved);
        self.saved -= covered;
        self.lost = self.lost.saturating_sub(allowed) + (time - covered);
        if self.lost > LOST_MAX {
            let was_calm = self.resumed_at.is_none_or(|at| now > at + CALM);
            let factor = PAUSE_FACTOR / if was_calm { 8 } else { 1 };
            let pause = std::mem::take(&mut self.lost).saturating_mul(factor);
            self.resumed_at =
                Some(self.pause(&[Wait::Flush, Wait::RareFlush, Wait::Other], now, pause));
        }
    }

    fn note_flush(&mut self, time: Duration, now: Instant) {
        if self.flushes_to_trial > 0 {
            self.flushes_to_trial -= 1;
            return;
        }
        self.trial.push(time);
        if self.trial.len() < 2 * TRIAL_PAIRS {
            return;
        }
        let median = |first: usize| {
            let mut times: [_; TRIAL_PAIRS] = std::array::from_fn(|at| self.trial[first + 2 * at]);
            *times.select_nth_unstable(TRIAL_PAIRS / 2).1
        };
        let (polled, slept) = (median(0), median(1));
        self.trial.clear();
        self.wake_up = Some(match self.wake_up {
            Some(before) => (3 * before + slept).saturating_sub(polled) / 4,
            None => slept.saturating_sub(polled),
        });
        // The flush's time is only a part of an acknowledgement's, and nine are a small sample.
        match polled > slept + slept / 16 {
            true => {
                let cost = (polled - slept) * TRIAL_PAIRS as u32;
                _ = self.pause(&[Wait::Flush], now, cost * PAUSE_FACTOR);
                self.trial_interval = RETRIAL_INTERVAL_FLUSHES;
            }
            false => {
                self.flushes_to_trial = self.trial_interval;
                self.trial_interval = TRIAL_INTERVAL_FLUSHES.min(2 * self.trial_interval);
            }
        }
    }

    /// Returns when the pause ends.
    fn pause(&mut self, waits: &[Wait], now: Instant, time: Duration) -> Instant {
        let until = now + time.min(PAUSE_MAX);
        for wait in waits {
            let paused_until = &mut self.histories[*wait as usize].paused_until;
            *paused_until = until.max(*paused_until);
        }
        self.pauses += 1;
        until
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const US: Duration = Duration::from_micros(1);

    /// A host, and a client that sends one request at a time. Times are in microseconds.
    #[derive(Clone, Copy, Debug)]
    struct Model {
        flush: u32,
        think: u32,
        wake_up: u32,
        trouble: Trouble,
    }

    #[derive(Clone, Copy, Debug, PartialEq)]
    enum Trouble {
        None,
        /// A poll loses the core for `slice`, each time that it has polled for `every`.
        Competitor {
            every: u32,
            slice: u32,
        },
        /// This kind of wait cannot end while the shard polls.
        NeedsTheCore(Wait),
        SlowerFlushes(u32),
    }

    #[derive(Default)]
    struct Outcome {
        mean: f64,
        polled_share: f64,
    }

    fn run(model: Model, spin: Spin, seed: u64) -> Outcome {
        let (mut random, start) = (fastrand::Rng::with_seed(seed), Instant::now());
        let (mut policy, mut now) = (Policy::new(spin, start), start);
        let (mut requests, mut polled, mut credit) = (0, Duration::ZERO, Duration::ZERO);
        while now < start + Duration::from_secs(20) {
            for (is_flushing, usual) in [(true, model.flush), (false, model.think)] {
                let wait = policy.classify(is_flushing, now);
                let poll_time = policy.poll_time(wait, now);
                let (was_polled, mut longest_poll) = (!poll_time.is_zero(), Duration::ZERO);
                let mut time = US * random.u32(usual - usual / 8..=usual + usual / 8);
                match model.trouble {
                    Trouble::NeedsTheCore(it) if it == wait => time += poll_time,
                    Trouble::SlowerFlushes(more) if was_polled && wait == Wait::Flush => {
                        time += US * more;
                    }
                    _ => {}
                }
                polled += time.min(poll_time);
                credit += time.min(poll_time);
                if time > poll_time {
                    time += US * model.wake_up;
                }
                if let Trouble::Competitor { every, slice } = model.trouble
                    && credit >= US * every
                {
                    (credit, longest_poll) = (Duration::ZERO, US * slice);
                    time += longest_poll;
                }
                let began = now;
                now += time;
                policy.note(Waited {
                    wait,
                    began,
                    ended: now,
                    was_polled,
                    longest_poll,
                    ended_in_flush: is_flushing,
                });
            }
            requests += 1;
        }
        Outcome {
            mean: (now - start).as_secs_f64() / f64::from(requests),
            polled_share: polled.as_secs_f64() / (now - start).as_secs_f64(),
        }
    }

    fn model(random: &mut fastrand::Rng, trouble: Trouble) -> Model {
        Model {
            flush: random.u32(30..450),
            think: random.u32(15..110),
            wake_up: random.u32(10..60),
            trouble,
        }
    }

    #[test]
    fn on_a_quiet_host_it_is_as_quick_as_always_polling() {
        for seed in 0..8 {
            let model = model(&mut fastrand::Rng::with_seed(seed), Trouble::None);
            let always = run(model, Spin::For(Duration::from_secs(1)), seed);
            assert!(
                run(model, Spin::Auto, seed).mean < 1.01 * always.mean,
                "{model:?}"
            );
        }
    }

    #[test]
    fn it_keeps_polling_where_that_saves_more_than_a_quota_takes() {
        for seed in 0..8 {
            let mut random = fastrand::Rng::with_seed(seed);
            // A hypervisor that stops the whole machine at the end of each period.
            let (every, slice) = (85_000, random.u32(8_000..15_000));
            let model = Model {
                flush: random.u32(50..90),
                think: random.u32(15..40),
                wake_up: random.u32(30..60),
                trouble: Trouble::Competitor { every, slice },
            };
            let always = run(model, Spin::For(Duration::from_secs(1)), seed);
            assert!(
                run(model, Spin::Auto, seed).mean < 1.03 * always.mean,
                "{model:?}"
            );
        }
    }

    #[test]
    fn it_is_never_a_twentieth_slower_than_sleeping() {
        // In the last three, a trial passes by chance.
        for seed in (0..40).chain([1126, 1895, 2743]) {
            let mut random = fastrand::Rng::with_seed(seed);
            let (every, slice) = match seed % 2 {
                0 => (random.u32(1..3000), random.u32(700..6000)),
                // A quota of less than one core.
                _ => (random.u32(10_000..90_000), random.u32(10_000..90_000)),
            };
            let troubles = [
                Trouble::Competitor { every, slice },
                Trouble::NeedsTheCore(Wait::Flush),
                Trouble::NeedsTheCore(Wait::Other),
                Trouble::SlowerFlushes(random.u32(0..400)),
            ];
            let model = model(&mut random, troubles[seed as usize / 2 % 4]);
            let never = run(model, Spin::For(Duration::ZERO), seed);
            assert!(
                run(model, Spin::Auto, seed).mean < 1.05 * never.mean,
                "{model:?}"
            );
        }
    }

    #[test]
    fn it_polls_for_no_slow_disk_and_for_a_rare_client_only_on_a_fast_one() {
        let polled_share = |flush, think| {
            let model = Model {
                flush,
                think,
                wake_up: 30,
                trouble: Trouble::None,
            };
            run(model, Spin::Auto, 1).polled_share
        };
        assert_eq!(polled_share(2000, 1000), 0.0);
        assert_eq!(polled_share(300, 10_000), 0.0);
        assert!((0.009..0.011).contains(&polled_share(100, 10_000)));
        assert!((0.2..0.25).contains(&polled_share(300, 1000)));
    }
}
