//! What a replica does when its disk or `store.max_size` is full.
//!
//! - A lane takes records while its leader and a majority of its voters have space.
//! - A full follower takes entries only as far as its log can spare the space, and then falls behind.
//! - A lane that refuses records must still commit the order to delete some. So then a full follower
//!   that has all that is committed takes whatever comes, which its reserve pays for.

use std::cell::Cell;
use std::time::Duration;

use millrace_io::{Backpressure, Log};

use crate::node::RaftHead;

/// How long a full leader holds records for a successor before it refuses them. It outlasts the
/// longest pause between handovers.
const SUCCESSION_MAX: Duration = Duration::from_secs(10);

/// What a replica knows of its group's space, beyond its own log's.
#[derive(Default)]
pub(super) struct GroupSpace {
    /// On a leader: some voter is full, and those with space are no majority.
    lacks_majority: Cell<bool>,
    /// On a leader: the other voters can go on without it, should it be full.
    may_be_succeeded: Cell<bool>,
    full_since: Cell<Option<Duration>>,
    /// On a follower: it had no space for the last entries that it was sent.
    has_refused: Cell<bool>,
}

/// A leader's count of its voters. The first two are of the other voters that answer.
pub(super) struct Voters {
    pub with_space: usize,
    pub full: usize,
    pub all: usize,
}

impl GroupSpace {
    /// Whether records are refused for lack of space, here or on too many other voters.
    pub fn refuses_records(&self, log: &Log) -> bool {
        self.lacks_majority.get() || (is_full(log) && !self.may_be_succeeded.get())
    }

    /// Whether records should wait for this log, or for a leader with more space.
    pub fn delays_records(&self, log: &Log) -> bool {
        match log.backpressure() {
            Backpressure::Open => false,
            Backpressure::Busy => true,
            Backpressure::Full => self.may_be_succeeded.get(),
        }
    }

    /// On a follower: whether it is falling behind for lack of space.
    pub fn refuses_entries(&self, log: &Log) -> bool {
        self.has_refused.get() && is_full(log)
    }

    /// On a follower: whether to take the entries of an append, which have `bytes` of data.
    pub fn takes_entries(&self, log: &Log, head: &RaftHead, bytes: usize) -> bool {
        let is_needed = head.is_full && head.index >= head.commit;
        let takes = is_needed || log.has_space_for_optional(bytes);
        self.has_refused.set(!takes);
        takes
    }

    /// On a leader, at each tick.
    pub fn count(&self, log: &Log, voters: Voters, now: Duration) {
        assert!(voters.with_space + voters.full <= voters.all);
        let is_full = is_full(log);
        let is_majority = |count: usize| 2 * count > voters.all;
        let since = is_full.then(|| self.full_since.get().unwrap_or(now));
        self.full_since.set(since);
        self.lacks_majority
            .set(voters.full > 0 && !is_majority(voters.with_space + usize::from(!is_full)));
        self.may_be_succeeded.set(
            is_majority(voters.with_space) && since.is_none_or(|at| now < at + SUCCESSION_MAX),
        );
    }

    pub fn stop_leading(&self) {
        self.lacks_majority.set(false);
        self.may_be_succeeded.set(false);
        self.full_since.take();
    }
}

pub(super) fn is_full(log: &Log) -> bool {
    log.backpressure() == Backpressure::Full
}
