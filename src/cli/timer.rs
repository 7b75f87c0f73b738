//! `millrace recall`, and the options with which `millrace produce` delays its records.

use std::io::Write;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use millrace_client::{Record, TimerHandle};
use serde_json::json;

use super::connect::ClientArgs;
use super::output::{Outcome, json_line, printing};

#[derive(Debug, clap::Args)]
#[group(multiple = false)]
pub struct DelayArgs {
    /// Deliver each record this long after the broker takes it, and print its handle
    #[arg(long, value_name = "DURATION", value_parser = humantime::parse_duration)]
    delay: Option<Duration>,
    /// Deliver each record at this time: 2027-01-01T09:00:00Z, or milliseconds since 1970
    #[arg(long, value_name = "TIME", value_parser = parse_time)]
    deliver_at: Option<SystemTime>,
    /// Deliver each record after one of RocketMQ's delay levels: 1 (1s) to 18 (2h)
    #[arg(long, value_name = "N")]
    delay_level: Option<u32>,
}

impl DelayArgs {
    pub fn is_given(&self) -> bool {
        self.delay.is_some() || self.deliver_at.is_some() || self.delay_level.is_some()
    }

    pub fn apply<'a>(&self, record: Record<'a>) -> Record<'a> {
        match (self.delay, self.deliver_at, self.delay_level) {
            (Some(delay), ..) => record.delay(delay),
            (_, Some(time), _) => record.deliver_at(time),
            (.., Some(level)) => record.delay_level(level),
            _ => record,
        }
    }
}

fn parse_time(text: &str) -> Result<SystemTime, &'static str> {
    let of_number = |ms| UNIX_EPOCH.checked_add(Duration::from_millis(ms));
    (text.parse().ok().and_then(of_number))
        .or_else(|| humantime::parse_rfc3339(text).ok())
        .ok_or("expected a UTC time such as 2027-01-01T09:00:00Z, or milliseconds since 1970")
}

#[derive(Debug, clap::Args)]
pub struct Args {
    /// As a delayed `produce` printed it
    #[arg(value_name = "HANDLE", required = true)]
    handles: Vec<String>,
    #[command(flatten)]
    client: ClientArgs,
}

pub fn run(args: Args) -> Outcome {
    let parse = |text: &String| {
        (text.parse::<TimerHandle>()).map_err(|error| format!("invalid_handle {text:?}: {error}"))
    };
    let handles = Result::<Vec<_>, _>::from_iter(args.handles.iter().map(parse))?;
    let (client, mut lost) = (args.client.connect()?, 0);
    printing(|out| {
        for handle in &handles {
            let has_won = client.recall(handle)?;
            lost += usize::from(!has_won);
            match (args.client.json, has_won) {
                (true, _) => json_line(
                    out,
                    &json!({ "handle": handle.to_string(), "recalled": has_won }),
                )?,
                (false, true) => writeln!(out, "recalled")?,
                (false, false) => writeln!(out, "too late")?,
            }
        }
        Ok(())
    })?;
    match lost {
        0 => Ok(()),
        _ => Err(format!("{lost} of {} had been delivered already", handles.len()).into()),
    }
}
