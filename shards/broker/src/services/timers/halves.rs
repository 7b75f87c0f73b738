//! Half messages: preparing, settling, checking and listing them.
//!
//! Producers fetch their checks, from every lane, and a check is counted as it is handed out. So
//! none is counted while no producer asks.

use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_lite::future::or;
use millrace_model::batch::Batch;
use millrace_replication::cluster::Op;
use millrace_replication::replica::damaged;
use millrace_replication::{Responder, held_index};
use millrace_runtime::join_all;
use millrace_state::entry::Change;
use millrace_state::held::{Decision, Half, HeldChange, HeldId, Step};
use millrace_state::{Error, PartitionId, Placement, TopicId};
use serde::{Deserialize, Serialize};

use super::{Timers, body_of};
use crate::lane::{Feature, answer_confirmed, answer_copied};
use crate::routing::{LaneCall, Router};

/// From one lane for one poll.
const CHECKS_AT_ONCE: usize = 32;
const CHECK_BYTES: usize = 256 << 10;
/// How soon a waiting poll notices a half message that is newer than its last look.
const POLL_PAUSE: Duration = Duration::from_millis(500);
const PAGE_MAX: usize = 1000;

/// A half message to store.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct NewHalf {
    /// Chosen by its producer, so that a repeat is known.
    pub id: u64,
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
pub struct Listed {
    pub topic: TopicId,
    pub id: HeldId,
    pub half: Half,
    pub is_parked: bool,
}

/// A half message for a producer to decide, with its batch.
pub type Checked = (Listed, Vec<u8>);

#[derive(Clone, Serialize, Deserialize)]
pub struct PrepareHalf(PartitionId, Arc<NewHalf>);

impl LaneCall for PrepareHalf {
    type Feature = Timers;
    const OP: Op = Op(23);
    type Reply = ();

