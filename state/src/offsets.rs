//! The manager of committed offsets, which the groups of every protocol share.
//!
//! - A commit is kept until its group, or its partition, is deleted. At the cap the leader
//!   deletes long-idle groups, or refuses new commits.
//! - No commit names a deleted partition, even one that was on its way during the deletion.
//! - A wide commit is one entry, so it is stored whole or not at all. Putting it in the tables would
//!   take too long for one step, so it waits beside them, where readers find it too.

use std::collections::BTreeSet;
use std::sync::Arc;

use imbl::OrdMap;
use itertools::Itertools;
use millrace_model::{Offset, PartitionId, TopicId};
use serde::{Deserialize, Serialize};

use crate::definition::Topic;
use crate::error::{Error, GroupError};
use crate::footprint::{heap_bytes, map_row_bytes, shared_bytes};
use crate::table::Table;

pub use crate::limits::{GROUP_NAME_BYTES_MAX, METADATA_BYTES_MAX};

/// The memory that one lane's commits may take: about 245,000 of them.
pub const TABLE_BYTES_MAX: usize = 32 << 20;
/// What a commit takes beside its metadata.
const ROW_BYTES: usize = 136;
/// The most commits that one step puts in the tables.
const STEP_COMMITS: usize = 256;

/// In place of a leader epoch, marks a [`Commit::is_reset`]. No client can commit it.
const RESET_EPOCH: i32 = -2;
/// The first protocol in which no node shows that mark to a client.
pub const RESET_MARK_PROTOCOL: u16 = 3;

/// A group's position in one partition.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Commit {
    pub partition: PartitionId,
    /// With `number`, how clients name the partition.
    pub topic: TopicId,
    pub number: u32,
    /// The next offset to read.
    pub offset: Offset,
    /// As the client gave it, or negative.
    pub leader_epoch: i32,
    pub metadata: Box<str>,
}

impl Commit {
    /// A commit to partition `number` of `topic`, with no leader epoch and no metadata.
    pub fn new(topic: &Topic, number: i64, offset: Offset) -> Result<Self, Error> {
        Ok(Self {
            partition: topic.partition(number)?.id,
            topic: topic.id,
            number: number as u32,
            offset,
            leader_epoch: -1,
            metadata: Box::default(),
        })
    }

    /// Whether an operator put it there, and no consumer has started from it yet. RocketMQ's
    /// consumers can run through a reset, and must not undo it.
    pub fn is_reset(&self) -> bool {
        self.leader_epoch == RESET_EPOCH
    }

    pub fn mark_as_reset(&mut self) {
        self.leader_epoch = RESET_EPOCH;
    }

    fn bytes(&self) -> usize {
        ROW_BYTES + heap_bytes(self.metadata.len())
    }
}

fn group_bytes(name: &str) -> usize {
    2 * map_row_bytes::<Arc<str>, usize>() + shared_bytes(name.len())
}

/// A stored commit.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Committed {
    pub commit: Commit,
    /// The lane's time when it was made, or a later one at which its group had members.
    pub time_ms: i64,
}

impl std::ops::Deref for Committed {
    type Target = Commit;

    fn deref(&self) -> &Commit {
        &self.commit
    }
}

/// An entry's change to one group's commits.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum OffsetChange {
    /// Stores them all. An offset may fall.
    Commit(Vec<Commit>),
    Delete(Vec<PartitionId>),
}

#[derive(Serialize, Deserialize)]
pub(crate) enum Row {
    Commit(String, Committed),
    Retired { first: u64, last: u64 },
}

impl Row {
    pub fn group(&self) -> Option<&str> {
        match self {
            Self::Commit(group, _) => Some(group),
            Self::Retired { .. } => None,
        }
    }
}

/// Refuses a name that no group may have.
pub fn check_group_name(group: &str) -> Result<(), Error> {
    match group.len() {
        1..=GROUP_NAME_BYTES_MAX => Ok(()),
        _ => Err(GroupError::InvalidName.into()),
    }
}

