//! One shard's account of the memory that state takes, and the rule for admitting more.
//!
//! - Every replica counts, whether it leads or follows. Only a leader refuses, before it proposes.
//! - Each kind of state has a little room that the others cannot take.
//! - Nothing is dropped for being over the limit, so a store that is opens and serves.

use std::cell::Cell;

use millrace_state::catalog::CatalogEntry;
use millrace_state::footprint::{Footprint, Kind};
use millrace_state::partitions::PARTITION_BYTES;
use millrace_state::{Catalog, Error};

use crate::limits::MEMORY_KEY;
use crate::options::Options;

/// Each kind that can be refused is sure of the limit divided by this.
const FLOOR_DIVISOR: usize = 96;

pub struct StateMemory {
    lanes: Cell<Footprint>,
    bytes_max: usize,
    /// What connections have borrowed.
    lent_bytes: Cell<usize>,
    memory_bytes: usize,
    shards: usize,
}

impl StateMemory {
    pub fn new(options: &Options) -> Self {
        Self {
            lanes: Cell::default(),
            // The rest is for the copies of rows that change while a checkpoint is written.
            bytes_max: options.state_bytes() / 8 * 7,
            lent_bytes: Cell::new(0),
            memory_bytes: options.memory_bytes as usize,
            shards: options.cores.len(),
        }
    }

    pub fn bytes_max(&self) -> usize {
        self.bytes_max
    }

    pub fn floor_bytes(&self) -> usize {
        self.bytes_max / FLOOR_DIVISOR
    }

    /// Replaces what one lane was last counted at.
    pub fn recount(&self, old: Footprint, new: Footprint) {
        let mut lanes = self.lanes.get();
        for (kind, _) in Kind::ALL {
            lanes[kind] = lanes[kind] - old[kind] + new[kind];
        }
        self.lanes.set(lanes);
    }

    /// The shard's lanes, and its part of the catalog, of which the process has one.
    pub fn used(&self, catalog: &Catalog) -> Footprint {
        let mut used = self.lanes.get();
        used[Kind::Topics] += catalog.bytes() / self.shards;
        used
    }

    /// What connections may borrow: the unused part, up to half of the limit.
    pub(crate) fn spare_bytes(&self, catalog: &Catalog) -> usize {
        let unused = self.bytes_max.saturating_sub(self.used(catalog).total());
        unused.min(self.bytes_max / 2)
    }

    /// Replaces what connections have borrowed.
    pub(crate) fn lend(&self, bytes: usize, catalog: &Catalog) {
        self.lent_bytes.set(bytes.min(self.spare_bytes(catalog)));
    }

    /// How many more bytes `kind` may take. It is negative if it has too many.
    pub fn room(&self, kind: Kind, catalog: &Catalog) -> isize {
        let (used, floor) = (self.used(catalog), self.floor_bytes());
        let taken = Kind::ALL.into_iter().map(|(other, _)| match other {
            _ if other == kind => 0,
            Kind::History => used[other],
            _ => used[other].max(floor),
        });
        let own_max = (self.bytes_max - self.lent_bytes.get())
            .saturating_sub(taken.sum())
            .max(floor);
        own_max as isize - used[kind] as isize
    }

    /// What this shard holds for so many partitions, and so many bytes of the catalog.
    pub fn part_of(&self, catalog: &Catalog, partitions: usize, bytes: usize) -> usize {
        let cluster = catalog.cluster();
        (partitions * PARTITION_BYTES * cluster.copies())
            .div_ceil(cluster.nodes.len().max(1) * self.shards)
            + bytes.div_ceil(self.shards)
    }

    /// As [`Self::room`], for a change to the catalog.
    pub fn topic_room(&self, catalog: &Catalog) -> isize {
        // The lanes may have yet to make, or to count, the newest partitions.
        let uncounted = (self.part_of(catalog, catalog.partition_count(), 0))
            .saturating_sub(self.lanes.get()[Kind::Topics]);
        self.room(Kind::Topics, catalog) - uncounted as isize
    }

    /// Refuses a change to the catalog that would not fit. Partitions are spread evenly, so this
    /// shard stands for all.
    pub fn check_change(&self, catalog: &Catalog, entry: &CatalogEntry) -> Result<(), Error> {
        let old = entry
            .definition()
            .and_then(|new| catalog.topic_by_id(new.id));
        let count = entry.definition().map_or(0, |new| new.partitions.len());
        let added = count.saturating_sub(old.map_or(0, |old| old.partitions.len()));
        let growth = self.part_of(catalog, added, catalog.growth(entry));
        let mut room = self.topic_room(catalog);
        // A full shard can still have its topics' settings changed.
        if old.is_some() && added == 0 {
            room += self.floor_bytes() as isize;
        }
        match growth > 0 && growth as isize > room {
            true => Err(self.refusal()),
            false => Ok(()),
        }
    }

    /// Whether the shard is nearly full, and `kind` has much of it.
    pub fn is_crowded_by(&self, kind: Kind, catalog: &Catalog) -> bool {
        self.room(kind, catalog) < 4 * self.floor_bytes() as isize
            && self.lanes.get()[kind] > self.bytes_max / 8
    }

    pub fn refusal(&self) -> Error {
        Error::limit_exceeded(MEMORY_KEY, self.memory_bytes)
    }

    /// Whether a leader cannot afford two whole copies of its state beside a checkpoint's.
    pub fn is_tight(&self) -> bool {
        self.lanes.get().total() > self.bytes_max / 3
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn connections_borrow_only_what_is_unused_and_state_does_without_it() {
        let (memory, catalog) = (StateMemory::new(&Options::default()), Catalog::default());
        let (all, room) = (memory.bytes_max(), || {
            memory.room(Kind::Producers, &catalog)
        });
        let before = room();
        memory.lend(all, &catalog);
        assert_eq!(before - room(), (all / 2) as isize);
        memory.lend(0, &catalog);
        assert_eq!(room(), before);
        let mut used = Footprint::default();
        used[Kind::Producers] = all - 1000;
        memory.recount(Footprint::default(), used);
        assert!(memory.spare_bytes(&catalog) <= 1000);
    }

    #[test]
    fn one_kind_takes_most_of_the_room_and_leaves_each_other_its_floor() {
        let (memory, catalog) = (StateMemory::new(&Options::default()), Catalog::default());
        let room = memory.room(Kind::Producers, &catalog) as usize;
        assert!(room > memory.bytes_max() / 8 * 7);
        let mut full = Footprint::default();
        full[Kind::Producers] = 2 * room;
        memory.recount(Footprint::default(), full);
        assert!(memory.room(Kind::Producers, &catalog) < 0);
        assert_eq!(
            memory.room(Kind::Commits, &catalog) as usize,
            memory.floor_bytes()
        );
    }
}
