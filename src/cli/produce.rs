//! `millrace produce`: one record for each line of standard input.
//!
//! It stops reading at the first failure, waits for the records already on
//! their way, and accounts for every one of them.

use std::collections::VecDeque;
use std::ffi::OsString;
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;

use bytesize::ByteSize;
use futures_lite::future;
use millrace_client::{
    self as client, Acks, Delivery, Producer, ProducerConfig, Receipt, Record, SendError,
};
use millrace_wire::batch::TAG_HEADER;
use serde_json::json;

use super::Outcome;
use super::connect::{ClientArgs, parse_pair};
use super::lines::{self, InputError};
use super::output::{self, Output, json_line, note};
use super::timer::DelayArgs;

/// Bounds the answers that wait behind one slow partition's.
const UNREPORTED_MAX: usize = 1 << 20;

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

    fn too_long(&self) -> String {
        let limit = self.max_record_size;
        format!(
            "too long for a record of {limit}; if the broker takes more, raise --max-record-size"
        )
    }
}

pub fn run(args: Args) -> Outcome {
    let client = args.client.connect()?;
    // A mistyped name should fail now, not once the first line has come.
    client.list_offsets(&args.topic)?;
    let mut config = ProducerConfig::default();
    (config.acks, config.idempotent) = (args.acks, args.acks == Acks::All);
    config.delivery_timeout = args.client.timeout;
    let producer = client.as_async().producer(config)?;

    let mut ledger = Ledger {
        receipts: (args.client.json || args.delay.is_given())
            .then(output::open)
            .transpose()?,
        as_json: args.client.json,
        ..Ledger::default()
    };
    if let Err(cause) = future::block_on(send_input(&args, &producer, &mut ledger)) {
        ledger.fail(ledger.sent + 1, cause);
    }
    while let Some(delivery) = ledger.unreported.pop_front() {
        ledger.report(delivery.wait());
    }
    ledger.flush();
    ledger.conclude(if args.acks == Acks::None {
        "sent"
    } else {
        "acknowledged"
    })
}

/// An error is about the line after the last one sent.
async fn send_input(args: &Args, producer: &Producer, ledger: &mut Ledger) -> Result<(), String> {
    let refused = |error: SendError| error.cause.to_string();
    if args.null {
        let sending = producer.send(&args.topic, args.complete(Record::null()));
        ledger.add(sending.await.map_err(refused)?).await;
        return Ok(());
    }
    let line_bytes_max = args.line_bytes_max();
    let input = lines::read_stdin(line_bytes_max).map_err(|error| error.to_string())?;
    while ledger.first_failure.is_none() {
        ledger.flush();
        let answered = async {
            ledger.report_next().await;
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
            if line.len() > line_bytes_max {
                return Err(args.too_long());
            }
            let sending = producer.send(&args.topic, args.complete(Record::new(line)));
            ledger.add(sending.await.map_err(refused)?).await;
            if ledger.first_failure.is_some() {
                break;
            }
        }
    }
    Ok(())
}

/// What became of each line, reported in the order of the input.
#[derive(Default)]
struct Ledger {
    unreported: VecDeque<Delivery>,
    sent: u64,
    acknowledged: u64,
    not_accepted: u64,
    unknown: u64,
    /// The lowest line number that failed, and why.
    first_failure: Option<(u64, String)>,
    receipts: Option<Output>,
    /// If not, the receipts are the handles of timers.
    as_json: bool,
}

impl Ledger {
    async fn add(&mut self, delivery: Delivery) {
        self.sent += 1;
        self.unreported.push_back(delivery);
        self.report_known();
        if self.unreported.len() >= UNREPORTED_MAX {
            self.report_next().await;
        }
    }

    /// Waits for the oldest line's answer; for ever if there is no such line.
    async fn report_next(&mut self) {
        match self.unreported.front_mut() {
            Some(delivery) => _ = delivery.await,
            None => future::pending().await,
        }
        self.report_known();
    }

    fn report_known(&mut self) {
        while let Some(result) = self.unreported.front().and_then(Delivery::result) {
            self.unreported.pop_front();
            self.report(result);
        }
    }

    fn report(&mut self, result: Result<Receipt, SendError>) {
        let line = self.acknowledged + self.not_accepted + self.unknown + 1;
        match &result {
            Ok(_) => self.acknowledged += 1,
            Err(error) => {
                match error.outcome {
                    client::Outcome::NotAccepted => self.not_accepted += 1,
                    client::Outcome::Unknown => self.unknown += 1,
                }
                self.fail(line, &error.cause);
            }
        }
        let as_json = self.as_json;
        self.print(|out| {
            let object = match result {
                Ok(Receipt {
                    timer: Some(timer), ..
                }) if !as_json => return writeln!(out, "{timer}"),
                _ if !as_json => return Ok(()),
                Ok(Receipt {
                    timer: Some(timer),
                    partition,
                    ..
                }) => json!({
                    "line": line,
                    "partition": partition,
                    "deliver_at": timer.due_ms,
                    "handle": timer.to_string(),
                }),
                Ok(Receipt {
                    partition, offset, ..
                }) => {
                    json!({ "line": line, "partition": partition, "offset": offset })
                }
                Err(SendError { outcome, cause, .. }) => {
                    json!({ "line": line, "outcome": outcome.name(), "error": cause.to_string() })
                }
            };
            json_line(out, &object)
        });
    }

    fn flush(&mut self) {
        self.print(Output::flush);
    }

    /// If nobody reads the receipts any more, the records still go out.
    fn print(&mut self, write: impl FnOnce(&mut Output) -> io::Result<()>) {
        if let Some(Err(error)) = self.receipts.as_mut().map(write) {
            self.receipts = None;
            if error.kind() != io::ErrorKind::BrokenPipe {
                self.fail(
                    self.sent + 1,
                    format!("cannot write to standard output: {error}"),
                );
            }
        }
    }

    fn fail(&mut self, line: u64, cause: impl ToString) {
        if self
            .first_failure
            .as_ref()
            .is_none_or(|first| line < first.0)
        {
            self.first_failure = Some((line, cause.to_string()));
        }
    }

    fn conclude(self, verb: &str) -> Outcome {
        let Self {
            acknowledged,
            not_accepted,
            unknown,
            ..
        } = self;
        let noun = if acknowledged == 1 {
            "record"
        } else {
            "records"
        };
        let done = format!("{acknowledged} {noun} {verb}");
        let Some((line, cause)) = self.first_failure else {
            note(done);
            return Ok(());
        };
        let rest = format!("{not_accepted} not accepted, {unknown} with an unknown outcome");
        let sent = self.sent;
        Err(format!("line {line}: {cause}\n{done}, {rest}; stopped after {sent} lines").into())
    }
}
