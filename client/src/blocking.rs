//! The same client for code without an executor. Each call blocks its thread.

use std::time::Duration;

use async_io::block_on;
use bytes::Bytes;
use millrace_model::acl::Acl;
use millrace_model::queue::QueueDescription;
use millrace_model::quota::{QuotaEntity, QuotaKey};
use millrace_model::timer::{HalfHandle, TimerHandle};
use millrace_wire::v2::extension::{
    HalfDescription as Half, QuotaDescription, TransactionDescription, UserDescription as User,
};

use crate::api::AclFilter;
use crate::cluster::{Cluster, ClusterChange};
use crate::config::Config;
use crate::consumer::{ConsumerConfig, Start};
use crate::error::{Error, SendError};
use crate::filter::Filter;
use crate::find::{FindOptions, Matches};
use crate::group::admin::Group;
use crate::group::membership::GroupConfig;
use crate::half::{Check, HalfConfig};
use crate::producer::config::ProducerConfig;
use crate::producer::delivery::Delivery;
use crate::queue::admin::QueueOptions;
use crate::queue::pop::{Message, PopOptions};
use crate::queue::settle::QueueReceipt;
use crate::queue::worker::{Job, WorkerConfig};
use crate::record::{ConsumedRecord, Record};
use crate::streams::{Appended, Event, ReplayProof, Snapshot, StreamPage};
use crate::subscriber::Subscriber;
use crate::topics::{Page, PartitionOffsets, Topic, TopicOptions};
use crate::transaction::producer::TransactionConfig;
use crate::users::UserOptions;

/// Blocking twins of the wrapped type's async methods.
macro_rules! blocking {
    ($type:ident: $(fn $name:ident($this:ty $(, $arg:ident: $kind:ty)*) -> $output:ty;)*) => {
        impl $type {$(
            #[doc = concat!("See [`crate::", stringify!($type), "::", stringify!($name), "`].")]
            pub fn $name(self: $this $(, $arg: $kind)*) -> Result<$output, Error> {
                block_on(self.0.$name($($arg),*))
            }
        )*}
    };
}

/// See [`crate::Client`].
#[derive(Clone, Debug)]
pub struct Client(crate::api::client::Client);

impl Client {
    /// See [`crate::Client::connect`].
    pub fn connect(config: Config) -> Result<Self, Error> {
        block_on(crate::api::client::Client::connect(config)).map(Self)
    }

    /// The async client inside.
    pub fn as_async(&self) -> &crate::api::client::Client {
        &self.0
    }

    /// See [`crate::Client::producer`].
    pub fn producer(&self, config: ProducerConfig) -> Result<Producer, Error> {
        self.0.producer(config).map(Producer)
    }

    /// See [`crate::Client::consumer`].
    pub fn consumer(&self, config: ConsumerConfig) -> Consumer {
        Consumer(self.0.consumer(config))
    }

    /// See [`crate::Client::group_consumer`].
    pub fn group_consumer(
        &self,
        group: &str,
        topics: &[&str],
        config: GroupConfig,
    ) -> Result<GroupConsumer, Error> {
        block_on(self.0.group_consumer(group, topics, config)).map(GroupConsumer)
    }

    /// See [`crate::Client::transactional_producer`].
    pub fn transactional_producer(
        &self,
        id: &str,
        config: TransactionConfig,
    ) -> Result<TransactionalProducer, Error> {
        block_on(self.0.transactional_producer(id, config)).map(TransactionalProducer)
    }

    /// See [`crate::Client::backup`].
    pub fn backup(&self) -> Result<Backup, Error> {
        block_on(self.0.backup()).map(Backup)
    }

    /// See [`crate::Client::subscribe`].
    pub fn subscribe(&self, topic: &str, partition: u32, group: &str, offset: u64) -> Subscription {
        Subscription(self.0.subscribe(topic, partition, group, offset))
    }
}

/// See [`crate::Backup`].
#[derive(Debug)]
pub struct Backup(crate::backup::Backup);

impl Backup {
    /// See [`crate::Backup::next_bytes`].
    pub fn next_bytes(&mut self) -> Result<Option<Bytes>, Error> {
        block_on(self.0.next_bytes())
    }
}

