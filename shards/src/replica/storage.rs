//! What raft-rs can read of a log: the entries that are not yet applied.

use std::collections::VecDeque;

use raft::eraftpb::{ConfState, Entry, HardState, Snapshot};
use raft::{GetEntriesContext, RaftState, StorageError};

/// The unapplied suffix of a log, which the lane's limit on unflushed bytes bounds.
pub(super) struct Suffix {
    pub(super) hard_state: HardState,
    pub(super) conf_state: ConfState,
    pub(super) applied_index: u64,
    pub(super) applied_term: u64,
    pub(super) entries: VecDeque<Entry>,
}

impl Suffix {
    /// Adds an entry, in place of any from its index on.
    pub(super) fn push(&mut self, entry: Entry) {
        let kept = entry.index - self.applied_index - 1;
        self.entries.truncate(kept as usize);
        self.entries.push_back(entry);
    }

    pub(super) fn release_first(&mut self) {
        if let Some(entry) = self.entries.pop_front() {
            (self.applied_index, self.applied_term) = (entry.index, entry.term);
        }
    }

    fn position(&self, index: u64) -> Result<usize, StorageError> {
        match index.checked_sub(self.applied_index + 1) {
            Some(position) if position as usize <= self.entries.len() => Ok(position as usize),
            Some(_) => Err(StorageError::Unavailable),
            None => Err(StorageError::Compacted),
        }
    }
}

impl raft::Storage for Suffix {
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
        let range = self.position(low)?..self.position(high)?;
        let mut entries = self.entries.range(range).cloned().collect();
        raft::util::limit_size(&mut entries, bytes_max.into());
        Ok(entries)
    }

    fn term(&self, index: u64) -> raft::Result<u64> {
        if index == self.applied_index {
            return Ok(self.applied_term);
        }
        let entry = self.entries.get(self.position(index)?);
        Ok(entry.ok_or(StorageError::Unavailable)?.term)
    }

    fn first_index(&self) -> raft::Result<u64> {
        Ok(self.applied_index + 1)
    }

    fn last_index(&self) -> raft::Result<u64> {
        Ok(self.applied_index + self.entries.len() as u64)
    }

    fn snapshot(&self, _index: u64, _to: u64) -> raft::Result<Snapshot> {
        Err(StorageError::SnapshotTemporarilyUnavailable.into())
    }
}
