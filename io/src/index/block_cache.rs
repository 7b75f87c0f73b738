//! The index blocks that readers have used lately.

use std::collections::{BTreeMap, VecDeque};
use std::rc::Rc;

/// A run's id, and the number of a block in it.
type BlockId = (u64, usize);

/// The oldest block goes first, unless it was used since its last turn.
pub(crate) struct BlockCache<T> {
    blocks: BTreeMap<BlockId, (Rc<Vec<T>>, bool)>,
    order: VecDeque<BlockId>,
    items: usize,
    items_max: usize,
}

impl<T> BlockCache<T> {
    pub fn new(bytes_max: usize) -> Self {
        let items_max = bytes_max / size_of::<T>();
        Self {
            blocks: BTreeMap::new(),
            order: VecDeque::new(),
            items: 0,
            items_max,
        }
    }

    pub fn bytes(&self) -> usize {
        self.items * size_of::<T>()
    }

    pub fn get(&mut self, key: BlockId) -> Option<Rc<Vec<T>>> {
        let (items, used) = self.blocks.get_mut(&key)?;
        *used = true;
        Some(items.clone())
    }

    pub fn insert(&mut self, key: BlockId, items: Rc<Vec<T>>) {
        if self.blocks.contains_key(&key) {
            return;
        }
        self.items += items.len();
        self.blocks.insert(key, (items, false));
        self.order.push_back(key);
        while self.items > self.items_max
            && let Some(oldest) = self.order.pop_front()
            && let Some((items, used)) = self.blocks.remove(&oldest)
        {
            if used {
                self.blocks.insert(oldest, (items, false));
                self.order.push_back(oldest);
            } else {
                self.items -= items.len();
            }
        }
    }

    /// Frees the blocks of the runs that have gone.
    pub fn keep_runs(&mut self, is_live: impl Fn(u64) -> bool) {
        let gone = self.blocks.extract_if(.., |(run, _), _| !is_live(*run));
        self.items -= gone.map(|(_, (items, _))| items.len()).sum::<usize>();
        self.order.retain(|(run, _)| is_live(*run));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_blocks_of_a_run_that_has_gone_make_room_for_others() {
        let mut cache = BlockCache::<u8>::new(20);
        for run in [1, 2] {
            cache.insert((run, 0), Rc::new(vec![0; 10]));
        }
        cache.keep_runs(|run| run == 1);
        cache.insert((3, 0), Rc::new(vec![0; 10]));
        let held = [1, 2, 3].map(|run| cache.get((run, 0)).is_some());
        assert_eq!((held, cache.items), ([true, false, true], 20));
    }
}
