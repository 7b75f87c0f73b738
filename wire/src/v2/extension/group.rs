//! DESCRIBE_GROUP and RESET_GROUP: consumer groups of every protocol, with their lag.

use std::fmt;
use std::num::ParseIntError;
use std::str::FromStr;

use millrace_model::queue::QueueDescription;
use serde::Serialize;

/// The `to` field of RESET_GROUP.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ResetTarget {
    /// The oldest record still kept.
    Earliest,
    /// After the newest record.
    Latest,
    /// This offset.
    Offset(u64),
}

impl FromStr for ResetTarget {
    type Err = ParseIntError;

    fn from_str(text: &str) -> Result<Self, ParseIntError> {
        match text {
            "earliest" => Ok(Self::Earliest),
            "latest" => Ok(Self::Latest),
            _ => text.parse().map(Self::Offset),
        }
    }
}

impl fmt::Display for ResetTarget {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Earliest => f.write_str("earliest"),
            Self::Latest => f.write_str("latest"),
            Self::Offset(offset) => offset.fmt(f),
        }
    }
}

/// The reply to both commands.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct GroupDescription {
    /// The group's name.
    pub name: String,
    /// `wire` or `kafka`; `None` for a group that has only commits.
    pub protocol: Option<String>,
    /// `stable`, `rebalancing` or `empty`.
    pub state: String,
    /// Rises with each change of members or assignment.
    pub generation: i64,
    /// Over all partitions, if each is known.
    pub lag: Option<u64>,
    /// The live members.
    pub members: Vec<MemberDescription>,
    /// The partitions that it subscribes to or has committed in.
    pub partitions: Vec<PositionDescription>,
    /// The tags of the filter that its members read through.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tags: Option<String>,
    /// The condition of that filter.
    #[serde(rename = "where", skip_serializing_if = "Option::is_none")]
    pub sql: Option<String>,
    /// The topics that it reads as queues.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub queues: Vec<QueueDescription>,
}

/// One member of a group.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct MemberDescription {
    /// The id that the broker gave it.
    pub id: String,
    /// How many partitions it owns.
    pub partitions: u32,
}

/// A group's position in one partition.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct PositionDescription {
    /// The topic's name.
    pub topic: String,
    /// The partition's number.
    pub partition: u32,
    /// The next offset to read, if one was committed.
    pub committed: Option<u64>,
    /// The first offset still kept. `None`, like the next two, if the partition did not answer.
    pub earliest: Option<u64>,
    /// The first offset not yet readable.
    pub end: Option<u64>,
    /// The offsets still kept that are not committed.
    pub lag: Option<u64>,
    /// Its owner.
    pub member: Option<String>,
}
