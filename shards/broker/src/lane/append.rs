//! An append on its way to a lane, and its result.

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use millrace_model::Offset;
use millrace_state::PartitionId;
use millrace_state::producers::Producer;
use millrace_state::settings::Durability;
use millrace_state::streams::Event;
use serde::{Deserialize, Serialize};

/// For one append to a partition whose keys are indexed, and for those in flight before it.
/// Their rows stay in memory until a checkpoint, and compressed bytes say little of how many there are.
pub const INDEXED_RECORDS_MAX: u64 = 131_072;

/// The indexed records that have been proposed and not applied.
#[derive(Default)]
pub struct Indexing {
    /// Each entry's index and count of records.
    entries: VecDeque<(u64, u32)>,
    records: u64,
}

impl Indexing {
    pub fn add(&mut self, index: u64, count: u32) {
        self.entries.push_back((index, count));
        self.records += u64::from(count);
    }

    /// Forgets the entries up to `applied`, and counts the records of the rest.
    pub fn after(&mut self, applied: u64) -> u64 {
        while let Some((_, count)) = self.entries.pop_front_if(|entry| entry.0 <= applied) {
            self.records -= u64::from(count);
        }
        self.records
    }
}

/// A validated record batch that has no offsets yet.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct NewBatch {
    /// Between nodes these travel behind the other fields.
    #[serde(skip)]
    pub bytes: Vec<u8>,
    pub count: u32,
    pub producer: Producer<Box<str>>,
    /// Set if the broker compressed it, to its size before that.
    pub unpacked_bytes: Option<u32>,
    /// Set if it has timers. It is then alone in its append.
    pub holding: Option<Holding>,
    /// Set if it is one event of a stream. Its append then has no other batch.
    pub event: Option<Event>,
    /// Set if its producer's first batch for the partition was sent and is not known to be stored.
    /// Only for Kafka's batches, which are never forwarded.
    #[serde(skip)]
    pub follows_first: bool,
}

/// Batches for one partition. All are appended, in order, or none.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Append {
    pub partition: PartitionId,
    pub batches: Vec<NewBatch>,
    pub durability: Durability,
    /// The topic's `min_in_sync_replicas`.
    pub copies_min: u16,
    pub caller: Principal,
    /// The topic's `event_sourcing`, until the event store has checked the append.
    pub is_event_sourced: bool,
    /// When it reached its lane's shard, if its stages are timed.
    #[serde(skip)]
    pub queued_at: Option<Duration>,
}

/// Where an append's records are.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Written {
    /// Of the last record. For a duplicate, where it was first stored. If every record was
    /// scheduled ([`Holding::All`]), none has an offset yet, and this holds the last timer's id.
    pub last_offset: Offset,
    /// The partition's first retained offset.
    pub start_offset: Offset,
    /// `None` if it was not timed, or another node stored it.
    #[serde(skip)]
    pub times: Option<LaneTimes>,
}

impl Append {
    pub fn bytes(&self) -> usize {
        self.batches.iter().map(|batch| batch.bytes.len()).sum()
    }
}

pub fn count_records(batches: &[NewBatch]) -> u64 {
    batches.iter().map(|batch| u64::from(batch.count)).sum()
}

impl NewBatch {
    /// A batch of `count` records, as its producer sent it.
    pub fn new(bytes: Vec<u8>, count: u32, producer: Producer<Box<str>>) -> Self {
        Self {
            bytes,
            count,
            producer,
            unpacked_bytes: None,
            holding: None,
            event: None,
            follows_first: false,
        }
    }
}

/// Which records of a batch are timers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Holding {
    /// Those whose headers name a time still to come. The batch takes an offset for each of its
    /// records, since its producer works those out from the first, and the timers' stay empty.
    Marked,
    /// All of them. The batch takes no offsets, and is answered with ids in their place.
    All,
}

/// Who a request is from, as the listener that took it established. It stays with a request that
/// is forwarded to another node.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Principal {
    /// `None` is anonymous.
    pub name: Option<Arc<str>>,
    pub address: Option<SocketAddr>,
}

/// When an append passed each point on its lane's shard.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LaneTimes {
    pub queued_at: Duration,
    pub issued: Duration,
    pub durable: Duration,
    pub settled: Duration,
}
