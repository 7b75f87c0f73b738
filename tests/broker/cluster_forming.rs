//! How nodes become a cluster.

use std::ops::Range;
use std::process::Command;

use rustix::process::Signal;

use crate::support::cluster::{as_node, internal_address};
use crate::support::{
    Batch, Broker, Client, Cluster, Setup, assert_mentions, eventually, http_get,
};

#[test]
fn three_nodes_form_a_cluster_and_a_record_survives_the_death_of_its_leader() {
    let mut cluster = Cluster::start(3);
    cluster.create("t", 1, "");
    let lane = cluster.lane_of(&Batch::of("t", 0, ["before"]).idempotent("p", 0, 1));
    let leader = cluster.leader(lane);
    cluster.kill(leader);

    assert_eq!(
        cluster.publish(&Batch::of("t", 0, ["after"]).idempotent("p", 0, 2)),
        1
    );
    assert_eq!(cluster.texts("t", 0), ["before", "after"]);
    cluster.boot(leader);
    cluster.wait_writable();
    cluster.ids().into_iter().for_each(|id| cluster.stop(id));
}

#[test]
fn the_example_script_starts_three_nodes_and_stops_them() {
    let setup = Setup::new();
    // The setups of this process keep the second number under 251.
    let process = std::process::id();
    let subnet = format!("127.{}.{}", 251 + process / 256 % 4, process % 256);
    let mut command = Command::new(concat!(
        env!("CARGO_MANIFEST_DIR"),
        "/examples/three-nodes.sh"
    ));
    command.arg(setup.dir()).env("SUBNET", &subnet);
    command.env("MILLRACE", env!("CARGO_BIN_EXE_millrace"));
    let mut script = Script(setup.spawn(command));
    eventually("the script to report", || {
        assert!(script.0.is_running());
        script.0.stdout().contains("the cluster is writable")
    });
    let address = |node, port| format!("{subnet}.{node}:{port}").parse().unwrap();
    assert!((1..=3).all(|node| http_get(address(node, 9080), "/live").0 == 200));
    Client::connect(address(2, 9000)).create("t", 3);

    script.0.signal(Signal::TERM);
    script.0.exit().success();
    for node in 1..=3 {
        let log = std::fs::read_to_string(setup.dir().join(format!("node{node}.log"))).unwrap();
        assert!(log.contains("millrace stopped {"), "{log}");
    }
}

/// Asks the script to stop its nodes, which a SIGKILL would leave running.
struct Script(Broker);

impl Drop for Script {
    fn drop(&mut self) {
        if self.0.is_running() {
            self.0.signal(Signal::TERM);
            self.0.exit();
        }
    }
}

/// Writes one more record to each partition of `t` in each of `rounds`.
pub fn write_rounds(cluster: &Cluster, partitions: i32, rounds: Range<u64>) {
    for (round, partition) in rounds.flat_map(|round| (0..partitions).map(move |p| (round, p))) {
        let batch = Batch::of("t", partition, [format!("{partition}.{round}")]);
        assert_eq!(cluster.publish(&batch.idempotent("p", 0, round + 1)), round);
    }
}

pub fn assert_rounds(cluster: &Cluster, partitions: i32, rounds: u64) {
    for partition in 0..partitions {
        let expected: Vec<_> = (0..rounds)
            .map(|round| format!("{partition}.{round}"))
            .collect();
        assert_eq!(cluster.texts("t", partition), expected);
    }
}

#[test]
fn five_nodes_with_different_core_counts_keep_five_copies_and_outlive_two() {
    let mut cluster = Cluster::start_with(5, |id, setup| {
        setup
            .shards([1, 2, 1, 3, 1][id as usize - 1])
            .set("cluster.replication_factor", 5)
    });
    cluster.create("t", 8, "");
    write_rounds(&cluster, 8, 0..2);
    (0..8).for_each(|lane| cluster.wait_in_sync(lane, 5));
    cluster.kill(1);
    cluster.kill(4);
    write_rounds(&cluster, 8, 2..4);
    assert_rounds(&cluster, 8, 4);
}

#[test]
fn a_node_comes_back_on_fewer_and_on_more_cores() {
    let mut cluster = Cluster::start_with(3, |id, setup| setup.shards(if id == 1 { 2 } else { 1 }));
    cluster.create("t", 4, "");
    for (round, shards) in [(0, 1), (1, 3)] {
        write_rounds(&cluster, 4, round..round + 1);
        cluster.kill(1);
        cluster.configure(1, cluster.setup(1).clone().shards(shards));
        cluster.boot(1);
        cluster.wait_writable();
        (0..4).for_each(|lane| cluster.wait_in_sync(lane, 3));
    }
    cluster.kill(2);
    write_rounds(&cluster, 4, 2..3);
    assert_rounds(&cluster, 4, 3);
}

#[test]
fn a_single_node_with_data_grows_into_a_cluster_that_outlives_it() {
    let mut cluster = Cluster::default();
    cluster.adopt(1, Setup::new().start());
    cluster.create("t", 4, "");
    write_rounds(&cluster, 4, 0..2);
    cluster.stop(1);

    let first = as_node(cluster.setup(1).clone(), 1);
    let own = format!("1@{}", internal_address(&first));
    let with_other = first.clone().set(
        "cluster.peers",
        [own.clone(), format!("2@{}:1", first.host())],
    );
    assert_mentions(&with_other.refusal(), &["list only this node"]);
    cluster.configure(1, first.set("cluster.peers", [own]));
    cluster.boot(1);
    cluster.join(2, |setup| setup);
    cluster.join(3, |setup| setup);
    write_rounds(&cluster, 4, 2..3);
    cluster.wait_writable();
    (0..4).for_each(|lane| cluster.wait_in_sync(lane, 3));

    cluster.kill(1);
    write_rounds(&cluster, 4, 3..4);
    assert_rounds(&cluster, 4, 4);
    cluster.wait_writable();
}

#[test]
fn a_node_is_fenced_until_it_has_a_majority_and_says_why() {
    let assert_fenced = |node: &Broker| {
        assert_eq!(node.probe("/live").0, 200);
        for route in ["/ready", "/writable"] {
            eventually("the reason", || {
                let (status, reasons) = node.probe(route);
                status == 503 && reasons.contains("cannot reach a majority")
            });
        }
        let refused = node
            .client()
            .try_publish(&Batch::of("t", 0, ["fenced"]))
            .unwrap_err();
        assert!(refused.is_retryable, "{refused:?}");
    };
    let mut cluster = Cluster::plan(3, |_, setup| setup);
    cluster.boot(1);
    assert_fenced(cluster.node(1));
    (2..=3).for_each(|id| cluster.boot(id));
    cluster.wait_writable();
    cluster.create("t", 1, "");
    write_rounds(&cluster, 1, 0..1);

    (1..=3).for_each(|id| cluster.kill(id));
    cluster.boot(2);
    assert_fenced(cluster.node(2));
    cluster.boot(3);
    cluster.wait_writable();
    assert_rounds(&cluster, 1, 1);
}
