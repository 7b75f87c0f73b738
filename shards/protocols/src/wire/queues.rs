//! The commands of queue workers, and those that set up and redrive a queue group.

use std::num::NonZeroU64;
use std::ops::RangeInclusive;
use std::time::Duration;

use millrace_broker::api::{
    AckInTransaction, ConfigureQueue, Lease, Pop, PopOptions, Popped, Redrive, Settle,
    SettleAction, steps,
};
use millrace_model::receipt::Receipt;
use millrace_state::Error;
use millrace_state::queues::Retry;
use millrace_wire::splice::Splices;
use millrace_wire::v2::extension::{Settled, encode_settled};
use millrace_wire::v2::{Command, Fields, Request, TypedError, frame};

use super::call::{Call, Handled};
use super::fields::{filter, group_name};
use super::groups::refusal;
use super::transactions;
use crate::connection::{PendingReply, Reply};

const INVISIBLE_MS_DEFAULT: u32 = 30_000;
/// A request with more receipts is served alone, so that a pipeline of them holds little memory.
const PIPELINED_RECEIPTS_MAX: usize = 16;

/// A number in the `allowed` range. The request checks that too, but its error names no command.
fn number_in(
    fields: Fields<'_, '_>,
    name: &str,
    allowed: RangeInclusive<u32>,
    default: Option<u32>,
) -> Result<u32, TypedError> {
    let out_of_range = || {
        let (least, most) = (allowed.start(), allowed.end());
        let reason = format!("expected a whole number from {least} to {most}");
        fields.invalid(name).with_reason(reason)
    };
    let given = fields.optional(name).map_err(|_| out_of_range())?;
    let number = given.or(default).ok_or_else(|| fields.missing(name))?;
    match allowed.contains(&number) {
        true => Ok(number),
        false => Err(out_of_range()),
    }
}

pub(super) fn pop(call: &Call, fields: Fields<'_, '_>) -> Handled {
    let worker = match fields.text("worker")?.filter(|name| !name.is_empty()) {
        Some(name) if name.len() > Pop::WORKER_BYTES_MAX as usize => {
            let reason = format!(
                "a worker's name has at most {} bytes",
                Pop::WORKER_BYTES_MAX
            );
            return Err(fields.invalid("worker").with_reason(reason).into());
        }
        Some(name) => name.into(),
        None => call.session.peer.to_string().into(),
    };
    let wait_ms = number_in(fields, "wait_ms", Pop::WAIT_MS, Some(0))?;
    let topic = call.topic(fields.required_text("topic")?)?;
    let default_ms = Some(INVISIBLE_MS_DEFAULT);
    let options = PopOptions {
        group: group_name(fields)?,
        filter: filter(fields)?.unwrap_or_default(),
        is_ordered: fields.optional("ordered")?.unwrap_or(false),
        count: number_in(fields, "count", Pop::COUNT, Some(1))?,
        invisible_ms: number_in(fields, "invisible_ms", Pop::INVISIBLE_MS, default_ms)?,
        wait: Duration::from_millis(wait_ms.into()),
        worker,
        start: (fields.text("start")?.unwrap_or("earliest").parse())
            .map_err(|reason| fields.invalid("start").with_reason(reason))?,
        rocketmq: None,
    };
    call.query(async move |call| {
        let request = Pop {
            topic: &topic,
            options: &options,
        };
        let popped = call.send(request).await;
        let Popped { leases, permit } =
            popped.map_err(|error| refusal(&call, &options.group, None, error))?;
        let copied_bytes = |lease: &Lease| {
            lease.as_leased().encoded_len() - lease.batches.len()
                + Splices::copied_bytes(&lease.batches)
        };
        let bytes: usize = leases.iter().map(copied_bytes).sum();
        let mut out = Vec::with_capacity(frame::HEADER_BYTES + bytes);
        let (mut splices, mut steps) = (Splices::default(), steps());
        frame::begin(&mut out);
        for lease in leases {
            lease.as_leased().encode_header(&mut out);
            splices.put(&mut out, &lease.batches);
            steps.count(Splices::copied_bytes(&lease.batches)).await;
        }
        Ok(call.finish_spliced(out, splices).await?.holding(permit))
    })
}

