//! What the shards are told, and how one divides its memory.

use std::time::Duration;

use millrace_model::batch::BatchError;
use millrace_runtime::Spin;
use millrace_state::NodeId;
use millrace_state::access::Users;
use millrace_state::cluster::Listener;
use millrace_state::settings::Settings;

use crate::memory::Share;

const MIB: u64 = 1 << 20;
/// Kept back for the program itself, the catalog, and threads that are not shards.
const PROCESS_BYTES: u64 = 32 * MIB;
const SHARD_BYTES_MIN: u64 = 32 * MIB;
/// Room beside a record for the other fields of its batch and its frame.
const FRAMING_BYTES: usize = 128 * 1024;

/// Everything that the configuration tells the shards. The caller has validated it.
#[derive(Clone, Debug)]
pub struct Options {
    /// One shard is pinned to each. A core may appear more than once.
    pub cores: Vec<usize>,
    /// How long an idle shard polls before it sleeps.
    pub spin: Spin,
    /// For the whole process.
    pub memory_bytes: u64,
    /// The least log memory of a lane, however many share a shard. Only the simulator lowers it.
    pub lane_bytes_min: u64,
    /// The least memory for a shard's state. Only the simulator, which gives no memory, raises it.
    pub state_bytes_min: usize,
    /// A store has at least this many lanes, and at least one for each shard.
    pub lanes_min: u32,
    pub segment_bytes: u64,
    /// The lanes' files together may not grow past this.
    pub store_bytes_max: Option<u64>,
    pub flushes_in_flight: usize,
    pub flush_bytes_max: usize,
    /// On all listeners and shards together.
    pub connections_max: usize,
    /// Of those, from one IP address.
    pub address_connections_max: usize,
    /// For TLS, the protocol's own handshake and authentication together.
    pub handshake_timeout: Duration,
    pub idle_timeout: Duration,
    /// To receive a frame, to make a write durable, or to send a reply.
    pub request_timeout: Duration,
    /// Key, value and headers together, for a topic that sets no limit.
    pub record_bytes_max: usize,
    /// How far a topic may raise that, if there is the memory.
    pub topic_record_bytes_max: usize,
    /// A shard's budget for requests may be less.
    pub frame_bytes_max: usize,
    /// For a frame or a batch. `None` leaves a batch four times the largest record.
    pub decompressed_bytes_max: Option<usize>,
    pub topics_max: usize,
    pub partitions_max: u32,
    /// On each lane, as the next two are.
    pub groups_max: usize,
    pub producers_max: usize,
    pub transactions_max: usize,
    /// The longest timeout that a producer may ask for.
    pub transaction_timeout_max: Duration,
    /// For topics that set none.
    pub retention_default: Option<Duration>,
    /// How long an idempotent producer is remembered after its last write, and a decision on a
    /// half message.
    pub producer_expiry: Duration,
    /// How long a Wire v2 group member may go without a heartbeat.
    pub group_session_timeout: Duration,
    /// Messages that are leased or wait for a retry, on each shard.
    pub queue_leases_max: u32,
    /// POPs that wait, on each shard.
    pub queue_waiters_max: u32,
    /// Dead-letter topics that the POPs of one user who is not an administrator may have made.
    pub user_dead_letter_topics_max: usize,
    /// The part of each shared table that no one user can fill.
    pub reserve_percent: u8,
    /// Topics that have metrics of their own.
    pub topic_series_max: usize,
    pub kafka_auto_create_topics: bool,
    pub rocketmq_auto_create_topics: bool,
    /// Whether denials and changes are logged while authentication is on.
    pub has_audit_log: bool,
    /// Whether writes are timed at all, for their histograms and for `slow_write`.
    pub times_writes: bool,
    /// A write that takes longer is counted and logged.
    pub slow_write: Option<Duration>,
    /// Those in the configuration file.
    pub users: Users,
    /// Those of `[[listeners]]`, once they are bound.
    pub listeners: Vec<Listener>,
    /// `None` on a single node.
    pub cluster: Option<ClusterOptions>,
}

