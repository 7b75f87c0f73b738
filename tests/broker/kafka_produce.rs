//! Produce: what is stored, what is refused, and idempotence.

use kafka_protocol::messages::describe_producers_request::TopicRequest;
use kafka_protocol::messages::{DescribeProducersRequest, InitProducerIdRequest, ProducerId};
use millrace_model::batch::{Batch as Stored, BatchBuilder};
use millrace_model::compression::Codec;

use crate::support::kafka::{self, Kafka, batch, builder, records, values};
use crate::support::{Batch, Broker, Record, Setup, assert_mentions, eventually, noise};

fn start() -> (Broker, Kafka) {
    let broker = Setup::new().start();
    let mut client = broker.kafka();
    client.create("t", 2, &[]);
    (broker, client)
}

fn numbered(id: i64, epoch: i16, sequence: i32, count: usize) -> Vec<u8> {
    let mut builder = builder(&vec!["v"; count]);
    builder.set_producer(id, epoch, sequence);
    builder.finish()
}

/// Overwrites bytes and renews the checksum.
fn edited(mut batch: Vec<u8>, at: usize, bytes: &[u8]) -> Vec<u8> {
    batch[at..at + bytes.len()].copy_from_slice(bytes);
    let checksum = crc32c::crc32c(&batch[21..]);
    batch[17..21].copy_from_slice(&checksum.to_be_bytes());
    batch
}

fn now_ms() -> i64 {
    std::time::UNIX_EPOCH.elapsed().unwrap().as_millis() as i64
}

#[test]
fn versions_from_3_store_a_batch_and_older_ones_are_refused_in_their_own_form() {
    let (broker, mut client) = start();
    for version in 0..=10 {
        let response = client.call(version, &kafka::produce("t", 1, &batch(&["a", "b"])));
        assert_eq!(response.responses[0].name.as_str(), "t");
        let result = &response.responses[0].partition_responses[0];
        let expected = match version {
            ..3 => (1, 35, -1),
            _ => (1, 0, 2 * (i64::from(version) - 3)),
        };
        assert_eq!(
            (result.index, result.error_code, result.base_offset),
            expected
        );
    }
    assert_eq!(broker.metric("millrace_kafka_refused_versions_total"), 3.0);
    broker.wait_for_log("refused a Kafka API version");
}

#[test]
fn each_partition_of_a_request_gets_its_own_result() {
    let (_broker, mut client) = start();
    for repeats in [1, 20, 1500] {
        let start = client.list_offset("t", 0, -1).offset;
        let mut request = kafka::produce("missing", 0, &batch(&["v"]));
        let mut topic = kafka::produce("t", 0, &batch(&["v"])).topic_data.remove(0);
        let one = topic.partition_data.remove(0);
        for _ in 0..repeats {
            topic
                .partition_data
                .extend([one.clone(), one.clone().with_index(2)]);
        }
        request.topic_data.push(topic);
        let topics = client.call(9, &request).responses;
        assert_eq!(topics[0].partition_responses[0].error_code, 3);
        assert_eq!(topics[1].partition_responses.len(), 2 * repeats);
        for (offset, pair) in (start..).zip(topics[1].partition_responses.chunks(2)) {
            assert_eq!(
                (pair[0].error_code, pair[0].base_offset, pair[1].error_code),
                (0, offset, 3)
            );
        }
    }
}

#[test]
fn a_batch_in_any_codec_is_served_as_it_was_sent_and_read_over_wire_v2() {
    let (broker, mut client) = start();
    for (offset, codec) in (0..).zip(Codec::ALL) {
        let (mut sent, value) = (BatchBuilder::new(), codec.name().repeat(100));
        sent.push(1, None, Some(value.as_bytes()), &[(b"null", None)]);
        let sent = sent.finish_compressed(codec);
        assert_eq!(client.produce("t", 0, &sent), offset);
        let served = client.fetch("t", 0, offset).records.unwrap();
        assert_eq!(Stored::parse_exact(&served).unwrap().codec(), codec);
        assert_eq!(served[16..], sent[16..]);
    }
    let expected = Codec::ALL.map(|codec| codec.name().repeat(100));
    assert_eq!(broker.client().read_text("t", 0), expected);

    let zstd = builder(&["v"]).finish_compressed(Codec::Zstd);
    let response = client.call(6, &kafka::produce("t", 1, &zstd));
    assert_eq!(response.responses[0].partition_responses[0].error_code, 76);
    let response = client.call(9, &kafka::fetch("t", &[(0, 0)]));
    assert_eq!(response.responses[0].partitions[0].error_code, 76);
}

