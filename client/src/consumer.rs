//! Reading chosen partitions, with a long poll and one fetch ahead.
//!
//! - A position moves only when its records are handed to the caller, so
//!   `fetch` can be dropped at any point and a lost connection repeats nothing.
//! - At most one request is outstanding. A change of positions abandons it.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use millrace_wire::batch;
use millrace_wire::compression::decompress;
use millrace_wire::v2::Command;
use millrace_wire::v2::extension::{
    FETCH_PARTITIONS_MAX, FetchPosition, FetchRecords, FetchedData, decode_fetch_reply,
};

use crate::connection::Connection;
use crate::retry::{Retries, within};
use crate::{Client, Codec, ConsumedRecord, Error};

/// The longest wait that a broker accepts.
const WAIT_MAX: Duration = Duration::from_secs(30);
/// One batch may expand to this.
const EXPANDED_BATCH_BYTES_MAX: usize = 256 * 1024 * 1024;
/// Once a reply has expanded to this, its other batches are fetched again later.
const EXPANDED_REPLY_BYTES: usize = 64 * 1024 * 1024;

/// How a [`Consumer`] fetches.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ConsumerConfig {
    /// How long `fetch` waits for a record; at most 30 s. Default: 5 s.
    pub wait: Duration,
    /// The size of one reply, which its first batch may exceed. Default: 2 MiB.
    pub fetch_bytes_max: u32,
}

impl Default for ConsumerConfig {
    fn default() -> Self {
        Self {
            wait: Duration::from_secs(5),
            fetch_bytes_max: 2 * 1024 * 1024,
        }
    }
}

/// Where reading begins.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Start {
    /// At the oldest record still kept.
    Earliest,
    /// After the newest record.
    Latest,
    /// At this offset.
    Offset(u64),
}

/// Reads the partitions assigned to it, each in order. It commits nothing.
pub struct Consumer {
    client: Client,
    config: ConsumerConfig,
    /// The next offset of each assigned partition.
    positions: BTreeMap<(Arc<str>, u32), u64>,
    connection: Option<Connection>,
    outstanding: Option<u64>,
    /// A partition's error that came in the same reply as others' records.
    held_error: Option<Error>,
    /// Rotates which partition has first call on a reply's bytes.
    turn: usize,
}

impl Client {
    /// A consumer with no partitions yet.
    pub fn consumer(&self, config: ConsumerConfig) -> Consumer {
        Consumer {
            client: self.clone(),
            config,
            positions: BTreeMap::new(),
            connection: None,
            outstanding: None,
            held_error: None,
            turn: 0,
        }
    }
}

impl Consumer {
    /// Reads a partition from `offset`. If it is assigned already, this seeks.
    pub fn assign(&mut self, topic: &str, partition: u32, offset: u64) {
        self.abandon_request();
        self.positions.insert((topic.into(), partition), offset);
    }

    /// Assigns every partition that `topic` has now.
    pub async fn assign_topic(&mut self, topic: &str, start: Start) -> Result<(), Error> {
        for range in self.client.list_offsets(topic).await? {
            let offset = match start {
                Start::Earliest => range.earliest,
                Start::Latest => range.end,
                Start::Offset(offset) => offset,
            };
            self.assign(topic, range.partition, offset);
        }
        Ok(())
    }

    /// Stops reading a partition.
    pub fn unassign(&mut self, topic: &str, partition: u32) {
        if self.positions.remove(&(topic.into(), partition)).is_some() {
            self.abandon_request();
        }
    }

    /// The offset after everything returned so far from an assigned partition.
    pub fn position(&self, topic: &str, partition: u32) -> Option<u64> {
        self.positions.get(&(topic.into(), partition)).copied()
    }

    /// The next records, or none if the wait passes first.
    ///
    /// It reconnects and retries for up to the request timeout, and may be
    /// called again after any error. `OFFSET_OUT_OF_RANGE` names a partition
    /// whose position is gone, and repeats until that is assigned anew.
    /// `topic_lifecycle_pending` says that a topic was truncated during the wait.
    pub async fn fetch(&mut self) -> Result<Vec<ConsumedRecord>, Error> {
        let mut retries = None;
        loop {
            match self.fetch_once().await {
                Ok(records) => return Ok(records),
                Err(error) => {
                    let retries = retries.get_or_insert_with(|| Retries::new(self.client.config()));
                    retries.pause_after(error).await?;
                }
            }
        }
    }

