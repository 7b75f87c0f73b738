//! The coordinator's side of a transaction. Each step is judged and proposed on the id's lane with
//! no await between, and nothing is told to a client before that step is replicated.

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use millrace_replication::cluster::Op;
use millrace_replication::limits::{TRANSACTIONS_KEY, log_refusal};
use millrace_replication::{Answer, Responder};
use millrace_runtime::{join_all, run_or_spawn};
use millrace_state::entry::Change;
use millrace_state::producers::ACTIVE_MS;
use millrace_state::transactions::{
    Coordinator, CoordinatorStep, Decision, Enlistment, Init, Participant, Phase, Revocation,
    Tally, Transaction, Transactor, TxnError,
};
use millrace_state::{Error, LaneId};
use serde::{Deserialize, Serialize};

use super::Participate;
use crate::lane::Lane;
use crate::routing::{Call, Router};

/// How often a new producer ends the old one's transaction before it is told to retry.
const TAKEOVERS_MAX: usize = 3;

/// What a coordinator can be asked. Unless they say otherwise, these follow Wire v2's rules.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Request {
    /// Starts a new epoch, and if the flag is set, its transaction.
    Init(Init, bool),
    Begin(Transactor),
    Add(Transactor, Vec<Participant>),
    End(Transactor, Decision),
    /// Begins a transaction if none is open.
    KafkaAdd(Transactor, Vec<Participant>),
    /// Asks the participants nothing before it decides. The time is when its connection began.
    KafkaEnd(Transactor, Decision, Duration),
    /// Fails unless the transaction is open, and says why.
    Check(Transactor),
    Describe,
    /// For an operator.
    Abort,
    /// Completes it if it is decided.
    Tend,
}

/// A transactional id as a request left it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct TransactionStatus {
    pub enlistment: Enlistment,
    pub phase: Phase,
    pub revocation: Option<Revocation>,
    pub timeout_ms: i64,
    /// Since 1970.
    pub started_ms: i64,
    pub participant_count: usize,
    /// Empty unless it is ending, or was to be described.
    pub participants: Vec<Participant>,
    /// Zero until it has ended, unless it was to be described.
    pub tally: Tally,
}

impl TransactionStatus {
    pub fn new(lane: &Lane, id: &Arc<str>, known: &Transaction, is_whole: bool) -> Self {
        let who = Transactor {
            id: id.clone(),
            producer: known.producer,
            epoch: known.epoch,
        };
        Self {
            enlistment: Enlistment {
                who,
                number: known.number,
                coordinator: lane.id,
            },
            phase: known.phase,
            revocation: known.revocation,
            timeout_ms: known.timeout_ms,
            started_ms: lane.clock.wall_ms_of(known.started_ms),
            participant_count: known.participant_count,
            participants: match is_whole {
                true => known.participants.iter().cloned().collect(),
                false => Vec::new(),
            },
            tally: known.tally,
        }
    }

    pub fn who(&self) -> &Transactor {
        &self.enlistment.who
    }

