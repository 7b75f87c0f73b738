//! A rolling upgrade. The old release is the binary that `MILLRACE_PREVIOUS` names, or else this
//! one, held to the protocol before its own.

mod loads;

use std::process::Command;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use millrace_client::blocking::Client;
use millrace_client::{Config, TopicOptions};
use millrace_shards::PROTOCOL_MAX;

use crate::support::{Broker, Cluster, PATIENCE, Setup, assert_mentions, eventually};
use loads::LOADS;

fn previous() -> Option<std::ffi::OsString> {
    std::env::var_os("MILLRACE_PREVIOUS")
}

/// That each load makes between two steps of the upgrade. A real old release is worth the wait for
/// checkpoints and cleaning.
fn rounds_per_step() -> u64 {
    previous().map_or(5, |_| 40)
}

fn held_back(setup: &Setup) -> Setup {
    setup.clone().set("cluster.max_protocol", PROTOCOL_MAX - 1)
}

fn start_old(setup: &Setup) -> Broker {
    let Some(binary) = previous() else {
        return held_back(setup).start();
    };
    let mut command = Command::new(binary);
    command
        .args(setup.command().get_args())
        .current_dir(setup.dir());
    setup.spawn(command).ready()
}

fn boot(cluster: &mut Cluster, id: u32, start: fn(&Setup) -> Broker) {
    let setup = cluster.setup(id).clone().unset("cluster.max_protocol");
    cluster.adopt(id, start(&setup));
    cluster.wait_settled();
}

/// Something that release 0.1.0 could not apply.
fn use_the_new_protocol(node: &Broker) -> Result<(), String> {
    let client = Client::connect(Config::new([node.address()])).unwrap();
    let options = TopicOptions::new().set("min.compaction.lag.ms", "60000");
    let altered = client.alter_topic("table", options);
    altered.map(drop).map_err(|error| error.to_string())
}

/// `work` returns once the loads have done some more.
fn upgrade(cluster: &mut Cluster, work: impl Fn()) {
    let replace = |cluster: &mut Cluster, id, start| {
        work();
        cluster.stop(id);
        boot(cluster, id, start);
    };
    let [old, new]: [fn(&Setup) -> Broker; 2] = [start_old, Setup::start];
    for id in [1, 2] {
        replace(cluster, id, new);
        let refusal = use_the_new_protocol(cluster.node(id)).unwrap_err();
        // A real old release may lead the catalog, and then refuses in its own words.
        if previous().is_none() || !refusal.contains("invalid_topic_setting") {
            let needs = format!("needs protocol {PROTOCOL_MAX} on every node");
            assert_mentions(&refusal, &[&needs, &format!("speaks {}", PROTOCOL_MAX - 1)]);
        }
        // What the old release could do goes on working.
        cluster.node(id).cli(&["backup", "-"], b"").success();
    }

    // Until the last node is upgraded, any can go back: from a checkpoint, or after a crash.
    replace(cluster, 2, old);
    work();
    cluster.kill(1);
    boot(cluster, 1, old);
    replace(cluster, 1, new);
    // Either release takes whole copies from the other.
    for start in [old, new] {
        work();
        cluster.stop(2);
        cluster.wipe(2);
        boot(cluster, 2, start);
    }
    replace(cluster, 3, new);
    work();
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
    for (topic, settings, _) in LOADS {
        cluster.create(topic, 1, settings);
    }
    let mut config = Config::new((1..=3).map(|id| cluster.node(id).address()));
    config.request_timeout = PATIENCE;
    let client = &Client::connect(config).unwrap();
    let done = &LOADS.map(|_| AtomicU64::new(0));
    let work = || {
        let goals = done
            .each_ref()
            .map(|done| done.load(Relaxed) + rounds_per_step());
        for (at, (topic, ..)) in LOADS.into_iter().enumerate() {
            eventually(topic, || done[at].load(Relaxed) >= goals[at]);
        }
    };
    std::thread::scope(|scope| {
        let upgrading = &scope.spawn(|| upgrade(&mut cluster, work));
        std::thread::scope(|scope| {
            for (done, (topic, _, load)) in done.iter().zip(LOADS) {
                let rounds = (0..).take_while(|_| !upgrading.is_finished());
                let mut rounds = rounds.inspect(|round| {
                    done.store(*round, Relaxed);
                    std::thread::sleep(Duration::from_millis(5));
                });
                scope.spawn(move || load(client, topic, &mut rounds));
            }
        });
    });

    eventually("the new protocol", || {
        let protocol = |id| cluster.node(id).metric("millrace_cluster_protocol");
        (1..=3).all(|id| protocol(id) == f64::from(PROTOCOL_MAX))
    });
    use_the_new_protocol(cluster.any()).unwrap();

    // From then on nothing older gets in, with its old store or with none.
    cluster.stop(3);
    let old = held_back(cluster.setup(3));
    let moved_on = format!("has moved on to protocol {PROTOCOL_MAX}");
    assert_mentions(&old.refusal(), &[&moved_on]);
    cluster.wipe(3);
    let _old = old.start();
    cluster.any().wait_for_log("speaks an older protocol");
    assert_eq!(
        cluster.any().metric("millrace_cluster_protocol"),
        f64::from(PROTOCOL_MAX)
    );
}
