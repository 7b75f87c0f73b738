//! The node's members of the groups whose home is this shard.
//!
//! - A row belongs to a connection, so nobody else can change or remove it.
//! - Within a group, a client id belongs to one user. It has several rows while a client that has
//!   reconnected leaves a dead connection behind.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use millrace_replication::cluster::Context;
use millrace_replication::limits::MEMORY_KEY;
use millrace_state::Error;
use millrace_state::reserve::{Addition, Room};
use serde::{Deserialize, Serialize};

use super::connection::ConnectionKey;
use crate::lane::FairShare;

/// On one node. It bounds the work of a lookup.
const GROUP_MEMBERS_MAX: usize = 4096;
/// A row, and a subscription, apart from their text.
const ROW_BYTES: usize = 768;
const SUBSCRIPTION_BYTES: usize = 512;
/// For each byte of a filter: its text, and its parsed form on the connection's shard.
const FILTER_BYTES: usize = 10;

/// A member's connection, as its client describes itself.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct GroupClient {
    pub id: Arc<str>,
    pub address: String,
    pub language: String,
    pub version: i32,
}

/// How a member consumes, in its protocol's words. It is only shown to operators.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct ConsumerInfo {
    pub consume_type: String,
    pub message_model: String,
    pub start: String,
    pub subscriptions: Vec<SubscriptionInfo>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SubscriptionInfo {
    pub topic: String,
    pub expression_type: String,
    pub expression: String,
    /// Whether the member may read the topic. The request layer sets it.
    pub is_allowed: bool,
    pub version: i64,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct GroupClients {
    pub clients: Vec<GroupClient>,
    /// Of one of them.
    pub consumer: ConsumerInfo,
}

pub(super) struct Member {
    pub user: Option<Arc<str>>,
    pub client: GroupClient,
    pub consumer: ConsumerInfo,
}

impl Member {
    fn bytes(&self, group: &str) -> usize {
        let (client, consumer) = (&self.client, &self.consumer);
        let texts = [
            group,
            &client.id,
            &client.language,
            &consumer.consume_type,
            &consumer.message_model,
            &consumer.start,
        ];
        let subscriptions = consumer.subscriptions.iter().map(|it| {
            let names = 2 * (it.topic.len() + it.expression_type.len());
            SUBSCRIPTION_BYTES + names + FILTER_BYTES * it.expression.len()
        });
        ROW_BYTES + texts.map(str::len).iter().sum::<usize>() + subscriptions.sum::<usize>()
    }
}

type Group = BTreeMap<ConnectionKey, Member>;

pub(super) struct Members {
    groups: BTreeMap<Arc<str>, Group>,
    /// The groups whose members have yet to be told of a change.
    pub changed: BTreeSet<Arc<str>>,
    pub count: usize,
    bytes: usize,
    bytes_max: usize,
    shares: FairShare<(Arc<str>, ConnectionKey)>,
}

impl Members {
    pub fn new(bytes_max: usize) -> Self {
        Self {
            groups: BTreeMap::new(),
            changed: BTreeSet::new(),
            count: 0,
            bytes: 0,
            bytes_max,
            shares: FairShare::new("bytes of group memberships"),
        }
    }

    /// Adds or replaces a connection's row. A refusal changes nothing.
    pub fn put(
        &mut self,
        context: &Context,
        group: Arc<str>,
        connection: ConnectionKey,
        member: Member,
    ) -> Result<(), Error> {
        let old = self.row(&group, connection);
        let (is_new, old_bytes) = (old.is_none(), old.map_or(0, |old| old.bytes(&group)));
        let is_same =
            old.is_some_and(|it| it.client.id == member.client.id && it.user == member.user);
        if !is_same {
            self.check_newcomer(&group, connection, &member)?;
        }
        let bytes = member.bytes(&group);
        if let units @ 1.. = bytes.saturating_sub(old_bytes) {
            (context.limits).check(MEMORY_KEY, self.bytes + units - 1, self.bytes_max)?;
            let addition = Addition {
                key: (group.clone(), connection),
                units,
                room: Room::of(self.bytes, self.bytes_max),
            };
            let left = |(group, connection): &(Arc<str>, ConnectionKey)| {
                self.row(group, *connection).map_or(0, |it| it.bytes(group))
            };
            (self.shares)
                .admit_growth(context, member.user.as_deref(), addition, left)
                .inspect_err(|error| context.limits.note_error(error))?;
        }
        self.bytes = self.bytes - old_bytes + bytes;
        self.count += usize::from(is_new);
        self.changed.extend((!is_same).then(|| group.clone()));
        (self.groups.entry(group).or_default()).insert(connection, member);
        Ok(())
    }

    fn check_newcomer(
        &self,
        group: &str,
        connection: ConnectionKey,
        member: &Member,
    ) -> Result<(), Error> {
        let others = || self.rows(group).filter(|(key, _)| **key != connection);
        let id = &member.client.id;
        if others().any(|(_, it)| it.client.id == *id && it.user != member.user) {
            return Err(Error::InvalidSetting {
                setting: "client id".into(),
                reason: format!("another user's client is in this group as {id:?}"),
            });
        }
        match others().count() < GROUP_MEMBERS_MAX {
            true => Ok(()),
            false => Err(Error::LimitExceeded {
                limit: "the members of one group".into(),
                maximum: GROUP_MEMBERS_MAX as u64,
            }),
        }
    }

    pub fn remove(&mut self, group: Arc<str>, connection: ConnectionKey) {
        let Some(rows) = self.groups.get_mut(&group) else {
            return;
        };
        let Some(member) = rows.remove(&connection) else {
            return;
        };
        self.bytes -= member.bytes(&group);
        self.count -= 1;
        if rows.is_empty() {
            self.groups.remove(&group);
            self.changed.remove(&group);
        } else {
            self.changed.insert(group);
        }
    }

    fn row(&self, group: &str, connection: ConnectionKey) -> Option<&Member> {
        self.groups.get(group)?.get(&connection)
    }

    /// In the order of their shards.
    pub fn rows(&self, group: &str) -> impl Iterator<Item = (&ConnectionKey, &Member)> {
        self.groups.get(group).into_iter().flatten()
    }

    pub fn describe(&self, group: &str) -> GroupClients {
        let members = || self.rows(group).map(|(_, member)| member);
        GroupClients {
            clients: members().map(|it| it.client.clone()).collect(),
            consumer: (members().last().map(|it| it.consumer.clone())).unwrap_or_default(),
        }
    }

    /// Of all groups, or of those that subscribe to `topic`. One member speaks for its group.
    pub fn group_names(&self, topic: Option<&str>) -> Vec<Arc<str>> {
        let subscribes = |rows: &Group, topic| {
            let last = rows.values().next_back();
            let reads = |it: &SubscriptionInfo| it.is_allowed && it.topic == topic;
            last.is_some_and(|it| it.consumer.subscriptions.iter().any(reads))
        };
        let groups = self.groups.iter();
        let wanted = groups.filter(|(_, rows)| topic.is_none_or(|it| subscribes(rows, it)));
        wanted.map(|(name, _)| name.clone()).collect()
    }
}
