//! Proving that a stream can be replayed from its first event, on a topic with `aggregate_replay`.

use std::ops::RangeInclusive;
use std::rc::Rc;

use millrace_model::Offset;
use millrace_model::acl::AclOperation;
use millrace_model::event::header;
use millrace_replication::STORED_BYTES_MAX;
use millrace_state::Error;

use super::handle::EventStreamHandle;
use super::read::{Events, JSON_RATIO, ReadEvents};
use crate::api::access::{Access, Need};
use crate::api::handles::Read;
use crate::api::request::Request;
use crate::api::scope::Scope;
use crate::services::events::{CountRetained, EventPosition, EventSelection};
use crate::services::records::Stored;

/// The most that one range may have.
const RANGE_BYTES_MAX: usize = 8 << 20;

/// A stream of a topic with `aggregate_replay`.
pub struct ReplayHandle(EventStreamHandle<Read>);

impl ReplayHandle {
    /// `None` unless the stream's topic has that setting.
    pub fn new(stream: &EventStreamHandle<Read>) -> Option<Self> {
        (stream.topic.settings.aggregate_replay).then(|| Self(stream.clone()))
    }
}

/// What is retained of a stream.
#[derive(Debug)]
pub struct ReplayProof {
    /// The first and the last retained event. Both are zero if there is none.
    pub first: EventPosition,
    pub last: EventPosition,
    /// Their ids, unless they cannot be read.
    pub first_id: Option<String>,
    pub last_id: Option<String>,
    pub count: u64,
    /// Whether the first is version 1.
    pub is_from_one: bool,
    /// Whether no version is missing from the first to the stream's head, and that is as expected.
    pub is_unbroken: bool,
    /// The end offset of the stream's partition.
    pub end_offset: Offset,
}

/// Why a stream cannot be replayed.
#[derive(Clone, Copy, Debug)]
pub enum ReplayGap {
    /// It has never had an event.
    NoEvents,
    /// Its first events are no longer kept.
    Retention,
    /// A later version is missing, or the last is not the one expected.
    Sequence,
}

#[derive(Debug, thiserror::Error)]
pub enum ReplayError {
    /// Rebuild the state from a snapshot.
    #[error("the stream cannot be replayed from its first event")]
    Gap {
        gap: ReplayGap,
        proof: Box<ReplayProof>,
    },
    /// Ask for a range that ends before `next_version`.
    #[error("the range is too large or passes the stream's end at version {next_version}")]
    RangeIncomplete {
        next_version: u64,
        proof: Box<ReplayProof>,
    },
    #[error(transparent)]
    Other(#[from] Error),
}

/// Proves that a stream has every version from 1 to its head.
pub struct ProveReplay<'a> {
    pub stream: &'a ReplayHandle,
    /// The version that the head must have.
    pub expected_last: Option<u64>,
}

impl Request for ProveReplay<'_> {
    const ACCESS: Access = Access::needs(&[Need::some_topic(AclOperation::Read)]);
    type Reply = ReplayProof;
    type Error = ReplayError;

    async fn run(self, scope: &Rc<Scope>) -> Result<ReplayProof, ReplayError> {
        let (handle, stream) = (&self.stream.0, self.stream.0.location.id());
        let retained = handle.ask(scope, CountRetained { stream }).await?;
        let first_id = event_id(scope, handle, retained.first).await?;
        let last_id = event_id(scope, handle, retained.last).await?;
        let (first, last) = (
            retained.first.unwrap_or_default(),
            retained.last.unwrap_or_default(),
        );
        let proof = ReplayProof {
            is_from_one: first.version == 1 && first_id.is_some(),
            is_unbroken: last_id.is_some()
                && retained.count.checked_sub(1) == last.version.checked_sub(first.version)
                && last.version == retained.head
                && self.expected_last.is_none_or(|it| it == last.version),
            first,
            last,
            first_id,
            last_id,
            count: retained.count,
            end_offset: retained.extent.end,
        };
        let gap = match (proof.is_from_one, proof.is_unbroken) {
            _ if retained.head == 0 => ReplayGap::NoEvents,
            (false, _) => ReplayGap::Retention,
            (true, false) => ReplayGap::Sequence,
            (true, true) => return Ok(proof),
        };
        let proof = Box::new(proof);
        Err(ReplayError::Gap { gap, proof })
    }
}

fn select(versions: RangeInclusive<u64>, events_max: usize) -> EventSelection {
    EventSelection {
        from_version: *versions.start(),
        to_version: *versions.end(),
        events_max,
        bytes_max: RANGE_BYTES_MAX,
        uses_snapshot: false,
    }
}

/// `None` if that event cannot be read.
async fn event_id(
    scope: &Rc<Scope>,
    stream: &EventStreamHandle<Read>,
    position: Option<EventPosition>,
) -> Result<Option<String>, Error> {
    let Some(EventPosition { version, .. }) = position else {
        return Ok(None);
    };
    let read = ReadEvents {
        stream,
        selection: select(version..=version, 1),
        size_of: async |stored: &Stored| Ok(stored.batch.len()),
    };
    let events = read.run(scope).await?;
    let Some(stored) = events.batches.first() else {
        return Ok(None);
    };
    let batch = stored.batch();
    let plain = scope
        .services()
        .fetcher
        .inflater
        .inflate_batch(&batch, STORED_BYTES_MAX)
        .await
        .map_err(Error::damaged)?;
    let id = batch.records_in(&plain).flatten().next().map(|mut record| {
        let header = record.headers.find(|(name, _)| *name == header::EVENT_ID);
        String::from_utf8_lossy(header.and_then(|(_, id)| id).unwrap_or_default()).into_owned()
    });
    Ok(id)
}

/// [`ProveReplay`], and then reads every one of `versions`, or fails.
pub struct ReadReplayRange<'a, F> {
    pub stream: &'a ReplayHandle,
    pub versions: RangeInclusive<u64>,
    pub events_max: usize,
    /// As for [`ReadEvents`].
    pub size_of: F,
}

pub struct ReplayRange {
    pub proof: ReplayProof,
    pub events: Events,
}

impl<F: AsyncFnMut(&Stored) -> Result<usize, Error>> Request for ReadReplayRange<'_, F> {
    const ACCESS: Access = Access::needs(&[Need::some_topic(AclOperation::Read)]);
    type Reply = ReplayRange;
    type Error = ReplayError;

    async fn run(self, scope: &Rc<Scope>) -> Result<ReplayRange, ReplayError> {
        let prove = ProveReplay {
            stream: self.stream,
            expected_last: None,
        };
        let proof = prove.run(scope).await?;
        let selection = select(self.versions, self.events_max);
        let read = ReadEvents {
            stream: &self.stream.0,
            selection,
            size_of: self.size_of,
        };
        let events = read.read(scope, JSON_RATIO).await?;
        match events.is_complete && events.next_version > selection.to_version {
            true => Ok(ReplayRange { proof, events }),
            false => Err(ReplayError::RangeIncomplete {
                next_version: events.next_version,
                proof: Box::new(proof),
            }),
        }
    }
}
