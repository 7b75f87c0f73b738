//! Listing and describing groups. Consumer groups and queue groups of one name are shown together.

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;
use std::sync::Arc;

use millrace_model::acl::{AclOperation, ResourceType};
use millrace_model::queue::QueueDescription;
use millrace_runtime::{collect_paced, join_all, pace};
use millrace_state::groups::Subscription;
use millrace_state::kafka_groups::{Description, Member, Record};
use millrace_state::{Error, GroupError, LaneId};

use super::coordinator::send;
use super::error::GroupAdminError;
use crate::api::access::{Access, Names, Need};
use crate::api::handles::{Describe, TopicHandle};
use crate::api::request::{Request, retain_paced};
use crate::api::scope::Scope;
use crate::routing::Routing;
use crate::services::clients;
use crate::services::groups as service;
use crate::services::groups::{
    DescribedGroup, GroupSummary, GroupView, Position, UNNAMED_TOPIC, group_names,
    measured_positions, wait_for_stable_offsets,
};
use crate::services::search::groups_of;

/// A group in a list, and a partition in a group's description, each with its encoding.
const GROUP_BYTES: usize = 192;
const POSITION_BYTES: usize = 320;

/// As in Kafka, whoever may describe the cluster is shown every group's name.
fn is_listed(scope: &Scope, group: &str) -> bool {
    let (rights, operation) = (scope.rights(), AclOperation::Describe);
    rights.on_cluster().has(operation) || rights.on(ResourceType::Group, group).has(operation)
}

/// Lists the names of all the cluster's groups that the caller may describe.
pub struct ListGroups;

impl Request for ListGroups {
    const ACCESS: Access = Access::needs(&[Need::some_group(AclOperation::Describe)]);
    type Reply = BTreeSet<String>;
    type Error = Error;

    fn cost(&self, scope: &Scope) -> usize {
        scope.router.options.groups_max * GROUP_BYTES
    }

    async fn run(self, scope: &Rc<Scope>) -> Result<Self::Reply, Error> {
        let (consumers, catalog) = (group_names(&scope.router).await?, scope.router.catalog());
        let queues = catalog.queue_groups().iter().map(|it| it.name.clone());
        let connected = clients::group_names(&scope.router, None).await?;
        let connected = connected.iter().map(|name| name.to_string());
        let mut names = BTreeSet::new();
        for name in consumers.into_iter().chain(queues).chain(connected) {
            names.extend(Some(name).filter(|name| is_listed(scope, name)));
            pace().await;
        }
        Ok(names)
    }
}

/// Lists the groups that read a topic, or have read it, and that the caller may describe.
pub struct ListTopicGroups<'a> {
    pub topic: &'a TopicHandle<Describe>,
}

impl ListTopicGroups<'_> {
    const GROUPS_MAX: usize = 100;
}

