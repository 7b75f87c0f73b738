//! Finding records by key, with and without the key index, and where each stands.

use millrace_client::blocking::Client;
use millrace_client::{Config, FindOptions, Start};
use millrace_model::batch::BatchBuilder;
use millrace_model::compression::Codec;
use serde_json::{Value, json};

use crate::support::payload::class::*;
use crate::support::{Batch, Broker, Record, Setup, assert_mentions, eventually, noise};

const FIND_RECORDS: u16 = 0x4200;

fn connect(broker: &Broker) -> Client {
    Client::connect(Config::new([broker.address().to_string()])).unwrap()
}

/// The partition and offset of every match, and the count of pages.
fn find_all(
    client: &Client,
    topic: &str,
    key: &str,
    mut options: FindOptions,
) -> (Vec<(u32, u64)>, usize) {
    let mut found = Vec::new();
    for pages in 1.. {
        let page = client.find(topic, key.as_bytes(), &options).unwrap();
        assert!(page.matches.len() <= options.records_max.unwrap_or(32) as usize);
        for record in page.matches.into_iter().map(|found| found.record) {
            assert_eq!(record.key.as_deref(), Some(key.as_bytes()));
            found.push((record.partition, record.offset));
        }
        options.cursor = page.cursor;
        if options.cursor.is_none() {
            return (found, pages);
        }
    }
    unreachable!()
}

fn alter(broker: &Broker, topic: &str, setting: &str) {
    (broker.cli(&["topic", "alter", topic, "--set", setting], b"")).success();
}

#[test]
fn a_search_agrees_with_a_list_whether_all_some_or_none_of_the_keys_are_indexed() {
    let mut broker = Setup::new().start();
    let (mut wire, topics) = (broker.client(), ["indexed", "scanned", "later"]);
    wire.create_with("indexed", 2, "index_keys=true compression=zstd");
    (topics[1..].iter()).for_each(|topic| wire.create(topic, 2));
    let (mut rng, mut written) = (fastrand::Rng::with_seed(7), Vec::new());
    for round in 0..24 {
        if round == 12 {
            alter(&broker, "later", "index_keys=true");
        }
        let record = |_| Record {
            timestamp: rng.i64(1..1000),
            ..Record::keyed(["k", "k", "kk", "K", ""][rng.usize(..5)], "value")
        };
        let (records, partition) = (Vec::from_iter((0..30).map(record)), round % 2);
        let ends = topics.map(|topic| wire.publish(&Batch::new(topic, partition, records.clone())));
        written.extend(
            (ends[0] - 29..)
                .zip(records)
                .map(|(offset, record)| (partition as u32, offset, record)),
        );
    }
    written.sort_by_key(|(partition, offset, _)| (*partition, *offset));
    for stop in [Broker::kill, Broker::stop, Broker::stop] {
        let client = connect(&broker);
        for (key, from_ms, to_ms, only) in [
            ("k", 0, 1000, None),
            ("K", 300, 600, None),
            ("kk", 990, 1000, Some(1)),
            ("x", 0, 1000, None),
        ] {
            let wanted = written.iter().filter(|(partition, _, record)| {
                record.key == key.as_bytes()
                    && (from_ms..=to_ms).contains(&record.timestamp)
                    && only.is_none_or(|only| only == *partition)
            });
            let wanted = Vec::from_iter(wanted.map(|(partition, offset, _)| (*partition, *offset)));
            let mut options = FindOptions::default();
            (options.from_ms, options.to_ms, options.partition) =
                (Some(from_ms), Some(to_ms), only);
            options.records_max = Some(rng.choice([7, 256]).unwrap());
            for topic in topics {
                assert_eq!(
                    find_all(&client, topic, key, options.clone()).0,
                    wanted,
                    "{topic} {key}"
                );
            }
        }
        broker = stop(broker).start();
    }
    find_all(&connect(&broker), "indexed", "k", FindOptions::default());
    assert_eq!(broker.metric("millrace_key_scanned_bytes_total"), 0.0);
}

