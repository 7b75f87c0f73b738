//! Backups of running brokers and clusters, and the stores that are restored from them.

use std::collections::BTreeSet;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};

use millrace_client::blocking::Client;
use millrace_client::{Config, Record, TopicOptions, TransactionConfig, UserOptions};

use crate::rocketmq::{
    self,
    client::Remoting,
    signing::{Keys, secret_of},
};
use crate::security::{self, token_of, with_users};
use crate::support::cluster::{as_node, internal_address};
use crate::support::{
    Broker, Cluster, PATIENCE, Setup, assert_mentions, eventually, files_under, millrace, noise,
    run,
};

const PARTITIONS: u32 = 6;

fn connect(broker: &Broker) -> Client {
    let mut config = Config::new([broker.address()]);
    (config.request_timeout, config.failover_timeout) = (PATIENCE, PATIENCE);
    Client::connect(config).unwrap()
}

fn back_up(broker: &Broker, name: &str) -> PathBuf {
    let file = broker.setup().dir().join(name);
    broker
        .cli(&["backup", file.to_str().unwrap()], b"")
        .success();
    file
}

fn restore(file: &Path, setup: Setup) -> Setup {
    setup
        .offline(&["restore", file.to_str().unwrap()])
        .success();
    setup
}

/// Writes each transaction to every partition, and so to every lane, until it is told to stop.
fn transact(client: &Client, id: &str, committed: &AtomicU64, is_over: &AtomicBool) {
    let mut producer = (client.transactional_producer(id, TransactionConfig::default())).unwrap();
    for number in (1..).take_while(|_| !is_over.load(SeqCst)) {
        let attempt = producer.begin().and_then(|mut transaction| {
            let value = format!("{id} {number}");
            for partition in 0..PARTITIONS {
                transaction.send("ledger", Record::new(&value).partition(partition))?;
            }
            transaction.commit()
        });
        if attempt.is_ok() {
            committed.store(number, SeqCst);
        }
    }
}

/// Takes backups while transactions run. Each comes with what was committed before it began.
fn back_up_under_load(broker: &Broker, count: usize) -> Vec<(PathBuf, Vec<String>)> {
    let (client, is_over) = (connect(broker), AtomicBool::new(false));
    let topic = TopicOptions::new().partitions(PARTITIONS);
    client
        .create_topic("ledger", topic.set("durability", "accepted"))
        .unwrap();
    let tellers = ["a", "b", "c", "d"].map(|id| (id, AtomicU64::new(0)));
    let latest = || {
        Vec::from_iter(
            tellers
                .iter()
                .map(|(id, it)| format!("{id} {}", it.load(SeqCst))),
        )
    };
    std::thread::scope(|scope| {
        for (id, committed) in &tellers {
            scope.spawn(|| transact(&client, id, committed, &is_over));
        }
        let taker = scope.spawn(|| {
            Vec::from_iter((0..count).map(|number| {
                let before = latest();
                eventually("more commits", || {
                    (latest().iter()).all(|it| !before.contains(it))
                });
                let committed = latest();
                (back_up(broker, &format!("{number}.backup")), committed)
            }))
        });
        let taken = taker.join();
        is_over.store(true, SeqCst);
        taken.unwrap()
    })
}

fn assert_whole(broker: &Broker, committed: &[String]) {
    let client = connect(broker);
    assert!(client.list_transactions(false).unwrap().is_empty());
    let values = |partition: u32| {
        let read = broker.cli(
            &["consume", "ledger", "--partition", &partition.to_string()],
            b"",
        );
        BTreeSet::from_iter(read.success().lines().map(String::from))
    };
    let first = values(0);
    assert!(
        committed.iter().all(|it| first.contains(it)),
        "{committed:?} in {first:?}"
    );
    (1..PARTITIONS).for_each(|partition| assert_eq!(values(partition), first));
}

#[test]
fn a_node_under_load_is_restored_with_every_transaction_whole_or_absent() {
    let broker = Setup::new().shards(3).start();
    assert_eq!(broker.metric("millrace_last_backup_timestamp_seconds"), 0.0);
    for (file, committed) in back_up_under_load(&broker, 4) {
        let restored = restore(&file, Setup::new());
        restored.offline(&["log", "check"]).success();
        assert_whole(&restored.start(), &committed);
    }
    assert!(broker.metric("millrace_backup_sent_bytes_total") > 0.0);
    let broker = broker.kill().start();
    assert!(broker.metric("millrace_last_backup_timestamp_seconds") > 0.0);
}

