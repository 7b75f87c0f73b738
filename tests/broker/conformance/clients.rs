//! The command line and the Rust client write with only the right to write.

use std::time::Duration;

use millrace_client::{Event, HalfConfig, Record, TransactionConfig};

use super::callers::{Caller, ROOT, insiders};
use super::case::Case;
use crate::security::{assert_refused, listing, send, token_of};
use crate::support::{Broker, Exit};

/// Has `topic.read`, but the topics here do not list it as a reader.
const UNLISTED: &str = "_rwt";

/// A topic that only the administrator may read.
fn topic(case: &Case, label: &str) -> String {
    let options = listing(ROOT, &insiders());
    let options = options.set("event_sourcing", label.contains("events").to_string());
    case.topic(&format!("{:?}-{label}", case.caller), options, |_| ())
}

fn cli(broker: &Broker, user: Option<&str>, line: &str, input: &str) -> Exit {
    let token = broker.setup().dir().join("caller.token");
    let mut words = Vec::from_iter(line.split(' '));
    if let Some(user) = user {
        std::fs::write(&token, token_of(user)).unwrap();
        words.extend(["--user", user, "--token-file", token.to_str().unwrap()]);
    }
    broker.cli(&words, input.as_bytes())
}

pub fn without_reading(case: &Case) {
    if case.caller == Caller::Permitted {
        rust_producers(case);
    }
    // The command line needs a listener.
    let Some(broker) = case.deployment.nodes().first().copied() else {
        return;
    };
    if case.caller == Caller::Permitted {
        produce_and_recall(case, broker);
        stream_append(case, broker);
        half_messages(case, broker);
    } else {
        let (topic, user) = (topic(case, "t"), case.caller.user("w"));
        let exit = cli(broker, user.as_deref(), &format!("produce {topic}"), "m");
        match case.caller.is_admitted() {
            true => _ = exit.success(),
            false => _ = exit.failure(),
        }
        let stored = case.root().browse(&topic, 0, 0, 9).unwrap().records;
        assert_eq!(stored.len(), usize::from(case.caller.is_admitted()));
    }
}

fn produce_and_recall(case: &Case, broker: &Broker) {
    let topic = topic(case, "produced");
    for user in ["_w", UNLISTED] {
        let run = |line: String, input| cli(broker, Some(user), &line, input);
        run(format!("produce {topic} --key k"), user).success();
        let handle = run(format!("produce {topic} --delay 1h"), "later").success();
        run(format!("recall {}", handle.trim()), "").success();
        let read = run(format!("consume {topic}"), "");
        assert!(read.failure().contains("NOT_AUTHORIZED"));
    }
    let read = cli(broker, Some(ROOT), &format!("consume {topic}"), "");
    assert_eq!(read.success(), format!("_w\n{UNLISTED}\n"));
}

fn stream_append(case: &Case, broker: &Broker) {
    let topic = topic(case, "events");
    for user in ["_w", UNLISTED] {
        let run = |verb: &str, flags: &str, input| {
            let line = format!("stream {verb} {topic} --key {user}{flags}");
            cli(broker, Some(user), &line, input)
        };
        assert_eq!(run("append", "", "a\nb\n").success(), "1\n2\n");
        assert_eq!(run("append", " --id first", "c\n").success(), "3\n");
        assert_eq!(run("append", " --expect 3", "d\n").success(), "4\n");
        let conflict = run("append", " --expect 3", "e\n");
        assert!(conflict.failure().contains("version_conflict"));
        run("snapshot", " --save 4", "state").success();
        let line = format!("stream read {topic} --key {user}");
        let read = cli(broker, Some(ROOT), &line, "");
        assert_eq!(read.success().lines().count(), 4);
    }
    let line = "stream append absent --key k --expect 0";
    let absent = cli(broker, Some("_w"), line, "");
    assert!(absent.failure().contains("topic_not_found"));
}

fn half_messages(case: &Case, broker: &Broker) {
    let topic = topic(case, "halves");
    for user in ["_wt", UNLISTED] {
        let run = |line: String| cli(broker, Some(user), &line, "").success();
        let handle = run(format!("txn prepare {topic} {user} --group g"));
        run(format!("txn commit {}", handle.trim()));
    }
    let read = cli(broker, Some(ROOT), &format!("consume {topic}"), "");
    assert_eq!(read.success(), format!("_wt\n{UNLISTED}\n"));
}

fn rust_producers(case: &Case) {
    let (events, topic) = (topic(case, "rust-events"), topic(case, "rust"));
    let writer = case.client("_w");
    send(&writer, &topic, Record::new("now")).unwrap();
    let later = Record::new("later").delay(Duration::from_secs(3600));
    send(&writer, &topic, later).unwrap();
    assert_refused(writer.list_offsets(&topic), "NOT_AUTHORIZED_FOR_OPERATION");

    let client = case.client("_wt");
    let mut producer = client
        .transactional_producer(&case.name("id"), TransactionConfig::default())
        .unwrap();
    let mut transaction = producer.begin().unwrap();
    transaction.send(&topic, Record::new("committed")).unwrap();
    transaction
        .append_event(&events, "k", 1, Event::new("e"))
        .unwrap();
    transaction.commit().unwrap();
    let half = client.prepare_half(&topic, Record::new("dropped"), &HalfConfig::new("g"));
    client.roll_back_half(&half.unwrap()).unwrap();
    let stored = case.root().browse(&topic, 0, 0, 9).unwrap().records;
    let values = Vec::from_iter(stored.into_iter().map(|it| it.value.unwrap()));
    assert_eq!(values, ["now", "committed"]);
}
