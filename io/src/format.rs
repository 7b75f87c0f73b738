//! The bytes of file headers, frames, flushes and entries, as `docs/storage-format.md` lists them.
//! No I/O. Numbers are little-endian and checksums are CRC32C.

use bytes::{Buf, BufMut, Bytes};
use crc_fast::{CrcAlgorithm, Digest};
use millrace_runtime::disk::BLOCK_BYTES;
use serde::{Deserialize, Serialize};

use crate::api::{Entry, HardState};

pub(crate) use crc_fast::crc32_iscsi as crc32c;

/// The version of every file that this release writes.
pub const FORMAT_VERSION: u32 = 1;

pub(crate) const BLOCK: u64 = BLOCK_BYTES as u64;
pub(crate) const FILE_HEADER_BYTES: usize = 56;
pub(crate) const FLUSH_HEADER_BYTES: usize = 96;
pub(crate) const ENTRY_HEADER_BYTES: usize = 25;
pub(crate) const FRAME_HEADER_BYTES: usize = 8;
/// Stored ids, indexes and offsets are below this, so that counting on from one cannot overflow.
pub(crate) const NUMBER_MAX: u64 = u64::MAX / 2;
/// No file is this large, so sums of sizes cannot overflow.
pub(crate) const FILE_BYTES_MAX: u64 = 1 << 44;

const FILE_MAGIC: &[u8; 8] = b"MILLRACE";
const FLUSH_MAGIC: &[u8; 4] = b"FLSH";

/// Extends `checksum` over `more`.
pub(crate) fn crc32c_append(checksum: u32, more: &[u8]) -> u32 {
    let mut digest = Digest::new_with_init_state(CrcAlgorithm::Crc32Iscsi, (!checksum).into());
    digest.update(more);
    digest.finalize() as u32
}

/// Rounds up to whole blocks.
pub(crate) fn padded(bytes: usize) -> usize {
    bytes.next_multiple_of(BLOCK_BYTES)
}

/// Whether a stored size or position is one at which direct I/O can start.
pub(crate) fn is_block_boundary(bytes: u64) -> bool {
    bytes.is_multiple_of(BLOCK) && bytes < FILE_BYTES_MAX
}

/// A byte of a segment. The log's own segments are written in the order of their ids.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct Position {
    pub segment: u64,
    pub offset: u64,
}

/// A point between two flushes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct Link {
    pub position: Position,
    /// The checksum of the flush before it.
    pub previous: u32,
}

/// The start of every file. Its layout is the same in all format versions.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct FileHeader {
    pub kind: [u8; 4],
    pub version: u32,
    pub store_id: u128,
    pub lane: u32,
    pub id: u64,
    pub nonce: u64,
}

impl FileHeader {
    pub fn encode(&self) -> Vec<u8> {
        let mut out = FILE_MAGIC.to_vec();
        out.put_slice(&self.kind);
        out.put_u32_le(self.version);
        out.put_u128_le(self.store_id);
        out.put_u32_le(self.lane);
        out.put_u64_le(self.id);
        out.put_u64_le(self.nonce);
        out.put_u32_le(crc32c(&out));
        out
    }

    pub fn decode(bytes: &[u8]) -> Option<Self> {
        let (covered, mut checksum) = bytes
            .get(..FILE_HEADER_BYTES)?
            .split_at(FILE_HEADER_BYTES - 4);
        let mut fields = covered.strip_prefix(FILE_MAGIC)?;
        (crc32c(covered) == checksum.get_u32_le()).then(|| Self {
            kind: fields.get_u32_le().to_le_bytes(),
            version: fields.get_u32_le(),
            store_id: fields.get_u128_le(),
            lane: fields.get_u32_le(),
            id: fields.get_u64_le(),
            nonce: fields.get_u64_le(),
        })
    }
}

/// The length and checksum that go before `payload`. `id` ties the frame to its file's header.
pub(crate) fn frame_header(id: u64, payload: &[u8]) -> [u8; FRAME_HEADER_BYTES] {
    let mut checksum = FrameChecksum::new(id, payload.len());
    checksum.add(payload);
    checksum.header()
}

/// Works out the header of a frame whose payload comes in parts.
pub(crate) struct FrameChecksum {
    bytes: [u8; 4],
    checksum: u32,
}

impl FrameChecksum {
    pub fn new(id: u64, payload_bytes: usize) -> Self {
        let bytes = u32::try_from(payload_bytes)
            .expect("a frame is under 4 GiB")
            .to_le_bytes();
        let checksum = crc32c_append(crc32c(&id.to_le_bytes()), &bytes);
        Self { bytes, checksum }
    }

