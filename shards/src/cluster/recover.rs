//! Going on without a majority that is lost for good.
//!
//! Each survivor, while stopped, bans the other nodes' replicas from its groups. The survivors then
//! hold ordinary elections among themselves, so each group carries on from the longest log left.

use std::rc::Rc;

use millrace_state::{Catalog, LaneId, LaneState, NodeId, ReplicaId};

use super::record::LIST_MAX;
use super::{Berth, Context};
use crate::Setup;
use crate::replica::{Machine, ReplicaError};

/// Far more elections than the lost nodes can have held without this one hearing of any.
const TERM_LEAP: u64 = 1000;

/// What this node holds of one lane.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Kept {
    pub lane: LaneId,
    /// The survivors that should have a copy. With none, its records and groups are gone.
    pub survivors: Vec<NodeId>,
    /// How many of the slots that groups hash to it coordinates.
    pub group_slots: usize,
    /// Each partition's topic and number, and the end of its committed records here.
    /// The end is `None` if this node has no copy.
    pub partitions: Vec<(String, u32, Option<u64>)>,
}

/// What a forced recovery does, or would do.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Recovery {
    pub survivors: Vec<NodeId>,
    pub lost: Vec<NodeId>,
    pub lanes: Vec<Kept>,
}

/// Says what going on with only `survivors` keeps of this stopped node's store, and if `is_forced`
/// prepares the store for that. It must be run on each survivor, with the same list.
pub async fn recover(
    setup: &Setup,
    survivors: &[NodeId],
    is_forced: bool,
) -> Result<Recovery, ReplicaError> {
    let context = Context::new(setup);
    let catalog_berth = open::<Catalog>(&context, LaneId::CATALOG).await?;
    let missing = || ReplicaError::Missing(context.layout.record_path(LaneId::CATALOG));
    let catalog = catalog_berth.replica().ok_or_else(missing)?.state().clone();
    let members = catalog.cluster().nodes.values();
    let lost = members.filter(|member| !survivors.contains(&member.info.id));
    let lost: Vec<ReplicaId> = lost.map(|member| member.info.store()).collect();

    let mut lanes = Vec::new();
    for lane in catalog.lanes() {
        let berth = open::<LaneState>(&context, lane).await?;
        let state = berth.replica().map(|replica| replica.state().clone());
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
                        .map_or(0, |held| held.extent.end)
                };
                partitions.push((topic.name.clone(), number, state.as_ref().map(end)));
            }
        }
        let planned = catalog
            .cluster()
            .plan(lane)
            .into_iter()
            .flat_map(|plan| &plan.nodes);
        lanes.push(Kept {
            lane,
            survivors: planned
                .copied()
                .filter(|node| survivors.contains(node))
                .collect(),
            group_slots: catalog.cluster().slots_of(lane),
            partitions,
        });
        finish(&berth, is_forced.then_some(survivors), &[]).await?;
    }
    finish(&catalog_berth, is_forced.then_some(survivors), &lost).await?;
    Ok(Recovery {
        survivors: survivors.to_vec(),
        lost: lost.iter().map(|store| store.node()).collect(),
        lanes,
    })
}

async fn open<M: Machine>(
    context: &Rc<Context>,
    group: LaneId,
) -> Result<Rc<Berth<M>>, ReplicaError> {
    // With no tenant to drive it, the replica writes nothing.
    let berth = Berth::new(context.clone(), group, Box::new(|_| {}));
    berth.open(false).await?;
    Ok(berth)
}

/// Closes the replica, and bans its fellows that are not on `survivors`.
async fn finish<M: Machine>(
    berth: &Berth<M>,
    survivors: Option<&[NodeId]>,
    lost_stores: &[ReplicaId],
) -> Result<(), ReplicaError> {
    let (Some(replica), Some(mut record)) = (berth.close(), berth.record.take()) else {
        return Ok(());
    };
    let (fellows, term) = (replica.known_members(), replica.term());
    replica.abandon().await;
    let Some(survivors) = survivors else {
        return Ok(());
    };
    let extend = |list: &mut Vec<ReplicaId>, more: &[ReplicaId]| {
        list.retain(|id| !more.contains(id));
        list.extend(more);
        list.drain(..list.len().saturating_sub(LIST_MAX));
    };
    let banned: Vec<_> = fellows
        .into_iter()
        .filter(|id| !survivors.contains(&id.node()))
        .collect();
    extend(&mut record.banned, &banned);
    extend(&mut record.lost_stores, lost_stores);
    record.term_min = term + TERM_LEAP;
    Ok(record
        .write(&*berth.context.disk, &berth.context.layout, berth.group)
        .await?)
}
