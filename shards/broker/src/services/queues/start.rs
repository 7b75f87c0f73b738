//! Starting a new queue group elsewhere than at the earliest record.
//!
//! The shard that takes the first POP finds the offsets at once. The controller has the lanes store
//! them before it commits the group's subscription, without which no lane grants a lease. So no
//! worker can be answered, or wait, before the start is fixed.

use millrace_model::queue::QueueStart;
use millrace_model::{Offset, PartitionId};
use millrace_runtime::{join_all, pace};
use millrace_state::{Error, Placement, Topic};

use crate::routing::{Router, Routing};
use crate::services::records::{FindByTime, extents};

/// The partitions that are searched by time at once.
const SEARCHES_MAX: usize = 16;

/// Where the group starts in each partition that has records before that.
pub(super) async fn find_starts(
    router: &Router,
    topic: &Topic,
    start: QueueStart,
) -> Result<Vec<(PartitionId, Offset)>, Error> {
    if start == QueueStart::Earliest {
        return Ok(Vec::new());
    }
    let mut ends = Vec::new();
    let found = extents(router, &topic.partitions, Routing::Forward).await;
    for (place, extent) in topic.partitions.iter().zip(found) {
        let extent = extent?;
        // What an open transaction has written is published only when it commits.
        if extent.stable_end() > extent.start {
            ends.push((*place, extent.stable_end()));
        }
    }
    let search = async |&(place, end): &(Placement, Offset)| {
        let QueueStart::Time(timestamp_ms) = start else {
            return Ok((place.id, end));
        };
        let call = FindByTime {
            partition: place.id,
            timestamp_ms: Some(timestamp_ms),
        };
        let found = router.ask(place.lane, call).await?;
        Ok((place.id, found.map_or(end, |it| it.offset.min(end))))
    };
    let mut starts = Vec::with_capacity(ends.len());
    for some in ends.chunks(SEARCHES_MAX) {
        starts.extend(join_all(some.iter().map(search)).await);
        pace().await;
    }
    starts.into_iter().collect()
}
