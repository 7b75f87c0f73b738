//! Idempotent publishing: what a lane remembers of each producer on each partition.
//!
//! - A batch is called a duplicate only if it is known to be stored.
//! - A producer that cannot have been forgotten must begin with its first sequence.
//! - Once the lane is upgraded, only entries forget producers, and the leader bounds the table.

mod history;
mod producer;
mod table;
#[cfg(test)]
mod tests;

pub use history::History;
pub(crate) use producer::Write;
pub use producer::{Decision, Producer, Verdict};
pub(crate) use table::Pair;
pub use table::{
    ACTIVE_MS, FORGOTTEN_AT_ONCE, PAIR_BYTES, PAIRS_MAX_BEFORE_UPGRADE, PairKey, Producers,
};
