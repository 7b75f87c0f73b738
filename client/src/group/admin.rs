//! Inspecting, resetting and deleting groups, whichever protocol their members speak.

use millrace_model::queue::QueueDescription;
use millrace_wire::v2::Command;
use millrace_wire::v2::extension::ResetTarget;
use serde::{Deserialize, Serialize};

use crate::consumer::Start;
use crate::error::Error;
use crate::pool::{Pool, Repeat};

/// A consumer group as the broker describes it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Group {
    /// Its name.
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
    pub members: Vec<GroupMember>,
    /// Those that it subscribes to or has committed in, by topic and number.
    pub partitions: Vec<GroupPartition>,
    /// The tags of the filter that its members read through.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub tags: Option<String>,
    /// The condition of that filter.
    #[serde(default, rename = "where", skip_serializing_if = "Option::is_none")]
    pub sql: Option<String>,
    /// The topics that it reads as queues.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub queues: Vec<QueueDescription>,
}

/// One member of a group.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct GroupMember {
    /// The id that the broker gave it.
    pub id: String,
    /// How many partitions it owns.
    pub partitions: u32,
}

/// A group's position in one partition.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct GroupPartition {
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
    /// The id of its owner.
    pub member: Option<String>,
}

pub(crate) async fn list_groups(pool: &Pool) -> Result<Vec<String>, Error> {
    #[derive(Deserialize)]
    struct Listing {
        groups: Vec<String>,
    }
    let reply = pool.call(Command::LIST_GROUPS, Repeat::Always, |request| {
        request.field("json", true);
    });
    let listing: Listing = serde_json::from_slice(&reply.await?).map_err(Error::protocol)?;
    Ok(listing.groups)
}

/// As [`Client::describe_group`](crate::Client::describe_group), once no transaction that is ending can move a commit.
pub(crate) async fn describe_stable_group(pool: &Pool, group: &str) -> Result<Group, Error> {
    let reply = pool.call_group(group, Command::DESCRIBE_GROUP, Repeat::Always, |request| {
        request.field("stable", true);
    });
    serde_json::from_slice(&reply.await?).map_err(Error::protocol)
}

pub(crate) async fn reset_group(
    pool: &Pool,
    group: &str,
    topic: &str,
    partition: Option<u32>,
    to: Start,
) -> Result<Group, Error> {
    let to = match to {
        Start::Earliest => ResetTarget::Earliest,
        Start::Latest => ResetTarget::Latest,
        Start::Offset(offset) => ResetTarget::Offset(offset),
    };
    let reply = pool.call_group(
        group,
        Command::RESET_GROUP,
        Repeat::IfNotAccepted,
        |request| {
            request.field("topic", topic);
            request.optional("partition", partition).field("to", to);
        },
    );
    serde_json::from_slice(&reply.await?).map_err(Error::protocol)
}
