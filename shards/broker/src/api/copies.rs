//! Copying a message that a group has failed on to that group's retry or dead-letter topic.
//!
//! It takes the rights that reading the message took, and none to create or write. The copy is safe
//! because its topic is first closed to all who may not read its source.

use std::rc::Rc;

use millrace_runtime::Permit;
use millrace_state::group_topics::GroupTopic;
use millrace_state::{Error, LaneId, PartitionId};

use super::access::{Access, Names};
use super::caller::Caller;
use super::handles::{Read, TopicHandle};
use super::publish::{Acks, Publish, PublishError, Publishing, Records};
use super::pulls::CONSUME;
use super::queues::queue_user;
use super::request::Request;
use super::scope::Scope;
use crate::lane::{Holding, NewBatch};
use crate::routing::Routing;
use crate::services::catalog::PrepareGroupTopic;
use crate::services::timers::find_timers;

impl Caller {
    /// The most that a client may send as its own copy of a record of `source`.
    pub fn copy_bytes_max(&self, source: &TopicHandle<Read>) -> usize {
        let sizes = self.0.router.options.wire_sizes(&source.settings);
        sizes.record_bytes_max
    }
}

/// Appends a copy to the first partition of a group's topic, which is made if need be. The reply has
/// that partition. A retry is a timer.
pub struct PublishCopy<'a> {
    pub group: &'a str,
    pub kind: GroupTopic,
    pub source: &'a TopicHandle<Read>,
    /// Uncompressed.
    pub batch: NewBatch,
    /// Its memory, which is held until it is stored.
    pub permit: &'a Rc<Permit>,
}

impl Request for PublishCopy<'_> {
    const ACCESS: Access = CONSUME;
    type Reply = (PartitionId, Publishing);
    type Error = PublishError;

    fn names(&self) -> Names<'_> {
        Names::group(self.group)
    }

    async fn run(mut self, scope: &Rc<Scope>) -> Result<Self::Reply, PublishError> {
        let (router, kind, group, source) = (&scope.router, self.kind, self.group, self.source);
        let find = || router.catalog().group_topic(kind, group, source).cloned();
        if find().is_none() {
            let call = PrepareGroupTopic {
                kind,
                group: group.into(),
                source: source.id,
                user: queue_user(scope),
            };
            let prepared = router.ask(LaneId::CATALOG, call).await;
            let detail = format_args!("source={}", source.name);
            scope.audit_change("group.retry-topic", &kind.name(group), detail, &prepared);
            prepared?;
        }
        let topic = find().ok_or(Error::NotReady)?;
        if kind == GroupTopic::Retries {
            find_timers(&router.context, &mut self.batch, source, Holding::All).await?;
        }
        let partition = topic.partition(0)?.id;
        let publish = Publish {
            topic: TopicHandle::authorized(scope, topic),
            partition: 0,
            records: Records::Built(vec![self.batch]),
            transactional_id: None,
            acks: Acks::All,
            routing: Routing::Forward,
            permit: self.permit,
        };
        Ok((partition, publish.run(scope).await?))
    }
}
