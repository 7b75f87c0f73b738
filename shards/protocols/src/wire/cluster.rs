//! The commands that show and change a cluster.

use std::collections::BTreeMap;
use std::time::Duration;

use futures_lite::future::yield_now;
use millrace_broker::api::Routing;
use millrace_broker::routing::Routes;
use millrace_state::cluster::{ClusterChange, Member, NODES_MAX};
use millrace_state::{Error, LaneId, NodeId, Outcome, Placement};
use millrace_wire::v2::{Command, Fields, OkWriter, TypedError};
use serde_json::{Value, json};

use super::errors::Refusal;
use super::group_admin::rfc_3339;
use super::{Call, ready, routes};
use crate::connection::Step;

/// CLUSTER_STATUS lists no more, and counts the rest.
const PARTITIONS_LISTED_MAX: usize = 10_000;
const PARTITIONS_PER_SLICE: usize = 128;
const ELECTION_PATIENCE: Duration = Duration::from_secs(5);
const ELECTION_POLL: Duration = Duration::from_millis(5);

/// Serves a command that a single node refuses.
pub(super) fn serve(call: &Call, fields: Fields<'_, '_>) -> Result<Step, Refusal> {
    let refused = |code| Err(TypedError::new(code).with("command", call.command).into());
    match (call.command, call.session.shard.context.is_clustered()) {
        (Command::LIST_CLUSTER, true) => Ok(list(call)),
        (Command::CLUSTER_STATUS, true) => status(call, fields),
        (Command::ELECT_LEADER, true) => elect(call, fields),
        (Command::REASSIGN_PARTITION, true) => reassign(call, fields),
        (_, true) => change(call, fields),
        (Command::LIST_CLUSTER | Command::CLUSTER_STATUS, _) => refused("distribution_not_enabled"),
        _ => refused("distribution_required"),
    }
}

/// LIST_NODES. It waits for nothing, so that clients can also tell by it that the node is alive.
pub(super) fn list_nodes(call: &Call) -> Step {
    let shard = &call.session.shard;
    Step::Query(ready(call.line(|line| {
        let routes = shard.routes();
        routes::write_nodes(line, &routes);
        line.field("cut_off", routes.is_cut_off());
    })))
}

fn brokers(call: &Call, routes: &Routes) -> Vec<Value> {
    let (cluster, now_ms) = (
        routes.catalog.cluster(),
        call.session.caller.host().wall_ms(),
    );
    let broker = |(&node, Member { info, standing }): (&NodeId, &Member)| {
        let (info, is_live) = (routes.info(node).unwrap_or(info), routes.is_live(node));
        let lanes = || routes.catalog.lanes();
        json!({
            "id": node.to_string(),
            "addr": info.peer,
            "client_addr": info.wire.to_string(),
            "status": if is_live { "active" } else { "inactive" },
            "last_seen": is_live.then(|| rfc_3339(now_ms)),
            "node": node.0,
            "live": is_live,
            "full": routes.cluster_status.is_full(node),
            "standing": standing.as_str(),
            "kafka_addr": info.kafka.as_ref().map(ToString::to_string),
            "cores": info.cores,
            "protocol": info.protocol,
            "lanes_led": lanes().filter(|lane| routes.cluster_status.leader(*lane) == Some(node)).count(),
            "lanes_held": lanes().filter(|lane| routes.replicas(*lane).contains(&node)).count(),
        })
    };
    cluster.nodes.iter().map(broker).collect()
}

fn list(call: &Call) -> Step {
    Step::Query(call.run(async |call| {
        call.session.shard.current_catalog().await?;
        let brokers = Value::from(brokers(&call, &call.session.shard.routes()));
        Ok(call.line(|line| _ = line.field("brokers", brokers)))
    }))
}

