//! Walks whole runs of the key index together in order, leaving the cache to readers.

use std::collections::VecDeque;
use std::rc::Rc;

use millrace_runtime::disk::{BLOCK_BYTES, ReadBuffer};

use super::row::KeyRow;
use super::run::{Fence, KeyRun};
use crate::dir::{Dir, Name};
use crate::error::ReadError;
use crate::format::BLOCK;

const READ_AHEAD_BLOCKS: usize = 32;

/// Reads the blocks of one run in turn.
pub(crate) struct RunReader {
    run: Rc<KeyRun>,
    next_block: usize,
    /// The page of fences that was read last, and its number.
    page: Option<(usize, Rc<Vec<Fence>>)>,
    /// The last read, and the block of the file that it starts at.
    ahead: Option<(usize, ReadBuffer)>,
}

impl RunReader {
    pub fn new(run: Rc<KeyRun>) -> Self {
        Self {
            run,
            next_block: 0,
            page: None,
            ahead: None,
        }
    }

    async fn block(&mut self, dir: &Dir, file_block: usize) -> Result<&[u8], ReadError> {
        let ahead = match self.ahead.take() {
            Some(ahead) if (ahead.0..ahead.0 + READ_AHEAD_BLOCKS).contains(&file_block) => ahead,
            _ => {
                let start = file_block as u64 * BLOCK;
                let left = self.run.bytes.saturating_sub(start) as usize;
                let bytes = left.clamp(BLOCK_BYTES, READ_AHEAD_BLOCKS * BLOCK_BYTES);
                let handle = dir.reader(Name::Keys(self.run.id)).await?;
                (file_block, handle.read(start, bytes).await?)
            }
        };
        let (first, buffer) = self.ahead.insert(ahead);
        let bytes = buffer.get((file_block - *first) * BLOCK_BYTES..);
        Ok(self
            .run
            .verify(dir, file_block, bytes.unwrap_or_default())?)
    }

    /// The rows of the next block. After an error the walk can go on without that block.
    pub async fn next(&mut self, dir: &Dir) -> Result<Option<Vec<KeyRow>>, ReadError> {
        let (run, block) = (self.run.clone(), self.next_block);
        if block == run.blocks() {
            return Ok(None);
        }
        self.next_block += 1;
        let (file_block, mut rows) = (run.file_block_of(block), Vec::new());
        run.decode(dir, file_block, self.block(dir, file_block).await?, |row| {
            rows.push(row);
            true
        })?;
        let (page, _) = run.fences.locate(block);
        let fences = match self.page.take() {
            Some((number, fences)) if number == page => fences,
            _ => run.fences.page(dir, None, page).await?,
        };
        run.check_order(dir, block, &self.page.insert((page, fences)).1, &rows)?;
        Ok(Some(rows))
    }

    /// Verifies the filter that follows the block just read, if one does.
    pub async fn check_filter(&mut self, dir: &Dir) -> Result<(), ReadError> {
        let block = self.next_block - 1;
        let file_block = self.run.filter_block_of(block);
        if file_block == self.run.file_block_of(block) + 1 {
            self.block(dir, file_block).await?;
        }
        Ok(())
    }
}

/// The rows of several runs. Rows with the same sort key are adjacent, by rising offset.
pub(crate) struct KeyCursor(Vec<(RunReader, VecDeque<KeyRow>)>);

impl KeyCursor {
    pub fn new(runs: &[Rc<KeyRun>]) -> Self {
        let start = |run: &Rc<KeyRun>| (RunReader::new(run.clone()), VecDeque::new());
        Self(runs.iter().map(start).collect())
    }

    /// The next few rows, or none at the end.
    pub async fn next(&mut self, dir: &Dir) -> Result<Vec<KeyRow>, ReadError> {
        for (reader, rows) in &mut self.0 {
            if rows.is_empty() {
                *rows = reader.next(dir).await?.unwrap_or_default().into();
            }
        }
        self.0.retain(|(_, rows)| !rows.is_empty());
        let mut merged = Vec::new();
        while let Some(least) = (self.0.iter_mut().map(|(_, rows)| rows))
            .min_by_key(|rows| (rows[0].sort_key(), rows[0].offset))
        {
            merged.extend(least.pop_front());
            if least.is_empty() {
                break;
            }
        }
        Ok(merged)
    }
}
