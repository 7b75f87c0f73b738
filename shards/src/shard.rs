//! One core's share of the broker: its lanes, its budgets, and its routes to the other cores.
//! On every node, lane `n` belongs to shard `n % shards`.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, HashMap};
use std::net::{IpAddr, SocketAddr};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use millrace_runtime::disk::Disk;
use millrace_runtime::{Budget, Host, Mutex, Signal};
use millrace_state::access::Users;
use millrace_state::{Catalog, Error, LaneId, NodeId, TopicId};
use serde::{Deserialize, Serialize};

use crate::cluster::{Channel, ClusterStatus, Context, Network, Traffic};
use crate::controller::Controller;
use crate::deferred::Ticket;
use crate::lane::Lane;
use crate::mesh::{Answer, Mesh, Outbox, Responder};
use crate::metrics::ShardCounters;
use crate::queues::ShardQueues;
use crate::quotas::Meters;
use crate::replica::TICK;
use crate::seat::Seat;
use crate::store::Layout;
use crate::{Options, StartError, Usage};

/// All that a shard takes from the world.
pub struct Setup {
    pub index: usize,
    pub host: Rc<dyn Host>,
    pub disk: Rc<dyn Disk>,
    /// Set exactly when `options.cluster` is.
    pub network: Option<Rc<dyn Network>>,
    pub options: Arc<Options>,
    pub layout: Layout,
    pub usage: Arc<Usage>,
}

/// Who a request is from, as the listener that took it established. It stays with a request that
/// is forwarded to another node.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Caller {
    /// `None` is anonymous.
    pub principal: Option<Arc<str>>,
    pub address: Option<SocketAddr>,
}

/// The part of a broker that one core owns.
///
/// To run one: [`Shard::open`] each, carry every [`Shard::outbox`] to its shard, and call
/// [`Shard::start`] on shard 0.
pub struct Shard {
    pub(crate) index: usize,
    pub(crate) host: Rc<dyn Host>,
    pub(crate) options: Arc<Options>,
    pub(crate) usage: Arc<Usage>,
    pub(crate) context: Rc<Context>,
    pub(crate) mesh: Mesh,
    pub(crate) counters: ShardCounters,
    pub(crate) stages: crate::stages::Stages,
    /// Records on their way to readers.
    pub(crate) replies: Rc<Budget>,
    pub(crate) inflating: Mutex,
    /// One batch at a time changes its codec, and one is packed, which bounds the compressors'
    /// memory. The first may wait for `regrown`, whose holders may wait for the second.
    pub(crate) recoding: Mutex,
    pub(crate) packing: Mutex,
    /// Batches that grew as they changed their codec, on their way to their lanes.
    pub(crate) regrown: Rc<Budget>,
    pub(crate) queues: ShardQueues,
    pub(crate) meters: Meters,
    pub(crate) backups: crate::backup::Sources,
    /// The node's open connections from each address whose home this shard is.
    pub(crate) addresses: RefCell<HashMap<IpAddr, usize>>,
    /// Raised when a right may have been taken away.
    pub(crate) access_changed: Signal,
    /// Whether the catalog has been current since the start. Until then, who may do what is unknown.
    pub(crate) knows_rights: Cell<bool>,
    users: RefCell<Rc<Users>>,
    seats: RefCell<BTreeMap<LaneId, Rc<Seat>>>,
    controller: Option<Controller>,
    tickets: Cell<u64>,
}

