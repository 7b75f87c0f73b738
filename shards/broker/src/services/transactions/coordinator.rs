//! The transactional ids that one lane coordinates.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use millrace_model::ProducerId;
use millrace_replication::limits::{TRANSACTIONS_KEY, log_refusal};
use millrace_runtime::Counter;
use millrace_state::Error;
use millrace_state::entry::Change;
use millrace_state::footprint::Kind;
use millrace_state::producers::ACTIVE_MS;
use millrace_state::reserve::{Addition, Room};
use millrace_state::transactions::{
    Coordinator, CoordinatorStep, Decision, IDS_MAX, Phase, Revocation, Transactor, TxnError,
    id_bytes, pending_bytes,
};

use super::status::TransactionStatus;
use crate::lane::{FairShare, Feature, Lane};

pub(super) type Plan = Result<Vec<CoordinatorStep>, Error>;

/// The idle ids that one request forgets.
const EVICTIONS_MAX: usize = 64;

/// A Kafka producer's latest EndTxn.
struct LastEnd {
    producer: ProducerId,
    connected_at: Duration,
}

/// The ids themselves are in the lane's state. No promise to a client rests on what is here.
pub(super) struct TransactionCoordinator {
    pub lane: Rc<Lane>,
    pub committed: Counter,
    pub aborted: Counter,
    pub timed_out: Counter,
    last_ends: RefCell<BTreeMap<Arc<str>, LastEnd>>,
    /// Who last began a producer of each id here. Its transactions count against that user.
    users: RefCell<BTreeMap<Arc<str>, Arc<str>>>,
    id_shares: FairShare<Arc<str>>,
    open_shares: FairShare<Arc<str>>,
    byte_shares: FairShare<Arc<str>>,
}

impl Feature for TransactionCoordinator {
    fn lane(&self) -> &Lane {
        &self.lane
    }
}

impl TransactionCoordinator {
    pub fn new(lane: Rc<Lane>) -> Self {
        Self {
            lane,
            committed: Counter::default(),
            aborted: Counter::default(),
            timed_out: Counter::default(),
            last_ends: RefCell::default(),
            users: RefCell::default(),
            id_shares: FairShare::new("transactional ids"),
            open_shares: FairShare::new("open transactions"),
            byte_shares: FairShare::new("bytes of transactions' participants"),
        }
    }

    /// Proposes the steps that `plan` gives for `id`. The caller has checked that the lane runs.
    pub fn propose(
        &self,
        id: &Arc<str>,
        plan: impl FnOnce(&Coordinator) -> Plan,
    ) -> Result<TransactionStatus, Error> {
        let lane = &*self.lane;
        let steps = plan(lane.proposed_state().transactions())?;
        if (steps.iter()).any(|step| matches!(step, CoordinatorStep::Begin { .. })) {
            let open = lane.proposed_state().transactions().unfinished_count();
            (lane.context.limits).check(TRANSACTIONS_KEY, open, lane.options.transactions_max)?;
            self.admit_transaction(id, open)?;
        }
        let bytes = steps.iter().map(|step| match step {
            CoordinatorStep::Begin { .. } => id_bytes(id),
            CoordinatorStep::Add(added) => pending_bytes(added, &[]),
            _ => 0,
        });
        lane.check_room(Kind::Transactions, bytes.sum())?;
        self.admit_bytes(id, steps.iter().map(CoordinatorStep::growth).sum())?;
        if matches!(steps[..], [CoordinatorStep::Init { .. }]) {
            self.make_room_for(id)?;
        }
        for step in steps {
            if let CoordinatorStep::Decide(decision, revocation) = step {
                self.count_decision(id, decision, revocation);
            }
            let wall_ms = lane.clock.stamp_ms();
            lane.propose(Change::Coordinator { id, wall_ms, step }, Vec::new());
        }
        let proposed = lane.proposed_state();
        let known = proposed.transactions().get(id)?;
        let is_ending = matches!(known.phase, Phase::Ending(_));
        Ok(TransactionStatus::new(lane, id, known, is_ending))
    }

    /// Notes that `user` has begun a producer of `id`.
    pub fn note_user(&self, id: &Arc<str>, user: Option<&str>) {
        let mut users = self.users.borrow_mut();
        // Ids that other leaders forgot are still here.
        if users.len() >= 2 * IDS_MAX {
            users.clear();
        }
        users.extend(user.map(|user| (id.clone(), user.into())));
    }

    /// Whom the transactions of `id` count against, if that is known.
    pub fn user_of(&self, id: &str) -> Option<Arc<str>> {
        self.users.borrow().get(id).cloned()
    }

    /// Refuses to let a transaction grow, if that would leave other users too little.
    fn admit_bytes(&self, id: &Arc<str>, units: usize) -> Result<(), Error> {
        if units == 0 {
            return Ok(());
        }
        let (lane, proposed) = (&*self.lane, self.lane.proposed_state());
        let (ids, key, user) = (proposed.transactions(), id.clone(), self.user_of(id));
        let room = lane.tighter_room(ids.participant_room(), Kind::Transactions, 1);
        let left = |id: &Arc<str>| ids.get(id).map_or(0, |it| it.open_bytes());
        let addition = Addition { key, units, room };
        (self
            .byte_shares
            .admit_growth(&lane.context, user.as_deref(), addition, left))
        .inspect_err(|error| lane.context.limits.note_error(error))
    }

