//! Committing, reading and deleting a group's offsets.

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;

use millrace_model::Offset;
use millrace_model::acl::AclOperation;
use millrace_runtime::pace;
use millrace_state::kafka_groups::Caller;
use millrace_state::offsets::{Commit, Committed, METADATA_BYTES_MAX};
use millrace_state::{Error, GroupError, PartitionId};

use super::coordinator::{send, send_as_reader, send_without_redirect};
use super::error::MemberError;
use crate::api::access::{Access, Names, Need};
use crate::api::handles::{Describe, Read, TopicHandle};
use crate::api::request::Request;
use crate::api::scope::Scope;
use crate::routing::Routing;
use crate::services::groups as service;
use crate::services::groups::{Claim, wait_for_stable_offsets};

/// A commit on its way to a client.
const OFFSET_BYTES: usize = 256;

/// What to commit in one partition.
#[derive(Clone, Copy, Debug)]
pub struct NewOffset<'a> {
    pub partition: i64,
    /// The next offset to read. `None` deletes the commit.
    pub offset: Option<Offset>,
    /// Negative if there is none.
    pub leader_epoch: i32,
    pub metadata: &'a str,
}

/// Offsets to commit, in topics that the caller may read.
#[derive(Default)]
pub struct NewOffsets {
    pub(in crate::api) commits: Vec<Commit>,
    pub(in crate::api) cleared: Vec<PartitionId>,
}

impl NewOffsets {
    /// Returns the partition's id.
    pub fn add(
        &mut self,
        topic: &TopicHandle<Read>,
        new: NewOffset<'_>,
    ) -> Result<PartitionId, Error> {
        let commit = Commit::new(topic, new.partition, new.offset.unwrap_or_default())?;
        if new.metadata.len() > METADATA_BYTES_MAX {
            return Err(GroupError::MetadataTooLarge.into());
        }
        let id = commit.partition;
        match new.offset {
            Some(_) => self.commits.push(Commit {
                leader_epoch: new.leader_epoch.max(-1),
                metadata: new.metadata.into(),
                ..commit
            }),
            None => self.cleared.push(id),
        }
        Ok(id)
    }
}

/// Stores all of the offsets or none. Over 10,000 are checked together and stored in pieces, so a
/// rebalance or a failure meanwhile may leave some stored.
pub struct CommitOffsets<'a> {
    pub group: &'a str,
    pub committer: Committer<'a>,
    pub offsets: NewOffsets,
}

impl Request for CommitOffsets<'_> {
    const ACCESS: Access = Access::needs(&[
        Need::group(AclOperation::Read),
        Need::some_topic(AclOperation::Read),
    ]);
    type Reply = ();
    type Error = MemberError;

    fn names(&self) -> Names<'_> {
        Names::group(self.group)
    }

    async fn run(self, scope: &Rc<Scope>) -> Result<Self::Reply, MemberError> {
        let (committer, topic) = match self.committer {
            Committer::Wire(claim) => (
                service::Committer::Wire(claim.clone()),
                claim.topic.as_deref(),
            ),
            Committer::Kafka(caller) => (service::Committer::Kafka(caller), None),
        };
        let NewOffsets { commits, cleared } = self.offsets;
        let call = service::CommitOffsets {
            group: self.group.to_owned(),
            committer,
            user: scope.subject()?,
            commits,
            cleared,
        };
        Ok(send_as_reader(scope, self.group, topic, call).await??)
    }
}

/// Who commits, which decides the rules.
pub enum Committer<'a> {
    /// A Wire v2 member. It must own each partition, and no offset may fall.
    Wire(&'a Claim),
    /// A Kafka member, or with no generation any client of a group that has no members.
    Kafka(Caller),
}

/// What a read of offsets does about open transactions that may be about to move them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PendingOffsets {
    Ignore,
    /// Reports those partitions as [`FetchedOffset::Unstable`].
    Report,
    /// Waits a few seconds for the transactions that no longer depend on their member.
    Wait,
}

#[derive(Clone, Debug)]
pub enum FetchedOffset {
    Committed(Committed),
    /// An open transaction holds an offset for it. Ask again.
    Unstable,
}

pub struct FetchedOffsets {
    /// By topic, each with its partition's number. A partition with no commit is left out. One that is
    /// unstable may be listed twice, and then that comes last.
    pub offsets: BTreeMap<String, Vec<(u32, FetchedOffset)>>,
    /// Whether this node's catalog may lack a topic or partition that has a commit. Ask again if so.
    pub may_be_incomplete: bool,
}

