//! About how much memory state takes. Every table gives its figure in constant time.

use imbl::OrdMap;

/// What state is for. A leader refuses more of one kind before the others run out of room.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// The catalog, and partitions.
    Topics,
    Producers,
    Commits,
    /// Groups of every protocol, with their members and assignments.
    Groups,
    TransactionalIds,
    /// What open transactions have pending.
    Transactions,
    /// Queues, and their unsettled messages.
    Queues,
    HalfMessages,
    /// What is left of the past: outcomes, and the log's index. It is never refused.
    History,
}

impl Kind {
    /// Each with its label in metrics.
    pub const ALL: [(Self, &str); 9] = [
        (Self::Topics, "topics"),
        (Self::Producers, "producers"),
        (Self::Commits, "commits"),
        (Self::Groups, "groups"),
        (Self::TransactionalIds, "transactional_ids"),
        (Self::Transactions, "transactions"),
        (Self::Queues, "queues"),
        (Self::HalfMessages, "half_messages"),
        (Self::History, "history"),
    ];
}

/// Bytes for each [`Kind`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Footprint([usize; Kind::ALL.len()]);

impl Footprint {
    pub fn total(&self) -> usize {
        self.0.iter().sum()
    }
}

impl std::ops::Index<Kind> for Footprint {
    type Output = usize;

    fn index(&self, kind: Kind) -> &usize {
        &self.0[kind as usize]
    }
}

impl std::ops::IndexMut<Kind> for Footprint {
    fn index_mut(&mut self, kind: Kind) -> &mut usize {
        &mut self.0[kind as usize]
    }
}

/// What an allocation of this size takes, once the allocator has rounded it up.
pub const fn heap_bytes(bytes: usize) -> usize {
    // It has four sizes between two powers of two.
    let step = bytes.next_power_of_two() / 8;
    bytes.next_multiple_of(if step > 16 { step } else { 16 })
}

/// The same for the contents of an `Arc`.
pub const fn shared_bytes(bytes: usize) -> usize {
    heap_bytes(2 * size_of::<usize>() + bytes)
}

/// A row of an [`OrdMap`], whose nodes are half empty when keys come in order.
pub(crate) const fn map_row_bytes<K, V>() -> usize {
    size_of::<(K, V)>() * 9 / 4 + size_of::<K>() / 3 + 8
}

/// Its rows, apart from what they point to.
pub(crate) fn map_bytes<K, V>(map: &OrdMap<K, V>) -> usize {
    map.len() * map_row_bytes::<K, V>()
}
