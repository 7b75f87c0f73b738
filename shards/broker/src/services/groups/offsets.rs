//! Committing, reading and deleting offsets, as every protocol does it.

use std::rc::Rc;

use millrace_replication::cluster::Op;
use millrace_replication::{Answer, Responder};
use millrace_state::entry::Change;
use millrace_state::offsets::{Commit, Committed, OffsetChange};
use millrace_state::transactions::TxnError;
use millrace_state::{Error, LaneId, PartitionId};
use serde::{Deserialize, Serialize};

use super::filters::{FILTERS_PROTOCOL, StartReading};
use crate::lane::Lane;
use crate::routing::{Call, Router};
use crate::services::transactions::{STABLE_PATIENCE, STABLE_POLL};

#[derive(Clone, Serialize, Deserialize)]
pub struct CommittedOffset {
    group: String,
    partition: PartitionId,
}

impl Call for CommittedOffset {
    const OP: Op = Op(9);
    type Reply = Option<u64>;

    fn serve(self, shard: &Rc<Router>, lane: LaneId, responder: Responder<Self::Reply>) {
        shard.with_leader(lane, responder, |lane, responder| {
            lane.step(responder, || {
                lane.stable_offset(&self.group, self.partition)
            });
        });
    }
}

impl Router {
    /// The group's commit for one partition, from whichever node coordinates the group. It waits
    /// for a transaction that may be about to move it.
    pub async fn committed_offset(
        self: &Rc<Self>,
        group: &str,
        partition: PartitionId,
    ) -> Result<Option<u64>, Error> {
        let (lane, group) = (self.catalog().coordinator(group), group.to_owned());
        self.ask_until_stable(lane, CommittedOffset { group, partition })
            .await
    }

    /// As [`Router::committed_offset`], and refuses a member whose filter is not its group's.
    pub async fn start_reading(self: &Rc<Self>, call: StartReading) -> Result<Option<u64>, Error> {
        if self.catalog().cluster().protocol() < FILTERS_PROTOCOL {
            return self.committed_offset(&call.group, call.partition).await;
        }
        let lane = self.catalog().coordinator(&call.group);
        self.ask_until_stable(lane, call).await
    }

    async fn ask_until_stable<C: Call>(
        self: &Rc<Self>,
        lane: LaneId,
        call: C,
    ) -> Result<C::Reply, Error> {
        let deadline = self.host.now() + STABLE_PATIENCE;
        loop {
            match self.ask(lane, call.clone()).await {
                Err(Error::Transaction(_)) if self.host.now() < deadline => {
                    self.host.sleep(STABLE_POLL).await
                }
                result => return result,
            }
        }
    }

    /// Stores all of `commits` or none, if `check` allows it in the same step. An offset may fall.
    pub fn commit_offsets(
        self: &Rc<Self>,
        group: &str,
        commits: Vec<Commit>,
        check: impl FnOnce(&Lane, &str, &[Commit]) -> Result<(), Error> + Send + 'static,
    ) -> Answer<()> {
        self.on_group(group, |lane, group| {
            check(lane, group, &commits)?;
            lane.commit_offsets(group, commits)
        })
    }

    /// The group's commit for each of `partitions`, in order.
    pub fn fetch_offsets(
        self: &Rc<Self>,
        group: &str,
        partitions: Vec<PartitionId>,
    ) -> Answer<Vec<Option<Committed>>> {
        self.on_group(group, |lane, group| {
            let proposed = lane.proposed_state();
            let get = |partition| proposed.offsets().get(group, partition).cloned();
            Ok(partitions.into_iter().map(get).collect())
        })
    }

    /// All of the group's commits.
    pub fn list_offsets(self: &Rc<Self>, group: &str) -> Answer<Vec<Committed>> {
        self.on_group(group, |lane, group| {
            Ok(lane
                .proposed_state()
                .offsets()
                .of_group(group)
                .cloned()
                .collect())
        })
    }

    /// Deletes the group's commits for `partitions`, if `check` allows it in the same step.
    pub fn delete_offsets(
        self: &Rc<Self>,
        group: &str,
        partitions: Vec<PartitionId>,
        check: impl FnOnce(&Lane, &str) -> Result<(), Error> + Send + 'static,
    ) -> Answer<()> {
        self.on_group(group, |lane, group| {
            check(lane, group)?;
            lane.delete_offsets(group, partitions)
        })
    }
}

impl Lane {
    /// The group's commit, unless a transaction may be about to move it.
    pub fn stable_offset(&self, group: &str, partition: PartitionId) -> Result<Option<u64>, Error> {
        let proposed = self.proposed_state();
        let mut pending = proposed.participants().pending_offsets(group, false);
        if pending.any(|(_, commits)| commits.contains_key(&partition)) {
            return Err(TxnError::UnstableOffsets.into());
        }
        let commit = proposed.offsets().get(group, partition);
        Ok(commit.map(|commit| commit.offset))
    }

    /// Proposes all of `commits` or none. Call it within [`Router::on_group`], which waits for it.
    pub fn commit_offsets(&self, group: &str, commits: Vec<Commit>) -> Result<(), Error> {
        self.check_running()?;
        self.make_room(group, |proposed| {
            proposed.offsets().check_commit(group, &commits)
        })?;
        if !commits.is_empty() {
            self.make_group_room(group)?;
            let change = OffsetChange::Commit(commits);
            self.propose(Change::Offsets { group, change }, Vec::new());
        }
        Ok(())
    }

    /// Proposes to delete these commits. Call it within [`Router::on_group`], which waits for it.
    pub fn delete_offsets(
        &self,
        group: &str,
        mut partitions: Vec<PartitionId>,
    ) -> Result<(), Error> {
        self.check_running()?;
        partitions.retain(|&partition| {
            self.proposed_state()
                .offsets()
                .get(group, partition)
                .is_some()
        });
        if !partitions.is_empty() {
            let change = OffsetChange::Delete(partitions);
            self.propose(Change::Offsets { group, change }, Vec::new());
        }
        Ok(())
    }
}
