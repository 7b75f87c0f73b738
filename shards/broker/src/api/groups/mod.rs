//! The requests of consumer groups.
//!
//! A group belongs to nobody, but its topics' policies hold: to commit in a topic, or to be assigned
//! its partitions, a caller must be allowed to read it. No reply names a topic that the caller may
//! not describe.

mod admin;
mod coordinator;
mod describe;
mod error;
mod kafka;
mod offsets;
mod wire;

pub use admin::{DeleteGroup, ResetGroup, ResetGroupOffsets, ResetTo, SetGroupFilter};
pub(super) use coordinator::note_closed_topic;
pub use describe::{
    CoordinatedGroups, DescribeGroup, DescribeKafkaGroup, GetGroupStatus, GroupDetails,
    GroupStatus, ListCoordinatedGroups, ListGroups, ListTopicGroups,
};
pub(super) use describe::{hide_subscription, is_visible};
pub use error::{GroupAdminError, MemberError};
pub use kafka::{JoinKafkaGroup, KafkaHeartbeat, LeaveKafkaGroup, SyncKafkaGroup};
pub use offsets::{
    CommitOffsets, Committer, DeleteOffsets, FetchOffsets, FetchedOffset, FetchedOffsets,
    NewOffset, NewOffsets, PendingOffsets,
};
pub use wire::{Heartbeat, JoinGroup, LeaveGroup, RegisterGroup, SyncGroup};
