//! What a replica does when its disk or `store.max_size` is full.
//!
//! - A lane takes records while its leader and a majority of its voters have room.
//! - A full follower takes entries only as far as its log can spare the space, and then falls behind.
//! - A lane that refuses records must still commit the order to delete some. So then a full follower
//!   that has all that is committed takes whatever comes, which its reserve pays for.

use std::cell::Cell;
use std::time::Duration;

use millrace_io::Backpressure;

use super::machine::Size;
use super::{Machine, Replica};
use crate::cluster::RaftHead;

/// How long a full leader holds records for a successor before it refuses them. It outlasts the
/// longest pause between handovers.
const SUCCESSION_MAX: Duration = Duration::from_secs(10);

/// What its own log does not say.
#[derive(Default)]
pub(super) struct GroupRoom {
    /// On a leader: some voter is full, and those with room are no majority.
    lacks_majority: Cell<bool>,
    /// On a leader: the other voters can go on without it, should it be full.
    may_be_succeeded: Cell<bool>,
    full_since: Cell<Option<Duration>>,
    /// On a follower: it had no room for the last entries that it was sent.
    has_refused: Cell<bool>,
}

/// A leader's count of its voters. The first two are of the other voters that answer.
pub(super) struct Voters {
    pub with_room: usize,
    pub full: usize,
    pub all: usize,
}

impl GroupRoom {
    pub fn stop_leading(&self) {
        self.lacks_majority.set(false);
        self.may_be_succeeded.set(false);
        self.full_since.take();
    }
}

impl<M: Machine> Replica<M> {
    /// Whether this node has no room for the lane's records.
    pub fn is_out_of_space(&self) -> bool {
        self.log.room() == Backpressure::Full
    }

    /// Whether records are refused for lack of space, here or on too many other voters.
    pub fn is_full(&self) -> bool {
        self.room.lacks_majority.get()
            || (self.is_out_of_space() && !self.room.may_be_succeeded.get())
    }

    /// Whether records should wait for this log, or for a leader with more room.
    pub(super) fn waits_for_room(&self) -> bool {
        match self.log.room() {
            Backpressure::Open => false,
            Backpressure::Busy => true,
            Backpressure::Full => self.room.may_be_succeeded.get(),
        }
    }

    /// Whether it is falling behind for lack of space.
    pub fn is_starved(&self) -> bool {
        self.room.has_refused.get() && self.is_out_of_space() && !self.is_leader()
    }

    /// How much its applied state keeps alive.
    pub fn size(&self) -> Size {
        self.state().size()
    }

    /// On a follower: whether to take the entries of an append, which have `bytes` of data.
    pub(super) fn takes_entries(&self, head: &RaftHead, bytes: usize) -> bool {
        let is_needed = head.is_full && head.index >= head.commit;
        let takes = is_needed || self.log.can_spare(bytes);
        self.room.has_refused.set(!takes);
        takes
    }

    /// On a leader, at each tick.
    pub(super) fn count_room(&self, voters: Voters) {
        let (room, now, is_full) = (&self.room, self.ticked.get(), self.is_out_of_space());
        let is_majority = |count: usize| 2 * count > voters.all;
        let since = is_full.then(|| room.full_since.get().unwrap_or(now));
        room.full_since.set(since);
        room.lacks_majority
            .set(voters.full > 0 && !is_majority(voters.with_room + usize::from(!is_full)));
        room.may_be_succeeded
            .set(is_majority(voters.with_room) && since.is_none_or(|at| now < at + SUCCESSION_MAX));
    }
}
