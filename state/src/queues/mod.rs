//! Topics read as work queues.
//!
//! ```text
//! group      a queue group's subscription and settings
//! registry   the catalog's table of groups
//! rocketmq   what RocketMQ keeps for a group's name
//! history    a bounded record of dead letters, and of acks that followed a retry or an extension
//! table      a lane's queues, one for each group and partition, and their indexes
//! fold       the entries that change them
//! pick       which messages a POP gets
//! settle     whether a receipt allows an ack, an extension or a release
//! queries    everything that a lane's leader asks of its queues
//! ```
//!
//! A queue is a cursor and the spans of unsettled messages below it. Everything else below the
//! cursor is settled, so a batch that is leased and acknowledged whole costs one row until the ack.
//! A lease expires without an entry: its span already says when it is redelivered or dead-lettered.

mod fold;
mod group;
mod history;
mod pick;
mod queries;
mod registry;
mod rocketmq;
mod settle;
mod table;
#[cfg(test)]
mod tests;

pub use fold::{DeadLettering, QUEUE_VERBS_PROTOCOL, QueueChange, Retry};
pub use group::{QueueGroup, QueueId, QueueSettings, parse_backoff};
pub use pick::{BatchSource, Demand, Grant, PickContext, PickEnd, Picked};
pub use queries::{Exhausted, ReadyEstimate};
pub use registry::{GroupChange, QueueGroups, Subscription};
pub use rocketmq::{
    GroupSettings, ROCKETMQ_GROUPS_MAX, RocketMqChange, RocketMqGroup, RocketMqSubscription,
};
pub use settle::Settlement;
pub(crate) use table::Row;
pub use table::{MESSAGE_BYTES, Queues};

pub use crate::error::{QueueError, Staleness};
