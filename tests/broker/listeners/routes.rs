//! Every address that a client is told belongs to a listener with the name of its own.

use std::collections::BTreeSet;

use kafka_protocol::messages::{DescribeClusterRequest, FindCoordinatorRequest};
use serde_json::{Value, json};

use super::{address, connect, with_listeners};
use crate::support::command::*;
use crate::support::kafka::{self, Kafka, text};
use crate::support::payload::request_line;
use crate::support::{Batch, Broker, Client, Cluster, Setup, assert_mentions, eventually};

const LIST_NODES: u16 = 0x4008;
const LEADER_NOT_AVAILABLE: i16 = 5;
const EXTRA: [(&str, &str, &str); 2] = [("w", "wire", ""), ("k", "kafka", "")];
/// Enough for each lane to coordinate one.
const GROUPS: std::ops::Range<u32> = 0..16;

fn start(adjust: impl Fn(u32, Setup) -> Setup) -> Cluster {
    let cluster = Cluster::start_with(3, adjust);
    cluster.create("t", 3, "");
    cluster.wait_balanced();
    cluster
}

/// For each kind of reply, the addresses in it.
fn told_over_kafka(broker: &Broker, listener: &str) -> Vec<BTreeSet<String>> {
    let mut client = Kafka::connect(broker.listener(listener).unwrap());
    let metadata = client.call(12, &kafka::metadata(&["t"])).brokers;
    let described = client.call(0, &DescribeClusterRequest::default()).brokers;
    let keys = Vec::from_iter(GROUPS.map(|group| text(&format!("g{group}"))));
    let found = client.call(
        4,
        &FindCoordinatorRequest::default().with_coordinator_keys(keys),
    );
    let found = found.coordinators.iter().filter(|it| it.error_code == 0);
    vec![
        (metadata.iter().map(|it| format!("{}:{}", it.host, it.port))).collect(),
        (described
            .iter()
            .map(|it| format!("{}:{}", it.host, it.port)))
        .collect(),
        found.map(|it| format!("{}:{}", it.host, it.port)).collect(),
    ]
}

/// The same over Wire v2. A request that the node serves itself counts as its own address.
fn told_over_wire(broker: &Broker, listener: &str) -> Vec<BTreeSet<String>> {
    let mut client = Client::connect(broker.listener(listener).unwrap());
    let mut told = |command, lines: Vec<String>| {
        let replies = lines
            .iter()
            .map(|line| client.call(command, request_line(line)));
        let texts = Vec::from_iter(replies.map(|reply| match reply {
            Ok(_) if command == CONSUME => address(broker, listener),
            Ok(bytes) => String::from_utf8_lossy(&bytes).replace(" port=", ":"),
            Err(error) => match (&*error.code, &error.fields) {
                ("NOT_LEADER", fields) => fields["leader"].clone(),
                ("NOT_COORDINATOR", fields) => format!("{}:{}", fields["host"], fields["port"]),
                ("group_not_found", _) => address(broker, listener),
                _ => String::new(),
            },
        }));
        let words = texts.iter().flat_map(|it| it.split([' ', '=', ',', '"']));
        let addresses = words.filter(|it| it.parse::<std::net::SocketAddr>().is_ok());
        BTreeSet::from_iter(addresses.map(String::from))
    };
    let groups = Vec::from_iter(GROUPS.map(|group| format!("group=g{group}")));
    let read = |partition| format!("topic=t partition={partition} offset=0 member=m");
    let mut all = vec![
        told(LIST_NODES, vec![String::new()]),
        told(METADATA, vec!["topic=t".into()]),
        told(DESCRIBE, vec!["topic=t".into()]),
        told(FIND_COORDINATOR, groups.clone()),
        told(GROUP_STATUS, groups),
        told(CONSUME, (0..3).map(read).collect()),
    ];
    let members = connect(broker, listener, None).and_then(|it| it.describe_cluster());
    let members = members.into_iter().flat_map(|cluster| cluster.nodes);
    all.push(
        members
            .map(|it| it.address)
            .filter(|it| !it.is_empty())
            .collect(),
    );
    all
}

/// Waits until each of `ids` tells the clients of each listener of exactly those nodes' like ones.
#[track_caller]
fn wait_until_told(cluster: &Cluster, ids: &[u32], listeners: &[&str]) {
    for &listener in listeners {
        let expected =
            BTreeSet::from_iter(ids.iter().map(|id| address(cluster.node(*id), listener)));
        for &id in ids {
            eventually(
                &format!("node {id} to tell {listener} of {expected:?}"),
                || {
                    let told = match listener.starts_with('k') {
                        true => told_over_kafka(cluster.node(id), listener),
                        false => told_over_wire(cluster.node(id), listener),
                    };
                    told.iter().all(|addresses| *addresses == expected)
                },
            );
        }
    }
}

fn listeners_in(status: &Value) -> Vec<usize> {
    let nodes = status["brokers"].as_array().unwrap().iter();
    Vec::from_iter(nodes.map(|node| node["listeners"].as_array().unwrap().len()))
}

