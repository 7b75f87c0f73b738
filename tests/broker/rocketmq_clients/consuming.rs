//! Scenarios for each way to consume.

use std::collections::BTreeSet;

use super::driver::{Client, Line};
use super::sending::assert_has;
use super::stage::Stage;
use crate::support::{eventually, wait_for};

const QUEUES: u32 = 4;

pub fn dead_letter(stage: Stage) {
    stage.create(1);
    if stage.is_grpc() {
        stage.server.configure_group(stage.topic, 2, false);
    }
    let retries = if stage.is_grpc() {
        ""
    } else {
        "retries=2, brisk=true"
    };
    let consumer = stage.consumer(&format!("fail=poison, {retries}"));
    let producer = stage.producer("");
    let sent = producer.send("body=poison, tag=t, keys=k, property.from=shop");
    producer.send("body=fine");

    let dead_letters = stage.dead_letters();
    dead_letters.receive_only(["poison"]);
    let kept = format!("id={}, tag=t, keys=k, property.from=shop", &sent["id"]);
    assert_has(&dead_letters.receive("poison"), &kept);
    assert_eq!(consumer.attempts("poison"), [1, 2, 3].into());
    assert_eq!(consumer.attempts("fine"), [1].into());
    for retry in consumer
        .messages()
        .iter()
        .filter(|it| &it["body"] != "fine")
    {
        assert_has(retry, &format!("topic={}, {kept}", stage.topic));
    }
}

fn filter(stage: Stage, filter: &str, passed: &[&str]) {
    stage.create(1);
    let (consumer, producer) = (stage.consumer(filter), stage.producer(""));
    for message in [
        "body=bare",
        "body=red 1, tag=red, property.size=1",
        "body=green 20, tag=green, property.size=20",
        "body=blue 30, tag=blue, property.size=30",
        "body=red 40, tag=red, property.size=40",
    ] {
        producer.send(message);
    }
    consumer.receive_only(passed);
}

pub fn tag_filter(stage: Stage) {
    filter(stage, "tags=red || blue", &["red 1", "blue 30", "red 40"]);
}

pub fn sql_filter(stage: Stage) {
    let sql = "sql=size BETWEEN 10 AND 50 AND TAGS IN ('red','green')";
    filter(stage, sql, &["green 20", "red 40"]);
}

pub fn bad_filter(stage: Stage) {
    stage.create(1);
    // The library starts unchecked if the answer is late.
    let why = wait_for("a refusal", || {
        stage
            .try_client("consumer", stage.topic, "sql=size >")
            .err()
    });
    assert!(why.contains("CODE: 23"), "{why}");
}

/// Sends until the members share the queues: each reads some of a round of messages, no two read
/// from one queue, and together they read it all. Returns how many it sent.
fn send_until_shared(producer: &Client, members: &[&Client], prefix: &str) -> usize {
    let mut sent = 0;
    eventually("the members to share the queues", || {
        let round = producer.send_each((sent..sent + 8).map(|it| format!("{prefix}-{it}")));
        sent += round.len();
        let queues = wait_for("the group to read a round", || {
            let share = |member: &&Client| {
                let messages = member.messages().into_iter();
                Vec::from_iter(messages.filter(|it| round.contains(&it["body"])))
            };
            let shares = Vec::from_iter(members.iter().map(share));
            let read = BTreeSet::from_iter(shares.iter().flatten().map(|it| &it["body"]));
            let queues = |share: &Vec<_>| {
                let lines = share.iter().map(|it: &Line| &it["queue"]);
                BTreeSet::from_iter(lines).len()
            };
            (read.len() == round.len()).then(|| Vec::from_iter(shares.iter().map(queues)))
        });
        !queues.contains(&0) && queues.iter().sum::<usize>() == QUEUES as usize
    });
    sent
}

/// Members come and go, and the last starts at the commits of the others.
fn share_and_resume(stage: Stage, kind: &str) {
    stage.create(QUEUES);
    let (producer, first) = (stage.producer(""), stage.consumer(kind));
    let mut sent = send_until_shared(&producer, &[&first], "alone");
    let second = stage.consumer(kind);
    sent += send_until_shared(&producer, &[&first, &second], "together");
    first.close();
    sent += send_until_shared(&producer, &[&second], "left");
    stage.wait_for_commits(QUEUES, sent);
    second.close();
    let later = producer.send_each(0..8);
    stage.consumer(kind).receive_only(later);
}

