//! The file of one run of the key index: a header, groups of blocks of rows with a Bloom filter
//! block after each group, a summary, and a last block that says where the summary starts. Only the
//! summary is kept in memory, with some of the fences that follow it.

use std::cell::RefCell;
use std::collections::BTreeMap;

use bytes::Buf;
use millrace_runtime::disk::{Access, BLOCK_BYTES};
use serde::{Deserialize, Serialize};

use super::row::{KeyRow, RowKey, RowKind};
use crate::codec;
use crate::dir::{Appender, Dir, Name};
use crate::error::{Damage, DamageKind, JobError, OpenError, ReadError};
use crate::format::{BLOCK, FRAME_HEADER_BYTES, FrameChecksum, is_block_boundary};
use crate::index::block_cache::BlockCache;
use crate::index::fences::{self, FenceWriter, Fences};
use crate::index::run::{block_checksum, decode_frame, put_difference, take_difference};

const CHECKSUM_BYTES: usize = 4;
const BLOCK_HEADER_BYTES: usize = CHECKSUM_BYTES + 2;
const ROW_BYTES_MAX: usize = 1 + 16 + 4 * 10;
const KINDS: [RowKind; 3] = [RowKind::Record, RowKind::Tentative, RowKind::Head];
const HAS_STREAM: u8 = 4;
const HAS_KEY: u8 = 8;

const FILTER_BITS: u64 = 8 * (BLOCK_BYTES - CHECKSUM_BYTES) as u64;
/// Twelve bits a key, and eight probes, pass about one absent key in 300.
const FILTER_KEYS: usize = FILTER_BITS as usize / 12;
const FILTER_PROBES: u64 = 8;
const FENCES_PER_FRAME: usize = 1024;
const FRAME_BYTES_MAX: u64 = 41 * FENCES_PER_FRAME as u64;

/// A [`RowKey`] without the padding that a `u128` brings.
pub(crate) type Fence = [u64; 4];

impl fences::Summary for Fence {
    fn of(page: &[Self]) -> Self {
        page[0]
    }

    fn follows(&self, before: Option<&Self>) -> bool {
        before < Some(self)
    }
}

fn fence_of((stream, key, order): RowKey) -> Fence {
    [stream, (key >> 64) as u64, key as u64, order]
}

/// What a run holds of one stream.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub(crate) struct StreamRows {
    pub rows: u64,
    /// The rows that go once their offsets are trimmed, and the range of those offsets.
    pub trimmable_rows: u64,
    pub offset_min: u64,
    pub offset_max: u64,
}

#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Summary {
    /// For each group, the count of the blocks of rows up to its end.
    group_ends: Vec<usize>,
    last: Option<RowKey>,
    pub streams: BTreeMap<u64, StreamRows>,
}

pub(crate) struct KeyRun {
    pub id: u64,
    pub bytes: u64,
    pub summary: Summary,
    /// The first key of each block of rows.
    pub fences: Fences<Fence>,
}

impl KeyRun {
    pub async fn load(dir: &Dir, id: u64, bytes: u64) -> Result<Self, OpenError> {
        let name = Name::Keys(id);
        let handle = dir.open(name, Access::Read).await?;
        dir.check_header(name, Some(id), &handle.read(0, BLOCK_BYTES).await?)?;
        let damaged = |position| dir.damage(name, position, DamageKind::Index);
        let end = bytes.saturating_sub(BLOCK);
        let footer = handle.read(end, BLOCK_BYTES).await?;
        let start = decode_frame(id, &footer).filter(|start| is_block_boundary(*start));
        let start = start.ok_or_else(|| damaged(end))?;
        let header = handle
            .read_range(start, end.min(start + FRAME_HEADER_BYTES as u64))
            .await?;
        let payload_bytes = header.first_chunk().map_or(0, FrameChecksum::payload_bytes);
        let mut at = end.min(start + (FRAME_HEADER_BYTES + payload_bytes) as u64);
        let summary = decode_frame::<Summary>(id, &handle.read_range(start, at).await?);
        let summary = summary.ok_or_else(|| damaged(start))?;
        let blocks = *summary.group_ends.last().ok_or_else(|| damaged(start))?;
        let mut fences = Fences::new(dir, name);
        while fences.len() < blocks {
            let within = at..end.min(at + FRAME_BYTES_MAX);
            at = (fences.load_frame(&handle, within).await?).ok_or_else(|| damaged(start))?;
        }
        let run = Self {
            id,
            bytes,
            summary,
            fences,
        };
        Ok(Some(run)
            .filter(Self::is_sound)
            .ok_or_else(|| damaged(start))?)
    }