blocking! { Client:
    fn create_topic(&Self, topic: &str, options: TopicOptions) -> Topic;
    fn alter_topic(&Self, topic: &str, options: TopicOptions) -> Topic;
    fn describe_topic(&Self, topic: &str) -> Topic;
    fn list_topics(&Self) -> Vec<String>;
    fn truncate_topic(&Self, topic: &str) -> ();
    fn delete_topic(&Self, topic: &str) -> ();
    fn partition_count(&Self, topic: &str) -> u32;
    fn partition_offsets(&Self, topic: &str, partition: u32) -> PartitionOffsets;
    fn list_offsets(&Self, topic: &str) -> Vec<PartitionOffsets>;
    fn browse(&Self, topic: &str, partition: u32, from_offset: u64, records_max: u32) -> Page;
    fn recall(&Self, timer: &TimerHandle) -> bool;
    fn prepare_half(&Self, topic: &str, record: Record<'_>, config: &HalfConfig) -> HalfHandle;
    fn commit_half(&Self, half: &HalfHandle) -> u64;
    fn roll_back_half(&Self, half: &HalfHandle) -> ();
    fn poll_checks(&Self, group: &str, wait: std::time::Duration) -> Vec<Check>;
    fn list_halves(&Self, group: Option<&str>, only_parked: bool) -> Vec<Half>;
    fn list_groups(&Self) -> Vec<String>;
    fn describe_group(&Self, group: &str) -> Group;
    fn set_group_filter(&Self, group: &str, filter: &Filter) -> Group;
    fn reset_group(&Self, group: &str, topic: &str, partition: Option<u32>, to: Start) -> Group;
    fn delete_group(&Self, group: &str) -> ();
    fn list_transactions(&Self, includes_finished: bool) -> Vec<TransactionDescription>;
    fn transactions_on(&Self, topic: &str) -> Vec<TransactionDescription>;
    fn describe_transaction(&Self, id: &str) -> TransactionDescription;
    fn abort_transaction(&Self, id: &str) -> TransactionDescription;
    fn add_user(&Self, name: &str, token: &str, options: &UserOptions) -> ();
    fn add_user_without_token(&Self, name: &str, options: &UserOptions) -> ();
    fn alter_user(&Self, name: &str, options: &UserOptions) -> ();
    fn set_user_token(&Self, name: &str, token: &str) -> ();
    fn set_signing_secret(&Self, name: &str, secret: &str) -> ();
    fn remove_signing_secret(&Self, name: &str) -> ();
    fn remove_user(&Self, name: &str) -> ();
    fn list_users(&Self) -> Vec<User>;
    fn add_acls(&Self, acls: &[Acl]) -> ();
    fn remove_acls(&Self, acls: &[Acl]) -> usize;
    fn list_acls(&Self, filter: &AclFilter) -> Vec<Acl>;
    fn register_subscriber(&Self, topic: &str, start: Start, handler: impl FnMut(ConsumedRecord) + Send + 'static) -> Subscriber;
    fn set_quotas(&Self, entity: &QuotaEntity, rates: &[(QuotaKey, &str)]) -> ();
    fn remove_quotas(&Self, entity: &QuotaEntity, keys: &[QuotaKey]) -> ();
    fn list_quotas(&Self) -> Vec<QuotaDescription>;
    fn describe_cluster(&Self) -> Cluster;
    fn wait_until_settled(&Self, limit: Duration) -> Cluster;
    fn change_cluster(&Self, change: ClusterChange) -> ();
    fn elect_leader(&Self, topic: &str, partition: u32, node: u32) -> u32;
    fn reassign_partition(&Self, topic: &str, partition: u32, nodes: &[u32]) -> u32;
}

blocking! { Client:
    fn pop(&Self, topic: &str, group: &str, options: &PopOptions) -> Vec<Message>;
    fn ack(&Self, receipts: &[QueueReceipt]) -> ();
    fn ack_each(&Self, receipts: &[QueueReceipt]) -> Vec<Result<(), Error>>;
    fn nack(&Self, receipts: &[QueueReceipt]) -> ();
    fn nack_each(&Self, receipts: &[QueueReceipt]) -> Vec<Result<(), Error>>;
    fn nack_delayed(&Self, receipts: &[QueueReceipt], delay: Duration) -> ();
    fn nack_delayed_each(&Self, receipts: &[QueueReceipt], delay: Duration) -> Vec<Result<(), Error>>;
    fn dead_letter(&Self, receipts: &[QueueReceipt]) -> ();
    fn dead_letter_each(&Self, receipts: &[QueueReceipt]) -> Vec<Result<(), Error>>;
    fn extend(&Self, receipt: QueueReceipt, invisible: Duration) -> QueueReceipt;
    fn extend_each(&Self, receipts: &[QueueReceipt], invisible: Duration) -> Vec<Result<QueueReceipt, Error>>;
    fn configure_queue(&Self, topic: &str, group: &str, options: &QueueOptions) -> QueueDescription;
    fn redrive(&Self, group: &str, topic: Option<&str>) -> u64;
}

/// See [`crate::Worker`].
#[derive(Clone, Debug)]
pub struct Worker(crate::queue::worker::Worker);

impl Client {
    /// See [`crate::Client::worker`].
    pub fn worker(&self, topic: &str, group: &str, config: WorkerConfig) -> Result<Worker, Error> {
        self.0.worker(topic, group, config).map(Worker)
    }
}

impl Worker {
    /// See [`crate::Worker::release`].
    pub fn release(&self, jobs: Vec<Job>) -> Vec<QueueReceipt> {
        block_on(self.0.release(jobs))
    }
}

blocking! { Worker:
    fn receive(&Self) -> Vec<Job>;
    fn ack(&Self, jobs: Vec<Job>) -> ();
    fn nack(&Self, jobs: Vec<Job>) -> ();
    fn nack_delayed(&Self, jobs: Vec<Job>, delay: Duration) -> ();
    fn dead_letter(&Self, jobs: Vec<Job>) -> ();
}

blocking! { Client:
    fn append_event(&Self, topic: &str, key: &str, version: u64, event: Event<'_>) -> Appended;
    fn stream_version(&Self, topic: &str, key: &str) -> u64;
    fn read_stream(&Self, topic: &str, key: &str, from_version: u64) -> StreamPage;
    fn read_history(&Self, topic: &str, key: &str, from_version: u64, to_version: Option<u64>) -> StreamPage;
    fn save_snapshot(&Self, topic: &str, key: &str, version: u64, state: &str) -> ();
    fn read_snapshot(&Self, topic: &str, key: &str) -> Option<Snapshot>;
    fn prove_stream(&Self, topic: &str, key: &str) -> ReplayProof;
    fn find(&Self, topic: &str, key: &[u8], options: &FindOptions) -> Matches;
}

/// See [`crate::Producer`].
#[derive(Clone, Debug)]
pub struct Producer(crate::producer::handle::Producer);

// These wait for the producer's thread rather than for a socket, so they take
// the cheaper executor.
impl Producer {
    /// See [`crate::Producer::send`], and then [`Delivery::wait`].
    pub fn send(&self, topic: &str, record: Record<'_>) -> Result<Delivery, SendError> {
        futures_lite::future::block_on(self.0.send(topic, record))
    }

    /// See [`crate::Producer::flush`].
    pub fn flush(&self) -> Result<(), SendError> {
        futures_lite::future::block_on(self.0.flush())
    }
}

/// See [`crate::Consumer`].
#[derive(Debug)]
pub struct Consumer(crate::consumer::Consumer);

impl Consumer {
    /// See [`crate::Consumer::assign`].
    pub fn assign(&mut self, topic: &str, partition: u32, offset: u64) {
        self.0.assign(topic, partition, offset);
    }

    /// See [`crate::Consumer::unassign`].
    pub fn unassign(&mut self, topic: &str, partition: u32) {
        self.0.unassign(topic, partition);
    }

    /// See [`crate::Consumer::position`].
    pub fn position(&self, topic: &str, partition: u32) -> Option<u64> {
        self.0.position(topic, partition)
    }
}

blocking! { Consumer:
    fn assign_topic(&mut Self, topic: &str, start: Start) -> ();
    fn fetch(&mut Self) -> Vec<ConsumedRecord>;
}

/// See [`crate::GroupConsumer`].
#[derive(Debug)]
pub struct GroupConsumer(crate::group::consumer::GroupConsumer);

impl GroupConsumer {
    /// See [`crate::GroupConsumer::assignment`].
    pub fn assignment(&self) -> Vec<(&str, u32)> {
        self.0.assignment()
    }

    /// See [`crate::GroupConsumer::position`].
    pub fn position(&self, topic: &str, partition: u32) -> Option<u64> {
        self.0.position(topic, partition)
    }

    /// See [`crate::GroupConsumer::skipped`].
    pub fn skipped(&self) -> u64 {
        self.0.skipped()
    }

    /// See [`crate::GroupConsumer::rewind`].
    pub fn rewind(&mut self) {
        self.0.rewind();
    }

    /// See [`crate::GroupConsumer::close`].
    pub fn close(self) -> Result<(), Error> {
        block_on(self.0.close())
    }
}

blocking! { GroupConsumer:
    fn fetch(&mut Self) -> Vec<ConsumedRecord>;
    fn commit(&mut Self) -> ();
    fn commit_records(&mut Self, records: &[ConsumedRecord]) -> ();
}

/// See [`crate::TransactionalProducer`].
#[derive(Debug)]
pub struct TransactionalProducer(crate::transaction::producer::TransactionalProducer);

impl TransactionalProducer {
    /// See [`crate::TransactionalProducer::begin`].
    pub fn begin(&mut self) -> Result<Transaction, Error> {
        block_on(self.0.begin()).map(Transaction)
    }
}

/// See [`crate::Transaction`].
#[derive(Debug)]
pub struct Transaction(pub(crate) crate::transaction::producer::Transaction);

impl Transaction {
    /// See [`crate::Transaction::send_offsets`].
    pub fn send_offsets(&mut self, consumer: &mut GroupConsumer) -> Result<(), Error> {
        block_on(self.0.send_offsets(&mut consumer.0))
    }
}

blocking! { Transaction:
    fn send(&mut Self, topic: &str, record: Record<'_>) -> ();
    fn ack(&mut Self, receipts: &[QueueReceipt]) -> ();
    fn append_event(&mut Self, topic: &str, key: &str, version: u64, event: Event<'_>) -> ();
    fn flush(&mut Self) -> ();
    fn commit(&mut Self) -> ();
    fn abort(&mut Self) -> ();
}

/// See [`crate::Subscription`].
#[derive(Debug)]
pub struct Subscription(crate::subscription::Subscription);

impl Subscription {
    /// See [`crate::Subscription::filter`].
    #[must_use]
    pub fn filter(self, filter: Filter) -> Self {
        Self(self.0.filter(filter))
    }

    /// See [`crate::Subscription::position`].
    pub fn position(&self) -> u64 {
        self.0.position()
    }
}

blocking! { Subscription:
    fn receive(&mut Self) -> Vec<ConsumedRecord>;
}
