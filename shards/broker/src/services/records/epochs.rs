//! Where a leader epoch ends in a partition.

use std::rc::Rc;

use millrace_replication::Responder;
use millrace_replication::cluster::Op;
use millrace_replication::replica::damaged;
use millrace_runtime::run_or_spawn;
use millrace_state::partitions::Extent;
use millrace_state::{Error, PartitionId};
use serde::{Deserialize, Serialize};

use super::page::Stored;
use crate::lane::Lane;
use crate::routing::LaneCall;

/// Asks for the first offset in `extent` that was stored after `epoch`, or else its end.
#[derive(Clone, Serialize, Deserialize)]
pub struct FindEpochEnd {
    pub partition: PartitionId,
    pub extent: Extent,
    pub epoch: i32,
}

impl LaneCall for FindEpochEnd {
    const OP: Op = Op(41);
    type Feature = Lane;
    type Reply = u64;

    fn serve(self, lane: &Rc<Lane>, responder: Responder<u64>) {
        let own = lane.clone();
        run_or_spawn(&*lane.host, async move {
            responder.send(epoch_end(&own, self.partition, self.extent, self.epoch).await);
        });
    }
}

/// Searches back from the end in growing steps, since after a failover the answer is near it.
async fn epoch_end(lane: &Lane, id: PartitionId, extent: Extent, epoch: i32) -> Result<u64, Error> {
    if epoch > lane.leader_epoch(id) {
        // It is from a deleted topic that had the same name.
        return Ok(extent.start);
    }
    let (mut low, mut high, mut end) = (extent.start, extent.end, extent.end);
    let mut step = 1_u64;
    while low < high {
        let offset = high.saturating_sub(step).max(low.midpoint(high));
        step = step.saturating_mul(4);
        let entries = lane.log().read(id.0, offset, 1).await.map_err(damaged)?;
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
