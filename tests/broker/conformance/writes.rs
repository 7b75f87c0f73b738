//! The rules that hold for every way to write a record.

use std::sync::atomic::{AtomicU64, Ordering};
use std::time::SystemTime;

use kafka_protocol::messages::add_partitions_to_txn_request::AddPartitionsToTxnTopic;
use kafka_protocol::messages::{
    AddPartitionsToTxnRequest, EndTxnRequest, InitProducerIdRequest, TransactionalId,
};
use millrace_client::{ConsumedRecord, TopicOptions};
use millrace_model::batch::BatchBuilder;
use millrace_wire::v2::extension::PublishRecords;
use millrace_wire::v2::{Acks, Command, Producer, RequestWriter};

use super::callers::{Caller, ROOT, closed, insiders};
use super::case::{Case, Code, Refusal};
use super::deployment::{Protocol, RECORD_BYTES_MAX};
use super::permissions;
use super::rocketmq::rules::{Sent, start_write};
use crate::security::listing;
use crate::support::kafka::{name, produce, text};
use crate::support::{Batch, Fields, Record, wait_for};

/// Every event topic has a stream with this key, for snapshots.
const STREAM: &str = "stream";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Path {
    /// PUBLISH with a batch.
    PublishBatch,
    /// PUBLISH with fields.
    PublishOne,
    PublishRecords,
    ScheduleRecords,
    TxnPublish,
    TxnPublishRecords,
    AppendStream,
    TxnAppendStream,
    SaveSnapshot,
    PrepareHalf,
    Produce,
    TxnProduce,
    /// With the request's code.
    Remoting(i32, Sent),
    SendMessage(Sent),
}

impl Path {
    pub fn all(protocol: Protocol) -> &'static [Self] {
        match protocol {
            Protocol::Wire => &[
                Self::PublishBatch,
                Self::PublishOne,
                Self::PublishRecords,
                Self::ScheduleRecords,
                Self::TxnPublish,
                Self::TxnPublishRecords,
                Self::AppendStream,
                Self::TxnAppendStream,
                Self::SaveSnapshot,
                Self::PrepareHalf,
            ],
            Protocol::Kafka => &[Self::Produce, Self::TxnProduce],
            Protocol::RocketMq => &[
                Self::Remoting(10, Sent::Plain),
                Self::Remoting(320, Sent::Batch),
                Self::Remoting(310, Sent::Timer),
                Self::Remoting(310, Sent::Half),
            ],
            Protocol::RocketMqGrpc => &[
                Self::SendMessage(Sent::Plain),
                Self::SendMessage(Sent::Batch),
                Self::SendMessage(Sent::Half),
            ],
        }
    }

    /// The Wire v2 command, the Kafka API, or RocketMQ's request.
    pub fn command(self) -> &'static str {
        match self {
            Self::PublishBatch | Self::PublishOne => "PUBLISH",
            Self::PublishRecords => "PUBLISH_RECORDS",
            Self::ScheduleRecords => "SCHEDULE_RECORDS",
            Self::TxnPublish => "TXN_PUBLISH",
            Self::TxnPublishRecords => "TXN_PUBLISH_RECORDS",
            Self::AppendStream => "APPEND_STREAM",
            Self::TxnAppendStream => "TXN_APPEND_STREAM",
            Self::SaveSnapshot => "SAVE_SNAPSHOT",
            Self::PrepareHalf => "PREPARE_HALF",
            Self::Produce | Self::TxnProduce => "Produce",
            Self::Remoting(10, _) => "10",
            Self::Remoting(320, _) => "320",
            Self::Remoting(..) => "310",
            Self::SendMessage(_) => "SendMessage",
        }
    }

    fn is_half(self) -> bool {
        matches!(
            self,
            Self::PrepareHalf | Self::Remoting(_, Sent::Half) | Self::SendMessage(Sent::Half)
        )
    }

    fn is_transactional(self) -> bool {
        self == Self::TxnProduce || self.command().starts_with("TXN_")
    }

    fn needs(self) -> &'static str {
        match self.is_transactional() || self.is_half() {
            true => "wt",
            false => "w",
        }
    }

    fn takes_events(self) -> bool {
        matches!(
            self,
            Self::AppendStream | Self::TxnAppendStream | Self::SaveSnapshot
        )
    }
}