/// A fenced node answers too, with what it knows: that is when operators ask.
fn status(call: &Call, fields: Fields<'_, '_>) -> Result<Step, Refusal> {
    let lists_partitions = fields.optional("partitions")?.unwrap_or(true);
    let listed_max = usize::from(lists_partitions) * PARTITIONS_LISTED_MAX;
    Ok(Step::Query(call.run(async move |call| {
        let routes = call.session.shard.routes();
        let (catalog, cluster_status) = (&routes.catalog, &routes.cluster_status);
        let mut loads: BTreeMap<LaneId, usize> = catalog.lanes().map(|lane| (lane, 0)).collect();
        for place in catalog.topics().flat_map(|topic| &topic.partitions) {
            *loads.entry(place.lane).or_default() += 1;
        }
        let partitions_where = |test: &dyn Fn(LaneId) -> bool| -> usize {
            let passed = loads.iter().filter(|(lane, _)| test(**lane));
            passed.map(|(_, count)| count).sum()
        };
        let lane = |(&lane, partitions): (&LaneId, &usize)| {
            json!({
                "lane": lane.0,
                "leader": cluster_status.leader(lane),
                "leader_epoch": cluster_status.term(lane),
                "replicas": routes.replicas(lane),
                "in_sync": routes.in_sync(lane),
                "partitions": partitions,
                "settled": millrace_broker::services::catalog::health::unsettled(&routes, lane).is_none() && millrace_broker::services::catalog::health::can_spare_a_copy(&routes, lane),
            })
        };
        let (members, pending, risks) = (&catalog.cluster().nodes, millrace_broker::services::catalog::health::pending(&routes, ), millrace_broker::services::catalog::health::risks(&routes, ));
        let live = members.keys().filter(|node| routes.is_live(**node)).count();
        let (leader, total) = (cluster_status.leader(LaneId::CATALOG), partitions_where(&|_| true));
        let summary = json!({
            "raft_leader": routes.leader(LaneId::CATALOG).map_or("", |info| &info.peer),
            "raft_state": if leader == Some(routes.own) { "Leader" } else { "Follower" },
            "broker_count": members.len(),
            "active_brokers": live,
            "inactive_brokers": members.len() - live,
            "partition_count": total,
            "leaderless_partitions": partitions_where(&|lane| cluster_status.leader(lane).is_none()),
            "under_replicated_partitions": partitions_where(&|lane| lacks_copies(&routes, lane)),
            "brokers": brokers(&call, &routes),
            "partitions_omitted": total.saturating_sub(listed_max),
            "cluster_id": format!("{:032x}", catalog.cluster().id),
            "node": routes.own,
            "fenced": catalog.may_lag,
            "catalog_leader": leader,
            "replication_factor": catalog.cluster().copies(),
            "replication_factor_wanted": catalog.cluster().replication_factor,
            "removed": catalog.cluster().removed,
            "settled": pending.is_empty() && risks.is_empty(),
            "pending": pending,
            "risks": risks,
            "lanes": Vec::from_iter(loads.iter().map(lane)),
        });
        // The list is written as text in slices, and takes the place of the closing brace.
        let mut text = summary.to_string();
        text.pop();
        let partitions = partitions(&call, &routes, listed_max).await.join(",");
        Ok(call.line(|line| {
            line.field(
                "cluster",
                format_args!("{text},\"partitions\":[{partitions}]}}"),
            );
        }))
    })))
}

fn lacks_copies(routes: &Routes, lane: LaneId) -> bool {
    routes.in_sync(lane).len() < routes.catalog.cluster().copies()
}

/// The JSON of each of the first `count` partitions.
async fn partitions(call: &Call, routes: &Routes, count: usize) -> Vec<String> {
    let all = routes.catalog.topics().flat_map(|topic| {
        let numbered = topic.partitions.iter().enumerate();
        numbered.map(|(number, place)| (&topic.name, number, *place))
    });
    let listed: Vec<_> = all.take(count).collect();
    let is_led = |place: &Placement| routes.cluster_status.leader(place.lane).is_some();
    let led: Vec<Placement> = listed.iter().map(|it| it.2).filter(is_led).collect();
    let mut extents =
        millrace_broker::services::records::extents(&call.session.shard, &led, Routing::Forward)
            .await
            .into_iter();
    let names = |nodes: Vec<NodeId>| Vec::from_iter(nodes.iter().map(NodeId::to_string));
    let mut described = Vec::new();
    for (topic, number, place) in listed {
        let (lane, leader) = (place.lane, routes.cluster_status.leader(place.lane));
        let extent = leader.and_then(|_| extents.next()?.ok());
        let partition = json!({
            "key": format!("{topic}-{number}"),
            "topic": topic,
            "partition": number,
            "lane": lane.0,
            "leader": leader.map_or(String::new(), |node| node.to_string()),
            "leader_epoch": routes.cluster_status.term(lane),
            "replicas": names(routes.replicas(lane)),
            "isr": names(routes.in_sync(lane)),
            "committed_hwm": extent.map(|extent| extent.end),
            "leader_available": leader.is_some(),
            "under_replicated": lacks_copies(routes, lane),
        });
        described.push(partition.to_string());
        if described.len() % PARTITIONS_PER_SLICE == 0 {
            yield_now().await;
        }
    }
    described
}

