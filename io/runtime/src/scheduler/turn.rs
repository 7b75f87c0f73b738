//! One turn: Raft's tasks, the requests that run briefly, and one slice of everything else. Raft's
//! run again after the requests, so that these share a flush.

use std::time::{Duration, Instant};

use super::activity;
use super::ready::Queue;
use super::tasks::{self, Origin, SLICE};
use crate::reactor::Reactor;

/// Raft's tasks may run this long in a row, and so may brief requests.
const TURN: Duration = Duration::from_micros(250);

pub(super) struct Turn {
    began: Instant,
    now: Instant,
    /// The longest poll so far, and where its task was spawned.
    longest: Option<(Duration, Origin)>,
}

impl Turn {
    pub fn begin(began: Instant) -> Self {
        activity::begin_turn(began);
        Self {
            began,
            now: began,
            longest: None,
        }
    }

    /// Returns the queue that had the slice, if one did, and the time. The slice before ended at
    /// `last_slice`.
    pub fn run(mut self, reactor: &Reactor, last_slice: &mut Instant) -> (Option<Queue>, Instant) {
        self.run_raft();
        let (end, mut sliced) = (self.now + TURN, None);
        loop {
            self.run_until(Queue::Brief, end);
            // The I/O that other tasks have just asked for is not kept waiting, for up to a turn.
            let is_due = self.longest.is_none() || self.now >= *last_slice + TURN;
            if is_due && sliced.is_none() {
                sliced = tasks::with(|tasks| tasks.ready.rotate());
                if let Some(queue) = sliced {
                    self.run_until(queue, self.now + SLICE);
                }
                *last_slice = self.now;
            }
            // A flush that has ended meanwhile makes room for these requests' own.
            reactor.ring.reap();
            self.run_raft();
            let has_more = |tasks: &mut tasks::Tasks| {
                tasks.ready.has(Queue::Raft) || tasks.ready.has(Queue::Brief)
            };
            if self.now >= end || !tasks::with(has_more) {
                break;
            }
        }
        if let Some((_, origin)) = self.longest {
            activity::end_turn(self.began, self.now, origin);
        }
        (sliced, self.now)
    }

    fn run_raft(&mut self) {
        let end = self.now + TURN;
        while self.now < end && self.run_next(Queue::Raft) {}
        tasks::with(tasks::Tasks::requeue_yielded);
    }

    fn run_until(&mut self, queue: Queue, end: Instant) {
        while self.now < end && self.run_next(queue) {}
    }

    fn run_next(&mut self, queue: Queue) -> bool {
        let Some((ended, origin)) = tasks::run_next(queue, self.now) else {
            return false;
        };
        let time = ended - std::mem::replace(&mut self.now, ended);
        if self.longest.is_none_or(|(longest, _)| time > longest) {
            self.longest = Some((time, origin));
        }
        true
    }
}
