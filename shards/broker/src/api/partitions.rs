//! Requests about partitions that carry no records: their offsets, epochs, sizes and producers.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::rc::Rc;

use millrace_model::Offset;
use millrace_model::acl::{AclOperation, ResourceType};
use millrace_runtime::pace;
use millrace_state::partitions::Extent;
use millrace_state::settings::CleanupPolicy;
use millrace_state::{Error, LaneId, Operation, Placement};

use super::access::{Access, Need};
use super::handles::{Describe, Read, TopicHandle};
use super::request::Request;
use super::scope::Scope;
use crate::lane::{Isolation, leader_epoch};
use crate::routing::Routing;
use crate::services::records::{
    Authority, FindByTime, FindEpochEnd, TrimBefore, extents, extents_in_term,
};
use crate::services::transactions::{ListProducers, ProducerInfo};

/// What a request holds for each partition that it asks about, and for each producer that it lists.
const PARTITION_BYTES: usize = 192;
const PRODUCER_BYTES: usize = 160;
/// So many producers are listed with no reservation.
const PRODUCERS_FEW: usize = 64;

/// A partition of a topic that the caller may describe.
#[derive(Clone, Copy, Debug)]
pub struct PartitionHandle(Placement);

impl PartitionHandle {
    pub fn new(topic: &TopicHandle<Describe>, partition: i64) -> Result<Self, Error> {
        topic.partition(partition).map(Self)
    }

    pub fn place(self) -> Placement {
        self.0
    }
}

/// A partition as its leader has it.
struct Located {
    place: Placement,
    extent: Extent,
    leader_epoch: i32,
}

/// Asks each lane once, and gives the results in the order of `places`.
async fn locate(
    scope: &Scope,
    places: &[Placement],
    authority: Authority,
) -> impl Iterator<Item = Result<Located, Error>> {
    let protocol = scope.router.context.protocol.get();
    let found = extents_in_term(&scope.router, places, authority, scope.routing).await;
    let locate = move |(&place, found): (&Placement, Result<_, _>)| {
        let (extent, term) = found.map_err(as_not_accepted)?;
        let leader_epoch = leader_epoch(term, place.id, protocol);
        Ok(Located {
            place,
            extent,
            leader_epoch,
        })
    };
    places.iter().zip(found).map(locate)
}

async fn locate_one(
    scope: &Scope,
    place: Placement,
    authority: Authority,
) -> Result<Located, Error> {
    let places = [place];
    let located = locate(scope, &places, authority).await.next();
    located.expect("each place has a result")
}

/// A read has written nothing, whenever its lane lost the leadership.
fn as_not_accepted(error: Error) -> Error {
    match error {
        Error::NotLeader { lane, .. } => Error::not_leader(lane),
        error => error,
    }
}

async fn find_epoch_end(scope: &Scope, located: &Located, epoch: i32) -> Result<Offset, Error> {
    let Located { place, extent, .. } = *located;
    let call = FindEpochEnd {
        partition: place.id,
        extent,
        epoch,
    };
    scope.router.send(place.lane, call, scope.routing).await
}

/// Asks where some of a topic's partitions begin and end.
pub struct ListOffsets<'a> {
    pub topic: &'a TopicHandle<Describe>,
    pub partitions: Range<i64>,
    /// In place of the connection's.
    pub routing: Routing,
}

impl Request for ListOffsets<'_> {
    const ACCESS: Access = Access::needs(&[Need::some_topic(AclOperation::Describe)]);
    type Reply = Vec<Extent>;
    type Error = Error;

    fn cost(&self, _: &Scope) -> usize {
        self.partitions
            .size_hint()
            .0
            .min(self.topic.partitions.len())
            * PARTITION_BYTES
    }

    async fn run(self, scope: &Rc<Scope>) -> Result<Vec<Extent>, Error> {
        let mut places = Vec::new();
        for number in self.partitions {
            places.push(self.topic.partition(number)?);
        }
        let mut found = Vec::with_capacity(places.len());
        for extent in extents(&scope.router, &places, self.routing).await {
            found.push(extent.map_err(|error| self.topic.explain(scope, error))?);
            pace().await;
        }
        Ok(found)
    }
}

/// Which of a partition's offsets to find.
#[derive(Clone, Copy, Debug)]
pub enum OffsetQuery {
    Earliest,
    /// The end.
    Latest,
    /// Of the first record at or after this time.
    AtTime(i64),
    /// Of the record with the greatest time.
    Newest,
}

#[derive(Clone, Copy, Debug)]
pub struct FoundOffset {
    pub offset: Offset,
    /// Of its record, if it was found by time.
    pub timestamp_ms: Option<i64>,
    /// The partition's current one.
    pub leader_epoch: i32,
}

/// Finds one offset in each of some partitions, of any topics. The reply has a result for each in
/// their order: `None` if no readable record matches.
pub struct FindOffsets {
    pub queries: Vec<(PartitionHandle, OffsetQuery)>,
    pub isolation: Isolation,
}

