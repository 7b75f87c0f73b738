//! Stores that earlier releases wrote, which every later one must open whole.
//!
//! Each is filled twice: once before a clean stop, which leaves the state in checkpoints, and once
//! before a SIGKILL, which leaves it as entries. Never replace one; see `docs/testing.md`.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::process::Command;

use kafka_protocol::messages::CreateTopicsRequest;

use millrace_client::{
    Acl, AclFilter, AclOperation, Config, PopOptions, QuotaEntity, QuotaKey, Record, ResourceType,
    TopicOptions, TransactionConfig, UserOptions, blocking,
};
use millrace_state::catalog::CatalogEntry;
use millrace_state::entry::Change;
use serde::Deserialize;
use serde::de::value::StrDeserializer;
use serde_json::Value;

use crate::compaction::{EAGER, await_compaction, keyed, try_stored};
use crate::kafka_groups::member::Member;
use crate::listeners::with_listeners;
use crate::security::{connect, token_of, with_users};
use crate::support::command::JOIN_GROUP;
use crate::support::{
    Broker, Cluster, Setup, assert_mentions, eventually, files_under, json_lines, kafka,
    project_file, run,
};

pub const HALVES: [&str; 2] = ["checkpointed", "logged"];

fn fixtures() -> PathBuf {
    project_file("tests/fixtures")
}

fn tar(setup: &Setup, action: &str, archive: &Path, members: &[&str]) {
    let mut command = Command::new("tar");
    command.arg(action).arg(archive).args(members);
    command.current_dir(setup.dir());
    run(command, b"").success();
}

/// Runs commands in which `@` stands for the half's name.
struct Shell<'a>(&'a Broker, &'a str);

impl Shell<'_> {
    #[track_caller]
    fn feed(&self, command: &str, input: &str) -> String {
        let command = command.replace('@', self.1);
        let words = Vec::from_iter(command.split(' '));
        self.0.cli(&words, input.as_bytes()).success()
    }

    #[track_caller]
    fn run(&self, command: &str) -> String {
        self.feed(command, "")
    }

    #[track_caller]
    fn json(&self, command: &str) -> Vec<Value> {
        json_lines(&self.run(&format!("{command} --json")))
    }

    fn create(&self, topic_and_flags: &str) {
        self.run(&format!("topic create {topic_and_flags} --partitions 1"));
    }
}

fn fill_topics(shell: &Shell<'_>) {
    shell.create("@-plain --set index_keys=true");
    shell.feed("produce @-plain --key k --header h=v", "one\n\nthree\n");
    shell.run("produce @-plain --key gone --null");
    shell.create("@-packed --set compression=zstd");
    shell.feed("produce @-packed", &"squeeze me\n".repeat(100));
    shell.create("@-truncated");
    shell.feed("produce @-truncated", "old\n");
    shell.run("topic truncate @-truncated");
    shell.feed("produce @-truncated", "new\n");
    shell.create("@-deleted");
    shell.run("topic delete @-deleted");
    shell.create("@-trimmed --set retention_bytes=60");
    shell.feed("produce @-trimmed", &"x".repeat(2000));
    shell.feed("produce @-trimmed", "kept\n");
    eventually("the trim", || {
        shell.json("topic describe @-trimmed")[0]["partitions"][0]["earliest"] == 1
    });
}

fn check_topics(shell: &Shell<'_>) {
    let records = shell.json("consume @-plain");
    let values = Value::from_iter(records.iter().map(|record| record["value"].clone()));
    assert_eq!(values, serde_json::json!(["one", "", "three", null]));
    assert_eq!(
        (&records[2]["key"], &records[2]["headers"]["h"]),
        (&"k".into(), &"v".into())
    );
    assert_eq!(shell.json("find @-plain --key k").len(), 3);
    assert_eq!(shell.run("consume @-packed"), "squeeze me\n".repeat(100));
    assert_eq!(shell.run("consume @-truncated"), "new\n");
    assert_eq!(shell.run("consume @-trimmed"), "kept\n");
    assert!(!shell.run("topic list").contains("-deleted"));
}

fn fill_groups(shell: &Shell<'_>) {
    shell.run("consume @-truncated --group @-deleted");
    shell.run("group delete @-deleted");
    shell.run("consume @-packed --group @-wire --count 98");
    let mut member = Member::new(shell.0, &format!("{}-kafka", shell.1)).alone();
    assert_eq!(member.commit(7), 0);
}

