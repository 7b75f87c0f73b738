//! A group's membership, in terms that fit every protocol.

use std::sync::Arc;

use millrace_state::GroupProtocol;
use millrace_state::filter::Filter;
use millrace_state::kafka_groups::Phase;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct GroupView {
    pub protocol: GroupProtocol,
    pub generation: i64,
    pub phase: Phase,
    /// The topics that it subscribes to, as far as the broker can tell.
    pub topics: Vec<String>,
    pub members: Vec<MemberView>,
    /// Of a Wire v2 group, once it is fixed.
    pub filter: Option<Filter>,
    /// The wall time of the last rebalance. Only in the description of a Wire v2 group.
    pub rebalanced_ms: Option<i64>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct MemberView {
    pub id: String,
    /// Topics and partition numbers.
    pub assignment: Vec<(Arc<str>, u32)>,
    /// The wall time of the last heartbeat. Only in the description of a Wire v2 group.
    pub heartbeat_ms: Option<i64>,
}

impl GroupView {
    pub fn subscribes_to(&self, topic: &str) -> bool {
        self.topics.iter().any(|name| name == topic)
    }
}