/// This node's place in a cluster.
#[derive(Clone, Debug)]
pub struct ClusterOptions {
    pub node_id: NodeId,
    /// The `host:port` at which other nodes reach this one's internal listener.
    pub advertise: String,
    /// The founding nodes and their addresses, this one among them. Empty if it joins.
    pub peers: Vec<(NodeId, String)>,
    /// Nodes to ask for a place in their cluster.
    pub join: Vec<String>,
    /// `None` keeps the cluster's.
    pub replication_factor: Option<u8>,
    /// The most log that a lane keeps back from the cleaner for a follower that is behind.
    pub catch_up_bytes: u64,
    /// The newest protocol that this node admits to, which holds the whole cluster to it.
    pub protocol_max: u16,
}

impl ClusterOptions {
    /// The replication factor of a cluster whose founders name none.
    pub const REPLICATION_FACTOR_DEFAULT: u8 = 3;
}

/// The largest writes that one topic takes.
#[derive(Clone, Copy)]
pub struct Sizes {
    /// Key, value and headers together, uncompressed.
    pub record_bytes_max: usize,
    /// As it is sent, and as it is stored.
    pub batch_bytes_max: usize,
}

impl Sizes {
    pub fn check_batch(self, batch: &[u8]) -> Result<(), BatchError> {
        let (bytes, bytes_max) = (batch.len(), self.batch_bytes_max);
        match bytes > bytes_max {
            true => Err(BatchError::TooLarge { bytes, bytes_max }),
            false => Ok(()),
        }
    }
}

impl Default for Options {
    fn default() -> Self {
        Self {
            cores: vec![0],
            spin: Spin::Auto,
            memory_bytes: 1024 * MIB,
            lane_bytes_min: 2 * MIB,
            state_bytes_min: 0,
            lanes_min: 1,
            segment_bytes: 128 * MIB,
            store_bytes_max: None,
            flushes_in_flight: 2,
            flush_bytes_max: MIB as usize,
            connections_max: 20_000,
            address_connections_max: 15_000,
            handshake_timeout: Duration::from_secs(15),
            idle_timeout: Duration::from_secs(600),
            request_timeout: Duration::from_secs(30),
            record_bytes_max: 4 * MIB as usize,
            topic_record_bytes_max: 16 * MIB as usize,
            frame_bytes_max: 100 * MIB as usize,
            decompressed_bytes_max: None,
            topics_max: 50_000,
            partitions_max: 100_000,
            groups_max: 20_000,
            producers_max: 131_072,
            transactions_max: 16_384,
            transaction_timeout_max: Duration::from_secs(3600),
            retention_default: None,
            producer_expiry: Duration::from_secs(24 * 3600),
            group_session_timeout: Duration::from_secs(10),
            queue_leases_max: 200_000,
            queue_waiters_max: 100_000,
            user_dead_letter_topics_max: 100,
            reserve_percent: 25,
            topic_series_max: 1000,
            kafka_auto_create_topics: true,
            rocketmq_auto_create_topics: true,
            times_writes: true,
            has_audit_log: true,
            slow_write: Some(Duration::from_millis(250)),
            users: Users::default(),
            listeners: Vec::new(),
            cluster: None,
        }
    }
}

impl Options {
    /// The least `memory_bytes` on which these shards can take and serve the largest record.
    pub fn memory_bytes_min(&self) -> u64 {
        let shard_bytes = SHARD_BYTES_MIN.max(8 * self.record_bytes_max as u64);
        PROCESS_BYTES + self.cores.len() as u64 * shard_bytes
    }

    /// The least `store_bytes_max` in which every lane can write and clean.
    pub fn store_bytes_min(&self) -> u64 {
        // A lane keeps room for all that it may have accepted, and as much again as a margin.
        let unflushed_bytes = (self.flush_bytes_max * (self.flushes_in_flight + 2)) as u64;
        u64::from(self.lanes(0)) * (6 * self.segment_bytes + 8 * MIB + 2 * unflushed_bytes)
    }

