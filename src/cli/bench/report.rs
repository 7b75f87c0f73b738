//! The result of a run, as JSON or as a table.

use std::fmt::{self, Display, Formatter};

use serde::Serialize;

use super::args::BenchArgs;
use super::check::Faults;
use super::floor::{Figures, Floor};
use super::latency::Percentiles;
use super::machine::Machine;
use super::phase::{Flow, Stop};
use crate::cli::scrape::Stage;

/// Megabytes are 10^6 bytes, of values only.
#[derive(Clone, Copy, Debug, Serialize)]
pub(super) struct Throughput {
    pub(super) records: u64,
    seconds: f64,
    pub(super) records_per_second: f64,
    megabytes_per_second: f64,
}

impl Throughput {
    pub(super) fn new(flow: Flow, start_ns: u64) -> Self {
        let seconds = flow.last_ns.saturating_sub(start_ns).max(1) as f64 / 1e9;
        Self {
            records: flow.records,
            seconds: round(seconds),
            records_per_second: round(flow.records as f64 / seconds),
            megabytes_per_second: round(flow.bytes as f64 / 1e6 / seconds),
        }
    }
}

/// What a process used while the load ran.
#[derive(Clone, Copy, Debug, Serialize)]
pub(super) struct Usage {
    /// 100 is one whole core.
    pub(super) cpu_percent: f64,
    pub(super) peak_rss_bytes: u64,
}

/// What the workload did.
#[derive(Debug, Serialize)]
pub(super) struct Measured {
    /// Of the producers, or of the consumers if there are no producers.
    #[serde(flatten)]
    pub(super) throughput: Throughput,
    pub(super) consumed: Option<Throughput>,
    pub(super) ack_latency_us: Option<Percentiles>,
    pub(super) commit_latency_us: Option<Percentiles>,
    pub(super) end_to_end_latency_us: Option<Percentiles>,
    /// How far behind its schedule each request left. The two latencies include this.
    pub(super) send_delay_us: Option<Percentiles>,
    #[serde(flatten)]
    pub(super) faults: Faults,
    pub(super) stopped_by: Option<Stop>,
    pub(super) broker: Option<Usage>,
    pub(super) load: Option<Usage>,
    /// From the broker's metrics, as the next is. They include the warm-up.
    pub(super) stages: Vec<Stage>,
    pub(super) shards_busy_percent: Vec<f64>,
    /// The topic's own count, which for an existing topic need not be that of `--partitions`.
    #[serde(skip)]
    pub(super) partitions: u32,
}

/// Each is the workload's figure divided by the floor's, except for the last.
#[derive(Debug, Serialize)]
struct Ratios {
    ack_p50: Option<f64>,
    ack_p99: Option<f64>,
    throughput: Option<f64>,
    write_preallocated: Option<f64>,
    write_overwritten: Option<f64>,
    read: Option<f64>,
    end_to_end_p50_to_ack_p50: Option<f64>,
}

#[derive(Debug, Serialize)]
pub(super) struct Report {
    #[serde(flatten)]
    pub(super) measured: Measured,
    pub(super) floor: Option<Floor>,
    ratios: Ratios,
    parameters: BenchArgs,
    host: Machine,
    version: &'static str,
    notices: Vec<String>,
}

pub(super) fn round(value: f64) -> f64 {
    (value * 1000.0).round() / 1000.0
}

