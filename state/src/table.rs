//! A persistent sorted map for the tables that grow large, or that every write looks at.
//!
//! An `OrdMap` whose keys come in order leaves half of every node empty, and it allocates for every
//! search but an exact one. This B+ tree keeps its rows in pages that are allocated to fit, so a row
//! takes little more than its size, and no search allocates. Clones share nodes.
//!
//! - No node is empty.
//! - A child's key is at most its first row's, and above every row of the child before. That of a
//!   branch's first child means nothing.

use std::ops::{Bound, RangeBounds};
use std::sync::Arc;

/// The first change after a clone copies this much, and the branches above it.
const PAGE_BYTES_MAX: usize = 2048;
/// What a page takes beside its rows: its header, spare room, and its place in a branch.
const PAGE_OVERHEAD_BYTES: usize = 224;
const CHILDREN_MAX: usize = 32;

#[derive(Clone)]
pub(crate) struct Table<K, V> {
    root: Option<Arc<Node<K, V>>>,
    len: usize,
}

type Child<K, V> = (K, Arc<Node<K, V>>);

#[derive(Clone)]
enum Node<K, V> {
    Page(Vec<(K, V)>),
    Branch(Vec<Child<K, V>>),
}

fn search<K: Ord, V>(page: &[(K, V)], key: &K) -> Result<usize, usize> {
    page.binary_search_by(|(own, _)| own.cmp(key))
}

/// The child in which `key` belongs.
fn child_for<K: Ord, V>(children: &[Child<K, V>], key: &K) -> usize {
    children[1..].partition_point(|(own, _)| own <= key)
}

fn spare(items_max: usize) -> usize {
    items_max.div_ceil(16)
}

/// Returns the upper part of `items`, if they have become too many.
fn insert_item<T>(items: &mut Vec<T>, at: usize, item: T, items_max: usize) -> Option<Vec<T>> {
    if items.len() == items.capacity() {
        items.reserve_exact(spare(items_max));
    }
    items.insert(at, item);
    (items.len() > items_max).then(|| {
        // Rows that come in order leave their nodes full.
        let is_last = at + 1 == items.len();
        let upper = items.split_off(if is_last { at } else { items.len() / 2 });
        items.shrink_to_fit();
        upper
    })
}

fn remove_item<T>(items: &mut Vec<T>, at: usize, items_max: usize) -> T {
    let item = items.remove(at);
    if items.capacity() > items.len() + 2 * spare(items_max) {
        items.shrink_to_fit();
    }
    item
}

impl<K: Ord + Clone, V: Clone> Node<K, V> {
    const ROWS_MAX: usize = PAGE_BYTES_MAX / size_of::<(K, V)>();

    /// How many rows or children it has, and may have.
    fn fill(&self) -> (usize, usize) {
        match self {
            Self::Page(rows) => (rows.len(), Self::ROWS_MAX),
            Self::Branch(children) => (children.len(), CHILDREN_MAX),
        }
    }

    fn into_child(self) -> Child<K, V> {
        let key = match &self {
            Self::Page(rows) => &rows[0].0,
            Self::Branch(children) => &children[0].0,
        };
        (key.clone(), Arc::new(self))
    }

    /// The last row whose key is at most `key`. `None` is above every key.
    fn last_through(&self, key: Option<&K>) -> Option<&(K, V)> {
        match (self, key) {
            (Self::Page(rows), None) => rows.last(),
            (Self::Page(rows), Some(key)) => {
                rows[..rows.partition_point(|(own, _)| own <= key)].last()
            }
            (Self::Branch(children), _) => {
                let at = key.map_or(children.len() - 1, |key| child_for(children, key));
                let before = || children[..at].last()?.1.last_through(None);
                children[at].1.last_through(key).or_else(before)
            }
        }
    }

    /// Returns the value that it replaces, and the node's upper part if it has split.
    fn insert(&mut self, key: K, value: V) -> (Option<V>, Option<Self>) {
        match self {
            Self::Page(rows) => match search(rows, &key) {
                Ok(at) => (Some(std::mem::replace(&mut rows[at].1, value)), None),
                Err(at) => {
                    let upper = insert_item(rows, at, (key, value), Self::ROWS_MAX);
                    (None, upper.map(Self::Page))
                }
            },
            Self::Branch(children) => {
                let at = child_for(children, &key);
                let (old, upper) = Arc::make_mut(&mut children[at].1).insert(key, value);
                let add = |new: Self| insert_item(children, at + 1, new.into_child(), CHILDREN_MAX);
                (old, upper.and_then(add).map(Self::Branch))
            }
        }
    }