#[test]
fn a_cluster_under_load_is_restored_as_one_node_which_can_grow_again() {
    let cluster = Cluster::start(3);
    cluster.wait_balanced();
    let mut restored = None;
    for (file, committed) in back_up_under_load(cluster.node(2), 3) {
        let broker = restore(&file, Setup::new().shards(1)).start();
        assert_whole(&broker, &committed);
        restored = Some((broker.stop(), committed));
    }
    drop(cluster);
    let (setup, committed) = restored.unwrap();
    let peers = [format!("1@{}", internal_address(&setup))];
    let mut grown = Cluster::default();
    grown.configure(1, as_node(setup, 1).set("cluster.peers", peers));
    grown.boot(1);
    (2..=3).for_each(|id| grown.join(id, |setup| setup));
    grown.wait_settled();
    grown.kill(1);
    grown.wait_writable();
    assert_whole(grown.any(), &committed);
}

#[test]
fn a_restored_store_is_never_taken_for_its_old_voter() {
    let mut cluster = Cluster::start(3);
    cluster.create("t", 1, "");
    cluster.any().cli(&["produce", "t"], b"before\n").success();
    let file = back_up(cluster.any(), "backup");
    cluster.any().cli(&["produce", "t"], b"after\n").success();
    cluster.wait_settled();
    cluster.kill(1);
    cluster.wipe(1);

    let old = cluster.setup(1).clone();
    let refused = old.offline(&["restore", file.to_str().unwrap()]);
    assert_mentions(refused.failure(), &["node 1 of a new cluster"]);
    let peers = [format!("1@{}", internal_address(&old))];
    let alone = restore(&file, old.clone().set("cluster.peers", peers));
    assert_mentions(&old.refusal(), &["can neither join a cluster"]);

    // Even at its old address and with the old token, the two stay apart.
    let restored = alone.start();
    restored.wait_for_log("belongs to another cluster");
    eventually("it serves", || restored.probe("/writable").0 == 200);
    assert_eq!(restored.cli(&["consume", "t"], b"").success(), "before\n");
    assert_eq!(
        connect(&restored).describe_cluster().unwrap().nodes.len(),
        1
    );
    assert_eq!(cluster.texts("t", 0), ["before", "after"]);
    assert_eq!(cluster.status(2)["active_brokers"], 2);
}

#[test]
fn a_producer_that_went_on_after_the_backup_cannot_commit_half_a_transaction() {
    let broker = Setup::new().start();
    let client = connect(&broker);
    client
        .create_topic("t", TopicOptions::new().partitions(1))
        .unwrap();
    let mut producer = client
        .transactional_producer("p", TransactionConfig::default())
        .unwrap();
    let mut transaction = producer.begin().unwrap();
    transaction.send("t", Record::new("debit")).unwrap();
    transaction.flush().unwrap();
    let file = back_up(&broker, "backup");
    transaction.send("t", Record::new("credit")).unwrap();
    transaction.flush().unwrap();

    let setup = (broker.kill().set("broker.metadata_dir", "m2")).set("store.data_dir", "d2");
    let restored = restore(&file, setup).start();
    assert!(transaction.commit().is_err());
    restored.cli(&["produce", "t"], b"later\n").success();
    eventually("the abort", || {
        restored.cli(&["consume", "t"], b"").success() == "later\n"
    });
}

