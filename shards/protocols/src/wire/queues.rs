//! The commands of queue workers, and those that set up and redrive a queue group.

use std::time::Duration;

use millrace_broker::api::Responder;
use millrace_broker::services::queues::Pop;
use millrace_broker::services::records::Fetcher;
use millrace_runtime::run_or_spawn;
use millrace_state::filter::Filter;
use millrace_state::queues::{GroupChange, QueueError, QueueGroupId, Settlement};
use millrace_state::{Error, Operation};
use millrace_wire::v2::extension::{
    INVISIBLE_MS_MAX, INVISIBLE_MS_MIN, POP_WAIT_MS_MAX, QUEUE_BATCH_MAX, Receipt, Settled,
    encode_settled,
};
use millrace_wire::v2::frame::{self, Status};
use millrace_wire::v2::{Command, Fields, Request, TypedError};

use super::errors::Refusal;
use super::groups::{group_name, refusal};
use super::{Call, transactions};
use crate::connection::{Reply, Step};

const INVISIBLE_MS_DEFAULT: u32 = 30_000;
const WORKER_BYTES_MAX: usize = 128;
/// A request with more receipts is served alone, so that a pipeline of them holds little memory.
const PIPELINED_RECEIPTS_MAX: usize = 16;

pub(super) fn translate(error: &QueueError) -> TypedError {
    let new = TypedError::new;
    let typed = match error {
        QueueError::InvalidReceipt => new("invalid_receipt"),
        QueueError::StaleReceipt(_) => new("stale_receipt"),
        QueueError::FilterConflict { .. } => new("filter_conflict"),
        QueueError::OrderConflict { .. } => new("order_conflict"),
        QueueError::DeadLetterTopic { topic, .. } => {
            new("invalid_dead_letter_topic").with("topic", topic)
        }
        QueueError::InvalidSetting { setting, reason } => {
            let typed = new("invalid_group_setting").with("setting", setting);
            return typed.with_reason(reason);
        }
    };
    typed.with_reason(error)
}

/// A number from `least` to `most`.
fn bounded(
    fields: Fields<'_, '_>,
    name: &str,
    (least, most): (u32, u32),
    default: Option<u32>,
) -> Result<u32, TypedError> {
    let out_of_range = || {
        let reason = format!("expected a whole number from {least} to {most}");
        fields.invalid(name).with_reason(reason)
    };
    let given = fields.optional(name).map_err(|_| out_of_range())?;
    let number = given.or(default).ok_or_else(|| fields.missing(name))?;
    match (least..=most).contains(&number) {
        true => Ok(number),
        false => Err(out_of_range()),
    }
}

fn invisible_ms(fields: Fields<'_, '_>, default: Option<u32>) -> Result<u32, TypedError> {
    let allowed = (INVISIBLE_MS_MIN, INVISIBLE_MS_MAX);
    bounded(fields, "invisible_ms", allowed, default)
}

/// `None` if neither of its fields is there.
fn filter(fields: Fields<'_, '_>) -> Result<Option<Filter>, Refusal> {
    match (fields.text("tags")?, fields.text("where")?) {
        (None, None) => Ok(None),
        (tags, sql) => {
            let given = |text: &&str| !text.is_empty();
            Ok(Some(Filter::parse(tags.filter(given), sql.filter(given))?))
        }
    }
}

pub(super) fn pop(call: &Call, fields: Fields<'_, '_>) -> Result<Step, Refusal> {
    let worker = match fields.text("worker")?.filter(|name| !name.is_empty()) {
        Some(name) if name.len() > WORKER_BYTES_MAX => {
            let reason = format!("a worker's name has at most {WORKER_BYTES_MAX} bytes");
            return Err(fields.invalid("worker").with_reason(reason).into());
        }
        Some(name) => name.into(),
        None => call.session.peer.to_string().into(),
    };
    let wait_ms = bounded(fields, "wait_ms", (0, POP_WAIT_MS_MAX), Some(0))?;
    let topic = (call.session).topic(fields.required_text("topic")?, Operation::Read)?;
    let pop = Pop {
        topic: topic.name.clone(),
        group: group_name(fields)?,
        filter: filter(fields)?.unwrap_or_default(),
        is_ordered: fields.optional("ordered")?.unwrap_or(false),
        count: bounded(fields, "count", (1, QUEUE_BATCH_MAX), Some(1))?,
        invisible_ms: invisible_ms(fields, Some(INVISIBLE_MS_DEFAULT))?,
        wait: Duration::from_millis(wait_ms.into()),
        worker,
    };
    Ok(Step::Query(call.run(async move |call| {
        let (session, shard) = (&call.session, &call.session.shard);
        let (needs, topics) = (call.command.permissions(), std::iter::once(&*topic));
        let popped = session
            .read(needs, topics, shard.pop(&pop, session.hangup()))
            .await?;
        let parts = popped.map_err(|error| refusal(&call, &pop.group, None, error))?;
        let bytes: usize = parts.iter().map(Vec::len).sum();
        session.charge_read(&topic, bytes);
        let mut out = Vec::with_capacity(frame::HEADER_BYTES + bytes);
        call.frame(&mut out, Status::Ok, |out| {
            parts.iter().for_each(|part| out.extend_from_slice(part));
        });
        Ok(Reply {
            permit: Some(shard.service::<Fetcher>().replies.charge(out.capacity())),
            ..out.into()
        })
    })))
}

