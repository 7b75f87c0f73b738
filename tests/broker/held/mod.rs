//! Timers and half messages.

mod cluster;
mod halves;
mod kafka;
mod timers;

use std::net::SocketAddr;
use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

use millrace_client::blocking::Client;
use millrace_client::{
    Config, ConsumedRecord, ConsumerConfig, ProducerConfig, Record, Start, TimerHandle,
    TopicOptions,
};

use crate::support::{Broker, PATIENCE, Setup};

const YEAR: Duration = Duration::from_secs(365 * 24 * 3600);

fn now_ms() -> i64 {
    SystemTime::now()
        .duration_since(UNIX_EPOCH)
        .unwrap()
        .as_millis() as i64
}

fn connect(addresses: impl IntoIterator<Item = SocketAddr>) -> Client {
    let mut config = Config::new(addresses);
    (config.connect_timeout, config.request_timeout) = (PATIENCE, PATIENCE);
    config.backoff_max = Duration::from_millis(100);
    Client::connect(config).unwrap()
}

/// A broker with the topic `t`, and a client of it.
fn start(setup: Setup, options: TopicOptions) -> (Broker, Client) {
    let broker = setup.start();
    let client = connect([broker.address()]);
    client.create_topic("t", options).unwrap();
    (broker, client)
}

fn one_partition() -> TopicOptions {
    TopicOptions::new().partitions(1)
}

/// Schedules each value on `t` with its delay.
fn schedule(
    client: &Client,
    timers: impl IntoIterator<Item = (String, Duration)>,
) -> Vec<TimerHandle> {
    let producer = client.producer(ProducerConfig::default()).unwrap();
    let send = |(value, delay): (String, Duration)| {
        producer
            .send("t", Record::new(&value).key(&value).delay(delay))
            .unwrap()
    };
    let deliveries = Vec::from_iter(timers.into_iter().map(send));
    let handles = deliveries
        .into_iter()
        .map(|one| one.wait().unwrap().timer.unwrap());
    handles.collect()
}

/// Reads `t` from its start until it has `count` records, each with the time at which it came.
fn receive(client: &Client, count: usize) -> Vec<(ConsumedRecord, i64)> {
    let mut consumer = client.consumer(ConsumerConfig::default());
    consumer.assign_topic("t", Start::Earliest).unwrap();
    let (mut records, began) = (Vec::new(), Instant::now());
    while records.len() < count {
        assert!(began.elapsed() < PATIENCE, "{} of {count}", records.len());
        let fetched = consumer.fetch().unwrap();
        records.extend(fetched.into_iter().map(|record| (record, now_ms())));
    }
    records
}

fn value(record: &ConsumedRecord) -> String {
    String::from_utf8(record.value.clone().unwrap().into()).unwrap()
}

/// How many offsets `t` has given out.
fn stored_count(client: &Client) -> usize {
    let ranges = client.list_offsets("t").unwrap();
    ranges.iter().map(|range| range.end as usize).sum()
}

/// The values of all that `t` holds, sorted. It must have no gaps.
fn stored(client: &Client) -> Vec<String> {
    let records = receive(client, stored_count(client));
    let mut values = Vec::from_iter(records.iter().map(|(record, _)| value(record)));
    values.sort();
    values
}

fn json_lines(text: &str) -> Vec<serde_json::Value> {
    let objects = text.lines().map(|line| serde_json::from_str(line).unwrap());
    objects.collect()
}
