//! The half messages of `millrace txn`: preparing, checking, listing and settling them.

use std::io::Write;
use std::time::{Duration, UNIX_EPOCH};

use millrace_client::blocking::Client;
use millrace_client::{Half, HalfConfig, HalfHandle, Record};
use serde_json::json;

use super::connect::parse_pair;
use super::output::{JsonRecord, Outcome, Output, json_line, printable, table};

#[derive(Debug, clap::Subcommand)]
pub enum HalfCommand {
    /// Store a half message, which is hidden until it is committed, and print its handle
    Prepare(Prepare),
    /// Print the half messages that await a decision
    Halves {
        /// Only those of this producer group
        #[arg(long)]
        group: Option<String>,
        /// Only those that the broker has given up asking about
        #[arg(long)]
        parked: bool,
    },
    /// Take a producer group's due checks, and print the handle of each
    Checks {
        #[arg(long)]
        group: String,
        /// How long to wait for one
        #[arg(long, value_name = "DURATION", default_value = "0s", value_parser = humantime::parse_duration)]
        wait: Duration,
    },
    /// Deliver half messages
    Commit {
        #[arg(value_name = "HANDLE", required = true)]
        handles: Vec<HalfHandle>,
    },
    /// Drop half messages
    Rollback {
        #[arg(value_name = "HANDLE", required = true)]
        handles: Vec<HalfHandle>,
    },
}

#[derive(Debug, clap::Args)]
pub struct Prepare {
    topic: String,
    value: String,
    /// The producers that answer its checks
    #[arg(long)]
    group: String,
    #[arg(long)]
    key: Option<String>,
    #[arg(long = "header", value_name = "NAME=VALUE", value_parser = parse_pair)]
    headers: Vec<(String, String)>,
    /// How long it may stay undecided before the first check
    #[arg(long, value_name = "DURATION", default_value = "6s", value_parser = humantime::parse_duration)]
    first_check: Duration,
    /// The time between checks
    #[arg(long, value_name = "DURATION", default_value = "30s", value_parser = humantime::parse_duration)]
    check_interval: Duration,
}

impl HalfCommand {
    pub fn run(&self, client: &Client, as_json: bool, out: &mut Output) -> Outcome {
        match self {
            Self::Prepare(prepare) => {
                let handle = prepare.send(client)?.to_string();
                match as_json {
                    true => json_line(out, &json!({ "handle": handle }))?,
                    false => writeln!(out, "{handle}")?,
                }
            }
            Self::Halves { group, parked } => {
                let mut halves = client.list_halves(group.as_deref(), *parked)?;
                halves.sort_by_key(|half| half.prepared_at);
                match as_json {
                    true => halves.iter().try_for_each(|half| json_line(out, half))?,
                    false => {
                        let titles = ["HANDLE", "GROUP", "PREPARED", "CHECKS", "STATE"];
                        table(out, titles, halves.iter().map(row))?;
                    }
                }
            }
            Self::Checks { group, wait } => {
                for check in client.poll_checks(group, *wait)? {
                    let (handle, checks) = (check.handle.to_string(), check.checks);
                    let mut record = json!(JsonRecord::from(&check.record));
                    (record["offset"], record["checks"]) = (json!(null), json!(checks));
                    record["handle"] = json!(handle);
                    match as_json {
                        true => json_line(out, &record)?,
                        false => writeln!(out, "{handle}")?,
                    }
                }
            }
            Self::Commit { handles } | Self::Rollback { handles } => {
                for handle in handles {
                    let (state, offset) = match self {
                        Self::Commit { .. } => ("committed", Some(client.commit_half(handle)?)),
                        _ => ("rolled_back", client.roll_back_half(handle).map(|()| None)?),
                    };
                    let handle = handle.to_string();
                    match as_json {
                        true => json_line(
                            out,
                            &json!({ "handle": handle, "state": state, "offset": offset }),
                        )?,
                        false => writeln!(out, "{state}")?,
                    }
                }
            }
        }
        Ok(())
    }
}

impl Prepare {
    fn send(&self, client: &Client) -> Result<HalfHandle, millrace_client::Error> {
        let mut record = Record::new(&self.value);
        if let Some(key) = &self.key {
            record = record.key(key);
        }
        for (name, value) in &self.headers {
            record = record.header(name, value);
        }
        let mut config = HalfConfig::new(&self.group);
        (config.first_check, config.check_interval) = (self.first_check, self.check_interval);
        client.prepare_half(&self.topic, record, &config)
    }
}

fn row(half: &Half) -> [String; 5] {
    // The format ends with the year 9999.
    let prepared = Duration::from_millis(half.prepared_at.clamp(0, 253_402_300_799_999) as u64);
    [
        half.handle.clone(),
        printable(&half.group),
        humantime::format_rfc3339_seconds(UNIX_EPOCH + prepared).to_string(),
        half.checks.to_string(),
        if half.parked { "parked" } else { "pending" }.to_owned(),
    ]
}
