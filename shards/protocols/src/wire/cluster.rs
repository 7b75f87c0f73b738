//! The commands that show and change a cluster.

use millrace_broker::api::{
    ChangeCluster, ClusterReport, Describe, ElectError, ElectLeader, Elected, LaneReport,
    ListMembers, ListNodes, MemberReport, PartitionReport, ReportCluster, Routes,
};
use millrace_state::cluster::{Address, ClusterChange, Listener, NODES_MAX};
use millrace_state::{LaneId, NodeId, Outcome};
use millrace_wire::v2::{Fields, OkWriter, TypedError};
use serde_json::{Value, json};

use super::call::{Call, Handled};
use super::errors::Refusal;
use super::payload::Payload;
use super::routes;
use super::text::rfc_3339;

/// CLUSTER_STATUS lists no more, and counts the rest.
const PARTITIONS_LISTED_MAX: usize = 10_000;

/// A single node refuses the command with `code`.
fn require_cluster(call: &Call, code: &str) -> Result<(), Refusal> {
    match call.session.caller.routes().is_clustered() {
        true => Ok(()),
        false => Err(call.error(code)),
    }
}

pub(super) fn list_nodes(call: &Call) -> Handled {
    call.query(async |call| {
        let routes = call.send(ListNodes).await?;
        Ok(call.line(|line| {
            routes::write_nodes(line, &routes, &call.session.listener);
            line.field("cut_off", routes.is_cut_off());
        }))
    })
}

fn brokers(call: &Call, members: &[MemberReport]) -> Vec<Value> {
    let now_ms = call.session.caller.host().wall_ms();
    let routes = call.session.caller.routes();
    let listener = |it: &Listener| {
        json!({
            "name": it.name,
            "protocol": it.protocol.as_str(),
            "address": it.address.to_string(),
            "tls": it.has_tls,
        })
    };
    let broker = |member: &MemberReport| {
        let (info, is_live) = (&member.info, member.is_live);
        let address = routes.address(info.id, &call.session.listener);
        json!({
            "id": info.id.to_string(),
            "addr": info.peer,
            "client_addr": address.map_or(String::new(), Address::to_string),
            "status": if is_live { "active" } else { "inactive" },
            "last_seen": is_live.then(|| rfc_3339(now_ms)),
            "node": info.id.0,
            "live": is_live,
            "full": member.is_full,
            "standing": member.state.as_str(),
            "kafka_addr": info.kafka.as_ref().map(ToString::to_string),
            "listeners": Vec::from_iter(routes.listeners(info.id).iter().map(listener)),
            "cores": info.cores,
            "protocol": info.protocol,
            "lanes_led": member.lanes_led,
            "lanes_held": member.lanes_held,
        })
    };
    members.iter().map(broker).collect()
}

pub(super) fn list(call: &Call) -> Handled {
    require_cluster(call, "distribution_not_enabled")?;
    call.query(async |call| {
        let members = call.send(ListMembers).await?;
        let brokers = Value::from(brokers(&call, &members));
        Ok(call.line(|line| _ = line.field("brokers", brokers)))
    })
}

pub(super) fn status(call: &Call, fields: Fields<'_, '_>) -> Handled {
    require_cluster(call, "distribution_not_enabled")?;
    let lists_partitions = fields.optional("partitions")?.unwrap_or(true);
    let partitions_max = usize::from(lists_partitions) * PARTITIONS_LISTED_MAX;
    call.query(async move |call| {
        let report = call.send(ReportCluster { partitions_max }).await?;
        let mut payload = Payload::ok(&call);
        payload.line().field("cluster", "");
        let partitions = report
            .partitions
            .iter()
            .map(|it| partition(&report.routes, it));
        payload
            .json_reply(&summary(&call, &report), "partitions", partitions)
            .await
    })
}