impl Shard {
    /// Recovers this shard's lanes, and on shard 0 the catalog.
    pub async fn open(setup: Setup) -> Result<Rc<Self>, StartError> {
        let context = Context::new(&setup);
        let (shards, lanes) = (setup.options.cores.len(), setup.layout.identity.lanes);
        let shard = Rc::new(Self {
            index: setup.index,
            mesh: Mesh::new(shards),
            counters: ShardCounters::default(),
            stages: Default::default(),
            replies: Budget::new(setup.options.reply_bytes()),
            inflating: Mutex::default(),
            recoding: Mutex::default(),
            packing: Mutex::default(),
            regrown: Budget::new(setup.options.record_frame_bytes()),
            queues: ShardQueues::default(),
            meters: Meters::default(),
            backups: Default::default(),
            addresses: RefCell::default(),
            access_changed: Signal::default(),
            knows_rights: Cell::new(false),
            users: RefCell::new(Rc::new(setup.options.users.clone())),
            seats: RefCell::default(),
            controller: (setup.index == 0).then(|| Controller::new(&context)),
            tickets: Cell::new(0),
            host: setup.host,
            options: setup.options,
            usage: setup.usage,
            context,
        });
        shard.watch_groups();
        shard.spawn_queue_tasks();
        shard.watch_transactions();
        if shard.index == 0 {
            shard.open_catalog().await?;
        }
        for lane in (shard.index as u32..lanes).step_by(shards).map(LaneId) {
            let opened = shard.seat_or_new(lane).supervisor.open(false).await;
            opened.map_err(|error| StartError::Lane { lane, error })?;
        }
        shard.host.spawn(Box::pin(shard.clone().pass_reports_on()));
        shard.host.spawn(Box::pin(shard.clone().keep_time()));
        Ok(shard)
    }

    /// The messages for shard `to`.
    pub fn outbox(&self, to: usize) -> Rc<Outbox> {
        self.mesh.outbox(to).clone()
    }

    /// This shard's replicas, leading or not.
    pub fn lanes(&self) -> Vec<Rc<Lane>> {
        self.seats().iter().filter_map(|seat| seat.lane()).collect()
    }

    /// Logs that this shard has copied whole from their leaders.
    pub fn snapshots_installed(&self) -> u64 {
        self.context.snapshots_installed.get()
    }

    /// The topics and nodes as last published. It does not change while the caller holds it.
    pub fn catalog(&self) -> Arc<Catalog> {
        self.context.catalog()
    }

    /// Those of the catalog and of the configuration. Any at all turns authentication on.
    pub(crate) fn users(&self) -> Rc<Users> {
        self.users.borrow().clone()
    }

    /// Who is live and who leads, as last published.
    pub fn cluster_status(&self) -> Arc<ClusterStatus> {
        self.context.cluster_status()
    }