#[test]
fn a_scan_is_bounded_and_records_that_have_gone_are_not_found() {
    let broker = Setup::new().shards(1).start();
    let (mut wire, client) = (broker.client(), connect(&broker));
    wire.create("scanned", 1);
    wire.create_with("compacted", 1, "index_keys=true cleanup_policy=compact");
    for (topic, batches) in [("scanned", 40), ("compacted", 12)] {
        for at in 0..batches {
            let key = if at % (batches - 1) == 0 {
                "k"
            } else {
                "other"
            };
            wire.publish(&Batch::new(
                topic,
                0,
                [Record::keyed(key, noise(at, 300_000))],
            ));
        }
    }
    let find = |topic| find_all(&client, topic, "k", FindOptions::default());
    assert_eq!(find("scanned"), (vec![(0, 0), (0, 39)], 2));
    alter(&broker, "scanned", "retention_bytes=1MiB");
    eventually("retention", || find("scanned").0 == [(0, 39)]);
    alter(&broker, "compacted", "segment.ms=100");
    eventually("compaction", || find("compacted").0 == [(0, 11)]);
}

#[test]
fn the_command_says_which_groups_have_consumed_each_match() {
    let broker = Setup::new().start();
    let run = |line: &str| broker.cli(&Vec::from_iter(line.split(' ')), b"one\ntw\to\n");
    run("topic create t --partitions 3 --set index_keys=true").success();
    run("topic create other").success();
    run("produce t --key k --partition 1 --header h=v").success();
    run("consume t --group first --count 1").success();
    connect(&broker)
        .reset_group("idle", "t", None, Start::Earliest)
        .unwrap();
    connect(&broker)
        .reset_group("elsewhere", "other", None, Start::Earliest)
        .unwrap();

    let text = run("find t --key k --since 1h").success();
    assert_mentions(
        &text,
        &[
            "partition 1 offset 0 at 20",
            "one\n  first: consumed\n  idle: ready\n",
            "tw\\to\n  first: ready",
        ],
    );
    let first = run("find t --key k --count 1 --json");
    let found: Value = first.success().parse().unwrap();
    assert_eq!(
        (&found["headers"], &found["groups"][0]["state"]),
        (&json!({ "h": "v" }), &json!("consumed"))
    );
    let cursor = first.stderr.split_whitespace().last().unwrap();
    assert_mentions(
        &run(&format!("find t --key k --cursor {cursor}")).success(),
        &["offset 1"],
    );
    assert_eq!(
        run("find t --key k --until 2001-01-01T00:00:00Z").success(),
        ""
    );

    for (fields, class, error) in [
        ("topic=t", VALIDATION, "missing_key"),
        ("topic=none key=k", NOT_FOUND, "topic_not_found"),
        (
            "topic=t key=k partition=3",
            NOT_FOUND,
            "partition_not_found",
        ),
        ("topic=t key=k cursor=3o0", VALIDATION, "invalid_cursor"),
        ("topic=t key=k cursor=x", VALIDATION, "invalid_cursor"),
        (
            "topic=t key=k max_records=257",
            VALIDATION,
            "invalid_max_records",
        ),
        (
            "topic=t key=k from_ms=2 to_ms=1",
            VALIDATION,
            "invalid_to_ms",
        ),
    ] {
        broker
            .client()
            .error(FIND_RECORDS, fields)
            .assert_is(class, error);
    }
}

#[test]
fn the_command_says_when_a_match_has_more_groups_than_it_lists() {
    let broker = Setup::new().shards(1).start();
    broker.client().create("t", 1);
    broker.cli(&["produce", "t", "--key", "k"], b"v").success();
    let client = connect(&broker);
    for count in 1..=101 {
        let group = format!("g{count}");
        client
            .reset_group(&group, "t", None, Start::Earliest)
            .unwrap();
        if count >= 100 {
            let found = broker.cli(&["find", "t", "--key", "k"], b"");
            assert_eq!(found.success().matches(": ready").count(), 100);
            assert_eq!(found.stderr.contains("may be missing"), count > 100);
        }
    }
}

