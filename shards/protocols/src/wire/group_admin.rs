//! The commands that list, inspect, reset and delete groups, of every protocol.

use std::collections::BTreeMap;
use std::time::{Duration, SystemTime};

use millrace_broker::api::Routing;
use millrace_broker::services::groups::{GroupView, MemberView, Position};
use millrace_state::filter::Filter;
use millrace_state::offsets::Commit;
use millrace_state::{Error, GroupError, Placement};
use millrace_wire::v2::Fields;
use millrace_wire::v2::extension::{
    GroupDescription, MemberDescription, PositionDescription, QueueDescription, ResetTarget,
};
use serde_json::json;

use super::Call;
use super::errors::Refusal;
use super::groups::{escape, group_name, refusal};
use crate::connection::{Reply, Step};

pub(super) fn list(call: &Call, fields: Fields<'_, '_>) -> Result<Step, Refusal> {
    let as_json = fields.optional("json")?.unwrap_or(false);
    Ok(Step::Query(call.run(async move |call| {
        let mut names = call.session.shard.list_groups().await?;
        let catalog = call.session.shard.catalog();
        names.extend(catalog.queue_groups().iter().map(|it| it.name.clone()));
        if as_json {
            return Ok(call.json(&json!({ "groups": names })));
        }
        let names: Vec<String> = names.iter().map(|name| escape(name)).collect();
        Ok(call.line(|line| {
            line.field("count", names.len());
            line.field("groups", names.join(","));
        }))
    })))
}

/// GROUP_STATUS. Times are known only for Wire v2 groups.
pub(super) fn status(call: &Call, fields: Fields<'_, '_>) -> Result<Step, Refusal> {
    let group = group_name(fields)?;
    Ok(Step::Query(call.run(async move |call| {
        let found = call.session.shard.on_group(&group, |lane, group| {
            let view = lane.known_group(group)?;
            Ok((view, lane.group_times_ms(group)))
        });
        let (view, times) = (found.await).map_err(|error| refusal(&call, &group, None, error))?;
        let (rebalanced_ms, heard_ms) = times.unzip();
        let heard_ms = heard_ms.unwrap_or_default();
        let (generation, topics, members) = view.map_or_else(Default::default, |view| {
            (view.generation, view.topics, view.members)
        });
        let member = |(place, member): (usize, &MemberView)| {
            let (numbers, pairs): (Vec<u32>, Vec<String>) = (member.assignment.iter())
                .map(|(topic, number)| (*number, format!("{topic}:P{number}")))
                .unzip();
            json!({
                "member_id": member.id,
                "last_heartbeat": heard_ms.get(place).copied().map(rfc_3339),
                "assignments": numbers,
                "topic_assignments": pairs,
            })
        };
        let catalog = call.session.shard.catalog();
        let existing = topics.iter().flat_map(|name| catalog.topic(name));
        Ok(call.json(&json!({
            "status": "OK",
            "group_name": group,
            "topic_name": topics.join(","),
            "state": if members.is_empty() { "Dead" } else { "Stable" },
            "generation": generation,
            "member_count": members.len(),
            "partition_count": existing.map(|topic| topic.partitions.len()).sum::<usize>(),
            "members": members.iter().enumerate().map(member).collect::<Vec<_>>(),
            "last_rebalance": rebalanced_ms.map(rfc_3339),
        })))
    })))
}

pub(super) fn rfc_3339(time_ms: i64) -> String {
    // The format ends with the year 9999.
    let since_epoch = Duration::from_millis(time_ms.clamp(0, 253_402_300_799_999) as u64);
    humantime::format_rfc3339_millis(SystemTime::UNIX_EPOCH + since_epoch).to_string()
}

pub(super) fn describe(call: &Call, fields: Fields<'_, '_>) -> Result<Step, Refusal> {
    let group = group_name(fields)?;
    let waits = fields.optional("stable")?.unwrap_or(false);
    Ok(Step::Query(call.run(async move |call| {
        if waits {
            (call.session.shard.wait_for_stable_offsets(&group, None)).await?;
        }
        description(call, group).await
    })))
}

async fn description(call: Call, name: String) -> Result<Reply, Refusal> {
    let found = call.session.shard.describe_group(&name).await;
    let found = match found {
        Err(Error::Group(GroupError::NotFound)) => None,
        found => Some(found.map_err(|error| refusal(&call, &name, None, error))?),
    };
    // A redirect would send the client away from the coordinator.
    let queues = call.session.services().queues.admin.describe(&name).await;
    let queues = queues.map_err(|error| Refusal::from(error).typed(call.command))?;
    if found.is_none() && queues.is_empty() {
        return Err(refusal(&call, &name, None, GroupError::NotFound.into()));
    }
    Ok(described(&call, name, found.unwrap_or_default(), queues))
}

/// The reply to a change that has been made. A refusal would have the client make it again, so
/// what cannot be described now is left out.
async fn description_after_change(call: Call, name: String) -> Result<Reply, Refusal> {
    let shard = &call.session.shard;
    let found = shard.describe_group(&name).await.unwrap_or_default();
    let queues = call
        .session
        .services()
        .queues
        .admin
        .describe(&name)
        .await
        .unwrap_or_default();
    Ok(described(&call, name, found, queues))
}

