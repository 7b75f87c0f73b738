//! What a leader does for transactions unasked. As a coordinator it aborts those whose time is up,
//! and completes those that are decided. As a participant it asks after those that stay open, and
//! aborts any that their coordinator does not know, so that none can hang.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::rc::{Rc, Weak};
use std::sync::Arc;
use std::time::Duration;

use millrace_runtime::{Counter, Host, Metric};
use millrace_state::Error;
use millrace_state::entry::Change;
use millrace_state::transactions::{
    Coordinator, CoordinatorStep, Decision, IDS_MAX, Open, Phase, Revocation, Transactor, TxnError,
};

use super::{Coordinate, Request};
use crate::lane::Lane;
use crate::routing::Router;

const SWEEP: Duration = Duration::from_millis(200);
/// A participant asks after a transaction that it has seen open this many sweeps apart.
const SWEEPS_PER_INQUIRY: u64 = 25;
/// The transactions that one lane sees to at once.
const ERRANDS_MAX: usize = 256;

/// One lane's volatile part. Nothing that a client was promised rests on it.
#[derive(Default)]
pub struct Watch {
    /// The producers and numbers that were ending at the last sweep.
    ending: RefCell<BTreeSet<(i64, u64)>>,
    /// Those that were open on the lane at the last inquiry.
    open: RefCell<BTreeSet<(i64, u64)>>,
    /// The producers that a task is seeing to, as their coordinator or not.
    errands: RefCell<BTreeSet<(i64, bool)>>,
    /// For each id, the Kafka producer of its last EndTxn, and when that connection began.
    ends: RefCell<BTreeMap<Arc<str>, (i64, Duration)>>,
    committed: Counter,
    aborted: Counter,
    timed_out: Counter,
    orphaned: Counter,
}

impl Watch {
    /// A Kafka producer keeps its epoch, but repeats an EndTxn only on a new connection. So one
    /// that comes on an older connection than the last may be a copy that it has given up on.
    pub fn note_end(
        &self,
        who: &Transactor,
        connected: Duration,
        ids: &Coordinator,
    ) -> Result<(), Error> {
        let mut ends = self.ends.borrow_mut();
        if (ends.get(&who.id)).is_some_and(|last| last.0 == who.producer && connected < last.1) {
            return Err(TxnError::LateEnd.into());
        }
        ends.insert(who.id.clone(), (who.producer, connected));
        // Only ids that were forgotten while another node led can take it past the bound.
        if ends.len() > IDS_MAX {
            ends.retain(|id, _| ids.get(id).is_ok());
        }
        Ok(())
    }

    pub fn count(&self, id: &str, decision: Decision, revocation: Option<Revocation>) {
        match decision {
            Decision::Commit => self.committed.add(1),
            Decision::Abort => self.aborted.add(1),
        };
        if let Some(cause) = revocation {
            self.timed_out.add((cause == Revocation::Timeout).into());
            tracing::info!(transaction = ?id, ?cause, "aborted a transaction");
        }
    }
}

impl Router {
    /// Starts the task that looks after transactions. It ends when the shard is dropped.
    pub fn watch_transactions(self: &Rc<Self>) {
        let task = run(Rc::downgrade(self), self.host.clone());
        self.host.spawn(Box::pin(task));
    }

    /// From a random start, so that errands which keep failing cannot hold the others up for good.
    fn in_turn<T>(&self, mut due: Vec<T>) -> Vec<T> {
        if due.len() > 1 {
            let first = self.host.random() as usize % due.len();
            due.rotate_left(first);
        }
        due
    }

    fn tend(self: &Rc<Self>, lane: &Rc<Lane>) {
        let (now_ms, ids) = (
            lane.clock.stamp_ms(),
            lane.proposed_state().transactions().clone(),
        );
        let (before, mut ending) = (lane.transaction_watch.ending.take(), BTreeSet::new());
        let mut due = Vec::new();
        for (id, known) in ids.unfinished() {
            let key = (known.producer, known.number);
            if known.is_overdue(now_ms) {
                let abort = CoordinatorStep::Decide(Decision::Abort, Some(Revocation::Timeout));
                _ = lane.coordinate_transaction(id, |_, _| Ok(vec![abort]));
                due.push((id.clone(), known.producer));
            } else if known.phase != Phase::Open && ending.insert(key) && before.contains(&key) {
                // Its own request is usually completing it, and has had a sweep's time for that.
                due.push((id.clone(), known.producer));
            }
        }
        for (id, producer) in self.in_turn(due) {
            let shard = self.clone();
            lane.run_errand((producer, true), async move {
                _ = shard.transact_here(&id, Request::Tend).await;
            });
        }
        lane.transaction_watch.ending.replace(ending);
        for _ in 0..ERRANDS_MAX {
            let Some(id) = lane
                .proposed_state()
                .transactions()
                .expired(|age_ms| lane.clock.cutoff_ms(age_ms))
            else {
                break;
            };
            lane.forget_transactional_id(&id);
        }
    }

