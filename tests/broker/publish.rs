//! PUBLISH in both its forms, acknowledgement levels, size limits and idempotence.

use std::time::{SystemTime, UNIX_EPOCH};

use serde_json::json;

use crate::support::command::*;
use crate::support::payload::{class, request};
use crate::support::{Batch, Client, Record, Setup, eventually, noise, offsets_of};

fn end_reaches(client: &mut Client, topic: &str, end: u64) {
    eventually("the records to be readable", || {
        client.offsets(topic, 0).end == end
    });
}

#[test]
fn an_acknowledgement_echoes_the_producer_exactly() {
    let broker = Setup::new().start();
    let mut client = broker.client();
    client.create("t", 1);
    // Not a number that a float can hold.
    let epoch = 1_797_000_000_123_456_789_i64;
    let id = "p \"quoted\" \\ é";
    let ack = client.try_publish(&Batch::of("t", 0, ["a", "b", "c"]).numbered(id, epoch, 40));
    let expected = json!({"status": "OK", "last_offset": 2, "producer_epoch": epoch,
        "producer_id": id, "seq_start": 40, "seq_end": 42});
    assert_eq!(ack.unwrap(), expected);

    let ack = client.json(
        PUBLISH,
        &format!("topic=t producerId=p message=d seqNum=7 epoch={epoch}"),
    );
    let expected = json!({"status": "OK", "last_offset": 3, "producer_epoch": epoch,
        "producer_id": "p", "seq_start": 7, "seq_end": 7});
    assert_eq!(ack, expected);
}

#[test]
fn every_field_of_a_record_comes_back_also_from_disk() {
    let broker = Setup::new().start();
    let mut client = broker.client();
    client.create("t", 1);
    let full = Record {
        timestamp: 1_234_567,
        event_type: "created".into(),
        schema_version: 7,
        aggregate_version: 9,
        metadata: "{\"a\": \"b c\"}".into(),
        ..Record::keyed("key", b"\0\xff\n")
    };
    let with_id = Record {
        timestamp: 5,
        event_id: "e-1".into(),
        ..Record::new("x")
    };
    let from_go = Record {
        is_version_3: true,
        ..Record::new("")
    };
    let now_ms = || {
        SystemTime::now()
            .duration_since(UNIX_EPOCH)
            .unwrap()
            .as_millis() as i64
    };
    let before_ms = now_ms();
    client.publish(&Batch::new(
        "t",
        0,
        [full.clone(), with_id.clone(), from_go],
    ));
    let stamped = before_ms - 1000..now_ms() + 1000;

    let from_memory = client.read_all("t", 0);
    assert_eq!(
        from_memory[..2],
        [
            full,
            Record {
                offset: 1,
                ..with_id
            }
        ]
    );
    assert!(from_memory[2].value.is_empty() && stamped.contains(&from_memory[2].timestamp));
    assert_eq!(broker.stop().start().client().read_all("t", 0), from_memory);
}

#[test]
fn both_forms_take_every_acks_and_acks_0_never_gets_a_reply() {
    let broker = Setup::new().start();
    let mut client = broker.client();
    client.create("t", 1);
    for (round, acks) in (0..).zip(["", "1", "-1", "all"]) {
        client.send_batch(&Batch::of("t", 0, ["quiet"]).acks("0"));
        client.send(PUBLISH, "topic=t producerId=p message=quiet acks=0");
        assert_eq!(
            client.publish(&Batch::of("t", 0, ["batch"]).acks(acks)),
            4 * round + 2
        );
        let ack = client.json(
            PUBLISH,
            &format!("topic=t producerId=p message=single acks={acks}"),
        );
        assert_eq!(ack["last_offset"], 4 * round + 3);
    }
    client.send_batch(&Batch::of("absent", 0, ["x"]).acks("0"));
    client.send_batch(&Batch::of("t", 9, ["x"]).acks("0"));
    client.send_batch(&Batch::of("t", 0, [""; 0]).acks("0"));
    client.send_batch(&Batch::of("t", 0, ["x"]).idempotent("p", 1, 1).acks("0"));
    client.send(PUBLISH, "topic=t acks=0");
    client.assert_usable();
    assert_eq!(
        client.read_text("t", 0),
        ["quiet", "quiet", "batch", "single"].repeat(4)
    );
}

