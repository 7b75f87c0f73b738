//! Kafka's fetch sessions, and the lists that are remembered for clients that ask for none.

use kafka_protocol::messages::DeleteTopicsRequest;
use millrace_client::{TopicOptions, UserOptions};

use super::*;
use crate::security::kafka::log_in;
use crate::security::{connect, listing, token_of, with_users};
use crate::support::kafka::{batch, values};
use crate::support::{Cluster, command, noise, wait_for};
use crate::transactions::Producer;

const UNKNOWN_TOPIC_OR_PARTITION: i16 = 3;
const NOT_LEADER_OR_FOLLOWER: i16 = 6;
const TOPIC_AUTHORIZATION_FAILED: i16 = 29;
const FETCH_SESSION_ID_NOT_FOUND: i16 = 70;
const INVALID_FETCH_SESSION_EPOCH: i16 = 71;
const FENCED_LEADER_EPOCH: i16 = 74;
const UNKNOWN_TOPIC_ID: i16 = 100;
const FETCH_SESSION_TOPIC_ID_ERROR: i16 = 106;
const READ: &str = "millrace_session_partitions_read_total";

/// A reader of these partitions whose session is open.
fn open(client: Kafka, partitions: impl IntoIterator<Item = i32>) -> KafkaReader {
    let mut reader = KafkaReader::new(client, from_start(partitions));
    assert!(reader.fetch().keys().eq(reader.offsets.keys()));
    reader
}

fn codes(parts: &Parts) -> Vec<(i32, i16)> {
    parts
        .iter()
        .map(|(partition, part)| (*partition, part.error_code))
        .collect()
}

#[test]
fn in_every_version_a_session_reads_and_reports_only_what_has_changed() {
    let (broker, mut client) = start(1500);
    let id = client.topic("t").topic_id;
    let mut offsets = from_start(0..1500);
    for version in 7..=16 {
        let mut reader = KafkaReader {
            version,
            ..KafkaReader::new(broker.kafka(), offsets)
        };
        reader.template.topics[0].topic_id = id;
        assert_eq!(reader.fetch().len(), 1500);
        let (read, partition) = (broker.metric(READ), i32::from(version) * 91);
        assert_eq!(reader.fetch(), Parts::new());

        let sent = reader.send_waiting(1);
        until(&broker, "long_polls", 2);
        client.produce("t", partition, &batch(&["woken"]));
        let woken = reader.receive(sent);
        assert_eq!(codes(&woken), [(partition, 0)]);
        assert_eq!(values(&woken[&partition]), ["woken"]);
        assert_eq!(reader.fetch(), Parts::new());
        assert_eq!(broker.metric(READ), read + 1.0);
        offsets = reader.offsets;
    }
    for metric in ["fetch_sessions", "fetch_session_bytes", "long_polls"] {
        until(&broker, metric, 0);
    }
}

#[test]
fn in_every_version_a_client_with_no_session_gets_whole_replies_and_causes_no_idle_reads() {
    let (broker, mut client) = start(100);
    let id = client.topic("t").topic_id;
    client.produce("t", 3, &batch(&["a", "b"]));
    assert_eq!(delete_before(&mut client, 3, 1), 0);
    let mut from = Vec::from_iter(from_start(0..100));
    from[3].1 = 2;
    for version in 4..=16 {
        let mut reader = broker.kafka();
        let mut fetch_turned = |from: &mut [(i32, i64)]| {
            from.rotate_left(7);
            let mut request = fetch("t", from);
            request.topics[0].topic_id = id;
            assert_eq!(
                reader.call(version, &request),
                broker.kafka().call(version, &request)
            );
        };
        (0..2).for_each(|_| fetch_turned(&mut from));
        let read = broker.metric(READ);
        client.produce("t", version.into(), &batch(&["new"]));
        fetch_turned(&mut from);
        let written = from
            .iter_mut()
            .find(|it| it.0 == i32::from(version))
            .unwrap();
        written.1 = 1;
        fetch_turned(&mut from[..]);
        fetch_turned(&mut from[..50]);
        assert_eq!(broker.metric(READ), read + 1.0);
        fetch_turned(&mut [(3, 1); 30]);
    }
}

