//! The queues of ready tasks.
//!
//! A task of requests is ranked by how long it has been running of late, so a client that asks for
//! little never stands in line with those that ask for much. Within a queue, tasks stand in lines by
//! how often they run. The lines take turns, so a steady client passes a crowd.

use std::collections::VecDeque;
use std::time::Duration;

use crate::host::Class;

/// A task counts as having run no longer in one poll, as the host may have taken the core.
const CHARGE_MAX: Duration = Duration::from_micros(250);
const BRIEF_MAX: Duration = Duration::from_micros(200);
const SHORT_MAX: Duration = Duration::from_micros(800);
const MEDIUM_MAX: Duration = Duration::from_micros(6400);
/// From here a task is back among the brief ones after some twenty brief runs.
const LOAD_MAX: Duration = Duration::from_millis(50);

/// Where each line ends, by the usual time between their runs. The last has the rest.
const INTERVALS: [Duration; 3] = [
    Duration::from_millis(10),
    Duration::from_millis(40),
    Duration::from_millis(160),
];
const INTERVAL_MAX: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Queue {
    Raft,
    Brief,
    Short,
    Medium,
    Long,
    Background,
}

/// The order in which the queues after [`Queue::Brief`] get slices. An empty one is skipped.
const ROTATION: [Queue; 8] = {
    use Queue::{Background, Long, Medium, Short};
    [Short, Medium, Short, Long, Short, Medium, Short, Background]
};

/// How a task has run of late.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Load {
    /// A quarter is forgotten each time that it waits.
    time: Duration,
    /// A moving average of the time from one run to the next.
    interval: Duration,
}

impl Load {
    /// Of a task that has yet to show how often it runs, such as a new connection's.
    pub const UNKNOWN: Self = Self {
        time: Duration::ZERO,
        interval: Duration::from_millis(300),
    };

    pub fn add(&mut self, time: Duration) {
        self.time = (self.time + time.min(CHARGE_MAX)).min(LOAD_MAX);
    }

    /// The task used a whole slice, and has more to do.
    pub fn note_spent_slice(&mut self) {
        self.time = self.time.max(BRIEF_MAX);
    }

    pub fn note_interval(&mut self, interval: Duration) {
        self.interval = self.interval - self.interval / 8 + interval.min(INTERVAL_MAX) / 8;
    }

    pub fn note_wait(&mut self) {
        self.time -= self.time / 4;
    }

    pub fn queue(self, class: Class) -> Queue {
        match class {
            Class::Raft => Queue::Raft,
            Class::Background => Queue::Background,
            Class::Request if self.time < BRIEF_MAX => Queue::Brief,
            Class::Request if self.time < SHORT_MAX => Queue::Short,
            Class::Request if self.time < MEDIUM_MAX => Queue::Medium,
            Class::Request => Queue::Long,
        }
    }
}

/// The lines of one queue.
#[derive(Default)]
struct Lines {
    lines: [VecDeque<usize>; INTERVALS.len() + 1],
    last: usize,
    tasks: usize,
}

/// Each task is in at most one queue, once.
#[derive(Default)]
pub(super) struct Ready {
    queues: [Lines; Queue::Background as usize + 1],
    rotation: usize,
}

impl Ready {
    pub fn push(&mut self, class: Class, load: Load, task: usize) {
        let queue = &mut self.queues[load.queue(class) as usize];
        let line = match class {
            Class::Request => INTERVALS.partition_point(|end| *end <= load.interval),
            Class::Raft | Class::Background => 0,
        };
        queue.lines[line].push_back(task);
        queue.tasks += 1;
    }

    pub fn pop(&mut self, queue: Queue) -> Option<usize> {
        let queue = &mut self.queues[queue as usize];
        queue.tasks = queue.tasks.checked_sub(1)?;
        (0..queue.lines.len()).find_map(|_| {
            queue.last = (queue.last + 1) % queue.lines.len();
            queue.lines[queue.last].pop_front()
        })
    }

    pub fn has(&self, queue: Queue) -> bool {
        self.queues[queue as usize].tasks > 0
    }

    pub fn has_any(&self) -> bool {
        self.has_foreground() || self.has(Queue::Background)
    }

    pub fn has_foreground(&self) -> bool {
        let foreground = &self.queues[..Queue::Background as usize];
        foreground.iter().any(|queue| queue.tasks > 0)
    }

    /// The queue whose slice is next.
    pub fn rotate(&mut self) -> Option<Queue> {
        (0..ROTATION.len()).find_map(|_| {
            let queue = ROTATION[self.rotation];
            self.rotation = (self.rotation + 1) % ROTATION.len();
            self.has(queue).then_some(queue)
        })
    }
}
