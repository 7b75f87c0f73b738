//! Offsets that hold no record: every client gets past them, reaches the end and rests.

use std::time::Duration;

use millrace_model::batch::BatchBuilder;
use millrace_model::timer::DELAY_HEADER;

use super::driver::{Driver, Library};
use crate::compaction::{EAGER, keyed, try_stored};
use crate::support::kafka::Kafka;
use crate::support::{Broker, Setup, eventually};
use crate::transactions::Producer;

const PARTITIONS: i32 = 5;
const VALUE: Option<&[u8]> = Some(b"v");
/// A client that never waits makes thousands in this time.
const IDLE: Duration = Duration::from_millis(1500);
const IDLE_FETCHES_MAX: f64 = 100.0;

fn delay(kafka: &mut Kafka, topic: &str, partition: i32) {
    let mut batch = BatchBuilder::new();
    let header = (DELAY_HEADER.as_bytes(), Some(&b"86400000"[..]));
    batch.push(1000, Some(b"later"), VALUE, &[header]);
    kafka.produce(topic, partition, &batch.finish());
}

/// Fills the compacted `t` and the plain `u`. Returns each one's partitions and offsets of records.
fn fill(kafka: &mut Kafka) -> [(&'static str, Vec<(i32, i64)>); 2] {
    let expiring = [("delete.retention.ms", "0")];
    kafka.create("t", PARTITIONS, &[&EAGER[..], &expiring].concat());
    let mut producer = Producer::init(kafka, "x");
    producer.write(kafka, 0, "a:committed");
    assert_eq!(producer.end(kafka, true), 0);
    // A tombstone ends the partition, a batch, and all that a partition ever had.
    for batch in [("a", VALUE), ("b", VALUE), ("c", VALUE), ("c", None)] {
        kafka.produce("t", 1, &keyed(&[batch]));
    }
    kafka.produce("t", 2, &keyed(&[("a", VALUE), ("b", VALUE), ("c", None)]));
    kafka.produce("t", 3, &keyed(&[("a", VALUE), ("a", None)]));
    producer.write(kafka, 4, "a:aborted");
    assert_eq!(producer.end(kafka, false), 0);

    kafka.create("u", PARTITIONS, &[("delayed_delivery", "true")]);
    for partition in 0..2 {
        (0..2).for_each(|_| _ = kafka.produce("u", partition, &keyed(&[("a", VALUE)])));
        (0..3).for_each(|_| delay(kafka, "u", partition));
    }
    kafka.produce("u", 1, &keyed(&[("a", VALUE)]));
    delay(kafka, "u", 2);

    let compacted = vec![(0, 0), (1, 0), (1, 1), (2, 0), (2, 1)];
    eventually("compaction", || {
        let of = |at| (try_stored(kafka, "t", at).unwrap().into_iter()).map(move |it| (at, it));
        (0..PARTITIONS).flat_map(of).eq(compacted.clone())
    });
    let plain = vec![(0, 0), (0, 1), (1, 0), (1, 1), (1, 5)];
    [("t", compacted), ("u", plain)]
}

fn read_by(consumer: &mut Driver) -> Vec<(i32, i64)> {
    let place = |line: &String| {
        let mut fields = line.split('\t').map(str::parse::<i64>);
        let mut next = || fields.next().unwrap().unwrap();
        (next() as i32, next())
    };
    let mut places = Vec::from_iter(consumer.said("record").iter().map(place));
    places.sort_unstable();
    places
}

fn fetches(broker: &Broker) -> f64 {
    broker.metric("millrace_kafka_requests_total{api=\"Fetch\"}")
}

pub fn pass_gaps_and_rest(library: &Library) {
    let broker = Setup::new().shards(1).start();
    let (kafka, bootstrap) = (&mut broker.kafka(), broker.listener("kafka").unwrap());
    let start = |(topic, mut expected): (&'static str, Vec<(i32, i64)>)| {
        // As with Kafka, it takes a transaction's marker for a record.
        expected.extend((library.name == "kafka-go" && topic == "t").then_some((0, 1)));
        expected.sort_unstable();
        let arguments = ["consume", &bootstrap.to_string(), topic, topic];
        (topic, library.start(&arguments, &[]), expected)
    };
    let mut readers = fill(kafka).map(start);
    for (topic, consumer, expected) in &mut readers {
        eventually("the records", || read_by(consumer).len() >= expected.len());
        assert_eq!(read_by(consumer), *expected, "of {topic}");
    }
    // The broker lets a fetch wait only at the end of each of its partitions.
    let before = fetches(&broker);
    std::thread::sleep(IDLE);
    let idle_fetches = fetches(&broker) - before;
    assert!(
        before > 0.0 && idle_fetches < IDLE_FETCHES_MAX,
        "{idle_fetches} fetches"
    );

    for (topic, consumer, expected) in &mut readers {
        let last = keyed(&[("last", VALUE)]);
        expected.extend((0..PARTITIONS).map(|at| (at, kafka.produce(topic, at, &last))));
        expected.sort_unstable();
        eventually("the records", || read_by(consumer).len() >= expected.len());
        assert_eq!(read_by(consumer), *expected, "of {topic}");
    }
}

#[test]
fn kafkajs_reads_what_was_committed_after_aborts_that_overlap_or_were_compacted() {
    let Some(library) = Library::install("kafkajs") else {
        return;
    };
    let broker = Setup::new().shards(1).start();
    let (kafka, bootstrap) = (&mut broker.kafka(), broker.listener("kafka").unwrap());
    kafka.create("t", 1, &EAGER);
    let (mut outer, mut inner) = (Producer::init(kafka, "x"), Producer::init(kafka, "y"));
    outer.write(kafka, 0, "a:aborted");
    inner.write(kafka, 0, "b:aborted");
    assert_eq!([inner.end(kafka, false), outer.end(kafka, false)], [0, 0]);
    inner.write(kafka, 0, "c:committed");
    assert_eq!(inner.end(kafka, true), 0);
    eventually("compaction", || try_stored(kafka, "t", 0) == Some(vec![4]));
    kafka.produce("t", 0, &keyed(&[("last", VALUE)]));
    let consumer = &mut library.start(&["consume", &bootstrap.to_string(), "t", "g"], &[]);
    eventually("the last record", || read_by(consumer).contains(&(0, 6)));
    assert_eq!(read_by(consumer), [(0, 4), (0, 6)]);
}
