//! What a check or a repair found.

use crate::error::Damage;

/// Offsets whose records cannot be read. Compaction may have removed some of them before.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Loss {
    pub stream: u64,
    pub first_offset: u64,
    pub last_offset: u64,
}

/// One damaged place, and the live records that it took.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Finding {
    pub damage: Damage,
    pub losses: Vec<Loss>,
}

/// The state of a lane's files.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Report {
    /// Empty for a sound lane. A torn tail is not damage.
    pub findings: Vec<Finding>,
    /// Entries of unknown content are lost too. They may have been control entries, or the last of
    /// some stream, whose offsets would then be issued again.
    pub has_unknown_losses: bool,
    /// No checkpoint is readable, so the state holds only what the remaining entries say.
    pub has_lost_state: bool,
    pub segments: u64,
    pub live_entries: u64,
    pub live_bytes: u64,
}