    pub fn memory_bytes(&self) -> usize {
        let Summary {
            group_ends,
            streams,
            ..
        } = &self.summary;
        self.fences.memory_bytes() + size_of_val(&group_ends[..]) + streams.len() * 80
    }

    fn is_sound(&self) -> bool {
        let is_possible =
            |counts: &StreamRows| counts.trimmable_rows <= counts.rows && counts.rows <= self.bytes;
        self.summary.group_ends.is_sorted()
            && self.summary.group_ends.last() == Some(&self.fences.len())
            && self.summary.streams.values().all(is_possible)
    }

    /// Checks that a block's rows rise from its fence to below the next, as a merge needs. `fences`
    /// is the page that has its fence.
    pub fn check_order(
        &self,
        dir: &Dir,
        block: usize,
        fences: &[Fence],
        rows: &[KeyRow],
    ) -> Result<(), Damage> {
        let keys = || rows.iter().map(|row| fence_of(row.sort_key()));
        let (page, at) = self.fences.locate(block);
        let next = fences
            .get(at + 1)
            .or(self.fences.summary(page + 1))
            .copied();
        let is_in_order =
            keys().next() == Some(fences[at]) && keys().chain(next).is_sorted_by(|a, b| a < b);
        is_in_order
            .then_some(())
            .ok_or_else(|| self.damage(dir, self.file_block_of(block)))
    }

    /// The count of blocks of rows.
    pub fn blocks(&self) -> usize {
        self.fences.len()
    }

    /// The count of the blocks whose first key is at most `key`.
    pub async fn blocks_through(
        &self,
        dir: &Dir,
        cache: &RefCell<BlockCache<Fence>>,
        key: RowKey,
    ) -> Result<usize, ReadError> {
        let key = fence_of(key);
        let Some(page) = (self.fences.count_pages(|first| *first <= key)).checked_sub(1) else {
            return Ok(0);
        };
        let fences = self.fences.page(dir, Some(cache), page).await?;
        Ok(self.fences.first_block(page) + fences.partition_point(|first| *first <= key))
    }

    pub fn ends_before(&self, key: RowKey) -> bool {
        self.summary.last < Some(key)
    }

    fn group_of(&self, block: usize) -> usize {
        self.summary.group_ends.partition_point(|end| *end <= block)
    }

    /// Where a block of rows lies, in blocks from the start of the file.
    pub fn file_block_of(&self, block: usize) -> usize {
        1 + block + self.group_of(block)
    }

    /// Where the filter lies that covers a block of rows. It follows the last block of its group.
    pub fn filter_block_of(&self, block: usize) -> usize {
        let group = self.group_of(block);
        1 + self.summary.group_ends[group] + group
    }

    fn damage(&self, dir: &Dir, file_block: usize) -> Damage {
        dir.damage(
            Name::Keys(self.id),
            file_block as u64 * BLOCK,
            DamageKind::Index,
        )
    }

    /// The block at the front of `bytes`, if it is what was written to `file_block`.
    pub fn verify<'a>(
        &self,
        dir: &Dir,
        file_block: usize,
        bytes: &'a [u8],
    ) -> Result<&'a [u8], Damage> {
        let is_sound =
            |block: &&[u8]| block_checksum(self.id, file_block, block) == (&block[..]).get_u32_le();
        let block = bytes.get(..BLOCK_BYTES).filter(is_sound);
        block.ok_or_else(|| self.damage(dir, file_block))
    }

    /// Visits the rows of a verified block for as long as `visit` asks for more.
    pub fn decode(
        &self,
        dir: &Dir,
        file_block: usize,
        block: &[u8],
        visit: impl FnMut(KeyRow) -> bool,
    ) -> Result<(), Damage> {
        decode_rows(block, visit).ok_or_else(|| self.damage(dir, file_block))
    }
}

/// What the first row of a block is a difference from.
const ZERO: KeyRow = KeyRow {
    stream: 0,
    key: 0,
    order: 0,
    offset: 0,
    value: 0,
    kind: RowKind::Record,
};

