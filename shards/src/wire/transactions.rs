//! The commands of a transactional producer. Any node serves them, and asks the lanes concerned.

use std::rc::Rc;
use std::sync::Arc;

use millrace_runtime::{Permit, Task};
use millrace_state::offsets::Commit;
use millrace_state::producers::Producer;
use millrace_state::settings::{Durability, Partitioner};
use millrace_state::transactions::{
    Decision, Init, Member, Participant, Phase, TIMEOUT_MS_DEFAULT, Transactor, TxnError, check_id,
};
use millrace_state::{Error, Operation, Outcome, Topic};
use millrace_wire::batch::Batch;
use millrace_wire::v2::extension::{PublishRecords, encode_publish_reply};
use millrace_wire::v2::{self, Command, Fields, OkWriter, TypedError, cbv2, transcode};

use super::errors::Refusal;
use super::groups::{self, escape};
use super::{Call, publish};
use crate::Claim;
use crate::accept::Protocol;
use crate::connection::{Reply, Step};
use crate::lane::{NewBatch, Written};
use crate::transactions::{Request, Standing};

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
        producer: fields.required(alias(fields, &["producerId", "producer_id"]))?,
        epoch: fields.required("epoch")?,
    })
}

pub(super) fn translate(error: &TxnError, command: Command) -> TypedError {
    let ends = matches!(command, Command::END_TXN | Command::ABORT_TRANSACTION);
    let code = match error {
        // SDKs search an error's text, so those that they act on carry their fields and no prose.
        TxnError::Fenced { current, requested } => {
            return TypedError::new("producer_fenced")
                .with("current_epoch", current)
                .with("requested_epoch", requested);
        }
        TxnError::EpochUsed { epoch } => {
            return TypedError::new("producer_reinitialization_required").with("epoch", epoch);
        }
        TxnError::InvalidId => "invalid_transactional_id",
        TxnError::InvalidTimeout => "invalid_timeout_ms",
        TxnError::NotFound => "transaction_not_found",
        TxnError::UnknownProducer => "invalid_producer_id",
        TxnError::Revoked if ends => "transaction_aborted",
        TxnError::Revoked | TxnError::NotOpen | TxnError::NotEnlisted => "transaction_not_open",
        TxnError::LateEnd => "request_cancelled",
        TxnError::Concurrent => "init_producer_failed",
        TxnError::Aborted => "transaction_aborted",
        TxnError::Committed => "transaction_already_committed",
        TxnError::Committing => "transaction_not_abortable",
        TxnError::MixedOffsets => "invalid_txn_offsets",
        TxnError::UnstableOffsets => "unstable_offset_commit",
    };
    TypedError::new(code).with_reason(error)
}

/// An error with the id that it is about.
pub(super) fn named(call: &Call, id: &str, error: Error) -> Refusal {
    let outcome = error.outcome();
    let typed = call.typed(error).with("transactional_id", escape(id));
    match typed.retryable && outcome == Outcome::NotAccepted {
        true => typed.with_outcome(outcome).into(),
        false => typed.into(),
    }
}