#[test]
fn acks_0_appends_finish_in_order_after_the_client_has_closed() {
    let broker = Setup::new().start();
    broker.client().create("t", 2);
    let values: Vec<_> = (0..300).map(|n| n.to_string()).collect();
    for partition in 0..2 {
        let mut client = broker.client();
        for value in &values {
            client.send_batch(&Batch::of("t", partition, [value]).acks("0"));
        }
    }
    let mut client = broker.client();
    for partition in 0..2 {
        eventually("every append", || client.offsets("t", partition).end == 300);
        assert_eq!(client.read_text("t", partition), values);
    }
}

#[test]
fn a_single_record_keeps_its_whitespace_and_goes_where_its_key_hashes() {
    let broker = Setup::new().start();
    let mut client = broker.client();
    client.create("t", 7);
    let fields = [
        ("topic", "t"),
        ("producerId", "p"),
        ("key", "order-123"),
        ("message", " a  b\n"),
        ("partition", "-1"),
    ];
    for count in [4, 5] {
        client
            .call(PUBLISH, request(&[], &fields[..count]))
            .unwrap();
    }
    let records = client.read_all("t", (0x1b96_f9c2_8b5d_5aba_u64 % 7) as i32);
    assert_eq!(offsets_of(&records), [0, 1]);
    assert_eq!(
        (&records[1].key[..], &records[1].value[..]),
        (&b"order-123"[..], &b" a  b\n"[..])
    );
}

#[test]
fn without_a_key_or_with_round_robin_records_reach_every_partition() {
    let broker = Setup::new().start();
    let mut client = broker.client();
    client.create("keyless", 3);
    client.ok(
        CREATE,
        "topic=rotating partitions=3 partitioner=round_robin",
    );
    for (topic, key) in [("keyless", ""), ("rotating", "key=same")] {
        for _ in 0..30 {
            client.json(
                PUBLISH,
                &format!("topic={topic} producerId=p message=m {key}"),
            );
        }
        assert!(
            (0..3).all(|partition| client.offsets(topic, partition).end >= 5),
            "{topic}"
        );
    }
}

#[test]
fn a_bad_publish_gets_its_error_and_leaves_no_gap() {
    let broker = Setup::new().start();
    let mut client = broker.client();
    client.create("t", 1);
    for (line, code) in [
        ("producerId=p message=m", "missing_topic"),
        ("topic=t message=m", "missing_producer_id"),
        ("topic=t producerId=p", "missing_message"),
        ("topic=t producerId=p message=m acks=2", "invalid_acks"),
        ("topic=t producerId=p message=m seqNum=x", "invalid_seq_num"),
        (
            "topic=t producerId=p message=m partition=x",
            "invalid_partition",
        ),
        (
            "topic=t producerId=p message=m seqNum=1 isIdempotent=true",
            "invalid_acks",
        ),
    ] {
        client
            .error(PUBLISH, line)
            .assert_is(class::VALIDATION, code);
    }
    let good = Batch::of("t", 0, ["a", "b"]);
    let bytes = good.encode();
    for damaged in [&bytes[..bytes.len() - 1], &[&bytes[..], &[0]].concat()] {
        let error = client.call(PUBLISH, damaged.to_vec()).unwrap_err();
        error.assert_is(class::VALIDATION, "batch_decode_failed");
    }
    assert_eq!(
        client
            .try_publish(&Batch::of("t", 0, [""; 0]))
            .unwrap_err()
            .class,
        class::VALIDATION
    );
    assert_eq!(
        client
            .try_publish(&good.clone().acks("2"))
            .unwrap_err()
            .class,
        class::VALIDATION
    );
    let forged = Record {
        transactional_id: "x".into(),
        ..Record::new("b")
    };
    let error = client
        .try_publish(&Batch::new("t", 0, [Record::new("a"), forged]))
        .unwrap_err();
    error.assert_is(class::AUTHORIZATION, "transaction_metadata_forbidden");
    assert_eq!(client.publish(&good), 1);
}

