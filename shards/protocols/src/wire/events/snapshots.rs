//! SAVE_SNAPSHOT and READ_SNAPSHOT.

use std::rc::Rc;

use millrace_broker::api::{EventSelection, ReadEvents, SaveSnapshot, SnapshotError, steps};
use millrace_runtime::Permit;
use millrace_wire::splice::Splices;
use millrace_wire::v2::{Fields, OkWriter, TypedError, frame};

use super::json::put_snapshot;
use crate::wire::batches::sizer;
use crate::wire::call::{Call, Handled};
use crate::wire::fields::{event_stream, required_version};

pub async fn save(call: &Call, fields: Fields<'_, '_>, permit: &Rc<Permit>) -> Handled {
    let stream = event_stream(call, fields, "key")?;
    let (partition, version) = (stream.partition(), required_version(fields, "version")?);
    let save = SaveSnapshot {
        stream,
        version,
        payload: fields.required_text("message")?,
        permit,
    };
    let saved = match call.send(save).await {
        Ok(saved) => saved,
        Err(SnapshotError::Other(error)) => return Err(error.into()),
        Err(SnapshotError::TooLarge { bytes, bytes_max }) => {
            let error = TypedError::new("record_too_large").with("size", bytes);
            return Err(error.with("maximum", bytes_max).into());
        }
    };
    call.query(async move |call| {
        saved.await?;
        Ok(call.line(|line| _ = line.field("version", version).field("partition", partition)))
    })
}

pub fn read(call: &Call, fields: Fields<'_, '_>) -> Handled {
    let stream = event_stream(call, fields, "key")?;
    let selection = EventSelection {
        from_version: 1,
        to_version: 0,
        events_max: 0,
        bytes_max: 0,
        uses_snapshot: true,
    };
    call.query(async move |call| {
        let read = ReadEvents {
            stream: &stream,
            selection,
            size_of: sizer(&call, &stream),
        };
        let events = call.send(read).await?;
        let mut out = Vec::new();
        frame::begin(&mut out);
        OkWriter::new(&mut out).field("snapshot", "");
        match &events.snapshot {
            Some(snapshot) => put_snapshot(&mut out, snapshot, &mut steps()).await,
            None => out.extend_from_slice(b"null"),
        }
        Ok(call
            .finish_spliced(out, Splices::default())
            .await?
            .holding(events.permit))
    })
}
