//! Going on without a majority that is lost for good.
//!
//! Each survivor, while stopped, bans every other replica from its groups, and fences its own: the
//! survivors need not agree on who the members were. Once they have all told each other how far
//! their logs go, the longest log carries on alone, and the other nodes copy it.

use millrace_model::Offset;
use millrace_state::{Catalog, LaneId, LaneState, NodeId, ReplicaId};

use super::supervisor::ReplicaSupervisor;
use crate::node::{Context, LIST_MAX, ShardSetup};
use crate::replica::{Machine, ReplicaError};

/// Far more elections than the lost nodes can have held without this one hearing of any.
const TERM_LEAP: u64 = 1000;

/// What this node holds of one lane.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LaneRecovery {
    pub lane: LaneId,
    /// The survivors that should have a copy. With none, its records and groups are gone.
    pub survivors: Vec<NodeId>,
    /// How many of the slots that groups hash to it coordinates.
    pub group_slots: usize,
    /// Each partition's topic and number, and the end of its committed records here.
    /// The end is `None` if this node has no copy.
    pub partitions: Vec<(String, u32, Option<Offset>)>,
}

/// What a forced recovery does, or would do.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Recovery {
    pub survivors: Vec<NodeId>,
    pub lost: Vec<NodeId>,
    pub lanes: Vec<LaneRecovery>,
}

/// Says what going on with only `survivors` keeps of this stopped node's store, and if `is_forced`
/// prepares the store for that. It must be run on each survivor, with the same list.
pub async fn recover(
    setup: &ShardSetup,
    survivors: &[NodeId],
    is_forced: bool,
) -> Result<Recovery, ReplicaError> {
    let context = Context::new(setup);
    // Opening tidies up after a crash. A replica that nothing drives writes no more.
    let catalog_supervisor =
        ReplicaSupervisor::<Catalog>::new(context.clone(), LaneId::CATALOG, Box::new(|_| {}));
    catalog_supervisor.open(false).await?;
    let missing = || ReplicaError::Missing(context.layout.record_path(LaneId::CATALOG));
    let catalog = catalog_supervisor
        .replica()
        .ok_or_else(missing)?
        .state()
        .clone();
    let members = catalog.cluster().nodes.values();
    let lost = members.filter(|member| !survivors.contains(&member.info.id));
    let lost: Vec<ReplicaId> = lost.map(|member| member.info.store()).collect();

    let mut lanes = Vec::new();
    let known = catalog.cluster().lanes.len() as u32;
    for lane in (0..known.max(context.layout.identity.lanes)).map(LaneId) {
        let supervisor =
            ReplicaSupervisor::<LaneState>::new(context.clone(), lane, Box::new(|_| {}));
        match supervisor.open(false).await {
            Err(error) if error.is_transient() || error.is_from_newer_release() => {
                return Err(error);
            }
            Err(error) => tracing::warn!(%lane, %error, "this node's copy is of no use"),
            Ok(()) => {}
        }
        let state = supervisor.replica().map(|replica| replica.state().clone());
        let mut partitions = Vec::new();
        for topic in catalog.topics() {
            for (number, place) in (0..)
                .zip(&topic.partitions)
                .filter(|(_, place)| place.lane == lane)
            {
                let end = |state: &LaneState| {
                    state
                        .partitions()
                        .get(place.id)
                        .map_or(Offset::ZERO, |partition| partition.extent.end)
                };
                partitions.push((topic.name.clone(), number, state.as_ref().map(end)));
            }
        }
        if let Some(plan) = catalog.cluster().plan(lane) {
            let holds = |node: &NodeId| match *node == context.node {
                true => state.is_some(),
                false => plan.nodes.contains(node),
            };
            lanes.push(LaneRecovery {
                lane,
                survivors: survivors.iter().copied().filter(holds).collect(),
                group_slots: catalog.cluster().coordinator_slots_of(lane),
                partitions,
            });
        }
        finish(&supervisor, is_forced.then_some(survivors), &[]).await?;
    }
    finish(&catalog_supervisor, is_forced.then_some(survivors), &lost).await?;
    Ok(Recovery {
        survivors: survivors.to_vec(),
        lost: lost.iter().map(|store| store.node()).collect(),
        lanes,
    })
}

/// Closes the replica, and if there are `survivors`, fences it and bans the other members.
async fn finish<M: Machine>(
    supervisor: &ReplicaSupervisor<M>,
    survivors: Option<&[NodeId]>,
    lost_stores: &[ReplicaId],
) -> Result<(), ReplicaError> {
    let (Some(replica), Some(mut record)) = (supervisor.close(), supervisor.record.take()) else {
        return Ok(());
    };
    let (members, term) = (replica.known_members(), replica.term());
    replica.abandon().await;
    let Some(survivors) = survivors else {
        return Ok(());
    };
    let extend = |list: &mut Vec<ReplicaId>, more: &[ReplicaId]| {
        list.retain(|id| !more.contains(id));
        list.extend(more);
        list.drain(..list.len().saturating_sub(LIST_MAX));
    };
    let banned: Vec<_> = members.into_iter().filter(|id| *id != replica.id).collect();
    extend(&mut record.banned, &banned);
    extend(&mut record.lost_stores, lost_stores);
    record.term_min = term + TERM_LEAP;
    record.survivors = survivors.to_vec();
    (record.is_fenced, record.has_lost_entries) = (true, false);
    record.torn_flush = None;
    Ok(record
        .write(
            &*supervisor.context.disk,
            &supervisor.context.layout,
            supervisor.group,
        )
        .await?)
}
