//! RECALL, and the commands of half messages.

use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use millrace_broker::api::{PrepareHalf, Preparing};
use millrace_broker::services::records::Fetcher;
use millrace_broker::services::timers::Listed;
use millrace_model::Permission;
use millrace_model::batch::Batch;
use millrace_runtime::Permit;
use millrace_state::held::Decision;
use millrace_state::{Catalog, Error, Operation, PartitionId, Placement};
use millrace_wire::v2::extension::{HalfCheck, HalfDescription, HalfHandle, HalfPage, TimerHandle};
use millrace_wire::v2::transcode::TranscodeError;
use millrace_wire::v2::{Command, Fields, Request, TypedError};
use serde_json::json;

use super::Call;
use super::errors::Refusal;
use crate::connection::{Reply, Step};

const GROUP_BYTES_MAX: usize = 255;
/// Parts a stored group's name from that of its user.
const OWNER_MARK: char = '\0';
const FIRST_CHECK_MS: u32 = 6000;
const CHECK_INTERVAL_MS: u32 = 30_000;
const CHECK_MS_MAX: u32 = 24 * 3_600_000;
const WAIT_MS_MAX: u64 = 30_000;

pub(super) fn serve(call: &Call, fields: Fields<'_, '_>) -> Result<Step, Refusal> {
    match call.command {
        Command::RECALL => recall(call, fields),
        Command::SETTLE_HALF => settle(call, fields),
        Command::POLL_CHECKS => poll_checks(call, fields),
        _ => list(call, fields),
    }
}

fn place(call: &Call, topic: &str, partition: u32) -> Result<Placement, Error> {
    let topic = call.session.topic(topic, Operation::Write)?;
    topic.partition(partition.into())
}

fn recall(call: &Call, fields: Fields<'_, '_>) -> Result<Step, Refusal> {
    let handle: TimerHandle = fields.required("handle")?;
    let place = place(call, &handle.topic, handle.partition)?;
    Ok(Step::Query(call.run(async move |call| {
        let shard = &call.session.shard;
        let has_won = shard.recall(place, handle.due_ms, handle.id).await;
        let has_won = has_won.map_err(|error| Refusal::from_lane(shard, &handle.topic, error))?;
        Ok(call.line(|line| _ = line.field("recalled", has_won)))
    })))
}

/// Each user has producer groups of its own, since a check carries the record: a writer must not
/// get those of others, nor use their checks up.
fn group(call: &Call, fields: Fields<'_, '_>) -> Result<Arc<str>, TypedError> {
    let group = fields.required_text("group")?;
    match call.session.user() {
        _ if group.len() > GROUP_BYTES_MAX || group.contains(OWNER_MARK) => {
            Err(fields.invalid("group"))
        }
        Some(user) => Ok(format!("{group}{OWNER_MARK}{}", user.name).into()),
        None => Ok(group.into()),
    }
}

pub(super) async fn prepare(
    call: &Call,
    request: &Request<'_>,
    permit: &Rc<Permit>,
) -> Result<Step, Refusal> {
    let fields = request.fields(call.command);
    let topic = call.session.caller.topic(fields.required_text("topic")?)?;
    let (partition, id): (u32, u64) = (fields.required("partition")?, fields.required("id")?);
    topic.partition(partition.into())?;
    let group = group(call, fields)?;
    let time = |name, default| match fields.optional(name)?.unwrap_or(default) {
        time_ms @ 1..=CHECK_MS_MAX => Ok(time_ms),
        _ => Err(fields.invalid(name)),
    };
    let first_check_ms = time("first_check_ms", FIRST_CHECK_MS)?;
    let check_interval_ms = time("check_interval_ms", CHECK_INTERVAL_MS)?;

    let sent = Batch::parse_exact(fields.required_bytes("batch")?).map_err(TypedError::from)?;
    if sent.is_transactional() || sent.producer_id() >= 0 {
        return Err(TypedError::from(TranscodeError::TransactionFields).into());
    }
    if sent.count() != 1 {
        let error = fields.invalid("batch");
        return Err(error.with_reason("a half message is one record").into());
    }
    let handle = HalfHandle {
        topic: topic.name.as_str().into(),
        partition,
        id,
    };
    let prepare = PrepareHalf {
        topic,
        partition: partition.into(),
        batch: sent,
        permit,
        id,
        group,
        first_check_ms,
        check_interval_ms,
    };
    let Preparing {
        holds_shared_memory,
        stored,
    } = call.session.caller.send(prepare).await?;
    let step = if holds_shared_memory {
        Step::Barrier
    } else {
        Step::Query
    };
    Ok(step(call.run(async move |call| {
        stored.await?;
        Ok(call.line(|line| _ = line.field("handle", handle)))
    })))
}

