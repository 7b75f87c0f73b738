//! What the tables of groups and of commits have in common: their names, and how many those are.

use super::LaneState;
use crate::offsets::{Commit, OffsetChange};
use crate::producers::Decision;
use crate::transactions::OpenTransaction;

impl LaneState {
    /// Whether a group of any protocol, or a commit, is stored under this name.
    pub fn has_group(&self, group: &str) -> bool {
        self.offsets.has_group(group)
            || self.kafka_groups.get(group).is_some()
            || self.groups.get(group).is_ok()
    }

    /// Takes one step in filing wide commits, which no reader can tell. False if there are none.
    pub fn file_commits(&mut self) -> bool {
        let group = self.offsets.unfiled_group().cloned();
        group
            .inspect(|group| self.offsets.file_some(group))
            .is_some()
    }

    /// How many names [`Self::has_group`] holds for.
    pub fn group_count(&self) -> usize {
        self.group_count
    }

    /// When the group last committed, or gained or lost a member. `None` if it is not stored.
    pub fn group_used_ms(&self, group: &str) -> Option<i64> {
        let commits = self.offsets.of_group(group).map(|commit| commit.time_ms);
        let wire = self.groups.get(group).map(|group| group.rebalanced_ms());
        (commits
            .chain(wire)
            .chain(self.kafka_groups.stored_ms(group)))
        .max()
    }

    /// [`Self::group_used_ms`] of every group. A group may come more than once.
    pub fn groups_used_ms(&self) -> impl Iterator<Item = (i64, &str)> {
        let kafka = self.kafka_groups.iter().map(|(name, _)| &**name);
        let names = (self.offsets.groups())
            .chain(self.groups.names())
            .chain(kafka);
        names.filter_map(|name| Some((self.group_used_ms(name)?, name)))
    }

    /// Makes a change that can add or remove only the groups with these names.
    pub(super) fn change_groups<T>(
        &mut self,
        names: &[impl AsRef<str>],
        change: impl FnOnce(&mut Self) -> T,
    ) -> T {
        let count = |state: &Self| {
            names
                .iter()
                .filter(|name| state.has_group(name.as_ref()))
                .count()
        };
        let before = count(self);
        let result = change(self);
        self.group_count = (self.group_count + count(self)).saturating_sub(before);
        result
    }

    pub(super) fn change_offsets(&mut self, group: &str, change: &OffsetChange) {
        self.change_groups(&[group], |own| {
            own.offsets.apply(group, change, own.time_ms)
        });
    }

    pub(super) fn store_offsets(&mut self, open: &OpenTransaction, decision: Decision) {
        for (group, staged) in open.groups.iter().filter(|_| decision == Decision::Commit) {
            let mut commits = Vec::from_iter(staged.commits.values().cloned());
            // A Wire v2 offset never falls, even behind a commit that came after the last check.
            if staged.member.is_some() {
                let rises =
                    |it: &Commit| self.offsets.check_rising(group, std::slice::from_ref(it));
                commits.retain(|commit| rises(commit).is_ok());
            }
            self.change_offsets(group, &OffsetChange::Commit(commits));
        }
    }
}
