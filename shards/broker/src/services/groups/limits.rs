//! The limits on a lane's groups and commits. At one of them, and only then, groups that have been
//! empty and idle for a week are deleted, oldest first. If none has, the request is refused.

use std::cell::{Cell, RefCell};
use std::collections::BTreeSet;
use std::rc::Rc;
use std::time::Duration;

use futures_lite::future::or;
use millrace_replication::limits::{GROUPS_KEY, log_refusal};
use millrace_runtime::{Counter, Signal, pace};
use millrace_state::entry::Change;
use millrace_state::footprint::Kind;
use millrace_state::offsets::Commit;
use millrace_state::{Error, LaneState};

use super::directory::Directory;
use super::kafka::KafkaGroups;
use super::shares::GroupShares;
use crate::lane::Lane;

/// Kafka keeps an empty group's commits this long.
const IDLE_MS: u64 = 7 * 24 * 3_600_000;
/// For one request.
const DELETIONS_MAX: usize = 256;
const LISTED_MAX: usize = 1024;
/// Listing walks every commit. A lane with more rows than this has it done ahead, in the background.
const SMALL_LANE_ROWS: usize = 256;
const LIST_PERIOD: Duration = Duration::from_secs(5);

/// The groups to delete next, after when each was last used. Each is checked again in its turn.
type IdleGroups = BTreeSet<(i64, String)>;

/// Room that other wide commits cannot count on until this is dropped.
pub(super) struct Promise<'a> {
    total: &'a Cell<usize>,
    bytes: usize,
}

impl Drop for Promise<'_> {
    fn drop(&mut self) {
        self.total.set(self.total.get() - self.bytes);
    }
}

pub struct GroupLimits {
    lane: Rc<Lane>,
    kafka: Rc<KafkaGroups>,
    directory: Rc<Directory>,
    shares: GroupShares,
    idle: RefCell<IdleGroups>,
    /// Raised when `idle` has been used up.
    wants_list: Signal,
    promised_bytes: Cell<usize>,
    pub(super) refusals: Counter,
    pub(super) deletions: Counter,
}

impl GroupLimits {
    pub(super) fn new(lane: Rc<Lane>, kafka: Rc<KafkaGroups>, directory: Rc<Directory>) -> Self {
        Self {
            shares: GroupShares::new(lane.clone(), kafka.clone()),
            lane,
            kafka,
            directory,
            idle: RefCell::default(),
            wants_list: Signal::default(),
            promised_bytes: Cell::new(0),
            refusals: Counter::default(),
            deletions: Counter::default(),
        }
    }

    /// Makes room for these commits, and for their group. Call it within a step.
    pub fn make_room_for_commits(
        &self,
        user: Option<&str>,
        group: &str,
        commits: &[Commit],
    ) -> Result<(), Error> {
        let growth = self
            .lane
            .proposed_state()
            .offsets()
            .growth(group, commits)?;
        self.make_room_for_commit_bytes(group, growth)?;
        self.make_share_room(user, group, growth)?;
        match commits {
            [] => Ok(()),
            _ => self.make_group_room(user, group),
        }
    }

