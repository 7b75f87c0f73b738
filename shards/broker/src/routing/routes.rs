//! Where things are, as clients are told: the catalog's plan, read together with the nodes' statuses.
//! Every protocol takes its routes from here.

use std::sync::Arc;

use millrace_replication::cluster::{ClusterStatus, Context};
use millrace_state::cluster::{Address, ClientProtocol, Listener, NodeInfo};
use millrace_state::{Catalog, LaneId, NodeId, Placement};

use crate::lane::leader_epoch;

/// The cluster's nodes and lanes as one shard knew them at one moment. It says nothing of topics.
pub struct Routes {
    own: NodeId,
    protocol: u16,
    is_clustered: bool,
    pub(crate) catalog: Arc<Catalog>,
    pub(crate) cluster_status: Arc<ClusterStatus>,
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

    /// Compares the epoch that a client believes in, or -1 for none, with the partition's. A client may
    /// learn that this node leads before its routes say so; the lane itself then decides.
    pub fn check_epoch(&self, place: Placement, believed: i32) -> Result<(), EpochMismatch> {
        if believed < 0 {
            return Ok(());
        }
        let known = self.leader_epoch(place).unwrap_or(-1);
        if believed < known {
            Err(EpochMismatch::Fenced)
        } else if believed > known && self.leads(place.lane) {
            Err(EpochMismatch::Unknown)
        } else {
            Ok(())
        }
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

    /// Where a client that came in by `listener` reaches `node`: at its listener of the same name.
    /// `None` if it has none, since the client may be unable to use any other, or not meant to.
    pub fn address<'a>(&'a self, node: NodeId, listener: &'a Listener) -> Option<&'a Address> {
        match listener.protocol {
            _ if node == self.own => Some(&listener.address),
            ClientProtocol::Wire if !listener.is_extra() => Some(&self.info(node)?.wire),
            ClientProtocol::Kafka if !listener.is_extra() => self.info(node)?.kafka.as_ref(),
            _ => {
                let mut theirs = self.listeners(node).iter();
                theirs.find(|it| listener.matches(it)).map(|it| &it.address)
            }
        }
    }

    /// A node's RocketMQ listeners and `[[listeners]]`, as it last registered them.
    pub fn listeners(&self, node: NodeId) -> &[Listener] {
        self.catalog.listeners(node)
    }

    pub fn is_live(&self, node: NodeId) -> bool {
        self.cluster_status.status(node).is_some()
    }

    /// The live members that are neither drained nor leaving, as clients of `listener` reach them.
    /// If there is none, it is this node.
    pub fn serving<'a>(&'a self, listener: &'a Listener) -> Vec<(NodeId, &'a Address)> {
        let cluster = self.catalog.cluster();
        let members = cluster.nodes.keys().copied();
        let active = members.filter(|node| cluster.is_active(*node) && self.is_live(*node));
        let reachable = |node| Some((node, self.address(node, listener)?));
        let mut nodes = Vec::from_iter(active.filter_map(reachable));
        if nodes.is_empty() {
            nodes.push((self.own, &listener.address));
        }
        nodes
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
}

/// How the leader epoch that a client believes in differs from its partition's.
#[derive(Clone, Copy, Debug)]
pub enum EpochMismatch {
    /// It is older.
    Fenced,
    /// It is newer.
    Unknown,
}
