//! The catalog as the rows of a checkpoint.

use std::sync::Arc;

use millrace_model::acl::Acl;
use millrace_model::{NodeId, QueueGroupId, TopicId};
use serde::{Deserialize, Serialize};

use super::{Catalog, Counters, Intent, Topic};
use crate::access::UserEntry;
use crate::cluster::{Cluster, Listener};
use crate::codec::{self, DecodeError};
use crate::queues::{QueueGroup, RocketMqGroup};
use crate::quotas::QuotaEntry;

#[derive(Serialize, Deserialize)]
enum Row {
    Counters(Counters),
    Intent(Arc<Intent>),
    Topic(Arc<Topic>),
    Cluster(Arc<Cluster>),
    QueueGroupIdMax(QueueGroupId),
    QueueGroup(Arc<QueueGroup>),
    User(UserEntry),
    LastBackup(i64),
    DeadLetterOwner(TopicId, Arc<str>),
    Listeners(NodeId, Arc<[Listener]>),
    Quota(QuotaEntry),
    Acl(Acl),
    Subscribed(QueueGroupId, i64),
    RocketMqGroup(String, RocketMqGroup),
}

impl Catalog {
    /// This state as checkpoint chunks, encoded as they are taken.
    pub fn into_chunks(self) -> impl Iterator<Item = Vec<u8>> {
        let topics = self.by_id.into_iter();
        let groups = self.queue_groups.by_id.into_iter();
        let subscribed = self.queue_groups.subscribed_ms.into_iter();
        let rocketmq = self.queue_groups.rocketmq.into_iter();
        let owners = self.dead_letter_owners.into_iter();
        let listeners = self.listeners.into_iter();
        codec::chunks(
            [Row::Counters(self.counters), Row::Cluster(self.cluster)]
                .into_iter()
                .chain(
                    self.intents
                        .into_iter()
                        .map(|(_, intent)| Row::Intent(intent)),
                )
                .chain(listeners.map(|(node, own)| Row::Listeners(node, own)))
                .chain([Row::QueueGroupIdMax(self.queue_groups.id_max)])
                .chain(self.users.into_entries().map(Row::User))
                .chain(self.acls.into_all().map(Row::Acl))
                .chain(self.last_backup_ms.map(Row::LastBackup))
                .chain(self.quotas.into_entries().map(Row::Quota))
                .chain(groups.map(|(_, group)| Row::QueueGroup(group)))
                .chain(subscribed.map(|(id, since_ms)| Row::Subscribed(id, since_ms)))
                .chain(rocketmq.map(|(name, group)| Row::RocketMqGroup(name, group)))
                .chain(owners.map(|(topic, user)| Row::DeadLetterOwner(topic, user)))
                .chain(topics.map(|(_, topic)| Row::Topic(topic))),
        )
    }

    /// Loads one chunk of a checkpoint.
    pub fn restore(&mut self, chunk: &[u8]) -> Result<(), DecodeError> {
        for row in codec::rows(chunk)? {
            match row {
                Row::Counters(counters) => self.counters = counters,
                Row::Cluster(cluster) => self.cluster = cluster,
                Row::Listeners(node, own) => drop(self.listeners.insert(node, own)),
                Row::QueueGroupIdMax(id) => self.queue_groups.id_max = id,
                Row::QueueGroup(group) => self.queue_groups.put(group),
                Row::Subscribed(id, since_ms) => {
                    self.queue_groups.subscribed_ms.insert(id, since_ms);
                }
                Row::RocketMqGroup(name, group) => {
                    self.queue_groups.put_rocketmq(name, group, false)
                }
                Row::User(entry) => self.users.apply(entry),
                Row::Quota(entry) => self.quotas.apply(entry),
                Row::Acl(acl) => self.acls.add(acl),
                Row::LastBackup(taken_ms) => self.last_backup_ms = Some(taken_ms),
                Row::DeadLetterOwner(topic, user) => {
                    drop(self.dead_letter_owners.insert(topic, user))
                }
                Row::Intent(intent) => drop(self.intents.insert(intent.change.sequence, intent)),
                Row::Topic(topic) => self.insert(topic),
            }
        }
        Ok(())
    }
}