/// Commits of one group that are in effect, and not in the tables yet.
#[derive(Clone, Debug, PartialEq)]
struct Unfiled {
    /// In the order of their partitions, one for each.
    all: Arc<[Committed]>,
    filed: usize,
}

impl Unfiled {
    fn rest(&self) -> &[Committed] {
        &self.all[self.filed..]
    }
}

/// The commits of the groups that one lane coordinates.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Offsets {
    commits: Table<(Arc<str>, PartitionId), Committed>,
    /// How many commits each group has. The other tables share these names.
    counts: OrdMap<Arc<str>, usize>,
    by_partition: Table<(PartitionId, Arc<str>), ()>,
    /// They take the place of any in `commits`. None is empty.
    unfiled: OrdMap<Arc<str>, Unfiled>,
    bytes: usize,
    /// The ids of the store's deleted partitions, as inclusive ranges. A live partition lies
    /// between any two ranges, so the partition limit bounds their number.
    retired: OrdMap<u64, u64>,
}

impl Offsets {
    pub fn get(&self, group: &str, partition: PartitionId) -> Option<&Committed> {
        let unfiled = self.unfiled_of(group);
        if let Ok(at) = unfiled.binary_search_by_key(&partition, |it| it.partition) {
            return Some(&unfiled[at]);
        }
        let (group, _) = self.counts.get_key_value(group)?;
        self.commits.get(&(group.clone(), partition))
    }

