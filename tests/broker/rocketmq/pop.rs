//! POP over remoting.

use std::io::Write;

use millrace_client::Record;
use serde_json::{Value, json};

use super::client::{Command, Delivered, Remoting, field, messages, position_of, send};
use super::members::heartbeat;
use super::pulls::admin;
use crate::support::{Broker, Cluster, PATIENCE, Setup, assert_mentions, eventually, wait_for};

const HOUR_MS: u32 = 3_600_000;

fn start() -> (Broker, Remoting) {
    let broker = Setup::new().with_rocketmq().start();
    let client = Remoting::to(&broker);
    (broker, client)
}

/// Of the group `g`, with leases that outlast the test unless `fields` say otherwise. It is not in
/// Java's name, so the broker asks nothing back.
pub fn pop(topic: &str, fields: &[(&str, &dyn std::fmt::Display)]) -> Command {
    let defaults: [(&str, &dyn std::fmt::Display); 7] = [
        ("consumerGroup", &"g"),
        ("topic", &topic),
        ("queueId", &-1),
        ("maxMsgNums", &32),
        ("invisibleTime", &HOUR_MS),
        ("initMode", &0),
        ("expType", &"TAG"),
    ];
    let is_given = |name: &str| fields.iter().any(|it| it.0 == name);
    let all = (defaults.iter().filter(|it| !is_given(it.0))).chain(fields);
    let request = Command {
        language: "GO",
        ..Command::request(200_050)
    };
    all.fold(request, |request, (name, value)| request.with(name, value))
}

fn waiting(topic: &str) -> Command {
    pop(topic, &[("pollTime", &(PATIENCE.as_millis() / 2))])
}

fn by_receipt(code: i32, topic: &str, receipt: &str) -> Command {
    let words = Vec::from_iter(receipt.split(' '));
    (Command::request(code).with("consumerGroup", "g"))
        .with("topic", topic)
        .with("queueId", words[6])
        .with("offset", words[7])
        .with("extraInfo", receipt)
}

pub fn ack(message: &Delivered) -> Command {
    by_receipt(200_051, &message.topic, &message.properties["POP_CK"])
}

pub fn change(message: &Delivered, invisible_ms: u32) -> Command {
    by_receipt(200_053, &message.topic, &message.properties["POP_CK"])
        .with("invisibleTime", invisible_ms)
}

/// An ack with the receipt that Java builds from the reply to a change.
fn rebuilt_ack(message: &Delivered, reply: &Command) -> Command {
    let [pop_ms, invisible_ms, code] =
        ["popTime", "invisibleTime", "reviveQid"].map(|name| field::<i64>(reply, name));
    let queue = message.properties["POP_CK"].split(' ').nth(6).unwrap();
    let offset = message.offset;
    let words = format!("{offset} {pop_ms} {invisible_ms} {code} 0 millrace {queue} {offset}");
    by_receipt(200_051, &message.topic, &words)
}

/// The one message that comes next.
#[track_caller]
fn next(client: &mut Remoting, topic: &str) -> Delivered {
    let [message] = messages(&client.ok(waiting(topic))).try_into().unwrap();
    message
}

fn bodies(reply: &Command) -> Vec<String> {
    let texts = messages(reply).into_iter();
    let mut texts = Vec::from_iter(texts.map(|it| String::from_utf8(it.body).unwrap()));
    texts.sort();
    texts
}

fn run(broker: &Broker, line: &str) -> String {
    (broker.cli(&Vec::from_iter(line.split(' ')), b"")).success()
}

fn queues(broker: &Broker) -> Value {
    serde_json::from_str::<Value>(&run(broker, "group describe g --json")).unwrap()["queues"].take()
}

