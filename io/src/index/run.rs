//! The file of one run: a header, blocks of items in key order, summaries, and a footer that lists
//! the sections. Only the summaries are kept in memory.

use std::collections::{BTreeMap, BTreeSet};

use bytes::Buf;
use millrace_runtime::disk::{Access, BLOCK_BYTES};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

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

impl Fence {
    fn is_sound(&self) -> bool {
        self.first <= self.last_key() && self.segment_min <= self.segment_max
    }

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
    pub fences: Vec<Fence>,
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
        let read = async |kind| {
            let section = sections.iter().find(|section| section.kind == kind);
            let section = section.filter(|it| it.start <= it.end && it.end <= bytes);
            let section = section.ok_or_else(|| damaged(footer_start))?;
            let aligned = section.start / BLOCK * BLOCK;
            let mut bytes = handle.read_range(aligned, section.end).await?;
            bytes.drain(..bytes.len().min((section.start - aligned) as usize));
            Ok::<_, OpenError>((section.start, bytes))
        };
        let (start, section) = read(FENCES_SECTION).await?;
        let fences = decode_frame::<Vec<Fence>>(id, &section)
            .filter(|fences| fences.iter().all(Fence::is_sound))
            .filter(|fences| fences.is_sorted_by(|a, b| a.last_key() < b.first))
            .ok_or_else(|| damaged(start))?;
        let (start, section) = read(SEGMENTS_SECTION).await?;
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

    /// The first block that can hold `key` or a later one.
    pub fn block_from(&self, key: Key) -> usize {
        self.fences.partition_point(|fence| fence.last_key() < key)
    }

    pub fn block_position(block: usize) -> u64 {
        (block as u64 + 1) * BLOCK
    }

    /// The items of a block, from the front of `bytes`.
    pub fn decode_block(&self, dir: &Dir, block: usize, bytes: &[u8]) -> Result<Vec<Item>, Damage> {
        let items = decode_block(self.id, block, bytes);
        let items = items.filter(|items| self.fences[block].describes(items));
        items.ok_or_else(|| {
            dir.damage(
                Name::Run(self.id),
                Self::block_position(block),
                DamageKind::Index,
            )
        })
    }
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

pub(super) fn take_difference(bytes: &mut &[u8]) -> Option<i64> {
    let (mut zigzag, mut shift) = (0, 0);
    loop {
        let byte = *bytes.split_off_first()?;
        zigzag |= u64::from(byte & 0x7f).checked_shl(shift)?;
        if byte < 0x80 {
            return Some((zigzag >> 1) as i64 ^ -((zigzag & 1) as i64));
        }
        shift += 7;
    }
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
    run: Run,
    file: Option<Appender>,
    block: Vec<u8>,
    count: u16,
    previous: [u64; FIELDS],
}

impl<'a> RunWriter<'a> {
    pub fn new(dir: &'a Dir, id: u64) -> Self {
        let run = Run {
            id,
            bytes: 0,
            fences: Vec::new(),
            segments: BTreeMap::new(),
        };
        Self {
            dir,
            run,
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
        let (fences, segment) = (&mut self.run.fences, item.position.segment);
        let last_key = fences.last().map(Fence::last_key);
        assert!(last_key <= Some(item.key()), "a run's keys rise");
        if last_key == Some(item.key()) {
            return;
        }
        match fences.last_mut().filter(|_| self.count > 0) {
            Some(fence) => {
                fence.last = item.place;
                fence.timestamp_max = fence.timestamp_max.max(item.place.timestamp_max);
                fence.segment_min = fence.segment_min.min(segment);
                fence.segment_max = fence.segment_max.max(segment);
            }
            None => fences.push(Fence {
                first: item.key(),
                last: item.place,
                timestamp_max: item.place.timestamp_max,
                segment_min: segment,
                segment_max: segment,
            }),
        }
        let fields = to_fields(item);
        for (field, previous) in fields.iter().zip(self.previous) {
            put_difference(&mut self.block, field.wrapping_sub(previous) as i64);
        }
        self.previous = fields;
        self.count += 1;
        *self.run.segments.entry(segment).or_default() += 1;
    }

    async fn end_block(&mut self) -> Result<(), JobError> {
        let id = self.run.id;
        self.block.resize(BLOCK_BYTES, 0);
        self.block[4..BLOCK_HEADER_BYTES].copy_from_slice(&self.count.to_le_bytes());
        let checksum = block_checksum(id, self.run.fences.len() - 1, &self.block);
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
        let (Some(mut file), mut run) = (self.file, self.run) else {
            return Ok(None);
        };
        let mut sections = vec![Section {
            kind: ITEMS_SECTION,
            start: BLOCK,
            end: file.position(),
        }];
        for (kind, payload) in [
            (FENCES_SECTION, postcard::to_stdvec(&run.fences)),
            (SEGMENTS_SECTION, postcard::to_stdvec(&run.segments)),
        ] {
            let start = file.position();
            file.put_frame(run.id, &payload.expect("summaries are plain data"))
                .await?;
            sections.push(Section {
                kind,
                start,
                end: file.position(),
            });
        }
        file.pad_to_block();
        file.put_frame(
            run.id,
            &postcard::to_stdvec(&sections).expect("sections are plain data"),
        )
        .await?;
        file.pad_to_block();
        run.bytes = file.finish().await?;
        run.fences.shrink_to_fit();
        Ok(Some(run))
    }
}
