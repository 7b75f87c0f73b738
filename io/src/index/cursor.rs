//! Walks several runs together in key order, reading only the blocks that the caller wants.

use std::cell::RefCell;
use std::ops::{Range, RangeInclusive};
use std::rc::Rc;

use millrace_runtime::disk::{BLOCK_BYTES, ReadBuffer};

use super::block_cache::BlockCache;
use super::item::Item;
use super::run::{Fence, Run};
use crate::api::Key;
use crate::dir::{Dir, Name};
use crate::error::ReadError;

/// How many blocks a background walk reads at once.
const READ_AHEAD_BLOCKS: usize = 16;

/// Reads the blocks of runs through the cache.
#[derive(Clone, Copy)]
pub(crate) struct CachedReader<'a> {
    pub dir: &'a Dir,
    pub cache: &'a RefCell<BlockCache<Item>>,
}

impl CachedReader<'_> {
    pub async fn block(self, run: &Run, block: usize) -> Result<Rc<Vec<Item>>, ReadError> {
        if let Some(items) = self.cache.borrow_mut().get((run.id, block)) {
            return Ok(items);
        }
        let handle = self.dir.reader(Name::Run(run.id)).await?;
        let bytes = handle.read(Run::block_position(block), BLOCK_BYTES).await?;
        let items = Rc::new(run.decode_block(self.dir, block, &bytes)?);
        let mut cache = self.cache.borrow_mut();
        cache.insert((run.id, block), items.clone());
        Ok(items)
    }
}

/// How a walk gets its blocks.
#[derive(Clone, Copy)]
pub(crate) enum Source<'a> {
    Cache(CachedReader<'a>),
    /// Several at a time, leaving the cache to readers.
    Disk(&'a Dir),
}

struct RunCursor {
    run: Rc<Run>,
    /// The blocks not yet decoded.
    blocks: Range<usize>,
    items: Rc<Vec<Item>>,
    /// The part of `items` not yet returned.
    left: Range<usize>,
    ahead: Option<(Range<usize>, ReadBuffer)>,
}

impl RunCursor {
    /// No item that is left has a smaller key.
    fn floor(&mut self, wanted: &dyn Fn(&Fence) -> bool) -> Option<Key> {
        if !self.left.is_empty() {
            return Some(self.items[self.left.start].key());
        }
        let fences = &self.run.fences;
        self.blocks.start = self
            .blocks
            .clone()
            .find(|at| wanted(&fences[*at]))
            .unwrap_or(self.blocks.end);
        (!self.blocks.is_empty()).then(|| fences[self.blocks.start].first)
    }

    async fn read(
        &mut self,
        dir: &Dir,
        block: usize,
        wanted: &dyn Fn(&Fence) -> bool,
    ) -> Result<Vec<Item>, ReadError> {
        let (blocks, buffer) = match self.ahead.take() {
            Some(ahead) if ahead.0.contains(&block) => ahead,
            _ => {
                let mut near = block..self.blocks.end.min(block + READ_AHEAD_BLOCKS);
                let end = near
                    .rfind(|at| wanted(&self.run.fences[*at]))
                    .unwrap_or(block)
                    + 1;
                let handle = dir.reader(Name::Run(self.run.id)).await?;
                (
                    block..end,
                    handle
                        .read(Run::block_position(block), (end - block) * BLOCK_BYTES)
                        .await?,
                )
            }
        };
        let bytes = buffer
            .get((block - blocks.start) * BLOCK_BYTES..)
            .unwrap_or_default();
        let items = self.run.decode_block(dir, block, bytes);
        self.ahead = Some((blocks, buffer));
        Ok(items?)
    }
}

/// The items of some runs within a range of keys. A key comes more than once if the cleaner has
/// moved its entry; at most one of those has a segment in any one version.
pub(crate) struct Cursor<'a> {
    source: Source<'a>,
    keys: RangeInclusive<Key>,
    runs: Vec<RunCursor>,
    /// The block that the last error was about. The walk can go on without it.
    pub failed: Option<Fence>,
}

impl<'a> Cursor<'a> {
    pub const ALL: RangeInclusive<Key> = (0, 0)..=(u64::MAX, u64::MAX);

    pub fn new(source: Source<'a>, runs: &[Rc<Run>], keys: RangeInclusive<Key>) -> Self {
        let runs = runs.iter().filter(|_| !keys.is_empty()).filter_map(|run| {
            let blocks = run.block_from(*keys.start())
                ..run
                    .fences
                    .partition_point(|fence| fence.first <= *keys.end());
            (!blocks.is_empty()).then(|| RunCursor {
                run: run.clone(),
                blocks,
                items: Rc::default(),
                left: 0..0,
                ahead: None,
            })
        });
        Self {
            source,
            runs: runs.collect(),
            keys,
            failed: None,
        }
    }

    /// The next few items, from blocks that are `wanted`. There may be none before the end.
    pub async fn next(
        &mut self,
        wanted: &dyn Fn(&Fence) -> bool,
    ) -> Result<Option<&[Item]>, ReadError> {
        let (mut least, mut second) = (None, *self.keys.end());
        for (at, run) in self.runs.iter_mut().enumerate() {
            let Some(floor) = run.floor(wanted) else {
                continue;
            };
            match least {
                Some((key, _)) if key <= floor => second = second.min(floor),
                _ => {
                    second = least.map_or(second, |(key, _)| key);
                    least = Some((floor, at));
                }
            }
        }
        let Some((_, at)) = least else {
            return Ok(None);
        };
        let cursor = &mut self.runs[at];
        if cursor.left.is_empty() {
            let block = cursor.blocks.start;
            cursor.blocks.start += 1;
            self.failed = Some(cursor.run.fences[block]);
            cursor.items = match self.source {
                Source::Cache(reader) => reader.block(&cursor.run, block).await?,
                Source::Disk(dir) => Rc::new(cursor.read(dir, block, wanted).await?),
            };
            self.failed = None;
            cursor.left = cursor
                .items
                .partition_point(|item| item.key() < *self.keys.start())
                ..cursor
                    .items
                    .partition_point(|item| item.key() <= *self.keys.end());
        }
        let left = &cursor.items[cursor.left.clone()];
        let count = left.partition_point(|item| item.key() <= second);
        cursor.left.start += count;
        Ok(Some(&left[..count]))
    }
}
