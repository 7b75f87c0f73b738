//! The file of one run: a header, blocks of items in key order, summaries, and a footer that lists
//! the sections. Only summaries are kept in memory.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::{Range, RangeInclusive};

use bytes::Buf;
use millrace_runtime::disk::{Access, BLOCK_BYTES};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::fences::{FenceWriter, Fences, Summary};
use super::item::Item;
use crate::api::{ENTRY_BYTES_MAX, Key, StreamPosition};
use crate::dir::{Appender, Dir, Name};
use crate::error::{Damage, DamageKind, JobError, OpenError};
use crate::format::{
    BLOCK, FILE_BYTES_MAX, NUMBER_MAX, Position, crc32c, crc32c_append, take_frame,
};
use crate::liveness::{Liveness, SIDE_STREAMS};

const BLOCK_HEADER_BYTES: usize = 6;
const FIELDS: usize = 8;
const ITEM_BYTES_MAX: usize = FIELDS * 10;

/// A reader skips the kinds of section that it does not know.
const ITEMS_SECTION: u32 = 1;
const FENCES_SECTION: u32 = 2;
const SEGMENTS_SECTION: u32 = 3;

#[derive(Serialize, Deserialize)]
struct Section {
    kind: u32,
    start: u64,
    end: u64,
}

/// What one block holds, which is enough to skip it.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Fence {
    pub first: Key,
    pub last: StreamPosition,
    pub timestamp_max: i64,
    pub segment_min: u64,
    pub segment_max: u64,
}

impl Summary for Fence {
    fn of(page: &[Self]) -> Self {
        page.iter().fold(page[0], |all, one| Self {
            first: all.first,
            last: one.last,
            timestamp_max: all.timestamp_max.max(one.timestamp_max),
            segment_min: all.segment_min.min(one.segment_min),
            segment_max: all.segment_max.max(one.segment_max),
        })
    }

    fn follows(&self, before: Option<&Self>) -> bool {
        before.is_none_or(|before| before.last_key() < self.first)
            && self.first <= self.last_key()
            && self.segment_min <= self.segment_max
    }
}

impl Fence {
    /// Whether these items are in order, can be read, and are the ones that it summarises.
    fn describes(&self, items: &[Item]) -> bool {
        let is_sound = |item: &Item| {
            (self.segment_min..=self.segment_max).contains(&item.position.segment)
                && item.place.stream.max(item.place.last_offset) < NUMBER_MAX
                && item.position.offset < FILE_BYTES_MAX
                && item.data_bytes as usize <= ENTRY_BYTES_MAX
        };
        items.first().map(Item::key) == Some(self.first)
            && items.last().map(Item::key) == Some(self.last_key())
            && items.is_sorted_by(|a, b| a.key() < b.key())
            && items.iter().all(is_sound)
    }

    /// Whether the block could hold an item of one of `segments`.
    pub fn touches(&self, segments: &BTreeSet<u64>) -> bool {
        segments
            .range(self.segment_min..=self.segment_max)
            .next()
            .is_some()
    }

    /// Whether the block could hold an item that is not dead.
    pub fn may_be_live(&self, liveness: &Liveness) -> bool {
        let first = liveness
            .streams
            .partition_point(|rule| rule.stream < self.first.0);
        (self.last.stream > liveness.stream_max && self.first.0 < SIDE_STREAMS)
            || liveness.has_range_in(self.first, self.last_key())
            || liveness
                .streams
                .get(first)
                .is_some_and(|rule| (rule.stream, rule.start_offset) <= self.last_key())
    }

    pub fn last_key(&self) -> Key {
        (self.last.stream, self.last.last_offset)
    }
}

pub(crate) struct Run {
    pub id: u64,
    pub bytes: u64,
    pub fences: Fences<Fence>,
    /// How many items lie in each segment.
    pub segments: BTreeMap<u64, u64>,
}

impl Run {
    pub async fn load(dir: &Dir, id: u64, bytes: u64) -> Result<Self, OpenError> {
        let name = Name::Run(id);
        let handle = dir.open(name, Access::Read).await?;
        dir.check_header(name, Some(id), &handle.read(0, BLOCK_BYTES).await?)?;
        let damaged = |position| dir.damage(name, position, DamageKind::Index);
        let footer_start = bytes.saturating_sub(BLOCK);
        let footer = handle.read(footer_start, BLOCK_BYTES).await?;
        let sections: Vec<Section> =
            decode_frame(id, &footer).ok_or_else(|| damaged(footer_start))?;
        let range = |kind| {
            let section = sections.iter().find(|section| section.kind == kind);
            let section = section.filter(|it| it.start <= it.end && it.end <= bytes);
            section
                .map(|it| it.start..it.end)
                .ok_or_else(|| damaged(footer_start))
        };
        let (within, mut fences) = (range(FENCES_SECTION)?, Fences::new(dir, name));
        let loaded = fences.load_frame(&handle, within.clone()).await?;
        loaded.ok_or_else(|| damaged(within.start))?;
        let Range { start, end } = range(SEGMENTS_SECTION)?;
        let section = handle.read_range(start, end).await?;
        let segments = decode_frame::<BTreeMap<u64, u64>>(id, &section)
            .filter(|segments| segments.values().all(|items| *items <= bytes))
            .ok_or_else(|| damaged(start))?;
        Ok(Self {
            id,
            bytes,
            fences,
            segments,
        })
    }