fn decode_rows(block: &[u8], mut visit: impl FnMut(KeyRow) -> bool) -> Option<()> {
    let mut bytes = &block[CHECKSUM_BYTES..];
    let mut row = ZERO;
    for _ in 0..bytes.get_u16_le() {
        let flags = *bytes.split_off_first()?;
        row.kind = *KINDS.get(usize::from(flags & 3))?;
        if flags & HAS_STREAM != 0 {
            row.stream = row.stream.wrapping_add_signed(take_difference(&mut bytes)?);
        }
        if flags & HAS_KEY != 0 {
            row.key = bytes.try_get_u128_le().ok()?;
        }
        for field in [&mut row.order, &mut row.offset, &mut row.value] {
            *field = field.wrapping_add_signed(take_difference(&mut bytes)?);
        }
        if !visit(row) {
            break;
        }
    }
    Some(())
}

fn encode_row(out: &mut Vec<u8>, row: &KeyRow, previous: &KeyRow) {
    let flags = out.len();
    out.push(row.kind as u8);
    if row.stream != previous.stream {
        out[flags] |= HAS_STREAM;
        put_difference(out, row.stream.wrapping_sub(previous.stream) as i64);
    }
    if row.key != previous.key {
        out[flags] |= HAS_KEY;
        out.extend_from_slice(&row.key.to_le_bytes());
    }
    put_difference(out, row.order.wrapping_sub(previous.order) as i64);
    put_difference(out, row.offset.wrapping_sub(previous.offset) as i64);
    put_difference(out, row.value.wrapping_sub(previous.value) as i64);
}

/// The bytes and masks of a key's bits in a filter block. Keys need not be hashes already.
fn probes(stream: u64, key: u128) -> impl Iterator<Item = (usize, u8)> {
    let mix = |number: u64| {
        let product = u128::from(number ^ 0x2d35_8dcc_aa6c_78a5) * 0x9e37_79b9_7f4a_7c15;
        product as u64 ^ (product >> 64) as u64
    };
    let first = mix(mix(mix(stream) ^ (key >> 64) as u64) ^ key as u64);
    let step = mix(first);
    (0..FILTER_PROBES).map(move |probe| {
        let bit = ((first.wrapping_add(step.wrapping_mul(probe)) >> 32) * FILTER_BITS) >> 32;
        (CHECKSUM_BYTES + bit as usize / 8, 1 << (bit % 8))
    })
}

/// Whether the group that a verified filter block covers could hold a key.
pub(crate) fn may_hold(filter: &[u8], stream: u64, key: u128) -> bool {
    probes(stream, key).all(|(byte, mask)| filter[byte] & mask != 0)
}

/// Writes a run. The file is made when the first block is ready.
pub(crate) struct KeyRunWriter {
    id: u64,
    summary: Summary,
    fences: FenceWriter<Fence>,
    file: Option<Appender>,
    block: Vec<u8>,
    count: u16,
    last: Option<KeyRow>,
    filter: Vec<u8>,
    filter_keys: usize,
}

impl KeyRunWriter {
    pub fn new(dir: &Dir, id: u64) -> Self {
        Self {
            id,
            summary: Summary::default(),
            fences: FenceWriter::new(dir, Name::Keys(id)),
            file: None,
            block: vec![0; BLOCK_HEADER_BYTES],
            count: 0,
            last: None,
            filter: Vec::new(),
            filter_keys: 0,
        }
    }

    pub fn last(&self) -> Option<RowKey> {
        self.last.as_ref().map(KeyRow::sort_key)
    }

    /// Adds rows whose keys rise.
    pub async fn extend(&mut self, dir: &Dir, rows: &[KeyRow]) -> Result<(), JobError> {
        for row in rows {
            self.push(row);
            if self.block.len() + ROW_BYTES_MAX > BLOCK_BYTES {
                self.end_block(dir).await?;
                if self.filter_keys >= FILTER_KEYS {
                    self.end_group(dir).await?;
                }
            }
        }
        Ok(())
    }

