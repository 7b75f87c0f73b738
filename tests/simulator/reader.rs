//! The clients that read, and hold every page against the model.

use std::time::Duration;

use millrace_broker::api::{FetchOptions, Page};
use millrace_runtime::Host;
use millrace_state::{Error, PartitionId, Placement};

use crate::client::fetch_options;
use crate::node::Node;
use crate::partition::{Known, Status};
use crate::world::World;

const BATCH_BYTES_MAX: usize = 1 << 20;

/// Where a reader goes on from.
enum Next {
    At(u64),
    /// The partition has no more, or is gone.
    End,
    /// The offset could not be read.
    Failed,
}

async fn fetch(node: &Node, positions: &[(Placement, u64)], wait: Option<Duration>) -> Vec<Next> {
    let world = &node.world;
    let bytes_max = world.pick(&[1, 2_000, 20_000, 1 << 20, 1 << 20]);
    let options = FetchOptions {
        deadline: wait.map(|wait| node.process.now() + wait),
        ..fetch_options(bytes_max)
    };
    let target = |&(place, offset): &(Placement, u64)| (world.targets(place.id).read, offset);
    let targets = Vec::from_iter(positions.iter().map(target));
    world.count("client: reads", 1);
    let known: Vec<Known> = positions
        .iter()
        .map(|(place, _)| world.partition(place.id).known(world.now()))
        .collect();
    let pages = node.client().fetch_many(&targets, options).await;
    let pages = pages.unwrap_or_else(|error| violation!("a read was refused as a whole: {error}"));
    let judged = positions.iter().zip(known).zip(pages);
    judged
        .map(|((&(place, offset), known), page)| judge(world, place.id, offset, known, page))
        .collect()
}

fn judge(
    world: &World,
    id: PartitionId,
    from: u64,
    known: Known,
    page: Result<Page, Error>,
) -> Next {
    let now = world.now();
    let mut partition = world.partition(id);
    let page = match page {
        Ok(page) => page,
        Err(Error::OffsetOutOfRange {
            earliest, latest, ..
        }) if from < earliest.0 => {
            world.count(
                "seen: records trimmed",
                partition.see_bounds(known, earliest.0..latest.0, now),
            );
            return Next::At(earliest.0);
        }
        Err(Error::PartitionRetired | Error::TopicNotFound { .. })
            if partition.status != Status::Live =>
        {
            return Next::End;
        }
        Err(error) => {
            world.excuse("a read", &error);
            return Next::Failed;
        }
    };
    tracing::debug!(partition = id.0, from, ?page.extent, %page.next_offset, batches = page.batches.len(), "read");
    world.count(
        "seen: records trimmed",
        partition.see_bounds(known, page.extent.start.0..page.extent.end.0, now),
    );
    ensure!(
        from >= page.extent.start.0,
        "partition {id} served the trimmed offset {}",
        from
    );

    let (mut next, mut records, mut gaps) = (from, 0, Vec::new());
    for (nth, stored) in page.batches.iter().enumerate() {
        let batch = stored.batch();
        ensure!(
            batch.verify_checksum().is_ok(),
            "partition {id} served a damaged batch"
        );
        for record in batch
            .records(BATCH_BYTES_MAX)
            .unwrap()
            .iter()
            .map(Result::unwrap)
        {
            partition.see_record(known, &record);
            if record.offset < next {
                ensure!(
                    nth == 0 && records == 0,
                    "partition {id} served offset {} out of order",
                    record.offset
                );
                continue;
            }
            gaps.extend((next < record.offset).then_some(next..record.offset));
            (next, records) = (record.offset + 1, records + 1);
        }
    }
    ensure!(
        (next..=page.extent.end.0.max(from)).contains(&page.next_offset.0),
        "partition {id}: a read up to {next} goes on from {}",
        page.next_offset
    );
    gaps.extend((next < page.next_offset.0).then_some(next..page.next_offset.0));
    for gap in gaps {
        world.count("seen: records compacted away", gap.end - gap.start);
        partition.see_gap(gap, now);
    }
    world.count("client: records verified", records);
    if page.next_offset < page.extent.end {
        Next::At(page.next_offset.0)
    } else {
        Next::End
    }
}

/// One read of a few partitions: from the start, from anywhere, or waiting at the end.
pub async fn read_anywhere(node: &Node, places: &[Placement]) {
    let world = &node.world;
    let position = |place: &Placement| {
        let Known { start, end, .. } = world.partition(place.id).known(world.now());
        (*place, world.pick(&[start, end, world.number(..=end)]))
    };
    let wait = world
        .one_in(2)
        .then(|| Duration::from_millis(world.number(..20)));
    fetch(node, &places.iter().map(position).collect::<Vec<_>>(), wait).await;
}

/// Reads all of every partition. No write may be in flight.
pub async fn audit(node: &Node) {
    let world = &node.world;
    let places = world.topics.borrow().all_places();
    for place in places {
        let (mut offset, mut is_whole) = (0, true);
        loop {
            match fetch(node, &[(place, offset)], None).await.remove(0) {
                Next::At(next) => {
                    ensure!(
                        next > offset,
                        "a reader of partition {} is stuck at {offset}",
                        place.id
                    );
                    offset = next;
                }
                Next::End => break,
                // What lies beyond damage must still be right, if it is served.
                Next::Failed => (offset, is_whole) = (offset + world.number(1..8), false),
            }
        }
        if is_whole {
            world.partition(place.id).audited();
        }
    }
}
