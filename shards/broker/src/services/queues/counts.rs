//! Counting the messages in a group's queues, and telling what became of one.

use std::rc::Rc;

use millrace_io::Find;
use millrace_model::QueueGroupId;
use millrace_model::batch::Record;
use millrace_model::queue::{MessageStatus, QueueCounts};
use millrace_replication::Responder;
use millrace_replication::cluster::Op;
use millrace_replication::inflate::steps;
use millrace_runtime::{pace, pace_nth, run_or_spawn};
use millrace_state::{Catalog, LaneId, PartitionId, Topic};
use serde::{Deserialize, Serialize};

use super::leader::serve_as_leader;
use super::routes::QueueRoute;
use crate::lane::Lane;
use crate::routing::{Call, Router};

#[derive(Clone, Serialize, Deserialize)]
pub struct CountQueues(pub QueueGroupId);

impl Call for CountQueues {
    const OP: Op = Op(16);
    type Reply = QueueCounts;

    fn serve(self, router: &Rc<Router>, lane: LaneId, responder: Responder<QueueCounts>) {
        serve_as_leader(
            router,
            lane,
            responder,
            |leader, lane: Rc<Lane>, responder| {
                run_or_spawn(&*router.host, async move {
                    responder.send(match leader.routes.get(self.0) {
                        Ok(route) => Ok(count_queues(&lane, &route).await),
                        Err(error) => Err(error),
                    });
                });
            },
        );
    }
}

/// What the first `count` queue groups of `topic` have done with `record`, which is in a partition on `lane`.
pub async fn message_statuses(
    lane: &Lane,
    catalog: &Catalog,
    topic: &Topic,
    partition: PartitionId,
    record: &Record<'_>,
    count: usize,
) -> Vec<MessageStatus> {
    let (mut statuses, steps) = (Vec::new(), &mut steps());
    for group in catalog.queue_groups().on_topic(topic.id).take(count) {
        let passes = match &group.filter {
            Some(filter) => filter.matches_in_steps(record.headers.clone(), steps).await,
            None => true,
        };
        statuses.push(lane.state().queues().message_status(
            group,
            partition,
            record,
            passes,
            lane.clock.stamp_ms(),
        ));
        steps.end_step().await;
    }
    statuses
}

/// A group's counts on one lane.
pub async fn count_queues(lane: &Lane, route: &QueueRoute) -> QueueCounts {
    let (state, now_ms) = (lane.state().clone(), lane.clock.stamp_ms());
    let mut total = QueueCounts::default();
    for source in route.all_sources(lane.id) {
        pace().await;
        let (queue, queues) = (source.queue, state.queues());
        let Ok(partition) = state.partitions().get(queue.partition) else {
            continue;
        };
        if source.is_dead_letters && !queues.contains(queue) {
            continue;
        }
        let offsets = partition.extent.start..partition.extent.stable_end();

        for (at, counts) in queues.counts(queue, offsets.clone(), now_ms).enumerate() {
            total += counts;
            pace_nth(at).await;
        }
        let first = Find::Retained {
            append_ms_min: i64::MIN,
            stream_bytes_min: 0,
        };
        if let Some(oldest) = queues.oldest(queue, offsets)
            && let Ok(found) = lane.log().find(queue.partition.0, oldest.0, first).await
            && let Some(place) = found.at
        {
            let age_ms = (lane
                .clock
                .wall_ms_of(now_ms)
                .saturating_sub(lane.clock.wall_ms_of(place.append_ms)))
            .max(0) as u64;
            total.oldest_age_ms = total.oldest_age_ms.max(age_ms);
        }
    }
    total
}
