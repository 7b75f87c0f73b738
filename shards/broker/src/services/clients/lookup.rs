//! Lookups in the tables of all live nodes.
//!
//! A client sends its heartbeats to every node, but one after another, and a node that has just
//! started has had none. Joining the nodes' answers gives all members the same list wherever they ask.

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_lite::future::or;
use millrace_replication::Responder;
use millrace_replication::cluster::Op;
use millrace_runtime::{collect_paced, join_all, pace};
use millrace_state::cluster::ClientProtocol;
use millrace_state::{Error, LaneId, NodeId, TopicId};
use serde::{Deserialize, Serialize};

use super::connection::Undelivered;
use super::members::GroupClients;
use super::requests::RequestKey;
use super::service::Clients;
use crate::routing::{Call, Router};

/// Another node that takes longer is left out. Clients wait three seconds.
const NODE_PATIENCE: Duration = Duration::from_secs(1);
/// How long a reply waits for its client to read earlier ones.
const BUSY_PATIENCE: Duration = Duration::from_secs(1);
const BUSY_PAUSE: Duration = Duration::from_millis(2);

/// The answers of this node, and of the others that can have such clients. `name` picks the link.
async fn ask_all<C: Call>(
    router: &Router,
    name: &str,
    call: C,
) -> Result<Vec<(NodeId, C::Reply)>, Error> {
    let (own, catalog, status) = (
        router.context.node,
        router.catalog(),
        router.cluster_status(),
    );
    let has_clients = |node: &NodeId| {
        let mut listeners = catalog.listeners(*node).iter();
        *node == own || listeners.any(|it| it.protocol == ClientProtocol::RocketMq)
    };
    let others = status.statuses.keys().copied().filter(|node| *node != own);
    let lane = catalog.coordinator(name);
    let ask = |node| {
        let asked = router.ask_node(node, lane, call.clone());
        async move {
            if node == own {
                return Ok(Some((node, asked.await?)));
            }
            let given_up = async {
                router.host.sleep(NODE_PATIENCE).await;
                None
            };
            Ok(or(async { Some((node, asked.await.ok()?)) }, given_up).await)
        }
    };
    let answers = join_all(others.chain([own]).filter(has_clients).map(ask)).await;
    answers.into_iter().filter_map(Result::transpose).collect()
}

/// Has `responder` get what `work` makes, as a task.
fn answer<T: Send + 'static>(
    router: &Rc<Router>,
    responder: Responder<T>,
    work: impl AsyncFnOnce(&Router, &Clients) -> Result<T, Error> + 'static,
) {
    let own = router.clone();
    router.host.spawn(Box::pin(async move {
        responder.send(work(&own, &own.service::<Clients>()).await);
    }));
}

#[derive(Clone, Serialize, Deserialize)]
pub struct ListIds(Arc<str>);

impl Call for ListIds {
    const OP: Op = Op(200);
    type Reply = Vec<Arc<str>>;

    fn serve(self, router: &Rc<Router>, _: LaneId, responder: Responder<Self::Reply>) {
        answer(router, responder, async move |_, clients| {
            let found = clients.at_home(&self.0.clone(), move |home| {
                let members = home.members.borrow();
                let ids = members.rows(&self.0).map(|(_, it)| it.client.id.clone());
                Ok(ids.collect())
            });
            found.await
        });
    }
}

/// Sorted, and each once.
pub async fn member_ids(router: &Router, group: &str) -> Result<Vec<Arc<str>>, Error> {
    let ids = join_names(ask_all(router, group, ListIds(group.into())).await?).await;
    Ok(collect_paced(ids).await)
}

async fn join_names(answers: Vec<(NodeId, Vec<Arc<str>>)>) -> BTreeSet<Arc<str>> {
    let mut all = BTreeSet::new();
    for name in answers.into_iter().flat_map(|(_, names)| names) {
        all.insert(name);
        pace().await;
    }
    all
}

#[derive(Clone, Serialize, Deserialize)]
pub struct DescribeMembers(Arc<str>);

impl Call for DescribeMembers {
    const OP: Op = Op(201);
    type Reply = GroupClients;

    fn serve(self, router: &Rc<Router>, _: LaneId, responder: Responder<Self::Reply>) {
        answer(router, responder, async move |_, clients| {
            let found = clients.at_home(&self.0.clone(), move |home| {
                Ok(home.members.borrow().describe(&self.0))
            });
            found.await
        });
    }
}

/// One connection for each id: that to this node, if it has one.
pub async fn describe_members(router: &Router, group: &str) -> Result<GroupClients, Error> {
    let (mut clients, mut consumer) = (BTreeMap::new(), None);
    for (_, found) in ask_all(router, group, DescribeMembers(group.into())).await? {
        if !found.clients.is_empty() {
            consumer = Some(found.consumer);
        }
        for client in found.clients {
            clients.insert(client.id.clone(), client);
            pace().await;
        }
    }
    Ok(GroupClients {
        clients: clients.into_values().collect(),
        consumer: consumer.unwrap_or_default(),
    })
}

