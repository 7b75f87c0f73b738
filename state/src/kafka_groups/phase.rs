//! Where a group is in its cycle of rebalances.

use serde::{Deserialize, Serialize};

/// Where a group is in its cycle.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Phase {
    #[default]
    Empty,
    /// Waiting for the members to join.
    Joining,
    /// Waiting for the leader's assignments.
    Assigning,
    Stable,
}

impl Phase {
    /// What Kafka's tools call it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Empty => "Empty",
            Self::Joining => "PreparingRebalance",
            Self::Assigning => "CompletingRebalance",
            Self::Stable => "Stable",
        }
    }
}
