//! One request to a transaction's coordinator. Each step is checked and proposed on the id's lane
//! with no await between, and nothing is told to a client before that step is replicated.
//!
//! No marker may outlive its decision. Other lanes are told of a decision once it is replicated.
//! The coordinator's own lane need not wait: a log that keeps an entry keeps all those before it.

use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use millrace_replication::cluster::Op;
use millrace_replication::{Answer, Responder};
use millrace_runtime::{join_all, run_or_spawn};
use millrace_state::transactions::{
    Coordinator, CoordinatorStep, Decision, Enlistment, Init, Participant, Phase, Transactor,
    TxnError, WriteCounts,
};
use millrace_state::{Error, LaneId};
use serde::{Deserialize, Serialize};

use super::coordinator::{Plan, TransactionCoordinator};
use super::participant::{Participate, TransactionParticipant, names_users};
use super::status::TransactionStatus;
use crate::routing::{Call, Router};

/// How often a new producer ends the old one's transaction before it is told to retry.
const TAKEOVERS_MAX: usize = 3;

/// What a coordinator can be asked. Unless they say otherwise, these follow Wire v2's rules.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum CoordinatorRequest {
    /// Starts a new epoch, and with `begins`, its first transaction.
    Init {
        init: Init,
        begins: bool,
    },
    Begin(Transactor),
    Add(Transactor, Vec<Participant>),
    End(Transactor, Decision),
    /// Begins a transaction if none is open.
    KafkaAdd(Transactor, Vec<Participant>),
    /// Decides without asking the participants first.
    KafkaEnd {
        who: Transactor,
        decision: Decision,
        connected_at: Duration,
    },
    /// Fails unless the transaction is open, and says why.
    Check(Transactor),
    Describe,
    /// For an operator.
    Abort,
    /// Completes the transaction if it is decided.
    Complete,
    /// As `Init`, for a producer that belongs to `user`.
    InitFor {
        init: Init,
        begins: bool,
        user: Arc<str>,
    },
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Coordinate {
    pub id: Arc<str>,
    pub request: CoordinatorRequest,
}

impl Call for Coordinate {
    const OP: Op = Op(17);
    const IS_REPEATABLE: bool = false;
    type Reply = TransactionStatus;

    /// In a task of its own, so that a decision is carried out though its caller has gone.
    fn serve(self, router: &Rc<Router>, lane: LaneId, responder: Responder<TransactionStatus>) {
        let task = CoordinatorTask {
            router: router.clone(),
            lane,
            id: self.id,
        };
        run_or_spawn(&*router.host, async move {
            responder.send(task.serve(self.request).await);
        });
    }
}

/// Whether a forced recovery gave the lane up, so that it will never answer.
pub(super) fn is_abandoned(router: &Router, lane: LaneId) -> bool {
    let catalog = router.catalog();
    let cluster = catalog.cluster();
    (lane.0 as usize) < cluster.lanes.len() && cluster.plan(lane).is_none()
}

/// One request for one id. It looks its lane up for each step, since the replica may be replaced.
struct CoordinatorTask {
    router: Rc<Router>,
    lane: LaneId,
    id: Arc<str>,
}

impl CoordinatorTask {
    async fn serve(&self, request: CoordinatorRequest) -> Result<TransactionStatus, Error> {
        match request {
            CoordinatorRequest::Init { init, begins } => self.init(init, begins, None).await,
            CoordinatorRequest::InitFor { init, begins, user } => {
                self.init(init, begins, Some(&user)).await
            }
            CoordinatorRequest::Begin(who) => {
                self.propose(|own, ids| ids.plan_begin(&who, own.lane.replica.term()))
                    .await
            }
            CoordinatorRequest::Add(who, added) => {
                // A lane that knows the transaction takes its records without asking, so the
                // coordinator must record that lane first.
                let status = self
                    .propose(|_, ids| ids.plan_add(&who, &added, None))
                    .await?;
                self.enlist(&status.enlistment, added).await?;
                Ok(status)
            }
            CoordinatorRequest::KafkaAdd(who, added) => self.add_eagerly(&who, added).await,
            CoordinatorRequest::Check(who) => {
                let checked = |ids: &Coordinator| ids.owned_by(&who)?.check_open();
                self.propose(|_, ids| checked(ids).map(|()| Vec::new()))
                    .await
            }
            CoordinatorRequest::Describe => self.describe().await,
            CoordinatorRequest::End(who, decision) => {
                if decision == Decision::Commit {
                    self.prepare(&who).await?;
                }
                self.end(|_, ids| ids.plan_end(&who, decision)).await
            }
            CoordinatorRequest::KafkaEnd {
                who,
                decision,
                connected_at,
            } => {
                let plan = |own: &TransactionCoordinator, ids: &Coordinator| {
                    let steps = ids.plan_end(&who, decision)?;
                    own.admit_kafka_end(&who, connected_at, ids)?;
                    Ok(steps)
                };
                self.end(plan).await
            }
            CoordinatorRequest::Abort => self.end(|_, ids| ids.plan_abort(&self.id)).await,
            CoordinatorRequest::Complete => self.end(|_, _| Ok(Vec::new())).await,
        }
    }

