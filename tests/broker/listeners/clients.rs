//! Real clients of a cluster that is plain inside and has TLS outside. A client that was sent to the
//! other side could not talk to it.

use std::collections::BTreeSet;

use millrace_client::blocking::Client;
use millrace_client::{Config, GroupConfig, Record, Start, Tls, TlsOptions};

use super::{address, connect, with_listeners};
use crate::security::{assert_refused, send, with_users};
use crate::stock_clients::driver::Library;
use crate::support::{Authority, Cluster, Setup, eventually};

/// Each node leads one partition of `t`.
fn start() -> Cluster {
    let authority = Authority::new("ours");
    let cluster = Cluster::start_with(3, |_, setup| {
        let setup = authority.secure(setup).set("broker.tls", false);
        let outside = [("out-wire", "wire", ""), ("out-kafka", "kafka", "")];
        with_listeners(setup.set("broker.kafka_tls", false), &outside)
    });
    cluster.create("t", 3, "");
    cluster.wait_balanced();
    cluster
}

#[test]
fn the_rust_client_stays_on_its_side_through_a_crash() {
    let mut cluster = start();
    let clients = [("wire", None), ("out-wire", Some("ca.pem"))]
        .map(|(listener, authority)| connect(cluster.node(1), listener, authority).unwrap());
    assert!(connect(cluster.node(1), "out-wire", None).is_err());
    assert!(connect(cluster.node(1), "wire", Some("ca.pem")).is_err());
    for round in 1..=2 {
        for client in &clients {
            for partition in 0..3 {
                send(client, "t", Record::new("v").partition(partition)).unwrap();
            }
        }
        for (side, client) in clients.iter().enumerate() {
            let mut config = GroupConfig::default();
            config.start = Start::Earliest;
            let group = format!("g{round}{side}");
            let (mut member, mut read) = (
                client.group_consumer(&group, &["t"], config).unwrap(),
                BTreeSet::new(),
            );
            eventually("every record", || {
                let records = member.fetch().unwrap();
                read.extend(records.iter().map(|it| (it.partition, it.offset)));
                read.len() == 6 * round
            });
        }
        if round == 1 {
            cluster.kill(1);
        }
    }
}

fn reaches_every_node_from_either_side(library: &Library) {
    let cluster = start();
    let authority = cluster.setup(1).dir().join("ca.pem").display().to_string();
    let tls = match library.name {
        "java" => format!(
            "security.protocol=SSL\nssl.truststore.type=PEM\nssl.truststore.location={authority}"
        ),
        "kafka-python" => format!("security_protocol=SSL\nssl_cafile={authority}"),
        _ => format!("security.protocol=SSL\nssl.ca.location={authority}"),
    };
    let sides = [("kafka", ""), ("out-kafka", &*tls)];
    let start = |mode: &str, rest: &[&str], (listener, settings): (&str, &str)| {
        let bootstrap = address(cluster.node(1), listener);
        let arguments = [&[mode, &bootstrap, "t"], rest].concat();
        library.start(&arguments, &Vec::from_iter(settings.lines()))
    };
    for mut producer in sides.map(|side| start("produce", &[], side)) {
        (0..20).for_each(|key| _ = producer.send(&format!("1700000000000\tk{key}\tv\t")));
        eventually("acknowledgements", || producer.said("ack").len() == 20);
    }
    for mut consumer in sides.map(|side| start("consume", &[side.0], side)) {
        eventually("every record", || consumer.said("record").len() >= 40);
    }
    assert!((0..3).all(|partition| !cluster.values("t", partition, 0).is_empty()));
    for id in cluster.ids() {
        let node = cluster.node(id);
        assert!(node.metric("millrace_tls_handshakes_total") > 0.0);
        assert!(!node.logs().contains("without TLS"));
        assert!(!node.logs().contains("speaks TLS"));
    }
}

#[test]
fn librdkafka_reaches_every_node_from_either_side() {
    Library::install("librdkafka").inspect(reaches_every_node_from_either_side);
}

#[test]
fn java_reaches_every_node_from_either_side() {
    Library::install("java").inspect(reaches_every_node_from_either_side);
}

#[test]
fn a_listener_has_the_certificate_of_security_or_its_own_and_renews_either() {
    let setup = Authority::new("shared").secure(Setup::new());
    let certify = |name| {
        let authority = Authority::new(name);
        let (certificate, key) = authority.issue(&setup.host());
        std::fs::write(setup.dir().join("own.pem"), certificate + &key).unwrap();
        std::fs::write(setup.dir().join("own-ca.pem"), authority.pem()).unwrap();
    };
    certify("first");
    let listeners = [
        ("inherits", "wire", ""),
        ("own", "wire", "tls_cert = 'own.pem', tls_key = 'own.pem'"),
        ("plain", "wire", "tls = false"),
    ];
    let broker = with_listeners(setup.clone(), &listeners).start();
    let works = |listener| {
        [None, Some("ca.pem"), Some("own-ca.pem")].map(|it| connect(&broker, listener, it).is_ok())
    };
    assert_eq!(works("plain"), [true, false, false]);
    assert_eq!(works("inherits"), [false, true, false]);
    assert_eq!(works("own"), [false, false, true]);

    certify("second");
    eventually("its own to be renewed", || works("own")[2]);
    Authority::new("shared anew").secure(setup.clone());
    eventually("the shared one to be renewed", || works("inherits")[1]);
    assert_eq!(works("wire"), [false, true, false]);
    assert!(broker.metric("millrace_tls_reloads_total") >= 2.0);
}

#[test]
fn each_listener_has_its_own_authorities_and_any_turns_authentication_on() {
    let (staff, partners) = (Authority::new("staff"), Authority::new("partners"));
    let setup = Authority::new("ours")
        .secure(Setup::new())
        .set("broker.tls", false);
    std::fs::write(setup.dir().join("partners.pem"), partners.pem()).unwrap();
    let of_partners = ("partners", "wire", "tls_client_ca = 'partners.pem'");
    let refusal = with_listeners(setup.clone(), &[of_partners]).refusal();
    assert!(refusal.contains("turns authentication on"), "{refusal}");

    let setup =
        with_users(setup, &[("root", "*")]).with_file("security.tls_client_ca", &staff.pem());
    let listeners = [
        of_partners,
        ("staff", "wire", ""),
        ("tokens", "wire", "tls_client_ca = 'none'"),
    ];
    let broker = with_listeners(setup.clone(), &listeners).start();
    let is_root = |listener, authority: &Authority| {
        let (file, mut options) = (setup.dir().join("me.pem"), TlsOptions::default());
        std::fs::write(&file, authority.issue_client(Some("root"))).unwrap();
        options.identity = Some((file.clone(), file));
        options.authority = Some(setup.dir().join("ca.pem"));
        let mut config = Config::new([address(&broker, listener)]);
        config.tls = Some(Tls::load(&options).unwrap());
        Client::connect(config)
            .and_then(|it| it.list_users())
            .is_ok()
    };
    let admitted =
        ["staff", "partners", "tokens"].map(|it| [is_root(it, &staff), is_root(it, &partners)]);
    assert_eq!(admitted, [[true, false], [false, true], [false, false]]);
    for (listener, authority) in [("wire", None), ("tokens", Some("ca.pem"))] {
        let listed = connect(&broker, listener, authority).and_then(|it| it.list_topics());
        assert_refused(listed, "authentication_required");
    }
}
