//! Millrace's rules, with no I/O and no clock.
//!
//! All durable state is a fold over committed entries: [`LaneState`] for a lane, [`Catalog`] for
//! topics and their placement. Both clone in constant time and share what they have in common, so
//! a checkpoint's frozen view and a leader's view of its entries in flight are plain clones.
//!
//! Entries and checkpoint rows are stored in postcard's encoding, which is positional. **Add
//! variants at the end of a stored enum, and never change the fields of a released one.**

pub mod access;
pub mod catalog;
pub mod clock;
pub mod cluster;
pub mod codec;
pub mod compaction;
mod definition;
pub mod entry;
mod error;
pub mod filter;
pub mod footprint;
pub mod group_topics;
pub mod groups;
pub mod held;
pub mod kafka_configs;
pub mod kafka_groups;
mod lane;
mod limits;
pub mod locks;
pub mod offsets;
pub mod partitions;
pub mod producers;
pub mod queue_plan;
pub mod queues;
pub mod quotas;
pub mod reserve;
pub mod settings;
mod shared_settings;
pub mod short_ids;
pub mod streams;
mod table;
pub mod topics;
pub mod transactions;

pub use catalog::{Catalog, Placement, Topic};
pub use error::{Error, GroupError, GroupProtocol, Operation};
pub use lane::{Appended, LaneState};
pub use millrace_model::{LaneId, NodeId, Outcome, PartitionId, ReplicaId, TopicId};
pub use queue_plan::QueuePlan;
