//! Clients that are members of groups for as long as they are connected, and that reply to each
//! other's requests.

use std::collections::BTreeMap;
use std::ops::Deref;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use millrace_model::acl::{AclOperation, ResourceType};
use millrace_runtime::pace;
use millrace_state::offsets::check_group_name;
use millrace_state::{Error, Operation};

use super::access::{Access, Names, Need};
use super::caller::Caller;
use super::groups::is_visible;
use super::handles::{TopicHandle, Write};
use super::request::{Request, check_range, retain_paced};
use super::scope::Scope;
use crate::services::clients::{
    self as service, Awaited, ClientConnection, ClientSink, Clients, ConsumerInfo, GroupClient,
    GroupClients, RequestKey, Subscription, Undelivered,
};

const ID_BYTES_MAX: u32 = 255;
/// A longer wait for a reply is cut to this.
const REPLY_TIMEOUT_MAX: Duration = Duration::from_secs(3600);

fn check_id(name: &str, id: &str) -> Result<(), Error> {
    let bytes = id.len().try_into().unwrap_or(u32::MAX);
    check_range(name, bytes, 1..=ID_BYTES_MAX)
}

fn check_key(key: &RequestKey) -> Result<(), Error> {
    check_id("the length of the client id", &key.client_id)?;
    check_id("the length of the correlation id", &key.correlation_id)
}

/// The topic need not exist yet.
fn may_read(scope: &Scope, name: &str) -> bool {
    match scope.router.catalog().topic(name) {
        Ok(topic) => scope.may(topic, Operation::Read),
        Err(_) => (scope.rights().on(ResourceType::Topic, name)).has(AclOperation::Read),
    }
}

/// A connection's place in the node's table of clients. Dropping it ends its memberships.
pub struct ConnectedClient {
    clients: Rc<Clients>,
    connection: Rc<ClientConnection>,
}

impl Caller {
    /// Call it once for a connection.
    pub fn connect_client(&self, sink: impl ClientSink + 'static) -> ConnectedClient {
        let clients = self.0.services().clients.clone();
        ConnectedClient {
            connection: clients.open(Box::new(sink)),
            clients,
        }
    }
}

impl ConnectedClient {
    /// It needs no right, since it touches only this connection's membership.
    pub async fn leave(&self, group: &str) -> Result<(), Error> {
        self.clients.leave(&self.connection, group).await
    }
}

impl Deref for ConnectedClient {
    type Target = ClientConnection;

    fn deref(&self) -> &ClientConnection {
        &self.connection
    }
}

impl Drop for ConnectedClient {
    fn drop(&mut self) {
        self.clients.close(&self.connection);
    }
}

/// Makes a connection a member of a group for the next 120 seconds. The broker assigns it nothing.
pub struct JoinAsClient<'a> {
    pub connection: &'a ConnectedClient,
    pub group: &'a str,
    pub client: GroupClient,
    pub consumer: ConsumerInfo,
    /// What [`ClientConnection::subscription`] gives from now on, by topic.
    pub subscriptions: BTreeMap<String, Subscription>,
}

impl Request for JoinAsClient<'_> {
    const ACCESS: Access = Access::needs(&[Need::group(AclOperation::Read)]);
    type Reply = ();
    type Error = Error;

    fn names(&self) -> Names<'_> {
        Names::group(self.group)
    }

    async fn run(mut self, scope: &Rc<Scope>) -> Result<(), Error> {
        check_group_name(self.group)?;
        check_id("the length of the client id", &self.client.id)?;
        // A reader keeps its topic from being deleted, and anybody can claim to be one.
        for subscription in &mut self.consumer.subscriptions {
            subscription.is_allowed = may_read(scope, &subscription.topic);
            pace().await;
        }
        let joined = scope.services().clients.join(
            self.connection,
            self.group.into(),
            scope.principal().name,
            self.client,
            self.consumer,
            self.subscriptions,
        );
        joined.await
    }
}

