//! Every figure that the shards report. A shard counts in plain memory of its own, and a scrape
//! asks each for a copy.

use std::cell::Cell;
use std::sync::{Arc, Mutex, PoisonError};

use millrace_runtime::uring::activity;
use millrace_runtime::{Counter, Metric, MetricKind};
use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, EncodeMetric, MetricEncoder, NoLabelSet};
use prometheus_client::metrics::MetricType::{self, Counter as Total, Gauge};
use prometheus_client::metrics::counter::ConstCounter;
use prometheus_client::metrics::gauge::ConstGauge;

use crate::connection::Connections;
use crate::stages::{Histogram, STAGES};
use crate::{Lane, Shard};

#[derive(Default)]
pub(crate) struct ShardCounters {
    pub connections_accepted: Counter,
    pub connections_refused: Counter,
    pub connections_moved: Counter,
    pub connections_timed_out: Counter,
    pub protocol_violations: Counter,
    pub requests: Counter,
    pub failed_requests: Counter,
    pub oversized_requests: Counter,
    pub received_bytes: Counter,
    pub sent_bytes: Counter,
    pub logins: Counter,
    pub failed_logins: Counter,
    pub token_hashes: Counter,
    pub denials: Counter,
    pub tls_handshakes: Counter,
    pub failed_tls_handshakes: Counter,
    pub write_throttles: Counter,
    pub read_throttles: Counter,
    pub backup_bytes: Counter,
    pub kafka: crate::kafka::Counters,
}

#[derive(Default)]
pub(crate) struct LaneCounters {
    pub appended_records: Counter,
    pub appended_bytes: Counter,
    pub duplicate_batches: Counter,
    pub parked_appends: Counter,
    pub refused_appends: Counter,
    pub read_bytes: Counter,
    pub trims: Counter,
    pub compactions_unfinished: Cell<u64>,
    pub key_searches: Counter,
    pub key_scanned_bytes: Counter,
    pub refused_producers: Counter,
    pub refused_transactional_ids: Counter,
    pub refused_groups: Counter,
    pub deleted_idle_groups: Counter,
    pub expired_group_members: Counter,
    pub overtaken_group_positions: Counter,
    pub clock_jumped: Cell<bool>,
    pub clock_doubts: Counter,
}

/// The figures of one shard and its lanes.
pub(crate) fn sample(connections: &Connections) -> Vec<Metric> {
    let shard = &connections.shard;
    let labelled = |label: &'static str, value: String, metrics: Vec<Metric>| {
        metrics
            .into_iter()
            .map(move |metric| metric.label(label, &value))
    };
    let lanes = shard.lanes().into_iter();
    labelled("shard", shard.index.to_string(), shard_metrics(connections))
        .chain(lanes.flat_map(|lane| labelled("lane", lane.id.to_string(), lane_metrics(&lane))))
        .chain(node_metrics(shard))
        .chain(crate::queues::samples(shard))
        .chain(
            shard
                .lanes()
                .iter()
                .flat_map(|lane| labelled("lane", lane.id.to_string(), lane.transaction_metrics())),
        )
        .chain(crate::lane::held::samples(shard))
        .chain(
            shard.lanes().iter().flat_map(|lane| {
                labelled("lane", lane.id.to_string(), crate::events::metrics(lane))
            }),
        )
        .chain(shard.context.limits.samples(shard.index))
        .chain(shard.counters.kafka.samples(shard.index))
        .chain(shard.lanes().iter().flat_map(|lane| lag_samples(lane)))
        .collect()
}

fn lag_samples(lane: &Lane) -> Vec<Metric> {
    let help = "Offsets of a topic that a group has yet to commit";
    let sample = |(lag, group, topic): &(u64, String, String)| {
        Metric::gauge("group_lag", help, *lag)
            .label("group", group.clone())
            .label("topic", topic.clone())
    };
    lane.survey.borrow().lags.iter().map(sample).collect()
}

/// Shard 0 reports these for all.
#[rustfmt::skip]
fn node_metrics(shard: &Shard) -> Vec<Metric> {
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
        Metric::gauge("store_full", "1 if this node has no room for some lane's records, or for a copy of it", shard.cluster_status().is_full(shard.context.node).into()),
        Metric::gauge("store_limit_bytes", "store.max_size, or 0", options.store_bytes_max.unwrap_or(0)),
    ]
}