    /// In the order of their partitions' ids.
    pub fn of_group(&self, group: &str) -> impl Iterator<Item = &Committed> + use<'_> {
        self.of_group_from(group, PartitionId(0))
    }

    fn of_group_from(
        &self,
        group: &str,
        first: PartitionId,
    ) -> impl Iterator<Item = &Committed> + use<'_> {
        let (unfiled, group) = (self.unfiled_of(group), Arc::<str>::from(group));
        let unfiled = &unfiled[unfiled.partition_point(|it| it.partition < first)..];
        let keys = (group.clone(), first)..=(group, PartitionId(u64::MAX));
        let filed = self.commits.range(keys).map(|(_, committed)| committed);
        let both = filed.merge_join_by(unfiled, |old, new| old.partition.cmp(&new.partition));
        both.map(|it| it.reduce(|_, new| new))
    }

    fn unfiled_of(&self, group: &str) -> &[Committed] {
        self.unfiled.get(group).map_or(&[], Unfiled::rest)
    }

    /// A group for which [`Self::file_some`] has work.
    pub fn unfiled_group(&self) -> Option<&Arc<str>> {
        self.unfiled.get_min().map(|(group, _)| group)
    }

    /// Puts a step's worth of the group's waiting commits in the tables. No reader can tell.
    pub(crate) fn file_some(&mut self, group: &str) {
        let Some((group, mut unfiled)) = self.unfiled.remove_with_key(group) else {
            return;
        };
        for committed in unfiled.rest().iter().take(STEP_COMMITS) {
            self.insert(group.clone(), committed.clone());
        }
        unfiled.filed += STEP_COMMITS;
        if unfiled.filed < unfiled.all.len() {
            self.unfiled.insert(group, unfiled);
        }
    }

    /// Adds `new` to the group's waiting commits, and keeps only those that `keep` accepts.
    fn edit_unfiled(
        &mut self,
        group: &Arc<str>,
        mut new: Vec<Committed>,
        keep: impl Fn(PartitionId) -> bool,
    ) {
        // The last one for a partition counts.
        new.sort_by_key(|it| it.partition);
        new.dedup_by(|later, kept| {
            let is_same = later.partition == kept.partition;
            if is_same {
                std::mem::swap(later, kept);
            }
            is_same
        });
        let old = self.unfiled_of(group).iter().cloned();
        let both = old.merge_join_by(new, |old, new| old.partition.cmp(&new.partition));
        let kept = both
            .map(|it| it.reduce(|_, new| new))
            .filter(|it| keep(it.partition));
        let all = Arc::<[Committed]>::from_iter(kept);
        match all.is_empty() {
            true => self.unfiled.remove(group),
            false => self
                .unfiled
                .insert(group.clone(), Unfiled { all, filed: 0 }),
        };
    }

    pub fn has_group(&self, group: &str) -> bool {
        self.counts.contains_key(group) || self.unfiled.contains_key(group)
    }

    /// The groups that have commits, in the order of their names.
    pub fn groups(&self) -> impl ExactSizeIterator<Item = &str> {
        self.counts.keys().map(|group| &**group)
    }

    /// The groups that have a commit in this partition.
    pub fn groups_in(&self, partition: PartitionId) -> impl Iterator<Item = &Arc<str>> {
        let rest = self.by_partition.range((partition, Arc::default())..);
        rest.map_while(move |((id, group), ())| (*id == partition).then_some(group))
    }

    /// Every commit with its group's name, in the order of those names.
    pub fn iter(&self) -> impl Iterator<Item = (&Arc<str>, &Committed)> {
        self.counts
            .keys()
            .flat_map(|group| self.of_group(group).map(move |it| (group, it)))
    }

    /// About the memory that it takes.
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    pub(crate) fn dismantle(self) -> impl Iterator<Item = ()> {
        self.commits
            .dismantle()
            .chain(self.by_partition.dismantle())
    }

    pub fn count(&self) -> usize {
        self.commits.len()
    }

    /// Whether any partition of the store that is older than this one was deleted.
    pub(crate) fn has_retired_before(&self, PartitionId(id): PartitionId) -> bool {
        self.retired.get_min().is_some_and(|(first, _)| *first < id)
    }

    /// Whether this partition, of any lane, was deleted.
    pub fn is_retired(&self, PartitionId(id): PartitionId) -> bool {
        (self.retired.get_prev(&id)).is_some_and(|(_, &last)| id <= last)
    }

    /// Whether `group` may store all of `commits`.
    pub fn check_commit(&self, group: &str, commits: &[Commit]) -> Result<(), Error> {
        self.check_growth(self.growth(group, commits)?)
    }

    /// The bytes that storing `commits` would add, unless one of them is not allowed.
    pub fn growth(&self, group: &str, commits: &[Commit]) -> Result<usize, Error> {
        check_group_name(group)?;
        let is_new = !commits.is_empty() && !self.has_group(group);
        let mut growth = if is_new { group_bytes(group) } else { 0 };
        for commit in commits {
            if self.is_retired(commit.partition) {
                return Err(Error::PartitionRetired);
            }
            if commit.metadata.len() > METADATA_BYTES_MAX {
                return Err(GroupError::MetadataTooLarge.into());
            }
            let old = self.get(group, commit.partition);
            let replaced = old.map_or(0, |old| old.bytes());
            growth += commit.bytes().saturating_sub(replaced);
        }
        Ok(growth)
    }

    /// Whether there is room for that many more.
    pub fn check_growth(&self, growth: usize) -> Result<(), Error> {
        if growth > TABLE_BYTES_MAX.saturating_sub(self.bytes) {
            return Err(Error::limit_exceeded(
                "the bytes of a lane's committed offsets",
                TABLE_BYTES_MAX,
            ));
        }
        Ok(())
    }

    /// Wire v2's rule that a commit never lowers an offset.
    pub fn check_rising(&self, group: &str, commits: &[Commit]) -> Result<(), Error> {
        // Looking each up would take too long for a wide one.
        let mut stored = Vec::new();
        if commits.len() > STEP_COMMITS
            && let Some((first, last)) =
                commits.iter().map(|it| it.partition).minmax().into_option()
        {
            stored.extend(
                self.of_group_from(group, first)
                    .take_while(|it| it.partition <= last),
            );
        }
        for commit in commits {
            let old = match commits.len() > STEP_COMMITS {
                true => stored
                    .binary_search_by_key(&commit.partition, |it| it.partition)
                    .ok()
                    .map(|at| stored[at]),
                false => self.get(group, commit.partition),
            };
            let committed = old.map_or(Offset::ZERO, |old| old.offset);
            if commit.offset < committed {
                return Err(Error::Group(GroupError::OffsetRegression {
                    partition: commit.number,
                    committed,
                    requested: commit.offset,
                }));
            }
        }
        Ok(())
    }

    pub(crate) fn apply(&mut self, group: &str, change: &OffsetChange, time_ms: i64) {
        let group = self.shared_name(group);
        let has_unfiled = self.unfiled.contains_key(&group);
        match change {
            OffsetChange::Commit(commits) if has_unfiled || commits.len() > STEP_COMMITS => {
                let live = commits.iter().filter(|it| !self.is_retired(it.partition));
                let new = live
                    .cloned()
                    .map(|commit| Committed { commit, time_ms })
                    .collect();
                self.edit_unfiled(&group, new, |_| true);
            }
            OffsetChange::Commit(commits) => {
                for commit in commits.iter().cloned() {
                    if !self.is_retired(commit.partition) {
                        self.insert(group.clone(), Committed { commit, time_ms });
                    }
                }
            }
            OffsetChange::Delete(partitions) => {
                if has_unfiled {
                    let deleted = BTreeSet::from_iter(partitions);
                    self.edit_unfiled(&group, Vec::new(), |it| !deleted.contains(&it));
                }
                for &partition in partitions {
                    self.remove(&(group.clone(), partition));
                }
            }
        }
        // So the group is in the tables at once, and a replay catches up by itself.
        self.file_some(&group);
    }

    /// Records in one of the group's commits that the group was in use until `time_ms`.
    pub(crate) fn note_use(&mut self, group: &Arc<str>, time_ms: i64) {
        let first = self.of_group(group).next().cloned();
        if let Some(first) = first.filter(|it| it.time_ms < time_ms) {
            self.apply(group, &OffsetChange::Commit(vec![first.commit]), time_ms);
        }
    }

    pub(crate) fn delete_group(&mut self, group: &str) {
        let partitions = self
            .of_group(group)
            .map(|stored| stored.partition)
            .collect();
        self.apply(group, &OffsetChange::Delete(partitions), 0);
    }

    pub(crate) fn retire(&mut self, partitions: &[PartitionId]) {
        if partitions.is_empty() {
            return;
        }
        for &partition @ PartitionId(id) in partitions {
            if self.is_retired(partition) {
                continue;
            }
            let first = match self.retired.get_prev(&id) {
                Some((&first, &last)) if last + 1 == id => first,
                _ => id,
            };
            let last = self.retired.remove(&id.saturating_add(1)).unwrap_or(id);
            self.retired.insert(first, last);
        }
        for &partition in partitions {
            for group in Vec::from_iter(self.groups_in(partition).cloned()) {
                self.remove(&(group, partition));
            }
        }
        let deleted = BTreeSet::from_iter(partitions);
        for group in Vec::from_iter(self.unfiled.keys().cloned()) {
            self.edit_unfiled(&group, Vec::new(), |it| !deleted.contains(&it));
            self.file_some(&group);
        }
    }

    /// The groups that [`Self::retire`] may leave with no commit.
    pub(crate) fn groups_in_any(&self, partitions: &[PartitionId]) -> BTreeSet<Arc<str>> {
        let filed = partitions.iter().flat_map(|id| self.groups_in(*id));
        filed.chain(self.unfiled.keys()).cloned().collect()
    }

    fn shared_name(&self, group: &str) -> Arc<str> {
        let known = self.counts.get_key_value(group);
        known.map_or_else(|| group.into(), |(name, _)| name.clone())
    }

    fn insert(&mut self, group: Arc<str>, committed: Committed) {
        self.bytes += committed.bytes();
        let partition = committed.partition;
        match self.commits.insert((group.clone(), partition), committed) {
            Some(old) => self.bytes -= old.bytes(),
            None => {
                self.by_partition.insert((partition, group.clone()), ());
                let bytes = group_bytes(&group);
                let count = self.counts.entry(group).or_default();
                self.bytes += if *count == 0 { bytes } else { 0 };
                *count += 1;
            }
        }
    }

    fn remove(&mut self, key: &(Arc<str>, PartitionId)) {
        if let Some(old) = self.commits.remove(key) {
            self.bytes -= old.bytes();
            self.by_partition.remove(&(key.1, key.0.clone()));
            match self.counts.get_mut(&key.0) {
                Some(count) if *count > 1 => *count -= 1,
                _ => {
                    self.counts.remove(&key.0);
                    self.bytes -= group_bytes(&key.0);
                }
            }
        }
        assert_eq!(self.counts.is_empty(), self.bytes == 0);
    }

    pub(crate) fn into_rows(self) -> impl Iterator<Item = Row> {
        let (retired, filed) = (self.retired.into_iter(), self.commits.into_rows());
        // A later row takes the place of an earlier one.
        let unfiled = self
            .unfiled
            .into_iter()
            .flat_map(|(group, Unfiled { all, filed })| {
                (filed..all.len())
                    .map(move |at| ((group.clone(), all[at].partition), all[at].clone()))
            });
        let commits = filed.chain(unfiled);
        (retired.map(|(first, last)| Row::Retired { first, last }))
            .chain(commits.map(|((group, _), stored)| Row::Commit(group.to_string(), stored)))
    }

    pub(crate) fn restore(&mut self, row: Row) {
        match row {
            Row::Commit(group, committed) => self.insert(self.shared_name(&group), committed),
            Row::Retired { first, last } => drop(self.retired.insert(first, last)),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use super::*;

    fn commit(id: u64, offset: u64) -> Commit {
        Commit {
            partition: PartitionId(id),
            topic: TopicId(1),
            number: id as u32,
            offset: Offset(offset),
            leader_epoch: -1,
            metadata: Box::default(),
        }
    }

    #[test]
    fn a_wide_commit_is_whole_at_once_however_much_of_it_is_filed() {
        for seed in 0..40 {
            let (mut rng, mut offsets) = (fastrand::Rng::with_seed(seed), Offsets::default());
            let (mut model, mut retired) = (BTreeMap::new(), BTreeSet::new());
            for time_ms in 0..20 {
                let (group, count) = (["a", "b"][rng.usize(..2)], [3, 1500][rng.usize(..2)]);
                let ids = Vec::from_iter((0..count).map(|_| PartitionId(rng.u64(..2000))));
                match rng.u8(..8) {
                    0 => {
                        model.retain(|(of, id), _| *of != group || !ids.contains(id));
                        offsets.apply(group, &OffsetChange::Delete(ids), time_ms);
                    }
                    1 => {
                        retired.extend(ids[..3].iter().copied());
                        model.retain(|(_, id), _| !retired.contains(id));
                        offsets.retire(&ids[..3]);
                    }
                    2 => offsets.file_some(group),
                    _ => {
                        let new = Vec::from_iter(ids.iter().map(|id| commit(id.0, rng.u64(..9))));
                        let falls =
                            |it: &Commit| model.get(&(group, it.partition)) > Some(&it.offset);
                        assert_eq!(
                            offsets.check_rising(group, &new).is_err(),
                            new.iter().any(falls)
                        );
                        let live = new.iter().filter(|it| !retired.contains(&it.partition));
                        model.extend(live.map(|it| ((group, it.partition), it.offset)));
                        offsets.apply(group, &OffsetChange::Commit(new), time_ms);
                    }
                }
                let mut restored = Offsets::default();
                offsets
                    .clone()
                    .into_rows()
                    .for_each(|row| restored.restore(row));
                for state in [&offsets, &restored] {
                    let all = state
                        .iter()
                        .map(|(group, it)| ((&**group, it.partition), it.offset));
                    assert!(all.eq(model.clone()), "seed {seed}");
                }
                let id = PartitionId(rng.u64(..2000));
                assert_eq!(
                    offsets.get(group, id).map(|it| &it.offset),
                    model.get(&(group, id))
                );
            }
        }
    }
}
