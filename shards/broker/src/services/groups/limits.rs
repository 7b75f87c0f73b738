//! The limits on a lane's groups and commits. At one of them, and only then, groups that have been
//! empty and idle for a week are deleted, oldest first. If none has, the request is refused.

use std::time::Duration;

use millrace_replication::limits::{GROUPS_KEY, log_refusal};
use millrace_state::entry::Change;
use millrace_state::{Error, LaneState};

use crate::lane::Lane;

/// Kafka keeps an empty group's commits this long.
const IDLE_MS: u64 = 7 * 24 * 3_600_000;
/// For one request.
const DELETIONS_MAX: usize = 256;
const LISTED_MAX: usize = 1024;
/// Listing walks every commit, so a list that had all the idle groups serves this long.
const LIST_LIFE: Duration = Duration::from_secs(10);

/// The groups to delete next. Each is checked again when its turn comes.
#[derive(Default)]
pub struct IdleGroups {
    /// The idlest is last.
    names: Vec<String>,
    listed_until: Duration,
}

impl Lane {
    /// Makes room for a group that is new to this lane, within `broker.max_groups`. Call it within
    /// a step.
    pub fn make_group_room(&self, group: &str) -> Result<(), Error> {
        let (proposed, maximum) = (self.proposed_state(), self.options.groups_max);
        if proposed.offsets().has_group(group) || proposed.groups().get(group).is_ok() {
            return Ok(());
        }
        // Counting names takes a walk, which the sizes of the tables mostly spare.
        let at_most = proposed.offsets().count() + proposed.groups().names().len();
        drop(proposed);
        if at_most + self.kafka_groups_at_most() < maximum
            || self.kafka_description(group).is_some()
        {
            return Ok(());
        }
        let mut counts = (0..=self.group_names().len()).rev();
        self.make_room(group, |_| match counts.next() {
            Some(count) if count >= maximum => Err(Error::limit_exceeded(GROUPS_KEY, maximum)),
            _ => Ok(()),
        })
    }

    /// Deletes one idle group other than `group` each time that `check` meets a limit.
    pub fn make_room(
        &self,
        group: &str,
        mut check: impl FnMut(&LaneState) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let mut deleted = 0;
        loop {
            let checked = check(&self.proposed_state());
            let Err(error @ Error::LimitExceeded { .. }) = &checked else {
                return checked;
            };
            let idlest = (deleted < DELETIONS_MAX).then(|| self.take_idlest_group(group));
            let Some(idlest) = idlest.flatten() else {
                self.context.limits.note_error(error);
                log_refusal(&self.counters.refused_groups, "a group", error);
                return checked;
            };
            tracing::warn!(group = ?idlest, "deleting a group that was idle for 7 days: {error}");
            self.propose(Change::DeleteGroup { group: &idlest }, Vec::new());
            self.counters.deleted_idle_groups.add(1);
            deleted += 1;
        }
    }

    fn take_idlest_group(&self, spared: &str) -> Option<String> {
        let (now, before_ms) = (self.host.now(), self.clock.cutoff_ms(IDLE_MS));
        let may_go = |group: &str| {
            let is_empty = group != spared && self.group_holder(group).is_none();
            let proposed = self.proposed_state();
            is_empty
                && (proposed.group_used_ms(group)).is_some_and(|used_ms| used_ms <= before_ms)
                && (proposed.participants().pending_offsets(group, true).next()).is_none()
        };
        let mut idle = self.idle_groups.borrow_mut();
        if let Some(name) = std::iter::from_fn(|| idle.names.pop()).find(|name| may_go(name)) {
            return Some(name);
        }
        if now < idle.listed_until {
            return None;
        }
        let state = self.proposed_state().clone();
        let used = state.groups_used_ms().into_iter();
        let mut old = Vec::from_iter(used.filter(|(_, used_ms)| *used_ms <= before_ms));
        old.sort_by_key(|(_, used_ms)| *used_ms);
        let names = old
            .into_iter()
            .map(|(name, _)| name)
            .filter(|name| may_go(name));
        idle.names.extend(names.take(LISTED_MAX).map(str::to_owned));
        idle.names.reverse();
        if idle.names.len() < LISTED_MAX {
            idle.listed_until = now + LIST_LIFE;
        }
        idle.names.pop()
    }
}