#[test]
fn a_group_is_shared_with_the_command_line_and_its_leases_and_acks_outlast_a_crash() {
    let (broker, mut client) = start();
    for queue in 0..4 {
        client.ok(send(
            "t",
            queue,
            queue.to_string().as_bytes(),
            &[("k", "v")],
        ));
    }
    let reply = client.ok(pop("t", &[("maxMsgNums", &3)]));
    let got = messages(&reply);
    assert_eq!(field::<u32>(&reply, "invisibleTime"), HOUR_MS);
    assert_eq!((got.len(), got[0].reconsume_times), (3, 0));
    assert_eq!(got[0].body, got[0].queue.to_string().as_bytes());
    assert_eq!(got[0].properties["k"], "v");
    let line = run(&broker, "pop t --group g --count 9");
    assert_eq!(line.lines().count(), 1);
    run(
        &broker,
        &format!("ack {}", line.split('\t').next().unwrap()),
    );
    client.ok(ack(&got[0]));

    let broker = broker.kill().start();
    let mut client = Remoting::to(&broker);
    let none = client.call(pop("t", &[]));
    assert_eq!((none.code, field::<i64>(&none, "restNum")), (210, 0));
    let acks = Vec::from_iter(got.iter().map(|it| client.start(ack(it))));
    assert!(acks.into_iter().all(|it| client.reply_to(it).code == 0));
    assert_eq!(queues(&broker)[0]["counts"]["acked"], 4);
}

#[test]
fn the_first_receipt_and_a_rebuilt_one_settle_their_delivery_and_no_later_one() {
    let (broker, mut client) = start();
    client.ok(send("t", 1, b"a", &[]));
    let first = next(&mut client, "t");
    client.ok(change(&first, HOUR_MS));
    let reply = client.ok(change(&first, 0));
    let second = next(&mut client, "t");
    assert_eq!(second.reconsume_times, 1);
    for stale in [ack(&first), change(&first, 0), rebuilt_ack(&first, &reply)] {
        assert_eq!(client.call(stale).code, 208);
    }
    let reply = client.ok(change(&second, HOUR_MS));
    Remoting::to(&broker).ok(rebuilt_ack(&second, &reply));
    client.ok(ack(&second));

    // The same offset has the same attempt in the group's next life.
    run(&broker, "group delete g");
    let anew = next(&mut client, "t");
    assert_eq!(client.call(ack(&first)).code, 208);
    client.ok(ack(&anew));
    let garbled = client.call(by_receipt(200_051, "t", "0 0 0 x 0 millrace 1 0"));
    assert_eq!(garbled.code, 29);
}

/// Writes a record from 1970.
fn send_old(broker: &Broker, partition: u32) {
    let record = Record::new("old").partition(partition).timestamp(1000);
    crate::security::send(&admin(broker), "t", record).unwrap();
}

#[test]
fn a_group_that_starts_at_the_latest_gets_all_of_a_young_queue() {
    let (broker, mut client) = start();
    client.ok(send("t", 0, b"young", &[]));
    send_old(&broker, 1);
    client.ok(send("t", 1, b"behind an old one", &[]));
    assert_eq!(bodies(&client.ok(pop("t", &[("initMode", &1)]))), ["young"]);
    assert_eq!(queues(&broker)[0]["counts"]["skipped"], 2);
}

#[test]
fn a_group_that_starts_at_the_latest_waits_for_what_comes_next() {
    let (broker, mut client) = start();
    run(&broker, "topic create t --partitions 4");
    send_old(&broker, 0);
    let fields = [("initMode", &1 as _), ("pollTime", &60_000 as _)];
    let first = client.start(pop("t", &fields));
    eventually("the waiter", || {
        broker.metric("millrace_queue_waiters") == 1.0
    });
    run(&broker, "group configure g --topic t --max-waiters 1");
    assert_eq!(client.call(pop("t", &fields)).code, 209);
    client.ok(send("t", 3, b"new", &[]));
    assert_eq!(bodies(&client.reply_to(first)), ["new"]);
}

