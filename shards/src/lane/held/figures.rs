//! The metrics of held records.

use std::collections::BTreeMap;

use millrace_state::Catalog;
use millrace_state::held::HeldId;
use prometheus_client::metrics::MetricType::{Counter as Total, Gauge};

use super::agenda::LOOKAHEAD_MS;
use crate::Shard;
use crate::lane::Lane;
use crate::metrics::{Figure, Sample};

/// The topics of one lane that get a figure of their own.
const TOPICS_MAX: usize = 1000;

pub(crate) fn samples(shard: &Shard) -> Vec<Sample> {
    let mut samples = Vec::new();
    for lane in shard.lanes() {
        samples.extend(figures(&lane).into_iter().map(|figure| Sample {
            figure,
            labels: vec![("lane", lane.id.to_string())],
        }));
        samples.extend(topic_samples(&lane, &shard.catalog()));
    }
    samples
}

#[rustfmt::skip]
fn figures(lane: &Lane) -> Vec<Figure> {
    let (state, holder, now_ms) = (lane.state(), &lane.held, lane.stamp_ms());
    let (held, agenda) = (state.held(), holder.agenda.borrow());
    let since = |time_ms: Option<i64>| time_ms.map_or(0, |time_ms| (lane.host.wall_ms() - time_ms).max(0) as u64);
    let unread_ms = agenda.next_load().map(|(at_ms, _)| at_ms + LOOKAHEAD_MS);
    let next_ms = agenda.next_fire().map(|(due_ms, _)| due_ms).into_iter().chain(unread_ms).min();
    let halves = || held.halves.starting_at(HeldId::default()).map(|(_, half)| half);
    vec![
        ("timers_pending", Gauge, "Scheduled records that have yet to fire", held.timers.schedules().map(|(_, own)| own.pending).sum()),
        ("timers_overdue_milliseconds", Gauge, "On the leader, how long ago the oldest unfired timer was due", since(next_ms)),
        ("timers_scheduled", Total, "Records taken as timers", holder.scheduled.get()),
        ("timers_fired", Total, "Timers appended to their partitions", holder.fired.get()),
        ("timers_recalled", Total, "Timers withdrawn before they fired", holder.recalled.get()),
        ("halves_pending", Gauge, "Half messages that await a decision, parked ones included", held.halves.count() as u64),
        ("halves_parked", Gauge, "Half messages whose checks all went unanswered", halves().filter(|half| half.is_parked(now_ms)).count() as u64),
        ("halves_oldest_age_seconds", Gauge, "Age of the oldest undecided half message", since(halves().map(|half| half.prepared_ms).min()) / 1000),
        ("half_checks", Total, "Checks of half messages handed to producers", holder.checks.get()),
    ]
}

/// From the leader alone, so that a sum over a cluster counts each timer once.
fn topic_samples(lane: &Lane, catalog: &Catalog) -> Vec<Sample> {
    let (state, mut by_topic) = (lane.state(), BTreeMap::<&str, u64>::new());
    let schedules = state.held().timers.schedules();
    for (id, schedule) in schedules.filter(|_| lane.replica.has_served()) {
        let partition = state.partitions().get(id).ok();
        if let Some(topic) = partition.and_then(|partition| catalog.topic_by_id(partition.topic)) {
            *by_topic.entry(&topic.name).or_default() += schedule.pending;
        }
    }
    let help = "A topic's scheduled records, on the lanes that this node leads";
    let sample = |(topic, pending): (&str, u64)| Sample {
        figure: ("topic_scheduled", Gauge, help, pending),
        labels: vec![("lane", lane.id.to_string()), ("topic", topic.to_owned())],
    };
    by_topic.into_iter().take(TOPICS_MAX).map(sample).collect()
}