    pub fn memory_bytes(&self) -> usize {
        self.fences.memory_bytes() + self.segments.len() * 32
    }

    /// The pages of fences whose blocks can hold `keys`.
    pub fn pages_of(&self, keys: &RangeInclusive<Key>) -> Range<usize> {
        self.fences
            .count_pages(|page| page.last_key() < *keys.start())
            ..self.fences.count_pages(|page| page.first <= *keys.end())
    }

    pub fn block_position(block: usize) -> u64 {
        (block as u64 + 1) * BLOCK
    }

    /// The items of a block, from the front of `bytes`.
    pub fn decode_block(
        &self,
        dir: &Dir,
        block: usize,
        fence: &Fence,
        bytes: &[u8],
    ) -> Result<Vec<Item>, Damage> {
        let items = decode_block(self.id, block, bytes);
        let items = items.filter(|items| fence.describes(items));
        items.ok_or_else(|| {
            dir.damage(
                Name::Run(self.id),
                Self::block_position(block),
                DamageKind::Index,
            )
        })
    }
}

/// Those of a page's blocks that can hold `keys`.
pub(crate) fn blocks_of(page: &[Fence], keys: &RangeInclusive<Key>) -> Range<usize> {
    page.partition_point(|fence| fence.last_key() < *keys.start())
        ..page.partition_point(|fence| fence.first <= *keys.end())
}

pub(super) fn decode_frame<T: DeserializeOwned>(id: u64, mut bytes: &[u8]) -> Option<T> {
    postcard::from_bytes(take_frame(id, &mut bytes)?).ok()
}

pub(super) fn block_checksum(id: u64, block: usize, bytes: &[u8]) -> u32 {
    let seed = crc32c_append(crc32c(&id.to_le_bytes()), &(block as u64).to_le_bytes());
    crc32c_append(seed, &bytes[4..])
}

fn to_fields(item: &Item) -> [u64; FIELDS] {
    let Item {
        place,
        position,
        data_bytes,
    } = item;
    [
        place.stream,
        place.last_offset,
        place.append_ms as u64,
        place.timestamp_max as u64,
        place.stream_bytes,
        position.segment,
        position.offset,
        u64::from(*data_bytes),
    ]
}

fn from_fields(fields: [u64; FIELDS]) -> Item {
    let [
        stream,
        last_offset,
        append_ms,
        timestamp_max,
        stream_bytes,
        segment,
        offset,
        data_bytes,
    ] = fields;
    let (append_ms, timestamp_max) = (append_ms as i64, timestamp_max as i64);
    Item {
        place: StreamPosition {
            stream,
            last_offset,
            append_ms,
            timestamp_max,
            stream_bytes,
        },
        position: Position { segment, offset },
        data_bytes: data_bytes as u32,
    }
}

pub(super) fn put_difference(out: &mut Vec<u8>, difference: i64) {
    let mut zigzag = ((difference << 1) ^ (difference >> 63)) as u64;
    while zigzag >= 0x80 {
        out.push(zigzag as u8 | 0x80);
        zigzag >>= 7;
    }
    out.push(zigzag as u8);
}

#[inline(always)]
pub(super) fn take_difference(bytes: &mut &[u8]) -> Option<i64> {
    let mut byte = *bytes.split_off_first()?;
    let (mut zigzag, mut shift) = (u64::from(byte & 0x7f), 0);
    while byte >= 0x80 {
        (byte, shift) = (*bytes.split_off_first()?, shift + 7);
        zigzag |= u64::from(byte & 0x7f).checked_shl(shift)?;
    }
    Some((zigzag >> 1) as i64 ^ -((zigzag & 1) as i64))
}