#[test]
fn the_command_follows_a_message_through_a_queue() {
    let broker = Setup::new().start();
    let run = |line: &str| {
        broker
            .cli(&Vec::from_iter(line.split(' ')), b"one\ntwo\nthree\n")
            .success()
    };
    run("topic create t --partitions 1");
    run("group configure g --topic t --attempts 1");
    run("produce t --key k");
    let pop = || {
        run("pop t --group g --worker w --invisible 1h")
            .split('\t')
            .next()
            .unwrap()
            .to_owned()
    };
    let (first, second) = (pop(), pop());
    assert_mentions(
        &run("find t --key k"),
        &[
            "one\n  g: leased to w until 20",
            ", attempt 1\n",
            "three\n  g: ready\n",
        ],
    );
    run(&format!("ack {first}"));
    run(&format!("nack {second}"));
    eventually("the second to be dead", || {
        run("find t --key k").contains("two\n  g: dead\n")
    });
    assert_mentions(&run("find t --key k"), &["one\n  g: acked\n"]);
}

#[test]
fn timers_and_half_messages_are_found_with_their_handles_until_they_are_settled() {
    let broker = Setup::new().start();
    let run = |line: &str| {
        broker
            .cli(&Vec::from_iter(line.split(' ')), b"one\ntwo\n")
            .success()
    };
    run("topic create t --partitions 2 --set index_keys=true");
    run("produce t --key k");
    run("produce t --key other --delay 1h");
    let timers = run("produce t --key k --delay 1h");
    let half = run("txn prepare t paid --group shop --key k");
    let (timer, half) = (timers.lines().next().unwrap(), half.trim());
    let text = run("find t --key k");
    assert_mentions(
        &text,
        &[
            "one\n  scheduled for 20",
            timer,
            &format!("paid\n  half: {half}"),
        ],
    );
    let mut options = FindOptions::default();
    options.records_max = Some(1);
    assert_eq!(find_all(&connect(&broker), "t", "k", options).0.len(), 5);

    run(&format!("recall {timer}"));
    run(&format!("txn commit {half}"));
    let lines = run("find t --key k --json");
    let facts = lines.lines().map(|line| line.parse::<Value>().unwrap());
    let facts = facts.map(|found| json!([found["value"], found["offset"], found["held"]["state"]]));
    let expected = json!([
        ["two", null, "scheduled"],
        ["one", 0, null],
        ["two", 1, null],
        ["paid", 2, null]
    ]);
    assert_eq!(Value::from_iter(facts), expected);
}

#[test]
fn an_indexed_topic_limits_the_records_of_an_append_and_takes_full_ones_in_turn() {
    const RECORDS_MAX: i64 = 131_072;
    const POLICY_VIOLATION: i16 = 44;
    let broker = Setup::new().shards(1).start();
    broker.client().create_with("indexed", 1, "index_keys=true");
    broker.client().create("plain", 1);
    let [full, over] = [RECORDS_MAX, RECORDS_MAX + 1].map(|count| {
        let mut batch = BatchBuilder::new();
        (0..count).for_each(|_| batch.push(1, Some(b"k"), None, &[]));
        batch.finish_compressed(Codec::Zstd)
    });
    let refused = broker.kafka().try_produce("indexed", 0, &over);
    assert_eq!(refused.error_code, POLICY_VIOLATION);
    assert_eq!(broker.kafka().produce("plain", 0, &over), 0);

    let producers = [broker.kafka(), broker.kafka()].map(|mut kafka| {
        let full = full.clone();
        std::thread::spawn(move || kafka.produce("indexed", 0, &full))
    });
    let mut offsets = producers.map(|producer| producer.join().unwrap());
    offsets.sort_unstable();
    assert_eq!(offsets, [0, RECORDS_MAX]);
}
