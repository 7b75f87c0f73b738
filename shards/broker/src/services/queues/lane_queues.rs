//! Steps that several parts take on the queues of a lane that this node leads.

use std::ops::Range;
use std::time::Duration;

use millrace_model::Offset;
use millrace_state::PartitionId;
use millrace_state::entry::Change;
use millrace_state::queues::QueueChange;

use crate::lane::Lane;

/// Between the slices of a long job. Unlike a yield, it lets the reactor poll.
pub(super) const SLICE_PAUSE: Duration = Duration::from_micros(20);

/// The offsets of a partition that may be delivered, unless it is deleted.
pub(super) fn deliverable(lane: &Lane, partition: PartitionId) -> Option<Range<Offset>> {
    let proposed = lane
        .proposed_state()
        .partitions()
        .get(partition)
        .ok()?
        .extent;
    Some(proposed.start..lane.extent(partition).ok()?.stable_end())
}

/// As [`Lane::propose`].
pub(super) fn propose_change(lane: &Lane, change: QueueChange) {
    lane.propose(Change::Queue(change), Vec::new());
}
