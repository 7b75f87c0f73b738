//! The transactional ids that one lane coordinates. Each `plan_` method checks a request, and
//! returns the steps that carry it out: none for a repeat.

use std::collections::BTreeSet;
use std::ops::Bound;
use std::sync::Arc;

use imbl::{OrdMap, OrdSet};
use millrace_model::ProducerId;
use serde::{Deserialize, Serialize};

use super::owner::{belongs_to, new_producer};
use super::types::{PARTICIPANTS_MAX, Participant, Transactor, WriteCounts, check_id, check_limit};
use crate::error::{Error, TxnError};
use crate::footprint::{Footprint, Kind, map_row_bytes, shared_bytes};
use crate::producers::Decision;
use crate::reserve::Room;

/// The ids of one lane. The leader makes room for a new one, or refuses it.
pub const IDS_MAX: usize = 32_768;
const UNFINISHED_MAX: usize = IDS_MAX / 2;
const PARTICIPANT_BYTES_MAX: usize = 8 << 20;
/// What a participant takes beside its name.
const PARTICIPANT_BYTES: usize = 64;
/// A set of participants takes a whole node, however few they are.
const UNFINISHED_BYTES: usize = 8 * PARTICIPANT_BYTES;
/// An id with no transaction is forgotten after this.
const IDLE_MS_MAX: i64 = 7 * 24 * 3_600_000;
/// A transaction whose start is this far in the future is overdue: the clock was set back, and it
/// would otherwise stay open for the length of that step.
const SKEW_MS_MAX: i64 = 60_000;

/// How far a transactional id's latest transaction has got.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Phase {
    /// The epoch has had no transaction.
    Ready,
    Open,
    /// Decided, and not yet confirmed by every participant.
    Ending(Decision),
    Ended(Decision),
}

/// Why the broker aborted a transaction that its producer had not ended. Its epoch can begin no
/// other.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Revocation {
    Timeout,
    Operator,
    /// Another producer is taking the id.
    Replaced,
}

/// A transactional id, and its latest transaction.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Transaction {
    pub producer: ProducerId,
    pub epoch: i64,
    /// The producer and epoch that asked for this epoch, so that a retry is recognised.
    previous: Option<(ProducerId, i64)>,
    pub timeout_ms: i64,
    /// Rises with each transaction.
    pub number: u64,
    pub phase: Phase,
    pub revocation: Option<Revocation>,
    pub started_ms: i64,
    changed_ms: i64,
    /// Until it has ended.
    pub participants: BTreeSet<Participant>,
    /// Once it has ended: how many participants it had, and what it wrote.
    pub participant_count: usize,
    pub write_counts: WriteCounts,
}

impl CoordinatorStep {
    /// What it adds to [`Transaction::open_bytes`].
    pub fn growth(&self) -> usize {
        match self {
            Self::Begin { .. } => UNFINISHED_BYTES,
            Self::Add(added) => bytes_of(added),
            _ => 0,
        }
    }
}

impl Transaction {
    /// What it takes in memory until it has ended.
    pub fn open_bytes(&self) -> usize {
        match self.is_unfinished() {
            true => UNFINISHED_BYTES + bytes_of(&self.participants),
            false => 0,
        }
    }

    pub fn is_unfinished(&self) -> bool {
        matches!(self.phase, Phase::Open | Phase::Ending(_))
    }

    /// Whether it is open, and should no longer be.
    pub fn is_overdue(&self, now_ms: i64) -> bool {
        let age_ms = now_ms.saturating_sub(self.started_ms);
        self.phase == Phase::Open && !(-SKEW_MS_MAX..self.timeout_ms).contains(&age_ms)
    }

    /// Refuses unless it is open.
    pub fn check_open(&self) -> Result<(), Error> {
        match (self.phase, self.revocation) {
            (Phase::Open, _) => Ok(()),
            (_, Some(_)) => Err(TxnError::Revoked.into()),
            _ => Err(TxnError::NotOpen.into()),
        }
    }
}

/// An entry's change to one transactional id.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum CoordinatorStep {
    Init {
        producer: ProducerId,
        epoch: i64,
        previous: Option<(ProducerId, i64)>,
        timeout_ms: i64,
    },
    Begin {
        number: u64,
    },
    Add(Vec<Participant>),
    Decide(Decision, Option<Revocation>),
    Finish(WriteCounts),
    Forget,
}

/// A request for a new epoch.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Init {
    pub timeout_ms: i64,
    /// The producer and epoch that the caller holds. With them it cannot take the id from another.
    pub current: Option<(ProducerId, i64)>,
    /// The greatest epoch that the caller's protocol can carry.
    pub epoch_max: i64,
}

