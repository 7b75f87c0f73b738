//! Reading chosen partitions, with a long poll and one fetch ahead.
//!
//! - A position moves only when its records are handed to the caller, so
//!   `fetch` can be dropped at any point and a lost connection repeats nothing.
//! - Each node has at most one request outstanding. A change of its positions abandons it.
//! - A node remembers the positions in a fetch session, so a request names only those that its last
//!   reply may have moved. After any other change, or a failure, it names them all.
//! - A partition is first asked of any node, which names its leader; so it is after a failure.
//! - A reply that begins in another epoch than the last batch waits until the leader has confirmed
//!   that the offsets in between were not cut off.

use std::collections::BTreeMap;
use std::future::poll_fn;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use bytes::Bytes;
use millrace_model::batch;
use millrace_model::compression::{Codec, decompress};
use millrace_wire::v2::extension::{
    FETCH_PARTITIONS_MAX, FetchPosition, FetchRecords, FetchedData, FilterText, decode_fetch_reply,
};
use millrace_wire::v2::{Command, OkLine, RequestWriter};

use crate::error::Error;
use crate::fetcher::{Fetcher, TopicPartition};
use crate::filter::Filter;
use crate::nodes::Route;
use crate::pool::{Pool, Repeat};
use crate::record::ConsumedRecord;
use crate::retry::{REDIRECTS_MAX, Retries};
use crate::topics;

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
    /// Which records the broker sends. Positions pass the others. Default: all.
    pub filter: Filter,
}

