//! The metrics of timers.

use std::collections::BTreeMap;

use millrace_runtime::Metric;
use millrace_state::Catalog;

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
        samples.extend(topic_samples(lane, &router.catalog()));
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
        Metric::gauge("timers_pending", "Scheduled records that have yet to fire", state.held().timers.schedules().map(|(_, own)| own.pending).sum()),
        Metric::gauge("timers_overdue_milliseconds", "On the leader, how long ago the oldest unfired timer was due", since(next_ms)),
        Metric::counter("timers_scheduled", "Records taken as timers", timers.scheduled.get()),
        Metric::counter("timers_fired", "Timers appended to their partitions", timers.fired.get()),
        Metric::counter("timers_recalled", "Timers withdrawn before they fired", timers.recalled.get()),
    ]
}

/// From the leader alone, so that a sum over a cluster counts each timer once.
fn topic_samples(lane: &Lane, catalog: &Catalog) -> Vec<Metric> {
    let (state, mut by_topic) = (lane.state(), BTreeMap::<&str, u64>::new());
    let schedules = state.held().timers.schedules();
    for (id, schedule) in schedules.filter(|_| lane.replica.has_served()) {
        let partition = state.partitions().get(id).ok();
        if let Some(topic) = partition.and_then(|partition| catalog.topic_by_id(partition.topic)) {
            *by_topic.entry(&topic.name).or_default() += schedule.pending;
        }
    }
    let help = "A topic's scheduled records, on the lanes that this node leads";
    let sample = |(topic, pending): (&str, u64)| {
        Metric::gauge("topic_scheduled", help, pending)
            .label("lane", lane.id)
            .label("topic", topic)
    };
    by_topic.into_iter().take(TOPICS_MAX).map(sample).collect()
}
