//! One lane on this node: what every feature builds on. It knows of no feature.

mod append;
mod clock;
mod counters;
mod epoch;
mod fair_share;
mod features;
mod handle;
mod isolation;
mod long_polls;
mod memory;
mod poll_table;
mod ready_sets;

pub use append::{
    Append, Holding, INDEXED_RECORDS_MAX, LaneTimes, NewBatch, Principal, Written, count_records,
};
pub use epoch::leader_epoch;
pub use fair_share::FairShare;
pub use features::{Feature, Features, answer_confirmed, answer_copied};
pub use handle::{Lane, LaneListener};
pub use isolation::Isolation;
pub use poll_table::{BLOCK_BYTES, Ticket, block_of};

pub use ready_sets::Watched;
