//! Managing and inspecting topics.
//!
//! A call that only reads is repeated after a lost connection. One that
//! changes something is not: its error leaves open whether it took effect.

use std::collections::BTreeMap;

use millrace_wire::v2::extension::TopicChange;
use millrace_wire::v2::{Command, OkLine, RequestWriter};
use serde::{Deserialize, Serialize};

use crate::error::Error;
use crate::nodes::Route;
use crate::pool::{Pool, Repeat};
use crate::record::ConsumedRecord;

/// What to set when creating or altering a topic.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct TopicOptions {
    partitions: Option<u32>,
    settings: BTreeMap<String, String>,
}

impl TopicOptions {
    /// Sets nothing.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets the partition count. It can grow, but never shrink.
    pub fn partitions(mut self, count: u32) -> Self {
        self.partitions = Some(count);
        self
    }

    /// Sets a setting. The value `default` resets it.
    pub fn set(mut self, name: impl Into<String>, value: impl Into<String>) -> Self {
        self.settings.insert(name.into(), value.into());
        self
    }
}

/// A topic as the broker describes it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Topic {
    /// Its name.
    pub name: String,
    /// Opaque. A topic made again under the same name has another.
    pub id: String,
    /// Starts at 1 and rises with each change.
    pub revision: u64,
    /// Starts at 1 and rises with each truncation.
    pub lifecycle_epoch: u64,
    /// Every setting, with the value in effect.
    pub settings: Vec<Setting>,
    /// Every partition, in order.
    pub partitions: Vec<Partition>,
}

impl Topic {
    /// The setting of this name.
    pub fn setting(&self, name: &str) -> Option<&Setting> {
        self.settings.iter().find(|setting| setting.name == name)
    }

    /// The protocol has a struct of the same shape; ours is free to grow.
    fn decode(reply: &[u8]) -> Result<Self, Error> {
        serde_json::from_slice(reply).map_err(Error::protocol)
    }
}

/// One setting of a topic.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Setting {
    /// Its name.
    pub name: String,
    /// The value in effect.
    pub value: String,
    /// Whether the topic leaves it to the broker.
    pub is_default: bool,
}

/// One partition of a topic.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Partition {
    /// Its number, from 0.
    pub partition: u32,
    /// The commit log that holds it.
    pub lane: u32,
    /// The CPU that serves that lane, if the node that answered leads it.
    pub core: Option<u32>,
    /// The node that leads the lane, if one does. A single node is 1.
    #[serde(default)]
    pub leader: Option<u32>,
    /// The nodes that hold the lane.
    #[serde(default)]
    pub replicas: Vec<u32>,
    /// Those of them that keep up.
    #[serde(default)]
    pub in_sync: Vec<u32>,
    /// The first offset still kept.
    pub earliest: u64,
    /// The first offset not yet readable.
    pub end: u64,
    /// The stored size of its records.
    pub bytes: u64,
}

/// The readable range of one partition.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct PartitionOffsets {
    /// Its number, from 0.
    pub partition: u32,
    /// The first offset still kept.
    pub earliest: u64,
    /// The first offset not yet readable.
    pub end: u64,
}

impl PartitionOffsets {
    /// Reads `P0:earliest=1:latest=2:...`.
    fn parse(entry: &str) -> Option<Self> {
        let (partition, rest) = entry.strip_prefix('P')?.split_once(':')?;
        let number = |key| {
            rest.split(':')
                .find_map(|part| part.strip_prefix(key)?.parse().ok())
        };
        Some(Self {
            partition: partition.parse().ok()?,
            earliest: number("earliest=")?,
            end: number("latest=")?,
        })
    }
}

/// What [`Client::browse`](crate::Client::browse) found.
#[derive(Clone, Debug, Deserialize)]
#[non_exhaustive]
pub struct Page {
    /// As the stock SDKs see them: a null value is empty, and the
    /// application's headers are left out.
    #[serde(skip)]
    pub records: Vec<ConsumedRecord>,
    /// Where the next page starts.
    pub next_offset: u64,
    /// Whether that page has records already.
    pub has_more: bool,
}

pub(crate) async fn change_topic(
    pool: &Pool,
    command: Command,
    topic: &str,
    options: TopicOptions,
) -> Result<Topic, Error> {
    let change = TopicChange {
        topic: topic.to_owned(),
        partitions: options.partitions,
        settings: options.settings,
    };
    let mut payload = Vec::new();
    change.encode(&mut payload);
    let [reply] = pool
        .call_raw(command, Repeat::IfNotAccepted, &payload)
        .await?;
    Topic::decode(&reply)
}

pub(crate) async fn describe_topic(pool: &Pool, topic: &str) -> Result<Topic, Error> {
    let reply = pool.call(Command::DESCRIBE_TOPIC, Repeat::Always, naming(topic));
    Topic::decode(&reply.await?)
}

