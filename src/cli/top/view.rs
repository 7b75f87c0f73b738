//! One node between two scrapes, as figures and as tables.

use std::io::{self, Write};

use bytesize::ByteSize;
use serde::Serialize;

use crate::cli::output::{printable, table};
use crate::cli::scrape::{Labels, Scrape, Stage};

/// Only the groups that are furthest behind are shown.
const GROUPS_MAX: usize = 10;

#[derive(Serialize)]
pub struct View {
    node: String,
    version: String,
    cpu_percent: f64,
    memory_bytes: u64,
    disk_bytes: u64,
    shards: Vec<Shard>,
    lanes: Vec<Lane>,
    stages: Vec<Stage>,
    groups: Vec<Group>,
}

#[derive(Serialize)]
struct Shard {
    shard: u32,
    busy_percent: f64,
    connections: u64,
    requests_per_second: f64,
    failures_per_second: f64,
    received_bytes_per_second: f64,
    sent_bytes_per_second: f64,
    stalls: u64,
}

#[derive(Serialize)]
struct Lane {
    lane: u32,
    state: &'static str,
    /// Zero on a follower.
    in_sync: u64,
    partitions: u64,
    records_per_second: f64,
    flushes_per_second: f64,
    flushed_bytes_per_second: f64,
    disk_bytes: u64,
}

#[derive(Serialize)]
struct Group {
    group: String,
    topic: String,
    kind: &'static str,
    /// Offsets yet to be committed, or a queue's messages that are ready.
    lag: u64,
}

