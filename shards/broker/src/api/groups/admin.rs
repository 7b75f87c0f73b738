//! What operators do to groups. A consumer group and the queue groups of its name are reset and
//! deleted together.

use std::rc::Rc;

use millrace_model::Offset;
use millrace_model::acl::AclOperation;
use millrace_runtime::pace;
use millrace_state::filter::Filter;
use millrace_state::offsets::{Commit, RESET_MARK_PROTOCOL};
use millrace_state::{Error, GroupError, GroupProtocol, Placement};

use super::coordinator::send;
use super::describe::{GroupDetails, describe_after_change};
use super::error::GroupAdminError;
use crate::api::access::{Access, Names, Need};
use crate::api::handles::{Describe, TopicHandle};
use crate::api::request::Request;
use crate::api::scope::Scope;
use crate::routing::Routing;
use crate::services::clients;
use crate::services::groups as service;
use crate::services::records::{FindByTime, extents};

/// A commit, from the search for its offset to its entry.
const COMMIT_BYTES: usize = 256;

/// Where a reset puts a group in each partition.
#[derive(Clone, Copy, Debug)]
pub enum ResetTo {
    Earliest,
    Latest,
    Offset(Offset),
    /// The first record at or after this time, or else the end.
    Time(i64),
}

/// Moves a group in one topic, unless it has members of Wire v2 or Kafka. RocketMQ's consumers follow it.
pub struct ResetGroup<'a> {
    pub group: &'a str,
    pub topic: &'a TopicHandle<Describe>,
    /// `None` is all.
    pub partition: Option<i64>,
    pub to: ResetTo,
}

impl Request for ResetGroup<'_> {
    const ACCESS: Access = Access::needs(&[Need::group(AclOperation::Delete)]);
    type Reply = GroupDetails;
    type Error = GroupAdminError;

    fn names(&self) -> Names<'_> {
        Names::group(self.group)
    }

    fn cost(&self, _: &Scope) -> usize {
        self.partition.map_or(self.topic.partitions.len(), |_| 1) * COMMIT_BYTES
    }

    async fn run(self, scope: &Rc<Scope>) -> Result<Self::Reply, GroupAdminError> {
        let group = self.group;
        ResetGroupOffsets(self).run(scope).await?;
        Ok(describe_after_change(scope, group).await)
    }
}

/// As [`ResetGroup`], but the reply is the number of each partition with its new offset.
pub struct ResetGroupOffsets<'a>(pub ResetGroup<'a>);

