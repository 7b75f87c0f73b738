//! How a request reaches the leader of a lane: on this shard, on another, or on another node.
//! On every node, lane `n` belongs to shard `n % shards`.
//!
//! Only a [`Call`], which is plain data, or an [`Append`] goes to a lane. So any can be forwarded.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use millrace_replication::cluster::{
    Channel, ClusterStatus, Context, Op, PROTOCOL_MIN, Traffic, encode,
};
use millrace_replication::{Answer, Options, Responder};
use millrace_runtime::{Host, Signal, join_all};
use millrace_state::access::{Acls, Users};
use millrace_state::{Catalog, Error, LaneId, NodeId, Outcome, TopicId};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::append_queue::Routing;
use super::local_lane::{AttachFeatures, LocalLane};
use super::rights_age::RightsAge;
use super::routes::Routes;
use crate::lane::{Append, Feature, Ticket, Written};

/// How long a request waits for its group to have a leader. It covers an election or two.
const LEADER_PATIENCE: Duration = Duration::from_secs(3);

const RETRY_PAUSE: Duration = Duration::from_millis(20);

/// A follower lags for a moment after each change, and every node during an election.
const CATALOG_PATIENCE: Duration = Duration::from_secs(1);

const STATUS_AGE_MAX: Duration = Duration::from_secs(1);

const CATALOG_POLL: Duration = Duration::from_millis(5);

/// A request that the leader of a lane, or of the catalog, serves for this node or for another.
/// Most are written as a [`LaneCall`].
pub trait Call: Clone + Send + Serialize + DeserializeOwned + 'static {
    const OP: Op;
    /// Whether it may be sent again when the outcome of one try is unknown.
    const IS_REPEATABLE: bool = true;
    /// Whether it is malformed unless it is addressed to the catalog.
    const IS_FOR_CATALOG: bool = false;
    type Reply: Send + Serialize + DeserializeOwned + 'static;

    /// How long it may wait on purpose, which another node is given on top of the usual timeout.
    fn wait(&self) -> Duration {
        Duration::ZERO
    }

    /// [`Call::IS_REPEATABLE`], for a call in which that depends on what it asks.
    fn is_repeatable(&self) -> bool {
        Self::IS_REPEATABLE
    }

    /// Runs on the lane's shard, which may turn out not to lead it.
    fn serve(self, router: &Rc<Router>, lane: LaneId, responder: Responder<Self::Reply>);
}

/// A [`Call`] that one feature serves, and only on the lane's leader.
pub trait LaneCall: Clone + Send + Serialize + DeserializeOwned + 'static {
    const OP: Op;
    const IS_REPEATABLE: bool = true;
    type Feature: Feature;
    type Reply: Send + Serialize + DeserializeOwned + 'static;

    fn wait(&self) -> Duration {
        Duration::ZERO
    }

    fn serve(self, feature: &Rc<Self::Feature>, responder: Responder<Self::Reply>);
}

impl<C: LaneCall> Call for C {
    const OP: Op = <C as LaneCall>::OP;
    const IS_REPEATABLE: bool = <C as LaneCall>::IS_REPEATABLE;
    type Reply = <C as LaneCall>::Reply;

    fn wait(&self) -> Duration {
        LaneCall::wait(self)
    }

    fn serve(self, router: &Rc<Router>, lane: LaneId, responder: Responder<Self::Reply>) {
        match router.leader(lane) {
            Ok(feature) => LaneCall::serve(self, &feature, responder),
            Err(error) => responder.send(Err(error)),
        }
    }
}

/// One shard's lanes, and what it has been told of the cluster.
pub struct Router {
    pub index: usize,
    pub host: Rc<dyn Host>,
    pub options: Arc<Options>,
    pub context: Rc<Context>,
    /// Raised when the shard has a new catalog. Only the queues wait on it.
    pub catalog_changed: Signal,

    /// Raised when a right may have been taken away. Only the request layer waits on it.
    pub access_changed: Signal,

