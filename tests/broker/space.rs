//! Retention, compaction, a full store, and space coming back.

use std::collections::BTreeMap;

use crate::support::command::*;
use crate::support::{Batch, Broker, Client, Record, Setup, assert_mentions, eventually, noise};

const MIB: u64 = 1 << 20;
/// What a lane takes whatever it holds: its reserve, the open segment and the spare ones.
const ALLOWANCE: u64 = 20 * MIB;
const VALUE_BYTES: usize = 64 << 10;

fn batch(topic: &str, offset: u64) -> Batch {
    Batch::of(topic, 0, [noise(offset, VALUE_BYTES)])
}

/// Publishes `mib` MiB to an empty topic, each record's value following from its offset.
fn fill(client: &mut Client, topic: &str, mib: u64) {
    for offset in 0..mib * 16 {
        assert_eq!(client.publish(&batch(topic, offset)), offset);
    }
}

#[track_caller]
fn assert_intact(client: &mut Client, topic: &str) {
    let records = client.read_all(topic, 0);
    assert!(
        records
            .iter()
            .map(|record| record.offset)
            .eq(client.offsets(topic, 0))
    );
    assert!(
        records
            .iter()
            .all(|record| record.value == noise(record.offset, VALUE_BYTES))
    );
}

#[test]
fn retention_by_time_follows_the_topic_then_the_broker_and_offsets_go_on() {
    let broker = Setup::new().set("store.retention", "1s").start();
    let mut client = broker.client();
    let topics = [
        ("kept", "retention=forever"),
        ("own", "retention=500ms"),
        ("inherited", ""),
    ];
    for (topic, settings) in topics {
        client.create_with(topic, 1, settings);
        fill(&mut client, topic, 1);
    }
    for topic in ["own", "inherited"] {
        eventually("expiry", || client.offsets(topic, 0) == (16..16));
    }
    let broker = broker.kill().unset("store.retention").start();
    let mut client = broker.client();
    assert_eq!(client.offsets("kept", 0), 0..16);
    assert_eq!(
        client.offsets("inherited", 0),
        16..16,
        "expired records do not return"
    );
    assert_eq!(client.publish(&batch("inherited", 16)), 16);
}

#[test]
fn retention_goes_by_the_time_of_the_append_and_not_the_producers_timestamp() {
    let broker = Setup::new().shards(1).start();
    let mut client = broker.client();
    for (topic, retention, timestamp) in [("past", "1h", 1), ("future", "1ms", i64::MAX / 2)] {
        client.create_with(topic, 1, &format!("retention={retention}"));
        client.publish(&Batch::new(
            topic,
            0,
            [Record {
                timestamp,
                ..Record::new("x")
            }],
        ));
    }
    eventually("expiry", || client.offsets("future", 0) == (1..1));
    assert_eq!(client.offsets("past", 0), 0..1);
}

#[test]
fn retention_by_size_keeps_the_newest_records() {
    let broker = Setup::new().start();
    let mut client = broker.client();
    client.ok(
        CREATE,
        &format!("topic=t partitions=1 retention_bytes={MIB}"),
    );
    fill(&mut client, "t", 6);
    eventually("trimming", || client.offsets("t", 0).count() <= 17);
    assert!(client.offsets("t", 0).count() >= 15);
    assert_intact(&mut client, "t");
    assert_intact(&mut broker.kill().start().client(), "t");
}

#[test]
fn space_comes_back_after_a_delete_or_a_truncate() {
    for (command, line) in [
        (DELETE, "topic=t"),
        (TRUNCATE, "topic=t expected_revision=1"),
    ] {
        let setup = Setup::new().shards(1);
        let broker = setup.start();
        let mut client = broker.client();
        client.create("t", 1);
        fill(&mut client, "t", 32);
        assert!(setup.data_bytes() > 32 * MIB);
        client.ok(command, line);
        eventually("an idle broker to free the space", || {
            setup.data_bytes() < ALLOWANCE
        });
    }
}

