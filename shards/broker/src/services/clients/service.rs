//! One shard's part of the node's table of clients.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::hash::Hash;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use millrace_replication::cluster::Context;
use millrace_replication::{Answer, Share};
use millrace_runtime::{Counter, Metric, Signal, pace};
use millrace_state::{Error, TopicId};

use super::connection::{
    ClientConnection, ClientSink, ConnectionKey, Membership, Subscription, Undelivered,
};
use super::members::{ConsumerInfo, GroupClient, Member, Members};
use super::requests::{OpenRequest, RequestKey, Requests};

/// Four of a client's heartbeats.
const SILENCE_MAX: Duration = Duration::from_secs(120);
const SWEEP: Duration = Duration::from_secs(2);
/// Between two notices to a group, so that members who start together are not told of each other
/// one by one.
const NOTICE_PAUSE: Duration = Duration::from_millis(50);
const CONNECTION_GROUPS_MAX: usize = 1024;
/// For this long after a client's last request, a late reply to it is no error.
const REQUESTER_MEMORY: Duration = Duration::from_secs(600);

pub struct Clients {
    context: Rc<Context>,
    connections: RefCell<BTreeMap<u64, Rc<ClientConnection>>>,
    next_number: Cell<u64>,
    pub(super) members: RefCell<Members>,
    pub(super) requests: RefCell<Requests>,
    /// Raised when there may be a group to notify.
    changed: Signal,
    /// Its tasks start with the first entry, so a shard without such clients has none.
    is_running: Cell<bool>,
    replies: Counter,
}

impl Clients {
    pub fn new(context: &Rc<Context>) -> Rc<Self> {
        let bytes_max = context.options.share_bytes(Share::Waits) / 4;
        let clients = Rc::new(Self {
            context: context.clone(),
            connections: RefCell::default(),
            next_number: Cell::new(0),
            members: RefCell::new(Members::new(bytes_max)),
            requests: RefCell::new(Requests::new(bytes_max)),
            changed: Signal::default(),
            is_running: Cell::new(false),
            replies: Counter::default(),
        });
        context.mesh.register(&clients);
        clients
    }

    fn run(self: &Rc<Self>) {
        if self.is_running.replace(true) {
            return;
        }
        let (sweeper, notifier, host) = (self.clone(), self.clone(), &self.context.host);
        host.spawn(Box::pin(async move {
            loop {
                sweeper.context.host.sleep(SWEEP).await;
                sweeper.sweep().await;
            }
        }));
        host.spawn(Box::pin(async move {
            loop {
                notifier.changed.take().await;
                notifier.notify().await;
                notifier.context.host.sleep(NOTICE_PAUSE).await;
            }
        }));
    }