type Steps = Result<Vec<CoordinatorStep>, Error>;

/// The transactional ids that one lane coordinates.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Coordinator {
    pub(super) by_id: OrdMap<Arc<str>, Arc<Transaction>>,
    unfinished: OrdSet<Arc<str>>,
    idle: OrdSet<(i64, Arc<str>)>,
    participant_bytes: usize,
    id_bytes: usize,
}

fn bytes_of<'a>(participants: impl IntoIterator<Item = &'a Participant>) -> usize {
    let bytes = |participant: &Participant| match participant {
        Participant::Group { name, .. } => PARTICIPANT_BYTES + name.len(),
        _ => PARTICIPANT_BYTES,
    };
    participants.into_iter().map(bytes).sum()
}

/// What an id takes in memory. A leader has a second copy of its text, for its last EndTxn.
pub fn id_bytes(id: &str) -> usize {
    let rows = 3 * map_row_bytes::<Arc<str>, i64>();
    rows + shared_bytes(size_of::<Transaction>()) + 2 * shared_bytes(id.len())
}

impl Coordinator {
    pub(crate) fn count_bytes(&self, footprint: &mut Footprint) {
        footprint[Kind::TransactionalIds] += self.id_bytes;
        footprint[Kind::Transactions] +=
            self.participant_bytes + self.unfinished.len() * UNFINISHED_BYTES;
    }

    pub fn get(&self, id: &str) -> Result<&Arc<Transaction>, Error> {
        Ok(self.by_id.get(id).ok_or(TxnError::NotFound)?)
    }

    pub(crate) fn dismantle(self) -> impl Iterator<Item = ()> {
        let ids = std::iter::once(self.by_id).flatten().map(drop);
        std::iter::once(self.idle).map(drop).chain(ids)
    }

    /// In bytes, under the limit on the participants that a lane coordinates.
    pub fn participant_room(&self) -> Room {
        Room::of(self.participant_bytes, PARTICIPANT_BYTES_MAX)
    }

    pub fn unfinished_count(&self) -> usize {
        self.unfinished.len()
    }

    pub fn count(&self) -> usize {
        self.by_id.len()
    }

    /// The ids that sort after this one, in order.
    pub fn after(&self, id: &str) -> impl Iterator<Item = (&Arc<str>, &Arc<Transaction>)> {
        (self.by_id).range::<_, Arc<str>>((Bound::Excluded(Arc::from(id)), Bound::Unbounded))
    }

    /// Those that are open or ending.
    pub fn unfinished(&self) -> impl Iterator<Item = (&Arc<str>, &Arc<Transaction>)> {
        (self.unfinished.iter()).filter_map(|id| Some((id, self.by_id.get(id)?)))
    }

    /// An id that is due to be forgotten. `cutoff_ms` gives the stamp before which all have an age.
    pub fn expired(&self, cutoff_ms: impl FnOnce(u64) -> i64) -> Option<Arc<str>> {
        self.idlest(cutoff_ms(IDLE_MS_MAX as u64))
    }

    /// The id that has been idle longest, if that is since before `before_ms`.
    pub fn idlest(&self, before_ms: i64) -> Option<Arc<str>> {
        let (since_ms, id) = self.idle.get_min()?;
        (*since_ms < before_ms).then(|| id.clone())
    }

    /// The id to forget so that there is room for `id`, if any must be. It was idle before `before_ms`.
    pub fn plan_eviction(&self, id: &str, before_ms: i64) -> Result<Option<Arc<str>>, Error> {
        if self.by_id.len() < IDS_MAX || self.by_id.contains_key(id) {
            return Ok(None);
        }
        let full = || Error::limit_exceeded("a lane's transactional ids", IDS_MAX);
        self.idlest(before_ms).map(Some).ok_or_else(full)
    }

    /// The id's transaction, if `who` still holds it.
    pub fn owned_by(&self, who: &Transactor) -> Result<&Arc<Transaction>, Error> {
        let transaction = self.get(&who.id)?;
        if transaction.producer != who.producer {
            return Err(TxnError::UnknownProducer.into());
        }
        let is_replaced = transaction.revocation == Some(Revocation::Replaced);
        if transaction.epoch != who.epoch || is_replaced {
            return Err(Error::Transaction(TxnError::Fenced {
                current: transaction.epoch.saturating_add(is_replaced.into()),
                requested: who.epoch,
            }));
        }
        Ok(transaction)
    }

