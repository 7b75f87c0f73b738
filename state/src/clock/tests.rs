use proptest::prelude::*;

use super::*;

const MINUTE: i64 = 60_000;
const HOUR: i64 = 60 * MINUTE;
const DAY: i64 = 24 * HOUR;
const START_MS: i64 = 1_800_000_000_000;
const ERRORS: [i64; 8] = [
    -365 * DAY,
    -30 * DAY,
    -HOUR,
    -2000,
    2000,
    HOUR,
    30 * DAY,
    365 * DAY,
];

/// A leader, and the truth.
struct Node {
    clock: Clock,
    true_ms: i64,
    lane_ms: i64,
    error_ms: i64,
    peers: PeerClocks,
}

impl Node {
    /// On a lane whose stamps reach `last_ms`.
    fn start(last_ms: i64, error_ms: i64) -> Self {
        let (wall_ms, peers) = (START_MS + error_ms, PeerClocks::Agree);
        let lane_ms = wall_ms.max(last_ms + 1);
        let reading = Reading {
            lane_ms,
            wall_ms,
            peers,
        };
        Self {
            clock: Clock::begin(last_ms, reading),
            true_ms: START_MS,
            lane_ms,
            error_ms,
            peers,
        }
    }

    fn confirmed() -> Self {
        let mut node = Self::start(0, 0);
        node.run(WINDOW_MS);
        node
    }

    fn reading(&self) -> Reading {
        Reading {
            lane_ms: self.lane_ms,
            wall_ms: self.true_ms + self.error_ms,
            peers: self.peers,
        }
    }

    fn run(&mut self, mut left_ms: i64) {
        self.clock.read(self.lane_ms, self.reading());
        while let step_ms @ 1.. = left_ms.min(MINUTE) {
            (self.true_ms, self.lane_ms) = (self.true_ms + step_ms, self.lane_ms + step_ms);
            self.clock.read(self.lane_ms - step_ms, self.reading());
            left_ms -= step_ms;
        }
    }

    fn restart(&mut self, downtime_ms: i64) {
        (self.true_ms, self.lane_ms) = (self.true_ms + downtime_ms + 1, self.lane_ms + 1);
        self.clock.resume(self.lane_ms - 1, self.reading());
    }

    fn is_older(&self, stamp_ms: i64, age_ms: i64) -> bool {
        stamp_ms < self.clock.cutoff_ms(self.lane_ms, age_ms as u64)
    }

    /// How far timers are behind the true time.
    fn lag_ms(&self) -> i64 {
        self.true_ms - self.clock.firing_ms(self.reading())
    }

    /// The due time of a new timer, on a lane that has others.
    fn schedule(&mut self, delay_ms: i64) -> i64 {
        let new = NewTimers {
            delay_ms_max: delay_ms as u64,
            date_ms_max: None,
        };
        self.clock.take_timers(self.reading(), new, || true) + delay_ms
    }
}

