//! `millrace cluster`: shows a cluster, and changes its nodes and placement.

use std::collections::BTreeSet;
use std::io::{self, Write};
use std::time::{Duration, Instant};

use millrace_client::blocking::Client;
use millrace_client::{Cluster, ClusterChange};
use serde_json::json;

use super::connect::ClientArgs;
use super::output::{Outcome, Output, ids, json_line, note, printing, table};

const POLL: Duration = Duration::from_millis(100);
const PROGRESS_INTERVAL: Duration = Duration::from_secs(5);

#[derive(Debug, clap::Args)]
pub struct Args {
    #[command(subcommand)]
    action: Action,
    #[command(flatten)]
    client: ClientArgs,
}

#[derive(Debug, clap::Subcommand)]
enum Action {
    /// Print the nodes and the lanes; fails unless any one node can stop now
    Status {
        /// How long to wait for the cluster to be settled
        #[arg(long, value_name = "DURATION", default_value = "0s", value_parser = humantime::parse_duration)]
        wait: Duration,
    },
    /// Put a drained node back to work, or let a removed one join again
    Add(OfNode),
    /// Move all leadership off a node, and every copy that another can take
    Drain(OfNode),
    /// Move everything off a node, live or not, and forget it
    Remove(OfNode),
    /// Spread copies and leaders evenly again
    Rebalance(Wait),
    /// Prepare a stopped node to go on without a majority that is lost for good
    Recover(super::recover::Args),
}

#[derive(Debug, clap::Args)]
struct OfNode {
    /// The node's cluster.node_id
    node: u32,
    #[command(flatten)]
    wait: Wait,
}

#[derive(Debug, clap::Args)]
struct Wait {
    /// How long to wait for the lanes to follow; 0s does not wait
    #[arg(long, value_name = "DURATION", default_value = "10m", value_parser = humantime::parse_duration)]
    wait: Duration,
}

pub fn run(args: Args) -> Outcome {
    let as_json = args.client.json;
    let (change, wait) = match args.action {
        Action::Recover(recover) => return super::recover::run(recover, as_json),
        Action::Status { wait } => return status(&args.client, wait),
        Action::Add(OfNode { node, wait }) => (ClusterChange::Add(node), wait),
        Action::Drain(OfNode { node, wait }) => (ClusterChange::Drain(node), wait),
        Action::Remove(OfNode { node, wait }) => (ClusterChange::Remove(node), wait),
        Action::Rebalance(wait) => (ClusterChange::Rebalance, wait),
    };
    let client = args.client.connect()?;
    let before = client.describe_cluster()?;
    client.change_cluster(change)?;
    let (after, pending) = follow(&client, change, wait.wait)?;
    report(change, (&before, &after), &pending, as_json)?;
    match pending.is_empty() || wait.wait.is_zero() {
        true => Ok(()),
        false => Err(format!(
            "the change is committed and goes on, but has not finished in {}: {}",
            humantime::format_duration(wait.wait),
            summary(&pending),
        )
        .into()),
    }
}

fn status(args: &ClientArgs, wait: Duration) -> Outcome {
    let began = Instant::now();
    // The node that is named may be the one that is restarting.
    let client = loop {
        match args.connect() {
            Err(error) if error.is_retryable() && began.elapsed() < wait => {
                std::thread::sleep(POLL);
            }
            connected => break connected?,
        }
    };
    let cluster = client.wait_until_settled(wait.saturating_sub(began.elapsed()))?;
    printing(|out| match args.json {
        true => Ok(json_line(out, &cluster)?),
        false => Ok(describe(out, &cluster)?),
    })?;
    let reasons = [cluster.risks, cluster.pending].concat();
    match (cluster.settled, reasons.is_empty()) {
        (true, _) => Ok(()),
        (false, true) => Err("the cluster is not settled".into()),
        (false, false) => Err(format!("the cluster is not settled: {}", summary(&reasons)).into()),
    }
}

/// Waits until the change has taken effect, or the time is up. Returns what is still to happen.
fn follow(
    client: &Client,
    change: ClusterChange,
    wait: Duration,
) -> Result<(Cluster, Vec<String>), millrace_client::Error> {
    let (began, mut note_at) = (Instant::now(), Duration::from_secs(1));
    loop {
        let cluster = client.describe_cluster()?;
        let standing = |node| {
            let member = cluster.nodes.iter().find(|member| member.node == node);
            member.map(|member| member.standing.as_str())
        };
        let own = match change {
            ClusterChange::Add(node) if standing(node).is_none() => Some(format!(
                "node {node} has not joined: start it with cluster.join set"
            )),
            ClusterChange::Add(node) if standing(node) != Some("active") => {
                Some(format!("node {node} is not active"))
            }
            ClusterChange::Drain(node) if standing(node) != Some("draining") => {
                Some(format!("node {node} is not draining"))
            }
            ClusterChange::Remove(node) if standing(node).is_some() => {
                Some(format!("node {node} is still a member"))
            }
            _ => None,
        };
        let pending = Vec::from_iter(own.into_iter().chain(cluster.pending.iter().cloned()));
        if pending.is_empty() || began.elapsed() >= wait {
            return Ok((cluster, pending));
        }
        if began.elapsed() >= note_at {
            note(format_args!("waiting: {}", summary(&pending)));
            note_at = began.elapsed() + PROGRESS_INTERVAL;
        }
        std::thread::sleep(POLL);
    }
}

