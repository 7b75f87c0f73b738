//! Reading as one member of a group, each record at least once.
//!
//! - Nothing is committed unless the caller says so.
//! - A partition that stays through a rebalance keeps its position. One that arrives starts at its
//!   commit, and so does every partition after a broken connection.
//! - Positions change only between awaits, so any call can be dropped.

use std::collections::BTreeMap;

use async_io::Timer;
use futures_lite::future::or;
use millrace_wire::v2::{Command, RequestWriter, TypedError};

use super::admin;
use super::membership::{GroupConfig, MemberGeneration, Membership, is_fencing};
use crate::consumer::{Consumer, Start};
use crate::error::Error;
use crate::fetcher::TopicPartition;
use crate::pool::{Pool, Repeat};
use crate::record::ConsumedRecord;
use crate::retry::Retries;
use crate::topics;

/// The most offsets that one BATCH_COMMIT carries.
const COMMIT_PAIRS_MAX: usize = 1024;

/// A partition that the member owns.
#[derive(Clone, Copy)]
struct Owned {
    committed: Option<u64>,
    /// Where reading starts over: the commit, or without one the place where it began.
    resume_at: u64,
}

/// What has been returned since the positions last went into a transaction, or were rewound.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Returned {
    Nothing,
    Records,
    /// Records that the positions may no longer cover exactly once.
    Uncertain,
}

/// Reads the partitions that its group gives it, and follows rebalances.
///
/// A thread of its own sends heartbeats, however long the caller takes between fetches.
pub struct GroupConsumer {
    pool: Pool,
    config: GroupConfig,
    membership: Membership,
    consumer: Consumer,
    /// The member and generation that `owned` belongs to.
    identity: Option<MemberGeneration>,
    owned: BTreeMap<TopicPartition, Owned>,
    /// Set until the current assignment has been taken up.
    is_stale: bool,
    skipped: u64,
    returned: Returned,
}

impl GroupConsumer {
    pub(crate) async fn join(
        pool: &Pool,
        group: &str,
        topics: &[&str],
        config: GroupConfig,
    ) -> Result<Self, Error> {
        let mut consumer = GroupConsumer {
            pool: pool.clone(),
            membership: Membership::start(pool, group, topics, &config)?,
            consumer: Consumer::new(pool, config.fetch.clone()),
            config,
            identity: None,
            owned: BTreeMap::new(),
            is_stale: true,
            skipped: 0,
            returned: Returned::Nothing,
        };
        consumer.catch_up().await?;
        Ok(consumer)
    }

    /// The topics and partitions that it owned at its last fetch or commit, in order.
    pub fn assignment(&self) -> Vec<(&str, u32)> {
        let keys = self.owned.keys();
        keys.map(|(topic, number)| (&**topic, *number)).collect()
    }

    /// The offset after everything returned so far from a partition that it owns.
    pub fn position(&self, topic: &str, partition: u32) -> Option<u64> {
        self.consumer.position(topic, partition)
    }

    /// How many offsets it has passed over because retention had deleted them.
    pub fn skipped(&self) -> u64 {
        self.skipped
    }

    /// The next records; or none, if the wait passes or the group rebalances first.
    ///
    /// It retries for up to the request timeout, and may be called again after any error.
    pub async fn fetch(&mut self) -> Result<Vec<ConsumedRecord>, Error> {
        let mut retries = None;
        loop {
            self.catch_up().await?;
            let fenced = async {
                self.membership.fenced().await;
                None
            };
            let fetched = async {
                if self.owned.is_empty() {
                    Timer::after(self.consumer.wait()).await;
                    return Some(Ok(Vec::new()));
                }
                Some(self.consumer.fetch_once().await)
            };
            let error = match or(fenced, fetched).await {
                Some(Ok(records)) => {
                    if self.returned == Returned::Nothing && !records.is_empty() {
                        self.returned = Returned::Records;
                    }
                    return Ok(records);
                }
                Some(Err(error)) => error,
                None => {
                    self.is_stale = true;
                    return self.catch_up().await.map(|()| Vec::new());
                }
            };
            if self.skip_deleted(&error) {
                continue;
            }
            self.go_back_to_cut(&error);
            self.is_stale = true;
            if matches!(error, Error::Disconnected { .. } | Error::Timeout(_)) {
                self.mark_uncertain();
                self.start_over();
            }
            let retries = retries.get_or_insert_with(|| Retries::new(self.pool.config()));
            retries.pause_after(error).await?;
        }
    }

    /// Commits everything returned so far, durably.
    ///
    /// Partitions that the member has lost meanwhile are left out: their new owner reads the
    /// uncommitted records again.
    pub async fn commit(&mut self) -> Result<(), Error> {
        let position = |key: &TopicPartition| Some((key.clone(), self.position(&key.0, key.1)?));
        let offsets = self.owned.keys().filter_map(position).collect();
        self.store(offsets).await
    }

