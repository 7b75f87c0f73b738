//! This node's part in one Raft group, whether or not it has a replica there now.
//!
//! Files are removed only after the record has moved on: to a whole new log, or to none once the
//! group no longer counts on this one.

use std::cell::{Cell, RefCell};
use std::rc::Rc;

use bytes::Bytes;
use millrace_io::Log;
use millrace_runtime::Signal;
use millrace_state::cluster::Cluster;
use millrace_state::{Catalog, LaneId, NodeId, ReplicaId};

use super::exports::Exports;
use super::plan::{self, Plan};
use super::snapshot_space::SnapshotSpace;
use crate::node::{ClusterStatus, Context, RaftHead, ReplicaRecord, ReplicaStatus};
use crate::replica::{Machine, Replica, ReplicaError};
use crate::responder::Responder;

/// Told of each replica that opens, which it must drive, and of each that goes.
pub type OnReplica<M> = Box<dyn Fn(Option<Rc<Replica<M>>>)>;

/// Opens, rebuilds and drops this node's replica of one Raft group.
pub struct ReplicaSupervisor<M> {
    pub group: LaneId,
    pub record: RefCell<Option<ReplicaRecord>>,
    /// Raised when the report or the plan may have changed.
    pub changed: Rc<Signal>,
    pub(super) context: Rc<Context>,
    /// Why there is no replica, if one could not be opened.
    pub(super) problem: RefCell<Option<String>>,
    pub(super) exports: Exports,
    pub(super) space: SnapshotSpace,
    /// A task is changing the replica's files.
    pub(super) is_changing: Cell<bool>,
    pub(super) is_closed: Cell<bool>,
    /// Opens in a row that failed for a reason which may pass.
    pub(super) failed_opens: Cell<u32>,
    pub(super) reported: RefCell<Option<ReplicaStatus>>,
    replica: RefCell<Option<Rc<Replica<M>>>>,
    on_replica: OnReplica<M>,
}

impl<M: Machine> ReplicaSupervisor<M> {
    pub(super) fn empty(context: Rc<Context>, group: LaneId, on_replica: OnReplica<M>) -> Self {
        Self {
            group,
            record: RefCell::default(),
            changed: Rc::default(),
            replica: RefCell::default(),
            problem: RefCell::default(),
            exports: Exports::new(context.clone(), group),
            space: SnapshotSpace::new(context.clone(), group),
            is_changing: Cell::new(false),
            is_closed: Cell::new(false),
            failed_opens: Cell::new(0),
            reported: RefCell::default(),
            on_replica,
            context,
        }
    }

    pub fn replica(&self) -> Option<Rc<Replica<M>>> {
        self.replica.borrow().clone()
    }

    /// Whether this node has never had a replica of the group.
    pub fn never_had_replica(&self) -> bool {
        self.record.borrow().is_none() && self.problem.borrow().is_none() && !self.is_changing.get()
    }