impl Default for ConsumerConfig {
    fn default() -> Self {
        Self {
            wait: Duration::from_secs(5),
            fetch_bytes_max: 2 * 1024 * 1024,
            filter: Filter::default(),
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

struct Position {
    next_offset: u64,
    route: Route,
    last_batch: Option<LastBatch>,
}

#[derive(Clone, Copy)]
struct LastBatch {
    epoch: i32,
    next_offset: u64,
    /// Another epoch, in which a reply began that was not taken.
    unchecked: Option<i32>,
}

/// Reads the partitions assigned to it, each in order. It commits nothing.
pub struct Consumer {
    pool: Pool,
    config: ConsumerConfig,
    positions: BTreeMap<TopicPartition, Position>,
    /// One for each route that a position has.
    fetchers: BTreeMap<Route, Fetcher>,
    /// A partition's error that came in the same reply as others' records.
    deferred_error: Option<Error>,
    /// Some position's last batch may have an unchecked epoch.
    has_unchecked: bool,
    /// Rotates which node is heard first.
    turn: usize,
}

/// Where the epoch of `last` ends, unless that batch was cut off.
async fn check_epoch(
    pool: &Pool,
    (topic, partition): &TopicPartition,
    last: &LastBatch,
    mut route: Route,
) -> Result<u64, Error> {
    let mut payload = Vec::new();
    RequestWriter::new(&mut payload)
        .field("topic", topic)
        .field("partition", partition)
        .field("epoch", last.epoch)
        .field("offset", last.next_offset);
    let (command, repeat) = (Command::CHECK_EPOCH, Repeat::IfRedirected);
    match pool.call_at(&mut route, command, repeat, &payload).await {
        Ok([reply]) => Ok(OkLine::decode(&reply)?.parse("end")?),
        // During an upgrade the leader may still run 0.1.0, which lacks this command.
        Err(error) if error.code() == Some("unknown_command") => Ok(u64::MAX),
        Err(error) => Err(error),
    }
}

impl Consumer {
    pub(crate) fn new(pool: &Pool, config: ConsumerConfig) -> Self {
        Consumer {
            pool: pool.clone(),
            config,
            positions: BTreeMap::new(),
            fetchers: BTreeMap::new(),
            deferred_error: None,
            has_unchecked: false,
            turn: 0,
        }
    }

    /// Reads a partition from `offset`. If it is assigned already, this seeks.
    pub fn assign(&mut self, topic: &str, partition: u32, offset: u64) {
        let new = Position {
            next_offset: offset,
            route: None,
            last_batch: None,
        };
        let position = self
            .positions
            .entry((topic.into(), partition))
            .or_insert(new);
        (position.next_offset, position.last_batch) = (offset, None);
        self.fetchers
            .entry(position.route.clone())
            .or_default()
            .abandon();
        self.deferred_error = None;
    }

    /// Assigns every partition that `topic` has now.
    pub async fn assign_topic(&mut self, topic: &str, start: Start) -> Result<(), Error> {
        if let Start::Offset(offset) = start {
            let count = topics::partition_count(&self.pool, topic).await?;
            (0..count).for_each(|partition| self.assign(topic, partition, offset));
            return Ok(());
        }
        for range in topics::list_offsets(&self.pool, topic).await? {
            let offset = match start {
                Start::Latest => range.end,
                _ => range.earliest,
            };
            self.assign(topic, range.partition, offset);
        }
        Ok(())
    }

    /// Stops reading a partition.
    pub fn unassign(&mut self, topic: &str, partition: u32) {
        if let Some(position) = self.positions.remove(&(topic.into(), partition)) {
            self.fetchers.entry(position.route).or_default().abandon();
            self.deferred_error = None;
        }
    }

    /// The offset after everything returned so far from an assigned partition.
    pub fn position(&self, topic: &str, partition: u32) -> Option<u64> {
        Some(self.positions.get(&(topic.into(), partition))?.next_offset)
    }

    /// The next records, or none if the wait passes first. With a filter, there
    /// are also none when the broker has passed a long stretch without a match.
    ///
    /// It reconnects and retries for up to the request timeout, and may be
    /// called again after any error. `OFFSET_OUT_OF_RANGE` names a partition
    /// whose position is gone or was cut off, and repeats until that is assigned anew.
    /// `topic_lifecycle_pending` says that a topic was truncated during the wait.
    pub async fn fetch(&mut self) -> Result<Vec<ConsumedRecord>, Error> {
        let mut retries = None;
        loop {
            match self.fetch_once().await {
                Ok(records) => return Ok(records),
                Err(error) => {
                    let retries = retries.get_or_insert_with(|| Retries::new(self.pool.config()));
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
        if let Some(error) = self.deferred_error.take() {
            return Err(error);
        }
        self.fetchers
            .values_mut()
            .for_each(|fetcher| fetcher.is_quiet = false);
        let mut redirects = 0;
        loop {
            if self.has_unchecked {
                self.check_epochs().await?;
            }
            self.send_fetch();
            let (route, reply) = self.next_reply().await;
            let accepted = match reply {
                Ok(Some(reply)) => self.accept(&route, &reply),
                Ok(None) => continue,
                Err(error) => {
                    self.abandon_route(&route);
                    return Err(error);
                }
            };
            match accepted {
                Ok(records) if !records.is_empty() => {
                    if self.deferred_error.is_none() && !self.has_unchecked {
                        self.send_fetch();
                    }
                    return Ok(records);
                }
                Ok(_) if self.has_unchecked => {}
                Ok(none) => {
                    self.fetchers.entry(route).or_default().is_quiet = true;
                    if self.fetchers.values().all(|fetcher| fetcher.is_quiet) {
                        return Ok(none);
                    }
                }
                Err(error) if redirects < REDIRECTS_MAX && self.pool.follow(&error).is_some() => {
                    redirects += 1
                }
                Err(error) => return Err(error),
            }
        }
    }

    /// A check that fails is made again at its partition's next reply, so the others go on.
    async fn check_epochs(&mut self) -> Result<(), Error> {
        for (key, position) in &mut self.positions {
            let Some(last) = &mut position.last_batch else {
                continue;
            };
            let Some(epoch) = last.unchecked.take() else {
                continue;
            };
            let end = check_epoch(&self.pool, key, last, position.route.clone());
            let end = end
                .await
                .map_err(|error| with_partition(error, &key.0, key.1))?;
            // What a filter has passed since that batch may have been cut off too.
            position.next_offset = position.next_offset.min(end);
            last.epoch = epoch;
        }
        self.has_unchecked = false;
        Ok(())
    }

    pub(crate) fn wait(&self) -> Duration {
        self.config.wait.min(WAIT_MAX)
    }

    /// Sends a fetch to each node that has none outstanding.
    fn send_fetch(&mut self) {
        let wait = self.wait();
        let limit = self.pool.config().request_timeout.saturating_add(wait);
        self.fetchers.retain(|route, fetcher| {
            if fetcher.is_fetching() {
                return true;
            }
            let reported = fetcher.take_reported();
            let partitions = match &reported {
                Some(keys) => Vec::from_iter(
                    keys.iter()
                        .filter_map(|key| self.positions.get_key_value(key))
                        .map(fetch_position),
                ),
                None => {
                    let here = self.positions.iter().filter(|(_, at)| at.route == *route);
                    let mut all = Vec::from_iter(here.map(fetch_position));
                    let Some(first) = fetcher.next_turn().checked_rem(all.len()) else {
                        return false;
                    };
                    all.rotate_left(first);
                    all
                }
            };
            let request = FetchRecords {
                wait_ms: wait.as_millis() as u32,
                bytes_max: self.config.fetch_bytes_max,
                partitions,
                filter: FilterText {
                    tags: self.config.filter.tags.as_deref().unwrap_or_default(),
                    sql: self.config.filter.sql.as_deref().unwrap_or_default(),
                },
            };
            fetcher.send_fetch(&self.pool, route, request, limit);
            true
        });
    }

    async fn next_reply(&mut self) -> (Route, Result<Option<Bytes>, Error>) {
        self.turn = self.turn.wrapping_add(1);
        let first = self.turn % self.fetchers.len();
        poll_fn(|cx| {
            for skipped in [first, 0] {
                for (route, fetcher) in self.fetchers.iter_mut().skip(skipped) {
                    if let Poll::Ready(reply) = fetcher.poll_reply(cx) {
                        return Poll::Ready((route.clone(), reply));
                    }
                }
            }
            Poll::Pending
        })
        .await
    }

    fn abandon_fetch(&mut self, route: &Route) {
        self.fetchers.entry(route.clone()).or_default().abandon();
    }

    /// Reroutes a failed node's partitions to any node, which names their new leaders.
    fn abandon_route(&mut self, route: &Route) {
        for position in self.positions.values_mut().filter(|at| at.route == *route) {
            position.route = None;
        }
        self.abandon_fetch(&None);
    }

    /// Moves the positions past a reply's records, and their routes to where it says.
    fn accept(&mut self, route: &Route, reply: &Bytes) -> Result<Vec<ConsumedRecord>, Error> {
        let mut unpacker = Unpacker {
            reply,
            records: Vec::new(),
            expanded_bytes: 0,
        };
        let answered_by = self.fetchers.get(route).and_then(Fetcher::address).cloned();
        let (mut failure, mut is_node_failing) = (None::<Error>, false);
        for part in decode_fetch_reply(reply).inspect_err(|_| self.abandon_fetch(route))? {
            let key = (Arc::from(part.topic), part.partition);
            let Some(position) = self.positions.get_mut(&key).filter(|at| at.route == *route)
            else {
                continue;
            };
            if let Some(fetcher) = self.fetchers.get_mut(route) {
                fetcher.note_reported(&key);
            }
            let unpack = |data| unpacker.unpack(&key, position, data);
            let Err(error) = part.result.map_err(Error::from).and_then(unpack) else {
                let last = position.last_batch;
                self.has_unchecked |= last.is_some_and(|last| last.unchecked.is_some());
                continue;
            };
            if error.redirect().is_some() || error.is_node_local() {
                is_node_failing |= error.is_node_local();
                position.route = self.pool.follow(&error);
                self.fetchers
                    .entry(position.route.clone())
                    .or_default()
                    .abandon();
            }
            // Report a permanent error in preference to a retryable one.
            if failure
                .as_ref()
                .is_none_or(|first| first.is_retryable() && !error.is_retryable())
            {
                failure = Some(with_partition(error, &key.0, key.1));
            }
        }
        if let Some(address) = answered_by.filter(|_| is_node_failing)
            && self.pool.nodes().deprioritize(&address)
            && let Some(connection) = self.fetchers.get_mut(&None).and_then(Fetcher::release)
        {
            self.pool.nodes().keep(connection);
        }
        // Some of the session's partitions may have left for other nodes.
        if failure.is_some() {
            self.abandon_fetch(route);
        }
        match failure {
            Some(error) if unpacker.records.is_empty() => return Err(error),
            Some(error) if !error.is_retryable() => self.deferred_error = Some(error),
            _ => {}
        }
        Ok(unpacker.records)
    }
}

fn fetch_position<'a>(
    ((topic, partition), at): (&'a TopicPartition, &Position),
) -> FetchPosition<'a> {
    FetchPosition {
        topic,
        partition: *partition,
        offset: at.next_offset,
    }
}

fn with_partition(error: Error, topic: &str, partition: u32) -> Error {
    match error {
        Error::Broker(e) => e.with("topic", topic).with("partition", partition).into(),
        other => other,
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
        (topic, partition): &TopicPartition,
        Position {
            next_offset: position,
            last_batch,
            ..
        }: &mut Position,
        FetchedData { range, batches }: FetchedData<'_>,
    ) -> Result<(), Error> {
        let mut is_first = true;
        for batch in batch::batches(batches) {
            if self.expanded_bytes >= EXPANDED_REPLY_BYTES {
                return Ok(());
            }
            let batch = batch.map_err(Error::protocol)?;
            batch.verify_checksum().map_err(Error::protocol)?;
            // A batch that only stands for a gap may name no epoch.
            if let epoch @ 1.. = batch.leader_epoch() {
                if std::mem::take(&mut is_first)
                    && let Some(last) = last_batch.as_mut().filter(|last| last.epoch != epoch)
                {
                    last.unchecked = Some(epoch);
                    return Ok(());
                }
                *last_batch = Some(LastBatch {
                    epoch,
                    next_offset: batch.next_offset(),
                    unchecked: None,
                });
            }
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
