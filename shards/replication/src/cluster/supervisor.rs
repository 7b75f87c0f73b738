//! This node's place in one Raft group, whether or not it has a replica there now.
//!
//! One task opens, ticks, steers, rebuilds and drops the replica. Files are removed only after the
//! record has moved on: to a whole new copy, or to none once its group no
//! longer counts on it.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;

use bytes::Bytes;
use futures_lite::future::or;
use millrace_io::Log;
use millrace_runtime::Signal;
use millrace_state::cluster::NodeState;
use millrace_state::{Catalog, LaneId, NodeId, ReplicaId};

use super::fit::Purpose;
use super::snapshot::Outgoing;
use super::steer::{Candidate, Situation};
use super::{ClusterStatus, Context, Leading, RaftHead, Record, Report};
use crate::replica::{Machine, Replica, ReplicaError, TICK};

/// A single node holds no elections, and only has timeouts to look for.
const TICK_ALONE: Duration = Duration::from_secs(1);
/// A log that the host fails to open this often is given up for a copy, if there is a leader.
const OPEN_TRIES: u32 = 5;
const RETRY_PAUSE: Duration = Duration::from_millis(500);

/// Told of each replica that opens, which it must drive, and of each that goes.
pub type OnReplica<M> = Box<dyn Fn(Option<Rc<Replica<M>>>)>;

pub struct ReplicaSupervisor<M> {
    pub group: LaneId,
    pub context: Rc<Context>,
    pub record: RefCell<Option<Record>>,
    pub replica: RefCell<Option<Rc<Replica<M>>>>,
    /// Why there is no replica, if one could not be opened.
    pub problem: RefCell<Option<String>>,
    /// At most one for each node.
    pub exports: RefCell<BTreeMap<NodeId, Outgoing>>,
    /// A snapshot is being fetched, or the replica dropped.
    pub is_changing: Cell<bool>,
    pub is_closed: Cell<bool>,
    /// Raised when the report or the plan may have changed.
    pub changed: Rc<Signal>,
    /// Opens in a row that failed for a reason which may pass.
    failed_opens: Cell<u32>,
    /// A new copy did not fit beside the old one.
    pub is_cramped: Cell<bool>,
    /// It needs a copy, and is waiting for the space.
    pub lacks_room: Cell<bool>,
    /// No copy is asked for before this.
    pub copy_from: Cell<Duration>,
    on_replica: OnReplica<M>,
    reported: RefCell<Option<Report>>,
}

/// The nodes that should have a group, and the epoch of that plan.
struct Goal {
    nodes: Vec<NodeId>,
    epoch: u64,
}

impl<M: Machine> ReplicaSupervisor<M> {
    pub fn new(context: Rc<Context>, group: LaneId, on_replica: OnReplica<M>) -> Rc<Self> {
        let supervisor = Rc::new(Self {
            group,
            context,
            record: RefCell::default(),
            replica: RefCell::default(),
            problem: RefCell::default(),
            exports: RefCell::default(),
            is_changing: Cell::new(false),
            is_closed: Cell::new(false),
            changed: Rc::default(),
            failed_opens: Cell::new(0),
            is_cramped: Cell::new(false),
            lacks_room: Cell::new(false),
            copy_from: Cell::default(),
            on_replica,
            reported: RefCell::default(),
        });
        supervisor
            .context
            .host
            .spawn(Box::pin(supervisor.clone().run()));
        supervisor
    }

    pub fn replica(&self) -> Option<Rc<Replica<M>>> {
        self.replica.borrow().clone()
    }

    /// Whether this node has never had a replica of the group.
    pub fn is_untouched(&self) -> bool {
        self.record.borrow().is_none() && self.problem.borrow().is_none() && !self.is_changing.get()
    }

