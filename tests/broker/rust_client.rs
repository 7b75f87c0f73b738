//! The Rust client against the real broker.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use futures_lite::future::{block_on, poll_once};
use millrace_client::blocking::Client;
use millrace_client::{
    Acks, Codec, Config, ConsumedRecord, ConsumerConfig, Error, Outcome, ProducerConfig, Record,
    Start, TopicOptions,
};
use rustix::process::Signal;

use crate::support::{Broker, PATIENCE, Setup, eventually, noise};

#[expect(dead_code, reason = "its `main` is for people")]
#[path = "../../client/examples/orders.rs"]
mod orders_example;

fn config(broker: &Broker) -> Config {
    let mut config = Config::new([broker.address()]);
    (config.connect_timeout, config.request_timeout) = (PATIENCE, PATIENCE);
    config.backoff_max = Duration::from_millis(100);
    config
}

/// A broker with the topic `t`, and a client of it.
fn start(partitions: u32) -> (Broker, Client) {
    let broker = Setup::new().start();
    let client = Client::connect(config(&broker)).unwrap();
    client
        .create_topic("t", TopicOptions::new().partitions(partitions))
        .unwrap();
    (broker, client)
}

fn stored_count(client: &Client) -> usize {
    client
        .list_offsets("t")
        .unwrap()
        .iter()
        .map(|range| range.end as usize)
        .sum()
}

fn read(client: &Client, count: usize) -> Vec<ConsumedRecord> {
    let mut consumer = client.consumer(ConsumerConfig::default());
    consumer.assign_topic("t", Start::Earliest).unwrap();
    let (mut records, began) = (Vec::new(), Instant::now());
    while records.len() < count {
        assert!(began.elapsed() < PATIENCE, "{} of {count}", records.len());
        records.extend(consumer.fetch().unwrap());
    }
    records
}

fn values(records: &[ConsumedRecord]) -> Vec<&str> {
    let values = records
        .iter()
        .map(|record| record.value.as_deref().unwrap());
    values.map(|value| str::from_utf8(value).unwrap()).collect()
}

fn write(client: &Client, values: &[&str]) {
    let producer = client.producer(ProducerConfig::default()).unwrap();
    for value in values {
        producer.send("t", Record::new(value)).unwrap();
    }
    producer.flush().unwrap();
}

#[tokio::test]
async fn the_example_runs_on_tokio() {
    let broker = Setup::new().start();
    let server = broker.address().to_string();
    assert_eq!(
        orders_example::run(&server).await.unwrap(),
        ["0 placed", "1 paid", "2 shipped"]
    );
    assert_eq!(orders_example::run(&server).await.unwrap()[0], "3 placed");
}

#[test]
fn every_part_of_a_record_survives_under_every_codec() {
    let (broker, _) = start(1);
    let value = [noise(1, 9000), vec![0; 300_000]].concat();
    for (codec, round) in Codec::ALL.into_iter().zip(0..) {
        let mut config = config(&broker);
        config.compression = codec;
        let client = Client::connect(config).unwrap();
        let producer = client.producer(ProducerConfig::default()).unwrap();
        let full = Record::new(&value)
            .key(b"\xff")
            .header("h", "1")
            .null_header("h")
            .timestamp(42);
        producer.send("t", full).unwrap();
        let receipt = producer
            .send("t", Record::null().key(""))
            .unwrap()
            .wait()
            .unwrap();
        assert_eq!(receipt.offset, Some(2 * round + 1));

        let records = read(&client, 2 * round as usize + 2);
        let [.., full, null] = &records[..] else {
            panic!()
        };
        assert!(full.value.as_deref() == Some(&value), "{codec}");
        assert_eq!(
            (full.key.as_deref(), full.timestamp),
            (Some(&b"\xff"[..]), 42)
        );
        assert_eq!(
            full.headers,
            [("h".into(), Some("1".into())), ("h".into(), None)]
        );
        assert_eq!((&null.key, &null.value), (&Some("".into()), &None));
    }
}

