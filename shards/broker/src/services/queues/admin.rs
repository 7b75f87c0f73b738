//! What operators do to queue groups: configure, describe, reset and delete them, and redrive
//! their dead letters.

use std::collections::BTreeMap;
use std::rc::Rc;

use millrace_model::queue::{QueueCounts, QueueDescription};
use millrace_model::{Offset, QueueGroupId};
use millrace_replication::Responder;
use millrace_replication::cluster::Op;
use millrace_runtime::{join_all, pace, run_or_spawn};
use millrace_state::entry::Change;
use millrace_state::queues::{GroupChange, QueueChange, QueueId};
use millrace_state::settings::Durability;
use millrace_state::{Error, GroupError, LaneId, PartitionId, Placement, TopicId};
use serde::{Deserialize, Serialize};

use super::counts::CountQueues;
use super::lane_queues::{deliverable, propose_change};
use super::leader::serve_as_leader;
use super::routes::QueueRoutes;
use crate::lane::Lane;
use crate::routing::{Call, LaneCall, Router};
use crate::services::catalog::{ChangeQueueGroup, DeleteQueueGroups, QueueUser};

/// The first protocol in which queues can be reset.
const RESET_PROTOCOL: u16 = 3;
/// In one step of a lane.
const RESET_QUEUES_MAX: usize = 128;

/// Is answered with how many dead letters it has made ready.
#[derive(Clone, Serialize, Deserialize)]
pub struct Redrive(QueueGroupId);

impl Call for Redrive {
    const OP: Op = Op(15);
    type Reply = u64;

    fn serve(self, router: &Rc<Router>, lane: LaneId, responder: Responder<u64>) {
        serve_as_leader(
            router,
            lane,
            responder,
            |leader, lane: Rc<Lane>, responder| {
                run_or_spawn(&*router.host, async move {
                    match redrive(&leader.routes, &lane, self.0).await {
                        Ok(count) => lane.reply_when(Durability::Replicated, responder, Ok(count)),
                        Err(error) => responder.send(Err(error)),
                    }
                });
            },
        );
    }
}

/// Nothing is copied: the group reads its dead-letter partitions as far as they reach now.
async fn redrive(routes: &QueueRoutes, lane: &Lane, group: QueueGroupId) -> Result<u64, Error> {
    lane.check_running()?;
    let (route, mut total) = (routes.get(group)?, 0);
    let (sources, term) = (route.all_sources(lane.id), lane.replica.term());
    for source in sources.filter(|source| source.is_dead_letters) {
        lane.pace_in(term)
            .await
            .map_err(Error::with_unknown_outcome)?;
        check_unshared(lane, source.queue.partition)?;
        let offsets = deliverable(lane, source.queue.partition).unwrap_or_default();
        let count = (lane.proposed_state().queues()).not_redriven(source.queue, offsets.clone());
        if count > 0 {
            propose_change(lane, QueueChange::redrive(source.queue, offsets.end));
            total += count;
        }
    }
    Ok(total)
}

/// Send-backs can add other topics' messages to a dead-letter topic. A redrive would give those to
/// workers who need the right to only one.
fn check_unshared(lane: &Lane, dead_letters: PartitionId) -> Result<(), Error> {
    let (catalog, state) = (lane.context.catalog(), lane.state());
    let partition = state.partitions().get(dead_letters).ok();
    match partition.and_then(|it| catalog.topic_by_id(it.topic)) {
        Some(topic) if topic.sources().count() > 1 => Err(Error::InvalidSetting {
            setting: "dead_letter_topic".into(),
            reason: "it holds dead letters of other topics too, so it cannot be redriven".into(),
        }),
        _ => Ok(()),
    }
}

/// Holds some of a lane's queues, each with the offset to go on from.
#[derive(Clone, Serialize, Deserialize)]
pub struct Reset(Vec<(QueueId, Offset)>);

impl LaneCall for Reset {
    const OP: Op = Op(38);
    const IS_REPEATABLE: bool = false;
    type Feature = Lane;
    type Reply = ();

    fn serve(self, lane: &Rc<Lane>, responder: Responder<()>) {
        lane.step(responder, || {
            // This node's catalog may be behind its caller's.
            if lane.context.catalog().cluster().protocol() < RESET_PROTOCOL {
                return Err(Error::NotReady);
            }
            for (queue, offset) in self.0 {
                lane.propose(Change::ResetQueue { queue, offset }, Vec::new());
            }
            Ok(())
        });
    }
}

/// One for each shard.
pub struct QueueAdmin {
    pub(super) router: Rc<Router>,
    pub(super) routes: Rc<QueueRoutes>,
}