#[test]
fn a_record_of_exactly_the_limit_outlives_restarts_and_a_lowered_limit() {
    const LIMIT: usize = 4 << 20;
    let broker = Setup::new().start();
    let mut client = broker.client();
    client.create("t", 1);
    let error = client
        .try_publish(&Batch::of("t", 0, [noise(0, LIMIT + 1)]))
        .unwrap_err();
    error.assert_is(class::VALIDATION, "record_too_large");
    let values = [noise(1, LIMIT), b"after".to_vec()];
    for (offset, value) in (0..).zip(&values) {
        assert_eq!(client.publish(&Batch::of("t", 0, [value])), offset);
    }
    let check = |mut client: Client| {
        assert!(
            client
                .read_all("t", 0)
                .iter()
                .map(|record| &record.value)
                .eq(&values)
        );
    };
    check(client);
    let broker = broker.kill().start();
    check(broker.client());
    check(
        broker
            .stop()
            .set("broker.max_record_size", "1KiB")
            .start()
            .client(),
    );
}

#[test]
fn a_batch_of_the_most_records_is_stored_whole() {
    let broker = Setup::new().start();
    let mut client = broker.client();
    client.create("t", 1);
    let values: Vec<_> = (0..100_000).map(|n| n.to_string()).collect();
    assert_eq!(client.publish(&Batch::of("t", 0, &values)), 99_999);
    assert!(client.read_text("t", 0) == values);
}

#[test]
fn a_clean_stop_keeps_what_was_acknowledged_at_every_durability() {
    let levels = ["accepted", "persisted", "replicated"];
    let broker = Setup::new().start();
    let mut client = broker.client();
    for level in levels {
        client.create_with(level, 1, &format!("durability={level}"));
        client.publish(&Batch::of(level, 0, ["first"]));
        end_reaches(&mut client, level, 1);
        client.publish(&Batch::of(level, 0, ["second"]).acks("all"));
        assert_eq!(client.offsets(level, 0).end, 2, "acks=all means readable");
    }
    for level in levels {
        assert_eq!(client.publish(&Batch::of(level, 0, ["last"])), 2);
    }
    let broker = broker.stop().start();
    for level in levels {
        assert_eq!(
            broker.client().read_text(level, 0),
            ["first", "second", "last"]
        );
    }
}

fn numbered(epoch: i64, sequences: std::ops::RangeInclusive<u64>) -> Batch {
    let values = sequences
        .clone()
        .map(|sequence| format!("{epoch}.{sequence}"));
    Batch::of("t", 0, values).idempotent("p", epoch, *sequences.start())
}

#[test]
fn a_retried_batch_is_stored_once_and_gets_its_first_offset_across_restarts() {
    let mut broker = Setup::new().start();
    let mut client = broker.client();
    client.create("t", 1);
    client.publish(&Batch::of("t", 0, ["other"]));
    let batches: Vec<_> = (0..5).map(|n| numbered(1, 2 * n + 1..=2 * n + 2)).collect();
    for round in 0..4 {
        let offsets: Vec<_> = batches
            .iter()
            .map(|batch| broker.client().publish(batch))
            .collect();
        assert_eq!(offsets, [2, 4, 6, 8, 10], "round {round}");
        broker = match round {
            1 => broker.kill().start(),
            2 => broker.stop().shards(3).start(),
            _ => broker,
        };
    }
    assert_eq!(broker.client().offsets("t", 0), 0..11);
}