#[test]
fn a_session_has_its_own_connection_epochs_and_naming_and_can_be_closed() {
    let (broker, _) = start(4);
    let mut reader = open(broker.kafka(), 0..4);
    let request = reader.request();
    assert_eq!(
        broker.kafka().call(12, &request).error_code,
        FETCH_SESSION_ID_NOT_FOUND
    );
    for (version, wrong, code) in [
        (
            12,
            request.clone().with_session_id(reader.id ^ 1),
            FETCH_SESSION_ID_NOT_FOUND,
        ),
        (
            12,
            request.clone().with_session_epoch(2),
            INVALID_FETCH_SESSION_EPOCH,
        ),
        (13, request.clone(), FETCH_SESSION_TOPIC_ID_ERROR),
    ] {
        let refused = reader.client.call(version, &wrong);
        assert_eq!(
            (
                refused.error_code,
                refused.session_id,
                refused.responses.len()
            ),
            (code, 0, 0)
        );
    }
    assert_eq!(
        reader
            .client
            .call(12, &fetch("t", &[(0, 0); 30]))
            .session_id,
        0
    );
    assert_eq!(reader.fetch(), Parts::new());

    let close = fetch("t", &[(0, 0)]).with_session_id(reader.id);
    let closed = reader.client.call(12, &close);
    assert_eq!((closed.session_id, parts(closed).len()), (0, 1));
    assert_eq!(reader.refusal(), FETCH_SESSION_ID_NOT_FOUND);

    let mut reader = open(reader.client, 0..4);
    reader.offsets.clear();
    let sent = reader.send_waiting(1);
    let emptied = reader.client.receive(sent);
    assert_eq!((emptied.error_code, emptied.session_id), (0, 0));
    until(&broker, "fetch_sessions", 0);
}

#[test]
fn new_bounds_are_reported_once_and_only_readable_records_end_a_wait() {
    let (broker, mut client) = start(2);
    let mut reader = KafkaReader::new(broker.kafka(), from_start(0..2));
    reader.template.isolation_level = 1;
    client.produce("t", 1, &batch(&["a", "b"]));
    reader.fetch();
    let bounds = |parts: Parts| {
        let of = |(partition, it): (i32, PartitionData)| {
            [
                partition.into(),
                it.log_start_offset,
                it.last_stable_offset,
                it.high_watermark,
            ]
        };
        Vec::from_iter(parts.into_iter().map(of))
    };
    assert_eq!(reader.fetch(), Parts::new());
    assert_eq!(delete_before(&mut client, 1, 1), 0);
    assert_eq!(bounds(reader.fetch()), [[1, 1, 2, 2]]);
    let mut producer = Producer::init(&mut client, "x");
    producer.write(&mut client, 0, "held");
    assert_eq!(bounds(reader.fetch()), [[0, 0, 0, 1]]);

    let sent = reader.send_waiting(1);
    until(&broker, "long_polls", 2);
    assert_eq!(delete_before(&mut client, 1, 2), 0);
    producer.write(&mut client, 0, "held too");
    assert_eq!(producer.end(&mut client, true), 0);
    assert_eq!(bounds(reader.receive(sent)), [[0, 0, 3, 3], [1, 2, 2, 2]]);
    assert_eq!(reader.fetch(), Parts::new());
}

#[test]
fn partitions_take_turns_at_a_small_reply_and_records_come_again_until_they_are_passed() {
    let (broker, mut client) = start(6);
    for partition in (0..30).map(|at| at % 6) {
        client.produce("t", partition, &batch(&["v"]));
    }
    let mut reader = KafkaReader::new(broker.kafka(), from_start(0..6));
    reader.template.max_bytes = 1;
    for round in 1..=5 {
        (0..6).for_each(|_| drop(reader.fetch()));
        assert!(
            reader.offsets.values().all(|offset| *offset == round),
            "{:?}",
            reader.offsets
        );
    }
    client.produce("t", 2, &batch(&["again"]));
    for _ in 0..2 {
        assert_eq!(values(&reader.fetch()[&2]), ["again"]);
        reader.offsets.insert(2, 5);
    }
}