    /// Opens the replica that the record names. A node of a cluster carries on without one that
    /// it cannot open, and is given a new copy; a single node has no other.
    pub async fn open(&self, must_exist: bool) -> Result<(), ReplicaError> {
        let opened = async {
            let context = &self.context;
            let record = Record::read(&*context.disk, &context.layout, self.group).await?;
            self.record.replace(record.clone());
            match record {
                Some(record) if record.replica.is_some() => self.start(record, true).await,
                _ if must_exist => Err(ReplicaError::Missing(
                    context.layout.record_path(self.group),
                )),
                _ => Ok(()),
            }
        };
        let opened = opened.await;
        let may_pass = opened.as_ref().is_err_and(ReplicaError::may_pass);
        self.failed_opens
            .update(|count| if may_pass { count + 1 } else { 0 });
        match opened {
            Err(error) if self.context.is_clustered() && !error.is_from_newer_release() => {
                tracing::error!(group = %self.name(), %error, "a replica cannot be opened");
                self.problem
                    .replace(Some(format!("{}: {error}", self.name())));
                Ok(())
            }
            result => result,
        }
    }

    /// Makes an empty log for a founder, in place of one that never took part in its group.
    pub async fn found(
        &self,
        id: ReplicaId,
        founders: Vec<ReplicaId>,
        term_min: u64,
    ) -> Result<(), ReplicaError> {
        if self.replica().is_some() {
            return Ok(());
        }
        let record = Record {
            replica: Some(id),
            founders,
            term_min,
            ..Record::default()
        };
        self.start(record, false).await
    }

    pub async fn start(&self, mut record: Record, exists: bool) -> Result<(), ReplicaError> {
        let (context, group) = (&self.context, self.group);
        let (options, changed) = (context.log_options(group), self.changed.clone());
        let replica = Replica::open(
            context.clone(),
            group,
            &mut record,
            (options, exists),
            changed,
        )
        .await?;
        if !exists && let Err(error) = record.write(&*context.disk, &context.layout, group).await {
            replica.abandon().await;
            return Err(error.into());
        }
        // Whatever is there is an older copy, or a snapshot that was never installed.
        self.destroy(!record.is_alternate).await;
        tracing::info!(group = %self.name(), replica = replica.id.0, "replica is open");
        self.record.replace(Some(record));
        self.problem.take();
        self.is_cramped.set(false);
        self.lacks_room.set(false);
        self.set_replica(Some(replica));
        Ok(())
    }

    pub fn set_replica(&self, replica: Option<Rc<Replica<M>>>) {
        self.replica.replace(replica.clone());
        self.exports.take();
        (self.on_replica)(replica);
        self.changed.raise();
    }

    pub async fn destroy(&self, is_alternate: bool) {
        let dir = self.context.layout.log_dir(self.group, is_alternate);
        // What stays is removed at the next start.
        drop(Log::destroy(self.context.disk.clone(), dir).await);
    }

    pub fn name(&self) -> String {
        self.group.describe()
    }

    /// Takes a Raft message.
    pub fn step(&self, head: RaftHead, entries: Bytes) {
        if let Some(replica) = self
            .replica()
            .filter(|_| self.is_enabled() && !self.is_fenced())
        {
            replica.step(head, entries);
        }
    }

    /// Notes that a link to or from `node` broke. That `node` closed it is the first sign of a dead
    /// leader.
    pub fn lose(&self, node: NodeId, is_closed: bool) {
        let Some(replica) = self.replica() else {
            return;
        };
        replica.lose(node);
        if is_closed {
            let goal = self.goal(&self.context.catalog());
            let others = goal.nodes.iter().filter(|other| **other != node);
            replica.note_closed(
                node,
                others
                    .take_while(|other| **other != self.context.node)
                    .count(),
            );
        }
    }

    /// Whether this node leads the group and another could.
    pub fn can_hand_over(&self) -> bool {
        self.replica()
            .filter(|replica| replica.is_leader())
            .is_some_and(|replica| {
                let (catalog, cluster_status) =
                    (self.context.catalog(), self.context.cluster_status());
                self.judge(&replica, &catalog, &cluster_status, |situation| {
                    situation.successor().is_some()
                })
            })
    }

    /// Ends the berth's task, and gives up the replica for closing.
    pub fn close(&self) -> Option<Rc<Replica<M>>> {
        self.is_closed.set(true);
        self.replica()
    }

