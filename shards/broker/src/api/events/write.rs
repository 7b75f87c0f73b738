//! Appending events, and saving snapshots.

use std::rc::Rc;

use millrace_model::Offset;
use millrace_model::acl::AclOperation;
use millrace_replication::inflate::steps;
use millrace_replication::key_index;
use millrace_runtime::{Permit, Task};
use millrace_state::Error;
use millrace_state::producers::Producer;
use millrace_state::settings::Durability;
use millrace_state::streams::{Identity, StreamError};

use super::handle::EventStreamHandle;
use crate::api::access::{Access, Need};
use crate::api::handles::{TopicHandle, Write};
use crate::api::publish::{Acks, Publish, PublishError, Publishing, Records};
use crate::api::request::Request;
use crate::api::scope::Scope;
use crate::lane::NewBatch;
use crate::routing::Routing;
use crate::services::events::{EventStream, StoreSnapshot, StoredSnapshot};

/// Appends one event as `version` of the stream of `key`, whose version must be one less. Like a
/// [`Publish`], it is answered once the event has its place in the caller's order of writes.
///
/// A topic with `aggregate_replay` takes only events with an id, from a [`Producer::Named`].
pub struct AppendEvent<'a> {
    pub topic: TopicHandle<Write>,
    pub key: &'a [u8],
    pub version: u64,
    pub id: Option<EventId<'a>>,
    /// An uncompressed batch of the event's one record, as for [`Records::Built`].
    pub batch: Vec<u8>,
    pub producer: Producer<Box<str>>,
    /// The request's memory, which is held until the event is stored.
    pub permit: &'a Rc<Permit>,
}

/// An event's id, and the content that a retry with that id must repeat.
pub struct EventId<'a> {
    pub id: &'a [u8],
    pub payload_digest: &'a [u8],
    pub event_type: &'a [u8],
    pub metadata: &'a [u8],
    pub schema_version: u32,
}

impl EventId<'_> {
    async fn hash(&self, key: &[u8]) -> Identity {
        let (version, steps) = (self.schema_version.to_le_bytes(), &mut steps());
        let content = key_index::digest_in_steps(
            &[
                self.payload_digest,
                self.event_type,
                self.metadata,
                &version,
            ],
            steps,
        )
        .await;
        Identity {
            id: key_index::event_id_key(key, self.id),
            content: content as u64,
        }
    }
}

/// An append that is under way.
pub struct AppendingEvent {
    /// The partition that the key hashes to.
    pub partition: u32,
    publishing: Publishing,
    has_aggregate_replay: bool,
}

impl AppendingEvent {
    /// The event's offset, once it is replicated.
    pub async fn offset(self) -> Result<Offset, Error> {
        match self.publishing.await {
            Ok(written) => Ok(written.last_offset),
            // Every event there has an id, so a version that is taken has another event.
            Err(Error::Stream(StreamError::VersionConflict { current, expected }))
                if self.has_aggregate_replay && expected <= current =>
            {
                Err(StreamError::IdentityConflict { current, expected }.into())
            }
            Err(error) => Err(error),
        }
    }
}

impl Request for AppendEvent<'_> {
    const ACCESS: Access = Publish::ACCESS;
    type Reply = AppendingEvent;
    type Error = PublishError;

    async fn run(mut self, scope: &Rc<Scope>) -> Result<AppendingEvent, PublishError> {
        let stream = EventStream::of(&self.topic, self.key)?;
        let has_aggregate_replay = self.topic.settings.aggregate_replay;
        match &mut self.producer {
            _ if !has_aggregate_replay => {}
            Producer::Named { idempotent, .. } if self.id.is_some() => *idempotent = true,
            _ => return Err(Error::from(StreamError::AppendOnly).into()),
        }
        let mut batch = NewBatch::new(self.batch, 1, self.producer);
        let identity = match self.id {
            Some(id) => Some(id.hash(self.key).await),
            None => None,
        };
        batch.event = Some(stream.event(self.version, identity));
        let publish = Publish {
            topic: self.topic,
            partition: stream.partition.into(),
            records: Records::Built(vec![batch]),
            transactional_id: None,
            acks: Acks::All,
            routing: Routing::Forward,
            permit: self.permit,
        };
        Ok(AppendingEvent {
            partition: stream.partition,
            publishing: publish.run(scope).await?,
            has_aggregate_replay,
        })
    }
}

/// Makes `payload` the stream's snapshot, unless it has one of a later version. The reply stores it, once
/// polled.
pub struct SaveSnapshot<'a> {
    pub stream: EventStreamHandle<Write>,
    pub version: u64,
    pub payload: &'a str,
    /// The request's memory, which is held until the snapshot is stored.
    pub permit: &'a Rc<Permit>,
}

/// Why a snapshot was refused before it reached its lane.
#[derive(Debug, thiserror::Error)]
pub enum SnapshotError {
    /// Make it smaller, or raise the topic's limit.
    #[error("the snapshot has {bytes} bytes, and its topic takes at most {bytes_max}")]
    TooLarge { bytes: usize, bytes_max: usize },
    #[error(transparent)]
    Other(#[from] Error),
}

impl Request for SaveSnapshot<'_> {
    const ACCESS: Access = Access::needs(&[Need::some_topic(AclOperation::Write)]);
    type Reply = Task<Result<(), Error>>;
    type Error = SnapshotError;

    async fn run(self, scope: &Rc<Scope>) -> Result<Self::Reply, SnapshotError> {
        let (stream, bytes) = (self.stream, self.payload.len());
        let sizes = scope.router.options.kafka_sizes(&stream.topic.settings);
        let bytes_max = sizes.record_bytes_max;
        if bytes > bytes_max {
            return Err(SnapshotError::TooLarge { bytes, bytes_max });
        }
        scope.charge_write(&stream.topic, bytes, Durability::Replicated)?;
        let call = StoreSnapshot {
            stream: stream.location.id(),
            snapshot: StoredSnapshot {
                version: self.version,
                payload: self.payload.to_owned(),
            },
        };
        let (scope, permit) = (scope.clone(), self.permit.clone());
        Ok(Box::pin(async move {
            let saved = stream.ask(&scope, call).await;
            drop(permit);
            saved
        }))
    }
}
