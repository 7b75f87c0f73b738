//! The metrics of consumer groups.

use millrace_runtime::Metric;

use super::lag::LagMonitor;
use crate::routing::Router;

/// Of the groups that this shard's lanes coordinate.
pub fn metrics(router: &Router) -> Vec<Metric> {
    let mut all = Vec::new();
    for monitor in router.features::<LagMonitor>() {
        let lane = monitor.groups.lane.id;
        all.extend(
            lane_metrics(&monitor)
                .into_iter()
                .map(|it| it.label("lane", lane)),
        );
        all.extend(monitor.report.borrow().lags.iter().map(|it| {
            Metric::gauge(
                "group_lag",
                "Offsets of a topic that a group has yet to commit",
                it.lag,
            )
            .label("group", it.group.clone())
            .label("topic", it.topic.clone())
        }));
    }
    all
}

#[rustfmt::skip]
fn lane_metrics(monitor: &LagMonitor) -> Vec<Metric> {
    let (groups, report) = (&monitor.groups, monitor.report.borrow());
    let state = groups.lane.state();
    vec![
        Metric::gauge("groups", "Consumer groups of all protocols that the lane coordinates", report.groups),
        Metric::gauge("group_members", "Members of Wire v2 groups", state.groups().live().map(|(_, group)| group.members().len() as u64).sum()),
        Metric::gauge("group_commits", "Pairs of group and partition with a committed offset", state.offsets().count() as u64),
        Metric::gauge("group_locks", "Partitions that RocketMQ's orderly consumers have locked, once for each group", state.locks().count() as u64),
        Metric::gauge("group_lag_omitted", "Pairs of group and topic left out of millrace_group_lag", report.omitted),
        Metric::counter("refused_groups", "Joins and commits refused at a limit on the lane's groups or commits", groups.limits.refusals.get()),
        Metric::counter("deleted_idle_groups", "Groups deleted at a limit, after 7 days with no member and no commit", groups.limits.deletions.get()),
        Metric::counter("expired_group_members", "Members of Wire v2 groups removed for missing heartbeats", groups.wire.expired_members.get()),
        Metric::counter("overtaken_group_positions", "Times that retention passed a committed offset", monitor.overtaken_positions.get()),
    ]
}
