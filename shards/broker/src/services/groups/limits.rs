//! The limits on a lane's groups and commits. At one of them, and only then, groups that have been
//! empty and idle for a week are deleted, oldest first. If none has, the request is refused.

use std::cell::RefCell;
use std::rc::Rc;
use std::time::Duration;

use millrace_replication::limits::{GROUPS_KEY, log_refusal};
use millrace_runtime::Counter;
use millrace_state::entry::Change;
use millrace_state::offsets::Commit;
use millrace_state::{Error, LaneState};

use super::directory::Directory;
use super::kafka::KafkaGroups;
use crate::lane::Lane;

/// Kafka keeps an empty group's commits this long.
const IDLE_MS: u64 = 7 * 24 * 3_600_000;
/// For one request.
const DELETIONS_MAX: usize = 256;
const LISTED_MAX: usize = 1024;
/// Listing walks every commit, so a list that had all the idle groups is reused for this long.
const LIST_LIFE: Duration = Duration::from_secs(10);

/// The groups to delete next. Each is checked again when its turn comes.
#[derive(Default)]
struct IdleGroups {
    /// The idlest is last.
    names: Vec<String>,
    listed_until: Duration,
}

pub struct GroupLimits {
    lane: Rc<Lane>,
    kafka: Rc<KafkaGroups>,
    directory: Rc<Directory>,
    idle: RefCell<IdleGroups>,
    pub(super) refusals: Counter,
    pub(super) deletions: Counter,
}

impl GroupLimits {
    pub(super) fn new(lane: Rc<Lane>, kafka: Rc<KafkaGroups>, directory: Rc<Directory>) -> Self {
        Self {
            lane,
            kafka,
            directory,
            idle: RefCell::default(),
            refusals: Counter::default(),
            deletions: Counter::default(),
        }
    }

    /// Makes room for these commits, and for their group. Call it within a step.
    pub fn make_room_for_commits(&self, group: &str, commits: &[Commit]) -> Result<(), Error> {
        self.make_room(group, |proposed| {
            proposed.offsets().check_commit(group, commits)
        })?;
        match commits {
            [] => Ok(()),
            _ => self.make_group_room(group),
        }
    }

    /// Makes room for a group that is new to this lane, within `broker.max_groups`. Call it within
    /// a step.
    pub fn make_group_room(&self, group: &str) -> Result<(), Error> {
        let (proposed, maximum) = (self.lane.proposed_state(), self.lane.options.groups_max);
        if proposed.has_group(group) {
            return Ok(());
        }
        let room = maximum.saturating_sub(proposed.group_count());
        drop(proposed);
        if self.kafka.has_members(group) {
            return Ok(());
        }
        let unstored = self.kafka.count_unstored(room);
        self.make_room(group, |proposed| {
            match proposed.group_count() + unstored < maximum {
                true => Ok(()),
                false => Err(Error::limit_exceeded(GROUPS_KEY, maximum)),
            }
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
            let checked = check(&self.lane.proposed_state());
            let Err(error @ Error::LimitExceeded { .. }) = &checked else {
                return checked;
            };
            let idlest = (deleted < DELETIONS_MAX).then(|| self.take_idlest_group(group));
            let Some(idlest) = idlest.flatten() else {
                self.lane.context.limits.note_error(error);
                log_refusal(&self.refusals, "a group", error);
                return checked;
            };
            tracing::warn!(group = ?idlest, "deleting a group that was idle for 7 days: {error}");
            self.lane
                .propose(Change::DeleteGroup { group: &idlest }, Vec::new());
            self.deletions.add(1);
            deleted += 1;
        }
    }

    fn take_idlest_group(&self, spared: &str) -> Option<String> {
        let (now, before_ms) = (self.lane.host.now(), self.lane.clock.cutoff_ms(IDLE_MS));
        let may_go = |group: &str| {
            let is_empty = group != spared && self.directory.live_protocol(group).is_none();
            let proposed = self.lane.proposed_state();
            is_empty
                && (proposed.group_used_ms(group)).is_some_and(|used_ms| used_ms <= before_ms)
                && (proposed.participants().pending_offsets(group, true).next()).is_none()
        };
        let mut idle = self.idle.borrow_mut();
        if let Some(name) = std::iter::from_fn(|| idle.names.pop()).find(|name| may_go(name)) {
            return Some(name);
        }
        if now < idle.listed_until {
            return None;
        }
        let state = self.lane.proposed_state().clone();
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