#[test]
fn dead_letters_go_to_the_groups_topic_and_can_be_popped_from_it_or_redriven() {
    let (broker, mut client) = start();
    for topic in ["t", "u"] {
        client.ok(send(topic, 2, b"a", &[("TAGS", "x"), ("UNIQ_KEY", "id")]));
    }
    run(&broker, "group configure g --topic t --attempts 1");
    let failed = next(&mut client, "t");
    client.ok(change(&failed, 0));
    next(&mut client, "u");
    let names = [0, 1].map(|at| queues(&broker)[at]["dead_letter_topic"].take());
    assert_eq!(names, [".DLQ.g", "u.g.dlq"]);

    let fields = [("consumerGroup", &"h" as _), ("pollTime", &60_000 as _)];
    let letter = &messages(&client.ok(pop("%DLQ%g", &fields)))[0];
    assert_eq!((&*letter.topic, &letter.body[..]), ("%DLQ%g", &b"a"[..]));
    let properties = ["TAGS", "UNIQ_KEY"].map(|name| &*letter.properties[name]);
    assert_eq!(properties, ["x", "id"]);

    run(&broker, "group redrive g");
    let redriven = next(&mut client, "t");
    let reply = client.ok(change(&redriven, HOUR_MS));
    client.ok(rebuilt_ack(&redriven, &reply));
    assert_eq!(queues(&broker)[0]["counts"]["acked"], 1);
}

#[test]
fn pop_joins_the_dead_letter_topic_that_a_send_back_has_made() {
    let (broker, mut client) = start();
    let pulled = client.ok(send("u", 0, b"pulled", &[]));
    let send_back = (Command::request(36).with("group", "g"))
        .with("offset", position_of(&pulled))
        .with("delayLevel", -1);
    client.ok(send_back);
    for queue in 0..4 {
        client.ok(send("t", queue, b"popped", &[]));
    }
    run(&broker, "group configure g --topic t --attempts 1");
    for message in messages(&client.ok(pop("t", &[]))) {
        client.ok(change(&message, 0));
    }
    eventually("the dead letters", || {
        run(&broker, "consume .DLQ.g").lines().count() == 5
    });
}

/// POPs as Java's push consumer with this `maxReconsumeTimes`, or as one that does not say.
fn retry_as_java(client: &mut Remoting, limit: Option<i32>) -> Vec<Delivered> {
    let language = "JAVA";
    let opaque = client.start(Command {
        language,
        ..waiting("t")
    });
    let question = client.pushed(307);
    if let Some(limit) = limit {
        let info = format!(
            r#"{{"mqTable":{{{{"queueId":0}}:{{}}}},"properties":{{"maxReconsumeTimes":"{limit}"}}}}"#
        );
        let answer = Command {
            opaque: question.opaque,
            ..Command::success().with_body(info)
        };
        client.stream.write_all(&answer.encode()).unwrap();
    }
    let reply = client.reply_to(opaque);
    assert_eq!(reply.code, if reply.body.is_empty() { 210 } else { 0 });
    messages(&reply)
}

#[test]
fn a_message_that_java_would_drop_becomes_a_dead_letter() {
    let (broker, mut client) = start();
    // It was born in 1970, so Java would acknowledge it if it failed at the limit.
    client.ok(send("t", 0, b"a", &[]));
    let mut last = next(&mut client, "t");
    for (limit, shown) in [(None, 0), (Some(-1), 2), (Some(3), 2)] {
        client.ok(change(&last, 0));
        last = retry_as_java(&mut client, limit).remove(0);
        assert_eq!(last.reconsume_times, shown);
    }
    client.ok(change(&last, 0));
    assert_eq!(retry_as_java(&mut client, Some(3)), []);
    eventually("the dead letter", || {
        run(&broker, "consume .DLQ.g") == "a\n"
    });
}

#[test]
fn a_newer_subscription_replaces_the_filter_until_it_is_abandoned() {
    let setup = Setup::new().with_rocketmq();
    let broker = setup.set("broker.request_timeout", "2s").start();
    let subscribe = |tag: &str, version: &str| {
        let (mut client, beat) = (Remoting::to(&broker), heartbeat(tag, "g", "t", tag));
        let body = str::from_utf8(&beat.body).unwrap().replace(":7", version);
        client.ok(beat.with_body(body));
        client
    };
    let by_tag = |tag: &str| pop("t", &[("exp", &tag)]);
    let send_both = |client: &mut Remoting| {
        for tag in ["A", "B"] {
            client.ok(send("t", 0, tag.as_bytes(), &[("TAGS", tag)]));
        }
    };
    let (mut old, mut new) = (subscribe("A", ":1"), subscribe("B", ":2"));
    send_both(&mut old);
    assert_eq!(bodies(&old.ok(by_tag("A"))), ["A"]);
    send_both(&mut old);
    assert_eq!(bodies(&new.ok(by_tag("B"))), ["B"]);

    let broker = broker.kill().start();
    let mut old = Remoting::to(&broker);
    assert_mentions(&old.call(by_tag("A")).remark, &["filter is tags B"]);
    send_both(&mut old);
    let reply = wait_for("the filter to be abandoned", || {
        Some(old.call(by_tag("A"))).filter(|reply| reply.code == 0)
    });
    assert_eq!(bodies(&reply), ["A"]);
}