fn summary(call: &Call, report: &ClusterReport) -> Value {
    let (routes, members) = (&report.routes, &report.members);
    let partitions_where = |test: &dyn Fn(LaneId) -> bool| -> usize {
        let passed = report.lanes.iter().filter(|it| test(it.lane));
        passed.map(|it| it.partition_count).sum()
    };
    let lane = |it: &LaneReport| {
        json!({
            "lane": it.lane.0,
            "leader": routes.leader_id(it.lane),
            "leader_epoch": routes.term(it.lane),
            "replicas": routes.replicas(it.lane),
            "in_sync": routes.in_sync(it.lane),
            "partitions": it.partition_count,
            "settled": it.is_settled,
        })
    };
    let live = members.iter().filter(|member| member.is_live).count();
    let total = partitions_where(&|_| true);
    json!({
        "raft_leader": routes.leader(LaneId::CATALOG).map_or("", |info| &info.peer),
        "raft_state": if routes.leads(LaneId::CATALOG) { "Leader" } else { "Follower" },
        "broker_count": members.len(),
        "active_brokers": live,
        "inactive_brokers": members.len() - live,
        "partition_count": total,
        "leaderless_partitions": partitions_where(&|lane| routes.leader_id(lane).is_none()),
        "under_replicated_partitions": partitions_where(&|lane| lacks_copies(routes, lane)),
        "brokers": brokers(call, members),
        "partitions": [],
        "partitions_omitted": total - report.partitions.len(),
        "cluster_id": format!("{:032x}", routes.cluster_id()),
        "node": routes.own(),
        "fenced": routes.may_lag(),
        "catalog_leader": routes.leader_id(LaneId::CATALOG),
        "replication_factor": routes.copies(),
        "replication_factor_wanted": report.replication_factor_wanted,
        "removed": report.removed,
        "settled": report.pending.is_empty() && report.risks.is_empty(),
        "pending": report.pending,
        "risks": report.risks,
        "lanes": Vec::from_iter(report.lanes.iter().map(lane)),
    })
}

fn lacks_copies(routes: &Routes, lane: LaneId) -> bool {
    routes.in_sync(lane).len() < routes.copies()
}

fn partition(routes: &Routes, listed: &PartitionReport) -> Value {
    let names = |nodes: Vec<NodeId>| Vec::from_iter(nodes.iter().map(NodeId::to_string));
    let (topic, number, lane) = (&listed.topic.name, listed.number, listed.lane);
    let leader = routes.leader_id(lane);
    json!({
        "key": format!("{topic}-{number}"),
        "topic": topic,
        "partition": number,
        "lane": lane.0,
        "leader": leader.map_or(String::new(), |node| node.to_string()),
        "leader_epoch": routes.term(lane),
        "replicas": names(routes.replicas(lane)),
        "isr": names(routes.in_sync(lane)),
        "committed_hwm": listed.end_offset,
        "leader_available": leader.is_some(),
        "under_replicated": lacks_copies(routes, lane),
    })
}

/// The partition that a request names, and its lane, on which the request acts.
struct NamedPartition {
    topic: String,
    partition: i64,
    lane: LaneId,
}

impl NamedPartition {
    fn parse(call: &Call, fields: Fields<'_, '_>) -> Result<Self, Refusal> {
        let topic = fields.required_text("topic")?;
        let partition = fields.required("partition")?;
        let handle = call.topic::<Describe>(topic)?;
        Ok(Self {
            lane: handle.partition(partition)?.lane,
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

pub(super) fn elect(call: &Call, fields: Fields<'_, '_>) -> Handled {
    require_cluster(call, "distribution_required")?;
    let node = NodeId(fields.required("broker")?);
    let named = NamedPartition::parse(call, fields)?;
    call.barrier(async move |call| {
        let elect = ElectLeader {
            lane: named.lane,
            node,
        };
        let Elected { previous, term } = call.send(elect).await?;
        Ok(call.line(|line| {
            named.write(line);
            line.field("previous_leader", previous)
                .field("leader", node);
            line.field("leader_epoch", term);
            line.field("changed", previous != node);
        }))
    })
}

pub(super) fn reassign(call: &Call, fields: Fields<'_, '_>) -> Handled {
    require_cluster(call, "distribution_required")?;
    let listed = fields
        .required_text("replicas")?
        .split(',')
        .take(NODES_MAX + 1);
    let nodes: Result<Vec<NodeId>, _> = listed.map(|node| node.parse().map(NodeId)).collect();
    let nodes = nodes.map_err(|_| fields.invalid("replicas"))?;
    let named = NamedPartition::parse(call, fields)?;
    call.barrier(async move |call| {
        let replicas = Vec::from_iter(nodes.iter().map(NodeId::to_string)).join(",");
        let lane = named.lane;
        call.send(ChangeCluster(ClusterChange::Reassign { lane, nodes }))
            .await?;
        Ok(call.line(|line| {
            named.write(line);
            line.field("replicas", replicas);
        }))
    })
}

/// CHANGE_CLUSTER. It answers once the plan is committed; the lanes follow afterwards.
pub(super) fn change(call: &Call, fields: Fields<'_, '_>) -> Handled {
    require_cluster(call, "distribution_required")?;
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
    call.barrier(async move |call| {
        call.send(ChangeCluster(change)).await?;
        Ok(call.line(|line| _ = line.field("action", action)))
    })
}

impl From<ElectError> for Refusal {
    fn from(error: ElectError) -> Self {
        match error {
            ElectError::Pending { .. } => TypedError::new("request_timeout")
                .with_outcome(Outcome::Unknown)
                .with_reason(error)
                .into(),
            ElectError::Other(error) => error.into(),
        }
    }
}
