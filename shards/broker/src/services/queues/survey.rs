//! Counting what is in the queues: for one group on request, and for all in a survey that feeds the
//! metrics and clears away the queues of deleted groups.

use std::rc::Rc;
use std::time::Duration;

use millrace_io::Find;
use millrace_model::batch::Record;
use millrace_model::queue::{QueueCounts, QueueDescription, QueueStanding};
use millrace_replication::Responder;
use millrace_replication::cluster::Op;
use millrace_runtime::{Metric, join_all, run_or_spawn};
use millrace_state::queues::{QueueChange, QueueGroupId, QueueId};
use millrace_state::{Catalog, Error, LaneId, PartitionId, Topic};
use serde::{Deserialize, Serialize};

use super::SLICE_PAUSE;
use super::routes::QueueRoute;
use crate::lane::Lane;
use crate::routing::{Call, Router};

/// The most triples of group, topic and lane for which one shard reports. The longest queues win.
const SERIES_MAX: usize = 1000;
const SURVEY_PAUSE_MIN: Duration = Duration::from_secs(1);
/// A survey is followed by a pause this many times as long.
const SURVEY_PAUSE_RATIO: u32 = 50;
const ROWS_PER_SLICE: usize = 2048;
/// What a queue costs to count, or a group to route, in rows.
const QUEUE_ROWS: usize = 32;