fn described(
    call: &Call,
    name: String,
    (view, positions): (Option<GroupView>, Vec<Position>),
    queues: Vec<QueueDescription>,
) -> Reply {
    let members = view.as_ref().map_or(&[][..], |view| &view.members);
    let mut owners = BTreeMap::new();
    for member in members {
        for (topic, number) in &member.assignment {
            owners.insert((topic.as_str(), *number), &member.id);
        }
    }
    let position = |position: &Position| PositionDescription {
        topic: position.topic.name.clone(),
        partition: position.number,
        committed: position.committed,
        earliest: position.extent.map(|extent| extent.start),
        end: position.extent.map(|extent| extent.end),
        lag: position.lag(),
        member: (owners.get(&(&*position.topic.name, position.number))).map(|&id| id.clone()),
    };
    let member = |member: &MemberView| MemberDescription {
        id: member.id.clone(),
        partitions: member.assignment.len() as u32,
    };
    let state = match &view {
        _ if members.is_empty() => "empty",
        Some(GroupView {
            rebalancing: true, ..
        }) => "rebalancing",
        _ => "stable",
    };
    let filter = view.as_ref().and_then(|view| view.filter.as_ref());
    let description = GroupDescription {
        name,
        protocol: view.as_ref().map(|view| view.protocol.to_string()),
        state: state.into(),
        generation: view.as_ref().map_or(0, |view| view.generation),
        lag: positions.iter().map(Position::lag).sum(),
        members: members.iter().map(member).collect(),
        partitions: positions.iter().map(position).collect(),
        tags: filter.and_then(Filter::tags).map(str::to_owned),
        sql: filter.and_then(Filter::sql).map(str::to_owned),
        queues,
    };
    call.ok(|out| description.encode(out))
}

pub(super) fn reset(call: &Call, fields: Fields<'_, '_>) -> Result<Step, Refusal> {
    let (group, shard) = (group_name(fields)?, &call.session.shard);
    let name = fields.required_text("topic")?;
    let target: ResetTarget = fields.required("to")?;
    let topic = shard.catalog().topic(name)?.clone();
    let numbers = match fields.optional("partition")? {
        Some(number) => vec![number],
        None => (0..topic.partitions.len() as i64).collect(),
    };
    let places = numbers.iter().map(|&number| topic.partition(number));
    let places: Vec<Placement> = places.collect::<Result<_, _>>()?;
    Ok(Step::Barrier(call.run(async move |call| {
        let shard = &call.session.shard;
        let reset = async {
            let queue_group = call
                .session
                .services()
                .queues
                .admin
                .find_resettable(topic.id, &group)
                .await?;
            let mut commits = Vec::new();
            for (number, extent) in numbers.into_iter().zip(
                millrace_broker::services::records::extents(&shard, &places, Routing::Forward)
                    .await,
            ) {
                let extent = extent?;
                let offset = match target {
                    ResetTarget::Earliest => extent.start,
                    ResetTarget::Latest => extent.end,
                    ResetTarget::Offset(offset) => offset,
                };
                if !(extent.start..=extent.end).contains(&offset) {
                    return Ok(Some((number, extent.out_of_range(offset))));
                }
                commits.push(Commit::new(&topic, number, offset)?);
            }
            let offsets = Vec::from_iter(commits.iter().map(|commit| commit.offset));
            let (id, name) = (topic.id, topic.name.clone());
            let stored = shard.on_group(&group, move |lane, group| {
                // A queue group's reset makes no consumer group, and spares one on other topics.
                if queue_group.is_some() && !lane.consumes(group, id, &name) {
                    return Ok(());
                }
                lane.check_idle(group)?;
                lane.commit_offsets(group, commits)
            });
            stored.await?;
            if let Some(id) = queue_group {
                call.session
                    .services()
                    .queues
                    .admin
                    .reset(id, places.iter().copied().zip(offsets))
                    .await?;
            }
            Ok(None::<(i64, Error)>)
        };
        if let Some((number, error)) = (reset.await).map_err(|e| refusal(&call, &group, None, e))? {
            let typed = Refusal::from(error).typed(call.command);
            return Err(typed.with("partition", number).into());
        }
        tracing::info!(?group, topic = topic.name, to = %target, "a group's offsets were reset");
        description_after_change(call, group).await
    })))
}

pub(super) fn set_filter(call: &Call, fields: Fields<'_, '_>) -> Result<Step, Refusal> {
    let group = group_name(fields)?;
    let filter = Filter::parse(fields.text("tags")?, fields.text("where")?)?;
    Ok(Step::Barrier(call.run(async move |call| {
        let set = call.session.shard.set_group_filter(&group, filter.clone());
        (set.await).map_err(|error| refusal(&call, &group, None, error))?;
        tracing::info!(?group, filter = ?filter.to_string(), "a group's filter was set");
        description_after_change(call, group).await
    })))
}

pub(super) fn delete(call: &Call, fields: Fields<'_, '_>) -> Result<Step, Refusal> {
    let group = group_name(fields)?;
    Ok(Step::Barrier(call.run(async move |call| {
        let mut deleted = call.session.shard.delete_group(&group).await;
        if matches!(deleted, Ok(()) | Err(Error::Group(GroupError::NotFound))) {
            let had_queues = call.session.services().queues.admin.delete(&group).await;
            if had_queues.map_err(|error| Refusal::from(error).typed(call.command))? {
                deleted = Ok(());
            }
        }
        deleted.map_err(|error| refusal(&call, &group, None, error))?;
        Ok(call.line(|line| _ = line.field("group", escape(&group)).field("deleted", true)))
    })))
}