    fn serve(self, feature: &Rc<Timers>, responder: Responder<()>) {
        let copies = self.1.copies_min.into();
        answer_copied(feature, copies, responder, async move |own| {
            while own.lane().replica.is_busy() && own.lane().replica.has_unapplied() {
                own.lane().caught_up().await?;
            }
            own.prepare_half(self.0, &self.1)
        });
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub struct SettleHalf {
    id: HeldId,
    commits: bool,
    copies_min: u16,
}

impl LaneCall for SettleHalf {
    type Feature = Timers;
    const OP: Op = Op(24);
    type Reply = Decision;

    fn serve(self, feature: &Rc<Timers>, responder: Responder<Decision>) {
        // A rollback stores no record, so it needs only a majority.
        let copies = usize::from(if self.commits { self.copies_min } else { 1 });
        answer_copied(feature, copies, responder, async move |own| {
            own.settle_half(self.id, self.commits, copies).await
        });
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub struct TakeChecks(Arc<str>);

impl LaneCall for TakeChecks {
    type Feature = Timers;
    const OP: Op = Op(25);
    /// The checks that were due. If none was, how many milliseconds the next is away.
    type Reply = (Vec<Checked>, Option<i64>);

    fn serve(self, feature: &Rc<Timers>, responder: Responder<Self::Reply>) {
        let lane = feature.lane();
        let next = lane.proposed_state().held().halves.turns(&self.0).next();
        match next.map(|(at_ms, _)| at_ms - lane.clock.stamp_ms()) {
            Some(..=0) => answer_confirmed(feature, responder, async move |own| {
                Ok((own.take_checks(&self.0).await?, None))
            }),
            away_ms => responder.send(Ok((Vec::new(), away_ms))),
        }
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub struct ListHalves {
    first: HeldId,
    group: Option<Arc<str>>,
    only_parked: bool,
}

impl LaneCall for ListHalves {
    type Feature = Timers;
    const OP: Op = Op(26);
    type Reply = Vec<Listed>;

    fn serve(self, feature: &Rc<Timers>, responder: Responder<Vec<Listed>>) {
        answer_confirmed(feature, responder, async move |own| {
            let (proposed, now_ms) = (own.lane().proposed_state(), own.lane().clock.stamp_ms());
            let wanted = proposed
                .held()
                .halves
                .starting_at(self.first)
                .filter(|(_, half)| {
                    self.group.as_ref().is_none_or(|group| *group == half.group)
                        && (!self.only_parked || half.is_parked(now_ms))
                });
            let listed = wanted.filter_map(|(id, _)| own.listed(id));
            Ok(listed.take(PAGE_MAX + 1).collect())
        });
    }
}

impl Router {
    /// Stores a half message. A repeat of its id changes nothing.
    pub async fn prepare_half(
        self: &Rc<Self>,
        place: Placement,
        new: NewHalf,
    ) -> Result<(), Error> {
        self.ask(place.lane, PrepareHalf(place.id, Arc::new(new)))
            .await
    }

    /// Commits a half message or rolls it back. A repeat gets the same answer, and the opposite fails.
    pub async fn settle_half(
        self: &Rc<Self>,
        place: Placement,
        id: u64,
        commits: bool,
        copies_min: u16,
    ) -> Result<Decision, Error> {
        let id = (place.id, id);
        let call = SettleHalf {
            id,
            commits,
            copies_min,
        };
        self.ask(place.lane, call).await
    }

    /// A group's due checks. It waits for some until `deadline`, or until `interrupted` resolves.
    pub async fn take_checks(
        self: &Rc<Self>,
        group: Arc<str>,
        deadline: Duration,
        interrupted: impl Future<Output = ()>,
    ) -> Result<Vec<Checked>, Error> {
        let mut interrupted = std::pin::pin!(interrupted);
        loop {
            let lanes = Vec::from_iter(self.catalog().lanes());
            let asked = lanes
                .iter()
                .map(|lane| self.ask(*lane, TakeChecks(group.clone())));
            let (mut checks, mut pause, mut failure) = (Vec::new(), POLL_PAUSE, None);
            for answer in join_all(asked).await {
                match answer {
                    Ok((due, away_ms)) => {
                        checks.extend(due);
                        let away =
                            away_ms.map(|away_ms| Duration::from_millis(away_ms.unsigned_abs()));
                        pause = pause.min(away.unwrap_or(pause));
                    }
                    Err(error) => failure = Some(error),
                }
            }
            let left = deadline.saturating_sub(self.host.now());
            match failure {
                Some(error) if checks.is_empty() => return Err(error),
                _ if !checks.is_empty() || left.is_zero() => return Ok(checks),
                _ => {}
            }
            let stopped = async {
                interrupted.as_mut().await;
                true
            };
            let rested = async {
                self.host.sleep(pause.min(left)).await;
                false
            };
            if or(stopped, rested).await {
                return Ok(checks);
            }
        }
    }

    /// A page of the undecided half messages from `first` on, and where the next page starts.
    pub async fn list_halves(
        self: &Rc<Self>,
        first: HeldId,
        group: Option<Arc<str>>,
        only_parked: bool,
    ) -> Result<(Vec<Listed>, Option<HeldId>), Error> {
        let call = ListHalves {
            first,
            group,
            only_parked,
        };
        let mut page = Vec::new();
        for lane in Vec::from_iter(self.catalog().lanes()) {
            page.extend(self.ask(lane, call.clone()).await?);
            page.sort_unstable_by_key(|listed: &Listed| listed.id);
            page.truncate(PAGE_MAX + 1);
        }
        let next = page.get(PAGE_MAX).map(|listed| listed.id);
        page.truncate(PAGE_MAX);
        Ok((page, next))
    }
}

impl Timers {
    fn listed(&self, id: HeldId) -> Option<Listed> {
        let proposed = self.lane.proposed_state();
        let half = proposed.held().halves.get(id)?.clone();
        Some(Listed {
            topic: proposed.partitions().get(id.0).ok()?.topic,
            id,
            is_parked: half.is_parked(self.lane.clock.stamp_ms()),
            half,
        })
    }

    fn prepare_half(&self, partition: PartitionId, new: &NewHalf) -> Result<(), Error> {
        self.lane.check_writable()?;
        self.lane.check_in_sync(new.copies_min.into())?;
        self.lane.proposed_state().partitions().get(partition)?;
        Batch::parse_exact(&new.batch).map_err(damaged)?;
        let (id, prepared_ms) = ((partition, new.id), self.lane.host.wall_ms());
        let Some(number) = self.lane.proposed_state().held().halves.check_prepare(id)? else {
            return Ok(());
        };
        let half = Half {
            number,
            group: new.group.clone(),
            prepared_ms,
            next_check_ms: self.lane.clock.stamp_ms() + i64::from(new.first_check_ms),
            check_interval_ms: new.check_interval_ms,
            checks: 0,
        };
        self.lane.propose(
            Change::Held(HeldChange::Prepare { id, half }),
            new.batch.clone(),
        );
        Ok(())
    }

    /// The batch of a half message, unless it has been settled or a repair has lost it.
    pub async fn half_body(&self, id: HeldId) -> Result<Option<Bytes>, Error> {
        let number = || {
            self.lane
                .state()
                .held()
                .halves
                .get(id)
                .map(|half| half.number)
        };
        if number().is_none() {
            self.lane.caught_up().await?;
        }
        let Some(key) = number().map(held_index::of_half) else {
            return Ok(None);
        };
        let _turn = self.reader.disk_turn().await;
        let mut scanned = self
            .lane
            .log()
            .scan(key..=key, key, 0)
            .await
            .map_err(damaged)?;
        scanned
            .entries
            .pop()
            .map(|(_, data)| body_of(&data))
            .transpose()
    }

    async fn settle_half(
        &self,
        id: HeldId,
        commits: bool,
        copies: usize,
    ) -> Result<Decision, Error> {
        let made = || {
            self.lane.check_running()?;
            self.lane.check_in_sync(copies)?;
            self.lane.proposed_state().partitions().get(id.0)?;
            self.lane
                .proposed_state()
                .held()
                .halves
                .check_settle(id, commits)
        };
        if let Some(decision) = made()? {
            return Ok(decision);
        }
        if !commits {
            self.lane
                .propose(Change::Held(HeldChange::RollBack(id)), Vec::new());
            return Ok(Decision::RolledBack);
        }
        let body = self.half_body(id).await?;
        if let Some(decision) = made()? {
            return Ok(decision);
        }
        self.lane.check_writable()?;
        let body = body.ok_or_else(|| damaged("the half message's record is lost"))?;
        let count = Batch::parse(&body).map_err(damaged)?.count();
        let offset = self.release(id.0, (body.into(), count), Step::Commits(id.1))?;
        Ok(Decision::Committed { offset })
    }

    async fn take_checks(&self, group: &Arc<str>) -> Result<Vec<Checked>, Error> {
        let now_ms = self.lane.clock.stamp_ms();
        let turns = Vec::from_iter(
            self.lane
                .proposed_state()
                .held()
                .halves
                .turns(group)
                .take(CHECKS_AT_ONCE),
        );
        let (mut read, mut bytes) = (Vec::new(), 0);
        for (_, id) in turns.into_iter().filter(|(at_ms, _)| *at_ms <= now_ms) {
            if bytes >= CHECK_BYTES {
                break;
            }
            // One that cannot be read uses up its checks, and is parked for an operator.
            let body = match self.half_body(id).await {
                Err(Error::StorageDamaged { .. }) => None,
                other => other?,
            };
            bytes += body.as_ref().map_or(0, Bytes::len);
            read.push((id, body));
        }
        self.lane.check_running()?;
        // Another producer may have taken some during the reads, or decided them.
        let is_due = |half: &Half| half.is_due(now_ms);
        read.retain(|(id, _)| {
            self.lane
                .proposed_state()
                .held()
                .halves
                .get(*id)
                .is_some_and(is_due)
        });
        if !read.is_empty() {
            self.checks.add(read.len() as u64);
            let ids = read.iter().map(|(id, _)| *id).collect();
            let wall_ms = self.lane.clock.stamp_ms();
            self.lane
                .propose(Change::Held(HeldChange::Check { ids, wall_ms }), Vec::new());
        }
        let checked = |(id, body): (HeldId, Option<Bytes>)| Some((self.listed(id)?, body?.into()));
        Ok(read.into_iter().filter_map(checked).collect())
    }
}