    /// If these steps leave a transaction ending, complete it and plan again. The new epoch
    /// belongs to `user`, or with `None` to nobody.
    pub fn plan_init(&self, id: &str, init: Init, user: Option<&str>, random: u64) -> Steps {
        check_id(id)?;
        if init.timeout_ms < 1 {
            return Err(TxnError::InvalidTimeout.into());
        }
        let mut next = (new_producer(id, user, random), 0);
        if let Ok(known) = self.get(id) {
            let is_replaced = known.revocation == Some(Revocation::Replaced);
            match init.current {
                None => {}
                Some(_) if init.current == known.previous && !is_replaced => return Ok(Vec::new()),
                Some(held) if held == (known.producer, known.epoch) && !is_replaced => {}
                Some((_, requested)) => {
                    let current = known.epoch.saturating_add(is_replaced.into());
                    return Err(TxnError::Fenced { current, requested }.into());
                }
            }
            match known.phase {
                Phase::Open => {
                    let revocation = init.current.is_none().then_some(Revocation::Replaced);
                    return Ok(vec![CoordinatorStep::Decide(Decision::Abort, revocation)]);
                }
                Phase::Ending(_) => return Ok(Vec::new()),
                _ if known.epoch >= init.epoch_max => {}
                _ if user.is_none_or(|user| belongs_to(known.producer, id, user)) => {
                    next = (known.producer, known.epoch + 1);
                }
                _ => next.1 = known.epoch + 1,
            }
        }
        Ok(vec![CoordinatorStep::Init {
            producer: next.0,
            epoch: next.1,
            previous: init.current,
            timeout_ms: init.timeout_ms,
        }])
    }

    /// Wire v2's explicit start. `term` is the lane's.
    pub fn plan_begin(&self, who: &Transactor, term: u64) -> Steps {
        let transaction = self.owned_by(who)?;
        match transaction.phase {
            Phase::Ready => Ok(vec![self.begin(transaction, term)?]),
            _ => Err(TxnError::EpochUsed { epoch: who.epoch }.into()),
        }
    }

    /// A leader may tell a participant a number whose entry is then lost. No later leader uses that
    /// number, because each term has its own.
    fn begin(&self, transaction: &Transaction, term: u64) -> Result<CoordinatorStep, Error> {
        let open = self.unfinished.len() + 1;
        check_limit("a lane's open transactions", open, UNFINISHED_MAX)?;
        let number = transaction.number.saturating_add(1).max(term << 32);
        Ok(CoordinatorStep::Begin { number })
    }

    /// With the lane's term in `begins_in`, a transaction is begun if none is open, as in Kafka.
    pub fn plan_add(
        &self,
        who: &Transactor,
        participants: &[Participant],
        begins_in: Option<u64>,
    ) -> Steps {
        let transaction = self.owned_by(who)?;
        let mut steps = Vec::new();
        match (transaction.phase, transaction.revocation, begins_in) {
            (Phase::Ready | Phase::Ended(_), None, Some(term)) => {
                steps.push(self.begin(transaction, term)?);
            }
            (Phase::Ending(_), None, Some(_)) => return Err(TxnError::Concurrent.into()),
            _ => transaction.check_open()?,
        }
        let known = &transaction.participants;
        let new = BTreeSet::from_iter(participants.iter().filter(|one| !known.contains(one)));
        let is_group = |one: &Participant| matches!(one, Participant::Group { .. });
        if begins_in.is_none() && new.iter().copied().any(is_group) && known.iter().any(is_group) {
            return Err(TxnError::MixedOffsets.into());
        }
        let count = known.len() + new.len();
        check_limit("a transaction's participants", count, PARTICIPANTS_MAX)?;
        check_limit(
            "the bytes of the participants that a lane coordinates",
            self.participant_bytes + bytes_of(new.iter().copied()),
            PARTICIPANT_BYTES_MAX,
        )?;
        if !new.is_empty() {
            steps.push(CoordinatorStep::Add(new.into_iter().cloned().collect()));
        }
        Ok(steps)
    }

    /// The producer's own decision. It is refused if the other one has been made.
    pub fn plan_end(&self, who: &Transactor, decision: Decision) -> Steps {
        let transaction = self.owned_by(who)?;
        let refusal = match transaction.phase {
            Phase::Open => return Ok(vec![CoordinatorStep::Decide(decision, None)]),
            Phase::Ending(made) | Phase::Ended(made) if made == decision => return Ok(Vec::new()),
            Phase::Ready => TxnError::NotOpen,
            Phase::Ending(Decision::Commit) => TxnError::Committing,
            Phase::Ended(Decision::Commit) => TxnError::Committed,
            _ if transaction.revocation.is_some() => TxnError::Revoked,
            _ => TxnError::Aborted,
        };
        Err(refusal.into())
    }