    /// A founder must not speak before the store counts its lane: until then a restart would make
    /// its log afresh, under the same id.
    fn is_enabled(&self) -> bool {
        self.group == LaneId::CATALOG
            || self.group.0 < self.context.cluster_status.borrow().lanes_founded
    }

    async fn run(self: Rc<Self>) {
        let host = &self.context.host;
        let period = if self.context.is_clustered() {
            TICK
        } else {
            TICK_ALONE
        };
        let mut due = host.now();
        loop {
            let now = host.now();
            let ticks = now >= due;
            if ticks {
                due = now + period;
            }
            if self.is_enabled() && !self.is_closed.get() {
                self.take_step(ticks);
            }
            or(self.changed.take(), host.sleep(due - now)).await;
        }
    }

    fn take_step(self: &Rc<Self>, ticks: bool) {
        let (catalog, cluster_status) = (self.context.catalog(), self.context.cluster_status());
        let (goal, node) = (self.goal(&catalog), self.context.node);
        let replica = self.replica();
        let mut report = Report::default();
        if self.is_fenced() {
            report = self.first_report();
        } else if let Some(replica) = &replica {
            replica.inquire(|voter| cluster_status.is_copy_gone(voter, self.group));
            replica.start();
            if ticks {
                let rank = goal.nodes.iter().position(|other| *other == node);
                replica.tick(rank.unwrap_or(goal.nodes.len()), self.export_hold());
            }
            report = self.steer(replica, &catalog, &cluster_status);
        }
        // A node whose catalog is missing or old cannot know that it is wanted, and a copy does no harm.
        let is_wanted = goal.nodes.contains(&node) || self.group == LaneId::CATALOG;
        if replica.is_none() && is_wanted {
            let problem = self.problem.borrow().clone();
            report.problem =
                Some(problem.unwrap_or_else(|| {
                    match self.context.is_clustered() {
                        true if self.lacks_room.get() => {
                            format!("{}: this node has no room for a copy", self.name())
                        }
                        true => format!("{}: this node has no copy yet", self.name()),
                        false => ReplicaError::Missing(self.context.layout.record_path(self.group))
                            .to_string(),
                    }
                }));
        }
        if replica.is_none() && self.failed_opens.get() > 0 && !self.is_fenced() {
            report.idle_end = Some((u64::MAX, u64::MAX));
        }
        report.is_full |= self.lacks_room.get();
        if !self.is_changing.get() {
            self.mend(&catalog, &cluster_status, (is_wanted, goal.epoch));
        }
        if self.reported.borrow().as_ref() != Some(&report) {
            self.reported.replace(Some(report.clone()));
            self.context.reports.borrow_mut().insert(self.group, report);
            self.context.reported.raise();
        }
    }

