//! CONSUME with its long poll, STREAM, and BROWSE_MESSAGES.

use std::time::{Duration, Instant};

use serde_json::Value;

use crate::support::command::*;
use crate::support::frame;
use crate::support::payload::class;
use crate::support::{Batch, Broker, Client, Record, Setup, eventually, noise, offsets_of};

/// A broker whose topic `t` has two partitions, the first with ten records in two batches.
fn ten_records() -> (Broker, Client) {
    let broker = Setup::new().start();
    let mut client = broker.client();
    client.create("t", 2);
    for batch in [0..4, 4..10] {
        client.publish(&Batch::of("t", 0, batch.map(|n| n.to_string())));
    }
    (broker, client)
}

fn browse(client: &mut Client, line: &str) -> (Value, Vec<Record>) {
    (client.json(BROWSE_MESSAGES, line), client.receive_records())
}

#[test]
fn consume_starts_at_its_offset_inside_a_batch_and_keeps_no_cursor() {
    let (_broker, mut client) = ten_records();
    for _ in 0..2 {
        let records = client.consume("topic=t partition=0 offset=2 batch=3 group=g");
        assert_eq!(offsets_of(&records), [2, 3, 4]);
        assert_eq!(records[2].value, b"4");
    }
    let rest =
        client.consume("topic=t partition=0 offset=8 autoOffsetReset=latest isolation_level=x");
    assert_eq!(offsets_of(&rest), [8, 9]);
    for offset in [10, 11, i64::MAX as u64] {
        assert_eq!(
            client.consume(&format!("topic=t partition=0 offset={offset}")),
            []
        );
    }
}

#[test]
fn bad_consume_fields_are_refused_by_name() {
    let (_broker, mut client) = ten_records();
    let required = ["topic=t", "partition=0", "offset=0", "member=m"];
    for absent in required {
        let line = required.join(" ").replace(absent, "");
        client
            .error(CONSUME, &line)
            .assert_is(class::VALIDATION, "invalid_consume_syntax");
    }
    for (field, error) in [
        ("batch=0", "invalid_batch"),
        ("batch=x", "invalid_batch"),
        (
            "batch=8193",
            "fetch_batch_too_large requested=8193 maximum=8192",
        ),
        ("wait_ms=0", "invalid_wait_ms"),
        ("wait_ms=30001", "fetch_wait_too_large"),
        ("isolation=x", "invalid_isolation"),
    ] {
        let line = format!("{} {field}", required.join(" "));
        client
            .error(CONSUME, &line)
            .assert_is(class::VALIDATION, error);
    }
}

#[test]
fn long_polls_on_every_shard_are_woken_by_a_record_and_answered_once() {
    let (broker, mut producer) = ten_records();
    let mut waiters: Vec<_> = (0..8).map(|_| broker.client()).collect();
    for offset in 0..20 {
        for waiter in &mut waiters {
            waiter.send(
                CONSUME,
                &format!("topic=t partition=1 offset={offset} member=m wait_ms=30000"),
            );
        }
        producer.publish(&Batch::of("t", 0, ["elsewhere"]));
        producer.publish(&Batch::of("t", 1, ["news"]));
        for waiter in &mut waiters {
            assert_eq!(offsets_of(&waiter.receive_records()), [offset]);
        }
    }
    waiters.iter_mut().for_each(Client::assert_usable);
}

#[test]
fn a_long_poll_with_no_data_is_answered_empty_and_not_before_its_deadline() {
    let (_broker, mut client) = ten_records();
    let began = Instant::now();
    assert_eq!(
        client.consume("topic=t partition=0 offset=10 wait_ms=300"),
        []
    );
    assert!(began.elapsed() >= Duration::from_millis(299));
}

#[test]
fn deleting_a_topic_answers_its_long_polls_and_ends_its_streams() {
    let (broker, mut admin) = ten_records();
    let (mut waiter, mut stream) = (broker.client(), broker.client());
    waiter.send(
        CONSUME,
        "topic=t partition=0 offset=10 member=m wait_ms=30000",
    );
    stream.open_stream("topic=t partition=0 group=g offset=10");
    admin.ok(DELETE, "topic=t");
    waiter
        .receive()
        .outcome()
        .unwrap_err()
        .assert_is(class::NOT_FOUND, "topic_not_found");
    assert_eq!(
        stream.stream_end(),
        "STREAM_CONTROL type=CLOSE reason=removed offset=10"
    );
}

#[test]
fn a_stream_sends_the_backlog_in_batches_then_keepalives_then_new_records() {
    let (broker, mut producer) = ten_records();
    let mut stream = broker.client();
    stream.send(STREAM, "topic=t partition=0 group=g batch=3");
    let mut offsets = Vec::new();
    while offsets.len() < 10 {
        let records = Batch::decode(&stream.stream_event().outcome().unwrap()).records;
        assert!((1..=3).contains(&records.len()));
        offsets.extend(offsets_of(&records));
    }
    assert_eq!(offsets, Vec::from_iter(0..10));
    for _ in 0..2 {
        let keepalive = stream.stream_frame();
        assert_eq!((keepalive.status, keepalive.payload.len()), (frame::OK, 0));
    }
    producer.publish(&Batch::of("t", 0, ["live"]));
    assert_eq!(
        offsets_of(&Batch::decode(&stream.stream_event().payload).records),
        [10]
    );
}

