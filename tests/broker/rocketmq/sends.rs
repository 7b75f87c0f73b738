//! Routes, sends, timers and half messages over remoting.

use std::io::Write;
use std::net::SocketAddr;

use bytes::BufMut;
use serde_json::{Value, json};

use super::client::{Command, Remoting, field, joined, messages, position_of, send};
use crate::support::{Broker, Cluster, Setup, assert_mentions, json_lines, noise, wait_for};

fn start() -> (Broker, Remoting) {
    let broker = Setup::new().with_rocketmq().start();
    let client = Remoting::to(&broker);
    (broker, client)
}

fn route(topic: &str) -> Command {
    Command::request(105).with("topic", topic)
}

/// The topic's records, as the command line reads them.
fn records(broker: &Broker, topic: &str) -> Vec<Value> {
    json_lines(&broker.cli(&["consume", topic, "--json"], b"").success())
}

fn values(broker: &Broker, topic: &str) -> Vec<Value> {
    Vec::from_iter(records(broker, topic).iter().map(|it| it["value"].clone()))
}

type Item<'a> = (&'a [u8], &'a [(&'a str, &'a str)]);

fn batch(topic: &str, items: &[Item]) -> Command {
    let mut body = Vec::new();
    for (value, properties) in items {
        let properties = joined(properties);
        body.put_u32((22 + value.len() + properties.len()) as u32);
        body.put_bytes(0, 12);
        body.put_u32(value.len() as u32);
        body.put_slice(value);
        body.put_u16(properties.len() as u16);
        body.put_slice(properties.as_bytes());
    }
    Command {
        code: 320,
        ..send(topic, 0, &body, &[])
    }
}

fn end(half: &Command, decision: i32) -> Command {
    (Command::request(37).with("commitLogOffset", position_of(half)))
        .with("tranStateTableOffset", field::<i64>(half, "queueOffset"))
        .with("commitOrRollback", decision)
}

const HALF: &[(&str, &str)] = &[
    ("TRAN_MSG", "true"),
    ("PGROUP", "shop"),
    ("CHECK_IMMUNITY_TIME_IN_SECONDS", "1"),
];

#[test]
fn a_first_send_makes_its_topic_and_other_protocols_read_it_after_a_crash() {
    let (broker, mut client) = start();
    assert_eq!(client.call(route("orders%v1")).code, 17);
    assert_eq!(client.json(route("TBW102"))["queueDatas"][0]["perm"], 7);
    let properties = [("TAGS", "paid"), ("KEYS", "k1 k2"), ("WAIT", "true")];
    let sent = client.ok(send("orders%v1", 2, b"hello", &properties));
    assert_eq!(
        [2, 0],
        ["queueId", "queueOffset"].map(|it| field::<u64>(&sent, it))
    );
    let SocketAddr::V4(address) = broker.rocketmq_address() else {
        panic!("tests listen on IPv4");
    };
    let host = format!("{:08X}{:08X}", address.ip().to_bits(), address.port());
    assert!(field::<String>(&sent, "msgId").starts_with(&host));
    let found = client.json(route("orders%v1"));
    assert_eq!(found["queueDatas"][0]["readQueueNums"], 4);
    let listed = client.json(Command::request(206));
    assert_eq!(listed["topicList"], json!(["orders%v1"]));

    let [record] = &records(&broker.kill().start(), "orders.v1")[..] else {
        panic!("one was sent");
    };
    assert_eq!([&record["key"], &record["value"]], ["k1", "hello"]);
    let (headers, id) = (
        record["headers"].to_string(),
        field::<String>(&sent, "transactionId"),
    );
    assert_mentions(&headers, &["millrace-tag", "paid", "k1 k2", &id]);
    assert!(!headers.contains("WAIT"));
}

#[test]
fn no_topic_is_made_while_that_is_turned_off() {
    let setup = Setup::new().with_rocketmq();
    let broker = setup
        .set("broker.rocketmq_auto_create_topics", false)
        .start();
    let mut client = Remoting::to(&broker);
    assert_eq!(client.call(route("TBW102")).code, 17);
    assert_eq!(client.call(send("t", 0, b"x", &[])).code, 17);
}

