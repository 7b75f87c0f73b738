//! The client itself, and the producers and consumers that it starts.

use crate::config::Config;
use crate::consumer::{Consumer, ConsumerConfig, Start};
use crate::error::Error;
use crate::group::consumer::GroupConsumer;
use crate::group::membership::GroupConfig;
use crate::pool::Pool;
use crate::producer::config::ProducerConfig;
use crate::producer::handle::Producer;
use crate::record::ConsumedRecord;
use crate::subscriber::Subscriber;
use crate::subscription::Subscription;
use crate::transaction::producer::{TransactionConfig, TransactionalProducer};

/// A way to the brokers. Clones are cheap and share their connections.
#[derive(Clone)]
pub struct Client {
    pub(super) pool: Pool,
}

impl std::fmt::Debug for Client {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Client").field(&self.pool).finish()
    }
}

impl Client {
    /// Connects to the first server that answers, and learns its cluster's other nodes from it.
    /// Each is tried once, so that a wrong address fails at once; later calls reconnect with
    /// back-off.
    pub async fn connect(config: Config) -> Result<Self, Error> {
        let pool = Pool::connect(config).await?;
        Ok(Self { pool })
    }

    /// The settings in use.
    pub fn config(&self) -> &Config {
        self.pool.config()
    }

    /// Starts a producer.
    pub fn producer(&self, config: ProducerConfig) -> Result<Producer, Error> {
        Producer::start(&self.pool, config)
    }

    /// A consumer with no partitions yet.
    pub fn consumer(&self, config: ConsumerConfig) -> Consumer {
        Consumer::new(&self.pool, config)
    }

    /// Joins `group`, which reads `topics`. A single topic that holds `*` or `?` is a pattern.
    /// All members must name the same topics. The first fixes the group's filter, and one with
    /// another gets `filter_conflict`.
    pub async fn group_consumer(
        &self,
        group: &str,
        topics: &[&str],
        config: GroupConfig,
    ) -> Result<GroupConsumer, Error> {
        GroupConsumer::join(&self.pool, group, topics, config).await
    }

    /// Takes a transactional id. Its previous holder is fenced, and its open transaction aborted.
    pub async fn transactional_producer(
        &self,
        id: &str,
        config: TransactionConfig,
    ) -> Result<TransactionalProducer, Error> {
        TransactionalProducer::new(&self.pool, id, config).await
    }

    /// Streams a partition from `offset`, or from `group`'s commit if that is
    /// later. A newer stream of the same group and partition ends this one.
    /// Nothing is sent before the first [`Subscription::receive`].
    pub fn subscribe(&self, topic: &str, partition: u32, group: &str, offset: u64) -> Subscription {
        Subscription::new(&self.pool, topic, partition, group, offset)
    }

    /// Calls `handler` with every record of `topic` from `start` on, in each partition's order.
    ///
    /// Each subscriber has a thread and a position of its own, so a slow one holds up nobody, and
    /// misses nothing that the topic retains. Positions are not stored: a group does that.
    pub async fn register_subscriber(
        &self,
        topic: &str,
        start: Start,
        handler: impl FnMut(ConsumedRecord) + Send + 'static,
    ) -> Result<Subscriber, Error> {
        Subscriber::start(&self.pool, topic, start, handler).await
    }
}
