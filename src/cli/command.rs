//! The subcommands, and the examples under the help of each.

use std::io::Write;

use clap::CommandFactory;

use super::output::{self, Outcome};
use super::{
    acl, backup, bench, cluster, config, consume, consume_group, find, group, log, produce, queue,
    quota, serve, stream, timer, top, topic, tune, txn, user,
};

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
    /// Give leased messages back, for a retry or as dead letters
    Nack(queue::NackArgs),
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
    /// Say who may do what to which topics, groups and transactional ids
    Acl(acl::Args),
    /// Set, remove and list the quotas of users and client ids
    Quota(quota::Args),
    /// Show a cluster, change its nodes, or recover it from a minority
    Cluster(cluster::Args),
    /// Watch shards, lanes, rates, latency, lag and disk
    Top(top::Args),
    /// Copy a running broker or cluster, as it is at one moment, to a file
    Backup(backup::BackupArgs),
    /// Make a new store of a backup
    Restore(backup::RestoreArgs),
    /// Check, dump or repair the files of a stopped broker
    Log(log::Args),
    /// Measure a broker, and compare it with the best that the host can do
    Bench(Box<bench::Args>),
    /// Explain what costs latency on this host, and write a configuration for it
    Tune(tune::Args),
    /// Print a shell's completion script
    Completions { shell: clap_complete::Shell },
}

impl Command {
    pub fn run(self) -> Outcome {
        match self {
            Self::Serve(args) => serve::run(args),
            Self::Config(args) => config::run(args),
            Self::Top(args) => top::run(args),
            Self::Backup(args) => backup::backup(args),
            Self::Restore(args) => backup::restore(args),
            Self::Completions { shell } => {
                // The generator panics if it cannot write.
                let mut script = Vec::new();
                clap_complete::generate(shell, &mut command(), "millrace", &mut script);
                output::printing(|out| Ok(out.write_all(&script)?))
            }
            Self::Topic(args) => topic::run(args),
            Self::Produce(args) => produce::run(args),
            Self::Recall(args) => timer::run(args),
            Self::Consume(args) => match &args.group {
                Some(group) => consume_group::run(&args, group),
                None => consume::run(args),
            },
            Self::Pop(args) => queue::pop(args),
            Self::Ack(args) => queue::ack(args),
            Self::Nack(args) => queue::nack(args),
            Self::Extend(args) => queue::extend(args),
            Self::Find(args) => find::run(args),
            Self::Stream(args) => stream::run(args),
            Self::Group(args) => group::run(args),
            Self::Txn(args) => txn::run(args),
            Self::User(args) => user::run(args),
            Self::Acl(args) => acl::run(args),
            Self::Quota(args) => quota::run(args),
            Self::Cluster(args) => cluster::run(args),
            Self::Tune(args) => tune::run(args),
            Self::Log(args) => log::run(args),
            Self::Bench(args) => Ok(bench::run(*args)?),
        }
    }
}

const EXAMPLES: &str = include_str!("examples.txt");

/// The command line, with each example under the help of the command that it shows.
pub fn command() -> clap::Command {
    let first_steps = "First steps:\n  millrace serve\n  millrace topic create orders\n  \
        echo paid | millrace produce orders\n  millrace consume orders\n\n\
        `millrace COMMAND --help` has examples of each.";
    Cli::command()
        .after_help(first_steps)
        .mut_subcommands(|command| {
            let own = EXAMPLES
                .lines()
                .filter(|line| words(line).nth(1) == Some(command.get_name()));
            let text = String::from_iter(own.map(|line| format!("\n  {line}")));
            command.after_help(format!("Examples:{text}"))
        })
}

/// Of the last `millrace` in a pipeline, up to any redirection.
fn words(example: &str) -> impl Iterator<Item = &str> {
    let command = &example[example.rfind("millrace ").unwrap_or(0)..];
    command
        .split(' ')
        .take_while(|word| !["|", "<", ">"].contains(word))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_command_has_an_example_and_every_example_parses() {
        for command in command().get_subcommands() {
            let help = command.get_after_help().unwrap().to_string();
            assert!(help.contains("millrace"), "{}", command.get_name());
        }
        for example in EXAMPLES.lines() {
            // Receipts and handles are checked as they are parsed, and these stand in for them.
            let error = command().try_get_matches_from(words(example)).err();
            let is_placeholder = |error: &clap::Error| {
                ["'RECEIPT'", "'HANDLE'"]
                    .iter()
                    .any(|word| error.to_string().contains(word))
            };
            assert!(
                error.as_ref().is_none_or(is_placeholder),
                "{example}: {error:?}"
            );
        }
    }
}