#[test]
fn a_body_is_stored_plain_in_every_codec_and_one_that_expands_too_far_is_refused() {
    let (broker, mut client) = start();
    let compressed = |codec: i32, plain: &[u8]| {
        let body = match codec {
            1 => {
                let mut encoder = lz4_flex::frame::FrameEncoder::new(Vec::new());
                encoder.write_all(plain).unwrap();
                encoder.finish().unwrap()
            }
            2 => zstd::encode_all(plain, 1).unwrap(),
            _ => {
                let mut encoder = flate2::write::ZlibEncoder::new(Vec::new(), Default::default());
                encoder.write_all(plain).unwrap();
                encoder.finish().unwrap()
            }
        };
        send("t", 0, &body, &[]).with("f", (codec << 8) | 1)
    };
    let mut sent = Vec::new();
    for codec in 0..4 {
        for plain in ["ab".repeat(3000), "cd".repeat(200_000)] {
            client.ok(compressed(codec, plain.as_bytes()));
            sent.push(plain);
        }
        let refused = client.call(compressed(codec, &vec![0; 5 << 20]));
        assert_mentions(&refused.remark, &["broker.max_record_size"]);
        let whole = compressed(codec, &noise(1, 9000));
        let cut = whole.body.slice(..4000);
        assert_eq!(client.call(whole.with_body(cut)).code, 13, "{codec}");
    }
    assert!(values(&broker, "t") == sent);
}

#[test]
fn rocketmqs_largest_body_is_taken_with_large_properties_in_every_kind_of_send() {
    let (broker, mut client) = start();
    let (body, keys) = (vec![b'x'; 4 << 20], "k".repeat(31_000));
    for kind in [&[][..], &[("TIMER_DELAY_MS", "1")], HALF] {
        let sent = client.ok(send("t", 0, &body, &[kind, &[("KEYS", &keys)]].concat()));
        if kind == HALF {
            assert_eq!(messages(&client.pushed(39))[0].properties["KEYS"], keys);
            client.ok(end(&sent, 8));
        }
    }
    wait_for("all three", || {
        (values(&broker, "t").len() == 3).then_some(())
    });
}

#[test]
fn a_batch_is_stored_whole_or_not_at_all() {
    let (broker, mut client) = start();
    let large = vec![b'x'; 700_000];
    let good = batch("t", &[(b"a", &[]), (&large, &[]), (&large, &[("k", "v")])]);
    let cut = good.body.slice(..good.body.len() - 1);
    for bad in [
        good.clone().with_body(cut),
        batch("t", &[]),
        batch("t", &[(b"a", &[]), (b"b", &[("DELAY", "1")])]),
        batch("t", &[(b"a", &[]), (b"b", &[("millrace-tag", "x")])]),
    ] {
        assert_eq!(client.call(bad).code, 13);
    }
    let sent = client.ok(good);
    assert_eq!(field::<u64>(&sent, "queueOffset"), 0);
    assert_eq!(field::<String>(&sent, "msgId").split(',').count(), 3);
    assert_eq!(position_of(&sent) & 0xff, 2);
    assert_eq!(values(&broker, "t").len(), 3);
}

#[test]
fn a_timer_fires_unless_it_is_recalled_in_time() {
    let (broker, mut client) = start();
    let recall = |topic: &str, sent: &Command| {
        let handle = field::<String>(sent, "recallHandle");
        (Command::request(370).with("topic", topic)).with("recallHandle", handle)
    };
    let far = client.ok(send(
        "t",
        0,
        b"far",
        &[("TIMER_DELAY_SEC", "600"), ("UNIQ_KEY", "a b")],
    ));
    let soon = client.ok(send("t", 0, b"soon", &[("TIMER_DELAY_MS", "50")]));
    let level = client.ok(send("t", 0, b"level", &[("DELAY", "1")]));
    assert_eq!(level.fields.get("recallHandle"), None);
    for bad in ["soon", "99999999999"] {
        assert_eq!(
            client
                .call(send("t", 0, b"", &[("TIMER_DELAY_SEC", bad)]))
                .code,
            13
        );
    }
    client.ok(send("other", 0, b"", &[]));
    assert_eq!(client.call(recall("other", &far)).code, 604);
    assert_eq!(
        client.ok(recall("t", &far)).fields.get("msgId"),
        Some("a b")
    );
    let fired = wait_for("two timers", || {
        Some(values(&broker, "t")).filter(|it| it.len() > 1)
    });
    assert_eq!(fired, ["soon", "level"]);
    assert_eq!(client.call(recall("t", &soon)).code, 604);
}

