//! Every figure that the shards report. A shard counts in plain memory of its own, and a scrape
//! asks each for a copy.

use std::cell::Cell;
use std::sync::{Arc, Mutex, PoisonError};

use millrace_io::uring::activity;
use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, EncodeMetric, MetricEncoder, NoLabelSet};
use prometheus_client::metrics::MetricType::{self, Counter as Total, Gauge};
use prometheus_client::metrics::counter::ConstCounter;
use prometheus_client::metrics::gauge::ConstGauge;

use crate::connection::Connections;
use crate::stages::{Histogram, STAGES};
use crate::{Lane, Shard};

/// A number that only rises.
#[derive(Default)]
pub(crate) struct Counter(Cell<u64>);

impl Counter {
    /// Returns the new total.
    pub fn add(&self, amount: u64) -> u64 {
        self.0.set(self.get() + amount);
        self.get()
    }

    pub fn get(&self) -> u64 {
        self.0.get()
    }
}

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

/// A metric's name after `millrace_`, its type, its help text, and its value.
pub(crate) type Figure = (&'static str, MetricType, &'static str, u64);

/// One figure with its labels, whose values the encoder escapes.
#[derive(Debug)]
pub(crate) struct Sample {
    pub figure: Figure,
    pub labels: Vec<(&'static str, String)>,
}

/// The figures of one shard and its lanes.
pub(crate) fn sample(connections: &Connections) -> Vec<Sample> {
    let shard = &connections.shard;
    let labelled = |label: &'static str, value: String, figures: Vec<Figure>| {
        figures.into_iter().map(move |figure| Sample {
            figure,
            labels: vec![(label, value.clone())],
        })
    };
    let lanes = shard.lanes().into_iter();
    labelled("shard", shard.index.to_string(), shard_figures(connections))
        .chain(lanes.flat_map(|lane| labelled("lane", lane.id.to_string(), lane_figures(&lane))))
        .chain(node_figures(shard).into_iter().map(|figure| Sample {
            figure,
            labels: Vec::new(),
        }))
        .chain(crate::queues::samples(shard))
        .chain(
            shard
                .lanes()
                .iter()
                .flat_map(|lane| labelled("lane", lane.id.to_string(), lane.transaction_figures())),
        )
        .chain(crate::lane::held::samples(shard))
        .chain(
            shard.lanes().iter().flat_map(|lane| {
                labelled("lane", lane.id.to_string(), crate::events::figures(lane))
            }),
        )
        .chain(shard.context.limits.samples(shard.index))
        .chain(shard.counters.kafka.samples(shard.index))
        .chain(shard.lanes().iter().flat_map(|lane| lag_samples(lane)))
        .collect()
}

fn lag_samples(lane: &Lane) -> Vec<Sample> {
    let help = "Offsets of a topic that a group has yet to commit";
    let sample = |(lag, group, topic): &(u64, String, String)| Sample {
        figure: ("group_lag", Gauge, help, *lag),
        labels: vec![("group", group.clone()), ("topic", topic.clone())],
    };
    lane.survey.borrow().lags.iter().map(sample).collect()
}

/// Shard 0 reports these for all.
#[rustfmt::skip]
fn node_figures(shard: &Shard) -> Vec<Figure> {
    if shard.index != 0 {
        return Vec::new();
    }
    let (catalog, options) = (shard.catalog(), &shard.options);
    let last_backup = catalog.last_backup_ms().map_or(0, |ms| ms.max(0) as u64 / 1000);
    vec![
        ("cluster_protocol", Gauge, "The newest protocol that every node speaks", catalog.cluster().protocol().into()),
        ("last_backup_timestamp_seconds", Gauge, "The moment that the last whole backup shows, or 0", last_backup),
        ("lane_replicas_wanted", Gauge, "The copies that each lane should have", catalog.cluster().copies() as u64),
        ("memory_limit_bytes", Gauge, "broker.memory", options.memory_bytes),
        ("store_full", Gauge, "1 if this node has no room for some lane's records, or for a copy of it", shard.view().is_full(shard.context.node).into()),
        ("store_limit_bytes", Gauge, "store.max_size, or 0", options.store_bytes_max.unwrap_or(0)),
    ]
}

