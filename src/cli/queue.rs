//! `millrace pop`, `ack`, `nack` and `extend`: a topic as a work queue.

use std::io::Write;
use std::time::Duration;

use millrace_client::blocking::Client;
use millrace_client::{Error, PopOptions, QueueReceipt, QueueStart};
use serde::Serialize;
use serde_json::json;

use super::connect::ClientArgs;
use super::consume::print_record;
use super::filter::FilterArgs;
use super::find::parse_time;
use super::output::{JsonRecord, Outcome, json_line, note, printing};

#[derive(Debug, clap::Args)]
pub struct PopArgs {
    topic: String,
    /// The workers that share the topic's messages
    #[arg(long)]
    group: String,
    /// The most messages to take, up to 1000
    #[arg(long, value_name = "N", default_value_t = 1)]
    count: u32,
    /// How long they are hidden from the group, from 10ms to 12h
    #[arg(long, value_name = "DURATION", default_value = "30s")]
    #[arg(value_parser = humantime::parse_duration)]
    invisible: Duration,
    /// How long to wait while none is ready
    #[arg(long, value_name = "DURATION", default_value = "0s")]
    #[arg(value_parser = humantime::parse_duration)]
    wait: Duration,
    #[command(flatten)]
    filter: FilterArgs,
    /// Hold a message back until the one before it with its key is settled
    #[arg(long)]
    ordered: bool,
    /// The name to show as the holder of the leases; default: this connection's address
    #[arg(long, value_name = "NAME")]
    worker: Option<String>,
    /// Where a new group starts: earliest, latest, a time such as 2026-01-31T09:00:00Z, or an age
    /// such as 15m
    #[arg(long, value_name = "WHERE", default_value = "earliest", value_parser = parse_start)]
    start: QueueStart,
    #[command(flatten)]
    client: ClientArgs,
}

#[derive(Debug, clap::Args)]
pub struct SettleArgs {
    /// As `pop` or `extend` printed them
    #[arg(value_name = "RECEIPT", required = true)]
    receipts: Vec<String>,
    #[command(flatten)]
    client: ClientArgs,
}

#[derive(Debug, clap::Args)]
pub struct NackArgs {
    /// The pause before they come again, up to 12h; default: the group's back-off
    #[arg(long, value_name = "DURATION", value_parser = humantime::parse_duration)]
    delay: Option<Duration>,
    /// Move them to the dead-letter topic now, whatever attempts they have left
    #[arg(long, conflicts_with = "delay")]
    dead: bool,
    #[command(flatten)]
    settle: SettleArgs,
}

#[derive(Debug, clap::Args)]
pub struct ExtendArgs {
    /// As `pop` or `extend` printed it
    receipt: String,
    /// How long from now the lease ends, from 10ms to 12h
    #[arg(long, value_name = "DURATION", value_parser = humantime::parse_duration)]
    invisible: Duration,
    #[command(flatten)]
    client: ClientArgs,
}

#[derive(Serialize)]
struct JsonMessage<'a> {
    #[serde(flatten)]
    record: JsonRecord<'a>,
    topic: &'a str,
    attempt: u32,
    receipt: String,
    until_ms: i64,
}

fn parse_start(text: &str) -> Result<QueueStart, String> {
    let by_time = |_| parse_time(text).map(|at_ms| QueueStart::Time(at_ms.max(0)));
    (text.parse().or_else(by_time)).map_err(|_| {
        "expected earliest, latest, a time such as 2026-01-31T09:00:00Z, or an age such as 15m"
            .into()
    })
}

pub fn pop(args: PopArgs) -> Outcome {
    let mut options = PopOptions::default();
    (options.count, options.invisible, options.wait) = (args.count, args.invisible, args.wait);
    (options.filter, options.ordered) = (args.filter.filter(), args.ordered);
    (options.worker, options.start) = (args.worker, args.start);
    let client = args.client.connect()?;
    let messages = client.pop(&args.topic, &args.group, &options)?;
    printing(|out| {
        for message in &messages {
            if args.client.json {
                let json = JsonMessage {
                    record: (&message.record).into(),
                    topic: &message.record.topic,
                    attempt: message.attempt,
                    receipt: message.receipt.to_string(),
                    until_ms: message.until_ms,
                };
                json_line(out, &json)?;
            } else {
                write!(out, "{}\t", message.receipt)?;
                print_record(out, &message.record, false)?;
            }
        }
        Ok(())
    })
}

pub fn ack(args: SettleArgs) -> Outcome {
    settle(&args, "acked", Client::ack_each)
}

pub fn nack(args: NackArgs) -> Outcome {
    settle(&args.settle, "nacked", |client, receipts| {
        match args.delay {
            Some(delay) => client.nack_delayed_each(receipts, delay),
            None if args.dead => client.dead_letter_each(receipts),
            None => client.nack_each(receipts),
        }
    })
}

/// Sends nothing if any word is not a receipt. Otherwise each receipt counts on its own.
fn settle(
    args: &SettleArgs,
    done: &str,
    send: impl FnOnce(&Client, &[QueueReceipt]) -> Result<Vec<Result<(), Error>>, Error>,
) -> Outcome {
    let receipts = args.receipts.iter().map(|text| text.parse());
    let receipts: Vec<QueueReceipt> = receipts.collect::<Result<_, _>>()?;
    let results = send(&args.client.connect()?, &receipts)?;
    printing(|out| {
        for (receipt, result) in receipts.iter().zip(&results) {
            if let Err(error) = result
                && receipts.len() > 1
            {
                note(format_args!("{receipt}: {error}"));
            }
            if args.client.json {
                let line = json!({ "receipt": receipt.to_string(), done: result.is_ok() });
                json_line(out, &line)?;
            }
        }
        Ok(())
    })?;
    match (
        &results[..],
        results.iter().filter(|it| it.is_err()).count(),
    ) {
        (_, 0) => Ok(()),
        ([Err(error)], _) => Err(error.clone().into()),
        (all, refused) => Err(format!("{refused} of {} receipts were refused", all.len()).into()),
    }
}

pub fn extend(args: ExtendArgs) -> Outcome {
    let receipt = args.receipt.parse()?;
    let renewed = args.client.connect()?.extend(receipt, args.invisible)?;
    printing(|out| match args.client.json {
        true => Ok(json_line(out, &json!({ "receipt": renewed.to_string() }))?),
        false => Ok(writeln!(out, "{renewed}")?),
    })
}
