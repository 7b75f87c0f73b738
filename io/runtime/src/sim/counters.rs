//! What a simulated disk counts, so that a test can check that its faults happened.

/// What a disk has been through.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Counters {
    /// Operations of every kind that were begun.
    pub operations: u64,
    pub reads: u64,
    pub writes: u64,
    /// Of files and of directories.
    pub syncs: u64,
    pub read_bytes: u64,
    pub written_bytes: u64,
    pub power_losses: u64,
    pub kills: u64,
    pub io_errors: u64,
    /// As `io_errors`, with the operations in flight that are going to fail.
    pub failing_operations: u64,
    pub full_errors: u64,
    /// Those of `full_errors` that only copy-on-write explains.
    pub overwrites_refused: u64,
    pub short_transfers: u64,
    pub bits_flipped: u64,
    /// Writes that a fault caught before they were durable, by what became of them.
    pub writes_kept: u64,
    pub writes_dropped: u64,
    pub writes_torn: u64,
    /// Writes that landed after their process had died.
    pub writes_orphaned: u64,
    /// Directory changes that a power loss undid.
    pub names_dropped: u64,
}
