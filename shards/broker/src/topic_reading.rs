//! What one shard knows of each topic, for a scrape. The thread that scrapes adds the shards up.

use std::sync::Arc;

use millrace_runtime::pace;
use millrace_state::{Catalog, PartitionId, TopicId};

use crate::api::{Api, TopicTraffic};
use crate::lane::Lane;

/// Of a lane, between two looks at the clock.
const STEP_PARTITIONS: usize = 256;

pub struct TopicReading {
    pub traffic: Vec<TopicTraffic>,
    /// The bytes of batches in the shard's replicas. A topic may be listed several times.
    pub sizes: Vec<(TopicId, u64)>,
    /// It has every topic of the two lists that is not deleted, or still being made.
    pub catalog: Arc<Catalog>,
}

pub(crate) async fn read(api: &Api) -> TopicReading {
    let (router, mut sizes) = (&api.0.services.router, Vec::new());
    for lane in router.features::<Lane>() {
        let mut next = Some(PartitionId(0));
        while let Some(first) = next {
            next = add_sizes(&lane, first, &mut sizes);
            pace().await;
        }
    }
    TopicReading {
        traffic: api.0.traffic.rows(),
        sizes,
        catalog: router.catalog(),
    }
}

/// Adds one step's partitions, and returns the first of the rest.
fn add_sizes(
    lane: &Lane,
    first: PartitionId,
    sizes: &mut Vec<(TopicId, u64)>,
) -> Option<PartitionId> {
    let state = lane.state();
    let mut partitions = state.partitions().starting_at(first);
    for (_, partition) in partitions.by_ref().take(STEP_PARTITIONS) {
        match (sizes.last_mut(), partition.extent.bytes()) {
            (_, 0) => {}
            (Some((topic, sum)), bytes) if *topic == partition.topic => *sum += bytes,
            (_, bytes) => sizes.push((partition.topic, bytes)),
        }
    }
    partitions.next().map(|(id, _)| id)
}