#[test]
fn a_stream_with_no_offset_can_start_at_the_end() {
    let (broker, mut producer) = ten_records();
    let mut stream = broker.client();
    assert!(
        stream
            .open_stream("topic=t partition=0 group=g autoOffsetReset=latest")
            .payload
            .is_empty()
    );
    producer.publish(&Batch::of("t", 0, ["live"]));
    assert_eq!(
        offsets_of(&Batch::decode(&stream.stream_event().payload).records),
        [10]
    );
}

#[test]
fn a_second_stream_replaces_only_that_of_its_own_group_and_partition() {
    let (broker, mut producer) = ten_records();
    let open = |line: &str| {
        let mut stream = broker.client();
        stream.open_stream(&format!("topic=t partition=0 offset=9 {line}"));
        stream
    };
    let mut other = open("group=other");
    let mut current = open("group=g");
    // Enough rounds for the two to be on different shards at least once.
    for _ in 0..8 {
        let mut replaced = std::mem::replace(&mut current, open("group=g"));
        assert_eq!(
            replaced.stream_end(),
            "STREAM_CONTROL type=CLOSE reason=replaced offset=10"
        );
    }
    producer.publish(&Batch::of("t", 0, ["live"]));
    for stream in [&mut current, &mut other] {
        assert_eq!(
            offsets_of(&Batch::decode(&stream.stream_event().payload).records),
            [10]
        );
    }
}

#[test]
fn a_refused_stream_is_a_stream_frame_and_the_connection_goes_on() {
    let (_broker, mut client) = ten_records();
    for (line, class, code) in [
        (
            "topic=t partition=0",
            class::VALIDATION,
            "invalid_stream_syntax",
        ),
        (
            "topic=t partition=0 group=g batch=0",
            class::VALIDATION,
            "invalid_batch",
        ),
        (
            "topic=absent partition=0 group=g",
            class::NOT_FOUND,
            "topic_not_found",
        ),
        (
            "topic=t partition=2 group=g",
            class::NOT_FOUND,
            "partition_not_found",
        ),
    ] {
        client
            .open_stream(line)
            .outcome()
            .unwrap_err()
            .assert_is(class, code);
        client.assert_usable();
    }
}

#[test]
fn browse_pages_through_a_range() {
    let (_broker, mut client) = ten_records();
    let (page, records) = browse(
        &mut client,
        "topic=t partition=0 from_offset=2 max_records=3",
    );
    assert_eq!(offsets_of(&records), [2, 3, 4]);
    let expected = serde_json::json!({"status": "OK", "topic": "t", "partition": 0, "next_offset": 5,
        "earliest_offset": 0, "readable_end_offset": 10, "has_more": true});
    assert_eq!(page, expected);
    for (range, offsets, next) in [
        ("from_offset=5 to_offset=7", &[5, 6][..], 7),
        ("from_offset=8", &[8, 9], 10),
        ("from_offset=10", &[], 10),
    ] {
        let (page, records) = browse(&mut client, &format!("topic=t partition=0 {range}"));
        assert_eq!(offsets_of(&records), offsets);
        assert_eq!(
            (&page["next_offset"], &page["has_more"]),
            (&next.into(), &false.into()),
            "{range}"
        );
    }
    for limit in ["max_records=1001", "max_bytes=4194305"] {
        let error = client.error(
            BROWSE_MESSAGES,
            &format!("topic=t partition=0 from_offset=0 {limit}"),
        );
        assert_eq!(error.class, class::VALIDATION);
    }
}

#[test]
fn browse_keeps_to_max_bytes_and_names_a_record_that_cannot_fit() {
    let (_broker, mut client) = ten_records();
    client.publish(&Batch::of("t", 1, [noise(1, 3000), noise(2, 3000)]));
    let (page, records) = browse(
        &mut client,
        "topic=t partition=1 from_offset=0 max_bytes=4000",
    );
    assert_eq!(
        (offsets_of(&records), &page["has_more"]),
        (vec![0], &true.into())
    );
    let error = client.error(
        BROWSE_MESSAGES,
        "topic=t partition=1 from_offset=1 max_bytes=2000",
    );
    error.assert_is(
        class::VALIDATION,
        "record_too_large offset=1 max_bytes=2000",
    );
    client.assert_usable();
}

#[test]
fn every_kind_of_read_below_the_earliest_offset_is_told_the_range() {
    let (_broker, mut client) = ten_records();
    client.json(ALTER_TOPIC, r#"topic=t settings={"retention":"1ms"}"#);
    eventually("retention", || client.offsets("t", 0) == (10..10));
    let range = "requested=3 earliest=10 latest=10";
    let error = client.error(CONSUME, "topic=t partition=0 offset=3 member=m");
    error.assert_is(class::CONFLICT, &format!("OFFSET_OUT_OF_RANGE {range}"));
    let error = client.error(BROWSE_MESSAGES, "topic=t partition=0 from_offset=3");
    error.assert_is(error.class, &format!("range_error {range}"));
    // Stock clients understand both a refusal and an end frame.
    match client
        .open_stream("topic=t partition=0 group=g offset=3")
        .outcome()
    {
        Err(error) => error.assert_is(class::CONFLICT, &format!("OFFSET_OUT_OF_RANGE {range}")),
        Ok(end) => assert_eq!(
            String::from_utf8(end).unwrap(),
            format!("STREAM_CONTROL type=CLOSE reason=offset_out_of_range offset=3 {range}")
        ),
    }
}