    /// It may leave this node empty.
    fn remove(&mut self, key: &K) -> Option<V> {
        let children = match self {
            Self::Page(rows) => {
                let at = search(rows, key).ok()?;
                return Some(remove_item(rows, at, Self::ROWS_MAX).1);
            }
            Self::Branch(children) => children,
        };
        let at = child_for(children, key);
        let value = Arc::make_mut(&mut children[at].1).remove(key)?;
        let (count, most) = children[at].1.fill();
        if count == 0 {
            remove_item(children, at, CHILDREN_MAX);
        } else if at > 0 && count <= most / 4 && children[at - 1].1.fill().0 + count <= most {
            let small = remove_item(children, at, CHILDREN_MAX);
            Arc::make_mut(&mut children[at - 1].1).absorb(small);
        }
        Some(value)
    }

    /// Takes over what its next sibling holds.
    fn absorb(&mut self, (key, next): Child<K, V>) {
        match (self, Arc::unwrap_or_clone(next)) {
            (Self::Page(rows), Self::Page(more)) => {
                rows.reserve_exact(more.len());
                rows.extend(more);
            }
            (Self::Branch(children), Self::Branch(mut more)) => {
                more[0].0 = key;
                children.reserve_exact(more.len());
                children.extend(more);
            }
            _ => unreachable!("all pages are equally deep"),
        }
    }
}

impl<K: Ord + Clone, V: Clone> Table<K, V> {
    /// What a row takes in memory, apart from what it points to.
    pub const ROW_BYTES: usize =
        size_of::<(K, V)>() * 9 / 8 + PAGE_OVERHEAD_BYTES.div_ceil(Node::<K, V>::ROWS_MAX);

    pub fn len(&self) -> usize {
        self.len
    }

    pub fn bytes(&self) -> usize {
        self.len * Self::ROW_BYTES
    }

    /// The page in which `key` belongs, or else the first, and the key of the page after it.
    fn page(&self, key: Option<&K>) -> (&[(K, V)], Option<&K>) {
        let (mut node, mut next) = (self.root.as_deref(), None);
        loop {
            match node {
                None => return (&[], None),
                Some(Node::Page(rows)) => return (rows, next),
                Some(Node::Branch(children)) => {
                    let at = key.map_or(0, |key| child_for(children, key));
                    next = children.get(at + 1).map(|(key, _)| key).or(next);
                    node = Some(&children[at].1);
                }
            }
        }
    }

    pub fn get(&self, key: &K) -> Option<&V> {
        let (rows, _) = self.page(Some(key));
        Some(&rows[search(rows, key).ok()?].1)
    }

    pub fn contains_key(&self, key: &K) -> bool {
        self.get(key).is_some()
    }

    pub fn get_mut(&mut self, key: &K) -> Option<&mut V> {
        let mut node = self.root.as_mut()?;
        loop {
            match Arc::make_mut(node) {
                Node::Page(rows) => return search(rows, key).ok().map(|at| &mut rows[at].1),
                Node::Branch(children) => {
                    let at = child_for(children, key);
                    node = &mut children[at].1;
                }
            }
        }
    }

    pub fn get_or_insert(&mut self, key: K, value: V) -> &mut V {
        if !self.contains_key(&key) {
            self.insert(key.clone(), value);
        }
        self.get_mut(&key).expect("it was there, or was inserted")
    }

    /// The last row whose key is at most `key`.
    pub fn get_prev(&self, key: &K) -> Option<(&K, &V)> {
        let (key, value) = self.root.as_ref()?.last_through(Some(key))?;
        Some((key, value))
    }

    /// The first row whose key is at least `key`.
    pub fn get_next(&self, key: &K) -> Option<(&K, &V)> {
        self.rows_from(Bound::Included(key)).next()
    }

    pub fn first(&self) -> Option<(&K, &V)> {
        self.iter().next()
    }

    pub fn last(&self) -> Option<(&K, &V)> {
        let (key, value) = self.root.as_ref()?.last_through(None)?;
        Some((key, value))
    }

    pub fn iter(&self) -> impl Iterator<Item = (&K, &V)> {
        self.rows_from(Bound::Unbounded)
    }

    pub fn range(&self, keys: impl RangeBounds<K>) -> impl Iterator<Item = (&K, &V)> {
        (self.rows_from(keys.start_bound())).take_while(move |(key, _)| keys.contains(key))
    }

