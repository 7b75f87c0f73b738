//! PREPARE_HALF, SETTLE_HALF, POLL_CHECKS and LIST_HALVES.

use std::rc::Rc;
use std::time::Duration;

use millrace_broker::api::{
    BatchRules, ListHalves, PollChecks, PrepareError, PrepareHalf, Preparing, ProducerGroup,
    SettleHalf, UndecidedHalf,
};
use millrace_model::timer::HalfHandle;
use millrace_runtime::Permit;
use millrace_state::PartitionId;
use millrace_state::held::HalfDecision;
use millrace_wire::v2::extension::{HalfCheck, HalfDescription, HalfPage};
use millrace_wire::v2::{Fields, Request, TypedError};
use serde_json::json;

use super::call::{Call, Handled};
use super::publish;
use crate::connection::PendingReply;

const FIRST_CHECK_MS: u32 = 6000;
const CHECK_INTERVAL_MS: u32 = 30_000;
const WAIT_MS_MAX: u64 = 30_000;

fn group(fields: Fields<'_, '_>) -> Result<ProducerGroup, TypedError> {
    ProducerGroup::new(fields.required_text("group")?).ok_or_else(|| fields.invalid("group"))
}

pub(super) async fn prepare(call: &Call, request: &Request<'_>, permit: &Rc<Permit>) -> Handled {
    let fields = request.fields(call.command);
    let topic = call.topic(fields.required_text("topic")?)?;
    let (partition, id): (u32, u64) = (fields.required("partition")?, fields.required("id")?);
    topic.partition(partition.into())?;
    let group = group(fields)?;
    let time = |name, default| match fields.optional(name)?.unwrap_or(default) {
        time_ms if PrepareHalf::CHECK_MS.contains(&time_ms) => Ok(time_ms),
        _ => Err(fields.invalid(name)),
    };
    let first_check_ms = time("first_check_ms", FIRST_CHECK_MS)?;
    let check_interval_ms = time("check_interval_ms", CHECK_INTERVAL_MS)?;

    let batch = publish::plain_batch(fields.required_bytes("batch")?)?;
    let handle = HalfHandle {
        topic: topic.name.as_str().into(),
        partition,
        id,
    };
    let prepare = PrepareHalf {
        topic,
        partition: partition.into(),
        batch,
        rules: BatchRules::Wire,
        permit,
        id,
        group,
        first_check_ms,
        check_interval_ms,
    };
    let Preparing { has_grown, stored } = match call.send(prepare).await {
        Ok(preparing) => preparing,
        Err(PrepareError::Publish(error)) => return Err(error.into()),
        Err(error @ PrepareError::NotOneRecord) => {
            return Err(fields.invalid("batch").with_reason(error).into());
        }
    };
    let pending = if has_grown {
        PendingReply::Barrier
    } else {
        PendingReply::Query
    };
    Ok(pending(call.run(async move |call| {
        stored.await?;
        Ok(call.line(|line| _ = line.field("handle", handle)))
    })))
}

pub(super) fn settle(call: &Call, fields: Fields<'_, '_>) -> Handled {
    let handle: HalfHandle = fields.required("handle")?;
    let commits = match fields.required_text("decision")? {
        "commit" => true,
        "rollback" => false,
        _ => return Err(fields.invalid("decision").into()),
    };
    let settle = SettleHalf {
        topic: call.topic(&handle.topic)?,
        partition: handle.partition.into(),
        id: handle.id,
        commits,
    };
    call.query(async move |call| {
        let decision = call.send(settle).await?;
        Ok(call.line(|line| {
            line.field("state", decision.name());
            if let HalfDecision::Committed { offset } = decision {
                line.field("offset", offset);
            }
        }))
    })
}

pub(super) fn poll_checks(call: &Call, fields: Fields<'_, '_>) -> Handled {
    let (group, wait_ms) = (group(fields)?, fields.optional::<u64>("wait_ms")?);
    let wait = Duration::from_millis(wait_ms.unwrap_or(0).min(WAIT_MS_MAX));
    let deadline = call.session.caller.host().now() + wait;
    let poll = PollChecks { group, deadline };
    call.query(async move |call| {
        let polled = call.send(poll).await?;
        let reply = call.ok(|out| {
            for (half, batch) in &polled.due {
                let check = HalfCheck {
                    handle: &half.handle.to_string(),
                    checks: half.checks,
                    batch,
                };
                check.encode(out);
            }
        });
        Ok(reply.holding(polled.permit))
    })
}

pub(super) fn list(call: &Call, fields: Fields<'_, '_>) -> Handled {
    let position = |text: &str| {
        let (partition, id) = text.split_once('.')?;
        Some((PartitionId(partition.parse().ok()?), id.parse().ok()?))
    };
    let first = position(fields.text("after")?.unwrap_or("0.0"));
    let list = ListHalves {
        first: first.ok_or_else(|| fields.invalid("after"))?,
        group: fields.text("group")?.map(|_| group(fields)).transpose()?,
        only_parked: fields.optional("parked")?.unwrap_or(false),
    };
    call.query(async move |call| {
        let page = call.send(list).await?;
        Ok(call.json(&json!(HalfPage {
            halves: page.halves.into_iter().map(describe).collect(),
            next: page.next.map(|(partition, id)| format!("{partition}.{id}")),
        })))
    })
}

fn describe(half: UndecidedHalf) -> HalfDescription {
    HalfDescription {
        handle: half.handle.to_string(),
        topic: half.handle.topic.to_string(),
        partition: half.handle.partition,
        group: half.group,
        prepared_at: half.prepared_ms,
        checks: half.checks,
        parked: half.is_parked,
    }
}
