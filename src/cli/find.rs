//! `millrace find`: the records that have a key, and where each stands in each group.

use std::io::{self, Write};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use millrace_client::{FindOptions, Match};
use serde_json::json;

use super::connect::ClientArgs;
use super::output::{JsonRecord, Outcome, Output, json_line, note, printable, printing};

const PAGE_RECORDS: u64 = 256;

#[derive(Debug, clap::Args)]
pub struct Args {
    topic: String,
    /// The whole key
    #[arg(long)]
    key: String,
    /// Only this partition
    #[arg(long, value_name = "N")]
    partition: Option<u32>,
    /// The earliest timestamp: 2026-01-31T12:00:00Z, milliseconds since 1970, or an age such as 2h
    #[arg(long, value_name = "TIME", value_parser = parse_time)]
    since: Option<i64>,
    /// The latest timestamp, in the same forms
    #[arg(long, value_name = "TIME", value_parser = parse_time)]
    until: Option<i64>,
    /// Stop after this many matches
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u64).range(1..))]
    count: Option<u64>,
    /// Go on from where a search with --count stopped
    #[arg(long)]
    cursor: Option<String>,
    #[command(flatten)]
    client: ClientArgs,
}

pub(super) fn parse_time(text: &str) -> Result<i64, &'static str> {
    if let Ok(time_ms) = text.parse() {
        return Ok(time_ms);
    }
    let by_age = || SystemTime::now().checked_sub(humantime::parse_duration(text).ok()?);
    let time = humantime::parse_rfc3339_weak(text).ok().or_else(by_age);
    let time = time.ok_or("expected a UTC time, milliseconds since 1970, or an age such as 2h")?;
    Ok(time
        .duration_since(UNIX_EPOCH)
        .unwrap_or_default()
        .as_millis() as i64)
}

fn show_time(time_ms: i64) -> String {
    const YEAR_10000_MS: i64 = 253_402_300_800_000;
    if !(0..YEAR_10000_MS).contains(&time_ms) {
        return time_ms.to_string();
    }
    let time = UNIX_EPOCH + Duration::from_millis(time_ms as u64);
    humantime::format_rfc3339_millis(time).to_string()
}

pub fn run(args: Args) -> Outcome {
    let client = args.client.connect()?;
    let mut options = FindOptions::default();
    (options.from_ms, options.to_ms) = (args.since, args.until);
    (options.partition, options.cursor) = (args.partition, args.cursor);
    let (wanted, mut count) = (args.count.unwrap_or(u64::MAX), 0);
    printing(|out| {
        loop {
            options.records_max = Some((wanted - count).min(PAGE_RECORDS) as u32);
            let page = client.find(&args.topic, args.key.as_bytes(), &options)?;
            for found in &page.matches {
                print_match(out, found, args.client.json)?;
                count += 1;
            }
            out.flush()?;

            if page.omits_groups {
                note("some groups may be missing: there are over 100, or a lane has no leader");
            }
            options.cursor = page.cursor;
            match &options.cursor {
                Some(_) if count < wanted => continue,
                Some(cursor) => note(format_args!("there may be more: add --cursor {cursor}")),
                None if count == 0 => note("no record has that key"),
                None => {}
            }
            return Ok(());
        }
    })
}

fn print_match(out: &mut Output, found: &Match, as_json: bool) -> io::Result<()> {
    let Match {
        record,
        groups,
        held,
        ..
    } = found;
    if as_json {
        let mut json = json!(JsonRecord::from(record));
        json["offset"] = json!(held.is_none().then_some(record.offset));
        (json["groups"], json["held"]) = (json!(groups), json!(held));
        return json_line(out, &json);
    }
    let value = String::from_utf8_lossy(record.value.as_deref().unwrap_or_default());
    write!(out, "partition {}", record.partition)?;
    if held.is_none() {
        write!(out, " offset {}", record.offset)?;
    }
    writeln!(
        out,
        " at {}: {}",
        show_time(record.timestamp),
        printable(&value)
    )?;
    if let Some(held) = held {
        let due = held
            .due_ms
            .map(|due_ms| format!(" for {}", show_time(due_ms)));
        writeln!(
            out,
            "  {}{}: {}",
            held.state,
            due.unwrap_or_default(),
            held.handle
        )?;
    }
    for standing in groups {
        write!(out, "  {}: {}", printable(&standing.group), standing.state)?;
        if let Some(worker) = &standing.worker {
            write!(out, " to {}", printable(worker))?;
        }
        if let Some(until_ms) = standing.until_ms {
            write!(out, " until {}", show_time(until_ms))?;
        }
        if let Some(attempt) = standing.attempt {
            write!(out, ", attempt {attempt}")?;
        }
        writeln!(out)?;
    }
    Ok(())
}
