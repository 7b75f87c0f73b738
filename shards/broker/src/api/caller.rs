//! The handle that an adapter holds. It carries the caller's identity, and reaches the broker only
//! through typed requests.

use std::rc::Rc;
use std::sync::Arc;

use millrace_model::Permission;
use millrace_replication::Reservation;
use millrace_replication::inflate::Inflater;
use millrace_runtime::{Host, Permit};
use millrace_state::{Error, Operation, Topic};

use super::access::Access;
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
        self.0.check(R::ACCESS).await?;
        if let cost @ 1.. = request.cost(&self.0) {
            self.0.reserve_cost(cost).await;
            // The wait may have been long.
            self.0.admit(R::ACCESS.permissions)?;
        }
        request.run(&self.0).await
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

    /// Fails as [`Caller::send`] would for a request with this [`Request::ACCESS`]. With it, an adapter
    /// can refuse a request before it has read the fields.
    pub fn check(&self, access: Access) -> Result<(), Error> {
        self.0.admit(access.permissions)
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

    /// Whether the caller has `permission`, for replies that list what it may do.
    pub fn has(&self, permission: Permission) -> bool {
        self.0.has(permission)
    }

    /// Whether the caller would get a handle for `operation` on this topic.
    pub fn may(&self, topic: &TopicHandle<Describe>, operation: Operation) -> bool {
        let permission = match operation {
            Operation::Read => Permission::TopicRead,
            Operation::Write => Permission::TopicWrite,
        };
        self.0.has(permission) && self.0.may(topic, operation)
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