/// One record without a timestamp, from a producer, a transaction or a stream of its own.
struct Write<'a> {
    case: &'a Case<'a>,
    path: Path,
    topic: String,
    id: u64,
    value: String,
    names_producer: bool,
}

impl<'a> Write<'a> {
    /// To the topic with this label, or to its twin for events.
    fn new(case: &'a Case, path: Path, label: &str, options: TopicOptions) -> Self {
        static WRITES: AtomicU64 = AtomicU64::new(1);
        let topic = match path.takes_events() {
            false => case.topic(label, options, |_| ()),
            true => {
                let options = options.set("event_sourcing", "true");
                case.topic(&format!("{label}-events"), options, |topic| {
                    let line = format!("topic={topic} key={STREAM} version=1 message=m");
                    case.wire(Some(ROOT)).ok(Command::APPEND_STREAM, &line);
                })
            }
        };
        Self {
            case,
            path,
            topic,
            id: WRITES.fetch_add(1, Ordering::Relaxed),
            value: "v".into(),
            names_producer: false,
        }
    }

    fn of_size(mut self, bytes: usize) -> Self {
        // A connection that has not logged in may send only small frames.
        let is_anonymous = self.case.caller == Caller::Anonymous;
        self.value = "v".repeat(if is_anonymous { bytes.min(4000) } else { bytes });
        self
    }

    /// Also its producer's name, and its transactional id.
    fn key(&self) -> String {
        format!("write{}", self.id)
    }

    /// Asserts what an admitted caller gets. The others get their own refusal first.
    #[track_caller]
    fn expect(&self, refusal: Option<Refusal>) {
        let refusal = self.case.refusal().or(refusal);
        self.case.expect(self.path, self.send(), refusal);
        if refusal.is_some() {
            assert!(self.stored().is_none(), "{:?} was stored", self.path);
        }
    }

    fn stored(&self) -> Option<ConsumedRecord> {
        let page = self.case.root().browse(&self.topic, 0, 0, 1000).unwrap();
        let is_its = |it: &ConsumedRecord| it.key.as_deref() == Some(self.key().as_bytes());
        page.records.into_iter().find(is_its)
    }

    /// Does all that it takes for readers to get the record. A commit has a connection of its own,
    /// since a quota pauses the writer's.
    fn send(&self) -> Result<(), Code> {
        let user = self.case.caller.user(self.path.needs());
        match self.case.protocol {
            Protocol::Wire => self.send_wire(user.as_deref()),
            Protocol::Kafka => self.send_kafka(user.as_deref()),
            Protocol::RocketMq | Protocol::RocketMqGrpc => self.send_rocketmq(user.as_deref()),
        }
    }

    fn send_rocketmq(&self, user: Option<&str>) -> Result<(), Code> {
        let how = match self.path {
            Path::Remoting(code, sent) => (code, sent),
            Path::SendMessage(sent) => (0, sent),
            other => unreachable!("{other:?} is of another protocol"),
        };
        let (session, record) = (&mut self.case.rocketmq(user), (&*self.key(), &*self.value));
        if let Some(commit) = start_write(session, how, &self.topic, record)? {
            self.case.rocketmq(user).ok(commit);
        }
        Ok(())
    }

    fn builder(&self) -> BatchBuilder {
        let delay = [(&b"millrace-delay-ms"[..], Some(&b"1"[..]))];
        let headers = &delay[..usize::from(self.path == Path::ScheduleRecords)];
        let (mut batch, key) = (BatchBuilder::new(), self.key());
        batch.push(
            -1,
            Some(key.as_bytes()),
            Some(self.value.as_bytes()),
            headers,
        );
        batch
    }