    pub fn payload_bytes(header: &[u8; FRAME_HEADER_BYTES]) -> usize {
        (&header[..4]).get_u32_le() as usize
    }

    pub fn add(&mut self, part: &[u8]) {
        self.checksum = crc32c_append(self.checksum, part);
    }

    pub fn header(&self) -> [u8; FRAME_HEADER_BYTES] {
        let mut header = [0; FRAME_HEADER_BYTES];
        header[..4].copy_from_slice(&self.bytes);
        header[4..].copy_from_slice(&self.checksum.to_le_bytes());
        header
    }
}

/// Takes a valid frame off the front of `bytes`, and returns its payload.
pub(crate) fn take_frame<'a>(id: u64, bytes: &mut &'a [u8]) -> Option<&'a [u8]> {
    let (header, rest) = bytes.split_at_checked(FRAME_HEADER_BYTES)?;
    let (payload, rest) = rest.split_at_checked((&header[..4]).get_u32_le() as usize)?;
    (frame_header(id, payload) == header).then(|| {
        *bytes = rest;
        payload
    })
}

/// The start of a flush.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct FlushHeader {
    /// Covers the rest of the header, and through `entries_checksum` the whole flush.
    pub checksum: u32,
    pub nonce: u64,
    pub start: Link,
    /// Every flush before this position was durable when this one was issued.
    pub durable: Position,
    pub hard_state: HardState,
    /// Drawn at each open, so that a flush written again after a cut has a new checksum and
    /// nothing that followed the old one can chain on to it.
    pub salt: u64,
    /// The header and the entries, without padding.
    pub bytes: u32,
    pub entries: u32,
    pub entries_checksum: u32,
}

