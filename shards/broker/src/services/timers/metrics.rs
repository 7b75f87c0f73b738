//! The metrics of timers.

use std::collections::BTreeMap;
use std::rc::Rc;

use millrace_runtime::{Metric, pace, run_or_spawn};
use millrace_state::{Catalog, TopicId};

use super::due_timers::LOOKAHEAD_MS;
use super::feature::Timers;
use crate::lane::Lane;
use crate::routing::Router;

/// The topics of one lane that get a sample of their own.
const TOPICS_MAX: usize = 1000;

pub fn samples(router: &Router) -> Vec<Metric> {
    let mut samples = Vec::new();
    for timers in router.features::<Timers>() {
        let lane = &timers.lane;
        samples.extend(
            metrics(&timers)
                .into_iter()
                .map(|metric| metric.label("lane", lane.id)),
        );
        samples.extend(topic_samples(&timers, &router.catalog()));
    }
    samples
}

#[rustfmt::skip]
fn metrics(timers: &Timers) -> Vec<Metric> {
    let lane = &timers.lane;
    let state = lane.state();
    let due_timers = timers.due_timers.borrow();
    let since = |time_ms: Option<i64>| time_ms.map_or(0, |time_ms| (lane.host.wall_ms() - time_ms).max(0) as u64);
    let unread_ms = due_timers.next_load().map(|(at_ms, _)| at_ms + LOOKAHEAD_MS);
    let next_ms = due_timers.next_fire().map(|(due_ms, _)| due_ms).into_iter().chain(unread_ms).min();
    vec![
        Metric::gauge("timers_pending", "Scheduled records that have yet to fire", state.held().timers.pending()),
        Metric::gauge("timers_overdue_milliseconds", "On the leader, how long ago the oldest unfired timer was due", since(next_ms)),
        Metric::counter("timers_scheduled", "Records taken as timers", timers.scheduled.get()),
        Metric::counter("timers_fired", "Timers appended to their partitions", timers.fired.get()),
        Metric::counter("timers_recalled", "Timers withdrawn before they fired", timers.recalled.get()),
    ]
}

/// From the leader alone, so that a sum over a cluster counts each timer once.
async fn count_by_topic(lane: &Lane) -> BTreeMap<TopicId, u64> {
    let (timers, mut by_topic) = (lane.state().held().timers.clone(), BTreeMap::new());
    let schedules = timers.schedules().take_while(|_| lane.replica.has_served());
    for (count, (id, schedule)) in (1..).zip(schedules) {
        if let Ok(partition) = lane.state().partitions().get(id)
            && (by_topic.len() < TOPICS_MAX || by_topic.contains_key(&partition.topic))
        {
            *by_topic.entry(partition.topic).or_default() += schedule.pending;
        }
        if count % 256 == 0 {
            pace().await;
        }
    }
    by_topic
}

/// If counting takes more than a slice, a scrape shows the count that an earlier one began.
fn topic_samples(timers: &Rc<Timers>, catalog: &Catalog) -> Vec<Metric> {
    let (lane, own) = (&timers.lane, timers.clone());
    if !timers.is_counting.replace(true) {
        run_or_spawn(&*lane.host, async move {
            own.by_topic.replace(count_by_topic(&own.lane).await);
            own.is_counting.set(false);
        });
    }
    let help = "A topic's scheduled records, on the lanes that this node leads";
    let sample = |(topic, pending): (&TopicId, &u64)| {
        Some(
            Metric::gauge("topic_scheduled", help, *pending)
                .label("lane", lane.id)
                .label("topic", &catalog.topic_by_id(*topic)?.name),
        )
    };
    timers.by_topic.borrow().iter().filter_map(sample).collect()
}
