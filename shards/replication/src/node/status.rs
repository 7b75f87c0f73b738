//! What each node says of itself, and the routes that follow.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use millrace_state::clock::PeerClocks;
use millrace_state::cluster::NodeInfo;
use millrace_state::{LaneId, NodeId, ReplicaId};
use serde::{Deserialize, Serialize};

/// How long a node counts as just lost. It is about as long as Kafka takes to notice a death.
const JUST_LOST: Duration = Duration::from_secs(10);

/// Begins the problem in a node's report of the catalog while it serves no clients for that reason.
/// A status has no other room for this that 0.1.0 can read.
pub const CUT_OFF: &str = "it is cut off from the catalog, and serves no clients";

/// A leader's account of its group.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct LeaderStatus {
    pub voters: Vec<ReplicaId>,
    pub learners: Vec<ReplicaId>,
    /// The nodes whose voters answer and keep up, the leader's too.
    pub in_sync: Vec<NodeId>,
    /// The epoch of the group's plan, once its members are exactly those of the plan.
    pub settled_epoch: Option<u64>,
}

impl LeaderStatus {
    /// Voters and learners.
    pub fn members(&self) -> impl Iterator<Item = ReplicaId> {
        self.voters.iter().chain(&self.learners).copied()
    }
}

/// A node's part in one Raft group.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ReplicaStatus {
    /// `None` while it has no working copy.
    pub replica: Option<ReplicaId>,
    /// Its copy has unreadable blocks, and wants to be rebuilt.
    pub is_damaged: bool,
    /// It has no space for records, or for a copy.
    pub is_full: bool,
    /// Set on the leader, with its term.
    pub leading: Option<(u64, LeaderStatus)>,
    /// Why it lacks a working copy that it should have.
    pub problem: Option<String>,
    /// The last term and index of a copy that is there, but takes no part: a forced recovery has
    /// fenced it, or its disk has failed. The greatest if it cannot be read for now.
    pub idle_end: Option<(u64, u64)>,
}

/// What a node tells all the others: when it changes, and ten times a second.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct NodeStatus {
    pub info: NodeInfo,
    /// Zero until it has a catalog.
    pub cluster_id: u128,
    /// Whether its store has never held anything.
    pub is_empty: bool,
    pub is_stopping: bool,
    /// Of the catalog that all its shards have.
    pub catalog_version: u64,
    pub reports: BTreeMap<LaneId, ReplicaStatus>,
    /// The members' internal addresses, for a node that has no catalog yet.
    pub contacts: Vec<(NodeId, String)>,
    /// The nodes that may not join, since those no longer follow the catalog.
    pub removed: Vec<NodeId>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
struct Route {
    term: u64,
    leader: Option<NodeId>,
}

/// The cluster as this node last heard of it.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ClusterStatus {
    /// Of the nodes that are live, this one among them.
    pub statuses: BTreeMap<NodeId, Arc<NodeStatus>>,
    pub addresses: BTreeMap<NodeId, Arc<str>>,
    /// This node's replicas of lower lanes may take part in their groups.
    pub lanes_founded: u32,
    /// What the live nodes' wall clocks say of this one's.
    pub clocks: PeerClocks,
    /// When it was put together. With users, a new one follows at least twice a second.
    pub made_at: Duration,
    routes: BTreeMap<LaneId, Route>,
    /// When each node that was just lost was first missed.
    lost: BTreeMap<NodeId, Duration>,
}

impl ClusterStatus {
    /// The status that follows this one, now that these nodes are live.
    pub fn next(&self, statuses: BTreeMap<NodeId, Arc<NodeStatus>>, now: Duration) -> Self {
        let mut lost = self.lost.clone();
        lost.extend(self.statuses.keys().map(|node| (*node, now)));
        lost.retain(|node, at| !statuses.contains_key(node) && now < *at + JUST_LOST);
        let mut routes = self.routes.clone();
        routes.values_mut().for_each(|route| route.leader = None);
        for (&node, status) in &statuses {
            for (&group, report) in &status.reports {
                let route = routes.entry(group).or_default();
                if let Some((term, _)) = report.leading
                    && term >= route.term
                {
                    (route.term, route.leader) = (term, Some(node));
                }
            }
        }
        Self {
            statuses,
            routes,
            lost,
            made_at: self.made_at,
            ..Self::default()
        }
    }

    /// The live node that leads a lane, or the catalog.
    pub fn leader(&self, group: LaneId) -> Option<NodeId> {
        self.routes.get(&group)?.leader
    }

    /// The term of the group's latest known leader, or 0. It never falls.
    pub fn term(&self, group: LaneId) -> u64 {
        self.routes.get(&group).map_or(0, |route| route.term)
    }

    /// What the group's leader says of it.
    pub fn leading(&self, group: LaneId) -> Option<&LeaderStatus> {
        let report = self.report(self.leader(group)?, group)?;
        report.leading.as_ref().map(|(_, leading)| leading)
    }

    /// `None` unless the node is live.
    pub fn status(&self, node: NodeId) -> Option<&NodeStatus> {
        self.statuses.get(&node).map(|status| &**status)
    }

    /// Whether the node is not live, and was a few seconds ago.
    pub fn is_just_lost(&self, node: NodeId) -> bool {
        self.lost.contains_key(&node)
    }

    /// Whether this node has been without a majority of the cluster's `nodes` for a few seconds.
    pub fn is_cut_off(&self, nodes: usize) -> bool {
        2 * (self.statuses.len() + self.lost.len()) <= nodes
    }

    /// Whether a live node says that it serves no clients, since its users may be out of date.
    pub fn refuses_clients(&self, node: NodeId) -> bool {
        let problem = self
            .report(node, LaneId::CATALOG)
            .and_then(|it| it.problem.as_ref());
        problem.is_some_and(|problem| problem.starts_with(CUT_OFF))
    }

    /// Of every live node.
    pub fn statuses(&self) -> impl Iterator<Item = &NodeStatus> {
        self.statuses.values().map(|status| &**status)
    }

    /// Whether a live node says that it no longer has this copy, or that the copy is damaged.
    pub(crate) fn is_copy_gone(&self, copy: ReplicaId, group: LaneId) -> bool {
        self.report(copy.node(), group).is_some_and(|report| {
            report.is_damaged || (report.replica != Some(copy) && report.idle_end.is_none())
        })
    }

    /// Whether the node is live, and out of space for some group.
    pub fn is_full(&self, node: NodeId) -> bool {
        let status = self.status(node);
        status.is_some_and(|status| status.reports.values().any(|report| report.is_full))
    }

    /// Whether the group's leader is out of space, or so many voters that the rest are no majority.
    pub fn lacks_space(&self, group: LaneId) -> bool {
        let (Some(leader), Some(leading)) = (self.leader(group), self.leading(group)) else {
            return false;
        };
        let is_full = |node| Some(self.report(node, group)?.is_full);
        let voters = (leading.voters.iter()).filter_map(|voter| is_full(voter.node()));
        let (live, full) = (voters.clone().count(), voters.filter(|is| *is).count());
        is_full(leader) == Some(true) || (full > 0 && 2 * (live - full) <= leading.voters.len())
    }

    pub fn report(&self, node: NodeId, group: LaneId) -> Option<&ReplicaStatus> {
        self.status(node)?.reports.get(&group)
    }
}