/// Gives the ids of a group's connected members on all nodes, sorted and each once.
pub struct ListClientIds<'a> {
    pub group: &'a str,
}

impl Request for ListClientIds<'_> {
    const ACCESS: Access =
        Access::needs(&[Need::group(AclOperation::Describe).or(&[AclOperation::Read])]);
    type Reply = Vec<Arc<str>>;
    type Error = Error;

    fn names(&self) -> Names<'_> {
        Names::group(self.group)
    }

    async fn run(self, scope: &Rc<Scope>) -> Result<Self::Reply, Error> {
        check_group_name(self.group)?;
        service::member_ids(&scope.router, self.group).await
    }
}

/// Gives a group's connected members, and their subscriptions to the topics that the caller may see.
pub struct DescribeClients<'a> {
    pub group: &'a str,
}

impl Request for DescribeClients<'_> {
    const ACCESS: Access = Access::needs(&[Need::group(AclOperation::Describe)]);
    type Reply = GroupClients;
    type Error = Error;

    fn names(&self) -> Names<'_> {
        Names::group(self.group)
    }

    async fn run(self, scope: &Rc<Scope>) -> Result<GroupClients, Error> {
        check_group_name(self.group)?;
        let mut found = service::describe_members(&scope.router, self.group).await?;
        let subscriptions = &mut found.consumer.subscriptions;
        retain_paced(subscriptions, |it| is_visible(scope, &it.topic)).await;
        Ok(found)
    }
}

/// Says that a message which is about to be written to `topic` is a request, whose reply must come
/// to this connection.
pub struct AwaitReply<'a> {
    pub connection: &'a ConnectedClient,
    pub topic: &'a TopicHandle<Write>,
    pub key: RequestKey,
    pub timeout: Duration,
}

impl Request for AwaitReply<'_> {
    const ACCESS: Access = Access::needs(&[Need::some_topic(AclOperation::Write)]);
    type Reply = ();
    type Error = Error;

    async fn run(self, scope: &Rc<Scope>) -> Result<(), Error> {
        check_key(&self.key)?;
        let (user, timeout) = (scope.principal().name, self.timeout.min(REPLY_TIMEOUT_MAX));
        let clients = &scope.services().clients;
        (clients.await_reply(self.connection, self.key, user, self.topic.id, timeout)).await
    }
}

/// Passes a frame on to the connection that awaits it, on any node. The caller must be allowed to
/// read the topic of the request. A reply that is late, or not the first, is dropped.
pub struct SendReply<'a> {
    /// A name that the caller must be allowed to write. No such topic need exist.
    pub reply_topic: &'a str,
    pub key: RequestKey,
    pub frame: Bytes,
}

impl Request for SendReply<'_> {
    const ACCESS: Access = Access::needs(&[Need::some_topic(AclOperation::Write)]);
    type Reply = Result<(), Undelivered>;
    type Error = Error;

    async fn run(self, scope: &Rc<Scope>) -> Result<Self::Reply, Error> {
        scope.authorize_name(ResourceType::Topic, self.reply_topic, AclOperation::Write)?;
        check_key(&self.key)?;
        let router = &scope.router;
        let (node, id) = match service::find_request(router, &self.key).await? {
            (_, Awaited::UnknownClient) => return Ok(Err(Undelivered::NotConnected)),
            (_, Awaited::NoLonger) => return Ok(Ok(())),
            (node, Awaited::Open { topic, .. }) => (node, topic),
        };
        let catalog = router.catalog();
        let topic = catalog.topic_by_id(id).ok_or(Error::NotReady)?;
        if !scope.may(topic, Operation::Read) {
            // The refusal must not name a topic that the caller did not.
            scope.note_denial(ResourceType::Topic, AclOperation::Read, Some(&topic.name));
            return Err(Error::Denied {
                topic: "of the request".into(),
                operation: Operation::Read,
            });
        }
        scope.charge_own_write(self.frame.len())?;
        service::deliver_reply(router, node, self.key, id, self.frame).await
    }
}