    /// Like [`GroupConsumer::commit`], but each partition only through the last of `records`.
    pub async fn commit_records(&mut self, records: &[ConsumedRecord]) -> Result<(), Error> {
        let mut offsets = BTreeMap::new();
        for record in records {
            let next = offsets
                .entry((record.topic.clone(), record.partition))
                .or_insert(0);
            *next = record.offset.saturating_add(1).max(*next);
        }
        self.store(offsets).await
    }

    /// Goes back to the group's commits, as it must after a transaction has been aborted.
    pub fn rewind(&mut self) {
        self.start_over();
        self.returned = Returned::Nothing;
    }

    /// Adds its positions to a transaction, under the generation in which it read up to them.
    pub(crate) async fn send_positions(
        &mut self,
        name_transaction: impl Fn(&mut RequestWriter<'_>),
    ) -> Result<(), Error> {
        let returned = std::mem::replace(&mut self.returned, Returned::Uncertain);
        let Some(identity) = self
            .identity
            .as_ref()
            .filter(|_| returned != Returned::Uncertain)
        else {
            let error = TypedError::new("GEN_MISMATCH");
            return Err(error
                .with_reason("the group rebalanced after the records were read")
                .into());
        };
        let moved = |(key, owned): (&TopicPartition, &Owned)| {
            let position = self
                .position(&key.0, key.1)
                .filter(|at| *at > owned.resume_at)?;
            Some((key.0.clone(), format!("P{}:{position}", key.1)))
        };
        let moved: Vec<_> = self.owned.iter().filter_map(moved).collect();
        let by_topic = moved.chunk_by(|one, other| one.0 == other.0);
        for batch in by_topic.flat_map(|pairs| pairs.chunks(COMMIT_PAIRS_MAX)) {
            let list = Vec::from_iter(batch.iter().map(|(_, entry)| entry.as_str()));
            let sent = self
                .pool
                .call(Command::SEND_OFFSETS_TO_TXN, Repeat::Always, |request| {
                    name_transaction(request);
                    request.field("group", self.membership.group());
                    request.field("topic", &batch[0].0);
                    request.field("member", &identity.member);
                    request.field("generation", identity.generation);
                    request.field("offsets", list.join(","));
                });
            sent.await?;
        }
        self.returned = Returned::Nothing;
        Ok(())
    }

    fn mark_uncertain(&mut self) {
        if self.returned == Returned::Records {
            self.returned = Returned::Uncertain;
        }
    }

    /// The next look-up moves it on to any later commit.
    fn start_over(&mut self) {
        for ((topic, number), owned) in &self.owned {
            self.consumer.assign(topic, *number, owned.resume_at);
        }
        self.is_stale = true;
    }

    /// Leaves the group, so that others get its partitions at once. It commits nothing.
    /// Dropping the consumer does the same in the background, if the process lives that long.
    pub async fn close(self) -> Result<(), Error> {
        self.membership.leave().await
    }

    async fn store(&mut self, offsets: BTreeMap<TopicPartition, u64>) -> Result<(), Error> {
        let member = |identity: &Option<MemberGeneration>| {
            identity.as_ref().map(|identity| identity.member.clone())
        };
        let reader = member(&self.identity);
        loop {
            self.catch_up().await?;
            // While it was out of the group, the commits may have been reset.
            if member(&self.identity) != reader {
                return Ok(());
            }
            match self.try_store(&offsets).await {
                Err(error) if is_fencing(&error) => self.is_stale = true,
                result => return result,
            }
        }
    }

    async fn try_store(&mut self, offsets: &BTreeMap<TopicPartition, u64>) -> Result<(), Error> {
        let Some(identity) = &self.identity else {
            return Ok(());
        };
        let is_advance = |(key, offset): &(&TopicPartition, &u64)| {
            let owned = self.owned.get(*key);
            owned.is_some_and(|owned| owned.committed < Some(**offset))
        };
        let advances: Vec<(&TopicPartition, &u64)> = offsets.iter().filter(is_advance).collect();
        let by_topic = advances.chunk_by(|(one, _), (other, _)| one.0 == other.0);
        for batch in by_topic.flat_map(|pairs| pairs.chunks(COMMIT_PAIRS_MAX)) {
            let entry =
                |((_, number), offset): &(&TopicPartition, &u64)| format!("P{number}:{offset}");
            let list: Vec<String> = batch.iter().map(entry).collect();
            let commit = self.pool.call_group(
                self.membership.group(),
                Command::BATCH_COMMIT,
                Repeat::Always,
                |request| {
                    request.field("topic", &batch[0].0.0);
                    request.field("member", &identity.member);
                    request.field("generation", identity.generation);
                    request.field("offsets", list.join(","));
                },
            );
            // Should this fail or be dropped, only the broker knows what is committed.
            self.is_stale = true;
            commit.await?;
            self.is_stale = false;
            for &(key, &offset) in batch {
                let owned = Owned {
                    committed: Some(offset),
                    resume_at: offset,
                };
                self.owned.insert(key.clone(), owned);
            }
        }
        Ok(())
    }

    /// Moves on to the earliest record if `error` says that a position lies before it.
    fn skip_deleted(&mut self, error: &Error) -> bool {
        let gap = || {
            let (from, earliest) = (error.number("requested")?, error.number("earliest")?);
            (from < earliest).then_some((partition_of(error)?, from, earliest))
        };
        let Some((key, from, earliest)) = gap() else {
            return false;
        };
        let Some(owned) = self.owned.get_mut(&key) else {
            return false;
        };
        owned.resume_at = earliest;
        self.skipped += earliest - from;
        self.consumer.assign(&key.0, key.1, earliest);
        true
    }

    /// If `error` says that offsets were used again, the next fetch reads them again.
    fn go_back_to_cut(&mut self, error: &Error) {
        if let Some((key, cut_at)) = partition_of(error).zip(error.number("cut_at"))
            && let Some(owned) = self.owned.get_mut(&key)
        {
            owned.resume_at = owned.resume_at.min(cut_at);
            self.consumer.assign(&key.0, key.1, cut_at);
        }
    }

    /// Takes up the group's current assignment, if the one in hand may be out of date.
    async fn catch_up(&mut self) -> Result<(), Error> {
        self.is_stale |= self.membership.take_fenced();
        if !self.is_stale {
            return Ok(());
        }
        let (identity, keys) = self.membership.sync().await?;
        let current = self.look_up(keys).await?;
        let is_same_member =
            (self.identity.as_ref()).is_some_and(|old| old.member == identity.member);
        if !is_same_member
            || self
                .identity
                .as_ref()
                .is_some_and(|old| old.generation != identity.generation)
        {
            self.mark_uncertain();
        }
        let mut before = std::mem::take(&mut self.owned);
        for (key, mut owned) in current {
            let (topic, number) = &key;
            // A commit that has fallen means that the partition was truncated or recreated.
            let old = before.remove(&key);
            let kept = old.filter(|old| is_same_member && old.committed <= owned.committed);
            if let Some(old) = kept {
                owned.resume_at = old.resume_at.max(owned.committed.unwrap_or(0));
            }
            if kept.is_none() || self.position(topic, *number) < Some(owned.resume_at) {
                self.consumer.assign(topic, *number, owned.resume_at);
            }
            self.owned.insert(key, owned);
        }
        for (topic, number) in before.into_keys() {
            self.consumer.unassign(&topic, number);
        }
        (self.identity, self.is_stale) = (Some(identity), false);
        Ok(())
    }

    /// Where a new owner of each of these partitions would start.
    async fn look_up(
        &self,
        keys: Vec<TopicPartition>,
    ) -> Result<Vec<(TopicPartition, Owned)>, Error> {
        let group = admin::describe_stable_group(&self.pool, self.membership.group()).await?;
        let by_key = group.partitions.iter();
        let by_key: BTreeMap<_, _> = by_key.map(|at| ((&*at.topic, at.partition), at)).collect();
        let mut found = Vec::new();
        for key in keys {
            // Its topic was deleted just now, and the next generation will say so.
            let Some(partition) = by_key.get(&(&*key.0, key.1)) else {
                continue;
            };
            let resume_at = match (partition.committed, self.config.start, partition.end) {
                (Some(offset), ..) => offset,
                // A commit past the end would hold the whole group up.
                (None, Start::Offset(offset), end) => offset.min(end.unwrap_or(offset)),
                (None, Start::Earliest, _) => partition.earliest.unwrap_or(0),
                (None, Start::Latest, Some(end)) => end,
                (None, Start::Latest, None) => {
                    topics::partition_offsets(&self.pool, &key.0, key.1)
                        .await?
                        .end
                }
            };
            let committed = partition.committed;
            found.push((
                key,
                Owned {
                    committed,
                    resume_at,
                },
            ));
        }
        Ok(found)
    }
}

fn partition_of(error: &Error) -> Option<TopicPartition> {
    let topic = error.broker()?.field("topic")?;
    Some((topic.into(), error.number("partition")? as u32))
}

impl std::fmt::Debug for GroupConsumer {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(
            f,
            "GroupConsumer({:?}, {:?})",
            self.membership.group(),
            self.assignment()
        )
    }
}
