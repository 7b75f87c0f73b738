//! Appends, reads and snapshots, and what they refuse.

use millrace_model::batch::BatchBuilder;
use serde_json::json;

use super::*;
use crate::support::command::*;
use crate::support::payload::class::*;
use crate::support::payload::request;

#[test]
fn the_stock_sdks_call_sequence_stores_and_loads_an_aggregate() {
    let broker = Setup::new().set("store.retention", "1h").start();
    let mut client = broker.client();
    let create = "topic=t partitions=4 event_sourcing=true cleanup_policy=delete";
    client.ok(CREATE, create).assert_has("event_sourcing=true");
    client.ok(CREATE, create).assert_has("revision=1");
    assert_eq!(version(&mut client, "order-123"), 0);
    let (envelope, _) = read(&mut client, READ_STREAM, "key=order-123 from_version=1");
    assert_eq!(
        (&envelope["count"], &envelope["has_more"]),
        (&json!(0), &json!(false))
    );
    let no_snapshot = client.ok(READ_SNAPSHOT, "topic=t key=order-123");
    assert_eq!(no_snapshot.line, "OK snapshot=null");

    let fields = [
        ("topic", "t"),
        ("key", "order-123"),
        ("version", "1"),
        ("event_type", "Created"),
        ("schema_version", "2"),
        ("producerId", "p"),
        ("metadata", r#"{"by": "a b"}"#),
        ("message", r#"{"sum": 5}"#),
    ];
    let reply = client.call(APPEND_STREAM, request(&[], &fields)).unwrap();
    // FNV-1a of the key ends in 0xba.
    assert_eq!(reply, b"OK version=1 offset=0 partition=2");
    append(&mut client, "order-123", 2..=4);
    let (envelope, events) = read(&mut client, READ_STREAM, "key=order-123");
    assert_eq!(
        (&envelope["status"], &envelope["partition"]),
        (&json!("OK"), &json!(2))
    );
    let first = &events[0];
    assert_eq!((&*first.event_type, first.schema_version), ("Created", 2));
    assert_eq!(
        (&*first.metadata, first.aggregate_version),
        (fields[6].1, 1)
    );
    assert_eq!(
        (versions(&events[1..]), events[1].schema_version),
        (vec![2, 3, 4], 1)
    );
    assert_eq!(
        client.read_all("t", 2),
        events,
        "groups consume the same records"
    );

    let saved = client.ok(
        SAVE_SNAPSHOT,
        r#"topic=t key=order-123 version=3 message={"n":3}"#,
    );
    assert_eq!(saved.line, "OK version=3 partition=2");
    client.ok(
        SAVE_SNAPSHOT,
        "topic=t key=order-123 version=2 message=older",
    );
    let snapshot = json!({ "version": 3, "payload": r#"{"n":3}"# });
    let line = client.ok(READ_SNAPSHOT, "topic=t key=order-123").line;
    assert_eq!(line[12..].parse::<Value>().unwrap(), snapshot);
    let (envelope, events) = read(&mut client, READ_STREAM, "key=order-123 from_version=3");
    assert_eq!(
        (&envelope["snapshot"], versions(&events)),
        (&snapshot, vec![4])
    );
    let (envelope, events) = read(&mut client, READ_STREAM, "key=order-123 from_version=4");
    assert_eq!(
        (envelope.get("snapshot"), versions(&events)),
        (None, vec![4])
    );
    assert_eq!(client.offsets("t", 2), 0..4, "a snapshot takes no offset");

    let described = client.json(DESCRIBE_TOPIC, "topic=t").to_string();
    assert!(described.contains("forever"), "retention is not inherited");
    assert_eq!(broker.metric("millrace_stream_appends_total"), 4.0);
}

#[test]
fn pages_follow_on_by_count_and_by_size_and_history_ignores_the_snapshot() {
    let (_broker, mut client) = start(1, "compression=zstd");
    for from in (1..1200).step_by(200) {
        append(&mut client, "a", from..=from + 199);
        append(&mut client, "b", from / 200 + 1..=from / 200 + 1);
    }
    let all = Vec::from_iter(1..=1200);
    assert_eq!(versions(&read(&mut client, READ_STREAM, "key=a").1), all);
    for (limit, pages) in [
        ("max_events=500", 3),
        ("max_bytes=8388608", 5),
        ("max_bytes=9000", 0),
    ] {
        let (mut found, mut from, mut count) = (Vec::new(), Some(1), 0);
        while let Some(next) = from {
            let (page, events) = read(
                &mut client,
                READ_STREAM,
                &format!("key=a from_version={next} {limit}"),
            );
            found.extend(versions(&events));
            (from, count) = (page["next_version"].as_u64(), count + 1);
            assert_eq!(page["has_more"], from.is_some());
        }
        assert!(
            found == all && (count == pages || count > 5),
            "{limit}: {count} pages"
        );
    }

    client.ok(SAVE_SNAPSHOT, "topic=t key=a version=1100 message=s");
    let line = "key=a from_version=7 to_version=9 max_records=2 max_bytes=4096";
    let (page, events) = read(&mut client, READ_STREAM_HISTORY, line);
    assert_eq!(
        (versions(&events), page.get("snapshot")),
        (vec![7, 8], None)
    );
    let facts = ["next_version", "head_version", "has_more", "completeness"].map(|key| &page[key]);
    assert_eq!(json!(facts), json!([9, 1200, true, "complete"]));
    let (page, events) = read(&mut client, READ_STREAM_HISTORY, &line.replace("=7", "=9"));
    assert_eq!(
        (versions(&events), &page["has_more"]),
        (vec![9], &json!(false))
    );
    let (page, events) = read(
        &mut client,
        READ_STREAM,
        &format!("key=b from_version={}", u64::MAX),
    );
    assert_eq!((events.len(), &page["has_more"]), (0, &json!(false)));
}

#[test]
fn a_stream_larger_than_a_reply_needs_paging() {
    let broker = Setup::new()
        .shards(1)
        .set("broker.memory", "128MiB")
        .start();
    let mut client = broker.client();
    client.create_with("t", 1, "event_sourcing=true");
    let message = "x".repeat(3 << 20);
    for version in 1..=6 {
        client.ok(
            APPEND_STREAM,
            &format!("topic=t key=a version={version} message={message}"),
        );
    }
    (client.error(READ_STREAM, "topic=t key=a"))
        .assert_is(VALIDATION, "stream_requires_pagination");
    let (page, events) = read(&mut client, READ_STREAM, "key=a max_events=9");
    assert_eq!((events.len(), &page["next_version"]), (2, &json!(3)));
    assert_eq!(
        read(&mut client, READ_STREAM, "key=a max_bytes=1024")
            .1
            .len(),
        1
    );
}

#[test]
fn of_racing_appends_for_each_version_exactly_one_wins() {
    let (broker, mut client) = start(2, "");
    let race = |racer: usize| {
        let mut client = broker.client();
        let mut won = Vec::new();
        for version in 1..=25 {
            let line = format!("topic=t key=k version={version} message={racer}");
            match client.call(APPEND_STREAM, request_line(&line)) {
                Ok(_) => won.push((version, racer.to_string().into_bytes())),
                Err(error) => {
                    error.assert_is(CONFLICT, &format!("version_conflict expected={version}"))
                }
            }
        }
        won
    };
    let mut winners = std::thread::scope(|scope| {
        let racers = Vec::from_iter((0..6).map(|racer| scope.spawn(move || race(racer))));
        Vec::from_iter(racers.into_iter().flat_map(|racer| racer.join().unwrap()))
    });
    winners.sort();
    let stored = read(&mut client, READ_STREAM, "key=k").1.into_iter();
    assert_eq!(
        Vec::from_iter(stored.map(|event| (event.aggregate_version, event.value))),
        winners
    );
    assert_eq!(
        (
            winners.len(),
            broker.metric("millrace_stream_conflicts_total")
        ),
        (25, 125.0)
    );
}

#[test]
fn no_publish_of_either_protocol_creates_or_alters_a_version() {
    let (broker, mut client) = start(1, "");
    append(&mut client, "a", 1..=1);
    let forged = Record {
        aggregate_version: 2,
        ..Record::keyed("a", "forged")
    };
    let refused = client.try_publish(&Batch::new("t", 0, [Record::new("x"), forged]));
    refused
        .unwrap_err()
        .assert_is(VALIDATION, "invalid_aggregate_version");
    let mut builder = BatchBuilder::new();
    let header = (&b"millrace.v2.aggregate_version"[..], Some(&b"2"[..]));
    builder.push(1, Some(b"a"), Some(b"forged"), &[header]);
    let packed = builder.finish_compressed(millrace_model::compression::Codec::Gzip);
    assert_eq!(broker.kafka().try_produce("t", 0, &packed).error_code, 87);

    assert_eq!(
        client.publish(&Batch::new("t", 0, [Record::keyed("a", "plain")])),
        1
    );
    assert_eq!(version(&mut client, "a"), 1);
    append(&mut client, "a", 2..=2);
    assert_eq!(versions(&read(&mut client, READ_STREAM, "key=a").1), [1, 2]);
}

#[test]
fn bad_requests_get_typed_errors_and_change_nothing() {
    let (_broker, mut client) = start(1, "");
    client.create("plain", 1);
    append(&mut client, "a", 1..=2);
    #[rustfmt::skip]
    let cases = [
        (APPEND_STREAM, "topic=t key=a version=2 message=m", CONFLICT, "version_conflict current=2 expected=2"),
        (APPEND_STREAM, "topic=t key=a version=4 message=m", CONFLICT, "version_conflict current=2 expected=4"),
        (APPEND_STREAM, "topic=t key=new version=18446744073709551615 message=m", CONFLICT, "version_conflict current=0"),
        (APPEND_STREAM, "topic=t key=a version=0 message=m", VALIDATION, "invalid_version"),
        (APPEND_STREAM, "topic=t key=a version=3", VALIDATION, "missing_message"),
        (APPEND_STREAM, "topic=t version=3 message=m", VALIDATION, "missing_key"),
        (APPEND_STREAM, "topic=t key=a version=3 message=m schema_version=x", VALIDATION, "invalid_schema_version"),
        (APPEND_STREAM, "topic=plain key=a version=1 message=m", VALIDATION, "event_sourcing_not_enabled topic=plain"),
        (STREAM_VERSION, "topic=none key=a", NOT_FOUND, "topic_not_found topic=none"),
        (SAVE_SNAPSHOT, "topic=t key=a version=3 message=m", CONFLICT, "snapshot_version_exceeds_stream version=3 current=2"),
        (READ_STREAM, "topic=t key=a from_version=0", VALIDATION, "invalid_from_version"),
        (READ_STREAM, "topic=t key=a max_events=4097", VALIDATION, "invalid_max_events"),
        (READ_STREAM, "topic=t key=a max_bytes=1023", VALIDATION, "invalid_max_bytes"),
        (READ_STREAM_HISTORY, "topic=t key=a from_version=2 to_version=1", VALIDATION, "invalid_to_version"),
        (CREATE, "topic=t partitions=2", VALIDATION, "create_topic_failed"),
        (CREATE, "topic=t event_sourcing=false", VALIDATION, "create_topic_failed"),
        (CREATE, "topic=plain event_sourcing=true", VALIDATION, "create_topic_failed"),
        (CREATE, "topic=t cleanup_policy=compact", VALIDATION, "invalid_topic_policy"),
        (CREATE, "topic=new event_sourcing=true aggregate_replay=true", VALIDATION, "invalid_topic_policy"),
    ];
    for (command, line, class, expected) in cases {
        client.error(command, line).assert_is(class, expected);
    }
    assert_eq!(
        (version(&mut client, "a"), client.offsets("t", 0)),
        (2, 0..2)
    );
    assert_eq!(
        &client.ok(READ_SNAPSHOT, "topic=t key=a")["snapshot"],
        "null"
    );
}
