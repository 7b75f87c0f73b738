//! A persistent sorted map for the tables that grow large.
//!
//! An [`OrdMap`] whose keys come in order leaves half of every node empty. This one keeps its rows
//! in pages that are allocated to fit, so a row takes little more than its size. Clones share pages.
//!
//! - No page is empty.
//! - A page's key is at most its first row's, and above every row of the page before.

use std::ops::{Bound, RangeBounds};
use std::sync::Arc;

use imbl::OrdMap;

/// The first change after a clone copies this much.
const PAGE_BYTES_MAX: usize = 2048;
/// What a page takes beside its rows: its header, spare room, and its place in the map.
const PAGE_OVERHEAD_BYTES: usize = 224;

#[derive(Clone)]
pub(crate) struct Table<K, V> {
    pages: OrdMap<K, Arc<Vec<(K, V)>>>,
    len: usize,
}

fn search<K: Ord, V>(page: &[(K, V)], key: &K) -> Result<usize, usize> {
    page.binary_search_by(|(own, _)| own.cmp(key))
}

impl<K: Ord + Clone, V: Clone> Table<K, V> {
    const PAGE_ROWS_MAX: usize = PAGE_BYTES_MAX / size_of::<(K, V)>();
    const SPARE_ROWS: usize = Self::PAGE_ROWS_MAX.div_ceil(16);
    /// What a row takes in memory, apart from what it points to.
    pub const ROW_BYTES: usize =
        size_of::<(K, V)>() * 9 / 8 + PAGE_OVERHEAD_BYTES.div_ceil(Self::PAGE_ROWS_MAX);

    pub fn len(&self) -> usize {
        self.len
    }

    pub fn bytes(&self) -> usize {
        self.len * Self::ROW_BYTES
    }

    pub fn get(&self, key: &K) -> Option<&V> {
        let (_, page) = self.pages.get_prev(key)?;
        Some(&page[search(page, key).ok()?].1)
    }

    pub fn contains_key(&self, key: &K) -> bool {
        self.get(key).is_some()
    }

    pub fn get_mut(&mut self, key: &K) -> Option<&mut V> {
        let (_, page) = self.pages.get_prev_mut(key)?;
        let at = search(page, key).ok()?;
        Some(&mut Arc::make_mut(page)[at].1)
    }

    pub fn get_or_insert(&mut self, key: K, value: V) -> &mut V {
        if !self.contains_key(&key) {
            self.insert(key.clone(), value);
        }
        self.get_mut(&key).expect("it was there, or was inserted")
    }

    /// The last row whose key is at most `key`.
    pub fn get_prev(&self, key: &K) -> Option<(&K, &V)> {
        let (bound, page) = self.pages.get_prev(key)?;
        let (key, value) = match page.partition_point(|(own, _)| own <= key) {
            0 => self.pages.range::<_, K>(..bound).next_back()?.1.last()?,
            count => &page[count - 1],
        };
        Some((key, value))
    }

    /// The first row whose key is at least `key`.
    pub fn get_next(&self, key: &K) -> Option<(&K, &V)> {
        let found = self.pages.get_prev(key).and_then(|(_, page)| {
            let (Ok(at) | Err(at)) = search(page, key);
            page.get(at)
        });
        let (key, value) = found.or_else(|| {
            let later = (Bound::Excluded(key), Bound::Unbounded);
            self.pages.range::<_, K>(later).next()?.1.first()
        })?;
        Some((key, value))
    }

    pub fn first(&self) -> Option<(&K, &V)> {
        let (key, value) = self.pages.get_min()?.1.first()?;
        Some((key, value))
    }

    pub fn last(&self) -> Option<(&K, &V)> {
        let (key, value) = self.pages.get_max()?.1.last()?;
        Some((key, value))
    }

    pub fn iter(&self) -> impl Iterator<Item = (&K, &V)> {
        let rows = self.pages.values().flat_map(|page| page.iter());
        rows.map(|(key, value)| (key, value))
    }

    pub fn range(&self, keys: impl RangeBounds<K>) -> impl Iterator<Item = (&K, &V)> {
        let (mut from, mut rows) = (Bound::Unbounded, &[][..]);
        if let Bound::Included(start) | Bound::Excluded(start) = keys.start_bound()
            && let Some((bound, page)) = self.pages.get_prev(start)
        {
            let is_excluded = matches!(keys.start_bound(), Bound::Excluded(_));
            let at = search(page, start).map_or_else(|at| at, |at| at + usize::from(is_excluded));
            (from, rows) = (Bound::Excluded(bound), &page[at..]);
        }
        // Most ranges end in their first page, and never look for the next.
        let later = std::iter::once((from, Bound::Unbounded))
            .flat_map(|bounds| self.pages.range::<_, K>(bounds))
            .flat_map(|(_, page)| page.iter());
        (rows.iter().chain(later))
            .take_while(move |(key, _)| keys.contains(key))
            .map(|(key, value)| (key, value))
    }