    fn records(&self, batch: BatchBuilder, producer: Producer<'_>) -> Vec<u8> {
        let mut payload = Vec::new();
        PublishRecords {
            topic: &self.topic,
            partition: 0,
            acks: Acks::All,
            idempotent: false,
            producer,
            batch: &batch.finish(),
        }
        .encode(&mut payload);
        payload
    }

    fn send_wire(&self, user: Option<&str>) -> Result<(), Code> {
        let Self { topic, value, .. } = self;
        let (mut session, key) = (self.case.wire(user), self.key());
        let command = permissions::command(self.path.command());
        let mut line = format!("topic={topic} partition=0 key={key} message={value} version=1");
        let named = Producer {
            id: &key,
            epoch: 0,
            sequence: 1,
        };
        if self.path.is_transactional() {
            let begin = format!("transactional_id={key} begin=true");
            let begun = session.ask(Command::INIT_PRODUCER_ID, &begin)?;
            let begun = Fields::parse(begun);
            let who = begun.line.strip_prefix("OK ").unwrap();
            if self.path == Path::TxnPublishRecords {
                let (mut batch, epoch) = (self.builder(), begun["epoch"].parse().unwrap());
                batch.set_producer(begun["producerId"].parse().unwrap(), 0, 0);
                session.call(command, self.records(batch, Producer { epoch, ..named }))?;
            } else {
                session.ask(command, &format!("{line} {who} seqNum=1"))?;
            }
            self.case.wire(user).ok(Command::END_TXN, who);
            return Ok(());
        }
        match self.path {
            Path::PublishBatch => {
                let mut batch = Batch::new(topic, 0, [Record::keyed(&key, value)]).acks("all");
                if self.names_producer {
                    batch = batch.numbered(&key, 0, 1);
                }
                session.call(command, batch.encode())?;
            }
            Path::PublishRecords | Path::ScheduleRecords => {
                let producer = Some(named).filter(|_| self.names_producer);
                let payload = self.records(self.builder(), producer.unwrap_or_default());
                session.call(command, payload)?;
            }
            Path::PublishOne | Path::AppendStream => {
                if self.names_producer || self.path == Path::PublishOne {
                    line += &format!(" producerId={key} seqNum=1");
                }
                session.ask(command, &format!("{line} acks=all"))?;
            }
            Path::SaveSnapshot => _ = session.ask(command, &line.replace(&key, STREAM))?,
            Path::PrepareHalf => {
                let mut payload = Vec::new();
                RequestWriter::new(&mut payload)
                    .field("topic", topic)
                    .field("partition", 0)
                    .field("id", self.id)
                    .field("group", "writers")
                    .bytes("batch", &self.builder().finish());
                let prepared = String::from_utf8(session.call(command, payload)?).unwrap();
                let settle = prepared.replacen("OK", "decision=commit", 1);
                self.case.wire(user).ok(Command::SETTLE_HALF, &settle);
            }
            other => unreachable!("{other:?} is sent above, or over Kafka"),
        }
        Ok(())
    }

    fn send_kafka(&self, user: Option<&str>) -> Result<(), Code> {
        let (mut session, mut batch) = (self.case.kafka(user), self.builder());
        let id = (self.path.is_transactional()).then(|| TransactionalId(text(&self.key())));
        let mut end = None;
        // Only a caller who may write is given a producer id without a transaction.
        if id.is_some() || (self.names_producer && self.case.caller.is_admitted()) {
            let init = InitProducerIdRequest::default()
                .with_transactional_id(id.clone())
                .with_transaction_timeout_ms(600_000);
            let producer = session.call(4, &init)?;
            batch.set_producer(producer.producer_id.0, producer.producer_epoch, 0);
            if let Some(id) = &id {
                batch.set_transactional();
                let topic = AddPartitionsToTxnTopic::default().with_name(name(&self.topic));
                let add = AddPartitionsToTxnRequest::default()
                    .with_v3_and_below_transactional_id(id.clone())
                    .with_v3_and_below_producer_id(producer.producer_id)
                    .with_v3_and_below_producer_epoch(producer.producer_epoch)
                    .with_v3_and_below_topics(vec![topic.with_partitions(vec![0])]);
                session.call(3, &add)?;
                let request = EndTxnRequest::default()
                    .with_transactional_id(id.clone())
                    .with_producer_id(producer.producer_id)
                    .with_producer_epoch(producer.producer_epoch);
                end = Some(request);
            }
        }
        let request = produce(&self.topic, 0, &batch.finish()).with_transactional_id(id);
        let produced = self.case.kafka(user).call(10, &request);
        if let Some(end) = end {
            session.call(3, &end.with_committed(produced.is_ok()))?;
        }
        Ok(produced.map(drop)?)
    }
}

