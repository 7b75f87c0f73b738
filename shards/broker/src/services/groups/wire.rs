//! The members of a lane's Wire v2 groups.
//!
//! - Each request first brings its group up to date with the catalog. That is how added partitions
//!   and newly matching topics get owners.
//! - The broker assigns the partitions, so a member's user must be allowed to read every topic of
//!   the group. Only the lane knows those topics, so it checks the right to each itself.

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use millrace_runtime::Counter;
use millrace_state::access::{Rights, Subject};
use millrace_state::entry::Change;
use millrace_state::filter::Filter;
use millrace_state::groups::{Group, Subscription};
use millrace_state::offsets::{Commit, check_group_name};
use millrace_state::{Catalog, Error, GroupError, GroupProtocol, Operation, Topic};
use serde::{Deserialize, Serialize};

use super::directory::Directory;
use super::filters::{check_filter, store_filter};
use super::heartbeats::Heartbeats;
use super::limits::GroupLimits;
use super::view::GroupView;
use crate::lane::Lane;

/// Stands in a refusal for a closed topic that the request did not name.
pub const UNNAMED_TOPIC: &str = "*";

/// A group remembers that this many users may read its topics.
const READERS_MAX: usize = 8;
const EXPIRY_PERIOD_MIN: Duration = Duration::from_millis(10);
const EXPIRY_PERIOD_MAX: Duration = Duration::from_millis(500);

/// Who a request says that it is from.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Claim {
    /// A request to a group of several topics may name none.
    pub topic: Option<String>,
    pub member: String,
    /// Checked if it is given.
    pub generation: Option<u64>,
}

/// A member's part in the current generation.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Membership {
    pub member: String,
    pub generation: u64,
    /// Topics and partition numbers.
    pub assignment: Vec<(Arc<str>, u32)>,
    /// Whether the group subscribes to a list or a pattern.
    pub is_multi_topic: bool,
    /// Whether it was a member before the request.
    pub resumed: bool,
}

/// A member whose claim has been checked.
pub(super) struct CheckedMember {
    pub group: Arc<Group>,
    /// Among the group's members.
    index: usize,
}

impl CheckedMember {
    pub fn membership(&self, resumed: bool) -> Membership {
        Membership {
            member: self.group.members()[self.index].clone(),
            generation: self.group.generation(),
            assignment: self.group.assignment(self.index),
            is_multi_topic: !matches!(self.group.subscription(), Subscription::Topic(_)),
            resumed,
        }
    }
}

pub struct WireGroups {
    lane: Rc<Lane>,
    directory: Rc<Directory>,
    limits: Rc<GroupLimits>,
    heartbeats: RefCell<Heartbeats>,
    pub(super) expired_members: Counter,
}

/// All but `run_timers` are for use within a step. A `user` is `None` while authentication is off.
impl WireGroups {
    pub(super) fn new(lane: Rc<Lane>, directory: Rc<Directory>, limits: Rc<GroupLimits>) -> Self {
        Self {
            lane,
            directory,
            limits,
            heartbeats: RefCell::default(),
            expired_members: Counter::default(),
        }
    }

    /// Whether the member owns each partition, and no offset falls.
    pub fn check_member_commit(
        &self,
        name: &str,
        claim: &Claim,
        commits: &[Commit],
    ) -> Result<(), Error> {
        let CheckedMember { group, index } = self.check_claim(name, claim)?;
        group.check_owner(index, commits)?;
        self.lane
            .proposed_state()
            .offsets()
            .check_rising(name, commits)
    }

    /// Refuses a user who may not read every topic of the group, if there is such a group. Call it
    /// before anything else, since other refusals name the group's topics.
    pub fn authorize(&self, name: &str, user: Option<&Subject>) -> Result<(), Error> {
        let Ok(group) = self.get(name).map(|group| self.refresh(name, group)) else {
            return Ok(());
        };
        let catalog = self.lane.context.catalog();
        if group.sources().len() <= 1 || group.members().is_empty() || catalog.may_lag {
            return self.authorize_sources(&group, user);
        }
        let mut heartbeats = self.heartbeats.borrow_mut();
        let (version, readers) = &mut heartbeats.checks(name).readers;
        if std::mem::replace(version, catalog.access_version()) != *version {
            readers.clear();
        }
        if !readers.iter().any(|known| known.as_ref() == user) {
            self.authorize_sources(&group, user)?;
            readers.truncate(READERS_MAX - 1);
            readers.push(user.cloned());
        }
        Ok(())
    }

