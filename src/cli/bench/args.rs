//! The flags of `millrace bench`, and the combinations that are refused.

use std::path::PathBuf;
use std::time::Duration;

use bytesize::ByteSize;
use clap::{ValueEnum, value_parser};
use millrace_model::compression::Codec;
use serde::{Serialize, Serializer};

use super::bare::Shape;
use super::error::BenchError;
use super::values::{BATCH_BYTES_MAX, PRODUCERS_MAX, STAMP_BYTES};

/// Enough that the schedule, and not the broker's answers, paces a run at a fixed rate.
const OPEN_LOOP_IN_FLIGHT: u32 = 1024;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum ProtocolName {
    Wire,
    Kafka,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, ValueEnum)]
pub enum Acks {
    #[value(name = "0")]
    #[serde(rename = "0")]
    None,
    #[value(name = "1")]
    #[serde(rename = "1")]
    Leader,
    #[value(alias = "-1")]
    #[serde(rename = "all")]
    All,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Compression {
    None,
    Gzip,
    Snappy,
    Lz4,
    Zstd,
}

impl Compression {
    pub(super) fn codec(self) -> Codec {
        match self {
            Self::None => Codec::None,
            Self::Gzip => Codec::Gzip,
            Self::Snappy => Codec::Snappy,
            Self::Lz4 => Codec::Lz4,
            Self::Zstd => Codec::Zstd,
        }
    }
}

#[derive(Clone, Debug, clap::Args, Serialize)]
pub struct BenchArgs {
    /// The broker to load. Without it, a temporary one is started
    #[arg(long, value_name = "HOST:PORT")]
    pub server: Option<String>,
    /// Send everything to --server, not to each partition's leader (wire only)
    #[arg(long, requires = "server")]
    pub one_node: bool,
    #[arg(long, value_enum, default_value = "wire")]
    pub protocol: ProtocolName,
    /// Bytes in each value, 16 at least
    #[arg(long, default_value = "100", value_parser = parse_bytes)]
    pub size: u64,
    /// Records in each request
    #[arg(long, default_value_t = 1, value_parser = value_parser!(u32).range(1..=100_000))]
    pub batch: u32,
    /// Give the records 8-byte keys, this many in turn in each partition
    #[arg(long, value_parser = value_parser!(u64).range(1..))]
    pub keys: Option<u64>,
    /// Unanswered requests for each producer [default: 1, or 1024 with --rate]
    #[arg(long, value_parser = value_parser!(u32).range(1..=65_536))]
    pub in_flight: Option<u32>,
    /// Producer connections. With 0, the consumers read what --topic already holds
    #[arg(long, default_value_t = 1, value_parser = value_parser!(u32).range(..=PRODUCERS_MAX))]
    pub producers: u32,
    /// Consumer connections. They share the partitions and check every record
    #[arg(long, default_value_t = 0)]
    pub consumers: u32,
    /// Partitions of a new topic
    #[arg(long, default_value_t = 1, value_parser = value_parser!(u32).range(1..))]
    pub partitions: u32,
    /// Records a second, in all, sent on a schedule and timed from it
    #[arg(long, value_parser = value_parser!(u64).range(1..))]
    pub rate: Option<u64>,
    /// How long to measure
    #[arg(long, default_value = "10s", value_parser = humantime::parse_duration)]
    #[serde(rename = "duration_seconds", serialize_with = "seconds")]
    pub duration: Duration,
    /// How long to send before measuring
    #[arg(long, default_value = "0s", value_parser = humantime::parse_duration)]
    #[serde(rename = "warmup_seconds", serialize_with = "seconds")]
    pub warmup: Duration,
    /// A setting of the new topic
    #[arg(long, value_name = "KEY=VALUE", value_parser = parse_pair)]
    #[serde(serialize_with = "pairs")]
    pub set: Vec<(String, String)>,
    /// What a producer waits for [default: 1, or all with --idempotent]
    #[arg(long, value_enum, allow_negative_numbers = true)]
    pub acks: Option<Acks>,
    /// Have the broker check each producer's sequence
    #[arg(long)]
    pub idempotent: bool,
    /// Commit a transaction after this many requests (kafka only)
    #[arg(long, value_name = "REQUESTS", value_parser = value_parser!(u32).range(1..))]
    pub transaction: Option<u32>,
    /// Compression of the connection (wire) or of each batch (kafka)
    #[arg(long, value_enum, default_value = "none")]
    pub compression: Compression,
    /// Start the consumers only when the producers have finished
    #[arg(long)]
    pub backlog: bool,
    /// Have consumers name all their partitions in every fetch, as librdkafka does
    #[arg(long)]
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub no_fetch_sessions: bool,
    /// Make the consumers workers of one queue group, which POP --batch messages and ACK them
    #[arg(long)]
    pub queue: bool,
    #[command(flatten)]
    #[serde(flatten)]
    pub timers: TimerArgs,
    /// For `benches/compare`: run nothing, and print this JSON line chart as SVG
    #[arg(long, hide = true, exclusive = true, value_name = "JSON")]
    #[serde(skip)]
    pub plot: Option<String>,
    /// In place of all that, fill a topic with this many event streams, and time appends and reads
    #[arg(long, value_parser = value_parser!(u64).range(1..1 << 40))]
    #[arg(conflicts_with_all = ["consumers", "producers", "rate", "in_flight", "keys", "acks", "delay"])]
    pub streams: Option<u64>,
    /// The topic. One that exists is used as it is, and is not removed
    #[arg(long)]
    pub topic: Option<String>,
    /// Leave the topic, and a temporary broker's directory, in place
    #[arg(long)]
    pub keep: bool,
    /// Stop after sending this many bytes of values
    #[arg(long, default_value = "16GiB", value_parser = parse_bytes)]
    pub max_bytes: u64,
    /// Stop when --dir has less free space than this
    #[arg(long, default_value = "1GiB", value_parser = parse_bytes)]
    pub min_free: u64,
    /// A directory on the disk to measure
    #[arg(long, default_value = ".")]
    #[serde(skip)]
    pub dir: PathBuf,
    /// Cores for the load, such as 1-3,6 [default: all but the broker's]
    #[arg(long, value_parser = parse_cores)]
    pub cores: Option<Cores>,
    /// Cores of the broker [default: the first]
    #[arg(long, value_parser = parse_cores)]
    pub broker_cores: Option<Cores>,
    /// A configuration key of the temporary broker, such as runtime.spin=200us
    #[arg(long, value_name = "SECTION.KEY=VALUE", value_parser = parse_pair, conflicts_with = "server")]
    #[serde(serialize_with = "pairs")]
    pub broker_set: Vec<(String, String)>,
    /// Do not measure the host's floor
    #[arg(long)]
    #[serde(skip)]
    pub no_floor: bool,
    /// Run no broker: load only the floor's bare server, for --duration
    #[arg(long, conflicts_with_all = ["server", "no_floor", "streams", "delay", "report"])]
    #[serde(skip)]
    pub bare: bool,
    /// The longest that each measurement of the floor takes
    #[arg(long, default_value = "1s", value_parser = humantime::parse_duration)]
    #[serde(skip)]
    pub floor_time: Duration,
    /// The metrics listener of --server, from which to read where the broker's time went
    #[arg(long, value_name = "HOST:PORT", requires = "server")]
    #[arg(conflicts_with_all = ["streams", "delay"])]
    #[serde(skip)]
    pub metrics: Option<String>,
    /// Also write the result, with plots, as one HTML page
    #[arg(long, value_name = "FILE", conflicts_with_all = ["streams", "delay"])]
    #[serde(skip)]
    pub report: Option<PathBuf>,
    /// Print the result as one JSON object
    #[arg(long)]
    #[serde(skip)]
    pub json: bool,
    #[command(flatten)]
    #[serde(skip)]
    pub security: crate::cli::security::SecurityArgs,
}

/// CPU numbers, never none.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Cores(pub Vec<usize>);

/// The flags, with every default that depends on another flag or on the host worked out.
pub(super) struct Plan {
    pub(super) args: BenchArgs,
    /// Tells this run's records, and its topic, from those of other runs.
    pub(super) run: u32,
    pub(super) topic: String,
    pub(super) in_flight: usize,
    pub(super) acks: Acks,
    pub(super) cores: Vec<usize>,
    pub(super) broker_cores: Vec<usize>,
    /// Has the TLS and the credentials, and no servers.
    pub(super) access: millrace_client::Config,
}

impl Plan {
    pub(super) fn new(mut args: BenchArgs, allowed_cores: &[usize]) -> Result<Self, BenchError> {
        args.idempotent |= args.transaction.is_some();
        let acks = *args.acks.get_or_insert(if args.idempotent {
            Acks::All
        } else {
            Acks::Leader
        });
        let in_flight = *args
            .in_flight
            .get_or_insert(args.rate.map_or(1, |_| OPEN_LOOP_IN_FLIGHT));
        let batch_bytes = args.size.saturating_mul(args.batch.into());
        let reads_only = args.producers == 0;
        let refusals = [
            (
                args.size < STAMP_BYTES as u64,
                "--size is 16 at least, to hold a sequence and a time",
            ),
            (
                batch_bytes > BATCH_BYTES_MAX as u64,
                "--size times --batch is 48 MiB at most",
            ),
            (
                batch_bytes > args.max_bytes,
                "--max-bytes is less than one batch",
            ),
            (args.duration.is_zero(), "--duration must be above zero"),
            (
                args.duration.max(args.warmup).as_secs() > u32::MAX.into(),
                "--duration or --warmup is too long",
            ),
            (
                args.idempotent && acks != Acks::All,
                "--idempotent needs --acks all",
            ),
            (
                args.transaction.is_some() && args.protocol != ProtocolName::Kafka,
                "--transaction needs --protocol kafka",
            ),
            (
                args.queue
                    && (args.consumers == 0 || reads_only || args.protocol != ProtocolName::Wire),
                "--queue needs --producers, --consumers and --protocol wire",
            ),
            (
                args.backlog && args.consumers == 0,
                "--backlog needs --consumers",
            ),
            (
                reads_only
                    && (args.consumers == 0 || args.topic.is_none() || args.server.is_none()),
                "--producers 0 needs --consumers, --topic and --server",
            ),
        ];
        if let Some((_, reason)) = refusals.iter().find(|(refused, _)| *refused) {
            return Err(BenchError::Flags(reason.to_string()));
        }

        let broker_cores = args
            .broker_cores
            .get_or_insert_with(|| Cores(vec![allowed_cores[0]]))
            .0
            .clone();
        let mut others = allowed_cores.to_vec();
        if others.iter().any(|core| !broker_cores.contains(core)) {
            others.retain(|core| !broker_cores.contains(core));
        }
        let cores = args.cores.get_or_insert(Cores(others)).0.clone();
        if let Some(core) = cores
            .iter()
            .chain(&broker_cores)
            .find(|core| !allowed_cores.contains(core))
        {
            let reason =
                format!("core {core} is not one that this process may use: {allowed_cores:?}");
            return Err(BenchError::Flags(reason));
        }

        let run = fastrand::u32(..);
        let topic = args
            .topic
            .get_or_insert_with(|| format!("bench-{run:08x}"))
            .clone();
        let access = args.security.config(&[""; 0]);
        Ok(Self {
            access: access.map_err(|error| BenchError::Flags(error.to_string()))?,
            args,
            run,
            topic,
            in_flight: in_flight as usize,
            acks,
            cores,
            broker_cores,
        })
    }

