//! The placement of lanes as nodes come and go.

use proptest::prelude::*;

use super::balance::{Lanes, copies_on};
use super::*;

pub(crate) fn info(id: u32, cores: u32) -> NodeInfo {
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
            let active = cluster.members(|standing| standing == NodeState::Active);
            let loads: Vec<usize> = active.map(|node| copies_on(&lanes, node)).collect();
            prop_assert!(loads.iter().max().unwrap() - loads.iter().min().unwrap() <= 1);
            let before = cluster.clone();
            cluster.change(&ClusterChange::Rebalance).unwrap();
            prop_assert_eq!(&cluster, &before);
        }
    }
}