    /// Proposes what `plan` gives within this call, and answers once that is replicated.
    fn propose(
        &self,
        plan: impl FnOnce(&TransactionCoordinator, &Coordinator) -> Plan,
    ) -> Answer<TransactionStatus> {
        self.step(|own| own.propose(&self.id, |ids| plan(own, ids)))
    }

    /// Runs `step` if this node leads the lane, and answers once all that it rests on is replicated.
    fn step(
        &self,
        step: impl FnOnce(&TransactionCoordinator) -> Result<TransactionStatus, Error>,
    ) -> Answer<TransactionStatus> {
        let (responder, answer) = Responder::local();
        match self.router.leader::<TransactionCoordinator>(self.lane) {
            Ok(own) => own.lane.step(responder, || step(&own)),
            Err(error) => responder.send(Err(error)),
        }
        answer
    }

    /// The coordinator, if this node can propose to its lane now.
    fn running(&self) -> Result<Rc<TransactionCoordinator>, Error> {
        let own = self.router.feature::<TransactionCoordinator>(self.lane);
        let own = own.ok_or(Error::not_leader(self.lane))?;
        own.lane.check_running().map(|()| own)
    }

    async fn init(
        &self,
        init: Init,
        begins: bool,
        user: Option<&str>,
    ) -> Result<TransactionStatus, Error> {
        if init.timeout_ms > self.router.options.transaction_timeout_max.as_millis() as i64 {
            return Err(TxnError::InvalidTimeout.into());
        }
        for _ in 0..TAKEOVERS_MAX {
            let status = self.step(|own| {
                let (id, lane) = (&self.id, &own.lane);
                own.admit_id(id, user)?;
                let status =
                    own.propose(id, |ids| ids.plan_init(id, init, user, lane.host.random()))?;
                own.note_user(id, user);
                if !begins || status.phase != Phase::Ready {
                    return Ok(status);
                }
                own.propose(id, |ids| ids.plan_begin(status.who(), lane.replica.term()))
            });
            let status = status.await?;
            if !matches!(status.phase, Phase::Ending(_)) {
                return Ok(status);
            }
            self.complete(status, None).await?;
        }
        Err(TxnError::Concurrent.into())
    }

    /// Tells the participants while its own entry is in flight. That is safe because a Kafka
    /// producer writes nothing until it has this request's answer.
    async fn add_eagerly(
        &self,
        who: &Transactor,
        added: Vec<Participant>,
    ) -> Result<TransactionStatus, Error> {
        let mut planned = None;
        let recorded = self.step(|own| {
            let term = own.lane.replica.term();
            let status = own.propose(&self.id, |ids| ids.plan_add(who, &added, Some(term)))?;
            planned = Some(status.enlistment.clone());
            Ok(status)
        });
        let enlisted = match planned {
            Some(enlistment) => self.enlist(&enlistment, added).await,
            None => Ok(()),
        };
        let status = recorded.await?;
        match enlisted {
            // It ended meanwhile. A retry is told why.
            Err(Error::Transaction(_)) => Err(TxnError::Concurrent.into()),
            enlisted => enlisted.map(|()| status),
        }
    }

    async fn enlist(&self, enlistment: &Enlistment, added: Vec<Participant>) -> Result<(), Error> {
        let mut by_lane: BTreeMap<LaneId, Vec<Participant>> = BTreeMap::new();
        for participant in added {
            let lane = by_lane.entry(participant.lane()).or_default();
            lane.push(participant);
        }
        let own = self.router.feature::<TransactionCoordinator>(self.lane);
        let user =
            (own.and_then(|own| own.user_of(&self.id))).filter(|_| names_users(&self.router));
        let call = |(lane, added)| match user.clone() {
            Some(user) => (
                lane,
                Participate::EnlistFor(enlistment.clone(), added, user),
            ),
            None => (lane, Participate::Enlist(enlistment.clone(), added)),
        };
        self.ask_all(by_lane.into_iter().map(call)).await.map(drop)
    }

