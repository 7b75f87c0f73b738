//! A periodic pass over a shard's lanes. It counts every group's messages for the metrics, and
//! deletes the queues of groups that are gone.

use std::cell::RefCell;
use std::cmp::Reverse;
use std::rc::Rc;
use std::time::Duration;

use millrace_model::queue::QueueCounts;
use millrace_runtime::{Class, Metric, pace};
use millrace_state::Catalog;

use super::counts::count_active;
use super::lane_queues::propose_change;
use super::ready::ReadyQueues;
use super::routes::QueueRoutes;
use super::wait_list::WaitLists;
use crate::routing::Router;

/// The most triples of group, topic and lane for which one shard reports. The longest queues win.
const SERIES_MAX: usize = 1000;
const PAUSE_MIN: Duration = Duration::from_secs(1);
const PAUSE_MAX: Duration = Duration::from_secs(15);
/// A pass is followed by a pause this many times as long.
const PAUSE_RATIO: u32 = 50;

/// One group's counts on one lane.
struct Series {
    labels: Vec<(&'static str, String)>,
    counts: QueueCounts,
}

/// One for each shard.
pub struct QueueMonitor {
    router: Rc<Router>,
    routes: Rc<QueueRoutes>,
    wait_lists: Rc<WaitLists>,
    /// From the last pass.
    series: RefCell<Vec<Series>>,
}

impl QueueMonitor {
    pub(super) fn start(
        router: &Rc<Router>,
        routes: Rc<QueueRoutes>,
        wait_lists: Rc<WaitLists>,
    ) -> Rc<Self> {
        let monitor = Rc::new(Self {
            router: router.clone(),
            routes,
            wait_lists,
            series: RefCell::default(),
        });
        router
            .host
            .spawn_in(Class::Background, Box::pin(monitor.clone().run()));
        monitor
    }

    async fn run(self: Rc<Self>) {
        let (host, mut pause) = (&self.router.host, PAUSE_MIN);
        loop {
            host.sleep(pause).await;
            let began = host.now();
            let series = self.pass().await;
            self.series.replace(series);
            pause = ((host.now() - began) * PAUSE_RATIO).clamp(PAUSE_MIN, PAUSE_MAX);
        }
    }

    async fn pass(&self) -> Vec<Series> {
        let (catalog, mut all) = (self.router.catalog(), Vec::new());
        for queues in self.router.features::<ReadyQueues>() {
            let lane = &queues.lane;
            let version = Some(catalog.version());
            if lane.check_running().is_ok() && queues.swept_version.replace(version) != version {
                queues.prune(&self.routes).await;
                delete_orphaned_queues(&queues, &catalog).await;
            }
            for group in catalog.queue_groups().iter() {
                if lane.replica.check_leading().is_ok()
                    && let Ok(route) = self.routes.get(group.id)
                    && route.source_count(lane.id) > 0
                    && let Some(counts) = count_active(&queues, &self.routes, group.id).await
                {
                    let labels = vec![
                        ("group", group.name.clone()),
                        ("topic", route.topic.name.clone()),
                        ("lane", lane.id.to_string()),
                    ];

                    all.push(Series { labels, counts });
                }
                if all.len() >= 2 * SERIES_MAX {
                    keep_longest(&mut all);
                }
                pace().await;
            }
            keep_longest(&mut all);
        }
        all
    }

    #[rustfmt::skip]
    pub fn metrics(&self) -> Vec<Metric> {
        let waiters = self.wait_lists.waiters() as u64;
        let mut samples = vec![Metric::gauge("queue_waiters", "POPs waiting for messages", waiters).label("shard", self.router.index)];
        for queues in self.router.features::<ReadyQueues>() {
            samples.push(Metric::counter("queue_visits", "Looks at a group's queue in one partition", queues.visits.get()).label("lane", queues.lane.id));
        }
        for Series { labels, counts } in self.series.borrow().iter() {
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
}

async fn delete_orphaned_queues(ready: &ReadyQueues, catalog: &Catalog) {
    let lane = &ready.lane;
    let queues = lane.proposed_state().queues().clone();
    for queue in queues.ids() {
        let is_deleted = catalog.queue_groups().is_deleted(queue.group);
        // One whose partition is deleted takes no changes, and goes with that.
        let exists = || {
            let proposed = lane.proposed_state();
            proposed.queues().contains(queue) && proposed.partitions().get(queue.partition).is_ok()
        };
        while is_deleted && exists() {
            if lane.check_running().is_err() {
                return ready.swept_version.set(None);
            }
            let change = lane.proposed_state().queues().plan_deletion(queue);
            propose_change(lane, change);
            pace().await;
        }
        pace().await;
    }
}

fn keep_longest(all: &mut Vec<Series>) {
    all.sort_by_key(|it| Reverse(it.counts.ready + it.counts.leased));
    all.truncate(SERIES_MAX);
}
