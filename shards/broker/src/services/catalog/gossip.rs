//! Shard 0's exchange of statuses with the other nodes, and its publishing of the catalog and the
//! cluster status to this node's shards.
//!
//! A node joins by telling any member its status. A cluster is founded by the lowest of its
//! `peers`, alone, once all the others have said that they are empty; they then join it.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use futures_lite::future::or;
use millrace_replication::Identity;
use millrace_replication::cluster::{
    Body, CUT_OFF, Channel, ClusterStatus, Context, NodeStatus, Peer, ReplicaStatus,
    ReplicaSupervisor, Traffic,
};
use millrace_replication::replica::{Observer, Replica};
use millrace_runtime::{Class, Mutex, Signal};
use millrace_state::cluster::{Cluster, NODES_MAX, NodeInfo};
use millrace_state::{Catalog, Error, LaneId, NodeId, ReplicaId};

use super::clocks::Clocks;
use crate::routing::Router;

const PERIOD: Duration = Duration::from_millis(100);
/// A node that says nothing for this long is taken for dead.
const SILENCE: Duration = Duration::from_secs(1);
/// With users, the shards are given an unchanged status this often, so that they know it is current.
const RENEWAL: Duration = Duration::from_millis(400);
/// An empty node listens this long before it founds a cluster, in case it was wiped from one.
const FOUNDING_DELAY: Duration = Duration::from_millis(700);
const CHANNEL: Channel = Channel {
    group: LaneId::CATALOG,
    traffic: Traffic::Calls,
};

/// Tells the gossip when the catalog's replica has applied entries.
struct Progress(Rc<Signal>);

impl Observer for Progress {
    fn leadership_changed(&self, _is_leading: bool) {}

    fn progressed(&self) {
        self.0.raise();
    }
}

pub struct Gossip {
    router: Rc<Router>,
    context: Rc<Context>,
    /// Of this node's replica of the catalog.
    pub supervisor: Rc<ReplicaSupervisor<Catalog>>,
    /// Raised when shard 0 has been given a new catalog or cluster status.
    published: Rc<Signal>,
    /// Raised when anything that goes into this node's status or the cluster's may have changed.
    changed: Signal,
    /// Raised when this node's replica of the catalog may have applied entries.
    applied: Rc<Signal>,
    /// Why this node cannot go on, until a later round succeeds.
    problem: RefCell<Option<String>>,
    identity: Cell<Identity>,
    raising: Mutex,
    reports: RefCell<BTreeMap<LaneId, ReplicaStatus>>,
    heard: RefCell<BTreeMap<NodeId, (Duration, Arc<NodeStatus>)>>,
    clocks: RefCell<Clocks>,
    /// The newest catalog that the store is ready for.
    prepared: RefCell<Catalog>,
    /// As the store had it at the start, for judging other nodes before a catalog is published.
    stored: RefCell<Arc<Cluster>>,
    raised_version: Cell<Option<u64>>,
    /// Some node has shown that a cluster exists, so this one must never found another.
    has_heard_of_data: Cell<bool>,
    /// Statuses that were ignored.
    ignored: Cell<u64>,
    published_version: Cell<u64>,
    /// The last term in which this node led the catalog, and the version that it began with.
    inherited: Cell<(u64, u64)>,
    is_publishing: Cell<bool>,
}

impl Gossip {
    pub fn new(router: &Rc<Router>, published: Rc<Signal>) -> Rc<Self> {
        let (context, applied) = (router.context.clone(), Rc::new(Signal::default()));
        let (host, own_applied) = (context.host.clone(), applied.clone());
        let on_replica = Box::new(move |replica: Option<Rc<Replica<Catalog>>>| {
            if let Some(replica) = replica {
                host.spawn_in(
                    Class::Raft,
                    Box::pin(replica.drive(Progress(own_applied.clone()))),
                );
            }
        });
        let gossip = Rc::new(Self {
            router: router.clone(),
            supervisor: ReplicaSupervisor::new(context.clone(), LaneId::CATALOG, on_replica),
            published,
            changed: Signal::default(),
            problem: RefCell::default(),
            identity: Cell::new(context.layout.identity),
            raising: Mutex::default(),
            reports: RefCell::default(),
            heard: RefCell::default(),
            applied,
            clocks: RefCell::default(),
            prepared: RefCell::default(),
            stored: RefCell::default(),
            raised_version: Cell::new(None),
            has_heard_of_data: Cell::new(false),
            ignored: Cell::new(0),
            published_version: Cell::new(0),
            inherited: Cell::default(),
            is_publishing: Cell::new(false),
            context,
        });
        router.context.mesh.register(&gossip);
        gossip
    }

