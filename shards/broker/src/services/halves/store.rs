//! A lane's half messages: preparing, settling, checking and searching them on its leader.
//!
//! Producers poll for their checks, and a check is counted as it is handed out. So none is counted
//! while no producer asks.

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Arc;

use bytes::Bytes;
use millrace_model::batch::{Batch, SPARE_BYTES};
use millrace_model::find::{FindPosition, HeldMatch};
use millrace_model::steps::STEP_BYTES;
use millrace_model::timer::HalfHandle;
use millrace_replication::inflate::steps;
use millrace_replication::{STORED_BYTES_MAX, held_index};
use millrace_runtime::{Counter, Mutex, pace};
use millrace_state::entry::Change;
use millrace_state::footprint::Kind;
use millrace_state::held::{
    HALVES_MAX, Half, HalfDecision, HeldChange, HeldError, HeldId, HeldStep,
};
use millrace_state::reserve::{Addition, Room};
use millrace_state::{Error, PartitionId, TopicId};
use serde::{Deserialize, Serialize};

use super::owner::{HalfAccess, SettledOwners, name_of, owner_of};
use crate::lane::{FairShare, Feature, Lane, LaneListener};
use crate::services::key_search::{ENTRY_EFFORT_BYTES, KeySearch};
use crate::services::pending::{body_of, release};
use crate::services::records::Reader;

/// From one lane for one poll.
const CHECKS_AT_ONCE: usize = 32;
const CHECK_BYTES: usize = 256 << 10;

/// A half message to store.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct NewHalf {
    /// Chosen by its producer, so that a repeat is known.
    pub id: u64,
    /// In its stored form, which names the owner.
    pub group: Arc<str>,
    pub first_check_ms: u32,
    pub check_interval_ms: u32,
    /// The topic's `min_in_sync_replicas`.
    pub copies_min: u16,
    /// A validated batch of one record.
    pub batch: Vec<u8>,
}

/// An undecided half message.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ListedHalf {
    pub topic: TopicId,
    pub id: HeldId,
    pub half: Half,
    pub is_parked: bool,
}

impl ListedHalf {
    pub fn group_name(&self) -> &str {
        name_of(&self.half.group)
    }

    pub(super) fn is_open_to(&self, access: &HalfAccess) -> bool {
        access.allows(owner_of(&self.half.group))
    }
}

/// A half message for a producer to decide, with its batch.
pub type DueCheck = (ListedHalf, Bytes);

pub struct HalfStore {
    lane: Rc<Lane>,
    reader: Rc<Reader>,
    settled_owners: RefCell<SettledOwners>,
    shares: FairShare<HeldId>,
    /// One large batch is copied at a time.
    copying: Mutex,
    pub(super) checks: Counter,
}

impl Feature for HalfStore {
    fn lane(&self) -> &Lane {
        &self.lane
    }
}

impl LaneListener for HalfStore {
    fn term_changed(&self) {
        self.settled_owners.take();
    }
}

impl HalfStore {
    /// Makes the feature for a lane that has opened.
    pub fn attach(lane: &Rc<Lane>, reader: Rc<Reader>) -> Rc<Self> {
        let store = Rc::new(Self {
            lane: lane.clone(),
            reader,
            settled_owners: RefCell::default(),
            shares: FairShare::new("undecided half messages"),
            copying: Mutex::default(),
            checks: Counter::default(),
        });
        lane.listen(&store);
        store
    }

    pub(super) fn describe(&self, id: HeldId) -> Option<ListedHalf> {
        let proposed = self.lane.proposed_state();
        let half = proposed.held().halves.get(id)?.clone();
        Some(ListedHalf {
            topic: proposed.partitions().get(id.0).ok()?.topic,
            id,
            is_parked: half.is_parked(self.lane.clock.stamp_ms()),
            half,
        })
    }

    /// Fails if `id` names a half message, undecided or settled, that is closed to `access`.
    fn check_owner(&self, id: HeldId, access: &HalfAccess) -> Result<(), Error> {
        let (proposed, settled) = (self.lane.proposed_state(), self.settled_owners.borrow());
        let owner = match proposed.held().halves.get(id) {
            Some(half) => owner_of(&half.group),
            None => settled.get(id),
        };
        match access.allows(owner) {
            true => Ok(()),
            false => Err(HeldError::HalfNotFound.into()),
        }
    }

