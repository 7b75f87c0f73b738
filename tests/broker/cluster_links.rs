//! The internal listener: who gets in, and what is said of those who do not.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};

use millrace_shards::PROTOCOL_MAX;

use crate::support::cluster::{TOKEN, as_node, internal_address};
use crate::support::frame::{Codec, Frame};
use crate::support::{
    Authority, Batch, Broker, Client, Cluster, PATIENCE, Setup, assert_mentions, eventually, noise,
};

/// A node that founds a cluster by itself.
fn lone_node() -> Setup {
    let setup = as_node(Setup::new(), 1);
    let peers = [format!("1@{}", internal_address(&setup))];
    setup.set("cluster.peers", peers)
}

fn failures(node: &Broker, reason: &str) -> f64 {
    node.metric(&format!(
        "millrace_peer_link_failures_total{{reason=\"{reason}\"}}"
    ))
}

/// The first bytes of node 2, which has a token and speaks these protocol versions.
fn greeting(oldest: u8, newest: u8) -> Vec<u8> {
    let channel = [0xff, 0xff, 0xff, 0xff, 1];
    [
        &b"MLRC"[..],
        &[0, oldest, 0, newest, 0, 0, 0, 2],
        &channel,
        &[1],
        &[7; 24],
    ]
    .concat()
}

fn dial(node: &Broker) -> TcpStream {
    Client::raw(node.listener("cluster").unwrap())
        .unwrap()
        .stream
}

fn replicates_large_and_small_records(mut cluster: Cluster) {
    cluster.create("t", 1, "");
    let values = [noise(1, 10), noise(2, 3 << 20), noise(3, 40_000)];
    let batch = |n: usize| Batch::of("t", 0, [&values[n]]).idempotent("p", 0, n as u64 + 1);
    let lane = cluster.lane_of(&batch(0));
    cluster.publish(&batch(1));
    cluster.publish(&batch(2));
    cluster.kill(cluster.leader(lane));
    assert!(cluster.values("t", 0, 0) == values);
    assert_eq!(failures(cluster.any(), "malformed"), 0.0);
}

/// Starts two founders that must refuse each other, and both say why.
fn never_link(reason: &str, said: &str, adjust: impl Fn(u32, Setup) -> Setup) -> Cluster {
    let mut cluster = Cluster::plan(2, adjust);
    (1..=2).for_each(|id| cluster.boot(id));
    for node in [cluster.node(1), cluster.node(2)] {
        eventually("repeated refusals", || failures(node, reason) >= 20.0);
        node.wait_for_log(said);
        assert_eq!(node.metric("millrace_peer_links_in"), 0.0);
        assert_eq!(node.metric("millrace_peer_links_out"), 0.0);
        assert_eq!(node.probe("/ready").0, 503);
        assert!(!node.logs().contains("node is live"));
    }
    cluster
}

#[test]
fn nodes_replicate_over_tls_alone() {
    let authority = Authority::new("ours");
    let secure = |_, setup| authority.certify(setup).unset("cluster.token_file");
    replicates_large_and_small_records(Cluster::start_with(3, secure));
}

#[test]
fn nodes_replicate_over_tls_with_a_token() {
    let authority = Authority::new("ours");
    replicates_large_and_small_records(Cluster::start_with(3, |_, setup| authority.certify(setup)));
}

#[test]
fn a_wrong_token_is_refused_with_or_without_tls_and_never_logged() {
    let (authority, other) = (Authority::new("ours"), "another-token-of-some-length");
    for has_tls in [false, true] {
        let cluster = never_link("token", "its cluster token differs", |id, setup| {
            let setup = setup.with_file("cluster.token_file", [TOKEN, other][id as usize - 1]);
            let setup = setup.set("logging.level", "trace");
            if has_tls {
                authority.certify(setup)
            } else {
                setup
            }
        });
        let logs = cluster.node(1).logs() + &cluster.node(2).logs();
        assert!(!logs.contains(TOKEN) && !logs.contains(other));
    }
}

