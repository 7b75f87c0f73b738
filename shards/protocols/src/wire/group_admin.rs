//! The commands that list, inspect, reset and delete groups, of every protocol.

use std::collections::BTreeMap;
use std::sync::Arc;

use millrace_broker::api::{
    DeleteGroup, DescribeGroup, GetGroupStatus, GroupAdminError, GroupDetails, GroupStatus,
    ListGroups, MemberView, Position, ResetGroup, ResetTo, SetGroupFilter,
};
use millrace_model::Offset;
use millrace_runtime::pace;
use millrace_state::filter::Filter;
use millrace_state::kafka_groups::Phase;
use millrace_state::{Error, GroupProtocol};
use millrace_wire::v2::Fields;
use millrace_wire::v2::extension::{
    GroupDescription, MemberDescription, PositionDescription, ResetTarget,
};
use serde_json::json;

use super::call::{Call, Handled};
use super::errors::Refusal;
use super::fields::{filter, group_name};
use super::groups::refusal;
use super::payload::{Outline, Payload};
use super::text::{escape, rfc_3339};
use crate::connection::Reply;

pub(super) fn list(call: &Call, fields: Fields<'_, '_>) -> Handled {
    let as_json = fields.optional("json")?.unwrap_or(false);
    call.query(async move |call| {
        let names = call.send(ListGroups).await?;
        if as_json {
            return Payload::new(&call)
                .json_reply(&json!({ "groups": [] }), "groups", names.into_iter())
                .await;
        }
        let mut payload = Payload::ok(&call);
        payload.line().field("count", names.len());
        payload
            .list("groups", names.into_iter().map(|name| escape(&name)))
            .await;
        payload.reply().await
    })
}

/// GROUP_STATUS. Times are known only for Wire v2 groups.
pub(super) fn status(call: &Call, fields: Fields<'_, '_>) -> Handled {
    let group = group_name(fields)?;
    call.query(async move |call| {
        let found = call.send(GetGroupStatus { group: &group });
        let GroupStatus {
            view,
            partition_count,
        } = (found.await).map_err(|error| refusal(&call, &group, None, error))?;
        let rebalanced_ms = view.as_ref().and_then(|view| view.rebalanced_ms);
        let (generation, topics, members) = view.map_or_else(Default::default, |view| {
            (view.generation, view.topics, view.members)
        });
        let mut outline = Outline::new(&json!({
            "status": "OK",
            "group_name": group,
            "topic_name": topics.join(","),
            "state": if members.is_empty() { "Dead" } else { "Stable" },
            "generation": generation,
            "member_count": members.len(),
            "partition_count": partition_count,
            "members": [],
            "last_rebalance": rebalanced_ms.map(rfc_3339),
        }));
        let mut payload = Payload::new(&call);
        payload.open_list(&mut outline, "members");
        for (index, member) in members.into_iter().enumerate() {
            payload.push(if index > 0 { "," } else { "" });
            write_member(&mut payload, member).await;
        }
        payload.close(outline).await;
        payload.reply().await
    })
}

async fn write_member(payload: &mut Payload<'_>, member: MemberView) {
    let mut outline = Outline::new(&json!({
        "member_id": member.id,
        "last_heartbeat": member.heartbeat_ms.map(rfc_3339),
        "assignments": [],
        "topic_assignments": [],
    }));
    let numbers = member.assignment.iter().map(|(_, number)| number);
    payload
        .fill_list(&mut outline, "assignments", numbers)
        .await;
    let pairs = (member.assignment.into_iter()).map(|(topic, number)| format!("{topic}:P{number}"));
    payload
        .fill_list(&mut outline, "topic_assignments", pairs)
        .await;
    payload.close(outline).await;
}

pub(super) fn describe(call: &Call, fields: Fields<'_, '_>) -> Handled {
    let group = group_name(fields)?;
    let waits_for_stable = fields.optional("stable")?.unwrap_or(false);
    call.query(async move |call| {
        let found = call.send(DescribeGroup {
            group: &group,
            waits_for_stable,
        });
        let details = (found.await).map_err(|error| admin_refusal(&call, &group, error))?;
        described(&call, group, details).await
    })
}