#[test]
fn gaps_and_old_epochs_are_refused_and_an_overlap_is_skipped() {
    let broker = Setup::new().start();
    let mut client = broker.client();
    client.create("t", 2);
    client.publish(&numbered(5, 1..=2));
    client
        .try_publish(&numbered(5, 4..=4))
        .unwrap_err()
        .assert_is(class::CONFLICT, "idempotency_gap");
    let mut inner_gap = numbered(5, 3..=5);
    inner_gap.records.remove(1);
    client
        .try_publish(&inner_gap)
        .unwrap_err()
        .assert_is(class::CONFLICT, "idempotency_gap");
    assert_eq!(client.publish(&numbered(5, 2..=3)), 2);

    assert!(
        !client
            .try_publish(&numbered(6, 2..=2))
            .unwrap_err()
            .is_retryable
    );
    assert_eq!(client.publish(&numbered(6, 1..=1)), 3);
    let stale = client.try_publish(&numbered(5, 4..=4)).unwrap_err();
    stale.assert_is(
        class::FENCING,
        "stale_producer_epoch producer=p current=6 got=5",
    );
    assert_eq!(client.read_text("t", 0), ["5.1", "5.2", "5.3", "6.1"]);
    assert_eq!(
        client.publish(&Batch {
            partition: 1,
            ..numbered(5, 1..=1)
        }),
        0,
        "state is per partition"
    );
}

#[test]
fn a_duplicate_sent_while_the_original_is_in_flight_is_stored_once() {
    let broker = Setup::new().start();
    let mut client = broker.client();
    client.create("t", 1);
    for sequence in (1..=50).flat_map(|sequence| [sequence; 2]) {
        client.send_batch(&numbered(1, sequence..=sequence));
    }
    for offset in (0..50).flat_map(|offset| [offset; 2]) {
        let ack: serde_json::Value =
            serde_json::from_slice(&client.receive().outcome().unwrap()).unwrap();
        assert_eq!(ack["last_offset"], offset);
    }
    assert_eq!(client.offsets("t", 0), 0..50);
}

#[test]
fn idempotence_applies_when_the_request_or_the_topic_asks_for_it() {
    let broker = Setup::new().start();
    let mut client = broker.client();
    client.create("plain", 1);
    client.ok(CREATE, "topic=strict partitions=1 idempotent=true");
    let mut twice = |batch: Batch| [client.publish(&batch), client.publish(&batch)];
    assert_eq!(
        twice(Batch::of("plain", 0, ["x"]).numbered("p", 1, 1).acks("all")),
        [0, 1]
    );
    assert_eq!(
        twice(
            Batch::of("strict", 0, ["x"])
                .numbered("p", 1, 1)
                .acks("all")
        ),
        [0, 0]
    );
    let anonymous = client.try_publish(&Batch::of("strict", 0, ["anonymous"]).acks("all"));
    (anonymous.unwrap_err()).assert_is(class::VALIDATION, "invalid_producer_id");
    assert_eq!(client.offsets("strict", 0), 0..1);
    let weak = client.try_publish(&Batch::of("strict", 0, ["x"]).numbered("p", 1, 2));
    weak.unwrap_err()
        .assert_is(class::VALIDATION, "invalid_acks");
    for _ in 0..2 {
        let line = "topic=plain producerId=q message=m seqNum=1 isIdempotent=true acks=all";
        assert_eq!(client.json(PUBLISH, line)["last_offset"], 2);
    }
}

#[test]
fn a_producer_whose_state_has_expired_is_accepted_at_any_sequence() {
    let broker = Setup::new().set("broker.producer_expiry", "1s").start();
    let mut client = broker.client();
    client.create("t", 1);
    client.publish(&numbered(1, 1..=1));
    eventually("the producer to expire", || {
        client.try_publish(&numbered(1, 50..=50)).is_ok()
    });
    assert_eq!(client.read_text("t", 0), ["1.1", "1.50"]);
}
