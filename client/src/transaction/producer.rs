//! Records and a group's offsets that are committed together or not at all.
//!
//! - Each transaction has an epoch of its own, so a request that comes late cannot join the next.
//! - Once a write has failed, or was dropped under way, the transaction can only be aborted.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use futures_lite::future::try_zip;
use millrace_model::batch::BatchBuilder;
use millrace_model::queue::QUEUE_BATCH_MAX;
use millrace_model::topic::partition_for_key;
use millrace_wire::v2::extension::PublishRecords;
use millrace_wire::v2::{self, Acks, Command, OkLine, RequestWriter};

use crate::error::Error;
use crate::group::consumer::GroupConsumer;
use crate::nodes::Route;
use crate::pool::{Pool, Repeat};
use crate::producer::handle::check_size;
use crate::queue::settle::{self, QueueReceipt};
use crate::record::{Record, now_ms};
use crate::streams::Event;
use crate::sync::lock;
use crate::topics::{self, next_with_leader};

/// A transaction sends what it has buffered before that passes this.
const BUFFER_BYTES_MAX: usize = 1 << 20;
/// After this a topic's partitions and leaders are looked up again.
const LEADERS_LIFETIME: Duration = Duration::from_secs(30);
const TOPICS_MAX: usize = 1024;

/// How a [`TransactionalProducer`] runs its transactions.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct TransactionConfig {
    /// How long a transaction may stay open before the broker aborts it. At most the broker's
    /// `max_transaction_timeout`, an hour by default.
    /// Default: 60 s.
    pub timeout: Duration,
}

impl Default for TransactionConfig {
    fn default() -> Self {
        Self {
            timeout: Duration::from_secs(60),
        }
    }
}

/// When each topic was looked up, and its partitions' leaders.
type Leaders = Arc<Mutex<BTreeMap<String, (Instant, Arc<[Route]>)>>>;

#[derive(Clone, Debug)]
struct Identity {
    pool: Pool,
    id: Arc<str>,
    producer: i64,
    epoch: i64,
    leaders: Leaders,
}

/// The one holder of a transactional id. It runs one transaction at a time.
#[derive(Debug)]
pub struct TransactionalProducer {
    identity: Identity,
    config: TransactionConfig,
}

impl TransactionalProducer {
    pub(crate) async fn new(
        pool: &Pool,
        id: &str,
        config: TransactionConfig,
    ) -> Result<Self, Error> {
        let identity = Identity {
            pool: pool.clone(),
            id: id.into(),
            producer: -1,
            epoch: -1,
            leaders: Leaders::default(),
        };
        let mut producer = TransactionalProducer { identity, config };
        producer.init(false).await?;
        Ok(producer)
    }

    /// Begins a transaction, and aborts the one before if that is still open. It fails with
    /// `producer_fenced` once another producer has taken the id.
    pub async fn begin(&mut self) -> Result<Transaction, Error> {
        self.init(true).await?;
        Ok(Transaction {
            identity: self.identity.clone(),
            sequence: 1,
            batches: BTreeMap::new(),
            buffered_bytes: 0,
            turn: fastrand::u32(..),
            failure: None,
        })
    }

    async fn init(&mut self, begins: bool) -> Result<(), Error> {
        let own = &mut self.identity;
        let reply = (own.pool).call(Command::INIT_PRODUCER_ID, Repeat::Always, |request| {
            request.field("transactional_id", &own.id);
            request.field("timeout_ms", self.config.timeout.as_millis());
            if begins {
                request.field("held_producer_id", own.producer);
                request.field("held_epoch", own.epoch).field("begin", true);
            }
        });
        let reply = reply.await?;
        let line = OkLine::decode(&reply)?;
        (own.producer, own.epoch) = (line.parse("producerId")?, line.parse("epoch")?);
        Ok(())
    }
}

/// One transaction. If it is dropped while open, the next [`TransactionalProducer::begin`] or its
/// timeout aborts it.
#[derive(Debug)]
pub struct Transaction {
    identity: Identity,
    sequence: u64,
    /// By topic and partition, each with its leader.
    batches: BTreeMap<(String, u32), (Route, BatchBuilder)>,
    buffered_bytes: usize,
    /// Picks the partition of records without a key, until the next flush.
    turn: u32,
    failure: Option<Error>,
}

