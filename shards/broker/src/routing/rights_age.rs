//! How long ago a node's copy of the catalog was last known to be whole, which bounds how long it
//! can honour a right that has been taken away.

use std::time::Duration;

/// Longer than several elections in a row. A node may take up to 2 s to notice that it is cut off,
/// so it stops after about 10 s.
const AGE_MAX: Duration = Duration::from_secs(8);
/// A process that has stood still believes old news until it has missed the other nodes' statuses.
const DOUBT_AFTER_STALL: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct RightsAge {
    /// The copy has all that its leader had then.
    whole_at: Option<Duration>,
    /// A version of the leader's that the copy lacks, and when it was heard of. By this, a copy that
    /// is always a little behind a busy catalog stays young.
    goal: Option<(u64, Duration)>,
    noted_at: Option<Duration>,
    doubted_until: Duration,
}

impl RightsAge {
    /// Takes the versions of this node's copy and, if it hears one, of the leader's.
    pub fn note(&mut self, now: Duration, own: u64, leaders: Option<u64>) {
        let before = self.noted_at.replace(now);
        if self.was_ever_whole() && before.is_some_and(|before| now > before + DOUBT_AFTER_STALL) {
            self.doubted_until = now + DOUBT_AFTER_STALL;
        }
        if now < self.doubted_until {
            return;
        }
        if let Some((_, heard_at)) = self.goal.take_if(|(version, _)| own >= *version) {
            // A node that has just started waits until it has everything.
            self.whole_at = self.whole_at.map(|_| heard_at);
        }
        match leaders {
            Some(version) if own >= version => (self.whole_at, self.goal) = (Some(now), None),
            Some(version) => _ = self.goal.get_or_insert((version, now)),
            None => {}
        }
    }

    pub fn was_ever_whole(&self) -> bool {
        self.whole_at.is_some()
    }

    pub fn is_recent(&self, now: Duration) -> bool {
        self.whole_at.is_some_and(|at| now <= at + AGE_MAX)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const STEP: Duration = Duration::from_millis(100);

    /// Whether it is recent after each step, given the two versions at that step.
    fn verdicts(steps: u32, versions: impl Fn(u64) -> (u64, Option<u64>)) -> Vec<bool> {
        let mut age = RightsAge::default();
        let step = |step: u32| {
            let (own, leaders) = versions(step.into());
            age.note(STEP * step, own, leaders);
            age.is_recent(STEP * step)
        };
        (0..steps).map(step).collect()
    }

    #[test]
    fn a_copy_ages_without_a_leader_or_behind_one_and_is_young_again_once_it_has_caught_up() {
        for unreached in [None, Some(2)] {
            let seen = verdicts(300, |step| match step {
                0 => (1, Some(1)),
                200.. => (2, Some(2)),
                _ => (1, unreached),
            });
            let expected = (0..300).map(|step| !(81..200).contains(&step));
            assert_eq!(seen, Vec::from_iter(expected));
        }
    }

    #[test]
    fn elections_and_a_short_lag_behind_a_busy_catalog_age_nothing() {
        let electing = verdicts(1000, |step| (1, (step % 50 == 0).then_some(1)));
        let trailing = verdicts(1000, |step| (step.saturating_sub(20), Some(step)));
        assert!(electing.into_iter().chain(trailing).all(|is| is));
    }

    #[test]
    fn a_recent_copy_has_all_that_the_leader_had_8_s_ago() {
        for seed in 0..200 {
            let mut random = fastrand::Rng::with_seed(seed);
            let (mut age, mut own, mut history) = (RightsAge::default(), 0, vec![0]);
            let (mut is_heard, mut is_copying) = (true, true);
            for step in 0..2000_usize {
                let leaders = history[step] + random.u64(0..2);
                history.push(leaders);
                is_heard ^= random.u8(..60) == 0;
                is_copying ^= random.u8(..60) == 0;
                if is_copying {
                    own = leaders.min(own + random.u64(0..3));
                }
                let now = STEP * step as u32;
                age.note(now, own, is_heard.then_some(leaders));
                let needed = history[(step + 1).saturating_sub(80)];
                assert!(!age.is_recent(now) || own >= needed, "seed {seed}");
            }
        }
    }

    #[test]
    fn a_short_stall_neither_renews_a_copy_nor_ages_it_out() {
        let (mut age, seconds) = (RightsAge::default(), Duration::from_secs);
        age.note(seconds(0), 1, Some(1));
        age.note(seconds(5), 1, Some(1));
        assert!(age.is_recent(seconds(7)) && !age.is_recent(seconds(9)));
    }

    #[test]
    fn what_a_process_knew_before_it_stood_still_does_not_make_it_young() {
        let (mut age, woken) = (RightsAge::default(), Duration::from_secs(60));
        age.note(Duration::ZERO, 1, Some(1));
        age.note(woken, 1, Some(1));
        assert!(age.was_ever_whole() && !age.is_recent(woken));
        age.note(woken + DOUBT_AFTER_STALL, 1, Some(1));
        assert!(age.is_recent(woken + DOUBT_AFTER_STALL));
    }
}
