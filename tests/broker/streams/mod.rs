//! The event store, through Wire v2 as the stock SDKs speak it, the Rust client and the CLI.

mod aggregates;
mod clients;
mod durability;
mod protocol;
mod transactions;

use serde_json::Value;

use crate::support::payload::request_line;
use crate::support::{Batch, Broker, Client, Record, Setup};

pub const APPEND_STREAM: u16 = 32;
const READ_STREAM: u16 = 33;
const SAVE_SNAPSHOT: u16 = 34;
const READ_SNAPSHOT: u16 = 35;
const STREAM_VERSION: u16 = 36;
const READ_STREAM_HISTORY: u16 = 56;

/// A broker with the event-sourced topic `t`.
fn start(partitions: i32, settings: &str) -> (Broker, Client) {
    let broker = Setup::new().start();
    let mut client = broker.client();
    client.create_with("t", partitions, &format!("event_sourcing=true {settings}"));
    (broker, client)
}

fn event_line(key: &str, version: u64) -> String {
    format!("topic=t key={key} version={version} message={key}.{version}")
}

/// Sends the events back to back, and then waits for them all.
#[track_caller]
fn append(client: &mut Client, key: &str, versions: std::ops::RangeInclusive<u64>) {
    for version in versions.clone() {
        client.send(APPEND_STREAM, &event_line(key, version));
    }
    versions.for_each(|_| drop(client.receive().outcome().unwrap()));
}

#[track_caller]
fn version(client: &mut Client, key: &str) -> u64 {
    let reply = client.ok(STREAM_VERSION, &format!("topic=t key={key}"));
    reply["version"].parse().unwrap()
}

/// The two frames of a read.
#[track_caller]
fn read(client: &mut Client, command: u16, line: &str) -> (Value, Vec<Record>) {
    let envelope = client.call(command, request_line(&format!("topic=t {line}")));
    let envelope: Value = serde_json::from_slice(&envelope.unwrap()).unwrap();
    let records = Batch::decode(&client.receive().outcome().unwrap()).records;
    assert_eq!(envelope["count"], records.len());
    (envelope, records)
}

/// The versions of events that [`append`] made, once their values are checked.
#[track_caller]
fn versions(records: &[Record]) -> Vec<u64> {
    let version = |record: &Record| {
        let key = String::from_utf8_lossy(&record.key);
        let value = format!("{key}.{}", record.aggregate_version);
        assert_eq!(String::from_utf8_lossy(&record.value), value);
        record.aggregate_version
    };
    records.iter().map(version).collect()
}

/// Pushes all that partition 0 holds out of a topic with `retention_bytes=1000`.
fn expire(client: &mut Client) {
    let end = client.offsets("t", 0).end;
    let filler = "x".repeat(2000);
    let fields = format!("event_id={end} producerId=filler seqNum=0 message={filler}");
    client.ok(
        APPEND_STREAM,
        &format!("topic=t key=filler-{end} version=1 {fields}"),
    );
    crate::support::eventually("retention", || client.offsets("t", 0).start >= end);
}