    /// Large flushes share the cost of a sync, but a lane holds several in memory and in its reserve.
    pub fn flush_bytes_default(&self) -> usize {
        let lanes = (self.lanes(0) as usize).div_ceil(self.cores.len());
        let bytes = (self.lane_bytes(lanes) as u64 / 12).min(self.segment_bytes / 32);
        ((bytes / MIB).clamp(1, 4) * MIB) as usize
    }

    /// How many lanes a store that has `existing` runs with.
    pub fn lanes(&self, existing: u32) -> u32 {
        existing.max(self.lanes_min).max(self.cores.len() as u32)
    }

    /// A node with no `[cluster]` section is node 1.
    pub fn node_id(&self) -> NodeId {
        self.cluster
            .as_ref()
            .map_or(NodeId(1), |cluster| cluster.node_id)
    }

    fn shard_bytes(&self) -> u64 {
        self.memory_bytes.saturating_sub(PROCESS_BYTES) / self.cores.len() as u64
    }

    /// What one shard has for this use.
    pub fn share_bytes(&self, share: Share) -> usize {
        (self.shard_bytes() / 100 * share.percent()) as usize
    }

    /// A frame that holds the largest record, with room for its other fields.
    pub fn record_frame_bytes(&self) -> usize {
        self.record_bytes_max + FRAMING_BYTES
    }

    /// The most that a topic's `max.message.bytes` can be. Such a frame is admitted even if it
    /// comes compressed.
    pub fn topic_frame_bytes(&self) -> usize {
        let allowed = self.topic_record_bytes_max.max(self.record_bytes_max) + FRAMING_BYTES;
        allowed.min(self.request_bytes() / 2)
    }

    /// Kafka's producers size their batches to the topic's limit, which counts compressed bytes.
    pub fn kafka_sizes(&self, topic: &Settings) -> Sizes {
        let wire = self.wire_sizes(topic);
        let asked = topic.batch_bytes_max.unwrap_or(usize::MAX);
        Sizes {
            record_bytes_max: wire.record_bytes_max.max(self.record_bytes_max),
            batch_bytes_max: wire.batch_bytes_max.min(asked),
        }
    }

    /// Wire v2's producers do not, so for them the topic's limit is on each record.
    pub fn wire_sizes(&self, topic: &Settings) -> Sizes {
        let asked = |bytes: usize| bytes.min(self.topic_frame_bytes() - FRAMING_BYTES);
        let record_bytes_max = topic.batch_bytes_max.map_or(self.record_bytes_max, asked);
        Sizes {
            record_bytes_max,
            batch_bytes_max: record_bytes_max.max(self.record_bytes_max) + FRAMING_BYTES,
        }
    }

    /// The largest frame that a shard takes. A compressed one counts at both its sizes.
    pub fn request_bytes(&self) -> usize {
        ((self.shard_bytes() / 5) as usize).max(2 * self.record_frame_bytes())
    }

    /// The most of an event stream that one reply carries.
    pub fn stream_reply_bytes(&self) -> usize {
        ((self.shard_bytes() / 8) as usize).max(self.record_frame_bytes())
    }

    /// One shard's budget for replies that carry records. Readers that keep up have another as
    /// large, and the rest of their share is for replies that wait for their readers.
    pub fn reply_bytes(&self) -> usize {
        self.share_bytes(Share::Replies) / 8 * 3
    }

    /// What one shard has for its lanes' state and its part of the catalog.
    pub fn state_bytes(&self) -> usize {
        self.share_bytes(Share::State).max(self.state_bytes_min)
    }

    /// The log memory of each of a shard's `lanes`.
    pub fn lane_bytes(&self, lanes: usize) -> usize {
        (self.share_bytes(Share::Log) / lanes.max(1)).max(self.lane_bytes_min as usize)
    }
}

/// No stored batch expands to more, under any configuration that may have written it.
pub const STORED_BYTES_MAX: usize = 128 << 20;