/// The labels of each series of `name`, in the order of the number in its label `key`.
fn numbered<'a>(
    scrape: &'a Scrape,
    name: &str,
    key: &str,
) -> impl Iterator<Item = (u32, &'a Labels)> {
    let number = |(labels, _): (&'a Labels, _)| Some((labels.get(key)?.parse().ok()?, labels));
    let mut all = Vec::from_iter(scrape.all(name).filter_map(number));
    all.sort_unstable();
    all.into_iter()
}

impl View {
    pub fn new(node: &str, now: &Scrape, before: &Scrape) -> Self {
        let unlabelled = Labels::new();
        let get = |name, labels| now.get(name, labels) as u64;
        let rate = |name, labels| now.rate(before, name, labels);
        let shards = numbered(now, "connections", "shard").map(|(shard, it)| Shard {
            shard,
            busy_percent: rate("shard_busy_microseconds_total", it) / 1e4,
            connections: get("connections", it),
            requests_per_second: rate("requests_total", it),
            failures_per_second: rate("failed_requests_total", it),
            received_bytes_per_second: rate("received_bytes_total", it),
            sent_bytes_per_second: rate("sent_bytes_total", it),
            stalls: get("shard_stalls_total", it),
        });
        let lanes = numbered(now, "partitions", "lane").map(|(lane, it)| Lane {
            lane,
            state: match ["lane_full", "lane_leading", "lane_writable"].map(|name| get(name, it)) {
                [1, ..] => "FULL",
                [_, 0, _] => "follows",
                [.., 0] => "REFUSES",
                _ => "leads",
            },
            in_sync: get("lane_in_sync_replicas", it),
            partitions: get("partitions", it),
            records_per_second: rate("appended_records_total", it),
            flushes_per_second: rate("flushes_total", it),
            flushed_bytes_per_second: rate("flushed_bytes_total", it),
            disk_bytes: get("disk_bytes", it),
        });
        let version = now
            .all("build_info")
            .find_map(|(labels, _)| labels.get("version"));
        Self {
            node: node.into(),
            version: version.cloned().unwrap_or_default(),
            cpu_percent: 100.0 * rate("process_cpu_seconds_total", &unlabelled),
            memory_bytes: get("process_resident_memory_bytes", &unlabelled),
            disk_bytes: now.all("disk_bytes").map(|(_, bytes)| bytes as u64).sum(),
            shards: shards.collect(),
            lanes: lanes.collect(),
            stages: now.stages(before),
            groups: furthest_behind(now),
        }
    }

    pub fn print(&self, out: &mut impl Write) -> io::Result<()> {
        let (node, version) = (printable(&self.node), printable(&self.version));
        let (memory, disk) = (ByteSize(self.memory_bytes), ByteSize(self.disk_bytes));
        let cpu = self.cpu_percent;
        writeln!(
            out,
            "{node}  millrace {version}  CPU {cpu:.0}%  memory {memory}  disk {disk}\n"
        )?;
        if self.shards.is_empty() {
            return writeln!(out, "recovering its store\n");
        }
        let whole = |figure: f64| format!("{figure:.0}");
        let megabytes = |bytes: f64| format!("{:.1}", bytes / 1e6);
        let shards = self.shards.iter().map(|it| {
            [
                it.shard.to_string(),
                whole(it.busy_percent) + "%",
                it.connections.to_string(),
                whole(it.requests_per_second),
                whole(it.failures_per_second),
                megabytes(it.received_bytes_per_second),
                megabytes(it.sent_bytes_per_second),
                it.stalls.to_string(),
            ]
        });
        section(
            out,
            [
                "SHARD",
                "BUSY",
                "CONNS",
                "REQUESTS/S",
                "FAILED/S",
                "IN MB/S",
                "OUT MB/S",
                "STALLS",
            ],
            shards,
        )?;
        let lanes = self.lanes.iter().map(|it| {
            [
                it.lane.to_string(),
                it.state.into(),
                if it.in_sync == 0 {
                    "-".into()
                } else {
                    it.in_sync.to_string()
                },
                it.partitions.to_string(),
                whole(it.records_per_second),
                whole(it.flushes_per_second),
                megabytes(it.flushed_bytes_per_second),
                ByteSize(it.disk_bytes).to_string(),
            ]
        });
        section(
            out,
            [
                "LANE",
                "STATE",
                "IN SYNC",
                "PARTS",
                "RECORDS/S",
                "FLUSHES/S",
                "MB/S",
                "DISK",
            ],
            lanes,
        )?;
        let stages = self.stages.iter().map(|it| {
            [
                it.stage.into(),
                whole(it.mean_us),
                whole(it.p50_us_at_most),
                whole(it.p99_us_at_most),
            ]
        });
        section(
            out,
            ["WRITE LATENCY, us", "MEAN", "P50 <=", "P99 <="],
            stages,
        )?;
        let groups = (self.groups.iter()).map(|it| {
            [
                printable(&it.group),
                printable(&it.topic),
                it.kind.into(),
                it.lag.to_string(),
            ]
        });
        section(out, ["GROUP", "TOPIC", "KIND", "LAG"], groups)
    }
}

/// A table and a blank line, unless it has no rows.
fn section<const N: usize>(
    out: &mut impl Write,
    titles: [&str; N],
    rows: impl ExactSizeIterator<Item = [String; N]>,
) -> io::Result<()> {
    if rows.len() > 0 {
        table(out, titles, rows)?;
        writeln!(out)?;
    }
    Ok(())
}

fn furthest_behind(scrape: &Scrape) -> Vec<Group> {
    // A queue has a series on each of its lanes.
    let mut lags = std::collections::BTreeMap::<_, u64>::new();
    for (name, kind) in [("group_lag", "stream"), ("queue_ready", "queue")] {
        for (labels, lag) in scrape.all(name) {
            let [group, topic] =
                ["group", "topic"].map(|key| labels.get(key).map_or("", String::as_str));
            *lags.entry((group, topic, kind)).or_default() += lag as u64;
        }
    }
    let group = |((group, topic, kind), lag): ((&str, &str, _), _)| Group {
        group: group.into(),
        topic: topic.into(),
        kind,
        lag,
    };
    let mut groups = Vec::from_iter(lags.into_iter().map(group));
    groups.sort_by_key(|group| std::cmp::Reverse(group.lag));
    groups.truncate(GROUPS_MAX);
    groups
}
