//! Where a record stands in the groups of its topic. Its own lane knows of the queue groups, and any lane
//! may coordinate a consumer group.

use std::rc::Rc;

use millrace_model::batch::Batch;
use millrace_model::find::Standing;
use millrace_replication::Responder;
use millrace_replication::cluster::Op;
use millrace_runtime::join_all;
use millrace_state::{Catalog, Error, LaneId, PartitionId, Topic};
use serde::{Deserialize, Serialize};

use super::Hit;
use crate::lane::{Lane, answer_confirmed};
use crate::routing::{Call, Router};

/// A match lists no more groups than this, the first by name. One more is gathered, to tell
/// whether some are left out.
const GROUPS_MAX: usize = 100;

/// Asks for the groups that subscribe to a topic or have committed in it, each with its commit in
/// each of `partitions`.
#[derive(Clone, Serialize, Deserialize)]
pub struct GroupCommits {
    topic: String,
    partitions: Vec<PartitionId>,
}

impl Call for GroupCommits {
    const OP: Op = Op(32);
    type Reply = Vec<(String, Vec<Option<u64>>)>;

    fn serve(self, shard: &Rc<Router>, lane: LaneId, responder: Responder<Self::Reply>) {
        let id = shard
            .catalog()
            .topic(&self.topic)
            .map(|topic| topic.id)
            .ok();
        let lane = match shard.leader::<Lane>(lane) {
            Ok(lane) => lane,
            Err(error) => return responder.send(Err(error)),
        };
        answer_confirmed(&lane, responder, async move |lane| {
            let (state, mut found) = (lane.proposed_state().clone(), Vec::new());
            for (at, group) in (1..).zip(lane.group_names()) {
                let subscribes = || {
                    (lane.group_view(&group)).is_some_and(|view| view.topics.contains(&self.topic))
                };
                if state
                    .offsets()
                    .of_group(&group)
                    .any(|commit| Some(commit.topic) == id)
                    || subscribes()
                {
                    let commit = |partition: &PartitionId| {
                        Some(state.offsets().get(&group, *partition)?.offset)
                    };
                    let commits = self.partitions.iter().map(commit).collect();
                    found.push((group, commits));
                }
                if found.len() > GROUPS_MAX {
                    break;
                } else if at % 256 == 0 {
                    futures_lite::future::yield_now().await;
                }
            }
            Ok(found)
        });
    }
}

pub fn add_queue_groups(
    lane: &Lane,
    catalog: &Catalog,
    (topic, partition): (&Topic, PartitionId),
    hits: &mut [Hit],
) {
    for hit in hits.iter_mut().filter(|hit| hit.description.held.is_none()) {
        let batch = Batch::parse(&hit.batch).expect("it was built here");
        let records = batch.records_in(batch.body()).flatten();
        let standings = records.flat_map(|record| {
            crate::services::queues::message_statuses(lane, catalog, topic, partition, &record)
        });
        hit.description.groups = Vec::from_iter(standings.take(GROUPS_MAX + 1).map(|standing| {
            Standing {
                group: standing.group,
                state: standing.state.name().into(),
                attempt: Some(standing.attempt).filter(|attempt| *attempt > 0),
                worker: standing.worker,
                until_ms: standing
                    .until_ms
                    .map(|until_ms| lane.clock.wall_ms_of(until_ms)),
            }
        }));
    }
}

impl Router {
    /// Says whether groups may be missing: there are too many, or a lane has no leader.
    pub async fn add_consumer_groups(
        self: &Rc<Self>,
        topic: &Topic,
        hits: &mut [Hit],
    ) -> Result<bool, Error> {
        let id_of = |hit: &Hit| topic.partitions[hit.description.partition as usize].id;
        let mut partitions: Vec<_> = hits.iter().map(id_of).collect();
        partitions.dedup();
        if partitions.is_empty() {
            return Ok(false);
        }
        let call = GroupCommits {
            topic: topic.name.clone(),
            partitions: partitions.clone(),
        };
        let catalog = self.current_catalog().await?;
        let (mut groups, mut omits_groups) = (Vec::new(), false);
        for answer in join_all(catalog.lanes().map(|lane| self.ask(lane, call.clone()))).await {
            match answer {
                Err(Error::NotLeader { .. }) => omits_groups = true,
                answer => groups.extend(answer?),
            }
        }
        groups.sort_unstable();
        groups.truncate(GROUPS_MAX + 1);
        for hit in hits.iter_mut().filter(|hit| hit.description.held.is_none()) {
            let at = partitions.iter().position(|id| *id == id_of(hit));
            let standings = &mut hit.description.groups;
            standings.extend(groups.iter().map(|(group, commits)| {
                let committed = at.and_then(|at| *commits.get(at)?);
                Standing {
                    group: group.clone(),
                    state: if committed > Some(hit.offset) {
                        "consumed"
                    } else {
                        "ready"
                    }
                    .into(),
                    ..Standing::default()
                }
            }));
            standings.sort_by(|one, other| one.group.cmp(&other.group));
            omits_groups |= standings.len() > GROUPS_MAX;
            standings.truncate(GROUPS_MAX);
        }
        Ok(omits_groups)
    }
}