#[rustfmt::skip]
fn shard_figures(connections: &Connections) -> Vec<Figure> {
    let (shard, counters) = (&connections.shard, &connections.shard.counters);
    vec![
        ("connections", Gauge, "Open client connections", connections.count() as u64),
        ("connections_accepted", Total, "Connections accepted", counters.connections_accepted.get()),
        ("connections_refused", Total, "Connections closed at a limit on their number", counters.connections_refused.get()),
        ("connections_moved", Total, "Connections handed to the shard that owns their traffic", counters.connections_moved.get()),
        ("connections_timed_out", Total, "Connections closed for idling or stalling", counters.connections_timed_out.get()),
        ("protocol_violations", Total, "Connections closed for a malformed frame", counters.protocol_violations.get()),
        ("requests", Total, "Requests admitted", counters.requests.get()),
        ("failed_requests", Total, "Requests refused or failed", counters.failed_requests.get()),
        ("oversized_requests", Total, "Frames too large ever to be admitted", counters.oversized_requests.get()),
        ("received_bytes", Total, "Bytes of admitted requests", counters.received_bytes.get()),
        ("sent_bytes", Total, "Bytes sent to clients", counters.sent_bytes.get()),
        ("admitted_bytes", Gauge, "Request bytes held now", connections.admitted_bytes() as u64),
        ("reply_bytes", Gauge, "Bytes reserved for replies that carry records", shard.replies.used() as u64),
        ("logins", Total, "Logins that succeeded", counters.logins.get()),
        ("failed_logins", Total, "Logins that failed", counters.failed_logins.get()),
        ("token_hashes", Total, "Logins that the cache could not answer", counters.token_hashes.get()),
        ("denials", Total, "Refusals for want of a login, a permission or a place in a topic's policy", counters.denials.get()),
        ("tls_handshakes", Total, "TLS handshakes with clients that succeeded", counters.tls_handshakes.get()),
        ("failed_tls_handshakes", Total, "TLS handshakes with clients that failed", counters.failed_tls_handshakes.get()),
        ("write_throttles", Total, "Times that a connection was paused for a write quota", counters.write_throttles.get()),
        ("read_throttles", Total, "Times that a read was delayed for a read quota", counters.read_throttles.get()),
        ("shard_busy_microseconds", Total, "Time in the shard's tasks, without spinning or sleeping", activity().busy.as_micros() as u64),
        ("shard_stalls", Total, "Times that one task ran for 20 ms without a break", activity().stalls),
        ("slow_writes", Total, "Writes that took longer than observability.slow_write", shard.stages.slow_writes.get()),
        ("backup_sent_bytes", Total, "Bytes of backups sent", counters.backup_bytes.get()),
        ("mesh_requests", Total, "Requests sent to other shards", shard.mesh.calls()),
        ("peer_sent_bytes", Total, "Bytes queued for other nodes", shard.context.sent_bytes.get()),
        ("peer_bad_messages", Total, "Messages from other nodes that were malformed", shard.context.bad_messages.get()),
        ("forwarded_appends", Total, "Appends passed on to the node that leads their lane", shard.context.forwarded_appends.get()),
        ("snapshots_installed", Total, "Logs copied whole from their leaders", shard.context.snapshots_installed.get()),
    ]
}