impl Transaction {
    /// Adds a record. It is buffered, and sent by [`Transaction::commit`] at the latest.
    pub async fn send(&mut self, topic: &str, record: Record<'_>) -> Result<(), Error> {
        if record.when.is_some() {
            return Err(Error::Invalid(
                "a transaction cannot hold a delayed record".into(),
            ));
        }
        let bytes = record.encoded_bytes_max();
        if self.buffered_bytes + bytes > BUFFER_BYTES_MAX {
            self.flush().await?;
        }
        self.begin_write()?;
        let result = self.buffer(topic, &record, bytes).await;
        self.end_write(result)
    }

    /// Sends what is buffered, and waits until it is stored.
    pub async fn flush(&mut self) -> Result<(), Error> {
        self.begin_write()?;
        let result = self.send_buffered().await;
        self.end_write(result)
    }

    /// Adds the positions that `consumer` has read up to. If the group rebalances between the
    /// reading and the commit, one of the two calls fails. After an abort, call
    /// [`GroupConsumer::rewind`].
    pub async fn send_offsets(&mut self, consumer: &mut GroupConsumer) -> Result<(), Error> {
        self.begin_write()?;
        let sent = consumer.send_positions(|request| self.write_fields(request));
        let result = sent.await;
        self.end_write(result)
    }

    /// Commits. Once this succeeds, a reader that starts sees everything in the transaction.
    ///
    /// After an error for which [`Error::is_retryable`] holds, the outcome may be unknown: call it
    /// again, or abort, which fails if the commit went through. If it was the last records that
    /// failed, only an abort is left, and a second call says so.
    pub async fn commit(&mut self) -> Result<(), Error> {
        self.flush().await?;
        self.end("commit").await
    }

    /// Drops what is buffered and undoes what was sent. It fails if a commit has gone through.
    pub async fn abort(&mut self) -> Result<(), Error> {
        self.batches.clear();
        self.end("abort").await
    }

    /// Acknowledges messages if this transaction commits. Until it ends, their leases do not. If a
    /// receipt is refused, the broker aborts the transaction.
    pub async fn ack(&mut self, receipts: &[QueueReceipt]) -> Result<(), Error> {
        self.begin_write()?;
        let result = self.send_receipts(receipts).await;
        self.end_write(result)
    }

    async fn send_receipts(&self, receipts: &[QueueReceipt]) -> Result<(), Error> {
        for sent in settle::runs(receipts).chunks(QUEUE_BATCH_MAX as usize) {
            let reply = self
                .identity
                .pool
                .call(Command::TXN_ACK, Repeat::Always, |request| {
                    self.write_fields(request.bytes("receipts", &settle::encode(receipts, sent)));
                });
            reply.await?;
        }
        Ok(())
    }

    /// As [`Client::append_event`](crate::Client::append_event), but the event counts only once this commits. Until it ends,
    /// others who append to the stream get `stream_version_reserved`.
    pub async fn append_event(
        &mut self,
        topic: &str,
        key: &str,
        version: u64,
        event: Event<'_>,
    ) -> Result<(), Error> {
        // Buffered records have lower sequence numbers, and may be for the same partition.
        self.flush().await?;
        self.begin_write()?;
        let (sequence, pool) = (self.next_sequence(1), &self.identity.pool);
        let reply = pool.call(Command::TXN_APPEND_STREAM, Repeat::Always, |request| {
            self.write_fields(request);
            request.field("topic", topic).field("key", key);
            request
                .field("expected_version", version)
                .field("seqNum", sequence);
            event.write_fields(request);
        });
        let result = reply.await.map(drop);
        self.end_write(result)
    }

    /// Adds the fields that name this transaction.
    fn write_fields(&self, request: &mut RequestWriter<'_>) {
        let own = &self.identity;
        request.field("transactional_id", &own.id);
        request.field("producerId", own.producer);
        request.field("epoch", own.epoch);
    }

    /// Takes this many sequence numbers, and returns the first.
    fn next_sequence(&mut self, count: u32) -> u64 {
        self.sequence += u64::from(count);
        self.sequence - u64::from(count)
    }

