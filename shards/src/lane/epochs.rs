//! Kafka's leader epochs, by which a consumer learns that the offsets it has read were cut off.
//!
//! Whatever issues offsets a second time first raises the epoch, and every batch carries the epoch
//! in which it was stored. So an epoch ends at the first batch of a later one.

use std::rc::Rc;

use millrace_runtime::run_or_spawn;
use millrace_state::partitions::Extent;
use millrace_state::{Error, PartitionId, Placement};

use super::{Lane, Stored, damaged};
use crate::Shard;

/// The protocol from which partition ids count. Every node must name the same epoch.
const PARTITION_ID_PROTOCOL: u16 = 3;

/// A partition's epoch in a term of its lane. A truncation leaves the term alone, and puts a
/// partition with a higher id on the same lane.
pub(crate) fn leader_epoch(term: u64, partition: PartitionId, protocol: u16) -> i32 {
    let added = partition.0 * u64::from(protocol >= PARTITION_ID_PROTOCOL);
    term.saturating_add(added).try_into().unwrap_or(i32::MAX)
}

impl Lane {
    pub(super) fn leader_epoch(&self, partition: PartitionId) -> i32 {
        // A starting node's catalog may be behind its lanes.
        let protocol = match self.context.protocol.get() {
            ..PARTITION_ID_PROTOCOL if self.state().clock().is_some() => PARTITION_ID_PROTOCOL,
            protocol => protocol,
        };
        leader_epoch(self.replica.term(), partition, protocol)
    }

    /// Searches back from the end in growing steps, since after a failover the answer is near it.
    async fn epoch_end(&self, id: PartitionId, extent: Extent, epoch: i32) -> Result<u64, Error> {
        if epoch > self.leader_epoch(id) {
            // It is from a deleted topic that had the same name.
            return Ok(extent.start);
        }
        let (mut low, mut high, mut end) = (extent.start, extent.end, extent.end);
        let mut step = 1_u64;
        while low < high {
            let offset = high.saturating_sub(step).max(low.midpoint(high));
            step = step.saturating_mul(4);
            let entries = self.log().read(id.0, offset, 1).await.map_err(damaged)?;
            let Some(data) = entries.into_iter().next() else {
                high = offset;
                continue;
            };
            let stored = Stored::new(data, None)?;
            let batch = stored.batch();
            if batch.leader_epoch() <= epoch {
                low = batch.next_offset().max(offset + 1);
            } else {
                end = end.min(batch.base_offset());
                high = offset.min(end);
            }
        }
        Ok(end.max(extent.start))
    }
}

impl Shard {
    /// The first offset in `extent` that was stored after `epoch`, or else its end.
    pub(crate) async fn epoch_end(
        self: &Rc<Self>,
        place: Placement,
        extent: Extent,
        epoch: i32,
    ) -> Result<u64, Error> {
        self.on_lane(place.lane, move |lane, responder| {
            let searched = lane.clone();
            run_or_spawn(&*lane.host, async move {
                responder.send(searched.epoch_end(place.id, extent, epoch).await);
            });
        })
        .await
    }
}