impl Report {
    pub(super) fn new(
        measured: Measured,
        floor: Option<Floor>,
        mut parameters: BenchArgs,
        host: Machine,
        notices: Vec<String>,
    ) -> Self {
        parameters.partitions = measured.partitions;
        let ratio = |above: Option<f64>, below: Option<f64>| Some(round(above? / below?));
        let of_floor =
            |figure: fn(&Figures) -> f64| floor.as_ref().map(|floor| figure(&floor.pooled));
        let (ack, least) = (
            measured.ack_latency_us,
            floor
                .as_ref()
                .and_then(|floor| floor.pooled.bare.latency_us),
        );
        let written =
            (parameters.producers > 0).then_some(measured.throughput.megabytes_per_second);
        let drained = measured
            .consumed
            .filter(|_| parameters.backlog || parameters.producers == 0);
        let ratios = Ratios {
            ack_p50: ratio(ack.map(|ack| ack.p50), least.map(|least| least.p50)),
            ack_p99: ratio(ack.map(|ack| ack.p99), least.map(|least| least.p99)),
            throughput: ratio(
                (parameters.producers > 0 && parameters.rate.is_none())
                    .then_some(measured.throughput.records_per_second),
                of_floor(|floor| floor.bare.records_per_second).filter(|rate| *rate > 0.0),
            ),
            write_preallocated: ratio(
                written,
                of_floor(|floor| floor.preallocated_megabytes_per_second),
            ),
            write_overwritten: ratio(
                written,
                of_floor(|floor| floor.overwritten_megabytes_per_second),
            ),
            read: ratio(
                drained.map(|drained| drained.megabytes_per_second),
                of_floor(|floor| floor.read_megabytes_per_second),
            ),
            end_to_end_p50_to_ack_p50: ratio(
                measured.end_to_end_latency_us.map(|whole| whole.p50),
                ack.map(|ack| ack.p50),
            ),
        };
        Self {
            measured,
            floor,
            ratios,
            parameters,
            host,
            version: env!("CARGO_PKG_VERSION"),
            notices,
        }
    }

    fn write_flows(&self, out: &mut Formatter<'_>) -> fmt::Result {
        let produced = (self.parameters.producers > 0).then_some(self.measured.throughput);
        writeln!(
            out,
            "{:<22}{:>12}{:>12}{:>12}{:>12}",
            "", "records/s", "MB/s", "records", "seconds"
        )?;
        for (name, flow) in [("produced", produced), ("consumed", self.measured.consumed)] {
            if let Some(Throughput {
                records,
                seconds,
                records_per_second,
                megabytes_per_second,
            }) = flow
            {
                writeln!(
                    out,
                    "{name:<22}{records_per_second:>12.0}{megabytes_per_second:>12.1}{records:>12}{seconds:>12.2}"
                )?;
            }
        }
        if let (Some(floor), Some(ratio)) = (&self.floor, self.ratios.throughput) {
            let bare = &floor.pooled.bare;
            let (records, megabytes) = (bare.records_per_second, bare.megabytes_per_second);
            writeln!(out, "{:<22}{records:>12.0}{megabytes:>12.1}", "floor")?;
            writeln!(out, "{:<22}{:>11.1}%", "produced / floor", ratio * 100.0)?;
        }
        Ok(())
    }

    fn write_latencies(&self, out: &mut Formatter<'_>) -> fmt::Result {
        let floor = self.floor.as_ref();
        let rows = [
            ("ack", self.measured.ack_latency_us),
            ("commit", self.measured.commit_latency_us),
            ("end to end", self.measured.end_to_end_latency_us),
            ("send delay", self.measured.send_delay_us),
            (
                "floor",
                floor.and_then(|floor| floor.pooled.bare.latency_us),
            ),
            (
                "  before",
                floor.and_then(|floor| floor.before.bare.latency_us),
            ),
            (
                "  after",
                floor.and_then(|floor| floor.after.bare.latency_us),
            ),
        ];
        if rows.iter().any(|(_, row)| row.is_some()) {
            writeln!(
                out,
                "\n{:<22}{:>12}{:>12}{:>12}{:>12}",
                "latency, us", "p50", "p99", "p99.9", "max"
            )?;
        }
        for (name, row) in rows {
            if let Some(Percentiles {
                p50,
                p99,
                p99_9,
                max,
                ..
            }) = row
            {
                writeln!(
                    out,
                    "{name:<22}{p50:>12.1}{p99:>12.1}{p99_9:>12.1}{max:>12.1}"
                )?;
            }
        }
        if let (Some(p50), Some(p99)) = (self.ratios.ack_p50, self.ratios.ack_p99) {
            writeln!(out, "{:<22}{p50:>11.2}x{p99:>11.2}x", "ack / floor")?;
        }
        if let Some(p50) = self.ratios.end_to_end_p50_to_ack_p50 {
            writeln!(out, "{:<22}{p50:>11.2}x", "end to end / ack")?;
        }
        Ok(())
    }

