//! Fetch, and the requests that find or move a partition's offsets.

use std::time::{Duration, Instant};

use kafka_protocol::messages::delete_records_request::{
    DeleteRecordsPartition, DeleteRecordsTopic,
};
use kafka_protocol::messages::fetch_response::PartitionData;
use kafka_protocol::messages::offset_for_leader_epoch_request::{
    OffsetForLeaderPartition, OffsetForLeaderTopic,
};
use kafka_protocol::messages::*;
use millrace_model::batch::{Batch as Stored, BatchBuilder};
use millrace_model::compression::Codec;
use millrace_model::timer::DELAY_HEADER;

use crate::compaction::{EAGER, keyed, try_stored};
use crate::support::kafka::{self, Kafka, batch, name, values};
use crate::support::{Broker, Setup, eventually, noise};

fn start() -> (Broker, Kafka) {
    let broker = Setup::new().start();
    let mut client = broker.kafka();
    client.create("t", 4, &[]);
    (broker, client)
}

/// Longer than any test waits.
fn waiting(from: &[(i32, i64)], min_bytes: i32) -> FetchRequest {
    kafka::fetch("t", from)
        .with_min_bytes(min_bytes)
        .with_max_wait_ms(i32::MAX)
}

fn partitions(mut response: FetchResponse) -> Vec<PartitionData> {
    response.responses.remove(0).partitions
}

fn sizes(response: FetchResponse) -> Vec<usize> {
    partitions(response)
        .into_iter()
        .map(|one| one.records.unwrap().len())
        .collect()
}

fn until_polls(broker: &Broker, count: u32) {
    eventually("long polls", || {
        broker.metric("millrace_long_polls") == f64::from(count)
    });
}

fn timed(timestamps: &[i64], codec: Codec) -> Vec<u8> {
    let mut builder = BatchBuilder::new();
    for &timestamp in timestamps {
        builder.push(timestamp, None, Some(b"v"), &[]);
    }
    builder.finish_compressed(codec)
}

/// The error code and the new start.
fn delete_before(client: &mut Kafka, version: i16, topic: &str, offset: i64) -> (i16, i64) {
    let topic = DeleteRecordsTopic::default()
        .with_name(name(topic))
        .with_partitions(vec![DeleteRecordsPartition::default().with_offset(offset)]);
    let response = client.call(
        version,
        &DeleteRecordsRequest::default().with_topics(vec![topic]),
    );
    let result = &response.topics[0].partitions[0];
    (result.error_code, result.low_watermark)
}

#[test]
fn versions_from_4_serve_data_at_once_and_records_are_never_null() {
    let (_broker, mut client) = start();
    client.produce("t", 0, &batch(&["a", "b", "c"]));
    let id = client.topic("t").topic_id;
    for version in 0..=16 {
        let mut request = waiting(&[(0, 1), (1, 0), (2, 1), (3, -1), (4, 0)], 1);
        request.topics[0].topic_id = id;
        let read = partitions(client.call(version, &request));
        let codes: Vec<_> = read.iter().map(|one| one.error_code).collect();
        assert!(read[1..].iter().all(|one| one.records == Some("".into())));
        if version < 4 {
            assert_eq!(codes, [35; 5]);
            continue;
        }
        assert_eq!(codes, [0, 0, 1, 1, 3]);
        request.topics[0].partitions.truncate(2);
        let read = partitions(client.call(version, &request));
        assert_eq!(
            values(&read[0]),
            ["a", "b", "c"],
            "the whole enclosing batch"
        );
        assert_eq!((read[0].high_watermark, read[0].last_stable_offset), (3, 3));
        assert_eq!(read[0].log_start_offset, if version >= 5 { 0 } else { -1 });
    }
}

