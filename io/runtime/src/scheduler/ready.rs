//! The queues of ready tasks.
//!
//! A task of requests is ranked by how long it has been running of late, so a client that asks for
//! little never stands in line with those that ask for much.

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

/// How long a task has run of late. A quarter is forgotten each time that it waits.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Load(Duration);

impl Load {
    pub fn add(&mut self, time: Duration) {
        self.0 = (self.0 + time.min(CHARGE_MAX)).min(LOAD_MAX);
    }

    /// The task used a whole slice, and has more to do.
    pub fn note_spent_slice(&mut self) {
        self.0 = self.0.max(BRIEF_MAX);
    }

    pub fn note_wait(&mut self) {
        self.0 -= self.0 / 4;
    }

    pub fn queue(self, class: Class) -> Queue {
        match class {
            Class::Raft => Queue::Raft,
            Class::Background => Queue::Background,
            Class::Request if self.0 < BRIEF_MAX => Queue::Brief,
            Class::Request if self.0 < SHORT_MAX => Queue::Short,
            Class::Request if self.0 < MEDIUM_MAX => Queue::Medium,
            Class::Request => Queue::Long,
        }
    }
}

/// Each task is in at most one queue, once.
#[derive(Default)]
pub(super) struct Ready {
    queues: [VecDeque<usize>; Queue::Background as usize + 1],
    rotation: usize,
}

impl Ready {
    pub fn push(&mut self, queue: Queue, task: usize) {
        self.queues[queue as usize].push_back(task);
    }

    pub fn pop(&mut self, queue: Queue) -> Option<usize> {
        self.queues[queue as usize].pop_front()
    }

    pub fn has(&self, queue: Queue) -> bool {
        !self.queues[queue as usize].is_empty()
    }

    pub fn has_any(&self) -> bool {
        self.has_foreground() || self.has(Queue::Background)
    }

    pub fn has_foreground(&self) -> bool {
        let foreground = &self.queues[..Queue::Background as usize];
        foreground.iter().any(|queue| !queue.is_empty())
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
