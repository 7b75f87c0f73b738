//! The commands of a transactional producer. Any node serves them, and asks the lanes concerned.

use std::rc::Rc;
use std::sync::Arc;

use millrace_broker::api::{
    Acks, BatchRules, BeginTransaction, CheckTransaction, Claim, DescribeTransaction,
    EndTransaction, GroupMember, InitTransactions, NewBatch, NewOffsets, Publish, Read, Records,
    Request, Routing, StageOffsets, TransactionProtocol, Write, Written, steps,
};
use millrace_model::ProducerId;
use millrace_model::batch::Batch;
use millrace_model::topic::partition_for_key;
use millrace_runtime::Permit;
use millrace_state::producers::Producer;
use millrace_state::settings::Partitioner;
use millrace_state::transactions::{
    Decision, Init, Member, Phase, TIMEOUT_MS_DEFAULT, Transactor, check_id,
};
use millrace_state::{Error, Outcome};
use millrace_wire::v2::extension::{PublishRecords, encode_publish_reply};
use millrace_wire::v2::{Fields, OkWriter, TypedError, cbv2, transcode};

use super::call::{Call, Handled};
use super::errors::Refusal;
use super::fields::group_name;
use super::text::escape;
use super::{groups, publish};
use crate::connection::Reply;

/// The first of `names` that is given, or else the first.
pub(super) fn alias<'a>(fields: Fields<'_, '_>, names: &[&'a str]) -> &'a str {
    let given = names
        .iter()
        .find(|name| fields.required_bytes(name).is_ok());
    given.unwrap_or(&names[0])
}

pub(super) fn id(fields: Fields<'_, '_>) -> Result<Arc<str>, Refusal> {
    let id = fields.required_text(alias(fields, &["transactional_id", "txn", "transaction"]))?;
    check_id(id)?;
    Ok(id.into())
}

/// The fields that say whose transaction a request is for.
pub(super) fn transactor(fields: Fields<'_, '_>) -> Result<Transactor, Refusal> {
    Ok(Transactor {
        id: id(fields)?,
        producer: ProducerId(fields.required(alias(fields, &["producerId", "producer_id"]))?),
        epoch: fields.required("epoch")?,
    })
}

/// An error with the id that it is about.
pub(super) fn refusal_with_id(call: &Call, id: &str, error: Error) -> Refusal {
    let outcome = error.outcome();
    let typed = call.typed(error).with("transactional_id", escape(id));
    match typed.retryable && outcome == Outcome::NotAccepted {
        true => typed.with_outcome(outcome).into(),
        false => typed.into(),
    }
}

/// For an error from a participant, which knows only that it has no such open transaction. The
/// coordinator is asked why.
pub(super) async fn refusal(call: &Call, who: &Transactor, mut error: Error) -> Refusal {
    if matches!(error, Error::Transaction(_) | Error::Group(_)) {
        let checked = call.send(CheckTransaction { who });
        if let Err(cause @ Error::Transaction(_)) = checked.await {
            error = cause;
        }
    }
    refusal_with_id(call, &who.id, error)
}

pub(super) fn state(phase: Phase) -> &'static str {
    match phase {
        Phase::Ready => "empty",
        Phase::Open => "open",
        Phase::Ending(Decision::Commit) => "prepare_commit",
        Phase::Ending(Decision::Abort) => "prepare_abort",
        Phase::Ended(Decision::Commit) => "committed",
        Phase::Ended(Decision::Abort) => "aborted",
    }
}

