//! What raft-rs can read of a log. Its reads cannot wait, so it sees the recent entries in memory,
//! and older ones only once a catch-up task has read them from the disk.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::rc::Rc;

use raft::eraftpb::{ConfState, Entry, HardState, Snapshot};
use raft::{GetEntriesContext, RaftState, StorageError};

use super::group::GroupState;

/// Stands for an entry's own fields, so that empty entries count too.
const ENTRY_OVERHEAD_BYTES: u64 = 128;

/// The entries that are not applied yet, and the applied ones that a follower still lacks, up to a
/// limit in bytes.
pub(super) struct RecentEntries {
    pub hard_state: HardState,
    pub conf_state: ConfState,
    pub group: Rc<RefCell<GroupState>>,
    pub applied: u64,
    /// The first entry that the disk can still give by its index.
    pub first_on_disk: u64,
    /// Entries read from the disk, by the first one's index, until raft-rs takes them.
    pub fetched: RefCell<BTreeMap<u64, Vec<Entry>>>,
    /// The followers that need entries from before `first_on_disk`.
    pub too_far_behind: RefCell<BTreeSet<u64>>,
    first_in_memory: u64,
    /// Each with the bytes ever pushed before it.
    entries: VecDeque<(Entry, u64)>,
    pushed_bytes: u64,
}

impl RecentEntries {
    pub fn new(group: Rc<RefCell<GroupState>>, applied: u64, first_on_disk: u64) -> Self {
        Self {
            hard_state: HardState::default(),
            conf_state: ConfState::default(),
            group,
            applied,
            first_on_disk,
            fetched: RefCell::default(),
            too_far_behind: RefCell::default(),
            first_in_memory: applied + 1,
            entries: VecDeque::new(),
            pushed_bytes: 0,
        }
    }

    pub fn first_in_memory(&self) -> u64 {
        self.first_in_memory
    }

    /// Adds an entry, in place of any from its index on.
    pub fn push(&mut self, entry: Entry) {
        assert!(
            entry.index > self.applied,
            "an applied entry is never replaced"
        );
        self.entries
            .truncate((entry.index - self.first_in_memory) as usize);
        let before = self.pushed_bytes;
        self.pushed_bytes += entry.data.len() as u64 + ENTRY_OVERHEAD_BYTES;
        self.entries.push_back((entry, before));
    }

    /// The size of the entries in memory that follow `index`.
    pub fn bytes_after(&self, index: u64) -> u64 {
        let first = self
            .entries
            .get((index + 1).saturating_sub(self.first_in_memory) as usize);
        first.map_or(0, |(_, before)| self.pushed_bytes - before)
    }

    /// Forgets applied entries: those through `unwanted`, and more until `bytes_max` are left.
    pub fn release(&mut self, unwanted: u64, bytes_max: u64) {
        while self.first_in_memory <= self.applied
            && (self.first_in_memory <= unwanted || self.bytes_after(0) > bytes_max)
        {
            self.entries.pop_front();
            self.first_in_memory += 1;
        }
    }

    pub fn in_memory(&self) -> impl Iterator<Item = &Entry> {
        self.entries.iter().map(|(entry, _)| entry)
    }

    fn first(&self) -> u64 {
        let on_disk = self.first_on_disk.min(self.first_in_memory);
        on_disk.max(self.group.borrow().first_sendable())
    }
}

impl raft::Storage for RecentEntries {
    fn initial_state(&self) -> raft::Result<RaftState> {
        let (hard, conf) = (self.hard_state.clone(), self.conf_state.clone());
        Ok(RaftState::new(hard, conf))
    }

    fn entries(
        &self,
        low: u64,
        high: u64,
        bytes_max: impl Into<Option<u64>>,
        _context: GetEntriesContext,
    ) -> raft::Result<Vec<Entry>> {
        if low < self.first() {
            return Err(StorageError::Compacted.into());
        }
        let Some(start) = low.checked_sub(self.first_in_memory) else {
            // Only appends to followers reach back past the applied index.
            let fetched = self.fetched.borrow_mut().remove(&low);
            return Ok(fetched.ok_or(StorageError::LogTemporarilyUnavailable)?);
        };
        let end = ((high - self.first_in_memory) as usize).min(self.entries.len());
        let range = self.entries.range(start as usize..end);
        let (first, bytes_max) = (range.clone().next(), bytes_max.into().unwrap_or(u64::MAX));
        let limit = first.map_or(0, |(_, before)| before.saturating_add(bytes_max));
        let count = range
            .clone()
            .take_while(|(_, before)| *before <= limit)
            .count();
        // With the count known, the list is allocated once.
        Ok(range.take(count).map(|(entry, _)| entry.clone()).collect())
    }

    fn term(&self, index: u64) -> raft::Result<u64> {
        Ok(match index.checked_sub(self.first_in_memory) {
            Some(at) => {
                self.entries
                    .get(at as usize)
                    .ok_or(StorageError::Unavailable)?
                    .0
                    .term
            }
            None => self
                .group
                .borrow()
                .term(index)
                .ok_or(StorageError::Compacted)?,
        })
    }

    fn first_index(&self) -> raft::Result<u64> {
        Ok(self.first())
    }

    fn last_index(&self) -> raft::Result<u64> {
        Ok(self.first_in_memory + self.entries.len() as u64 - 1)
    }

    /// A follower fetches its snapshot itself, outside Raft, once it is told that it needs one.
    fn snapshot(&self, _index: u64, to: u64) -> raft::Result<Snapshot> {
        self.too_far_behind.borrow_mut().insert(to);
        Err(StorageError::SnapshotTemporarilyUnavailable.into())
    }
}

/// raft-rs's state machine for one replica.
pub(super) type Node = raft::RawNode<RecentEntries>;

/// The term and index of the last entry.
pub(super) fn log_end(node: &Node) -> (u64, u64) {
    let log = &node.raft.raft_log;
    (log.last_term(), log.last_index())
}
