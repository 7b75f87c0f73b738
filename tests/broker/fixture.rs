//! Stores that earlier releases wrote, which every later one must open whole.
//!
//! Each is filled twice: once before a clean stop, which leaves the state in checkpoints, and once
//! before a SIGKILL, which leaves it as entries. Never replace one; see `docs/testing.md`.

use std::path::{Path, PathBuf};
use std::process::Command;

use millrace_client::{Config, Record, TransactionConfig, UserOptions, blocking};
use serde_json::Value;

use crate::kafka_groups::member::Member;
use crate::security::{connect, token_of, with_users};
use crate::support::{Broker, Setup, eventually, files_under, run};

const HALVES: [&str; 2] = ["checkpointed", "logged"];

fn fixtures() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures")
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
        let output = self.run(&format!("{command} --json"));
        Vec::from_iter(
            output
                .lines()
                .map(|line| serde_json::from_str(line).unwrap()),
        )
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
    let archive = fixtures().join(format!("store-{}.tar.gz", env!("CARGO_PKG_VERSION")));
    assert!(!archive.exists(), "this version has its fixture");
    let members = ["--numeric-owner", "--sparse", "metadata", "log", "secured"];
    tar(&setup, "-czf", &archive, &members);
}

#[test]
fn every_stored_fixture_opens_whole() {
    let archives = files_under(&fixtures());
    assert!(!archives.is_empty());
    for archive in archives {
        let setup = Setup::new();
        tar(&setup, "-xzf", &archive, &[]);
        setup.offline(&["log", "check"]).success();
        check_users(&setup);
        let broker = setup.start();
        for shell in HALVES.map(|half| Shell(&broker, half)) {
            check_topics(&shell);
            check_groups(&shell);
            check_transactions(&shell);
            check_queues(&shell);
        }
    }
}
