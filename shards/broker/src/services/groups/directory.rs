//! The one namespace of a lane's groups. A name belongs to the protocol whose members use it, and to
//! none while it has no members.

use std::collections::BTreeSet;
use std::rc::Rc;
use std::sync::Arc;

use millrace_runtime::{collect_paced, pace};
use millrace_state::kafka_groups::{Description, Member, Phase};
use millrace_state::{Error, GroupError, GroupProtocol, LaneState, TopicId};

use super::kafka::KafkaGroups;
use super::view::{GroupView, MemberView};
use crate::lane::Lane;

pub struct Directory {
    lane: Rc<Lane>,
    kafka: Rc<KafkaGroups>,
}

impl Directory {
    pub(super) fn new(lane: Rc<Lane>, kafka: Rc<KafkaGroups>) -> Self {
        Self { lane, kafka }
    }

    /// The protocol whose members use this name now.
    pub fn live_protocol(&self, group: &str) -> Option<GroupProtocol> {
        if self.lane.proposed_state().groups().has_members(group) {
            return Some(GroupProtocol::Wire);
        }
        self.kafka
            .has_members(group)
            .then_some(GroupProtocol::Kafka)
    }

    /// Refuses if the group has members.
    pub fn check_empty(&self, group: &str) -> Result<(), Error> {
        match self.live_protocol(group) {
            Some(protocol) => Err(GroupError::InUse { protocol }.into()),
            None => Ok(()),
        }
    }

    /// Refuses if the group has members of a protocol other than `own`.
    pub fn check_protocol(&self, group: &str, own: GroupProtocol) -> Result<(), Error> {
        match self.live_protocol(group) {
            Some(protocol) if protocol != own => Err(GroupError::InUse { protocol }.into()),
            _ => Ok(()),
        }
    }

    /// The group's membership, unless it is known only by its commits, or not at all.
    pub fn view(&self, group: &str) -> Option<GroupView> {
        self.wire_view(group).or_else(|| self.kafka.view(group))
    }

    /// Refuses a group that is not known at all.
    pub fn check_known(&self, group: &str) -> Result<(), Error> {
        let is_stored = self.lane.proposed_state().has_group(group);
        match is_stored || self.kafka.has_members(group) {
            true => Ok(()),
            false => Err(GroupError::NotFound.into()),
        }
    }

    /// The topics that the group subscribes to, as far as the broker can tell.
    pub fn topics(&self, group: &str) -> BTreeSet<String> {
        let wire = self.lane.proposed_state().groups().get(group).cloned();
        if let Some(wire) = wire.ok().filter(|_| !self.kafka.has_members(group)) {
            return wire.sources().iter().map(|one| one.name.clone()).collect();
        }
        let kafka = self
            .kafka
            .description(group)
            .filter(Description::is_of_consumers);
        let members = kafka.iter().flat_map(|it| &it.record.members);
        let mut topics = BTreeSet::new();
        topics.extend(members.flat_map(Member::topics).flatten());
        topics.into_iter().map(str::to_owned).collect()
    }

    /// As [`Directory::view`], but refuses a group that is not known at all.
    pub fn find(&self, group: &str) -> Result<Option<GroupView>, Error> {
        let view = self.view(group);
        if view.is_none() && !self.lane.proposed_state().offsets().has_group(group) {
            return Err(GroupError::NotFound.into());
        }
        Ok(view)
    }

    /// Whether the group subscribes to the topic with this id and name, or has a commit in it.
    pub fn consumes(&self, group: &str, topic: TopicId, name: &str) -> bool {
        self.topics(group).contains(name)
            || (self.lane.proposed_state().offsets().of_group(group))
                .any(|commit| commit.topic == topic)
    }

    /// The groups of every protocol.
    pub async fn names(&self, state: &LaneState) -> BTreeSet<String> {
        let mut names = self.joined_names(state).await;
        for name in state.offsets().groups() {
            names.insert(name.to_owned());
            pace().await;
        }
        names
    }

    /// The groups that some protocol's members have used, without those known only by commits.
    pub async fn joined_names(&self, state: &LaneState) -> BTreeSet<String> {
        let kafka = self
            .kafka
            .summaries()
            .into_iter()
            .map(|(name, _)| name.to_string());
        collect_paced(kafka.chain(state.groups().names().map(str::to_owned))).await
    }

    /// The Wire v2 group of this name, unless Kafka's members use the name now.
    pub(super) fn wire_view(&self, name: &str) -> Option<GroupView> {
        if self.live_protocol(name) == Some(GroupProtocol::Kafka) {
            return None;
        }
        let proposed = self.lane.proposed_state();
        let group = proposed.groups().get(name).ok()?;
        let member = |(id, owned): (&String, Vec<(&str, u32)>)| {
            let mut assignment = Vec::with_capacity(owned.len());
            for of_topic in owned.chunk_by(|one, next| std::ptr::eq(one.0, next.0)) {
                let topic = Arc::<str>::from(of_topic[0].0);
                assignment.extend(of_topic.iter().map(|(_, number)| (topic.clone(), *number)));
            }
            MemberView {
                id: id.clone(),
                assignment,
                heartbeat_ms: None,
            }
        };
        let members = group.members().iter().zip(group.assignments());
        Some(GroupView {
            protocol: GroupProtocol::Wire,
            generation: group.generation() as i64,
            phase: if group.members().is_empty() {
                Phase::Empty
            } else {
                Phase::Stable
            },
            topics: group.sources().iter().map(|one| one.name.clone()).collect(),
            members: members.map(member).collect(),
            filter: proposed.groups().filter(name).cloned(),
            rebalanced_ms: None,
        })
    }
}
