//! STREAM_VERSION, READ_STREAM and READ_STREAM_HISTORY.

use millrace_broker::api::{
    EventSelection, EventStreamHandle, Events, GetStreamVersion, Read, ReadEvents, steps,
};
use millrace_state::Error;
use millrace_wire::splice::Splices;
use millrace_wire::v2::frame::{self, PAYLOAD_BYTES_MAX};
use millrace_wire::v2::{Fields, TypedError, cbv2};
use serde_json::{Value, json};

use super::json::put_snapshot;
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
    call.query(move |call| async move {
        let events = read_events(&call, &stream, selection).await?;
        if events.has_more && !is_paged {
            let reason = "the stream does not fit one reply; give max_events or max_bytes";
            return Err(TypedError::new("stream_requires_pagination")
                .with_reason(reason)
                .into());
        } else if events.has_more {
            envelope["next_version"] = events.next_version.into();
        }

        reply(&call, &stream, events, envelope).await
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
    call.query(move |call| async move {
        let events = read_events(&call, &stream, selection).await?;
        envelope["next_version"] = events.next_version.into();
        reply(&call, &stream, events, envelope).await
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
        size_of: sizer(call, stream),
    };
    call.send(read).await
}

/// Two frames: `envelope`, and the batch of the events.
async fn reply(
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
    let mut out = Vec::new();
    frame::begin(&mut out);
    out.extend_from_slice(envelope.to_string().as_bytes());
    if let Some(snapshot) = events.snapshot {
        out.pop();
        out.extend_from_slice(br#","snapshot":"#);
        put_snapshot(&mut out, &snapshot, &mut steps()).await;
        out.push(b'}');
    }
    let first = call.finish_spliced(out, Splices::default()).await?;
    let mut out = Vec::with_capacity(BATCH_HEADER_BYTES + events.event_bytes);
    frame::begin(&mut out);
    write_batch(call, &mut out, stream, events.batches).await?;
    let second = call
        .finish_spliced(out, Splices::default())
        .await
        .unwrap_or_else(|error| call.refuse(error));
    Ok(first.followed_by(second).holding(events.permit))
}
