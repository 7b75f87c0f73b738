//! A group's offsets inside a transaction. They wait on the group's lane, and its close stores them.
//!
//! A partition's next owner must not start at an offset that a transaction is about to move. Kafka
//! checks the member once, so its offsets are unstable from then on. Wire v2 checks it again just
//! before the decision, and until that check the old offsets may be read.

use std::collections::BTreeSet;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use millrace_replication::cluster::Op;
use millrace_replication::{Answer, Responder};
use millrace_state::offsets::Commit;
use millrace_state::transactions::{
    Member, Open, Participant, ParticipantStep, Transactor, TxnError,
};
use millrace_state::{Catalog, Error, LaneId, PartitionId, TopicId};
use serde::{Deserialize, Serialize};

use super::Request;
use crate::lane::Lane;
use crate::routing::{Call, Router};
use crate::services::groups::Claim;

/// How long a Wire v2 reader of offsets waits for a transaction. SDKs give up after five seconds.
pub const STABLE_PATIENCE: Duration = Duration::from_secs(3);
pub const STABLE_POLL: Duration = Duration::from_millis(5);

#[derive(Clone, Serialize, Deserialize)]
pub struct StageOffsets {
    who: Transactor,
    group: Arc<str>,
    member: Member,
    commits: Vec<Commit>,
}

impl Call for StageOffsets {
    const OP: Op = Op(19);
    type Reply = ();

    fn serve(self, shard: &Rc<Router>, lane: LaneId, responder: Responder<()>) {
        let (catalog, group) = (shard.catalog(), self.group);
        shard.with_leader(lane, responder, |lane, responder| {
            lane.step(responder, || {
                lane.check_member_commit(&catalog, &group, &claim(&self.member), &self.commits)?;
                lane.stage_offsets(&self.who, group, Some(self.member), self.commits)
            });
        });
    }
}

fn claim(member: &Member) -> Claim {
    Claim {
        topic: Some(member.topic.clone()),
        member: member.id.clone(),
        generation: Some(member.generation),
    }
}

impl Router {
    /// Adds a Wire v2 member's offsets to the open transaction of `who`.
    pub async fn send_offsets(
        self: &Rc<Self>,
        who: &Transactor,
        (group, member): (&str, Member),
        commits: Vec<Commit>,
    ) -> Result<(), Error> {
        let (lane, name) = (self.transaction_lane(group)?, Arc::<str>::from(group));
        let call = StageOffsets {
            who: who.clone(),
            group: name.clone(),
            member,
            commits,
        };
        // The group is tried first, so that offsets which it refuses leave no trace.
        match self.ask(lane, call.clone()).await {
            Err(Error::Transaction(TxnError::NotEnlisted)) => {
                let request = Request::Add(who.clone(), vec![Participant::Group { name, lane }]);
                self.transact(&who.id, request).await?;
                self.ask(lane, call).await
            }
            result => result,
        }
    }

    /// The partitions for which any open transaction holds an offset of `group`.
    pub fn unstable_partitions(self: &Rc<Self>, group: &str) -> Answer<Vec<(TopicId, u32)>> {
        self.on_group(group, |lane, group| {
            let proposed = lane.proposed_state();
            let pending = proposed.participants().pending_offsets(group, true);
            let commits = pending.flat_map(|(_, commits)| commits.values());
            Ok(commits
                .map(|commit| (commit.topic, commit.number))
                .collect())
        })
    }

    /// Waits for the transactions that can now commit an offset of `group` whatever becomes of
    /// their member: for one partition, or for any.
    pub async fn wait_for_stable_offsets(
        self: &Rc<Self>,
        group: &str,
        partition: Option<PartitionId>,
    ) -> Result<(), Error> {
        let (deadline, lane) = (
            self.host.now() + STABLE_PATIENCE,
            self.transaction_lane(group)?,
        );
        let mut awaited: Option<BTreeSet<(i64, u64)>> = None;
        loop {
            let group = group.to_owned();
            let pending = self.on_lane(lane, move |lane, responder| {
                let proposed = lane.proposed_state();
                let pending = (proposed.participants().pending_offsets(&group, false))
                    .filter(|(_, it)| partition.is_none_or(|id| it.contains_key(&id)));
                responder.send(Ok(BTreeSet::from_iter(pending.map(|(key, _)| key))));
            });
            let pending = pending.await?;
            let awaited = awaited.get_or_insert_with(|| pending.clone());
            if awaited.is_disjoint(&pending) {
                return Ok(());
            }
            if self.host.now() >= deadline {
                return Err(TxnError::UnstableOffsets.into());
            }
            self.host.sleep(STABLE_POLL).await;
        }
    }
}

impl Lane {
    /// Proposes to hold `commits` until the transaction ends. Call it within a step.
    pub fn stage_offsets(
        &self,
        who: &Transactor,
        group: Arc<str>,
        member: Option<Member>,
        commits: Vec<Commit>,
    ) -> Result<(), Error> {
        self.make_group_room(&group)?;
        self.make_room(&group, |proposed| {
            proposed.offsets().check_commit(&group, &commits)
        })?;
        {
            let proposed = self.proposed_state();
            let open = proposed.participants().check_open(who)?;
            let staged = open.groups.get(&group).ok_or(TxnError::NotEnlisted)?;
            if let (Some(old), Some(new)) = (&staged.member, &member)
                && (&old.id, old.generation) != (&new.id, new.generation)
            {
                return Err(TxnError::MixedOffsets.into());
            }
            proposed.participants().check_room(&[], &commits)?;
        }
        let step = ParticipantStep::Stage {
            group,
            member,
            commits,
        };
        self.participate(who.producer, step);
        Ok(())
    }

    /// Checks the members again, and makes readers of their offsets wait for the decision.
    pub fn seal_offsets(
        &self,
        catalog: &Catalog,
        who: &Transactor,
        open: &Open,
    ) -> Result<(), Error> {
        for (group, staged) in &open.groups {
            if let Some(member) = &staged.member {
                let commits = Vec::from_iter(staged.commits.values().cloned());
                self.check_member_commit(catalog, group, &claim(member), &commits)?;
            }
        }
        if !open.is_sealed && !open.groups.is_empty() {
            self.participate(who.producer, ParticipantStep::Seal);
        }
        Ok(())
    }
}