#[derive(Clone, Serialize, Deserialize)]
pub struct ListGroups {
    topic: Option<Arc<str>>,
}

impl Call for ListGroups {
    const OP: Op = Op(202);
    type Reply = Vec<Arc<str>>;

    fn serve(self, router: &Rc<Router>, _: LaneId, responder: Responder<Self::Reply>) {
        answer(router, responder, async move |router, clients| {
            let mut names = Vec::new();
            for shard in 0..router.options.cores.len() {
                let topic = self.topic.clone();
                let own = clients.on_shard(shard, move |home| {
                    Ok(home.members.borrow().group_names(topic.as_deref()))
                });
                names.extend(own.await?);
            }
            Ok(names)
        });
    }
}

/// Of the groups that have members, or of those that subscribe to `topic`.
pub async fn group_names(
    router: &Router,
    topic: Option<&str>,
) -> Result<BTreeSet<Arc<str>>, Error> {
    let topic = topic.map(Arc::from);
    Ok(join_names(ask_all(router, "", ListGroups { topic }).await?).await)
}

/// What is known of the request that a reply answers. The more useful sorts later.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Awaited {
    UnknownClient,
    /// Its client has made requests. This one may have been answered, or have timed out.
    NoLonger,
    Open {
        age: Duration,
        topic: TopicId,
    },
}

#[derive(Clone, Serialize, Deserialize)]
pub struct FindRequest(RequestKey);

impl Call for FindRequest {
    const OP: Op = Op(203);
    type Reply = Awaited;

    fn serve(self, router: &Rc<Router>, _: LaneId, responder: Responder<Awaited>) {
        answer(router, responder, async move |_, clients| {
            let found = clients.at_home(&self.0.client_id.clone(), move |home| {
                let requests = home.requests.borrow();
                Ok(match requests.get(&self.0) {
                    Some(request) => Awaited::Open {
                        age: home.now().saturating_sub(request.sent_at),
                        topic: request.topic,
                    },
                    None if requests.get(&self.0.of_client()).is_some() => Awaited::NoLonger,
                    None => Awaited::UnknownClient,
                })
            });
            found.await
        });
    }
}

/// The oldest request with this key, and its node. A later one may be a reader's copy of it.
pub async fn find_request(router: &Router, key: &RequestKey) -> Result<(NodeId, Awaited), Error> {
    let answers = ask_all(router, &key.client_id, FindRequest(key.clone())).await?;
    let best = answers.into_iter().max_by_key(|(_, awaited)| *awaited);
    Ok(best.expect("this node has answered"))
}

#[derive(Clone, Serialize, Deserialize)]
pub struct DeliverReply {
    key: RequestKey,
    /// The one that the replier was authorized for.
    topic: TopicId,
    frame: Bytes,
}

impl Call for DeliverReply {
    const OP: Op = Op(204);
    type Reply = Result<(), Undelivered>;

    fn serve(self, router: &Rc<Router>, _: LaneId, responder: Responder<Self::Reply>) {
        answer(router, responder, async move |router, clients| {
            let Self { key, topic, frame } = self;
            let (client_id, wanted) = (key.client_id.clone(), key.clone());
            let found = clients.at_home(&client_id, move |home| {
                Ok(home.requests.borrow().get(&wanted).cloned())
            });
            // Another reply may just have come first.
            let Some(request) = found.await?.filter(|it| it.topic == topic) else {
                return Ok(Ok(()));
            };
            let (to, deadline) = (request.connection, clients.now() + BUSY_PATIENCE);
            loop {
                let frame = frame.clone();
                let pushed =
                    clients.on_shard(to.shard, move |it| Ok(it.push_reply(to.number, &frame)));
                match pushed.await? {
                    Ok(()) => break,
                    Err(Undelivered::Busy) if clients.now() < deadline => {
                        router.host.sleep(BUSY_PAUSE).await;
                    }
                    failed => return Ok(failed),
                }
            }
            let closed = clients.at_home(&client_id, move |home| {
                home.requests.borrow_mut().remove(&key);
                Ok(Ok(()))
            });
            closed.await
        });
    }
}

/// Queues `frame` on the connection that sent the request, which `node` has.
pub async fn deliver_reply(
    router: &Router,
    node: NodeId,
    key: RequestKey,
    topic: TopicId,
    frame: Bytes,
) -> Result<Result<(), Undelivered>, Error> {
    let lane = router.catalog().coordinator(&key.client_id);
    let call = DeliverReply { key, topic, frame };
    router.ask_node(node, lane, call).await
}