    fn inquire(self: &Rc<Self>, lane: &Rc<Lane>) {
        let participants = lane.proposed_state().participants().clone();
        let keys = participants.iter().map(|(it, open)| (it, open.number));
        let before = lane.transaction_watch.open.replace(keys.collect());
        let due: Vec<_> = (participants.iter())
            .filter(|(producer, open)| before.contains(&(*producer, open.number)))
            .collect();
        for (producer, open) in self.in_turn(due) {
            let inquiry = (self.clone()).inquire_after(lane.clone(), producer, open.clone());
            lane.run_errand((producer, false), inquiry);
        }
    }

    async fn inquire_after(self: Rc<Self>, lane: Rc<Lane>, producer: i64, open: Arc<Open>) {
        let (id, request) = (open.id.clone(), Request::Tend);
        let is_known = match self.ask(open.coordinator, Coordinate { id, request }).await {
            Ok(status) => {
                (status.who().producer, status.enlistment.number) == (producer, open.number)
                    && status.phase == Phase::Open
            }
            Err(Error::Transaction(TxnError::NotFound)) => false,
            Err(_) => !self.is_given_up(open.coordinator),
        };
        // Had its coordinator known of this lane, it would have closed it here before answering.
        if is_known
            || lane.check_running().is_err()
            || lane
                .proposed_state()
                .participants()
                .is_past(producer, open.number)
            || lane.proposed_state().participants().get(producer).is_none()
        {
            return;
        }
        let who = Transactor {
            id: open.id.clone(),
            producer,
            epoch: open.epoch,
        };
        lane.close_transaction(&who, open.number, Decision::Abort, false);
        lane.transaction_watch.orphaned.add(1);
        tracing::info!(transaction = ?who.id, "aborted a transaction that its coordinator lost");
    }
}

impl Lane {
    pub fn forget_transactional_id(&self, id: &str) {
        self.transaction_watch.ends.borrow_mut().remove(id);
        let (wall_ms, step) = (self.clock.stamp_ms(), CoordinatorStep::Forget);
        self.propose(Change::Coordinator { id, wall_ms, step }, Vec::new());
    }

    fn run_errand(self: &Rc<Self>, key: (i64, bool), errand: impl Future<Output = ()> + 'static) {
        let is_new = {
            let mut errands = self.transaction_watch.errands.borrow_mut();
            errands.len() < ERRANDS_MAX && errands.insert(key)
        };
        if is_new {
            let lane = self.clone();
            self.host.spawn(Box::pin(async move {
                errand.await;
                lane.transaction_watch.errands.borrow_mut().remove(&key);
            }));
        }
    }

    #[rustfmt::skip]
    pub fn transaction_metrics(&self) -> Vec<Metric> {
        let (watch, state) = (&self.transaction_watch, self.state());
        let (ids, participants) = (state.transactions(), state.participants());
        let oldest_ms = participants.iter().map(|(_, open)| open.since_ms).min();
        let age_ms = oldest_ms.map_or(0, |since_ms| self.clock.stamp_ms().saturating_sub(since_ms).max(0));
        vec![
            Metric::gauge("transactional_ids", "Transactional ids that the lane coordinates", ids.count() as u64),
            Metric::gauge("transactions_unfinished", "Transactional ids with a transaction that is open or ending", ids.unfinished().count() as u64),
            Metric::counter("transactions_committed", "Transactions that the lane decided to commit", watch.committed.get()),
            Metric::counter("transactions_aborted", "Transactions that the lane decided to abort, for any cause", watch.aborted.get()),
            Metric::counter("transactions_timed_out", "Transactions aborted because their time was up", watch.timed_out.get()),
            Metric::counter("transactions_orphaned", "Transactions aborted on the lane because their coordinator did not know them", watch.orphaned.get()),
            Metric::gauge("transactions_joined", "Open transactions that touch the lane", participants.iter().len() as u64),
            Metric::gauge("transaction_oldest_age_milliseconds", "How long the oldest transaction has been open on the lane", age_ms as u64),
            Metric::gauge("transaction_aborts_indexed", "Pairs of aborted transaction and partition held in memory", participants.aborts().count() as u64),
        ]
    }
}

async fn run(shard: Weak<Router>, host: Rc<dyn Host>) {
    for sweep in 1_u64.. {
        host.sleep(SWEEP).await;
        let Some(shard) = shard.upgrade() else { return };
        for lane in shard.lanes() {
            if lane.check_running().is_ok() {
                shard.tend(&lane);
                if sweep % SWEEPS_PER_INQUIRY == 0 {
                    shard.inquire(&lane);
                }
            }
        }
    }
}