#[test]
fn min_bytes_is_awaited_without_reading_again_at_each_append() {
    let ((broker, mut client), sent) = (start(4), batch(&[noise(1, 1000)]));
    let mut reader = open(broker.kafka(), 0..4);
    client.produce("t", 0, &sent);
    let waiting = reader.send_waiting(10 * sent.len() as i32);
    for number in 1..10 {
        until(&broker, "long_polls", 2);
        client.produce("t", number % 2, &sent);
    }
    assert_eq!(codes(&reader.receive(waiting)), [(0, 0), (1, 0)]);
    assert!(reader.offsets.values().eq(&[5, 5, 0, 0]));
    assert_eq!(
        broker.metric("millrace_read_bytes_total") as usize,
        11 * sent.len()
    );

    client.produce("t", 3, &sent);
    let short = reader
        .request()
        .with_min_bytes(1 << 20)
        .with_max_wait_ms(50);
    let short = reader.client.send(12, &short);
    assert_eq!(codes(&reader.receive(short)), [(3, 0)]);
    assert_eq!(reader.offsets[&3], 1);
}

#[test]
fn a_deleted_topic_ends_a_wait_and_is_reported_until_it_is_there_again() {
    let (broker, mut client) = start(2);
    let mut by_name = open(broker.kafka(), 0..2);
    let mut by_id = KafkaReader {
        version: 13,
        ..KafkaReader::new(broker.kafka(), from_start(0..2))
    };
    by_id.template.topics[0].topic_id = client.topic("t").topic_id;
    by_id.fetch();
    let sent = by_name.send_waiting(1);
    until(&broker, "long_polls", 2);
    client.call(
        5,
        &DeleteTopicsRequest::default().with_topic_names(vec![name("t")]),
    );
    assert!(
        codes(&by_name.receive(sent))
            .iter()
            .any(|it| it.1 == UNKNOWN_TOPIC_OR_PARTITION)
    );
    for _ in 0..2 {
        assert_eq!(
            codes(&by_name.fetch()),
            [0, 1].map(|it| (it, UNKNOWN_TOPIC_OR_PARTITION))
        );
    }
    client.create("t", 2, &[]);
    assert_eq!(codes(&by_name.fetch()), [(0, 0), (1, 0)]);
    assert_eq!(
        codes(&by_id.fetch()),
        [0, 1].map(|it| (it, UNKNOWN_TOPIC_ID))
    );
}

#[test]
fn a_lost_right_ends_a_wait_and_a_right_that_returns_is_used() {
    let broker = with_users(Setup::new(), &[("root", "*")]).start();
    let root = connect(&broker, "root");
    let permit = |right| UserOptions::permitting([right]);
    root.add_user("ann", &token_of("ann"), &permit("topic.read"))
        .unwrap();
    root.create_topic("t", listing("ann", "root")).unwrap();
    let list = |readers| {
        root.alter_topic("t", TopicOptions::new().set("read_acl", readers))
            .unwrap()
    };
    let mut client = broker.kafka();
    assert_eq!(log_in(&mut client, "ann", &token_of("ann")), 0);
    let mut reader = open(client, [0]);

    let sent = reader.send_waiting(1);
    until(&broker, "long_polls", 1);
    list("root");
    for parts in [reader.receive(sent), reader.fetch()] {
        assert_eq!(codes(&parts), [(0, TOPIC_AUTHORIZATION_FAILED)]);
        assert_eq!(parts[&0].high_watermark, -1);
    }
    list("ann");
    assert_eq!(codes(&reader.fetch()), [(0, 0)]);

    let sent = reader.send_waiting(1);
    until(&broker, "long_polls", 1);
    root.alter_user("ann", &permit("group")).unwrap();
    assert_eq!(
        codes(&reader.receive(sent)),
        [(0, TOPIC_AUTHORIZATION_FAILED)]
    );
    assert_eq!(reader.refusal(), FETCH_SESSION_ID_NOT_FOUND);
}

#[test]
fn a_session_follows_its_connection_to_another_shard() {
    let (broker, mut client) = start(8);
    // One of the two lanes is on another shard than the connection.
    let mut reader = open(broker.kafka(), [0]);
    for lane in [0, 1] {
        reader = open(reader.client, (lane..8).step_by(2));
        for round in 0..100 {
            let (sent, partition) = (reader.send_waiting(1), lane + round % 4 * 2);
            client.produce("t", partition, &batch(&[round.to_string()]));
            assert_eq!(
                values(&reader.receive(sent)[&partition]),
                [round.to_string()]
            );
        }
    }
    assert!(broker.metric("millrace_connections_moved_total") >= 1.0);
}