#[rustfmt::skip]
fn shard_metrics(connections: &Connections) -> Vec<Metric> {
    let (shard, counters) = (&connections.shard, &connections.shard.counters);
    vec![
        Metric::gauge("connections", "Open client connections", connections.count() as u64),
        Metric::counter("connections_accepted", "Connections accepted", counters.connections_accepted.get()),
        Metric::counter("connections_refused", "Connections closed at a limit on their number", counters.connections_refused.get()),
        Metric::counter("connections_moved", "Connections handed to the shard that owns their traffic", counters.connections_moved.get()),
        Metric::counter("connections_timed_out", "Connections closed for idling or stalling", counters.connections_timed_out.get()),
        Metric::counter("protocol_violations", "Connections closed for a malformed frame", counters.protocol_violations.get()),
        Metric::counter("requests", "Requests admitted", counters.requests.get()),
        Metric::counter("failed_requests", "Requests refused or failed", counters.failed_requests.get()),
        Metric::counter("oversized_requests", "Frames too large ever to be admitted", counters.oversized_requests.get()),
        Metric::counter("received_bytes", "Bytes of admitted requests", counters.received_bytes.get()),
        Metric::counter("sent_bytes", "Bytes sent to clients", counters.sent_bytes.get()),
        Metric::gauge("admitted_bytes", "Request bytes held now", connections.admitted_bytes() as u64),
        Metric::gauge("reply_bytes", "Bytes reserved for replies that carry records", shard.replies.used() as u64),
        Metric::counter("logins", "Logins that succeeded", counters.logins.get()),
        Metric::counter("failed_logins", "Logins that failed", counters.failed_logins.get()),
        Metric::counter("token_hashes", "Logins that the cache could not answer", counters.token_hashes.get()),
        Metric::counter("denials", "Refusals for want of a login, a permission or a place in a topic's policy", counters.denials.get()),
        Metric::counter("tls_handshakes", "TLS handshakes with clients that succeeded", counters.tls_handshakes.get()),
        Metric::counter("failed_tls_handshakes", "TLS handshakes with clients that failed", counters.failed_tls_handshakes.get()),
        Metric::counter("write_throttles", "Times that a connection was paused for a write quota", counters.write_throttles.get()),
        Metric::counter("read_throttles", "Times that a read was delayed for a read quota", counters.read_throttles.get()),
        Metric::counter("shard_busy_microseconds", "Time in the shard's tasks, without spinning or sleeping", activity().busy.as_micros() as u64),
        Metric::counter("shard_stalls", "Times that one task ran for 20 ms without a break", activity().stalls),
        Metric::counter("slow_writes", "Writes that took longer than observability.slow_write", shard.stages.slow_writes.get()),
        Metric::counter("backup_sent_bytes", "Bytes of backups sent", counters.backup_bytes.get()),
        Metric::counter("mesh_requests", "Requests sent to other shards", shard.mesh.calls()),
        Metric::counter("peer_sent_bytes", "Bytes queued for other nodes", shard.context.sent_bytes.get()),
        Metric::counter("peer_bad_messages", "Messages from other nodes that were malformed", shard.context.bad_messages.get()),
        Metric::counter("forwarded_appends", "Appends passed on to the node that leads their lane", shard.context.forwarded_appends.get()),
        Metric::counter("snapshots_installed", "Logs copied whole from their leaders", shard.context.snapshots_installed.get()),
    ]
}