    /// One attempt at [`Consumer::fetch`].
    pub(crate) async fn fetch_once(&mut self) -> Result<Vec<ConsumedRecord>, Error> {
        if !(1..=FETCH_PARTITIONS_MAX).contains(&self.positions.len()) {
            let why = format!("a consumer needs 1 to {FETCH_PARTITIONS_MAX} partitions");
            return Err(Error::Invalid(why));
        }
        if let Some(error) = self.held_error.take() {
            return Err(error);
        }
        let config = self.client.config();
        let limit = config.request_timeout.saturating_add(self.wait());
        match within(limit, self.receive()).await {
            Ok(reply) => self.accept(&reply),
            Err(error) => {
                (self.connection, self.outstanding) = (None, None);
                Err(error)
            }
        }
    }

    pub(crate) fn wait(&self) -> Duration {
        self.config.wait.min(WAIT_MAX)
    }

    fn abandon_request(&mut self) {
        self.held_error = None;
        if self.outstanding.take().is_some() {
            self.connection = None;
        }
    }

    async fn receive(&mut self) -> Result<Bytes, Error> {
        if self.connection.is_none() {
            self.connection = Some(self.client.connection().await?);
        }
        let id = match self.outstanding {
            Some(id) => id,
            None => self.request()?,
        };
        let connection = self.connection.as_mut().expect("connected above");
        let reply = connection.receive(id).await?;
        self.outstanding = None;
        reply.into_result()
    }

    fn request(&mut self) -> Result<u64, Error> {
        let positions = self.positions.iter();
        let positions = positions.map(|((topic, partition), position)| FetchPosition {
            topic,
            partition: *partition,
            offset: *position,
        });
        let mut request = FetchRecords {
            wait_ms: self.wait().as_millis() as u32,
            bytes_max: self.config.fetch_bytes_max,
            partitions: positions.collect(),
        };
        request
            .partitions
            .rotate_left(self.turn % self.positions.len());
        self.turn = self.turn.wrapping_add(1);
        let connection = self.connection.as_mut().expect("the caller connected");
        let id = connection.enqueue(Command::FETCH_RECORDS, |out| request.encode(out))?;
        connection.write_ahead();
        self.outstanding = Some(id);
        Ok(id)
    }

    /// Moves the positions past a reply's records, and asks for the next ones.
    fn accept(&mut self, reply: &Bytes) -> Result<Vec<ConsumedRecord>, Error> {
        let mut unpacker = Unpacker {
            reply,
            records: Vec::new(),
            expanded_bytes: 0,
        };
        let mut failure = None;
        for part in decode_fetch_reply(reply)? {
            let key = (Arc::from(part.topic), part.partition);
            let Some(position) = self.positions.get_mut(&key) else {
                continue;
            };
            let result = part.result.map_err(Error::from);
            if let Err(error) = result.and_then(|data| unpacker.unpack(&key, position, data)) {
                failure.get_or_insert(match error {
                    Error::Broker(e) => e.with("topic", key.0).with("partition", key.1).into(),
                    other => other,
                });
            }
        }
        match failure {
            Some(error) if unpacker.records.is_empty() => return Err(error),
            Some(error) if !error.is_retryable() => self.held_error = Some(error),
            // Should this fail, the next call tries again and reports it.
            _ if !unpacker.records.is_empty() => _ = self.request(),
            _ => {}
        }
        Ok(unpacker.records)
    }
}

impl std::fmt::Debug for Consumer {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_set().entries(self.positions.keys()).finish()
    }
}

struct Unpacker<'r> {
    reply: &'r Bytes,
    records: Vec<ConsumedRecord>,
    expanded_bytes: usize,
}

impl Unpacker<'_> {
    /// Even on an error, `position` matches the records that were taken.
    fn unpack(
        &mut self,
        (topic, partition): &(Arc<str>, u32),
        position: &mut u64,
        FetchedData { range, batches }: FetchedData<'_>,
    ) -> Result<(), Error> {
        for batch in batch::batches(batches) {
            if self.expanded_bytes >= EXPANDED_REPLY_BYTES {
                return Ok(());
            }
            let batch = batch.map_err(Error::protocol)?;
            batch.verify_checksum().map_err(Error::protocol)?;
            if batch.is_control() {
                continue;
            }
            let plain = match batch.codec() {
                Codec::None => self.reply.slice_ref(batch.body()),
                codec => decompress(codec, batch.body(), EXPANDED_BATCH_BYTES_MAX)
                    .map_err(Error::protocol)?
                    .into(),
            };
            self.expanded_bytes += plain.len();
            for record in batch.records_in(&plain) {
                let record = record.map_err(Error::protocol)?;
                if (*position..range.next_offset).contains(&record.offset) {
                    *position = record.offset + 1;
                    let record = ConsumedRecord::from_stored(topic, *partition, &plain, record);
                    self.records.push(record);
                }
            }
        }
        *position = range.next_offset.max(*position);
        Ok(())
    }
}
