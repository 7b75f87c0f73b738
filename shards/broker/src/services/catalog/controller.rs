//! The catalog's one writer, on shard 0 of the node that leads the catalog.
//!
//! Topic changes are made in rounds: commit the intents, apply them on every lane, confirm them,
//! wait until every live node has the new catalog, and only then answer. Intents that a crash or
//! a change of leader interrupts are carried out by whichever node leads next.

use std::rc::Rc;
use std::time::Duration;

use futures_lite::future::or;
use millrace_replication::Responder;
use millrace_replication::cluster::ReplicaSupervisor;
use millrace_replication::limits::TOPICS_KEY;
use millrace_replication::replica::{Replica, Stage};
use millrace_runtime::{Mutex, Signal, join_all, pace};
use millrace_state::access::{AccessError, CREDENTIALS_PROTOCOL};
use millrace_state::catalog::CatalogEntry;
use millrace_state::cluster::Cluster;
use millrace_state::partitions::PartitionChange;
use millrace_state::{Catalog, Error, LaneId, NodeId, Outcome};

use super::membership::update_members;
use super::partitions::{ChangeManyPartitions, ChangePartitions};
use super::topic_shares::TopicShares;
use crate::lane::Principal;
use crate::routing::Router;

/// A node that has not caught up by then learns of the change late, and clients there retry.
const PROPAGATION_MAX: Duration = Duration::from_secs(2);
const PROPAGATION_POLL: Duration = Duration::from_micros(500);
pub(super) const RETRY_PAUSE: Duration = Duration::from_millis(200);

/// The [`Topic::weight`](millrace_state::Topic::weight) of one entry, unless it has only one topic.
const ENTRY_WEIGHT_MAX: usize = 256;
/// The partition ids that are on their way to lanes at once. Every lane is told of every deletion.
const SENT_IDS_MAX: usize = 500_000;

pub struct Controller {
    pub(super) router: Rc<Router>,
    supervisor: Rc<ReplicaSupervisor<Catalog>>,
    /// Raised when the catalog or the cluster's status has changed.
    pub(super) changed: Rc<Signal>,
    /// A connection has one change waiting at a time, which bounds the queues of these two locks.
    /// Nodes, placement and users have their own, since a topic change can wait for them.
    pub(super) topics_lock: Mutex,
    pub(super) cluster_lock: Mutex,
    pub(super) shares: TopicShares,
}

impl Controller {
    /// `changed` is raised whenever a new catalog or cluster status has been published.
    pub fn new(
        router: &Rc<Router>,
        supervisor: Rc<ReplicaSupervisor<Catalog>>,
        changed: Rc<Signal>,
    ) -> Rc<Self> {
        let controller = Rc::new(Self {
            router: router.clone(),
            supervisor,
            changed,
            topics_lock: Mutex::default(),
            cluster_lock: Mutex::default(),
            shares: TopicShares::new(),
        });
        router.context.mesh.register(&controller);
        controller
    }

