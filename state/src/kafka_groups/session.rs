//! One member's session, and the step of a group in which its waiting request is answered.

use std::collections::VecDeque;
use std::time::Duration;

use super::limits::GROUP_BYTES_MAX;
use super::messages::{Action, Joined, Refusal, Synced};
use super::records::Member;

/// What one step of a group works with.
pub(super) struct Step<'a, J, S> {
    pub now: Duration,
    /// The most that the lane can let this group hold.
    pub bytes_max: usize,
    pub actions: &'a mut VecDeque<Action<J, S>>,
}

impl<J, S> Step<'_, J, S> {
    pub fn joined(&mut self, waiter: J, result: Result<Joined, Refusal>) {
        self.actions.push_back(Action::Joined(waiter, result));
    }

    pub fn synced(&mut self, waiter: S, result: Result<Synced, Refusal>) {
        self.actions.push_back(Action::Synced(waiter, result));
    }

    pub fn check_bytes(&self, bytes: usize) -> Result<(), Refusal> {
        match bytes {
            _ if bytes > GROUP_BYTES_MAX => Err(Refusal::GroupFull),
            _ if bytes > self.bytes_max => Err(Refusal::CoordinatorFull),
            _ => Ok(()),
        }
    }
}

/// A member, its session, and the request that it is waiting on.
pub(super) struct Session<J, S> {
    pub member: Member,
    /// Orders the members by when they first joined.
    pub arrival: u64,
    /// Not yet in any generation.
    pub is_new: bool,
    pub needs_sync: bool,
    pub renewed_at: Duration,
    pub join: Option<J>,
    pub sync: Option<S>,
}

impl<J, S> Session<J, S> {
    pub fn expiry(&self) -> Option<Duration> {
        let timeout = Duration::from_millis(self.member.session_timeout_ms.into());
        (self.join.is_none() && self.sync.is_none()).then(|| self.renewed_at + timeout)
    }

    pub fn refuse_waiting(&mut self, step: &mut Step<'_, J, S>, refusal: Refusal) {
        if let Some(waiter) = self.join.take() {
            step.joined(waiter, Err(refusal.clone()));
        }
        if let Some(waiter) = self.sync.take() {
            self.renewed_at = step.now;
            step.synced(waiter, Err(refusal));
        }
    }
}