    /// An operator's abort.
    pub fn plan_abort(&self, id: &str) -> Steps {
        let abort = CoordinatorStep::Decide(Decision::Abort, Some(Revocation::Operator));
        match self.get(id)?.phase {
            Phase::Open => Ok(vec![abort]),
            Phase::Ending(Decision::Abort) | Phase::Ended(Decision::Abort) => Ok(Vec::new()),
            Phase::Ending(Decision::Commit) => Err(TxnError::Committing.into()),
            Phase::Ended(Decision::Commit) => Err(TxnError::Committed.into()),
            Phase::Ready => Err(TxnError::NotOpen.into()),
        }
    }

    /// For a store that is restored to an earlier moment. A producer may have gone on since, and
    /// would commit a transaction whose beginning is gone, so every one of them is fenced.
    pub fn plan_restore(&self) -> Vec<(Arc<str>, CoordinatorStep)> {
        let revoke = |decision| CoordinatorStep::Decide(decision, Some(Revocation::Replaced));
        let step = |known: &Transaction| match known.phase {
            Phase::Open => revoke(Decision::Abort),
            Phase::Ending(decision) => revoke(decision),
            Phase::Ready | Phase::Ended(_) => CoordinatorStep::Forget,
        };
        Vec::from_iter(
            self.by_id
                .iter()
                .map(|(id, known)| (id.clone(), step(known))),
        )
    }

    /// `wall_ms` is a lane time. Release 0.1.0 gave its wall clock, which could be behind that.
    pub(crate) fn apply(&mut self, id: &str, step: &CoordinatorStep, wall_ms: i64) {
        let known = self.take(id);
        if let CoordinatorStep::Init {
            producer,
            epoch,
            previous,
            timeout_ms,
        } = *step
        {
            // Leaders before protocol 3 leave it to this step to make room.
            if self.by_id.len() >= IDS_MAX
                && let Some((_, idlest)) = self.idle.get_min().cloned()
            {
                self.take(&idlest);
            }
            let transaction = Transaction {
                producer,
                epoch,
                previous,
                timeout_ms,
                number: known.map_or(0, |(_, known)| known.number),
                phase: Phase::Ready,
                revocation: None,
                started_ms: wall_ms,
                changed_ms: wall_ms,
                participants: BTreeSet::new(),
                participant_count: 0,
                write_counts: WriteCounts::default(),
            };
            return self.put(id.into(), transaction.into());
        }
        let Some((id, mut shared)) = known else {
            return;
        };
        let transaction = Arc::make_mut(&mut shared);
        transaction.changed_ms = wall_ms;
        match step {
            CoordinatorStep::Begin { number } => {
                (transaction.phase, transaction.number) = (Phase::Open, *number);
                (transaction.started_ms, transaction.participant_count) = (wall_ms, 0);
                transaction.write_counts = WriteCounts::default();
            }
            CoordinatorStep::Add(participants) => {
                for participant in participants {
                    if transaction.participants.insert(participant.clone()) {
                        self.participant_bytes += bytes_of([participant]);
                    }
                }
                transaction.participant_count = transaction.participants.len();
            }
            CoordinatorStep::Decide(decision, revocation) => {
                transaction.phase = Phase::Ending(*decision);
                transaction.revocation = *revocation;
            }
            CoordinatorStep::Finish(write_counts) => {
                if let Phase::Ending(decision) = transaction.phase {
                    (transaction.phase, transaction.write_counts) =
                        (Phase::Ended(decision), *write_counts);
                    self.participant_bytes -=
                        bytes_of(&std::mem::take(&mut transaction.participants));
                }
            }
            CoordinatorStep::Forget | CoordinatorStep::Init { .. } => return,
        }
        self.put(id, shared);
    }

    fn take(&mut self, id: &str) -> Option<(Arc<str>, Arc<Transaction>)> {
        let (id, transaction) = self.by_id.remove_with_key(id)?;
        self.id_bytes -= id_bytes(&id);
        match transaction.is_unfinished() {
            true => drop(self.unfinished.remove(&id)),
            false => drop(self.idle.remove(&(transaction.changed_ms, id.clone()))),
        }
        Some((id, transaction))
    }

    fn put(&mut self, id: Arc<str>, transaction: Arc<Transaction>) {
        match transaction.is_unfinished() {
            true => drop(self.unfinished.insert(id.clone())),
            false => drop(self.idle.insert((transaction.changed_ms, id.clone()))),
        }
        let bytes = id_bytes(&id);
        if self.by_id.insert(id, transaction).is_none() {
            self.id_bytes += bytes;
        }
    }

    pub(crate) fn restore(&mut self, id: Arc<str>, transaction: Arc<Transaction>) {
        self.participant_bytes += bytes_of(&transaction.participants);
        self.put(id, transaction);
    }
}