#[test]
fn routes_follow_the_listener_through_crashes_and_new_ports() {
    let mut cluster = start(|_, setup| with_listeners(setup, &EXTRA));
    wait_until_told(&cluster, &[1, 2, 3], &["wire", "kafka", "w", "k"]);
    let before = cluster.status(1)["brokers"][2]["listeners"].clone();
    let expected = json!({ "name": "w", "protocol": "wire", "address": address(cluster.node(3), "w"), "tls": false });
    assert_eq!(before[0], expected);

    // Node 3 stays down, so only the catalog can know its addresses.
    (1..=3).for_each(|id| cluster.kill(id));
    (1..=2).for_each(|id| cluster.boot(id));
    cluster.wait_writable();
    assert_eq!(cluster.status(1)["brokers"][2]["listeners"], before);
    cluster.boot(3);
    cluster.wait_balanced();
    wait_until_told(&cluster, &[1, 2, 3], &["w", "k"]);
}

#[test]
fn a_node_that_lacks_the_listener_is_left_out_until_it_has_it() {
    // Node 3 has the names, each for the other protocol.
    let swapped = [("w", "kafka", ""), ("k", "wire", "")];
    let mut cluster =
        start(|id, setup| with_listeners(setup, if id == 3 { &swapped } else { &EXTRA }));
    wait_until_told(&cluster, &[1, 2], &["w", "k"]);
    let node = cluster.node(1);
    let mut outside = Kafka::connect(node.listener("k").unwrap());
    let mut client = Client::connect(node.listener("w").unwrap());
    eventually("node 3's partition to be out of reach", || {
        let partitions = outside.topic("t").partitions;
        let Some(lost) = (partitions.iter()).find(|it| it.error_code == LEADER_NOT_AVAILABLE)
        else {
            return false;
        };
        let line = format!(
            "topic=t partition={} offset=0 member=m",
            lost.partition_index
        );
        let reason = "node 3 serves this, and has no Wire v2 listener named w";
        let refusal = client.call(CONSUME, request_line(&line)).err();
        refusal.is_some_and(|it| {
            it.code == "leader_not_found" && it.fields.values().any(|it| it == reason)
        }) && lost.offline_replicas == [3]
            && client
                .try_publish(&Batch::of("t", lost.partition_index, ["forwarded"]))
                .is_ok()
    });
    let shown = String::from_utf8(node.cli(&["cluster", "status"], b"").stdout).unwrap();
    let shown = Vec::from_iter(shown.split_whitespace()).join(" ");
    let row = format!(
        "k kafka 2 {} off k kafka 3 missing",
        address(cluster.node(2), "k")
    );
    assert_mentions(&shown, &[&row]);

    cluster.stop(3);
    cluster.configure(3, with_listeners(cluster.setup(3).clone(), &EXTRA));
    cluster.boot(3);
    cluster.wait_balanced();
    wait_until_told(&cluster, &[1, 2, 3], &["w", "k"]);

    cluster.stop(2);
    cluster.configure(2, cluster.setup(2).clone().unset("listeners"));
    cluster.boot(2);
    eventually("node 2's listeners to go", || {
        listeners_in(&cluster.status(1)) == [2, 0, 2]
    });
}

#[test]
fn a_removed_node_is_not_listed_and_is_again_once_it_is_added() {
    let cluster = start(|_, setup| with_listeners(setup, &EXTRA));
    cluster
        .node(1)
        .cli(&["cluster", "remove", "3"], b"")
        .success();
    wait_until_told(&cluster, &[1, 2], &["w", "k"]);
    cluster.node(1).cli(&["cluster", "add", "3"], b"").success();
    eventually("node 3's listeners", || {
        listeners_in(&cluster.status(1)) == [2, 2, 2]
    });
}

#[test]
fn a_cluster_that_is_held_to_an_older_protocol_sends_no_client_to_another_listener() {
    let cluster = start(|_, setup| with_listeners(setup, &EXTRA).set("cluster.max_protocol", 2));
    cluster
        .node(1)
        .wait_for_log("cannot send clients to this node's [[listeners]] yet");
    wait_until_told(&cluster, &[1], &["w", "k"]);
    assert_eq!(listeners_in(&cluster.status(1)), [0, 0, 0]);
}

#[test]
fn a_connection_that_moves_between_shards_keeps_its_listeners_address() {
    let listeners = [
        ("w", "wire", "advertise = 'w.example:1'"),
        ("k", "kafka", "advertise = 'k.example:2'"),
    ];
    let broker = with_listeners(Setup::new(), &listeners).start();
    let mut wire = Client::connect(broker.listener("w").unwrap());
    let mut kafka = Kafka::connect(broker.listener("k").unwrap());
    wire.create("t", 2);
    let until_moved = |publish: &mut dyn FnMut(i32)| {
        let moves = || broker.metric("millrace_connections_moved_total");
        let before = moves();
        eventually("a move", || {
            (0..80).for_each(|at| publish(at / 40));
            moves() > before
        });
    };
    until_moved(&mut |partition| _ = wire.publish(&Batch::of("t", partition, ["v"])));
    until_moved(&mut |partition| _ = kafka.produce("t", partition, &kafka::batch(&["v"])));
    wire.ok(METADATA, "topic=t")
        .assert_has("leaders=w.example:1,w.example:1");
    let told = kafka.call(12, &kafka::metadata(&["t"])).brokers.remove(0);
    assert_eq!((&*told.host, told.port), ("k.example", 2));
    assert_mentions(&broker.logs(), &["advertised=k.example:2"]);
}
