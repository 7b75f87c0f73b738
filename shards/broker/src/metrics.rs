//! Every figure that the shards report. A shard counts in plain memory of its own, and a scrape
//! asks each for a copy.

use millrace_runtime::Metric;
use millrace_runtime::uring::activity;
use millrace_state::footprint::Kind;

use crate::api::Api;
use crate::lane::Lane;
use crate::routing::Router;
use crate::services::records::Subscriptions;

/// The metrics of one shard and its lanes.
pub fn sample(api: &Api) -> Vec<Metric> {
    let router = &api.0.services.router;
    let mut all = node_metrics(router);
    all.extend(
        shard_metrics(api)
            .into_iter()
            .map(|metric| metric.label("shard", router.index)),
    );
    let sessions = api.0.services.fetcher.sessions.metrics();
    all.extend(sessions.map(|metric| metric.label("shard", router.index)));
    let clients = api.0.services.clients.metrics();
    all.extend(clients.map(|metric| metric.label("shard", router.index)));
    let throttles = api.0.counters.throttles.metrics();
    all.extend(throttles.map(|metric| metric.label("shard", router.index)));
    all.extend(router.context.limits.samples(router.index));
    all.extend(state_metrics(router));
    for lane in router.features::<Lane>() {
        let streams = router
            .feature::<Subscriptions>(lane.id)
            .map_or(0, |it| it.count());
        let mut metrics = lane_metrics(&lane, streams);
        metrics.extend(crate::services::transactions::metrics(router, &lane));

        all.extend(
            metrics
                .into_iter()
                .map(|metric| metric.label("lane", lane.id)),
        );
    }
    all.extend(api.0.services.queues.monitor.metrics());
    all.extend(crate::services::events::samples(router));
    all.extend(crate::services::groups::metrics(router));

    all.extend(crate::services::timers::samples(router));
    all.extend(crate::services::halves::samples(router));
    all
}

fn state_metrics(shard: &Router) -> impl Iterator<Item = Metric> {
    let used = shard.context.state_memory.used(&shard.catalog());
    Kind::ALL.into_iter().map(move |(kind, name)| {
        Metric::gauge(
            "state_bytes",
            "About the memory that this kind of state takes",
            used[kind] as u64,
        )
        .label("shard", shard.index)
        .label("kind", name)
    })
}

/// Shard 0 reports these for all.
#[rustfmt::skip]
fn node_metrics(shard: &Router) -> Vec<Metric> {
    if shard.index != 0 {
        return Vec::new();
    }
    let (catalog, options) = (shard.catalog(), &shard.options);
    let last_backup = catalog.last_backup_ms().map_or(0, |ms| ms.max(0) as u64 / 1000);
    vec![
        Metric::gauge("cluster_protocol", "The newest protocol that every node speaks", catalog.cluster().protocol().into()),
        Metric::gauge("last_backup_timestamp_seconds", "The moment that the last whole backup shows, or 0", last_backup),
        Metric::gauge("lane_replicas_wanted", "The copies that each lane should have", catalog.cluster().copies() as u64),
        Metric::gauge("memory_limit_bytes", "broker.memory", options.memory_bytes),
        Metric::gauge("rights_unknown", "1 while this node serves no clients, because its users may be out of date", (!shard.knows_rights.get()).into()),
        Metric::gauge("store_full", "1 if this node has no room for some lane's records, or for a copy of it", shard.cluster_status().is_full(shard.context.node).into()),
        Metric::gauge("store_limit_bytes", "store.max_size, or 0", options.store_bytes_max.unwrap_or(0)),
    ]
}

#[rustfmt::skip]
fn shard_metrics(api: &Api) -> Vec<Metric> {
    let (shard, counters) = (&api.0.services.router, &api.0.counters);
    vec![
        Metric::gauge("reply_bytes", "Bytes reserved for replies that carry records", (api.0.services.fetcher.replies.used() + api.0.services.fetcher.steady_replies.used()) as u64),
        Metric::gauge("state_limit_bytes", "The memory for state, near which new state is refused", shard.context.state_memory.bytes_max() as u64),
        Metric::gauge("wait_bytes", "Bytes counted for fetches and POPs that wait", api.0.services.fetcher.waits.used() as u64),
        Metric::counter("denials", "Refusals for want of a login, an ACL or a place in a topic's policy", counters.denials.get()),
        Metric::counter("audit_lines", "Denials and changes in the audit log", api.0.audit.lines.get()),
        Metric::counter("skipped_audit_lines", "Those left out of it, for coming too fast", api.0.audit.skipped_lines.get()),
        Metric::counter("shard_busy_microseconds", "Time in the shard's tasks, without polling or sleeping", activity().busy.as_micros() as u64),
        Metric::counter("shard_polling_microseconds", "Time with no task ready that the shard spent polling", activity().polling.as_micros() as u64),
        Metric::counter("shard_polling_pauses", "Times that the shard found that polling did not pay, and paused it", activity().polling_pauses),
        Metric::counter("shard_sleeps", "Times that the shard went to sleep", activity().sleeps),
        Metric::counter("shard_stalls", "Turns that left the reactor unserved for 5 ms of CPU time, or 20 ms by the clock", activity().stalls),
        Metric::gauge("longest_turn_microseconds", "The longest that the reactor went unserved in the last 30 to 60 s, in CPU time", activity().longest_turn.as_micros() as u64),
        Metric::counter("slow_writes", "Writes that took longer than observability.slow_write", api.0.stages.slow_writes.get()),
        Metric::counter("backup_sent_bytes", "Bytes of backups sent", counters.backup_bytes.get()),
        Metric::counter("mesh_requests", "Requests sent to other shards", shard.context.mesh.calls()),
        Metric::counter("peer_sent_bytes", "Bytes queued for other nodes", shard.context.sent_bytes.get()),
        Metric::counter("peer_bad_messages", "Messages from other nodes that were malformed", shard.context.bad_messages.get()),
        Metric::counter("forwarded_appends", "Appends passed on to the node that leads their lane", shard.context.forwarded_appends.get()),
        Metric::counter("snapshots_installed", "Logs copied whole from their leaders", shard.context.snapshots_installed.get()),
    ]
}

