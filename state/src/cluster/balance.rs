//! Spreading lanes over nodes: copies evenly, leaders in proportion to cores, and as few moves as
//! that allows.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use millrace_model::NodeId;

/// The nodes of each lane being placed. The first of each leads.
pub(super) type Lanes = Vec<Vec<NodeId>>;

/// The nodes that lanes may be placed on.
pub(super) struct Targets {
    /// The cores of each active node. There is at least one such node.
    pub cores: BTreeMap<NodeId, usize>,
    pub draining: Vec<NodeId>,
    /// How many replicas each lane gets.
    pub copies: usize,
}

/// Gives each lane its replicas and its leader.
pub(super) fn spread(lanes: &mut Lanes, targets: &Targets) {
    let active = Vec::from_iter(targets.cores.keys().copied());
    fill(lanes, &active, &targets.draining, targets.copies);
    while move_a_copy(lanes, &active) {}
    for nodes in lanes.iter_mut() {
        nodes.sort_by_key(|node| !active.contains(node));
    }
    while move_a_leader(lanes, &targets.cores) {}
}

/// Gives each lane its number of copies, on draining nodes only if active ones are too few.
fn fill(lanes: &mut Lanes, active: &[NodeId], draining: &[NodeId], copies: usize) {
    for lane in 0..lanes.len() {
        let before = std::mem::take(&mut lanes[lane]);
        let mut nodes: Vec<NodeId> = before
            .iter()
            .copied()
            .filter(|node| active.contains(node))
            .collect();
        nodes.truncate(copies);
        for candidates in [active, draining] {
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

pub(super) fn copies_on(lanes: &Lanes, node: NodeId) -> usize {
    lanes.iter().filter(|nodes| nodes.contains(&node)).count()
}

/// Moves one replica from the node that has most to the one that has fewest, if they differ by more
/// than one.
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

/// Moves one lane's leadership from a busier node to an idler one. If the busier node leads no lane
/// that they share, it moves several along a chain of nodes.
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
