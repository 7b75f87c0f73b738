//! The queues of ready tasks.
//!
//! A task of requests is ranked by how long it has been running of late, so a client that asks for
//! little never stands in line with those that ask for much. The brief ones are in lines by how often
//! they run, which take turns, so a steady client passes a crowd that has all woken at once.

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

/// Where each line of brief tasks ends, by the usual time between their runs. The last has the rest.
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

/// Each task is in at most one queue, once.
#[derive(Default)]
pub(super) struct Ready {
    /// [`Queue::Brief`] is in `lines` instead.
    queues: [VecDeque<usize>; Queue::Background as usize + 1],
    lines: [VecDeque<usize>; INTERVALS.len() + 1],
    line: usize,
    rotation: usize,
}

impl Ready {
    pub fn push(&mut self, class: Class, load: Load, task: usize) {
        match load.queue(class) {
            Queue::Brief => {
                let line = INTERVALS.partition_point(|end| *end <= load.interval);
                self.lines[line].push_back(task);
            }
            queue => self.queues[queue as usize].push_back(task),
        }
    }

    pub fn pop(&mut self, queue: Queue) -> Option<usize> {
        if queue != Queue::Brief {
            return self.queues[queue as usize].pop_front();
        }
        (0..self.lines.len()).find_map(|_| {
            self.line = (self.line + 1) % self.lines.len();
            self.lines[self.line].pop_front()
        })
    }

    pub fn has(&self, queue: Queue) -> bool {
        match queue {
            Queue::Brief => self.lines.iter().any(|line| !line.is_empty()),
            _ => !self.queues[queue as usize].is_empty(),
        }
    }

    pub fn has_any(&self) -> bool {
        self.has_foreground() || self.has(Queue::Background)
    }

    pub fn has_foreground(&self) -> bool {
        let foreground = &self.queues[..Queue::Background as usize];
        foreground
            .iter()
            .chain(&self.lines)
            .any(|queue| !queue.is_empty())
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