fn admin_refusal(call: &Call, group: &str, error: GroupAdminError) -> Refusal {
    let typed = |error: Error| Refusal::from(error).typed(call.command);
    match error {
        GroupAdminError::OffsetOutOfRange { partition, error } => {
            typed(error).with("partition", partition).into()
        }
        // A redirect would send the client away from the coordinator.
        GroupAdminError::Queues(error) => typed(error).into(),
        GroupAdminError::Other(error) => refusal(call, group, None, error),
    }
}

async fn described(call: &Call, name: String, details: GroupDetails) -> Result<Reply, Refusal> {
    let GroupDetails {
        view,
        positions,
        queues,
        clients,
    } = details;
    let members = view.as_ref().map_or(&[][..], |view| &view.members);
    let mut owners = BTreeMap::new();
    for member in members {
        for (topic, number) in &member.assignment {
            owners.insert((&**topic, *number), &member.id);
            pace().await;
        }
    }
    let position = |position: Position| PositionDescription {
        topic: position.topic.name.clone(),
        partition: position.number,
        committed: position.committed.map(u64::from),
        earliest: position.extent.map(|extent| extent.start.0),
        end: position.extent.map(|extent| extent.end.0),
        lag: position.lag(),
        member: (owners.get(&(&*position.topic.name, position.number))).map(|&id| id.clone()),
    };
    let member = |member: &MemberView| MemberDescription {
        id: member.id.clone(),
        partitions: member.assignment.len() as u32,
    };
    let client = |id: &Arc<str>| MemberDescription {
        id: id.to_string(),
        partitions: 0,
    };
    let protocol = match &view {
        _ if members.is_empty() && !clients.is_empty() => Some(GroupProtocol::RocketMq.to_string()),
        view => view.as_ref().map(|view| view.protocol.to_string()),
    };
    let state = match view.as_ref().map(|view| view.phase) {
        _ if members.is_empty() && clients.is_empty() => "empty",
        Some(Phase::Joining | Phase::Assigning) => "rebalancing",
        _ => "stable",
    };
    let filter = view.as_ref().and_then(|view| view.filter.as_ref());
    let description = GroupDescription {
        name,
        protocol,
        state: state.into(),
        generation: view.as_ref().map_or(0, |view| view.generation),
        lag: positions.iter().map(Position::lag).sum(),
        members: (members.iter().map(member))
            .chain(clients.iter().map(client))
            .collect(),
        partitions: Vec::new(),
        tags: filter.and_then(Filter::tags).map(str::to_owned),
        sql: filter.and_then(Filter::sql).map(str::to_owned),
        queues,
    };
    Payload::new(call)
        .json_reply(
            &description,
            "partitions",
            positions.into_iter().map(position),
        )
        .await
}

pub(super) fn reset(call: &Call, fields: Fields<'_, '_>) -> Handled {
    let (group, name) = (group_name(fields)?, fields.required_text("topic")?);
    let to = match fields.required("to")? {
        ResetTarget::Earliest => ResetTo::Earliest,
        ResetTarget::Latest => ResetTo::Latest,
        ResetTarget::Offset(offset) => ResetTo::Offset(Offset(offset)),
    };
    let topic = call.topic(name)?;
    let partition = fields.optional("partition")?;
    call.barrier(async move |call| {
        let reset = call.send(ResetGroup {
            group: &group,
            topic: &topic,
            partition,
            to,
        });
        let details = (reset.await).map_err(|error| admin_refusal(&call, &group, error))?;
        described(&call, group, details).await
    })
}

pub(super) fn set_filter(call: &Call, fields: Fields<'_, '_>) -> Handled {
    let group = group_name(fields)?;
    let filter = filter(fields)?.unwrap_or_default();
    call.barrier(async move |call| {
        let set = call.send(SetGroupFilter {
            group: &group,
            filter,
        });
        let details = (set.await).map_err(|error| refusal(&call, &group, None, error))?;
        described(&call, group, details).await
    })
}

pub(super) fn delete(call: &Call, fields: Fields<'_, '_>) -> Handled {
    let group = group_name(fields)?;
    call.barrier(async move |call| {
        let deleted = call.send(DeleteGroup { group: &group });
        (deleted.await).map_err(|error| admin_refusal(&call, &group, error))?;
        Ok(call.line(|line| _ = line.field("group", escape(&group)).field("deleted", true)))
    })
}
