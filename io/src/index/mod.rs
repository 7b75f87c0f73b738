//! The index from a stream's offsets to positions in segments.
//!
//! Applied entries are indexed in memory until a checkpoint writes them out as an immutable sorted
//! run. An item whose segment has left the manifest is dead wherever it is met, so the cleaner
//! never edits a run: it adds one for the entries it moved.

pub(crate) mod block_cache;
pub(crate) mod cursor;
pub(crate) mod find;
pub(crate) mod keys;
pub(crate) mod merge;
pub(crate) mod recent;
pub(crate) mod run;

use crate::api::{Entry, Place};
use crate::format::{ENTRY_HEADER_BYTES, Position};

/// A stream and an offset in it. Items sort by the offset of their last record.
pub(crate) type Key = (u64, u64);

/// One entry of a stream, and where it lies.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Item {
    pub place: Place,
    pub position: Position,
    pub data_bytes: u32,
}

impl Item {
    pub fn of(entry: &Entry, place: Place, position: Position) -> Self {
        Self {
            place,
            position,
            data_bytes: entry.data.len() as u32,
        }
    }

    pub fn key(&self) -> Key {
        (self.place.stream, self.place.last_offset)
    }

    pub fn stored_bytes(&self) -> u64 {
        ENTRY_HEADER_BYTES as u64 + u64::from(self.data_bytes)
    }
}