#[test]
fn what_one_protocol_writes_the_other_reads() {
    let (broker, mut client) = start();
    let mut sent = BatchBuilder::new();
    sent.push(
        5000,
        Some(b"k"),
        Some(b"v"),
        &[(b"h", Some(b"1")), (b"empty", Some(b""))],
    );
    sent.push(4000, Some(b""), None, &[]);
    client.produce("t", 0, &sent.finish());
    let event = Record {
        timestamp: 6000,
        event_type: "created".into(),
        ..Record::keyed("wire", "w")
    };
    broker.client().publish(&Batch::new("t", 0, [event]));

    let broker = broker.kill().start();
    let read = records(&broker.kafka().fetch("t", 0, 0));
    let fields = read.iter().map(|one| {
        (
            one.offset,
            one.timestamp,
            one.key.clone(),
            one.value.clone(),
        )
    });
    let expected = [
        (0, 5000, Some("k".into()), Some("v".into())),
        (1, 4000, Some("".into()), None),
        (2, 6000, Some("wire".into()), Some("w".into())),
    ];
    assert_eq!(fields.collect::<Vec<_>>(), expected);
    assert_eq!(read[0].headers[&b"h"[..]], Some("1".into()));
    assert_eq!(read[0].headers[&b"empty"[..]], Some("".into()));
    assert_eq!(
        read[2].headers[&b"millrace.v2.event_type"[..]],
        Some("created".into())
    );

    let read = broker.client().read_all("t", 0);
    let fields: Vec<_> = read
        .iter()
        .map(|one| (one.timestamp, &one.key[..], &one.value[..]))
        .collect();
    assert_eq!(
        fields,
        [
            (5000, &b"k"[..], &b"v"[..]),
            (4000, b"", b""),
            (6000, b"wire", b"w")
        ]
    );
}

#[test]
fn the_broker_stamps_records_that_have_no_time_or_whose_topic_says_so() {
    let (broker, mut client) = start();
    client.create("stamped", 1, &[("message.timestamp.type", "LogAppendTime")]);
    let mut timeless = BatchBuilder::new();
    timeless.push(-1, None, Some(b"v"), &[]);
    let began_ms = now_ms();
    for (topic, sent) in [("t", timeless.finish()), ("stamped", batch(&["v"]))] {
        let stamp_ms = client.try_produce(topic, 0, &sent).log_append_time_ms;
        assert!((began_ms..=now_ms()).contains(&stamp_ms));
        assert_eq!(client.list_offset(topic, 0, 0).timestamp, stamp_ms);
        let served = client.fetch(topic, 0, 0).records.unwrap();
        assert_eq!(Stored::parse(&served).unwrap().verify_checksum(), Ok(()));
    }
    assert_eq!(
        client
            .try_produce("t", 0, &batch(&["v"]))
            .log_append_time_ms,
        -1
    );
    let dated = Record {
        timestamp: 5,
        ..Record::new("w")
    };
    broker.client().publish(&Batch::new("stamped", 0, [dated]));
    assert!(broker.client().read_all("stamped", 0)[1].timestamp >= began_ms);
}

#[test]
fn acks_0_gets_no_reply_and_an_error_closes_the_connection() {
    let (broker, mut client) = start();
    let _ = client.send(
        10,
        &kafka::produce("t", 0, &batch(&["silent"])).with_acks(0),
    );
    for (acks, code, offset) in [(1, 0, 1), (2, 21, -1)] {
        let response = client.call(10, &kafka::produce("t", 0, &batch(&["v"])).with_acks(acks));
        let result = &response.responses[0].partition_responses[0];
        assert_eq!((result.error_code, result.base_offset), (code, offset));
    }
    let _ = client.send(10, &kafka::produce("gone", 0, &batch(&["v"])).with_acks(0));
    client.assert_closed();
    broker.wait_for_log("topic gone does not exist");
}