#[test]
fn only_the_first_batch_of_a_reply_may_exceed_the_limits() {
    let (_broker, mut client) = start();
    let large = batch(&[noise(1, 10_000)]);
    for partition in [1, 1, 2, 3] {
        client.produce("t", partition, &large);
    }
    let (mut request, one) = (
        kafka::fetch("t", &[(0, 0), (1, 0), (2, 0), (3, 0)]),
        large.len(),
    );
    assert_eq!(sizes(client.call(12, &request)), [0, 2 * one, one, one]);
    for bytes_max in [0, 100, 15_000] {
        let limited = request.clone().with_max_bytes(bytes_max);
        assert_eq!(sizes(client.call(12, &limited)), [0, one, 0, 0]);
    }
    for partition in &mut request.topics[0].partitions {
        partition.partition_max_bytes = 100;
    }
    assert_eq!(sizes(client.call(12, &request)), [0, one, 0, 0]);

    let repeated = kafka::fetch("t", &[(1, 0); 20_000]);
    assert!(sizes(client.call(12, &repeated)).iter().sum::<usize>() <= 4 << 20);
}

#[test]
fn a_long_poll_ends_by_data_on_any_core_by_its_deadline_or_with_its_connection() {
    let (broker, mut client) = start();
    let mut producer = broker.kafka();
    let mut from = [(0, 0), (1, 0)];
    for partition in 0..2 {
        let sent = client.send(12, &waiting(&from, 1));
        until_polls(&broker, 2);
        producer.produce("t", partition as i32, &batch(&["woken"]));
        assert_eq!(
            values(&partitions(client.receive(sent))[partition]),
            ["woken"]
        );
        from[partition].1 = 1;
    }
    let began = Instant::now();
    assert_eq!(
        sizes(client.call(12, &waiting(&from, 1).with_max_wait_ms(200))),
        [0, 0]
    );
    assert!(began.elapsed() >= Duration::from_millis(200));
    assert_eq!(sizes(client.call(12, &waiting(&from, 0))), [0, 0]);

    for request in [waiting(&from, 1), waiting(&[(0, 0), (1, 0)], 10_000)] {
        let mut leaver = broker.kafka();
        let _ = leaver.send(12, &request);
        until_polls(&broker, 2);
        drop(leaver);
        until_polls(&broker, 0);
    }
    let sent = client.send(12, &waiting(&from, 1));
    until_polls(&broker, 2);
    producer.call(
        5,
        &DeleteTopicsRequest::default().with_topic_names(vec![name("t")]),
    );
    assert!(
        partitions(client.receive(sent))
            .iter()
            .any(|one| one.error_code == 3)
    );
}

#[test]
fn min_bytes_is_awaited_without_reading_again_at_each_append() {
    let (broker, mut client) = start();
    let (mut producer, sent) = (broker.kafka(), batch(&[noise(1, 1000)]));
    producer.produce("t", 0, &sent);
    let request = waiting(&[(0, 0), (1, 0)], 10 * sent.len() as i32);
    let fetch = client.send(12, &request);
    for n in 1..10 {
        until_polls(&broker, 2);
        producer.produce("t", n % 2, &sent);
    }
    assert_eq!(sizes(client.receive(fetch)), [5 * sent.len(); 2]);
    assert_eq!(
        broker.metric("millrace_read_bytes_total") as usize,
        11 * sent.len()
    );

    let short = waiting(&[(0, 0)], 1 << 20).with_max_wait_ms(50);
    assert_eq!(sizes(client.call(12, &short)), [5 * sent.len()]);
}

#[test]
fn a_topic_id_survives_a_restart_and_not_a_re_creation() {
    let (broker, mut client) = start();
    let id = client.topic("t").topic_id;
    let mut request = kafka::fetch("", &[(0, 0)]);
    request.topics[0].topic_id = id;
    let broker = broker.kill().start();
    let mut client = broker.kafka();
    assert_eq!(partitions(client.call(13, &request))[0].error_code, 0);
    client.call(
        5,
        &DeleteTopicsRequest::default().with_topic_names(vec![name("t")]),
    );
    client.create("t", 1, &[]);
    assert_ne!(client.topic("t").topic_id, id);
    assert_eq!(partitions(client.call(13, &request))[0].error_code, 100);
}