impl QueueAdmin {
    /// The queue groups of this name, in the order of their topics' names.
    pub async fn describe(&self, name: &str) -> Result<Vec<QueueDescription>, Error> {
        let (catalog, mut described) = (self.router.current_catalog().await?, Vec::new());
        for group in catalog.queue_groups().named(name) {
            pace().await;
            described.push(self.describe_one(group.id).await?);
        }
        described.sort_by(|one, other| one.topic.cmp(&other.topic));
        Ok(described)
    }

    /// A group's settings, and its counts summed over its lanes. It fails if any lane does.
    async fn describe_one(&self, id: QueueGroupId) -> Result<QueueDescription, Error> {
        let (route, mut counts) = (self.routes.get(id)?, QueueCounts::default());
        let asked = route
            .lanes()
            .map(|lane| self.router.ask(lane, CountQueues(id)));
        for of_lane in join_all(asked).await {
            counts += of_lane?;
        }
        let (filter, settings) = (route.group.filter.as_ref(), route.group.settings.clone());
        Ok(QueueDescription {
            topic: route.topic.name.clone(),
            ordered: route.group.is_ordered,
            tags: filter.and_then(|filter| filter.tags()).map(Into::into),
            sql: filter.and_then(|filter| filter.sql()).map(Into::into),
            attempts: settings.attempts,
            backoff_ms: settings.backoff_ms,
            dead_letter_topic: settings.dead_letter_topic,
            max_leases: settings.leases_max,
            max_waiters: settings.waiters_max,
            counts,
        })
    }

    /// The queue group of this name on `topic`, if there is one. It refuses while that cannot be
    /// reset.
    pub async fn find_resettable(
        &self,
        topic: TopicId,
        name: &str,
    ) -> Result<Option<QueueGroupId>, Error> {
        let catalog = self.router.current_catalog().await?;
        let Some(group) = catalog.queue_groups().find(topic, name) else {
            return Ok(None);
        };
        catalog.cluster().check_protocol(RESET_PROTOCOL)?;
        Ok(Some(group.id))
    }

    /// Makes the group go on from these offsets, whatever it has leased or settled.
    pub async fn reset(
        &self,
        group: QueueGroupId,
        offsets: impl Iterator<Item = (Placement, Offset)>,
    ) -> Result<(), Error> {
        let mut by_lane: BTreeMap<LaneId, Vec<(QueueId, Offset)>> = BTreeMap::new();
        for (place, offset) in offsets {
            let queue = QueueId {
                partition: place.id,
                group,
            };
            by_lane.entry(place.lane).or_default().push((queue, offset));
        }
        let asked = by_lane.iter().map(async |(lane, queues)| {
            for some in queues.chunks(RESET_QUEUES_MAX) {
                self.router.ask(*lane, Reset(some.to_vec())).await?;
            }
            Ok(())
        });
        let answers = join_all(asked).await.into_iter();
        // Some lanes may have been reset.
        answers
            .collect::<Result<(), _>>()
            .map_err(Error::with_unknown_outcome)
    }

    /// Makes or changes a queue group. Every live node knows of it by the time it is answered.
    pub async fn configure(
        &self,
        topic: &str,
        group: String,
        change: GroupChange,
        user: Option<QueueUser>,
    ) -> Result<QueueDescription, Error> {
        let call = ChangeQueueGroup {
            topic: topic.into(),
            group,
            change,
        };
        let id = call.send(&self.router, user).await?;
        self.describe_one(id).await
    }

    /// Deletes the queue groups of this name, and says whether there were any. Their dead-letter
    /// topics stay.
    pub async fn delete(&self, name: &str) -> Result<bool, Error> {
        let catalog = self.router.current_catalog().await?;
        if !catalog.queue_groups().has_name(name) {
            return Ok(false);
        }
        self.router
            .ask(LaneId::CATALOG, DeleteQueueGroups(name.into()))
            .await
    }

    /// Gives a group its dead letters again, on one topic or on all, and says how many.
    pub async fn redrive(&self, name: &str, topic: Option<&str>) -> Result<u64, Error> {
        let catalog = self.router.current_catalog().await?;
        let topic = topic.map(|topic| catalog.topic(topic)).transpose()?;
        let groups = catalog.queue_groups().named(name);
        let mut total = None;
        for group in groups.filter(|group| topic.is_none_or(|topic| topic.id == group.topic)) {
            let route = self.routes.get(group.id)?;
            let asked = route
                .lanes()
                .map(|lane| self.router.ask(lane, Redrive(group.id)));
            for count in join_all(asked).await {
                *total.get_or_insert(0) += count?;
            }
        }
        Ok(total.ok_or(GroupError::NotFound)?)
    }
}
