//! `millrace cluster recover`: says what going on without a lost majority costs, and with `--force`
//! prepares a stopped survivor for it.

use std::io::{self, Write};

use millrace_shards::{LaneRecovery, Recovery};
use serde_json::{Value, json};

use super::config::ConfigArgs;
use super::output::{Outcome, Output, ids, json_line, printing, table};

const WARNING: &str = "Writes and commits that only the lost nodes had are gone, even if they were \
    acknowledged, and their offsets will be used again.";

#[derive(Debug, clap::Args)]
pub struct Args {
    #[command(flatten)]
    config: ConfigArgs,
    /// Every node that goes on, this one among them; default: this one alone
    #[arg(long, value_name = "NODES", value_delimiter = ',')]
    survivors: Vec<u32>,
    /// Write the other nodes off for good. Without it, only say what that would cost
    #[arg(long)]
    force: bool,
}

pub fn run(args: Args, as_json: bool) -> Outcome {
    let config = args.config.load()?;
    let recovery = millrace::recover(&config, &args.survivors, args.force)?;
    printing(|out| match as_json {
        true => Ok(json_line(out, &to_json(&recovery, args.force))?),
        false => Ok(describe(out, &recovery, args.force)?),
    })
}

fn to_json(recovery: &Recovery, is_forced: bool) -> Value {
    let mut partitions = Vec::new();
    for kept in &recovery.lanes {
        partitions.extend(kept.partitions.iter().map(|(topic, partition, end)| {
            json!({
                "topic": topic,
                "partition": partition,
                "lane": kept.lane,
                "end": end,
                "survivors": kept.survivors,
            })
        }));
    }
    json!({
        "forced": is_forced,
        "survivors": recovery.survivors,
        "written_off": recovery.lost,
        "partitions": partitions,
        "lost_lanes": Vec::from_iter(lost_lanes(recovery).map(|kept| kept.lane)),
        "lost_group_slots": lost_lanes(recovery).map(|kept| kept.group_slots).sum::<usize>(),
        "warning": WARNING,
    })
}

fn lost_lanes(recovery: &Recovery) -> impl Iterator<Item = &LaneRecovery> {
    recovery
        .lanes
        .iter()
        .filter(|kept| kept.survivors.is_empty())
}

fn describe(out: &mut Output, recovery: &Recovery, is_forced: bool) -> io::Result<()> {
    let survivors = ids(recovery.survivors.iter().map(|node| &node.0));
    let lost = ids(recovery.lost.iter().map(|node| &node.0));
    writeln!(out, "survivors: {survivors}\nwritten off: {lost}\n")?;
    let rows = recovery.lanes.iter().flat_map(|kept| {
        kept.partitions.iter().map(|(topic, partition, end)| {
            [
                topic.clone(),
                partition.to_string(),
                kept.lane.to_string(),
                end.map_or("-".into(), |end| end.to_string()),
                match kept.survivors.is_empty() {
                    true => "none: it starts again empty".into(),
                    false => ids(kept.survivors.iter().map(|node| &node.0)),
                },
            ]
        })
    });
    let mut rows = Vec::from_iter(rows);
    rows.sort_by_key(|[topic, partition, ..]| (topic.clone(), partition.len(), partition.clone()));
    table(
        out,
        ["TOPIC", "PARTITION", "LANE", "END HERE", "SURVIVING COPIES"],
        rows.into_iter(),
    )?;
    writeln!(out, "\n{WARNING}")?;
    let slots: usize = recovery.lanes.iter().map(|kept| kept.group_slots).sum();
    for kept in lost_lanes(recovery) {
        writeln!(
            out,
            "Lane {} has no surviving copy. Its records are gone, and so are the commits of the \
             groups that it coordinated: about {} in every {slots}.",
            kept.lane, kept.group_slots,
        )?;
    }
    let next = match is_forced {
        true => {
            "This node is prepared. Run the same command on every other survivor, and only then \
             start them. A node that was written off can join again once its store is emptied."
        }
        false => "This was a preview. If those nodes are lost for good, run it again with --force.",
    };
    writeln!(out, "{next}")
}