impl FlushHeader {
    /// Fills all of `out`, which is whole blocks, with this flush of `entries`, and completes the
    /// header's counts and checksums.
    pub fn encode<'a>(&mut self, entries: impl Iterator<Item = &'a Entry>, out: &mut [u8]) {
        let mut at = FLUSH_HEADER_BYTES;
        // Extending a checksum costs more than summing a header, so they are summed many at once.
        let (mut headers, mut count) = ([[0; ENTRY_HEADER_BYTES]; 16], 0);
        for entry in entries {
            let stored = &mut out[at..at + ENTRY_HEADER_BYTES + entry.data.len()];
            let mut header = entry_header(entry);
            stored[..ENTRY_HEADER_BYTES].copy_from_slice(&header);
            stored[ENTRY_HEADER_BYTES..].copy_from_slice(&entry.data);
            let checksum = self.masked(crc32c(&stored[4..]), at);
            stored[..4].copy_from_slice(&checksum);
            header[..4].copy_from_slice(&checksum);
            if count == headers.len() {
                self.add_entries(&headers);
                count = 0;
            }
            headers[count] = header;
            (at, count) = (at + stored.len(), count + 1);
        }
        self.add_entries(&headers[..count]);
        let header = self.seal(at);
        out[..FLUSH_HEADER_BYTES].copy_from_slice(&header);
        pad(&header, &mut out[at..]);
    }

    /// As [`FlushHeader::encode`], in parts to be written one after another. It copies no entry's data.
    pub fn encode_apart<'a>(&mut self, entries: impl Iterator<Item = &'a Entry>) -> Vec<Bytes> {
        let (mut parts, mut at) = (vec![Bytes::new()], FLUSH_HEADER_BYTES);
        for entry in entries {
            let mut header = entry_header(entry);
            let checksum = self.masked(crc32c_append(crc32c(&header[4..]), &entry.data), at);
            header[..4].copy_from_slice(&checksum);
            self.add_entries(&[header]);
            parts.extend([Bytes::copy_from_slice(&header), entry.data.clone()]);
            at += ENTRY_HEADER_BYTES + entry.data.len();
        }
        let (header, mut padding) = (self.seal(at), vec![0; padded(at) - at]);
        pad(&header, &mut padding);
        parts[0] = Bytes::copy_from_slice(&header);
        parts.push(padding.into());
        parts
    }

    /// The checksum to store for an entry that lies `at` bytes into the flush.
    fn masked(&self, checksum: u32, at: usize) -> [u8; 4] {
        (checksum ^ entry_mask(self.nonce, self.start.position.offset + at as u64)).to_le_bytes()
    }

    /// Counts the entries that have these headers.
    fn add_entries(&mut self, headers: &[[u8; ENTRY_HEADER_BYTES]]) {
        self.entries_checksum = match self.entries {
            0 => crc32c(headers.as_flattened()),
            _ => crc32c_append(self.entries_checksum, headers.as_flattened()),
        };
        self.entries += headers.len() as u32;
    }

    /// Completes the header of a flush whose entries end at `at`, and returns its bytes.
    fn seal(&mut self, at: usize) -> [u8; FLUSH_HEADER_BYTES] {
        let mut out = [0; FLUSH_HEADER_BYTES];
        self.bytes = at as u32;

        let mut fields = &mut out[8..FLUSH_HEADER_BYTES];
        fields.put_u64_le(self.nonce);
        fields.put_u64_le(self.start.position.segment);
        fields.put_u64_le(self.start.position.offset);
        fields.put_u32_le(self.start.previous);
        fields.put_u64_le(self.durable.segment);
        fields.put_u64_le(self.durable.offset);
        fields.put_u64_le(self.hard_state.term);
        fields.put_u64_le(self.hard_state.vote);
        fields.put_u64_le(self.hard_state.commit);
        fields.put_u64_le(self.salt);
        fields.put_u32_le(self.bytes);
        fields.put_u32_le(self.entries);
        fields.put_u32_le(self.entries_checksum);
        self.checksum = crc32c(&out[8..FLUSH_HEADER_BYTES]);
        out[..4].copy_from_slice(FLUSH_MAGIC);
        out[4..8].copy_from_slice(&self.checksum.to_le_bytes());
        out
    }

    /// The header at the front of `bytes`, if it was written at `position` under `nonce`.
    pub fn decode(bytes: &[u8], nonce: u64, position: Position) -> Option<Self> {
        Self::decode_anywhere(bytes, nonce).filter(|header| header.start.position == position)
    }

    /// The copy of a header at the end of `block`, if that flush ends with the block at `position`.
    pub fn decode_copy(block: &[u8], nonce: u64, position: Position) -> Option<Self> {
        let header = Self::decode_anywhere(block.last_chunk::<FLUSH_HEADER_BYTES>()?, nonce)?;
        let (start, bytes) = (header.start.position, padded(header.bytes as usize) as u64);
        let is_here = (position.offset + BLOCK).checked_sub(bytes) == Some(start.offset);
        (is_here && start.segment == position.segment).then_some(header)
    }

    /// Whether `block`, which has no valid header, starts with one of this segment that is damaged.
    /// A torn write does not leave that, since a header lies within one sector.
    pub fn is_damaged(block: &[u8], nonce: u64) -> bool {
        let Some(mut header) = block.first_chunk::<FLUSH_HEADER_BYTES>().copied() else {
            return false;
        };
        let has_nonce = header[8..16] == nonce.to_le_bytes();
        header[8..16].copy_from_slice(&nonce.to_le_bytes());
        has_nonce || Self::decode_anywhere(&header, nonce).is_some()
    }

    fn decode_anywhere(bytes: &[u8], nonce: u64) -> Option<Self> {
        let mut fields = bytes.get(..FLUSH_HEADER_BYTES)?.strip_prefix(FLUSH_MAGIC)?;
        let checksum = fields.get_u32_le();
        if crc32c(fields) != checksum {
            return None;
        }
        let header = Self {
            checksum,
            nonce: fields.get_u64_le(),
            start: Link {
                position: Position {
                    segment: fields.get_u64_le(),
                    offset: fields.get_u64_le(),
                },
                previous: fields.get_u32_le(),
            },
            durable: Position {
                segment: fields.get_u64_le(),
                offset: fields.get_u64_le(),
            },
            hard_state: HardState {
                term: fields.get_u64_le(),
                vote: fields.get_u64_le(),
                commit: fields.get_u64_le(),
            },
            salt: fields.get_u64_le(),
            bytes: fields.get_u32_le(),
            entries: fields.get_u32_le(),
            entries_checksum: fields.get_u32_le(),
        };
        (header.nonce == nonce && header.bytes as usize >= FLUSH_HEADER_BYTES).then_some(header)
    }

    /// Where the next flush goes, if it fits in this segment.
    pub fn end(&self) -> Link {
        let mut position = self.start.position;
        position.offset += padded(self.bytes as usize) as u64;
        Link {
            position,
            previous: self.checksum,
        }
    }

    /// The entries of `flush`, which starts with this header, if every one of them is whole.
    pub fn decode_entries(&self, flush: &Bytes) -> Option<Vec<(Position, Entry)>> {
        let mut entries = Vec::new();
        let (mut at, mut checksum) = (FLUSH_HEADER_BYTES, 0);
        for _ in 0..self.entries {
            let mut position = self.start.position;
            position.offset += at as u64;
            let stored = StoredEntry::decode(flush.get(at..)?, self.nonce, position.offset)?;
            checksum = crc32c_append(checksum, &flush[at..at + ENTRY_HEADER_BYTES]);
            at += ENTRY_HEADER_BYTES + stored.data.len();
            entries.push((position, stored.with_data(flush.slice_ref(stored.data))));
        }
        (at == self.bytes as usize && checksum == self.entries_checksum).then_some(entries)
    }
}

