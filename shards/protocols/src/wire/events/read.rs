//! STREAM_VERSION, READ_STREAM and READ_STREAM_HISTORY.

use millrace_broker::api::{
    EventSelection, EventStreamHandle, Events, GetStreamVersion, Read, ReadEvents,
};
use millrace_state::Error;
use millrace_wire::v2::frame::{self, PAYLOAD_BYTES_MAX, Status};
use millrace_wire::v2::{Fields, TypedError, cbv2};
use serde_json::{Value, json};

use super::snapshots::snapshot_json;
use crate::connection::Reply;
use crate::wire::batches::{sizer, write_batch};
use crate::wire::call::{Call, Handled};
use crate::wire::errors::Refusal;
use crate::wire::fields::{event_stream, positive, required_version, within};

pub(super) const EVENTS_MAX: usize = 4096;
const EVENTS_DEFAULT: usize = 256;
const BYTES_MAX: usize = 32 << 20;
const BYTES_DEFAULT: usize = 8 << 20;
/// More than a batch's header takes.
const BATCH_HEADER_BYTES: usize = 1024;

pub fn version(call: &Call, fields: Fields<'_, '_>) -> Handled {
    let stream = event_stream(call, fields, "key")?;
    call.query(async move |call| {
        let request = GetStreamVersion { stream: &stream };
        let version = call.send(request).await?;
        Ok(call.line(|line| _ = line.field("version", version)))
    })
}

fn envelope(stream: &EventStreamHandle<Read>, fields: Fields<'_, '_>) -> Result<Value, TypedError> {
    Ok(json!({
        "status": "OK",
        "topic": stream.topic_name(),
        "key": String::from_utf8_lossy(fields.required_bytes("key")?),
        "partition": stream.partition(),
    }))
}

pub fn stream(call: &Call, fields: Fields<'_, '_>) -> Handled {
    let stream = event_stream(call, fields, "key")?;
    let events_max = within(fields, "max_events", 1..=EVENTS_MAX)?;
    let bytes_max = within(fields, "max_bytes", 1024..=BYTES_MAX)?;
    let is_paged = events_max.or(bytes_max).is_some();
    let (events_default, bytes_default) = match is_paged {
        true => (EVENTS_DEFAULT, BYTES_DEFAULT),
        false => (
            cbv2::RECORDS_MAX as usize,
            PAYLOAD_BYTES_MAX - BATCH_HEADER_BYTES,
        ),
    };
    let selection = EventSelection {
        from_version: positive(fields, "from_version")?.unwrap_or(1),
        to_version: u64::MAX,
        events_max: events_max.unwrap_or(events_default),
        bytes_max: bytes_max.unwrap_or(bytes_default),
        uses_snapshot: true,
    };
    let mut envelope = envelope(&stream, fields)?;
    call.query(|call| async move {
        let events = read_events(&call, &stream, selection).await?;
        if events.has_more && !is_paged {
            let reason = "the stream does not fit one reply; give max_events or max_bytes";
            return Err(TypedError::new("stream_requires_pagination")
                .with_reason(reason)
                .into());
        } else if events.has_more {
            envelope["next_version"] = events.next_version.into();
        }
        if let Some(snapshot) = &events.snapshot {
            envelope["snapshot"] = snapshot_json(snapshot);
        }
        reply(&call, &stream, events, envelope)
    })
}

pub fn history(call: &Call, fields: Fields<'_, '_>) -> Handled {
    let stream = event_stream(call, fields, "key")?;
    let selection = EventSelection {
        from_version: required_version(fields, "from_version")?,
        to_version: positive(fields, "to_version")?.unwrap_or(u64::MAX),
        events_max: within(fields, "max_records", 1..=EVENTS_MAX)?.unwrap_or(EVENTS_DEFAULT),
        bytes_max: within(fields, "max_bytes", 1..=BYTES_MAX)?.unwrap_or(BYTES_DEFAULT),
        uses_snapshot: false,
    };
    if selection.to_version < selection.from_version {
        return Err(fields.invalid("to_version").into());
    }
    let mut envelope = envelope(&stream, fields)?;
    call.query(|call| async move {
        let events = read_events(&call, &stream, selection).await?;
        envelope["next_version"] = events.next_version.into();
        reply(&call, &stream, events, envelope)
    })
}

async fn read_events(
    call: &Call,
    stream: &EventStreamHandle<Read>,
    selection: EventSelection,
) -> Result<Events, Error> {
    let read = ReadEvents {
        stream,
        selection,
        size_of: sizer(stream),
    };
    call.send(read).await
}

/// Two frames: `envelope`, and the batch of the events.
fn reply(
    call: &Call,
    stream: &EventStreamHandle<Read>,
    events: Events,
    mut envelope: Value,
) -> Result<Reply, Refusal> {
    let completeness = if events.is_complete {
        "complete"
    } else {
        "partial"
    };
    envelope["count"] = events.batches.len().into();
    envelope["head_version"] = events.head.into();
    envelope["has_more"] = events.has_more.into();
    envelope["completeness"] = completeness.into();
    let mut reply = call.json(&envelope);
    let start = frame::begin(&mut reply.bytes);
    write_batch(&mut reply.bytes, stream, &events.batches)?;
    call.finish(&mut reply.bytes, start, Status::Ok);
    Ok(reply.holding(events.permit))
}
