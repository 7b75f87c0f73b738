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
mod queue_group;
mod timer;
mod topic;
mod transaction;
mod user;

pub use fetch::{
    FETCH_PARTITIONS_MAX, FetchPosition, FetchRecords, FetchReplyWriter, FetchedData,
    FetchedPartition, FilterText, LogRange, decode_fetch_reply,
};
pub use find::{FindCursor, FindMatch, FindPosition, FindReply, HeldMatch, Standing};
pub use group::{GroupDescription, MemberDescription, PositionDescription, ResetTarget};
pub use half::{HalfCheck, HalfDescription, HalfPage};
pub use publish::{PublishRecords, decode_publish_reply, encode_publish_reply};
pub use queue::{
    INVISIBLE_MS_MAX, INVISIBLE_MS_MIN, LeaseId, Leased, POP_WAIT_MS_MAX, QUEUE_BATCH_MAX, Receipt,
    Settled, decode_settled, encode_settled,
};
pub use queue_group::{MessageState, QueueCounts, QueueDescription, QueueStanding, dead_letter};
pub use timer::{
    DELAY_HEADER, DELAY_LEVEL_HEADER, DELAY_MS_MAX, DELIVER_AT_HEADER, HalfHandle, InvalidHandle,
    TIMER_COUNT_BITS, TimerHandle, When, WhenError,
};
pub use topic::{
    DEFAULT_SETTING, PartitionDescription, SettingDescription, TopicChange, TopicDescription,
    invalid_topic_setting,
};
pub use transaction::{TransactionDescription, TransactionPartition};
pub use user::{UserDescription, UserList};

const LAYOUT_VERSION: u16 = 1;