#[test]
fn settings_from_before_any_topic_outlast_a_crash_and_order_the_group() {
    let (broker, mut client) = start();
    let settings = json!({"groupName": "g", "retryMaxTimes": 0, "consumeMessageOrderly": true});
    client.ok(Command::request(200).with_body(settings.to_string()));

    let broker = broker.kill().start();
    let mut client = Remoting::to(&broker);
    for body in [b"1", b"2"] {
        client.ok(send("t", 0, body, &[("__SHARDINGKEY", "k")]));
    }
    let first = next(&mut client, "t");
    assert_eq!(client.call(pop("t", &[])).code, 210);
    client.ok(change(&first, 0));
    assert_eq!(next(&mut client, "t").body, b"2");
    assert_eq!(run(&broker, "consume .DLQ.g"), "1\n");
}

#[test]
fn a_client_is_told_to_pop_unless_its_group_is_set_to_pull() {
    let (broker, mut client) = start();
    client.ok(send("t", 0, b"a", &[]));
    let assigned = |client: &mut Remoting, topic: &str, id: &str| {
        let query = json!({"topic": topic, "consumerGroup": "g", "clientId": id,
            "strategyName": "AVG", "messageModel": "CLUSTERING"});
        let mut reply = client.json(Command::request(400).with_body(query.to_string()));
        let list = reply["messageQueueAssignments"].take();
        let brief = |it: &Value| {
            format!(
                "{} {}",
                it["mode"].as_str().unwrap(),
                it["messageQueue"]["queueId"]
            )
        };
        (list.as_array()).map(|all| Vec::from_iter(all.iter().map(brief)).join(","))
    };
    let set_mode = |mode| {
        let body = json!({"topic": "t", "consumerGroup": "g", "mode": mode});
        Command::request(401).with_body(body.to_string())
    };
    assert_eq!(assigned(&mut client, "t", "a").unwrap(), "POP -1");
    client.ok(set_mode("PULL"));

    let broker = broker.kill().start();
    let [mut client, _other] = ["a", "b"].map(|id| {
        let mut client = Remoting::to(&broker);
        client.ok(heartbeat(id, "g", "t", "*"));
        client
    });
    assert_eq!(assigned(&mut client, "t", "b").unwrap(), "PULL 2,PULL 3");
    assert_eq!(assigned(&mut client, "%RETRY%g", "a").unwrap(), "PULL 0");
    assert_eq!(assigned(&mut client, "%RETRY%g", "b").unwrap(), "");
    assert_eq!(assigned(&mut client, "t", "stranger"), None);
    client.ok(set_mode("POP"));
    assert_eq!(assigned(&mut client, "t", "b").unwrap(), "POP -1");
}

#[test]
fn a_receipt_works_at_any_node_and_through_a_failover() {
    let mut cluster = Cluster::start_with_rocketmq(3);
    cluster.create("t", 6, "");
    cluster.wait_balanced();
    let mut first = Remoting::to(cluster.node(1));
    for queue in 0..6 {
        send_old(cluster.node(1), queue);
    }
    assert_eq!(first.call(pop("t", &[("initMode", &1)])).code, 210);
    let mut held = Vec::new();
    for queue in 0..6 {
        first.ok(send("t", queue, b"new", &[]));
        held.push(next(&mut first, "t"));
    }
    Remoting::to(cluster.node(2)).ok(change(&held[0], HOUR_MS));
    cluster.kill(1);
    let mut third = Remoting::to(cluster.node(3));
    for message in &held {
        eventually("the ack", || third.call(ack(message)).code == 0);
    }
    let counts = &queues(cluster.node(2))[0]["counts"];
    assert_eq!(
        [&counts["acked"], &counts["skipped"], &counts["ready"]],
        [6, 6, 0]
    );
}