    /// Fails if an earlier write did. Until [`Transaction::end_write`], this one counts as failed.
    fn begin_write(&mut self) -> Result<(), Error> {
        if let Some(failure) = &self.failure {
            return Err(failure.clone());
        }
        let dropped = "a write was dropped under way, so the transaction can only be aborted";
        self.failure = Some(Error::Invalid(dropped.into()));
        Ok(())
    }

    fn end_write<T>(&mut self, result: Result<T, Error>) -> Result<T, Error> {
        self.failure = result.as_ref().err().map(|error| {
            Error::Invalid(format!(
                "the transaction can only be aborted, after: {error}"
            ))
        });
        result
    }

    async fn end(&self, result: &str) -> Result<(), Error> {
        let pool = &self.identity.pool;
        let ended = pool.call(Command::END_TXN, Repeat::Always, |request| {
            self.write_fields(request);
            request.field("result", result);
        });
        ended.await.map(drop)
    }

    async fn buffer(
        &mut self,
        topic: &str,
        record: &Record<'_>,
        bytes: usize,
    ) -> Result<(), Error> {
        check_size(bytes).map_err(Error::Invalid)?;
        let leaders = self.identity.leaders(topic).await?;
        let partition = match (record.partition, record.key) {
            (Some(partition), _) => partition,
            (None, Some(key @ [_, ..])) => partition_for_key(key, leaders.len() as u32),
            (None, _) => next_with_leader(&leaders, self.turn),
        };
        let start = || {
            let mut batch = BatchBuilder::new();
            let epoch = self.identity.epoch.try_into().unwrap_or(i16::MAX);
            batch.set_producer(self.identity.producer, epoch, -1);
            batch.set_transactional();
            (leaders.get(partition as usize).cloned().flatten(), batch)
        };
        let entry = self.batches.entry((topic.to_owned(), partition));
        let (_, batch) = entry.or_insert_with(start);
        let timestamp_ms = record.timestamp_ms.unwrap_or_else(now_ms);
        batch.push(timestamp_ms, record.key, record.value, &record.headers);
        self.buffered_bytes += bytes;
        Ok(())
    }

    async fn send_buffered(&mut self) -> Result<(), Error> {
        (self.buffered_bytes, self.turn) = (0, self.turn.wrapping_add(1));
        let batches = std::mem::take(&mut self.batches).into_iter();
        let numbered = batches.map(|batch| (self.next_sequence(batch.1.1.count()), batch));
        let queue = Mutex::new(Vec::from_iter(numbered));
        let next = || lock(&queue).pop();
        let work = || async {
            while let Some((sequence, (to, batch))) = next() {
                self.identity.publish(to, batch, sequence).await?;
            }
            Ok::<(), Error>(())
        };
        // As many at once as the client keeps connections to a node.
        let all = try_zip(try_zip(work(), work()), try_zip(work(), work()));
        all.await.map(drop)
    }
}

impl Identity {
    async fn leaders(&self, topic: &str) -> Result<Arc<[Route]>, Error> {
        let known = lock(&self.leaders).get(topic).cloned();
        if let Some((_, leaders)) = known.filter(|(at, _)| at.elapsed() < LEADERS_LIFETIME) {
            return Ok(leaders);
        }
        let leaders: Arc<[Route]> = topics::leaders(&self.pool, topic).await?.into();
        let mut known = lock(&self.leaders);
        if known.len() >= TOPICS_MAX {
            known.pop_first();
        }
        known.insert(topic.to_owned(), (Instant::now(), leaders.clone()));
        Ok(leaders)
    }

    async fn publish(
        &self,
        (topic, partition): (String, u32),
        (leader, batch): (Route, BatchBuilder),
        sequence: u64,
    ) -> Result<(), Error> {
        let (batch, mut payload, mut route) = (batch.finish(), Vec::new(), leader.clone());
        let request = PublishRecords {
            topic: &topic,
            partition,
            acks: Acks::All,
            idempotent: true,
            producer: v2::Producer {
                id: &self.id,
                epoch: self.epoch,
                sequence,
            },
            batch: &batch,
        };
        request.encode(&mut payload);
        let command = Command::TXN_PUBLISH_RECORDS;
        let sent = (self.pool).call_at::<1>(&mut route, command, Repeat::Always, &payload);
        let result = sent.await.map(drop);
        if result.is_err() || route != leader {
            lock(&self.leaders).remove(&topic);
        }
        result
    }
}
