//! The supervisor's task: it ticks the replica, reports on it, and starts the change to this node's
//! files that is due.

use std::rc::Rc;
use std::time::Duration;

use futures_lite::future::or;
use millrace_state::{Catalog, LaneId, NodeId};

use super::plan::{self, Plan};
use super::snapshot;
use super::snapshot_space::Purpose;
use super::supervisor::{OnReplica, ReplicaSupervisor};
use crate::node::{ClusterStatus, Context, ReplicaStatus};
use crate::replica::{Machine, Replica, ReplicaError, TICK};

/// A single node holds no elections, and only has timeouts to look for.
const TICK_ALONE: Duration = Duration::from_secs(1);
/// A log that fails to open this often is replaced by a snapshot, if there is a leader.
const OPEN_TRIES: u32 = 5;
const RETRY_PAUSE: Duration = Duration::from_millis(500);

impl<M: Machine> ReplicaSupervisor<M> {
    /// Makes a supervisor with no replica yet, and starts its task.
    pub fn new(context: Rc<Context>, group: LaneId, on_replica: OnReplica<M>) -> Rc<Self> {
        let supervisor = Rc::new(Self::empty(context, group, on_replica));
        supervisor
            .context
            .host
            .spawn(Box::pin(supervisor.clone().run()));
        supervisor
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
        let (plan, node) = (Plan::of(self.group, &catalog), self.context.node);
        let replica = self.replica();
        let mut report = ReplicaStatus::default();
        if self.is_fenced() {
            report = self.first_report();
        } else if let Some(replica) = &replica {
            replica.resolve_torn_flush(|voter| cluster_status.is_copy_gone(voter, self.group));
            replica.start();
            if ticks {
                let rank = plan.nodes.iter().position(|other| *other == node);
                replica.tick(
                    rank.unwrap_or(plan.nodes.len()),
                    self.exports.first_needed(),
                );
            }
            report = plan::advance(&self.context, replica, &catalog, &cluster_status);
        }
        // A node whose catalog is missing or old cannot know that it is wanted, and a copy does no harm.
        let is_wanted = plan.nodes.contains(&node) || self.group == LaneId::CATALOG;
        if replica.is_none() && is_wanted {
            report.problem = Some(self.describe_absence());
        }
        if replica.is_none() && self.failed_opens.get() > 0 && !self.is_fenced() {
            report.idle_end = Some((u64::MAX, u64::MAX));
        }
        report.is_full |= self.space.is_waiting();
        if !self.is_changing.get() {
            self.start_due_change(&catalog, &cluster_status, is_wanted, plan.epoch);
        }
        if self.reported.borrow().as_ref() != Some(&report) {
            self.reported.replace(Some(report.clone()));
            self.context.reports.borrow_mut().insert(self.group, report);
            self.context.reported.raise();
        }
    }

    /// Begins the change to this node's files that is due, if any.
    fn start_due_change(
        self: &Rc<Self>,
        catalog: &Catalog,
        cluster_status: &ClusterStatus,
        is_wanted: bool,
        epoch: u64,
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
            return self.change(
                self.clone()
                    .edit_record(|record| record.has_lost_entries = true),
            );
        }
        let noted = self
            .record
            .borrow()
            .as_ref()
            .and_then(|record| record.torn_flush);
        if let Some(torn_flush) = replica.as_ref().and_then(|replica| replica.torn_flush())
            && noted != Some(torn_flush)
        {
            return self.change(
                self.clone()
                    .edit_record(move |record| record.torn_flush = Some(torn_flush)),
            );
        }
        if self.has_longest_log(cluster_status) {
            return self.change(self.clone().edit_record(|record| record.is_fenced = false));
        }
        let Some((leader, leading)) = leader.zip(cluster_status.leading(self.group)) else {
            if let Some(leader) = replica.and_then(|replica| replica.snapshot_source()) {
                self.ask_for_snapshot(leader, Purpose::Rebuild);
            }
            return;
        };
        let is_member = |replica: &Replica<M>| leading.members().any(|member| member == replica.id);
        let is_unusable = replica.as_deref().is_none_or(|replica| {
            self.is_fenced() || (replica.is_damaged() && !is_member(replica))
        });
        // A leaving node gets no more of the catalog's entries, and may still lead lanes.
        let is_left_out = self.group == LaneId::CATALOG && catalog.may_lag;
        let lacks_space =
            (replica.as_ref()).is_some_and(|it| it.refuses_entries() && !it.is_damaged());
        let needs_snapshot = is_unusable
            || replica.is_some_and(|replica| {
                replica.is_behind() || (is_left_out && !is_member(&replica))
            });
        let is_moved = leading.settled_epoch == Some(epoch) && !catalog.may_lag;
        let is_removed = cluster_status
            .statuses()
            .any(|status| status.removed.contains(&node));
        let blocks_snapshot =
            self.space.must_drop_old_log() && is_unusable && self.group != LaneId::CATALOG;
        if self.holds_files() && (blocks_snapshot || (!is_wanted && is_moved)) {
            self.change(self.clone().remove_replica());
        } else if is_wanted && needs_snapshot && !is_removed {
            self.ask_for_snapshot(leader, Purpose::Rebuild);
        } else if is_wanted && lacks_space && !is_removed {
            self.ask_for_snapshot(leader, Purpose::Shrink);
        } else {
            self.space.stop_waiting();
        }
    }

    fn ask_for_snapshot(self: &Rc<Self>, leader: NodeId, purpose: Purpose) {
        if self.space.may_ask() {
            self.change(snapshot::fetch(self.clone(), leader, purpose));
        }
    }

    fn change(self: &Rc<Self>, work: impl Future<Output = Result<(), ReplicaError>> + 'static) {
        assert!(
            !self.is_changing.replace(true),
            "the files change one step at a time"
        );
        let supervisor = self.clone();
        self.context.host.spawn(Box::pin(async move {
            if let Err(error) = work.await {
                tracing::warn!(group = %supervisor.name(), %error, "a replica could not be changed; trying again");
                if error.is_copy_too_large() {
                    supervisor.space.note_overflow(supervisor.replica());
                }
                supervisor.context.host.sleep(RETRY_PAUSE).await;
            }
            supervisor.is_changing.set(false);
        }));
    }

    /// Why this node has no replica, though it should.
    fn describe_absence(&self) -> String {
        if let Some(problem) = &*self.problem.borrow() {
            problem.clone()
        } else if !self.context.is_clustered() {
            ReplicaError::Missing(self.context.layout.record_path(self.group)).to_string()
        } else if self.space.is_waiting() {
            format!("{}: this node has no room for a copy", self.name())
        } else {
            format!("{}: this node has no copy yet", self.name())
        }
    }
}
