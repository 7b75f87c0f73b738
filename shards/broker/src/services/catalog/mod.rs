//! The manager of topics and nodes, on shard 0. On the node that leads the catalog it is the
//! catalog's one writer.
//!
//! Topic changes are made one at a time: commit the intent, order it on every lane, confirm it,
//! wait until every live node has the new catalog, and only then answer. An intent that a crash or
//! a change of leader interrupts is carried out by whichever node leads next.

mod backups;
mod clocks;
mod gossip;
mod queue_groups;
mod replication_factor;
mod users;

use std::rc::Rc;
use std::time::Duration;

use futures_lite::future::or;
use millrace_replication::cluster::{ClusterStatus, Context, Op, ReplicaSupervisor};
use millrace_replication::limits::TOPICS_KEY;
use millrace_replication::replica::{Observer, Replica, Stage};
use millrace_replication::{Answer, ClusterOptions, Responder};
use millrace_runtime::{Mutex, Signal, join_all};
use millrace_state::catalog::CatalogEntry;
use millrace_state::cluster::{Cluster, ClusterChange, NodeState};
use millrace_state::kafka_configs::{self, BATCH_BYTES_MAX};
use millrace_state::partitions::PartitionChange;
use millrace_state::topics::{Plan, TopicChange};
use millrace_state::{Catalog, Error, LaneId, NodeId, Outcome};
use serde::{Deserialize, Serialize};

use self::gossip::Gossip;
use crate::lane::Principal;
use crate::routing::{Call, Handler, Router};

pub use backups::NoteBackup;
pub use queue_groups::{ChangeQueueGroup, ChangeQueueGroupForUser, DeleteQueueGroups};
pub use replication_factor::ConfiguredFactor;
pub use users::ChangeUser;

/// A node that has not caught up by then learns of the change late, and clients there retry.
const SPREAD_MAX: Duration = Duration::from_secs(2);
const SPREAD_POLL: Duration = Duration::from_micros(500);
const RETRY_PAUSE: Duration = Duration::from_millis(200);

pub struct Controller {
    pub supervisor: Rc<ReplicaSupervisor<Catalog>>,
    pub gossip: Rc<Gossip>,
    /// Raised when the catalog or the view has changed.
    pub changed: Signal,
    /// A connection has one change waiting at a time, which bounds these two queues. Nodes and
    /// placement have their own turn, since a topic change can wait for them.
    topics_turn: Mutex,
    cluster_turn: Mutex,
}

struct Watcher(Rc<Gossip>);

impl Observer for Watcher {
    fn led(&self, _is_leading: bool) {}