#[test]
fn a_bad_batch_gets_kafkas_error_and_nothing_of_it_is_stored() {
    let (_broker, mut client) = start();
    let good = batch(&["a", "b"]);
    let mut flipped = good.clone();
    *flipped.last_mut().unwrap() ^= 1;
    let overcounted = edited(
        edited(good.clone(), 23, &[0x7f, 0, 0, 0]),
        57,
        &[0x7f, 0, 0, 1],
    );
    let bomb = builder(&vec![vec![0; 1 << 20]; 64]).finish_compressed(Codec::Zstd);
    let mut transactional = builder(&["v"]);
    transactional.set_producer(1, 0, 0);
    transactional.set_transactional();
    for (bad, code, reason) in [
        (flipped, 2, "checksum"),
        (good[..good.len() - 1].to_vec(), 2, "needs"),
        (Vec::new(), 2, "needs"),
        (edited(good.clone(), 22, &[1]), 2, "gzip"),
        (edited(good.clone(), 57, &[0, 0, 0, 1]), 87, "declares"),
        (overcounted, 87, "declares"),
        (edited(good.clone(), 16, &[1]), 87, "magic"),
        (edited(good.clone(), 22, &[0x20]), 87, "control"),
        (good.repeat(2), 87, "follow"),
        (transactional.finish(), 87, "transactions"),
        (numbered(1, 0, -1, 1), 87, "sequence"),
        (bomb, 10, ""),
        (batch(&[vec![0; (4 << 20) + 1]]), 10, "limit"),
        (batch(&[vec![0; 5 << 20]]), 10, "limit"),
        // More than a shard could ever admit.
        (batch(&[vec![0; 24 << 20]]), 10, ""),
    ] {
        let result = client.try_produce("t", 0, &bad);
        assert_eq!(
            (result.error_code, result.base_offset),
            (code, -1),
            "{result:?}"
        );
        assert_mentions(&result.error_message.unwrap_or_default(), &[reason]);
    }
    let largest = noise(1, 4 << 20);
    assert_eq!(client.produce("t", 0, &batch(&[&largest])), 0);
    assert!(records(&client.fetch("t", 0, 0))[0].value == Some(largest.into()));
}

#[test]
fn a_topics_rules_apply_to_kafka_clients() {
    let (_broker, mut client) = start();
    for (topic, config, code) in [
        ("compacted", ("cleanup.policy", "compact"), 87),
        ("closed", ("auth_policy", "deny_write"), 29),
        ("idempotent", ("idempotent", "true"), 87),
        ("small", ("max.message.bytes", "68"), 10),
        ("exact", ("max.message.bytes", "69"), 0),
        ("secret", ("auth_policy", "deny_read"), 0),
    ] {
        client.create(topic, 1, &[config]);
        assert_eq!(
            client.try_produce(topic, 0, &batch(&["v"])).error_code,
            code,
            "{topic}"
        );
    }
    assert_eq!(client.produce("idempotent", 0, &numbered(1, 0, 0, 1)), 0);
    assert_eq!(client.fetch("secret", 0, 0).error_code, 29);

    client.create("packed", 1, &[("compression", "zstd")]);
    let value = "v".repeat(10_000);
    client.produce("packed", 0, &batch(&[&value]));
    assert_eq!(values(&client.fetch("packed", 0, 0)), [value]);
}

