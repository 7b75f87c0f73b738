//! The Kafka protocol, for any broker that speaks it: the topic, its leaders and its offsets.
//!
//! Setting up retries what Kafka calls retriable. The measurement retries nothing, so a leader
//! that moves during a run fails it.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use kafka_protocol::ResponseError;
use kafka_protocol::messages::create_topics_request::{CreatableTopic, CreatableTopicConfig};
use kafka_protocol::messages::list_offsets_request::{ListOffsetsPartition, ListOffsetsTopic};
use kafka_protocol::messages::metadata_request::MetadataRequestTopic;
use kafka_protocol::messages::{
    AddPartitionsToTxnRequest, BrokerId, CreateTopicsRequest, DeleteTopicsRequest, EndTxnRequest,
    FetchRequest, FindCoordinatorRequest, InitProducerIdRequest, ListOffsetsRequest,
    MetadataRequest, MetadataResponse, ProduceRequest, TopicName, TransactionalId,
};
use kafka_protocol::protocol::Request;

use super::call::{self, Failure, TIMEOUT_MS, Versions, check, only, text};
use super::transaction::Identity;
use super::{fetch, produce};
use crate::cli::bench::args::{Compression, Plan};
use crate::cli::bench::error::BenchError;
use crate::cli::bench::protocol::traits::{Fetcher, FrameBytes, Protocol, Publisher, bad_reply};
use crate::cli::bench::socket::{BROKER_TIMEOUT, Socket, resolve};

const RETRY_PAUSE: Duration = Duration::from_millis(50);
/// The `--set` key that Kafka takes as a field of the request, not as a config.
const REPLICATION_KEY: &str = "replication_factor";
/// The times by which ListOffsets names the two ends of a partition.
const EARLIEST: i64 = -2;
const LATEST: i64 = -1;
const TRANSACTION_KEY: i8 = 1;

pub struct Kafka {
    plan: Arc<Plan>,
    server: SocketAddr,
    topic: TopicName,
    /// Those of `server`. The other brokers are taken to have the same.
    versions: Versions,
    interrupted: Arc<AtomicBool>,
}

fn address_of(metadata: &MetadataResponse, node: BrokerId) -> Option<Result<SocketAddr, Failure>> {
    let broker = metadata.brokers.iter().find(|it| it.node_id == node)?;
    let address = match broker.host.contains(':') {
        true => format!("[{}]:{}", broker.host, broker.port),
        false => format!("{}:{}", broker.host, broker.port),
    };
    Some(resolve(&address).map_err(Failure::from))
}

impl Kafka {
    pub fn new(
        plan: &Arc<Plan>,
        server: SocketAddr,
        interrupted: &Arc<AtomicBool>,
    ) -> Result<Self, BenchError> {
        Ok(Self {
            plan: plan.clone(),
            server,
            topic: text(&plan.topic).into(),
            versions: Versions::ask(plan, server)?,
            interrupted: interrupted.clone(),
        })
    }

    /// One request, on a connection of its own.
    fn call<R: Request>(
        &self,
        server: SocketAddr,
        version: i16,
        request: &R,
    ) -> Result<R::Response, BenchError> {
        call::exchange(&mut self.connect(server)?, version, request)
    }

    fn retry<T>(&self, attempt: impl Fn() -> Result<T, Failure>) -> Result<T, BenchError> {
        let deadline = Instant::now() + BROKER_TIMEOUT;
        loop {
            match attempt() {
                Err(failure) if failure.is_retriable() && Instant::now() < deadline => {}
                outcome => return Ok(outcome?),
            }
            if self.interrupted.load(Relaxed) {
                return Err(BenchError::Interrupted);
            }
            std::thread::sleep(RETRY_PAUSE);
        }
    }

    fn metadata(&self) -> Result<MetadataResponse, BenchError> {
        let topic = MetadataRequestTopic::default().with_name(Some(self.topic.clone()));
        let request = MetadataRequest::default()
            .with_topics(Some(vec![topic]))
            .with_allow_auto_topic_creation(false);
        // Before version 4, asking about a topic may create it.
        let version = self.versions.pick::<MetadataRequest>(4..=12)?;
        self.call(self.server, version, &request)
    }

    fn controller(&self) -> Result<SocketAddr, Failure> {
        let metadata = self.metadata()?;
        address_of(&metadata, metadata.controller_id).unwrap_or(Ok(self.server))
    }

