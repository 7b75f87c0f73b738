//! Millrace's own commands, from id 0x4000, for both sides of a connection.
//!
//! A binary request starts with the version of its layout, and its reply has
//! the same layout version. JSON replies may gain keys.

mod fetch;
mod find;
mod group;
mod half;
mod publish;
mod queue;

mod topic;
mod transaction;
mod user;

pub use fetch::{
    FETCH_PARTITIONS_MAX, FetchPosition, FetchRecords, FetchReplyWriter, FetchedData,
    FetchedPartition, FilterText, LogRange, decode_fetch_reply,
};
pub use find::FindReply;
pub use group::{GroupDescription, MemberDescription, PositionDescription, ResetTarget};
pub use half::{HalfCheck, HalfDescription, HalfPage};
pub use publish::{PublishRecords, decode_publish_reply, encode_publish_reply};
pub use queue::{Settled, decode_settled, encode_settled};
pub use topic::{
    PartitionDescription, SettingDescription, TopicChange, TopicDescription, invalid_topic_setting,
};
pub use transaction::{TransactionDescription, TransactionPartition};
pub use user::{UserDescription, UserList};

pub use millrace_model::find::{FindCursor, FindMatch, FindPosition, HeldMatch, Standing};
pub use millrace_model::queue::{
    INVISIBLE_MS_MAX, INVISIBLE_MS_MIN, MessageState, MessageStatus, POP_WAIT_MS_MAX,
    QUEUE_BATCH_MAX, QueueCounts, QueueDescription, dead_letter,
};
pub use millrace_model::receipt::{LeaseId, Leased, Receipt};
pub use millrace_model::timer::{
    DELAY_HEADER, DELAY_LEVEL_HEADER, DELAY_MS_MAX, DELIVER_AT_HEADER, HalfHandle, InvalidHandle,
    TIMER_COUNT_BITS, TimerHandle, When, WhenError,
};
pub use millrace_model::topic::DEFAULT_SETTING;
