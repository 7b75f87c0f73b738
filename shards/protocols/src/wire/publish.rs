//! PUBLISH in both forms, PUBLISH_RECORDS, SCHEDULE_RECORDS and RECALL.

use std::rc::Rc;

use millrace_broker::api::{
    self, BatchRules, NewBatch, Publish, PublishError, RecallTimer, Records, Routing, TopicHandle,
    Write, steps,
};
use millrace_model::batch::Batch;
use millrace_model::timer::TimerHandle;
use millrace_model::topic::partition_for_key;
use millrace_runtime::Permit;
use millrace_state::Error;
use millrace_state::producers::Producer;
use millrace_state::settings::Partitioner;
use millrace_wire::v2::extension::{PublishRecords, encode_publish_reply};
use millrace_wire::v2::transcode::{self, SinglePublish, TranscodeError, Transcoded};
use millrace_wire::v2::{self, Acks, Command, Fields, PublishAck, Request, TypedError, cbv2};

use super::call::{Call, Handled};
use super::errors::Refusal;
use crate::connection::{PendingReply, Reply};

/// A larger PUBLISH is stored as several batches, so that readers need not take it whole.
const BATCH_BYTES_MAX: usize = 1 << 20;

/// What a stored batch takes beyond its records until it is applied.
const BATCH_OVERHEAD_BYTES: usize = 640;

/// A publish, and what its reply needs.
struct Decoded<'a> {
    topic: TopicHandle<Write>,
    partition: i64,
    records: Records<'a>,
    acks: Acks,
    /// `None` for PUBLISH_RECORDS, whose reply is binary.
    ack: Option<PublishAck<'static>>,
}

pub(super) async fn serve(
    call: &Call,
    payload: &[u8],
    request: &Request<'_>,
    permit: &Rc<Permit>,
    round_robin: &mut Option<u32>,
) -> Handled {
    let mut own_permit = None;
    let Decoded {
        topic,
        partition,
        records,
        acks,
        ack,
    } = match call.command {
        Command::PUBLISH if cbv2::has_magic(payload) => {
            decode_batch(call, payload, &mut own_permit).await?
        }
        Command::PUBLISH => decode_one_record(call, request, round_robin).await?,
        _ => decode_records(
            call,
            PublishRecords::decode(payload).map_err(TranscodeError::from)?,
        )?,
    };
    let (call, silent) = (call.clone(), acks == Acks::None);
    let refuse = move |call: &Call, refusal: Refusal| {
        let reply = call.refuse(refusal);
        if silent { Reply::default() } else { reply }
    };
    let acks = match acks {
        Acks::None => api::Acks::None,
        Acks::Leader => api::Acks::Leader,
        Acks::All => api::Acks::All,
    };
    let publish = Publish {
        transactional_id: None,
        topic,
        partition,
        records,
        acks,
        routing: Routing::Forward,
        permit: own_permit.as_ref().unwrap_or(permit),
    };
    let mut publishing = call.send(publish).await?;
    Ok(PendingReply::Write(Box::pin(async move {
        // Awaited in place, or the task would have room for it twice.
        match ((&mut publishing).await, ack) {
            (Ok(_), _) if silent => Reply::default(),
            (Ok(written), None) => call.ok(|out| encode_publish_reply(out, written.last_offset.0)),
            (Ok(written), Some(mut ack)) => {
                ack.last_offset = written.last_offset.0;
                call.ok(|out| ack.encode(out))
            }
            (Err(error @ Error::StaleProducerEpoch { .. }), Some(ack)) => refuse(
                &call,
                call.typed(error).with("producer", ack.producer_id).into(),
            ),
            (Err(error), _) => refuse(&call, error.into()),
        }
    })))
}

/// Whether a request is a publish with `acks=0`, which gets no reply even if it is refused. `payload`
/// may be only its start.
pub(super) fn is_silent(command: Command, payload: &[u8], request: &Request<'_>) -> bool {
    match command {
        Command::PUBLISH if cbv2::has_magic(payload) => asks_no_ack(payload),
        Command::PUBLISH => request.bytes("acks") == Some(b"0"),
        Command::PUBLISH_RECORDS | Command::SCHEDULE_RECORDS => {
            PublishRecords::decode(payload).is_ok_and(|request| request.acks == Acks::None)
        }
        _ => false,
    }
}

/// Reads a CBV2 batch's `acks` even if the rest of it is malformed or absent.
fn asks_no_ack(batch: &[u8]) -> bool {
    let acks = || {
        let (topic_bytes, rest) = batch.get(8..)?.split_first_chunk()?;
        rest.get(u32::from_be_bytes(*topic_bytes) as usize + 4..)
    };
    acks().is_some_and(|acks| acks.starts_with(b"\0\0\0\x010"))
}

