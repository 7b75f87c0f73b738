//! The outcomes of the most recently settled records, so that a repeated request gets the same
//! answer.

use millrace_model::PartitionId;

use crate::table::Table;

/// A held record's partition, and its id there.
pub type HeldId = (PartitionId, u64);

/// An outcome with its place in the order of all outcomes.
pub(super) type Row<T> = (u64, HeldId, T);

/// The last `MAX` outcomes.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct RecentOutcomes<T: Clone, const MAX: usize> {
    outcomes: Table<HeldId, T>,
    order: Table<u64, HeldId>,
}

impl<T: Clone, const MAX: usize> Default for RecentOutcomes<T, MAX> {
    fn default() -> Self {
        Self {
            outcomes: Table::default(),
            order: Table::default(),
        }
    }
}

impl<T: Copy, const MAX: usize> RecentOutcomes<T, MAX> {
    pub fn get(&self, id: HeldId) -> Option<T> {
        self.outcomes.get(&id).copied()
    }

    pub fn bytes(&self) -> usize {
        self.outcomes.bytes() + self.order.bytes()
    }

    /// How many outcomes were recorded since it was last empty.
    pub fn total(&self) -> u64 {
        self.order
            .last()
            .map_or(0, |(last, _)| last.saturating_add(1))
    }

    /// Returns the record that was forgotten to make room, if any.
    pub fn note(&mut self, id: HeldId, outcome: T) -> Option<HeldId> {
        self.restore((self.total(), id, outcome));
        (self.order.len() > MAX).then(|| self.forget_oldest())?
    }

    pub fn oldest(&self) -> Option<T> {
        self.get(*self.order.first()?.1)
    }

    pub fn forget_oldest(&mut self) -> Option<HeldId> {
        let (&first, &oldest) = self.order.first()?;
        self.order.remove(&first);
        self.outcomes.remove(&oldest);
        Some(oldest)
    }

    pub fn restore(&mut self, (place, id, outcome): Row<T>) {
        self.order.insert(place, id);
        self.outcomes.insert(id, outcome);
    }

    pub fn into_rows(self) -> impl Iterator<Item = Row<T>> {
        let Self { outcomes, order } = self;
        (order.into_rows()).filter_map(move |(place, id)| Some((place, id, *outcomes.get(&id)?)))
    }
}
