//! The nodes of a cluster and the placement of its lanes, as the catalog records them.
//! A single node is a cluster of one.
//!
//! This is the desired placement. Each lane's leader changes its Raft group to match.

mod balance;
mod listeners;
#[cfg(test)]
pub(crate) mod tests;

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use millrace_model::{LaneId, NodeId, ReplicaId};
use serde::{Deserialize, Serialize};

use self::balance::Targets;
pub use self::listeners::{ClientProtocol, LISTENERS_MAX, LISTENERS_PROTOCOL, Listener};
use crate::error::Error;

/// The most nodes in one cluster.
pub const NODES_MAX: usize = 9;
/// Cores beyond this many in a cluster share lanes.
pub const LANES_MAX: usize = 1024;
/// Groups and transactional ids hash to this many slots, and a slot's lane coordinates them.
pub const COORDINATOR_SLOTS: usize = 64;
const REMOVED_MAX: usize = 64;

/// Where clients reach a listener.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Address {
    pub host: String,
    pub port: u16,
}

impl fmt::Display for Address {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.host.contains(':') {
            true => write!(formatter, "[{}]:{}", self.host, self.port),
            false => write!(formatter, "{}:{}", self.host, self.port),
        }
    }
}

/// What a node says about itself.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct NodeInfo {
    pub id: NodeId,
    /// Identifies the node's store. It changes when the node's data is wiped.
    pub incarnation: u32,
    pub cores: u32,
    /// Its internal listener. Empty on a single node.
    pub peer: String,
    pub wire: Address,
    pub kafka: Option<Address>,
    /// The newest protocol between nodes that it speaks.
    pub protocol: u16,
}

impl NodeInfo {
    /// Identifies the node's store. It is also the id of each replica that the node founds.
    pub fn store(&self) -> ReplicaId {
        ReplicaId::new(self.id, self.incarnation)
    }
}

/// Whether a node takes lanes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum NodeState {
    Active,
    /// It leads nothing, and keeps only the copies that no other node can take.
    Draining,
    /// It keeps no replicas, and is removed once no Raft group includes it.
    Leaving,
}

impl NodeState {
    /// The word that operators see.
    pub fn as_str(self) -> &'static str {
        ["active", "draining", "leaving"][self as usize]
    }
}

/// One node of the cluster.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Member {
    pub info: NodeInfo,
    pub standing: NodeState,
}

/// Where one lane should be.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct LanePlan {
    /// The replicas that start the lane's Raft group, each from an empty log.
    pub founders: Vec<ReplicaId>,
    /// The first should lead. Empty for a lane that a forced recovery gave up.
    pub nodes: Vec<NodeId>,
    /// Rises whenever the set of nodes changes.
    pub epoch: u64,
}

/// A change that an operator asks for.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum ClusterChange {
    /// Puts a drained node back to work, or lets a removed one join again.
    Add(NodeId),
    Drain(NodeId),
    Remove(NodeId),
    /// Spreads replicas and leaders evenly again.
    Rebalance,
    /// Makes one of a lane's nodes its leader.
    Elect {
        lane: LaneId,
        node: NodeId,
    },
    /// Moves a lane to these nodes. The first leads.
    Reassign {
        lane: LaneId,
        nodes: Vec<NodeId>,
    },
    /// Gives every lane this many copies.
    ReplicationFactor(u8),
}

/// The nodes and lanes of a store.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Cluster {
    /// The store id of the node that began it.
    pub id: u128,
    /// Zero on a node that has never had a `[cluster]` section.
    pub replication_factor: u8,
    pub nodes: BTreeMap<NodeId, Member>,
    /// These may not join again until they are added.
    pub removed: BTreeSet<NodeId>,
    /// The stores that a forced recovery went on without.
    pub written_off: BTreeSet<ReplicaId>,
    /// By lane id.
    pub lanes: Vec<LanePlan>,
    pub(crate) slots: Vec<LaneId>,
}

impl Cluster {
    /// The copies that each lane should have.
    pub fn copies(&self) -> usize {
        let staying = self
            .members(|standing| standing != NodeState::Leaving)
            .count();
        usize::from(self.replication_factor).min(staying).max(1)
    }

    /// The newest protocol that every member speaks, which decides the kinds of entry that may be
    /// written. It never falls, since no node that speaks less is registered.
    pub fn protocol(&self) -> u16 {
        let spoken = self.nodes.values().map(|member| member.info.protocol);
        // Until there are lanes, founders are still registering.
        spoken.min().filter(|_| !self.lanes.is_empty()).unwrap_or(1)
    }

