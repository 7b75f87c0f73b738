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
use millrace_state::{Catalog, LaneId, LaneState, PartitionId, Topic};
use serde::{Deserialize, Serialize};

use super::leader::serve_as_leader;
use super::ready::ReadyQueues;
use super::routes::{QueueRoute, QueueRoutes, Source};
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

/// A group's counts on one lane, from every one of its queues.
async fn count_queues(lane: &Lane, route: &QueueRoute) -> QueueCounts {
    let state = lane.state().clone();
    count_sources(lane, state, route.all_sources(lane.id)).await
}

/// The same at no cost for drained queues, and with the entries in flight.
pub async fn count_active(
    queues: &ReadyQueues,
    routes: &QueueRoutes,
    group: QueueGroupId,
) -> Option<QueueCounts> {
    let (lane, route) = (&queues.lane, routes.get(group).ok()?);
    let mut walk = queues.walk(&route);
    while queues.has_room()
        && let Some(source) = walk.next()
    {
        walk.examine(&source);
        pace().await;
    }
    lane.replica.check_leading().ok()?;
    let route = routes.get(group).ok()?;
    let (mut total, others) = queues.walk(&route).split_drained()?;
    let state = lane.proposed_state().clone();
    total += count_sources(
        lane,
        state,
        others.map(|position| route.source(lane.id, position)),
    )
    .await;
    Some(total)
}

async fn count_sources(
    lane: &Lane,
    state: LaneState,
    sources: impl Iterator<Item = Source<'_>>,
) -> QueueCounts {
    let (mut total, now_ms) = (QueueCounts::default(), lane.clock.stamp_ms());
    for source in sources {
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