    /// Makes room for commits that will be stored in pieces, beside the others that are under way.
    pub(super) fn promise_commit_bytes(
        &self,
        group: &str,
        bytes: usize,
    ) -> Result<Promise<'_>, Error> {
        let total = &self.promised_bytes;
        if bytes > 0 {
            self.make_room_for_commit_bytes(group, total.get() + bytes)?;
        }
        total.set(total.get() + bytes);
        Ok(Promise { total, bytes })
    }

    /// Makes room for this many bytes of commits within what `user` may have.
    pub(super) fn make_share_room(
        &self,
        user: Option<&str>,
        group: &str,
        growth: usize,
    ) -> Result<(), Error> {
        self.make_room(group, |_| self.shares.admit_commits(user, group, growth))
    }

    /// Makes room for what a join or a sync adds to a Kafka group's members.
    pub(super) fn make_room_for_kafka_members(
        &self,
        user: Option<&str>,
        group: &str,
        growth: usize,
    ) -> Result<(), Error> {
        self.make_memory_room(group, Kind::Groups, growth)?;
        // Idle groups have no members, so deleting them would not help.
        (self.shares.admit_kafka(user, group, growth)).inspect_err(|error| self.note_refusal(error))
    }

    fn note_refusal(&self, error: &Error) {
        self.lane.context.limits.note_error(error);
        log_refusal(&self.refusals, "a group", error);
    }

    fn make_room_for_commit_bytes(&self, group: &str, growth: usize) -> Result<(), Error> {
        self.make_room(group, |proposed| proposed.offsets().check_growth(growth))?;
        self.make_memory_room(group, Kind::Commits, growth)
    }

    pub(super) fn make_room_for_wire_group(
        &self,
        user: Option<&str>,
        group: &str,
        growth: usize,
    ) -> Result<(), Error> {
        self.make_room(group, |proposed| proposed.groups().check_growth(growth))?;
        self.make_memory_room(group, Kind::Groups, growth)?;
        self.make_room(group, |_| self.shares.admit_wire(user, group, growth))
    }

    /// Makes room in the shard's memory.
    pub(super) fn make_memory_room(
        &self,
        group: &str,
        kind: Kind,
        growth: usize,
    ) -> Result<(), Error> {
        self.make_room(group, |_| match self.lane.has_room(kind, growth) {
            true => Ok(()),
            false => Err(self.lane.context.state_memory.refusal()),
        })
    }

    /// Makes room for a group that is new to this lane, within `broker.max_groups`. Call it within
    /// a step.
    pub fn make_group_room(&self, user: Option<&str>, group: &str) -> Result<(), Error> {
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
            let count = proposed.group_count() + unstored;
            match count < maximum {
                true => self.shares.admit_name(user, group, count),
                false => Err(Error::limit_exceeded(GROUPS_KEY, maximum)),
            }
        })
    }

    /// Deletes one idle group other than `group` each time that `check` meets a limit.
    fn make_room(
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
                self.note_refusal(error);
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
        let (proposed, before_ms) = (
            self.lane.proposed_state(),
            self.lane.clock.cutoff_ms(IDLE_MS),
        );
        let may_go = |group: &str| {
            group != spared
                && self.directory.live_protocol(group).is_none()
                && (proposed.group_used_ms(group)).is_some_and(|used_ms| used_ms <= before_ms)
                && (proposed.participants().pending_offsets(group, true).next()).is_none()
        };
        if is_small(&proposed) {
            let old = proposed
                .groups_used_ms()
                .filter(|(used_ms, _)| *used_ms <= before_ms);
            return old
                .filter(|(_, name)| may_go(name))
                .min()
                .map(|(_, name)| name.to_owned());
        }
        let mut idle = self.idle.borrow_mut();
        while idle.first()?.0 <= before_ms {
            let (_, name) = idle.pop_first()?;
            if idle.len() < LISTED_MAX / 2 {
                self.wants_list.raise();
            }
            if may_go(&name) {
                return Some(name);
            }
        }
        None
    }

    /// Keeps a large lane's list of its idlest groups.
    pub(super) async fn list_idle_groups(&self) {
        loop {
            or(self.wants_list.take(), self.lane.host.sleep(LIST_PERIOD)).await;
            let (state, mut idle) = (self.lane.proposed_state().clone(), IdleGroups::new());
            for (used_ms, name) in state.groups_used_ms().take_while(|_| !is_small(&state)) {
                let is_among =
                    idle.len() < LISTED_MAX || idle.last().is_some_and(|last| used_ms < last.0);
                if is_among
                    && self.lane.check_running().is_ok()
                    && self.directory.live_protocol(name).is_none()
                {
                    idle.insert((used_ms, name.to_owned()));
                    if idle.len() > LISTED_MAX {
                        idle.pop_last();
                    }
                }
                pace().await;
            }
            self.idle.replace(idle);
        }
    }
}

fn is_small(state: &LaneState) -> bool {
    state.offsets().count() + state.group_count() <= SMALL_LANE_ROWS
}