/// For an error from a participant. That knows only that it has no such open transaction, so the
/// coordinator is asked why.
pub(super) async fn refusal(call: &Call, who: &Transactor, mut error: Error) -> Refusal {
    if matches!(error, Error::Transaction(_) | Error::Group(_)) {
        let checked = (call.session.shard).transact(&who.id, Request::Check(who.clone()));
        if let Err(cause @ Error::Transaction(_)) = checked.await {
            error = cause;
        }
    }
    named(call, &who.id, error)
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

/// Asks the coordinator once the connection's earlier requests are answered.
fn ask(
    call: &Call,
    (id, request): (Arc<str>, Request),
    reply: impl FnOnce(&mut OkWriter<'_>, Standing) + 'static,
) -> Result<Step, Refusal> {
    Ok(Step::Query(call.run(
        async move |call| match call.session.shard.transact(&id, request).await {
            Ok(standing) => Ok(line(&call, &id, |line| reply(line, standing))),
            Err(error) => Err(named(&call, &id, error)),
        },
    )))
}

fn write_producer(line: &mut OkWriter<'_>, standing: Standing) {
    line.field("producerId", standing.who().producer);
    line.field("epoch", standing.who().epoch);
}

pub(super) fn init(call: &Call, fields: Fields<'_, '_>) -> Result<Step, Refusal> {
    let held = match fields.optional("held_epoch")? {
        Some(epoch) => Some((fields.required("held_producer_id")?, epoch)),
        None => None,
    };
    let init = Init {
        timeout_ms: fields.optional("timeout_ms")?.unwrap_or(TIMEOUT_MS_DEFAULT),
        held,
        epoch_max: i64::MAX,
    };
    let request = Request::Init(init, fields.optional("begin")?.unwrap_or(false));
    ask(call, (id(fields)?, request), write_producer)
}

pub(super) fn begin(call: &Call, fields: Fields<'_, '_>) -> Result<Step, Refusal> {
    let who = transactor(fields)?;
    ask(
        call,
        (who.id.clone(), Request::Begin(who)),
        |line, begun| {
            write_producer(line.field("state", "open"), begun);
        },
    )
}

pub(super) fn end(call: &Call, fields: Fields<'_, '_>) -> Result<Step, Refusal> {
    let who = transactor(fields)?;
    let decision = match fields.text("result")? {
        None | Some("" | "commit") => Decision::Commit,
        Some("abort") => Decision::Abort,
        Some(_) => return Err(TypedError::new("invalid_transaction_result").into()),
    };
    let request = (who.id.clone(), Request::End(who, decision));
    ask(call, request, move |line, ended| {
        line.field("state", state(ended.phase));
        if decision == Decision::Commit {
            line.field("messages", ended.tally.records);
            line.field("offsets", ended.tally.offsets);
        }
    })
}

pub(super) fn status(call: &Call, fields: Fields<'_, '_>) -> Result<Step, Refusal> {
    ask(call, (id(fields)?, Request::Describe), |line, standing| {
        // SDKs know no state for an epoch that has had no transaction.
        let phase = match standing.phase {
            Phase::Ready => Phase::Ended(Decision::Abort),
            phase => phase,
        };
        line.field("mode", "exactly_once");
        line.field("state", state(phase));
        line.field("messages", standing.tally.records);
        line.field("participants", standing.participant_count);
        line.field("offsets", standing.tally.offsets);
    })
}

pub(super) fn send_offsets(call: &Call, fields: Fields<'_, '_>) -> Result<Step, Refusal> {
    let (who, group) = (transactor(fields)?, groups::group_name(fields)?);
    let topic = (call.session).topic(fields.required_text("topic")?, Operation::Read)?;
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
    let commit = |(number, offset)| Commit::new(&topic, number, offset);
    let commits: Vec<Commit> = pairs.into_iter().map(commit).collect::<Result<_, _>>()?;
    Ok(Step::Query(call.run(async move |call| {
        let (shard, count) = (&call.session.shard, commits.len());
        let claim = Claim {
            topic: Some(member.topic.clone()),
            member: member.id.clone(),
            generation: Some(member.generation),
        };
        match shard.send_offsets(&who, (&group, member), commits).await {
            Ok(()) => Ok(line(&call, &who.id, |it| {
                _ = it.field("staged_offsets", count)
            })),
            Err(error @ Error::Group(_)) => {
                Err(groups::refusal(&call, &group, Some(&claim), error))
            }
            Err(error) => Err(refusal(&call, &who, error).await),
        }
    })))
}

/// Records on their way into a transaction.
struct Write {
    who: Transactor,
    topic: Arc<Topic>,
    partition: u32,
    batch: NewBatch,
    /// Covers the batch until it is stored.
    permit: Rc<Permit>,
}

impl Write {
    fn run(self, call: &Call, reply: fn(&Call, &Self, Written) -> Reply) -> Task<Reply> {
        call.run(async move |call| {
            let mut write = self;
            match write.append(&call).await {
                Ok(written) => Ok(reply(&call, &write, written)),
                Err(error) => Err(refusal(&call, &write.who, error).await),
            }
        })
    }

    async fn append(&mut self, call: &Call) -> Result<Written, Error> {
        let (session, topic) = (&call.session, &*self.topic);
        let participant = Participant::partition(topic, self.partition.into())?;
        (session.shard.join_transaction(&self.who, participant)).await?;
        let nothing = NewBatch::new(Vec::new(), 0, Producer::Anonymous);
        let mut batch = std::mem::replace(&mut self.batch, nothing);
        session.shard.stamp(&mut batch, topic);
        session.shard.pack(&mut batch, topic).await;
        let target = (topic, topic.partition(self.partition.into())?);
        let answer = session.append(target, vec![batch], Durability::Replicated, true);
        answer.holding(&self.permit).await
    }
}

/// The `seqNum` field.
pub(super) fn sequence(fields: Fields<'_, '_>) -> Result<u64, TypedError> {
    let sequence: std::num::NonZero<i64> = fields.required("seqNum")?;
    (sequence.get().try_into()).map_err(|_| fields.invalid("seqNum"))
}

pub(super) fn publish(
    call: &Call,
    fields: Fields<'_, '_>,
    permit: &Rc<Permit>,
) -> Result<Step, Refusal> {
    let (who, sequence) = (transactor(fields)?, sequence(fields)?);
    let topic = publish::writable(call, fields.required_text("topic")?)?;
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
            v2::partition_for_key(record.key, count)
        }
        // A retry must reach the partition that can recognise it.
        _ => {
            let start = who.producer.wrapping_add(who.epoch) as u64;
            (start.wrapping_add(sequence) % u64::from(count)) as u32
        }
    };
    let stored = transcode::store_record(&record, &publish::limits(call, &topic));
    let bytes = stored
        .map_err(TypedError::from)?
        .batches
        .swap_remove(0)
        .bytes;
    let mut batch = NewBatch::new(bytes, 1, Producer::Anonymous);
    batch.join(&who, sequence);
    let write = Write {
        who,
        topic,
        partition,
        batch,
        permit: permit.clone(),
    };
    Ok(Step::Query(write.run(call, |call, write, _| {
        line(call, &write.who.id, |line| {
            line.field("appended", true);
            line.field("topic", &write.topic.name);
            line.field("partition", write.partition);
            line.field("state", "open");
        })
    })))
}