#[test]
fn sessions_are_declined_at_their_limit_and_idle_ones_make_room() {
    let broker = Setup::new().shards(1).set("broker.memory", "64MiB").start();
    broker.kafka().create("t", 2000, &[]);
    let request = fetch("t", &Vec::from_iter(from_start(0..2000))).with_session_epoch(0);
    let (mut oldest, mut waiter) = (open(broker.kafka(), 0..2000), open(broker.kafka(), 0..2000));
    let sent = waiter.send_waiting(1);
    until(&broker, "long_polls", 1);
    let mut others = Vec::new();
    let mut open_another = || {
        let mut client = broker.kafka();
        let response = client.call(12, &request);
        others.extend((response.session_id != 0).then_some(client));
        assert_eq!(parts(response).len(), 2000);
        assert!(broker.metric("millrace_fetch_session_bytes") <= 0.04 * f64::from(64 << 20));
    };
    eventually("an eviction", || {
        open_another();
        broker.metric("millrace_fetch_sessions_evicted_total") > 0.0
    });
    assert_eq!(oldest.refusal(), FETCH_SESSION_ID_NOT_FOUND);

    let huge = fetch("t", &Vec::from_iter(from_start(0..20_000))).with_session_epoch(0);
    let declined = broker.kafka().call(12, &huge);
    assert_eq!((declined.session_id, parts(declined).len()), (0, 20_000));
    assert!(broker.metric("millrace_fetch_sessions_declined_total") > 0.0);
    broker.kafka().produce("t", 9, &batch(&["woken"]));
    assert_eq!(codes(&waiter.receive(sent)), [(9, 0)]);
}

#[test]
fn a_session_that_holds_mostly_forgotten_topics_ends_and_gives_its_memory_back() {
    let (broker, client) = start(1);
    let mut reader = open(client, [0]);
    let absent = |number| ForgottenTopic::default().with_topic(name(&format!("absent-{number}")));
    reader.template.forgotten_topics_data = (0..2000).map(absent).collect();
    assert_eq!(reader.refusal(), FETCH_SESSION_ID_NOT_FOUND);
    until(&broker, "fetch_session_bytes", 0);
    open(reader.client, [0]);
}

#[test]
fn a_session_ends_with_its_broker_and_a_new_one_goes_on_where_it_was() {
    let (broker, mut client) = start(4);
    let mut reader = open(broker.kafka(), 0..4);
    client.produce("t", 1, &batch(&["read"]));
    assert_eq!(values(&reader.fetch()[&1]), ["read"]);
    client.produce("t", 1, &batch(&["unread"]));
    let broker = broker.kill().start();
    reader.client = broker.kafka();
    assert_eq!(reader.refusal(), FETCH_SESSION_ID_NOT_FOUND);
    let parts = KafkaReader::new(reader.client, reader.offsets).fetch();
    assert_eq!(Vec::from_iter(parts.values().flat_map(values)), ["unread"]);
}

#[test]
fn a_lost_leadership_ends_a_wait_and_one_that_returns_fences_the_old_epoch() {
    let cluster = Cluster::start(3);
    cluster.create("t", 1, "");
    cluster.wait_balanced();
    let leader = || {
        let serves = |id: &u32| cluster.node(*id).kafka().fetch("t", 0, 0).error_code == 0;
        wait_for("a leader", || cluster.ids().into_iter().find(serves))
    };
    let elect = |id| {
        let line = format!("topic=t partition=0 broker={id}");
        eventually("the election", || {
            cluster.ask(command::ELECT_LEADER, &line);
            leader() == id
        });
    };
    let first = leader();
    let node = cluster.node(first);
    let mut reader = KafkaReader::new(node.kafka(), from_start([0]));
    reader.leader_epoch = node.kafka().topic("t").partitions[0].leader_epoch;
    let mut idle = open(node.kafka(), [0]);
    reader.fetch();
    idle.fetch();
    let sent = reader.send_waiting(1);

    elect(first % 3 + 1);
    let ended = reader.receive(sent)[&0].error_code;
    assert!(
        matches!(ended, NOT_LEADER_OR_FOLLOWER | FENCED_LEADER_EPOCH),
        "{ended}"
    );
    cluster.publish(&crate::support::Batch::new(
        "t",
        0,
        [crate::support::Record::keyed("k", "elsewhere")],
    ));
    elect(first);
    eventually("the record", || {
        idle.fetch()
            .get(&0)
            .is_some_and(|it| it.error_code == 0 && values(it) == ["elsewhere"])
    });
    eventually("the fence", || {
        codes(&reader.fetch()) == [(0, FENCED_LEADER_EPOCH)]
    });
}