    /// Creates a group, or makes one that has no members read other topics.
    pub(super) fn register(
        &self,
        name: &str,
        subscription: Subscription,
        user: Option<&Subject>,
    ) -> Result<(), Error> {
        check_group_name(name)?;
        self.directory.check_protocol(name, GroupProtocol::Wire)?;
        self.check_topics(subscription.names())?;
        let known = self.get(name).ok();
        let mut group = match &known {
            Some(known) => Group::clone(known),
            None => Group::new(subscription.clone(), self.lane.clock.stamp_ms()),
        };
        group.resubscribe(subscription)?;
        self.follow_catalog(&mut group);
        self.authorize_sources(&group, user)?;
        if known.as_deref() != Some(&group) {
            self.store_for(user, name, group)?;
        }
        Ok(())
    }

    /// Adds a member, unless the claim has a generation or names a live member. A `filter` must be
    /// the group's, or becomes it.
    pub(super) fn join(
        &self,
        name: &str,
        claim: &Claim,
        filter: Option<&Filter>,
        user: Option<&Subject>,
    ) -> Result<Membership, Error> {
        filter.map_or(Ok(()), |filter| check_filter(&self.lane, name, filter))?;
        let is_live = self
            .get(name)
            .is_ok_and(|group| group.member_index(&claim.member).is_ok());
        let resumes = is_live || claim.generation.is_some();
        let member = match resumes {
            true => self.check_claim(name, claim)?,
            false => self.add_member(name, claim, user)?,
        };
        filter.map_or(Ok(()), |filter| {
            store_filter(
                &self.lane,
                &self.limits,
                user.map(|user| &*user.name),
                name,
                filter,
            )
        })?;
        Ok(member.membership(resumes))
    }

    fn add_member(
        &self,
        name: &str,
        claim: &Claim,
        user: Option<&Subject>,
    ) -> Result<CheckedMember, Error> {
        check_group_name(name)?;
        self.check_topics(claim.topic.as_slice())?;
        self.directory.check_protocol(name, GroupProtocol::Wire)?;
        let time_ms = self.lane.clock.stamp_ms();
        let mut group = match (self.get(name).ok(), &claim.topic) {
            (Some(known), _) => Arc::unwrap_or_clone(known),
            (None, Some(topic)) => Group::new(Subscription::Topic(topic.clone()), time_ms),
            (None, None) => return Err(GroupError::TopicRequired.into()),
        };
        match &claim.topic {
            // A member that knows of a single topic would leave its share of the others unread.
            Some(topic) if group.subscription().names() != std::slice::from_ref(topic) => {
                return Err(group.subscription().mismatch(topic));
            }
            topic => group.check_topic(topic.as_deref())?,
        }
        // For a group with members, `authorize` has done both.
        if group.members().is_empty() {
            self.follow_catalog(&mut group);
            self.authorize_sources(&group, user)?;
            self.heartbeats.borrow_mut().remove(name);
        }
        let index = group.join(&claim.member, self.lane.host.random(), time_ms)?;
        let group = self.store_for(user, name, group)?;
        let (member, generation) = (&group.members()[index], group.generation());
        self.record_heartbeat(name, member);
        tracing::info!(group = ?name, ?member, generation, "a member joined");
        Ok(CheckedMember { group, index })
    }

    /// Gives the member's partitions to the others.
    pub(super) fn leave(&self, name: &str, claim: &Claim) -> Result<(), Error> {
        let mut group = Arc::unwrap_or_clone(self.check_claim(name, claim)?.group);
        group.leave(|id| id == claim.member, self.lane.clock.stamp_ms());
        self.store(name, group)?;
        tracing::info!(group = ?name, member = ?claim.member, "a member left");
        Ok(())
    }

