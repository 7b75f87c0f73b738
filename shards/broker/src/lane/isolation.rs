//! How far a read goes in a partition that has transactions.

use millrace_model::Offset;
use millrace_state::partitions::Extent;
use serde::{Deserialize, Serialize};

/// How far a read goes, and which batches it leaves out.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Isolation {
    /// Up to the oldest open transaction, without markers and aborted batches.
    Committed,
    /// As far, with every batch and its visibility. Kafka's consumers drop the aborted ones themselves.
    Stable,
    /// Everything that is replicated.
    Uncommitted,
}

impl Isolation {
    /// The first offset that cannot be read.
    pub fn end(self, extent: &Extent) -> Offset {
        match self {
            Self::Uncommitted => extent.end,
            _ => extent.stable_end(),
        }
    }
}
