//! Replies that wait for their entries to be persisted, applied or copied.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::time::Duration;

use millrace_state::Error;

use crate::responder::{Settled, Withheld};

/// How far an entry must get before a reply that rests on it is sent.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stage {
    Persisted,
    Applied,
    /// Applied, and on this many disks even if that is more than a majority.
    Copied(usize),
}

struct Reply {
    index: u64,
    copies: usize,
    since: Duration,
    result: Withheld,
}

type Queue = RefCell<VecDeque<Reply>>;

/// One queue for each [`Stage`], in log order. They hold only requests that admission has counted.
#[derive(Default)]
pub(super) struct PendingReplies {
    persisted: Queue,
    applied: Queue,
    copied: Queue,
}

impl PendingReplies {
    pub fn push(&self, stage: Stage, index: u64, since: Duration, result: Withheld) {
        let (queue, copies) = match stage {
            Stage::Persisted => (&self.persisted, 0),
            Stage::Applied | Stage::Copied(..=1) => (&self.applied, 0),
            Stage::Copied(copies) => (&self.copied, copies),
        };
        let mut queue = queue.borrow_mut();
        assert!(
            queue.back().is_none_or(|last| last.index <= index),
            "replies wait in log order"
        );
        queue.push_back(Reply {
            index,
            copies,
            since,
            result,
        });
    }

    /// Sends the replies whose entries have got far enough. `copies` counts an entry's disks, and
    /// `settled` gives its times.
    pub fn send_due(
        &self,
        (persisted, applied): (u64, u64),
        copies: impl Fn(u64) -> usize,
        settled: impl Fn(u64) -> Settled,
    ) {
        let is_copied = |it: &Reply| it.index <= applied && copies(it.index) >= it.copies;
        let outcome = |index| Ok(settled(index));
        release(&self.persisted, |it| it.index <= persisted, outcome);
        release(&self.applied, |it| it.index <= applied, outcome);
        release(&self.copied, is_copied, outcome);
    }

    /// Fails the replies that have waited since before `cutoff`.
    pub fn fail(&self, cutoff: Duration, error: &Error) {
        for queue in [&self.persisted, &self.applied, &self.copied] {
            release(queue, |it| it.since < cutoff, |_| Err(error.clone()));
        }
    }
}

fn release(
    queue: &Queue,
    is_due: impl Fn(&Reply) -> bool,
    outcome: impl Fn(u64) -> Result<Settled, Error>,
) {
    let mut queue = queue.borrow_mut();
    while let Some(reply) = queue.pop_front_if(|reply| is_due(reply)) {
        reply.result.release(outcome(reply.index));
    }
}
