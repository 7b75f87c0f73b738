//! Errors of consumer groups.

use std::fmt;

use millrace_model::Offset;
use serde::{Deserialize, Serialize};

use crate::limits::{GROUP_NAME_BYTES_MAX, METADATA_BYTES_MAX};

/// The membership rules that a group's members follow.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum GroupProtocol {
    Wire,
    Kafka,
    /// Never stored or sent to another node: its members are known only by their connections.
    RocketMq,
}

impl fmt::Display for GroupProtocol {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(match self {
            Self::Wire => "wire",
            Self::Kafka => "kafka",
            Self::RocketMq => "rocketmq",
        })
    }
}

/// Why a request to a consumer group was refused.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
pub enum GroupError {
    #[error("a group name is 1 to {GROUP_NAME_BYTES_MAX} bytes")]
    InvalidName,
    #[error("the group does not exist")]
    NotFound,
    /// Stop its members first.
    #[error("the group has live {protocol} members")]
    InUse { protocol: GroupProtocol },
    #[error("the metadata of a commit is at most {METADATA_BYTES_MAX} bytes")]
    MetadataTooLarge,
    #[error("the request must name the group's topic")]
    TopicRequired,
    #[error("the group reads {expected}, not {actual}")]
    TopicNotAssigned { expected: String, actual: String },
    /// Join again, as a new member.
    #[error("the member has left or timed out")]
    MemberNotFound,
    /// Ask for the assignment of the current generation.
    #[error("generation {requested} is not the current one, {current}")]
    GenerationMismatch { current: u64, requested: u64 },
    #[error("partition {partition} is not assigned to the member")]
    NotOwner { partition: u32 },
    #[error("offset {requested} of partition {partition} is below the committed {committed}")]
    OffsetRegression {
        partition: u32,
        committed: Offset,
        requested: Offset,
    },
}
