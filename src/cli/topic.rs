//! `millrace topic`: creating, inspecting, changing and deleting topics.

use std::io::{self, Write};

use bytesize::ByteSize;
use millrace_client::{Partition, Topic, TopicOptions};
use serde_json::json;

use super::connect::{ClientArgs, parse_pair};
use super::output::{Outcome, Output, ids, json_line, note, printing, table};

#[derive(Debug, clap::Args)]
pub struct Args {
    #[command(subcommand)]
    action: Action,
    #[command(flatten)]
    client: ClientArgs,
}

#[derive(Debug, clap::Subcommand)]
enum Action {
    /// Create a topic
    Create(Change),
    /// Print the names of all topics
    List,
    /// Print a topic's settings and partitions
    Describe { name: String },
    /// Change a topic's settings, or add partitions
    Alter(Change),
    /// Remove all of a topic's records; offsets start again at 0
    Truncate { name: String },
    /// Remove a topic and its records
    Delete { name: String },
}

#[derive(Debug, clap::Args)]
struct Change {
    name: String,
    /// The number of partitions, which can only grow
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    partitions: Option<u32>,
    /// A setting; the value `default` resets it
    #[arg(long = "set", value_name = "KEY=VALUE", value_parser = parse_pair)]
    settings: Vec<(String, String)>,
}

impl Change {
    fn options(&self) -> TopicOptions {
        let options = self
            .partitions
            .into_iter()
            .fold(TopicOptions::new(), TopicOptions::partitions);
        self.settings
            .iter()
            .fold(options, |options, (name, value)| options.set(name, value))
    }
}

pub fn run(args: Args) -> Outcome {
    if let Action::Alter(change) = &args.action
        && change.partitions.is_none()
        && change.settings.is_empty()
    {
        return Err("nothing to alter: give --partitions or --set".into());
    }
    let (client, as_json) = (args.client.connect()?, args.client.json);
    printing(|out| {
        let mut report = |verb: &str, name: &str, topic: Option<Topic>| match (as_json, topic) {
            (true, Some(topic)) => json_line(out, &topic),
            (true, None) => json_line(out, &json!({ "name": name, verb: true })),
            (false, _) => {
                note(format_args!("{verb} topic {name}"));
                Ok(())
            }
        };
        match &args.action {
            Action::Create(change) => {
                let topic = client.create_topic(&change.name, change.options())?;
                report("created", &change.name, Some(topic))?;
            }
            Action::Alter(change) => {
                let topic = client.alter_topic(&change.name, change.options())?;
                report("altered", &change.name, Some(topic))?;
            }
            Action::Truncate { name } => {
                client.truncate_topic(name)?;
                report("truncated", name, None)?;
            }
            Action::Delete { name } => {
                client.delete_topic(name)?;
                report("deleted", name, None)?;
            }
            Action::Describe { name } if as_json => json_line(out, &client.describe_topic(name)?)?,
            Action::Describe { name } => describe(out, &client.describe_topic(name)?)?,
            Action::List => {
                for name in client.list_topics()? {
                    match as_json {
                        true => json_line(out, &json!({ "name": name }))?,
                        false => writeln!(out, "{name}")?,
                    }
                }
            }
        }
        Ok(())
    })
}

fn describe(out: &mut Output, topic: &Topic) -> io::Result<()> {
    let Topic {
        name,
        id,
        revision,
        lifecycle_epoch,
        ..
    } = topic;
    writeln!(
        out,
        "topic {name}: id {id}, revision {revision}, lifecycle epoch {lifecycle_epoch}\n"
    )?;
    let settings = topic.settings.iter().map(|setting| {
        let source = if setting.is_default {
            "default"
        } else {
            "topic"
        };
        [&setting.name, &setting.value, source].map(|cell| cell.escape_debug().to_string())
    });
    table(out, ["SETTING", "VALUE", "SOURCE"], settings)?;
    writeln!(out)?;
    let in_cluster = |p: &Partition| p.core.is_none() || p.replicas.len() > 1;
    if topic.partitions.iter().any(in_cluster) {
        let partitions = topic.partitions.iter().map(|p| {
            [
                p.partition.to_string(),
                p.lane.to_string(),
                ids(&p.leader),
                ids(&p.replicas),
                ids(&p.in_sync),
                p.earliest.to_string(),
                p.end.to_string(),
                ByteSize(p.bytes).to_string(),
            ]
        });
        let titles = [
            "PARTITION",
            "LANE",
            "LEADER",
            "REPLICAS",
            "IN SYNC",
            "EARLIEST",
            "END",
            "SIZE",
        ];
        return table(out, titles, partitions);
    }
    let partitions = topic.partitions.iter().map(|p| {
        [
            p.partition.to_string(),
            p.lane.to_string(),
            ids(&p.core),
            p.earliest.to_string(),
            p.end.to_string(),
            ByteSize(p.bytes).to_string(),
        ]
    });
    table(
        out,
        ["PARTITION", "LANE", "CORE", "EARLIEST", "END", "SIZE"],
        partitions,
    )
}