    /// Whether the catalog has been current since the start and, if clients log in, in the last
    /// seconds. Otherwise, who may do what is unknown.
    pub knows_rights: Cell<bool>,
    rights_age: RefCell<RightsAge>,
    users: RefCell<Rc<Users>>,
    acls: RefCell<Rc<Acls>>,
    local_lanes: RefCell<BTreeMap<LaneId, Rc<LocalLane>>>,
    attach: AttachFeatures,
    tickets: Cell<u64>,
}

impl Router {
    pub fn new(context: Rc<Context>, attach: AttachFeatures) -> Rc<Self> {
        let router = Rc::new(Self {
            index: context.shard,
            host: context.host.clone(),
            options: context.options.clone(),
            catalog_changed: Signal::default(),

            access_changed: Signal::default(),

            knows_rights: Cell::new(false),
            rights_age: RefCell::default(),
            users: RefCell::new(Rc::new(context.options.users.clone())),
            acls: RefCell::default(),
            local_lanes: RefCell::default(),
            attach,
            tickets: Cell::new(0),
            context,
        });
        router.context.mesh.register(&router);
        router
    }

    /// The shard's service of this type, for a [`Call`] that it serves.
    pub fn service<S: 'static>(&self) -> Rc<S> {
        self.context
            .mesh
            .receiver()
            .expect("every service is registered when its shard opens")
    }

    /// A feature of this node's replica of a lane, leading or not.
    pub fn feature<F: Feature>(&self, lane: LaneId) -> Option<Rc<F>> {
        self.local_lanes.borrow().get(&lane)?.feature()
    }

    /// That feature of each of this shard's replicas.
    pub fn features<F: Feature>(&self) -> Vec<Rc<F>> {
        self.local_lanes
            .borrow()
            .values()
            .filter_map(|lane| lane.feature())
            .collect()
    }

    /// A feature of one of this shard's lanes, if this node leads it.
    pub fn leader<F: Feature>(&self, lane: LaneId) -> Result<Rc<F>, Error> {
        let feature = self.feature::<F>(lane).ok_or(Error::not_leader(lane))?;
        feature.lane().replica.check_leading().map(|()| feature)
    }

    pub fn local_lane_or_new(&self, lane: LaneId) -> Rc<LocalLane> {
        let new = || Rc::new(LocalLane::new(self.context.clone(), lane, self.attach));
        self.local_lanes
            .borrow_mut()
            .entry(lane)
            .or_insert_with(new)
            .clone()
    }

    /// Hands an append to `lane`. Those from one shard keep their order there.
    pub fn append(&self, lane: LaneId, mut append: Append, routing: Routing) -> Answer<Written> {
        let origin = self.index;
        self.on_shard(self.owner(lane), move |router, responder| {
            if router.index != origin {
                append.queued_at = append.queued_at.map(|_| router.host.now());
            }
            match router.local_lane(lane) {
                Some(local) => local.appends.append(append, routing, responder),
                None => responder.send(Err(Error::not_leader(lane))),
            }
        })
    }

    /// Has the leader of `lane` serve `call`. If it is forwarded, it rides out a change of leader.
    pub async fn send<C: Call>(
        &self,
        lane: LaneId,
        call: C,
        routing: Routing,
    ) -> Result<C::Reply, Error> {
        match routing {
            Routing::Forward => self.ask(lane, call).await,
            Routing::Redirect => self.send_once(lane, call, routing).await,
        }
    }

    /// [`Router::send`] with [`Routing::Forward`].
    pub async fn ask<C: Call>(&self, group: LaneId, call: C) -> Result<C::Reply, Error> {
        let deadline = self.host.now() + LEADER_PATIENCE;
        loop {
            match self.send_once(group, call.clone(), Routing::Forward).await {
                Err(Error::NotLeader { outcome, .. })
                    if (call.is_repeatable() || outcome == Outcome::NotAccepted)
                        && self.host.now() < deadline
                        && !self.context.is_stopping.get() =>
                {
                    self.host.sleep(RETRY_PAUSE).await;
                }
                result => return result,
            }
        }
    }

    /// Starts `call` now, and fails at once while the lane has no leader. On the lane's own shard it is
    /// a direct call. Calls from one shard to one lane keep their order.
    pub fn send_once<C: Call>(&self, lane: LaneId, call: C, routing: Routing) -> Answer<C::Reply> {
        self.on_shard(self.owner(lane), move |router, responder| {
            let leader =
                (routing == Routing::Forward).then(|| router.cluster_status().leader(lane));
            match leader.flatten().filter(|node| *node != router.context.node) {
                Some(node) => router.forward(node, lane, &call, responder),
                None => call.serve(router, lane, responder),
            }
        })
    }

    /// Has `node` serve `call`, whether or not it leads `lane`, which only picks the link to it.
    pub fn ask_node<C: Call>(&self, node: NodeId, lane: LaneId, call: C) -> Answer<C::Reply> {
        let is_own = node == self.context.node;
        let shard = if is_own { self.index } else { self.owner(lane) };
        self.on_shard(shard, move |router, responder| match is_own {
            true => call.serve(router, lane, responder),
            false => router.forward(node, lane, &call, responder),
        })
    }

    /// Whether every node's release serves this call.
    pub fn can_forward<C: Call>(&self) -> bool {
        C::OP.protocol() <= self.context.protocol.get().max(PROTOCOL_MIN)
    }

    fn forward<C: Call>(
        &self,
        node: NodeId,
        group: LaneId,
        call: &C,
        responder: Responder<C::Reply>,
    ) {
        if !self.can_forward::<C>() {
            return responder.send(Err(Error::not_leader(group)));
        }
        let channel = Channel {
            group,
            traffic: Traffic::Calls,
        };
        let timeout = self.options.request_timeout + call.wait();
        let answer = self
            .context
            .call((node, channel), C::OP, vec![encode(call)], timeout);
        self.host.spawn(Box::pin(async move {
            responder.send(answer.await.map(|(reply, _)| reply));
        }));
    }

    /// Has the leader of every lane serve `call`, wherever it is.
    pub async fn ask_every_lane<C: Call>(&self, call: C) -> Result<Vec<C::Reply>, Error> {
        let catalog = self.current_catalog().await?;
        let asked = catalog.lanes().map(|lane| self.ask(lane, call.clone()));
        join_all(asked).await.into_iter().collect()
    }

    /// Runs `serve` on a shard of this node. A closure cannot be forwarded, so a request that needs a
    /// lane's leader uses [`Router::send`] or [`Router::append`].
    pub fn on_shard<T: Send + 'static>(
        &self,
        index: usize,
        serve: impl FnOnce(&Rc<Self>, Responder<T>) + Send + 'static,
    ) -> Answer<T> {
        self.context.mesh.call(index, serve)
    }

    /// The topics and nodes as last published. It does not change while the caller holds it.
    pub fn catalog(&self) -> Arc<Catalog> {
        self.context.catalog()
    }

    /// Those of the catalog and of the configuration. Any at all turns authentication on.
    pub fn users(&self) -> Rc<Users> {
        self.users.borrow().clone()
    }

    /// Who is live and who leads, as last published.
    pub fn cluster_status(&self) -> Arc<ClusterStatus> {
        self.context.cluster_status()
    }

    pub fn owner(&self, group: LaneId) -> usize {
        let traffic = Traffic::Calls;
        Channel { group, traffic }.shard(self.options.cores.len())
    }

    pub fn local_lane(&self, lane: LaneId) -> Option<Rc<LocalLane>> {
        self.local_lanes.borrow().get(&lane).cloned()
    }

    pub fn local_lanes(&self) -> Vec<Rc<LocalLane>> {
        self.local_lanes.borrow().values().cloned().collect()
    }

    /// They are replaced whenever the users are.
    pub fn acls(&self) -> Rc<Acls> {
        self.acls.borrow().clone()
    }

    /// Takes what shard 0 has published.
    pub fn learn(&self, catalog: Arc<Catalog>, cluster_status: Arc<ClusterStatus>) {
        for lane in catalog
            .lanes()
            .filter(|lane| self.owner(*lane) == self.index)
        {
            self.local_lane_or_new(lane);
        }
        (self.context.protocol).update(|known| known.max(catalog.cluster().protocol()));
        let old = self.context.catalog.replace(catalog.clone());
        if catalog.version() != old.version() {
            self.catalog_changed.raise();
        }
        // A node that is copying the catalog anew keeps the users and ACLs that it knew.
        if catalog.access_version() != old.access_version() && catalog.version() > 0 {
            let users = (catalog.users()).seen_from(self.context.node, &self.options.users);
            self.users.replace(Rc::new(users));
            self.acls.replace(Rc::new(catalog.acls().clone()));
            self.access_changed.raise();
        }
        self.context.cluster_status.replace(cluster_status);
        self.review_rights();
        self.wake_supervisors();
    }

    /// Brings [`Router::knows_rights`] up to date. In a cluster it must run several times a second.
    pub fn review_rights(&self) {
        let (now, status) = (self.host.now(), self.cluster_status());
        let can_go_stale = self.can_go_stale();
        // No status comes while shard 0, or a shard that it waits for, stands still.
        let is_current = !can_go_stale || now <= status.made_at + STATUS_AGE_MAX;
        let leader = status.leader(LaneId::CATALOG).filter(|_| is_current);
        let leaders = leader.and_then(|node| Some(status.status(node)?.catalog_version));
        let mut age = self.rights_age.borrow_mut();
        let had_started = age.was_ever_whole();
        age.note(now, self.catalog().version(), leaders);
        let knows = age.was_ever_whole() && (!can_go_stale || age.is_recent(now));
        if self.knows_rights.replace(knows) == knows || !had_started {
            return;
        }
        self.access_changed.raise();
        match (self.index, knows) {
            (0, true) => tracing::info!("serving clients again: the catalog is current"),
            (0, false) => tracing::warn!(
                "not serving clients: this node is cut off from the catalog, so its users may be out of date"
            ),
            _ => {}
        }
    }

    /// Without logins, anybody may change a topic's policy, so an old one gives nothing away.
    pub fn can_go_stale(&self) -> bool {
        self.context.is_clustered() && self.users().has_authentication()
    }

    /// Whether it has known who may do what, and no longer does.
    pub fn is_cut_off(&self) -> bool {
        !self.knows_rights.get() && self.rights_age.borrow().was_ever_whole()
    }

    /// Fails on a node that does not know who may do what.
    pub fn check_rights_known(&self) -> Result<(), Error> {
        self.knows_rights.get().then_some(()).ok_or(Error::NotReady)
    }

    /// As [`Router::check_rights_known`], after waiting a moment if need be.
    pub async fn wait_for_rights(&self) -> Result<(), Error> {
        let deadline = self.host.now() + CATALOG_PATIENCE;
        while !self.knows_rights.get() && self.host.now() < deadline {
            self.host.sleep(CATALOG_POLL).await;
        }
        self.check_rights_known()
    }

    /// Has every lane look at its plan again.
    pub fn wake_supervisors(&self) {
        for local_lane in self.local_lanes() {
            local_lane.supervisor.changed.raise();
            local_lane.appends.review();
        }
    }

    /// Names a topic's life to clients: never zero, and unlike any of another cluster.
    pub fn topic_uuid(&self, topic: TopicId) -> u128 {
        self.context.catalog.borrow().cluster().id << 64 | u128::from(topic.0)
    }

    pub fn ticket(&self) -> Ticket {
        Ticket {
            node: self.context.node,
            shard: self.index,
            number: self.tickets.replace(self.tickets.get() + 1),
        }
    }

    pub fn routes(&self) -> Routes {
        Routes::new(&self.context)
    }

    /// A catalog from which a missing topic may be reported as absent.
    pub async fn current_catalog(&self) -> Result<Arc<Catalog>, Error> {
        let deadline = self.host.now() + CATALOG_PATIENCE;
        while self.catalog().may_lag {
            if self.host.now() >= deadline {
                return Err(Error::NotReady);
            }
            self.host.sleep(CATALOG_POLL).await;
        }
        Ok(self.catalog())
    }
}
