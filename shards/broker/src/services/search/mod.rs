//! Finding a topic's records by key: through the key index where a partition has one, and by
//! reading it elsewhere. One request does a bounded amount of either, and says where to go on.
//!
//! ```text
//! topic          on the shard that took the request: one partition after another
//! partition      on a lane's leader: half messages, timers, then the log
//! group_states   where each match stands in the topic's groups
//! ```

mod group_states;
mod partition;
mod topic;

use crate::routing::Handler;

pub use group_states::groups_of;
pub use topic::{FOUND_BYTES_MAX, FoundRecords, TopicSearch};

pub fn calls() -> Vec<Handler> {
    vec![
        Handler::of::<partition::SearchPartition>(),
        Handler::of::<partition::SearchPartitionAs>(),
        Handler::of::<group_states::GroupCommits>(),
    ]
}
