//! `millrace group`: the consumer groups of both protocols, and their lag.

use std::collections::BTreeSet;
use std::io::{self, Write};

use millrace_client::{Group, Start};
use serde_json::json;

use super::connect::ClientArgs;
use super::consume::parse_start;
use super::filter::FilterArgs;
use super::output::{Outcome, Output, json_line, note, printable, printing, table};
use super::queue_group;

#[derive(Debug, clap::Args)]
pub struct Args {
    #[command(subcommand)]
    action: Action,
    #[command(flatten)]
    client: ClientArgs,
}

#[derive(Debug, clap::Subcommand)]
enum Action {
    /// Print the names of all groups
    List,
    /// Print a group's members, commits, lag and queues
    Describe { name: String },
    /// Move the commits of a group that has no members, or the place of a queue group
    Reset {
        name: String,
        /// Only this topic; default: each that the group reads
        #[arg(long)]
        topic: Option<String>,
        /// Only this partition of the topic
        #[arg(long, value_name = "N", requires = "topic")]
        partition: Option<u32>,
        /// earliest, latest or an offset
        #[arg(long, value_name = "POSITION", value_parser = parse_start)]
        to: Start,
    },
    /// Replace the filter of a consumer group that has no members; with no option, remove it
    Filter {
        name: String,
        #[command(flatten)]
        filter: FilterArgs,
    },
    /// Set a queue group's attempts, back-off, dead-letter topic, caps or filter
    Configure(Box<queue_group::ConfigureArgs>),
    /// Give a queue group its dead letters again
    Redrive(queue_group::RedriveArgs),
    /// Remove a group that has no members, with its commits and queues
    Delete { name: String },
}

pub fn run(args: Args) -> Outcome {
    let (client, as_json) = (args.client.connect()?, args.client.json);
    let show = |out: &mut Output, group: Group| match as_json {
        true => json_line(out, &group),
        false => describe(out, &group),
    };
    printing(|out| {
        match &args.action {
            Action::List => {
                for name in client.list_groups()? {
                    match as_json {
                        true => json_line(out, &json!({ "name": name }))?,
                        false => writeln!(out, "{}", printable(&name))?,
                    }
                }
            }
            Action::Describe { name } => show(out, client.describe_group(name)?)?,
            Action::Reset {
                name,
                topic,
                partition,
                to,
            } => {
                let mut topics = BTreeSet::from_iter(topic.clone());
                if topics.is_empty() {
                    let group = client.describe_group(name)?;
                    topics.extend(
                        group
                            .partitions
                            .into_iter()
                            .map(|partition| partition.topic),
                    );
                    topics.extend(group.queues.into_iter().map(|queue| queue.topic));
                }
                let mut group = None;
                for topic in topics {
                    group = Some(client.reset_group(name, &topic, *partition, *to)?);
                }
                show(out, group.ok_or("the group reads no topic: give --topic")?)?;
            }
            Action::Filter { name, filter } => {
                show(out, client.set_group_filter(name, &filter.filter())?)?;
            }
            Action::Configure(args) => queue_group::configure(out, &client, args, as_json)?,
            Action::Redrive(args) => queue_group::redrive(out, &client, args, as_json)?,
            Action::Delete { name } => {
                client.delete_group(name)?;
                match as_json {
                    true => json_line(out, &json!({ "name": name, "deleted": true }))?,
                    false => note(format_args!("deleted group {}", printable(name))),
                }
            }
        }
        Ok(())
    })
}

fn describe(out: &mut Output, group: &Group) -> io::Result<()> {
    if !group.queues.is_empty() {
        queue_group::describe(out, &group.name, &group.queues)?;
        if group.protocol.is_none() && group.partitions.is_empty() {
            return Ok(());
        }
        writeln!(out)?;
    }
    let number = |value: Option<u64>| value.map_or("-".into(), |value| value.to_string());
    write!(
        out,
        "group {}: {}, protocol {}, generation {}, members {}, lag {}",
        printable(&group.name),
        group.state,
        group.protocol.as_deref().unwrap_or("-"),
        group.generation,
        group.members.len(),
        number(group.lag),
    )?;
    queue_group::describe_filter(out, &group.tags, &group.sql)?;
    writeln!(out, "\n")?;
    let rows = group.partitions.iter().map(|at| {
        [
            at.topic.clone(),
            at.partition.to_string(),
            number(at.committed),
            number(at.earliest),
            number(at.end),
            number(at.lag),
            printable(at.member.as_deref().unwrap_or("-")),
        ]
    });
    let titles = [
        "TOPIC",
        "PARTITION",
        "COMMITTED",
        "EARLIEST",
        "END",
        "LAG",
        "MEMBER",
    ];
    table(out, titles, rows)
}