#[test]
fn a_certificate_from_another_authority_is_refused_in_both_directions() {
    let (ours, theirs) = (Authority::new("ours"), Authority::new("theirs"));
    // Node 2 trusts both, so each refusal is node 1's: of a server, and of a client.
    never_link("tls", "TLS failed", |id, setup| match id {
        1 => ours.certify(setup),
        _ => theirs
            .certify(setup)
            .with_file("cluster.tls_ca", &(ours.pem() + &theirs.pem())),
    });
}

#[test]
fn a_node_without_tls_is_refused_by_one_with_it() {
    let authority = Authority::new("ours");
    never_link("means", "a token and TLS", |id, setup| match id {
        1 => authority.certify(setup),
        _ => setup,
    });
}

#[test]
fn nodes_with_no_common_protocol_version_are_refused_by_name_on_both_sides() {
    let mut cluster = Cluster::plan(2, |_, setup| setup);
    let later_release = TcpListener::bind(internal_address(cluster.setup(2))).unwrap();
    cluster.boot(1);
    let node = cluster.node(1);
    let said = format!(
        "a peer: no common protocol version: node 2 speaks 8..=9, and this node 1..={PROTOCOL_MAX}"
    );
    let range = [
        &b"MLRC\0\x01"[..],
        &PROTOCOL_MAX.to_be_bytes(),
        b"\0\0\0\x01",
    ]
    .concat();

    let mut stream = dial(node);
    stream.write_all(&greeting(8, 9)).unwrap();
    let mut answer = Vec::new();
    stream.read_to_end(&mut answer).unwrap();
    assert_eq!((&answer[..12], answer.len()), (&range[..], 42));
    node.wait_for_log(&format!("from {said}"));

    eventually("the dialler to say so too", || {
        let (mut stream, _) = later_release.accept().unwrap();
        stream.set_read_timeout(Some(PATIENCE)).unwrap();
        drop(stream.write_all(&greeting(8, 9)));
        drop(stream.read_to_end(&mut Vec::new()));
        node.logs().contains(&format!("to {said}"))
    });
}

#[test]
fn a_later_release_that_also_speaks_this_version_goes_on_to_authenticate() {
    let node = lone_node().start();
    let mut stream = dial(&node);
    stream
        .write_all(&[greeting(1, 9), vec![1; 32]].concat())
        .unwrap();
    let mut answer = Vec::new();
    stream.read_to_end(&mut answer).unwrap();
    assert_eq!(answer[42..], [0; 32], "a wrong proof gets none in return");
    eventually("the refusal to count", || failures(&node, "token") == 1.0);
    assert_eq!(failures(&node, "version"), 0.0);
}

#[test]
fn a_client_at_the_internal_port_is_named_and_the_log_is_not_flooded() {
    let wire = Frame::negotiation(2, 2, &[0]).encode(Codec::None);
    let kafka = b"\0\0\0\x0a\0\x12\0\0\0\0\0\x01\xff\xff";
    for (request, name) in [(&wire[..], "Wire v2"), (kafka, "the Kafka protocol")] {
        let node = lone_node().shards(1).start();
        for _ in 0..30 {
            let mut client = Client::raw(node.listener("cluster").unwrap()).unwrap();
            client.stream.write_all(request).unwrap();
            client.assert_closed(name);
        }
        eventually("all to count", || failures(&node, "protocol") == 30.0);
        node.wait_for_log(&format!("it speaks {name}"));
        assert!(node.logs().matches("it speaks").count() < 15);
    }
}

#[test]
fn silent_connections_are_few_short_lived_and_keep_no_node_out() {
    let mut cluster = Cluster::plan(2, |_, setup| setup);
    cluster.boot(1);
    let silent: Vec<_> = (0..100).map(|_| dial(cluster.node(1))).collect();
    eventually("the oldest to give way", || {
        failures(cluster.node(1), "crowded") > 0.0
    });
    assert!(cluster.node(1).metric("millrace_peer_handshakes") <= 64.0);
    cluster.boot(2);
    cluster.wait_writable();
    for mut stream in silent {
        assert_eq!(stream.read(&mut [0]).unwrap(), 0);
    }
}