fn check_groups(shell: &Shell<'_>) {
    assert!(!shell.run("group list").contains("-deleted"));
    assert_eq!(
        shell.run("consume @-packed --group @-wire").lines().count(),
        2
    );
    let mut member = Member::new(shell.0, &format!("{}-kafka", shell.1));
    assert_eq!(member.committed(), 7);
}

fn fill_transactions(shell: &Shell<'_>) {
    shell.create("@-transfers");
    let client = blocking::Client::connect(Config::new([shell.0.address()])).unwrap();
    let (topic, config) = (
        format!("{}-transfers", shell.1),
        TransactionConfig::default(),
    );
    let mut producer = client.transactional_producer(shell.1, config).unwrap();
    for fate in ["committed", "aborted", "open"] {
        let mut transaction = producer.begin().unwrap();
        transaction.send(&topic, Record::new(fate)).unwrap();
        transaction.flush().unwrap();
        match fate {
            "committed" => transaction.commit().unwrap(),
            "aborted" => transaction.abort().unwrap(),
            _ => std::mem::forget(transaction),
        }
    }
    shell.feed("produce @-transfers", "later\n");

    shell.create("@-events --set event_sourcing=true");
    shell.feed("stream append @-events --key s --expect 0", "opened\n");
    shell.feed("stream append @-events --key s --expect 1", "closed\n");
    shell.feed("stream snapshot @-events --key s --save 1", "state");
}

fn check_transactions(shell: &Shell<'_>) {
    eventually("the open transaction's timeout", || {
        shell.run("consume @-transfers") == "committed\nlater\n"
    });
    assert_eq!(shell.run("stream version @-events --key s"), "2\n");
    assert_eq!(shell.json("stream read @-events --key s").len(), 2);
    assert!(
        shell
            .run("stream snapshot @-events --key s")
            .contains("state")
    );
}

fn fill_queues(shell: &Shell<'_>) {
    shell.create("@-jobs");
    shell.feed("produce @-jobs", "acked\ndead\nleased\nready\n");
    shell.run("group configure @-workers --topic @-jobs --attempts 2");
    let pop = || {
        let popped = shell.json("pop @-jobs --group @-workers --invisible 60s --wait 60s");
        popped[0]["receipt"].as_str().unwrap().to_owned()
    };
    for verdict in ["ack", "nack", "nack"] {
        shell.run(&format!("{verdict} {}", pop()));
    }
    pop();
    let dead_letters = ["consume", &format!("{0}-jobs.{0}-workers.dlq", shell.1)];
    eventually("the dead letter", || {
        shell.0.cli(&dead_letters, b"").stdout == b"dead\n"
    });

    shell.create("@-held");
    let recalled = shell.feed("produce @-held --delay 60s", "recalled\n");
    shell.run(&format!("recall {}", recalled.trim()));
    shell.feed("produce @-held --delay 60s", "timer\n");
    let settled = shell.run("txn prepare @-held settled --group @-shop");
    shell.run(&format!("txn commit {}", settled.trim()));
    shell.run("txn prepare @-held undecided --group @-shop");
}

