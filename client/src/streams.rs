//! The event store: streams of versioned events on a topic with `event_sourcing=true`.

use bytes::Bytes;
use millrace_wire::v2::{Command, OkLine, RequestWriter, cbv2};
use serde::{Deserialize, Serialize};

use crate::error::Error;
use crate::pool::{Pool, Repeat};

const PAGE_EVENTS: u32 = 4096;
const PAGE_BYTES: u32 = 4 << 20;

/// An event to append.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Event<'a> {
    payload: &'a [u8],
    event_type: Option<&'a str>,
    schema_version: Option<u32>,
    metadata: Option<&'a str>,
    id: Option<&'a str>,
}

impl<'a> Event<'a> {
    /// An event with this payload, which must not be empty.
    pub fn new(payload: &'a (impl AsRef<[u8]> + ?Sized)) -> Self {
        Self {
            payload: payload.as_ref(),
            ..Self::default()
        }
    }

    /// Sets the application's name for this kind of event.
    pub fn event_type(mut self, event_type: &'a str) -> Self {
        self.event_type = Some(event_type);
        self
    }

    /// Sets the version of the payload's schema. Default: 1.
    pub fn schema_version(mut self, schema_version: u32) -> Self {
        self.schema_version = Some(schema_version);
        self
    }

    /// Sets free-form data beside the payload.
    pub fn metadata(mut self, metadata: &'a str) -> Self {
        self.metadata = Some(metadata);
        self
    }

    /// Names the event within its stream, so that an append whose answer was lost is sent again
    /// and stored once. A topic with `aggregate_replay` requires it.
    pub fn id(mut self, id: &'a str) -> Self {
        self.id = Some(id).filter(|id| !id.is_empty());
        self
    }

    pub(crate) fn write_fields(&self, request: &mut RequestWriter<'_>) {
        request
            .bytes("message", self.payload)
            .optional("event_id", self.id)
            .optional("event_type", self.event_type)
            .optional("schema_version", self.schema_version)
            .optional("metadata", self.metadata);
    }
}

/// Where an event was stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Appended {
    /// Its version, which is now its stream's.
    pub version: u64,
    /// The partition of its stream.
    pub partition: u32,
    /// Its place there.
    pub offset: u64,
}

/// An event that was read.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct StoredEvent {
    /// Its place in its stream, from 1.
    pub version: u64,
    /// Its place in its partition.
    pub offset: u64,
    /// Milliseconds since the Unix epoch.
    pub timestamp: i64,
    /// Empty if it was given none, like `metadata` and `id`.
    pub event_type: String,
    /// The version of the payload's schema.
    pub schema_version: u32,
    /// Free-form data beside the payload.
    pub metadata: String,
    /// Its name within its stream.
    pub id: String,
    /// What happened.
    pub payload: Bytes,
}

/// A stream's state at one version, as its application wrote it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Snapshot {
    /// The last event that it covers.
    pub version: u64,
    /// The state.
    pub payload: String,
}

/// Some of a stream's events, in order.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct StreamPage {
    /// If set, the events follow it.
    pub snapshot: Option<Snapshot>,
    /// The events.
    pub events: Vec<StoredEvent>,
    /// The stream's version when it was read.
    pub version: u64,
    /// Where the next page starts, unless this is the last.
    pub next_version: Option<u64>,
    /// False if some of the events that belong here are no longer kept.
    pub is_complete: bool,
}

/// That every event of a stream is kept, from version 1 on.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct ReplayProof {
    /// The stream's partition.
    pub partition: u32,
    /// How many events it has, which is also its version.
    pub event_count: u64,
    /// The offset of the first.
    pub first_offset: u64,
    /// The offset of the last.
    pub last_offset: u64,
    /// The id of the first.
    pub first_event_id: String,
    /// The id of the last.
    pub last_event_id: String,
}

/// The JSON that follows `OK name=`.
fn json_field<T: serde::de::DeserializeOwned>(reply: &[u8], name: &str) -> Result<T, Error> {
    let json = reply.strip_prefix(format!("OK {name}=").as_bytes());
    serde_json::from_slice(json.unwrap_or_default()).map_err(Error::protocol)
}