    /// Refuses what needs a protocol that some member does not speak yet.
    pub fn check_protocol(&self, needed: u16) -> Result<(), Error> {
        let mut members = self.nodes.values().map(|member| &member.info);
        match members.find(|info| info.protocol < needed) {
            Some(NodeInfo { id, protocol, .. }) => Err(rejected(format!(
                "this needs protocol {needed} on every node, and node {id} speaks {protocol}; \
                 upgrade it, and unset its cluster.max_protocol"
            ))),
            None => Ok(()),
        }
    }

    /// A new cluster with the same lanes, all on `node`, which has yet to register.
    pub fn restored(&self, id: u128, node: NodeId) -> Self {
        let plan = |old: &LanePlan| LanePlan {
            founders: Vec::new(),
            nodes: Vec::from_iter(old.nodes.first().map(|_| node)),
            epoch: old.epoch.saturating_add(1),
        };
        Self {
            id,
            lanes: self.lanes.iter().map(plan).collect(),
            slots: self.slots.clone(),
            ..Self::default()
        }
    }

    /// The plan of a lane that exists and was not given up.
    pub fn plan(&self, lane: LaneId) -> Option<&LanePlan> {
        let plan = self.lanes.get(lane.0 as usize);
        plan.filter(|plan| !plan.nodes.is_empty())
    }

