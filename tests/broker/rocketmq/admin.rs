//! What `mqadmin` asks about brokers, topics, groups and messages.

use serde_json::{Value, json};

use super::client::{Command, Remoting, messages, position_of, send};
use crate::support::{Broker, Cluster, Setup, assert_mentions, eventually, json_lines};

fn start() -> (Broker, Remoting) {
    let broker = Setup::new().with_rocketmq().start();
    let client = Remoting::to(&broker);
    (broker, client)
}

fn of_topic(code: i32, topic: &str) -> Command {
    Command::request(code).with("topic", topic)
}

fn update(topic: &str, read: u32, write: u32, perm: u8, attributes: &str) -> Command {
    (of_topic(17, topic).with("readQueueNums", read))
        .with("writeQueueNums", write)
        .with("perm", perm)
        .with("attributes", attributes)
}

fn query(topic: &str, key: &str) -> Command {
    of_topic(12, topic).with("key", key)
}

#[track_caller]
fn bodies(client: &mut Remoting, request: Command) -> Vec<String> {
    let reply = client.call(request);
    assert!([0, 22].contains(&reply.code), "{}", reply.remark);
    let found = messages(&reply).into_iter();
    found
        .map(|it| String::from_utf8(it.body).unwrap())
        .collect()
}

#[test]
fn topics_are_made_grown_and_deleted_however_often_that_is_asked() {
    let (broker, mut client) = start();
    let status = client.json(Command::request(28));
    assert_eq!(status["table"]["brokerActive"], "true");
    for queues in [2, 2, 3] {
        client.ok(update(
            "a%b",
            queues,
            queues,
            6,
            "+message.type=FIFO,+reserve.time=5",
        ));
        assert_eq!(client.json(of_topic(351, "a%b"))["readQueueNums"], queues);
    }
    client.ok(Command::request(100).with("namespace", "ORDER_TOPIC_CONFIG"));
    assert_eq!(
        client
            .call(Command::request(100).with("namespace", "x"))
            .code,
        3
    );
    for (request, cause) in [
        (update("a%b", 2, 2, 6, ""), "3"),
        (update("a%b", 8, 4, 6, ""), "one count"),
        (update("a%b", 4, 4, 4, ""), "perm"),
        (update("a%b", 4, 4, 6, "+colour=red"), "colour"),
        (update("TBW102", 4, 4, 6, ""), "broker's own"),
    ] {
        let reply = client.call(request);
        assert_eq!(reply.code, 29, "{}", reply.remark);
        assert_mentions(&reply.remark, &[cause]);
    }
    assert_mentions(
        &broker.cli(&["topic", "describe", "a.b"], b"").success(),
        &["5h"],
    );

    let sent = client.ok(send("a%b", 1, b"one", &[]));
    let stored = client.ok(Command::request(33).with("offset", position_of(&sent)));
    let status = String::from_utf8(client.ok(of_topic(202, "a%b")).body.into()).unwrap();
    let (_, second) = status.split_once(r#""queueId":1,"topic":"a%b"}:"#).unwrap();
    let second: Value = serde_json::from_str(second.split_inclusive('}').next().unwrap()).unwrap();
    let time_ms = messages(&stored)[0].store_ms;
    assert_eq!(
        second,
        json!({"minOffset": 0, "maxOffset": 1, "lastUpdateTimestamp": time_ms})
    );
    assert_eq!(status.matches("queueId").count(), 3);

    client.ok(of_topic(216, "a%b"));
    client.ok(of_topic(105, "a%b"));
    for _ in 0..2 {
        client.ok(of_topic(215, "a%b"));
        assert_eq!(client.call(of_topic(105, "a%b")).code, 17);
    }
    client.ok(update(
        "a%b",
        3,
        3,
        6,
        "-reserve.time,+cleanup.policy=COMPACTION",
    ));
    assert_eq!(
        client
            .call(Command::request(33).with("offset", position_of(&sent)))
            .code,
        1
    );
}

#[test]
fn a_group_is_set_up_before_its_topic_and_keeps_its_offsets_unless_told() {
    let (broker, mut client) = start();
    let configure = |config: Value| Command::request(200).with_body(config.to_string());
    for _ in 0..2 {
        client.ok(configure(
            json!({"groupName": "workers", "retryMaxTimes": 2}),
        ));
    }
    let stopped = configure(json!({"groupName": "workers", "consumeEnable": false}));
    assert_eq!(client.call(stopped).code, 29);
    let broker = broker.kill().start();
    let mut client = Remoting::to(&broker);
    client.ok(send("jobs", 0, b"one", &[]));
    let pop = (of_topic(200_050, "jobs").with("consumerGroup", "workers"))
        .with("queueId", -1)
        .with("maxMsgNums", 1)
        .with("invisibleTime", 60_000)
        .with("initMode", 0);
    client.ok(pop);
    let described = broker.cli(&["group", "describe", "workers", "--json"], b"");
    assert_eq!(
        json_lines(&described.success())[0]["queues"][0]["attempts"],
        3
    );

    let of_queue = |code| (of_topic(code, "jobs").with("consumerGroup", "g")).with("queueId", 0);
    client.ok(of_queue(15).with("commitOffset", 1));
    let groups = |client: &mut Remoting| client.json(of_topic(300, "jobs"))["groupList"].clone();
    eventually("the commit", || {
        groups(&mut client) == json!(["g", "workers"])
    });
    let delete = |group, cleans| {
        (Command::request(207).with("groupName", group)).with("cleanOffset", cleans)
    };
    for (cleans, left) in [(false, json!(["g", "workers"])), (true, json!([]))] {
        for group in ["g", "g", "workers", "workers", "unknown"] {
            client.ok(delete(group, cleans));
        }
        assert_eq!(groups(&mut client), left);
    }
}

#[test]
fn messages_are_found_by_any_key_by_id_by_tag_and_by_position() {
    let (broker, mut client) = start();
    broker
        .cli(
            &["topic", "create", "indexed", "--set", "index_keys=true"],
            b"",
        )
        .success();
    for topic in ["plain", "indexed"] {
        let own = [("KEYS", "k1 k2"), ("UNIQ_KEY", "ID1"), ("TAGS", "paid")];
        let first = client.ok(send(topic, 0, b"first", &own));
        // More than a search reads back in its first turns.
        let filler = "filler\n".repeat(1500);
        broker
            .cli(&["produce", topic, "--partition", "0"], filler.as_bytes())
            .success();
        client.ok(send(
            topic,
            1,
            b"second",
            &[("KEYS", "k2"), ("__SHARDINGKEY", "k1")],
        ));
        client.ok(send(topic, 2, b"near", &[("KEYS", "k11")]));
        broker
            .cli(&["produce", topic, "--key", "k1"], b"foreign\n")
            .success();

        let stored = client.ok(Command::request(33).with("offset", position_of(&first)));
        let stored = &messages(&stored)[0];
        assert_eq!((&*stored.topic, &*stored.body), (topic, &b"first"[..]));
        let past = Command::request(33).with("offset", position_of(&first) + 9999);
        assert_mentions(&client.call(past).remark, &["no message"]);

        for (request, wanted) in [
            (query(topic, "k1"), &["foreign", "first"][..]),
            (query(topic, "k2"), &["second", "first"]),
            (query(topic, "k2").with("maxNum", 1), &["second"]),
            (
                query(topic, "k2").with("endTimestamp", stored.store_ms),
                &["first"],
            ),
            (
                query(topic, "k2").with("beginTimestamp", stored.store_ms + 1),
                &["second"],
            ),
            (
                query(topic, "ID1").with("_UNIQUE_KEY_QUERY", true),
                &["first"],
            ),
            (query(topic, "paid").with("indexType", "T"), &["first"]),
            (query(topic, "k"), &[]),
        ] {
            assert_eq!(bodies(&mut client, request.clone()), wanted, "{request:?}");
        }
    }
}

#[test]
fn the_nodes_of_a_cluster_find_each_message_once_between_them() {
    let cluster = Cluster::start_with_rocketmq(3);
    let mut clients = [1, 2, 3].map(|node| Remoting::to(cluster.node(node)));
    for client in &mut clients {
        client.ok(update("t", 8, 8, 6, ""));
    }
    let wanted = Vec::from_iter((0..8).map(|queue| queue.to_string()));
    for (queue, body) in (0..).zip(&wanted) {
        let sent = clients[0].ok(send("t", queue, body.as_bytes(), &[("KEYS", "a b")]));
        let stored = Command::request(33).with("offset", position_of(&sent));
        assert_eq!(bodies(&mut clients[1], stored), [body.as_str()]);
    }
    eventually("the nodes to agree on the leaders", || {
        let each = clients
            .iter_mut()
            .flat_map(|it| bodies(it, query("t", "b")));
        let mut found = Vec::from_iter(each);
        found.sort();
        found == wanted
    });
}
