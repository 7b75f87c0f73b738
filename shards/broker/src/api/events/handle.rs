//! Proof that a caller may use one event stream.

use millrace_state::Error;

use crate::api::handles::{Mode, TopicHandle};
use crate::api::scope::Scope;
use crate::routing::Call;
use crate::services::events::{EventStream, check_event_sourcing};

impl<M> TopicHandle<M> {
    /// Fails unless the topic holds event streams.
    pub fn check_event_sourcing(&self) -> Result<(), Error> {
        check_event_sourcing(self)
    }
}

/// The stream of one key in a topic. It need have no events yet.
#[derive(Clone)]
pub struct EventStreamHandle<M> {
    pub(super) topic: TopicHandle<M>,
    pub(super) location: EventStream,
}

impl<M: Mode> EventStreamHandle<M> {
    pub fn new(topic: TopicHandle<M>, key: &[u8]) -> Result<Self, Error> {
        let location = EventStream::of(&topic, key)?;
        Ok(Self { topic, location })
    }

    pub fn topic_name(&self) -> &str {
        &self.topic.name
    }

    /// The partition that the key hashes to.
    pub fn partition(&self) -> u32 {
        self.location.partition
    }

    pub(super) async fn ask<C: Call>(&self, scope: &Scope, call: C) -> Result<C::Reply, Error> {
        let reply = scope.router.ask(self.location.place.lane, call).await;
        reply.map_err(|error| self.topic.explain(scope, error))
    }
}
