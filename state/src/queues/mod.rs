//! Topics read as work queues.
//!
//! ```text
//! group      a queue group's subscription and settings, which the catalog keeps
//! registry   those groups, and the rules for making them and their dead-letter topics
//! table      a lane's queues: one for each group and partition
//! memory     a bounded record of messages that were settled in some unusual way
//! fold       the entries that change them
//! pick       which messages a POP gets
//! settle     what a receipt allows
//! report     counts, and where one message stands
//! ```
//!
//! A queue is a cursor and the spans of unsettled messages below it. All else below the cursor is
//! settled, so a batch that is leased and acknowledged whole costs one row, for a while. A lease
//! that ends needs no entry: its span already says when it is due again, or that it must die.

mod fold;
mod group;
mod memory;
mod pick;
mod registry;
mod report;
mod settle;
mod table;
#[cfg(test)]
mod tests;

use serde::{Deserialize, Serialize};

pub use fold::{DeadLettering, QueueChange};
pub use group::{QueueGroup, QueueGroupId, QueueSettings, parse_backoff};
pub use pick::{Demand, Grant, Picked, Shelf, Stop};
pub use registry::{GroupChange, QueueGroups, QueuePlan};
pub use report::{Exhausted, Outlook};
pub use settle::Verb;
pub(crate) use table::Row;
pub use table::{QueueId, Queues};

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
        if *.is_taken { "it is in use" } else { "it is no valid topic name" }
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
    #[error("a transaction has acknowledged the message, and is not over")]
    Pledged,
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

impl From<Staleness> for crate::Error {
    fn from(staleness: Staleness) -> Self {
        QueueError::StaleReceipt(staleness).into()
    }
}