    /// Begins the change to this node's files that is due, if any.
    fn mend(
        self: &Rc<Self>,
        catalog: &Catalog,
        cluster_status: &ClusterStatus,
        (is_wanted, epoch): (bool, u64),
    ) {
        let (replica, node) = (self.replica(), self.context.node);
        let leader = cluster_status
            .leader(self.group)
            .filter(|leader| *leader != node);
        let failed_opens = self.failed_opens.get();
        if replica.is_none() && failed_opens > 0 && (failed_opens < OPEN_TRIES || leader.is_none())
        {
            let supervisor = self.clone();
            return self.change(async move {
                supervisor.context.host.sleep(RETRY_PAUSE).await;
                supervisor.open(false).await
            });
        }
        let is_noted = self
            .record
            .borrow()
            .iter()
            .all(|record| record.has_lost_entries);
        if !is_noted
            && replica
                .as_ref()
                .is_some_and(|replica| replica.has_lost_entries())
        {
            return self.change(self.clone().amend(|record| record.has_lost_entries = true));
        }
        let noted = self
            .record
            .borrow()
            .as_ref()
            .and_then(|record| record.doubt);
        if let Some(doubt) = replica.as_ref().and_then(|replica| replica.doubt())
            && noted != Some(doubt)
        {
            return self.change(self.clone().amend(move |record| record.doubt = Some(doubt)));
        }
        if self.is_heir(cluster_status) {
            return self.change(self.clone().amend(|record| record.is_fenced = false));
        }
        let Some((leader, leading)) = leader.zip(cluster_status.leading(self.group)) else {
            if let Some(leader) = replica.and_then(|replica| replica.ahead_leader()) {
                self.ask_for_copy(leader, Purpose::Rebuild);
            }
            return;
        };
        let is_member = |replica: &Replica<M>| leading.members().any(|member| member == replica.id);
        let is_dismissed = replica.as_deref().is_none_or(|replica| {
            self.is_fenced() || (replica.is_damaged() && !is_member(replica))
        });
        // A leaving node gets no more of the catalog's entries, and may still lead lanes.
        let is_left_out = self.group == LaneId::CATALOG && catalog.may_lag;
        let is_starved = (replica.as_ref()).is_some_and(|it| it.is_starved() && !it.is_damaged());
        let needs_copy = is_dismissed
            || replica.is_some_and(|replica| {
                replica.is_behind() || (is_left_out && !is_member(&replica))
            });
        let is_moved = leading.settled_epoch == Some(epoch) && !catalog.may_lag;
        let is_removed = cluster_status
            .statuses()
            .any(|status| status.removed.contains(&node));
        let is_in_the_way = self.is_cramped.get() && is_dismissed && self.group != LaneId::CATALOG;
        if self.holds_files() && (is_in_the_way || (!is_wanted && is_moved)) {
            self.change(self.clone().drop_copy());
        } else if is_wanted && needs_copy && !is_removed {
            self.ask_for_copy(leader, Purpose::Rebuild);
        } else if is_wanted && is_starved && !is_removed {
            self.ask_for_copy(leader, Purpose::Shrink);
        } else {
            self.lacks_room.set(false);
        }
    }

    fn ask_for_copy(self: &Rc<Self>, leader: NodeId, purpose: Purpose) {
        if self.context.host.now() >= self.copy_from.get() {
            self.change(self.clone().fetch_copy(leader, purpose));
        }
    }

    async fn amend(self: Rc<Self>, edit: impl FnOnce(&mut Record)) -> Result<(), ReplicaError> {
        let (context, mut record) = (
            &self.context,
            self.record.borrow().clone().unwrap_or_default(),
        );
        edit(&mut record);
        record
            .write(&*context.disk, &context.layout, self.group)
            .await?;
        self.record.replace(Some(record));
        Ok(())
    }

    fn holds_files(&self) -> bool {
        self.record
            .borrow()
            .as_ref()
            .is_some_and(|record| record.replica.is_some())
    }

    fn change(self: &Rc<Self>, work: impl Future<Output = Result<(), ReplicaError>> + 'static) {
        self.is_changing.set(true);
        let supervisor = self.clone();
        self.context.host.spawn(Box::pin(async move {
            if let Err(error) = work.await {
                tracing::warn!(group = %supervisor.name(), %error, "a replica could not be changed; trying again");
                if error.is_copy_too_large() {
                    supervisor.note_copy_too_large();
                }
                supervisor.context.host.sleep(RETRY_PAUSE).await;
            }
            supervisor.is_changing.set(false);
        }));
    }

    async fn drop_copy(self: Rc<Self>) -> Result<(), ReplicaError> {
        if let Some(replica) = self.replica() {
            self.set_replica(None);
            replica.abandon().await;
        }
        self.clone()
            .amend(|record| *record = Record::default())
            .await?;
        self.failed_opens.set(0);
        self.problem.take();
        self.destroy(false).await;
        self.destroy(true).await;
        self.context.usage.set_lane_bytes(self.group, 0);
        self.copy_from.take();
        tracing::info!(group = %self.name(), "the replica's files are removed");
        Ok(())
    }

