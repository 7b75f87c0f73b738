//! Half messages: records that stay hidden until they are committed.

use std::hash::{BuildHasher, RandomState};
use std::time::Duration;

use bytes::Bytes;
use millrace_model::batch::{Batch, BatchBuilder};
use millrace_model::timer::HalfHandle;
use millrace_model::topic::partition_for_key;
use millrace_wire::v2::extension::{HalfCheck, HalfDescription as Half, HalfPage};
use millrace_wire::v2::{Command, OkLine};

use crate::error::Error;
use crate::pool::{Pool, Repeat};
use crate::record::{ConsumedRecord, Record, now_ms};
use crate::topics::{self, next_with_leader};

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
/// [`Client::commit_half`](crate::Client::commit_half) or [`Client::roll_back_half`](crate::Client::roll_back_half), or leave it to be asked again.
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

pub(crate) async fn prepare_half(
    pool: &Pool,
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
            let leaders = topics::leaders(pool, topic).await?;
            let key = key.filter(|key| !key.is_empty());
            key.map_or(next_with_leader(&leaders, id as u32), |key| {
                partition_for_key(key, leaders.len() as u32)
            })
        }
    };
    let (mut batch, timestamp_ms) = (BatchBuilder::new(), record.timestamp_ms);
    let timestamp_ms = timestamp_ms.unwrap_or_else(now_ms);
    batch.push(timestamp_ms, record.key, record.value, &record.headers);
    let reply = pool.call(Command::PREPARE_HALF, Repeat::Always, |request| {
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

pub(crate) async fn settle_half(
    pool: &Pool,
    half: &HalfHandle,
    decision: &str,
) -> Result<Bytes, Error> {
    pool.call(Command::SETTLE_HALF, Repeat::Always, |request| {
        request.field("handle", half).field("decision", decision);
    })
    .await
}

pub(crate) async fn poll_checks(
    pool: &Pool,
    group: &str,
    wait: Duration,
) -> Result<Vec<Check>, Error> {
    let wait_ms = wait.min(pool.config().request_timeout / 2).as_millis();
    let reply = pool.call(Command::POLL_CHECKS, Repeat::Always, |request| {
        request.field("group", group).field("wait_ms", wait_ms);
    });
    let reply = reply.await?;
    HalfCheck::decode_all(&reply)?
        .into_iter()
        .map(read_check)
        .collect()
}

pub(crate) async fn list_halves(
    pool: &Pool,
    group: Option<&str>,
    only_parked: bool,
) -> Result<Vec<Half>, Error> {
    let (mut halves, mut after) = (Vec::new(), None::<String>);
    loop {
        let reply = pool.call(Command::LIST_HALVES, Repeat::Always, |request| {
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
