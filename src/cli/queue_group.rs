//! The parts of `millrace group` that are about queue groups.

use std::io::{self, Write};
use std::time::Duration;

use millrace_client::blocking::Client;
use millrace_client::{Filter, QueueDescription, QueueOptions};
use millrace_state::queues::parse_backoff;
use serde_json::json;

use super::filter::FilterArgs;
use super::output::{Outcome, Output, json_line, note, printable, table};

#[derive(Debug, clap::Args)]
pub struct ConfigureArgs {
    name: String,
    /// The topic that it reads as a queue
    #[arg(long)]
    topic: String,
    /// How many deliveries a message gets before it is dead; at first 17
    #[arg(long, value_name = "N")]
    attempts: Option<u32>,
    /// The pause after each failed delivery, the last repeating: none, ladder, or such as 1s,10s,5m
    #[arg(long, value_name = "PAUSES")]
    backoff: Option<String>,
    /// Where dead letters go; at first TOPIC.NAME.dlq
    #[arg(long, value_name = "TOPIC")]
    dead_letter_topic: Option<String>,
    /// The most messages that are leased or wait for a retry, in each partition
    #[arg(long, value_name = "N")]
    max_leases: Option<u32>,
    /// The most POPs that wait, on each shard
    #[arg(long, value_name = "N")]
    max_waiters: Option<u32>,
    #[command(flatten)]
    filter: FilterArgs,
}

#[derive(Debug, clap::Args)]
pub struct RedriveArgs {
    name: String,
    /// Only this topic; default: each that the group reads as a queue
    #[arg(long)]
    topic: Option<String>,
}

pub fn configure(
    out: &mut Output,
    client: &Client,
    args: &ConfigureArgs,
    as_json: bool,
) -> Outcome {
    let pauses_ms = args.backoff.as_deref().map(parse_backoff).transpose();
    let pauses_ms = pauses_ms.map_err(|reason| format!("--backoff: {reason}"))?;
    let mut options = QueueOptions::default();
    options.attempts = args.attempts;
    options.backoff = pauses_ms.map(|all| all.into_iter().map(duration).collect());
    options.dead_letter_topic = args.dead_letter_topic.clone();
    (options.max_leases, options.max_waiters) = (args.max_leases, args.max_waiters);
    options.filter = Some(args.filter.filter()).filter(|given| *given != Filter::default());
    let queue = client.configure_queue(&args.topic, &args.name, &options)?;
    match as_json {
        true => Ok(json_line(out, &queue)?),
        false => Ok(describe(out, &args.name, &[queue])?),
    }
}

pub fn redrive(out: &mut Output, client: &Client, args: &RedriveArgs, as_json: bool) -> Outcome {
    let count = client.redrive(&args.name, args.topic.as_deref())?;
    match as_json {
        true => json_line(out, &json!({ "name": args.name, "redriven": count }))?,
        false => note(format_args!("redrove {count} dead letters")),
    }
    Ok(())
}

fn duration(ms: impl Into<u64>) -> Duration {
    Duration::from_millis(ms.into())
}

/// Continues a line with a filter's parts.
pub fn describe_filter(
    out: &mut Output,
    tags: &Option<String>,
    sql: &Option<String>,
) -> io::Result<()> {
    for (word, text) in [("tags", tags), ("where", sql)] {
        if let Some(text) = text {
            write!(out, ", {word} {}", printable(text))?;
        }
    }
    Ok(())
}

pub fn describe(out: &mut Output, name: &str, queues: &[QueueDescription]) -> io::Result<()> {
    let show = |ms: u64| humantime::format_duration(duration(ms)).to_string();
    for queue in queues {
        let pauses = Vec::from_iter(queue.backoff_ms.iter().map(|&ms| show(ms.into())));
        write!(
            out,
            "queue group {} on {}: attempts {}, back-off {}, dead letters to {}",
            printable(name),
            queue.topic,
            queue.attempts,
            if pauses.is_empty() {
                "none".into()
            } else {
                pauses.join(",")
            },
            queue.dead_letter_topic,
        )?;
        if queue.ordered == Some(true) {
            write!(out, ", ordered")?;
        }
        describe_filter(out, &queue.tags, &queue.sql)?;
        writeln!(out)?;
    }
    writeln!(out)?;
    let rows = queues.iter().map(|QueueDescription { topic, counts, .. }| {
        [
            topic.clone(),
            counts.ready.to_string(),
            counts.leased.to_string(),
            counts.retrying.to_string(),
            counts.held_back.to_string(),
            counts.acked.to_string(),
            counts.dead.to_string(),
            counts.skipped.to_string(),
            counts.expired.to_string(),
            show(counts.oldest_age_ms / 1000 * 1000),
        ]
    });
    let titles = [
        "TOPIC", "READY", "LEASED", "RETRYING", "HELD", "ACKED", "DEAD", "SKIPPED", "EXPIRED",
        "OLDEST",
    ];
    table(out, titles, rows)
}