pub(crate) async fn append_event(
    pool: &Pool,
    topic: &str,
    key: &str,
    version: u64,
    event: Event<'_>,
) -> Result<Appended, Error> {
    let repeat = event.id.map_or(Repeat::IfNotAccepted, |_| Repeat::Always);
    let reply = pool.call(Command::APPEND_STREAM, repeat, |request| {
        request
            .field("topic", topic)
            .field("key", key)
            .field("version", version);
        event.write_fields(request);
        if event.id.is_some() {
            // The id makes a retry safe, so there is no sequence to check.
            request.field("producerId", "millrace").field("seqNum", 0);
        }
    });
    let reply = reply.await?;
    let line = OkLine::decode(&reply)?;
    Ok(Appended {
        version: line.parse("version")?,
        partition: line.parse("partition")?,
        offset: line.parse("offset")?,
    })
}

pub(crate) async fn read_stream(
    pool: &Pool,
    topic: &str,
    key: &str,
    from_version: u64,
) -> Result<StreamPage, Error> {
    read_events(pool, Command::READ_STREAM, |request| {
        request.field("topic", topic).field("key", key);
        request
            .field("from_version", from_version)
            .field("max_events", PAGE_EVENTS);
    })
    .await
}

pub(crate) async fn read_history(
    pool: &Pool,
    topic: &str,
    key: &str,
    from_version: u64,
    to_version: Option<u64>,
) -> Result<StreamPage, Error> {
    read_events(pool, Command::READ_STREAM_HISTORY, |request| {
        request.field("topic", topic).field("key", key);
        request
            .field("from_version", from_version)
            .optional("to_version", to_version);
        request.field("max_records", PAGE_EVENTS);
    })
    .await
}

async fn read_events(
    pool: &Pool,
    command: Command,
    fields: impl FnOnce(&mut RequestWriter<'_>),
) -> Result<StreamPage, Error> {
    #[derive(Deserialize)]
    struct Envelope {
        snapshot: Option<Snapshot>,
        head_version: u64,
        has_more: bool,
        next_version: Option<u64>,
        completeness: String,
    }
    let mut payload = Vec::new();
    fields(RequestWriter::new(&mut payload).field("max_bytes", PAGE_BYTES));
    let [envelope, batch] = pool.call_raw(command, Repeat::Always, &payload).await?;
    let envelope: Envelope = serde_json::from_slice(&envelope).map_err(Error::protocol)?;
    let text = |bytes| String::from_utf8_lossy(bytes).into_owned();
    let mut events = Vec::new();
    for record in cbv2::Batch::decode(&batch)?.records() {
        let record = record?;
        events.push(StoredEvent {
            version: record.aggregate_version,
            offset: record.offset,
            timestamp: record.timestamp,
            event_type: text(record.event_type),
            schema_version: record.schema_version,
            metadata: text(record.metadata),
            id: text(record.event_id),
            payload: batch.slice_ref(record.payload),
        });
    }
    Ok(StreamPage {
        snapshot: envelope.snapshot,
        events,
        version: envelope.head_version,
        next_version: envelope.next_version.filter(|_| envelope.has_more),
        is_complete: envelope.completeness == "complete",
    })
}

pub(crate) async fn read_snapshot(
    pool: &Pool,
    topic: &str,
    key: &str,
) -> Result<Option<Snapshot>, Error> {
    let reply = pool.call(Command::READ_SNAPSHOT, Repeat::Always, |request| {
        request.field("topic", topic).field("key", key);
    });
    json_field(&reply.await?, "snapshot")
}

pub(crate) async fn prove_stream(
    pool: &Pool,
    topic: &str,
    key: &str,
) -> Result<ReplayProof, Error> {
    let reply = pool.call(Command::AGGREGATE_REPLAY_PROOF, Repeat::Always, |request| {
        request.field("topic", topic).field("match_id", key);
    });
    json_field(&reply.await?, "proof")
}
