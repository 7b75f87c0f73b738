//! Where the entries lie that were written but not yet applied. Raft bounds how many there are.

use std::collections::VecDeque;

use crate::format::{Link, Position};

#[derive(Default)]
pub(crate) struct Unapplied {
    /// By rising index.
    entries: VecDeque<(u64, Position)>,
    /// The start of each flush that recovery would need, and the last index it needs from it.
    flushes: VecDeque<(Link, u64)>,
    pub applied_index: u64,
    pub applied_term: u64,
}

impl Unapplied {
    pub fn after(applied_index: u64, applied_term: u64) -> Self {
        Self {
            applied_index,
            applied_term,
            ..Self::default()
        }
    }

    /// Records an entry, in place of any with its index or a higher one.
    pub fn push_entry(&mut self, index: u64, position: Position) {
        while self
            .entries
            .pop_back_if(|(last, _)| *last >= index)
            .is_some()
        {}
        if index > self.applied_index {
            self.entries.push_back((index, position));
        }
    }

    pub fn push_flush(&mut self, start: Link, last_index: u64) {
        self.flushes.push_back((start, last_index));
        self.release();
    }

    /// The flush at `start` is durable, so earlier ones are no longer needed from `index` on.
    pub fn void_durably(&mut self, index: u64, start: Position) {
        for (_, last) in self
            .flushes
            .iter_mut()
            .take_while(|(link, _)| link.position < start)
        {
            *last = (*last).min(index.saturating_sub(1));
        }
        self.release();
    }

    /// Takes the next entry, and returns where it lies.
    pub fn apply(&mut self, index: u64, term: u64) -> Position {
        let (next, position) = self
            .entries
            .pop_front()
            .expect("only written entries are applied");
        assert_eq!(next, index, "entries are applied in order");
        (self.applied_index, self.applied_term) = (index, term);
        self.release();
        position
    }

    pub fn first_flush(&self) -> Option<Link> {
        self.flushes.front().map(|(start, _)| *start)
    }

    fn release(&mut self) {
        while self
            .flushes
            .pop_front_if(|(_, last)| *last <= self.applied_index)
            .is_some()
        {}
    }
}
