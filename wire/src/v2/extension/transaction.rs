//! LIST_TRANSACTIONS, DESCRIBE_TRANSACTION and ABORT_TRANSACTION: transactions of every protocol.

use serde::{Deserialize, Serialize};

/// A transactional id and its latest transaction.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct TransactionDescription {
    /// The transactional id.
    pub id: String,
    /// The number that its records carry.
    pub producer_id: i64,
    /// Rises each time that a producer takes the id.
    pub epoch: i64,
    /// `empty`, `open`, `prepare_commit`, `prepare_abort`, `committed` or `aborted`.
    pub state: String,
    /// `timeout`, `operator` or `fenced`, if its producer did not abort it itself.
    pub aborted_by: Option<String>,
    /// How long it may stay open.
    pub timeout_ms: i64,
    /// How long ago it began, while it is unfinished.
    pub age_ms: Option<i64>,
    /// How many records it has written. A list has this only once it has ended.
    pub records: u64,
    /// How many group offsets it has written, likewise.
    pub offsets: u64,
    /// The partitions that it has joined, while it is unfinished. A list has only those asked about.
    pub partitions: Vec<TransactionPartition>,
    /// The groups whose offsets it holds, while it is unfinished. A list has none.
    pub groups: Vec<String>,
}

/// A transaction's part in one partition.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct TransactionPartition {
    /// The topic's name.
    pub topic: String,
    /// The partition's number.
    pub partition: u32,
    /// The offset of its first record there, which readers of committed records cannot pass.
    pub first_offset: Option<u64>,
}