    /// Answers a call with `work`, which runs to its end even if the caller has gone.
    pub(super) fn serve<T: Send + 'static>(
        router: &Router,
        responder: Responder<T>,
        work: impl AsyncFnOnce(&Self) -> Result<T, Error> + 'static,
    ) {
        let controller = router.service::<Self>();
        router.host.spawn(Box::pin(
            async move { responder.send(work(&controller).await) },
        ));
    }

    /// Keeps the catalog's nodes and lanes in step with the nodes that are there.
    pub async fn manage_cluster(self: Rc<Self>) {
        let router = &self.router;
        loop {
            let mut is_done = true;
            if self.leader().is_ok() {
                let edited = self.edit_cluster(|cluster| {
                    let cluster_status = router.cluster_status();
                    if self.supervisor.write_off(cluster, &cluster_status) {
                        update_members(cluster, router, &cluster_status);
                    }
                    Ok(())
                });
                // Nothing tells a single node when there is room for the lanes that it lacks.
                let has_lanes =
                    || router.catalog().lanes().count() >= router.options.lanes(0) as usize;
                is_done = edited.await.is_ok() && has_lanes();
                if self.has_unfinished_change()
                    && let Some(guard) = self.topics_lock.try_lock()
                {
                    let own = self.clone();
                    router.host.spawn(Box::pin(async move {
                        if own.finish_changes().await.is_err() {
                            own.router.host.sleep(RETRY_PAUSE).await;
                        }
                        drop(guard);
                        own.changed.raise();
                    }));
                }
            }
            if is_done && !router.context.is_clustered() {
                self.changed.take().await;
            } else {
                or(self.changed.take(), router.host.sleep(RETRY_PAUSE)).await;
            }
        }
    }

    /// Waits for the change under way, then closes the catalog's log. Says whether one was open.
    pub async fn close(&self) -> Result<bool, Error> {
        let _guard = self.topics_lock.lock().await;
        let Some(replica) = self.supervisor.close() else {
            return Ok(false);
        };
        replica.close().await.map(|()| true)
    }

    pub(super) fn leader(&self) -> Result<Rc<Replica<Catalog>>, Error> {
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
            catalog.has_intent() || catalog.plan_replacement().is_some()
        })
    }

    pub(super) async fn edit_cluster(
        &self,
        edit: impl FnOnce(&mut Cluster) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let _guard = self.cluster_lock.lock().await;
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
    pub(super) async fn settled(&self) -> Result<Rc<Replica<Catalog>>, Error> {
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

    /// Finishes what earlier changes left, and replaces the partitions of lanes that were lost.
    pub(super) async fn finish_changes(&self) -> Result<Rc<Replica<Catalog>>, Error> {
        let replica = self.settled().await?;
        while self.has_unfinished_change() {
            let replacement = Some(replica.state()).filter(|catalog| !catalog.has_intent());
            if let Some(entry) = replacement.and_then(|catalog| catalog.plan_replacement()) {
                commit(&replica, &entry).await?;
            }
            carry_out(&self.router, &replica).await?;
        }
        replica.check_running()?;
        Ok(replica)
    }

    /// Waits until every live node has published the catalog as it is now.
    pub(super) async fn await_propagation(&self) {
        let router = &self.router;
        let Some(version) = self
            .supervisor
            .replica()
            .map(|replica| replica.state().version())
        else {
            return;
        };
        let deadline = router.host.now() + PROPAGATION_MAX;
        loop {
            let (cluster_status, catalog) = (router.cluster_status(), router.catalog());
            let mut lagging = cluster_status
                .statuses()
                .filter(|status| status.catalog_version < version);
            let is_awaited = |node: NodeId| {
                let is_member = catalog.cluster().nodes.contains_key(&node);
                !router.context.is_clustered() || (is_member && router.host.now() < deadline)
            };
            if !lagging.any(|status| is_awaited(status.info.id)) {
                return;
            }
            router.host.sleep(PROPAGATION_POLL).await;
        }
    }
}

pub(super) fn check_topic_limit(
    router: &Router,
    catalog: &Catalog,
    entry: &CatalogEntry,
) -> Result<(), Error> {
    let context = &router.context;
    if entry
        .definition()
        .is_some_and(|new| catalog.topic(&new.name).is_err())
    {
        let count = catalog.topics().len();
        context
            .limits
            .check(TOPICS_KEY, count, router.options.topics_max)?;
    }
    (context.state_memory.check_change(catalog, entry))
        .inspect_err(|error| context.limits.note_error(error))
}

pub(super) async fn commit(replica: &Replica<Catalog>, entry: &CatalogEntry) -> Result<(), Error> {
    replica.check_running()?;
    replica.state().cluster().check_protocol(entry.protocol())?;
    commit_encoded(replica, vec![entry.encode()]).await
}

/// Proposes the entries together. After a failure, any prefix of them may be committed.
pub(super) async fn commit_encoded(
    replica: &Replica<Catalog>,
    entries: Vec<Vec<u8>>,
) -> Result<(), Error> {
    replica.check_running()?;
    entries
        .into_iter()
        .for_each(|entry| replica.propose(entry.into()));
    let (responder, answer) = Responder::local();
    replica.reply_when(Stage::Applied, responder, Ok(()));
    answer.await
}

/// How many of the topics with these weights go in each entry.
pub(super) fn entry_lengths(weights: impl Iterator<Item = usize>) -> Vec<usize> {
    let (mut lengths, mut total) = (Vec::new(), 0);
    for weight in weights {
        total += weight;
        match lengths.last_mut() {
            Some(length) if total <= ENTRY_WEIGHT_MAX => *length += 1,
            _ => {
                lengths.push(1);
                total = weight;
            }
        }
    }
    lengths
}

/// Has every lane apply the catalog's intents, and confirms them.
pub(super) async fn carry_out(
    router: &Rc<Router>,
    replica: &Replica<Catalog>,
) -> Result<(), Error> {
    let (catalog, term) = (replica.state().clone(), replica.term());
    if !catalog.has_intent() {
        return Ok(());
    }
    let mut lanes = catalog.lanes().peekable();
    while lanes.peek().is_some() {
        let (mut asked, mut ids) = (Vec::new(), 0);
        while ids < SENT_IDS_MAX
            && let Some(lane) = lanes.next()
        {
            let changes = changes_for(&catalog, lane).await;
            ids += changes
                .iter()
                .map(|it| 1 + it.partitions.len() + it.retired.len())
                .sum::<usize>();
            asked.push(change_lane(router, lane, changes));
        }
        join_all(asked)
            .await
            .into_iter()
            .collect::<Result<(), Error>>()?;
    }
    // In another term the intents may be others.
    if replica.term() != term {
        let (lane, outcome) = (LaneId::CATALOG, Outcome::Unknown);
        return Err(Error::NotLeader { lane, outcome });
    }
    let confirmation = |count| match count {
        1 => CatalogEntry::Confirm.encode(),
        _ => CatalogEntry::ConfirmMany(count as u32).encode(),
    };
    let lengths = entry_lengths(catalog.intent_weights());
    commit_encoded(replica, lengths.into_iter().map(confirmation).collect()).await
}

/// What `lane` has to do. The last change is always there, so that the lane knows its sequence.
async fn changes_for(catalog: &Catalog, lane: LaneId) -> Vec<PartitionChange> {
    let mut changes = Vec::new();
    for change in catalog.partition_changes_for(lane) {
        changes.pop_if(|last: &mut PartitionChange| last.is_empty());
        changes.push(change);
        pace().await;
    }
    changes
}

async fn change_lane(
    router: &Router,
    lane: LaneId,
    mut changes: Vec<PartitionChange>,
) -> Result<(), Error> {
    pace().await;
    match changes.len() {
        1 => router.ask(lane, ChangePartitions(changes.remove(0))).await,
        _ => router.ask(lane, ChangeManyPartitions(changes.into())).await,
    }
}

/// A node that has yet to hear of the first user passes on anonymous changes to the catalog, so
/// its leader refuses them.
pub(super) fn check_logged_in(router: &Router, caller: &Principal) -> Result<(), Error> {
    // A node of 0.1.0 takes no login by certificate, and knows only the catalog's users.
    let is_required = match router.context.protocol.get() >= CREDENTIALS_PROTOCOL {
        true => router.users().has_authentication(),
        false => !router.catalog().users().is_empty(),
    };
    match caller.name.is_some() || !is_required {
        true => Ok(()),
        false => Err(AccessError::LoginRequired.into()),
    }
}
