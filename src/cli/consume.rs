//! `millrace consume`: a topic's records on standard output, each partition in order.

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::time::{Duration, Instant};

use millrace_client::blocking::{Client, Consumer};
use millrace_client::{ConsumedRecord, ConsumerConfig, Error, PartitionOffsets, Start, TypedError};

use super::connect::ClientArgs;
use super::filter::FilterArgs;
use super::output::{JsonRecord, Outcome, Output, json_line, note, printing, reader_has_left};

/// How soon a quiet consumer notices that its reader has gone.
pub const WAIT: Duration = Duration::from_millis(500);
/// How soon it notices a change to the topic.
const REFRESH_INTERVAL: Duration = Duration::from_secs(5);

#[derive(Debug, clap::Args)]
pub struct Args {
    pub topic: String,
    /// Share the topic with this group's other members, and commit what is printed
    #[arg(long, conflicts_with = "partitions")]
    pub group: Option<String>,
    /// Where to start in each partition, unless a group has committed: earliest, latest or an offset
    #[arg(long, value_name = "START", default_value = "earliest", value_parser = parse_start)]
    pub from: Start,
    /// Stop after this many records
    #[arg(long, value_name = "N")]
    pub count: Option<u64>,
    /// Wait for new records instead of stopping at the end
    #[arg(long)]
    pub follow: bool,
    /// Read only this partition; may be repeated
    #[arg(long = "partition", value_name = "N", value_delimiter = ',')]
    partitions: Vec<u32>,
    #[command(flatten)]
    pub filter: FilterArgs,
    #[command(flatten)]
    pub client: ClientArgs,
}

pub fn parse_start(text: &str) -> Result<Start, &'static str> {
    match text {
        "earliest" => Ok(Start::Earliest),
        "latest" => Ok(Start::Latest),
        _ => text
            .parse()
            .map(Start::Offset)
            .or(Err("expected earliest, latest or an offset")),
    }
}

pub fn run(args: Args) -> Outcome {
    let mut reader = Reader::start(&args)?;
    let mut wanted = args.count.unwrap_or(u64::MAX);
    printing(|out| {
        while wanted > 0 && !reader.ends.is_empty() && !reader_has_left(out) {
            let records = persisting(&args, reader.next_records())?;
            for record in records.iter().take(wanted.try_into().unwrap_or(usize::MAX)) {
                print_record(out, record, args.client.json)?;
                wanted -= 1;
            }
            out.flush()?;
        }
        Ok(())
    })
}

/// A follower outlasts any error that may pass.
pub fn persisting<T: Default>(args: &Args, result: Result<T, Error>) -> Result<T, Error> {
    match result {
        Err(error) if args.follow && error.is_retryable() => {
            note(format_args!("still trying: {error}"));
            Ok(T::default())
        }
        other => other,
    }
}

/// Without `as_json`, the value as it is; a null one is an empty line.
pub fn print_record(out: &mut Output, record: &ConsumedRecord, as_json: bool) -> io::Result<()> {
    if as_json {
        return json_line(out, &JsonRecord::from(record));
    }
    out.write_all(record.value.as_deref().unwrap_or_default())?;
    out.write_all(b"\n")
}

struct Reader<'a> {
    args: &'a Args,
    client: Client,
    consumer: Consumer,
    /// For each partition still being read, the offset at which to stop.
    ends: BTreeMap<u32, u64>,
    refreshed_at: Instant,
}

impl<'a> Reader<'a> {
    fn start(args: &'a Args) -> Result<Self, Error> {
        let client = args.client.connect()?;
        let count = client.partition_count(&args.topic)?;
        if let Some(absent) = args.partitions.iter().find(|number| **number >= count) {
            let reason = format!("topic {} has {count} partitions", args.topic);
            let error = TypedError::new("partition_not_found").with("partition", absent);
            return Err(error.with_reason(reason).into());
        }
        let mut config = ConsumerConfig::default();
        (config.wait, config.filter) = (WAIT, args.filter.filter());
        let mut this = Self {
            args,
            consumer: client.consumer(config),
            client,
            ends: BTreeMap::new(),
            refreshed_at: Instant::now(),
        };
        for range in this.ranges(&args.partitions)? {
            let offset = match args.from {
                Start::Latest => range.end,
                Start::Offset(offset) => offset,
                _ => range.earliest,
            };
            this.assign(range.partition, offset, range.end);
        }
        Ok(this)
    }

    /// Of these partitions, or of all if none is named. Only they need a leader.
    fn ranges(&self, partitions: &[u32]) -> Result<Vec<PartitionOffsets>, Error> {
        let (client, topic) = (&self.client, &self.args.topic);
        match partitions {
            [] => client.list_offsets(topic),
            _ => (partitions
                .iter()
                .map(|number| client.partition_offsets(topic, *number)))
            .collect(),
        }
    }

    fn assign(&mut self, partition: u32, offset: u64, end: u64) {
        let end = if self.args.follow { u64::MAX } else { end };
        if offset < end {
            self.consumer.assign(&self.args.topic, partition, offset);
            self.ends.insert(partition, end);
        }
    }

    fn next_records(&mut self) -> Result<Vec<ConsumedRecord>, Error> {
        if self.refreshed_at.elapsed() >= REFRESH_INTERVAL {
            self.refresh()?;
        }
        let mut records = self.consumer.fetch()?;
        records.retain(|record| record.offset < self.ends[&record.partition]);
        self.ends.retain(|partition, end| {
            let unfinished = self.consumer.position(&self.args.topic, *partition) < Some(*end);
            if !unfinished {
                self.consumer.unassign(&self.args.topic, *partition);
            }
            unfinished
        });
        Ok(records)
    }

    /// A follower takes up added partitions. Any other reader must not wait
    /// for an end that a truncation has taken away.
    fn refresh(&mut self) -> Result<(), Error> {
        let (
            client,
            Args {
                topic, partitions, ..
            },
        ) = (self.client.clone(), self.args);
        if !self.args.follow {
            for range in self.ranges(partitions)? {
                (self.ends.entry(range.partition)).and_modify(|end| *end = range.end.min(*end));
            }
        } else {
            let count = client.partition_count(topic)?;
            for partition in (0..count).filter(|_| partitions.is_empty()) {
                if !self.ends.contains_key(&partition) {
                    let range = client.partition_offsets(topic, partition)?;
                    self.assign(partition, range.earliest, range.end);
                }
            }
        }
        self.refreshed_at = Instant::now();
        Ok(())
    }
}
