//! Shard 0's exchange of statuses with the other nodes, and its publishing of the catalog and the
//! view to this node's shards.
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
use millrace_replication::cluster::{Body, Channel, NodeStatus, Peer, Report, Traffic};
use millrace_runtime::{Mutex, Signal};
use millrace_state::cluster::{Cluster, NODES_MAX, NodeInfo};
use millrace_state::{Catalog, Error, LaneId, NodeId, ReplicaId};

use super::clocks::Clocks;
use super::{ClusterStatus, Context};
use crate::routing::Router;

const PERIOD: Duration = Duration::from_millis(100);
/// A node that says nothing for this long is taken for dead.
const SILENCE: Duration = Duration::from_secs(1);
/// An empty node listens this long before it founds a cluster, in case it was wiped from one.
const FOUNDING_DELAY: Duration = Duration::from_millis(700);
const CHANNEL: Channel = Channel {
    group: LaneId::CATALOG,
    traffic: Traffic::Calls,
};

pub struct Gossip {
    context: Rc<Context>,
    /// Raised when anything that goes into the status or the view may have changed.
    pub changed: Signal,
    /// Raised when this node's replica of the catalog may have applied entries.
    pub applied: Signal,
    /// Why this node cannot go on, until a later round succeeds.
    pub problem: RefCell<Option<String>>,
    identity: Cell<Identity>,
    raising: Mutex,
    reports: RefCell<BTreeMap<LaneId, Report>>,
    heard: RefCell<BTreeMap<NodeId, (Duration, Arc<NodeStatus>)>>,
    clocks: RefCell<Clocks>,
    /// The newest catalog that the store is ready for.
    prepared: RefCell<Catalog>,
    /// As the store had it at the start, for judging other nodes before a catalog is published.
    stored: RefCell<Arc<Cluster>>,
    raised_version: Cell<Option<u64>>,
    /// Some node has shown that a cluster exists, so this one must never found another.
    has_heard_of_data: Cell<bool>,
    strangers: Cell<u64>,
    published_version: Cell<u64>,
    /// The last term in which this node led the catalog, and the version that it began with.
    inherited: Cell<(u64, u64)>,
    is_publishing: Cell<bool>,
}

impl Gossip {
    pub fn new(context: Rc<Context>) -> Self {
        Self {
            changed: Signal::default(),
            problem: RefCell::default(),
            identity: Cell::new(context.layout.identity),
            raising: Mutex::default(),
            reports: RefCell::default(),
            heard: RefCell::default(),
            applied: Signal::default(),
            clocks: RefCell::default(),
            prepared: RefCell::default(),
            stored: RefCell::default(),
            raised_version: Cell::new(None),
            has_heard_of_data: Cell::new(false),
            strangers: Cell::new(0),
            published_version: Cell::new(0),
            inherited: Cell::default(),
            is_publishing: Cell::new(false),
            context,
        }
    }

    pub fn remember(&self, stored: Arc<Cluster>) {
        self.stored.replace(stored);
    }

    /// Takes the reports of one of this node's shards.
    pub fn note(&self, mut reports: BTreeMap<LaneId, Report>) {
        self.reports.borrow_mut().append(&mut reports);
        self.changed.raise();
    }

