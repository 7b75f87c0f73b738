//! The metrics of held records.

use std::collections::BTreeMap;

use millrace_runtime::Metric;
use millrace_state::Catalog;
use millrace_state::held::HeldId;

use super::Timers;
use super::due_timers::LOOKAHEAD_MS;
use crate::lane::Lane;
use crate::routing::Router;

/// The topics of one lane that get a figure of their own.
const TOPICS_MAX: usize = 1000;

pub fn samples(shard: &Router) -> Vec<Metric> {
    let mut samples = Vec::new();
    for timers in shard.features::<Timers>() {
        let lane = &timers.lane;
        samples.extend(
            metrics(&timers)
                .into_iter()
                .map(|metric| metric.label("lane", lane.id)),
        );
        samples.extend(topic_samples(lane, &shard.catalog()));
    }
    samples
}

#[rustfmt::skip]
fn metrics(holder: &Timers) -> Vec<Metric> {
    let lane = &holder.lane;
    let (state, now_ms) = (lane.state(), lane.clock.stamp_ms());
    let (held, due_timers) = (state.held(), holder.due_timers.borrow());
    let since = |time_ms: Option<i64>| time_ms.map_or(0, |time_ms| (lane.host.wall_ms() - time_ms).max(0) as u64);
    let unread_ms = due_timers.next_load().map(|(at_ms, _)| at_ms + LOOKAHEAD_MS);
    let next_ms = due_timers.next_fire().map(|(due_ms, _)| due_ms).into_iter().chain(unread_ms).min();
    let halves = || held.halves.starting_at(HeldId::default()).map(|(_, half)| half);
    vec![
        Metric::gauge("timers_pending", "Scheduled records that have yet to fire", held.timers.schedules().map(|(_, own)| own.pending).sum()),
        Metric::gauge("timers_overdue_milliseconds", "On the leader, how long ago the oldest unfired timer was due", since(next_ms)),
        Metric::counter("timers_scheduled", "Records taken as timers", holder.scheduled.get()),
        Metric::counter("timers_fired", "Timers appended to their partitions", holder.fired.get()),
        Metric::counter("timers_recalled", "Timers withdrawn before they fired", holder.recalled.get()),
        Metric::gauge("halves_pending", "Half messages that await a decision, parked ones included", held.halves.count() as u64),
        Metric::gauge("halves_parked", "Half messages whose checks all went unanswered", halves().filter(|half| half.is_parked(now_ms)).count() as u64),
        Metric::gauge("halves_oldest_age_seconds", "Age of the oldest undecided half message", since(halves().map(|half| half.prepared_ms).min()) / 1000),
        Metric::counter("half_checks", "Checks of half messages handed to producers", holder.checks.get()),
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