    /// Checks a claim, in the order that the protocol lays down. It counts as a heartbeat.
    pub(super) fn check_claim(&self, name: &str, claim: &Claim) -> Result<CheckedMember, Error> {
        let group = self.get(name)?;
        group.check_topic(claim.topic.as_deref())?;
        let index = group.member_index(&claim.member)?;
        // A member that is a generation behind is still alive.
        self.record_heartbeat(name, &claim.member);
        let group = self.refresh(name, group);
        if let Some(generation) = claim.generation {
            group.check_generation(generation)?;
        }
        Ok(CheckedMember { group, index })
    }

    /// Fills in the times of a Wire v2 group's last rebalance and heartbeats.
    pub(super) fn add_times(&self, name: &str, view: &mut GroupView) {
        let (GroupProtocol::Wire, Ok(group)) = (view.protocol, self.get(name)) else {
            return;
        };
        let (now, wall_ms) = (self.lane.host.now(), self.lane.host.wall_ms());
        view.rebalanced_ms = Some(self.lane.clock.wall_ms_of(group.rebalanced_ms()));
        for member in &mut view.members {
            let last = self.heartbeats.borrow().last(name, &member.id);
            let age = now.saturating_sub(last.unwrap_or(now));
            member.heartbeat_ms = Some(wall_ms - age.as_millis() as i64);
        }
    }

    /// Gives every member a fresh timeout.
    pub(super) fn reset(&self) {
        self.heartbeats.take();
    }

    /// Removes the members whose heartbeats have stopped.
    pub(super) async fn run_timers(&self) {
        let (host, timeout) = (&self.lane.host, self.lane.options.group_session_timeout);
        let period = (timeout / 8).clamp(EXPIRY_PERIOD_MIN, EXPIRY_PERIOD_MAX);
        loop {
            let due = host.now() + period;
            host.sleep(period).await;
            // Heartbeats cannot arrive while the broker is starting or stalled.
            let was_serving = self.lane.context.catalog().lanes().next().is_some()
                && host.now().saturating_sub(due) < (timeout / 2).max(EXPIRY_PERIOD_MAX);
            match was_serving && self.lane.check_running().is_ok() {
                true => drop(self.expire_members(timeout).await),
                false => self.reset(),
            }
        }
    }

    async fn expire_members(&self, timeout: Duration) -> Result<(), Error> {
        let (now, term) = (self.lane.host.now(), self.lane.replica.term());
        let groups = self.lane.proposed_state().groups().clone();
        for (name, _) in groups.live() {
            self.lane.pace_in(term).await?;
            let Ok(group) = self.get(name) else {
                continue;
            };
            let expired = (self.heartbeats.borrow_mut()).expired(name, &group, now, timeout);
            if expired.is_empty() {
                continue;
            }
            let mut group = Group::clone(&group);
            group.leave(|id| expired.contains(id), self.lane.clock.stamp_ms());
            if self.store(name, group).is_ok() {
                self.expired_members.add(expired.len() as u64);
                tracing::info!(group = ?name, members = ?expired, "members timed out");
            }
        }
        let mut next = self.heartbeats.borrow().after("");
        while let Some(name) = next {
            if !self.lane.proposed_state().groups().has_members(&name) {
                self.heartbeats.borrow_mut().remove(&name);
            }
            self.lane.pace_in(term).await?;
            next = self.heartbeats.borrow().after(&name);
        }
        Ok(())
    }

    fn record_heartbeat(&self, name: &str, member: &str) {
        (self.heartbeats.borrow_mut()).record(name, member, self.lane.host.now());
    }

    fn get(&self, name: &str) -> Result<Arc<Group>, Error> {
        self.lane.proposed_state().groups().get(name).cloned()
    }

    fn store(&self, group: &str, state: Group) -> Result<Arc<Group>, Error> {
        self.store_for(None, group, state)
    }

