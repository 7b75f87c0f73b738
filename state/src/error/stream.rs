//! Errors of event streams.

use serde::{Deserialize, Serialize};

/// Why a request to a stream was refused.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
pub enum StreamError {
    #[error("topic {topic} was not created with event_sourcing=true")]
    NotEnabled { topic: String },
    #[error("{reason}")]
    Policy { reason: String },
    /// Read the stream again, and decide anew.
    #[error("the stream is at version {current}, so it cannot take version {expected}")]
    VersionConflict { current: u64, expected: u64 },
    /// Try again once that transaction has ended.
    #[error("the open transaction {transactional_id} has appended to the stream")]
    Reserved { transactional_id: String },
    #[error("the event id, version or sequence was used before, for a different event")]
    IdentityConflict { current: u64, expected: u64 },
    #[error("the stream is at version {current}, so it has no snapshot at {version}")]
    SnapshotAhead { version: u64, current: u64 },
    #[error("a topic with aggregate_replay takes records only through APPEND_STREAM")]
    AppendOnly,
    #[error("on an event-sourced topic, only APPEND_STREAM may set a record's version")]
    ForgedVersion,
}