#[test]
fn keys_go_where_the_server_hashes_them_and_keyless_records_take_turns() {
    let (_broker, client) = start(16);
    let producer = client.producer(ProducerConfig::default()).unwrap();
    let place = |record| {
        producer
            .send("t", record)
            .unwrap()
            .wait()
            .unwrap()
            .partition
    };
    assert_eq!(place(Record::new("v").key("order-123")), 0xa);
    let mut turns: Vec<_> = (0..16).map(|_| place(Record::new("v"))).collect();
    turns.sort();
    assert!(turns.into_iter().eq(0..16));

    client
        .alter_topic("t", TopicOptions::new().partitions(17))
        .unwrap();
    assert_eq!(place(Record::new("v").partition(16)), 16);
    let error = producer
        .send("t", Record::new("v").partition(17))
        .unwrap_err();
    assert_eq!(error.cause.code(), Some("partition_not_found"));
}

#[test]
fn an_idempotent_producer_rides_out_kills_with_no_loss_or_duplicate() {
    let (mut broker, client) = start(4);
    let mut config = ProducerConfig::default();
    (config.batch_bytes_max, config.buffer_bytes_max) = (2048, 64 * 1024);
    let producer = client.producer(config).unwrap();
    let stop = std::sync::Arc::new(AtomicBool::new(false));
    let sending = std::thread::spawn({
        let stop = stop.clone();
        move || {
            let numbers = (0u32..).take_while(|_| !stop.load(Ordering::Relaxed));
            let send = |n: u32| producer.send("t", Record::new(&n.to_string()).partition(n % 4));
            numbers.map(|n| send(n).unwrap()).collect::<Vec<_>>()
        }
    });
    for _ in 0..5 {
        let before = stored_count(&client);
        eventually("more records", || stored_count(&client) > before + 2000);
        broker = broker.kill().start();
    }
    stop.store(true, Ordering::Relaxed);

    let deliveries = sending.join().unwrap();
    let sent = deliveries.len();
    for (delivery, n) in deliveries.into_iter().zip(0..) {
        assert_eq!(delivery.wait().unwrap().offset, Some(n / 4));
    }
    assert_eq!(stored_count(&client), sent);
    let records = read(&client, sent);
    for (record, value) in records.iter().zip(values(&records)) {
        assert_eq!(
            value,
            (record.offset * 4 + u64::from(record.partition)).to_string()
        );
    }
}

#[test]
fn a_partition_carries_on_after_a_refused_record_and_after_a_truncation() {
    let (_broker, client) = start(1);
    let producer = client.producer(ProducerConfig::default()).unwrap();
    let send = |value: &[u8]| producer.send("t", Record::new(value)).unwrap();
    send(b"a").wait().unwrap();
    let (refused, behind) = (send(&vec![0; (4 << 20) + 1]), send(b"b"));
    let error = refused.wait().unwrap_err();
    assert_eq!(
        (error.outcome, error.cause.code()),
        (Outcome::NotAccepted, Some("record_too_large"))
    );
    assert_eq!(behind.wait().unwrap().offset, Some(1));
    assert!(producer.flush().is_err() && producer.flush().is_ok());
    assert_eq!(values(&read(&client, 2)), ["a", "b"]);

    client.truncate_topic("t").unwrap();
    assert_eq!(send(b"c").wait().unwrap().offset, Some(0));
}

#[test]
fn a_full_buffer_holds_the_sender_back_until_the_broker_answers() {
    let (broker, client) = start(1);
    let mut config = ProducerConfig::default();
    config.buffer_bytes_max = 100_000;
    let producer = client.as_async().producer(config).unwrap();
    let send = || producer.send("t", Record::new(&[0; 1000]));
    block_on(send()).unwrap().wait().unwrap();

    freeze(&broker);
    let buffered = (0..1000)
        .take_while(|_| block_on(poll_once(send())).is_some())
        .count();
    assert!((50..100).contains(&buffered), "{buffered}");
    broker.signal(Signal::CONT);
    let last = block_on(send()).unwrap().wait().unwrap();
    assert_eq!(last.offset, Some(buffered as u64 + 1));
}

