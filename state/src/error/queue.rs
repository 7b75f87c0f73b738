//! Errors of queue groups.

use serde::{Deserialize, Serialize};

/// Why a request to a queue group was refused.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
pub enum QueueError {
    #[error("this broker did not give out that receipt")]
    InvalidReceipt,
    /// The message is, or will be, delivered again, unless another receipt has settled it.
    #[error("{0}")]
    StaleReceipt(Staleness),
    /// The request must match the group, or the group must be changed.
    #[error("the group's filter is {filter}")]
    FilterConflict { filter: String },
    #[error("the group is {}", if *.is_ordered { "ordered" } else { "not ordered" })]
    OrderConflict { is_ordered: bool },
    #[error(
        "{topic} cannot be the dead-letter topic, since {}; name another with `millrace group \
         configure --dead-letter-topic`",
        if *.is_taken { "it is in use" } else { "it is not a valid topic name" }
    )]
    DeadLetterTopic { topic: String, is_taken: bool },
    #[error("{setting}: {reason}")]
    InvalidSetting { setting: String, reason: String },
}

/// Why a receipt no longer counts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
pub enum Staleness {
    #[error("the lease has ended")]
    Expired,
    #[error("the message has a newer receipt")]
    Superseded,
    #[error("the message is settled, or deleted")]
    Settled,
    #[error("the message is acknowledged in a transaction that has not ended")]
    AckedInTransaction,
    #[error("the group or the partition was deleted")]
    Deleted,
    #[error("the group was reset")]
    Reset,
    /// Needs protocol 3 between nodes.
    #[error(
        "the message is settled or deleted, and it is no longer known whether this receipt settled it"
    )]
    Forgotten,
}
