//! Errors of transactions.

use serde::{Deserialize, Serialize};

use crate::limits::ID_BYTES_MAX;

/// Why a transaction's request was refused.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
pub enum TxnError {
    #[error("a transactional id is 1 to {ID_BYTES_MAX} bytes")]
    InvalidId,
    #[error("a transaction's timeout is at least 1 ms, and at most broker.max_transaction_timeout")]
    InvalidTimeout,
    #[error("the transactional id is not known")]
    NotFound,
    #[error("the producer id does not belong to the transactional id")]
    UnknownProducer,
    /// Another producer has taken the id. This one must stop.
    #[error("epoch {requested} is not the current one, {current}")]
    Fenced { current: i64, requested: i64 },
    /// Initialise the producer again.
    #[error("the transaction timed out, or an operator aborted it")]
    Revoked,
    #[error("no transaction is open")]
    NotOpen,
    #[error("the partition or group is not part of an open transaction")]
    NotEnlisted,
    /// Wire v2 has one transaction in each epoch.
    #[error("epoch {epoch} has already been used for a transaction; initialise the producer again")]
    EpochUsed { epoch: i64 },
    /// Retry.
    #[error("the previous transaction is still being completed")]
    Concurrent,
    #[error("the transaction was aborted")]
    Aborted,
    #[error("the transaction is committed")]
    Committed,
    #[error("the transaction is being committed")]
    Committing,
    #[error("all offsets in a transaction must come from one group, member and generation")]
    MixedOffsets,
    /// Retry.
    #[error("a transaction that is still completing has offsets of the group; retry")]
    UnstableOffsets,
    /// Retry on a new connection.
    #[error("the producer has since ended a transaction on a newer connection")]
    LateEnd,
}