fn summary(pending: &[String]) -> String {
    let shown = pending[..pending.len().min(3)]
        .join("; ")
        .escape_debug()
        .to_string();
    match pending.len().saturating_sub(3) {
        0 => shown,
        more => format!("{shown}; and {more} more"),
    }
}

fn report(
    change: ClusterChange,
    (before, after): (&Cluster, &Cluster),
    pending: &[String],
    as_json: bool,
) -> Outcome {
    let (mut leaders_moved, mut copies_added) = (0, 0);
    for lane in &after.lanes {
        if let Some(old) = before.lanes.iter().find(|old| old.lane == lane.lane) {
            leaders_moved += usize::from(old.leader != lane.leader);
            copies_added += lane
                .replicas
                .iter()
                .filter(|node| !old.replicas.contains(node))
                .count();
        }
    }
    let (action, done, node) = match change {
        ClusterChange::Add(node) => ("add", "added", Some(node)),
        ClusterChange::Drain(node) => ("drain", "drained", Some(node)),
        ClusterChange::Remove(node) => ("remove", "removed", Some(node)),
        _ => ("rebalance", "rebalanced", None),
    };
    if as_json {
        let line = json!({
            "action": action,
            "node": node,
            "settled": after.settled && pending.is_empty(),
            "pending": pending,
            "leaders_moved": leaders_moved,
            "copies_moved": copies_added,
        });
        return printing(|out| Ok(json_line(out, &line)?));
    }
    let subject = node.map_or("the cluster".into(), |node| format!("node {node}"));
    match pending {
        [] => note(format_args!(
            "{done} {subject}: leaders moved {leaders_moved}, copies moved {copies_added}"
        )),
        _ => note(format_args!(
            "began to {action} {subject}; `millrace cluster status` shows how far it is"
        )),
    }
    Ok(())
}

/// The nodes' `[[listeners]]`, if there are any, and where one is missing.
fn describe_listeners(out: &mut Output, cluster: &Cluster) -> io::Result<()> {
    let text = |text: &str| text.escape_debug().to_string();
    let all = cluster.nodes.iter().flat_map(|node| &node.listeners);
    let kinds = BTreeSet::from_iter(all.map(|it| (&it.name, &it.protocol)));
    let mut rows = Vec::new();
    for (name, protocol) in kinds {
        for node in &cluster.nodes {
            let mut own = node.listeners.iter();
            let found = own.find(|it| it.name == *name && it.protocol == *protocol);
            rows.push([
                text(name),
                text(protocol),
                node.node.to_string(),
                found.map_or("missing".into(), |it| text(&it.address)),
                found
                    .map_or("-", |it| if it.tls { "on" } else { "off" })
                    .into(),
            ]);
        }
    }
    if !rows.is_empty() {
        table(
            out,
            ["LISTENER", "PROTOCOL", "NODE", "ADDRESS", "TLS"],
            rows.into_iter(),
        )?;
        writeln!(out)?;
    }
    Ok(())
}

fn describe(out: &mut Output, cluster: &Cluster) -> io::Result<()> {
    let text = |text: &str| text.escape_debug().to_string();
    writeln!(
        out,
        "cluster {}, as node {} sees it: {}\nreplication factor {}, catalog leader {}, \
         partitions without a leader {}, short of copies {}\n",
        text(&cluster.cluster_id),
        cluster.node,
        if cluster.settled {
            "settled"
        } else {
            "not settled"
        },
        match (
            cluster.replication_factor,
            cluster.replication_factor_wanted
        ) {
            (copies, wanted) if copies < wanted => format!("{copies} ({wanted} with more nodes)"),
            (copies, _) => copies.to_string(),
        },
        ids(&cluster.catalog_leader),
        cluster.leaderless_partitions,
        cluster.under_replicated_partitions,
    )?;
    let nodes = cluster.nodes.iter().map(|node| {
        [
            node.node.to_string(),
            match (node.live, node.full) {
                (false, _) => "down".into(),
                (true, false) => "live".into(),
                (true, true) => "full".into(),
            },
            text(&node.standing),
            text(&node.address),
            node.protocol.to_string(),
            node.cores.to_string(),
            node.lanes_led.to_string(),
            node.lanes_held.to_string(),
        ]
    });
    table(
        out,
        [
            "NODE", "STATE", "STANDING", "ADDRESS", "PROTOCOL", "CORES", "LEADS", "HOLDS",
        ],
        nodes,
    )?;
    writeln!(out)?;
    describe_listeners(out, cluster)?;
    let lanes = cluster.lanes.iter().map(|lane| {
        [
            lane.lane.to_string(),
            ids(&lane.leader),
            lane.leader_epoch.to_string(),
            ids(&lane.replicas),
            ids(&lane.in_sync),
            lane.partitions.to_string(),
        ]
    });
    table(
        out,
        [
            "LANE",
            "LEADER",
            "EPOCH",
            "REPLICAS",
            "IN SYNC",
            "PARTITIONS",
        ],
        lanes,
    )?;
    if !cluster.pending.is_empty() || !cluster.risks.is_empty() {
        writeln!(out)?;
    }
    (cluster.risks.iter()).try_for_each(|risk| writeln!(out, "risk: {}", text(risk)))?;
    (cluster.pending.iter()).try_for_each(|pending| writeln!(out, "pending: {}", text(pending)))
}