    /// Called just before a decision is proposed, which drops the half message with its owner.
    fn remember_owner(&self, id: HeldId) {
        let proposed = self.lane.proposed_state();
        let half = proposed
            .held()
            .halves
            .get(id)
            .expect("only an undecided half message is settled");
        self.settled_owners
            .borrow_mut()
            .note(id, owner_of(&half.group));
    }

    /// `batch` is a copy of the one in `new`.
    pub(super) fn prepare(
        &self,
        partition: PartitionId,
        new: &NewHalf,
        batch: Vec<u8>,
    ) -> Result<(), Error> {
        self.lane.check_writable()?;
        self.lane.check_in_sync(new.copies_min.into())?;
        self.lane.proposed_state().partitions().get(partition)?;
        Batch::parse_exact(&new.batch).map_err(Error::damaged)?;
        let (id, prepared_ms) = ((partition, new.id), self.lane.host.wall_ms());
        let Some(number) = self.lane.proposed_state().held().halves.check_prepare(id)? else {
            return self.check_owner(id, &HalfAccess::of_group(&new.group));
        };
        let half = Half {
            number,
            group: new.group.clone(),
            prepared_ms,
            next_check_ms: self.lane.clock.stamp_ms() + i64::from(new.first_check_ms),
            check_interval_ms: new.check_interval_ms,
            checks: 0,
        };
        self.lane.check_room(Kind::HalfMessages, half.bytes())?;
        self.admit(id, &half)?;
        self.lane
            .propose(Change::Held(HeldChange::Prepare { id, half }), batch);
        Ok(())
    }

    /// Refuses a half message that would leave other users too little room for theirs.
    fn admit(&self, id: HeldId, half: &Half) -> Result<(), Error> {
        let (lane, proposed) = (&self.lane, self.lane.proposed_state());
        let halves = &proposed.held().halves;
        let table = Room::of(halves.count(), HALVES_MAX);
        let addition = Addition {
            key: id,
            units: 1,
            room: lane.tighter_room(table, Kind::HalfMessages, half.bytes()),
        };
        let is_there = |id: &HeldId| halves.get(*id).is_some();
        (self
            .shares
            .admit(&lane.context, owner_of(&half.group), addition, is_there))
        .inspect_err(|error| lane.context.limits.note_error(error))
    }

    /// A copy of `batch` to propose, once the lane has room.
    pub(super) async fn copy_with_room(&self, batch: &[u8]) -> Result<Vec<u8>, Error> {
        let (lane, mut copy) = (&self.lane, Vec::new());
        let _turn = match batch.len() > STEP_BYTES {
            true => Some(self.copying.lock().await),
            false => None,
        };
        if lane.replica.has_backpressure() {
            lane.caught_up().await?;
        }
        copy.reserve_exact(batch.len() + SPARE_BYTES);
        steps().extend(&mut copy, batch).await;
        Ok(copy)
    }

    /// The batch of a half message, unless it has been settled or a repair has lost it.
    async fn read_batch(&self, id: HeldId) -> Result<Option<Bytes>, Error> {
        let number = || Some(self.lane.state().held().halves.get(id)?.number);
        if number().is_none() {
            self.lane.caught_up().await?;
        }
        let Some(key) = number().map(held_index::of_half) else {
            return Ok(None);
        };
        let _turn = self.reader.disk_turn().await;
        let scanned = self.lane.log().scan(key..=key, key, 0).await;
        let entry = scanned.map_err(Error::damaged)?.entries.pop();
        entry.map(|(_, data)| body_of(&data)).transpose()
    }

