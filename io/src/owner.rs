//! What a log requires of the state machine above it.

use millrace_runtime::Task;

use crate::api::{Entry, StreamPosition};
use crate::compaction::Compactable;
use crate::error::OwnerError;
use crate::index::keys::row::KeyRow;
use crate::liveness::Liveness;

/// The owner's state at one index.
pub struct StateSnapshot {
    /// The state, encoded on demand in pieces that each take well under a millisecond.
    pub chunks: Box<dyn Iterator<Item = Vec<u8>>>,
    /// Worked out when it is awaited, a slice at a time.
    pub liveness: Task<Liveness>,
}

/// The state machine above a log. The log holds no borrow while it calls these.
pub trait Owner {
    /// Takes the chunks of a checkpoint in order, after all of them were verified.
    fn restore(&self, chunk: &[u8]) -> Result<(), OwnerError>;
    /// Applies the committed entries that follow the checkpoint, in order.
    fn replay(&self, entry: &Entry) -> Result<Option<StreamPosition>, OwnerError>;
    /// Hands over the rows that the entry applied last adds to the key index.
    fn take_rows(&self, _take: &mut dyn FnMut(KeyRow)) {}
    /// The state as of the last call of [`Log::applied`](crate::Log::applied), or of `replay`.
    fn freeze(&self) -> StateSnapshot;
    fn compactable(&self) -> &dyn Compactable;
}