pub(crate) async fn list_topics(pool: &Pool) -> Result<Vec<String>, Error> {
    let reply = pool.call(Command::LIST, Repeat::Always, |_| {}).await?;
    let names: String = OkLine::decode(&reply)?.parse("topics")?;
    let mut names: Vec<_> = names.split_terminator(',').map(str::to_owned).collect();
    names.sort();
    Ok(names)
}

pub(crate) async fn truncate_topic(pool: &Pool, topic: &str) -> Result<(), Error> {
    let revision = describe_topic(pool, topic).await?.revision;
    let reply = pool.call(Command::TRUNCATE, Repeat::IfNotAccepted, |request| {
        request
            .field("topic", topic)
            .field("expected_revision", revision);
    });
    reply.await.map(drop)
}

pub(crate) async fn partition_count(pool: &Pool, topic: &str) -> Result<u32, Error> {
    Ok(leaders(pool, topic).await?.len() as u32)
}

pub(crate) async fn list_offsets(pool: &Pool, topic: &str) -> Result<Vec<PartitionOffsets>, Error> {
    offsets(pool, topic, None).await
}

pub(crate) async fn partition_offsets(
    pool: &Pool,
    topic: &str,
    partition: u32,
) -> Result<PartitionOffsets, Error> {
    let only = offsets(pool, topic, Some(partition)).await?.pop();
    only.ok_or_else(|| Error::protocol("invalid offsets"))
}

async fn offsets(
    pool: &Pool,
    topic: &str,
    only: Option<u32>,
) -> Result<Vec<PartitionOffsets>, Error> {
    let reply = pool.call(Command::LIST_OFFSETS, Repeat::Always, |request| {
        request.field("topic", topic).optional("partition", only);
    });
    let entries: String = OkLine::decode(&reply.await?)?.parse("offsets")?;
    let offsets: Option<_> = entries.split(',').map(PartitionOffsets::parse).collect();
    offsets.ok_or_else(|| Error::protocol("invalid offsets"))
}

pub(crate) async fn browse(
    pool: &Pool,
    topic: &str,
    partition: u32,
    from_offset: u64,
    records_max: u32,
) -> Result<Page, Error> {
    let mut payload = Vec::new();
    RequestWriter::new(&mut payload)
        .field("topic", topic)
        .field("partition", partition)
        .field("from_offset", from_offset)
        .field("max_records", records_max)
        .field("max_bytes", 4 * 1024 * 1024);
    let reply = pool.call_raw(Command::BROWSE_MESSAGES, Repeat::Always, &payload);
    let [summary, batch] = reply.await?;
    Ok(Page {
        records: ConsumedRecord::from_cbv2(&batch)?,
        ..serde_json::from_slice(&summary).map_err(Error::protocol)?
    })
}

/// Where each of a topic's partitions is led. There is at least one. Those without a leader
/// have no route, as have all on a single node.
pub(crate) async fn leaders(pool: &Pool, topic: &str) -> Result<Vec<Route>, Error> {
    let reply = pool.call(Command::LOCATE_TOPIC, Repeat::Always, naming(topic));
    decode_leaders(pool, &reply.await?)
}

/// Reads a reply to LOCATE_TOPIC.
pub(crate) fn decode_leaders(pool: &Pool, reply: &[u8]) -> Result<Vec<Route>, Error> {
    let line = OkLine::decode(reply)?;
    let leaders = line.get("leaders").filter(|leaders| !leaders.is_empty());
    let leaders = leaders.ok_or_else(|| Error::protocol("it names no leaders"))?;
    let (members, mut nodes) = (line.get("nodes"), pool.nodes());
    nodes.replace(members.unwrap_or_default());
    let route = |leader| members.map(|_| nodes.learn(leader));
    let mut routes: Vec<Route> = leaders.split(',').map(route).collect();
    for number in line
        .get("leaderless")
        .unwrap_or_default()
        .split_terminator(',')
    {
        let route = number.parse().ok().and_then(|at: usize| routes.get_mut(at));
        *route.ok_or_else(|| Error::protocol("invalid leaderless partitions"))? = None;
    }
    Ok(routes)
}

/// For a record that may go anywhere: the first partition from `turn` on that has a leader, if any has.
pub(crate) fn next_with_leader(leaders: &[Route], turn: u32) -> u32 {
    let count = leaders.len() as u32;
    let first = turn % count;
    let is_led = |partition: &u32| leaders[*partition as usize].is_some();
    (first..count).chain(0..first).find(is_led).unwrap_or(first)
}

fn naming(topic: &str) -> impl FnOnce(&mut RequestWriter<'_>) {
    move |request| _ = request.field("topic", topic)
}