    /// Gives the lanes that hold more than records a last chance to refuse.
    async fn prepare(&self, who: &Transactor) -> Result<(), Error> {
        let lane = self.running()?.lane.clone();
        let status = match lane.proposed_state().transactions().owned_by(who) {
            Ok(open) if open.phase == Phase::Open => {
                TransactionStatus::new(&lane, &self.id, open, true)
            }
            _ => return Ok(()),
        };
        let lanes = status.lanes(|one| !matches!(one, Participant::Partition { .. }));
        let call = |lane| (lane, Participate::Prepare(who.clone()));
        self.ask_all(lanes.into_iter().map(call)).await.map(drop)
    }

    /// Proposes what `plan` gives, and completes the transaction if it is then decided.
    async fn end(
        &self,
        plan: impl FnOnce(&TransactionCoordinator, &Coordinator) -> Plan,
    ) -> Result<TransactionStatus, Error> {
        let mut planned = None;
        let decided = self.step(|own| {
            let status = own.propose(&self.id, |ids| plan(own, ids))?;
            planned = Some(status.clone());
            Ok(status)
        });
        let closed_here = match planned {
            Some(status) => self.close_here(&status).await,
            None => None,
        };
        self.complete(decided.await?, closed_here).await
    }

    /// Ends the transaction on the coordinator's own lane, in the flush of the decision that has just
    /// been proposed. There must be no await since. `None` leaves the lane to be told like any other.
    async fn close_here(&self, status: &TransactionStatus) -> Option<Answer<WriteCounts>> {
        let Phase::Ending(decision) = status.phase else {
            return None;
        };
        let lanes = status.lanes(|_| true);
        if !lanes.contains(&self.lane) {
            return None;
        }
        let own = self.router.feature::<TransactionParticipant>(self.lane)?;
        let ended = own.propose_end(&status.enlistment, decision, status.revocation.is_some());
        let write_counts = ended.await.ok()?;
        if lanes.len() == 1 {
            self.finish(status.enlistment.number, decision, write_counts);
        }
        let (responder, answer) = Responder::local();
        own.lane.step(responder, || Ok(write_counts));
        Some(answer)
    }

    /// Carries a replicated decision to every participant that does not have it yet.
    async fn complete(
        &self,
        mut status: TransactionStatus,
        closed_here: Option<Answer<WriteCounts>>,
    ) -> Result<TransactionStatus, Error> {
        let Phase::Ending(decision) = status.phase else {
            return Ok(status);
        };
        let close = Participate::Close {
            enlistment: status.enlistment.clone(),
            decision,
            is_revoked: status.revocation.is_some(),
        };
        let lanes = status.lanes(|one| closed_here.is_none() || one.lane() != self.lane);
        let mut closed = self
            .ask_all(lanes.into_iter().map(|lane| (lane, close.clone())))
            .await;
        if let Some(answer) = closed_here {
            closed = [closed, answer.await].into_iter().sum();
        }
        status.write_counts = closed.map_err(Error::with_unknown_outcome)?;
        status.phase = Phase::Ended(decision);
        self.finish(status.enlistment.number, decision, status.write_counts);
        Ok(status)
    }

    /// Notes that every participant has the decision. Nobody need wait for this entry: without it, the
    /// markers are only sent again.
    fn finish(&self, number: u64, decision: Decision, write_counts: WriteCounts) {
        if let Ok(own) = self.running() {
            _ = own.propose(&self.id, |ids| {
                let known = ids.get(&self.id)?;
                let is_due = known.phase == Phase::Ending(decision) && known.number == number;
                Ok(Vec::from_iter(
                    is_due.then_some(CoordinatorStep::Finish(write_counts)),
                ))
            });
        }
    }

    async fn describe(&self) -> Result<TransactionStatus, Error> {
        let described = self.step(|own| {
            let proposed = own.lane.proposed_state();
            let known = proposed.transactions().get(&self.id)?;
            Ok(TransactionStatus::new(&own.lane, &self.id, known, true))
        });
        let mut status = described.await?;
        if !status.participants.is_empty() {
            let count = Participate::Count(status.enlistment.clone());
            let lanes = status.lanes(|_| true).into_iter();
            let counted = self.ask_all(lanes.map(|lane| (lane, count.clone()))).await;
            // The state is still shown when a lane is unreachable, which is when operators need it.
            status.write_counts = counted.unwrap_or_default();
        }
        Ok(status)
    }

    async fn ask_all(
        &self,
        calls: impl Iterator<Item = (LaneId, Participate)>,
    ) -> Result<WriteCounts, Error> {
        let calls = calls.filter(|(lane, _)| !is_abandoned(&self.router, *lane));
        let asked = calls.map(|(lane, call)| self.router.ask(lane, call));
        let write_counts = join_all(asked).await.into_iter().sum();
        match write_counts {
            // The caller would take it for the coordinator's own error, and go to another node.
            Err(Error::NotLeader { outcome, .. }) => Err(Error::Timeout { outcome }),
            write_counts => write_counts,
        }
    }
}
