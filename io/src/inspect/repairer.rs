//! What the tools require of a lane's owner.

use crate::api::{Entry, StreamPosition};
use crate::error::OwnerError;
use crate::index::keys::row::KeyRow;
use crate::owner::Owner;

/// The offsets that an entry's own data gives.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct EntrySpan {
    pub first_offset: u64,
    /// Here `stream_bytes` counts this entry alone.
    pub place: StreamPosition,
}

/// How far a stream reaches in the owner's state.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct StreamExtent {
    /// The stream's bytes before its start.
    pub start_bytes: u64,
    pub end_bytes: u64,
    pub next_offset: u64,
}

/// An owner that can carry on past entries which are lost. Each call of a tool needs a new one.
pub trait Repairer: Owner {
    /// The entry's place, if it has one. Its data may be damaged.
    fn span(&self, entry: &Entry) -> Option<EntrySpan>;
    /// The rows of a live entry, for a key index that must be made again. The state is the final one.
    fn rows(&self, _entry: &Entry, _rows: &mut Vec<KeyRow>) {}
    /// The rows that had to wait until [`Self::rows`] had seen every live entry.
    fn last_rows(&self, _rows: &mut Vec<KeyRow>) {}
    /// `None` for a stream that the state does not have.
    fn extent(&self, stream: u64) -> Option<StreamExtent>;
    /// Makes sure that a stream goes on from after `place`.
    fn advance_past(&self, place: &StreamPosition);
    /// Entries of unknown content are lost here. An error means that the state cannot do without.
    fn skip_lost_entries(&self) -> Result<(), OwnerError>;
}
