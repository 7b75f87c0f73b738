//! Pulls, commits, offsets, locks and resets over remoting.

use millrace_client::{Record, TopicOptions, TransactionConfig, blocking};
use serde_json::{Value, json};

use super::client::{Command, Remoting, field, messages, send};
use super::members::heartbeat;
use crate::security::config;
use crate::support::{
    Broker, Cluster, Setup, assert_mentions, eventually, json_lines, metric_sum, noise, wait_for,
};

pub const NONE_YET: i32 = 19;
const NONE_MATCHED: i32 = 20;
const OUT_OF_RANGE: i32 = 21;
const NOT_FOUND: i32 = 22;

/// A request about one queue, for the group `g`.
pub fn of_queue(code: i32, topic: &str, queue: i32) -> Command {
    (Command::request(code).with("consumerGroup", "g"))
        .with("topic", topic)
        .with("queueId", queue)
}

/// `request` with these fields in place of its own.
pub fn changed(request: Command, fields: &[(&str, &dyn std::fmt::Display)]) -> Command {
    let mut new = Command::request(request.code).with_body(request.body.clone());
    for (name, value) in request.fields.iter() {
        if fields.iter().all(|(other, _)| *other != name) {
            new = new.with(name, value);
        }
    }
    (fields.iter()).fold(new, |new, (name, value)| new.with(name, value))
}

/// One that carries its filter, which takes everything, and does not wait.
pub fn pull(topic: &str, queue: i32, offset: i64) -> Command {
    (of_queue(11, topic, queue).with("queueOffset", offset))
        .with("maxMsgNums", 32)
        .with("sysFlag", 4)
        .with("subscription", "*")
        .with("expressionType", "TAG")
}

pub fn long_pull(topic: &str, queue: i32, offset: i64) -> Command {
    let waits = changed(pull(topic, queue, offset), &[("sysFlag", &6)]);
    waits.with("suspendTimeoutMillis", 60_000)
}

fn commit(queue: i32, offset: i64) -> Command {
    of_queue(15, "t", queue).with("commitOffset", offset)
}

fn committed(client: &mut Remoting, queue: i32) -> Option<u64> {
    let request = of_queue(14, "t", queue).with("setZeroIfNotFound", false);
    let reply = patiently(client, request);
    assert!([0, NOT_FOUND].contains(&reply.code), "{}", reply.remark);
    (reply.code == 0).then(|| field(&reply, "offset"))
}

pub fn lock(code: i32, client_id: &str, topic: &str, queues: &[i32]) -> Command {
    let queue = |id| json!({"topic": topic, "brokerName": "millrace", "queueId": id});
    let set = Vec::from_iter(queues.iter().map(queue));
    let body = json!({"consumerGroup": "g", "clientId": client_id, "mqSet": set});
    Command::request(code).with_body(body.to_string())
}

#[track_caller]
fn locked(client: &mut Remoting, client_id: &str, queues: &[i32]) -> Vec<i64> {
    let reply = client.json(lock(41, client_id, "t", queues));
    let granted = reply["lockOKMQSet"].as_array().unwrap().iter();
    granted.map(|it| it["queueId"].as_i64().unwrap()).collect()
}

/// The reply's code, the bodies of its messages, and its next offset.
#[track_caller]
pub fn outcome(reply: &Command) -> (i32, Vec<String>, u64) {
    assert!(reply.remark.is_empty(), "{}", reply.remark);
    let bodies = (messages(reply).into_iter()).map(|it| String::from_utf8(it.body).unwrap());
    (
        reply.code,
        bodies.collect(),
        field(reply, "nextBeginOffset"),
    )
}

fn numbers(range: std::ops::Range<u32>) -> Vec<String> {
    range.map(|it| it.to_string()).collect()
}

/// Sends the messages "0" and on to queue 0 of `t`, with the tags A and B in turn.
fn fill(client: &mut Remoting, count: usize) {
    for at in 0..count {
        let properties = [("TAGS", ["A", "B"][at % 2]), ("n", &at.to_string())];
        client.ok(send("t", 0, at.to_string().as_bytes(), &properties));
    }
}