/// The partition that a request names, and its lane, on which the request acts.
struct Subject {
    topic: String,
    partition: i64,
    lane: LaneId,
}

impl Subject {
    fn parse(call: &Call, fields: Fields<'_, '_>) -> Result<Self, Refusal> {
        let (topic, partition) = (
            fields.required_text("topic")?,
            fields.required("partition")?,
        );
        let catalog = call.session.shard.catalog();
        Ok(Self {
            lane: catalog.topic(topic)?.partition(partition)?.lane,
            topic: topic.to_owned(),
            partition,
        })
    }

    fn write(&self, line: &mut OkWriter<'_>) {
        line.field("topic", &self.topic)
            .field("partition", self.partition);
        line.field("scope", "lane").field("lane", self.lane);
    }
}

async fn make(call: &Call, change: ClusterChange) -> Result<(), Error> {
    let session = &call.session;
    millrace_broker::services::catalog::change_cluster(&session.shard, session.principal(), change)
        .await
}

fn elect(call: &Call, fields: Fields<'_, '_>) -> Result<Step, Refusal> {
    let node = NodeId(fields.required("broker")?);
    let subject = Subject::parse(call, fields)?;
    Ok(Step::Barrier(call.run(async move |call| {
        let (shard, lane) = (&call.session.shard, subject.lane);
        let previous = shard
            .cluster_status()
            .leader(lane)
            .ok_or(Error::not_leader(lane))?;
        if !shard.routes().in_sync(lane).contains(&node) {
            let reason = format!("node {node} has no copy of lane {lane} that is in sync");
            return Err(Error::ClusterRejected { reason }.into());
        }
        make(&call, ClusterChange::Elect { lane, node }).await?;
        let deadline = shard.host.now() + ELECTION_PATIENCE;
        while shard.cluster_status().leader(lane) != Some(node) {
            if shard.host.now() >= deadline || call.session.is_hung_up() {
                let error = TypedError::new("request_timeout").with_outcome(Outcome::Unknown);
                let reason = format!("node {node} will lead lane {lane} once it can");
                return Err(error.with_reason(reason).into());
            }
            shard.host.sleep(ELECTION_POLL).await;
        }
        Ok(call.line(|line| {
            subject.write(line);
            line.field("previous_leader", previous)
                .field("leader", node);
            line.field("leader_epoch", shard.cluster_status().term(lane));
            line.field("changed", previous != node);
        }))
    })))
}

fn reassign(call: &Call, fields: Fields<'_, '_>) -> Result<Step, Refusal> {
    let named = fields
        .required_text("replicas")?
        .split(',')
        .take(NODES_MAX + 1);
    let nodes: Result<Vec<NodeId>, _> = named.map(|node| node.parse().map(NodeId)).collect();
    let nodes = nodes.map_err(|_| fields.invalid("replicas"))?;
    let subject = Subject::parse(call, fields)?;
    Ok(Step::Barrier(call.run(async move |call| {
        let replicas = Vec::from_iter(nodes.iter().map(NodeId::to_string)).join(",");
        let lane = subject.lane;
        make(&call, ClusterChange::Reassign { lane, nodes }).await?;
        Ok(call.line(|line| {
            subject.write(line);
            line.field("replicas", replicas);
        }))
    })))
}

/// CHANGE_CLUSTER. It answers once the plan is committed; the lanes follow afterwards.
fn change(call: &Call, fields: Fields<'_, '_>) -> Result<Step, Refusal> {
    let node = || fields.required("node").map(NodeId);
    let action = fields.required_text("action")?.to_owned();
    let change = match action.as_str() {
        "add" => ClusterChange::Add(node()?),
        "drain" => ClusterChange::Drain(node()?),
        "remove" => ClusterChange::Remove(node()?),
        "rebalance" => ClusterChange::Rebalance,
        _ => {
            let reason = "the actions are add, drain, remove and rebalance";
            return Err(fields.invalid("action").with_reason(reason).into());
        }
    };
    Ok(Step::Barrier(call.run(async move |call| {
        make(&call, change).await?;
        Ok(call.line(|line| _ = line.field("action", action)))
    })))
}