    /// Why this node cannot follow the catalog, if it cannot.
    pub fn problem(&self) -> Option<String> {
        self.problem.borrow().clone()
    }

    /// Hands the catalog's leadership over, and tells the other nodes that this one is stopping.
    pub fn begin_stopping(&self) {
        self.wake_catalog_tasks();
        self.changed.raise();
    }

    fn wake_catalog_tasks(&self) {
        self.supervisor.changed.raise();
        self.published.raise();
    }

    pub fn remember(&self, stored: Arc<Cluster>) {
        self.stored.replace(stored);
    }

    /// Takes the reports of one of this node's shards.
    pub fn note(&self, mut reports: BTreeMap<LaneId, ReplicaStatus>) {
        self.reports.borrow_mut().append(&mut reports);
        self.changed.raise();
    }

    pub fn hear(&self, status: NodeStatus, wall_ms: i64) {
        let (node, mut heard) = (status.info.id, self.heard.borrow_mut());
        let known = heard.get(&node).map(|(_, known)| known.clone());
        if let Some(reason) = self.reason_to_ignore(&status, known.as_deref(), heard.len()) {
            let count = self.ignored.replace(self.ignored.get() + 1) + 1;
            if count.is_power_of_two() {
                tracing::warn!(%node, address = ?status.info.peer, "ignoring a node: {reason}");
            }
            return;
        }
        self.has_heard_of_data
            .update(|heard| heard || !status.is_empty);
        if known.is_none() {
            tracing::info!(%node, address = ?status.info.peer, "node is live");
        }
        let ahead_ms = self.context.host.wall_ms().saturating_sub(wall_ms);
        self.clocks.borrow_mut().hear(node, ahead_ms);
        let unchanged = known.filter(|known| **known == status);
        if unchanged.is_none() {
            self.changed.raise();
        }
        let status = unchanged.unwrap_or_else(|| Arc::new(status));
        heard.insert(node, (self.context.host.now(), status));
    }

