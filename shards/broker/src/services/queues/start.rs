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

/// A RocketMQ group that starts at the latest record reads a partition whole, if that still has
/// offset 0 and is younger than this. So a consumer may start a little after its producer.
pub const YOUNG_PARTITION_MS: i64 = 3_600_000;
/// The partitions that are searched by time at once.
const SEARCHES_MAX: usize = 16;

/// Where the group starts in each partition that has records before that.
pub(super) async fn find_starts(
    router: &Router,
    topic: &Topic,
    start: QueueStart,
    is_rocketmq: bool,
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
            ends.push((*place, extent.start, extent.stable_end()));
        }
    }
    let young_ms = router.host.wall_ms() - YOUNG_PARTITION_MS;
    let search = async |&(place, first, end): &(Placement, Offset, Offset)| {
        let timestamp_ms = match start {
            QueueStart::Time(timestamp_ms) => timestamp_ms,
            _ if is_rocketmq && first == Offset::ZERO => 0,
            _ => return Ok((place.id, end)),
        };
        let call = FindByTime {
            partition: place.id,
            timestamp_ms: Some(timestamp_ms),
        };
        let found = router.ask(place.lane, call).await?;
        let found = found.filter(|it| start != QueueStart::Latest || it.timestamp_ms > young_ms);
        Ok((place.id, found.map_or(end, |it| it.offset.min(end))))
    };
    let mut starts = Vec::with_capacity(ends.len());
    for some in ends.chunks(SEARCHES_MAX) {
        starts.extend(join_all(some.iter().map(search)).await);
        pace().await;
    }
    starts.into_iter().collect()
}
