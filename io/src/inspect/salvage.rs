//! Reads what can be read of a segment, whatever is wrong with it.
//!
//! An entry's checksum is tied to its position, so after a damaged region the next entry can be
//! found by trying each byte.

use bytes::{Buf, Bytes};

use crate::api::{ENTRY_BYTES_MAX, Entry};
use crate::dir::{Dir, Handle};
use crate::error::{DamageKind, IoError, ReadError};
use crate::format::{
    BLOCK, ENTRY_HEADER_BYTES, FLUSH_HEADER_BYTES, FlushHeader, Position, StoredEntry,
};
use crate::manifest::Segment;
use crate::scan::Scanner;

/// How much is searched for entries after a segment's last flush, where there are seldom any.
const TRAILING_BYTES_MAX: u64 = 64 << 10;

pub(super) struct Salvaged {
    pub position: Position,
    pub entry: Entry,
    /// If not, it fails its checksum and any of its fields may be wrong.
    pub is_sound: bool,
}

/// One flush, or the bytes between two.
pub(super) struct Region {
    pub start: Position,
    pub end: Position,
    pub header: Option<FlushHeader>,
    pub entries: Vec<Salvaged>,
    /// Where it first goes wrong.
    pub fault: Option<(u64, DamageKind)>,
    /// No flush follows in this segment. It may be unused space, or what is left of a torn tail.
    pub is_trailing: bool,
}

impl Region {
    pub fn sound(&self) -> impl Iterator<Item = (Position, &Entry)> {
        self.entries
            .iter()
            .filter(|each| each.is_sound)
            .map(|each| (each.position, &each.entry))
    }
}

pub(super) struct Salvager {
    pub handle: Handle,
    scanner: Scanner,
    nonce: u64,
    next: Position,
}

impl Salvager {
    /// Starts at `offset`, or at the first flush.
    pub async fn open(dir: &Dir, segment: &Segment, offset: u64) -> Result<Self, ReadError> {
        let handle = dir.reader(segment.name()).await?;
        let mut scanner = Scanner::new(handle.clone(), segment);
        scanner.bytes = handle.size().await?.next_multiple_of(BLOCK);
        let next = Position {
            segment: segment.id,
            offset: offset.max(BLOCK),
        };
        Ok(Self {
            handle,
            scanner,
            nonce: segment.nonce,
            next,
        })
    }

    pub async fn next(&mut self) -> Result<Option<Region>, IoError> {
        let start = self.next;
        if start.offset >= self.scanner.bytes {
            return Ok(None);
        }
        let header = self.scanner.header(start.offset).await?;
        let (entries, fault) = match &header {
            Some(header) => self.flush(header).await?,
            None => (self.gap().await?, Some((start.offset, DamageKind::Flush))),
        };
        let is_trailing = header.is_none() && self.next.offset >= self.scanner.bytes;
        Ok(Some(Region {
            start,
            end: self.next,
            header,
            entries,
            fault,
            is_trailing,
        }))
    }

    async fn flush(
        &mut self,
        header: &FlushHeader,
    ) -> Result<(Vec<Salvaged>, Option<(u64, DamageKind)>), IoError> {
        let (start, body) = (self.next, self.scanner.body(header).await?);
        self.next = header.end().position;
        if let Some(entries) = header.decode_entries(&body) {
            let sound = |(position, entry)| Salvaged {
                position,
                entry,
                is_sound: true,
            };
            return Ok((entries.into_iter().map(sound).collect(), None));
        }
        let (entries, first_bad) = search(&body, self.nonce, start);
        Ok((
            entries,
            Some((start.offset + first_bad as u64, DamageKind::Entry)),
        ))
    }

    async fn gap(&mut self) -> Result<Vec<Salvaged>, IoError> {
        let start = self.next;
        self.next.offset += BLOCK;
        while self.next.offset < self.scanner.bytes
            && self.scanner.header(self.next.offset).await?.is_none()
        {
            self.next.offset += BLOCK;
        }
        let is_trailing = self.next.offset >= self.scanner.bytes;
        let mut bytes_max = if is_trailing {
            TRAILING_BYTES_MAX
        } else {
            2 * ENTRY_BYTES_MAX as u64
        };
        loop {
            let end = self.next.offset.min(start.offset + bytes_max);
            let bytes = self.handle.read_range(start.offset, end).await?;
            let (entries, _) = search(&bytes.into(), self.nonce, start);
            // A flush may have been here after all, and may go on.
            if end == self.next.offset
                || !entries.iter().any(|each| each.is_sound)
                || bytes_max > TRAILING_BYTES_MAX
            {
                return Ok(entries);
            }
            bytes_max = 2 * ENTRY_BYTES_MAX as u64;
        }
    }
}

/// The entry that the front of `bytes` claims to be, if that is believable.
fn unverified(bytes: &[u8]) -> Option<StoredEntry<'_>> {
    let (header, rest) = bytes.split_at_checked(ENTRY_HEADER_BYTES)?;
    let mut fields = &header[4..];
    let data = rest.get(..fields.get_u32_le() as usize)?;
    let (index, term, kind) = (fields.get_u64_le(), fields.get_u64_le(), fields.get_u8());
    ((1..1 << 56).contains(&index) && term < 1 << 40).then_some(StoredEntry {
        index,
        term,
        kind,
        data,
    })
}

/// The entries in `bytes`, which begin where a flush did, and how far they are sound from the front.
fn search(bytes: &Bytes, nonce: u64, start: Position) -> (Vec<Salvaged>, usize) {
    let (mut found, mut first_bad) = (Vec::new(), None);
    let (mut at, mut is_expected) = (FLUSH_HEADER_BYTES, true);
    while at < bytes.len() {
        let position = Position {
            offset: start.offset + at as u64,
            ..start
        };
        let claimed = unverified(&bytes[at..]);
        let is_sound = claimed.is_some()
            && StoredEntry::decode(&bytes[at..], nonce, position.offset).is_some();
        let mut step = 1;
        if let Some(stored) = claimed.filter(|_| is_sound || is_expected) {
            found.push(Salvaged {
                position,
                entry: stored.with_data(bytes.slice_ref(stored.data)),
                is_sound,
            });
            step = if is_sound {
                ENTRY_HEADER_BYTES + stored.data.len()
            } else {
                1
            };
        }
        if !is_sound {
            first_bad.get_or_insert(at);
        }
        (at, is_expected) = (at + step, is_sound);
    }
    (found, first_bad.unwrap_or(at))
}
