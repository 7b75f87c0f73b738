//! Listing and describing groups. Consumer groups and queue groups of one name are shown together.

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;
use std::sync::Arc;

use millrace_model::Permission;
use millrace_model::queue::QueueDescription;
use millrace_runtime::join_all;
use millrace_state::groups::Subscription;
use millrace_state::kafka_groups::{Description, Member, Record};
use millrace_state::{Error, GroupError, LaneId};

use super::coordinator::send;
use super::error::GroupAdminError;
use crate::api::access::Access;
use crate::api::request::Request;
use crate::api::scope::Scope;
use crate::routing::Routing;
use crate::services::groups as service;
use crate::services::groups::{
    DescribedGroup, GroupSummary, GroupView, Position, UNNAMED_TOPIC, group_names,
    measured_positions, wait_for_stable_offsets,
};

/// Lists the names of all the cluster's groups.
pub struct ListGroups;

impl Request for ListGroups {
    const ACCESS: Access = Access::needs(&[Permission::Group]);
    type Reply = BTreeSet<String>;
    type Error = Error;

    async fn run(self, scope: &Rc<Scope>) -> Result<Self::Reply, Error> {
        let mut names = group_names(&scope.router).await?;
        let catalog = scope.router.catalog();
        names.extend(catalog.queue_groups().iter().map(|it| it.name.clone()));
        Ok(names)
    }
}

#[derive(Default)]
pub struct CoordinatedGroups {
    pub groups: Vec<(Arc<str>, GroupSummary)>,
    /// Why some may be missing.
    pub error: Option<Error>,
}

/// Lists the groups whose names hash to a lane that this node leads. Kafka's clients ask every
/// broker and join the lists, so each name must be in one.
pub struct ListCoordinatedGroups;

impl Request for ListCoordinatedGroups {
    const ACCESS: Access = Access::needs(&[Permission::Group]);
    type Reply = CoordinatedGroups;
    type Error = Error;

    async fn run(self, scope: &Rc<Scope>) -> Result<Self::Reply, Error> {
        let (router, mut listed) = (&scope.router, CoordinatedGroups::default());
        let (catalog, status) = (router.catalog(), router.cluster_status());
        if catalog.lanes().next().is_none() {
            listed.error = Some(Error::not_leader(LaneId::UNKNOWN));
        }
        let mut queue_groups: BTreeMap<LaneId, Vec<&str>> = BTreeMap::new();
        for group in catalog.queue_groups().iter() {
            queue_groups
                .entry(catalog.coordinator(&group.name))
                .or_default()
                .push(&group.name);
        }
        let ask = |lane| router.send(lane, service::SummarizeGroups, Routing::Redirect);
        for (lane, reply) in catalog
            .lanes()
            .zip(join_all(catalog.lanes().map(ask)).await)
        {
            let is_led_elsewhere = status
                .leader(lane)
                .is_some_and(|node| node != router.context.node);
            match reply {
                Ok(mut groups) => {
                    for name in queue_groups.remove(&lane).unwrap_or_default() {
                        groups.entry(name.into()).or_default();
                    }
                    listed.groups.extend(groups);
                }
                Err(Error::NotLeader { .. }) if is_led_elsewhere => {}
                Err(error) => listed.error = Some(error),
            }
        }
        Ok(listed)
    }
}

pub struct GroupStatus {
    /// `None` if the group is known only by its commits.
    pub view: Option<GroupView>,
    /// Of the topics in `view`.
    pub partition_count: usize,
}

/// Gives a consumer group's members, and asks no other lane.
pub struct GetGroupStatus<'a> {
    pub group: &'a str,
}

impl Request for GetGroupStatus<'_> {
    const ACCESS: Access = Access::needs(&[Permission::Group]);
    type Reply = GroupStatus;
    type Error = Error;

    async fn run(self, scope: &Rc<Scope>) -> Result<Self::Reply, Error> {
        let call = service::DescribeGroup {
            group: self.group.to_owned(),
            with_commits: false,
        };
        let mut view = send(scope, self.group, call).await?.view;
        view.iter_mut()
            .for_each(|view| hide_closed_topics(scope, view));
        let catalog = scope.router.catalog();
        let names = view.iter().flat_map(|view| &view.topics);
        let topics = names.flat_map(|name| catalog.topic(name));
        Ok(GroupStatus {
            partition_count: topics.map(|topic| topic.partitions.len()).sum(),
            view,
        })
    }
}

#[derive(Default)]
pub struct GroupDetails {
    /// `None` if no consumer has ever joined or registered the group.
    pub view: Option<GroupView>,
    pub positions: Vec<Position>,
    pub queues: Vec<QueueDescription>,
}

/// Gives a group's members, positions and queues.
pub struct DescribeGroup<'a> {
    pub group: &'a str,
    /// Whether to wait first for transactions that are about to move its offsets.
    pub waits_for_stable: bool,
}

