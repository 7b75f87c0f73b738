//! A run's fences: one for each block, which says whether the block is worth reading.
//!
//! They grow with the log, so only a small run keeps them all in memory. A large one keeps one for
//! each page of them, and reads a page from its file when it is needed.

use std::cell::RefCell;
use std::ops::Range;
use std::rc::Rc;

use millrace_runtime::pace;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::block_cache::BlockCache;
use crate::codec;
use crate::dir::{Appender, Dir, Handle, Name};
use crate::error::{DamageKind, IoError, ReadError};
use crate::format::{FRAME_HEADER_BYTES, FrameChecksum, crc32c};

/// A power of two, so that pages divide the frames of a key run.
const PAGE_BLOCKS_MAX: usize = 128;
/// More than any page takes in its file.
const PAGE_BYTES_MAX: usize = 16 << 10;
const READ_BYTES: usize = 16 * PAGE_BYTES_MAX;

/// What describes one block, and can describe several.
pub(crate) trait Summary: Copy + Serialize + DeserializeOwned {
    /// Of these blocks together. Whoever wants one of them must want this.
    fn of(page: &[Self]) -> Self;

    /// Whether it is possible, after the block before.
    fn follows(&self, before: Option<&Self>) -> bool;
}

struct Page<F> {
    summary: F,
    /// Its place in the file.
    start: u64,
    bytes: u32,
    checksum: u32,
}

pub(crate) struct Fences<F> {
    name: Name,
    pages: Vec<Page<F>>,
    /// In each page but the last.
    page_blocks: usize,
    blocks: usize,
    last: Option<F>,
    /// Every page, or none.
    resident: Vec<Rc<Vec<F>>>,
    resident_blocks_max: usize,
}

fn decode<F: Summary>(bytes: &mut &[u8], count: usize) -> Option<Vec<F>> {
    let mut page = Vec::with_capacity(count);
    for _ in 0..count {
        page.push(codec::take(bytes)?);
    }
    Some(page)
}

impl<F: Summary> Fences<F> {
    pub fn new(dir: &Dir, name: Name) -> Self {
        let resident_blocks_max = dir.resident_blocks_max;
        Self {
            name,
            pages: Vec::new(),
            page_blocks: (resident_blocks_max.next_power_of_two()).clamp(2, PAGE_BLOCKS_MAX),
            blocks: 0,
            last: None,
            resident: Vec::new(),
            resident_blocks_max,
        }
    }

    /// How many there are: one for each block.
    pub fn len(&self) -> usize {
        self.blocks
    }

    pub fn memory_bytes(&self) -> usize {
        let resident = if self.resident.is_empty() {
            0
        } else {
            self.blocks
        };
        self.pages.capacity() * size_of::<Page<F>>() + resident * size_of::<F>()
    }

    /// `None` past the last page.
    pub fn summary(&self, page: usize) -> Option<&F> {
        self.pages.get(page).map(|page| &page.summary)
    }

    /// How many pages, from the first on, have a summary for which `holds`.
    pub fn count_pages(&self, holds: impl Fn(&F) -> bool) -> usize {
        self.pages.partition_point(|page| holds(&page.summary))
    }

    pub fn first_block(&self, page: usize) -> usize {
        page * self.page_blocks
    }

    /// The page of a block, and its place there.
    pub fn locate(&self, block: usize) -> (usize, usize) {
        (block / self.page_blocks, block % self.page_blocks)
    }

    pub fn resident_page(&self, page: usize) -> Option<&Rc<Vec<F>>> {
        self.resident.get(page)
    }

    /// A walk passes no cache, and so leaves it to readers.
    pub async fn page(
        &self,
        dir: &Dir,
        cache: Option<&RefCell<BlockCache<F>>>,
        page: usize,
    ) -> Result<Rc<Vec<F>>, ReadError> {
        let id = (self.name.number(), page);
        let resident = self.resident_page(page).cloned();
        if let Some(fences) = resident.or_else(|| cache?.borrow_mut().get(id)) {
            return Ok(fences);
        }
        let fences = Rc::new(Box::pin(self.read_page(dir, page)).await?);
        if let Some(cache) = cache {
            cache.borrow_mut().insert(id, fences.clone());
        }
        Ok(fences)
    }

    async fn read_page(&self, dir: &Dir, page: usize) -> Result<Vec<F>, ReadError> {
        let Page {
            start,
            bytes,
            checksum,
            ..
        } = self.pages[page];
        let handle = dir.reader(self.name).await?;
        let bytes = handle.read_range(start, start + u64::from(bytes)).await?;
        let count = self.page_blocks.min(self.blocks - self.first_block(page));
        let fences = (crc32c(&bytes) == checksum).then(|| decode(&mut &bytes[..], count));
        Ok((fences.flatten()).ok_or_else(|| dir.damage(self.name, start, DamageKind::Index))?)
    }