impl Request for FindOffsets {
    const ACCESS: Access = Access::needs(&[Need::some_topic(AclOperation::Describe)]);
    type Reply = Vec<Result<Option<FoundOffset>, Error>>;
    type Error = Error;

    fn cost(&self, _: &Scope) -> usize {
        self.queries.len() * PARTITION_BYTES
    }

    async fn run(self, scope: &Rc<Scope>) -> Result<Self::Reply, Error> {
        let places = Vec::from_iter(self.queries.iter().map(|(partition, _)| partition.0));
        let located = locate(scope, &places, Authority::Leader).await;
        let mut found = Vec::with_capacity(places.len());
        for (located, (_, query)) in located.zip(self.queries) {
            pace().await;
            found.push(async { find_offset(scope, located?, query, self.isolation).await }.await);
        }
        Ok(found)
    }
}

async fn find_offset(
    scope: &Scope,
    located: Located,
    query: OffsetQuery,
    isolation: Isolation,
) -> Result<Option<FoundOffset>, Error> {
    let Located {
        place,
        extent,
        leader_epoch,
    } = located;
    let found = |offset, timestamp_ms| FoundOffset {
        offset,
        timestamp_ms,
        leader_epoch,
    };
    let timestamp_ms = match query {
        OffsetQuery::Earliest => return Ok(Some(found(extent.start, None))),
        OffsetQuery::Latest => return Ok(Some(found(isolation.end(&extent), None))),
        OffsetQuery::AtTime(timestamp_ms) => Some(timestamp_ms),
        OffsetQuery::Newest => None,
    };
    let call = FindByTime {
        partition: place.id,
        timestamp_ms,
    };
    let record = scope.router.send(place.lane, call, scope.routing).await;
    let is_readable = |offset| isolation == Isolation::Uncommitted || offset < extent.stable_end();
    let record = record?.filter(|record| is_readable(record.offset));
    Ok(record.map(|record| found(record.offset, Some(record.timestamp_ms))))
}

/// Finds where a leader epoch ends in each of some partitions. The reply has a result for each in
/// their order: `None` for an epoch that has not begun.
pub struct FindEpochEnds {
    pub queries: Vec<(PartitionHandle, i32)>,
}

impl Request for FindEpochEnds {
    const ACCESS: Access = Access::needs(&[Need::some_topic(AclOperation::Describe)]);
    type Reply = Vec<Result<Option<Offset>, Error>>;
    type Error = Error;

    fn cost(&self, _: &Scope) -> usize {
        self.queries.len() * PARTITION_BYTES
    }

    async fn run(self, scope: &Rc<Scope>) -> Result<Self::Reply, Error> {
        let places = Vec::from_iter(self.queries.iter().map(|(partition, _)| partition.0));
        let located = locate(scope, &places, Authority::ConfirmedLeader).await;
        let mut ends = Vec::with_capacity(places.len());
        for (located, (_, epoch)) in located.zip(self.queries) {
            pace().await;
            ends.push(match located {
                Ok(located) if (0..located.leader_epoch).contains(&epoch) => {
                    find_epoch_end(scope, &located, epoch).await.map(Some)
                }
                located => located.map(|it| (epoch == it.leader_epoch).then_some(it.extent.end)),
            });
        }
        Ok(ends)
    }
}

/// Checks that the offsets which a reader has passed were not cut off and used again. The reply is
/// where `epoch` ends.
pub struct CheckEpoch<'a> {
    pub topic: &'a TopicHandle<Read>,
    pub partition: i64,
    /// Of the reader's last batch.
    pub epoch: i32,
    /// The one after that batch.
    pub offset: Offset,
}

#[derive(Debug, thiserror::Error)]
pub enum CheckEpochError {
    /// What the reader got from `cut_at` on is gone. It may read on from there.
    #[error("the partition was cut at offset {cut_at}")]
    Cut { cut_at: Offset, extent: Extent },
    #[error(transparent)]
    Other(#[from] Error),
}

impl Request for CheckEpoch<'_> {
    const ACCESS: Access = Access::needs(&[Need::some_topic(AclOperation::Read)]);
    type Reply = Offset;
    type Error = CheckEpochError;

    async fn run(self, scope: &Rc<Scope>) -> Result<Offset, CheckEpochError> {
        let explain = |error| self.topic.explain(scope, error);
        let place = self.topic.partition(self.partition)?;
        let located = locate_one(scope, place, Authority::ConfirmedLeader)
            .await
            .map_err(explain)?;
        let end = (find_epoch_end(scope, &located, self.epoch).await).map_err(explain)?;
        match end < self.offset {
            true => Err(CheckEpochError::Cut {
                cut_at: end,
                extent: located.extent,
            }),
            false => Ok(end),
        }
    }
}

/// Deletes a partition's first records, and gives its new start. The topic's policy must let the
/// caller write.
pub struct DeleteRecords<'a> {
    pub topic: &'a str,
    pub partition: i64,
    /// `None` is the end.
    pub before: Option<Offset>,
}