    fn lanes(&self, wanted: impl Fn(&Participant) -> bool) -> BTreeSet<LaneId> {
        let participants = self.participants.iter().filter(|one| wanted(one));
        participants.map(Participant::lane).collect()
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Coordinate {
    pub id: Arc<str>,
    pub request: Request,
}

impl Call for Coordinate {
    const OP: Op = Op(17);
    const IS_REPEATABLE: bool = false;
    type Reply = TransactionStatus;

    /// In a task of its own, so that a decision is carried out though its caller has gone.
    fn serve(self, shard: &Rc<Router>, lane: LaneId, responder: Responder<TransactionStatus>) {
        let desk = Desk {
            shard: shard.clone(),
            lane,
            id: self.id,
        };
        run_or_spawn(&*shard.host, async move {
            responder.send(desk.serve(self.request).await);
        });
    }
}

impl Router {
    /// As [`Router::transact`], but only if this node is the coordinator. A Kafka request is never
    /// passed on: a copy that came late could not be told from the next transaction's.
    pub async fn transact_here(
        self: &Rc<Self>,
        id: &str,
        request: Request,
    ) -> Result<TransactionStatus, Error> {
        let (lane, id) = (self.transaction_lane(id)?, id.into());
        self.on_shard(self.owner(lane), move |shard, responder| {
            Coordinate { id, request }.serve(shard, lane, responder);
        })
        .await
    }
}

type Steps = Result<Vec<CoordinatorStep>, Error>;

/// One request for one id, on the shard that owns the id's lane.
struct Desk {
    shard: Rc<Router>,
    lane: LaneId,
    id: Arc<str>,
}

impl Desk {
    async fn serve(&self, request: Request) -> Result<TransactionStatus, Error> {
        let decided = match request {
            Request::Init(init, begins) => return self.init(init, begins).await,
            Request::Begin(who) => {
                let begun = self.step(|lane, ids| ids.plan_begin(&who, lane.replica.term()));
                return begun.await;
            }
            Request::Add(who, added) => {
                // A lane that knows the transaction takes its records without asking, so the
                // coordinator must never forget such a lane.
                let status = self.step(|_, ids| ids.plan_add(&who, &added, None)).await?;
                self.enlist(&status.enlistment, added).await?;
                return Ok(status);
            }
            Request::KafkaAdd(who, added) => return self.add_eagerly(&who, added).await,
            Request::Check(who) => {
                let checked = |ids: &Coordinator| ids.owned_by(&who)?.check_open();
                return self.step(|_, ids| checked(ids).map(|()| Vec::new())).await;
            }
            Request::Describe => return self.describe().await,
            Request::End(who, decision) => {
                if decision == Decision::Commit {
                    self.prepare(&who).await?;
                }
                self.step(|_, ids| ids.plan_end(&who, decision))
            }
            Request::KafkaEnd(who, decision, connected) => self.step(|lane, ids| {
                let steps = ids.plan_end(&who, decision)?;
                lane.transaction_watch.note_end(&who, connected, ids)?;
                Ok(steps)
            }),
            Request::Abort => self.step(|_, ids| ids.plan_abort(&self.id)),
            Request::Tend => self.step(|_, _| Ok(Vec::new())),
        };
        self.complete(decided.await?).await
    }

    /// Proposes what `plan` gives within this call, and answers once that is replicated.
    fn step(&self, plan: impl FnOnce(&Lane, &Coordinator) -> Steps) -> Answer<TransactionStatus> {
        self.on_lane(|lane| lane.coordinate_transaction(&self.id, plan))
    }

    fn on_lane(
        &self,
        step: impl FnOnce(&Lane) -> Result<TransactionStatus, Error>,
    ) -> Answer<TransactionStatus> {
        let (responder, answer) = Responder::local();
        (self.shard).with_leader(self.lane, responder, |lane, responder| {
            lane.step(responder, || step(lane));
        });
        answer
    }

    /// The lane, if this node can propose to it now.
    fn running(&self) -> Result<Rc<Lane>, Error> {
        let lane = self.shard.feature::<Lane>(self.lane);
        let lane = lane.ok_or(Error::not_leader(self.lane))?;
        lane.check_running().map(|()| lane)
    }

    async fn init(&self, init: Init, begins: bool) -> Result<TransactionStatus, Error> {
        if init.timeout_ms > self.shard.options.transaction_timeout_max.as_millis() as i64 {
            return Err(TxnError::InvalidTimeout.into());
        }
        for _ in 0..TAKEOVERS_MAX {
            let status = self.on_lane(|lane| {
                let plan = |lane: &Lane, ids: &Coordinator| {
                    ids.plan_init(&self.id, init, lane.host.random())
                };
                let status = lane.coordinate_transaction(&self.id, plan)?;
                if !begins || status.phase != Phase::Ready {
                    return Ok(status);
                }
                lane.coordinate_transaction(&self.id, |lane, ids| {
                    ids.plan_begin(status.who(), lane.replica.term())
                })
            });
            let status = status.await?;
            if !matches!(status.phase, Phase::Ending(_)) {
                return Ok(status);
            }
            self.complete(status).await?;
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
        let recorded = self.on_lane(|lane| {
            let status = lane.coordinate_transaction(&self.id, |lane, ids| {
                ids.plan_add(who, &added, Some(lane.replica.term()))
            })?;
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
        let call = |(lane, added)| (lane, Participate::Enlist(enlistment.clone(), added));
        self.ask_all(by_lane.into_iter().map(call)).await.map(drop)
    }

    /// Gives the lanes that hold more than records a last chance to refuse.
    async fn prepare(&self, who: &Transactor) -> Result<(), Error> {
        let lane = self.running()?;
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

    /// Carries a replicated decision to every participant.
    async fn complete(&self, mut status: TransactionStatus) -> Result<TransactionStatus, Error> {
        let Phase::Ending(decision) = status.phase else {
            return Ok(status);
        };
        let close = Participate::Close {
            enlistment: status.enlistment.clone(),
            decision,
            is_revoked: status.revocation.is_some(),
        };
        let lanes = status.lanes(|_| true).into_iter();
        let closed = self.ask_all(lanes.map(|lane| (lane, close.clone()))).await;
        status.tally = closed.map_err(Error::with_unknown_outcome)?;
        status.phase = Phase::Ended(decision);
        // Nobody waits for this entry: without it, the markers are only sent again.
        if let Ok(lane) = self.running() {
            let finished = lane.coordinate_transaction(&self.id, |_, ids| {
                let known = ids.get(&self.id)?;
                let is_due = known.phase == Phase::Ending(decision)
                    && known.number == status.enlistment.number;
                let finish = CoordinatorStep::Finish(status.tally);
                Ok(Vec::from_iter(is_due.then_some(finish)))
            });
            drop(finished);
        }
        Ok(status)
    }

    async fn describe(&self) -> Result<TransactionStatus, Error> {
        let described = self.on_lane(|lane| {
            let proposed = lane.proposed_state();
            let known = proposed.transactions().get(&self.id)?;
            Ok(TransactionStatus::new(lane, &self.id, known, true))
        });
        let mut status = described.await?;
        if !status.participants.is_empty() {
            let count = Participate::Count(status.enlistment.clone());
            let lanes = status.lanes(|_| true).into_iter();
            let counted = self.ask_all(lanes.map(|lane| (lane, count.clone()))).await;
            // A lane that is out of reach must not hide the state, which may be why someone asks.
            status.tally = counted.unwrap_or_default();
        }
        Ok(status)
    }

    async fn ask_all(
        &self,
        calls: impl Iterator<Item = (LaneId, Participate)>,
    ) -> Result<Tally, Error> {
        let calls = calls.filter(|(lane, _)| !self.shard.is_given_up(*lane));
        let asked = calls.map(|(lane, call)| self.shard.ask(lane, call));
        let usage = join_all(asked).await.into_iter().sum();
        match usage {
            // Or the caller would take it for the coordinator's own, and look elsewhere at once.
            Err(Error::NotLeader { outcome, .. }) => Err(Error::Timeout { outcome }),
            usage => usage,
        }
    }
}

impl Lane {
    /// Proposes the steps that `plan` gives for `id`. The caller has checked that the lane runs.
    pub fn coordinate_transaction(
        &self,
        id: &Arc<str>,
        plan: impl FnOnce(&Self, &Coordinator) -> Steps,
    ) -> Result<TransactionStatus, Error> {
        let steps = plan(self, self.proposed_state().transactions())?;
        if (steps.iter()).any(|step| matches!(step, CoordinatorStep::Begin { .. })) {
            let open = self.proposed_state().transactions().unfinished_count();
            (self.context.limits).check(TRANSACTIONS_KEY, open, self.options.transactions_max)?;
        }
        if matches!(steps[..], [CoordinatorStep::Init { .. }]) {
            let before_ms = self.clock.cutoff_ms(ACTIVE_MS as u64);
            let idlest = self
                .proposed_state()
                .transactions()
                .plan_eviction(id, before_ms);
            let refusals = &self.counters.refused_transactional_ids;
            let idlest =
                idlest.inspect_err(|it| log_refusal(refusals, "a transactional id", it))?;
            idlest.inspect(|id| self.forget_transactional_id(id));
        }
        for step in steps {
            if let CoordinatorStep::Decide(decision, revocation) = step {
                self.transaction_watch.count(id, decision, revocation);
            }
            let wall_ms = self.clock.stamp_ms();
            self.propose(Change::Coordinator { id, wall_ms, step }, Vec::new());
        }
        let proposed = self.proposed_state();
        let known = proposed.transactions().get(id)?;
        let is_ending = matches!(known.phase, Phase::Ending(_));
        Ok(TransactionStatus::new(self, id, known, is_ending))
    }
}
