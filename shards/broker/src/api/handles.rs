//! Proof that a caller may use a topic. A request that acts on one takes its handle, which an
//! adapter gets from [`Caller::topic`](super::Caller::topic) or in a reply, and cannot make.

use std::marker::PhantomData;
use std::ops::Deref;
use std::sync::Arc;

use millrace_model::acl::{AclOperation, ResourceType};
use millrace_state::topics::RESERVED_NAME;
use millrace_state::{Error, Operation, Topic, TopicId};

use super::access::{Names, Need};
use super::authorize::refusal;
use super::scope::Scope;

/// What a handle allows.
pub trait Mode {
    const OPERATION: AclOperation;
}

/// Reading a topic's records, and keeping a position in them.
#[derive(Clone, Copy, Debug)]
pub struct Read;

/// Writing records.
#[derive(Clone, Copy, Debug)]
pub struct Write;

/// Seeing a topic's name, routes and offsets, as its readers and writers may.
#[derive(Clone, Copy, Debug)]
pub struct Describe;

/// Seeing a topic's settings.
#[derive(Clone, Copy, Debug)]
pub struct DescribeConfigs;

/// Adding partitions.
#[derive(Clone, Copy, Debug)]
pub struct Alter;

impl Mode for Alter {
    const OPERATION: AclOperation = AclOperation::Alter;
}

impl Mode for Read {
    const OPERATION: AclOperation = AclOperation::Read;
}

impl Mode for Write {
    const OPERATION: AclOperation = AclOperation::Write;
}

impl Mode for Describe {
    const OPERATION: AclOperation = AclOperation::Describe;
}

impl Mode for DescribeConfigs {
    const OPERATION: AclOperation = AclOperation::DescribeConfigs;
}

/// How a request names a topic.
#[derive(Clone, Copy, Debug)]
pub enum TopicKey<'a> {
    Name(&'a str),
    /// Its [`TopicHandle::uuid`]. One that no topic has fails as a missing topic with an empty name.
    Uuid(u128),
}

impl<'a> From<&'a str> for TopicKey<'a> {
    fn from(name: &'a str) -> Self {
        Self::Name(name)
    }
}

/// A topic as it was when the caller was authorized for it.
#[derive(Clone, Debug)]
pub struct TopicHandle<M> {
    pub(super) topic: Arc<Topic>,
    uuid: u128,
    mode: PhantomData<M>,
}

impl<M: Mode> TopicHandle<M> {
    /// The name is authorized first, so that a caller without the right cannot tell what exists.
    pub(super) fn open(scope: &Scope, key: TopicKey<'_>) -> Result<Self, Error> {
        if !scope.router.knows_rights.get() {
            return Err(Error::NotReady);
        }
        let (resource, operation) = (ResourceType::Topic, M::OPERATION);
        let name = match key {
            TopicKey::Name(name) => Some(name),
            TopicKey::Uuid(_) => None,
        };
        let rights = scope.admit_to_some(&[Need::some_topic(operation)], || Names {
            topic: name,
            ..Names::default()
        })?;
        let is_allowed = |name| rights.on(resource, name).has(operation);
        let catalog = scope.router.context.catalog.borrow();
        let topic = match key {
            TopicKey::Name(name) if !is_allowed(name) => {
                return Err(scope.refuse(resource, operation, name));
            }
            TopicKey::Name(name @ RESERVED_NAME) if operation == AclOperation::Write => {
                return Err(Error::ReservedTopic { topic: name.into() });
            }
            TopicKey::Name(name) => catalog.topic(name)?,
            TopicKey::Uuid(uuid) => match catalog
                .topic_by_id(TopicId(uuid as u64))
                .filter(|it| scope.router.topic_uuid(it.id) == uuid)
            {
                Some(topic) => topic,
                None if catalog.may_lag => return Err(Error::NotReady),
                None => {
                    return Err(Error::TopicNotFound {
                        topic: String::new(),
                    });
                }
            },
        };
        let passes = match operation {
            AclOperation::Read => rights.passes(&catalog, topic, Operation::Read),
            AclOperation::Write => rights.passes(&catalog, topic, Operation::Write),
            _ => !rights.is_hidden(&catalog, topic),
        };
        if passes && (name.is_some() || is_allowed(&topic.name)) {
            return Ok(Self::authorized(scope, topic.clone()));
        }
        let error = scope.refuse(resource, operation, &topic.name);
        Err(match key {
            // A caller that gave only an id must not learn the name from its refusal.
            TopicKey::Uuid(uuid) => refusal(resource, operation, &format!("{uuid:032x}")),
            TopicKey::Name(_) => error,
        })
    }

    /// For a topic that the request has authorized by other means, such as one that it has made.
    pub(super) fn authorized(scope: &Scope, topic: Arc<Topic>) -> Self {
        Self {
            uuid: scope.router.topic_uuid(topic.id),
            topic,
            mode: PhantomData,
        }
    }

    /// Names this life of the topic: never zero, and unlike any of another cluster.
    pub fn uuid(&self) -> u128 {
        self.uuid
    }

    /// Whoever may read or write a topic may see its offsets.
    pub fn to_describe(&self) -> TopicHandle<Describe> {
        TopicHandle {
            topic: self.topic.clone(),
            uuid: self.uuid,
            mode: PhantomData,
        }
    }

    /// See [`explain`].
    pub(super) fn explain(&self, scope: &Scope, error: Error) -> Error {
        explain(scope, self, error)
    }
}

impl<M> Deref for TopicHandle<M> {
    type Target = Topic;

    fn deref(&self) -> &Topic {
        &self.topic
    }
}

/// A partition that is gone was deleted with its topic, unless the topic is still there.
pub(super) fn explain(scope: &Scope, topic: &Topic, error: Error) -> Error {
    match error {
        Error::PartitionRetired => scope
            .router
            .catalog()
            .topic(&topic.name)
            .err()
            .unwrap_or(error),
        error => error,
    }
}
