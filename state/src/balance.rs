//! Spreading lanes over nodes: copies evenly, leaders in proportion to cores, and as few moves as
//! that allows.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use crate::NodeId;
use crate::cluster::{Cluster, Standing};

/// The nodes of each lane being placed. The first of each leads.
type Lanes = Vec<Vec<NodeId>>;

impl Cluster {
    /// Places every lane that has nodes, and the new ones from `first_new` on.
    pub(crate) fn place(&mut self, first_new: usize) {
        let is_placed = |lane: &usize| *lane >= first_new || !self.lanes[*lane].nodes.is_empty();
        let ids: Vec<usize> = (0..self.lanes.len()).filter(is_placed).collect();
        let mut lanes: Lanes = ids.iter().map(|&id| self.lanes[id].nodes.clone()).collect();
        let active: Vec<NodeId> = self
            .members(|standing| standing == Standing::Active)
            .collect();
        if active.is_empty() {
            return;
        }
        self.fill(&mut lanes, &active);
        while move_a_copy(&mut lanes, &active) {}
        for nodes in &mut lanes {
            nodes.sort_by_key(|node| !active.contains(node));
        }
        let cores = |node: &NodeId| (*node, self.nodes[node].info.cores.max(1) as usize);
        let cores = active.iter().map(cores).collect();
        while move_a_leader(&mut lanes, &cores) {}
        for (id, nodes) in ids.into_iter().zip(lanes) {
            self.assign(id, nodes);
        }
    }

    /// Gives each lane its number of copies, on draining nodes only if active ones are too few.
    fn fill(&self, lanes: &mut Lanes, active: &[NodeId]) {
        let copies = self.copies();
        let draining: Vec<NodeId> = self
            .members(|standing| standing == Standing::Draining)
            .collect();
        for lane in 0..lanes.len() {
            let before = std::mem::take(&mut lanes[lane]);
            let mut nodes: Vec<NodeId> = before
                .iter()
                .copied()
                .filter(|node| active.contains(node))
                .collect();
            nodes.truncate(copies);
            for candidates in [active, &draining] {
                while nodes.len() < copies
                    && let Some(node) = (candidates.iter().filter(|node| !nodes.contains(node)))
                        .min_by_key(|node| (!before.contains(node), copies_on(lanes, **node)))
                {
                    nodes.push(*node);
                }
            }
            lanes[lane] = nodes;
        }
    }
}

fn copies_on(lanes: &Lanes, node: NodeId) -> usize {
    lanes.iter().filter(|nodes| nodes.contains(&node)).count()
}

/// Moves one copy from the fullest node to the emptiest, if they differ by more than one.
fn move_a_copy(lanes: &mut Lanes, active: &[NodeId]) -> bool {
    let mut loads: Vec<_> = active
        .iter()
        .map(|&node| (copies_on(lanes, node), node))
        .collect();
    loads.sort_unstable();
    let ((least, to), (most, from)) = (loads[0], loads[loads.len() - 1]);
    // The newest lanes hold the least data, and a follower's copy moves without an election.
    let movable = lanes
        .iter_mut()
        .rev()
        .filter(|nodes| nodes.contains(&from) && !nodes.contains(&to));
    match movable.min_by_key(|nodes| nodes[0] == from) {
        Some(nodes) if most > least + 1 => {
            nodes.retain(|node| *node != from);
            nodes.push(to);
            true
        }
        _ => false,
    }
}

/// Passes one leadership from a busier node to an idler one, through other nodes if the two share
/// no lane that the first leads.
fn move_a_leader(lanes: &mut Lanes, cores: &BTreeMap<NodeId, usize>) -> bool {
    let led = |lanes: &Lanes, node: NodeId| lanes.iter().filter(|nodes| nodes[0] == node).count();
    for (&from, &from_cores) in cores {
        let from_led = led(lanes, from);
        let mut seen = BTreeSet::from([from]);
        let mut paths = VecDeque::from([(from, Vec::new())]);
        while let Some((at, path)) = paths.pop_front() {
            if (led(lanes, at) + 1) * from_cores < from_led * cores[&at] {
                for (lane, position) in path {
                    let nodes: &mut Vec<NodeId> = &mut lanes[lane];
                    nodes.swap(0, position);
                }
                return true;
            }
            for (lane, nodes) in lanes
                .iter()
                .enumerate()
                .rev()
                .filter(|(_, nodes)| nodes[0] == at)
            {
                for (position, node) in nodes.iter().enumerate() {
                    if cores.contains_key(node) && seen.insert(*node) {
                        paths.push_back((*node, [&path[..], &[(lane, position)]].concat()));
                    }
                }
            }
        }
    }
    false
}

