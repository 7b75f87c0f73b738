//! What operators do to queue groups: set them up, reset them, redrive their dead letters, and
//! delete them.

use std::collections::BTreeMap;
use std::rc::Rc;

use millrace_replication::Responder;
use millrace_replication::cluster::Op;
use millrace_runtime::join_all;
use millrace_state::entry::Change;
use millrace_state::queues::{GroupChange, QueueChange, QueueGroupId, QueueId};
use millrace_state::settings::Durability;
use millrace_state::{Error, GroupError, LaneId, Placement, TopicId};
use serde::{Deserialize, Serialize};

use crate::lane::Lane;
use crate::routing::{Call, Router};
use crate::services::catalog::{ChangeQueueGroup, DeleteQueueGroups};

/// The first protocol in which queues can be reset.
const RESET_PROTOCOL: u16 = 3;

/// Is answered with how many dead letters it has made ready.
#[derive(Clone, Serialize, Deserialize)]
pub struct Redrive(QueueGroupId);

impl Call for Redrive {
    const OP: Op = Op(15);
    type Reply = u64;

    fn serve(self, shard: &Rc<Router>, lane: LaneId, responder: Responder<u64>) {
        shard.with_leader(lane, responder, |lane, responder| {
            match redrive(shard, lane, self.0) {
                Ok(count) => lane.reply_when(Durability::Replicated, responder, Ok(count)),
                Err(error) => responder.send(Err(error)),
            }
        });
    }
}

/// Nothing is copied: the group reads its dead-letter partitions as far as they reach now.
fn redrive(shard: &Router, lane: &Lane, group: QueueGroupId) -> Result<u64, Error> {
    lane.check_running()?;
    let (route, mut total) = (shard.queue_route(group)?, 0);
    let sources = route.all_sources(lane.id).iter();
    for source in sources.filter(|source| source.is_dead_letters) {
        let offsets = lane.deliverable(source.queue.partition).unwrap_or(0..0);
        let count = (lane.proposed_state().queues()).not_redriven(source.queue, offsets.clone());
        if count > 0 {
            lane.change_queue(QueueChange::redrive(source.queue, offsets.end));
            total += count;
        }
    }
    Ok(total)
}

/// Holds some of a lane's queues, each with the offset to go on from.
#[derive(Clone, Serialize, Deserialize)]
pub struct Reset(Vec<(QueueId, u64)>);

impl Call for Reset {
    const OP: Op = Op(38);
    const IS_REPEATABLE: bool = false;
    type Reply = ();

    fn serve(self, shard: &Rc<Router>, lane: LaneId, responder: Responder<()>) {
        shard.with_leader(lane, responder, |lane, responder| {
            lane.step(responder, || {
                // This node's catalog may be behind its caller's.
                if shard.catalog().cluster().protocol() < RESET_PROTOCOL {
                    return Err(Error::NotReady);
                }
                for (queue, offset) in self.0 {
                    lane.propose(Change::ResetQueue { queue, offset }, Vec::new());
                    lane.polls.wake_queue_watches(queue.group);
                }
                Ok(())
            });
        });
    }
}

impl Router {
    /// The queue group of this name on `topic`, if there is one. It refuses while that cannot be
    /// reset.
    pub async fn resettable_queue_group(
        self: &Rc<Self>,
        topic: TopicId,
        name: &str,
    ) -> Result<Option<QueueGroupId>, Error> {
        let catalog = self.current_catalog().await?;
        let Some(group) = catalog.queue_groups().find(topic, name) else {
            return Ok(None);
        };
        catalog.cluster().check_protocol(RESET_PROTOCOL)?;
        Ok(Some(group.id))
    }

    /// Makes the group go on from these offsets, whatever it has leased or settled.
    pub async fn reset_queues(
        self: &Rc<Self>,
        group: QueueGroupId,
        offsets: impl Iterator<Item = (Placement, u64)>,
    ) -> Result<(), Error> {
        let mut by_lane: BTreeMap<LaneId, Vec<(QueueId, u64)>> = BTreeMap::new();
        for (
            Placement {
                id: partition,
                lane,
            },
            offset,
        ) in offsets
        {
            by_lane
                .entry(lane)
                .or_default()
                .push((QueueId { partition, group }, offset));
        }
        let asked = (by_lane.into_iter()).map(|(lane, queues)| self.ask(lane, Reset(queues)));
        let answers = join_all(asked).await.into_iter();
        // Some lanes may have been reset.
        answers
            .collect::<Result<(), _>>()
            .map_err(Error::with_unknown_outcome)
    }

    /// Makes or changes a queue group. Every live node knows of it by the time it is answered.
    pub async fn change_queue_group(
        self: &Rc<Self>,
        topic: &str,
        group: &str,
        change: GroupChange,
    ) -> Result<QueueGroupId, Error> {
        let call = ChangeQueueGroup {
            topic: topic.into(),
            group: group.into(),
            change,
        };
        self.ask(LaneId::CATALOG, call).await
    }

    /// Deletes the queue groups of this name, and says whether there were any. Their dead-letter
    /// topics stay.
    pub async fn delete_queue_groups(self: &Rc<Self>, name: &str) -> Result<bool, Error> {
        let catalog = self.current_catalog().await?;
        if catalog.queue_groups().named(name).next().is_none() {
            return Ok(false);
        }
        self.ask(LaneId::CATALOG, DeleteQueueGroups(name.into()))
            .await
    }

    /// Gives a group its dead letters again, on one topic or on all, and says how many.
    pub async fn redrive(self: &Rc<Self>, name: &str, topic: Option<&str>) -> Result<u64, Error> {
        let catalog = self.current_catalog().await?;
        let topic = topic.map(|topic| catalog.topic(topic)).transpose()?;
        let groups = catalog.queue_groups().named(name);
        let mut total = None;
        for group in groups.filter(|group| topic.is_none_or(|topic| topic.id == group.topic)) {
            let route = self.queue_route(group.id)?;
            let asked = route.lanes().map(|lane| self.ask(lane, Redrive(group.id)));
            for count in join_all(asked).await {
                *total.get_or_insert(0) += count?;
            }
        }
        Ok(total.ok_or(GroupError::NotFound)?)
    }
}
