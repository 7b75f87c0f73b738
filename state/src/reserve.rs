//! The rule that keeps one user from filling a table that all users share.
//!
//! The last part of the table is its reserve, of which a user may hold about as much as it leaves
//! free. So one user can take half of the reserve, the next half of the rest, and so on. Nothing is
//! recorded while the reserve is untouched, and nothing is stored: what was taken before a restart
//! counts against nobody.

use std::collections::BTreeMap;
use std::ops::Bound;
use std::sync::Arc;

/// How many of a user's entries one refusal looks at, to find those that have gone.
const CHECKS_MAX: usize = 128;
/// Users that have gone away leave their entries behind, so with this many all are dropped.
const ENTRIES_MAX: usize = 1 << 17;

/// A table before an addition, in any unit.
#[derive(Clone, Copy, Debug)]
pub struct Room {
    pub used: usize,
    pub free: usize,
}

impl Room {
    pub fn of(used: usize, maximum: usize) -> Self {
        let free = maximum.saturating_sub(used);
        Self { used, free }
    }

    /// How many of `wanted` more units would come from a reserve of this size.
    pub fn in_reserve(self, wanted: usize, percent: u8) -> usize {
        let reserve = (self.used + self.free) * usize::from(percent) / 100;
        wanted.min(reserve.saturating_sub(self.free.saturating_sub(wanted)))
    }
}

/// Something that a user is about to add.
pub struct Addition<K> {
    /// By which to tell later what is left of it. Additions with one key add up.
    pub key: K,
    pub units: usize,
    pub room: Room,
}

struct Holding<K> {
    entries: BTreeMap<K, usize>,
    units: usize,
    /// The last entry that was looked at.
    cursor: Option<K>,
}

impl<K: Ord + Clone> Holding<K> {
    /// Counts no more for `key` than is left of it.
    fn review(&mut self, key: &K, left: impl Fn(&K) -> usize) {
        if let Some(units) = self.entries.get_mut(key) {
            let gone = units.saturating_sub(left(key));
            (*units, self.units) = (*units - gone, self.units - gone);
            if *units == 0 {
                self.entries.remove(key);
            }
        }
    }

    fn review_some(&mut self, left: impl Fn(&K) -> usize) {
        for _ in 0..CHECKS_MAX.min(self.entries.len()) {
            let after = self
                .cursor
                .as_ref()
                .map_or(Bound::Unbounded, Bound::Excluded);
            let mut rest = self.entries.range((after, Bound::Unbounded));
            let next = rest.next().or(self.entries.first_key_value());
            self.cursor = next.map(|(key, _)| key.clone());
            if let Some(key) = self.cursor.clone() {
                self.review(&key, &left);
            }
        }
    }
}

/// What each user has taken from one table's reserve.
pub struct Reserve<K> {
    holdings: BTreeMap<Arc<str>, Holding<K>>,
    entries: usize,
}

impl<K> Default for Reserve<K> {
    fn default() -> Self {
        Self {
            holdings: BTreeMap::new(),
            entries: 0,
        }
    }
}

impl<K: Ord + Clone> Reserve<K> {
    /// Counts the addition for `user`, or refuses it with what that user holds of the reserve. `left`
    /// gives the most units that can still be there of an earlier addition.
    pub fn admit(
        &mut self,
        user: &str,
        Addition { key, units, room }: Addition<K>,
        percent: u8,
        left: impl Fn(&K) -> usize,
    ) -> Result<(), usize> {
        let taken = room.in_reserve(units, percent);
        if room.in_reserve(1, percent) == 0 || self.entries > ENTRIES_MAX {
            *self = Self::default();
        }
        if taken == 0 {
            return Ok(());
        }
        let (user, mut own) = self.holdings.remove_entry(user).unwrap_or_else(|| {
            let (entries, units, cursor) = (BTreeMap::new(), 0, None);
            (
                user.into(),
                Holding {
                    entries,
                    units,
                    cursor,
                },
            )
        });
        self.entries -= own.entries.len();
        own.review(&key, &left);
        // A user that has none may take the last unit.
        let allowed = room.free.saturating_sub(units) + 1;
        if own.units + taken > allowed {
            own.review_some(left);
        }
        let verdict = (own.units + taken <= allowed)
            .then_some(())
            .ok_or(own.units);
        if verdict.is_ok() {
            own.units += taken;
            *own.entries.entry(key).or_default() += taken;
        }
        self.entries += own.entries.len();
        if !own.entries.is_empty() {
            self.holdings.insert(user, own);
        }
        verdict
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MAXIMUM: usize = 800;

    /// The owner and the units of each row.
    type Table = BTreeMap<u32, (&'static str, usize)>;

    fn add(
        reserve: &mut Reserve<u32>,
        table: &mut Table,
        key: u32,
        row: (&'static str, usize),
    ) -> bool {
        let room = Room::of(table.values().map(|row| row.1).sum(), MAXIMUM);
        let addition = Addition {
            key,
            units: row.1,
            room,
        };
        let is_admitted = row.1 <= room.free
            && (reserve.admit(row.0, addition, 25, |key| {
                table.get(key).map_or(0, |row| row.1)
            }))
            .is_ok();
        table.extend(is_admitted.then_some((key, row)));
        is_admitted
    }

    #[test]
    fn whatever_one_user_adds_and_removes_another_with_a_few_rows_is_never_refused() {
        for seed in 0..20 {
            let mut rng = fastrand::Rng::with_seed(seed);
            let (mut reserve, mut table, mut refusals) = (Reserve::default(), Table::new(), 0);
            for key in 0..3000 {
                let user = if rng.u8(..4) == 0 { "modest" } else { "greedy" };
                let own = Vec::from_iter(table.iter().filter(|it| it.1.0 == user).map(|it| *it.0));
                if !own.is_empty() && (rng.u8(..8) == 0 || (user == "modest" && own.len() == 20)) {
                    table.remove(&own[rng.usize(..own.len())]);
                } else if user == "modest" {
                    assert!(add(&mut reserve, &mut table, key, (user, 1)), "seed {seed}");
                } else {
                    let units = 1 << rng.usize(..10);
                    refusals += usize::from(!add(&mut reserve, &mut table, key, (user, units)));
                }
            }
            assert!(refusals > 100);
        }
    }

    #[test]
    fn each_greedy_user_gets_half_of_what_is_left_of_the_reserve() {
        let (mut reserve, mut table, mut keys) = (Reserve::default(), Table::new(), 0..);
        let counts = ["a", "b", "c"].map(|user| {
            let keys = keys.by_ref();
            keys.take_while(|key| add(&mut reserve, &mut table, *key, (user, 1)))
                .count()
        });
        assert_eq!(counts, [700, 50, 25]);
    }
}