fn settle(call: &Call, fields: Fields<'_, '_>) -> Result<Step, Refusal> {
    let handle: HalfHandle = fields.required("handle")?;
    let commits = match fields.required_text("decision")? {
        "commit" => true,
        "rollback" => false,
        _ => return Err(fields.invalid("decision").into()),
    };
    let place = place(call, &handle.topic, handle.partition)?;
    let catalog = call.session.shard.catalog();
    let copies_min = catalog.copies_min(catalog.topic(&handle.topic)?);
    Ok(Step::Query(call.run(async move |call| {
        let shard = &call.session.shard;
        let made = shard
            .settle_half(place, handle.id, commits, copies_min)
            .await;
        let made = made.map_err(|error| Refusal::from_lane(shard, &handle.topic, error))?;
        Ok(call.line(|line| {
            line.field("state", made.name());
            if let Decision::Committed { offset } = made {
                line.field("offset", offset);
            }
        }))
    })))
}

/// `None` if its topic has gone since, or is not the caller's to write.
fn handle_of(call: &Call, catalog: &Catalog, listed: &Listed) -> Option<HalfHandle> {
    let (topic, (partition, id)) = (catalog.topic_by_id(listed.topic)?, listed.id);
    let is_listed = call.command == Command::LIST_HALVES && call.session.has(Permission::Admin);
    if !is_listed && !call.session.may(topic, Operation::Write) {
        return None;
    }
    let number = topic
        .partitions
        .iter()
        .position(|place| place.id == partition)?;
    Some(HalfHandle {
        topic: topic.name.as_str().into(),
        partition: number as u32,
        id,
    })
}

fn poll_checks(call: &Call, fields: Fields<'_, '_>) -> Result<Step, Refusal> {
    let (group, wait_ms) = (group(call, fields)?, fields.optional::<u64>("wait_ms")?);
    let wait = Duration::from_millis(wait_ms.unwrap_or(0).min(WAIT_MS_MAX));
    let deadline = call.session.caller.host().now() + wait;
    Ok(Step::Query(call.run(async move |call| {
        let (session, shard) = (&call.session, &call.session.shard);
        let checks = match session.is_hung_up() {
            true => Vec::new(),
            false => {
                let taken = shard.take_checks(group, deadline, session.hangup());
                session
                    .read(call.command.permissions(), std::iter::empty(), taken)
                    .await??
            }
        };
        let catalog = shard.catalog();
        let reply = call.ok(|out| {
            for (listed, batch) in &checks {
                let Some(handle) = handle_of(&call, &catalog, listed) else {
                    continue;
                };
                let (handle, checks) = (&handle.to_string(), listed.half.checks);
                HalfCheck {
                    handle,
                    checks,
                    batch,
                }
                .encode(out);
            }
        });
        Ok(Reply {
            permit: Some(shard.service::<Fetcher>().replies.charge(reply.bytes.len())),
            ..reply
        })
    })))
}

fn list(call: &Call, fields: Fields<'_, '_>) -> Result<Step, Refusal> {
    let position = |text: &str| {
        let (partition, id) = text.split_once('.')?;
        Some((PartitionId(partition.parse().ok()?), id.parse().ok()?))
    };
    let first = position(fields.text("after")?.unwrap_or("0.0"));
    let first = first.ok_or_else(|| fields.invalid("after"))?;
    let wanted = fields
        .text("group")?
        .map(|_| group(call, fields))
        .transpose()?;
    // With users, the name matches the groups of all of them, which the lanes cannot tell.
    let group = wanted.clone().filter(|it| !it.contains(OWNER_MARK));
    let name = |stored: &str| stored.split(OWNER_MARK).next().unwrap_or(stored).to_owned();
    let only_parked = fields.optional("parked")?.unwrap_or(false);
    Ok(Step::Query(call.run(async move |call| {
        let shard = &call.session.shard;
        let (page, next) = shard.list_halves(first, group, only_parked).await?;
        let catalog = shard.catalog();
        let describe = |listed: &Listed| {
            let handle = handle_of(&call, &catalog, listed)?;
            let group = name(&listed.half.group);
            if wanted.as_ref().is_some_and(|wanted| name(wanted) != group) {
                return None;
            }
            Some(HalfDescription {
                handle: handle.to_string(),
                topic: handle.topic.to_string(),
                partition: handle.partition,
                group,
                prepared_at: listed.half.prepared_ms,
                checks: listed.half.checks,
                parked: listed.is_parked,
            })
        };
        Ok(call.json(&json!(HalfPage {
            halves: page.iter().filter_map(describe).collect(),
            next: next.map(|(partition, id)| format!("{partition}.{id}")),
        })))
    })))
}