#[test]
fn a_peer_is_found_by_host_name() {
    let first = as_node(Setup::new().shards(1), 1).set("cluster.listen", "127.0.0.1:0");
    // Its port is not known yet, so `advertise` stands in for its entry.
    let first = first
        .set("cluster.peers", ["1@localhost:1"])
        .set("cluster.advertise", "localhost");
    let mut cluster = Cluster::default();
    cluster.adopt(1, first.start());
    let port = cluster.node(1).listener("cluster").unwrap().port();
    cluster.join(2, |setup| {
        setup.set("cluster.join", [format!("localhost:{port}")])
    });
    cluster.wait_writable();
    assert!(cluster.node(2).metric("millrace_peer_links_out") > 0.0);
}

#[test]
fn a_section_that_cannot_work_is_refused_by_key_before_anything_is_made() {
    let (ours, theirs) = (Authority::new("ours"), Authority::new("theirs"));
    let joiner = || {
        lone_node()
            .unset("cluster.peers")
            .set("cluster.join", ["127.0.0.1:1"])
    };
    let peers = |peers: &[&str]| lone_node().set("cluster.peers", peers);
    let token = |token| lone_node().with_file("cluster.token_file", token);
    let tls = |key, contents: &str| ours.certify(lone_node()).with_file(key, contents);
    let clash = lone_node();
    let clash = clash.clone().set("broker.listen", internal_address(&clash));
    let other_key = ours.issue("other").1;
    for (setup, said) in [
        (
            lone_node().unset("cluster.token_file"),
            "nodes must authenticate each other",
        ),
        (token("\n"), "cluster.token_file: the token has 0 bytes"),
        (token("sesame"), "cluster.token_file: the token has 6 bytes"),
        (
            lone_node().set("cluster.token_file", "sesame"),
            "cluster.token_file: the file cannot be read",
        ),
        (
            lone_node().unset("cluster.node_id"),
            "cluster.node_id: is required",
        ),
        (
            lone_node().set("cluster.node_id", 0),
            "cluster.node_id: expected a whole number from 1",
        ),
        (
            lone_node().unset("cluster.listen"),
            "cluster.listen: is required",
        ),
        (
            lone_node().unset("cluster.peers"),
            "cluster.peers: set it to found",
        ),
        (
            lone_node().set("cluster.join", ["127.0.0.1:1"]),
            "cluster.join: cannot be set with",
        ),
        (
            lone_node().set("cluster.replication_factor", 6),
            "from 1 to 5",
        ),
        (peers(&["2@127.0.0.1:1"]), "must list this node"),
        (
            peers(&["1@127.0.0.1:1", "1@127.0.0.1:2"]),
            "lists node 1 twice",
        ),
        (
            peers(&["1@127.0.0.1:1", "2@127.0.0.1:1"]),
            "lists 127.0.0.1:1 twice",
        ),
        (peers(&["127.0.0.1:1"]), "expected \"ID@HOST:PORT\""),
        (peers(&["1@127.0.0.1:0"]), "expected \"ID@HOST:PORT\""),
        (
            joiner().set("cluster.listen", "0.0.0.0:0"),
            "set cluster.advertise",
        ),
        (clash, "is also taken by broker.listen"),
        (
            ours.certify(lone_node()).unset("cluster.tls_ca"),
            "cluster.tls_ca: is required",
        ),
        (
            tls("cluster.tls_ca", "sesame"),
            "cluster.tls_ca: holds no certificate",
        ),
        (
            tls("cluster.tls_ca", &theirs.pem()),
            "cluster.tls_cert: other nodes would refuse it",
        ),
        (
            ours.certify(lone_node())
                .set("cluster.advertise", "localhost"),
            "other nodes would refuse it",
        ),
        (
            tls("cluster.tls_key", "sesame"),
            "cluster.tls_key: holds no unencrypted private key",
        ),
        (
            tls("cluster.tls_key", &other_key),
            "cluster.tls_key: does not fit",
        ),
    ] {
        let refusal = setup.refusal();
        assert_mentions(&refusal, &[said]);
        assert!(
            !refusal.contains("sesame") && !setup.data_dir().exists(),
            "{refusal}"
        );
    }
}
