//! Topics as work queues.

mod cli;
mod cluster;
mod compaction;
mod dead_letters;
mod lanes;
mod leases;
mod releases;
mod reset;
mod start;
mod transactions;
mod waits;

use std::time::Duration;

use millrace_client::blocking::Client;
use millrace_client::{
    Config, Error, Message, PopOptions, ProducerConfig, QueueCounts, QueueOptions, QueueReceipt,
    Record, TopicOptions,
};

use crate::support::{Broker, PATIENCE, Setup, eventually};

const POP: u16 = 0x4300;
const ACK: u16 = 0x4301;
/// A lease that outlasts any test.
const LONG: Duration = Duration::from_secs(3600);
const BRIEF: Duration = Duration::from_millis(10);

fn connect(broker: &Broker) -> Client {
    let mut config = Config::new([broker.address()]);
    (config.connect_timeout, config.request_timeout) = (PATIENCE, PATIENCE);
    config.backoff_max = Duration::from_millis(100);
    Client::connect(config).unwrap()
}

/// A broker with the topic `t`, and a client of it.
fn start(partitions: u32) -> (Broker, Client) {
    start_with(Setup::new(), TopicOptions::new().partitions(partitions))
}

fn start_with(setup: Setup, topic: TopicOptions) -> (Broker, Client) {
    let broker = setup.start();
    let client = connect(&broker);
    client.create_topic("t", topic).unwrap();
    (broker, client)
}

fn send<'a>(client: &Client, records: impl IntoIterator<Item = Record<'a>>) {
    let producer = client.producer(ProducerConfig::default()).unwrap();
    for record in records {
        drop(producer.send("t", record).unwrap());
    }
    producer.flush().unwrap();
}

/// Publishes these numbers as text, over the partitions in turn.
fn send_numbers(client: &Client, numbers: std::ops::Range<u32>, partitions: u32) {
    let texts = Vec::from_iter(numbers.clone().map(|number| number.to_string()));
    let numbered = numbers.zip(&texts);
    send(
        client,
        numbered.map(|(number, text)| Record::new(text).partition(number % partitions)),
    );
}

fn options(count: u32, invisible: Duration) -> PopOptions {
    let mut options = PopOptions::default();
    (options.count, options.invisible) = (count, invisible);
    options
}

fn waiting(count: u32, invisible: Duration) -> PopOptions {
    let mut options = options(count, invisible);
    options.wait = PATIENCE;
    options
}

/// What group `g` has ready now.
fn pop(client: &Client, count: u32) -> Vec<Message> {
    client.pop("t", "g", &options(count, LONG)).unwrap()
}

/// Pops until it has `count` messages.
fn gather(client: &Client, count: usize, invisible: Duration) -> Vec<Message> {
    let mut all = Vec::new();
    while all.len() < count {
        let wanted = (count - all.len()).min(1000) as u32;
        let more = client.pop("t", "g", &waiting(wanted, invisible)).unwrap();
        assert!(!more.is_empty(), "{} of {count} came", all.len());
        all.extend(more);
    }
    all
}

fn configure(client: &Client, edit: impl FnOnce(&mut QueueOptions)) {
    let mut options = QueueOptions::default();
    edit(&mut options);
    client.configure_queue("t", "g", &options).unwrap();
}

fn counts(client: &Client) -> QueueCounts {
    client.describe_group("g").unwrap().queues[0].counts
}

fn receipts(messages: &[Message]) -> Vec<QueueReceipt> {
    messages.iter().map(|message| message.receipt).collect()
}

fn value(message: &Message) -> &str {
    str::from_utf8(message.record.value.as_deref().unwrap()).unwrap()
}

fn values(messages: &[Message]) -> Vec<&str> {
    messages.iter().map(value).collect()
}

/// Sorted.
fn numbers(messages: &[Message]) -> Vec<u32> {
    let mut numbers = Vec::from_iter(messages.iter().map(|it| value(it).parse().unwrap()));
    numbers.sort_unstable();
    numbers
}

#[track_caller]
fn assert_refused<T: std::fmt::Debug>(result: Result<T, Error>, code: &str) {
    let error = result.unwrap_err();
    assert_eq!(error.code(), Some(code), "{error}");
}

fn await_waiters(broker: &Broker, count: u32) {
    eventually("the waiters", || {
        broker.metric("millrace_queue_waiters") == f64::from(count)
    });
}