    fn add_page(&mut self, fences: Vec<F>, encoded: &[u8], start: u64) {
        self.pages.push(Page {
            summary: F::of(&fences),
            start,
            bytes: encoded.len() as u32,
            checksum: crc32c(encoded),
        });
        self.blocks += fences.len();
        self.last = fences.last().copied();
        match self.blocks <= self.resident_blocks_max {
            true => self.resident.push(Rc::new(fences)),
            false => self.resident = Vec::new(),
        }
    }

    /// Adds those of the frame at the start of `within`. Returns its end, or `None` if it is damaged.
    pub async fn load_frame(
        &mut self,
        handle: &Handle,
        within: Range<u64>,
    ) -> Result<Option<u64>, IoError> {
        let read = |at: u64, end: u64| handle.read_range(at, end.min(at + READ_BYTES as u64));
        let mut window = read(within.start, within.end).await?;
        let Some((header, payload)) = window.split_first_chunk::<FRAME_HEADER_BYTES>() else {
            return Ok(None);
        };
        let (header, payload_bytes) = (*header, FrameChecksum::payload_bytes(header));
        let end = within.start + (FRAME_HEADER_BYTES + payload_bytes) as u64;
        let Ok((mut left, rest)) = postcard::take_from_bytes::<usize>(payload) else {
            return Ok(None);
        };
        let mut checksum = FrameChecksum::new(self.name.number(), payload_bytes);
        checksum.add(&payload[..payload.len() - rest.len()]);
        let (mut window_start, mut used) = (within.start, window.len() - rest.len());
        while left > 0 {
            let at = window_start + used as u64;
            if window.len() == READ_BYTES && READ_BYTES - used < PAGE_BYTES_MAX {
                (window, window_start, used) = (read(at, within.end).await?, at, 0);
            }
            let mut rest = &window[used..];
            let is_sound = |page: &Vec<F>| {
                let before = std::iter::once(self.last.as_ref()).chain(page.iter().map(Some));
                self.blocks.is_multiple_of(self.page_blocks)
                    && page
                        .iter()
                        .zip(before)
                        .all(|(fence, before)| fence.follows(before))
            };
            let Some(page) = decode(&mut rest, left.min(self.page_blocks)).filter(is_sound) else {
                return Ok(None);
            };
            let encoded = &window[used..window.len() - rest.len()];
            checksum.add(encoded);
            (left, used) = (left - page.len(), used + encoded.len());
            self.add_page(page, encoded, at);
            pace().await;
        }
        Ok((window_start + used as u64 == end && checksum.header() == header).then_some(end))
    }
}

/// Gathers the fences of a run that is being written. They follow its blocks, so until then they
/// wait here, encoded.
pub(crate) struct FenceWriter<F> {
    fences: Fences<F>,
    open: Vec<F>,
    encoded: Vec<Vec<u8>>,
}

impl<F: Summary> FenceWriter<F> {
    pub fn new(dir: &Dir, name: Name) -> Self {
        Self {
            fences: Fences::new(dir, name),
            open: Vec::new(),
            encoded: Vec::new(),
        }
    }

    pub fn len(&self) -> usize {
        self.fences.len() + self.open.len()
    }

    pub fn push(&mut self, fence: F) {
        self.open.push(fence);
        if self.open.len() == self.fences.page_blocks {
            self.end_page();
        }
    }

    fn end_page(&mut self) {
        let mut page = std::mem::take(&mut self.open);
        let mut encoded =
            (page.iter()).fold(Vec::new(), |buffer, fence| codec::append(fence, buffer));
        page.shrink_to_fit();
        encoded.shrink_to_fit();
        self.fences.add_page(page, &encoded, 0);
        self.encoded.push(encoded);
    }

    /// Writes them as frames that each hold a list of `frame_blocks`, but for the last.
    pub async fn write(
        mut self,
        file: &mut Appender,
        frame_blocks: usize,
    ) -> Result<Fences<F>, IoError> {
        if !self.open.is_empty() {
            self.end_page();
        }
        let (mut fences, mut left) = (self.fences, self.encoded.len());
        let frame_pages = frame_blocks / fences.page_blocks;
        for frame in self.encoded.chunks_mut(frame_pages) {
            let first = fences.pages.len() - left;
            let count = frame_blocks.min(fences.blocks - fences.first_block(first));
            let count = codec::append(&count, Vec::new());
            let bytes = count.len() + frame.iter().map(Vec::len).sum::<usize>();
            let mut checksum = FrameChecksum::new(fences.name.number(), bytes);
            for part in std::iter::once(&count).chain(&*frame) {
                checksum.add(part);
                pace().await;
            }
            file.put(&checksum.header()).await?;
            file.put(&count).await?;
            left -= frame.len();
            for (page, encoded) in fences.pages[first..].iter_mut().zip(frame) {
                page.start = file.position();
                file.put(&std::mem::take(encoded)).await?;
            }
        }
        fences.pages.shrink_to_fit();
        Ok(fences)
    }
}