#[rustfmt::skip]
fn lane_metrics(lane: &Lane, streams: usize) -> Vec<Metric> {
    let (counters, state, log) = (&lane.counters, lane.state(), lane.log().stats());
    let writable = lane.check_writable();
    vec![
        Metric::gauge("partitions", "Partitions", state.partitions().count() as u64),
        Metric::gauge("producers", "Pairs of idempotent producer and partition remembered", state.producers().count() as u64),
        Metric::gauge("long_polls", "Reads waiting for records", lane.polls.count() as u64),
        Metric::gauge("streams", "Open STREAM subscriptions", streams as u64),
        Metric::gauge("lane_writable", "1 if the lane takes records", writable.is_ok().into()),
        Metric::gauge("lane_full", "1 if this copy has no room for records, or on the leader, if too few copies have", lane.replica.is_full().into()),
        Metric::gauge("lane_leading", "1 if this node leads the lane", lane.replica.has_served().into()),
        Metric::gauge("lane_in_doubt", "1 while this copy votes as if it still had a flush that its start cut off", lane.replica.unheard_voters().is_some().into()),
        Metric::gauge("lane_term", "The lane's Raft term, which every election raises", lane.replica.term()),
        Metric::counter("lane_terms_led", "Terms in which this node has led the lane", lane.replica.terms_led.get()),
        Metric::gauge("lane_applied_index", "The last entry that this replica has applied", lane.applied()),
        Metric::gauge("lane_in_sync_replicas", "On the leader, the voters that keep up", if lane.replica.has_served() { lane.replica.in_sync().len() as u64 } else { 0 }),
        Metric::gauge("lane_follower_lag_entries", "On the leader, the committed entries that the slowest replica lacks", lane.replica.lag()),
        Metric::gauge("clock_jumped", "On the leader, 1 while the wall clock is not trusted", lane.clock.is_doubted.get().into()),
        Metric::counter("clock_doubts", "Times that the leader has stopped trusting the wall clock", lane.clock.doubts.get()),
        Metric::counter("appended_records", "Records appended", counters.appended_records.get()),
        Metric::counter("appended_bytes", "Bytes of batches appended", counters.appended_bytes.get()),
        Metric::counter("duplicate_batches", "Idempotent batches recognised as retries", counters.duplicate_batches.get()),
        Metric::counter("parked_appends", "Appends that waited for the log to have room", counters.parked_appends.get()),
        Metric::counter("refused_appends", "Appends that the lane refused", counters.refused_appends.get()),
        Metric::counter("read_bytes", "Bytes of batches served", counters.read_bytes.get()),
        Metric::counter("trims", "Times that retention moved the start of a partition", counters.trims.get()),
        Metric::counter("refused_producers", "Appends refused because the lane had no room to remember their producer", counters.refused_producers.get()),
        Metric::counter("refused_transactional_ids", "New transactional ids refused because the lane had no room for them", counters.refused_transactional_ids.get()),
        Metric::gauge("disk_bytes", "Size of the lane's files", log.disk_bytes),
        Metric::gauge("segments", "Segment files", log.segments),
        Metric::gauge("index_runs", "Index run files", log.runs),
        Metric::gauge("unflushed_bytes", "Bytes appended and not yet durable", log.unflushed_bytes),
        Metric::gauge("cleaner_debt_bytes", "Dead bytes in segments that wait to be rewritten", log.cleaner_debt_bytes),
        Metric::counter("flushes", "Writes to the log", log.flushes),
        Metric::counter("flushed_bytes", "Bytes written to the log, with padding", log.written_bytes),
        Metric::counter("zeroed_bytes", "Bytes zeroed ahead of the log", log.zeroed_bytes),
        Metric::counter("disk_read_bytes", "Bytes read from segments for readers", log.read_bytes),
        Metric::counter("tail_hits", "Reads served from memory", log.tail_hits),
        Metric::counter("tail_misses", "Reads that went to the disk", log.tail_misses),
        Metric::counter("checkpoints", "Checkpoints written", log.checkpoints),
        Metric::counter("index_merges", "Merges of index runs", log.merges),
        Metric::counter("recycled_segments", "Segments used again", log.recycled_segments),
        Metric::counter("cleaner_freed_bytes", "Bytes that the cleaner freed", log.cleaner_freed_bytes),
        Metric::counter("cleaner_rewritten_bytes", "Bytes that the cleaner copied", log.cleaner_rewritten_bytes),
        Metric::counter("compaction_passes", "Passes of compaction finished", log.compaction_passes),
        Metric::gauge("compactions_unfinished", "Partitions whose latest compaction some replica has not finished", counters.compactions_unfinished.get()),
        Metric::counter("compacted_records", "Records that compaction removed", log.compacted_records),
        Metric::counter("damaged_reads", "Reads that met damaged bytes", log.damaged_reads),
        Metric::counter("background_errors", "Background jobs put off by damage or an error", log.background_errors),
    ]
}
