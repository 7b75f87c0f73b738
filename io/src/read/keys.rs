//! Finds the rows of one key. The fences leave a block or two of each run, and the filters rule out
//! most runs without that block being read.

use std::ops::{Range, RangeInclusive};
use std::rc::Rc;

use millrace_runtime::disk::BLOCK_BYTES;

use crate::dir::Name;
use crate::error::ReadError;
use crate::format::BLOCK;
use crate::index::keys::row::{KeyRow, RowKey, sort};
use crate::index::keys::run::{KeyRun, may_hold};
use crate::shared::Shared;

/// One verified block of a run, through the cache.
async fn cached(
    shared: &Shared,
    run: &KeyRun,
    file_block: usize,
) -> Result<Rc<Vec<u8>>, ReadError> {
    if let Some(block) = shared.key_blocks.borrow_mut().get((run.id, file_block)) {
        return Ok(block);
    }
    let handle = shared.dir.reader(Name::Keys(run.id)).await?;
    let bytes = handle.read(file_block as u64 * BLOCK, BLOCK_BYTES).await?;
    let block = Rc::new(run.verify(&shared.dir, file_block, &bytes)?.to_vec());
    shared.count(|stats| stats.key_block_reads += 1);
    let mut cache = shared.key_blocks.borrow_mut();
    cache.insert((run.id, file_block), block.clone());
    Ok(block)
}

/// The blocks of `run` that can hold `keys`, which differ only in their order.
async fn blocks(
    shared: &Shared,
    run: &KeyRun,
    keys: &RangeInclusive<RowKey>,
) -> Result<Range<usize>, ReadError> {
    let (stream, key, _) = *keys.start();
    if run.ends_before(*keys.start()) || !run.summary.streams.contains_key(&stream) {
        return Ok(0..0);
    }
    let through = |key| run.blocks_through(&shared.dir, &shared.key_fences, key);
    let blocks = through(*keys.start()).await?.saturating_sub(1)..through(*keys.end()).await?;
    if blocks.len() == 1 {
        let filter = cached(shared, run, run.filter_block_of(blocks.start)).await?;
        if !may_hold(&filter, stream, key) {
            return Ok(0..0);
        }
    }
    Ok(blocks)
}

async fn visit(
    shared: &Shared,
    (run, block): (&KeyRun, usize),
    keys: &RangeInclusive<RowKey>,
    mut visitor: impl FnMut(KeyRow),
) -> Result<(), ReadError> {
    let file_block = run.file_block_of(block);
    let bytes = cached(shared, run, file_block).await?;
    Ok(run.decode(&shared.dir, file_block, &bytes, |row| {
        if keys.contains(&row.sort_key()) {
            visitor(row);
        }
        row.sort_key() < *keys.end()
    })?)
}

pub(crate) async fn first(
    shared: &Shared,
    mut keys: RangeInclusive<RowKey>,
    count: usize,
) -> Result<Vec<KeyRow>, ReadError> {
    if keys.is_empty() || count == 0 {
        return Ok(Vec::new());
    }
    // Taken with the version, before a checkpoint can move these rows into a newer run.
    let mut found = shared.key_rows.borrow().first(keys.clone(), count);
    let version = shared.version();
    for run in &version.key_runs {
        let before = found.len();
        for block in blocks(shared, run, &keys).await? {
            visit(shared, (run, block), &keys, |row| found.push(row)).await?;
            if found.len() - before >= count {
                break;
            }
        }
        if found.len() > before {
            sort(&mut found);
            found.truncate(count);
            if let Some(last) = found.get(count - 1) {
                keys = *keys.start()..=last.sort_key();
            }
        }
    }
    sort(&mut found);
    found.truncate(count);
    Ok(found)
}

pub(crate) async fn last(
    shared: &Shared,
    stream: u64,
    key: u128,
) -> Result<Option<KeyRow>, ReadError> {
    let keys = (stream, key, 0)..=(stream, key, u64::MAX);
    let mut best = shared.key_rows.borrow().last(keys.clone());
    let version = shared.version();
    for run in version.key_runs.iter().rev() {
        if let Some(block) = blocks(shared, run, &keys).await?.last() {
            let rank = |row: &KeyRow| (row.order, row.offset);
            let keep = |row| best = best.into_iter().chain([row]).max_by_key(rank);
            visit(shared, (run, block), &keys, keep).await?;
        }
    }
    Ok(best)
}
