//! Whether the cluster is settled: as its plan says, and able to lose any one node.

use millrace_state::cluster::NodeState;
use millrace_state::{LaneId, NodeId};

use crate::routing::Routes;

/// Why a lane is not yet where its plan puts it, unless it is. A node that is down holds up only
/// what needs that node.
pub fn unsettled(routes: &Routes, lane: LaneId) -> Option<&'static str> {
    let cluster = routes.catalog.cluster();
    let (Some(leader), Some(leading)) = (
        routes.cluster_status.leader(lane),
        routes.cluster_status.leading(lane),
    ) else {
        return Some("has no leader");
    };
    let (nodes, is_placed, preferred) = match cluster.plan(lane) {
        Some(plan) => (
            plan.nodes.clone(),
            leading.settled_epoch == Some(plan.epoch),
            plan.nodes.first().copied(),
        ),
        // The catalog is on every node that stays, and any of them may lead it.
        None => {
            let mut staying = Vec::from_iter(cluster.members(|it| it != NodeState::Leaving));
            let mut voters = Vec::from_iter(leading.voters.iter().map(|voter| voter.node()));
            staying.sort();
            voters.sort();
            let is_placed = voters == staying && leading.learners.is_empty();
            (staying, is_placed, None)
        }
    };
    let may_lead = |node: &NodeId| {
        let has_room =
            (routes.cluster_status.report(*node, lane)).is_none_or(|report| !report.is_full);
        routes.is_live(*node) && cluster.is_active(*node) && has_room
    };
    let lags = |node: &NodeId| {
        let copy = routes
            .cluster_status
            .report(*node, lane)
            .and_then(|report| report.replica);
        let votes = copy.is_some_and(|copy| leading.voters.contains(&copy));
        routes.is_live(*node) && !(votes && leading.in_sync.contains(node))
    };
    if !is_placed {
        Some("is moving its copies")
    } else if nodes.iter().any(lags) {
        Some("has a copy that is catching up")
    } else if !cluster.is_active(leader)
        || preferred.filter(may_lead).is_some_and(|it| it != leader)
    {
        Some("is moving its leader")
    } else {
        None
    }
}

/// Whether a group would still have a majority in sync without any one of its copies.
pub fn can_spare_a_copy(routes: &Routes, group: LaneId) -> bool {
    routes.cluster_status.leading(group).is_some_and(|leading| {
        let in_sync = leading.in_sync.iter().filter(|node| routes.is_live(**node));
        2 * in_sync.count().saturating_sub(1) > leading.voters.len()
    })
}

/// In words, why no further node should stop, apart from what is [`pending`].
pub fn risks(routes: &Routes) -> Vec<String> {
    let risk = |node: &NodeId| {
        let Some(status) = routes.cluster_status.status(*node) else {
            return Some(format!("node {node} is down"));
        };
        if status.is_stopping {
            return Some(format!("node {node} is stopping"));
        }
        if routes.cluster_status.is_full(*node) {
            return Some(format!("node {node} is out of space"));
        }
        status.reports.iter().find_map(|(group, report)| {
            let damage = || format!("its copy of {} is damaged", group.describe());
            let problem = report.problem.clone();
            let problem = problem.or_else(|| report.is_damaged.then(damage))?;
            Some(format!("node {node}: {problem}"))
        })
    };
    let mut risks = Vec::from_iter(routes.catalog.cluster().nodes.keys().filter_map(risk));
    let groups = [LaneId::CATALOG].into_iter().chain(routes.catalog.lanes());
    let mut at_risk = groups.filter(|group| !can_spare_a_copy(routes, *group));
    if let Some(first) = at_risk.next().map(LaneId::describe) {
        let named = match at_risk.count() {
            0 => first,
            more => format!("{first} and {more} more"),
        };
        risks.push(format!("{named} cannot spare a copy"));
    }
    risks
}

/// In words, all that stands between the cluster and its plan.
pub fn pending(routes: &Routes) -> Vec<String> {
    let mut pending = Vec::new();
    if routes.catalog.may_lag {
        pending.push(format!(
            "node {} does not have the current catalog",
            routes.own()
        ));
    } else if routes.catalog.lanes().next().is_none() {
        pending.push("the cluster is waiting for its founding peers".into());
    }
    for group in [LaneId::CATALOG].into_iter().chain(routes.catalog.lanes()) {
        pending.extend(unsettled(routes, group).map(|why| format!("{} {why}", group.describe())));
    }
    let leaving = routes
        .catalog
        .cluster()
        .members(|it| it == NodeState::Leaving);
    pending.extend(leaving.map(|node| format!("node {node} is leaving")));
    pending
}
