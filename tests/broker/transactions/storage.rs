//! Transactions under compaction and retention, and more aborts than memory holds.

use kafka_protocol::messages::produce_request::TopicProduceData;
use millrace_state::transactions::ABORTS_MAX;

use super::*;
use crate::compaction::{EAGER, try_stored};
use crate::support::{Batch, Record, eventually, noise};

/// Every record and marker of partition 0 of `t`.
fn stored(broker: &Broker) -> Vec<String> {
    let line = "topic=t partition=0 offset=0 isolation=read_uncommitted";
    let shown = |it: Record| match it.transaction_marker.as_str() {
        "" => String::from_utf8(it.value).unwrap(),
        marker => marker.into(),
    };
    Vec::from_iter(broker.client().consume(line).into_iter().map(shown))
}

fn alter(broker: &Broker, setting: &str) {
    (broker.cli(&["topic", "alter", "t", "--set", setting], b"")).success();
}

#[test]
fn compaction_lets_only_committed_records_supersede_and_keeps_a_marker_with_its_records() {
    let broker = Setup::new().shards(1).start();
    let kafka = &mut broker.kafka();
    kafka.create("t", 1, &EAGER);
    let (mut producer, mut slow) = (Producer::init(kafka, "x"), Producer::init(kafka, "slow"));
    for (value, commits) in [
        ("a:1", true),
        ("b:1", true),
        ("a:2", true),
        ("b:aborted", false),
    ] {
        producer.write(kafka, 0, value);
        assert_eq!(producer.end(kafka, commits), 0);
    }
    slow.write(kafka, 0, "a:open");
    eventually("compaction up to the open transaction", || {
        stored(&broker)
            == [
                "commit", "b:1", "commit", "a:2", "commit", "abort", "a:open",
            ]
    });
    assert_committed(&broker, 0, &["b:1", "a:2"]);

    assert_eq!(slow.end(kafka, true), 0);
    let broker = broker.kill().start();
    alter(&broker, "tombstone_retention=0s");
    eventually("compaction past it", || {
        stored(&broker) == ["b:1", "commit", "a:open", "commit"]
    });
    assert_committed(&broker, 0, &["b:1", "a:open"]);
}

#[test]
fn retention_passes_an_open_transaction_and_frees_what_is_known_of_aborts() {
    let broker = Setup::new().start();
    let (mut client, kafka) = (broker.client(), &mut broker.kafka());
    client.create_with("t", 1, "retention_bytes=10000");
    let (mut old, mut open) = (Producer::init(kafka, "old"), Producer::init(kafka, "open"));
    old.write(kafka, 0, "aborted");
    assert_eq!(old.end(kafka, false), 0);
    assert_eq!(broker.metric("millrace_transaction_aborts_indexed"), 1.0);
    open.write(kafka, 0, "trimmed");
    client.publish(&Batch::of("t", 0, [noise(1, 20_000)]));
    let big = "x".repeat(10_000);
    open.write(kafka, 0, &big);
    eventually("retention", || client.offsets("t", 0) == (4..4));
    assert_eq!(broker.metric("millrace_transaction_aborts_indexed"), 0.0);
    assert_committed(&broker, 0, &NOTHING);

    assert_eq!(open.end(kafka, false), 0);
    client.publish(&Batch::of("t", 0, ["plain"]));
    assert_committed(&broker, 0, &["plain"]);
}

#[test]
fn aborts_that_no_longer_fit_in_memory_stay_hidden_and_do_not_change_compaction() {
    const PARTITIONS: i32 = 2048;
    let broker = Setup::new().shards(1).start();
    let kafka = &mut broker.kafka();
    kafka.create("t", PARTITIONS + 1, &[]);
    let (mut producer, mut other) = (Producer::init(kafka, "x"), Producer::init(kafka, "y"));
    // They fill more than a page, so that a reader has to look beyond its own for the markers.
    let [first, second] = ["1", "2"].map(|digit| digit.repeat(200_000));
    producer.write(kafka, 0, &first);
    assert_eq!(producer.end(kafka, true), 0);
    producer.write(kafka, 0, &"a".repeat(200_000));
    other.write(kafka, 0, &second);
    assert_eq!(producer.end(kafka, false), 0);
    assert_eq!(other.end(kafka, true), 0);
    for (value, commits) in [("k:old", true), ("k:new", true), ("k:aborted", false)] {
        producer.write(kafka, 0, value);
        assert_eq!(producer.end(kafka, commits), 0);
    }

    let rest = Vec::from_iter(1..=PARTITIONS);
    for _ in 0..ABORTS_MAX as i32 / PARTITIONS {
        assert!(
            producer
                .add_in(3, kafka, &rest)
                .iter()
                .all(|code| *code == 0)
        );
        let data = |&at: &i32| {
            producer.request(at, "v").topic_data[0]
                .partition_data
                .remove(0)
        };
        let topic = TopicProduceData::default().with_name(name("t"));
        let topics = vec![topic.with_partition_data(rest.iter().map(data).collect())];
        kafka.call(10, &producer.request(0, "").with_topic_data(topics));
        (rest.iter()).for_each(|at| *producer.sequences.entry(*at).or_default() += 1);
        assert_eq!(producer.end(kafka, false), 0);
    }
    let check = |broker: &Broker| {
        assert_eq!(
            broker.metric("millrace_transaction_aborts_indexed"),
            ABORTS_MAX as f64
        );
        assert_committed(broker, 0, &[&first, &second, "k:old", "k:new"]);
        let mut alone = fetch("t", &[(0, 2)]).with_isolation_level(1);
        alone.topics[0].partitions[0].partition_max_bytes = 1;
        let page = broker.kafka().call(12, &alone).responses[0]
            .partitions
            .remove(0);
        assert_eq!(records(&page).len(), 1);
        assert_eq!(page.aborted_transactions.unwrap()[0].first_offset, 2);
        assert_committed(broker, PARTITIONS, &NOTHING);
    };
    check(&broker);
    let broker = broker.stop().start();
    check(&broker);

    for setting in ["segment.ms=100", "cleanup_policy=compact"] {
        alter(&broker, setting);
    }
    let kafka = &mut broker.kafka();
    eventually("compaction", || {
        try_stored(kafka, "t", 0) == Some(vec![0, 3, 8])
    });
    assert_committed(&broker, 0, &[&first, &second, "k:new"]);
}

#[test]
fn a_wide_transaction_gets_exactly_one_marker_in_each_partition() {
    const PARTITIONS: i32 = 100;
    let broker = Setup::new().shards(1).start();
    let kafka = &mut broker.kafka();
    kafka.create("t", PARTITIONS, &[]);
    let mut producer = Producer::init(kafka, "x");
    for (value, commits) in [("dropped", false), ("kept", true)] {
        (0..PARTITIONS).for_each(|partition| producer.write(kafka, partition, value));
        assert_eq!(producer.end(kafka, commits), 0);
    }
    for partition in 0..PARTITIONS {
        assert_eq!(read_committed(kafka, partition, 0), ["kept"]);
        assert_eq!(fetch_committed(kafka, partition, 0).last_stable_offset, 4);
    }
}
