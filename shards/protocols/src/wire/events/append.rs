//! APPEND_STREAM and TXN_APPEND_STREAM.

use std::rc::Rc;

use aws_lc_rs::digest::{Context, SHA256};
use millrace_broker::api::{AppendEvent, AppendingEvent, EventId, TopicHandle, Write, steps};
use millrace_model::steps::STEP_BYTES;
use millrace_runtime::Permit;
use millrace_state::Error;
use millrace_state::producers::Producer;
use millrace_state::streams::StreamError;
use millrace_wire::v2::cbv2::Record;
use millrace_wire::v2::{self, Fields, TypedError, transcode};

use crate::connection::PendingReply;
use crate::wire::call::{Call, Handled};
use crate::wire::errors::Refusal;
use crate::wire::fields::required_version;
use crate::wire::text::escape;
use crate::wire::{publish, transactions};

/// The fields of an event that every kind of append has.
fn record<'a>(fields: Fields<'_, 'a>, version: u64) -> Result<Record<'a>, TypedError> {
    let bytes = |name| fields.required_bytes(name).unwrap_or_default();
    Ok(Record {
        key: fields.required_bytes("key")?,
        payload: fields.required_bytes("message")?,
        event_type: bytes("event_type"),
        metadata: bytes("metadata"),
        event_id: fields.text("event_id")?.unwrap_or_default().as_bytes(),
        schema_version: fields.optional("schema_version")?.unwrap_or(1),
        aggregate_version: version,
        ..Record::default()
    })
}

async fn hex_digest(payload: &[u8]) -> String {
    use std::fmt::Write;

    let mut hex = String::with_capacity(64);
    let (mut context, mut steps) = (Context::new(&SHA256), steps());
    for piece in payload.chunks(STEP_BYTES) {
        context.update(piece);
        steps.count(piece.len()).await;
    }
    for byte in context.finish().as_ref() {
        write!(hex, "{byte:02x}").expect("a string takes any text");
    }
    hex
}

fn event_topic(call: &Call, fields: Fields<'_, '_>) -> Result<TopicHandle<Write>, Refusal> {
    let name = fields.required_text("topic")?;
    fields.required_bytes("key")?;
    let topic = call.topic(name)?;
    topic.check_event_sourcing()?;
    Ok(topic)
}

/// Builds the event's batch and sends it.
async fn send(
    call: &Call,
    topic: &TopicHandle<Write>,
    record: Record<'_>,
    producer: Producer<Box<str>>,
    permit: &Rc<Permit>,
) -> Result<AppendingEvent, Refusal> {
    let payload_digest = match record.event_id {
        [] => None,
        _ => Some(hex_digest(record.payload).await),
    };
    let record = Record {
        payload_digest: payload_digest.as_deref().unwrap_or_default().as_bytes(),
        ..record
    };
    let stored =
        transcode::store_record_in_steps(&record, &publish::limits(call, topic), &mut steps())
            .await;
    let append = AppendEvent {
        topic: topic.clone(),
        key: record.key,
        version: record.aggregate_version,
        id: payload_digest.is_some().then_some(EventId {
            id: record.event_id,
            payload_digest: record.payload_digest,
            event_type: record.event_type,
            metadata: record.metadata,
            schema_version: record.schema_version,
        }),
        batch: stored?.batches.remove(0).bytes,
        producer,
        permit,
    };
    Ok(call.send(append).await?)
}

fn refusal(call: &Call, topic: &str, key: &[u8], error: Error) -> Refusal {
    let Error::Stream(StreamError::Reserved { .. }) = error else {
        return error.into();
    };
    let typed = call.typed(error).with("topic", topic);
    typed.with("key", String::from_utf8_lossy(key)).into()
}

pub async fn append(call: &Call, fields: Fields<'_, '_>, permit: &Rc<Permit>) -> Handled {
    let topic = event_topic(call, fields)?;
    let version = required_version(fields, "version")?;
    let mut record = record(fields, version)?;
    // The request refuses such an event too, but cannot name the field that is missing.
    if topic.settings.aggregate_replay {
        for name in ["event_id", "producerId", "seqNum"] {
            fields.required_bytes(name)?;
        }
    }
    record.producer = v2::Producer {
        id: fields.text("producerId")?.unwrap_or_default(),
        epoch: fields.optional("epoch")?.unwrap_or(0),
        sequence: fields.optional("seqNum")?.unwrap_or(0),
    };
    let producer = match record.producer.id {
        "" => Producer::Anonymous,
        _ => publish::producer(record.producer, false),
    };
    let appending = send(call, &topic, record, producer, permit).await?;
    let (key, partition) = (record.key.to_vec(), appending.partition);
    Ok(PendingReply::Write(call.run(async move |call| {
        let offset = appending.offset().await;
        let offset = offset.map_err(|error| refusal(&call, &topic.name, &key, error))?;
        Ok(call.line(|line| {
            line.field("version", version).field("offset", offset);
            line.field("partition", partition);
        }))
    })))
}

pub async fn in_transaction(call: &Call, fields: Fields<'_, '_>, permit: &Rc<Permit>) -> Handled {
    let who = transactions::transactor(fields)?;
    let sequence = transactions::sequence(fields)?;
    let topic = event_topic(call, fields)?;
    let name = transactions::alias(fields, &["expected_version", "version"]);
    let version = required_version(fields, name)?;
    let record = record(fields, version)?;
    let producer = transactions::producer(&who, sequence);
    let appending = send(call, &topic, record, producer, permit).await?;
    let (key, partition) = (record.key.to_vec(), appending.partition);
    call.query(async move |call| match appending.offset().await {
        Ok(_) => Ok(call.line(|line| {
            line.field("transactional_id", escape(&who.id));
            line.field("appended", true).field("topic", &topic.name);
            line.field("partition", partition).field("version", version);
            line.field("state", "open");
        })),
        Err(error @ Error::Stream(_)) => Err(refusal(&call, &topic.name, &key, error)),
        Err(error) => Err(transactions::refusal(&call, &who, error).await),
    })
}