#[test]
fn a_topic_kept_for_ever_does_not_pin_the_bytes_of_an_expired_neighbour() {
    let setup = Setup::new().shards(1);
    let broker = setup.start();
    let mut client = broker.client();
    client.create("kept", 1);
    client.create_with("brief", 1, "retention=1s");
    for offset in 0..40 {
        client.publish(&batch("kept", offset));
        client.publish(&Batch::of("brief", 0, vec![noise(offset, VALUE_BYTES); 13]));
    }
    eventually("the space", || {
        client.offsets("brief", 0).is_empty() && setup.data_bytes() < ALLOWANCE + 5 * MIB
    });
    assert_eq!(client.offsets("kept", 0), 0..40);
    assert_intact(&mut client, "kept");
    assert_intact(&mut broker.kill().start().client(), "kept");
}

#[test]
fn compaction_drops_overwritten_values_and_keeps_each_keys_last_at_its_offset() {
    let setup = Setup::new().shards(1);
    let broker = setup.start();
    let mut client = broker.client();
    broker.kafka().create("t", 1, &crate::compaction::EAGER);
    let mut last = BTreeMap::new();
    for first in (0..3000).step_by(10) {
        // Every hundredth key is written only once, so it must outlive its neighbours.
        let key = |offset: u64| {
            format!(
                "key-{}",
                if offset.is_multiple_of(100) {
                    offset
                } else {
                    offset % 17
                }
            )
        };
        let offsets = first..first + 10;
        last.extend(
            offsets
                .clone()
                .map(|offset| (key(offset).into_bytes(), offset)),
        );
        client.publish(&Batch::new(
            "t",
            0,
            offsets.map(|offset| Record::keyed(key(offset), noise(offset, 8000))),
        ));
    }
    let check = |client: &mut Client| {
        let records = client.read_all("t", 0);
        assert!(
            records
                .iter()
                .all(|record| record.value == noise(record.offset, 8000))
        );
        let count = records.len();
        assert_eq!(
            records
                .into_iter()
                .map(|r| (r.key, r.offset))
                .collect::<BTreeMap<_, _>>(),
            last
        );
        count
    };
    eventually("compaction", || {
        setup.data_bytes() < ALLOWANCE + 2 * MIB && check(&mut client) < 1000
    });
    let broker = broker.kill().start();
    assert!(check(&mut broker.client()) < 1000);
    assert_eq!(
        broker
            .client()
            .publish(&Batch::new("t", 0, [Record::keyed("k", "v")])),
        3000
    );
}

#[test]
fn compression_at_rest_saves_space_and_is_invisible_to_readers() {
    let setup = Setup::new().shards(1);
    let broker = setup.start();
    let mut client = broker.client();
    client.create_with("t", 1, "compression=zstd");
    let value = |offset: u64| format!("{offset:08}").repeat(8000);
    for first in (0..400).step_by(8) {
        client.publish(&Batch::of("t", 0, (first..first + 8).map(value)));
    }
    assert!(setup.data_bytes() < ALLOWANCE);
    assert!(
        broker
            .kill()
            .start()
            .client()
            .read_text("t", 0)
            .into_iter()
            .eq((0..400).map(value))
    );
}

