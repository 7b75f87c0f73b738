//! The event store's commands.

pub(super) mod append;
pub(super) mod proofs;
pub(super) mod read;
pub(super) mod snapshots;