#[test]
fn a_leader_epoch_never_falls_and_never_ends_below_what_was_read() {
    let (broker, mut client) = start();
    client.produce("t", 0, &batch(&["a", "b"]));
    let read_in = kafka::records(&client.fetch("t", 0, 0))[0].partition_leader_epoch;
    assert_eq!(client.topic("t").partitions[0].leader_epoch, read_in);
    let broker = broker.kill().start();
    let mut client = broker.kafka();
    let current = client.topic("t").partitions[0].leader_epoch;
    assert!(current >= read_in && read_in >= 0);
    let mut ask = |version, believed, epoch| {
        let partition = OffsetForLeaderPartition::default()
            .with_current_leader_epoch(believed)
            .with_leader_epoch(epoch);
        let topic = OffsetForLeaderTopic::default()
            .with_topic(name("t"))
            .with_partitions(vec![partition]);
        let request = OffsetForLeaderEpochRequest::default().with_topics(vec![topic]);
        let end = client.call(version, &request).topics[0]
            .partitions
            .remove(0);
        (end.error_code, end.end_offset)
    };
    for version in 0..=4 {
        assert_eq!(ask(version, current, read_in), (0, 2));
    }
    assert_eq!(ask(4, -1, current + 1), (0, -1));
    assert_eq!(ask(4, current + 1, read_in), (75, -1));
    let mut ahead = kafka::fetch("t", &[(0, 0)]);
    ahead.topics[0].partitions[0].current_leader_epoch = current + 1;
    assert_eq!(partitions(client.call(12, &ahead))[0].error_code, 75);
}

#[test]
fn list_offsets_finds_the_record_itself_in_every_version() {
    let (broker, mut client) = start();
    client.produce("t", 0, &timed(&[100, 300, 200], Codec::None));
    client.produce("t", 0, &timed(&[400, 900, 900, 500], Codec::Gzip));
    client.produce("t", 0, &timed(&[600, 800, 700], Codec::None));
    let check = |client: &mut Kafka, expected: &[(i64, i64, i64)]| {
        for version in 1..=8 {
            for &(time, offset, timestamp) in expected {
                let response = client.call(version, &kafka::list_offsets("t", 0, time));
                let found = &response.topics[0].partitions[0];
                let found = (found.error_code, found.offset, found.timestamp);
                assert_eq!(found, (0, offset, timestamp), "time {time}");
            }
        }
    };
    let ends = [
        (-1, 10, -1),
        (-2, 0, -1),
        (-4, 0, -1),
        (-3, 4, 900),
        (901, -1, -1),
    ];
    check(&mut client, &ends);
    check(
        &mut client,
        &[(0, 0, 100), (150, 1, 300), (400, 3, 400), (550, 4, 900)],
    );
    let old = client.call(0, &kafka::list_offsets("t", 0, -1));
    assert_eq!(old.topics[0].partitions[0].old_style_offsets, [10]);
    assert_eq!(client.list_offset("t", 1, -3).offset, -1);
    assert_eq!(client.list_offset("t", 4, -1).error_code, 3);

    // Deleted records of a batch that is still stored are not found.
    assert_eq!(delete_before(&mut client, 2, "t", 6), (0, 6));
    let broker = broker.kill().start();
    check(
        &mut broker.kafka(),
        &[
            (-2, 6, -1),
            (0, 6, 500),
            (550, 7, 600),
            (-3, 8, 800),
            (850, -1, -1),
        ],
    );
}

#[test]
fn the_latest_offset_counts_only_records_that_can_be_read_and_survive_a_kill() {
    let (broker, mut client) = start();
    let mut producer = broker.kafka();
    let request = kafka::produce("t", 0, &batch(&[noise(1, 20_000)])).with_acks(0);
    let mut latest = 0;
    for _ in 0..100 {
        let _ = producer.send(10, &request);
        latest = client.list_offset("t", 0, -1).offset;
        if latest > 0 {
            assert_eq!(
                kafka::records(&client.fetch("t", 0, latest - 1))[0].offset,
                latest - 1
            );
        }
    }
    let broker = broker.kill().start();
    assert!(broker.kafka().list_offset("t", 0, -1).offset >= latest);
}