/// Stops the broker's process without closing its sockets.
fn freeze(broker: &Broker) {
    broker.signal(Signal::STOP);
    eventually("every thread to stop", || {
        let mut threads = std::fs::read_dir(format!("/proc/{}/task", broker.pid())).unwrap();
        threads.all(|thread| {
            let stat = std::fs::read_to_string(thread.unwrap().path().join("stat"));
            stat.is_ok_and(|stat| stat.contains(") T "))
        })
    });
}

#[test]
fn a_timeout_says_whether_the_record_may_be_stored() {
    let (broker, client) = start(1);
    let mut config = ProducerConfig::default();
    config.delivery_timeout = Duration::from_secs(1);
    let producer = client.producer(config).unwrap();
    let send = || producer.send("t", Record::new("v")).unwrap().wait();
    eventually("a record to go through in time", || send().is_ok());

    freeze(&broker);
    let error = send().unwrap_err();
    assert!(
        matches!(
            (error.outcome, &error.cause),
            (Outcome::Unknown, Error::Timeout(_))
        ),
        "{error}"
    );
    broker.kill();
    eventually("a record that never left", || {
        let error = send().unwrap_err();
        error.outcome == Outcome::NotAccepted && matches!(error.cause, Error::Connect { .. })
    });
}

#[test]
fn a_producer_without_idempotence_needs_saying_so() {
    let (_broker, client) = start(1);
    let mut config = ProducerConfig::default();
    config.acks = Acks::Leader;
    assert!(matches!(
        client.producer(config.clone()),
        Err(Error::Invalid(_))
    ));
    config.idempotent = false;
    // The producer is dropped at once, and its record still goes out.
    let delivery = client
        .producer(config)
        .unwrap()
        .send("t", Record::new("v"))
        .unwrap();
    assert_eq!(delivery.wait().unwrap().offset, Some(0));
}

#[test]
fn a_consumer_seeks_survives_a_dropped_fetch_and_notices_a_truncation() {
    let (_broker, client) = start(1);
    let mut config = ConsumerConfig::default();
    config.wait = Duration::from_millis(200);
    let mut consumer = client.as_async().consumer(config);
    consumer.assign("t", 0, 0);
    assert_eq!(block_on(consumer.fetch()).unwrap(), []);
    _ = block_on(poll_once(consumer.fetch()));
    write(&client, &["a", "b", "c"]);
    for (offset, expected) in [(0, "abc"), (1, "bc")] {
        if offset > 0 {
            consumer.assign("t", 0, offset);
        }
        let mut seen = String::new();
        eventually("the records", || {
            seen += &values(&block_on(consumer.fetch()).unwrap()).concat();
            consumer.position("t", 0) == Some(3)
        });
        assert_eq!(seen, expected);
    }

    client.truncate_topic("t").unwrap();
    eventually("the position to be gone", || {
        match block_on(consumer.fetch()) {
            Ok(_) => false,
            Err(error) => error.code() == Some("OFFSET_OUT_OF_RANGE"),
        }
    });
}

#[test]
fn a_subscription_resumes_after_a_stop_and_after_a_kill() {
    let (mut broker, client) = start(1);
    write(&client, &["skipped", "a"]);
    let mut subscription = client.subscribe("t", 0, "g", 1);
    assert_eq!(values(&subscription.receive().unwrap()), ["a"]);
    for end in [Broker::stop, Broker::kill] {
        broker = end(broker).start();
        write(&client, &["next"]);
        assert_eq!(values(&subscription.receive().unwrap()), ["next"]);
    }
    assert_eq!(subscription.position(), 4);
    let error = client.subscribe("absent", 0, "g", 0).receive().unwrap_err();
    assert_eq!(error.code(), Some("topic_not_found"));
}

#[test]
fn browsing_reads_page_by_page() {
    let (_broker, client) = start(1);
    write(&client, &["a", "b", "c"]);
    let first = client.browse("t", 0, 0, 2).unwrap();
    assert_eq!(
        (values(&first.records), first.has_more),
        (vec!["a", "b"], true)
    );
    let second = client.browse("t", 0, first.next_offset, 2).unwrap();
    assert_eq!(
        (values(&second.records), second.has_more),
        (vec!["c"], false)
    );
    assert_eq!(
        client.browse("t", 1, 0, 2).unwrap_err().code(),
        Some("partition_not_found")
    );
}
