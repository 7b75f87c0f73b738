//! Going on without a majority that is lost for good.
//!
//! Each survivor, while stopped, bans every other replica from its groups, and fences its own: the
//! survivors need not agree on who the members were. Once they have all told each other how far
//! their logs go, the longest log carries on alone, and the other nodes copy it.

use millrace_state::cluster::Cluster;
use millrace_state::{Catalog, LaneId, LaneState, NodeId, ReplicaId};

use super::context::Setup;
use super::record::LIST_MAX;
use super::{ClusterStatus, Context, ReplicaSupervisor, Report};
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
    // Opening tidies up after a crash. With no tenant to drive it, a replica writes no more.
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
            Err(error) if error.may_pass() || error.is_from_newer_release() => return Err(error),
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
                        .map_or(0, |held| held.extent.end)
                };
                partitions.push((topic.name.clone(), number, state.as_ref().map(end)));
            }
        }
        if let Some(plan) = catalog.cluster().plan(lane) {
            let holds = |node: &NodeId| match *node == context.node {
                true => state.is_some(),
                false => plan.nodes.contains(node),
            };
            lanes.push(Kept {
                lane,
                survivors: survivors.iter().copied().filter(holds).collect(),
                group_slots: catalog.cluster().slots_of(lane),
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

impl<M: Machine> ReplicaSupervisor<M> {
    pub fn is_fenced(&self) -> bool {
        self.record.borrow().iter().any(|record| record.is_fenced)
    }

    /// What can be said before the replica has run. A node's first status has this for every
    /// group, so that a survivor can tell that another has no copy.
    pub fn first_report(&self) -> Report {
        match self.replica() {
            Some(replica) if self.is_fenced() => Report {
                idle_end: Some(replica.log_end()),
                problem: Some(format!(
                    "{}: after a forced recovery, it waits for every survivor",
                    self.name()
                )),
                ..Report::default()
            },
            replica => Report {
                replica: replica.map(|replica| replica.id),
                ..Report::default()
            },
        }
    }

    /// Whether this fenced replica has the longest log left, and none has gone on already.
    pub fn is_heir(&self, cluster_status: &ClusterStatus) -> bool {
        let (Some(record), Some(replica)) = (&*self.record.borrow(), self.replica()) else {
            return false;
        };
        let own = self.context.node;
        let yields = |node: &NodeId| {
            let report = cluster_status
                .report(*node, self.group)
                .cloned()
                .unwrap_or_default();
            let is_shorter = (report.idle_end, *node) < (Some(replica.log_end()), own);
            cluster_status.status(*node).is_some() && report.replica.is_none() && is_shorter
        };
        record.is_fenced
            && record
                .survivors
                .iter()
                .filter(|node| **node != own)
                .all(yields)
    }
}

impl ReplicaSupervisor<Catalog> {
    /// Carries a forced recovery into the catalog. False while that waits for a survivor.
    pub fn write_off(&self, cluster: &mut Cluster, cluster_status: &ClusterStatus) -> bool {
        let Some(record) = &*self.record.borrow() else {
            return true;
        };
        let mut stores = cluster.nodes.values().map(|member| member.info.store());
        if !stores.any(|store| record.lost_stores.contains(&store)) {
            return true;
        }
        let survivors = || record.survivors.iter().copied();
        let are_live = survivors().all(|node| cluster_status.status(node).is_some());
        if are_live {
            cluster.write_off(&record.lost_stores, |lane, node| {
                let report = cluster_status.report(node, lane);
                report.is_some_and(|report| report.replica.is_some() || report.idle_end.is_some())
            });
        }
        are_live
    }
}

/// Closes the replica, and if there are `survivors`, fences it and bans its fellows.
async fn finish<M: Machine>(
    supervisor: &ReplicaSupervisor<M>,
    survivors: Option<&[NodeId]>,
    lost_stores: &[ReplicaId],
) -> Result<(), ReplicaError> {
    let (Some(replica), Some(mut record)) = (supervisor.close(), supervisor.record.take()) else {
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
    let banned: Vec<_> = fellows.into_iter().filter(|id| *id != replica.id).collect();
    extend(&mut record.banned, &banned);
    extend(&mut record.lost_stores, lost_stores);
    record.term_min = term + TERM_LEAP;
    record.survivors = survivors.to_vec();
    (record.is_fenced, record.has_lost_entries) = (true, false);
    record.doubt = None;
    Ok(record
        .write(
            &*supervisor.context.disk,
            &supervisor.context.layout,
            supervisor.group,
        )
        .await?)
}