    fn write_stages(&self, out: &mut Formatter<'_>) -> fmt::Result {
        if !self.measured.stages.is_empty() {
            writeln!(
                out,
                "\n{:<22}{:>12}{:>12}{:>12}",
                "in the broker, us", "mean", "p50 <=", "p99 <="
            )?;
        }
        self.measured.stages.iter().try_for_each(|it| {
            let (mean, p50, p99) = (it.mean_us, it.p50_us_at_most, it.p99_us_at_most);
            writeln!(out, "{:<22}{mean:>12.1}{p50:>12}{p99:>12}", it.stage)
        })
    }

    fn write_disk(&self, floor: &Floor, out: &mut Formatter<'_>) -> fmt::Result {
        writeln!(
            out,
            "\n{:<22}{:>12}{:>12}{:>12}{:>12}",
            "disk, MB/s", "floor", "before", "after", "reached"
        )?;
        let mut row = |name: &str, figure: fn(&Figures) -> f64, ratio: Option<f64>| {
            let [pooled, before, after] = [&floor.pooled, &floor.before, &floor.after].map(figure);
            let reached = ratio.map_or("-".to_owned(), |ratio| format!("{:.1}%", ratio * 100.0));
            writeln!(
                out,
                "{name:<22}{pooled:>12.1}{before:>12.1}{after:>12.1}{reached:>12}"
            )
        };
        row(
            "write, preallocated",
            |floor| floor.preallocated_megabytes_per_second,
            self.ratios.write_preallocated,
        )?;
        row(
            "write, overwritten",
            |floor| floor.overwritten_megabytes_per_second,
            self.ratios.write_overwritten,
        )?;
        row(
            "read",
            |floor| floor.read_megabytes_per_second,
            self.ratios.read,
        )
    }
}

impl Display for Report {
    fn fmt(&self, out: &mut Formatter<'_>) -> fmt::Result {
        let BenchArgs {
            size,
            batch,
            in_flight,
            producers,
            consumers,
            partitions,
            ..
        } = &self.parameters;
        let Machine {
            cpu,
            cores,
            kernel,
            file_system,
            ..
        } = &self.host;
        let in_flight = in_flight.unwrap_or_default();
        writeln!(
            out,
            "size {size} B, batch {batch}, in flight {in_flight}, producers {producers}, consumers {consumers}, partitions {partitions}"
        )?;
        writeln!(out, "{cpu}, {cores} cores, Linux {kernel}, {file_system}\n")?;
        self.write_flows(out)?;
        self.write_latencies(out)?;
        self.write_stages(out)?;
        if let Some(floor) = &self.floor {
            self.write_disk(floor, out)?;
        }
        writeln!(out)?;
        for (name, usage) in [
            ("broker", self.measured.broker),
            ("load", self.measured.load),
        ] {
            if let Some(Usage {
                cpu_percent,
                peak_rss_bytes,
            }) = usage
            {
                writeln!(
                    out,
                    "{name}: {cpu_percent:.0}% of a core, {} MiB at most",
                    peak_rss_bytes >> 20
                )?;
            }
        }
        let busy = Vec::from_iter(
            self.measured
                .shards_busy_percent
                .iter()
                .map(|it| format!("{it:.0}%")),
        );
        if !busy.is_empty() {
            writeln!(out, "shards in their tasks: {}", busy.join(", "))?;
        }
        let Faults {
            lost,
            duplicated,
            reordered,
            corrupt,
        } = self.measured.faults;
        write!(out, "lost {lost}, duplicated {duplicated}")?;
        if *consumers > 0 {
            write!(out, ", reordered {reordered}, corrupt {corrupt}")?;
        }
        Ok(())
    }
}