    fn find_leaders(&self) -> Result<Vec<SocketAddr>, Failure> {
        let metadata = self.metadata()?;
        let topic = only(&metadata.topics)?;
        check(topic.error_code, None)?;
        let mut partitions: Vec<_> = topic.partitions.iter().collect();
        partitions.sort_by_key(|partition| partition.partition_index);
        let leaderless = || Failure::Refused(ResponseError::LeaderNotAvailable, None);
        let (mut addresses, mut leaders) = (BTreeMap::new(), Vec::new());
        for (index, partition) in (0..).zip(partitions) {
            if partition.partition_index != index {
                return Err(leaderless());
            }
            let node = partition.leader_id;
            let address = match addresses.get(&node) {
                Some(address) => *address,
                None => address_of(&metadata, node).ok_or_else(leaderless)??,
            };
            addresses.insert(node, address);
            leaders.push(address);
        }
        if leaders.is_empty() {
            return Err(leaderless());
        }
        Ok(leaders)
    }

    /// One end of every partition. Only a leader that is ready to serve answers this.
    fn find_ends(&self, leaders: &[SocketAddr], end: i64) -> Result<Vec<u64>, Failure> {
        let version = self.versions.pick::<ListOffsetsRequest>(1..=7)?;
        let mut by_leader = BTreeMap::<_, Vec<_>>::new();
        for (index, leader) in (0..).zip(leaders) {
            let partition = ListOffsetsPartition::default()
                .with_partition_index(index)
                .with_timestamp(end);
            by_leader.entry(*leader).or_default().push(partition);
        }
        let mut offsets = vec![None; leaders.len()];
        for (leader, partitions) in by_leader {
            let topic = ListOffsetsTopic::default()
                .with_name(self.topic.clone())
                .with_partitions(partitions);
            let request = ListOffsetsRequest::default()
                .with_replica_id(BrokerId(-1))
                .with_topics(vec![topic]);
            for partition in &only(&self.call(leader, version, &request)?.topics)?.partitions {
                check(partition.error_code, None)?;
                if let Some(offset) = offsets.get_mut(partition.partition_index as usize) {
                    *offset = u64::try_from(partition.offset).ok();
                }
            }
        }
        let offsets: Option<Vec<u64>> = offsets.into_iter().collect();
        Ok(offsets.ok_or_else(|| bad_reply("a partition's offset is missing"))?)
    }

    fn new_topic(&self, version: i16) -> Result<CreatableTopic, BenchError> {
        let args = &self.plan.args;
        let partitions = i32::try_from(args.partitions)
            .map_err(|_| BenchError::Flags("--partitions is too large".to_owned()))?;
        // From version 4, -1 asks for the broker's default.
        let mut topic = CreatableTopic::default()
            .with_name(self.topic.clone())
            .with_num_partitions(partitions)
            .with_replication_factor(if version >= 4 { -1 } else { 1 });
        for (key, value) in &args.set {
            if key == REPLICATION_KEY {
                topic.replication_factor = value
                    .parse()
                    .map_err(|_| BenchError::Flags(format!("{key} is a number, not {value:?}")))?;
            } else {
                let config = CreatableTopicConfig::default()
                    .with_name(text(key))
                    .with_value(Some(text(value)));
                topic.configs.push(config);
            }
        }
        Ok(topic)
    }

    fn take_transactional_id(&self, producer: u32) -> Result<Identity, BenchError> {
        let id = TransactionalId(text(&format!("bench-{:08x}-{producer}", self.plan.run)));
        let find = FindCoordinatorRequest::default()
            .with_key(id.0.clone())
            .with_key_type(TRANSACTION_KEY);
        let init = InitProducerIdRequest::default()
            .with_transactional_id(Some(id.clone()))
            .with_transaction_timeout_ms(TIMEOUT_MS);
        let find_version = self.versions.pick::<FindCoordinatorRequest>(1..=3)?;
        let init_version = self.versions.pick::<InitProducerIdRequest>(0..=4)?;
        let (coordinator, producer) = self.retry(|| {
            let found = self.call(self.server, find_version, &find)?;
            check(found.error_code, found.error_message.as_deref())?;
            let absent = Failure::Refused(ResponseError::CoordinatorNotAvailable, None);
            let coordinator = address_of(&self.metadata()?, found.node_id).ok_or(absent)??;
            let reply = self.call(coordinator, init_version, &init)?;
            check(reply.error_code, None)?;
            Ok((coordinator, (reply.producer_id.0, reply.producer_epoch)))
        })?;
        Ok(Identity {
            id,
            producer,
            coordinator,
            topic: self.topic.clone(),
            add_version: self.versions.pick::<AddPartitionsToTxnRequest>(0..=3)?,
            end_version: self.versions.pick::<EndTxnRequest>(0..=3)?,
        })
    }