    fn reason_to_ignore(
        &self,
        status: &NodeStatus,
        known: Option<&NodeStatus>,
        live: usize,
    ) -> Option<&'static str> {
        let catalog = self.context.catalog();
        let (stored, info) = (self.stored.borrow(), &status.info);
        let cluster = if catalog.version() == 0 {
            &stored
        } else {
            catalog.cluster()
        };
        let is_duplicate = known.is_some_and(|known| known.info.incarnation != info.incarnation);
        if info.id == self.context.node || is_duplicate {
            Some("another live node has its cluster.node_id")
        } else if cluster.id != 0 && status.cluster_id != 0 && cluster.id != status.cluster_id {
            Some("its store belongs to another cluster; empty it to let it join this one")
        } else if cluster.written_off.contains(&info.store()) {
            Some("a forced recovery went on without it; empty its store to let it join again")
        } else if info.protocol < cluster.protocol() {
            Some("it speaks an older protocol than the cluster has moved on to; upgrade it")
        } else if known.is_none() && live >= 2 * NODES_MAX {
            Some("too many nodes are live")
        } else {
            None
        }
    }

    /// Whether every shard has the catalog and the cluster status that shard 0 has.
    pub fn is_published(&self) -> bool {
        !self.is_publishing.get()
    }

    pub fn note_link_lost(&self, node: NodeId) {
        if self.heard.borrow_mut().remove(&node).is_some() {
            tracing::info!(%node, "lost the link to a node");
            self.changed.raise();
        }
    }

    /// Runs rounds for as long as the process lives.
    pub async fn run(self: Rc<Self>, info: NodeInfo) {
        let host = &self.context.host;
        let began = host.now();
        // Beside the exchange, so that a stuck disk does not silence a node whose groups still work.
        let follow = async {
            loop {
                self.pause(&self.applied, PERIOD).await;
                self.prepare(info.store(), began).await;
            }
        };
        self.collect_reports().await;
        self.prepare(info.store(), began).await;
        or(follow, self.exchange(&info)).await
    }

    async fn collect_reports(&self) {
        let catalog = (LaneId::CATALOG, self.supervisor.first_report());
        let mut reports = BTreeMap::from([catalog]);
        for index in 0..self.context.options.cores.len() {
            let answer = self.router.on_shard(index, |router, responder| {
                let supervisors = router
                    .local_lanes()
                    .into_iter()
                    .map(|local_lane| local_lane.supervisor.clone());
                let reports =
                    supervisors.map(|supervisor| (supervisor.group, supervisor.first_report()));
                responder.send(Ok(Vec::from_iter(reports)));
            });
            reports.extend(answer.await.into_iter().flatten());
        }
        reports.append(&mut self.reports.borrow_mut());
        self.note(reports);
    }

    /// Waits for `signal`, and no longer than `period` unless this is a single node with no problem.
    async fn pause(&self, signal: &Signal, period: Duration) {
        if self.context.is_clustered() || self.problem.borrow().is_some() {
            or(signal.take(), self.context.host.sleep(period)).await;
        } else {
            signal.take().await;
        }
    }

    /// Readies the store for the applied catalog, which may then be published.
    async fn prepare(&self, own: ReplicaId, began: Duration) {
        let replica = self.supervisor.replica();
        let applied = replica.map(|replica| replica.state().clone());
        let known = self.prepared.borrow().clone();
        let catalog = applied
            .filter(|applied| applied.version() > known.version())
            .unwrap_or(known);
        let is_new = self.raised_version.get() != Some(catalog.version());
        let prepared = async {
            if self.context.host.now() >= began + FOUNDING_DELAY || !self.context.is_clustered() {
                self.found_cluster().await?;
            }
            if is_new {
                self.found_lanes(&catalog, own).await?;
                self.raised_version.set(Some(catalog.version()));
            }
            Ok(())
        };
        let prepared: Result<(), Error> = prepared.await;
        let problem = prepared.err().map(|error| error.to_string());
        if let Some(problem) = problem.as_ref().filter(|_| self.problem.borrow().is_none()) {
            tracing::error!(problem, "this node cannot follow the catalog");
        }
        self.problem.replace(problem);
        if is_new {
            self.prepared.replace(catalog);
            self.changed.raise();
        }
    }

    async fn exchange(&self, info: &NodeInfo) {
        let host = &self.context.host;
        let mut due = host.now();
        let mut told: Option<Arc<NodeStatus>> = None;
        loop {
            let catalog = self.prepared.borrow().clone();
            let status = Arc::new(self.status(info, &catalog));
            let addresses = self.addresses(&catalog);
            if told.as_ref() != Some(&status) || host.now() >= due {
                self.tell(&status, &addresses);
                (told, due) = (Some(status.clone()), host.now() + PERIOD);
            }
            self.publish(catalog, status, addresses).await;
            self.pause(&self.changed, due.saturating_sub(host.now()))
                .await;
        }
    }

    /// Moves the store to its next generation.
    pub async fn raise_generation(&self, lanes: u32) -> Result<(), Error> {
        let _turn = self.raising.lock().await;
        let before = self.identity.get();
        let mut identity = Identity {
            lanes: before.lanes.max(lanes),
            ..before
        };
        let raised = self
            .context
            .layout
            .next_generation(&*self.context.disk, &mut identity)
            .await;
        if raised.is_err() {
            identity.lanes = before.lanes;
        }
        self.identity.set(identity);
        raised.map_err(|error| {
            Error::failed(format!("the store's identity cannot be written: {error}"))
        })
    }

    async fn found_cluster(&self) -> Result<(), Error> {
        let (supervisor, node) = (&self.supervisor, self.context.node);
        let is_founder = self.context.options.cluster.as_ref().is_none_or(|cluster| {
            let (heard, founders) = (self.heard.borrow(), cluster.peers.iter().map(|(id, _)| *id));
            founders.clone().min() == Some(node)
                && founders
                    .clone()
                    .all(|other| other == node || heard.contains_key(&other))
                && !self.has_heard_of_data.get()
        });
        if is_founder && self.is_empty() {
            let id = ReplicaId::new(node, self.context.host.random() as u32);
            supervisor
                .create_as_founder(id, vec![id], 0)
                .await
                .map_err(Error::failed)?;
        }
        Ok(())
    }

    /// Makes the logs of the new lanes that this node founds, and only then counts them.
    async fn found_lanes(&self, catalog: &Catalog, own: ReplicaId) -> Result<(), Error> {
        let plans = &catalog.cluster().lanes;
        if plans.len() > self.identity.get().lanes as usize {
            // A killed broker's write may yet count these lanes, whose files are about to be remade.
            self.raise_generation(0).await?;
        }
        // After a forced recovery a new lane may take the partitions of a lost one, whose leader
        // epochs must go on rising.
        let record = self.supervisor.record.borrow().clone();
        let term_min = record.map_or(0, |record| record.term_min);
        let mut founding = Vec::new();
        for (lane, plan) in (0..)
            .map(LaneId)
            .zip(plans)
            .skip(self.identity.get().lanes as usize)
        {
            if plan.founders.contains(&own) {
                let founders = plan.founders.clone();
                founding.push(self.router.on_shard(
                    self.router.owner(lane),
                    move |router, responder| {
                        let local_lane = router.local_lane_or_new(lane);
                        router.host.spawn(Box::pin(async move {
                            let founded = local_lane
                                .supervisor
                                .create_as_founder(own, founders, term_min)
                                .await;
                            responder.send(founded.map_err(Error::failed));
                        }));
                    },
                ));
            }
        }
        let mut founded = Ok(());
        for answer in founding {
            founded = founded.and(answer.await);
        }
        founded?;
        self.raise_generation(plans.len() as u32).await
    }

    fn is_empty(&self) -> bool {
        self.identity.get().lanes == 0 && self.supervisor.never_had_replica()
    }

    /// Nodes take their catalog for current once it is as new as its leader has published. So a new
    /// leader says that it leads only when that includes all that earlier ones committed.
    fn has_published_inherited(&self, term: u64) -> bool {
        if self.inherited.get().0 != term {
            let Some(replica) = self.supervisor.replica() else {
                return false;
            };
            self.inherited.set((term, replica.state().version()));
        }
        self.published_version.get() >= self.inherited.get().1
    }

    fn status(&self, info: &NodeInfo, catalog: &Catalog) -> NodeStatus {
        let cluster = catalog.cluster();
        let heard = self.heard.borrow();
        // The catalog has a node's old address until a majority has found each other again.
        let members = cluster
            .nodes
            .iter()
            .map(|(node, member)| match heard.get(node) {
                Some((_, status)) => &status.info,
                None => &member.info,
            });
        let mut reports = self.reports.borrow().clone();
        let leads = reports.get_mut(&LaneId::CATALOG).is_some_and(|report| {
            (report.leading).take_if(|(term, _)| !self.has_published_inherited(*term));
            report.leading.is_some()
        });
        if self.router.is_cut_off() {
            let problem = &mut reports.entry(LaneId::CATALOG).or_default().problem;
            let cause = problem.take().map(|cause| format!(": {cause}"));
            *problem = Some(format!("{CUT_OFF}{}", cause.unwrap_or_default()));
        }
        NodeStatus {
            info: info.clone(),
            cluster_id: cluster.id,
            is_empty: self.is_empty(),
            is_stopping: self.context.is_stopping.get(),
            catalog_version: self.published_version.get(),
            reports,
            contacts: members.map(|info| (info.id, info.peer.clone())).collect(),
            removed: cluster.removed.iter().copied().filter(|_| leads).collect(),
        }
    }

    /// Where each other node is. What a node says itself counts most.
    fn addresses(&self, catalog: &Catalog) -> BTreeMap<NodeId, Arc<str>> {
        let now = self.context.host.now();
        let mut heard = self.heard.borrow_mut();
        heard.retain(|node, (at, _)| {
            let is_live = now < *at + SILENCE;
            if !is_live {
                tracing::warn!(%node, "node has gone silent");
            }
            is_live
        });
        let statuses = || heard.values().map(|(_, status)| status);
        let options = self.context.options.cluster.iter();
        let configured = options.flat_map(|cluster| &cluster.peers);
        let contacts =
            configured.chain(statuses().flat_map(|status| status.contacts.iter().take(NODES_MAX)));
        let members = catalog.cluster().nodes.values().map(|member| &member.info);
        let known = members.chain(statuses().map(|status| &status.info));
        (contacts.map(|(node, address)| (*node, address)))
            .chain(known.map(|info| (info.id, &info.peer)))
            .filter(|(node, address)| *node != self.context.node && !address.is_empty())
            .map(|(node, address)| (node, address.as_str().into()))
            .collect()
    }

    fn tell(&self, status: &NodeStatus, addresses: &BTreeMap<NodeId, Arc<str>>) {
        let Some(cluster) = &self.context.options.cluster else {
            return;
        };
        let (own, heard) = (self.context.node, self.heard.borrow());
        let is_missing = |node: &NodeId| *node != own && !heard.contains_key(node);
        let peer = |node, address: &str| Peer {
            node,
            address: address.into(),
        };
        let known = addresses.iter().map(|(node, at)| peer(Some(*node), at));
        // A node that is missing may have moved, so it is tried wherever anyone says that it is.
        let statuses = || heard.values().map(|(_, status)| status);
        let contacts = statuses().flat_map(|status| status.contacts.iter().take(NODES_MAX));
        let guessed = (cluster.peers.iter().chain(contacts))
            .filter(|(node, address)| is_missing(node) && !address.is_empty())
            .map(|(node, address)| peer(Some(*node), address));
        let is_seeking = status.cluster_id == 0
            || heard.is_empty()
            || status.contacts.iter().any(|(node, _)| is_missing(node));
        let is_found = |seed: &String| {
            *seed == status.info.peer || statuses().any(|other| other.info.peer == *seed)
        };
        let seeds = (cluster.join.iter())
            .filter(|seed| is_seeking && !is_found(seed))
            .map(|seed| peer(None, seed));
        let peers = BTreeSet::from_iter(known.chain(guessed).chain(seeds));

        let (status, wall_ms) = (status.clone(), self.context.host.wall_ms());
        let message = Body::NodeStatus { status, wall_ms }.encode(own);
        for peer in peers {
            (self.context).send_parts(&peer, CHANNEL, vec![message.clone()]);
        }
    }

    async fn publish(
        &self,
        mut catalog: Catalog,
        own: Arc<NodeStatus>,
        addresses: BTreeMap<NodeId, Arc<str>>,
    ) {
        let (old_catalog, old_status) = (self.router.catalog(), self.router.cluster_status());
        let heard = self.heard.borrow().clone().into_iter();
        let statuses = heard.map(|(node, (_, status))| (node, status));
        let statuses = statuses.chain([(self.context.node, own)]).collect();
        let mut cluster_status: ClusterStatus = old_status.next(statuses, self.context.host.now());
        (cluster_status.addresses, cluster_status.lanes_founded) =
            (addresses, self.identity.get().lanes);
        let is_live = |node| cluster_status.status(node).is_some();
        cluster_status.clocks =
            (self.clocks.borrow_mut()).judge(is_live, catalog.cluster().nodes.len());

        let leader = cluster_status
            .leader(LaneId::CATALOG)
            .and_then(|leader| cluster_status.status(leader));
        let version = catalog.version();
        catalog.may_lag = leader.is_none_or(|leader| version < leader.catalog_version);
        let now = self.context.host.now();
        let is_due = self.router.can_go_stale() && now >= old_status.made_at + RENEWAL;
        if (version, catalog.may_lag) == (old_catalog.version(), old_catalog.may_lag)
            && cluster_status == *old_status
            && !is_due
        {
            return;
        }
        cluster_status.made_at = now;
        let (catalog, cluster_status) = (Arc::new(catalog), Arc::new(cluster_status));
        let send = |index| {
            let (catalog, cluster_status) = (catalog.clone(), cluster_status.clone());
            self.router.on_shard(index, move |router, responder| {
                router.learn(catalog, cluster_status);
                responder.send(Ok(()));
            })
        };
        let sent: Vec<_> = (0..self.context.options.cores.len()).map(send).collect();
        self.wake_catalog_tasks();
        self.is_publishing.set(true);
        for answer in sent {
            drop(answer.await);
        }
        self.is_publishing.set(false);
        if self.published_version.replace(version) != version {
            self.changed.raise();
        }
    }
}
