//! `millrace produce`: one record for each line of standard input.
//!
//! It stops reading at the first failure, waits for the records already on
//! their way, and accounts for every one of them.

use std::ffi::OsString;
use std::os::unix::ffi::OsStrExt;

use bytesize::ByteSize;
use futures_lite::future;
use millrace_client::{Acks, Producer, ProducerConfig, Record, SendError};
use millrace_model::batch::TAG_HEADER;

use super::connect::{ClientArgs, parse_pair};
use super::deliveries::Deliveries;
use super::json_input::JsonInput;
use super::lines::{self, InputError};
use super::output::{self, Outcome};
use super::timer::DelayArgs;

#[derive(Debug, clap::Args)]
pub struct Args {
    topic: String,
    /// The key of every record, which also chooses the partition
    #[arg(long)]
    key: Option<OsString>,
    /// A header for every record
    #[arg(long = "header", value_name = "NAME=VALUE", value_parser = parse_pair)]
    headers: Vec<(String, String)>,
    /// A tag for every record, sent as the header `millrace-tag`
    #[arg(long)]
    tag: Option<String>,
    /// The partition; by default the key's, or each in turn
    #[arg(long, value_name = "N")]
    partition: Option<u32>,
    /// What to wait for: all, 1 or 0. Only `all` retries after a lost connection
    #[arg(long, default_value = "all", value_parser = parse_acks, allow_negative_numbers = true)]
    acks: Acks,
    /// What a line is: the value itself, or an object as `consume --json` prints
    #[arg(long, value_enum, default_value = "lines", conflicts_with = "null")]
    input: Input,
    /// With `--input json`, send each record to the partition that it names
    #[arg(long, conflicts_with = "partition")]
    keep_partitions: bool,
    /// Read nothing, and write one record with a null value
    #[arg(long)]
    null: bool,
    /// Stop at a line that, with its key and headers, is larger than this
    #[arg(long, value_name = "SIZE", default_value = "4MiB")]
    max_record_size: ByteSize,
    #[command(flatten)]
    delay: DelayArgs,
    #[command(flatten)]
    client: ClientArgs,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
enum Input {
    Lines,
    Json,
}

fn parse_acks(text: &str) -> Result<Acks, &'static str> {
    Acks::parse(text).ok_or("expected all, 1 or 0")
}

impl Args {
    fn headers(&self) -> impl Iterator<Item = (&str, &str)> {
        let headers = self.headers.iter().map(|(name, value)| (&**name, &**value));
        headers.chain(self.tag.as_deref().map(|tag| (TAG_HEADER, tag)))
    }

    fn complete<'a>(&'a self, mut record: Record<'a>) -> Record<'a> {
        if let Some(key) = &self.key {
            record = record.key(key.as_bytes());
        }
        if let Some(partition) = self.partition {
            record = record.partition(partition);
        }
        self.headers()
            .fold(self.delay.apply(record), |record, (name, value)| {
                record.header(name, value)
            })
    }

    fn line_bytes_max(&self) -> usize {
        let key_bytes = self.key.as_ref().map_or(0, |key| key.len());
        let header_bytes: usize = self
            .headers()
            .map(|(name, value)| name.len() + value.len())
            .sum();
        (self.max_record_size.0 as usize).saturating_sub(key_bytes + header_bytes)
    }

    /// The record of one line, which a blank line of JSON does not have.
    fn record<'a>(
        &'a self,
        line: &'a [u8],
        parsed: &'a mut Option<JsonInput>,
    ) -> Result<Option<Record<'a>>, String> {
        let (record, bytes) = match self.input {
            Input::Lines => (Record::new(line), line.len()),
            Input::Json => {
                *parsed = JsonInput::parse(line)?;
                let Some(input) = parsed else { return Ok(None) };
                match input.partition.filter(|_| self.keep_partitions) {
                    Some(partition) => (input.record().partition(partition), input.bytes()),
                    None => (input.record(), input.bytes()),
                }
            }
        };
        match bytes > self.line_bytes_max() {
            true => Err(self.too_long()),
            false => Ok(Some(self.complete(record))),
        }
    }

    fn too_long(&self) -> String {
        let limit = self.max_record_size;
        format!(
            "too long for a record of {limit}; if the broker takes more, raise --max-record-size"
        )
    }
}

pub fn run(args: Args) -> Outcome {
    if args.keep_partitions && args.input != Input::Json {
        return Err("--keep-partitions needs --input json".into());
    }
    let client = args.client.connect()?;
    // A mistyped name should fail now, not once the first line has come.
    client.partition_count(&args.topic)?;
    let mut config = ProducerConfig::default();
    (config.acks, config.idempotent) = (args.acks, args.acks == Acks::All);
    config.delivery_timeout = args.client.timeout;
    let producer = client.as_async().producer(config)?;

    let has_receipts = args.client.json || args.delay.is_given();
    let mut deliveries = Deliveries::new(
        has_receipts.then(output::open).transpose()?,
        args.client.json,
    );
    if let Err(cause) = future::block_on(send_input(&args, &producer, &mut deliveries)) {
        deliveries.fail_next(cause);
    }
    deliveries.finish(if args.acks == Acks::None {
        "sent"
    } else {
        "acknowledged"
    })
}

/// An error is about the line after the last one sent.
async fn send_input(
    args: &Args,
    producer: &Producer,
    deliveries: &mut Deliveries,
) -> Result<(), String> {
    let refused = |error: SendError| error.cause.to_string();
    if args.null {
        let sending = producer.send(&args.topic, args.complete(Record::null()));
        deliveries.add(sending.await.map_err(refused)?).await;
        return Ok(());
    }
    let line_bytes_max = match args.input {
        Input::Lines => args.line_bytes_max(),
        // An escape takes up to six bytes for one.
        Input::Json => args.line_bytes_max().saturating_mul(6).saturating_add(1024),
    };
    let input = lines::read_stdin(line_bytes_max).map_err(|error| error.to_string())?;
    while !deliveries.has_failed() {
        deliveries.flush();
        let answered = async {
            deliveries.report_next().await;
            None
        };
        let run = match future::or(async { Some(input.recv().await) }, answered).await {
            None => continue,
            Some(Ok(Ok(run))) => run,
            Some(Ok(Err(InputError::TooLong))) => return Err(args.too_long()),
            Some(Ok(Err(error))) => return Err(error.to_string()),
            Some(Err(async_channel::RecvError)) => break,
        };
        for line in run.lines() {
            let mut parsed = None;
            let Some(record) = args.record(line, &mut parsed)? else {
                deliveries.skip();
                continue;
            };
            let sending = producer.send(&args.topic, record);
            deliveries.add(sending.await.map_err(refused)?).await;
            if deliveries.has_failed() {
                break;
            }
        }
    }
    Ok(())
}