    /// Runs `serve` on the shard that owns `lane`: within this call if that is this one. It fails
    /// with [`Error::NotLeader`] unless this node leads the lane. Calls from one shard to one lane
    /// keep their order.
    pub fn on_lane<T: Send + 'static>(
        self: &Rc<Self>,
        lane: LaneId,
        serve: impl FnOnce(&Rc<Lane>, Responder<T>) + Send + 'static,
    ) -> Answer<T> {
        self.on_shard(self.owner(lane), move |shard, responder| {
            shard.with_lane(lane, responder, serve)
        })
    }

    /// As [`Shard::on_lane`], for a caller that is on the lane's shard already.
    pub(crate) fn with_lane<T: Send + 'static>(
        &self,
        id: LaneId,
        responder: Responder<T>,
        serve: impl FnOnce(&Rc<Lane>, Responder<T>),
    ) {
        let lane = self
            .seat(id)
            .and_then(|seat| seat.lane())
            .ok_or(Error::not_leader(id));
        match lane.and_then(|lane| lane.replica.check_leading().map(|()| lane)) {
            Ok(lane) => serve(&lane, responder),
            Err(error) => responder.send(Err(error)),
        }
    }

    pub(crate) fn on_shard<T: Send + 'static>(
        self: &Rc<Self>,
        index: usize,
        serve: impl FnOnce(&Rc<Self>, Responder<T>) + Send + 'static,
    ) -> Answer<T> {
        if index != self.index {
            return self.mesh.call((self.index, index), serve);
        }
        let (responder, answer) = Responder::local();
        serve(self, responder);
        answer
    }

    pub(crate) fn owner(&self, group: LaneId) -> usize {
        let traffic = Traffic::Calls;
        Channel { group, traffic }.shard(self.options.cores.len())
    }

    pub(crate) fn seat(&self, lane: LaneId) -> Option<Rc<Seat>> {
        self.seats.borrow().get(&lane).cloned()
    }

    pub(crate) fn seat_or_new(&self, lane: LaneId) -> Rc<Seat> {
        let mut seats = self.seats.borrow_mut();
        seats
            .entry(lane)
            .or_insert_with(|| Seat::new(self.context.clone(), lane))
            .clone()
    }

    pub(crate) fn seats(&self) -> Vec<Rc<Seat>> {
        self.seats.borrow().values().cloned().collect()
    }

    pub(crate) fn controller(&self) -> &Controller {
        self.controller.as_ref().expect("this is shard 0")
    }

    /// Takes what shard 0 has published.
    pub(crate) fn learn(&self, catalog: Arc<Catalog>, cluster_status: Arc<ClusterStatus>) {
        for lane in catalog
            .lanes()
            .filter(|lane| self.owner(*lane) == self.index)
        {
            self.seat_or_new(lane);
        }
        (self.context.protocol).update(|known| known.max(catalog.cluster().protocol()));
        let old = self.context.catalog.replace(catalog.clone());
        if catalog.version() != old.version() {
            self.queues.catalog_changed.raise();
        }
        // A node that is copying the catalog anew keeps the users that it knew.
        if catalog.access_version() != old.access_version() && catalog.version() > 0 {
            let users = (catalog.users()).seen_from(self.context.node, &self.options.users);
            self.users.replace(Rc::new(users));
            self.access_changed.raise();
        }
        self.knows_rights
            .set(self.knows_rights.get() || !catalog.may_lag);
        self.context.cluster_status.replace(cluster_status);
        self.wake_supervisors();
    }

    /// Has every part that follows the plan look at it again.
    pub(crate) fn wake_supervisors(&self) {
        for seat in self.seats() {
            seat.supervisor.changed.raise();
            seat.review();
        }
        if let Some(controller) = &self.controller {
            controller.supervisor.changed.raise();
            controller.changed.raise();
        }
    }

    /// Names a topic's life to clients: never zero, and unlike any of another cluster.
    pub(crate) fn topic_uuid(&self, topic: TopicId) -> u128 {
        self.context.catalog.borrow().cluster().id << 64 | u128::from(topic.0)
    }

    pub(crate) fn ticket(&self) -> Ticket {
        Ticket {
            shard: self.index,
            number: self.tickets.replace(self.tickets.get() + 1),
        }
    }

    async fn pass_reports_on(self: Rc<Self>) {
        loop {
            self.context.reported.take().await;
            let reports = self.context.reports.take();
            let noted = self.on_shard(0, |shard, responder| {
                shard.controller().gossip.note(reports);
                responder.send(Ok(()));
            });
            drop(noted.await);
        }
    }

    /// Names each other node that has run out of space since `known` was last brought up to date.
    fn log_full_nodes(&self, known: &mut Vec<NodeId>) {
        let cluster_status = self.cluster_status();
        let others = cluster_status.statuses().map(|status| status.info.id);
        let full = Vec::from_iter(
            others.filter(|id| *id != self.context.node && cluster_status.is_full(*id)),
        );
        for node in full.iter().filter(|node| !known.contains(node)) {
            tracing::warn!(%node, "node is out of space");
        }
        *known = full;
    }

    /// Times out what waits for a lane or a peer, and lets other lanes use the space that these
    /// have freed.
    async fn keep_time(self: Rc<Self>) {
        let period = if self.context.is_clustered() {
            TICK
        } else {
            Duration::from_secs(1)
        };
        let mut full_nodes = Vec::new();
        loop {
            self.context.expire_calls();
            for (&id, seat) in self.seats.borrow().iter() {
                seat.review();
                if self.options.store_bytes_max.is_some()
                    && let Some(lane) = seat.lane()
                {
                    (self.usage).set_lane_bytes(id, lane.log().claimed_bytes());
                }
            }
            if self.index == 0 {
                self.log_full_nodes(&mut full_nodes);
            }
            self.host.sleep(period).await;
        }
    }
}
