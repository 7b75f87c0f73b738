//! Where things are, as clients are told: the catalog's plan, read together with the nodes' statuses.
//! Every protocol takes its routes from here.

use std::sync::Arc;

use millrace_replication::cluster::{ClusterStatus, Context};
use millrace_state::cluster::{NodeInfo, NodeState};
use millrace_state::{Catalog, LaneId, NodeId, Placement};

use crate::lane::leader_epoch;

/// The cluster's nodes and lanes as one shard knew them at one moment. It says nothing of topics.
pub struct Routes {
    pub own: NodeId,
    protocol: u16,
    is_clustered: bool,
    // TRANSITIONAL: these become private to the crate.
    pub catalog: Arc<Catalog>,
    pub cluster_status: Arc<ClusterStatus>,
}

impl Routes {
    pub(super) fn new(context: &Context) -> Self {
        Self {
            own: context.node,
            protocol: context.protocol.get(),
            is_clustered: context.is_clustered(),
            catalog: context.catalog(),
            cluster_status: context.cluster_status(),
        }
    }

    /// The node that is answering.
    pub fn own(&self) -> NodeId {
        self.own
    }

    /// Whether this node has a `[cluster]` section.
    pub fn is_clustered(&self) -> bool {
        self.is_clustered
    }

    /// Zero until this node has a catalog.
    pub fn cluster_id(&self) -> u128 {
        self.catalog.cluster().id
    }

    /// The newest protocol that every node speaks.
    pub fn protocol(&self) -> u16 {
        self.catalog.cluster().protocol()
    }

    /// How many copies each lane should have.
    pub fn copies(&self) -> usize {
        self.catalog.cluster().copies()
    }

    /// Whether this node's catalog may be behind, so that what it lacks may exist all the same.
    pub fn may_lag(&self) -> bool {
        self.catalog.may_lag
    }

    /// The lanes, without the catalog.
    pub fn lanes(&self) -> impl Iterator<Item = LaneId> {
        self.catalog.lanes()
    }

    /// The lane that keeps the group or the transactional id with this name.
    pub fn coordinator_lane(&self, key: &str) -> LaneId {
        self.catalog.coordinator(key)
    }

    /// The leader of [`Routes::coordinator_lane`].
    pub fn coordinator(&self, key: &str) -> Option<&NodeInfo> {
        let lane = self.coordinator_lane(key);
        self.catalog.cluster().plan(lane).and(self.leader(lane))
    }

    pub fn leader_id(&self, lane: LaneId) -> Option<NodeId> {
        self.cluster_status.leader(lane)
    }

    /// Whether this node leads `lane`.
    pub fn leads(&self, lane: LaneId) -> bool {
        self.leader_id(lane) == Some(self.own)
    }

    /// The term of the lane's latest known leader, or 0. It never falls.
    pub fn term(&self, lane: LaneId) -> u64 {
        self.cluster_status.term(lane)
    }

    /// It never falls. It is `None` until this node has heard of a leader.
    pub fn leader_epoch(&self, place: Placement) -> Option<i32> {
        let term = self.term(place.lane);
        (term > 0).then(|| self.epoch_in(term, place))
    }

    /// The leader epoch that a partition has in one term of its lane.
    pub fn epoch_in(&self, term: u64, place: Placement) -> i32 {
        leader_epoch(term, place.id, self.protocol)
    }

    /// Whether the node is not live, and was a few seconds ago.
    pub fn is_just_lost(&self, node: NodeId) -> bool {
        self.cluster_status.is_just_lost(node)
    }

    /// What a node says of itself now, or else what it last registered.
    pub fn info(&self, node: NodeId) -> Option<&NodeInfo> {
        let registered = || Some(&self.catalog.cluster().nodes.get(&node)?.info);
        let live = self.cluster_status.status(node).map(|status| &status.info);
        live.or_else(registered)
    }

    pub fn is_live(&self, node: NodeId) -> bool {
        self.cluster_status.status(node).is_some()
    }

    pub fn leader(&self, group: LaneId) -> Option<&NodeInfo> {
        self.info(self.cluster_status.leader(group)?)
    }

    /// The members, live or not. Without a catalog, the nodes that have been heard from.
    pub fn members(&self) -> Vec<&NodeInfo> {
        let nodes = self.catalog.cluster().nodes.keys();
        match nodes.len() {
            0 => self
                .cluster_status
                .statuses()
                .map(|status| &status.info)
                .collect(),
            _ => nodes.filter_map(|node| self.info(*node)).collect(),
        }
    }

