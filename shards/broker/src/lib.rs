//! One core's share of a Millrace broker. Imports point down this list:
//!
//! ```text
//! shard      puts the parts together, and starts and stops them
//! api        typed requests: the one way in for clients, with authorization and quotas
//! services   records, groups, queues, transactions, timers, events, search, catalog, backup
//! routing    gets a request to the leader of its lane, on any shard or node
//! lane       one log and its state
//! ```
//!
//! All of it takes its time, disk and network from the caller, so that the simulator drives the same
//! code as a broker.

pub mod api;
#[doc(hidden)]
pub mod fuzzing;

mod inbox;
mod lane;
mod lane_view;
mod lifecycle;
mod metrics;
mod routing;
mod services;
mod shard;
mod topic_reading;
mod upkeep;

pub use lane_view::LaneView;
pub use lifecycle::{Health, StartError};
pub use services::backup::format as backup_format;
pub use shard::Shard;
pub use topic_reading::TopicReading;