/// TXN_PUBLISH_RECORDS. The layout's producer is the transactional id, and the batch has its number.
pub(super) async fn publish_records(
    call: &Call,
    payload: &[u8],
    permit: &Rc<Permit>,
) -> Result<Step, Refusal> {
    let request = PublishRecords::decode(payload)
        .map_err(|error| TypedError::new("batch_decode_failed").with_reason(error))?;
    check_id(request.producer.id)?;
    if request.producer.sequence == 0 {
        return Err(TypedError::new("invalid_seq_num").into());
    }
    let shard = &call.session.shard;
    let topic = publish::writable(call, request.topic)?;
    let sent = Batch::parse_exact(request.batch).map_err(TypedError::from)?;
    let accepted = shard.accept_batch(&sent, &topic, Protocol::Wire, permit);
    let (mut batch, step) = accepted.await.map_err(TypedError::from)?.for_query(permit);
    let who = Transactor {
        id: request.producer.id.into(),
        producer: sent.producer_id(),
        epoch: request.producer.epoch,
    };
    batch.join(&who, request.producer.sequence);
    if topic.settings.delayed_delivery {
        (shard.find_timers(&mut batch, &topic, crate::lane::Holding::Marked)).await?;
    }
    let write = Write {
        who,
        topic,
        partition: request.partition,
        batch,
        permit: permit.clone(),
    };
    Ok(step(write.run(call, |call, _, written| {
        call.ok(|out| encode_publish_reply(out, written.last_offset))
    })))
}