fn start(count: usize) -> (Broker, Remoting) {
    let broker = Setup::new().with_rocketmq().start();
    let mut client = Remoting::to(&broker);
    fill(&mut client, count);
    (broker, client)
}

pub fn admin(broker: &Broker) -> blocking::Client {
    blocking::Client::connect(config(broker, None)).unwrap()
}

fn await_polls(broker: &Broker, count: f64) {
    eventually("the pulls to wait", || {
        metric_sum(&broker.metrics(), "millrace_long_polls") >= Some(count)
    });
}

#[test]
fn a_pull_gives_what_it_asks_for_and_says_where_to_go_on() {
    let (broker, mut client) = start(5);
    let reply = client.ok(changed(pull("t", 0, 1), &[("maxMsgNums", &3)]));
    assert_eq!(outcome(&reply), (0, numbers(1..4), 4));
    let bounds = ["minOffset", "maxOffset", "suggestWhichBrokerId"];
    assert_eq!(bounds.map(|name| field::<u64>(&reply, name)), [0, 5, 0]);
    let first = &messages(&reply)[0];
    assert_eq!((&*first.topic, first.offset, first.born_ms), ("t", 1, 1234));
    assert_eq!(first.properties["TAGS"], "B");

    let mut ask = |request| outcome(&client.call(request));
    assert_eq!(
        ask(pull("t", 0, 0).with("maxMsgBytes", 1)),
        (0, numbers(0..1), 1)
    );
    assert_eq!(
        ask(Command {
            code: 361,
            ..pull("t", 0, 4)
        }),
        (0, numbers(4..5), 5)
    );
    assert_eq!(ask(pull("t", 0, 5)), (NONE_YET, vec![], 5));
    let brief = changed(long_pull("t", 0, 5), &[("suspendTimeoutMillis", &20)]);
    assert_eq!(ask(brief), (NONE_YET, vec![], 5));
    assert_eq!(ask(pull("t", 0, 6)), (OUT_OF_RANGE, vec![], 0));
    assert_eq!(ask(pull("t", 0, -1)), (OUT_OF_RANGE, vec![], 0));
    assert_eq!(client.call(pull("absent", 0, 0)).code, 17);
    assert_eq!(client.call(pull("t", 4, 0)).code, 29);
    assert_eq!(
        client
            .call(changed(pull("t", 0, 0), &[("consumerGroup", &"")]))
            .code,
        29
    );

    // One batch of another protocol, read a part at a time.
    let lines = numbers(5..105).join("\n");
    (broker.cli(&["produce", "t", "--partition", "0"], lines.as_bytes())).success();
    let (mut all, mut next) = (Vec::new(), 0);
    while next < 105 {
        let (_, bodies, after) = outcome(&client.ok(pull("t", 0, next as i64)));
        assert!(bodies.len() <= 32);
        (all, next) = ([all, bodies].concat(), after);
    }
    assert_eq!(all, numbers(0..105));
}

#[test]
fn an_empty_value_is_delivered_as_a_body_that_java_can_read() {
    let (broker, mut client) = start(1);
    let empty = Record::new("").partition(0);
    crate::security::send(&admin(&broker), "t", empty).unwrap();
    client.ok(send("t", 0, b"2", &[]));
    assert_eq!(outcome(&client.ok(pull("t", 0, 0))).1, ["0", "", "2"]);
}

#[test]
fn a_pull_sees_a_transactions_records_only_once_they_are_committed() {
    let (broker, mut client) = start(1);
    let root = admin(&broker);
    let mut producer = (root.transactional_producer("x", TransactionConfig::default())).unwrap();
    let mut aborted = producer.begin().unwrap();
    aborted.send("t", Record::new("no").partition(0)).unwrap();
    aborted.flush().unwrap();
    assert_eq!(outcome(&client.ok(pull("t", 0, 0))), (0, numbers(0..1), 1));
    assert_eq!(field::<u64>(&client.ok(of_queue(30, "t", 0)), "offset"), 1);
    let waiting = client.start(long_pull("t", 0, 1));
    aborted.abort().unwrap();
    assert_eq!(
        outcome(&client.reply_to(waiting)),
        (NONE_MATCHED, vec![], 3)
    );
    let guessed = messages(&client.ok(pull("t", 0, 0)))[0].position + 1;
    assert_eq!(client.call(super::retries::send_back(guessed, -1)).code, 1);

    let mut kept = producer.begin().unwrap();
    kept.send("t", Record::new("yes").partition(0)).unwrap();
    kept.commit().unwrap();
    assert_eq!(outcome(&client.ok(long_pull("t", 0, 3))).1, ["yes"]);
}

