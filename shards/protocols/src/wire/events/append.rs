//! APPEND_STREAM and TXN_APPEND_STREAM.

use std::fmt::Write;
use std::rc::Rc;

use millrace_broker::api::{Records, key_index};
use millrace_broker::lane::NewBatch;
use millrace_runtime::Permit;
use millrace_state::producers::Producer;
use millrace_state::streams::{Identity, StreamError};
use millrace_state::{Error, Operation};
use millrace_wire::v2::cbv2::Record;
use millrace_wire::v2::{self, Fields, TypedError, transcode};
use ring::digest::{SHA256, digest};

use super::{Call, Refusal, Target, required_version};
use crate::connection::Step;
use crate::wire::groups::escape;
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

fn identity(record: &Record<'_>) -> Identity {
    let content = key_index::digest(&[
        record.payload_digest,
        record.event_type,
        record.metadata,
        &record.schema_version.to_le_bytes(),
    ]);
    Identity {
        id: key_index::event_id_key(record.key, record.event_id),
        content: content as u64,
    }
}

fn hex_digest(payload: &[u8]) -> String {
    let mut hex = String::with_capacity(64);
    for byte in digest(&SHA256, payload).as_ref() {
        write!(hex, "{byte:02x}").expect("a string takes any text");
    }
    hex
}

impl Target {
    /// The batch of one event, not yet packed.
    fn batch(
        &self,
        record: &Record<'_>,
        producer: Producer<Box<str>>,
    ) -> Result<NewBatch, Refusal> {
        let payload_digest = (!record.event_id.is_empty()).then(|| hex_digest(record.payload));
        let record = &Record {
            payload_digest: payload_digest.as_deref().unwrap_or_default().as_bytes(),
            ..*record
        };
        let options = publish::limits(
            &self.call,
            &self.call.session.caller.topic(&*self.topic.name)?,
        );
        let stored = transcode::store_record(record, &options)
            .map_err(TypedError::from)?
            .batches
            .remove(0);
        let identity = (!record.event_id.is_empty()).then(|| identity(record));
        let mut batch = NewBatch::new(stored.bytes, 1, producer);
        batch.event = Some(self.stream.event(record.aggregate_version, identity));

        Ok(batch)
    }

    fn append_refusal(&self, key: &[u8], error: Error) -> Refusal {
        match error {
            Error::Stream(error @ StreamError::Reserved { .. }) => {
                let typed = super::translate(&error, self.call.command);
                let typed = typed.with("topic", &self.topic.name);
                typed.with("key", String::from_utf8_lossy(key)).into()
            }
            error => self.refusal(error),
        }
    }
}

pub(super) async fn append(
    call: &Call,
    fields: Fields<'_, '_>,
    permit: &Rc<Permit>,
) -> Result<Step, Refusal> {
    let target = Target::new(call, fields, "key", Operation::Write)?;
    let version = required_version(fields, "version")?;
    let mut record = record(fields, version)?;
    let needs_identity = target.topic.settings.aggregate_replay;
    for name in ["event_id", "producerId", "seqNum"]
        .into_iter()
        .filter(|_| needs_identity)
    {
        fields.required_bytes(name)?;
    }
    record.producer = v2::Producer {
        id: fields.text("producerId")?.unwrap_or_default(),
        epoch: fields.optional("epoch")?.unwrap_or(0),
        sequence: fields.optional("seqNum")?.unwrap_or(0),
    };
    let producer = match record.producer {
        v2::Producer { id: "", .. } => Producer::Anonymous,
        named => Producer::Named {
            name: named.id.into(),
            epoch: named.epoch,
            sequence: named.sequence,
            idempotent: needs_identity,
        },
    };
    let batch = target.batch(&record, producer)?;
    let answer = publish::replicate(
        call,
        call.session.caller.topic(&*target.topic.name)?,
        target.stream.number.into(),
        Records::Built(vec![batch]),
        permit,
    )
    .await?;
    let key = record.key.to_vec();
    Ok(Step::Write(Box::pin(async move {
        let call = &target.call;
        match answer.await {
            Ok(written) => call.line(|line| {
                line.field("version", version)
                    .field("offset", written.last_offset);
                line.field("partition", target.stream.number);
            }),
            Err(Error::Stream(StreamError::VersionConflict { current, expected }))
                if needs_identity && expected <= current =>
            {
                call.refuse(Error::from(StreamError::IdentityConflict {
                    current,
                    expected,
                }))
            }
            Err(error) => call.refuse(target.append_refusal(&key, error)),
        }
    })))
}

pub(super) async fn in_transaction(
    call: &Call,
    fields: Fields<'_, '_>,
    permit: &Rc<Permit>,
) -> Result<Step, Refusal> {
    let (who, sequence) = (
        transactions::transactor(fields)?,
        transactions::sequence(fields)?,
    );
    let target = Target::new(call, fields, "key", Operation::Write)?;
    // Such an event would lack the producer's sequence that such a topic checks.
    if target.topic.settings.aggregate_replay {
        return Err(Error::from(StreamError::AppendOnly).into());
    }
    let name = transactions::alias(fields, &["expected_version", "version"]);
    let version = required_version(fields, name)?;
    let record = record(fields, version)?;
    let batch = target.batch(&record, transactions::producer(&who, sequence))?;
    let appended = publish::replicate(
        call,
        call.session.caller.topic(&*target.topic.name)?,
        target.stream.number.into(),
        Records::Built(vec![batch]),
        permit,
    )
    .await?;
    let key = record.key.to_vec();
    Ok(Step::Query(call.run(async move |call| {
        let (topic, stream) = (&*target.topic, target.stream);

        match appended.await {
            Ok(_) => Ok(call.line(|line| {
                line.field("transactional_id", escape(&who.id));
                line.field("appended", true).field("topic", &topic.name);
                line.field("partition", stream.number)
                    .field("version", version);
                line.field("state", "open");
            })),
            Err(error @ Error::Stream(_)) => Err(target.append_refusal(&key, error)),
            Err(error) => Err(transactions::refusal(&call, &who, error).await),
        }
    })))
}