    /// The bytes of values in one request.
    pub(super) fn batch_bytes(&self) -> u64 {
        self.args.size * u64::from(self.args.batch)
    }

    /// The workload as the bare server gets it. That keeps no schedule, so for a run at a fixed
    /// rate it has one request in flight.
    pub(super) fn shape(&self) -> Shape {
        Shape {
            connections: self.args.producers.max(1) as usize,
            in_flight: self.args.rate.map_or(self.in_flight as u64, |_| 1),
            record_bytes: self.args.size,
            records: self.args.batch.into(),
        }
    }

    /// Whether the consumers read records as they are sent, rather than afterwards.
    pub(super) fn consumes_live(&self) -> bool {
        self.args.consumers > 0 && self.args.producers > 0 && !self.args.backlog
    }
}

fn parse_bytes(text: &str) -> Result<u64, String> {
    text.parse::<ByteSize>().map(|size| size.as_u64())
}

fn parse_pair(text: &str) -> Result<(String, String), &'static str> {
    let (key, value) = text.split_once('=').ok_or("expected KEY=VALUE")?;
    Ok((key.to_owned(), value.to_owned()))
}

fn parse_cores(text: &str) -> Result<Cores, &'static str> {
    let mut cores = Vec::new();
    for range in text.split(',') {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        match (first.trim().parse::<u16>(), last.trim().parse::<u16>()) {
            (Ok(first), Ok(last)) if first <= last => {
                cores.extend(usize::from(first)..=last.into())
            }
            _ => return Err("expected core numbers or ranges, such as 0-3,6"),
        }
    }
    Ok(Cores(cores))
}

fn seconds<S: Serializer>(duration: &Duration, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.serialize_f64(duration.as_secs_f64())
}

fn pairs<S: Serializer>(pairs: &[(String, String)], serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_map(pairs.iter().map(|(key, value)| (key, value)))
}

#[derive(Clone, Debug, clap::Args, Serialize)]
pub struct TimerArgs {
    /// Schedule each record this far ahead; with --consumers 1, measure how late they arrive
    #[arg(long, value_parser = humantime::parse_duration)]
    #[arg(conflicts_with_all = ["protocol", "batch", "in_flight", "producers", "keys", "acks", "backlog", "queue", "warmup", "one_node", "compression"])]
    #[serde(rename = "delay_seconds", serialize_with = "optional_seconds")]
    pub delay: Option<Duration>,
    /// Add a random time of up to this to each delay
    #[arg(long, requires = "delay", value_parser = humantime::parse_duration)]
    #[serde(rename = "delay_spread_seconds", serialize_with = "optional_seconds")]
    pub delay_spread: Option<Duration>,
}

fn optional_seconds<S: serde::Serializer>(
    time: &Option<Duration>,
    out: S,
) -> Result<S::Ok, S::Error> {
    time.map(|time| time.as_secs_f64()).serialize(out)
}
