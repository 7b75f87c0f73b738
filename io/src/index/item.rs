//! One row of the offset index.

use crate::api::{Entry, Key, StreamPosition};
use crate::format::{ENTRY_HEADER_BYTES, Position};

/// One entry of a stream, and where it lies.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Item {
    pub place: StreamPosition,
    pub position: Position,
    pub data_bytes: u32,
}

impl Item {
    pub fn of(entry: &Entry, place: StreamPosition, position: Position) -> Self {
        Self {
            place,
            position,
            data_bytes: entry.data.len() as u32,
        }
    }

    #[inline]
    pub fn key(&self) -> Key {
        (self.place.stream, self.place.last_offset)
    }

    pub fn stored_bytes(&self) -> u64 {
        ENTRY_HEADER_BYTES as u64 + u64::from(self.data_bytes)
    }
}
