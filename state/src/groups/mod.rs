//! The manager of Wire v2 groups. Their offsets are in [`crate::offsets`].
//!
//! The leader works a change out on a copy of the [`Group`], and the entry holds the result, or
//! how it differs. So a generation means the same assignment on every replica, whichever assignor
//! its release has.

mod assign;
mod group;
mod sources;
mod subscription;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use imbl::{OrdMap, OrdSet};
use millrace_model::TopicId;

use crate::error::{Error, GroupError};
use crate::filter::{Filter, filter_bytes};
use crate::footprint::map_row_bytes;
use crate::partitions::PartitionChange;

pub use group::{Group, MEMBERS_MAX, MemberChange, MemberHash};
pub use sources::Source;
pub use subscription::Subscription;

/// The memory that one lane's groups may take: some 25,000 small ones.
pub const TABLE_BYTES_MAX: usize = 16 << 20;
/// What a group takes beyond that: its places in the indexes, and in the leader's heartbeats.
const GROUP_BYTES: usize = 384;

/// The Wire v2 groups that one lane coordinates.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Groups {
    pub(crate) by_name: OrdMap<Arc<str>, Arc<Group>>,
    with_members: OrdSet<Arc<str>>,
    /// Each group, after each topic that it reads.
    by_topic: OrdSet<(TopicId, Arc<str>)>,
    /// Of the groups whose filter a member or an operator has fixed.
    pub(crate) filters: OrdMap<Arc<str>, Filter>,
    bytes: usize,
}

impl Groups {
    pub fn get(&self, name: &str) -> Result<&Arc<Group>, Error> {
        Ok(self.by_name.get(name).ok_or(GroupError::NotFound)?)
    }

    /// In order.
    pub fn names(&self) -> impl ExactSizeIterator<Item = &str> {
        self.by_name.keys().map(|name| &**name)
    }

    /// The groups that have members, in the order of their names.
    pub fn live(&self) -> impl Iterator<Item = (&str, &Arc<Group>)> {
        (self.with_members.iter()).filter_map(|name| Some((&**name, self.by_name.get(name)?)))
    }

    /// About the memory that it takes.
    pub(crate) fn bytes(&self) -> usize {
        self.bytes
            + self.by_name.len() * GROUP_BYTES
            + self.by_topic.len() * map_row_bytes::<(TopicId, Arc<str>), ()>()
    }

    pub fn has_members(&self, name: &str) -> bool {
        self.with_members.contains(name)
    }

    /// As its limit counts them.
    pub fn table_bytes(&self) -> usize {
        self.bytes
    }

    /// What one group and its filter have of [`Self::table_bytes`].
    pub fn bytes_of(&self, name: &str) -> usize {
        self.get(name).map_or(0, |it| name.len() + it.bytes())
            + self.filter(name).map_or(0, filter_bytes)
    }

    /// The bytes that it would add if `group` took this name.
    pub fn growth(&self, name: &str, group: &Group) -> usize {
        let replaced = self.get(name).map_or(0, |old| name.len() + old.bytes());
        (name.len() + group.bytes()).saturating_sub(replaced)
    }

    /// The filter that all the group's members read through, once it is fixed.
    pub fn filter(&self, name: &str) -> Option<&Filter> {
        self.filters.get(name)
    }

    /// As [`Self::growth`], for the group's filter.
    pub fn filter_growth(&self, name: &str, filter: &Filter) -> usize {
        filter_bytes(filter).saturating_sub(self.filter(name).map_or(0, filter_bytes))
    }

    /// Whether there is room for that many more.
    pub fn check_growth(&self, growth: usize) -> Result<(), Error> {
        if growth > TABLE_BYTES_MAX.saturating_sub(self.bytes) {
            return Err(Error::limit_exceeded(
                "the bytes of a lane's groups",
                TABLE_BYTES_MAX,
            ));
        }
        Ok(())
    }

    /// The groups that read this topic.
    pub fn reading(&self, topic: TopicId) -> impl Iterator<Item = (&Arc<str>, &Arc<Group>)> {
        let rest = self.by_topic.range((topic, Arc::default())..);
        rest.take_while(move |(id, _)| *id == topic)
            .filter_map(|(_, name)| self.by_name.get_key_value(name))
    }

    pub(crate) fn put(&mut self, name: &str, group: Arc<Group>) {
        if group.is_obsolete() {
            return self.remove(name);
        }
        let known = self.by_name.get_key_value(name);
        let name = known.map_or_else(|| name.into(), |(name, _)| name.clone());
        self.bytes += name.len() + group.bytes();
        match group.members().is_empty() {
            true => self.with_members.remove(&name),
            false => self.with_members.insert(name.clone()),
        };
        let old = self.by_name.insert(name.clone(), group.clone());
        self.bytes -= old.as_ref().map_or(0, |old| name.len() + old.bytes());
        self.reindex(
            &name,
            old.as_ref().map_or(&[], |old| old.sources()),
            group.sources(),
        );
    }

    pub(crate) fn change_members(&mut self, name: &str, change: &MemberChange) {
        if let Some(group) = self.by_name.get(name) {
            self.put(name, group.changed(change).into());
        }
    }

    /// Touches only the topics between the first and the last that differ.
    fn reindex(&mut self, name: &Arc<str>, old: &[Source], new: &[Source]) {
        if std::ptr::eq(old, new) {
            return;
        }
        let is_same = |(old, new): &(&Source, &Source)| old.topic == new.topic;
        let head = old.iter().zip(new).take_while(is_same).count();
        let (old, new) = (&old[head..], &new[head..]);
        let tail = old
            .iter()
            .rev()
            .zip(new.iter().rev())
            .take_while(is_same)
            .count();
        for source in &old[..old.len() - tail] {
            self.by_topic.remove(&(source.topic, name.clone()));
        }
        for source in &new[..new.len() - tail] {
            self.by_topic.insert((source.topic, name.clone()));
        }
    }

    pub(crate) fn put_filter(&mut self, name: &str, filter: Filter) {
        if let Some((name, _)) = self.by_name.get_key_value(name) {
            self.bytes += filter_bytes(&filter);
            let old = self.filters.insert(name.clone(), filter);
            self.bytes -= old.as_ref().map_or(0, filter_bytes);
        }
    }

    pub(crate) fn remove(&mut self, name: &str) {
        if let Some(old) = self.by_name.remove(name) {
            self.bytes -= name.len() + old.bytes();
            self.bytes -= self.filters.remove(name).as_ref().map_or(0, filter_bytes);
            self.with_members.remove(name);
            self.reindex(&name.into(), old.sources(), &[]);
        }
        assert_eq!(self.by_name.is_empty(), self.bytes == 0);
    }

    /// Removes a deleted or truncated topic from its groups, and deletes empty groups that read no
    /// other.
    pub(crate) fn change_partitions(&mut self, change: &PartitionChange, time_ms: i64) {
        for (name, group) in self.clone().reading(change.topic) {
            self.put(name, group.without(change, time_ms).into());
        }
    }
}
