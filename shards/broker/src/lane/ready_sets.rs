//! For each fetch session, the partitions of this lane that have changed since it last asked.
//!
//! A watch fires once: the first change moves its partition into the session's set, and later ones
//! cost that session nothing. The session pays for the memory. All of it goes with the term.

use std::collections::{BTreeSet, VecDeque};

use millrace_state::PartitionId;
use millrace_state::partitions::Trim;
use rustc_hash::FxHashMap;

use super::poll_table::Ticket;

/// A partition, and the number of its row in the session that watches it.
pub type Watched = (PartitionId, u32);

#[derive(Default)]
pub struct ReadySets {
    watches: BTreeSet<(PartitionId, Ticket, u32)>,
    sets: FxHashMap<Ticket, VecDeque<Watched>>,
    /// The partitions whose start an entry in flight will move, each with that entry's index.
    trims: VecDeque<(u64, PartitionId)>,
}

impl ReadySets {
    pub fn open(&mut self, ticket: Ticket) {
        self.sets.entry(ticket).or_default();
    }

    /// Its watches stay until [`ReadySets::unwatch`], and fire into nothing.
    pub fn close(&mut self, ticket: Ticket) {
        self.sets.remove(&ticket);
    }

    /// `None` if it was never opened in this term.
    pub fn set(&mut self, ticket: Ticket) -> Option<&mut VecDeque<Watched>> {
        self.sets.get_mut(&ticket)
    }

    pub fn watch(&mut self, ticket: Ticket, (partition, row): Watched) {
        self.watches.insert((partition, ticket, row));
    }

    pub fn unwatch(&mut self, ticket: Ticket, (partition, row): Watched) {
        self.watches.remove(&(partition, ticket, row));
    }

    /// Fires the watches of `partition`, and calls `filled` for each set that was empty.
    pub(super) fn fire(&mut self, partition: PartitionId, mut filled: impl FnMut(Ticket)) {
        if self.watches.is_empty() {
            return;
        }
        let first = |partition| (partition, Ticket::default(), 0);
        let keys = first(partition)..first(PartitionId(partition.0.saturating_add(1)));
        for (_, ticket, row) in self.watches.extract_if(keys, |_| true) {
            if let Some(set) = self.sets.get_mut(&ticket) {
                set.push_back((partition, row));
                if set.len() == 1 {
                    filled(ticket);
                }
            }
        }
    }

    pub(super) fn note_trims(&mut self, index: u64, trims: &[Trim]) {
        self.trims
            .extend(trims.iter().map(|trim| (index, trim.partition)));
    }

    /// A partition that an entry up to `applied` has trimmed, once.
    pub(super) fn take_trimmed(&mut self, applied: u64) -> Option<PartitionId> {
        let trimmed = self.trims.pop_front_if(|(index, _)| *index <= applied);
        trimmed.map(|(_, partition)| partition)
    }
}
