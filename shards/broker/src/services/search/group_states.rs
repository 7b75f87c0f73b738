//! Where a record stands in the groups of its topic. Its own lane knows of the queue groups, and any lane
//! may coordinate a consumer group.

use std::collections::BTreeSet;
use std::rc::Rc;

use millrace_model::Offset;
use millrace_model::batch::Batch;
use millrace_model::find::Standing;
use millrace_replication::Responder;
use millrace_replication::cluster::Op;
use millrace_runtime::{join_all, pace};
use millrace_state::{Catalog, Error, LaneId, PartitionId, Topic};
use serde::{Deserialize, Serialize};

use crate::lane::{Feature, Lane, answer_confirmed};
use crate::routing::{Call, Router};
use crate::services::groups::Groups;
use crate::services::key_search::FoundRecord;
use crate::services::queues::message_statuses;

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
    type Reply = Vec<(String, Vec<Option<Offset>>)>;

    fn serve(self, router: &Rc<Router>, lane: LaneId, responder: Responder<Self::Reply>) {
        let id = router
            .catalog()
            .topic(&self.topic)
            .map(|topic| topic.id)
            .ok();
        let lane = match router.leader::<Groups>(lane) {
            Ok(lane) => lane,
            Err(error) => return responder.send(Err(error)),
        };
        answer_confirmed(&lane, responder, async move |groups| {
            let (state, mut found) = (groups.lane().proposed_state().clone(), Vec::new());
            for group in groups.directory.names(&state).await {
                let subscribes = || {
                    (groups.directory.view(&group))
                        .is_some_and(|view| view.topics.contains(&self.topic))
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
                }
                pace().await;
            }
            Ok(found)
        });
    }
}

/// The groups that subscribe to `topic`, have committed in it, or have a queue on it. Of more than
/// [`GROUPS_MAX`], some may be missing.
pub async fn groups_of(router: &Router, topic: &Topic) -> Result<BTreeSet<String>, Error> {
    let call = GroupCommits {
        topic: topic.name.clone(),
        partitions: Vec::new(),
    };
    let (answers, catalog) = (router.ask_every_lane(call).await?, router.catalog());
    let queues = catalog.queue_groups().on_topic(topic.id).take(GROUPS_MAX);
    let consumers = answers.into_iter().flatten().map(|(group, _)| group);
    Ok(consumers.chain(queues.map(|it| it.name.clone())).collect())
}

pub async fn add_queue_groups(
    lane: &Lane,
    catalog: &Catalog,
    topic: &Topic,
    partition: PartitionId,
    hits: &mut [FoundRecord],
) {
    for hit in hits.iter_mut().filter(|hit| hit.description.held.is_none()) {
        // The call may have come from another node with matches already in it.
        let Ok(batch) = Batch::parse(&hit.batch) else {
            continue;
        };
        let Some(Ok(record)) = batch.records_in(batch.body()).next() else {
            continue;
        };
        let states =
            message_statuses(lane, catalog, topic, partition, &record, GROUPS_MAX + 1).await;
        hit.description.groups = Vec::from_iter(states.into_iter().map(|status| {
            Standing {
                group: status.group,
                state: status.state.name().into(),
                attempt: Some(status.attempt).filter(|attempt| *attempt > 0),
                worker: status.worker,
                until_ms: status
                    .until_ms
                    .map(|until_ms| lane.clock.wall_ms_of(until_ms)),
            }
        }));
    }
}

/// Says whether groups may be missing: there are too many, or a lane has no leader.
pub async fn add_consumer_groups(
    router: &Router,
    topic: &Topic,
    hits: &mut [FoundRecord],
) -> Result<bool, Error> {
    let id_of =
        |hit: &FoundRecord| Some(topic.partitions.get(hit.description.partition as usize)?.id);
    let mut partitions: Vec<_> = hits.iter().filter_map(id_of).collect();
    partitions.dedup();
    if partitions.is_empty() {
        return Ok(false);
    }
    let call = GroupCommits {
        topic: topic.name.clone(),
        partitions: partitions.clone(),
    };
    let catalog = router.current_catalog().await?;
    let (mut groups, mut omits_groups) = (Vec::new(), false);
    for answer in join_all(catalog.lanes().map(|lane| router.ask(lane, call.clone()))).await {
        match answer {
            Err(Error::NotLeader { .. }) => omits_groups = true,
            answer => groups.extend(answer?),
        }
    }
    groups.sort_unstable();
    groups.truncate(GROUPS_MAX + 1);
    for hit in hits.iter_mut().filter(|hit| hit.description.held.is_none()) {
        pace().await;
        let at = partitions.iter().position(|id| Some(*id) == id_of(hit));
        let states = &mut hit.description.groups;
        states.extend(groups.iter().map(|(group, commits)| {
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
        states.sort_by(|one, other| one.group.cmp(&other.group));
        omits_groups |= states.len() > GROUPS_MAX;
        states.truncate(GROUPS_MAX);
    }
    Ok(omits_groups)
}