fn check_queues(shell: &Shell<'_>) {
    let mut popped = Vec::new();
    eventually("the lease to lapse", || {
        let messages = shell.json("pop @-jobs --group @-workers --count 10");
        popped.extend(
            messages
                .iter()
                .map(|it| format!("{} {}", it["value"], it["attempt"])),
        );
        popped.len() >= 2
    });
    popped.sort();
    assert_eq!(popped, [r#""leased" 2"#, r#""ready" 1"#]);
    assert_eq!(shell.run("consume @-jobs.@-workers.dlq"), "dead\n");

    eventually("the timer", || {
        shell.run("consume @-held").contains("timer")
    });
    let [half] = &shell.json("txn halves --group @-shop")[..] else {
        panic!("one half message is undecided");
    };
    shell.run(&format!("txn commit {}", half["handle"].as_str().unwrap()));
    assert_eq!(shell.run("consume @-held"), "settled\ntimer\nundecided\n");
}

/// Users are in a store of their own, since they shut anonymous callers out.
fn secured(setup: &Setup) -> Setup {
    (setup.clone().set("broker.metadata_dir", "secured/metadata"))
        .set("store.data_dir", "secured/log")
}

fn fill_users(setup: &Setup) {
    let broker = with_users(secured(setup), &[("root", "*")]).start();
    let add = |broker: &Broker, name| {
        let mut rights = UserOptions::permitting(["topic.read"]);
        rights.read_quota = Some("1MB/s".into());
        connect(broker, "root")
            .add_user(name, &token_of(name), &rights)
            .unwrap();
    };
    add(&broker, HALVES[0]);
    let broker = broker.stop().start();
    add(&broker, HALVES[1]);
    broker.kill();
}

fn check_users(setup: &Setup) {
    let broker = with_users(secured(setup), &[("root", "*")]).start();
    let users = connect(&broker, "root").list_users().unwrap();
    for (user, name) in users.iter().zip(HALVES) {
        assert_eq!((&*user.name, user.read_quota), (name, Some(1_000_000)));
        assert!(connect(&broker, name).list_topics().unwrap().is_empty());
    }
    assert_eq!(users.len(), 3);
}

#[test]
#[ignore = "writes a new fixture"]
fn write() {
    let mut setup = Setup::new();
    for half in HALVES {
        let broker = setup.start();
        broker.cli(&["topic", "create", "t", "--partitions", "2"], b"");
        let shell = Shell(&broker, half);
        fill_topics(&shell);
        fill_groups(&shell);
        fill_transactions(&shell);
        fill_queues(&shell);
        setup = match half {
            "checkpointed" => broker.stop(),
            _ => broker.kill(),
        };
    }
    fill_users(&setup);
    pack(&setup, "store", &["metadata", "log", "secured"]);
}

/// The entries that take a cluster or a limit to bring about, and a backup.
#[test]
#[ignore = "writes a new fixture"]
fn write_rare() {
    let limited = |_, setup: Setup| setup.set("broker.producer_expiry", "2s");
    let mut cluster = Cluster::start_with(1, limited);
    cluster.join(2, |setup| setup);
    cluster.wait_settled();
    let shell = Shell(cluster.any(), "rare");
    shell.run("cluster remove 2");
    shell.create("@");
    for value in ["one\n", "two\n"] {
        shell.feed("produce @", value);
    }
    eventually("the expiry", || shell.0.metric("millrace_producers") == 0.0);
    shell.run("group configure @ --topic @");
    shell.run("group reset @ --to latest");
    shell.run("group delete @");
    let setup = cluster.setup(1).clone();
    shell.run(&format!("backup {}", setup.dir().join("backup").display()));
    cluster.stop(1);
    pack(&setup, "rare", &["metadata", "log", "backup"]);
}

/// A partition that compaction has left gaps in, with a tombstone that has yet to expire.
#[test]
#[ignore = "writes a new fixture"]
fn write_compacted() {
    let broker = Setup::new().shards(1).start();
    let (kafka, large) = (&mut broker.kafka(), vec![b'x'; 100_000]);
    let for_ever = [("delete.retention.ms", "9000000000000")];
    kafka.create("t", 1, &[&EAGER[..], &for_ever].concat());
    let cold = ("cold", &large[..10_000]);
    for (key, value) in [cold, ("a", &large), ("b", &large), ("a", b"new")] {
        kafka.produce("t", 0, &keyed(&[(key, Some(value))]));
    }
    kafka.produce("t", 0, &keyed(&[("b", None)]));
    eventually("compaction", || {
        try_stored(kafka, "t", 0) == Some(vec![0, 3, 4])
    });
    // For the end of the pass to be recorded too.
    std::thread::sleep(std::time::Duration::from_secs(3));
    pack(&broker.stop(), "compacted", &["metadata", "log"]);
}

#[test]
fn every_compacted_store_shows_its_true_size_and_goes_on_being_compacted() {
    for setup in unpack("compacted") {
        setup.offline(&["log", "check"]).success();
        let broker = setup.shards(1).start();
        let (shell, kafka) = (Shell(&broker, ""), &mut broker.kafka());
        assert_eq!(try_stored(kafka, "t", 0), Some(vec![0, 3, 4]));
        eventually("the size", || {
            let described = shell.json("topic describe t");
            described[0]["partitions"][0]["bytes"].as_u64().unwrap() < 11_000
        });
        // Its gaps count for nothing, whatever its policy is now.
        shell.run("topic alter t --set cleanup_policy=delete --set retention_bytes=55000");
        kafka.produce("t", 0, &keyed(&[("a", Some(&[b'x'; 50_000]))]));
        await_compaction(kafka);
        assert_eq!(try_stored(kafka, "t", 0), Some(vec![0, 3, 4, 5]));
        shell.run("topic alter t --set cleanup_policy=compact --set tombstone_retention=0s");
        eventually("compaction", || {
            try_stored(kafka, "t", 0) == Some(vec![0, 5])
        });
    }
}

/// A broker on which the user `ann` may make two dead-letter topics.
fn start_limited(setup: Setup) -> Broker {
    let users = [("root", "*"), ("ann", "topic.read,group")];
    with_users(setup.shards(1), &users)
        .set("broker.max_dead_letter_topics_per_user", 2)
        .start()
}

fn pop_as_ann(broker: &Broker, group: &str) -> Result<usize, millrace_client::Error> {
    let popped = connect(broker, "ann").pop("t", group, &PopOptions::default());
    popped.map(|messages| messages.len())
}

#[test]
#[ignore = "writes a new fixture"]
fn write_owned() {
    let broker = start_limited(Setup::new());
    connect(&broker, "root")
        .create_topic("t", TopicOptions::new().partitions(1))
        .unwrap();
    pop_as_ann(&broker, HALVES[0]).unwrap();
    let broker = broker.stop().start();
    pop_as_ann(&broker, HALVES[1]).unwrap();
    pack(&broker.kill(), "owned", &["metadata", "log"]);
}

#[test]
fn every_store_with_owned_topics_still_counts_them() {
    for setup in unpack("owned") {
        let broker = start_limited(setup);
        for group in HALVES {
            assert_eq!(pop_as_ann(&broker, group).unwrap(), 0);
        }
        assert_eq!(
            pop_as_ann(&broker, "third").unwrap_err().code(),
            Some("limit_exceeded")
        );
    }
}

#[test]
#[ignore = "writes a new fixture"]
fn write_batched() {
    let broker = Setup::new().shards(1).start();
    let names = ["first", "second"].map(|name| kafka::new_topic(name, 300, &[]));
    let made = broker.kafka().call(
        7,
        &CreateTopicsRequest::default()
            .with_topics(names.into())
            .with_timeout_ms(60_000),
    );
    assert!(made.topics.iter().all(|it| it.error_code == 0));
    for member in ["one", "two"] {
        broker
            .client()
            .ok(JOIN_GROUP, &format!("topic=first group=g member={member}"));
    }
    pack(&broker.kill(), "batched", &["metadata", "log"]);
}

#[test]
fn every_store_with_batched_changes_has_its_topics_and_members() {
    for setup in unpack("batched") {
        let broker = setup
            .shards(1)
            .set("broker.group_session_timeout", "1h")
            .start();
        let mut client = broker.client();
        for topic in ["first", "second"] {
            assert_eq!(
                (client.offsets(topic, 0), client.offsets(topic, 299)),
                (0..0, 0..0)
            );
        }
        let group = &Shell(&broker, "").json("group describe g")[0];
        assert_eq!(group["members"].as_array().unwrap().len(), 2);
    }
}

fn for_teams(setup: Setup) -> Setup {
    let setup = with_listeners(setup.shards(1), &[("inside", "wire", "")]);
    with_users(setup, &[("root", "*")])
}

fn acls_of(team: &str) -> [Acl; 2] {
    let deny = Acl::deny(team, AclOperation::Read, ResourceType::Group, "g");
    [
        Acl::allow(team, AclOperation::All, ResourceType::Topic, team).prefixed(),
        deny.from_host("10.1.0.0/16".parse().unwrap()),
    ]
}

#[test]
#[ignore = "writes a new fixture"]
fn write_teams() {
    let add = |broker: &Broker, team| {
        let root = connect(broker, "root");
        root.add_user_without_token(team, &UserOptions::default())
            .unwrap();
        root.add_acls(&acls_of(team)).unwrap();
        let quota = [(QuotaKey::RequestPercentage, "50")];
        root.set_quotas(&QuotaEntity::user(team), &quota).unwrap();
    };
    // Only a cluster records its nodes' listeners.
    let mut cluster = Cluster::start_with(1, |_, setup| for_teams(setup));
    add(cluster.any(), HALVES[0]);
    cluster.restart(1);
    cluster.wait_writable();
    add(cluster.any(), HALVES[1]);
    pack(&cluster.take(1).kill(), "teams", &["metadata", "log"]);
}

#[test]
fn every_store_with_teams_has_their_users_acls_and_quotas() {
    for setup in unpack("teams") {
        let broker = for_teams(setup).start();
        let root = connect(&broker, "root");
        let (users, quotas) = (root.list_users().unwrap(), root.list_quotas().unwrap());
        assert_eq!((users.len(), quotas.len()), (3, 2));
        for (team, user) in HALVES.into_iter().zip(users) {
            assert_eq!((&*user.name, user.has_token), (team, false));
            let mut own = AclFilter::default();
            own.user = Some(team.into());
            assert_eq!(root.list_acls(&own).unwrap(), acls_of(team));
        }
    }
}

pub fn pack(setup: &Setup, kind: &str, members: &[&str]) {
    let archive = fixtures().join(format!("{kind}-{}.tar.gz", env!("CARGO_PKG_VERSION")));
    assert!(!archive.exists(), "this version has its fixture");
    tar(
        setup,
        "-czf",
        &archive,
        &[&["--numeric-owner", "--sparse"], members].concat(),
    );
}

/// Each archive of one kind.
pub fn unpack(kind: &str) -> Vec<Setup> {
    let mut archives = files_under(&fixtures());
    archives.retain(|path| {
        path.file_name()
            .unwrap()
            .to_str()
            .unwrap()
            .starts_with(kind)
    });
    assert!(!archives.is_empty());
    Vec::from_iter(archives.iter().map(|archive| {
        let setup = Setup::new();
        tar(&setup, "-xzf", archive, &[]);
        setup
    }))
}

/// The names of an enum's variants, from serde's complaint about one that it lacks.
fn variants<T: Deserialize<'static>>() -> Vec<String> {
    let error = T::deserialize(StrDeserializer::<serde::de::value::Error>::new(""))
        .err()
        .unwrap()
        .to_string();
    Vec::from_iter(error.split('`').skip(3).step_by(2).map(String::from))
}

#[test]
fn the_fixtures_hold_every_kind_of_entry() {
    let stores = unpack("store");
    let logs = stores
        .iter()
        .flat_map(|it| [secured(it), it.clone()])
        .chain(unpack("rare"))
        .chain(unpack("compacted"))
        .chain(unpack("owned"))
        .chain(unpack("batched"))
        .chain(unpack("teams"))
        .chain(unpack("rocketmq"));
    let dump = String::from_iter(logs.map(|it| it.offline(&["log", "dump"]).success()));
    let words = BTreeSet::from_iter(dump.split(|it: char| !it.is_alphanumeric()));
    let kinds = [
        variants::<Change>(),
        variants::<CatalogEntry>(),
        vec!["Membership".into()],
    ]
    .concat();
    assert!(kinds.len() > 20);
    let missing = kinds
        .iter()
        .filter(|kind| *kind != "Records" && !words.contains(kind.as_str()));
    assert_eq!(Vec::from_iter(missing), [""; 0]);
}

#[test]
fn every_rare_store_opens_and_every_backup_is_restored() {
    for setup in unpack("rare") {
        let restored = (setup.clone().set("broker.metadata_dir", "m2")).set("store.data_dir", "d2");
        restored.offline(&["restore", "backup"]).success();
        for (setup, has_backup) in [(setup, true), (restored, false)] {
            let broker = setup.start();
            assert_eq!(Shell(&broker, "rare").run("consume @"), "one\ntwo\n");
            assert_eq!(
                broker.metric("millrace_last_backup_timestamp_seconds") > 0.0,
                has_backup
            );
        }
    }
}

#[test]
fn a_store_of_a_newer_format_is_refused_by_name() {
    let setup = unpack("store").remove(0);
    let file = setup.metadata_dir().join("millrace.store");
    let newer = std::fs::read_to_string(&file)
        .unwrap()
        .replace("format 1", "format 7");
    std::fs::write(&file, &newer).unwrap();
    assert_mentions(
        &setup.refusal(),
        &["metadata_dir", "store format 7", "only format 1"],
    );
    assert_eq!(std::fs::read_to_string(&file).unwrap(), newer);
}

#[test]
fn every_stored_fixture_opens_whole_and_survives_a_backup() {
    // All start first, since their timers and leases run on from where they stopped.
    let mut brokers = Vec::new();
    for setup in unpack("store") {
        setup.offline(&["log", "check"]).success();
        check_users(&setup);
        let (broker, copy) = (setup.start(), Setup::new());
        let backup = copy.dir().join("backup");
        Shell(&broker, "").run(&format!("backup {}", backup.display()));
        copy.offline(&["restore", "backup"]).success();
        brokers.extend([broker, copy.start()]);
    }
    for shell in brokers
        .iter()
        .flat_map(|it| HALVES.map(|half| Shell(it, half)))
    {
        check_topics(&shell);
        check_groups(&shell);
        check_transactions(&shell);
        check_queues(&shell);
    }
}
