//! One partition, while the leader decides on its compaction.

use std::time::Duration;

use millrace_model::Offset;
use millrace_state::PartitionId;
use millrace_state::compaction::Compacted;
use millrace_state::partitions::{Extent, Partition, Rules};
use millrace_state::settings::Compaction;

pub(super) const SLICE_PAUSE: Duration = Duration::from_micros(20);

/// One partition as it was when its review began, but for the trims that the review has come to.
pub(super) struct Review {
    pub id: PartitionId,
    pub partition: Partition,
    /// Set while its topic is compacted.
    pub policy: Option<Compaction>,
    /// `None` until it has been measured once.
    pub decided: Option<Compacted>,
}

impl Review {
    pub fn extent(&self) -> &Extent {
        &self.partition.extent
    }

    pub fn compacted(&self) -> Compacted {
        (self.decided.clone()).unwrap_or_else(|| Compacted::new(self.extent()))
    }

    pub fn trim(&mut self, start: Offset, start_bytes: u64) {
        let extent = &mut self.partition.extent;
        extent.start = extent.start.max(start);
        extent.start_bytes = extent.start_bytes.max(start_bytes);
    }

    pub fn settings(&self) -> (Rules, Option<Compaction>) {
        (self.partition.rules, self.policy)
    }
}
