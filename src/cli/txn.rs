//! `millrace txn`: the transactions of both protocols, and what they hold back.

use std::io::{self, Write};

use millrace_client::TransactionDescription;

use super::connect::ClientArgs;
use super::output::{Outcome, Output, json_line, note, printable, printing, table};

#[derive(Debug, clap::Args)]
pub struct Args {
    #[command(subcommand)]
    action: TxnCommand,
    #[command(flatten)]
    client: ClientArgs,
}

#[derive(Debug, clap::Subcommand)]
enum TxnCommand {
    /// Print the transactions that are open or ending
    List {
        /// Print every transactional id, with its latest transaction
        #[arg(long, conflicts_with = "topic")]
        all: bool,
        /// Print those that hold this topic's readers back, and at which offsets
        #[arg(long)]
        topic: Option<String>,
    },
    /// Print a transaction's state, partitions and groups
    Describe { id: String },
    /// Abort an open transaction, which frees its partitions
    Abort { id: String },
    #[command(flatten)]
    Half(super::half::HalfCommand),
}

pub fn run(args: Args) -> Outcome {
    let (client, as_json) = (args.client.connect()?, args.client.json);
    printing(|out| {
        let found = match &args.action {
            TxnCommand::Half(command) => return command.run(&client, as_json, out),
            TxnCommand::List { all, topic: None } => client.list_transactions(*all)?,
            TxnCommand::List {
                topic: Some(topic), ..
            } => client.transactions_on(topic)?,
            TxnCommand::Describe { id } => vec![client.describe_transaction(id)?],
            TxnCommand::Abort { id } => vec![client.abort_transaction(id)?],
        };
        match &args.action {
            _ if as_json => found.iter().try_for_each(|one| json_line(out, one))?,
            TxnCommand::List { topic: None, .. } => list(out, &found)?,
            TxnCommand::List { .. } => holds(out, &found)?,
            TxnCommand::Half(_) => {}
            TxnCommand::Describe { .. } => describe(out, &found[0])?,
            TxnCommand::Abort { id } => note(format_args!("aborted transaction {}", printable(id))),
        }
        Ok(())
    })
}

fn seconds(milliseconds: Option<i64>) -> String {
    milliseconds.map_or("-".into(), |ms| format!("{:.1}s", ms as f64 / 1000.0))
}

fn state(transaction: &TransactionDescription) -> String {
    match &transaction.aborted_by {
        Some(cause) => format!("{} ({cause})", transaction.state),
        None => transaction.state.clone(),
    }
}

fn list(out: &mut Output, transactions: &[TransactionDescription]) -> io::Result<()> {
    let rows = transactions.iter().map(|one| {
        [
            printable(&one.id),
            state(one),
            one.producer_id.to_string(),
            one.epoch.to_string(),
            seconds(one.age_ms),
            seconds(Some(one.timeout_ms)),
        ]
    });
    let titles = ["ID", "STATE", "PRODUCER", "EPOCH", "AGE", "TIMEOUT"];
    table(out, titles, rows)
}

/// Within a partition, the first row is the one that readers are waiting for.
fn holds(out: &mut Output, transactions: &[TransactionDescription]) -> io::Result<()> {
    let mut holds: Vec<_> = (transactions.iter())
        .flat_map(|one| one.partitions.iter().map(move |at| (at, one)))
        .collect();
    holds.sort_by_key(|(at, _)| (&at.topic, at.partition, at.first_offset.unwrap_or(u64::MAX)));
    let rows = holds.into_iter().map(|(at, one)| {
        [
            at.topic.clone(),
            at.partition.to_string(),
            at.first_offset.map_or("-".into(), |it| it.to_string()),
            printable(&one.id),
            state(one),
            seconds(one.age_ms),
        ]
    });
    let titles = ["TOPIC", "PARTITION", "HOLDS FROM", "ID", "STATE", "AGE"];
    table(out, titles, rows)
}

fn describe(out: &mut Output, one: &TransactionDescription) -> io::Result<()> {
    writeln!(
        out,
        "transaction {}: {}, producer {}, epoch {}, timeout {}, records {}, offsets {}",
        printable(&one.id),
        state(one),
        one.producer_id,
        one.epoch,
        seconds(Some(one.timeout_ms)),
        one.records,
        one.offsets,
    )?;
    for group in &one.groups {
        writeln!(out, "holds offsets of group {}", printable(group))?;
    }
    if one.partitions.is_empty() {
        return Ok(());
    }
    writeln!(out)?;
    holds(out, std::slice::from_ref(one))
}
