//! Keeps the catalog's nodes and lanes in step with the nodes that are live.

use millrace_replication::ClusterOptions;
use millrace_replication::cluster::ClusterStatus;
use millrace_state::cluster::{Cluster, NodeState};
use millrace_state::{LaneId, NodeId};

use crate::routing::Router;

/// Registers the live nodes, makes the lanes that they call for, and forgets those that have left.
pub(super) fn update_members(
    cluster: &mut Cluster,
    router: &Router,
    cluster_status: &ClusterStatus,
) {
    let options = &router.options;
    if cluster.id == 0 {
        cluster.id = router.context.layout.identity.store_id;
    }
    if let Some(own) = options
        .cluster
        .as_ref()
        .filter(|_| cluster.replication_factor == 0)
    {
        cluster.replication_factor =
            (own.replication_factor).unwrap_or(ClusterOptions::REPLICATION_FACTOR_DEFAULT);
    }
    for status in cluster_status.statuses() {
        if !cluster.written_off.contains(&status.info.store()) {
            cluster.register(&status.info);
        }
    }
    // Until every founder votes on the catalog, the loss of one node could lose topics.
    let votes = |node: NodeId| {
        let leading = cluster_status.leading(LaneId::CATALOG);
        leading.is_some_and(|leading| leading.voters.iter().any(|voter| voter.node() == node))
    };
    let mut founders = options.cluster.iter().flat_map(|own| &own.peers);
    let is_formed = !cluster.lanes.is_empty() || founders.all(|(node, _)| votes(*node));
    // A lane whose founders are down could not elect a leader, and would hold up topic changes.
    let are_live = cluster
        .members(|state| state == NodeState::Active)
        .all(|node| cluster_status.status(node).is_some());
    if is_formed && are_live {
        grow_if_room(cluster, router, cluster_status);
    }

    let leaving: Vec<NodeId> = cluster
        .members(|state| state == NodeState::Leaving)
        .collect();
    let is_settled = |lane: LaneId| {
        let epoch = cluster.plan(lane).map(|plan| plan.epoch);
        cluster_status
            .leading(lane)
            .is_some_and(|leading| leading.settled_epoch == epoch)
    };
    if !leaving.is_empty() && cluster.lane_ids().all(is_settled) {
        leaving
            .into_iter()
            .filter(|node| !votes(*node))
            .for_each(|node| cluster.forget(node));
    }
}

/// Adds the lanes that are wanted, unless their first files might not fit. Of the other nodes it is
/// known only whether they are full already.
fn grow_if_room(cluster: &mut Cluster, router: &Router, cluster_status: &ClusterStatus) {
    let mut grown = cluster.clone();
    grown.grow(router.options.lanes_min);
    let added = &grown.lanes[cluster.lanes.len()..];
    let has_room = |node: &NodeId| {
        let count = added
            .iter()
            .filter(|plan| plan.nodes.contains(node))
            .count();
        match *node == router.context.node {
            _ if count == 0 => true,
            true => router.context.has_room_for_lanes(count),
            false => !cluster_status.is_full(*node),
        }
    };
    if cluster.lanes.is_empty() || cluster.nodes.keys().all(has_room) {
        *cluster = grown;
    }
}