#[test]
fn a_full_store_refuses_publishes_serves_reads_restarts_and_resumes_after_a_delete() {
    let setup = Setup::new().shards(1).set("store.max_size", "32MiB");
    let broker = setup.start();
    let mut client = broker.client();
    client.create("big", 1);
    client.create("small", 1);
    let refused = (0..32 * 16).find_map(|n| Some((n, client.try_publish(&batch("big", n)).err()?)));
    let (stored, error) = refused.expect("the store fills");
    error.assert_is(error.class, "storage_full outcome=not_accepted");
    assert!(
        stored > 8 * 16 && setup.data_bytes() <= 32 * MIB,
        "{stored}, {}",
        setup.data_bytes()
    );
    eventually("/writable to say so", || broker.probe("/writable").0 == 503);
    assert_mentions(&broker.probe("/writable").1, &["full"]);
    assert_eq!(broker.probe("/ready").0, 200);

    let broker = broker.kill().start();
    let mut client = broker.client();
    assert_eq!(client.offsets("big", 0), 0..stored);
    assert_intact(&mut client, "big");
    client.ok(DELETE, "topic=big");
    for offset in 0..stored / 2 {
        eventually("writes to resume", || {
            client.try_publish(&batch("small", offset)).is_ok()
        });
    }
    assert_intact(&mut client, "small");
    eventually("/writable to recover", || {
        broker.probe("/writable").0 == 200
    });
}

#[test]
fn a_full_store_that_restarts_with_more_cores_stays_within_its_limit() {
    let setup = Setup::new().shards(1).set("store.max_size", "64MiB");
    let broker = setup.start();
    let mut client = broker.client();
    client.create("big", 1);
    (0..).find(|n| client.try_publish(&batch("big", *n)).is_err());
    let broker = broker.kill().shards(2).start();
    let mut client = broker.client();
    assert_intact(&mut client, "big");
    assert!(setup.data_bytes() <= 64 * MIB, "{}", setup.data_bytes());
    client.ok(DELETE, "topic=big");
    client.create("new", 2);
    eventually("room", || client.try_publish(&batch("new", 0)).is_ok());
}

#[test]
fn the_least_max_size_that_is_allowed_keeps_taking_records() {
    for (memory, flush) in [("128MiB", "1MiB"), ("2GiB", "1MiB"), ("2GiB", "8MiB")] {
        let setup = Setup::new()
            .set("broker.memory", memory)
            .set("store.max_flush_size", flush);
        let refusal = setup.clone().set("store.max_size", "1MiB").refusal();
        let least = refusal
            .split_once("which need ")
            .unwrap()
            .1
            .split(';')
            .next()
            .unwrap();
        let broker = setup.set("store.max_size", least).start();
        let mut client = broker.client();
        client.create_with("t", 1, "retention=1ms");
        for offset in 0..100 {
            eventually("room", || client.try_publish(&batch("t", offset)).is_ok());
        }
    }
}

/// Not a measurement of `broker.memory`: it fails if the backlog is held, not for a few MiB more.
#[test]
fn a_backlog_far_above_the_memory_budget_stays_on_disk_in_recovery_too() {
    const BACKLOG_MIB: u64 = 400;
    let check_peak = |broker: &Broker| {
        let status = std::fs::read_to_string(format!("/proc/{}/status", broker.pid())).unwrap();
        let peak = status
            .split_once("VmHWM:")
            .unwrap()
            .1
            .split_whitespace()
            .next();
        let peak_mib = peak.unwrap().parse::<u64>().unwrap() >> 10;
        assert!(peak_mib < BACKLOG_MIB / 3, "{peak_mib} MiB");
    };
    let setup = Setup::new().shards(1).set("broker.memory", "64MiB");
    let broker = setup.set("store.segment_size", "16MiB").start();
    let mut client = broker.client();
    client.create("t", 1);
    let batch = Batch::of("t", 0, (0..16).map(|seed| noise(seed, VALUE_BYTES)));
    for _ in 0..BACKLOG_MIB {
        client.publish(&batch);
    }
    check_peak(&broker);

    let broker = broker.kill().start();
    let (mut client, mut next) = (broker.client(), 0);
    while next < BACKLOG_MIB * 16 {
        let page = client.consume(&format!("topic=t partition=0 offset={next}"));
        assert!(!page.is_empty());
        for record in page {
            assert!(record.value == batch.records[next as usize % 16].value);
            next += 1;
        }
    }
    check_peak(&broker);
}
