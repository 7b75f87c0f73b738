//! Fetch sessions in both protocols.

mod histories;
mod kafka;
mod wire;

use std::collections::BTreeMap;

use kafka_protocol::messages::delete_records_request::{
    DeleteRecordsPartition, DeleteRecordsTopic,
};
use kafka_protocol::messages::fetch_request::ForgottenTopic;
use kafka_protocol::messages::fetch_response::PartitionData;
use kafka_protocol::messages::{DeleteRecordsRequest, FetchRequest, FetchResponse};
use millrace_model::batch::batches;
use millrace_wire::v2::Command;
use millrace_wire::v2::extension::{
    FetchPosition, FetchRecords, FilterText, LogRange, SessionFetch, decode_fetch_reply,
    decode_session_reply,
};

use crate::support::kafka::{Kafka, Sent, fetch, name};
use crate::support::{Broker, Client, Setup, eventually};

/// A broker with the topic `t`, whose partitions take turns on two lanes.
fn start(partitions: i32) -> (Broker, Kafka) {
    let broker = Setup::new().start();
    let mut client = broker.kafka();
    client.create("t", partitions, &[]);
    (broker, client)
}

fn until(broker: &Broker, metric: &str, value: u32) {
    eventually(metric, || {
        broker.metric(&format!("millrace_{metric}")) == f64::from(value)
    });
}

fn delete_before(client: &mut Kafka, partition: i32, offset: i64) -> i16 {
    let partition = DeleteRecordsPartition::default()
        .with_partition_index(partition)
        .with_offset(offset);
    let topic = DeleteRecordsTopic::default()
        .with_name(name("t"))
        .with_partitions(vec![partition]);
    let response = client.call(2, &DeleteRecordsRequest::default().with_topics(vec![topic]));
    response.topics[0].partitions[0].error_code
}

/// The offset of each partition of `t` that a reader wants.
type Offsets = BTreeMap<i32, i64>;

fn from_start(partitions: impl IntoIterator<Item = i32>) -> Offsets {
    partitions
        .into_iter()
        .map(|partition| (partition, 0))
        .collect()
}

/// The positions that differ from those last `sent`, and the partitions that are gone.
fn changes(sent: &mut Offsets, offsets: &Offsets) -> (Vec<(i32, i64)>, Vec<i32>) {
    let old = std::mem::replace(sent, offsets.clone());
    let changed = offsets
        .iter()
        .filter(|(partition, offset)| old.get(partition) != Some(offset));
    let gone = old
        .keys()
        .filter(|partition| !offsets.contains_key(partition));
    (
        changed
            .map(|(partition, offset)| (*partition, *offset))
            .collect(),
        gone.copied().collect(),
    )
}

type Parts = BTreeMap<i32, PartitionData>;

#[track_caller]
fn parts(response: FetchResponse) -> Parts {
    assert_eq!(response.error_code, 0);
    let all = Vec::from_iter(
        response
            .responses
            .into_iter()
            .flat_map(|topic| topic.partitions),
    );
    let parts = Parts::from_iter(all.iter().map(|part| (part.partition_index, part.clone())));
    assert_eq!(parts.len(), all.len(), "a partition is there twice");
    parts
}

/// A Kafka consumer of `t` that keeps a session, as Java's does.
struct KafkaReader {
    client: Kafka,
    version: i16,
    /// Its requests' other fields, and their topic's id.
    template: FetchRequest,
    leader_epoch: i32,
    offsets: Offsets,
    sent: Offsets,
    id: i32,
    epoch: i32,
}

impl KafkaReader {
    fn new(client: Kafka, offsets: Offsets) -> Self {
        Self {
            client,
            version: 12,
            template: fetch("t", &[]),
            leader_epoch: -1,
            offsets,
            sent: Offsets::new(),
            id: 0,
            epoch: 0,
        }
    }

    fn request(&mut self) -> FetchRequest {
        let (changed, gone) = changes(&mut self.sent, &self.offsets);
        let mut request = self
            .template
            .clone()
            .with_session_id(self.id)
            .with_session_epoch(self.epoch);
        let topic = &mut request.topics[0];
        topic.partitions = fetch("t", &changed).topics.remove(0).partitions;
        (topic.partitions.iter_mut()).for_each(|it| it.current_leader_epoch = self.leader_epoch);
        let forgotten = ForgottenTopic::default()
            .with_topic(name("t"))
            .with_topic_id(topic.topic_id);
        request
            .forgotten_topics_data
            .extend((!gone.is_empty()).then(|| forgotten.with_partitions(gone)));
        request
    }

