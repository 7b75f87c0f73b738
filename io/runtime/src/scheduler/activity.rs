//! How long an executor's turns have left its reactor unserved.

use std::cell::RefCell;
use std::panic::Location;
use std::time::{Duration, Instant};

use rustix::time::{ClockId, clock_gettime};

/// A turn is a stall if it takes this much CPU time,
const STALL_CPU: Duration = Duration::from_millis(5);
/// or this long by the clock, as when the host takes the core.
const STALL_WALL: Duration = Duration::from_millis(20);
/// Reading the thread's CPU time is a system call, so a reading serves this long. A turn's CPU time
/// is overstated by at most this much, and only if the thread lost its core in that turn.
const READING_AGE_MAX: Duration = Duration::from_micros(500);
/// [`Activity::longest_turn`] covers between one and two of these.
const PERIOD: Duration = Duration::from_secs(30);

/// What an executor's tasks have done since it started.
#[derive(Clone, Copy, Debug, Default)]
pub struct Activity {
    /// Time in tasks. Polling, sleeping and the reactor's own work are not in it.
    pub busy: Duration,
    /// In CPU time, of the last 30 to 60 seconds.
    pub longest_turn: Duration,
    pub stalls: u64,
    pub last_stall: Option<Stall>,
    /// Time with no task ready, spent polling.
    pub polling: Duration,
    /// Times that polling was found not to pay, and was paused.
    pub polling_pauses: u64,
    pub sleeps: u64,
}

/// A turn that took too long.
#[derive(Clone, Copy, Debug)]
pub struct Stall {
    pub wall: Duration,
    pub cpu: Duration,
    /// Where the task that ran longest in it was spawned.
    pub task: &'static Location<'static>,
}

#[derive(Default)]
struct Meter {
    activity: Activity,
    /// When the thread's CPU time was last read, and what it was.
    reading: Option<(Instant, Duration)>,
    period_end: Option<Instant>,
    longest_of_period: Duration,
}

thread_local! {
    static METER: RefCell<Meter> = RefCell::default();
}

/// The activity of the calling thread's executor.
pub fn activity() -> Activity {
    METER.with_borrow(|meter| meter.activity)
}

pub(super) fn update(change: impl FnOnce(&mut Activity)) {
    METER.with_borrow_mut(|meter| change(&mut meter.activity));
}

fn cpu_time() -> Duration {
    Duration::try_from(clock_gettime(ClockId::ThreadCPUTime)).unwrap_or_default()
}

pub(super) fn begin_turn(now: Instant) {
    METER.with_borrow_mut(|meter| {
        if meter
            .reading
            .is_none_or(|(at, _)| now > at + READING_AGE_MAX)
        {
            meter.reading = Some((now, cpu_time()));
        }
        if meter.period_end.is_none_or(|end| now >= end) {
            meter.period_end = Some(now + PERIOD);
            meter.activity.longest_turn = std::mem::take(&mut meter.longest_of_period);
        }
    });
}

pub(super) fn end_turn(began: Instant, ended: Instant, task: &'static Location<'static>) {
    METER.with_borrow_mut(|meter| {
        let (wall, activity) = (ended - began, &mut meter.activity);
        activity.busy += wall;
        if wall <= meter.longest_of_period && wall < STALL_CPU {
            return;
        }
        let before = meter.reading.map_or(Duration::ZERO, |(_, cpu)| cpu);
        let cpu = wall.min(cpu_time().saturating_sub(before));
        meter.longest_of_period = meter.longest_of_period.max(cpu);
        activity.longest_turn = activity.longest_turn.max(cpu);
        if cpu >= STALL_CPU || wall >= STALL_WALL {
            activity.stalls += 1;
            activity.last_stall = Some(Stall { wall, cpu, task });
        }
    });
}
