//! The leader's cache of the last row of some keys: the heads of streams, and event ids.
//!
//! It is ahead of the key index by the entries in flight, so a row leaves it only once its entry is
//! applied. The index is therefore right about every key that is not here.

use std::collections::VecDeque;

use millrace_io::KeyRow;
use millrace_model::Offset;
use millrace_state::PartitionId;
use millrace_state::streams::KeyHash;
use rustc_hash::FxHashMap;

/// A cached head and its place in the order, in tables that may be half empty.
const CACHED_HEAD_BYTES: usize = 256;
/// Keeps the tables small enough to grow without a pause.
const CACHED_HEADS_MAX: usize = 50_000;

pub type HeadKey = (PartitionId, KeyHash);

/// Version 0 stands for a key that has no row.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Head {
    pub version: u64,
    pub offset: Offset,
    pub content: u64,
}

impl From<KeyRow> for Head {
    fn from(row: KeyRow) -> Self {
        Self {
            version: row.order,
            offset: Offset(row.offset),
            content: row.value,
        }
    }
}

struct CachedHead {
    head: Head,
    /// Of the entry that set it.
    index: u64,
    /// Whether it has changed since it was last considered for eviction.
    is_used: bool,
}

pub struct Heads {
    cache: FxHashMap<HeadKey, CachedHead>,
    order: VecDeque<HeadKey>,
    count_max: usize,
}

impl Heads {
    pub fn new(bytes_max: usize) -> Self {
        Self {
            cache: FxHashMap::default(),
            order: VecDeque::new(),
            count_max: (bytes_max / CACHED_HEAD_BYTES).clamp(1, CACHED_HEADS_MAX),
        }
    }

    pub fn len(&self) -> usize {
        self.cache.len()
    }

    pub fn get(&self, key: HeadKey) -> Option<Head> {
        self.cache.get(&key).map(|cached| cached.head)
    }

    /// Notes what the entry at `index` will put in the key index.
    pub fn set(&mut self, key: HeadKey, head: Head, index: u64) {
        let is_used = head.version > 1;
        let cached = CachedHead {
            head,
            index,
            is_used,
        };
        if self.cache.insert(key, cached).is_none() {
            self.order.push_back(key);
        }
    }

    /// Notes what the key index said, unless something newer has been set since it was asked.
    pub fn fill(&mut self, key: HeadKey, head: Head) {
        if !self.cache.contains_key(&key) {
            self.set(key, head, 0);
        }
    }

    /// Moves toward the bound, as far as the entries in flight allow. No load may be under way.
    pub fn shrink(&mut self, applied: u64) {
        let excess = self.cache.len().saturating_sub(self.count_max);
        for _ in 0..4 * excess.min(64) {
            let is_over = self.cache.len() > self.count_max;
            let Some(key) = self.order.pop_front_if(|_| is_over) else {
                return;
            };
            let cached = self
                .cache
                .get_mut(&key)
                .expect("each key in the order is cached");
            if std::mem::take(&mut cached.is_used) || cached.index > applied {
                self.order.push_back(key);
            } else {
                self.cache.remove(&key);
            }
        }
    }

    pub fn clear(&mut self) {
        (self.cache, self.order) = Default::default();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_head_stays_until_its_entry_is_applied_and_no_older_load_replaces_it() {
        let (mut heads, key) = (Heads::new(2 * CACHED_HEAD_BYTES), |at| (PartitionId(1), at));
        let head = Head {
            version: 5,
            ..Head::default()
        };
        (1..=10).for_each(|at| heads.set(key(at), head, at as u64));
        heads.fill(key(9), Head::default());
        heads.shrink(4);
        assert_eq!(heads.len(), 6);
        assert!((5..=10).all(|at| heads.get(key(at)) == Some(head)));
        heads.shrink(10);
        assert_eq!(heads.len(), 2);
    }
}