proptest! {
    /// Each step is a clock's error, any downtime before it, and how many minutes it runs.
    #[test]
    fn nothing_seems_older_than_it_is_nor_younger_than_its_uptime(
        first_error_ms in prop::sample::select([&ERRORS[..], &[0; 8]].concat()),
        steps in prop::collection::vec(
            (
                prop::sample::select([&ERRORS[..], &[0; 8]].concat()),
                prop::option::of(prop::sample::select(vec![0, 3000, HOUR, 30 * DAY])),
                prop::sample::select(vec![0, 0, 0, 1, 1, 20, 59, 70]),
            ),
            1..120,
        ),
    ) {
        let (mut node, mut stamps, mut wrong_ms) = (Node::start(0, first_error_ms), Vec::new(), 0);
        for (error_ms, downtime_ms, minutes) in steps {
            let run_ms = minutes * MINUTE + 1000;
            wrong_ms = if error_ms != 0 && wrong_ms + run_ms < HOUR { wrong_ms + run_ms } else { 0 };
            node.error_ms = if wrong_ms > 0 { error_ms } else { 0 };
            downtime_ms.inspect(|downtime_ms| node.restart(*downtime_ms));
            stamps.push((node.lane_ms, node.true_ms));
            node.run(run_ms);
            stamps.push((node.lane_ms, node.true_ms));
            for &(stamp_ms, true_ms) in &stamps {
                prop_assert!(!node.is_older(stamp_ms, node.true_ms - true_ms));
                prop_assert!(stamp_ms == node.lane_ms || node.is_older(stamp_ms, node.lane_ms - stamp_ms - 1));
            }
            prop_assert!(node.clock.spans.len() <= SPANS_MAX && node.clock.ended.len() <= TERMS_MAX);
        }

        // Whatever came before, a right clock is believed again, and downtime then counts.
        node.error_ms = 0;
        node.run(2 * WINDOW_MS);
        prop_assert_eq!(node.lag_ms(), 0);
        let stamp_ms = node.lane_ms;
        node.restart(30 * DAY);
        node.run(WINDOW_MS);
        prop_assert!(node.is_older(stamp_ms, 30 * DAY + WINDOW_MS - 1000));
    }

    #[test]
    fn steps_of_a_confirmed_clock_move_no_timer(
        steps in prop::collection::vec((prop::sample::select(&ERRORS[..]), 0..HOUR), 1..20),
    ) {
        let mut node = Node::confirmed();
        for (error_ms, run_ms) in steps {
            node.error_ms = error_ms;
            node.run(run_ms);
            prop_assert!(node.lag_ms() >= 0);
            prop_assert_eq!(node.schedule(DAY), node.true_ms + DAY);
            node.error_ms = 0;
            node.run(1000);
            prop_assert_eq!(node.lag_ms(), 0);
        }
    }

    /// No timer is early, and one that is due before the downtime is believed is not late either.
    #[test]
    fn timers_taken_after_a_long_downtime_keep_their_delays(
        wait_ms in 0..2 * HOUR,
        delay_ms in 1..3 * HOUR,
    ) {
        let mut node = Node::confirmed();
        node.restart(DAY);
        node.run(wait_ms);
        let due_ms = node.schedule(delay_ms);
        node.run(delay_ms - 1);
        prop_assert!(node.clock.firing_ms(node.reading()) < due_ms);
        node.run(1);
        prop_assert!(node.clock.firing_ms(node.reading()) >= due_ms);
    }
}

#[test]
fn downtime_counts_on_a_node_that_never_runs_for_an_hour() {
    let mut node = Node::start(0, 0);
    let stamp_ms = node.lane_ms;
    for _ in 0..200 {
        node.run(10 * MINUTE);
        node.restart(DAY);
    }
    // Any seven runs in a row may have had a wrong clock, the first and the last among them.
    assert!(node.is_older(stamp_ms, 186 * DAY));
}

#[test]
fn a_lane_that_was_left_a_year_ahead_expires_old_and_new_stamps_on_time() {
    let (old_ms, last_ms) = (START_MS - DAY, START_MS + 365 * DAY);
    let mut node = Node::start(last_ms, 0);
    let new_ms = node.lane_ms;
    for waited_ms in [MINUTE, MINUTE + DAY] {
        node.run(START_MS + waited_ms - node.true_ms);
        for (stamp_ms, age_ms) in [(old_ms, DAY), (last_ms, 0), (new_ms, 0)] {
            assert!(node.is_older(stamp_ms, age_ms + waited_ms - 1));
            assert!(!node.is_older(stamp_ms, age_ms + waited_ms + 1));
        }
    }
}

#[test]
fn stamps_from_before_the_clock_outlast_a_wrong_first_start_and_then_count_their_downtime() {
    for error_ms in ERRORS {
        let last_ms = START_MS - DAY;
        let mut node = Node::start(last_ms, error_ms);
        node.run(HOUR - 1);
        assert!(!node.is_older(last_ms, DAY + HOUR));
        node.error_ms = 0;
        node.run(WINDOW_MS);
        let age_ms = node.true_ms - last_ms;
        assert!(node.is_older(last_ms, age_ms - 1) && !node.is_older(last_ms, age_ms));
    }
}