/// A receipt is no right in itself: its holder must be one who may read its topic.
fn receipts(call: &Call, fields: Fields<'_, '_>) -> Result<Vec<Receipt>, Refusal> {
    let receipts = Receipt::decode_all(fields.required_bytes("receipts")?);
    let receipts =
        receipts.map_err(|error| TypedError::new("invalid_receipt").with_reason(error))?;
    let catalog = call.session.shard.catalog();
    for alike in receipts.chunk_by(|one, other| one.lease.group == other.lease.group) {
        let id = QueueGroupId(alike[0].lease.group);
        match catalog
            .queue_groups()
            .get(id)
            .and_then(|it| catalog.topic_by_id(it.topic))
        {
            Some(topic) => call.session.authorize(topic, Operation::Read)?,
            // The group's lane may know what this node does not.
            None if catalog.may_lag => return Err(Error::NotReady.into()),
            None => {}
        }
    }
    Ok(receipts)
}

/// ACK, NACK and EXTEND.
pub(super) fn settle(call: &Call, fields: Fields<'_, '_>) -> Result<Step, Refusal> {
    let receipts = receipts(call, fields)?;
    let verb = match call.command {
        Command::ACK => Settlement::Ack,
        command => Settlement::Renew {
            invisible_ms: match command {
                Command::NACK => 0,
                _ => invisible_ms(fields, None)?,
            },
            // The broker too may send it twice, through a change of leader.
            nonce: match fields.optional("nonce")? {
                Some(nonce @ 1..) => nonce,
                _ => call.session.caller.host().random() | 1,
            },
        },
    };
    let is_small = receipts.len() <= PIPELINED_RECEIPTS_MAX;
    let (shard, (responder, answer)) = (call.session.shard.clone(), Responder::local());
    // It starts now, so that it shares a flush with the POP that follows it.
    run_or_spawn(&*call.session.shard.host, async move {
        responder.send(Ok(shard.settle(&receipts, verb).await));
    });
    let reply = call.run(async move |call| Ok(settled(&call, answer.await?)));
    Ok(match is_small {
        true => Step::Write(reply),
        false => Step::Barrier(reply),
    })
}

/// TXN_ACK. The END_TXN behind it must not start first.
pub(super) fn ack_in_transaction(call: &Call, fields: Fields<'_, '_>) -> Result<Step, Refusal> {
    let (who, receipts) = (transactions::transactor(fields)?, receipts(call, fields)?);
    Ok(Step::Barrier(call.run(async move |call| {
        match call.session.shard.ack_in_transaction(&who, &receipts).await {
            Ok(()) => Ok(call.line(|line| _ = line.field("receipts", receipts.len()))),
            Err(error) => Err(transactions::refusal(&call, &who, error).await),
        }
    })))
}

fn settled(call: &Call, results: Vec<Settled<Error>>) -> Reply {
    if results.iter().any(Result::is_err) {
        call.session.counters().failed_requests.add(1);
    }
    call.ok(|out| {
        for result in results {
            let renewed = |renewed: Option<_>| renewed.filter(|_| call.command == Command::EXTEND);
            encode_settled(out, &result.map(renewed).map_err(|error| call.typed(error)));
        }
    })
}

/// CONFIGURE_QUEUE. Every field that is not one of its own is a setting.
pub(super) fn configure(call: &Call, request: &Request<'_>) -> Result<Step, Refusal> {
    let fields = request.fields(call.command);
    let group = group_name(fields)?;
    let topic = (call.session).topic(fields.required_text("topic")?, Operation::Read)?;
    let mut settings = Vec::new();
    for &(name, _) in request.all() {
        if !["group", "topic", "tags", "where", "principal", "auth_token"].contains(&name) {
            let value = fields.text(name)?.unwrap_or_default();
            settings.push((name.to_owned(), value.to_owned()));
        }
    }
    let filter = filter(fields)?;
    Ok(Step::Barrier(call.run(async move |call| {
        let (shard, change) = (
            &call.session.shard,
            GroupChange::Configure { filter, settings },
        );
        let id = shard
            .change_queue_group(&topic.name, &group, change)
            .await?;
        Ok(call.json(&serde_json::json!(shard.describe_queue(id).await?)))
    })))
}

pub(super) fn redrive(call: &Call, fields: Fields<'_, '_>) -> Result<Step, Refusal> {
    let (group, topic) = (group_name(fields)?, fields.optional::<String>("topic")?);
    Ok(Step::Barrier(call.run(async move |call| {
        let redriven = call.session.shard.redrive(&group, topic.as_deref()).await;
        let count = redriven.map_err(|error| refusal(&call, &group, None, error))?;
        tracing::info!(?group, count, "dead letters were redriven");
        Ok(call.line(|line| _ = line.field("redriven", count)))
    })))
}
