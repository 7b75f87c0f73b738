//! Recalling timers, and half messages.

use std::hash::{BuildHasher, RandomState};
use std::time::Duration;

use bytes::Bytes;
use millrace_wire::batch::{Batch, BatchBuilder};
use millrace_wire::v2::extension::{HalfCheck, HalfPage};
use millrace_wire::v2::{Command, OkLine, partition_for_key};

use crate::admin::next_led;
use crate::client::Repeat;
use crate::producer::now_ms;
use crate::{Client, ConsumedRecord, Error, Half, HalfHandle, Record, TimerHandle};

const EXPANDED_BYTES_MAX: usize = 128 * 1024 * 1024;

/// Who answers for a half message, and when they are asked.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct HalfConfig {
    /// The producers that poll for its checks.
    pub group: String,
    /// How long it may stay undecided before the first check. Default: 6 s.
    pub first_check: Duration,
    /// The time between checks. Default: 30 s.
    pub check_interval: Duration,
}

impl HalfConfig {
    /// The defaults, for the producers of `group`.
    pub fn new(group: impl Into<String>) -> Self {
        Self {
            group: group.into(),
            first_check: Duration::from_secs(6),
            check_interval: Duration::from_secs(30),
        }
    }
}

/// The broker's question about a half message that has had no decision. Answer it with
/// [`Client::commit_half`] or [`Client::roll_back_half`], or leave it to be asked again.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Check {
    /// The half message.
    pub handle: HalfHandle,
    /// How often it has been asked about, this time included.
    pub checks: u32,
    /// Its record. The offset means nothing.
    pub record: ConsumedRecord,
}

impl Client {
    /// Withdraws a scheduled record. True means that it will never be delivered, and is also the
    /// answer to a repeat. False means that its time has passed.
    pub async fn recall(&self, timer: &TimerHandle) -> Result<bool, Error> {
        let reply = self.call(Command::RECALL, Repeat::Always, |request| {
            request.field("handle", timer);
        });
        Ok(OkLine::decode(&reply.await?)?.parse("recalled")?)
    }

    /// Stores a record that readers get only if it is committed. Retries store it once.
    pub async fn prepare_half(
        &self,
        topic: &str,
        record: Record<'_>,
        config: &HalfConfig,
    ) -> Result<HalfHandle, Error> {
        if record.when.is_some() {
            return Err(Error::Invalid("a half message cannot be delayed".into()));
        }
        // From keys that the operating system supplied: a second use of an id is taken for a retry.
        let id = RandomState::new().hash_one((std::process::id(), now_ms()));
        let partition = match (record.partition, record.key) {
            (Some(partition), _) => partition,
            (None, key) => {
                let leaders = self.leaders(topic).await?;
                let key = key.filter(|key| !key.is_empty());
                key.map_or(next_led(&leaders, id as u32), |key| {
                    partition_for_key(key, leaders.len() as u32)
                })
            }
        };
        let (mut batch, timestamp_ms) = (BatchBuilder::new(), record.timestamp_ms);
        let timestamp_ms = timestamp_ms.unwrap_or_else(now_ms);
        batch.push(timestamp_ms, record.key, record.value, &record.headers);
        let reply = self.call(Command::PREPARE_HALF, Repeat::Always, |request| {
            request
                .field("topic", topic)
                .field("partition", partition)
                .field("id", id)
                .field("group", &config.group)
                .field("first_check_ms", config.first_check.as_millis().max(1))
                .field(
                    "check_interval_ms",
                    config.check_interval.as_millis().max(1),
                )
                .bytes("batch", &batch.finish());
        });
        Ok(OkLine::decode(&reply.await?)?.parse("handle")?)
    }

    /// Delivers a half message, and returns its offset. A repeat gets the same offset; after a
    /// rollback it fails with `half_already_settled`.
    pub async fn commit_half(&self, half: &HalfHandle) -> Result<u64, Error> {
        Ok(OkLine::decode(&self.settle_half(half, "commit").await?)?.parse("offset")?)
    }

    /// Drops a half message. A repeat is harmless; after a commit it fails with
    /// `half_already_settled`.
    pub async fn roll_back_half(&self, half: &HalfHandle) -> Result<(), Error> {
        self.settle_half(half, "rollback").await.map(drop)
    }

    async fn settle_half(&self, half: &HalfHandle, decision: &str) -> Result<Bytes, Error> {
        self.call(Command::SETTLE_HALF, Repeat::Always, |request| {
            request.field("handle", half).field("decision", decision);
        })
        .await
    }

    /// The checks that are due for `group`, or none if `wait` passes first. It waits at most 30 s,
    /// and at most half of the request timeout.
    pub async fn poll_checks(&self, group: &str, wait: Duration) -> Result<Vec<Check>, Error> {
        let wait_ms = wait.min(self.config().request_timeout / 2).as_millis();
        let reply = self.call(Command::POLL_CHECKS, Repeat::Always, |request| {
            request.field("group", group).field("wait_ms", wait_ms);
        });
        let reply = reply.await?;
        HalfCheck::decode_all(&reply)?
            .into_iter()
            .map(read_check)
            .collect()
    }

    /// The undecided half messages: of one group or of all, and all of them or only the parked.
    pub async fn list_halves(
        &self,
        group: Option<&str>,
        only_parked: bool,
    ) -> Result<Vec<Half>, Error> {
        let (mut halves, mut after) = (Vec::new(), None::<String>);
        loop {
            let reply = self.call(Command::LIST_HALVES, Repeat::Always, |request| {
                request
                    .optional("group", group)
                    .field("parked", only_parked)
                    .optional("after", after.as_ref());
            });
            let page: HalfPage = serde_json::from_slice(&reply.await?).map_err(Error::protocol)?;
            halves.extend(page.halves);
            after = page.next;
            if after.is_none() {
                return Ok(halves);
            }
        }
    }
}

fn read_check(check: HalfCheck<'_>) -> Result<Check, Error> {
    let handle: HalfHandle = check.handle.parse().map_err(Error::protocol)?;
    let batch = Batch::parse(check.batch).map_err(Error::protocol)?;
    let records = batch.records(EXPANDED_BYTES_MAX).map_err(Error::protocol)?;
    let plain = Bytes::copy_from_slice(records.plain());
    let record = batch.records_in(&plain).flatten().next();
    let record = record.ok_or_else(|| Error::protocol("a check has no record"))?;
    Ok(Check {
        record: ConsumedRecord::from_stored(&handle.topic, handle.partition, &plain, record),
        checks: check.checks,
        handle,
    })
}
