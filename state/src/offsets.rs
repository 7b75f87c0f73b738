//! The manager of committed offsets, which the groups of every protocol share.
//!
//! - A commit is kept until its group, or its partition, is deleted. At the cap the leader
//!   deletes long-idle groups, or refuses new commits.
//! - No commit names a deleted partition, even one that was on its way during the deletion.

use std::sync::Arc;

use imbl::OrdMap;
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

/// A group's position in one partition.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Commit {
    pub partition: PartitionId,
    /// With `number`, how clients name the partition.
    pub topic: TopicId,
    pub number: u32,
    /// The next offset to read.
    pub offset: Offset,
    /// As the client gave it, or -1.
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

/// The commits of the groups that one lane coordinates.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Offsets {
    commits: Table<(Arc<str>, PartitionId), Committed>,
    /// How many commits each group has. The other tables share these names.
    counts: OrdMap<Arc<str>, usize>,
    by_partition: Table<(PartitionId, Arc<str>), ()>,
    bytes: usize,
    /// The ids of the store's deleted partitions, as inclusive ranges. A live partition lies
    /// between any two ranges, so the partition limit bounds their number.
    retired: OrdMap<u64, u64>,
}

impl Offsets {
    pub fn get(&self, group: &str, partition: PartitionId) -> Option<&Committed> {
        let (group, _) = self.counts.get_key_value(group)?;
        self.commits.get(&(group.clone(), partition))
    }

    /// In the order of their partitions' ids.
    pub fn of_group(&self, group: &str) -> impl Iterator<Item = &Committed> + use<'_> {
        let group: Arc<str> = group.into();
        let keys = (group.clone(), PartitionId(0))..=(group, PartitionId(u64::MAX));
        self.commits.range(keys).map(|(_, committed)| committed)
    }

    pub fn has_group(&self, group: &str) -> bool {
        self.counts.contains_key(group)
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
        (self.commits.iter()).map(|((group, _), committed)| (group, committed))
    }

    /// About the memory that it takes.
    pub(crate) fn bytes(&self) -> usize {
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
        for commit in commits {
            let committed = self
                .get(group, commit.partition)
                .map_or(Offset::ZERO, |old| old.offset);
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
        match change {
            OffsetChange::Commit(commits) => {
                for commit in commits.iter().cloned() {
                    if !self.is_retired(commit.partition) {
                        self.insert(group.clone(), Committed { commit, time_ms });
                    }
                }
            }
            OffsetChange::Delete(partitions) => {
                for &partition in partitions {
                    self.remove(&(group.clone(), partition));
                }
            }
        }
    }

    /// Records in one of the group's commits that the group was in use until `time_ms`.
    pub(crate) fn note_use(&mut self, group: &Arc<str>, time_ms: i64) {
        let first = self.of_group(group).next().map(|stored| stored.partition);
        if let Some(stored) = first.and_then(|id| self.commits.get_mut(&(group.clone(), id))) {
            stored.time_ms = stored.time_ms.max(time_ms);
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
        let (retired, commits) = (self.retired.into_iter(), self.commits.into_rows());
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
