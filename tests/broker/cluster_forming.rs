//! How nodes become a cluster.

use std::process::Command;

use rustix::process::Signal;

use crate::support::{Batch, Client, Cluster, Setup, eventually, http_get};

#[test]
fn three_nodes_form_a_cluster_and_a_record_survives_the_death_of_its_leader() {
    let mut cluster = Cluster::start(3);
    cluster.any().client().create("t", 1);
    let lane = cluster.lane_of(&Batch::of("t", 0, ["before"]).numbered("p", 0, 1));
    let leader = cluster.leader(lane);
    cluster.kill(leader);

    assert_eq!(
        cluster.publish(&Batch::of("t", 0, ["after"]).numbered("p", 0, 2)),
        1
    );
    let mut client = cluster.node(cluster.leader(lane)).client();
    assert_eq!(client.read_text("t", 0), ["before", "after"]);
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
struct Script(crate::support::Broker);

impl Drop for Script {
    fn drop(&mut self) {
        if self.0.is_running() {
            self.0.signal(Signal::TERM);
            self.0.exit();
        }
    }
}
