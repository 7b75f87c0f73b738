//! Inspecting and changing a cluster. A single node refuses all of these.

use std::time::{Duration, Instant};

use async_io::Timer;
use millrace_wire::v2::Command;
use serde::{Deserialize, Serialize};

use crate::error::Error;
use crate::pool::{Pool, Repeat};

const SETTLE_POLL: Duration = Duration::from_millis(100);

/// A cluster as one of its nodes sees it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Cluster {
    /// Opaque.
    pub cluster_id: String,
    /// The node that answered.
    pub node: u32,
    /// Whether that node lacks the current catalog, so that the rest may be out of date.
    pub fenced: bool,
    /// The node that leads the catalog, if one does.
    pub catalog_leader: Option<u32>,
    /// The copies that each lane has.
    pub replication_factor: u32,
    /// The copies that a lane has when there are enough nodes. A node of 0.1.0 gives 0.
    #[serde(default)]
    pub replication_factor_wanted: u32,
    /// Whether any one node can stop now: nothing is pending, and there is no risk.
    pub settled: bool,
    /// In words, the copies and leaders that are not yet where they should be.
    pub pending: Vec<String>,
    /// In words, the nodes that are down or unwell, and the lanes that cannot spare a copy.
    #[serde(default)]
    pub risks: Vec<String>,
    /// The partitions whose lane has no leader.
    pub leaderless_partitions: u64,
    /// The partitions with fewer copies in sync than they should have.
    pub under_replicated_partitions: u64,
    /// The members, by id.
    #[serde(alias = "brokers")]
    pub nodes: Vec<ClusterNode>,
    /// The nodes that may not join until they are added again.
    pub removed: Vec<u32>,
    /// The lanes, by number.
    pub lanes: Vec<Lane>,
}

/// One member of a cluster.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct ClusterNode {
    /// Its id.
    pub node: u32,
    /// Whether the node that answered hears from it.
    pub live: bool,
    /// Whether its disk or `store.max_size` has no room for some lane's records.
    #[serde(default)]
    pub full: bool,
    /// `active`, `draining` or `leaving`.
    pub standing: String,
    /// Where Wire v2 clients reach it, at the listener that this client uses. Empty if it lacks that.
    #[serde(alias = "client_addr")]
    pub address: String,
    /// What its `broker.kafka_listen` advertises.
    #[serde(alias = "kafka_addr")]
    pub kafka_address: Option<String>,
    /// Its `[[listeners]]`.
    #[serde(default)]
    pub listeners: Vec<NodeListener>,
    /// Where other nodes reach it.
    #[serde(alias = "addr")]
    pub internal_address: String,
    /// How many shards it runs.
    pub cores: u32,
    /// The newest protocol between nodes that it speaks. The cluster uses the lowest of these.
    #[serde(default)]
    pub protocol: u16,
    /// How many lanes it leads.
    pub lanes_led: u32,
    /// How many lanes it has, or is getting, a copy of.
    pub lanes_held: u32,
}

/// One of a node's `[[listeners]]`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct NodeListener {
    /// Its clients are sent only to other nodes' listeners of this name.
    pub name: String,
    /// `wire` or `kafka`.
    pub protocol: String,
    /// What it advertises.
    pub address: String,
    /// Whether it takes TLS.
    pub tls: bool,
}

/// One replicated log, which holds many partitions.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Lane {
    /// Its number, from 0.
    pub lane: u32,
    /// The node that leads it, if one does.
    pub leader: Option<u32>,
    /// Rises with each election.
    pub leader_epoch: u64,
    /// The nodes that hold it. The first should lead.
    pub replicas: Vec<u32>,
    /// Those of them that keep up.
    pub in_sync: Vec<u32>,
    /// How many partitions it holds.
    pub partitions: u64,
    /// Whether its copies and its leader are where they should be, and it can spare a copy.
    pub settled: bool,
}

/// A change to a cluster's plan. The lanes have followed it once nothing is [`Cluster::pending`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ClusterChange {
    /// Puts a drained node back to work, or lets a removed one join again.
    Add(u32),
    /// Moves all leadership off a node, and every copy that another node can take.
    Drain(u32),
    /// Moves everything off a node, live or not, and then forgets it.
    Remove(u32),
    /// Spreads copies and leaders evenly again.
    Rebalance,
}

pub(crate) async fn describe_cluster(pool: &Pool) -> Result<Cluster, Error> {
    let mut tries_left = pool.nodes().in_order().len();
    loop {
        let reply = pool.call(Command::CLUSTER_STATUS, Repeat::Always, |request| {
            request.field("partitions", false);
        });
        let reply = reply.await?;
        let json = reply.strip_prefix(b"OK cluster=").unwrap_or_default();
        let mut cluster: Cluster = serde_json::from_slice(json).map_err(Error::protocol)?;
        // During an upgrade a node of 0.1.0 may answer, which overlooks nodes that are down.
        cluster.settled &= cluster.nodes.iter().all(|node| node.live);
        tries_left = tries_left.saturating_sub(1);
        if !cluster.fenced || tries_left == 0 {
            return Ok(cluster);
        }
        let mut nodes = pool.nodes();
        if let Some(answered) = nodes.in_order().first() {
            nodes.deprioritize(answered);
        }
    }
}

pub(crate) async fn wait_until_settled(pool: &Pool, limit: Duration) -> Result<Cluster, Error> {
    let began = Instant::now();
    loop {
        let described = describe_cluster(pool).await;
        let is_final = match &described {
            Ok(cluster) => cluster.settled,
            Err(error) => !error.is_retryable(),
        };
        if is_final || began.elapsed() >= limit {
            return described;
        }
        Timer::after(SETTLE_POLL).await;
    }
}

pub(crate) async fn change_cluster(pool: &Pool, change: ClusterChange) -> Result<(), Error> {
    let (action, node) = match change {
        ClusterChange::Add(node) => ("add", Some(node)),
        ClusterChange::Drain(node) => ("drain", Some(node)),
        ClusterChange::Remove(node) => ("remove", Some(node)),
        ClusterChange::Rebalance => ("rebalance", None),
    };
    let reply = pool.call(Command::CHANGE_CLUSTER, Repeat::IfNotAccepted, |request| {
        request.field("action", action).optional("node", node);
    });
    reply.await.map(drop)
}