impl Request for ListTopicGroups<'_> {
    const ACCESS: Access = Access::needs(&[Need::some_topic(AclOperation::Describe)]);
    type Reply = Vec<String>;
    type Error = Error;

    async fn run(self, scope: &Rc<Scope>) -> Result<Self::Reply, Error> {
        let mut names = groups_of(&scope.router, self.topic).await?;
        let connected = clients::group_names(&scope.router, Some(&self.topic.name)).await?;
        names.extend((connected.iter().take(Self::GROUPS_MAX)).map(|name| name.to_string()));
        let mut names = Vec::from_iter(names);
        retain_paced(&mut names, |name| is_listed(scope, name)).await;
        names.truncate(Self::GROUPS_MAX);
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
    const ACCESS: Access = Access::LOGIN;
    type Reply = CoordinatedGroups;
    type Error = Error;

    fn cost(&self, scope: &Scope) -> usize {
        scope.router.options.groups_max * GROUP_BYTES
    }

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
            pace().await;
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
                        pace().await;
                    }
                    listed.groups.append(&mut collect_paced(groups).await);
                }
                Err(Error::NotLeader { .. }) if is_led_elsewhere => {}
                Err(error) => listed.error = Some(error),
            }
        }
        retain_paced(&mut listed.groups, |(name, _)| is_listed(scope, name)).await;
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
    const ACCESS: Access = Access::needs(&[Need::group(AclOperation::Describe)]);
    type Reply = GroupStatus;
    type Error = Error;

    fn names(&self) -> Names<'_> {
        Names::group(self.group)
    }

    async fn run(self, scope: &Rc<Scope>) -> Result<Self::Reply, Error> {
        let mut view = find(scope, self.group, false).await?.view;
        hide_closed_topics(scope, &mut view).await;
        let partition_count = subscribed_partitions(scope, view.as_ref()).await;
        Ok(GroupStatus {
            partition_count,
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
    /// The ids of the members that divide the partitions among themselves, as RocketMQ's do.
    pub clients: Vec<Arc<str>>,
}

/// Gives a group's members, positions and queues.
pub struct DescribeGroup<'a> {
    pub group: &'a str,
    /// Whether to wait first for transactions that are about to move its offsets.
    pub waits_for_stable: bool,
}

impl Request for DescribeGroup<'_> {
    const ACCESS: Access = Access::needs(&[Need::group(AclOperation::Describe)]);
    type Reply = GroupDetails;
    type Error = GroupAdminError;

    fn names(&self) -> Names<'_> {
        Names::group(self.group)
    }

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
        let clients = clients::member_ids(&scope.router, self.group).await?;
        if consumers.is_none() && clients.is_empty() && !has_queue_group(scope, self.group) {
            return Err(Error::from(GroupError::NotFound).into());
        }
        Ok(GroupDetails {
            queues,
            clients,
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

/// Only the group's lane knows its size. So this reserves for one that reads every partition, and
/// gives the rest back.
async fn find(scope: &Scope, group: &str, with_commits: bool) -> Result<DescribedGroup, Error> {
    scope
        .reserve_cost(scope.router.catalog().partition_count() * POSITION_BYTES)
        .await;
    let call = service::DescribeGroup {
        group: group.to_owned(),
        with_commits,
    };
    let found = send(scope, group, call)
        .await
        .inspect_err(|_| scope.lower_cost(0))?;
    let subscribed = subscribed_partitions(scope, found.view.as_ref()).await;
    scope.lower_cost((subscribed + found.commits.len()) * POSITION_BYTES);
    Ok(found)
}

async fn subscribed_partitions(scope: &Scope, view: Option<&GroupView>) -> usize {
    let (catalog, mut count) = (scope.router.catalog(), 0);
    for name in view.iter().flat_map(|view| &view.topics) {
        count += catalog
            .topic(name)
            .map_or(0, |topic| topic.partitions.len());
        pace().await;
    }
    count
}

async fn describe_consumers(scope: &Scope, group: &str) -> Result<GroupDetails, Error> {
    let DescribedGroup { mut view, commits } = find(scope, group, true).await?;
    let mut positions = measured_positions(&scope.router, view.as_ref(), &commits).await;
    retain_paced(&mut positions, |position| {
        scope.may_describe(&position.topic)
    })
    .await;
    hide_closed_topics(scope, &mut view).await;
    Ok(GroupDetails {
        view,
        positions,
        ..GroupDetails::default()
    })
}

async fn describe_queues(scope: &Scope, group: &str) -> Result<Vec<QueueDescription>, Error> {
    let mut queues = scope.services().queues.admin.describe(group).await?;
    retain_paced(&mut queues, |queue| is_visible(scope, &queue.topic)).await;
    for queue in &mut queues {
        pace().await;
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
    const ACCESS: Access = Access::needs(&[Need::group(AclOperation::Describe)]);
    type Reply = Option<Description>;
    type Error = Error;

    fn names(&self) -> Names<'_> {
        Names::group(self.group)
    }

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
        if is_of_consumers && names_closed_topic(scope, members).await {
            for member in members {
                member.retain_topics(protocol, |topic| is_visible(scope, topic));
                pace().await;
            }
        }
        Ok(Some(description))
    }
}

async fn names_closed_topic(scope: &Scope, members: &[Member]) -> bool {
    for member in members {
        let assigned = member
            .partitions()
            .into_iter()
            .flatten()
            .map(|(topic, _)| topic);
        for topic in member.topics().into_iter().flatten().chain(assigned) {
            if !is_visible(scope, topic) {
                return true;
            }
            pace().await;
        }
    }
    false
}

async fn hide_closed_topics(scope: &Scope, view: &mut Option<GroupView>) {
    let Some(view) = view else { return };
    retain_paced(&mut view.topics, |topic| is_visible(scope, topic)).await;
    for member in &mut view.members {
        retain_paced(&mut member.assignment, |(topic, _)| {
            is_visible(scope, topic)
        })
        .await;
    }
}

/// Whether the caller may see this name. A member may subscribe to a topic that does not exist.
pub(in crate::api) fn is_visible(scope: &Scope, name: &str) -> bool {
    match scope.router.catalog().topic(name) {
        Ok(topic) => scope.may_describe(topic),
        Err(Error::TopicNotFound { .. }) => {
            scope.may_on(ResourceType::Topic, name, AclOperation::Describe)
        }
        Err(_) => scope.rights().is_administrator(),
    }
}

/// A refusal for the wrong topic names the group's subscription. This withholds it, unless the caller
/// may describe all that it covers.
pub(in crate::api) async fn hide_subscription(scope: &Scope, mut error: Error) -> Error {
    if let Error::Group(GroupError::TopicNotAssigned { expected, .. }) = &mut error {
        let catalog = scope.router.catalog();
        let covers_closed_topic = match expected.contains(['*', '?']) {
            true => {
                let pattern = Subscription::Pattern(expected.clone());
                let covers = pattern.matcher();
                let mut covers_closed = false;
                for topic in catalog.topics() {
                    covers_closed |= !scope.may_describe(topic) && covers(&topic.name);
                    pace().await;
                }
                covers_closed
            }
            false => expected.split(',').any(|name| !is_visible(scope, name)),
        };
        if covers_closed_topic {
            *expected = UNNAMED_TOPIC.into();
        }
    }
    error
}
