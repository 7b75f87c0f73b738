//! The handle that an adapter holds. It carries the caller's identity, and reaches the broker only
//! through typed requests.

use std::rc::Rc;
use std::sync::Arc;

use millrace_model::acl::{AclOperation, Operations, ResourceType};
use millrace_replication::Reservation;
use millrace_replication::inflate::Inflater;
use millrace_runtime::{Host, Permit};
use millrace_state::short_ids::ShortId;
use millrace_state::{Error, Operation, Topic, TopicId};

use super::access::{Access, Names};
use super::handles::{Describe, Mode, TopicHandle, TopicKey};
use super::request::Request;
use super::scope::Scope;
use crate::routing::Routes;

#[derive(Clone)]
pub struct Caller(pub(super) Rc<Scope>);

impl Caller {
    /// Authorizes `request`, reserves its cost, and runs it on this core. The request goes on to other
    /// shards and nodes as it needs to.
    pub async fn send<R: Request>(&self, request: R) -> Result<R::Reply, R::Error> {
        self.0.check(R::ACCESS, request.names()).await?;
        if let cost @ 1.. = request.cost(&self.0) {
            self.0.reserve_cost(cost).await;
            // The wait may have been long.
            self.0.admit(R::ACCESS, request.names())?;
        }
        request.run(&self.0).await
    }

    /// The same caller with memory of its own, for a query that runs beside the connection's others.
    pub fn for_request(&self) -> Self {
        Self(Rc::new(self.0.beside()))
    }

    /// Waits until the connection's running query may hold `bytes` more. A small one never waits.
    /// It keeps them, and the cost of its requests, until [`Caller::take_memory`].
    pub async fn reserve(&self, bytes: usize) {
        self.0.memory.grow(bytes).await;
    }

    /// Waits until the running query holds at least `bytes`, for a reply that may outgrow its cost.
    pub async fn cover(&self, bytes: usize) {
        if let Some(lacking @ 1..) = bytes.checked_sub(self.0.memory.bytes()) {
            self.reserve(lacking).await;
        }
    }

    /// Whether a request is waiting for the memory that others hold.
    pub fn is_memory_contended(&self) -> bool {
        self.0.router.context.work_memory.is_contended()
    }

    /// Whether the running query is so large that others may be waiting for it to end.
    pub fn holds_memory(&self) -> bool {
        self.0.memory.is_large()
    }

    /// Gives what the running query has reserved, for its reply to hold. One that is about to wait
    /// for other clients drops it first.
    pub fn take_memory(&self) -> Option<Permit> {
        self.0.cost.set(0);
        self.0.memory.take()
    }

    /// For a request that runs beside the connection's query, as a write does.
    pub fn reservation(&self) -> Reservation {
        self.0.router.context.work_memory.reservation()
    }

    /// Fails if [`Caller::send`] would for every request with this [`Request::ACCESS`]. With it, an
    /// adapter can refuse a request before it has checked the fields. `names` is for the audit log.
    pub fn check<'a>(
        &self,
        access: Access,
        names: impl FnOnce() -> Names<'a>,
    ) -> Result<(), Error> {
        self.0.admit_to_some(access.needs, names).map(drop)
    }

    /// Waits a moment on a node whose users and policies may be as old as its last run, and then fails.
    pub async fn wait_for_rights(&self) -> Result<(), Error> {
        self.0.wait_for_rights().await
    }

    /// The topic, if the caller may use it as `M` says.
    pub fn topic<'a, M: Mode>(
        &self,
        key: impl Into<TopicKey<'a>>,
    ) -> Result<TopicHandle<M>, Error> {
        TopicHandle::open(&self.0, key.into())
    }

    /// As [`Caller::topic`], for the topic of a partition, with that partition's number. Anyone can
    /// guess an id, so a refusal does not name the topic.
    pub fn topic_at<M: Mode>(&self, id: ShortId) -> Result<(TopicHandle<M>, u32), Error> {
        let catalog = self.0.router.catalog();
        let found = catalog.partition_by_short_id(id);
        let (topic, number) = found.map_or((TopicId(0), 0), |(topic, at)| (topic.id, at));
        Ok((
            self.topic(TopicKey::Uuid(self.0.router.topic_uuid(topic)))?,
            number,
        ))
    }

    /// The nodes and the lanes' leaders as they are now, for redirects and leader epochs.
    pub fn routes(&self) -> Routes {
        self.0.router.routes()
    }

    /// The [`TopicHandle::uuid`] of a topic that a reply names.
    pub fn topic_uuid(&self, topic: &Topic) -> u128 {
        self.0.router.topic_uuid(topic.id)
    }

    /// `None` is anonymous.
    pub fn user_name(&self) -> Option<Arc<str>> {
        self.0.user().map(|user| user.name.clone())
    }

    /// What the caller's ACLs allow on a group, a transactional id or the cluster, or on the name
    /// of a topic. It is for replies that list that.
    pub fn operations(&self, resource: ResourceType, name: &str) -> Operations {
        match resource {
            ResourceType::Cluster => self.0.rights().on_cluster(),
            _ => self.0.rights().on(resource, name),
        }
    }

    /// The same for a topic, less what its policy takes away.
    pub fn operations_on(&self, topic: &TopicHandle<Describe>) -> Operations {
        let barred = [Operation::Read, Operation::Write].into_iter();
        let barred = barred.filter(|operation| !self.0.may(topic, *operation));
        barred.fold(
            self.operations(ResourceType::Topic, &topic.name),
            |all, it| all.without(Operations::one(it.into())),
        )
    }

    pub fn may_read_some_topic(&self) -> bool {
        (self.0.rights().on_some(ResourceType::Topic)).has(AclOperation::Read)
    }

    /// Whether Kafka's Metadata creates the topics that it names, for callers who may.
    pub fn auto_creates_topics(&self) -> bool {
        self.0.router.options.kafka_auto_create_topics
    }

    /// The same for RocketMQ's clients.
    pub fn rocketmq_creates_topics(&self) -> bool {
        self.0.router.options.rocketmq_auto_create_topics
    }

    /// `broker.max_decompressed_size`, if it is set.
    pub fn decompressed_bytes_max(&self) -> Option<usize> {
        self.0.router.options.decompressed_bytes_max
    }

    pub fn has_authentication(&self) -> bool {
        self.0.has_authentication()
    }

    /// Whether the client has gone, or the broker is stopping.
    pub fn is_hung_up(&self) -> bool {
        self.0.is_hung_up()
    }

    /// The shard's clock, randomness and tasks.
    pub fn host(&self) -> &dyn Host {
        &*self.0.router.host
    }

    /// Decompresses in slices, and within the shard's memory.
    pub fn inflater(&self) -> &Inflater {
        &self.0.services().fetcher.inflater
    }

    /// Counts that the limit with this configuration key was met, and returns how often it has been.
    pub fn note_limit(&self, key: &str) -> u64 {
        self.0.router.context.limits.note(key)
    }
}
