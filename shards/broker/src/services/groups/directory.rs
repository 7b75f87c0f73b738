//! The one namespace of groups. A name belongs to the protocol whose members use it, and to none
//! while it has no members.

use std::collections::BTreeSet;
use std::rc::Rc;

use millrace_replication::cluster::Op;
use millrace_replication::{Answer, Responder};
use millrace_state::entry::Change;
use millrace_state::filter::Filter;
use millrace_state::{Error, GroupError, GroupProtocol, LaneId, TopicId};
use serde::{Deserialize, Serialize};

use crate::lane::Lane;
use crate::routing::{Call, Router};

/// A group's membership, in terms that fit every protocol.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct GroupView {
    pub protocol: GroupProtocol,
    pub generation: i64,
    /// Whether members wait for their assignments.
    pub rebalancing: bool,
    /// The topics that it subscribes to, as far as the broker can tell.
    pub topics: Vec<String>,
    pub members: Vec<MemberView>,
    /// Of a Wire v2 group, once it is fixed.
    pub filter: Option<Filter>,
}

/// One member of a [`GroupView`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct MemberView {
    pub id: String,
    /// Topics and partition numbers.
    pub assignment: Vec<(String, u32)>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct GroupNames;

impl Call for GroupNames {
    const OP: Op = Op(7);
    type Reply = BTreeSet<String>;

    fn serve(self, shard: &Rc<Router>, lane: LaneId, responder: Responder<Self::Reply>) {
        shard.with_leader(lane, responder, |lane, responder| {
            lane.step(responder, || Ok(lane.group_names()));
        });
    }
}

/// Holds a topic's name.
#[derive(Clone, Serialize, Deserialize)]
pub struct LiveGroupOn(String);

impl Call for LiveGroupOn {
    const OP: Op = Op(8);
    type Reply = Option<String>;

    fn serve(self, shard: &Rc<Router>, lane: LaneId, responder: Responder<Self::Reply>) {
        shard.with_leader(lane, responder, |lane, responder| {
            lane.step(responder, || Ok(lane.live_group_on(&self.0)));
        });
    }
}

impl Router {
    /// The names of all groups that have members, settings or commits.
    pub async fn list_groups(self: &Rc<Self>) -> Result<BTreeSet<String>, Error> {
        let names = self.ask_every_lane(GroupNames).await?;
        Ok(names.into_iter().flatten().collect())
    }

    /// The name of some group whose live members read `topic`.
    pub async fn live_group_on(self: &Rc<Self>, topic: &str) -> Result<Option<String>, Error> {
        let found = self.ask_every_lane(LiveGroupOn(topic.to_owned())).await?;
        Ok(found.into_iter().flatten().next())
    }

    /// Deletes a group that has no members, with its commits.
    pub fn delete_group(self: &Rc<Self>, group: &str) -> Answer<()> {
        self.on_group(group, |lane, group| {
            lane.check_idle(group)?;
            lane.known_group(group)?;
            lane.propose(Change::DeleteGroup { group }, Vec::new());
            Ok(())
        })
    }
}

impl Lane {
    /// The protocol whose members use this name now.
    pub fn group_holder(&self, group: &str) -> Option<GroupProtocol> {
        if self.proposed_state().groups().has_members(group) {
            return Some(GroupProtocol::Wire);
        }
        self.kafka_has_members(group)
            .then_some(GroupProtocol::Kafka)
    }

    /// Refuses if the group has members.
    pub fn check_idle(&self, group: &str) -> Result<(), Error> {
        match self.group_holder(group) {
            Some(protocol) => Err(GroupError::InUse { protocol }.into()),
            None => Ok(()),
        }
    }

    /// Refuses if the group has members of a protocol other than `own`.
    pub fn check_protocol(&self, group: &str, own: GroupProtocol) -> Result<(), Error> {
        match self.group_holder(group) {
            Some(protocol) if protocol != own => Err(GroupError::InUse { protocol }.into()),
            _ => Ok(()),
        }
    }

    /// The group's membership, unless it is known only by its commits, or not at all.
    pub fn group_view(&self, group: &str) -> Option<GroupView> {
        match self.group_holder(group) {
            Some(GroupProtocol::Kafka) => self.kafka_group(group),
            _ => self.wire_group(group).or_else(|| self.kafka_group(group)),
        }
    }

    /// As [`Lane::group_view`], but refuses a group that is not known at all.
    pub fn known_group(&self, group: &str) -> Result<Option<GroupView>, Error> {
        let view = self.group_view(group);
        if view.is_none() && !self.proposed_state().offsets().has_group(group) {
            return Err(GroupError::NotFound.into());
        }
        Ok(view)
    }

    /// Whether the group subscribes to the topic with this id and name, or has a commit in it.
    pub fn consumes(&self, group: &str, topic: TopicId, name: &str) -> bool {
        let view = self.group_view(group);
        view.is_some_and(|view| view.topics.iter().any(|read| read == name))
            || (self.proposed_state().offsets().of_group(group)).any(|commit| commit.topic == topic)
    }

    /// The groups of every protocol that this lane coordinates.
    pub fn group_names(&self) -> BTreeSet<String> {
        let mut names = self.joined_group_names();
        names.extend(self.proposed_state().offsets().groups().map(str::to_owned));
        names
    }

    /// The groups that some protocol's members have used, without those known only by commits.
    pub fn joined_group_names(&self) -> BTreeSet<String> {
        let mut names = BTreeSet::from_iter(self.kafka_group_names());
        names.extend(self.proposed_state().groups().names().map(str::to_owned));
        names
    }

    fn live_group_on(&self, topic: &str) -> Option<String> {
        let reads = |name: &String| {
            let view = self.group_holder(name).and_then(|_| self.group_view(name));
            view.is_some_and(|view| view.topics.iter().any(|read| read == topic))
        };
        self.joined_group_names().into_iter().find(reads)
    }

    fn wire_group(&self, group: &str) -> Option<GroupView> {
        let filter = self.proposed_state().groups().filter(group).cloned();
        let group = self.proposed_state().groups().get(group).ok()?.clone();
        let member = |(id, owned): (&String, Vec<(&str, u32)>)| MemberView {
            id: id.clone(),
            assignment: Vec::from_iter(owned.into_iter().map(|(topic, at)| (topic.into(), at))),
        };
        let members = group.members().iter().zip(group.assignments());
        Some(GroupView {
            protocol: GroupProtocol::Wire,
            generation: group.generation() as i64,
            rebalancing: false,
            topics: group.sources().iter().map(|one| one.name.clone()).collect(),
            members: members.map(member).collect(),
            filter,
        })
    }
}