#[test]
fn producer_ids_are_never_repeated_and_an_epoch_bump_fences_the_old_one() {
    let (broker, mut client) = start();
    let init = InitProducerIdRequest::default().with_transactional_id(None);
    let mut ids: Vec<_> = (0..=4)
        .map(|version| client.call(version, &init).producer_id.0)
        .collect();
    let broker = broker.kill().start();
    let mut client = broker.kafka();
    let id = client.call(4, &init).producer_id.0;
    ids.push(id);
    ids.sort();
    assert!(ids[0] >= 0 && ids.is_sorted_by(|one, next| one < next));

    client.produce("t", 0, &numbered(id, 0, 0, 3));
    let bump = init.with_producer_id(ProducerId(id));
    let bumped = client.call(3, &bump.clone().with_producer_epoch(0));
    assert_eq!((bumped.producer_id.0, bumped.producer_epoch), (id, 1));
    assert_eq!(
        client
            .try_produce("t", 0, &numbered(id, 1, 3, 1))
            .error_code,
        45
    );
    assert_eq!(client.produce("t", 0, &numbered(id, 1, 0, 2)), 3);
    assert_eq!(
        client
            .try_produce("t", 0, &numbered(id, 0, 3, 1))
            .error_code,
        47
    );
    let exhausted = client.call(4, &bump.with_producer_epoch(i16::MAX));
    assert_eq!(
        (exhausted.producer_id == id, exhausted.producer_epoch),
        (false, 0)
    );

    let topic = TopicRequest::default()
        .with_name(kafka::name("t"))
        .with_partition_indexes(vec![0, 1, 2]);
    let described = client.call(
        0,
        &DescribeProducersRequest::default().with_topics(vec![topic]),
    );
    let [used, unused, missing] = &described.topics[0].partitions[..] else {
        panic!()
    };
    let producer = &used.active_producers[0];
    assert_eq!(
        (
            producer.producer_id.0,
            producer.producer_epoch,
            producer.last_sequence
        ),
        (id, 1, 1)
    );
    assert_eq!(
        (
            unused.error_code,
            unused.active_producers.len(),
            missing.error_code
        ),
        (0, 0, 3)
    );
}

#[test]
fn five_batches_retried_after_a_kill_get_their_first_offsets() {
    let (broker, mut client) = start();
    for n in 0..5 {
        assert_eq!(
            client.produce("t", 0, &numbered(7, 0, 2 * n, 2)),
            3 * i64::from(n)
        );
        client.produce("t", 0, &batch(&["between"]));
    }
    let broker = broker.kill().start();
    let mut client = broker.kafka();
    let send = |n| client.send(10, &kafka::produce("t", 0, &numbered(7, 0, 2 * n, 2)));
    let retries: Vec<_> = (0..6).map(send).collect();
    for (n, sent) in (0..).zip(retries) {
        let result = &client.receive(sent).responses[0].partition_responses[0];
        assert_eq!((result.error_code, result.base_offset), (0, 3 * n));
    }
    assert_eq!(
        client
            .try_produce("t", 0, &numbered(7, 0, 13, 1))
            .error_code,
        45
    );
    assert_eq!(client.list_offset("t", 0, -1).offset, 17);
}

#[test]
fn a_sequence_wraps_to_zero_between_batches_and_inside_one() {
    // Only a producer that was forgotten can begin near the wrap.
    let broker = Setup::new().set("broker.producer_expiry", "1s").start();
    let mut client = broker.kafka();
    client.create("t", 2, &[]);
    (0..2).for_each(|partition| _ = client.produce("t", partition, &numbered(7, 0, 0, 1)));
    eventually("expiry", || broker.metric("millrace_producers") == 0.0);
    let broker = broker.stop().unset("broker.producer_expiry").start();
    let mut client = broker.kafka();
    for (partition, first, next) in [(0, i32::MAX - 2, 0), (1, i32::MAX - 1, 1)] {
        for _ in 0..2 {
            assert_eq!(client.produce("t", partition, &numbered(7, 0, first, 3)), 1);
            assert_eq!(client.produce("t", partition, &numbered(7, 0, next, 1)), 4);
        }
        assert_eq!(client.list_offset("t", partition, -1).offset, 5);
    }
}

#[test]
fn a_producer_whose_state_expired_carries_on() {
    let broker = Setup::new().set("broker.producer_expiry", "1s").start();
    let mut client = broker.kafka();
    client.create("t", 1, &[]);
    client.produce("t", 0, &numbered(7, 0, 0, 5));
    eventually("expiry", || broker.metric("millrace_producers") == 0.0);
    assert_eq!(client.produce("t", 0, &numbered(7, 0, 5, 1)), 5);
}
