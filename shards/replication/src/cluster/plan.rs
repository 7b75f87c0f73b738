//! Moves a leader's group towards the catalog's plan for it, and reports how far it has got.

use millrace_state::cluster::NodeState;
use millrace_state::{Catalog, LaneId, NodeId};

use super::next_step::{Candidate, Situation};
use crate::node::{ClusterStatus, Context, LeaderStatus, ReplicaStatus};
use crate::replica::{Machine, Replica};

/// The nodes that should have a group, in order of preference, and the epoch of that plan.
pub(super) struct Plan {
    pub nodes: Vec<NodeId>,
    pub epoch: u64,
}

impl Plan {
    pub fn of(group: LaneId, catalog: &Catalog) -> Self {
        let cluster = catalog.cluster();
        match cluster.plan(group) {
            _ if group == LaneId::CATALOG => Self {
                nodes: cluster
                    .members(|state| state != NodeState::Leaving)
                    .collect(),
                epoch: 0,
            },
            plan => Self {
                nodes: plan.map(|plan| plan.nodes.clone()).unwrap_or_default(),
                epoch: plan.map_or(0, |plan| plan.epoch),
            },
        }
    }
}

/// On a leader, takes the next step towards the plan. Returns the replica's report.
pub(super) fn advance<M: Machine>(
    context: &Context,
    replica: &Replica<M>,
    catalog: &Catalog,
    cluster_status: &ClusterStatus,
) -> ReplicaStatus {
    let failure = replica.failure();
    let waiting = replica.unheard_voters().map(|nodes| {
        let nodes = Vec::from_iter(nodes.iter().map(NodeId::to_string)).join(", ");
        format!(
            "{}: a flush that was cut at the start may have been acknowledged; this copy \
             waits for a leader that has it, or to hear from node {nodes}",
            replica.group().describe()
        )
    });
    let mut report = ReplicaStatus {
        idle_end: failure.is_some().then(|| replica.log_end()),
        replica: failure.is_none().then_some(replica.id),
        is_damaged: replica.is_damaged(),
        is_full: replica.is_out_of_space(),
        problem: failure.map(|error| error.to_string()).or(waiting),
        ..ReplicaStatus::default()
    };
    if !replica.has_served() {
        return report;
    }
    let plan = Plan::of(replica.group(), catalog);
    let is_planned = !catalog.may_lag && !plan.nodes.is_empty();
    let situation = situation(context, replica, catalog, cluster_status);
    let member = catalog.cluster().nodes.get(&context.node);
    let is_retiring = context.is_stopping.get()
        || refuses_clients(cluster_status, replica.group(), context.node)
        || member.is_some_and(|member| member.standing == NodeState::Leaving);
    match (situation.successor(), situation.next_membership()) {
        (Some(successor), _) if is_planned || is_retiring => {
            replica.hand_over(successor);
        }
        _ if replica.names_banned() => replica.change_members(&replica.membership()),
        (_, Some(next)) if is_planned => replica.change_members(&next),
        _ => {}
    }
    let membership = replica.membership();
    let leading = LeaderStatus {
        in_sync: replica.in_sync(),
        settled_epoch: (is_planned && situation.is_settled()).then_some(plan.epoch),
        voters: membership.voters,
        learners: membership.learners,
    };
    report.leading = Some((replica.term(), leading));
    report
}

/// Such a node should lead no lane. Leading the catalog would only help it.
fn refuses_clients(cluster_status: &ClusterStatus, group: LaneId, node: NodeId) -> bool {
    group != LaneId::CATALOG && cluster_status.refuses_clients(node)
}

/// The group as its leader, `replica`, sees it.
pub(super) fn situation<M: Machine>(
    context: &Context,
    replica: &Replica<M>,
    catalog: &Catalog,
    cluster_status: &ClusterStatus,
) -> Situation {
    let group = replica.group();
    let (membership, plan) = (replica.membership(), Plan::of(group, catalog));
    let members = membership.voters.iter().chain(&membership.learners);
    let unplanned = members
        .map(|member| member.node())
        .filter(|node| !plan.nodes.contains(node));
    let candidate = |node: NodeId| {
        let is_own = node == context.node;
        let report = cluster_status.report(node, group).filter(|_| !is_own);
        let is_stopping = match is_own {
            true => context.is_stopping.get(),
            false => cluster_status
                .status(node)
                .is_none_or(|status| status.is_stopping),
        };
        Candidate {
            node,
            is_planned: plan.nodes.contains(&node),
            announced: report.map_or(is_own.then_some(replica.id), |report| report.replica),
            is_damaged: report.map_or(is_own && replica.is_damaged(), |report| report.is_damaged),
            is_full: report.map_or(is_own && replica.is_out_of_space(), |report| report.is_full),
            is_running: !is_stopping,
            is_active: catalog.cluster().is_active(node)
                && !refuses_clients(cluster_status, group, node),
        }
    };
    let planned = plan.nodes.iter().copied();
    let candidates = planned.chain(unplanned).map(candidate).collect();
    Situation {
        own: replica.id,
        candidates,
        membership,
        current: replica.current_members(),
        prefers_first: group != LaneId::CATALOG,
    }
}
