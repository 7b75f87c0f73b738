//! The key index: a sorted table of the rows that the owner makes as it applies entries.
//!
//! - A row names an offset, never a position, so the cleaner can move entries without updating the
//!   index.
//! - Rows wait in memory until a checkpoint writes them out as a run. A lane with no rows has no
//!   such files.
//! - Only a merge drops rows, so a reader may meet one whose record has gone.

pub(crate) mod cursor;
pub(crate) mod pending;
pub(crate) mod row;
pub(crate) mod run;
