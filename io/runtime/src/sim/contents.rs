//! The bytes of one simulated file: what a read sees, what is durable, and the writes in between.
//!
//! Blocks are shared between those views and between copies of a disk. Zeros are not stored.

use std::collections::BTreeMap;
use std::rc::Rc;

use fastrand::Rng;

use super::counters::Counters;
use crate::disk::BLOCK_BYTES;

const BLOCK: u64 = BLOCK_BYTES as u64;
const SECTOR_BYTES: usize = 512;
static ZEROS: [u8; BLOCK_BYTES] = [0; BLOCK_BYTES];

/// `None` is a block of zeros.
pub(super) type Block = Option<Rc<[u8]>>;

fn block_of(bytes: &[u8]) -> Block {
    (bytes != ZEROS).then(|| Rc::from(bytes))
}

/// The blocks of one write, each with its number in the file.
#[derive(Clone)]
pub(super) struct Write(Vec<(u64, Block)>);

impl Write {
    pub(super) fn new(position: u64, bytes: &[u8]) -> Self {
        Self(
            (position / BLOCK..)
                .zip(bytes.chunks(BLOCK_BYTES).map(block_of))
                .collect(),
        )
    }

    pub(super) fn end(&self) -> u64 {
        self.0.last().map_or(0, |(number, _)| (number + 1) * BLOCK)
    }

    pub(super) fn blocks(&self) -> usize {
        self.0.len()
    }

    /// Its position and its bytes.
    pub(super) fn into_parts(self) -> (u64, Vec<u8>) {
        let blocks = (self.0.iter()).map(|(_, block)| block.as_deref().unwrap_or(&ZEROS));
        let position = self.0.first().map_or(0, |(number, _)| number * BLOCK);
        (position, Vec::from_iter(blocks).concat())
    }

    /// Keeps the first `blocks`, and returns the rest.
    pub(super) fn split_off(&mut self, blocks: usize) -> Self {
        Self(self.0.split_off(blocks))
    }

    /// What is left when only some sectors reach `base`: none, all, a prefix, all but one, whole
    /// blocks, or any subset.
    fn interrupted(&self, base: &Image, rng: &mut Rng, counters: &mut Counters) -> Write {
        let per_block = BLOCK_BYTES / SECTOR_BYTES;
        let manner = rng.u8(..8);
        if manner < 2 || self.0.is_empty() {
            counters.writes_dropped += 1;
            return Write(Vec::new());
        }
        if manner < 4 {
            counters.writes_kept += 1;
            return self.clone();
        }
        counters.writes_torn += 1;
        let pivot = rng.usize(..self.0.len() * per_block);
        let mut blocks = Vec::new();
        for (nth, (number, block)) in self.0.iter().enumerate() {
            let new = block.as_deref().unwrap_or(&ZEROS);
            let mut bytes = base.block(*number).to_vec();
            let whole_block = rng.bool();
            for sector in 0..per_block {
                let lands = match manner {
                    4 => nth * per_block + sector < pivot,
                    5 => nth * per_block + sector != pivot,
                    6 => whole_block,
                    _ => rng.bool(),
                };
                if lands {
                    let range = sector * SECTOR_BYTES..(sector + 1) * SECTOR_BYTES;
                    bytes[range.clone()].copy_from_slice(&new[range]);
                }
            }
            blocks.push((*number, block_of(&bytes)));
        }
        Write(blocks)
    }
}

#[derive(Clone, Default)]
struct Image {
    blocks: BTreeMap<u64, Rc<[u8]>>,
    size: u64,
}

impl Image {
    fn block(&self, number: u64) -> &[u8] {
        self.blocks.get(&number).map_or(&ZEROS, |block| block)
    }

    fn apply(&mut self, write: &Write) {
        for (number, block) in &write.0 {
            match block {
                Some(block) => self.blocks.insert(*number, block.clone()),
                None => self.blocks.remove(number),
            };
        }
        self.size = self.size.max(write.end());
    }

    fn patch(&mut self, mut position: u64, mut bytes: &[u8]) {
        while !bytes.is_empty() {
            let (number, start) = (position / BLOCK, (position % BLOCK) as usize);
            let length = bytes.len().min(BLOCK_BYTES - start);
            let mut block = self.block(number).to_vec();
            block[start..start + length].copy_from_slice(&bytes[..length]);
            self.blocks.insert(number, block.into());
            position += length as u64;
            bytes = &bytes[length..];
        }
        self.size = self.size.max(position);
    }

    fn resize(&mut self, size: u64) {
        self.blocks.split_off(&size.div_ceil(BLOCK));
        self.patch(
            size,
            &ZEROS[..(size.next_multiple_of(BLOCK) - size) as usize],
        );
        self.size = size;
    }
}

/// The state of a file when a sync began, which is all that the sync promises.
#[derive(Clone, Copy)]
pub(super) struct SyncPoint {
    changes: u64,
    size: u64,
}