#[test]
fn delete_records_moves_the_start_and_the_size_for_both_protocols() {
    let (broker, mut client) = start();
    let sent = batch(&["a", "b"]);
    for _ in 0..4 {
        client.produce("t", 0, &sent);
    }
    for (version, offset, start, batches_left) in
        [(0, 3, 3, 3), (1, 1, 3, 3), (2, 6, 6, 1), (2, -1, 8, 0)]
    {
        assert_eq!(delete_before(&mut client, version, "t", offset), (0, start));
        assert_eq!(client.fetch("t", 0, start - 1).error_code, 1);
        assert_eq!(client.fetch("t", 0, start).log_start_offset, start);
        assert_eq!(broker.client().offsets("t", 0), start as u64..8);
        for version in 0..=4 {
            let dirs = client.call(
                version,
                &DescribeLogDirsRequest::default().with_topics(None),
            );
            let topics = dirs.results.iter().flat_map(|dir| &dir.topics);
            let sizes = topics
                .flat_map(|topic| &topic.partitions)
                .map(|one| one.partition_size);
            assert_eq!(
                (sizes.clone().count(), sizes.sum::<i64>()),
                (4, batches_left * sent.len() as i64)
            );
        }
    }
    assert_eq!(delete_before(&mut client, 2, "t", 9), (1, -1));
    assert_eq!(delete_before(&mut client, 2, "missing", 0), (3, -1));
    client.create("compacted", 1, &[("cleanup.policy", "compact")]);
    assert_eq!(delete_before(&mut client, 2, "compacted", 0), (44, -1));
}

#[test]
fn a_marker_for_a_gap_names_a_leader_epoch_only_at_the_end() {
    let broker = Setup::new().start();
    let mut client = broker.kafka();
    client.create("t", 1, &[("delayed_delivery", "true")]);
    let mut delayed = BatchBuilder::new();
    delayed.push(
        1,
        None,
        Some(b"v"),
        &[(DELAY_HEADER.as_bytes(), Some(b"86400000"))],
    );
    client.produce("t", 0, &delayed.finish());
    let mut first = kafka::fetch("t", &[(0, 0)]);
    first.topics[0].partitions[0].partition_max_bytes = 1;
    let epoch = |client: &mut Kafka| {
        let marker = kafka::records(&partitions(client.call(12, &first))[0]).remove(0);
        assert!(marker.control);
        marker.partition_leader_epoch
    };
    assert_eq!(
        epoch(&mut client),
        client.topic("t").partitions[0].leader_epoch
    );
    client.produce("t", 0, &batch(&["v"]));
    assert_eq!(epoch(&mut client), -1);
}

#[test]
fn offsets_that_compaction_emptied_up_to_the_end_come_as_a_marker() {
    let broker = Setup::new().shards(1).start();
    let mut client = broker.kafka();
    client.create(
        "t",
        1,
        &[&EAGER[..], &[("delete.retention.ms", "0")]].concat(),
    );
    for _ in 0..9 {
        client.produce("t", 0, &keyed(&[("k", Some(&noise(1, 256 << 10)))]));
    }
    client.produce("t", 0, &keyed(&[("k", None)]));
    eventually("compaction", || {
        try_stored(&mut client, "t", 0) == Some(vec![])
    });
    for (version, offset) in [(10, 1), (11, 9)] {
        let page = partitions(client.call(version, &waiting(&[(0, 2)], 1))).remove(0);
        let gap = Stored::parse_exact(page.records.as_ref().unwrap()).unwrap();
        assert_eq!((gap.base_offset(), gap.next_offset()), (2, 10));
        let records = kafka::records(&page).into_iter();
        assert!(
            records
                .map(|it| (it.offset, it.control))
                .eq([(offset, true)])
        );
    }
}