#[test]
fn stored_users_come_back_and_keep_strangers_out() {
    let broker = Setup::new().start();
    let admin = UserOptions::permitting(["*"]);
    connect(&broker)
        .add_user("root", &token_of("root"), &admin)
        .unwrap();
    let root = security::connect(&broker, "root");
    root.set_signing_secret("root", &secret_of("root")).unwrap();
    let (mut backup, mut bytes) = (
        security::connect(&broker, "root").backup().unwrap(),
        Vec::new(),
    );
    while let Some(part) = backup.next_bytes().unwrap() {
        bytes.extend_from_slice(&part);
    }
    let setup = with_users(Setup::new().with_rocketmq(), &[]);
    let mut command = millrace(&["restore", "-", "--config"]);
    command.arg(setup.config_file()).current_dir(setup.dir());
    run(command, &bytes).success();
    let restored = setup.start();
    assert_mentions(
        restored.cli(&["topic", "list"], b"").failure(),
        &["authentication_required"],
    );
    Remoting::to(&restored).ok(Keys::of("root").sign(rocketmq::client::Command::request(106)));
    assert_eq!(
        security::connect(&restored, "root")
            .list_users()
            .unwrap()
            .len(),
        1
    );
}

/// A broker with a few frames' worth of records.
fn filled() -> Broker {
    let broker = Setup::new().start();
    let client = connect(&broker);
    client
        .create_topic("t", TopicOptions::new().partitions(2))
        .unwrap();
    let producer = client.producer(Default::default()).unwrap();
    for seed in 0..8 {
        producer
            .send("t", Record::new(&noise(seed, 3 << 20)))
            .unwrap();
    }
    producer.flush().unwrap();
    broker
}

#[test]
fn a_bad_backup_is_refused_with_the_cause_and_leaves_no_store() {
    let broker = filled();
    let file = back_up(&broker, "backup");
    let (sound, setup) = (std::fs::read(&file).unwrap(), Setup::new());
    let flipped = |at: usize| {
        let mut bytes = sound.clone();
        bytes[at] ^= 2;
        bytes
    };
    for (bytes, cause) in [
        (Vec::new(), "not a Millrace backup"),
        (flipped(3), "not a Millrace backup"),
        (flipped(16), "format 3, from a newer Millrace"),
        (flipped(26), "damaged"),
        (flipped(sound.len() / 2), "damaged"),
        (sound[..sound.len() / 2].into(), "stops before its end"),
        (sound[..sound.len() - 4].into(), "stops before its end"),
        ([&sound[..], b"x"].concat(), "damaged"),
    ] {
        std::fs::write(setup.dir().join("bad"), bytes).unwrap();
        assert_mentions(setup.offline(&["restore", "bad"]).failure(), &[cause]);
        assert!(
            [setup.metadata_dir(), setup.data_dir()]
                .iter()
                .all(|it| files_under(it).is_empty())
        );
    }

    let (setup, name) = (restore(&file, setup), file.to_str().unwrap());
    assert_mentions(
        setup.offline(&["restore", name]).failure(),
        &["hold a store already"],
    );
    assert_mentions(
        broker.cli(&["backup", name], b"").failure(),
        &["overwrites nothing"],
    );
    let first = |broker: &Broker| {
        broker
            .cli(&["consume", "t", "--partition", "0"], b"")
            .stdout
    };
    assert!(first(&setup.start()) == first(&broker) && !first(&broker).is_empty());
}

#[test]
fn a_restore_that_is_killed_never_passes_for_a_store() {
    let bytes = filled().cli(&["backup", "-"], b"").stdout;
    let setup = Setup::new();
    let mut command = millrace(&["restore", "-", "--config"]);
    command.arg(setup.config_file()).current_dir(setup.dir());
    let mut restoring = command.stdin(Stdio::piped()).spawn().unwrap();
    let input = restoring.stdin.as_mut().unwrap();
    input.write_all(&bytes[..bytes.len() / 2]).unwrap();
    restoring.kill().unwrap();
    restoring.wait().unwrap();
    assert_mentions(&setup.refusal(), &["a restore that did not finish"]);
}

#[test]
fn a_backup_that_is_cut_off_fails_and_is_not_counted() {
    let broker = filled();
    let ends_well = |mut backup: millrace_client::blocking::Backup| {
        std::iter::from_fn(|| backup.next_bytes().transpose()).all(|part| part.is_ok())
    };
    let begin = || {
        let mut backup = connect(&broker).backup().unwrap();
        backup.next_bytes().unwrap();
        backup
    };
    let (older, newer) = (begin(), begin());
    assert!(!ends_well(older));
    let setup = broker.kill();
    assert!(!ends_well(newer));
    assert_eq!(
        setup
            .start()
            .metric("millrace_last_backup_timestamp_seconds"),
        0.0
    );
}