    pub(super) async fn settle(
        &self,
        id: HeldId,
        commits: bool,
        copies: usize,
        access: &HalfAccess,
    ) -> Result<HalfDecision, Error> {
        let earlier_decision = || {
            self.lane.check_running()?;
            self.lane.check_in_sync(copies)?;
            self.lane.proposed_state().partitions().get(id.0)?;
            self.check_owner(id, access)?;
            self.lane
                .proposed_state()
                .held()
                .halves
                .check_settle(id, commits)
        };
        if let Some(decision) = earlier_decision()? {
            return Ok(decision);
        }
        if !commits {
            self.remember_owner(id);
            self.lane
                .propose(Change::Held(HeldChange::RollBack(id)), Vec::new());
            return Ok(HalfDecision::RolledBack);
        }
        let batch = match self.read_batch(id).await? {
            Some(stored) => Some(self.copy_with_room(&stored).await?),
            None => None,
        };
        if let Some(decision) = earlier_decision()? {
            return Ok(decision);
        }
        self.lane.check_writable()?;
        let batch = batch.ok_or_else(|| Error::damaged("the half message's record is lost"))?;
        let count = Batch::parse(&batch).map_err(Error::damaged)?.count();
        self.remember_owner(id);
        let offset = release(&self.lane, id.0, batch, count, HeldStep::Commits(id.1))?;
        Ok(HalfDecision::Committed { offset })
    }

    pub(super) async fn take_checks(&self, group: &Arc<str>) -> Result<Vec<DueCheck>, Error> {
        let now_ms = self.lane.clock.stamp_ms();
        let next = Vec::from_iter(
            self.lane
                .proposed_state()
                .held()
                .halves
                .upcoming_checks(group)
                .take(CHECKS_AT_ONCE),
        );
        let (mut read, mut bytes) = (Vec::new(), 0);
        for (_, id) in next.into_iter().filter(|(at_ms, _)| *at_ms <= now_ms) {
            if bytes >= CHECK_BYTES {
                break;
            }
            // One that cannot be read uses up its checks, and is parked for an operator.
            let batch = match self.read_batch(id).await {
                Err(Error::StorageDamaged { .. }) => None,
                other => other?,
            };
            bytes += batch.as_ref().map_or(0, Bytes::len);
            read.push((id, batch));
        }
        self.lane.check_running()?;
        // Another producer may have taken some during the reads, or decided them.
        read.retain(|(id, _)| {
            let proposed = self.lane.proposed_state();
            let half = proposed.held().halves.get(*id);
            half.is_some_and(|half| half.is_due(now_ms))
        });
        if !read.is_empty() {
            self.checks.add(read.len() as u64);
            let ids = read.iter().map(|(id, _)| *id).collect();
            let wall_ms = self.lane.clock.stamp_ms();
            self.lane
                .propose(Change::Held(HeldChange::Check { ids, wall_ms }), Vec::new());
        }
        // A copy, so that a waiting reply does not keep the log's buffer alive.
        let check = |(id, batch): (HeldId, Option<Bytes>)| {
            Some((self.describe(id)?, Bytes::copy_from_slice(&batch?)))
        };
        Ok(read.into_iter().filter_map(check).collect())
    }

    /// Searches the half messages that are open to `access`, from id `first` on. Returns where to go on.
    pub async fn search(
        &self,
        search: &mut KeySearch,
        first: u64,
        access: &HalfAccess,
    ) -> Result<FindPosition, Error> {
        let halves = self.lane.state().held().halves.clone();
        let (partition, now_ms) = (search.partition, self.lane.clock.stamp_ms());
        let own = halves
            .starting_at((partition, first))
            .take_while(|(id, _)| id.0 == partition);
        for ((_, id), half) in own {
            pace().await;
            if !access.allows(owner_of(&half.group)) {
                continue;
            }
            if search.budget.is_spent() {
                return Ok(FindPosition::Half(id));
            }
            search.budget.spend(ENTRY_EFFORT_BYTES);
            let Some(batch) = self.read_batch((partition, id)).await? else {
                continue;
            };
            let batch = Batch::parse(&batch).map_err(Error::damaged)?;
            let plain = self
                .lane
                .context
                .inflater
                .inflate_batch(&batch, STORED_BYTES_MAX)
                .await
                .map_err(Error::damaged)?;
            search.budget.spend(plain.len());
            if let Some(record) = batch
                .records_in(&plain)
                .flatten()
                .find(|it| search.query.matches(it))
            {
                let (topic, partition) = (search.topic.clone(), search.cursor.partition);
                let state = if half.is_parked(now_ms) {
                    "parked"
                } else {
                    "half"
                };
                let pending = HeldMatch {
                    state: state.into(),
                    due_ms: None,
                    handle: HalfHandle {
                        topic,
                        partition,
                        id,
                    }
                    .to_string(),
                };
                search.add(&record, Some(pending)).await;
            }
        }
        Ok(FindPosition::Timer(0, 0))
    }
}