    /// The lanes that were not given up.
    pub fn lane_ids(&self) -> impl Iterator<Item = LaneId> + '_ {
        let ids = (0..self.lanes.len() as u32).map(LaneId);
        ids.filter(|lane| self.plan(*lane).is_some())
    }

    /// How many slots a lane coordinates.
    pub fn coordinator_slots_of(&self, lane: LaneId) -> usize {
        self.slots.iter().filter(|own| **own == lane).count()
    }

    /// The nodes whose standing passes `test`.
    pub fn members(&self, test: impl Fn(NodeState) -> bool) -> impl Iterator<Item = NodeId> {
        let passed = self
            .nodes
            .values()
            .filter(move |member| test(member.standing));
        passed.map(|member| member.info.id)
    }

    pub fn is_active(&self, node: NodeId) -> bool {
        let member = self.nodes.get(&node);
        member.is_some_and(|member| member.standing == NodeState::Active)
    }

    /// Records what a node says about itself. A new one gets its share of the lanes.
    pub fn register(&mut self, info: &NodeInfo) {
        if info.protocol < self.protocol() {
            return;
        }
        if let Some(member) = self.nodes.get_mut(&info.id) {
            member.info = info.clone();
        } else if !self.removed.contains(&info.id) && self.nodes.len() < NODES_MAX {
            let member = Member {
                info: info.clone(),
                standing: NodeState::Active,
            };
            self.nodes.insert(info.id, member);
            self.rebalance();
        }
    }

    /// Adds lanes until there is one for each active core, and at least `lanes_min`.
    pub fn grow(&mut self, lanes_min: u32) {
        let active = self
            .nodes
            .values()
            .filter(|member| member.standing == NodeState::Active);
        let cores = active.fold(0, |cores: u32, member| {
            cores.saturating_add(member.info.cores)
        });
        let wanted = cores.max(lanes_min) as usize;
        let added = wanted.saturating_sub(self.lane_ids().count());
        let (first, end) = (self.lanes.len(), (self.lanes.len() + added).min(LANES_MAX));
        if first < end && cores > 0 {
            self.lanes.resize(end, LanePlan::default());
            self.place(first);
            for plan in &mut self.lanes[first..] {
                let founder = |node: &NodeId| self.nodes[node].info.store();
                plan.founders = plan.nodes.iter().map(founder).collect();
            }
        }
        self.assign_slots();
    }

    /// Removes a leaving node once no Raft group includes it.
    pub fn forget(&mut self, node: NodeId) {
        self.nodes.remove(&node);
        if self.removed.len() == REMOVED_MAX {
            self.removed.pop_first();
        }
        self.removed.insert(node);
    }

    /// After a forced recovery: shuts the `lost` stores out for good, and gives up the lanes that
    /// no other node `holds`, whatever their plans were. An emptied node can join again.
    pub fn write_off(&mut self, lost: &[ReplicaId], holds: impl Fn(LaneId, NodeId) -> bool) {
        let is_lost = |member: &&Member| lost.contains(&member.info.store());
        let nodes = self.nodes.values().filter(is_lost);
        let nodes: Vec<NodeId> = nodes.map(|member| member.info.id).collect();
        if nodes.is_empty() {
            return;
        }
        self.written_off.extend(lost);
        self.nodes.retain(|node, _| !nodes.contains(node));
        let lanes = (0..).map(LaneId).zip(&mut self.lanes);
        for (lane, plan) in lanes.filter(|(_, plan)| !plan.nodes.is_empty()) {
            plan.nodes =
                Vec::from_iter(self.nodes.keys().copied().filter(|node| holds(lane, *node)));
            plan.epoch += 1;
        }
        if self
            .members(|standing| standing == NodeState::Active)
            .next()
            .is_none()
        {
            self.nodes
                .values_mut()
                .for_each(|member| member.standing = NodeState::Active);
        }
        self.rebalance();
        self.grow(1);
    }

    /// Makes an operator's change, or refuses it and changes nothing.
    pub fn change(&mut self, change: &ClusterChange) -> Result<(), Error> {
        match change {
            ClusterChange::Add(node) if !self.nodes.contains_key(node) => {
                self.removed.remove(node);
                return Ok(());
            }
            ClusterChange::Add(node) => self.set_standing(*node, NodeState::Active)?,
            ClusterChange::Drain(node) => self.set_standing(*node, NodeState::Draining)?,
            ClusterChange::Remove(node) if self.removed.contains(node) => return Ok(()),
            ClusterChange::Remove(node) => self.set_standing(*node, NodeState::Leaving)?,
            ClusterChange::Rebalance => {}
            ClusterChange::ReplicationFactor(factor) => self.replication_factor = (*factor).max(1),
            ClusterChange::Elect { lane, node } => {
                let mut nodes = self.known_plan(*lane)?.nodes.clone();
                match nodes.iter().position(|own| own == node) {
                    Some(at) if self.is_active(*node) => nodes.swap(0, at),
                    _ => {
                        return Err(rejected(format!(
                            "node {node} has no active copy of lane {lane}"
                        )));
                    }
                }
                self.assign(lane.0 as usize, nodes);
                return Ok(());
            }
            ClusterChange::Reassign { lane, nodes } => {
                self.known_plan(*lane)?;
                let active: BTreeSet<_> =
                    nodes.iter().filter(|node| self.is_active(**node)).collect();
                let copies = self.copies();
                if nodes.len() != copies || active.len() != copies {
                    return Err(rejected(format!("name {copies} different active nodes")));
                }
                self.assign(lane.0 as usize, nodes.clone());
                return Ok(());
            }
        }
        self.rebalance();
        Ok(())
    }

    fn known_plan(&self, lane: LaneId) -> Result<&LanePlan, Error> {
        self.plan(lane)
            .ok_or_else(|| rejected(format!("there is no lane {lane}")))
    }

    fn set_standing(&mut self, node: NodeId, standing: NodeState) -> Result<(), Error> {
        let alone = self
            .members(|standing| standing == NodeState::Active)
            .all(|other| other == node);
        let Some(member) = self.nodes.get_mut(&node) else {
            return Err(rejected(format!("node {node} is not in the cluster")));
        };
        if standing != NodeState::Active && alone {
            return Err(rejected(format!("node {node} is the last active one")));
        }
        member.standing = standing;
        Ok(())
    }

    fn rebalance(&mut self) {
        self.place(self.lanes.len());
    }

    /// Places every lane that has nodes, and the new ones from `first_new` on.
    fn place(&mut self, first_new: usize) {
        let active = self.members(|standing| standing == NodeState::Active);
        let cores = |node: NodeId| (node, self.nodes[&node].info.cores.max(1) as usize);
        let targets = Targets {
            cores: active.map(cores).collect(),
            draining: self
                .members(|standing| standing == NodeState::Draining)
                .collect(),
            copies: self.copies(),
        };
        if targets.cores.is_empty() {
            return;
        }
        let is_placed = |lane: &usize| *lane >= first_new || !self.lanes[*lane].nodes.is_empty();
        let ids = Vec::from_iter((0..self.lanes.len()).filter(is_placed));
        let mut lanes = Vec::from_iter(ids.iter().map(|&id| self.lanes[id].nodes.clone()));
        balance::spread(&mut lanes, &targets);
        for (id, nodes) in ids.into_iter().zip(lanes) {
            self.assign(id, nodes);
        }
    }

    fn assign(&mut self, lane: usize, nodes: Vec<NodeId>) {
        let plan = &mut self.lanes[lane];
        if BTreeSet::from_iter(&plan.nodes) != BTreeSet::from_iter(&nodes) {
            plan.epoch += 1;
        }
        plan.nodes = nodes;
    }

    /// Assigns coordinator slots to lanes. A slot never moves while its lane exists, because its
    /// groups' state is there.
    fn assign_slots(&mut self) {
        let lanes: Vec<LaneId> = self.lane_ids().collect();
        if lanes.is_empty() {
            return;
        }
        let lane_of = |slot: usize| {
            let kept = self.slots.get(slot).filter(|lane| lanes.contains(lane));
            *kept.unwrap_or(&lanes[slot % lanes.len()])
        };
        self.slots = (0..COORDINATOR_SLOTS).map(lane_of).collect();
    }
}

fn rejected(reason: String) -> Error {
    Error::ClusterRejected { reason }
}
