//! Millrace's own commands, from id 0x4000, for both sides of a connection.
//!
//! A binary request starts with the version of its layout, and its reply has
//! the same layout version. JSON replies may gain keys.

mod acl;
mod fetch;
mod find;
mod group;
mod half;
mod publish;
mod queue;
mod quota;

mod topic;
mod transaction;
mod user;

pub use acl::{ACLS_TEXT_BYTES_MAX, AclList};
pub use fetch::{
    FETCH_PARTITIONS_MAX, FetchPosition, FetchRecords, FetchReplyWriter, FetchedData,
    FetchedPartition, FilterText, LogRange, SessionFetch, decode_fetch_reply, decode_session_reply,
};
pub use find::FindReply;
pub use group::{GroupDescription, MemberDescription, PositionDescription, ResetTarget};
pub use half::{HalfCheck, HalfDescription, HalfPage};
pub use publish::{PublishRecords, decode_publish_reply, encode_publish_reply};
pub use queue::{Settled, decode_settled, encode_settled};
pub use quota::{QuotaDescription, QuotaList};
pub use topic::{
    PartitionDescription, SettingDescription, TopicChange, TopicDescription, invalid_topic_setting,
};
pub use transaction::{TransactionDescription, TransactionPartition};
pub use user::{UserDescription, UserList};