#[rustfmt::skip]
fn lane_figures(lane: &Lane) -> Vec<Figure> {
    let (counters, state, log) = (&lane.counters, lane.state(), lane.log().stats());
    let writable = lane.check_writable();
    vec![
        ("partitions", Gauge, "Partitions", state.partitions().iter().count() as u64),
        ("producers", Gauge, "Pairs of idempotent producer and partition remembered", state.producers().count() as u64),
        ("long_polls", Gauge, "Reads waiting for records", lane.waiters() as u64),
        ("streams", Gauge, "Open STREAM subscriptions", lane.stream_count() as u64),
        ("lane_writable", Gauge, "1 if the lane takes records", writable.is_ok().into()),
        ("lane_full", Gauge, "1 if this copy has no room for records, or on the leader, if too few copies have", lane.replica.is_full().into()),
        ("lane_leading", Gauge, "1 if this node leads the lane", lane.replica.has_served().into()),
        ("lane_in_doubt", Gauge, "1 while this copy votes as if it still had a flush that its start cut off", lane.replica.awaited().is_some().into()),
        ("lane_term", Gauge, "The lane's Raft term, which every election raises", lane.replica.term()),
        ("lane_terms_led", Total, "Terms in which this node has led the lane", lane.replica.terms_led.get()),
        ("lane_applied_index", Gauge, "The last entry that this replica has applied", lane.applied()),
        ("lane_in_sync_replicas", Gauge, "On the leader, the voters that keep up", if lane.replica.has_served() { lane.replica.in_sync().len() as u64 } else { 0 }),
        ("lane_follower_lag_entries", Gauge, "On the leader, the committed entries that the slowest replica lacks", lane.replica.lag()),
        ("clock_jumped", Gauge, "On the leader, 1 while the wall clock is not trusted", counters.clock_jumped.get().into()),
        ("clock_doubts", Total, "Times that the leader has stopped trusting the wall clock", counters.clock_doubts.get()),
        ("appended_records", Total, "Records appended", counters.appended_records.get()),
        ("appended_bytes", Total, "Bytes of batches appended", counters.appended_bytes.get()),
        ("duplicate_batches", Total, "Idempotent batches recognised as retries", counters.duplicate_batches.get()),
        ("parked_appends", Total, "Appends that waited for the log to have room", counters.parked_appends.get()),
        ("refused_appends", Total, "Appends that the lane refused", counters.refused_appends.get()),
        ("read_bytes", Total, "Bytes of batches served", counters.read_bytes.get()),
        ("trims", Total, "Times that retention moved the start of a partition", counters.trims.get()),
        ("groups", Gauge, "Consumer groups of all protocols that the lane coordinates", lane.survey.borrow().groups),
        ("group_members", Gauge, "Members of Wire v2 groups", state.groups().live().map(|(_, group)| group.members().len() as u64).sum()),
        ("group_commits", Gauge, "Pairs of group and partition with a committed offset", state.offsets().count() as u64),
        ("group_lag_omitted", Gauge, "Pairs of group and topic left out of millrace_group_lag", lane.survey.borrow().omitted),
        ("refused_producers", Total, "Appends refused because the lane had no room to remember their producer", counters.refused_producers.get()),
        ("refused_transactional_ids", Total, "New transactional ids refused because the lane had no room for them", counters.refused_transactional_ids.get()),
        ("refused_groups", Total, "Joins and commits refused at a limit on the lane's groups or commits", counters.refused_groups.get()),
        ("deleted_idle_groups", Total, "Groups deleted at a limit, after 7 days with no member and no commit", counters.deleted_idle_groups.get()),
        ("expired_group_members", Total, "Members of Wire v2 groups removed for missing heartbeats", counters.expired_group_members.get()),
        ("overtaken_group_positions", Total, "Times that retention passed a committed offset", counters.overtaken_group_positions.get()),
        ("disk_bytes", Gauge, "Size of the lane's files", log.disk_bytes),
        ("segments", Gauge, "Segment files", log.segments),
        ("index_runs", Gauge, "Index run files", log.runs),
        ("unflushed_bytes", Gauge, "Bytes appended and not yet durable", log.unflushed_bytes),
        ("cleaner_debt_bytes", Gauge, "Dead bytes in segments that wait to be rewritten", log.cleaner_debt_bytes),
        ("flushes", Total, "Writes to the log", log.flushes),
        ("flushed_bytes", Total, "Bytes written to the log, with padding", log.written_bytes),
        ("zeroed_bytes", Total, "Bytes zeroed ahead of the log", log.zeroed_bytes),
        ("disk_read_bytes", Total, "Bytes read from segments for readers", log.read_bytes),
        ("tail_hits", Total, "Reads served from memory", log.tail_hits),
        ("tail_misses", Total, "Reads that went to the disk", log.tail_misses),
        ("checkpoints", Total, "Checkpoints written", log.checkpoints),
        ("index_merges", Total, "Merges of index runs", log.merges),
        ("recycled_segments", Total, "Segments used again", log.recycled_segments),
        ("cleaner_freed_bytes", Total, "Bytes that the cleaner freed", log.cleaner_freed_bytes),
        ("cleaner_rewritten_bytes", Total, "Bytes that the cleaner copied", log.cleaner_rewritten_bytes),
        ("compaction_passes", Total, "Passes of compaction finished", log.compaction_passes),
        ("compactions_unfinished", Gauge, "Partitions whose latest compaction some replica has not finished", counters.compactions_unfinished.get()),
        ("compacted_records", Total, "Records that compaction removed", log.compacted_records),
        ("damaged_reads", Total, "Reads that met damaged bytes", log.damaged_reads),
        ("background_errors", Total, "Background jobs put off by damage or an error", log.background_errors),
    ]
}

/// One shard's answer to a scrape.
pub(crate) struct Reading {
    pub shard: usize,
    pub samples: Vec<Sample>,
    pub stages: [Histogram; STAGES.len()],
}

#[derive(Debug, Default)]
struct Scrape {
    /// In the order of their names.
    samples: Vec<Sample>,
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
        scrape.samples.sort_by_key(|sample| sample.figure.0);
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
        for family in samples.chunk_by(|one, other| one.figure.0 == other.figure.0) {
            let (name, kind, help, _) = family[0].figure;
            let name = format!("millrace_{name}");
            let mut metric = encoder.encode_descriptor(&name, help, None, kind)?;
            if family[0].labels.is_empty() {
                encode_value(kind, family[0].figure.3, metric)?;
                continue;
            }
            for Sample { figure, labels } in family {
                encode_value(kind, figure.3, metric.encode_family(labels)?)?;
            }
        }
        Ok(())
    }
}
