//! The index from a stream's offsets to positions in segments.
//!
//! Applied entries are indexed in memory until a checkpoint writes them out as an immutable sorted
//! run. An item whose segment has left the manifest is dead wherever it is met, so the cleaner
//! never edits a run: it adds one for the entries it moved.

pub(crate) mod block_cache;
pub(crate) mod cursor;
pub(crate) mod fences;
pub(crate) mod item;
pub(crate) mod keys;
pub(crate) mod recent;
pub(crate) mod run;
pub(crate) mod spans;