    fn goal(&self, catalog: &Catalog) -> Goal {
        let cluster = catalog.cluster();
        match cluster.plan(self.group) {
            _ if self.group == LaneId::CATALOG => Goal {
                nodes: cluster
                    .members(|standing| standing != NodeState::Leaving)
                    .collect(),
                epoch: 0,
            },
            plan => Goal {
                nodes: plan.map(|plan| plan.nodes.clone()).unwrap_or_default(),
                epoch: plan.map_or(0, |plan| plan.epoch),
            },
        }
    }

    /// On a leader, takes the next step towards the plan. Gives the replica's report.
    fn steer(
        &self,
        replica: &Replica<M>,
        catalog: &Catalog,
        cluster_status: &ClusterStatus,
    ) -> Report {
        let failure = replica.failure();
        let doubt = replica.awaited().map(|nodes| {
            let nodes = Vec::from_iter(nodes.iter().map(NodeId::to_string)).join(", ");
            format!(
                "{}: a flush that was cut at the start may have been acknowledged; this copy \
                 waits for a leader that has it, or to hear from node {nodes}",
                self.name()
            )
        });
        let mut report = Report {
            idle_end: failure.is_some().then(|| replica.log_end()),
            replica: failure.is_none().then_some(replica.id),
            is_damaged: replica.is_damaged(),
            is_full: replica.is_out_of_space(),
            problem: failure.map(|error| error.to_string()).or(doubt),
            ..Report::default()
        };
        if !replica.has_served() {
            return report;
        }
        let goal = self.goal(catalog);
        let is_planned = !catalog.may_lag && !goal.nodes.is_empty();
        let (successor, next, is_settled) =
            self.judge(replica, catalog, cluster_status, |situation| {
                (
                    situation.successor(),
                    situation.next_membership(),
                    situation.is_settled(),
                )
            });
        let member = catalog.cluster().nodes.get(&self.context.node);
        let is_retiring = self.context.is_stopping.get()
            || member.is_some_and(|member| member.standing == NodeState::Leaving);
        match (successor, next) {
            (Some(successor), _) if is_planned || is_retiring => {
                replica.hand_over(successor);
            }
            _ if replica.names_banned() => replica.change_members(&replica.membership()),
            (_, Some(next)) if is_planned => replica.change_members(&next),
            _ => {}
        }
        let membership = replica.membership();
        let leading = Leading {
            in_sync: replica.in_sync(),
            settled_epoch: (is_planned && is_settled).then_some(goal.epoch),
            voters: membership.voters,
            learners: membership.learners,
        };
        report.leading = Some((replica.term(), leading));
        report
    }

    fn judge<T>(
        &self,
        replica: &Replica<M>,
        catalog: &Catalog,
        cluster_status: &ClusterStatus,
        judge: impl FnOnce(&Situation<'_>) -> T,
    ) -> T {
        let (membership, goal) = (replica.membership(), self.goal(catalog));
        let members = membership.voters.iter().chain(&membership.learners);
        let unplanned = members
            .map(|member| member.node())
            .filter(|node| !goal.nodes.contains(node));
        let candidate = |node: NodeId| {
            let is_own = node == self.context.node;
            let report = cluster_status.report(node, self.group).filter(|_| !is_own);
            let is_stopping = match is_own {
                true => self.context.is_stopping.get(),
                false => cluster_status
                    .status(node)
                    .is_none_or(|status| status.is_stopping),
            };
            Candidate {
                node,
                is_planned: goal.nodes.contains(&node),
                announced: report.map_or(is_own.then_some(replica.id), |report| report.replica),
                is_damaged: report
                    .map_or(is_own && replica.is_damaged(), |report| report.is_damaged),
                is_full: report
                    .map_or(is_own && replica.is_out_of_space(), |report| report.is_full),
                is_running: !is_stopping,
                is_active: catalog.cluster().is_active(node),
            }
        };
        judge(&Situation {
            own: replica.id,
            candidates: goal
                .nodes
                .iter()
                .copied()
                .chain(unplanned)
                .map(candidate)
                .collect(),
            membership: &membership,
            current: replica.current_members(),
            prefers_first: self.group != LaneId::CATALOG,
        })
    }
}