    /// What it adds counts against `user`.
    fn store_for(
        &self,
        user: Option<&Subject>,
        group: &str,
        state: Group,
    ) -> Result<Arc<Group>, Error> {
        let user = user.map(|user| &*user.name);
        self.limits.make_group_room(user, group)?;
        let growth = self.lane.proposed_state().groups().growth(group, &state);
        self.limits.make_room_for_wire_group(user, group, growth)?;
        let stored = Arc::new(state);
        let protocol = self.lane.context.catalog().cluster().protocol();
        let difference = self
            .get(group)
            .ok()
            .and_then(|old| stored.change_from(&old));
        if difference.is_none() {
            self.heartbeats.borrow_mut().checks(group).readers.1.clear();
        }
        let change = difference.map(|change| Change::GroupMembers { group, change });
        let change = change.filter(|change| change.protocol() <= protocol);
        let whole = || Change::Group {
            group,
            state: stored.clone(),
        };
        self.lane.propose(change.unwrap_or_else(whole), Vec::new());
        Ok(stored)
    }

    fn authorize_sources(&self, group: &Group, user: Option<&Subject>) -> Result<(), Error> {
        let (catalog, operation) = (self.lane.context.catalog(), Operation::Read);
        let rights = Rights::new(catalog.acls(), user);
        for source in group.sources() {
            match catalog.topic(&source.name) {
                Ok(topic) if !rights.may(&catalog, topic, operation) => {
                    let topic = UNNAMED_TOPIC.into();
                    return Err(Error::Denied { topic, operation });
                }
                Err(error @ Error::NotReady) => return Err(error),
                _ => {}
            }
        }
        Ok(())
    }

    /// Brings the group up to date with the catalog. That is proposed if it moves members' partitions.
    fn refresh(&self, name: &str, known: Arc<Group>) -> Arc<Group> {
        let catalog = self.lane.context.catalog();
        let (sequence, is_empty) = (catalog.sequence(), known.members().is_empty());
        if !is_empty && !self.note_catalog(name, &known, &catalog) {
            return known;
        }
        let topics = self.topics(&catalog, known.subscription());
        if !known.is_behind(&topics, sequence) {
            return known;
        }
        let mut group = Group::clone(&known);
        group.follow(&topics, sequence, self.lane.clock.stamp_ms());
        if is_empty {
            return Arc::new(group);
        }

        self.store(name, group).unwrap_or_else(|error| {
            self.heartbeats.borrow_mut().checks(name).is_behind = true;
            tracing::warn!(group = ?name, %error, "new partitions are left without an owner");
            known
        })
    }

    /// Whether any of the group's topics may have changed since the last call.
    fn note_catalog(&self, name: &str, group: &Group, catalog: &Catalog) -> bool {
        let mut heartbeats = self.heartbeats.borrow_mut();
        let checks = heartbeats.checks(name);
        let before = checks.sequence.replace(catalog.sequence());
        if before == checks.sequence {
            return false;
        }
        let before = before.filter(|_| !std::mem::take(&mut checks.is_behind));
        let changed = before.and_then(|sequence| catalog.changed_since(sequence));
        changed.is_none_or(|mut names| names.any(group.subscription().matcher()))
    }

    fn follow_catalog(&self, group: &mut Group) {
        let catalog = self.lane.context.catalog();
        let subscription = group.subscription().clone();
        let topics = self.topics(&catalog, &subscription);
        group.follow(&topics, catalog.sequence(), self.lane.clock.stamp_ms());
    }

    /// The topics that `subscription` covers, in the order of their names.
    fn topics<'a>(&self, catalog: &'a Catalog, subscription: &'a Subscription) -> Vec<&'a Topic> {
        let covers = subscription.matcher();
        let candidates: Vec<&Arc<Topic>> = match subscription.names() {
            [] => (catalog.topics_with_prefix(subscription.prefix()))
                .filter(|topic| covers(&topic.name))
                .collect(),
            names => names.iter().flat_map(|name| catalog.topic(name)).collect(),
        };
        let topics = candidates.into_iter().map(|topic| &**topic);
        topics.filter(|topic| !self.is_retired(topic)).collect()
    }

    fn check_topics(&self, names: &[String]) -> Result<(), Error> {
        let catalog = self.lane.context.catalog();
        for name in names {
            if self.is_retired(catalog.topic(name)?) {
                return Err(Error::PartitionRetired);
            }
        }
        Ok(())
    }

    /// Whether the lane knows of a deletion that the catalog does not show yet.
    fn is_retired(&self, topic: &Topic) -> bool {
        let first = topic.partitions.first();
        first.is_some_and(|place| self.lane.proposed_state().offsets().is_retired(place.id))
    }
}