/// Records that make many batches outgrow their frame, and get `own_permit`.
async fn decode_batch(
    call: &Call,
    payload: &[u8],
    own_permit: &mut Option<Rc<Permit>>,
) -> Result<Decoded<'static>, Refusal> {
    let batch = cbv2::Batch::decode(payload).map_err(TranscodeError::from)?;
    let acks = Acks::parse(batch.acks).ok_or_else(|| TypedError::new("invalid_acks"))?;
    let topic = call.topic(batch.topic)?;
    topic.partition(batch.partition.into())?;
    let (memory, limits) = (call.session.caller.reservation(), limits(call, &topic));
    let admit_batch = async || memory.grow(BATCH_OVERHEAD_BYTES).await;
    let stored =
        transcode::store_batch_in_steps(&batch, &limits, admit_batch, &mut steps()).await?;
    if memory.is_large() {
        memory
            .grow(stored.batches.iter().map(|it| it.bytes.len()).sum())
            .await;
        *own_permit = memory.take().map(Rc::new);
    }
    transcoded(
        topic,
        batch.partition.into(),
        stored,
        acks,
        batch.idempotent,
    )
}

async fn decode_one_record(
    call: &Call,
    request: &Request<'_>,
    round_robin: &mut Option<u32>,
) -> Result<Decoded<'static>, Refusal> {
    let single = SinglePublish::decode(request)?;
    let topic = call.topic(single.topic)?;
    let (key, partitions) = (single.record.key, topic.partitions.len() as u32);
    let partition = single.partition.unwrap_or_else(|| {
        if !key.is_empty() && topic.settings.partitioner == Partitioner::HashKey {
            return partition_for_key(key, partitions);
        }
        // Each connection starts at a random place, since some send one record and leave.
        let turn =
            round_robin.get_or_insert_with(|| call.session.caller.host().random() as u32 >> 1);
        *turn = turn.wrapping_add(1);
        *turn % partitions
    });

    let stored =
        transcode::store_record_in_steps(&single.record, &limits(call, &topic), &mut steps())
            .await?;
    transcoded(
        topic,
        partition.into(),
        stored,
        single.acks,
        single.idempotent,
    )
}

fn decode_records<'a>(call: &Call, request: PublishRecords<'a>) -> Result<Decoded<'a>, Refusal> {
    let topic = call.topic(request.topic)?;
    let batch = plain_batch(request.batch)?;
    check_acks(request.acks, request.idempotent)?;
    let records = Records::Sent {
        batch,
        producer: producer(request.producer, request.idempotent),
        follows_first: false,
        is_scheduled: call.command == Command::SCHEDULE_RECORDS,
        rules: BatchRules::Wire,
    };
    Ok(Decoded {
        topic,
        partition: request.partition.into(),
        records,
        acks: request.acks,
        ack: None,
    })
}

/// Unlike the broker's check, this applies even if the request names no producer.
fn check_acks(acks: Acks, is_idempotent: bool) -> Result<(), PublishError> {
    match is_idempotent && acks != Acks::All {
        true => Err(PublishError::NeedsAcksAll),
        false => Ok(()),
    }
}

fn transcoded(
    topic: TopicHandle<Write>,
    partition: i64,
    stored: Transcoded<'_>,
    acks: Acks,
    is_idempotent: bool,
) -> Result<Decoded<'static>, Refusal> {
    check_acks(acks, is_idempotent)?;
    let mut batches = Vec::with_capacity(stored.batches.len());
    for batch in stored.batches {
        let producer = producer(batch.producer, is_idempotent);
        batches.push(NewBatch::new(batch.bytes, batch.count, producer));
    }
    Ok(Decoded {
        topic,
        partition,
        records: Records::Built(batches),
        acks,
        ack: Some(stored.ack.into_owned()),
    })
}

pub(super) fn producer(producer: v2::Producer<'_>, idempotent: bool) -> Producer<Box<str>> {
    if producer == v2::Producer::default() {
        return Producer::Anonymous;
    }
    Producer::Named {
        name: producer.id.into(),
        epoch: producer.epoch,
        sequence: producer.sequence,
        idempotent,
    }
}

pub(super) fn limits(call: &Call, topic: &TopicHandle<Write>) -> transcode::Options {
    let caller = &call.session.caller;
    transcode::Options {
        now_ms: caller.host().wall_ms(),
        record_bytes_max: caller.record_bytes_max(topic),
        batch_bytes_max: BATCH_BYTES_MAX,
    }
}

/// A batch outside any transaction, whose header names no producer.
pub(super) fn plain_batch(bytes: &[u8]) -> Result<Batch<'_>, TypedError> {
    let batch = Batch::parse_exact(bytes)?;
    match batch.is_transactional() || batch.producer_id() >= 0 {
        true => Err(TranscodeError::TransactionFields.into()),
        false => Ok(batch),
    }
}

/// RECALL takes back a record that SCHEDULE_RECORDS delayed.
pub(super) fn recall(call: &Call, fields: Fields<'_, '_>) -> Handled {
    let handle: TimerHandle = fields.required("handle")?;
    let recall = RecallTimer {
        topic: call.topic(&handle.topic)?,
        partition: handle.partition.into(),
        due_ms: handle.due_ms,
        id: handle.id,
    };
    call.query(async move |call| {
        let has_won = call.send(recall).await?;
        Ok(call.line(|line| _ = line.field("recalled", has_won)))
    })
}
