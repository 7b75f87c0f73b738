//! A rolling upgrade. The old release is the binary that `MILLRACE_PREVIOUS` names, or else this
//! one, held to the protocol before its own.

use std::process::Command;

use millrace_client::blocking::Client;
use millrace_client::{Config, Record};
use millrace_shards::PROTOCOL_MAX;

use crate::support::{Broker, Cluster, PATIENCE, Setup, assert_mentions, eventually};

fn held_back(setup: &Setup) -> Setup {
    setup.clone().set("cluster.max_protocol", PROTOCOL_MAX - 1)
}

fn start_old(setup: &Setup) -> Broker {
    let Some(binary) = std::env::var_os("MILLRACE_PREVIOUS") else {
        return held_back(setup).start();
    };
    let mut command = Command::new(binary);
    command
        .args(setup.command().get_args())
        .current_dir(setup.dir());
    setup.spawn(command).ready()
}

fn replace(cluster: &mut Cluster, id: u32, start: fn(&Setup) -> Broker) {
    cluster.stop(id);
    cluster.adopt(
        id,
        start(&cluster.setup(id).clone().unset("cluster.max_protocol")),
    );
    cluster.wait_settled();
}

fn upgrade(cluster: &mut Cluster) {
    for id in [1, 2] {
        replace(cluster, id, Setup::start);
        let refused = cluster.node(id).cli(&["backup", "-"], b"");
        assert_mentions(
            refused.failure(),
            &["needs protocol 2 on every node", "speaks 1"],
        );
    }
    // Until the last node is upgraded, any can go back.
    replace(cluster, 2, start_old);
    replace(cluster, 2, Setup::start);
    replace(cluster, 3, Setup::start);
}

#[test]
fn founders_that_speak_different_protocols_agree_on_the_older() {
    let cluster = Cluster::start_with(
        3,
        |id, setup| if id == 3 { held_back(&setup) } else { setup },
    );
    assert_eq!(
        cluster.any().metric("millrace_cluster_protocol"),
        f64::from(PROTOCOL_MAX - 1)
    );
}

#[test]
fn a_new_kind_of_entry_waits_for_the_last_node_and_no_write_is_lost() {
    let mut cluster = Cluster::plan(3, |_, setup| setup);
    (1..=3).for_each(|id| cluster.adopt(id, start_old(cluster.setup(id))));
    cluster.wait_writable();
    cluster.create("t", 1, "");
    let mut config = Config::new([cluster.any().address()]);
    config.request_timeout = PATIENCE;
    let producer = Client::connect(config)
        .unwrap()
        .producer(Default::default())
        .unwrap();
    let written = std::thread::scope(|scope| {
        let upgrading = scope.spawn(|| upgrade(&mut cluster));
        let numbers = (0..).take_while(|_| !upgrading.is_finished());
        Vec::from_iter(numbers.map(|number: u32| {
            let value = number.to_string();
            producer
                .send("t", Record::new(&value))
                .unwrap()
                .wait()
                .unwrap();
            value
        }))
    });
    assert_eq!(cluster.texts("t", 0), written);

    let has_everywhere = |cluster: &Cluster, metric: &str, least: f64| {
        eventually(metric, || {
            (1..=3).all(|id| cluster.node(id).metric(metric) >= least)
        });
    };
    has_everywhere(&cluster, "millrace_cluster_protocol", PROTOCOL_MAX.into());
    cluster.any().cli(&["backup", "-"], b"").success();
    has_everywhere(&cluster, "millrace_last_backup_timestamp_seconds", 1.0);

    // From then on nothing older gets in, with its old store or with none.
    cluster.stop(3);
    let old = held_back(cluster.setup(3));
    assert_mentions(&old.refusal(), &["has moved on to protocol 2"]);
    cluster.wipe(3);
    let _old = old.start();
    cluster.any().wait_for_log("speaks an older protocol");
    assert_eq!(
        cluster.any().metric("millrace_cluster_protocol"),
        f64::from(PROTOCOL_MAX)
    );
}