    fn rows_from<'a>(
        &'a self,
        start: Bound<&K>,
    ) -> impl Iterator<Item = (&'a K, &'a V)> + use<'a, K, V> {
        let (mut rows, mut next) = match start {
            Bound::Unbounded => self.page(None),
            Bound::Included(key) | Bound::Excluded(key) => {
                let (rows, next) = self.page(Some(key));
                let skipped = usize::from(matches!(start, Bound::Excluded(_)));
                let at = search(rows, key).map_or_else(|at| at, |at| at + skipped);
                (&rows[at..], next)
            }
        };
        std::iter::from_fn(move || {
            if rows.is_empty() {
                (rows, next) = self.page(Some(next?));
            }
            let (key, value) = rows.split_off_first()?;
            Some((key, value))
        })
    }

    /// Returns the value that it replaces.
    pub fn insert(&mut self, key: K, value: V) -> Option<V> {
        let root = (self.root).get_or_insert_with(|| Arc::new(Node::Page(Vec::new())));
        let (old, upper) = Arc::make_mut(root).insert(key, value);
        if let Some(upper) = upper.map(Node::into_child) {
            *root = Arc::new(Node::Branch(vec![(upper.0.clone(), root.clone()), upper]));
        }
        self.len += usize::from(old.is_none());
        old
    }

    pub fn remove(&mut self, key: &K) -> Option<V> {
        let root = self.root.as_mut()?;
        let value = Arc::make_mut(root).remove(key)?;
        while let Node::Branch(children) = &**root
            && let [(_, only)] = &children[..]
        {
            *root = only.clone();
        }
        self.len -= 1;
        if self.len == 0 {
            self.root = None;
        }
        Some(value)
    }

    /// The pages in order. Each branch is given up once it is passed.
    fn into_pages(self) -> impl Iterator<Item = Arc<Node<K, V>>> {
        let mut later = Vec::from_iter(self.root);
        std::iter::from_fn(move || {
            loop {
                let node = later.pop()?;
                let Node::Branch(children) = &*node else {
                    return Some(node);
                };
                later.extend(children.iter().rev().map(|(_, child)| child.clone()));
            }
        })
    }

    /// The rows in order. Each page is given up once it is passed.
    pub fn into_rows(self) -> impl Iterator<Item = (K, V)> {
        self.into_pages()
            .flat_map(|page| match Arc::unwrap_or_clone(page) {
                Node::Page(rows) => rows,
                Node::Branch(_) => unreachable!("it is a page"),
            })
    }

    /// Drops one page for each step.
    pub fn dismantle(self) -> impl Iterator<Item = ()> {
        self.into_pages().map(drop)
    }
}

impl<K, V> Default for Table<K, V> {
    fn default() -> Self {
        Self { root: None, len: 0 }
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

    /// `WORDS` sets how many rows a page holds.
    fn compare_with_a_sorted_map<const WORDS: usize>(
        key_count: u64,
        next_key: fn(u64, u64) -> u64,
    ) {
        let mut random = fastrand::Rng::with_seed(1);
        let (mut table, mut model) = (Table::default(), BTreeMap::new());
        let mut frozen = (table.clone(), model.clone());
        for step in 0..32 * key_count {
            let (key, value) = (
                next_key(step, random.u64(..)) % key_count,
                [step as u32; WORDS],
            );
            // It grows, shrinks, grows and is emptied in turn.
            match random.u8(..10) < [8, 1, 10, 0][(step / (4 * key_count) % 4) as usize] {
                true => assert_eq!(table.insert(key, value), model.insert(key, value)),
                false => assert_eq!(table.remove(&key), model.remove(&key)),
            }
            let key = random.u64(..key_count);
            assert_eq!(table.get(&key), model.get(&key));
            assert_eq!(table.get_mut(&key), model.get_mut(&key));
            assert_eq!(table.get_prev(&key), model.range(..=key).next_back());
            assert_eq!(table.get_next(&key), model.range(key..).next());
            assert_eq!(table.first(), model.first_key_value());
            assert_eq!(table.last(), model.last_key_value());
            assert!(table.range(key..key + 40).eq(model.range(key..key + 40)));
            let keys = (Bound::Excluded(key), Bound::Included(key + 9));
            assert!(table.range(keys).eq(model.range(keys)));
            assert_eq!(table.len(), model.len());
            if step % (key_count / 6) == 0 {
                assert!(table.iter().eq(&model));
                assert!(frozen.0.into_rows().eq(frozen.1));
                frozen = (table.clone(), model.clone());
            }
        }
    }

    #[test]
    fn a_table_acts_as_a_sorted_map_and_its_clones_stay_as_they_were() {
        compare_with_a_sorted_map::<30>(600, |_, random| random);
    }

    #[test]
    fn so_does_a_deep_one_whether_its_keys_come_in_order_or_not() {
        compare_with_a_sorted_map::<126>(3000, |_, random| random);
        compare_with_a_sorted_map::<250>(2500, |step, _| step);
        compare_with_a_sorted_map::<126>(1000, |step, _| u64::MAX - step);
    }
}
