//! Polls that are wide or many, and records that are far larger than their batches.

use std::time::{Duration, Instant};

use kafka_protocol::messages::{FetchRequest, FetchResponse};
use millrace_model::batch::BatchBuilder;
use millrace_model::compression::Codec;

use crate::support::kafka::{self, batch, values};
use crate::support::{Broker, Setup, eventually, noise, offsets_of};

const PARTITIONS: i32 = 2000;

fn start(memory: &str) -> Broker {
    let broker = Setup::new().shards(1).set("broker.memory", memory).start();
    broker.kafka().create("t", PARTITIONS, &[]);
    broker
}

/// Waits longer than any test, on `count` partitions from `first` on and around the end.
fn waiting(first: i32, count: i32) -> FetchRequest {
    let from = Vec::from_iter((first..first + count).map(|number| (number % PARTITIONS, 0)));
    kafka::fetch("t", &from)
        .with_min_bytes(1)
        .with_max_wait_ms(i32::MAX)
}

fn until_polls(broker: &Broker, count: usize) {
    eventually("long polls", || {
        broker.metric("millrace_long_polls") == count as f64
    });
}

/// The partitions that have records, once it is checked that all have an answer, in order.
#[track_caller]
fn with_records(request: &FetchRequest, response: &FetchResponse) -> Vec<i32> {
    let (asked, parts) = (
        &request.topics[0].partitions,
        &response.responses[0].partitions,
    );
    let answers = parts
        .iter()
        .map(|part| (part.partition_index, part.error_code));
    assert!(answers.eq(asked.iter().map(|part| (part.partition, 0))));
    let filled = parts.iter().filter(|part| !values(part).is_empty());
    filled.map(|part| part.partition_index).collect()
}

#[test]
fn wide_polls_wait_their_time_in_a_few_bytes_for_each_partition() {
    let broker = start("256MiB");
    let (request, began) = (
        waiting(0, PARTITIONS).with_max_wait_ms(1500),
        Instant::now(),
    );
    assert!(with_records(&request, &broker.kafka().call(12, &request)).is_empty());
    assert!(began.elapsed() >= Duration::from_millis(1500));

    let polls = Vec::from_iter((0..20).map(|first| {
        let (mut client, request) = (broker.kafka(), waiting(first, PARTITIONS));
        (client.send(12, &request), client, request)
    }));
    until_polls(&broker, polls.len());
    let bytes = broker.metric("millrace_wait_bytes");
    assert!(
        bytes > 0.0 && bytes < f64::from(20 * PARTITIONS * 5),
        "{bytes}"
    );
    broker.kafka().produce("t", 7, &batch(&["woken"]));
    for (sent, mut client, request) in polls {
        assert_eq!(with_records(&request, &client.receive(sent)), [7]);
    }
    eventually("free memory", || {
        broker.metric("millrace_wait_bytes") == 0.0
    });
}

#[test]
fn the_oldest_wide_poll_makes_room_and_a_narrow_one_goes_on_waiting() {
    let broker = start("64MiB");
    let (mut narrow, request) = (broker.kafka(), waiting(0, 2));
    let sent = narrow.send(12, &request);
    until_polls(&broker, 1);
    // Limits that differ from each partition to the next take the most room.
    let mut polls = Vec::from_iter((0..24).map(|first| {
        let (mut client, mut request) = (broker.kafka(), waiting(first, 20_000));
        for (at, partition) in (0..).zip(&mut request.topics[0].partitions) {
            partition.partition_max_bytes = i32::MAX - at % 2;
        }
        let sent = client.send(12, &request);
        if first == 0 {
            until_polls(&broker, 2);
        }
        (sent, client, request)
    }));
    let (first, mut oldest, wide) = polls.remove(0);
    assert!(with_records(&wide, &oldest.receive(first)).is_empty());
    broker.kafka().produce("t", 1, &batch(&["woken"]));
    assert_eq!(with_records(&request, &narrow.receive(sent)), [1]);
}

#[test]
fn one_record_answers_a_whole_crowd_and_no_other_poll() {
    let broker = start("256MiB");
    let polls = Vec::from_iter((0..300).map(|at| {
        let (mut client, request) = (broker.kafka(), waiting(0, 1 + at % 20));
        (client.send(12, &request), client, request)
    }));
    let mut other = broker.kafka();
    let _ = other.send(12, &waiting(1, 30));
    until_polls(&broker, polls.len() + 1);
    broker.kafka().produce("t", 0, &batch(&["woken"]));
    for (sent, mut client, request) in polls {
        assert_eq!(with_records(&request, &client.receive(sent)), [0]);
    }
    until_polls(&broker, 1);
}

#[test]
fn consume_delivers_records_that_expand_far_past_what_it_reserved() {
    let broker = Setup::new().start();
    let (mut producer, mut client) = (broker.kafka(), broker.client());
    producer.create("t", 1, &[]);
    let (mut records, large) = (BatchBuilder::new(), vec![b'x'; 3 << 20]);
    records.push(1000, Some(b"k"), Some(&large), &[]);
    let headers = vec![(&b""[..], None); 100_000];
    records.push(1000, None, Some(b"last"), &headers);
    producer.produce("t", 0, &records.finish_compressed(Codec::Zstd));

    let first = client.consume("topic=t partition=0 offset=0");
    assert!(offsets_of(&first) == [0] && first[0].value == large);
    assert_eq!(
        client.consume("topic=t partition=0 offset=1")[0].value,
        b"last"
    );
}

#[test]
fn entries_of_many_pieces_come_whole_from_disk() {
    let broker = Setup::new().shards(1).set("broker.memory", "64MiB").start();
    let mut client = broker.kafka();
    client.create("t", 1, &[]);
    let sizes = [(256 << 10) - 4200, 256 << 10, 10, (512 << 10) + 1, 3 << 20];
    let sent = Vec::from_iter((0..).zip(sizes).map(|(seed, bytes)| noise(seed, bytes)));
    for value in &sent {
        client.produce("t", 0, &batch(&[value]));
    }
    let broker = broker.stop().start();
    let mut client = broker.client();
    for (offset, value) in sent.iter().enumerate() {
        let read = client.consume(&format!("topic=t partition=0 offset={offset} batch=1"));
        assert!(read[0].value == *value, "offset {offset}");
    }
}