    /// Whether this node hears from no majority of the members.
    pub fn is_cut_off(&self) -> bool {
        let members = &self.catalog.cluster().nodes;
        2 * members.keys().filter(|node| self.is_live(**node)).count() <= members.len()
    }

    /// The nodes that should hold a lane, the preferred leader first, then those that it is leaving.
    pub fn replicas(&self, lane: LaneId) -> Vec<NodeId> {
        let plan = self.catalog.cluster().plan(lane);
        let mut nodes = plan.map(|plan| plan.nodes.clone()).unwrap_or_default();
        for voter in self
            .cluster_status
            .leading(lane)
            .iter()
            .flat_map(|it| &it.voters)
        {
            if !nodes.contains(&voter.node()) {
                nodes.push(voter.node());
            }
        }
        nodes
    }

    /// Those of [`Routes::replicas`] that keep up. None while the lane has no leader.
    pub fn in_sync(&self, lane: LaneId) -> Vec<NodeId> {
        let (leading, mut nodes) = (self.cluster_status.leading(lane), self.replicas(lane));
        nodes.retain(|node| {
            self.is_live(*node) && leading.is_some_and(|it| it.in_sync.contains(node))
        });
        nodes
    }

    /// Whether this node has a working copy of `lane`.
    pub fn holds(&self, lane: LaneId) -> bool {
        let report = self.cluster_status.report(self.own, lane);
        report.is_some_and(|report| report.replica.is_some())
    }

    /// Why a lane is not yet where its plan puts it, unless it is. A node that is down holds up only
    /// what needs that node.
    pub fn unsettled(&self, lane: LaneId) -> Option<&'static str> {
        let cluster = self.catalog.cluster();
        let (Some(leader), Some(leading)) = (
            self.cluster_status.leader(lane),
            self.cluster_status.leading(lane),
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
                (self.cluster_status.report(*node, lane)).is_none_or(|report| !report.is_full);
            self.is_live(*node) && cluster.is_active(*node) && has_room
        };
        let lags = |node: &NodeId| {
            let copy = self
                .cluster_status
                .report(*node, lane)
                .and_then(|report| report.replica);
            let votes = copy.is_some_and(|copy| leading.voters.contains(&copy));
            self.is_live(*node) && !(votes && leading.in_sync.contains(node))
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
    pub fn can_spare_a_copy(&self, group: LaneId) -> bool {
        self.cluster_status.leading(group).is_some_and(|leading| {
            let in_sync = leading.in_sync.iter().filter(|node| self.is_live(**node));
            2 * in_sync.count().saturating_sub(1) > leading.voters.len()
        })
    }

    /// In words, why no further node should stop, apart from what is [`Routes::pending`].
    pub fn risks(&self) -> Vec<String> {
        let risk = |node: &NodeId| {
            let Some(status) = self.cluster_status.status(*node) else {
                return Some(format!("node {node} is down"));
            };
            if status.is_stopping {
                return Some(format!("node {node} is stopping"));
            }
            if self.cluster_status.is_full(*node) {
                return Some(format!("node {node} is out of space"));
            }
            status.reports.iter().find_map(|(group, report)| {
                let damage = || format!("its copy of {} is damaged", group.describe());
                let problem = report.problem.clone();
                let problem = problem.or_else(|| report.is_damaged.then(damage))?;
                Some(format!("node {node}: {problem}"))
            })
        };
        let mut risks = Vec::from_iter(self.catalog.cluster().nodes.keys().filter_map(risk));
        let groups = [LaneId::CATALOG].into_iter().chain(self.catalog.lanes());
        let mut frail = groups.filter(|group| !self.can_spare_a_copy(*group));
        if let Some(first) = frail.next().map(LaneId::describe) {
            let named = match frail.count() {
                0 => first,
                more => format!("{first} and {more} more"),
            };
            risks.push(format!("{named} cannot spare a copy"));
        }
        risks
    }

    /// In words, all that stands between the cluster and its plan.
    pub fn pending(&self) -> Vec<String> {
        let mut pending = Vec::new();
        if self.catalog.may_lag {
            pending.push(format!(
                "node {} does not have the current catalog",
                self.own
            ));
        } else if self.catalog.lanes().next().is_none() {
            pending.push("the cluster is waiting for its founding peers".into());
        }
        for group in [LaneId::CATALOG].into_iter().chain(self.catalog.lanes()) {
            pending.extend(
                self.unsettled(group)
                    .map(|why| format!("{} {why}", group.describe())),
            );
        }
        let leaving = self
            .catalog
            .cluster()
            .members(|it| it == NodeState::Leaving);
        pending.extend(leaving.map(|node| format!("node {node} is leaving")));
        pending
    }
}
