//! The event store's commands.

pub(super) mod append;
mod json;
pub(super) mod proofs;
pub(super) mod read;
pub(super) mod snapshots;
