//! The limits of queue groups, and how groups and their messages are described.

use serde::{Deserialize, Serialize};

/// The most messages in one POP, and the most receipts in one request.
pub const QUEUE_BATCH_MAX: u32 = 1000;
/// The shortest lease.
pub const INVISIBLE_MS_MIN: u32 = 10;
/// The longest lease, counted from the request that grants or extends it.
pub const INVISIBLE_MS_MAX: u32 = 12 * 3_600_000;
/// The longest wait of one POP.
pub const POP_WAIT_MS_MAX: u32 = 300_000;

/// Where a new queue group starts in each partition.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum QueueStart {
    /// At the first record that is still there.
    #[default]
    Earliest,
    /// After the records that are there when the group's first POP arrives.
    Latest,
    /// At the first record whose timestamp is this or later, in milliseconds since the Unix epoch.
    /// If there is none, as [`QueueStart::Latest`].
    Time(i64),
}

/// As in a POP's `start` field.
impl std::fmt::Display for QueueStart {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Earliest => f.write_str("earliest"),
            Self::Latest => f.write_str("latest"),
            Self::Time(timestamp_ms) => timestamp_ms.fmt(f),
        }
    }
}

impl std::str::FromStr for QueueStart {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match (text, text.parse()) {
            ("earliest", _) => Ok(Self::Earliest),
            ("latest", _) => Ok(Self::Latest),
            (_, Ok(timestamp_ms @ 0..)) => Ok(Self::Time(timestamp_ms)),
            _ => Err("expected earliest, latest, or milliseconds since 1970"),
        }
    }
}

/// The headers that a dead letter gains. Numbers are decimal text.
pub mod dead_letter {
    /// The topic that the message was published to.
    pub const TOPIC: &str = "millrace-origin-topic";
    /// Its partition there.
    pub const PARTITION: &str = "millrace-origin-partition";
    /// Its offset there.
    pub const OFFSET: &str = "millrace-origin-offset";
    /// The group that gave it up.
    pub const GROUP: &str = "millrace-origin-group";
    /// How many times that group delivered it, since it was published or last redriven.
    pub const ATTEMPTS: &str = "millrace-attempts";
}

/// A queue group on one topic.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct QueueDescription {
    /// The topic's name.
    pub topic: String,
    /// Whether it delivers each key in order. `None` until its first POP.
    pub ordered: Option<bool>,
    /// The tags of its filter.
    pub tags: Option<String>,
    /// The SQL92 of its filter.
    #[serde(rename = "where")]
    pub sql: Option<String>,
    /// How many deliveries a message gets.
    pub attempts: u32,
    /// The pause after each failed delivery. The last repeats.
    pub backoff_ms: Vec<u32>,
    /// Where messages go after their last attempt.
    pub dead_letter_topic: String,
    /// The most messages that may be leased or waiting for a retry, in each partition.
    pub max_leases: u32,
    /// The most POPs that may wait, on each shard.
    pub max_waiters: u32,
    /// Over all partitions.
    pub counts: QueueCounts,
}

/// How many messages are in each state.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct QueueCounts {
    /// To be delivered now. Offsets that the group has yet to look at all count, though a filter
    /// may skip some, and some may hold no message.
    pub ready: u64,
    /// With a worker.
    pub leased: u64,
    /// In their back-off, or on their way to the dead-letter topic.
    pub retrying: u64,
    /// Behind an earlier message with their key.
    pub held_back: u64,
    /// Ever acknowledged.
    pub acked: u64,
    /// Ever moved to the dead-letter topic.
    pub dead: u64,
    /// Ever passed over by the filter.
    pub skipped: u64,
    /// Ever deleted by retention, or by compaction after a delivery, before they were settled.
    pub expired: u64,
    /// How long ago the oldest message that is not settled was appended.
    pub oldest_age_ms: u64,
}

impl std::ops::AddAssign for QueueCounts {
    fn add_assign(&mut self, other: Self) {
        self.ready += other.ready;
        self.leased += other.leased;
        self.retrying += other.retrying;
        self.held_back += other.held_back;
        self.acked += other.acked;
        self.dead += other.dead;
        self.skipped += other.skipped;
        self.expired += other.expired;
        self.oldest_age_ms = self.oldest_age_ms.max(other.oldest_age_ms);
    }
}

/// What one queue group has done with one message.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct MessageStatus {
    /// The group's name.
    pub group: String,
    /// The message's state.
    pub state: MessageState,
    /// Its deliveries so far, while it is not settled. Otherwise 0.
    pub attempt: u32,
    /// Who holds its lease.
    pub worker: Option<String>,
    /// When its lease, or its back-off, ends.
    pub until_ms: Option<i64>,
}

/// The state of a message in a queue group.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum MessageState {
    /// A POP may take it.
    Ready,
    /// A worker has it.
    Leased,
    /// Its lease has ended, and its back-off has not.
    Retrying,
    /// An earlier message with its key is not settled.
    HeldBack,
    /// A worker has acknowledged it.
    Acked,
    /// It has used up its attempts.
    Dead,
    /// The group's filter does not pass it.
    Skipped,
    /// Acknowledged or dead, too long ago to tell which.
    Settled,
}

impl MessageState {
    /// The word for it, as in JSON.
    pub fn name(self) -> &'static str {
        match self {
            Self::Ready => "ready",
            Self::Leased => "leased",
            Self::Retrying => "retrying",
            Self::HeldBack => "held_back",
            Self::Acked => "acked",
            Self::Dead => "dead",
            Self::Skipped => "skipped",
            Self::Settled => "settled",
        }
    }
}