#[test]
fn a_clock_that_was_behind_for_days_ages_nothing_when_it_is_put_right() {
    let mut node = Node::start(0, -30 * DAY);
    let stamp_ms = node.lane_ms;
    node.run(DAY);
    node.restart(0);
    node.run(DAY);
    node.error_ms = 0;
    node.run(DAY);
    node.restart(0);
    node.run(DAY);
    assert!(!node.is_older(stamp_ms, 4 * DAY + 2));
    assert_eq!(node.lag_ms(), 0);
}

#[test]
fn a_clock_that_the_other_nodes_contradict_is_never_believed() {
    let mut node = Node::confirmed();
    let stamp_ms = node.lane_ms;
    (node.error_ms, node.peers) = (30 * DAY, PeerClocks::Ahead);
    node.restart(0);
    node.run(DAY);
    assert!(!node.is_older(stamp_ms, DAY + 1));
    assert_eq!((node.lag_ms(), node.schedule(DAY)), (0, node.true_ms + DAY));
    (node.error_ms, node.peers) = (-30 * DAY, PeerClocks::Behind);
    node.run(DAY);
    assert_eq!((node.lag_ms(), node.schedule(DAY)), (0, node.true_ms + DAY));
}

#[test]
fn timers_make_up_for_a_short_downtime_at_once_and_for_a_long_one_in_an_hour() {
    let mut node = Node::confirmed();
    node.restart(10 * MINUTE);
    assert_eq!(node.lag_ms(), 0);

    node.error_ms = 30 * DAY;
    node.restart(MINUTE);
    assert_eq!(node.lag_ms(), MINUTE);
    node.error_ms = 0;
    assert_eq!(node.schedule(1000), node.true_ms + 1000);
    node.run(0);
    assert_eq!(node.lag_ms(), 0);

    node.restart(DAY);
    node.run(HOUR);
    assert_eq!(node.lag_ms(), DAY);
    node.run(WINDOW_MS - HOUR);
    assert_eq!(node.lag_ms(), 0);
}

#[test]
fn a_lane_with_no_timers_believes_a_long_downtime_that_a_new_timers_date_bears_out() {
    let mut node = Node::confirmed();
    node.restart(DAY);
    let mut lag_after = |ahead_ms: i64, has_timers: bool| {
        let new = NewTimers {
            delay_ms_max: 0,
            date_ms_max: Some(node.true_ms + ahead_ms),
        };
        node.clock.take_timers(node.reading(), new, || has_timers);
        node.lag_ms()
    };
    assert_eq!(lag_after(1000, true), DAY);
    assert_eq!(lag_after(-HOUR, false), DAY);
    assert_eq!(lag_after(-1000, false), 0);
}

#[test]
fn a_repair_that_has_lost_the_clock_makes_no_stamp_older_than_it_is() {
    // The lane had been down for 30 days before it made this stamp.
    let stamp_ms = START_MS - 30 * DAY;
    let mut state = crate::LaneState::default();
    state.repair_time(stamp_ms, true);
    let mut node = Node::start(0, 0);
    (node.clock, node.lane_ms) = (state.clock().unwrap().clone(), state.time_ms());
    node.restart(0);
    node.run(DAY);
    assert!(node.is_older(stamp_ms, DAY) && !node.is_older(stamp_ms, DAY + 1));
    assert_eq!(node.lag_ms(), 0);
}

#[test]
fn old_stamps_from_a_leaders_own_wrong_clock_age_nothing() {
    let (old_ms, wall_ms) = (START_MS - DAY, START_MS + 30 * DAY);
    for peers in [PeerClocks::Unsure, PeerClocks::Ahead] {
        let mut node = Node::start(0, 30 * DAY);
        node.peers = peers;
        node.clock = Clock::begin(wall_ms - 1000, node.reading());
        node.run(HOUR - 1);
        assert!(!node.is_older(old_ms, DAY + HOUR));
        (node.error_ms, node.peers) = (0, PeerClocks::Agree);
        node.run(1);
        assert!(node.is_older(old_ms, DAY + HOUR - 1) && !node.is_older(old_ms, DAY + HOUR));
    }
}
