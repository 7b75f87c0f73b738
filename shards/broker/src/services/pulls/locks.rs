//! A lane's locks: granting, renewing and freeing them. `millrace_state::locks` has the rules.
//!
//! Every answer, a renewal's too, waits until a majority has confirmed that this node leads.

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use millrace_replication::Responder;
use millrace_replication::cluster::Op;
use millrace_replication::limits::log_refusal;
use millrace_runtime::{Class, Counter, pace};
use millrace_state::entry::Change;
use millrace_state::footprint::Kind;
use millrace_state::locks::{LOCKS_MAX, Leases, LockKey, Locks, PROTOCOL};
use millrace_state::reserve::{Addition, Room};
use millrace_state::{Error, PartitionId};
use serde::{Deserialize, Serialize};

use crate::lane::{FairShare, Feature, Lane, LaneListener};
use crate::routing::LaneCall;

const SWEEP_PERIOD: Duration = Duration::from_secs(20);

pub struct LockTable {
    lane: Rc<Lane>,
    leases: RefCell<Leases>,
    share: FairShare<LockKey>,
    refusals: Counter,
}

impl Feature for LockTable {
    fn lane(&self) -> &Lane {
        &self.lane
    }
}

impl LaneListener for LockTable {
    fn term_changed(&self) {
        self.leases.replace(Leases::new(self.lane.host.now()));
    }
}

impl LockTable {
    pub fn attach(lane: &Rc<Lane>) -> Rc<Self> {
        let table = Rc::new(Self {
            lane: lane.clone(),
            leases: RefCell::new(Leases::new(lane.host.now())),
            share: FairShare::new("locks"),
            refusals: Counter::default(),
        });
        lane.listen(&table);
        let own = table.clone();
        lane.spawn_in(Class::Background, async move { own.free_expired().await });
        table
    }

    fn is_held(&self, key: &LockKey) -> bool {
        let (state, now) = (self.lane.proposed_state(), self.lane.host.now());
        (self.leases.borrow().holder(state.locks(), key, now)).is_some()
    }

    /// Says for each key whether `owner` has its lock now.
    fn take(&self, call: &ChangeLocks, owner: &str) -> Result<Vec<bool>, Error> {
        let (lane, now) = (&self.lane, self.lane.host.now());
        lane.context.catalog().cluster().check_protocol(PROTOCOL)?;
        let (mut gained, mut held) = (Vec::new(), Vec::new());
        for key in call.keys() {
            let state = lane.proposed_state();
            let (locks, mut leases) = (state.locks(), self.leases.borrow_mut());
            let is_own = locks.owner(&key) == Some(owner);
            // At a limit, the locks that exist are still renewed.
            let is_granted = state.partitions().get(key.0).is_ok()
                && leases.may_take(locks, &key, owner, now)
                && (is_own || self.admit(call, &key, owner, &gained).is_ok());
            held.push(is_granted);
            if is_granted {
                gained.extend((!is_own).then_some(key.0));
                leases.renew(key, now);
            }
        }
        self.set_owner(&call.group, Some(owner), gained);
        Ok(held)
    }

    /// Checks for room, beside the locks that the same call has `gained`.
    fn admit(
        &self,
        call: &ChangeLocks,
        key: &LockKey,
        owner: &str,
        gained: &[PartitionId],
    ) -> Result<(), Error> {
        let (lane, state) = (&self.lane, self.lane.proposed_state());
        let (locks, bytes) = (state.locks(), Locks::lock_bytes(&call.group, owner));
        let room = Room::of(locks.count() + gained.len(), LOCKS_MAX);
        let addition = Addition {
            key: key.clone(),
            units: usize::from(locks.owner(key).is_none()),
            room: lane.tighter_room(room, Kind::Groups, bytes),
        };
        let is_there = |key: &LockKey| {
            locks.owner(key).is_some() || (key.1 == call.group && gained.contains(&key.0))
        };
        let admitted = match room.free < addition.units {
            true => Err(Error::limit_exceeded("a lane's locks", LOCKS_MAX)),
            false => lane
                .check_room(Kind::Groups, (gained.len() + 1) * bytes)
                .and_then(|()| {
                    (self.share).admit(&lane.context, call.user.as_deref(), addition, is_there)
                }),
        };
        admitted.inspect_err(|error| log_refusal(&self.refusals, "a lock", error))
    }

    fn free(&self, group: &Arc<str>, partitions: Vec<PartitionId>) {
        for &partition in &partitions {
            self.leases.borrow_mut().forget(&(partition, group.clone()));
        }
        self.set_owner(group, None, partitions);
    }

    fn set_owner(&self, group: &str, owner: Option<&str>, partitions: Vec<PartitionId>) {
        if !partitions.is_empty() {
            let change = Change::Locks {
                group,
                owner,
                partitions,
            };
            self.lane.propose(change, Vec::new());
        }
    }

    async fn free_expired(&self) {
        let lane = &self.lane;
        loop {
            lane.host.sleep(SWEEP_PERIOD).await;
            let locks = lane.proposed_state().locks().clone();
            for key in locks.keys() {
                let is_stored = lane.proposed_state().locks().owner(key).is_some();
                if is_stored && !self.is_held(key) && lane.check_running().is_ok() {
                    self.free(&key.1, vec![key.0]);
                }
                pace().await;
            }
        }
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub enum LockAction {
    /// Takes or renews them for this consumer, and says which it has.
    Take(Arc<str>),
    /// Frees those that this consumer has, and says which.
    Free(Arc<str>),
    /// Says which any consumer has.
    Inspect,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct ChangeLocks {
    pub group: Arc<str>,
    /// Whom new locks count against.
    pub user: Option<Arc<str>>,
    pub partitions: Vec<PartitionId>,
    pub action: LockAction,
}

impl ChangeLocks {
    pub const PARTITIONS_MAX: usize = 256;

    fn keys(&self) -> impl Iterator<Item = LockKey> {
        self.partitions.iter().map(|id| (*id, self.group.clone()))
    }
}

impl LaneCall for ChangeLocks {
    const OP: Op = Op(191);
    type Feature = LockTable;
    type Reply = Vec<bool>;

    fn serve(self, table: &Rc<LockTable>, responder: Responder<Vec<bool>>) {
        table.lane.step(responder, || match &self.action {
            LockAction::Take(owner) => table.take(&self, owner),
            LockAction::Free(owner) => {
                let is_own = |key| table.lane.proposed_state().locks().owner(&key) == Some(owner);
                let owned = Vec::from_iter(self.keys().map(is_own));
                let freed = self.partitions.iter().zip(&owned).filter(|(_, own)| **own);
                table.free(&self.group, freed.map(|(id, _)| *id).collect());
                Ok(owned)
            }
            LockAction::Inspect => Ok(self.keys().map(|key| table.is_held(&key)).collect()),
        });
    }
}