#[cfg(test)]
pub(crate) mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::cluster::{Address, ClusterChange, NodeInfo};

    fn info(id: u32, cores: u32) -> NodeInfo {
        NodeInfo {
            id: NodeId(id),
            incarnation: id,
            cores,
            peer: String::new(),
            wire: Address::default(),
            kafka: None,
            protocol: 1,
        }
    }

    pub(crate) fn founded(cores: &[u32]) -> Cluster {
        let mut cluster = Cluster {
            replication_factor: 3,
            ..Cluster::default()
        };
        (1..)
            .zip(cores)
            .for_each(|(id, cores)| cluster.register(&info(id, *cores)));
        cluster.grow(1);
        cluster
    }

    fn led(cluster: &Cluster, node: u32) -> usize {
        let leads = cluster
            .lanes
            .iter()
            .filter(|plan| plan.nodes[0] == NodeId(node));
        leads.count()
    }

    #[test]
    fn each_core_leads_one_lane() {
        let cluster = founded(&[1, 2, 4]);
        assert_eq!([1, 2, 3].map(|node| led(&cluster, node)), [1, 2, 4]);
        let cluster = founded(&[2; 5]);
        assert_eq!([1, 2, 3, 4, 5].map(|node| led(&cluster, node)), [2; 5]);
    }

    #[test]
    fn a_forced_recovery_goes_by_the_copies_that_exist_and_not_by_the_plans() {
        let mut cluster = founded(&[2; 5]);
        let is_planned = |plan: &crate::cluster::LanePlan| plan.nodes.contains(&NodeId(1));
        let unplanned: Vec<bool> = cluster.lanes.iter().map(|plan| !is_planned(plan)).collect();
        let lost = [2, 3, 4, 5].map(|node| info(node, 2).store());
        cluster.write_off(&lost, |lane, _| unplanned[lane.0 as usize]);
        assert_eq!(
            Vec::from_iter(cluster.lanes.iter().map(is_planned)),
            unplanned
        );
    }

    #[test]
    fn a_forced_recovery_gives_up_only_the_lanes_that_no_survivor_has() {
        let mut cluster = founded(&[2; 5]);
        let had: Vec<bool> = cluster
            .lanes
            .iter()
            .map(|plan| plan.nodes.contains(&NodeId(1)))
            .collect();
        let plans = cluster.lanes.clone();
        cluster.write_off(
            &[2, 3, 4, 5].map(|node| info(node, 2).store()),
            |lane, node| plans[lane.0 as usize].nodes.contains(&node),
        );
        let has: Vec<bool> = cluster
            .lanes
            .iter()
            .map(|plan| plan.nodes == [NodeId(1)])
            .collect();
        assert_eq!(has, had);
        assert!(
            cluster
                .slots
                .iter()
                .all(|lane| cluster.plan(*lane).is_some())
        );
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: proptest::test_runner::RngSeed::Fixed(7),
            failure_persistence: None,
            ..ProptestConfig::default()
        })]

        #[test]
        fn every_change_leaves_lanes_whole_even_and_at_rest(
            cores in proptest::collection::vec(1..4u32, 1..6),
            steps in proptest::collection::vec((0..4u8, 1..8u32), 0..10),
        ) {
            let mut cluster = founded(&cores);
            for (step, id) in steps {
                let node = NodeId(id);
                let _ = match step {
                    0 => cluster.change(&ClusterChange::Drain(node)),
                    1 => cluster.change(&ClusterChange::Remove(node)),
                    2 => cluster.change(&ClusterChange::Add(node)),
                    _ if cluster.nodes.contains_key(&node) => Ok(()),
                    _ => {
                        cluster.register(&info(id, 2));
                        Ok(())
                    }
                };
                cluster.grow(1);
                let lanes: Lanes = cluster.lanes.iter().map(|plan| plan.nodes.clone()).collect();
                for nodes in &lanes {
                    prop_assert_eq!(BTreeSet::from_iter(nodes).len(), cluster.copies());
                    prop_assert!(cluster.is_active(nodes[0]));
                }
                let active = cluster.members(|standing| standing == Standing::Active);
                let loads: Vec<usize> = active.map(|node| copies_on(&lanes, node)).collect();
                prop_assert!(loads.iter().max().unwrap() - loads.iter().min().unwrap() <= 1);
                let before = cluster.clone();
                cluster.change(&ClusterChange::Rebalance).unwrap();
                prop_assert_eq!(&cluster, &before);
            }
        }
    }
}
