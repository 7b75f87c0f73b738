//! A leader's background work. As a coordinator it aborts the transactions that have timed out, and
//! completes those that are decided. As a participant it checks those that stay open with their
//! coordinator, and aborts any that it does not know, so that none can hang.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::rc::{Rc, Weak};
use std::sync::Arc;
use std::time::Duration;

use millrace_model::ProducerId;
use millrace_runtime::{Host, pace};
use millrace_state::Error;
use millrace_state::footprint::Kind;
use millrace_state::producers::ACTIVE_MS;
use millrace_state::transactions::{
    CoordinatorStep, Decision, OpenTransaction, Phase, Revocation, Transaction, TxnError,
};

use super::coordinate::{Coordinate, CoordinatorRequest, is_abandoned};
use super::coordinator::TransactionCoordinator;
use super::participant::TransactionParticipant;
use super::service::Transactions;
use crate::lane::{Feature, Lane};
use crate::routing::{Router, Routing};

const SWEEP_PERIOD: Duration = Duration::from_millis(200);
/// A participant checks a transaction that it has seen open this many sweeps apart.
const SWEEPS_PER_ORPHAN_CHECK: u64 = 25;
/// The tasks that one lane runs at once.
const TASKS_MAX: usize = 256;
/// The ids that one sweep forgets.
const FORGOTTEN_MAX: usize = 256;

/// A task for one producer's transaction.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Job {
    Complete(ProducerId),
    CheckOrphan(ProducerId),
}

/// What one lane remembers between sweeps. A transaction is its producer and its number.
pub(super) struct Sweeper {
    coordinator: Rc<TransactionCoordinator>,
    participant: Rc<TransactionParticipant>,
    /// The transactions that were ending at the last sweep.
    ending: RefCell<BTreeSet<(ProducerId, u64)>>,
    /// Those that were open on the lane at the last check for orphans.
    open: RefCell<BTreeSet<(ProducerId, u64)>>,
    running: RefCell<BTreeSet<Job>>,
}

impl Feature for Sweeper {
    fn lane(&self) -> &Lane {
        &self.coordinator.lane
    }
}

/// Sweeps the lanes that this shard leads, until its service is dropped.
pub(super) async fn run(service: Weak<Transactions>, host: Rc<dyn Host>) {
    for sweep in 1_u64.. {
        host.sleep(SWEEP_PERIOD).await;
        let Some(service) = service.upgrade() else {
            return;
        };
        for sweeper in service.router.features::<Sweeper>() {
            // It ends early if the lane does not lead, or ceases to.
            _ = sweeper.sweep(&service, sweep).await;
        }
    }
}

impl Sweeper {
    pub fn new(
        coordinator: Rc<TransactionCoordinator>,
        participant: Rc<TransactionParticipant>,
    ) -> Self {
        Self {
            coordinator,
            participant,
            ending: RefCell::default(),
            open: RefCell::default(),
            running: RefCell::default(),
        }
    }

    async fn sweep(self: &Rc<Self>, service: &Rc<Transactions>, sweep: u64) -> Result<(), Error> {
        let term = self.lane().replica.term();
        self.lane().check_running()?;
        self.end_due_transactions(service, term).await?;
        self.forget_idle_ids(term).await?;
        if sweep.is_multiple_of(SWEEPS_PER_ORPHAN_CHECK) {
            self.look_for_orphans(&service.router).await;
        }
        Ok(())
    }

