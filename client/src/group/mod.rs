//! Consumer groups: reading as a member of one, and looking after them.

mod admin;
mod consumer;
mod membership;

pub use admin::{Group, GroupMember, GroupPartition};
pub use consumer::{GroupConfig, GroupConsumer};