    /// Opens the replica that the record names. A node of a cluster carries on without one that
    /// it cannot open, and is given a new copy; a single node has no other.
    pub async fn open(&self, must_exist: bool) -> Result<(), ReplicaError> {
        let opened = async {
            let context = &self.context;
            let record = ReplicaRecord::read(&*context.disk, &context.layout, self.group).await?;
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
        let is_transient = opened.as_ref().is_err_and(ReplicaError::is_transient);
        self.failed_opens
            .update(|count| if is_transient { count + 1 } else { 0 });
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
    pub async fn create_as_founder(
        &self,
        id: ReplicaId,
        founders: Vec<ReplicaId>,
        term_min: u64,
    ) -> Result<(), ReplicaError> {
        if self.replica().is_some() {
            return Ok(());
        }
        let record = ReplicaRecord {
            replica: Some(id),
            founders,
            term_min,
            ..ReplicaRecord::default()
        };
        self.start(record, false).await
    }

    async fn start(&self, mut record: ReplicaRecord, exists: bool) -> Result<(), ReplicaError> {
        let (context, group) = (&self.context, self.group);
        let (options, changed) = (context.log_options(group), self.changed.clone());
        let replica = Replica::open(
            context.clone(),
            group,
            &mut record,
            options,
            exists,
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
        self.space.note_log_opened();
        self.set_replica(Some(replica));
        Ok(())
    }

    pub(super) fn set_replica(&self, replica: Option<Rc<Replica<M>>>) {
        self.replica.replace(replica.clone());
        self.exports.clear();
        (self.on_replica)(replica);
        self.changed.raise();
    }

    pub(super) async fn destroy(&self, is_alternate: bool) {
        let dir = self.context.layout.log_dir(self.group, is_alternate);
        // What stays is removed at the next start.
        drop(Log::destroy(self.context.disk.clone(), dir).await);
    }

    pub(super) fn name(&self) -> String {
        self.group.describe()
    }

    pub(super) fn is_fenced(&self) -> bool {
        self.record.borrow().iter().any(|record| record.is_fenced)
    }

    /// What can be said before the replica has run. A node's first status has this for every
    /// group, so that a survivor can tell that another has no copy.
    pub fn first_report(&self) -> ReplicaStatus {
        match self.replica() {
            Some(replica) if self.is_fenced() => ReplicaStatus {
                idle_end: Some(replica.log_end()),
                problem: Some(format!(
                    "{}: after a forced recovery, it waits for every survivor",
                    self.name()
                )),
                ..ReplicaStatus::default()
            },
            replica => ReplicaStatus {
                replica: replica.map(|replica| replica.id),
                ..ReplicaStatus::default()
            },
        }
    }

    /// Whether this fenced replica has the longest log left, and no survivor has resumed yet.
    pub(super) fn has_longest_log(&self, cluster_status: &ClusterStatus) -> bool {
        let (Some(record), Some(replica)) = (&*self.record.borrow(), self.replica()) else {
            return false;
        };
        let own = self.context.node;
        let yields = |node: &NodeId| {
            let report = cluster_status
                .report(*node, self.group)
                .cloned()
                .unwrap_or_default();
            let is_shorter = (report.idle_end, *node) < (Some(replica.log_end()), own);
            cluster_status.status(*node).is_some() && report.replica.is_none() && is_shorter
        };
        record.is_fenced
            && record
                .survivors
                .iter()
                .filter(|node| **node != own)
                .all(yields)
    }

    /// Opens a snapshot for `node` and answers with its index, term and size, or answers with its
    /// next piece. The flag is set once there are no more.
    pub fn export(
        self: &Rc<Self>,
        (node, session): (NodeId, u64),
        opens: bool,
        responder: Responder<(bool, Bytes)>,
    ) {
        let supervisor = self.clone();
        self.context.host.spawn(Box::pin(async move {
            let exports = &supervisor.exports;
            let piece = match opens {
                true => exports.open(supervisor.replica(), node, session).map(Some),
                false => exports.next(node, session).await,
            };
            responder.send(piece.map(|piece| (piece.is_none(), piece.unwrap_or_default())));
        }));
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
    pub fn note_link_lost(&self, node: NodeId, is_closed: bool) {
        let Some(replica) = self.replica() else {
            return;
        };
        replica.note_link_lost(node);
        if is_closed {
            let plan = Plan::of(self.group, &self.context.catalog());
            let others = plan.nodes.iter().filter(|other| **other != node);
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
                let situation = plan::situation(&self.context, &replica, &catalog, &cluster_status);
                situation.successor().is_some()
            })
    }

    /// Ends the supervisor's task, and gives up the replica for closing.
    pub fn close(&self) -> Option<Rc<Replica<M>>> {
        self.is_closed.set(true);
        self.replica()
    }

    /// A founder must send nothing before the store counts its lane: until then a restart would make
    /// its log afresh, under the same id.
    pub(super) fn is_enabled(&self) -> bool {
        self.group == LaneId::CATALOG
            || self.group.0 < self.context.cluster_status.borrow().lanes_founded
    }

    pub(super) async fn edit_record(
        self: Rc<Self>,
        edit: impl FnOnce(&mut ReplicaRecord),
    ) -> Result<(), ReplicaError> {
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

    pub(super) fn holds_files(&self) -> bool {
        self.record
            .borrow()
            .as_ref()
            .is_some_and(|record| record.replica.is_some())
    }

    pub(super) async fn remove_replica(self: Rc<Self>) -> Result<(), ReplicaError> {
        if let Some(replica) = self.replica() {
            self.set_replica(None);
            replica.abandon().await;
        }
        self.clone()
            .edit_record(|record| *record = ReplicaRecord::default())
            .await?;
        self.failed_opens.set(0);
        self.problem.take();
        self.destroy(false).await;
        self.destroy(true).await;
        self.context.usage.set_lane_bytes(self.group, 0);
        self.space.note_log_removed();
        tracing::info!(group = %self.name(), "the replica's files are removed");
        Ok(())
    }
}

impl ReplicaSupervisor<Catalog> {
    /// Carries a forced recovery into the catalog. False while that waits for a survivor.
    pub fn write_off(&self, cluster: &mut Cluster, cluster_status: &ClusterStatus) -> bool {
        let Some(record) = &*self.record.borrow() else {
            return true;
        };
        let mut stores = cluster.nodes.values().map(|member| member.info.store());
        if !stores.any(|store| record.lost_stores.contains(&store)) {
            return true;
        }
        let survivors = || record.survivors.iter().copied();
        let are_live = survivors().all(|node| cluster_status.status(node).is_some());
        if are_live {
            cluster.write_off(&record.lost_stores, |lane, node| {
                let report = cluster_status.report(node, lane);
                report.is_some_and(|report| report.replica.is_some() || report.idle_end.is_some())
            });
        }
        are_live
    }
}