/// Reads a group's commits.
pub struct FetchOffsets<'a> {
    pub group: &'a str,
    /// Topics and partition numbers. One that does not exist has no commit. `None` is all that
    /// the caller may describe.
    pub partitions: Option<Vec<(&'a TopicHandle<Describe>, i64)>>,
    pub pending: PendingOffsets,
}

impl Request for FetchOffsets<'_> {
    const ACCESS: Access = Access::needs(&[Need::group(AclOperation::Describe)]);
    type Reply = FetchedOffsets;
    type Error = Error;

    fn names(&self) -> Names<'_> {
        Names::group(self.group)
    }

    fn cost(&self, scope: &Scope) -> usize {
        let all = || scope.router.catalog().partition_count();
        (self.partitions.as_ref()).map_or_else(all, Vec::len) * OFFSET_BYTES
    }

    async fn run(self, scope: &Rc<Scope>) -> Result<Self::Reply, Error> {
        let Self {
            group,
            partitions,
            pending,
        } = self;
        let (catalog, mut is_any_unknown) = (scope.router.catalog(), false);
        let (is_named, mut ids) = (partitions.is_some(), BTreeSet::new());
        for (topic, number) in partitions.into_iter().flatten() {
            match topic.partition(number) {
                Ok(place) => _ = ids.insert(place.id),
                Err(_) => is_any_unknown = true,
            }
            pace().await;
        }
        let partitions = is_named.then_some(ids);
        if pending == PendingOffsets::Wait {
            let only = (partitions.as_ref())
                .filter(|ids| ids.len() == 1)
                .and_then(|ids| ids.first().copied());
            wait_for_stable_offsets(&scope.router, group, only, scope.routing).await?;
        }
        let call = service::FetchOffsets {
            group: group.to_owned(),
            partitions,
            with_pending: pending == PendingOffsets::Report,
        };
        // librdkafka stops reading a partition if the request for its commit is redirected. Wire v2
        // waits, which it can do only at the coordinator.
        let is_kafka_consumer =
            is_named && pending != PendingOffsets::Wait && scope.routing == Routing::Redirect;
        let found = match is_kafka_consumer {
            true => send_without_redirect(scope, group, call).await?,
            false => send(scope, group, call).await?,
        };

        let committed = (found.committed.into_iter())
            .map(|it| (it.topic, it.number, FetchedOffset::Committed(it)));
        let unstable =
            (found.pending.into_iter()).map(|it| (it.topic, it.number, FetchedOffset::Unstable));
        let mut offsets: BTreeMap<String, Vec<_>> = BTreeMap::new();
        for (topic, number, offset) in committed.chain(unstable) {
            pace().await;
            match catalog.topic_by_id(topic) {
                Some(topic) if scope.may_describe(topic) => {
                    let of_topic = offsets.entry(topic.name.clone());
                    of_topic
                        .or_insert_with(|| Vec::with_capacity(1))
                        .push((number, offset));
                }
                Some(_) => {}
                None => is_any_unknown = true,
            }
        }
        Ok(FetchedOffsets {
            offsets,
            may_be_incomplete: is_any_unknown && catalog.may_lag,
        })
    }
}

/// Deletes commits. It gives the topics whose commits stay, because a member may be reading them.
pub struct DeleteOffsets<'a> {
    pub group: &'a str,
    /// Topics and partition numbers. One that does not exist has no commit.
    pub partitions: Vec<(&'a TopicHandle<Describe>, i64)>,
}

impl Request for DeleteOffsets<'_> {
    const ACCESS: Access = Access::needs(&[Need::group(AclOperation::Delete)]);
    type Reply = BTreeSet<String>;
    type Error = Error;

    fn names(&self) -> Names<'_> {
        Names::group(self.group)
    }

    async fn run(self, scope: &Rc<Scope>) -> Result<Self::Reply, Error> {
        let mut by_topic: BTreeMap<String, Vec<PartitionId>> = BTreeMap::new();
        for (topic, number) in self.partitions {
            pace().await;
            let id = topic.partition(number).map(|place| place.id);
            by_topic.entry(topic.name.clone()).or_default().extend(id);
            pace().await;
        }
        let (group, count) = (self.group.to_owned(), by_topic.len());
        let call = service::DeleteOffsets { group, by_topic };
        let deleted = send(scope, self.group, call).await;
        let detail = format_args!("topics={count}");
        scope.audit_change("group.delete-offsets", self.group, detail, &deleted);
        deleted
    }
}
