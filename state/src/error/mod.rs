//! The one error that every request can fail with. Each protocol maps it to its own codes.
//! It travels between nodes in postcard's encoding, so new variants go at the end.

mod access;
mod group;
mod held;
mod queue;
mod stream;
mod transaction;

use std::borrow::Cow;

use millrace_model::timer::WhenError;
use millrace_model::{LaneId, Offset, Outcome};
use serde::{Deserialize, Serialize};

pub use access::{AccessError, Operation};
pub use group::{GroupError, GroupProtocol};
pub use held::{HalfDecision, HeldError};
pub use queue::{QueueError, Staleness};
pub use stream::StreamError;
pub use transaction::TxnError;

/// Why a request failed. Unless [`Error::outcome`] says otherwise, it changed nothing.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
pub enum Error {
    #[error("topic {topic} does not exist")]
    TopicNotFound { topic: String },
    #[error("partition {partition} does not exist")]
    PartitionNotFound { partition: i64 },
    /// Look the topic up again.
    #[error("the topic was deleted or truncated during the request")]
    PartitionRetired,
    #[error("topic {topic} already exists")]
    TopicExists { topic: String },
    #[error("a topic name is 1 to 249 of A-Z a-z 0-9 . _ - = and is neither . nor ..")]
    InvalidTopicName,
    #[error("the name {topic} is reserved for the broker")]
    ReservedTopic { topic: String },
    #[error("{setting}: {reason}")]
    InvalidSetting { setting: String, reason: String },
    #[error("{setting} is fixed when a topic is created")]
    ImmutableSetting { setting: String },
    #[error("the partition count must be at least {minimum}")]
    TooFewPartitions { minimum: u32 },
    #[error("topic {topic} has changed since revision {expected}")]
    RevisionConflict { topic: String, expected: u64 },
    #[error("the policy of topic {topic} does not allow this {operation}")]
    Denied { topic: String, operation: Operation },
    #[error("offset {requested} is outside {earliest}..{latest}")]
    OffsetOutOfRange {
        requested: Offset,
        earliest: Offset,
        latest: Offset,
    },
    /// A newer instance of the producer has written. This one must stop.
    #[error("producer epoch {got} is older than {current}")]
    StaleProducerEpoch { current: i64, got: i64 },
    /// An earlier batch is missing. Send that first.
    #[error("idempotency gap: expected sequence {expected}, got {got}")]
    SequenceGap { expected: u64, got: u64 },
    /// The records were stored earlier. Do not send them again.
    #[error("sequence {sequence} is a duplicate too old for its offset to be known")]
    DuplicateOffsetUnknown { sequence: u64 },
    #[error("the limit of {maximum} on {limit} is reached")]
    LimitExceeded {
        limit: Cow<'static, str>,
        maximum: u64,
    },
    /// Retry later: writes resume once space is freed.
    #[error("the disk or store.max_size is full; delete data or add space")]
    StorageFull,
    /// The lane takes no more writes until the broker restarts.
    #[error("storage failed: {reason}")]
    StorageFailed { reason: String, outcome: Outcome },
    /// Stored bytes failed their checksum or could not be read, and were not served.
    #[error("stored data cannot be read: {reason}")]
    StorageDamaged { reason: String },
    #[error("the disk did not finish the write in time")]
    Timeout { outcome: Outcome },
    #[error("the broker is shutting down")]
    ShuttingDown { outcome: Outcome },
    #[error(transparent)]
    Group(#[from] GroupError),
    /// Ask the lane's leader. With an unknown outcome, leadership went while the write was in flight.
    #[error("this node does not lead {}", lane.describe())]
    NotLeader { lane: LaneId, outcome: Outcome },
    /// Retry, here or on another node.
    #[error("this node has no up-to-date catalog from its cluster; retry, or ask another node")]
    NotReady,
    /// Retry once more replicas are back.
    #[error("{in_sync} replicas are in sync, and the topic needs {needed}")]
    TooFewInSync { in_sync: usize, needed: usize },
    #[error("{reason}")]
    ClusterRejected { reason: String },
    #[error(transparent)]
    Stream(#[from] StreamError),
    #[error("the filter is invalid: {reason}")]
    InvalidFilter { reason: String },
    #[error(transparent)]
    Queue(#[from] QueueError),
    #[error(transparent)]
    Transaction(#[from] TxnError),
    #[error(transparent)]
    Held(#[from] HeldError),
    #[error(transparent)]
    Access(#[from] AccessError),
    /// Retry after a pause.
    #[error(
        "a quota of the topic, the user or the client id is exceeded; send less, and retry after a pause"
    )]
    OverQuota,
}

impl Error {
    /// A refusal by a node that does not lead `lane`.
    pub fn not_leader(lane: LaneId) -> Self {
        let outcome = Outcome::NotAccepted;
        Self::NotLeader { lane, outcome }
    }

    /// A refusal at the limit that `limit` describes to the user.
    pub fn limit_exceeded(limit: &'static str, maximum: usize) -> Self {
        Self::LimitExceeded {
            limit: limit.into(),
            maximum: maximum as u64,
        }
    }

    /// A failure of storage in the middle of a write.
    pub fn failed(reason: impl ToString) -> Self {
        Self::StorageFailed {
            reason: reason.to_string(),
            outcome: Outcome::Unknown,
        }
    }

    /// Stored bytes that cannot be read.
    pub fn damaged(reason: impl ToString) -> Self {
        Self::StorageDamaged {
            reason: reason.to_string(),
        }
    }

    /// The same failure, of a later step of a change that has begun.
    pub fn with_unknown_outcome(self) -> Self {
        let outcome = Outcome::Unknown;
        match self {
            Self::StorageFailed { reason, .. } => Self::StorageFailed { reason, outcome },
            Self::ShuttingDown { .. } => Self::ShuttingDown { outcome },
            _ => Self::Timeout { outcome },
        }
    }

    /// Whether a write that failed this way may be stored all the same.
    pub fn outcome(&self) -> Outcome {
        match self {
            Self::StorageFailed { outcome, .. }
            | Self::Timeout { outcome }
            | Self::NotLeader { outcome, .. }
            | Self::ShuttingDown { outcome } => *outcome,
            Self::DuplicateOffsetUnknown { .. } => Outcome::Unknown,
            _ => Outcome::NotAccepted,
        }
    }

    /// A refusal of a timer.
    pub fn invalid_delay(reason: impl ToString) -> Self {
        let reason = reason.to_string();
        HeldError::InvalidDelay { reason }.into()
    }
}

impl From<WhenError> for Error {
    fn from(error: WhenError) -> Self {
        Self::invalid_delay(error)
    }
}

impl From<Staleness> for Error {
    fn from(staleness: Staleness) -> Self {
        QueueError::StaleReceipt(staleness).into()
    }
}