    /// Starts `work` on `shard` now. Work from one shard keeps its order there.
    pub(super) fn on_shard<T: Send + 'static>(
        &self,
        shard: usize,
        work: impl FnOnce(&Rc<Self>) -> Result<T, Error> + Send + 'static,
    ) -> Answer<T> {
        (self.context.mesh).call(shard, |there, responder| responder.send(work(there)))
    }

    pub(super) fn at_home<T: Send + 'static>(
        &self,
        name: &impl Hash,
        work: impl FnOnce(&Rc<Self>) -> Result<T, Error> + Send + 'static,
    ) -> Answer<T> {
        self.on_shard(self.context.mesh.home_of(name), work)
    }

    pub(super) fn now(&self) -> Duration {
        self.context.host.now()
    }

    pub fn open(self: &Rc<Self>, sink: Box<dyn ClientSink>) -> Rc<ClientConnection> {
        self.run();
        let number = self.next_number.replace(self.next_number.get() + 1);
        let shard = self.context.shard;
        let connection = Rc::new(ClientConnection {
            key: ConnectionKey { shard, number },
            alive: Arc::default(),
            sink,
            memberships: RefCell::default(),
        });
        (self.connections.borrow_mut()).insert(number, connection.clone());
        connection
    }

    /// Its requests stay until they expire, and take no reply.
    pub fn close(&self, connection: &ClientConnection) {
        self.connections.borrow_mut().remove(&connection.key.number);
        for group in connection.memberships.take().into_keys() {
            self.remove_row(connection.key, group);
        }
    }

    /// Makes the connection a member of `group`, or keeps it one.
    pub async fn join(
        &self,
        connection: &ClientConnection,
        group: Arc<str>,
        user: Option<Arc<str>>,
        client: GroupClient,
        consumer: ConsumerInfo,
        subscriptions: BTreeMap<String, Subscription>,
    ) -> Result<(), Error> {
        let membership = Membership {
            client_id: client.id.clone(),
            heard_at: self.now(),
            subscriptions,
        };
        // It comes first, so that a row is never left behind if this is cancelled, and so that a
        // member that is told of the change finds its subscriptions here.
        {
            let mut memberships = connection.memberships.borrow_mut();
            if memberships.len() >= CONNECTION_GROUPS_MAX && !memberships.contains_key(&group) {
                return Err(Error::LimitExceeded {
                    limit: "the groups of one connection".into(),
                    maximum: CONNECTION_GROUPS_MAX as u64,
                });
            }
            memberships.insert(group.clone(), membership);
        }
        let (key, name) = (connection.key, group.clone());
        let member = Member {
            user,
            client,
            consumer,
        };
        let put = self.at_home(&group, move |home| {
            home.run();
            (home.members.borrow_mut()).put(&home.context, name, key, member)?;
            home.changed.raise();
            Ok(())
        });
        put.await
            .inspect_err(|_| drop(self.leave(connection, &group)))
    }

    /// The answer comes once the node's lookups no longer find it.
    pub fn leave(&self, connection: &ClientConnection, group: &str) -> Answer<()> {
        let removed = connection.memberships.borrow_mut().remove_entry(group);
        match removed {
            Some((group, _)) => self.remove_row(connection.key, group),
            None => Answer::ready(Ok(())),
        }
    }

    fn remove_row(&self, connection: ConnectionKey, group: Arc<str>) -> Answer<()> {
        self.at_home(&group.clone(), move |home| {
            home.members.borrow_mut().remove(group, connection);
            home.changed.raise();
            Ok(())
        })
    }

    /// Has the reply to a request on `topic` go to `connection`, if it comes within `timeout`.
    pub fn await_reply(
        &self,
        connection: &ClientConnection,
        key: RequestKey,
        user: Option<Arc<str>>,
        topic: TopicId,
        timeout: Duration,
    ) -> Answer<()> {
        let (alive, connection) = (Arc::downgrade(&connection.alive), connection.key);
        self.at_home(&key.client_id.clone(), move |home| {
            home.run();
            let (sent_at, mut requests) = (home.now(), home.requests.borrow_mut());
            let until = |timeout| OpenRequest {
                user: user.clone(),
                connection,
                alive: alive.clone(),
                topic,
                sent_at,
                expires_at: sent_at + timeout,
            };
            let of_client = key.of_client();
            requests.put(&home.context, key, until(timeout))?;
            _ = requests.put(&home.context, of_client, until(REQUESTER_MEMORY));
            Ok(())
        })
    }

    pub(super) fn push_reply(&self, number: u64, frame: &Bytes) -> Result<(), Undelivered> {
        let connection = self.connection(number).ok_or(Undelivered::NotConnected)?;
        connection.sink.push_reply(frame)?;
        self.replies.add(1);
        Ok(())
    }

    fn connection(&self, number: u64) -> Option<Rc<ClientConnection>> {
        self.connections.borrow().get(&number).cloned()
    }

    async fn notify(&self) {
        let changed = std::mem::take(&mut self.members.borrow_mut().changed);
        for group in changed {
            let keys = Vec::from_iter(self.members.borrow().rows(&group).map(|row| *row.0));
            let of_shards = keys.chunk_by(|one, other| one.shard == other.shard);
            for keys in of_shards.flat_map(|keys| keys.chunks(64)) {
                let (group, keys) = (group.clone(), keys.to_vec());
                let told = self.on_shard(keys[0].shard, move |there| {
                    let open = keys.iter().filter_map(|key| there.connection(key.number));
                    open.for_each(|connection| connection.sink.members_changed(&group));
                    Ok(())
                });
                _ = told.await;
                pace().await;
            }
        }
    }

    async fn sweep(&self) {
        let now = self.now();
        while self.requests.borrow_mut().remove_one_expired(now) {
            pace().await;
        }
        let mut from = 0;
        let next = |from| Some(self.connections.borrow().range(from..).next()?.1.clone());
        while let Some(connection) = next(from) {
            from = connection.key.number + 1;
            let is_silent = |_: &_, it: &mut Membership| it.heard_at + SILENCE_MAX <= now;
            let silent = Vec::from_iter(
                connection
                    .memberships
                    .borrow_mut()
                    .extract_if(.., is_silent),
            );
            for (group, _) in silent {
                self.remove_row(connection.key, group);
            }
            pace().await;
        }
    }

    #[rustfmt::skip]
    pub fn metrics(&self) -> [Metric; 2] {
        [
            Metric::gauge("rocketmq_group_members", "Memberships of this node's RocketMQ remoting clients in groups", self.members.borrow().count as u64),
            Metric::counter("rocketmq_replies_delivered", "Replies that were passed on to RocketMQ clients that had sent requests", self.replies.get()),
        ]
    }
}
