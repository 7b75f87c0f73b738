//! How the requests of groups fail, beyond [`Error`].

use millrace_state::Error;
use millrace_state::kafka_groups::Refusal;

/// Why a member's request failed.
#[derive(Debug, thiserror::Error)]
pub enum MemberError {
    /// By the rules of Kafka's group protocol. The refusal says whether to join again.
    #[error(transparent)]
    Refused(#[from] Refusal),
    #[error(transparent)]
    Other(#[from] Error),
}

/// Why a request failed that covers both the consumer group and the queue groups of one name.
#[derive(Debug, thiserror::Error)]
pub enum GroupAdminError {
    /// Nothing was changed. Choose an offset that the partition has.
    #[error("partition {partition}: {error}")]
    OffsetOutOfRange { partition: i64, error: Error },
    /// The coordinator has done its part, so going to another node does not help. Retry here.
    #[error(transparent)]
    Queues(Error),
    #[error(transparent)]
    Other(#[from] Error),
}