fn decode_block(id: u64, block: usize, bytes: &[u8]) -> Option<Vec<Item>> {
    let mut bytes = bytes.get(..BLOCK_BYTES)?;
    if block_checksum(id, block, bytes) != bytes.get_u32_le() {
        return None;
    }
    let count = bytes.get_u16_le();
    let mut items = Vec::with_capacity(count.into());
    let mut fields = [0u64; FIELDS];
    for _ in 0..count {
        for field in &mut fields {
            *field = field.wrapping_add_signed(take_difference(&mut bytes)?);
        }
        items.push(from_fields(fields));
    }
    Some(items)
}

/// Writes a run. The file is made when the first block is ready.
pub(crate) struct RunWriter<'a> {
    dir: &'a Dir,
    id: u64,
    fences: FenceWriter<Fence>,
    /// Of the block being filled, or else of the last.
    fence: Option<Fence>,
    segments: BTreeMap<u64, u64>,
    file: Option<Appender>,
    block: Vec<u8>,
    count: u16,
    previous: [u64; FIELDS],
}

impl<'a> RunWriter<'a> {
    pub fn new(dir: &'a Dir, id: u64) -> Self {
        Self {
            dir,
            id,
            fences: FenceWriter::new(dir, Name::Run(id)),
            fence: None,
            segments: BTreeMap::new(),
            file: None,
            block: vec![0; BLOCK_HEADER_BYTES],
            count: 0,
            previous: [0; FIELDS],
        }
    }

    /// Adds items in key order. A key is kept once, however often a peer sent it.
    pub async fn extend(&mut self, items: &[Item]) -> Result<(), JobError> {
        for item in items {
            self.push(item);
            if self.block.len() + ITEM_BYTES_MAX > BLOCK_BYTES {
                self.end_block().await?;
            }
        }
        Ok(())
    }

    fn push(&mut self, item: &Item) {
        let segment = item.position.segment;
        let last_key = self.fence.as_ref().map(Fence::last_key);
        assert!(last_key <= Some(item.key()), "a run's keys rise");
        if last_key == Some(item.key()) {
            return;
        }
        match self.fence.as_mut().filter(|_| self.count > 0) {
            Some(fence) => {
                fence.last = item.place;
                fence.timestamp_max = fence.timestamp_max.max(item.place.timestamp_max);
                fence.segment_min = fence.segment_min.min(segment);
                fence.segment_max = fence.segment_max.max(segment);
            }
            None => {
                self.fence = Some(Fence {
                    first: item.key(),
                    last: item.place,
                    timestamp_max: item.place.timestamp_max,
                    segment_min: segment,
                    segment_max: segment,
                })
            }
        }
        let fields = to_fields(item);
        for (field, previous) in fields.iter().zip(self.previous) {
            put_difference(&mut self.block, field.wrapping_sub(previous) as i64);
        }
        self.previous = fields;
        self.count += 1;
        *self.segments.entry(segment).or_default() += 1;
    }

    async fn end_block(&mut self) -> Result<(), JobError> {
        let id = self.id;
        self.block.resize(BLOCK_BYTES, 0);
        self.block[4..BLOCK_HEADER_BYTES].copy_from_slice(&self.count.to_le_bytes());
        let checksum = block_checksum(id, self.fences.len(), &self.block);
        self.fences.push(self.fence.expect("a block has items"));
        self.block[..4].copy_from_slice(&checksum.to_le_bytes());
        let file = match &mut self.file {
            Some(file) => file,
            none => none.insert(Appender::create(self.dir, Name::Run(id), id, 0).await?),
        };
        file.pad_to_block();
        file.put(&self.block).await?;
        self.block.truncate(BLOCK_HEADER_BYTES);
        (self.count, self.previous) = (0, [0; FIELDS]);
        Ok(())
    }

    /// Makes the contents durable. There is no run if there were no items.
    pub async fn finish(mut self) -> Result<Option<Run>, JobError> {
        if self.count > 0 {
            self.end_block().await?;
        }
        let (Some(mut file), id, segments) = (self.file, self.id, self.segments) else {
            return Ok(None);
        };
        let items_end = file.position();
        let fences = self.fences.write(&mut file, usize::MAX).await?;
        let fences_end = file.position();
        file.put_frame(
            id,
            &postcard::to_stdvec(&segments).expect("summaries are plain data"),
        )
        .await?;
        let section = |kind, start, end| Section { kind, start, end };
        let sections = [
            section(ITEMS_SECTION, BLOCK, items_end),
            section(FENCES_SECTION, items_end, fences_end),
            section(SEGMENTS_SECTION, fences_end, file.position()),
        ];
        file.pad_to_block();
        file.put_frame(
            id,
            &postcard::to_stdvec(&sections[..]).expect("sections are plain data"),
        )
        .await?;
        file.pad_to_block();
        let bytes = file.finish().await?;
        Ok(Some(Run {
            id,
            bytes,
            fences,
            segments,
        }))
    }
}
