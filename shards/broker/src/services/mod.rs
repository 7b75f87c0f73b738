//! The broker's features. Each owns its state, on the shard or on each lane, and lists the calls
//! that it serves for other nodes. None checks who is asking: `api` has done that.

mod assembly;
pub mod backup;
pub mod catalog;
pub mod clients;
pub mod events;
pub mod groups;
pub mod halves;
pub mod key_search;
mod pending;
pub mod pulls;
pub mod queues;
pub mod records;
pub mod search;
pub mod timers;
pub mod transactions;

pub use assembly::{Services, attach_features};