#[test]
fn a_filter_comes_with_the_pull_or_from_the_heartbeat() {
    let (_broker, mut client) = start(5);
    let filtered = |kind: &str, text: &str| {
        changed(
            pull("t", 0, 0),
            &[("expressionType", &kind), ("subscription", &text)],
        )
    };
    let mut ask = |request| outcome(&client.call(request));
    assert_eq!(
        ask(filtered("TAG", "B || C")),
        (0, vec!["1".into(), "3".into()], 5)
    );
    assert_eq!(
        ask(filtered("SQL92", "n > 2 AND TAGS = 'A'")),
        (0, numbers(4..5), 5)
    );
    assert_eq!(ask(filtered("TAG", "C")), (NONE_MATCHED, vec![], 5));
    assert_eq!(client.call(filtered("SQL92", "n >")).code, 23);

    let pushed = |version: i64| {
        changed(
            pull("t", 0, 2),
            &[("sysFlag", &0), ("subVersion", &version)],
        )
    };
    assert_eq!(client.call(pushed(7)).code, 24);
    let early = client.start(pushed(7));
    client.ok(heartbeat("c", "g", "t", "B"));
    assert_eq!(outcome(&client.reply_to(early)), (0, numbers(3..4), 5));
    assert_eq!(client.call(pushed(8)).code, 25);
}

#[test]
fn thousands_of_pulls_wait_on_one_connection_and_hold_up_nothing() {
    const QUEUES: i32 = 600;
    let (broker, mut client) = start(0);
    let options = TopicOptions::new().partitions(QUEUES as u32);
    admin(&broker).create_topic("t", options).unwrap();
    let waiting = Vec::from_iter((0..4200).map(|at| client.start(long_pull("t", at % QUEUES, 0))));
    // Those beyond the connection's room are answered early.
    assert_eq!(client.reply_to(waiting[4199]).code, NONE_YET);
    await_polls(&broker, 3584.0);
    for queue in [0, QUEUES - 1] {
        client.ok(send("t", queue, b"woken", &[]));
        let reply = client.reply_to(waiting[queue as usize]);
        assert_eq!(outcome(&reply), (0, vec!["woken".into()], 1));
    }
    drop(client);
    eventually("the pulls to end with their connection", || {
        broker.metric("millrace_long_polls") == 0.0
    });
}

#[test]
fn a_pull_waits_for_its_topics_read_quota() {
    let (broker, mut client) = start(0);
    let options = TopicOptions::new().partitions(1).set("read_quota", "1KB");
    admin(&broker).create_topic("t", options).unwrap();
    client.ok(send("t", 0, &noise(1, 1 << 20), &[]));
    client.ok(pull("t", 0, 0));
    client.start(pull("t", 0, 0));
    eventually("the pull to be held back", || {
        metric_sum(&broker.metrics(), "millrace_read_throttles_total") >= Some(1.0)
    });
    // The next reply is not the pull's.
    let other = client.start(of_queue(30, "t", 0));
    assert_eq!(client.read().unwrap().opaque, other);
}

#[test]
fn a_record_too_large_for_the_client_fails_its_pull_and_is_not_passed_over() {
    let setup = Setup::new().shards(1).set("broker.memory", "512MiB");
    let broker = setup.with_rocketmq().start();
    let options = TopicOptions::new().partitions(1);
    (admin(&broker).create_topic("t", options.set("max.message.bytes", "16777216"))).unwrap();
    let lines = [
        vec![b'a'; 15 << 20],
        vec![b'b'],
        vec![b'c'; (16 << 20) - 512],
        vec![b'd'],
    ]
    .join(&b'\n');
    (broker.cli(&["produce", "t", "--max-record-size", "16MiB"], &lines)).success();
    let mut client = Remoting::to(&broker);
    assert_eq!(
        messages(&client.ok(pull("t", 0, 0)))[0].body.len(),
        15 << 20
    );
    assert_eq!(
        outcome(&client.ok(pull("t", 0, 1))),
        (0, vec!["b".into()], 2)
    );
    let refused = client.call(pull("t", 0, 2));
    assert_eq!(refused.code, 1);
    assert_mentions(&refused.remark, &["offset 2", "reset the group"]);
    assert_eq!(
        outcome(&client.ok(pull("t", 0, 3))),
        (0, vec!["d".into()], 4)
    );
}