impl Request for ResetGroupOffsets<'_> {
    const ACCESS: Access = ResetGroup::ACCESS;
    type Reply = Vec<(u32, Offset)>;
    type Error = GroupAdminError;

    fn names(&self) -> Names<'_> {
        self.0.names()
    }

    fn cost(&self, scope: &Scope) -> usize {
        self.0.cost(scope)
    }

    async fn run(self, scope: &Rc<Scope>) -> Result<Self::Reply, GroupAdminError> {
        let ResetGroup {
            group,
            topic,
            partition,
            to,
        } = self.0;
        let numbers = match partition {
            Some(number) => vec![number],
            None => (0..topic.partitions.len() as i64).collect(),
        };
        let places = numbers.iter().map(|&number| topic.partition(number));
        let places: Vec<Placement> = places.collect::<Result<_, _>>()?;
        let queues = &scope.services().queues.admin;
        let queue_group = queues.find_resettable(topic.id, group).await?;
        let extents = extents(&scope.router, &places, Routing::Forward).await;
        let mut commits = Vec::new();
        for (partition, extent) in numbers.into_iter().zip(extents) {
            pace().await;
            let extent = extent?;
            let offset = match to {
                ResetTo::Earliest => extent.start,
                ResetTo::Latest => extent.end,
                ResetTo::Offset(offset) => offset,
                ResetTo::Time(time_ms) => {
                    let place = topic.partition(partition)?;
                    let call = FindByTime {
                        partition: place.id,
                        timestamp_ms: Some(time_ms),
                    };
                    let found = scope.router.ask(place.lane, call).await?;
                    found.map_or(extent.end, |found| found.offset.min(extent.end))
                }
            };
            if !(extent.start..=extent.end).contains(&offset) {
                let error = extent.out_of_range(offset);
                return Err(GroupAdminError::OffsetOutOfRange { partition, error });
            }
            commits.push(Commit::new(topic, partition, offset)?);
        }
        if scope.router.catalog().cluster().protocol() >= RESET_MARK_PROTOCOL {
            commits.iter_mut().for_each(Commit::mark_as_reset);
        }
        let moved = Vec::from_iter(commits.iter().map(|commit| (commit.number, commit.offset)));
        let offsets = moved.iter().map(|(_, offset)| *offset);
        let call = service::ResetOffsets {
            group: group.to_owned(),
            topic: topic.id,
            topic_name: topic.name.clone(),
            commits,
            // A queue group's reset creates no consumer group, and spares one on other topics.
            only_if_consumed: queue_group.is_some(),
            user: scope.principal().name,
        };
        let mut reset = send(scope, group, call).await;
        if let (Ok(()), Some(id)) = (&reset, queue_group) {
            reset = queues.reset(id, places.into_iter().zip(offsets)).await;
        }
        let detail = format_args!("topic={} to={to:?}", topic.name);
        scope.audit_change("group.reset", group, detail, &reset);
        reset?;
        tracing::info!(
            ?group,
            topic = topic.name,
            ?to,
            "a group's offsets were reset"
        );
        Ok(moved)
    }
}

/// Replaces the filter of a Wire v2 group that has no members.
pub struct SetGroupFilter<'a> {
    pub group: &'a str,
    pub filter: Filter,
}

impl Request for SetGroupFilter<'_> {
    const ACCESS: Access = Access::needs(&[Need::group(AclOperation::AlterConfigs)]);
    type Reply = GroupDetails;
    type Error = Error;

    fn names(&self) -> Names<'_> {
        Names::group(self.group)
    }

    async fn run(self, scope: &Rc<Scope>) -> Result<Self::Reply, Error> {
        let Self { group, filter } = self;
        scope.check_filter(Some(&filter))?;
        let call = service::SetFilter {
            group: group.to_owned(),
            filter: filter.clone(),
            user: scope.principal().name,
        };
        let set = send(scope, group, call).await;
        scope.audit_change("group.filter", group, &filter, &set);
        set?;
        tracing::info!(?group, filter = ?filter.to_string(), "a group's filter was set");
        Ok(describe_after_change(scope, group).await)
    }
}

/// Deletes a group that has no members, with its commits and its queues.
pub struct DeleteGroup<'a> {
    pub group: &'a str,
}

impl Request for DeleteGroup<'_> {
    const ACCESS: Access = Access::needs(&[Need::group(AclOperation::Delete)]);
    type Reply = ();
    type Error = GroupAdminError;

    fn names(&self) -> Names<'_> {
        Names::group(self.group)
    }

    async fn run(self, scope: &Rc<Scope>) -> Result<Self::Reply, GroupAdminError> {
        if !(clients::member_ids(&scope.router, self.group).await?).is_empty() {
            let protocol = GroupProtocol::RocketMq;
            return Err(Error::from(GroupError::InUse { protocol }).into());
        }
        let group = self.group.to_owned();
        let deleted = send(scope, self.group, service::DeleteGroup { group }).await;
        scope.audit_change("group.delete", self.group, "consumers", &deleted);
        let had_consumers = match deleted {
            Err(Error::Group(GroupError::NotFound)) => false,
            deleted => deleted.map(|()| true)?,
        };
        let had_queues = scope.services().queues.admin.delete(self.group).await;
        if had_queues != Ok(false) {
            scope.audit_change("group.delete", self.group, "queues", &had_queues);
        }
        match had_queues.map_err(GroupAdminError::Queues)? || had_consumers {
            true => Ok(()),
            false => Err(Error::from(GroupError::NotFound).into()),
        }
    }
}