    async fn end_due_transactions(
        self: &Rc<Self>,
        service: &Rc<Transactions>,
        term: u64,
    ) -> Result<(), Error> {
        let now_ms = self.lane().clock.stamp_ms();
        let ids = self.lane().proposed_state().transactions().clone();
        let (before, mut ending) = (self.ending.take(), BTreeSet::new());
        let mut due = Vec::new();
        for (id, known) in ids.unfinished() {
            let key = (known.producer, known.number);
            self.lane().pace_in(term).await?;
            if known.is_overdue(now_ms) {
                let abort = CoordinatorStep::Decide(Decision::Abort, Some(Revocation::Timeout));
                // It may have ended since the sweep began.
                let is_unchanged = |now: &Arc<Transaction>| {
                    (now.producer, now.number, now.phase)
                        == (known.producer, known.number, Phase::Open)
                };
                _ = self.coordinator.propose(id, |ids| {
                    Ok(Vec::from_iter(is_unchanged(ids.get(id)?).then_some(abort)))
                });
                due.push((id.clone(), known.producer));
            } else if known.phase != Phase::Open && ending.insert(key) && before.contains(&key) {
                // The request that decided it has had a whole sweep's time to complete it.
                due.push((id.clone(), known.producer));
            }
        }
        for (id, producer) in self.rotate_randomly(due) {
            pace().await;
            let service = service.clone();
            self.spawn(Job::Complete(producer), async move {
                _ = (service.send(&id, CoordinatorRequest::Complete, Routing::Redirect)).await;
            });
        }
        self.ending.replace(ending);
        Ok(())
    }

    /// Forgets the ids that have expired, and idle ones while they keep other kinds of state out.
    async fn forget_idle_ids(&self, term: u64) -> Result<(), Error> {
        let lane = self.lane();
        let cutoff_ms = |age_ms| lane.clock.cutoff_ms(age_ms);
        for _ in 0..FORGOTTEN_MAX {
            lane.pace_in(term).await?;
            let id = match lane.is_crowded_by(Kind::TransactionalIds) {
                true => lane
                    .proposed_state()
                    .transactions()
                    .idlest(cutoff_ms(ACTIVE_MS as u64)),
                false => lane.proposed_state().transactions().expired(cutoff_ms),
            };
            let Some(id) = id else { break };
            self.coordinator.forget(&id);
        }
        Ok(())
    }

    async fn look_for_orphans(self: &Rc<Self>, router: &Rc<Router>) {
        let participants = self.lane().proposed_state().participants().clone();
        let (before, mut due) = (self.open.take(), Vec::new());
        for (producer, open) in participants.iter() {
            let key = (producer, open.number);
            self.open.borrow_mut().insert(key);
            due.extend(before.contains(&key).then_some((producer, open)));
            pace().await;
        }
        for (producer, open) in self.rotate_randomly(due) {
            pace().await;
            let check = abort_if_orphaned(
                router.clone(),
                self.participant.clone(),
                producer,
                open.clone(),
            );
            self.spawn(Job::CheckOrphan(producer), check);
        }
    }

    /// So that jobs which keep failing cannot keep the others from ever running.
    fn rotate_randomly<T>(&self, mut due: Vec<T>) -> Vec<T> {
        if due.len() > 1 {
            let first = self.lane().host.random() as usize % due.len();
            due.rotate_left(first);
        }
        due
    }

    /// Does nothing if that job is running, or too many are. A later sweep finds it again.
    fn spawn(self: &Rc<Self>, job: Job, task: impl Future<Output = ()> + 'static) {
        let is_new = {
            let mut running = self.running.borrow_mut();
            running.len() < TASKS_MAX && running.insert(job)
        };
        if is_new {
            let own = self.clone();
            self.lane().host.spawn(Box::pin(async move {
                task.await;
                let was_running = own.running.borrow_mut().remove(&job);
                assert!(was_running, "only a job's own task removes it");
            }));
        }
    }
}

async fn abort_if_orphaned(
    router: Rc<Router>,
    participant: Rc<TransactionParticipant>,
    producer: ProducerId,
    open: Arc<OpenTransaction>,
) {
    let (id, request) = (open.id.clone(), CoordinatorRequest::Complete);
    let is_known = match router
        .ask(open.coordinator, Coordinate { id, request })
        .await
    {
        Ok(status) => {
            (status.who().producer, status.enlistment.number) == (producer, open.number)
                && status.phase == Phase::Open
        }
        Err(Error::Transaction(TxnError::NotFound)) => false,
        Err(_) => !is_abandoned(&router, open.coordinator),
    };
    // A coordinator that knew of this lane would have closed the transaction here before answering.
    if is_known
        || participant.lane.check_running().is_err()
        || participant.has_ended(producer, open.number)
        || participant.open(producer).is_none()
    {
        return;
    }
    participant.abort(producer, &open);
    participant.orphaned.add(1);
    tracing::info!(transaction = ?open.id, "aborted a transaction that its coordinator lost");
}
