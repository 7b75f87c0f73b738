//! The manager of Wire v2 groups. Their offsets are in [`crate::offsets`].
//!
//! The leader works a change out on a copy of the [`Group`], and the entry holds the result. So a
//! generation means the same assignment on every replica, whichever assignor its release has.

mod assign;
mod group;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use imbl::{OrdMap, OrdSet};

pub use group::{Group, MEMBERS_MAX, Source, Subscription};

use crate::partitions::Order;
use crate::{Error, GroupError};

/// The memory that one lane's groups may take: some 25,000 small ones.
pub const TABLE_BYTES_MAX: usize = 16 << 20;

/// The Wire v2 groups that one lane coordinates.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Groups {
    pub(crate) by_name: OrdMap<Arc<str>, Arc<Group>>,
    with_members: OrdSet<Arc<str>>,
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

    pub fn has_members(&self, name: &str) -> bool {
        self.with_members.contains(name)
    }

    /// Whether there is room for `group` to take this name. There always is for one that shrinks.
    pub fn check_room(&self, name: &str, group: &Group) -> Result<(), Error> {
        let replaced = self.get(name).map_or(0, |old| name.len() + old.bytes());
        let growth = (name.len() + group.bytes()).saturating_sub(replaced);
        if growth > TABLE_BYTES_MAX.saturating_sub(self.bytes) {
            return Err(Error::limit_exceeded(
                "the bytes of a lane's groups",
                TABLE_BYTES_MAX,
            ));
        }
        Ok(())
    }

    pub(crate) fn put(&mut self, name: &str, group: Arc<Group>) {
        self.remove(name);
        if group.is_obsolete() {
            return;
        }
        let name: Arc<str> = name.into();
        self.bytes += name.len() + group.bytes();
        if !group.members().is_empty() {
            self.with_members.insert(name.clone());
        }
        self.by_name.insert(name, group);
    }

    pub(crate) fn remove(&mut self, name: &str) {
        if let Some(old) = self.by_name.remove(name) {
            self.bytes -= name.len() + old.bytes();
            self.with_members.remove(name);
        }
    }

    /// Takes a deleted or truncated topic from its groups. Idle ones that read no other go with it.
    pub(crate) fn obey(&mut self, order: &Order, time_ms: i64) {
        if order.retired.is_empty() {
            return;
        }
        for (name, group) in &self.by_name.clone() {
            if group.sources().iter().any(|one| one.topic == order.topic) {
                let mut group = Group::clone(group);
                group.retire(order.topic, order.sequence, time_ms);
                self.put(name, group.into());
            }
        }
    }
}