pub fn quota(case: &Case) {
    for &path in Path::all(case.protocol) {
        // The permitted caller finds the quota whole, after all who were refused.
        let label = format!("{path:?}-{}", case.caller == Caller::Administrator);
        let label = label.replace(['(', ')', ',', ' '], "");
        let write = || {
            let options = closed().set("write_quota", "100B/s");
            Write::new(case, path, &label, options).of_size(50_000)
        };
        write().expect(None);
        if case.caller.is_admitted() {
            // Each other shard and node learns of the debt with its own first write.
            let refused = (0..8).find_map(|_| write().send().err());
            assert_eq!(refused, Some(case.code(Refusal::OverQuota)), "{path:?}");
        }
    }
}

pub fn size_limit(case: &Case) {
    for &path in Path::all(case.protocol) {
        let small = || {
            Write::new(
                case,
                path,
                "small",
                closed().set("max.message.bytes", "1000"),
            )
        };
        small().of_size(500).expect(None);
        // A snapshot is no record of its topic, so only the broker's limit bounds it.
        let refusal = (path != Path::SaveSnapshot).then_some(Refusal::TooLarge);
        small().of_size(1001).expect(refusal);
        let too_large = Write::new(case, path, "plain", closed()).of_size(RECORD_BYTES_MAX + 1);
        too_large.expect(Some(Refusal::TooLarge));
    }
}

pub fn without_reading(case: &Case) {
    for &path in Path::all(case.protocol) {
        Write::new(case, path, "t", listing(ROOT, &insiders())).expect(None);
    }
}

pub fn idempotence(case: &Case) {
    for &path in Path::all(case.protocol) {
        let write = || Write::new(case, path, "t", closed().set("idempotent", "true"));
        write().expect(match path {
            Path::PublishBatch | Path::PublishRecords | Path::ScheduleRecords | Path::Produce => {
                Some(Refusal::AnonymousProducer)
            }
            // These always name their producer.
            Path::PublishOne
            | Path::TxnPublish
            | Path::TxnPublishRecords
            | Path::TxnAppendStream
            | Path::TxnProduce => None,
            // A version or an id of their own already makes a retry safe.
            Path::AppendStream | Path::SaveSnapshot | Path::PrepareHalf => None,
            Path::Remoting(..) | Path::SendMessage(_) => {
                (!path.is_half()).then_some(Refusal::AnonymousProducer)
            }
        });
        // RocketMQ's producers have no ids.
        if matches!(path, Path::Remoting(..) | Path::SendMessage(_)) {
            continue;
        }
        let named = Write {
            names_producer: true,
            ..write()
        };
        named.expect(None);
    }
}

pub fn timestamps(case: &Case) {
    let now_ms = || SystemTime::UNIX_EPOCH.elapsed().unwrap().as_millis() as i64;
    // A snapshot has no timestamp.
    let paths = Path::all(case.protocol).iter();
    for &path in paths.filter(|path| **path != Path::SaveSnapshot) {
        let (write, before_ms) = (Write::new(case, path, "t", closed()), now_ms());
        write.expect(None);
        if case.caller.is_admitted() {
            let stamped = wait_for("the record", || write.stored()).timestamp;
            let expected = before_ms - 1000..now_ms() + 1000;
            assert!(expected.contains(&stamped), "{path:?}: {stamped}");
        }
    }
}
