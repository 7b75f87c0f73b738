//! Where a leader epoch ends in a partition.

use std::rc::Rc;

use millrace_model::Offset;
use millrace_replication::Responder;
use millrace_replication::cluster::Op;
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
    type Reply = Offset;

    fn serve(self, lane: &Rc<Lane>, responder: Responder<Offset>) {
        let own = lane.clone();
        run_or_spawn(&*lane.host, async move {
            responder.send(epoch_end(&own, self.partition, self.extent, self.epoch).await);
        });
    }
}

/// Searches back from the end in growing steps, since after a failover the answer is near it.
async fn epoch_end(
    lane: &Lane,
    id: PartitionId,
    extent: Extent,
    epoch: i32,
) -> Result<Offset, Error> {
    if epoch > lane.leader_epoch(id) {
        // It is from a deleted topic that had the same name.
        return Ok(extent.start);
    }
    let (mut low, mut high, mut end) = (extent.start, extent.end, extent.end);
    let mut step = 1_u64;
    while low < high {
        let offset = Offset(high.0.saturating_sub(step).max(low.0.midpoint(high.0)));
        step = step.saturating_mul(4);
        let entries = lane
            .log()
            .read(id.0, offset.0, 1)
            .await
            .map_err(Error::damaged)?;
        let Some(data) = entries.into_iter().next() else {
            high = offset;
            continue;
        };
        let stored = Stored::new(data, None)?;
        let batch = stored.batch();
        if batch.leader_epoch() <= epoch {
            low = Offset(batch.next_offset()).max(offset.next());
        } else {
            end = end.min(Offset(batch.base_offset()));
            high = offset.min(end);
        }
    }
    Ok(end.max(extent.start))
}
