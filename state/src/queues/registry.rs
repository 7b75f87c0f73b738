//! The catalog's table of queue groups.

use std::sync::Arc;

use imbl::OrdMap;
use millrace_model::{QueueGroupId, TopicId};
use serde::{Deserialize, Serialize};

use super::group::QueueGroup;
use crate::filter::Filter;

/// Every queue group. One goes when its topic does.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct QueueGroups {
    pub(crate) by_id: OrdMap<QueueGroupId, Arc<QueueGroup>>,
    by_topic: OrdMap<TopicId, OrdMap<String, Arc<QueueGroup>>>,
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
        for group in Vec::from_iter(self.named(name).cloned()) {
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
            self.bytes -= self.by_id.remove(&group.id).map_or(0, |old| old.bytes());
        }
    }
}
