//! Scenarios for each way to send.

use std::collections::BTreeSet;

use millrace_model::batch::BatchBuilder;

use super::driver::{Line, now_ms};
use super::server::{Access, Server};
use super::stage::Stage;
use crate::support::{Batch, Broker, Record, eventually, kafka, wait_for};

#[track_caller]
pub fn assert_has(line: &Line, expected: &str) {
    for (key, value) in expected.split(", ").map(|it| it.split_once('=').unwrap()) {
        assert_eq!(&line[key], value, "{key} of {line:.300?}");
    }
}

pub fn keeps_what_was_sent(stage: Stage) {
    stage.create(4);
    let (producer, consumer) = (stage.producer(""), stage.consumer(""));
    // Remoting's clients compress a body from 4 KiB.
    let large = "läuft-".repeat(2000);
    let messages = [
        ("bare", "tag=, keys="),
        ("tagged", "tag=paid, keys=order-1"),
        (
            "zwölf 十二",
            "keys=order-2, property.région=süd, property.n=1=1",
        ),
        (&large, "tag=large, property.size=14000"),
    ];
    for (body, rest) in messages {
        let given = Vec::from_iter(rest.split(", ").filter(|it| !it.ends_with('='))).join(", ");
        let sent = producer.send(&format!("body={body}, {given}"));
        let read = consumer.receive(body);
        assert_has(&read, &format!("topic={}, attempt=1, {rest}", stage.topic));
        assert_ne!(&sent["id"], "");
        assert_eq!(read["id"], sent["id"]);
        if !stage.is_grpc() {
            assert_eq!(read["queue"], sent["queue"]);
            assert_eq!(read["offset"], sent["offset"]);
        }
    }
    consumer.receive_only(messages.map(|(body, _)| body));
    producer.close();
    consumer.close();
}

pub fn topic_on_first_use(stage: Stage) {
    let sent = stage.producer("").send_each(0..8);
    stage.server.wait_for_route(stage.topic);
    let consumer = stage.consumer("");
    consumer.receive_only(sent);
    for message in consumer.messages() {
        assert!(message["queue"].parse::<u32>().unwrap() < 4, "{message:?}");
    }
}

/// The limit is the clients' own. It is compressed on the way in, and comes back plain.
pub fn largest_body(stage: Stage) {
    stage.create(1);
    let (body, consumer) = ("x".repeat(4 << 20), stage.consumer(""));
    let sent = stage
        .producer("")
        .send(&format!("body={body}, tag=t, keys=k"));
    assert_eq!(consumer.receive(&body)["id"], sent["id"]);
}

pub fn async_oneway_and_batch(stage: Stage) {
    stage.create(1);
    let (producer, consumer) = (stage.producer(""), stage.consumer(""));
    assert_has(&producer.send("mode=async, body=async"), "offset=0");
    let batch = producer.send("mode=batch, body=a b c, tag=many, property.of=three");
    assert_has(&batch, "offset=1");
    producer.send("mode=oneway, body=oneway");
    let bodies = ["async", "a", "b", "c", "oneway"];
    for (offset, body) in bodies.iter().enumerate() {
        assert_has(&consumer.receive(body), &format!("offset={offset}"));
    }
    assert_has(&consumer.receive("b"), "tag=many, property.of=three");
    let ids = BTreeSet::from_iter(bodies.map(|it| consumer.receive(it)["id"].to_owned()));
    assert_eq!(ids.len(), bodies.len(), "{ids:?}");
}

pub fn delay_level(stage: Stage) {
    stage.create(1);
    let (producer, consumer) = (stage.producer(""), stage.consumer(""));
    consumer.receive_only(producer.send_each(["now"]));
    let due_ms = now_ms() + 5000;
    let sent = producer.send("body=later, tag=late, delay_level=2");
    let read = consumer.receive("later");
    assert!(read.read_at_ms >= due_ms, "{read:?} is before {due_ms}");
    assert_has(&read, &format!("id={}, tag=late, attempt=1", &sent["id"]));
}

pub fn timer(stage: Stage) {
    stage.create_for("DELAY", 1);
    let (producer, consumer) = (stage.producer(""), stage.consumer(""));
    producer.send(&format!("body=overdue, deliver_at={}", now_ms() - 5000));
    consumer.receive("overdue");
    let due_ms = now_ms() + 4000;
    let sent = producer.send(&format!("body=later, keys=k, deliver_at={due_ms}"));
    let read = consumer.receive("later");
    // RocketMQ rounds down to a second.
    let early_ms = if stage.is_millrace() { 0 } else { 1000 };
    assert!(read.read_at_ms + early_ms >= due_ms, "{read:?}, {due_ms}");
    assert_has(&read, &format!("id={}, keys=k, attempt=1", &sent["id"]));
}