#[derive(Debug, thiserror::Error)]
pub enum DeleteRecordsError {
    /// Add `delete` to the topic's cleanup policy first.
    #[error("this topic's cleanup policy is only compact")]
    OnlyCompacts,
    #[error(transparent)]
    Other(#[from] Error),
}

impl Request for DeleteRecords<'_> {
    const ACCESS: Access = Access::needs(&[Need::some_topic(AclOperation::Delete)]);
    type Reply = Offset;
    type Error = DeleteRecordsError;

    async fn run(self, scope: &Rc<Scope>) -> Result<Offset, DeleteRecordsError> {
        scope.authorize_name(ResourceType::Topic, self.topic, AclOperation::Delete)?;
        let topic = scope.router.catalog().topic(self.topic)?.clone();
        scope.authorize_by_policy(&topic, Operation::Write)?;
        let place = topic.partition(self.partition)?;
        let Located { extent, .. } = locate_one(scope, place, Authority::Leader).await?;
        if topic.settings.cleanup_policy == CleanupPolicy::Compact {
            return Err(DeleteRecordsError::OnlyCompacts);
        }
        let offset = self.before.unwrap_or(extent.end);
        if offset > extent.end {
            return Err(extent.out_of_range(offset).into());
        }
        if offset > extent.start {
            let call = TrimBefore {
                partition: place.id,
                offset,
            };
            let trimmed = scope.router.send(place.lane, call, scope.routing).await;
            let detail = format_args!("partition={} before={offset}", self.partition);
            scope.audit_change("topic.delete-records", self.topic, detail, &trimmed);
            trimmed?;
        }
        Ok(offset.max(extent.start))
    }
}

/// Asks for the sizes of this node's copies of partitions. The reply has every lane of which the node
/// has a copy, each with its partitions in the order of their topics' names and their numbers.
pub struct ListLocalSizes<'a> {
    /// Topics and partition numbers, or `None` for all. Those that do not exist are left out.
    pub partitions: Option<BTreeSet<(&'a str, i64)>>,
}

pub struct PartitionSize {
    pub topic: TopicHandle<Describe>,
    pub partition: i64,
    pub bytes: u64,
}

impl Request for ListLocalSizes<'_> {
    const ACCESS: Access = Access::needs(&[Need::cluster(AclOperation::Describe)]);
    type Reply = BTreeMap<LaneId, Vec<PartitionSize>>;
    type Error = Error;

    fn cost(&self, scope: &Scope) -> usize {
        let all = scope.router.catalog().partition_count();
        (self.partitions.as_ref()).map_or(all, |named| named.len().min(all)) * 2 * PARTITION_BYTES
    }

    async fn run(self, scope: &Rc<Scope>) -> Result<Self::Reply, Error> {
        let (router, catalog) = (&scope.router, scope.router.catalog());
        let wants_all = self.partitions.is_none();
        let all = catalog.topics().flat_map(|topic| {
            (0..topic.partitions.len() as i64).map(|number| (topic.name.as_str(), number))
        });
        let (mut partitions, mut places) = (Vec::new(), Vec::new());
        for (name, number) in all
            .take_while(|_| wants_all)
            .chain(self.partitions.into_iter().flatten())
        {
            if let Ok(topic) = catalog.topic(name)
                && let Ok(place) = topic.partition(number)
            {
                partitions.push((topic, number));
                places.push(place);
            }
            pace().await;
        }
        let extents = extents_in_term(router, &places, Authority::Holder, Routing::Redirect).await;

        let routes = router.routes();
        let local = catalog.lanes().filter(|lane| routes.holds(*lane));
        let mut lanes = Self::Reply::from_iter(local.map(|lane| (lane, Vec::new())));
        for (((topic, partition), place), extent) in partitions.into_iter().zip(places).zip(extents)
        {
            pace().await;
            let Ok((extent, _)) = extent else { continue };
            lanes.entry(place.lane).or_default().push(PartitionSize {
                topic: TopicHandle::authorized(scope, topic.clone()),
                partition,
                bytes: extent.bytes(),
            });
        }
        Ok(lanes)
    }
}

/// Lists a partition's producers.
pub struct DescribeProducers<'a> {
    pub topic: &'a TopicHandle<Read>,
    pub partition: i64,
}

impl Request for DescribeProducers<'_> {
    const ACCESS: Access = Access::needs(&[Need::some_topic(AclOperation::Read)]);
    type Reply = Vec<ProducerInfo>;
    type Error = Error;

    async fn run(self, scope: &Rc<Scope>) -> Result<Vec<ProducerInfo>, Error> {
        let place = self.topic.partition(self.partition)?;
        let list = async |count_max| {
            let call = ListProducers {
                partition: place.id,
                count_max,
            };
            let found = scope.router.send(place.lane, call, scope.routing).await;
            found.map_err(as_not_accepted)
        };
        let first = list(PRODUCERS_FEW).await?;
        if first.len() <= PRODUCERS_FEW {
            return Ok(first);
        }
        let options = &scope.router.options;
        scope
            .reserve_cost((options.producers_max + options.transactions_max) * PRODUCER_BYTES)
            .await;
        list(usize::MAX).await
    }
}