fn receipts(fields: Fields<'_, '_>) -> Result<Vec<Receipt>, TypedError> {
    let receipts = Receipt::decode_all(fields.required_bytes("receipts")?);
    receipts.map_err(|error| TypedError::new("invalid_receipt").with_reason(error))
}

/// ACK, NACK, NACK_DELAYED, DEAD_LETTER and EXTEND.
pub(super) async fn settle(call: &Call, fields: Fields<'_, '_>) -> Handled {
    let receipts = receipts(fields)?;
    let nonce = || Ok::<_, TypedError>(fields.optional("nonce")?.and_then(NonZeroU64::new));
    let action = match call.command {
        Command::ACK => SettleAction::Ack,
        Command::NACK_DELAYED => SettleAction::Release {
            retry: Retry::After {
                delay_ms: number_in(fields, "delay_ms", Settle::DELAY_MS, None)?,
            },
            nonce: nonce()?,
        },
        Command::DEAD_LETTER => SettleAction::Release {
            retry: Retry::Never,
            nonce: nonce()?,
        },
        command => SettleAction::Renew {
            invisible_ms: match command {
                Command::NACK => 0,
                _ => number_in(fields, "invisible_ms", Pop::INVISIBLE_MS, None)?,
            },
            nonce: nonce()?,
        },
    };
    let is_small = receipts.len() <= PIPELINED_RECEIPTS_MAX;
    let settling = call.send(Settle { receipts, action }).await?;
    let reply = call.run(async move |call| Ok(settled(&call, settling.await?)));
    Ok(match is_small {
        true => PendingReply::Write(reply),
        false => PendingReply::Barrier(reply),
    })
}

/// TXN_ACK. The END_TXN behind it must not start first.
pub(super) fn ack_in_transaction(call: &Call, fields: Fields<'_, '_>) -> Handled {
    let (who, receipts) = (transactions::transactor(fields)?, receipts(fields)?);
    call.barrier(async move |call| {
        let ack = AckInTransaction {
            transactor: &who,
            receipts: &receipts,
        };
        match call.send(ack).await {
            Ok(()) => Ok(call.line(|line| _ = line.field("receipts", receipts.len()))),
            Err(error) => Err(transactions::refusal(&call, &who, error).await),
        }
    })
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
pub(super) fn configure(call: &Call, request: &Request<'_>) -> Handled {
    let fields = request.fields(call.command);
    let group = group_name(fields)?;
    let topic = call.topic(fields.required_text("topic")?)?;
    let mut settings = Vec::new();
    for &(name, _) in request.all() {
        if !["group", "topic", "tags", "where", "principal", "auth_token"].contains(&name) {
            let value = fields.text(name)?.unwrap_or_default();
            settings.push((name.to_owned(), value.to_owned()));
        }
    }
    let filter = filter(fields)?;
    call.barrier(async move |call| {
        let configure = ConfigureQueue {
            topic: &topic,
            group,
            filter,
            settings,
        };
        let description = call.send(configure).await?;
        Ok(call.json(&serde_json::json!(description)))
    })
}

pub(super) fn redrive(call: &Call, fields: Fields<'_, '_>) -> Handled {
    let (group, topic) = (group_name(fields)?, fields.optional::<String>("topic")?);
    call.barrier(async move |call| {
        let redrive = Redrive {
            group: &group,
            topic: topic.as_deref(),
        };
        let redriven = call.send(redrive).await;
        let count = redriven.map_err(|error| refusal(&call, &group, None, error))?;

        Ok(call.line(|line| _ = line.field("redriven", count)))
    })
}