pub fn recall(stage: Stage) {
    stage.create_for("DELAY", 1);
    let (producer, consumer) = (stage.producer(""), stage.consumer(""));
    producer.send(&format!("body=first, deliver_at={}", now_ms() + 1000));
    consumer.receive("first");
    let recall = |sent: &Line| producer.run("recall", &format!("handle={}", &sent["handle"]));
    let mut delivered = vec!["first".to_owned(), "kept".to_owned()];
    let due_ms = wait_for("a recall to come in time", || {
        let (body, due_ms) = (delivered.len().to_string(), now_ms() + 8000);
        if let Err(why) = recall(&producer.send(&format!("body={body}, deliver_at={due_ms}"))) {
            assert!(now_ms() >= due_ms, "{why}");
            delivered.push(body);
            return None;
        }
        Some(due_ms)
    });
    let kept = producer.send(&format!(
        "body=kept, deliver_at={}",
        due_ms.max(now_ms()) + 2000
    ));
    consumer.receive_only(delivered);
    // RocketMQ may deliver a second early, and accepts a recall until the time itself.
    eventually("a late recall to fail", || {
        let outcome = recall(&kept);
        assert!(outcome.is_err() || !stage.is_millrace(), "{outcome:?}");
        outcome.is_err()
    });
}

pub fn request_reply(stage: Stage) {
    stage.create(1);
    let (producer, _consumer) = (stage.producer(""), stage.consumer("reply=re: "));
    for body in ["one", "two"] {
        let reply = producer.send(&format!("mode=request, body={body}"));
        assert_eq!(reply["body"], format!("re: {body}"));
    }
}

pub fn half_messages(stage: Stage) {
    stage.create_for("TRANSACTION", 1);
    let consumer = stage.consumer("");
    // Over gRPC a check goes to any producer of the topic, so all must give one answer.
    let doubter = (!stage.is_grpc())
        .then(|| stage.producer("check=rollback, group=shop-doubters, brisk=true"));
    if let Some(doubter) = &doubter {
        doubter.send("body=rolled back when checked, half=unknown");
    }
    let producer = stage.producer(&format!("check=commit, {}", stage.brisk()));
    let checked = producer.send("body=committed when checked, half=unknown, tag=half");
    (doubter.as_ref().unwrap_or(&producer)).send("body=rolled back, half=rollback");
    let committed = producer.send("body=committed, half=commit");
    assert_eq!(consumer.receive("committed")["id"], committed["id"]);

    let read = consumer.receive("committed when checked");
    assert_has(&read, &format!("id={}, tag=half", &checked["id"]));
    let is_its_check = |it: &Line| it["id"] == checked["id"] && it["body"] == read["body"];
    let check = producer.checks().into_iter().find(is_its_check);
    assert!(check.expect("a check").number < read.number);
    if let Some(doubter) = &doubter {
        eventually("the other check", || {
            (doubter.checks().iter()).any(|it| &it["body"] == "rolled back when checked")
        });
    }
    producer.send("body=last, half=commit");
    consumer.receive_only(["committed", "committed when checked", "last"]);
}

/// RocketMQ has no counterpart to this.
pub fn crosses_protocols(stage: Stage) {
    let connect = |it: &Broker| (it.client(), it.kafka());
    if !stage.is_millrace() {
        return;
    }
    let server = &Server::start(stage.rig, Access::Open);
    let stage = Stage { server, ..stage };
    stage.create(1);
    let (producer, consumer) = (stage.producer(""), stage.consumer(""));
    let large = "paid ".repeat(2000);
    let sent = producer.send(&format!("body={large}, tag=t, keys=k1, property.from=shop"));

    let (mut wire, mut kafka) = stage.server.with_millrace(connect).unwrap();
    let record = wire.read_all(stage.topic, 0).remove(0);
    assert_eq!(
        (&*record.key, &*record.value),
        (&b"k1"[..], large.as_bytes())
    );
    let record = kafka::records(&kafka.fetch(stage.topic, 0, 0)).remove(0);
    assert_eq!(record.key.unwrap(), "k1");
    assert_eq!(record.value.unwrap(), large);
    for (name, value) in [
        ("millrace-tag", "t"),
        ("from", "shop"),
        ("UNIQ_KEY", &sent["id"]),
    ] {
        let header = record.headers[&kafka::text(name)].clone();
        assert_eq!(header.unwrap(), value, "{name}");
    }

    let mut batch = BatchBuilder::new();
    let headers: [(&[u8], Option<&[u8]>); 3] = [
        (b"millrace-tag", Some(b"k")),
        (b"binary", Some(b"\xFF\x01")),
        (b"from", Some(b"kafka")),
    ];
    batch.push(now_ms() as i64, Some(b"k2"), Some(b"by Kafka"), &headers);
    kafka.produce(stage.topic, 0, &batch.finish());
    wire.publish(&Batch::new(
        stage.topic,
        0,
        [Record::keyed("k3", "by Wire")],
    ));
    let [by_kafka, by_wire] = ["by Kafka", "by Wire"].map(|it| consumer.receive(it));
    assert_has(
        &by_kafka,
        "tag=k, keys=k2, property.from=kafka, property.binary=",
    );
    assert_has(&by_wire, "tag=, keys=k3");
    assert_ne!(by_kafka["id"], by_wire["id"]);
}