    /// Returns the value that it replaces.
    pub fn insert(&mut self, key: K, value: V) -> Option<V> {
        let Some((_, page)) = self.pages.get_prev_mut(&key) else {
            let first = self.pages.get_min().map(|(bound, _)| bound.clone());
            let page = first.and_then(|bound| self.pages.remove(&bound));
            self.pages.insert(key.clone(), page.unwrap_or_default());
            return self.insert(key, value);
        };
        let rows = Arc::make_mut(page);
        let at = match search(rows, &key) {
            Ok(at) => return Some(std::mem::replace(&mut rows[at].1, value)),
            Err(at) => at,
        };
        self.len += 1;
        if rows.len() == rows.capacity() {
            rows.reserve_exact(Self::SPARE_ROWS);
        }
        rows.insert(at, (key, value));
        if rows.len() > Self::PAGE_ROWS_MAX {
            // Rows that come in order leave their pages full.
            let is_last = at + 1 == rows.len();
            let upper = rows.split_off(if is_last { at } else { rows.len() / 2 });
            rows.shrink_to_fit();
            self.pages.insert(upper[0].0.clone(), Arc::new(upper));
        }
        None
    }

    pub fn remove(&mut self, key: &K) -> Option<V> {
        let (bound, page) = self.pages.get_prev_mut(key)?;
        let at = search(page, key).ok()?;
        let rows = Arc::make_mut(page);
        let (_, value) = rows.remove(at);
        self.len -= 1;
        if rows.capacity() > rows.len() + 2 * Self::SPARE_ROWS {
            rows.shrink_to_fit();
        }
        if rows.len() <= Self::PAGE_ROWS_MAX / 4 {
            let (bound, count) = (bound.clone(), rows.len());
            self.merge_down(&bound, count);
        }
        Some(value)
    }

    /// Moves the `count` rows of a small page to the page before, if they fit.
    fn merge_down(&mut self, bound: &K, count: usize) {
        if count == 0 {
            self.pages.remove(bound);
            return;
        }
        let before = self.pages.range::<_, K>(..bound).next_back();
        let fits = |(_, page): &(&K, &Arc<Vec<_>>)| page.len() + count <= Self::PAGE_ROWS_MAX;
        if let Some(before) = before.filter(fits).map(|(bound, _)| bound.clone())
            && let Some(page) = self.pages.remove(bound)
        {
            let rows = Arc::make_mut(&mut self.pages[&before]);
            rows.reserve_exact(count);
            rows.extend(Arc::unwrap_or_clone(page));
        }
    }

    /// The rows in order. Each page is given up once it is passed.
    pub fn into_rows(self) -> impl Iterator<Item = (K, V)> {
        let pages = std::iter::once(self.pages).flatten();
        pages.flat_map(|(_, page)| Arc::unwrap_or_clone(page))
    }

    /// Drops one page for each step.
    pub fn dismantle(self) -> impl Iterator<Item = ()> {
        std::iter::once(self.pages).flatten().map(drop)
    }
}

impl<K, V> Default for Table<K, V> {
    fn default() -> Self {
        Self {
            pages: OrdMap::new(),
            len: 0,
        }
    }
}

impl<K: Ord + Clone, V: Clone + PartialEq> PartialEq for Table<K, V> {
    fn eq(&self, other: &Self) -> bool {
        self.len == other.len && self.iter().eq(other.iter())
    }
}

impl<K: Ord + Clone + std::fmt::Debug, V: Clone + std::fmt::Debug> std::fmt::Debug for Table<K, V> {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.debug_map().entries(self.iter()).finish()
    }
}

impl<K: Ord + Clone, V: Clone> std::ops::Index<&K> for Table<K, V> {
    type Output = V;

    fn index(&self, key: &K) -> &V {
        self.get(key).expect("the table has the key")
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use super::*;

    #[test]
    fn a_table_acts_as_a_sorted_map_and_its_clones_stay_as_they_were() {
        let mut random = fastrand::Rng::with_seed(1);
        let (mut table, mut model) = (Table::default(), BTreeMap::new());
        let mut frozen = (table.clone(), model.clone());
        for step in 0..20_000_u64 {
            let (key, value) = (random.u64(..600), [step; 15]);
            // It grows and shrinks in turn.
            match random.u8(..10) < [8, 1][step as usize / 2500 % 2] {
                true => assert_eq!(table.insert(key, value), model.insert(key, value)),
                false => assert_eq!(table.remove(&key), model.remove(&key)),
            }
            let key = random.u64(..600);
            assert_eq!(table.get_mut(&key), model.get_mut(&key));
            assert_eq!(table.get_prev(&key), model.range(..=key).next_back());
            assert_eq!(table.get_next(&key), model.range(key..).next());
            assert_eq!(table.first(), model.first_key_value());
            assert_eq!(table.last(), model.last_key_value());
            assert!(table.range(key..key + 40).eq(model.range(key..key + 40)));
            let keys = (Bound::Excluded(key), Bound::Included(key + 9));
            assert!(table.range(keys).eq(model.range(keys)));
            assert_eq!(table.len(), model.len());
            if step % 100 == 0 {
                assert!(frozen.0.into_rows().eq(frozen.1));
                frozen = (table.clone(), model.clone());
            }
        }
    }
}
