//! Transactions in both protocols: their rules, what readers see, crashes, and storage.

mod failures;
mod kafka;
mod rust_client;
mod storage;
mod wire;

use kafka_protocol::messages::add_partitions_to_txn_request::AddPartitionsToTxnTopic;
use kafka_protocol::messages::fetch_response::PartitionData;
use kafka_protocol::messages::*;
use millrace_model::batch::BatchBuilder;

use crate::support::kafka::{Kafka, fetch, name, produce, records, text};
use crate::support::{Broker, Client, Fields, Setup, WireError};

const INIT_PRODUCER_ID: u16 = 26;
const BEGIN_TXN: u16 = 27;
const TXN_PUBLISH: u16 = 28;
const SEND_OFFSETS_TO_TXN: u16 = 29;
const END_TXN: u16 = 30;
const TXN_STATUS: u16 = 31;

/// No transaction times out by itself, however slow the machine.
const TIMEOUT_MS: i32 = 3_600_000;
const NOTHING: [&str; 0] = [];

/// A broker with the topic `t`, whose two partitions are on different lanes.
fn start() -> (Broker, Client) {
    let setup = Setup::new().set("broker.group_session_timeout", "1h");
    let broker = setup.start();
    let mut client = broker.client();
    client.create("t", 2);
    (broker, client)
}

/// A Wire v2 producer, as the fields that name it.
struct Txn {
    fields: String,
    sequence: u64,
}

impl Txn {
    #[track_caller]
    fn init(client: &mut Client, id: &str, more: &str) -> Self {
        let reply = client.ok(INIT_PRODUCER_ID, &format!("transactional_id={id} {more}"));
        Self {
            fields: reply.line.strip_prefix("OK ").unwrap().into(),
            sequence: 0,
        }
    }

    #[track_caller]
    fn begin(client: &mut Client, id: &str) -> Self {
        let txn = Self::init(client, id, &format!("timeout_ms={TIMEOUT_MS}"));
        txn.ok(client, BEGIN_TXN, "").assert_has("state=open");
        txn
    }

    #[track_caller]
    fn ok(&self, client: &mut Client, command: u16, more: &str) -> Fields {
        client.ok(command, &format!("{} {more}", self.fields))
    }

    #[track_caller]
    fn error(&self, client: &mut Client, command: u16, more: &str) -> WireError {
        client.error(command, &format!("{} {more}", self.fields))
    }

    /// The fields of its next TXN_PUBLISH to `t`.
    fn next(&mut self, partition: i32, value: &str) -> String {
        self.sequence += 1;
        let sequence = self.sequence;
        format!("topic=t partition={partition} seqNum={sequence} message={value}")
    }

    #[track_caller]
    fn publish(&mut self, client: &mut Client, partition: i32, value: &str) {
        let line = self.next(partition, value);
        self.ok(client, TXN_PUBLISH, &line);
    }

    #[track_caller]
    fn end(&self, client: &mut Client, result: &str) -> Fields {
        self.ok(client, END_TXN, &format!("result={result}"))
    }
}

/// A Kafka producer of the topic `t`. Its methods return error codes.
#[derive(Clone)]
pub struct Producer {
    id: TransactionalId,
    number: ProducerId,
    epoch: i16,
    sequences: std::collections::BTreeMap<i32, i32>,
}

fn init_request(id: &str, timeout_ms: i32) -> InitProducerIdRequest {
    InitProducerIdRequest::default()
        .with_transactional_id(Some(text(id).into()))
        .with_transaction_timeout_ms(timeout_ms)
}

impl Producer {
    #[track_caller]
    pub fn init(kafka: &mut Kafka, id: &str) -> Self {
        Self::init_with(kafka, id, TIMEOUT_MS)
    }

    #[track_caller]
    fn init_with(kafka: &mut Kafka, id: &str, timeout_ms: i32) -> Self {
        let reply = kafka.call(4, &init_request(id, timeout_ms));
        assert_eq!(reply.error_code, 0);
        Self {
            id: text(id).into(),
            number: reply.producer_id,
            epoch: reply.producer_epoch,
            sequences: Default::default(),
        }
    }