pub fn clustering(stage: Stage) {
    share_and_resume(stage, "kind=push");
}

pub fn lite_pull(stage: Stage) {
    share_and_resume(stage, "kind=lite");
}

/// By default a new group starts at the end, but not on a topic that is young.
pub fn default_start(stage: Stage) {
    stage.create(QUEUES);
    let sent = stage.producer("").send_each(0..8);
    stage.consumer("from=last").receive_only(sent);
}

pub fn broadcasting(stage: Stage) {
    stage.create(QUEUES);
    let members = [(); 2].map(|()| stage.consumer("kind=broadcast"));
    let sent = stage.producer("").send_each(0..8);
    for member in members {
        member.receive_only(&sent);
    }
}

pub fn orderly(stage: Stage) {
    const KEYS: [&str; 4] = ["a", "b", "c", "d"];
    stage.create(QUEUES);
    // Go's library gives up no lock, so a second member would wait a minute.
    let count = if stage.is_go() { 1 } else { 2 };
    let join = |_| stage.consumer("kind=orderly, fail=a1, retries=2");
    let members = Vec::from_iter((0..count).map(join));
    let producer = stage.producer("");
    send_until_shared(&producer, &Vec::from_iter(&members), "warm");
    for step in 0..4 {
        for key in KEYS {
            producer.send(&format!("body={key}{step}, order={key}, keys={key}"));
        }
    }
    stage.dead_letters().receive_only(["a1"]);
    for key in KEYS {
        let mut steps = wait_for("a key's last message", || {
            let mut read = Vec::from_iter(members.iter().flat_map(Client::messages));
            read.retain(|it| &it["keys"] == key);
            read.sort_by_key(|it| it.number);
            let steps = Vec::from_iter(read.iter().map(|it| it["body"][1..].to_owned()));
            steps.iter().any(|it| it == "3").then_some(steps)
        });
        assert!(key != "a" || steps[1..4] == ["1"; 3], "{steps:?}");
        steps.dedup();
        assert_eq!(steps, ["0", "1", "2", "3"], "{key}");
    }
}

pub fn pop(stage: Stage) {
    stage.create(1);
    stage.server.use_pop(stage.topic, stage.topic);
    let members = [(); 2].map(|()| stage.consumer("kind=pop, fail=poison"));
    let producer = stage.producer("");
    let sent = producer.send("body=poison, tag=t");
    // Unlike those who pull, two members can work on one queue.
    let mut bodies = BTreeSet::from(["poison".to_owned()]);
    eventually("both members to work", || {
        bodies.extend(producer.send_each([bodies.len()]));
        members.iter().all(|it| !it.messages().is_empty())
    });
    let deliveries = || members.iter().flat_map(Client::messages);
    let retry = wait_for("a retry", || deliveries().find(|it| &it["attempt"] != "1"));
    let kept = format!(
        "body=poison, tag=t, id={}, topic={}",
        &sent["id"], stage.topic
    );
    assert_has(&retry, &kept);
    assert_ne!(&retry["property.POP_CK"], "");
    eventually("every message to be delivered", || {
        &members[0].bodies() | &members[1].bodies() == bodies
    });
    let others = deliveries().filter(|it| &it["body"] != "poison");
    assert_eq!(others.count(), bodies.len() - 1);
}

/// The limit is the client's own, which no POP tells of. On RocketMQ the client drops the message.
pub fn pop_dead_letter(stage: Stage) {
    if !stage.is_millrace() {
        return;
    }
    stage.create(4);
    let consumer = stage.consumer("kind=pop, fail=poison, retries=1");
    stage.producer("").send("body=poison, tag=t");
    let dead_letters = stage.dead_letters();
    dead_letters.receive_only(["poison"]);
    assert_has(&dead_letters.receive("poison"), "tag=t");
    // A client that is slow to tell its limit gets the retry as a first attempt.
    assert!(consumer.messages().len() >= 2);
    assert!(consumer.attempts("poison").is_subset(&[1, 2].into()));
}
