//! The internal listener: who gets in, and what is said of those who do not.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};

use aws_lc_rs::hmac;
use millrace_shards::PROTOCOL_MAX;

use crate::support::cluster::{TOKEN, as_node, internal_address};
use crate::support::frame::{Codec, Frame};
use crate::support::relay::Relay;
use crate::support::{
    Authority, Batch, Broker, Client, Cluster, PATIENCE, Setup, assert_mentions, eventually, noise,
};

/// A node that founds a cluster by itself.
fn lone_node() -> Setup {
    let setup = as_node(Setup::new(), 1);
    let peers = [format!("1@{}", internal_address(&setup))];
    setup.set("cluster.peers", peers)
}

pub fn failures(node: &Broker, reason: &str) -> f64 {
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
    stay_apart(Cluster::plan(2, adjust), reason, said)
}

fn stay_apart(mut cluster: Cluster, reason: &str, said: &str) -> Cluster {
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
fn with_only_a_token_no_record_crosses_a_link_in_clear() {
    let (relay, mut cluster) = Relay::plan(3, |_, setup| setup);
    (1..=3).for_each(|id| cluster.boot(id));
    cluster.wait_writable();
    cluster.create("payroll-of-march", 3, "");
    let values = [noise(1, 32), noise(2, 300_000)];
    // Two of the three are forwarded, and all are replicated.
    (0..3).for_each(|at| _ = cluster.publish(&Batch::of("payroll-of-march", at, &values)));
    // A node that has lost its disk gets whole copies.
    cluster.kill(3);
    cluster.wipe(3);
    cluster.boot(3);
    cluster.wait_settled();

    assert!(relay.carried_bytes() > 8 * 300_000 && relay.has_carried(b"MLRC"));
    let pieces = values.iter().flat_map(|value| value.chunks(30_000));
    let secrets = pieces.map(|piece| &piece[..16]);
    for secret in secrets.chain([b"payroll-of-march", TOKEN.as_bytes()]) {
        assert!(!relay.has_carried(secret), "{secret:?} crossed in clear");
    }
    assert_eq!(cluster.any().metric("millrace_peer_links_unencrypted"), 0.0);
}

#[test]
fn a_relay_that_passes_two_nodes_off_as_too_old_for_encryption_gets_no_link() {
    let (relay, cluster) = Relay::plan(2, |_, setup| setup);
    relay.lower_protocol(2);
    stay_apart(cluster, "token", "its cluster token differs");
}

#[test]
fn a_node_of_the_last_release_links_in_clear_only_until_the_cluster_has_moved_on() {
    // That release took the whole file for the token.
    let saved = format!("\u{feff}{TOKEN}");
    let setup = lone_node().with_file("cluster.token_file", &saved);
    let greet = |node: &Broker| {
        let (mut stream, mut answer) = (dial(node), [0; 42]);
        stream.write_all(&greeting(1, 2)).unwrap();
        stream.read_exact(&mut answer).unwrap();
        (stream, answer)
    };
    let node = setup.clone().set("cluster.max_protocol", 2).start();
    eventually("the cluster to form", || node.probe("/ready").0 == 200);
    let (mut stream, answer) = greet(&node);
    let key = hmac::Key::new(hmac::HMAC_SHA256, saved.as_bytes());
    let [ours, expected] = [0, 1].map(|role| {
        let signed = [&[role][..], &greeting(1, 2), &answer, &[0; 32]].concat();
        hmac::sign(&key, &signed)
    });
    let mut theirs = [0; 32];
    stream.write_all(ours.as_ref()).unwrap();
    stream.read_exact(&mut theirs).unwrap();
    assert_eq!(theirs, expected.as_ref());
    eventually("the link to count", || {
        node.metric("millrace_peer_links_unencrypted") == 1.0
    });

    node.stop();
    let node = setup.start();
    eventually("the new protocol", || {
        node.metric("millrace_cluster_protocol") == f64::from(PROTOCOL_MAX)
    });
    assert_eq!(greet(&node).0.read(&mut [0]).unwrap(), 0);
    node.wait_for_log("no common protocol version: node 2 speaks 1..=2");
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
    eventually("TLS to refuse what follows", || {
        failures(&node, "tls") == 1.0
    });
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
