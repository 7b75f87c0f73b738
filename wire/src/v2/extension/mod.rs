//! Millrace's own commands, from id 0x4000, for both sides of a connection.
//!
//! A binary request starts with the version of its layout, and its reply has
//! the same layout version. JSON replies may gain keys.

mod fetch;
mod group;
mod publish;
mod topic;

pub use fetch::{
    FETCH_PARTITIONS_MAX, FetchPosition, FetchRecords, FetchReplyWriter, FetchedData,
    FetchedPartition, FilterText, LogRange, decode_fetch_reply,
};
pub use group::{GroupDescription, MemberDescription, PositionDescription, ResetTarget};
pub use publish::{PublishRecords, decode_publish_reply, encode_publish_reply};
pub use topic::{
    DEFAULT_SETTING, PartitionDescription, SettingDescription, TopicChange, TopicDescription,
    invalid_topic_setting,
};

const LAYOUT_VERSION: u16 = 1;
