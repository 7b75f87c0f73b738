//! The requests of Wire v2 group members.
//!
//! Each request brings its shard's catalog, and first brings the group up to date with it. That
//! is how added partitions and newly matching topics get owners.

use std::rc::Rc;
use std::sync::Arc;

use millrace_replication::Answer;
use millrace_state::entry::Change;
use millrace_state::filter::Filter;
use millrace_state::groups::{Group, Subscription};
use millrace_state::offsets::{Commit, check_group_name};
use millrace_state::{Catalog, Error, GroupError, GroupProtocol, Topic};

use crate::lane::Lane;
use crate::routing::Router;

/// Who a request says that it is from.
#[derive(Clone, Debug)]
pub struct Claim {
    /// A request to a group of several topics may name none.
    pub topic: Option<String>,
    pub member: String,
    /// Checked if it is given.
    pub generation: Option<u64>,
}

/// A member's standing in its group.
#[derive(Clone, Debug)]
pub struct MemberStatus {
    pub group: Arc<Group>,
    /// Among the group's members.
    pub place: usize,
    /// Whether it was a member before the request.
    pub resumed: bool,
}

impl MemberStatus {
    pub fn member(&self) -> &str {
        &self.group.members()[self.place]
    }
}

impl Router {
    /// Creates a group, or makes one that has no members read other topics.
    pub fn register_group(self: &Rc<Self>, group: &str, subscription: Subscription) -> Answer<()> {
        self.coordinate(group, |coordinator| coordinator.register(subscription))
    }

    /// Adds a member, unless the claim has a generation or names a live member. With a `filter`,
    /// that must be the group's, or becomes it.
    pub fn join_group(
        self: &Rc<Self>,
        group: &str,
        claim: Claim,
        filter: Option<Filter>,
    ) -> Answer<MemberStatus> {
        self.coordinate(group, move |coordinator| {
            let Coordinator { lane, name, .. } = coordinator;
            let Some(filter) = &filter else {
                return coordinator.join(&claim);
            };
            lane.check_group_filter(name, filter)?;
            let member_status = coordinator.join(&claim)?;
            lane.store_group_filter(name, filter)
                .map(|()| member_status)
        })
    }

    /// Checks the claim, and counts as a heartbeat.
    pub fn sync_group(self: &Rc<Self>, group: &str, claim: Claim) -> Answer<MemberStatus> {
        self.coordinate(group, move |coordinator| coordinator.member_status(&claim))
    }

    /// Checks the claim, and gives the member's partitions to the others.
    pub fn leave_group(self: &Rc<Self>, group: &str, claim: Claim) -> Answer<()> {
        self.coordinate(group, move |coordinator| {
            let mut group = Arc::unwrap_or_clone(coordinator.member_status(&claim)?.group);
            let Coordinator { lane, name, .. } = coordinator;
            group.leave(|id| id == claim.member, lane.clock.stamp_ms());
            lane.store_group(name, group)?;
            tracing::info!(group = ?name, member = ?claim.member, "a member left");
            Ok(())
        })
    }

    /// Stores all of `commits` or none. The member must own each partition, and no offset may fall.
    pub fn commit_as_member(
        self: &Rc<Self>,
        group: &str,
        claim: Claim,
        commits: Vec<Commit>,
    ) -> Answer<()> {
        self.coordinate(group, move |coordinator| {
            let Coordinator {
                lane,
                name,
                catalog,
            } = coordinator;
            lane.check_member_commit(catalog, name, &claim, &commits)?;
            lane.commit_offsets(name, commits)
        })
    }

    fn coordinate<T: Send + 'static>(
        self: &Rc<Self>,
        group: &str,
        step: impl FnOnce(Coordinator<'_>) -> Result<T, Error> + Send + 'static,
    ) -> Answer<T> {
        let catalog = self.catalog();
        self.on_group(group, move |lane, name| {
            let catalog = &catalog;
            step(Coordinator {
                lane,
                name,
                catalog,
            })
        })
    }
}

impl Lane {
    /// Whether the member owns each partition, and no offset falls. Call it within a step.
    pub fn check_member_commit(
        &self,
        catalog: &Catalog,
        name: &str,
        claim: &Claim,
        commits: &[Commit],
    ) -> Result<(), Error> {
        let coordinator = Coordinator {
            lane: self,
            name,
            catalog,
        };
        let MemberStatus { group, place, .. } = coordinator.member_status(claim)?;
        (commits.iter()).try_for_each(|commit| group.check_owner(place, commit))?;
        self.proposed_state().offsets().check_rising(name, commits)
    }

    pub fn store_group(&self, group: &str, state: Group) -> Result<Arc<Group>, Error> {
        self.make_group_room(group)?;
        self.make_room(group, |proposed| {
            proposed.groups().check_room(group, &state)
        })?;
        let stored = Arc::new(state);
        let state = stored.clone();
        self.propose(Change::Group { group, state }, Vec::new());
        Ok(stored)
    }
}