    fn progressed(&self) {
        self.0.applied.raise();
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub struct ChangeTopic {
    name: String,
    change: TopicChange,
    caller: Principal,
}

impl Call for ChangeTopic {
    const OP: Op = Op(3);
    const IS_FOR_CATALOG: bool = true;
    const IS_REPEATABLE: bool = false;
    type Reply = Plan;

    fn serve(self, shard: &Rc<Router>, _: LaneId, responder: Responder<Plan>) {
        let own = shard.clone();
        shard.host.spawn(Box::pin(async move {
            responder.send(own.controller().change_topic(&own, &self).await);
        }));
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub struct ChangeCluster(ClusterChange, Principal);

impl Call for ChangeCluster {
    const OP: Op = Op(4);
    const IS_FOR_CATALOG: bool = true;
    type Reply = ();

    fn serve(self, shard: &Rc<Router>, _: LaneId, responder: Responder<()>) {
        let (own, Self(change, caller)) = (shard.clone(), self);
        shard.host.spawn(Box::pin(async move {
            let controller = own.controller();
            let changed = controller
                .edit_cluster(|cluster| {
                    own.check_known(&caller)
                        .and_then(|()| cluster.change(&change))
                })
                .await;
            if changed.is_ok() {
                tracing::info!(?change, ?caller, "cluster changed");
                controller.spread(&own).await;
            }
            responder.send(changed);
        }));
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub struct ChangePartitions(PartitionChange);

impl Call for ChangePartitions {
    const OP: Op = Op(5);
    type Reply = ();

    fn serve(self, shard: &Rc<Router>, lane: LaneId, responder: Responder<()>) {
        shard.with_leader(lane, responder, |lane, responder| {
            lane.change_partitions(self.0, responder)
        });
    }
}

impl Router {
    /// Checks a topic change against `catalog` and this node's limits.
    pub fn plan_topic(
        &self,
        catalog: &Catalog,
        name: &str,
        change: &TopicChange,
    ) -> Result<Plan, Error> {
        let plan = catalog.plan(name, change, self.options.partitions_max)?;
        let (asked, most) = (
            plan.topic.settings.batch_bytes_max,
            self.options.topic_frame_bytes(),
        );
        let had = (catalog.topic(name).ok()).and_then(|old| old.settings.batch_bytes_max);
        if asked != had && asked.is_some_and(|bytes| bytes > most) {
            return Err(Error::InvalidSetting {
                setting: BATCH_BYTES_MAX.into(),
                reason: format!(
                    "the most is {most}: a record has at most 16 MiB, and less if \
                     broker.max_record_size is set or broker.memory is small"
                ),
            });
        }
        // An older node would refuse what the others store.
        if asked != had && asked.is_some_and(|bytes| bytes > self.options.record_frame_bytes()) {
            catalog.cluster().check_protocol(kafka_configs::PROTOCOL)?;
        }
        Ok(plan)
    }

    /// Makes a topic change. Every live node has the new catalog by the time it is answered.
    pub fn change_topic(self: &Rc<Self>, name: &str, change: TopicChange) -> Answer<Plan> {
        self.change_topic_for(Principal::default(), name, change)
    }

    /// As [`Router::change_topic`], for a client.
    pub fn change_topic_for(
        self: &Rc<Self>,
        caller: Principal,
        name: &str,
        change: TopicChange,
    ) -> Answer<Plan> {
        let (shard, name) = (self.clone(), name.to_owned());
        let (responder, answer) = Responder::local();
        self.host.spawn(Box::pin(async move {
            let call = ChangeTopic {
                name,
                change,
                caller,
            };
            responder.send(shard.ask(LaneId::CATALOG, call).await);
        }));
        answer
    }

    /// Changes the catalog's plan for nodes and lanes. The lanes follow it afterwards.
    pub async fn change_cluster(
        self: &Rc<Self>,
        caller: Principal,
        change: ClusterChange,
    ) -> Result<(), Error> {
        self.ask(LaneId::CATALOG, ChangeCluster(change, caller))
            .await
    }
}

impl Controller {
    pub fn new(context: &Rc<Context>) -> Self {
        let gossip = Rc::new(Gossip::new(context.clone()));
        let (host, watched) = (context.host.clone(), gossip.clone());
        let on_replica = Box::new(move |replica: Option<Rc<Replica<Catalog>>>| {
            if let Some(replica) = replica {
                host.spawn(Box::pin(replica.drive(Watcher(watched.clone()))));
            }
        });
        Self {
            supervisor: ReplicaSupervisor::new(context.clone(), LaneId::CATALOG, on_replica),
            gossip,
            changed: Signal::default(),
            topics_turn: Mutex::default(),
            cluster_turn: Mutex::default(),
        }
    }

    /// Keeps the catalog's nodes and lanes in step with the nodes that are there.
    pub async fn manage_cluster(&self, shard: &Rc<Router>) {
        loop {
            let mut is_done = true;
            if self.leader().is_ok() {
                let edited = self.edit_cluster(|cluster| {
                    let cluster_status = shard.cluster_status();
                    if self.supervisor.write_off(cluster, &cluster_status) {
                        evolve(cluster, shard, &cluster_status);
                    }
                    Ok(())
                });
                is_done = edited.await.is_ok();
                if self.has_unfinished_change()
                    && let Some(turn) = self.topics_turn.try_lock()
                {
                    let own = shard.clone();
                    shard.host.spawn(Box::pin(async move {
                        if own.controller().finish_changes(&own).await.is_err() {
                            own.host.sleep(RETRY_PAUSE).await;
                        }
                        drop(turn);
                        own.controller().changed.raise();
                    }));
                }
            }
            if is_done && !shard.context.is_clustered() {
                self.changed.take().await;
            } else {
                or(self.changed.take(), shard.host.sleep(RETRY_PAUSE)).await;
            }
        }
    }

    /// Waits for the change under way, then closes the catalog's log.
    pub async fn close(&self) -> Result<(), Error> {
        let _turn = self.topics_turn.lock().await;
        let Some(replica) = self.supervisor.close() else {
            return Ok(());
        };
        replica.close().await?;
        self.gossip.raise_generation(0).await
    }

    fn leader(&self) -> Result<Rc<Replica<Catalog>>, Error> {
        let replica = self
            .supervisor
            .replica()
            .ok_or(Error::not_leader(LaneId::CATALOG))?;
        replica.check_running()?;
        Ok(replica)
    }

    fn has_unfinished_change(&self) -> bool {
        self.leader().is_ok_and(|replica| {
            let catalog = replica.state();
            let has_lost_lanes = catalog.lanes().count() < catalog.cluster().lanes.len();
            catalog.has_intent() || (has_lost_lanes && catalog.plan_replacement().is_some())
        })
    }

    async fn edit_cluster(
        &self,
        edit: impl FnOnce(&mut Cluster) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let _turn = self.cluster_turn.lock().await;
        let replica = self.settled().await?;
        let before = replica.state().cluster().clone();
        let mut cluster = Cluster::clone(&before);
        edit(&mut cluster)?;
        if cluster == *before {
            return Ok(());
        }
        commit(&replica, &CatalogEntry::Cluster(cluster)).await
    }

    /// The leader, once nothing that timed out is still in flight behind its applied state.
    async fn settled(&self) -> Result<Rc<Replica<Catalog>>, Error> {
        let replica = self.leader()?;
        if replica.has_unapplied() {
            let (responder, answer) = Responder::local();
            replica.reply_when(Stage::Applied, responder, Ok(()));
            answer
                .await
                .map_err(|_| Error::not_leader(LaneId::CATALOG))?;
        }
        // A change that is refused, or has nothing to do, is answered from this state alone.
        replica.check_leading()?;
        Ok(replica)
    }

    async fn change_topic(&self, shard: &Rc<Router>, asked: &ChangeTopic) -> Result<Plan, Error> {
        let ChangeTopic {
            name,
            change,
            caller,
        } = asked;
        let _turn = self.topics_turn.lock().await;
        let replica = self.finish_changes(shard).await?;
        if replica.state().lanes().next().is_none() {
            return Err(Error::NotReady);
        }
        shard.check_known(caller)?;
        let plan = shard.plan_topic(&replica.state(), name, change);
        let plan = plan.inspect_err(|error| shard.context.limits.note_error(error))?;
        let Some(entry) = &plan.entry else {
            return Ok(plan);
        };
        check_topic_room(shard, &replica.state(), entry)?;
        commit(&replica, entry).await?;
        if *change == TopicChange::Delete {
            // Clients that the deletion interrupts must then find the topic gone.
            self.spread(shard).await;
        }
        let carried_out = carry_out(shard, &replica).await;
        self.changed.raise();
        // A committed intent is carried out sooner or later, so no failure is a clean refusal now.
        carried_out.map_err(Error::with_unknown_outcome)?;
        self.spread(shard).await;
        let (partitions, revision) = (plan.topic.partitions.len(), plan.topic.revision);
        let action = match change {
            TopicChange::Define { .. } | TopicChange::Access { .. } => "defined",
            TopicChange::Truncate { .. } => "truncated",
            TopicChange::Delete => "deleted",
        };
        tracing::info!(
            topic = name,
            partitions,
            revision,
            ?caller,
            "topic {action}"
        );
        Ok(plan)
    }

    /// Finishes what earlier changes left, and replaces the partitions of lanes that were lost.
    async fn finish_changes(&self, shard: &Rc<Router>) -> Result<Rc<Replica<Catalog>>, Error> {
        let replica = self.settled().await?;
        while self.has_unfinished_change() {
            let replacement = Some(replica.state()).filter(|catalog| !catalog.has_intent());
            if let Some(entry) = replacement.and_then(|catalog| catalog.plan_replacement()) {
                commit(&replica, &entry).await?;
            }
            carry_out(shard, &replica).await?;
        }
        replica.check_running()?;
        Ok(replica)
    }

    /// Waits until every live node has published the catalog as it is now.
    async fn spread(&self, shard: &Router) {
        let Some(version) = self
            .supervisor
            .replica()
            .map(|replica| replica.state().version())
        else {
            return;
        };
        let deadline = shard.host.now() + SPREAD_MAX;
        loop {
            let (cluster_status, catalog) = (shard.cluster_status(), shard.catalog());
            let mut lagging = cluster_status
                .statuses()
                .filter(|status| status.catalog_version < version);
            let is_awaited = |node: NodeId| {
                let is_member = catalog.cluster().nodes.contains_key(&node);
                !shard.context.is_clustered() || (is_member && shard.host.now() < deadline)
            };
            if !lagging.any(|status| is_awaited(status.info.id)) {
                return;
            }
            shard.host.sleep(SPREAD_POLL).await;
        }
    }
}

fn check_topic_room(shard: &Router, catalog: &Catalog, entry: &CatalogEntry) -> Result<(), Error> {
    match entry.definition() {
        Some(new) if catalog.topic(&new.name).is_err() => {
            let count = catalog.topics().len();
            (shard.context.limits).check(TOPICS_KEY, count, shard.options.topics_max)
        }
        _ => Ok(()),
    }
}

async fn commit(replica: &Replica<Catalog>, entry: &CatalogEntry) -> Result<(), Error> {
    replica.check_running()?;
    replica.state().cluster().check_protocol(entry.protocol())?;
    replica.propose(entry.encode().into());
    let (responder, answer) = Responder::local();
    replica.reply_when(Stage::Applied, responder, Ok(()));
    answer.await
}

/// Has every lane obey the catalog's intent, and confirms it.
async fn carry_out(shard: &Rc<Router>, replica: &Replica<Catalog>) -> Result<(), Error> {
    let (catalog, term) = (replica.state().clone(), replica.term());
    let order = |lane| Some(shard.ask(lane, ChangePartitions(catalog.partition_change_for(lane)?)));
    join_all(catalog.lanes().filter_map(order))
        .await
        .into_iter()
        .collect::<Result<(), Error>>()?;
    // In another term the intent may be another one.
    if replica.term() != term {
        let (lane, outcome) = (LaneId::CATALOG, Outcome::Unknown);
        return Err(Error::NotLeader { lane, outcome });
    }
    commit(replica, &CatalogEntry::Confirm).await
}

/// Registers the live nodes, makes the lanes that they call for, and forgets those that have left.
fn evolve(cluster: &mut Cluster, shard: &Router, cluster_status: &ClusterStatus) {
    let options = &shard.options;
    if cluster.id == 0 {
        cluster.id = shard.context.layout.identity.store_id;
    }
    if let Some(own) = options
        .cluster
        .as_ref()
        .filter(|_| cluster.replication_factor == 0)
    {
        cluster.replication_factor =
            (own.replication_factor).unwrap_or(ClusterOptions::REPLICATION_FACTOR_DEFAULT);
    }
    for status in cluster_status.statuses() {
        if !cluster.written_off.contains(&status.info.store()) {
            cluster.register(&status.info);
        }
    }
    // Until every founder votes on the catalog, the loss of one node could lose topics.
    let votes = |node: NodeId| {
        let leading = cluster_status.leading(LaneId::CATALOG);
        leading.is_some_and(|leading| leading.voters.iter().any(|voter| voter.node() == node))
    };
    let mut founders = options.cluster.iter().flat_map(|own| &own.peers);
    let is_formed = !cluster.lanes.is_empty() || founders.all(|(node, _)| votes(*node));
    // A lane whose founders are down could not elect a leader, and would hold up topic changes.
    let are_live = cluster
        .members(|standing| standing == NodeState::Active)
        .all(|node| cluster_status.status(node).is_some());
    if is_formed && are_live {
        cluster.grow(options.lanes_min);
    }

    let leaving: Vec<NodeId> = cluster
        .members(|standing| standing == NodeState::Leaving)
        .collect();
    let is_settled = |lane: LaneId| {
        let epoch = cluster.plan(lane).map(|plan| plan.epoch);
        cluster_status
            .leading(lane)
            .is_some_and(|leading| leading.settled_epoch == epoch)
    };
    if !leaving.is_empty() && cluster.lane_ids().all(is_settled) {
        leaving
            .into_iter()
            .filter(|node| !votes(*node))
            .for_each(|node| cluster.forget(node));
    }
}

pub fn calls() -> Vec<Handler> {
    vec![
        Handler::of::<ChangeTopic>(),
        Handler::of::<ChangeCluster>(),
        Handler::of::<ChangePartitions>(),
        Handler::of::<ChangeQueueGroup>(),
        Handler::of::<ChangeQueueGroupForUser>(),
        Handler::of::<DeleteQueueGroups>(),
        Handler::of::<ChangeUser>(),
        Handler::of::<NoteBackup>(),
        Handler::of::<ConfiguredFactor>(),
    ]
}
