//! The metrics of half messages.

use millrace_runtime::Metric;
use millrace_state::held::HeldId;

use super::store::HalfStore;
use crate::lane::Feature;
use crate::routing::Router;

pub fn samples(router: &Router) -> Vec<Metric> {
    let stores = router.features::<HalfStore>();
    stores
        .iter()
        .flat_map(|store| metrics(store).map(|metric| metric.label("lane", store.lane().id)))
        .collect()
}

#[rustfmt::skip]
fn metrics(store: &HalfStore) -> [Metric; 4] {
    let lane = store.lane();
    let (state, now_ms) = (lane.state(), lane.clock.stamp_ms());
    let since = |time_ms: Option<i64>| time_ms.map_or(0, |time_ms| (lane.host.wall_ms() - time_ms).max(0) as u64);
    let halves = || state.held().halves.starting_at(HeldId::default()).map(|(_, half)| half);
    [
        Metric::gauge("halves_pending", "Half messages that await a decision, parked ones included", state.held().halves.count() as u64),
        Metric::gauge("halves_parked", "Half messages whose checks all went unanswered", halves().filter(|half| half.is_parked(now_ms)).count() as u64),
        Metric::gauge("halves_oldest_age_seconds", "Age of the oldest undecided half message", since(halves().map(|half| half.prepared_ms).min()) / 1000),
        Metric::counter("half_checks", "Checks of half messages handed to producers", store.checks.get()),
    ]
}
