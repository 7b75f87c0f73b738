//! The command line. Each subcommand is a module with an `Args` and a `run`.

mod backup;
mod cluster;
mod config;
mod connect;
mod consume;
mod consume_group;
mod filter;
mod find;
mod group;
mod half;
pub mod help;
mod json_input;
mod ledger;
mod lines;
mod log;
pub mod output;
mod produce;
mod queue;
mod queue_group;
mod recover;
mod security;
mod serve;
mod stream;
mod timer;
mod topic;
mod txn;
mod user;

use std::error::Error;
use std::io::Write;

pub use security::SecurityArgs;

/// How a subcommand ends. An error is printed with its causes, and the exit status is 1.
pub type Outcome = Result<(), Box<dyn Error + Send + Sync>>;

/// A thread-per-core message broker whose acknowledgements mean on disk.
#[derive(Debug, clap::Parser)]
#[command(name = "millrace", version)]
pub struct Cli {
    #[command(subcommand)]
    pub command: Command,
}

#[derive(Debug, clap::Subcommand)]
pub enum Command {
    /// Run the broker
    Serve(serve::Args),
    /// Check or print the broker's configuration
    Config(config::Args),
    /// Create, inspect, change and delete topics
    Topic(topic::Args),
    /// Write each line of standard input as one record
    Produce(produce::Args),
    /// Withdraw delayed records before they are delivered
    Recall(timer::Args),
    /// Print a topic's records, one a line
    Consume(consume::Args),
    /// Lease messages from a topic, as one of a group's workers
    Pop(queue::PopArgs),
    /// Settle leased messages for good
    Ack(queue::SettleArgs),
    /// Give leased messages back, for a retry
    Nack(queue::SettleArgs),
    /// Change when a lease ends, and print its new receipt
    Extend(queue::ExtendArgs),
    /// Print the records that have a key, and where each stands in each group
    Find(find::Args),
    /// Append to and read event streams
    Stream(stream::Args),
    /// Inspect, set up and delete consumer groups and queue groups
    Group(group::Args),
    /// List, inspect and abort transactions; list and settle half messages
    Txn(txn::Args),
    /// Add, list, change and remove users
    User(user::Args),
    /// Show a cluster, change its nodes, or recover it from a minority
    Cluster(cluster::Args),
    /// Watch shards, lanes, rates, latency, lag and disk
    Top(crate::top::Args),
    /// Copy a running broker or cluster, as it is at one moment, to a file
    Backup(backup::BackupArgs),
    /// Make a new store of a backup
    Restore(backup::RestoreArgs),
    /// Check, dump or repair the files of a stopped broker
    Log(log::Args),
    /// Measure a broker, and compare it with the best that the host can do
    Bench(Box<crate::bench::Args>),
    /// Explain what costs latency on this host, and write a configuration for it
    Tune(crate::tune::Args),
    /// Print a shell's completion script
    Completions { shell: clap_complete::Shell },
}

impl Command {
    pub fn run(self) -> Outcome {
        match self {
            Self::Serve(args) => serve::run(args),
            Self::Config(args) => config::run(args),
            Self::Top(args) => crate::top::run(args),
            Self::Backup(args) => backup::backup(args),
            Self::Restore(args) => backup::restore(args),
            Self::Completions { shell } => {
                // The generator panics if it cannot write.
                let mut script = Vec::new();
                clap_complete::generate(shell, &mut help::command(), "millrace", &mut script);
                output::printing(|out| Ok(out.write_all(&script)?))
            }
            Self::Topic(args) => topic::run(args),
            Self::Produce(args) => produce::run(args),
            Self::Recall(args) => timer::run(args),
            Self::Consume(args) => consume::run(args),
            Self::Pop(args) => queue::pop(args),
            Self::Ack(args) => queue::ack(args),
            Self::Nack(args) => queue::nack(args),
            Self::Extend(args) => queue::extend(args),
            Self::Find(args) => find::run(args),
            Self::Stream(args) => stream::run(args),
            Self::Group(args) => group::run(args),
            Self::Txn(args) => txn::run(args),
            Self::User(args) => user::run(args),
            Self::Cluster(args) => cluster::run(args),
            Self::Tune(args) => crate::tune::run(args),
            Self::Log(args) => log::run(args),
            Self::Bench(args) => Ok(crate::bench::run(*args)?),
        }
    }
}

/// An error followed by those of its causes that its own text does not already hold.
pub fn describe(error: &dyn Error) -> String {
    let mut text = error.to_string();
    for cause in std::iter::successors(error.source(), |&cause| cause.source()) {
        let cause = cause.to_string();
        if !text.contains(&cause) {
            text = format!("{text}: {cause}");
        }
    }
    text
}