#[derive(Clone, Default)]
pub(super) struct Contents {
    visible: Image,
    durable: Image,
    /// Completed writes that no sync has covered, oldest first, each with its change number.
    unsynced: Vec<(u64, Write)>,
    /// What a power loss may bring back while the emptying of the file is unsynced.
    before_emptying: Option<Image>,
    emptied_at: u64,
    changes: u64,
}

impl Contents {
    pub(super) fn size(&self) -> u64 {
        self.visible.size
    }

    /// The positions of the blocks that hold anything but zeros.
    pub(super) fn written_blocks(&self) -> Vec<u64> {
        self.visible
            .blocks
            .keys()
            .map(|number| number * BLOCK)
            .collect()
    }

    /// `position` is the start of a block.
    pub(super) fn read(&self, position: u64, bytes_max: usize) -> Vec<u8> {
        let length = self.size().saturating_sub(position).min(bytes_max as u64);
        let mut bytes = vec![0; length.next_multiple_of(BLOCK) as usize];
        let first = position / BLOCK;
        for (number, block) in self
            .visible
            .blocks
            .range(first..first + length.div_ceil(BLOCK))
        {
            bytes[(number - first) as usize * BLOCK_BYTES..][..BLOCK_BYTES].copy_from_slice(block);
        }
        bytes.truncate(length as usize);
        bytes
    }

    pub(super) fn write(&mut self, write: Write) {
        self.visible.apply(&write);
        self.changes += 1;
        self.unsynced.push((self.changes, write));
    }

    pub(super) fn write_durably(&mut self, write: &Write) {
        self.visible.apply(write);
        self.durable.apply(write);
        self.before_emptying = None;
        let first = write.0.first().map_or(0, |(number, _)| *number);
        let covered = first..write.end() / BLOCK;
        for (_, older) in &mut self.unsynced {
            older.0.retain(|(number, _)| !covered.contains(number));
        }
    }

    /// A write that failed may still have changed any of its sectors.
    pub(super) fn write_partly(&mut self, write: &Write, rng: &mut Rng, counters: &mut Counters) {
        self.write(write.interrupted(&self.visible, rng, counters));
    }

    pub(super) fn grow(&mut self, size: u64) {
        self.visible.size = self.visible.size.max(size);
    }

    pub(super) fn empty(&mut self) {
        self.before_emptying
            .get_or_insert(std::mem::take(&mut self.durable));
        self.visible = Image::default();
        self.unsynced.clear();
        self.changes += 1;
        self.emptied_at = self.changes;
    }

    pub(super) fn has_unsynced(&self) -> bool {
        !self.unsynced.is_empty()
    }

    pub(super) fn sync_point(&self) -> SyncPoint {
        SyncPoint {
            changes: self.changes,
            size: self.size(),
        }
    }

    pub(super) fn sync(&mut self, point: SyncPoint) {
        if point.changes < self.emptied_at {
            return;
        }
        let covered = self
            .unsynced
            .partition_point(|(change, _)| *change <= point.changes);
        for (_, write) in self.unsynced.drain(..covered) {
            self.durable.apply(&write);
        }
        self.durable.size = self.durable.size.max(point.size.min(self.visible.size));
        self.before_emptying = None;
    }

    /// Settles every unsynced write by chance, for good.
    pub(super) fn lose_unsynced(&mut self, rng: &mut Rng, counters: &mut Counters) {
        let durable_size = self.durable.size;
        for (_, write) in std::mem::take(&mut self.unsynced) {
            self.durable
                .apply(&write.interrupted(&self.durable, rng, counters));
        }
        self.durable.size = durable_size;
        self.visible.blocks = self.durable.blocks.clone();
    }

    pub(super) fn power_loss(&mut self, rng: &mut Rng, counters: &mut Counters) {
        let (least, most) = (self.durable.size, self.visible.size);
        if self.unsynced.is_empty() && least == most && self.before_emptying.is_none() {
            return;
        }
        self.lose_unsynced(rng, counters);
        self.durable.resize(match rng.u8(..4) {
            0 => least,
            1 => (rng.u64(least..=most) / BLOCK * BLOCK).max(least),
            _ => most,
        });
        if let Some(old) = self.before_emptying.take().filter(|_| rng.bool()) {
            self.durable = old;
        }
        self.visible = self.durable.clone();
    }

    /// Changes the medium itself. An unsynced write of the same block carries the change too.
    pub(super) fn patch(&mut self, position: u64, bytes: &[u8]) {
        self.visible.patch(position, bytes);
        self.durable.patch(position, bytes);
        let patched = position / BLOCK..(position + bytes.len() as u64).div_ceil(BLOCK);
        for (number, block) in self.unsynced.iter_mut().flat_map(|(_, write)| &mut write.0) {
            if patched.contains(number) {
                *block = block_of(self.visible.block(*number));
            }
        }
    }

    /// Sets the size and makes everything durable.
    pub(super) fn resize(&mut self, size: u64) {
        self.sync(self.sync_point());
        self.visible.resize(size);
        self.durable.resize(size);
    }
}