    pub fn hear(&self, status: NodeStatus, wall_ms: i64) {
        let (node, mut heard) = (status.info.id, self.heard.borrow_mut());
        let known = heard.get(&node).map(|(_, known)| known.clone());
        if let Some(objection) = self.objection(&status, known.as_deref(), heard.len()) {
            let count = self.strangers.replace(self.strangers.get() + 1) + 1;
            if count.is_power_of_two() {
                tracing::warn!(%node, address = ?status.info.peer, "ignoring a node: {objection}");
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

    fn objection(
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
        let is_double = known.is_some_and(|known| known.info.incarnation != info.incarnation);
        if info.id == self.context.node || is_double {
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

    /// Whether every shard has the catalog and the view that shard 0 has.
    pub fn is_published(&self) -> bool {
        !self.is_publishing.get()
    }

    pub fn lose(&self, node: NodeId) {
        if self.heard.borrow_mut().remove(&node).is_some() {
            tracing::info!(%node, "lost the link to a node");
            self.changed.raise();
        }
    }

    /// Runs rounds for as long as the process lives.
    pub async fn run(&self, shard: &Rc<Router>, info: NodeInfo) {
        let host = &self.context.host;
        let began = host.now();
        // Beside the exchange, so that a stuck disk does not silence a node whose groups still work.
        let follow = async {
            loop {
                self.pause(&self.applied, PERIOD).await;
                self.prepare(shard, info.store(), began).await;
            }
        };
        self.survey(shard).await;
        self.prepare(shard, info.store(), began).await;
        or(follow, self.exchange(shard, &info)).await
    }

    async fn survey(&self, shard: &Rc<Router>) {
        let catalog = (
            LaneId::CATALOG,
            shard.controller().supervisor.first_report(),
        );
        let mut reports = BTreeMap::from([catalog]);
        for index in 0..self.context.options.cores.len() {
            let answer = shard.on_shard(index, |shard, responder| {
                let supervisors = shard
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

    /// Waits for `signal`, and no longer than `period` unless this is a single node at ease.
    async fn pause(&self, signal: &Signal, period: Duration) {
        if self.context.is_clustered() || self.problem.borrow().is_some() {
            or(signal.take(), self.context.host.sleep(period)).await;
        } else {
            signal.take().await;
        }
    }

    /// Readies the store for the applied catalog, which may then be published.
    async fn prepare(&self, shard: &Rc<Router>, own: ReplicaId, began: Duration) {
        let replica = shard.controller().supervisor.replica();
        let applied = replica.map(|replica| replica.state().clone());
        let known = self.prepared.borrow().clone();
        let catalog = applied
            .filter(|applied| applied.version() > known.version())
            .unwrap_or(known);
        let is_new = self.raised_version.get() != Some(catalog.version());
        let prepared = async {
            if self.context.host.now() >= began + FOUNDING_DELAY || !self.context.is_clustered() {
                self.found_cluster(shard).await?;
            }
            if is_new {
                self.found_lanes(shard, &catalog, own).await?;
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

    async fn exchange(&self, shard: &Rc<Router>, info: &NodeInfo) {
        let host = &self.context.host;
        let mut due = host.now();
        let mut told: Option<Arc<NodeStatus>> = None;
        loop {
            let catalog = self.prepared.borrow().clone();
            let status = Arc::new(self.status(shard, info, &catalog));
            let addresses = self.addresses(&catalog);
            if told.as_ref() != Some(&status) || host.now() >= due {
                self.tell(&status, &addresses);
                (told, due) = (Some(status.clone()), host.now() + PERIOD);
            }
            self.publish(shard, catalog, status, addresses).await;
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
            .raise(&*self.context.disk, &mut identity)
            .await;
        if raised.is_err() {
            identity.lanes = before.lanes;
        }
        self.identity.set(identity);
        raised.map_err(|error| {
            Error::failed(format!("the store's identity cannot be written: {error}"))
        })
    }

    async fn found_cluster(&self, shard: &Rc<Router>) -> Result<(), Error> {
        let (supervisor, node) = (&shard.controller().supervisor, self.context.node);
        let is_founder = self.context.options.cluster.as_ref().is_none_or(|cluster| {
            let (heard, founders) = (self.heard.borrow(), cluster.peers.iter().map(|(id, _)| *id));
            founders.clone().min() == Some(node)
                && founders
                    .clone()
                    .all(|other| other == node || heard.contains_key(&other))
                && !self.has_heard_of_data.get()
        });
        if is_founder && self.is_empty(shard) {
            let id = ReplicaId::new(node, self.context.host.random() as u32);
            supervisor
                .found(id, vec![id], 0)
                .await
                .map_err(Error::failed)?;
        }
        Ok(())
    }

    /// Makes the logs of the new lanes that this node founds, and only then counts them.
    async fn found_lanes(
        &self,
        shard: &Rc<Router>,
        catalog: &Catalog,
        own: ReplicaId,
    ) -> Result<(), Error> {
        let plans = &catalog.cluster().lanes;
        if plans.len() > self.identity.get().lanes as usize {
            // A killed broker's write may yet count these lanes, whose files are about to be remade.
            self.raise_generation(0).await?;
        }
        // After a forced recovery a new lane may take the partitions of a lost one, whose leader
        // epochs must go on rising.
        let record = shard.controller().supervisor.record.borrow().clone();
        let term_min = record.map_or(0, |record| record.term_min);
        let mut founding = Vec::new();
        for (lane, plan) in (0..)
            .map(LaneId)
            .zip(plans)
            .skip(self.identity.get().lanes as usize)
        {
            if plan.founders.contains(&own) {
                let founders = plan.founders.clone();
                founding.push(shard.on_shard(shard.owner(lane), move |shard, responder| {
                    let local_lane = shard.local_lane_or_new(lane);
                    shard.host.spawn(Box::pin(async move {
                        let founded = local_lane.supervisor.found(own, founders, term_min).await;
                        responder.send(founded.map_err(Error::failed));
                    }));
                }));
            }
        }
        let mut founded = Ok(());
        for answer in founding {
            founded = founded.and(answer.await);
        }
        founded?;
        self.raise_generation(plans.len() as u32).await
    }

    fn is_empty(&self, shard: &Router) -> bool {
        self.identity.get().lanes == 0 && shard.controller().supervisor.is_untouched()
    }

    /// Nodes take their catalog for current once it is as new as its leader has published. So a new
    /// leader says that it leads only when that includes all that earlier ones committed.
    fn has_published_inherited(&self, shard: &Router, term: u64) -> bool {
        if self.inherited.get().0 != term {
            let Some(replica) = shard.controller().supervisor.replica() else {
                return false;
            };
            self.inherited.set((term, replica.state().version()));
        }
        self.published_version.get() >= self.inherited.get().1
    }

    fn status(&self, shard: &Router, info: &NodeInfo, catalog: &Catalog) -> NodeStatus {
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
            (report.leading).take_if(|(term, _)| !self.has_published_inherited(shard, *term));
            report.leading.is_some()
        });
        NodeStatus {
            info: info.clone(),
            cluster_id: cluster.id,
            is_empty: self.is_empty(shard),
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
        let hearsay =
            configured.chain(statuses().flat_map(|status| status.contacts.iter().take(NODES_MAX)));
        let members = catalog.cluster().nodes.values().map(|member| &member.info);
        let known = members.chain(statuses().map(|status| &status.info));
        (hearsay.map(|(node, address)| (*node, address)))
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
        let hearsay = statuses().flat_map(|status| status.contacts.iter().take(NODES_MAX));
        let guessed = (cluster.peers.iter().chain(hearsay))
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
        shard: &Rc<Router>,
        mut catalog: Catalog,
        own: Arc<NodeStatus>,
        addresses: BTreeMap<NodeId, Arc<str>>,
    ) {
        let (old_catalog, old_status) = (shard.catalog(), shard.cluster_status());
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
        if (version, catalog.may_lag) == (old_catalog.version(), old_catalog.may_lag)
            && cluster_status == *old_status
        {
            return;
        }
        let (catalog, cluster_status) = (Arc::new(catalog), Arc::new(cluster_status));
        let send = |index| {
            let (catalog, cluster_status) = (catalog.clone(), cluster_status.clone());
            shard.on_shard(index, move |shard, responder| {
                shard.learn(catalog, cluster_status);
                responder.send(Ok(()));
            })
        };
        let sent: Vec<_> = (0..self.context.options.cores.len()).map(send).collect();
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
