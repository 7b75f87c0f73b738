//! The catalog's table of queue groups.

use std::sync::Arc;

use imbl::OrdMap;
use millrace_model::{Offset, PartitionId, QueueGroupId, TopicId};
use serde::{Deserialize, Serialize};

use super::group::QueueGroup;
use super::rocketmq::{RocketMqGroup, RocketMqSubscription};
use crate::filter::Filter;

/// Every queue group. One goes when its topic does.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct QueueGroups {
    pub(crate) by_id: OrdMap<QueueGroupId, Arc<QueueGroup>>,
    by_topic: OrdMap<TopicId, OrdMap<String, Arc<QueueGroup>>>,
    /// The [`RocketMqSubscription::since_ms`] that each group has its filter from, if any.
    pub(crate) subscribed_ms: OrdMap<QueueGroupId, i64>,
    pub(crate) rocketmq: OrdMap<String, RocketMqGroup>,
    pub(crate) id_max: QueueGroupId,
    pub(crate) bytes: usize,
}

/// A change to one group on one topic.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum GroupChange {
    /// From a POP: creates the group if needed, and sets the parts of its subscription that are
    /// unset.
    Subscribe { filter: Filter, is_ordered: bool },
    /// From an operator: creates the group if needed, and changes the named settings.
    Configure {
        filter: Option<Filter>,
        settings: Vec<(String, String)>,
    },
    /// Makes the dead-letter topic again, or grows it, after a topic change.
    RestoreDeadLetterTopic,
    /// As `Subscribe`, for a POP that asks more. Needs protocol 3.
    Join {
        subscription: Subscription,
        /// Where the group starts, if this is its first POP. Other partitions are read whole.
        starts: Vec<(PartitionId, Offset)>,
        /// No worker uses the group's filter any more, so an older subscription may replace it.
        is_abandoned: bool,
    },
}

/// How a POP wants to read its topic.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Subscription {
    pub filter: Filter,
    pub is_ordered: bool,
    /// A RocketMQ client takes the group's order unless it asks for one, and may replace its filter.
    pub rocketmq: Option<RocketMqSubscription>,
}

impl QueueGroups {
    pub fn get(&self, id: QueueGroupId) -> Option<&Arc<QueueGroup>> {
        self.by_id.get(&id)
    }

    /// Pairs of group and topic.
    pub fn count(&self) -> usize {
        self.by_id.len()
    }

    pub fn find(&self, topic: TopicId, name: &str) -> Option<&Arc<QueueGroup>> {
        self.by_topic.get(&topic)?.get(name)
    }

    /// In the order in which they were made.
    pub fn iter(&self) -> impl Iterator<Item = &Arc<QueueGroup>> {
        self.by_id.values()
    }

    /// The groups of this name, one for each topic.
    pub fn named<'a>(&'a self, name: &'a str) -> impl Iterator<Item = &'a Arc<QueueGroup>> {
        self.by_topic.values().filter_map(move |on| on.get(name))
    }

    /// In the order of their names.
    pub fn on_topic(&self, topic: TopicId) -> impl Iterator<Item = &Arc<QueueGroup>> {
        let groups = self.by_topic.get(&topic);
        groups.into_iter().flat_map(OrdMap::values)
    }

    /// Ids rise, so this is never true of a group that is only newer than this catalog.
    pub fn is_deleted(&self, id: QueueGroupId) -> bool {
        id <= self.id_max && !self.by_id.contains_key(&id)
    }

    /// What RocketMQ keeps for this name.
    pub fn rocketmq(&self, name: &str) -> Option<&RocketMqGroup> {
        self.rocketmq.get(name)
    }

    /// How many names RocketMQ keeps something for.
    pub fn rocketmq_count(&self) -> usize {
        self.rocketmq.len()
    }

    /// Whether deleting this name would remove anything.
    pub fn has_name(&self, name: &str) -> bool {
        self.rocketmq.contains_key(name) || self.named(name).next().is_some()
    }

    /// The order in which a POP with this subscription needs `group` to be.
    pub fn order_for(&self, group: &QueueGroup, subscription: &Subscription) -> bool {
        let is_fifo = || self.rocketmq(&group.name).is_some_and(|it| it.is_fifo());
        subscription.is_ordered
            || subscription.rocketmq.is_some() && (group.is_ordered == Some(true) || is_fifo())
    }

    /// Whether this subscription's filter is to replace another of `group`'s.
    pub fn is_newer(&self, group: &QueueGroup, subscription: &Subscription) -> bool {
        let since_ms = subscription.rocketmq.map(|it| it.since_ms);
        since_ms > self.subscribed_ms.get(&group.id).copied()
            && group.filter.as_ref() != Some(&subscription.filter)
    }

    /// Replaces what is kept for a name. With `applies`, the name's queue groups get its settings.
    pub(crate) fn put_rocketmq(&mut self, name: String, new: RocketMqGroup, applies: bool) {
        let old = self.rocketmq.remove(&name);
        if let Some(settings) = new.settings.filter(|_| applies) {
            for mut group in Vec::from_iter(self.named(&name).cloned()) {
                let old = old.as_ref().and_then(|old| old.settings);
                settings.apply_to(Arc::make_mut(&mut group), old);
                self.put(group);
            }
        }
        self.bytes -= old.map_or(0, |old| old.bytes());
        if new != RocketMqGroup::default() {
            self.bytes += new.bytes();
            self.rocketmq.insert(name, new);
        }
    }

    pub(crate) fn put(&mut self, group: Arc<QueueGroup>) {
        self.id_max = self.id_max.max(group.id);
        let on_topic = self.by_topic.entry(group.topic).or_default();
        on_topic.insert(group.name.clone(), group.clone());
        self.bytes += group.bytes();
        self.bytes -= self
            .by_id
            .insert(group.id, group)
            .map_or(0, |old| old.bytes());
    }

    pub(crate) fn remove_named(&mut self, name: &str) {
        self.bytes -= self.rocketmq.remove(name).map_or(0, |old| old.bytes());
        for group in Vec::from_iter(self.named(name).cloned()) {
            self.subscribed_ms.remove(&group.id);
            self.bytes -= self.by_id.remove(&group.id).map_or(0, |old| old.bytes());
            let on_topic = self.by_topic.entry(group.topic).or_default();
            on_topic.remove(name);
            if on_topic.is_empty() {
                self.by_topic.remove(&group.topic);
            }
        }
    }

    pub(crate) fn remove_topic(&mut self, topic: TopicId) {
        for (_, group) in self.by_topic.remove(&topic).unwrap_or_default() {
            self.subscribed_ms.remove(&group.id);
            self.bytes -= self.by_id.remove(&group.id).map_or(0, |old| old.bytes());
        }
    }
}