/// One group's counts on one lane.
pub struct Series {
    labels: Vec<(&'static str, String)>,
    counts: QueueCounts,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct CountQueues(QueueGroupId);

impl Call for CountQueues {
    const OP: Op = Op(16);
    type Reply = QueueCounts;

    fn serve(self, shard: &Rc<Router>, lane: LaneId, responder: Responder<QueueCounts>) {
        shard.with_leader(lane, responder, |lane, responder| {
            let (route, lane) = (shard.queue_route(self.0), lane.clone());
            run_or_spawn(&*shard.host, async move {
                responder.send(match route {
                    Ok(route) => Ok(lane.count_queues(&route, &mut 0).await),
                    Err(error) => Err(error),
                });
            });
        });
    }
}

impl Lane {
    /// Where `record`, of a partition of `topic` on this lane, stands with each queue group.
    pub fn queue_standings(
        &self,
        catalog: &Catalog,
        topic: &Topic,
        partition: PartitionId,
        record: &Record<'_>,
    ) -> Vec<QueueStanding> {
        let (state, now_ms) = (self.state(), self.clock.stamp_ms());
        let groups = catalog.queue_groups().on_topic(topic.id);
        Vec::from_iter(groups.map(|group| {
            let queue = QueueId {
                partition,
                group: group.id,
            };
            state.queues().standing((group, queue), record, now_ms)
        }))
    }

    /// `rows` counts the work since the last pause.
    async fn count_queues(&self, route: &QueueRoute, rows: &mut usize) -> QueueCounts {
        let (state, now_ms) = (self.state().clone(), self.clock.stamp_ms());
        let mut total = QueueCounts::default();
        for source in route.all_sources(self.id) {
            let (queue, queues) = (source.queue, state.queues());
            let Ok(partition) = state.partitions().get(queue.partition) else {
                continue;
            };
            if source.is_dead_letters && !queues.contains(queue) {
                continue;
            }
            let offsets = partition.extent.start..partition.extent.stable_end();
            *rows += QUEUE_ROWS;
            for counts in queues.counts(queue, offsets.clone(), now_ms) {
                total += counts;
                *rows += 1;
                if *rows >= ROWS_PER_SLICE {
                    *rows = 0;
                    self.host.sleep(SLICE_PAUSE).await;
                }
            }
            let first = Find::Retained {
                append_ms_min: i64::MIN,
                stream_bytes_min: 0,
            };
            if let Some(oldest) = queues.oldest(queue, offsets)
                && let Ok(found) = self.log().find(queue.partition.0, oldest, first).await
                && let Some(place) = found.at
            {
                let age_ms = (self
                    .clock
                    .wall_ms_of(now_ms)
                    .saturating_sub(self.clock.wall_ms_of(place.append_ms)))
                .max(0) as u64;
                total.oldest_age_ms = total.oldest_age_ms.max(age_ms);
            }
        }
        total
    }
}

impl Router {
    /// The queue groups of this name, in the order of their topics' names.
    pub async fn describe_queues(
        self: &Rc<Self>,
        name: &str,
    ) -> Result<Vec<QueueDescription>, Error> {
        let (catalog, mut described) = (self.current_catalog().await?, Vec::new());
        for group in catalog.queue_groups().named(name) {
            described.push(self.describe_queue(group.id).await?);
        }
        described.sort_by(|one, other| one.topic.cmp(&other.topic));
        Ok(described)
    }

    /// A group's settings, and its counts summed over its lanes. It fails if any lane does.
    pub async fn describe_queue(
        self: &Rc<Self>,
        id: QueueGroupId,
    ) -> Result<QueueDescription, Error> {
        let (route, mut counts) = (self.queue_route(id)?, QueueCounts::default());
        let asked = route.lanes().map(|lane| self.ask(lane, CountQueues(id)));
        for of_lane in join_all(asked).await {
            counts += of_lane?;
        }
        let (filter, settings) = (route.group.filter.as_ref(), route.group.settings.clone());
        Ok(QueueDescription {
            topic: route.topic.name.clone(),
            ordered: route.group.is_ordered,
            tags: filter.and_then(|filter| filter.tags()).map(Into::into),
            sql: filter.and_then(|filter| filter.sql()).map(Into::into),
            attempts: settings.attempts,
            backoff_ms: settings.backoff_ms,
            dead_letter_topic: settings.dead_letter_topic,
            max_leases: settings.leases_max,
            max_waiters: settings.waiters_max,
            counts,
        })
    }

    pub async fn survey_queues(self: Rc<Self>) {
        let mut pause = SURVEY_PAUSE_MIN;
        loop {
            self.host.sleep(pause).await;
            let (began, catalog) = (self.host.now(), self.catalog());
            let (mut all, mut rows) = (Vec::new(), 0);
            for lane in self.lanes() {
                self.sweep_queues(&lane, &catalog).await;
                for group in catalog.queue_groups().iter() {
                    if lane.replica.check_leading().is_ok()
                        && let Ok(route) = self.queue_route(group.id)
                        && !route.all_sources(lane.id).is_empty()
                    {
                        let labels = vec![
                            ("group", group.name.clone()),
                            ("topic", route.topic.name.clone()),
                            ("lane", lane.id.to_string()),
                        ];
                        let counts = lane.count_queues(&route, &mut rows).await;
                        all.push(Series { labels, counts });
                    }
                }
                all.sort_by_key(|it| std::cmp::Reverse(it.counts.ready + it.counts.leased));
                all.truncate(SERIES_MAX);
            }
            self.queues.survey.replace(all);
            let took = self.host.now() - began;
            pause = (took * SURVEY_PAUSE_RATIO).clamp(SURVEY_PAUSE_MIN, 15 * SURVEY_PAUSE_MIN);
        }
    }

    async fn sweep_queues(&self, lane: &Lane, catalog: &Catalog) {
        let queues = lane.proposed_state().queues().clone();
        for (visited, queue) in (1..).zip(queues.ids()) {
            let is_deleted = catalog.queue_groups().is_deleted(queue.group);
            if is_deleted && lane.check_running().is_ok() {
                lane.change_queue(QueueChange::delete(queue));
            }
            if is_deleted || visited % ROWS_PER_SLICE == 0 {
                self.host.sleep(SLICE_PAUSE).await;
            }
        }
    }
}

/// The figures of the shard's last survey.
#[rustfmt::skip]
pub fn samples(shard: &Router) -> Vec<Metric> {
    let waiters = shard.queues.rooms.borrow().waiters as u64;
    let mut samples = vec![Metric::gauge("queue_waiters", "POPs waiting for messages", waiters).label("shard", shard.index)];
    for Series { labels, counts } in shard.queues.survey.borrow().iter() {
        let metrics = [
            Metric::gauge("queue_ready", "Messages that a POP may take", counts.ready),
            Metric::gauge("queue_leased", "Messages that workers hold", counts.leased),
            Metric::gauge("queue_retrying", "Messages in their back-off, or on their way to the dead-letter topic", counts.retrying),
            Metric::gauge("queue_held_back", "Messages behind an earlier one with their key", counts.held_back),
            Metric::gauge("queue_oldest_age_ms", "Age of the oldest message that is not settled", counts.oldest_age_ms),
            Metric::counter("queue_acked", "Messages acknowledged", counts.acked),
            Metric::counter("queue_dead", "Messages moved to the dead-letter topic", counts.dead),
            Metric::counter("queue_skipped", "Messages that the group's filter passed over", counts.skipped),
            Metric::counter("queue_expired", "Messages deleted by retention before they were settled", counts.expired),
        ];
        samples.extend(metrics.map(|metric| Metric { labels: labels.clone(), ..metric }));
    }
    samples
}