    fn new_producer_id(&self) -> Result<(i64, i16), BenchError> {
        let version = self.versions.pick::<InitProducerIdRequest>(0..=4)?;
        let request = InitProducerIdRequest::default()
            .with_transactional_id(None)
            .with_transaction_timeout_ms(TIMEOUT_MS);
        self.retry(|| {
            let reply = self.call(self.server, version, &request)?;
            check(reply.error_code, None)?;
            Ok((reply.producer_id.0, reply.producer_epoch))
        })
    }
}

impl Protocol for Kafka {
    fn offsets(&self) -> Result<Option<Vec<Range<u64>>>, BenchError> {
        self.retry(|| {
            let leaders = match self.find_leaders() {
                Err(Failure::Refused(ResponseError::UnknownTopicOrPartition, _)) => {
                    return Ok(None);
                }
                leaders => leaders?,
            };
            let starts = self.find_ends(&leaders, EARLIEST)?.into_iter();
            let ends = self.find_ends(&leaders, LATEST)?;
            Ok(Some(starts.zip(ends).map(|(a, b)| a..b).collect()))
        })
    }

    fn create_topic(&self) -> Result<(), BenchError> {
        let version = self.versions.pick::<CreateTopicsRequest>(2..=7)?;
        let request = CreateTopicsRequest::default()
            .with_topics(vec![self.new_topic(version)?])
            .with_timeout_ms(TIMEOUT_MS);
        self.retry(|| {
            let reply = self.call(self.controller()?, version, &request)?;
            let topic = only(&reply.topics)?;
            check(topic.error_code, topic.error_message.as_deref())
        })?;
        // The controller answers before the brokers have heard of the topic.
        self.retry(|| match self.find_leaders()?.len() {
            known if known == self.plan.args.partitions as usize => Ok(()),
            _ => Err(Failure::Refused(ResponseError::LeaderNotAvailable, None)),
        })
    }

    fn delete_topic(&self) -> Result<(), BenchError> {
        let version = self.versions.pick::<DeleteTopicsRequest>(1..=5)?;
        let request = DeleteTopicsRequest::default()
            .with_topic_names(vec![self.topic.clone()])
            .with_timeout_ms(TIMEOUT_MS);
        self.retry(|| {
            let reply = self.call(self.controller()?, version, &request)?;
            let topic = only(&reply.responses)?;
            match check(topic.error_code, topic.error_message.as_deref()) {
                Err(Failure::Refused(ResponseError::UnknownTopicOrPartition, _)) => Ok(()),
                outcome => outcome,
            }
        })
    }

    fn leaders(&self, partitions: usize) -> Result<Vec<SocketAddr>, BenchError> {
        let mut leaders = self.retry(|| self.find_leaders())?;
        if leaders.len() < partitions {
            return Err(bad_reply("the topic has lost partitions"));
        }
        leaders.truncate(partitions);
        Ok(leaders)
    }

    fn connect(&self, leader: SocketAddr) -> Result<Socket, BenchError> {
        call::connect(&self.plan, leader)
    }

    fn frame_bytes(&self) -> FrameBytes {
        call::frame_bytes
    }

    fn publisher(&self, number: u32, values: &[&[u8]]) -> Result<Box<dyn Publisher>, BenchError> {
        let args = &self.plan.args;
        let oldest = match args.compression {
            Compression::Zstd => 7,
            _ => 3,
        };
        let version = self.versions.pick::<ProduceRequest>(oldest..=11)?;
        let identity = args.transaction.map(|_| self.take_transactional_id(number));
        let identity = identity.transpose()?;
        let producer = match &identity {
            Some(identity) => Some(identity.producer),
            None => args
                .idempotent
                .then(|| self.new_producer_id())
                .transpose()?,
        };
        let template = produce::Template::new(&self.plan, version, producer, identity, values)?;
        Ok(Box::new(template))
    }

    fn fetcher(&self) -> Result<Box<dyn Fetcher>, BenchError> {
        Ok(Box::new(fetch::Poller {
            topic: self.topic.clone(),
            version: self.versions.pick::<FetchRequest>(fetch::VERSIONS)?,
        }))
    }
}