/// An entry's header, but for its checksum.
fn entry_header(entry: &Entry) -> [u8; ENTRY_HEADER_BYTES] {
    let mut header = [0; ENTRY_HEADER_BYTES];
    let mut fields = &mut header[4..];
    fields.put_u32_le(entry.data.len() as u32);
    fields.put_u64_le(entry.index);
    fields.put_u64_le(entry.term);
    fields.put_u8(entry.kind);
    header
}

/// A copy of a flush's header at the end of its padding shows the flush even if its first sector is lost.
fn pad(header: &[u8; FLUSH_HEADER_BYTES], padding: &mut [u8]) {
    padding.fill(0);
    if let Some(copy) = padding.last_chunk_mut() {
        *copy = *header;
    }
}

/// Mixed into an entry's checksum, so that the entry is valid only where and when it was written.
fn entry_mask(nonce: u64, offset: u64) -> u32 {
    (nonce ^ offset) as u32
}

/// A verified entry, in the buffer it was read into.
pub(crate) struct StoredEntry<'a> {
    pub index: u64,
    pub term: u64,
    pub kind: u8,
    pub data: &'a [u8],
}

impl<'a> StoredEntry<'a> {
    /// The entry at the front of `bytes`, if it was written at `offset` under `nonce`.
    pub fn decode(bytes: &'a [u8], nonce: u64, offset: u64) -> Option<Self> {
        let (mut fields, rest) = bytes.split_at_checked(ENTRY_HEADER_BYTES)?;
        let checksum = fields.get_u32_le() ^ entry_mask(nonce, offset);
        let data = rest.get(..fields.get_u32_le() as usize)?;
        (crc32c(&bytes[4..ENTRY_HEADER_BYTES + data.len()]) == checksum).then(|| Self {
            index: fields.get_u64_le(),
            term: fields.get_u64_le(),
            kind: fields.get_u8(),
            data,
        })
    }

    pub fn with_data(&self, data: Bytes) -> Entry {
        Entry {
            index: self.index,
            term: self.term,
            kind: self.kind,
            data,
        }
    }
}

/// An entry that is read, verified and copied a piece at a time.
pub(crate) struct PartialEntry {
    header: [u8; ENTRY_HEADER_BYTES],
    checksum: u32,
    data: Vec<u8>,
    missing_bytes: usize,
}

impl PartialEntry {
    /// From its first piece, for an entry whose data should have `data_bytes`.
    pub fn begin(piece: &[u8], data_bytes: usize) -> Option<Self> {
        let (header, data) = piece.split_first_chunk::<ENTRY_HEADER_BYTES>()?;
        let mut entry = Self {
            header: *header,
            checksum: crc32c(&header[4..]),
            data: Vec::with_capacity(data_bytes),
            missing_bytes: data_bytes,
        };
        entry.add(data);
        Some(entry)
    }

    pub fn add(&mut self, piece: &[u8]) {
        let own = &piece[..piece.len().min(self.missing_bytes)];
        self.checksum = crc32c_append(self.checksum, own);
        self.data.extend_from_slice(own);
        self.missing_bytes -= own.len();
    }

    /// As [`StoredEntry::decode`].
    pub fn finish(self, nonce: u64, offset: u64) -> Option<Entry> {
        let mut fields = &self.header[..];
        let (checksum, data_bytes) = (
            fields.get_u32_le() ^ entry_mask(nonce, offset),
            fields.get_u32_le() as usize,
        );
        let is_whole = self.missing_bytes == 0 && data_bytes == self.data.len();
        (is_whole && checksum == self.checksum).then(|| Entry {
            index: fields.get_u64_le(),
            term: fields.get_u64_le(),
            kind: fields.get_u8(),
            data: self.data.into(),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn checksums_agree_with_another_implementation_however_the_bytes_are_split() {
        let bytes: Vec<u8> = (0..5000_u32).map(|at| ((at * at) >> 3) as u8).collect();
        for (first, second) in (0..bytes.len()).map(|at| bytes.split_at(at)) {
            assert_eq!(crc32c(second), ::crc32c::crc32c(second));
            assert_eq!(crc32c_append(crc32c(first), second), crc32c(&bytes));
        }
    }
}
