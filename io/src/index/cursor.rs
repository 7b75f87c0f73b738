//! Walks several runs together in key order, reading only the blocks that the caller wants.

use std::cell::RefCell;
use std::ops::{Range, RangeInclusive};
use std::rc::Rc;

use millrace_runtime::disk::{BLOCK_BYTES, ReadBuffer};

use super::block_cache::BlockCache;
use super::item::Item;
use super::run::{Fence, Run, blocks_of};
use super::spans::{Span, Spans};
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
    pub fence_cache: &'a RefCell<BlockCache<Fence>>,
    pub spans: &'a RefCell<Spans>,
}

impl CachedReader<'_> {
    pub async fn page(self, run: &Run, page: usize) -> Result<Rc<Vec<Fence>>, ReadError> {
        run.fences
            .page(self.dir, Some(self.fence_cache), page)
            .await
    }

    pub async fn block(
        self,
        run: &Run,
        block: usize,
        fence: &Fence,
    ) -> Result<Rc<Vec<Item>>, ReadError> {
        if let Some(items) = self.cache.borrow_mut().get((run.id, block)) {
            return Ok(items);
        }
        let handle = self.dir.reader(Name::Run(run.id)).await?;
        let bytes = handle.read(Run::block_position(block), BLOCK_BYTES).await?;
        // Neighbouring streams share a block, and are looked up together.
        if let Some(items) = self.cache.borrow_mut().get((run.id, block)) {
            return Ok(items);
        }
        let items = Rc::new(run.decode_block(self.dir, block, fence, &bytes)?);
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

impl<'a> Source<'a> {
    /// What is known of runs, if a reader walks only one stream.
    fn spans(self, keys: &RangeInclusive<Key>) -> Option<&'a RefCell<Spans>> {
        match self {
            Self::Cache(reader) if keys.start().0 == keys.end().0 => Some(reader.spans),
            _ => None,
        }
    }
}

struct RunCursor {
    run: Rc<Run>,
    /// None of its items in the range has a smaller key.
    first: Key,
    /// The pages of fences not yet opened.
    pages: Range<usize>,
    /// The open page, and the run's number for its first block.
    page: Option<(usize, Rc<Vec<Fence>>)>,
    /// Its blocks that are not yet decoded.
    blocks: Range<usize>,
    items: Rc<Vec<Item>>,
    /// The part of `items` not yet returned.
    left: Range<usize>,
    ahead: Option<(Range<usize>, ReadBuffer)>,
}

impl RunCursor {
    fn open(&mut self, fences: Rc<Vec<Fence>>, page: usize, keys: &RangeInclusive<Key>) {
        self.blocks = blocks_of(&fences, keys);
        self.page = Some((self.run.fences.first_block(page), fences));
    }

    /// No item that is left has a smaller key.
    fn floor(
        &mut self,
        wanted: &dyn Fn(&Fence) -> bool,
        keys: &RangeInclusive<Key>,
    ) -> Option<Key> {
        if !self.left.is_empty() {
            return Some(self.items[self.left.start].key());
        }
        loop {
            if let Some((_, fences)) = &self.page
                && let Some(at) = self.blocks.find(|at| wanted(&fences[*at]))
            {
                self.blocks.start = at;
                return Some(fences[at].first);
            }
            let fences = &self.run.fences;
            let page = (self.pages).find(|page| fences.summary(*page).is_some_and(wanted))?;
            let Some(resident) = fences.resident_page(page) else {
                self.pages.start = page;
                return fences.summary(page).map(|summary| summary.first);
            };
            self.open(resident.clone(), page, keys);
        }
    }

    /// Reads the block at `at` in the open page.
    async fn read(
        &mut self,
        dir: &Dir,
        (first, fences): (usize, &[Fence]),
        at: usize,
        wanted: &dyn Fn(&Fence) -> bool,
    ) -> Result<Vec<Item>, ReadError> {
        let block = first + at;
        let (blocks, buffer) = match self.ahead.take() {
            Some(ahead) if ahead.0.contains(&block) => ahead,
            _ => {
                let mut near = at..self.blocks.end.min(at + READ_AHEAD_BLOCKS);
                let end = first + near.rfind(|at| wanted(&fences[*at])).unwrap_or(at) + 1;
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
        let items = self.run.decode_block(dir, block, &fences[at], bytes);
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
    /// The blocks that the last error was about. The walk can go on without them.
    pub failed: Option<Fence>,
}

impl<'a> Cursor<'a> {
    pub const ALL: RangeInclusive<Key> = (0, 0)..=(u64::MAX, u64::MAX);

    pub fn new(source: Source<'a>, runs: &[Rc<Run>], keys: RangeInclusive<Key>) -> Self {
        let spans = source.spans(&keys);
        let runs = runs.iter().filter(|_| !keys.is_empty()).filter_map(|run| {
            let span = spans.map_or(Span::UNKNOWN, |it| it.borrow().get(run.id, keys.start().0));
            if span.last < *keys.start() || span.first > *keys.end() {
                return None;
            }
            let pages = run.pages_of(&keys);
            (!pages.is_empty()).then(|| RunCursor {
                run: run.clone(),
                first: span.first,
                pages,
                page: None,
                blocks: 0..0,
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
    /// `wanted` is also asked about many blocks together, and must hold if it does for any.
    pub async fn next(
        &mut self,
        wanted: &dyn Fn(&Fence) -> bool,
    ) -> Result<Option<&[Item]>, ReadError> {
        let (mut least, mut second) = (None, *self.keys.end());
        for (at, run) in self.runs.iter_mut().enumerate() {
            let Some(floor) = run.floor(wanted, &self.keys) else {
                continue;
            };
            let floor = floor.max(run.first);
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
            let Some((at, (first, fences))) = cursor.blocks.next().zip(cursor.page.clone()) else {
                let page = cursor.pages.next().expect("its floor is that of a page");
                self.failed = cursor.run.fences.summary(page).copied();
                let fences = match self.source {
                    Source::Cache(reader) => reader.page(&cursor.run, page).await?,
                    Source::Disk(dir) => cursor.run.fences.page(dir, None, page).await?,
                };
                self.failed = None;
                cursor.open(fences, page, &self.keys);
                return Ok(Some(&[]));
            };
            self.failed = Some(fences[at]);
            cursor.items = match self.source {
                Source::Cache(reader) => reader.block(&cursor.run, first + at, &fences[at]).await?,
                Source::Disk(dir) => Rc::new(cursor.read(dir, (first, &fences), at, wanted).await?),
            };
            self.failed = None;
            if let Some(spans) = self.source.spans(&self.keys) {
                (spans.borrow_mut()).learn(cursor.run.id, self.keys.start().0, &cursor.items);
            }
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