    /// Waits longer than any test.
    fn send_waiting(&mut self, min_bytes: i32) -> Sent<FetchRequest> {
        let request = self
            .request()
            .with_min_bytes(min_bytes)
            .with_max_wait_ms(i32::MAX);
        self.client.send(self.version, &request)
    }

    /// Moves past the records of the reply, which must continue the session.
    #[track_caller]
    fn receive(&mut self, sent: Sent<FetchRequest>) -> Parts {
        let response = self.client.receive(sent);
        assert_eq!(response.error_code, 0);
        assert!(response.session_id > 0 && (self.epoch == 0 || response.session_id == self.id));
        (self.id, self.epoch) = (response.session_id, self.epoch + 1);
        let parts = parts(response);
        for (partition, part) in &parts {
            let offset = self.offsets.get_mut(partition).expect("it was asked for");
            if let Some(last) = batches(part.records.as_ref().unwrap()).last() {
                *offset = last.unwrap().next_offset() as i64;
            }
        }
        parts
    }

    #[track_caller]
    fn fetch(&mut self) -> Parts {
        let request = self.request();
        let sent = self.client.send(self.version, &request);
        self.receive(sent)
    }

    /// The error code of the next request as a whole.
    fn refusal(&mut self) -> i16 {
        let request = self.request();
        self.client.call(self.version, &request).error_code
    }
}

/// For each partition, its range and its batches, or the code of its error.
type WireParts = BTreeMap<i32, Result<(LogRange, Vec<u8>), String>>;

fn wire_parts(payload: &[u8]) -> WireParts {
    let parts = decode_fetch_reply(payload)
        .unwrap()
        .into_iter()
        .map(|part| {
            let result = part.result.map(|data| (data.range, data.batches.to_vec()));
            (part.partition as i32, result.map_err(|error| error.code))
        });
    parts.collect()
}

fn wire_fetch(from: &[(i32, i64)], wait_ms: u32, tags: &'static str) -> FetchRecords<'static> {
    let position = |&(partition, offset): &(i32, i64)| FetchPosition {
        topic: "t",
        partition: partition as u32,
        offset: offset as u64,
    };
    FetchRecords {
        wait_ms,
        bytes_max: 1 << 20,
        partitions: from.iter().map(position).collect(),
        filter: FilterText { tags, sql: "" },
    }
}

/// As a [`KafkaReader`], over Wire v2.
struct WireReader {
    client: Client,
    tags: &'static str,
    offsets: Offsets,
    sent: Offsets,
    id: u32,
    epoch: u32,
}

impl WireReader {
    fn new(client: Client, offsets: Offsets) -> Self {
        Self {
            client,
            tags: "",
            offsets,
            sent: Offsets::new(),
            id: 0,
            epoch: 0,
        }
    }

    fn send(&mut self, wait_ms: u32) {
        let ((changed, gone), mut payload) = (changes(&mut self.sent, &self.offsets), Vec::new());
        let request = SessionFetch {
            id: self.id,
            epoch: self.epoch,
            forgotten: gone
                .into_iter()
                .map(|partition| ("t", partition as u32))
                .collect(),
            fetch: wire_fetch(&changed, wait_ms, self.tags),
        };
        request.encode(&mut payload);
        self.client
            .try_send(Command::FETCH_RECORDS.0, payload)
            .unwrap();
    }

    /// The error is the code of a refusal of the whole request.
    #[track_caller]
    fn receive(&mut self) -> Result<WireParts, String> {
        let reply = self
            .client
            .receive()
            .outcome()
            .map_err(|error| error.code)?;
        let (id, rest) = decode_session_reply(&reply).unwrap();
        assert!(id > 0 && (self.epoch == 0 || id == self.id));
        (self.id, self.epoch) = (id, self.epoch + 1);
        let parts = wire_parts(rest);
        for (partition, part) in &parts {
            let offset = self.offsets.get_mut(partition).expect("it was asked for");
            let next = (part.as_ref()).map_or(*offset, |(range, _)| range.next_offset as i64);
            // The broker may have passed what the filter refused, so a seek back must be named too.
            if std::mem::replace(offset, next) != next {
                self.sent.insert(*partition, -1);
            }
        }
        Ok(parts)
    }

    #[track_caller]
    fn fetch(&mut self) -> Result<WireParts, String> {
        self.send(0);
        self.receive()
    }
}