#[test]
fn an_undecided_half_message_is_checked_after_a_crash_and_only_commits_are_read() {
    let (broker, mut client) = start();
    let undecided = client.ok(send("t", 0, b"undecided", HALF));
    client.ok(end(&undecided, 0));
    let broker = broker.kill().start();
    let mut client = Remoting::to(&broker);
    for (body, decision) in [("kept", 8), ("dropped", 12)] {
        let half = client.ok(send("t", 0, body.as_bytes(), HALF));
        client.ok(end(&half, decision));
        assert_eq!(client.call(end(&half, 20 - decision)).code, 604);
    }
    assert_eq!(values(&broker, "t"), ["kept"]);
    let (check, message) = wait_for("its check", || {
        let check = client.pushed(39);
        let message = messages(&check).remove(0);
        (message.body == b"undecided").then_some((check, message))
    });
    assert_eq!(
        (&*message.properties["PGROUP"], message.born_ms),
        ("shop", 1234)
    );
    assert_eq!(message.position, position_of(&undecided));
    client.ok(Command {
        code: 37,
        flag: 0,
        ..check
    }
    .with("commitOrRollback", 8));
    assert_eq!(values(&broker, "t"), ["kept", "undecided"]);
}

#[test]
fn bad_requests_keep_their_connection_and_a_malformed_frame_closes_only_its_own() {
    let (broker, mut client) = start();
    client.start(Command::oneway(9999));
    for (request, code) in [
        (Command::request(9999), 3),
        (Command::request(105), 29),
        (route("a.b"), 29),
        (send("t", 4, b"", &[]), 29),
        (send("t", 0, b"", &[]).with("h", "x"), 29),
        (send("t", 0, &vec![0; (4 << 20) + 1], &[]), 13),
        (Command::request(37).with("commitLogOffset", 1u64 << 61), 17),
    ] {
        let opaque = client.start(request);
        let reply = client.read().unwrap();
        assert_eq!(
            (reply.opaque, reply.code),
            (opaque, code),
            "{}",
            reply.remark
        );
    }
    for frame in [
        &b"\0\0\0\x06\0\0\0\x02{]"[..],
        b"\0\0\0\x04\x07\0\0\0",
        b"\0\0\0\0\0\0\0\x09",
    ] {
        let mut other = Remoting::to(&broker);
        other.stream.write_all(frame).unwrap();
        assert_eq!(other.read(), None);
    }
    client.ok(send("t", -1, b"", &[]));
    assert_eq!(broker.metric("millrace_protocol_violations_total"), 3.0);
}

#[test]
fn every_node_gives_the_same_route_takes_every_send_and_asks_for_checks() {
    let cluster = Cluster::start_with_rocketmq(3);
    let mut clients = [1, 2, 3].map(|id| Remoting::to(cluster.node(id)));
    for (at, client) in clients.iter_mut().enumerate() {
        for queue in 0..4 {
            let sent = client.ok(send("t", queue, b"x", &[]));
            assert_eq!(field::<usize>(&sent, "queueOffset"), at);
        }
    }
    let found = wait_for("all nodes to agree", || {
        let [a, b, c] = clients.each_mut().map(|client| client.json(route("t")));
        (a == b && b == c && a["queueDatas"][2].is_object()).then_some(a)
    });
    let perms = [0, 1, 2].map(|at| found["queueDatas"][at]["perm"].clone());
    assert_eq!(perms, [6, 2, 2]);
    assert_eq!(found["queueDatas"][0]["brokerName"], "millrace");
    for (at, client) in clients.iter_mut().enumerate() {
        let group = format!("shop-{at}");
        client.ok(send(
            "t",
            0,
            b"half",
            &[HALF[0], ("PGROUP", &group), HALF[2]],
        ));
    }
    for client in &mut clients {
        let check = client.pushed(39);
        client.ok(Command {
            code: 37,
            flag: 0,
            ..check
        }
        .with("commitOrRollback", 8));
    }
    assert_eq!(values(cluster.node(1), "t").len(), 15);
}