#[test]
fn commits_are_the_shared_ones_and_survive_a_kill() {
    let (broker, mut client) = start(5);
    assert_eq!(committed(&mut client, 0), None);
    assert_eq!(field::<u64>(&client.ok(of_queue(14, "t", 0)), "offset"), 0);
    // They are merged, and the last one counts.
    let sent = Vec::from_iter((0..200).map(|at| client.start(commit(0, at % 6))));
    sent.into_iter()
        .for_each(|it| assert_eq!(client.reply_to(it).code, 0));
    assert_eq!(committed(&mut client, 0), Some(199 % 6));
    assert_eq!(client.call(commit(0, -1)).code, 29);
    client.ok(changed(
        pull("t", 0, 4),
        &[("sysFlag", &5), ("commitOffset", &3)],
    ));
    let lag = r#"millrace_group_lag{group="g",topic="t"}"#;
    eventually("a pull's commit to be stored", || {
        metric_sum(&broker.metrics(), lag) == Some(2.0)
    });

    let broker = broker.kill().start();
    let mut client = Remoting::to(&broker);
    assert_eq!(committed(&mut client, 0), Some(3));
    let described = json_lines(
        &broker
            .cli(&["group", "describe", "g", "--json"], b"")
            .success(),
    );
    assert_eq!(
        (
            &described[0]["lag"],
            &described[0]["partitions"][0]["committed"]
        ),
        (&json!(2), &json!(3))
    );
    client.ok(send("t", 0, b"5", &[("KEYS", "k")]));
    let standing = |state: &str| {
        assert_mentions(
            &broker.cli(&["find", "t", "--key", "k"], b"").success(),
            &["g", state],
        );
    };
    standing("ready");
    let stats = client.ok(Command::request(208).with("consumerGroup", "g"));
    let time_ms = messages(&client.ok(pull("t", 0, 2)))[0].store_ms;
    let first = format!(
        r#"{{"consumeTps":0.0,"offsetTable":{{{{"brokerName":"millrace","queueId":0,"topic":"t"}}:{{"brokerOffset":6,"consumerOffset":3,"lastTimestamp":{time_ms},"pullOffset":3}},{{"#
    );
    assert_mentions(
        str::from_utf8(&stats.body).unwrap(),
        &[&first, r#""queueId":3"#],
    );
    assert_eq!(
        broker.cli(&["consume", "t", "--group", "g"], b"").success(),
        "3\n4\n5\n"
    );
    assert_eq!(committed(&mut client, 0), Some(6));
    standing("consumed");
}

#[test]
fn a_queue_is_searched_by_time_and_a_new_group_starts_at_the_head_of_only_a_young_one() {
    let (broker, mut client) = start(0);
    let root = admin(&broker);
    root.create_topic("t", TopicOptions::new().partitions(1))
        .unwrap();
    let time = |client: &mut Remoting| field::<i64>(&client.ok(of_queue(32, "t", 0)), "timestamp");
    assert_eq!(time(&mut client), -1);
    for time_ms in [1000, 2000, 2000, 3000] {
        crate::security::send(&root, "t", Record::new(b"v").timestamp(time_ms)).unwrap();
    }
    assert_eq!(time(&mut client), 1000);
    assert_eq!(client.call(of_queue(14, "t", 0)).code, NOT_FOUND);
    let mut offset = |request| field::<u64>(&client.ok(request), "offset");
    assert_eq!([31, 30].map(|code| offset(of_queue(code, "t", 0))), [0, 4]);
    let at = |time_ms: i64| of_queue(29, "t", 0).with("timestamp", time_ms);
    let times = [-5, 1001, 2000, 9000];
    assert_eq!(times.map(|it| offset(at(it))), [0, 1, 1, 4]);
    assert_eq!(
        times.map(|it| offset(at(it).with("boundaryType", "UPPER"))),
        [0, 0, 2, 3]
    );
}

#[test]
fn a_reset_stands_against_a_live_consumer_until_it_pulls_from_there() {
    let (broker, mut client) = start(5);
    client.ok(commit(0, 5));
    let waiting = client.start(long_pull("t", 0, 5));
    await_polls(&broker, 1.0);
    (broker.cli(
        &[
            "group",
            "reset",
            "g",
            "--topic",
            "t",
            "--partition",
            "0",
            "--to",
            "2",
        ],
        b"",
    ))
    .success();
    client.ok(commit(0, 5));
    assert_eq!(
        outcome(&client.reply_to(waiting)),
        (OUT_OF_RANGE, vec![], 2)
    );

    // The consumer has not heard, and the broker is killed.
    let broker = broker.kill().start();
    let mut client = Remoting::to(&broker);
    let stale = changed(
        long_pull("t", 0, 5),
        &[("sysFlag", &7), ("commitOffset", &5)],
    );
    assert_eq!(outcome(&client.call(stale)), (OUT_OF_RANGE, vec![], 2));
    assert_eq!(committed(&mut client, 0), Some(2));
    assert_eq!(outcome(&client.ok(pull("t", 0, 2))), (0, numbers(2..5), 5));
    client.ok(commit(0, 4));
    assert_eq!(committed(&mut client, 0), Some(4));
    assert_eq!(client.call(pull("t", 0, 5)).code, NONE_YET);

    let reset = |fields: &[(&str, &dyn std::fmt::Display)]| {
        changed(
            Command::request(222).with("topic", "t").with("group", "g"),
            fields,
        )
    };
    let moved = client.ok(reset(&[("timestamp", &0), ("queueId", &0), ("offset", &1)]));
    let table = r#"{"offsetTable":{{"brokerName":"millrace","queueId":0,"topic":"t"}:1}}"#;
    assert_eq!(moved.body, table);
    for (time_ms, offset) in [(1, 0), (-1, 5), (i64::MAX, 5)] {
        client.ok(reset(&[("timestamp", &time_ms), ("queueId", &-1)]));
        assert_eq!(
            [0, 3].map(|queue| committed(&mut client, queue)),
            [Some(offset), Some(0)]
        );
    }
    assert_eq!(
        client
            .call(reset(&[("timestamp", &0), ("queueId", &0), ("offset", &9)]))
            .code,
        29
    );
}

#[test]
fn a_lock_has_one_owner_through_a_kill_and_passes_on_with_its_last_commit() {
    let (broker, mut client) = start(3);
    assert_eq!(locked(&mut client, "a", &[0, 1, 9]), [0, 1]);
    assert_eq!(locked(&mut client, "b", &[0, 1, 2]), [2]);
    client.ok(lock(42, "b", "t", &[0]));
    assert_eq!(client.call(lock(41, &"x".repeat(256), "t", &[3])).code, 29);

    let broker = broker.kill().start();
    assert_eq!(broker.metric("millrace_group_locks"), 3.0);
    let (mut first, mut second) = (Remoting::to(&broker), Remoting::to(&broker));
    assert_eq!(locked(&mut second, "b", &[0, 1, 2]), [2]);
    assert_eq!(locked(&mut first, "a", &[0, 1, 2]), [0, 1]);
    first.ok(changed(
        pull("t", 0, 2),
        &[("sysFlag", &5), ("commitOffset", &2)],
    ));
    first.ok(lock(42, "a", "t", &[0]));
    assert_eq!(locked(&mut second, "b", &[0, 1]), [0]);
    assert_eq!(committed(&mut second, 0), Some(2));
}

#[test]
fn an_unlock_does_not_free_a_lock_that_its_consumer_asked_for_after_it() {
    let (_broker, mut client) = start(1);
    assert_eq!(locked(&mut client, "a", &[0]), [0]);
    for offset in 0..100 {
        // Java waits for neither of these before it takes a queue back.
        client.start(commit(0, offset));
        let unlock = client.start(lock(42, "a", "t", &[0]));
        assert_eq!(locked(&mut client, "a", &[0]), [0]);
        client.reply_to(unlock);
        assert_eq!(locked(&mut client, "b", &[0, 1]), [1]);
    }
}

/// Repeats a request while the cluster is between leaders.
#[track_caller]
pub fn patiently(client: &mut Remoting, request: Command) -> Command {
    wait_for("a leader", || {
        Some(client.call(request.clone())).filter(|it| it.code != 14)
    })
}

#[test]
fn every_node_serves_a_consumer_and_what_it_holds_survives_the_loss_of_any() {
    let mut cluster = Cluster::start_with_rocketmq(3);
    cluster.create("t", 3, "");
    let (large, all) = (noise(1, 3 << 20), [0, 1, 2]);
    let granted = |client: &mut Remoting, id| {
        wait_for("every lane to answer", || {
            let reply = patiently(client, lock(41, id, "t", &all));
            let granted: Value = serde_json::from_slice(&reply.body).unwrap();
            Some(granted["lockOKMQSet"].as_array().unwrap().len()).filter(|it| it % 3 == 0)
        })
    };
    cluster.wait_balanced();
    assert_eq!(granted(&mut Remoting::to(cluster.node(1)), "a"), 3);
    for (round, id) in (0..).zip(cluster.ids()) {
        let mut client = Remoting::to(cluster.node(id));
        let waiting = all.map(|queue| client.start(long_pull("t", queue, round)));
        for (queue, pull) in all.into_iter().zip(waiting) {
            Remoting::to(cluster.node(id % 3 + 1)).ok(send("t", queue, &large, &[]));
            assert!(messages(&client.reply_to(pull))[0].body == large);
            client.ok(commit(queue, round + 1));
            assert_eq!(
                field::<i64>(&client.ok(of_queue(30, "t", queue)), "offset"),
                round + 1
            );
            let first = client.ok(of_queue(29, "t", queue).with("timestamp", 0));
            assert_eq!(field::<u64>(&first, "offset"), 0);
        }
    }
    // Each node has led a lane, and the first two are lost in turn.
    for lost in [1, 2] {
        let mut client = Remoting::to(cluster.node(3));
        let end = 2 + i64::from(lost);
        let waiting = all.map(|queue| client.start(long_pull("t", queue, end)));
        cluster.kill(lost);
        assert_eq!(
            [granted(&mut client, "a"), granted(&mut client, "b")],
            [3, 0]
        );
        for (queue, pull) in all.into_iter().zip(waiting) {
            assert_eq!(committed(&mut client, queue), Some(3));
            assert_eq!(
                patiently(&mut client, send("t", queue, b"after", &[])).code,
                0
            );
            let mut reply = client.reply_to(pull);
            if reply.code == 14 {
                reply = patiently(&mut client, long_pull("t", queue, end));
            }
            assert_eq!(outcome(&reply).1[0], "after");
        }
        cluster.boot(lost);
        cluster.wait_settled();
    }
}

#[test]
fn a_consumer_starts_again_in_a_topic_that_was_emptied_and_has_grown_past_its_offset() {
    let (broker, mut client) = start(2);
    assert_eq!(
        outcome(&client.call(pull("t", 0, 0))),
        (0, numbers(0..2), 2)
    );
    admin(&broker).truncate_topic("t").unwrap();
    fill(&mut client, 5);

    client.ok(commit(0, 2));
    let commits = changed(pull("t", 0, 2), &[("sysFlag", &5), ("commitOffset", &2)]);
    assert_eq!(outcome(&client.call(commits)), (OUT_OF_RANGE, vec![], 0));
    assert_eq!(committed(&mut client, 0), None);
    assert_eq!(
        outcome(&client.call(pull("t", 0, 0))),
        (0, numbers(0..5), 5)
    );
    client.ok(commit(0, 5));

    // One that asks where its group is has a new offset.
    admin(&broker).truncate_topic("t").unwrap();
    fill(&mut client, 4);
    Remoting::to(&broker).ok(commit(0, 3));
    assert_eq!(committed(&mut client, 0), Some(3));
    assert_eq!(
        outcome(&client.call(pull("t", 0, 3))),
        (0, numbers(3..4), 4)
    );
}
