//! The types that every part of Millrace shares: ids, offsets, record batches and receipts.
//!
//! It does no I/O and imports no other Millrace crate. Decoders borrow from their input and never
//! panic on it. Encoders append to a buffer that the caller owns.

pub mod acl;
pub mod batch;
pub mod binary;
pub mod compression;
pub mod event;
pub mod find;
mod ids;
mod offset;
mod outcome;
pub mod queue;
pub mod quota;
pub mod receipt;
pub mod steps;
pub mod timer;
pub mod topic;

pub use ids::{
    LaneId, NodeId, PRODUCER_ID_BYTES_MAX, PartitionId, ProducerId, QueueGroupId, ReplicaId,
    TopicId,
};
pub use offset::Offset;
pub use outcome::Outcome;