    fn add_in(&self, version: i16, kafka: &mut Kafka, partitions: &[i32]) -> Vec<i16> {
        let topic = AddPartitionsToTxnTopic::default()
            .with_name(name("t"))
            .with_partitions(partitions.into());
        let request = AddPartitionsToTxnRequest::default()
            .with_v3_and_below_transactional_id(self.id.clone())
            .with_v3_and_below_producer_id(self.number)
            .with_v3_and_below_producer_epoch(self.epoch)
            .with_v3_and_below_topics(vec![topic]);
        let topics = kafka.call(version, &request).results_by_topic_v3_and_below;
        let results = topics[0].results_by_partition.iter();
        results.map(|it| it.partition_error_code).collect()
    }

    fn add(&self, kafka: &mut Kafka, partition: i32) -> i16 {
        self.add_in(3, kafka, &[partition])[0]
    }

    /// A Produce of one record whose key is what precedes any `:` in `value`.
    fn request(&self, partition: i32, value: &str) -> ProduceRequest {
        let (mut batch, key) = (BatchBuilder::new(), value.split(':').next().unwrap());
        let sequence = self.sequences.get(&partition).copied().unwrap_or(0);
        batch.set_producer(self.number.0, self.epoch, sequence);
        batch.set_transactional();
        batch.push(1000, Some(key.as_bytes()), Some(value.as_bytes()), &[]);
        produce("t", partition, &batch.finish()).with_transactional_id(Some(self.id.clone()))
    }

    fn produce(&mut self, kafka: &mut Kafka, partition: i32, value: &str) -> i16 {
        let reply = kafka.call(10, &self.request(partition, value));
        let code = reply.responses[0].partition_responses[0].error_code;
        *self.sequences.entry(partition).or_default() += i32::from(code == 0);
        code
    }

    /// Adds the partition and writes to it, which must succeed.
    #[track_caller]
    pub fn write(&mut self, kafka: &mut Kafka, partition: i32, value: &str) {
        assert_eq!(self.add(kafka, partition), 0);
        assert_eq!(self.produce(kafka, partition, value), 0);
    }

    fn end_request(&self, commits: bool) -> EndTxnRequest {
        EndTxnRequest::default()
            .with_transactional_id(self.id.clone())
            .with_producer_id(self.number)
            .with_producer_epoch(self.epoch)
            .with_committed(commits)
    }

    pub fn end(&self, kafka: &mut Kafka, commits: bool) -> i16 {
        kafka.call(3, &self.end_request(commits)).error_code
    }
}

fn fetch_committed(kafka: &mut Kafka, partition: i32, offset: i64) -> PartitionData {
    let request = fetch("t", &[(partition, offset)]).with_isolation_level(1);
    kafka.call(12, &request).responses[0].partitions.remove(0)
}

/// A partition of `t` from `offset` on, by the rules of Kafka's own consumer.
fn read_committed(kafka: &mut Kafka, partition: i32, mut offset: i64) -> Vec<String> {
    let mut values = Vec::new();
    loop {
        let page = fetch_committed(kafka, partition, offset);
        let stored = page.records.clone().unwrap();
        let Some(last) = millrace_model::batch::batches(&stored).last() else {
            return values;
        };
        offset = last.unwrap().next_offset() as i64;
        let mut listed = page.aborted_transactions.clone().unwrap();
        let mut aborting = std::collections::BTreeSet::new();
        for record in records(&page) {
            let begun = listed.extract_if(.., |it| it.first_offset <= record.offset);
            aborting.extend(begun.map(|it| it.producer_id.0));
            if record.control {
                if record.key.unwrap()[..] == [0; 4] {
                    aborting.remove(&record.producer_id);
                }
            } else if !(record.transactional && aborting.contains(&record.producer_id)) {
                values.push(String::from_utf8(record.value.unwrap().into()).unwrap());
            }
        }
    }
}

/// Asserts what readers of committed records find in a partition of `t`, in both protocols.
#[track_caller]
fn assert_committed(broker: &Broker, partition: i32, expected: &[&str]) {
    let mut client = broker.client();
    assert_eq!(client.read_text("t", partition), expected);
    let start = client.offsets("t", partition).start as i64;
    assert_eq!(
        read_committed(&mut broker.kafka(), partition, start),
        expected
    );
}