impl Request for DescribeGroup<'_> {
    const ACCESS: Access = Access::needs(&[Permission::Group]);
    type Reply = GroupDetails;
    type Error = GroupAdminError;

    async fn run(self, scope: &Rc<Scope>) -> Result<Self::Reply, GroupAdminError> {
        if self.waits_for_stable {
            wait_for_stable_offsets(&scope.router, self.group, None, scope.routing).await?;
        }
        let consumers = match describe_consumers(scope, self.group).await {
            Err(Error::Group(GroupError::NotFound)) => None,
            found => Some(found?),
        };
        let queues = describe_queues(scope, self.group)
            .await
            .map_err(GroupAdminError::Queues)?;
        if consumers.is_none() && !has_queue_group(scope, self.group) {
            return Err(Error::from(GroupError::NotFound).into());
        }
        Ok(GroupDetails {
            queues,
            ..consumers.unwrap_or_default()
        })
    }
}

/// The reply to a change that has been made. An error would have the client make it again, so what
/// cannot be described now is left out.
pub(super) async fn describe_after_change(scope: &Scope, group: &str) -> GroupDetails {
    let consumers = describe_consumers(scope, group).await.unwrap_or_default();
    let queues = describe_queues(scope, group).await.unwrap_or_default();
    GroupDetails {
        queues,
        ..consumers
    }
}

async fn describe_consumers(scope: &Scope, group: &str) -> Result<GroupDetails, Error> {
    let call = service::DescribeGroup {
        group: group.to_owned(),
        with_commits: true,
    };
    let DescribedGroup { mut view, commits } = send(scope, group, call).await?;
    let mut positions = measured_positions(&scope.router, view.as_ref(), &commits).await;
    positions.retain(|position| scope.may_describe(&position.topic));
    view.iter_mut()
        .for_each(|view| hide_closed_topics(scope, view));
    Ok(GroupDetails {
        view,
        positions,
        queues: Vec::new(),
    })
}

async fn describe_queues(scope: &Scope, group: &str) -> Result<Vec<QueueDescription>, Error> {
    let mut queues = scope.services().queues.admin.describe(group).await?;
    queues.retain(|queue| is_visible(scope, &queue.topic));
    for queue in &mut queues {
        if !is_visible(scope, &queue.dead_letter_topic) {
            queue.dead_letter_topic = "*".into();
        }
    }
    Ok(queues)
}

fn has_queue_group(scope: &Scope, name: &str) -> bool {
    scope
        .router
        .catalog()
        .queue_groups()
        .named(name)
        .next()
        .is_some()
}

/// Describes a group of any kind in Kafka's terms, if it exists. Each member has only the metadata
/// of the group's protocol.
pub struct DescribeKafkaGroup<'a> {
    pub group: &'a str,
}

impl Request for DescribeKafkaGroup<'_> {
    const ACCESS: Access = Access::needs(&[Permission::Group]);
    type Reply = Option<Description>;
    type Error = Error;

    async fn run(self, scope: &Rc<Scope>) -> Result<Self::Reply, Error> {
        let group = self.group.to_owned();
        let Some(mut description) =
            send(scope, self.group, service::DescribeAsKafka { group }).await?
        else {
            return Ok(has_queue_group(scope, self.group).then(Description::default));
        };
        let is_of_consumers = description.is_of_consumers();
        let Record {
            members, protocol, ..
        } = &mut description.record;
        for member in members.iter_mut() {
            let chosen = member.protocols.iter().filter(|it| it.name == *protocol);
            member.protocols = chosen.cloned().collect();
        }
        // One member's user data may name the topics of another, so all are rewritten or none.
        if is_of_consumers
            && members
                .iter()
                .any(|member| names_closed_topic(scope, member))
        {
            for member in members {
                member.retain_topics(protocol, |topic| is_visible(scope, topic));
            }
        }
        Ok(Some(description))
    }
}

fn names_closed_topic(scope: &Scope, member: &Member) -> bool {
    let assigned = member
        .partitions()
        .into_iter()
        .flatten()
        .map(|(topic, _)| topic);
    let subscribed = member.topics().into_iter().flatten();
    subscribed
        .chain(assigned)
        .any(|topic| !is_visible(scope, topic))
}

fn hide_closed_topics(scope: &Scope, view: &mut GroupView) {
    view.topics.retain(|topic| is_visible(scope, topic));
    for member in &mut view.members {
        member
            .assignment
            .retain(|(topic, _)| is_visible(scope, topic));
    }
}

/// Whether the caller may see this name. A member may subscribe to a topic that does not exist.
fn is_visible(scope: &Scope, name: &str) -> bool {
    match scope.router.catalog().topic(name) {
        Ok(topic) => scope.may_describe(topic),
        Err(Error::TopicNotFound { .. }) => scope.has(Permission::TopicUse),
        Err(_) => scope.has(Permission::Admin),
    }
}

/// A refusal for the wrong topic names the group's subscription. This withholds it, unless the caller
/// may describe all that it covers.
pub(in crate::api) fn hide_subscription(scope: &Scope, mut error: Error) -> Error {
    if let Error::Group(GroupError::TopicNotAssigned { expected, .. }) = &mut error {
        let catalog = scope.router.catalog();
        let covers_closed_topic = match expected.contains(['*', '?']) {
            true => {
                let pattern = Subscription::Pattern(expected.clone());
                let covers = pattern.matcher();
                catalog
                    .topics()
                    .any(|topic| covers(&topic.name) && !scope.may_describe(topic))
            }
            false => expected.split(',').any(|name| !is_visible(scope, name)),
        };
        if covers_closed_topic {
            *expected = UNNAMED_TOPIC.into();
        }
    }
    error
}