#[rustfmt::skip]
fn lane_metrics(lane: &Lane) -> Vec<Metric> {
    let (counters, state, log) = (&lane.counters, lane.state(), lane.log().stats());
    let writable = lane.check_writable();
    vec![
        Metric::gauge("partitions", "Partitions", state.partitions().iter().count() as u64),
        Metric::gauge("producers", "Pairs of idempotent producer and partition remembered", state.producers().count() as u64),
        Metric::gauge("long_polls", "Reads waiting for records", lane.waiters() as u64),
        Metric::gauge("streams", "Open STREAM subscriptions", lane.stream_count() as u64),
        Metric::gauge("lane_writable", "1 if the lane takes records", writable.is_ok().into()),
        Metric::gauge("lane_full", "1 if this copy has no room for records, or on the leader, if too few copies have", lane.replica.is_full().into()),
        Metric::gauge("lane_leading", "1 if this node leads the lane", lane.replica.has_served().into()),
        Metric::gauge("lane_in_doubt", "1 while this copy votes as if it still had a flush that its start cut off", lane.replica.awaited().is_some().into()),
        Metric::gauge("lane_term", "The lane's Raft term, which every election raises", lane.replica.term()),
        Metric::counter("lane_terms_led", "Terms in which this node has led the lane", lane.replica.terms_led.get()),
        Metric::gauge("lane_applied_index", "The last entry that this replica has applied", lane.applied()),
        Metric::gauge("lane_in_sync_replicas", "On the leader, the voters that keep up", if lane.replica.has_served() { lane.replica.in_sync().len() as u64 } else { 0 }),
        Metric::gauge("lane_follower_lag_entries", "On the leader, the committed entries that the slowest replica lacks", lane.replica.lag()),
        Metric::gauge("clock_jumped", "On the leader, 1 while the wall clock is not trusted", counters.clock_jumped.get().into()),
        Metric::counter("clock_doubts", "Times that the leader has stopped trusting the wall clock", counters.clock_doubts.get()),
        Metric::counter("appended_records", "Records appended", counters.appended_records.get()),
        Metric::counter("appended_bytes", "Bytes of batches appended", counters.appended_bytes.get()),
        Metric::counter("duplicate_batches", "Idempotent batches recognised as retries", counters.duplicate_batches.get()),
        Metric::counter("parked_appends", "Appends that waited for the log to have room", counters.parked_appends.get()),
        Metric::counter("refused_appends", "Appends that the lane refused", counters.refused_appends.get()),
        Metric::counter("read_bytes", "Bytes of batches served", counters.read_bytes.get()),
        Metric::counter("trims", "Times that retention moved the start of a partition", counters.trims.get()),
        Metric::gauge("groups", "Consumer groups of all protocols that the lane coordinates", lane.survey.borrow().groups),
        Metric::gauge("group_members", "Members of Wire v2 groups", state.groups().live().map(|(_, group)| group.members().len() as u64).sum()),
        Metric::gauge("group_commits", "Pairs of group and partition with a committed offset", state.offsets().count() as u64),
        Metric::gauge("group_lag_omitted", "Pairs of group and topic left out of millrace_group_lag", lane.survey.borrow().omitted),
        Metric::counter("refused_producers", "Appends refused because the lane had no room to remember their producer", counters.refused_producers.get()),
        Metric::counter("refused_transactional_ids", "New transactional ids refused because the lane had no room for them", counters.refused_transactional_ids.get()),
        Metric::counter("refused_groups", "Joins and commits refused at a limit on the lane's groups or commits", counters.refused_groups.get()),
        Metric::counter("deleted_idle_groups", "Groups deleted at a limit, after 7 days with no member and no commit", counters.deleted_idle_groups.get()),
        Metric::counter("expired_group_members", "Members of Wire v2 groups removed for missing heartbeats", counters.expired_group_members.get()),
        Metric::counter("overtaken_group_positions", "Times that retention passed a committed offset", counters.overtaken_group_positions.get()),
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

/// One shard's answer to a scrape.
pub(crate) struct Reading {
    pub shard: usize,
    pub samples: Vec<Metric>,
    pub stages: [Histogram; STAGES.len()],
}

#[derive(Debug, Default)]
struct Scrape {
    /// In the order of their names.
    samples: Vec<Metric>,
    stages: Vec<(usize, [Histogram; STAGES.len()])>,
}

/// The readings of the last refresh. Only threads that are not shards touch it.
#[derive(Clone, Debug, Default)]
pub(crate) struct Latest(Arc<Mutex<Scrape>>);

impl Latest {
    pub fn set(&self, readings: impl Iterator<Item = Reading>) {
        let mut scrape = Scrape::default();
        for reading in readings {
            scrape.samples.extend(reading.samples);
            scrape.stages.push((reading.shard, reading.stages));
        }
        scrape.samples.sort_by_key(|sample| sample.name);
        *self.0.lock().unwrap_or_else(PoisonError::into_inner) = scrape;
    }
}

fn encode_value(kind: MetricType, value: u64, encoder: MetricEncoder<'_>) -> std::fmt::Result {
    match kind {
        Total => ConstCounter::new(value).encode(encoder),
        _ => ConstGauge::new(value).encode(encoder),
    }
}

impl Collector for Latest {
    fn encode(&self, mut encoder: DescriptorEncoder<'_>) -> std::fmt::Result {
        let Scrape { samples, stages } = &*self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let (name, help) = (
            "millrace_write_stage_seconds",
            "Time of writes in each stage",
        );
        let mut metric = encoder.encode_descriptor(name, help, None, MetricType::Histogram)?;
        for (shard, histograms) in stages {
            for (stage, it) in STAGES.iter().zip(histograms) {
                let labels = [("shard", shard.to_string()), ("stage", stage.to_string())];
                let (sum, mut encoder) = (it.sum.as_secs_f64(), metric.encode_family(&labels)?);
                encoder.encode_histogram::<NoLabelSet>(sum, it.count(), &it.buckets(), None)?;
            }
        }
        for family in samples.chunk_by(|one, other| one.name == other.name) {
            let Metric { name, help, .. } = family[0];
            let kind = match family[0].kind {
                MetricKind::Counter => Total,
                MetricKind::Gauge => Gauge,
            };
            let name = format!("millrace_{name}");
            let mut metric = encoder.encode_descriptor(&name, help, None, kind)?;
            if family[0].labels.is_empty() {
                encode_value(kind, family[0].value, metric)?;
                continue;
            }
            for Metric { value, labels, .. } in family {
                encode_value(kind, *value, metric.encode_family(labels)?)?;
            }
        }
        Ok(())
    }
}