/// One step on one group.
#[derive(Clone, Copy)]
struct Coordinator<'a> {
    lane: &'a Lane,
    name: &'a str,
    catalog: &'a Catalog,
}

impl<'a> Coordinator<'a> {
    fn register(self, subscription: Subscription) -> Result<(), Error> {
        check_group_name(self.name)?;
        self.lane.check_protocol(self.name, GroupProtocol::Wire)?;
        self.check_topics(subscription.names())?;
        let known = self.known().ok();
        let mut group = match &known {
            Some(known) => Group::clone(known),
            None => Group::new(subscription.clone(), self.lane.clock.stamp_ms()),
        };
        group.resubscribe(subscription)?;
        self.follow(&mut group);
        if known.as_deref() != Some(&group) {
            self.lane.store_group(self.name, group)?;
        }
        Ok(())
    }

    fn join(self, claim: &Claim) -> Result<MemberStatus, Error> {
        let Self { lane, name, .. } = self;
        let known = self.known().ok();
        let is_live = (known.as_ref()).is_some_and(|group| group.place(&claim.member).is_ok());
        if is_live || claim.generation.is_some() {
            return self.member_status(claim);
        }
        check_group_name(name)?;
        self.check_topics(claim.topic.as_slice())?;
        lane.check_protocol(name, GroupProtocol::Wire)?;
        let time_ms = lane.clock.stamp_ms();
        let mut group = match (known, &claim.topic) {
            (Some(known), _) => Arc::unwrap_or_clone(known),
            (None, Some(topic)) => Group::new(Subscription::Topic(topic.clone()), time_ms),
            (None, None) => return Err(GroupError::TopicRequired.into()),
        };
        match &claim.topic {
            // One that knows of a single topic would leave its share of the others unread.
            Some(topic) if group.subscription().names() != std::slice::from_ref(topic) => {
                return Err(group.subscription().mismatch(topic));
            }
            topic => group.check_topic(topic.as_deref())?,
        }
        self.follow(&mut group);
        let place = group.join(&claim.member, lane.host.random(), time_ms)?;
        let member_status = MemberStatus {
            group: lane.store_group(name, group)?,
            place,
            resumed: false,
        };
        lane.heard(name, member_status.member());
        let generation = member_status.group.generation();
        tracing::info!(group = ?name, member = ?member_status.member(), generation, "a member joined");
        Ok(member_status)
    }

    /// Checks a claim, in the order that the protocol lays down.
    fn member_status(self, claim: &Claim) -> Result<MemberStatus, Error> {
        let group = self.known()?;
        group.check_topic(claim.topic.as_deref())?;
        let place = group.place(&claim.member)?;
        // A member that is a generation behind is alive all the same.
        self.lane.heard(self.name, &claim.member);
        let group = self.refreshed(group);
        if let Some(generation) = claim.generation {
            group.check_generation(generation)?;
        }
        Ok(MemberStatus {
            group,
            place,
            resumed: true,
        })
    }

    fn known(self) -> Result<Arc<Group>, Error> {
        self.lane.proposed_state().groups().get(self.name).cloned()
    }

    /// Proposes a new assignment if the catalog calls for one.
    fn refreshed(self, known: Arc<Group>) -> Arc<Group> {
        let sequence = self.catalog.sequence();
        let is_new = {
            let mut heartbeats = self.lane.heartbeats.borrow_mut();
            heartbeats.note_catalog(self.name, sequence, known.generation())
        };
        if !is_new || !known.is_behind(&self.topics(known.subscription()), sequence) {
            return known;
        }
        let mut group = Group::clone(&known);
        self.follow(&mut group);
        (self.lane.store_group(self.name, group)).unwrap_or_else(|error| {
            tracing::warn!(group = ?self.name, %error, "new partitions are left without an owner");
            known
        })
    }

    fn follow(self, group: &mut Group) {
        let topics = self.topics(group.subscription());
        group.follow(&topics, self.catalog.sequence(), self.lane.clock.stamp_ms());
    }

    /// The topics that `subscription` covers, in the order of their names.
    fn topics(self, subscription: &Subscription) -> Vec<&'a Topic> {
        let covers = subscription.matcher();
        let candidates: Vec<&Arc<Topic>> = match subscription.names() {
            [] => (self.catalog.topics().filter(|topic| covers(&topic.name))).collect(),
            names => names
                .iter()
                .flat_map(|name| self.catalog.topic(name))
                .collect(),
        };
        let topics = candidates.into_iter().map(|topic| &**topic);
        topics.filter(|topic| !self.is_retired(topic)).collect()
    }

    fn check_topics(self, names: &[String]) -> Result<(), Error> {
        for name in names {
            if self.is_retired(self.catalog.topic(name)?) {
                return Err(Error::PartitionRetired);
            }
        }
        Ok(())
    }

    /// Whether the lane knows of a deletion that the request's catalog does not.
    fn is_retired(self, topic: &Topic) -> bool {
        let first = topic.partitions.first();
        first.is_some_and(|place| self.lane.proposed_state().offsets().is_retired(place.id))
    }
}