    /// Refuses a new id that would leave other users too few, unless idle ones can be forgotten.
    pub fn admit_id(&self, id: &Arc<str>, user: Option<&str>) -> Result<(), Error> {
        let lane = &*self.lane;
        let is_there = |id: &Arc<str>| lane.proposed_state().transactions().get(id).is_ok();
        let (before_ms, mut forgotten) = (lane.clock.cutoff_ms(ACTIVE_MS as u64), 0);
        while user.is_some() && !is_there(id) {
            let used = lane.proposed_state().transactions().count();
            let fitting = lane.room(Kind::TransactionalIds).max(0) as usize / id_bytes(id);
            let free = fitting.min(IDS_MAX.saturating_sub(used));
            let (key, room) = (id.clone(), Room { used, free });
            let addition = Addition {
                key,
                units: 1,
                room,
            };
            let Err(error) = (self.id_shares).admit(&lane.context, user, addition, is_there) else {
                break;
            };
            let idlest = lane.proposed_state().transactions().idlest(before_ms);
            let Some(idlest) = idlest.filter(|_| forgotten < EVICTIONS_MAX) else {
                lane.context.limits.note_error(&error);
                log_refusal(
                    &lane.counters.refused_transactional_ids,
                    "a transactional id",
                    &error,
                );
                return Err(error);
            };
            self.forget(&idlest);
            forgotten += 1;
        }
        Ok(())
    }

    /// Refuses a transaction beside `open` others, if it would leave other users too few.
    fn admit_transaction(&self, id: &Arc<str>, open: usize) -> Result<(), Error> {
        let (lane, users) = (&*self.lane, self.users.borrow());
        let (key, room) = (id.clone(), Room::of(open, lane.options.transactions_max));
        let is_open = |id: &Arc<str>| {
            let proposed = lane.proposed_state();
            (proposed.transactions().get(id)).is_ok_and(|it| it.is_unfinished())
        };
        let (user, addition) = (
            users.get(id).map(|it| &**it),
            Addition {
                key,
                units: 1,
                room,
            },
        );
        (self
            .open_shares
            .admit(&lane.context, user, addition, is_open))
        .inspect_err(|error| lane.context.limits.note_error(error))
    }

    /// At a limit on ids, forgets the idlest, or refuses a new one if all are active.
    fn make_room_for(&self, id: &Arc<str>) -> Result<(), Error> {
        let lane = &*self.lane;
        let before_ms = lane.clock.cutoff_ms(ACTIVE_MS as u64);
        let log = |error: &Error| {
            log_refusal(
                &lane.counters.refused_transactional_ids,
                "a transactional id",
                error,
            )
        };
        let idlest = lane
            .proposed_state()
            .transactions()
            .plan_eviction(id, before_ms);
        if let Some(idlest) = idlest.inspect_err(log)? {
            self.forget(&idlest);
        }
        if lane.proposed_state().transactions().get(id).is_ok() {
            return Ok(());
        }
        for _ in 0..EVICTIONS_MAX {
            if lane.has_room(Kind::TransactionalIds, id_bytes(id)) {
                return Ok(());
            }
            let Some(idlest) = lane.proposed_state().transactions().idlest(before_ms) else {
                break;
            };
            self.forget(&idlest);
        }
        lane.check_room(Kind::TransactionalIds, id_bytes(id))
            .inspect_err(log)
    }

    pub fn forget(&self, id: &str) {
        self.last_ends.borrow_mut().remove(id);
        self.users.borrow_mut().remove(id);
        let (wall_ms, step) = (self.lane.clock.stamp_ms(), CoordinatorStep::Forget);
        self.lane
            .propose(Change::Coordinator { id, wall_ms, step }, Vec::new());
    }

    /// Refuses a Kafka EndTxn from an older connection than the last one's. A producer repeats an
    /// EndTxn only on a new connection, so this may be a late copy, meant for an earlier transaction.
    pub fn admit_kafka_end(
        &self,
        who: &Transactor,
        connected_at: Duration,
        ids: &Coordinator,
    ) -> Result<(), Error> {
        let (mut ends, producer) = (self.last_ends.borrow_mut(), who.producer);
        if (ends.get(&who.id))
            .is_some_and(|last| last.producer == producer && connected_at < last.connected_at)
        {
            return Err(TxnError::LateEnd.into());
        }
        ends.insert(
            who.id.clone(),
            LastEnd {
                producer,
                connected_at,
            },
        );
        // Only ids that were forgotten while another node led can take it past the bound.
        if ends.len() > IDS_MAX {
            ends.retain(|id, _| ids.get(id).is_ok());
        }
        Ok(())
    }

    fn count_decision(&self, id: &str, decision: Decision, revocation: Option<Revocation>) {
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