    fn push(&mut self, row: &KeyRow) {
        assert!(self.last() < Some(row.sort_key()), "a run's keys rise");
        let is_new_key = !self.last.is_some_and(|last| last.has_key_of(row));
        self.count_last(is_new_key);
        if is_new_key || self.filter_keys == 0 {
            self.filter.resize(BLOCK_BYTES, 0);
            probes(row.stream, row.key).for_each(|(byte, mask)| self.filter[byte] |= mask);
            self.filter_keys += 1;
        }
        if self.count == 0 {
            self.fences.push(fence_of(row.sort_key()));
        }
        let previous = self.last.filter(|_| self.count > 0).unwrap_or(ZERO);
        encode_row(&mut self.block, row, &previous);
        self.count += 1;
        self.last = Some(*row);
    }

    /// Enters the last row in the summary, now that it is known whether it ends its key.
    fn count_last(&mut self, ends_key: bool) {
        let Some(row) = self.last else { return };
        let counts = self.summary.streams.entry(row.stream).or_default();
        counts.rows += 1;
        if !(ends_key && row.kind == RowKind::Head) {
            if counts.trimmable_rows == 0 || row.offset < counts.offset_min {
                counts.offset_min = row.offset;
            }
            counts.offset_max = counts.offset_max.max(row.offset);
            counts.trimmable_rows += 1;
        }
    }

    async fn put_block(&mut self, dir: &Dir, mut block: Vec<u8>) -> Result<(), JobError> {
        let id = self.id;
        let file = match &mut self.file {
            Some(file) => file,
            none => none.insert(Appender::create(dir, Name::Keys(id), id, 0).await?),
        };
        file.pad_to_block();
        block.resize(BLOCK_BYTES, 0);
        let checksum = block_checksum(id, (file.position() / BLOCK) as usize, &block);
        block[..CHECKSUM_BYTES].copy_from_slice(&checksum.to_le_bytes());
        Ok(file.put(&block).await?)
    }

    async fn end_block(&mut self, dir: &Dir) -> Result<(), JobError> {
        let mut next = Vec::with_capacity(BLOCK_BYTES);
        next.resize(BLOCK_HEADER_BYTES, 0);
        let mut block = std::mem::replace(&mut self.block, next);
        let count = std::mem::take(&mut self.count);
        block[CHECKSUM_BYTES..BLOCK_HEADER_BYTES].copy_from_slice(&count.to_le_bytes());
        self.put_block(dir, block).await
    }

    async fn end_group(&mut self, dir: &Dir) -> Result<(), JobError> {
        self.summary.group_ends.push(self.fences.len());
        self.filter_keys = 0;
        let filter = std::mem::take(&mut self.filter);
        self.put_block(dir, filter).await
    }

    /// Makes the contents durable. There is no run if there were no rows.
    pub async fn finish(mut self, dir: &Dir) -> Result<Option<KeyRun>, JobError> {
        self.count_last(true);
        self.summary.last = self.last();
        if self.count > 0 {
            self.end_block(dir).await?;
        }
        if self.filter_keys > 0 {
            self.end_group(dir).await?;
        }
        let (Some(mut file), id, summary) = (self.file, self.id, self.summary) else {
            return Ok(None);
        };
        let start = file.position();
        file.put_frame(id, &summary.encode().await).await?;
        let fences = self.fences.write(&mut file, FENCES_PER_FRAME).await?;
        file.pad_to_block();
        file.put_frame(id, &codec::append(&start, Vec::new()))
            .await?;
        file.pad_to_block();
        let bytes = file.finish().await?;
        Ok(Some(KeyRun {
            id,
            bytes,
            summary,
            fences,
        }))
    }
}

impl Summary {
    /// As postcard would, a slice at a time.
    async fn encode(&self) -> Vec<u8> {
        let bytes = codec::append_all(self.group_ends.iter(), Vec::new()).await;
        codec::append_all(self.streams.iter(), codec::append(&self.last, bytes)).await
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_full_filter_passes_every_key_in_it_and_under_one_other_in_a_hundred() {
        let mut filter = vec![0; BLOCK_BYTES];
        let held = 0..FILTER_KEYS as u128;
        for (byte, mask) in held.clone().flat_map(|key| probes(7, key)) {
            filter[byte] |= mask;
        }
        assert!(held.clone().all(|key| may_hold(&filter, 7, key)));
        let others = (held.end..held.end + 20_000).filter(|key| may_hold(&filter, 7, *key));
        assert!(others.count() < 200);
    }
}