fn line(call: &Call, id: &str, fields: impl FnOnce(&mut OkWriter<'_>)) -> Reply {
    call.line(|line| fields(line.field("transactional_id", escape(id))))
}

/// Sends `request`, which is about the transactional `id`, and writes its answer as an `OK` line.
async fn answer<R: Request<Error = Error>>(
    call: &Call,
    id: &str,
    request: R,
    write: impl FnOnce(&mut OkWriter<'_>, R::Reply),
) -> Result<Reply, Refusal> {
    match call.send(request).await {
        Ok(answer) => Ok(line(call, id, |line| write(line, answer))),
        Err(error) => Err(refusal_with_id(call, id, error)),
    }
}

fn write_producer(line: &mut OkWriter<'_>, who: Transactor) {
    line.field("producerId", who.producer)
        .field("epoch", who.epoch);
}

pub(super) fn init(call: &Call, fields: Fields<'_, '_>) -> Handled {
    let current = match fields.optional("held_epoch")? {
        Some(epoch) => Some((ProducerId(fields.required("held_producer_id")?), epoch)),
        None => None,
    };
    let init = Init {
        timeout_ms: fields.optional("timeout_ms")?.unwrap_or(TIMEOUT_MS_DEFAULT),
        current,
        epoch_max: i64::MAX,
    };
    let begins = fields.optional("begin")?.unwrap_or(false);
    let id = id(fields)?;
    call.query(async move |call| {
        let request = InitTransactions {
            id: &id,
            init,
            begins,
            protocol: TransactionProtocol::Wire,
        };
        answer(&call, &id, request, write_producer).await
    })
}

pub(super) fn begin(call: &Call, fields: Fields<'_, '_>) -> Handled {
    let who = transactor(fields)?;
    call.query(async move |call| {
        let write = |line: &mut OkWriter<'_>, who| write_producer(line.field("state", "open"), who);
        answer(&call, &who.id, BeginTransaction { who: &who }, write).await
    })
}

pub(super) fn end(call: &Call, fields: Fields<'_, '_>) -> Handled {
    let who = transactor(fields)?;
    let decision = match fields.text("result")? {
        None | Some("" | "commit") => Decision::Commit,
        Some("abort") => Decision::Abort,
        Some(_) => return Err(TypedError::new("invalid_transaction_result").into()),
    };
    call.query(async move |call| {
        let request = EndTransaction {
            who: &who,
            decision,
            kafka_connected_at: None,
        };
        answer(&call, &who.id, request, |line, ended| {
            line.field("state", state(ended.phase));
            if decision == Decision::Commit {
                line.field("messages", ended.write_counts.records);
                line.field("offsets", ended.write_counts.offsets);
            }
        })
        .await
    })
}

pub(super) fn status(call: &Call, fields: Fields<'_, '_>) -> Handled {
    let id = id(fields)?;
    call.query(async move |call| {
        let request = DescribeTransaction {
            id: &id,
            protocol: TransactionProtocol::Wire,
            with_first_offsets: false,
        };
        answer(&call, &id, request, |line, status| {
            // SDKs know no state for an epoch that has had no transaction.
            let phase = match status.phase {
                Phase::Ready => Phase::Ended(Decision::Abort),
                phase => phase,
            };
            line.field("mode", "exactly_once");
            line.field("state", state(phase));
            line.field("messages", status.write_counts.records);
            line.field("participants", status.participant_count);
            line.field("offsets", status.write_counts.offsets);
        })
        .await
    })
}

pub(super) fn send_offsets(call: &Call, fields: Fields<'_, '_>) -> Handled {
    let (who, group) = (transactor(fields)?, group_name(fields)?);
    let topic = call.topic::<Read>(fields.required_text("topic")?)?;
    let member = Member {
        topic: topic.name.clone(),
        // Long enough to be no member's name, and short enough to queue.
        id: fields.required_text("member")?.chars().take(2048).collect(),
        generation: fields.required("generation")?,
    };
    let pairs = groups::parse_offsets(fields.required_text("offsets")?).map_err(|error| {
        let reason = error.field("reason").unwrap_or_default();
        TypedError::new("invalid_txn_offsets").with_reason(reason)
    })?;
    let claim = Claim {
        topic: Some(member.topic.clone()),
        member: member.id.clone(),
        generation: Some(member.generation),
    };
    let (mut offsets, count) = (NewOffsets::default(), pairs.len());
    for (partition, offset) in pairs {
        offsets.add(&topic, groups::new_offset(partition, offset))?;
    }
    call.query(async move |call| {
        let request = StageOffsets {
            who: who.clone(),
            group: &group,
            member: GroupMember::Wire(member),
            offsets,
        };
        match call.send(request).await {
            Ok(_) => Ok(line(&call, &who.id, |it| {
                _ = it.field("staged_offsets", count)
            })),
            Err(error @ Error::Group(_)) => {
                Err(groups::refusal(&call, &group, Some(&claim), error))
            }
            Err(error) => Err(refusal(&call, &who, error).await),
        }
    })
}

/// The `seqNum` field.
pub(super) fn sequence(fields: Fields<'_, '_>) -> Result<u64, TypedError> {
    let sequence: std::num::NonZero<i64> = fields.required("seqNum")?;
    (sequence.get().try_into()).map_err(|_| fields.invalid("seqNum"))
}

pub(super) async fn publish(call: &Call, fields: Fields<'_, '_>, permit: &Rc<Permit>) -> Handled {
    let (who, sequence) = (transactor(fields)?, sequence(fields)?);
    let topic = call.topic::<Write>(fields.required_text("topic")?)?;
    let record = cbv2::Record {
        payload: fields.required_bytes("message")?,
        key: fields.required_bytes("key").unwrap_or_default(),
        ..cbv2::Record::default()
    };
    let count = topic.partitions.len() as u32;
    let partition = match fields.optional::<i32>("partition")? {
        Some(number @ 0..) => number as u32,
        Some(..=-2) => return Err(fields.invalid("partition").into()),
        _ if !record.key.is_empty() && topic.settings.partitioner == Partitioner::HashKey => {
            partition_for_key(record.key, count)
        }
        // A retry must reach the partition that can recognise it.
        _ => {
            let start = who.producer.0.wrapping_add(who.epoch) as u64;
            (start.wrapping_add(sequence) % u64::from(count)) as u32
        }
    };
    let stored =
        transcode::store_record_in_steps(&record, &publish::limits(call, &topic), &mut steps())
            .await;
    let bytes = stored?.batches.swap_remove(0).bytes;
    let records = Records::Built(vec![NewBatch::new(bytes, 1, producer(&who, sequence))]);
    let publish = Publish {
        transactional_id: None,
        topic: topic.clone(),
        partition: partition.into(),
        records,
        acks: Acks::All,
        routing: Routing::Forward,
        permit,
    };
    write(call, who, publish, move |call, who, _| {
        line(call, &who.id, |line| {
            line.field("appended", true).field("topic", &topic.name);
            line.field("partition", partition).field("state", "open");
        })
    })
    .await
}

/// TXN_PUBLISH_RECORDS. The layout's producer is the transactional id, and the batch has its number.
pub(super) async fn publish_records(call: &Call, payload: &[u8], permit: &Rc<Permit>) -> Handled {
    let request = PublishRecords::decode(payload)
        .map_err(|error| TypedError::new("batch_decode_failed").with_reason(error))?;
    check_id(request.producer.id)?;
    if request.producer.sequence == 0 {
        return Err(TypedError::new("invalid_seq_num").into());
    }
    let topic = call.topic::<Write>(request.topic)?;
    let sent = Batch::parse_exact(request.batch).map_err(TypedError::from)?;

    let who = Transactor {
        id: request.producer.id.into(),
        producer: ProducerId(sent.producer_id()),
        epoch: request.producer.epoch,
    };
    let records = Records::Sent {
        batch: sent,
        producer: producer(&who, request.producer.sequence),
        follows_first: false,
        is_scheduled: false,
        rules: BatchRules::Wire,
    };
    let publish = Publish {
        transactional_id: None,
        topic,
        partition: request.partition.into(),
        records,
        acks: Acks::All,
        routing: Routing::Forward,
        permit,
    };
    write(call, who, publish, |call, _, written| {
        call.ok(|out| encode_publish_reply(out, written.last_offset.0))
    })
    .await
}

/// The producer of records in the transaction of `who`, the first with `sequence`.
pub(super) fn producer(who: &Transactor, sequence: u64) -> Producer<Box<str>> {
    Producer::NamedTransactional {
        name: Box::from(&*who.id),
        id: who.producer,
        epoch: who.epoch,
        sequence,
    }
}

/// Publishes in the transaction of `who`. Such a write goes on only after its connection's earlier
/// replies. One whose batch has grown is a barrier, which bounds the memory of those that wait.
async fn write(
    call: &Call,
    who: Transactor,
    publish: Publish<'_>,
    reply: impl FnOnce(&Call, &Transactor, Written) -> Reply + 'static,
) -> Handled {
    let publishing = call.send(publish).await?;
    let has_grown = publishing.has_grown;
    let finish = async move |call: Call| match publishing.await {
        Ok(written) => Ok(reply(&call, &who, written)),
        Err(error) => Err(refusal(&call, &who, error).await),
    };
    match has_grown {
        true => call.barrier(finish),
        false => call.query(finish),
    }
}
