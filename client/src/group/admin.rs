//! Inspecting, resetting and deleting groups, whichever protocol their members speak.

use millrace_wire::v2::Command;
use millrace_wire::v2::extension::ResetTarget;
use serde::{Deserialize, Serialize};

use crate::client::Repeat;
use crate::{Client, Error, Filter, QueueDescription, Start};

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

impl Client {
    /// The names of all groups, sorted.
    pub async fn list_groups(&self) -> Result<Vec<String>, Error> {
        #[derive(Deserialize)]
        struct Listing {
            groups: Vec<String>,
        }
        let reply = self.call(Command::LIST_GROUPS, Repeat::Always, |request| {
            request.field("json", true);
        });
        let listing: Listing = serde_json::from_slice(&reply.await?).map_err(Error::protocol)?;
        Ok(listing.groups)
    }

    /// A group's members, commits and lag.
    pub async fn describe_group(&self, group: &str) -> Result<Group, Error> {
        let reply = self.call_group(group, Command::DESCRIBE_GROUP, Repeat::Always, |_| {});
        serde_json::from_slice(&reply.await?).map_err(Error::protocol)
    }

    /// As [`Client::describe_group`], once no transaction that is ending can move a commit.
    pub(super) async fn describe_stable_group(&self, group: &str) -> Result<Group, Error> {
        let reply = self.call_group(group, Command::DESCRIBE_GROUP, Repeat::Always, |request| {
            request.field("stable", true);
        });
        serde_json::from_slice(&reply.await?).map_err(Error::protocol)
    }

    /// Sets a group's commits in `topic`, or in one partition of it, backwards or forwards.
    /// It creates the group if need be, and fails with `group_in_use` while that has members.
    /// A queue group on `topic` goes on from there too, and its receipts become stale.
    pub async fn reset_group(
        &self,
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
        let reply = self.call_group(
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

    /// Replaces the filter that a group's members must have, from its commits on. It fails with
    /// `group_in_use` while the group has members.
    pub async fn set_group_filter(&self, group: &str, filter: &Filter) -> Result<Group, Error> {
        let reply = self.call_group(
            group,
            Command::SET_GROUP_FILTER,
            Repeat::Always,
            |request| {
                filter.write_fields(request);
            },
        );
        serde_json::from_slice(&reply.await?).map_err(Error::protocol)
    }

    /// Removes a group with its commits and queues, or fails with `group_in_use` while it has
    /// members.
    pub async fn delete_group(&self, group: &str) -> Result<(), Error> {
        let reply = self.call_group(group, Command::DELETE_GROUP, Repeat::IfNotAccepted, |_| {});
        reply.await.map(drop)
    }
}
