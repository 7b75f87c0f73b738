//! Timers through the headers of Kafka's records.

use millrace_model::batch::BatchBuilder;
use millrace_model::compression::Codec;
use millrace_model::timer::{DELAY_HEADER, DELAY_LEVEL_HEADER, DELIVER_AT_HEADER};

use super::*;
use crate::stock_clients::driver::Library;
use crate::support::{eventually, wait_for};

const INVALID_RECORD: i16 = 87;

fn delaying() -> TopicOptions {
    one_partition().set("delayed_delivery", "true")
}

/// An idempotent, compressed batch of values, each with one header.
fn batch(sequence: i32, records: &[(&str, &str, &str)]) -> Vec<u8> {
    let mut batch = BatchBuilder::new();
    batch.set_producer(7, 0, sequence);
    for (value, name, text) in records {
        batch.push(
            1,
            None,
            Some(value.as_bytes()),
            &[(name.as_bytes(), Some(text.as_bytes()))],
        );
    }
    batch.finish_compressed(Codec::Lz4)
}

fn places(client: &Client, count: usize) -> Vec<String> {
    let records = receive(client, count).into_iter();
    records
        .map(|(record, _)| format!("{}={}", record.offset, value(&record)))
        .collect()
}

#[test]
fn a_delayed_record_leaves_its_offset_empty_and_a_retry_schedules_nothing() {
    let (broker, client) = start(Setup::new(), delaying());
    let mixed = batch(
        0,
        &[
            ("far", DELAY_HEADER, "86400000"),
            ("plain", "other", "5000"),
            ("soon", DELAY_HEADER, "200"),
            ("past", DELIVER_AT_HEADER, "5"),
        ],
    );
    assert_eq!(broker.kafka().produce("t", 0, &mixed), 0);
    let broker = broker.kill().start();
    assert_eq!(broker.kafka().produce("t", 0, &mixed), 0);
    assert_eq!(places(&client, 3), ["1=plain", "3=past", "4=soon"]);

    let level = batch(4, &[("level", DELAY_LEVEL_HEADER, "18")]);
    for _ in 0..2 {
        assert_eq!(broker.kafka().produce("t", 0, &level), 5);
    }
    for bad in ["-1", "", "31622400001"] {
        let refused = batch(5, &[("a", DELAY_HEADER, "9"), ("b", DELAY_HEADER, bad)]);
        let response = broker.kafka().try_produce("t", 0, &refused);
        assert_eq!(response.error_code, INVALID_RECORD);
    }
    assert_eq!(broker.metric("millrace_timers_pending"), 2.0);
    assert_eq!(stored_count(&client), 6);
}

#[test]
fn without_the_setting_the_headers_mean_nothing() {
    let (broker, client) = start(Setup::new(), one_partition());
    let records = [("a", DELAY_HEADER, "86400000"), ("b", DELAY_HEADER, "soon")];
    broker.kafka().produce("t", 0, &batch(0, &records));
    assert_eq!(places(&client, 2), ["0=a", "1=b"]);
}

#[test]
fn a_transaction_takes_no_delayed_record() {
    let (broker, client) = start(Setup::new(), delaying());
    let mut producer = client
        .transactional_producer("x", Default::default())
        .unwrap();
    let mut transaction = producer.begin().unwrap();
    assert!(transaction.send("t", Record::new("a").delay(YEAR)).is_err());
    transaction
        .send("t", Record::new("b").header(DELAY_HEADER, "9000"))
        .unwrap();
    assert_eq!(
        transaction.flush().unwrap_err().code(),
        Some("invalid_delay")
    );
    assert_eq!(broker.metric("millrace_timers_pending"), 0.0);
}

#[test]
fn a_waiting_worker_passes_the_empty_offset_and_gets_the_timer_when_it_fires() {
    let (broker, client) = start(Setup::new(), delaying());
    let sent_ms = now_ms();
    broker
        .kafka()
        .produce("t", 0, &batch(0, &[("a", DELAY_HEADER, "300")]));
    let mut options = millrace_client::PopOptions::default();
    options.wait = Duration::from_secs(20);
    let message = wait_for("it to fire", || {
        client.pop("t", "g", &options).unwrap().pop()
    });
    assert_eq!(
        (message.record.offset, value(&message.record)),
        (1, "a".into())
    );
    assert!(now_ms() > sent_ms + 300);
}

/// Its consumer also has to get past a batch that is empty, and one with a gap.
fn delay_with(library: &Library) {
    let (broker, _client) = start(Setup::new(), delaying());
    let bootstrap = broker.listener("kafka").unwrap().to_string();
    let mut consumer = library.start(&["consume", &bootstrap, "t", "g"], &[]);
    let mut producer = library.start(&["produce", &bootstrap, "t"], &[]);
    producer.send(&format!("1\tk\tfar\t{DELAY_HEADER}=86400000"));
    eventually("it to be acknowledged", || producer.said("ack").len() == 1);
    producer.send("1\tk\tplain\t");
    eventually("the plain record", || consumer.said("record").len() == 1);
    let due_ms = now_ms() + 700;
    producer.send(&format!("1\tk\tat\t{DELIVER_AT_HEADER}={due_ms}"));
    producer.send(&format!("1\tk\tafter\t{DELAY_HEADER}=700"));
    producer.close();
    eventually("a delayed record", || consumer.said("record").len() > 1);
    assert!(now_ms() >= due_ms, "it came early");
    eventually("both", || consumer.said("record").len() == 3);
    let value = |line: &String| line.split('\t').nth(4).unwrap().to_owned();
    let values = Vec::from_iter(consumer.said("record").iter().map(value));
    assert_eq!(values, ["plain", "at", "after"]);
    assert_eq!(broker.metric("millrace_timers_pending"), 1.0);
}

macro_rules! with_each_client {
    ($($test:ident: $name:literal),*) => {$(
        #[test]
        fn $test() {
            Library::install($name).inspect(delay_with);
        }
    )*};
}

with_each_client!(
    librdkafka_delays_records_by_their_headers: "librdkafka",
    java_delays_records_by_their_headers: "java",
    franz_go_delays_records_by_their_headers: "franz-go",
    kafka_python_delays_records_by_their_headers: "kafka-python",
    kafkajs_delays_records_by_their_headers: "kafkajs"
);
