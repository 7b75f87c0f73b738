//! [`Replica`] as its lane or catalog uses it: opening, reading, proposing and closing.

use std::cell::{Cell, Ref, RefCell};
use std::rc::Rc;
use std::time::Duration;

use bytes::Bytes;
use millrace_io::{Backpressure, IoError, Log, LogOptions};
use millrace_runtime::{Counter, Signal};
use millrace_state::{Error, LaneId, Outcome, ReplicaId};
use raft::eraftpb;

use super::consensus::Consensus;
use super::error::ReplicaError;
use super::flushes::Flushes;
use super::machine::{AppliedState, Machine, Size, Successor};
use super::pause::Pause;
use super::replies::{PendingReplies, Stage};
use super::space::{self, GroupSpace};
use super::{convert, lease, storage};
use crate::node::{Context, ReplicaRecord};
use crate::responder::{Responder, Stamp};

/// What an entry costs the driver beyond its bytes. It bounds the entries that one step writes.
const PROPOSAL_COST_BYTES: usize = 512;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Role {
    Following,
    /// It leads, and has yet to apply the entries of earlier terms.
    Elected,
    Serving,
    /// It takes no proposals, so that `to` can catch up and take over.
    HandingOver {
        to: ReplicaId,
        deadline: Duration,
    },
}

/// A replicated state machine `M`. One task drives it, through [`Replica::drive`].
pub struct Replica<M> {
    pub id: ReplicaId,
    /// Terms in which it has served.
    pub terms_led: Counter,
    pub(super) group: LaneId,
    pub(super) context: Rc<Context>,
    pub(super) log: Log,
    pub(super) state: Rc<AppliedState<M>>,
    pub(super) consensus: RefCell<Consensus>,
    pub(super) proposals: RefCell<Vec<eraftpb::Entry>>,
    pub(super) proposal_bytes: Cell<usize>,
    pub(super) replies: PendingReplies,
    pub(super) role: Cell<Role>,
    /// Copies from `consensus`, which is borrowed while the driver runs callbacks.
    pub(super) term: Cell<u64>,
    pub(super) proposed: Cell<u64>,
    pub(super) persisted: Cell<u64>,
    pub(super) flushes: RefCell<Flushes>,
    pub(super) applied: Cell<u64>,
    /// When its lease ends. `None` if it is the only voter.
    pub(super) expiry: Cell<Option<lease::Expiry>>,
    pub(super) is_throttled: Cell<bool>,
    pub(super) space: GroupSpace,
    /// Whether its log had met damage at the last tick, in a cluster that can rebuild it.
    pub(super) is_damaged: Cell<bool>,
    pub(super) has_lost_entries: Cell<bool>,
    /// The time of the last tick, which is exact enough for timeouts.
    pub(super) ticked: Cell<Duration>,
    pub(super) pause: Pause,
    /// Why it takes no writes, once it has failed or closed.
    stopped: RefCell<Option<Error>>,
    pub(super) work: Signal,
    /// Its supervisor's, raised when its report may have changed.
    pub(super) changed: Rc<Signal>,
}

impl<M: Machine> Replica<M> {
    /// Recovers the log that `record` names, or makes it. A tail that is cut is noted in the record.
    /// Nothing else is written until it is driven.
    pub(crate) async fn open(
        context: Rc<Context>,
        group: LaneId,
        record: &mut ReplicaRecord,
        options: LogOptions,
        exists: bool,
        changed: Rc<Signal>,
    ) -> Result<Rc<Self>, ReplicaError> {
        let state = Rc::new(AppliedState::<M>::new(context.inflater.clone()));
        let (host, disk) = (context.host.clone(), context.disk.clone());
        let dir = context.layout.log_dir(group, record.is_alternate);
        let memory_bytes = options.memory_bytes;
        let note = async |cut| {
            if context.options.cluster.is_none() {
                return Ok(());
            }
            record.torn_flush = Some(record.torn_flush.unwrap_or_default().with(cut));
            let written = record.write(&*context.disk, &context.layout, group).await;
            written.map_err(|cause| IoError {
                operation: "write",
                file: context.layout.record_path(group),
                cause: cause.into(),
            })
        };
        let (log, recovered) = match exists {
            true => {
                Log::open_reporting_torn_tail(host, disk, dir, options, state.clone(), note).await?
            }
            false => Log::create(host, disk, dir, options, state.clone()).await?,
        };
        let applied = recovered.applied_index;
        // A repair may have lost the entries that began this term.
        if applied > 0 {
            state
                .group
                .borrow_mut()
                .note(applied, recovered.applied_term);
        }
        let recent = storage::RecentEntries::new(state.group.clone(), applied, log.first_index());
        let consensus = Consensus::new(&context, group, record, recent, recovered, memory_bytes)?;
        Ok(Rc::new(Self {
            id: ReplicaId(consensus.node.raft.id),
            terms_led: Counter::default(),
            group,
            log,
            state,
            proposals: RefCell::default(),
            proposal_bytes: Cell::new(0),
            replies: PendingReplies::default(),
            role: Cell::new(Role::Following),
            term: Cell::new(consensus.node.raft.term),
            proposed: Cell::new(applied),
            persisted: Cell::new(applied),
            flushes: RefCell::default(),
            applied: Cell::new(applied),
            expiry: Cell::new(None),
            is_throttled: Cell::new(false),
            space: GroupSpace::default(),
            is_damaged: Cell::new(false),
            has_lost_entries: Cell::new(record.has_lost_entries),
            ticked: Cell::new(context.host.now()),
            pause: Pause::default(),
            stopped: RefCell::default(),
            work: Signal::default(),
            consensus: RefCell::new(consensus),
            changed,
            context,
        }))
    }

    pub(crate) fn group(&self) -> LaneId {
        self.group
    }

    pub fn log(&self) -> &Log {
        &self.log
    }

    /// The state after every applied entry.
    pub fn state(&self) -> Ref<'_, M> {
        self.state.machine.borrow()
    }

    /// Changes how the applied state is kept, and not what it says.
    pub fn rearrange_state<T>(&self, change: impl FnOnce(&mut M) -> T) -> T {
        change(&mut self.state.machine.borrow_mut())
    }

    pub fn term(&self) -> u64 {
        self.term.get()
    }

    pub fn applied(&self) -> u64 {
        self.applied.get()
    }

    /// The index of the last entry that this leader has proposed.
    pub fn proposed_index(&self) -> u64 {
        self.proposed.get()
    }

    pub fn has_unapplied(&self) -> bool {
        self.applied() < self.proposed.get()
    }

    /// Whether Raft counts it the leader, though it may not serve at this moment.
    pub fn is_leader(&self) -> bool {
        self.role.get() != Role::Following
    }

    /// Whether it leads, and has served in this term.
    pub fn has_served(&self) -> bool {
        matches!(self.role.get(), Role::Serving | Role::HandingOver { .. })
    }

    /// Whether its applied state may be read as the group's.
    pub fn check_leading(&self) -> Result<(), Error> {
        self.check_until(|expiry| expiry.reads)
    }

    fn check_until(&self, until: impl FnOnce(lease::Expiry) -> Duration) -> Result<(), Error> {
        let holds = |expiry| self.context.host.now() < until(expiry);
        match self.has_served() && self.expiry.get().is_none_or(holds) {
            true => Ok(()),
            false => Err(Error::not_leader(self.group)),
        }
    }

    /// Whether entries can be proposed.
    pub fn check_running(&self) -> Result<(), Error> {
        self.check_until(|expiry| expiry.proposals)?;
        match (&*self.stopped.borrow(), self.role.get()) {
            (Some(error), _) => Err(error.clone()),
            (None, Role::Serving) => Ok(()),
            (None, _) => Err(Error::not_leader(self.group)),
        }
    }

    pub fn is_stopped(&self) -> bool {
        self.stopped.borrow().is_some()
    }

    /// Why its log takes no more writes, if it has failed.
    pub fn failure(&self) -> Option<Error> {
        let stopped = self.stopped.borrow().clone();
        stopped.filter(|error| matches!(error, Error::StorageFailed { .. }))
    }

    pub fn is_damaged(&self) -> bool {
        self.is_damaged.get()
            || self.has_lost_entries()
            || self.consensus.borrow().guard.has_lost_term()
    }

    /// Asks to be taken out of its group and rebuilt.
    pub(crate) fn mark_for_rebuild(&self) {
        self.is_damaged.set(true);
    }

    /// Whether it lacks entries that it once acknowledged. Its vote could then lose them for all.
    pub(crate) fn has_lost_entries(&self) -> bool {
        self.has_lost_entries.get()
    }

    /// Whether this node has no space for the lane's records.
    pub(crate) fn is_out_of_space(&self) -> bool {
        space::is_full(&self.log)
    }

    /// Whether records are refused for lack of space, here or on too many other voters.
    pub fn is_full(&self) -> bool {
        self.space.refuses_records(&self.log)
    }

    /// Whether it is a follower that is falling behind for lack of space.
    pub(crate) fn refuses_entries(&self) -> bool {
        self.space.refuses_entries(&self.log) && !self.is_leader()
    }

    /// How much of the log its applied state keeps alive.
    pub(crate) fn size(&self) -> Size {
        self.state().size()
    }

    /// Whether records should wait: for this disk, for a majority, or for a follower that is close.
    pub fn has_backpressure(&self) -> bool {
        self.is_window_full() || self.space.delays_records(&self.log)
    }

    /// Whether records that add no rows to the key index need not wait.
    pub fn has_room_without_rows(&self) -> bool {
        !self.is_window_full() && self.log.backpressure_without_rows() == Backpressure::Open
    }

    fn is_window_full(&self) -> bool {
        self.proposal_bytes.get() >= self.context.options.flush_bytes_max || self.is_throttled.get()
    }

    /// Queues an entry at the next index, after [`Replica::check_running`] has passed. The driver
    /// runs behind the connections that had input ready, so one flush takes all that they brought.
    pub fn propose(&self, data: Bytes) {
        self.propose_entry(millrace_io::Entry {
            index: 0,
            term: 0,
            kind: 0,
            data,
        });
    }

    pub(super) fn propose_entry(&self, entry: millrace_io::Entry) {
        assert!(
            self.role.get() == Role::Serving,
            "only a serving leader proposes"
        );
        self.proposal_bytes
            .set(self.proposal_bytes.get() + entry.data.len() + PROPOSAL_COST_BYTES);
        self.proposed.set(self.proposed.get() + 1);
        self.proposals.borrow_mut().push(convert::to_raft(entry));
        self.work.raise();
    }

    /// Offers the state that the entry just proposed leads to. The applied state becomes a clone
    /// of it when it gets there, so that the two share their memory. Says whether it was taken.
    pub fn share_state(&self, proposed: &M) -> bool {
        let (index, term) = (self.proposed.get(), self.term());
        let mut successor = self.state.successor.borrow_mut();
        let is_free = successor.as_ref().is_none_or(|it| it.term != term);
        if is_free {
            *successor = Some(Successor {
                index,
                term,
                machine: proposed.clone(),
            });
        }
        is_free
    }

    /// The applied state that [`Replica::share_state`] has replaced, for the caller to drop.
    pub fn take_replaced_state(&self) -> Option<M> {
        self.state.replaced.take()
    }

    /// Sends `result` once all that was proposed so far has reached `stage`. Among several voters
    /// that includes an entry from after this call, which proves that this one still led.
    pub fn reply_when<T: Send + 'static>(
        &self,
        stage: Stage,
        responder: Responder<T>,
        result: Result<T, Error>,
    ) {
        self.reply_stamped_when(stage, responder, result, |_, _| {});
    }

    /// As [`Replica::reply_when`]. If the result has to wait, `stamp` notes in it for what.
    pub fn reply_stamped_when<T: Send + 'static>(
        &self,
        stage: Stage,
        responder: Responder<T>,
        result: Result<T, Error>,
        stamp: Stamp<T>,
    ) {
        let is_alone = self.expiry.get().is_none();
        let reached = match stage {
            Stage::Persisted => self.persisted.get(),
            Stage::Applied | Stage::Copied(..=1) => self.applied.get(),
            Stage::Copied(_) => 0,
        };
        if is_alone && self.has_served() && self.proposed.get() <= reached {
            return responder.send(result);
        }
        if self.proposals.borrow().is_empty() {
            if let Err(error) = self.check_running() {
                return responder.send(Err(error));
            }
            if !is_alone {
                self.propose(Bytes::new());
            }
        }
        let result = responder.withhold(result, stamp);
        self.replies
            .push(stage, self.proposed.get(), self.ticked.get(), result);
    }

    /// Makes every accepted write durable, then closes the log with a checkpoint.
    pub async fn close(&self) -> Result<(), Error> {
        while self.check_running().is_ok() && self.has_unapplied() {
            self.context.host.sleep(Duration::from_millis(1)).await;
        }
        if let Some(failure) = self.failure() {
            return Err(failure);
        }
        self.stop(|outcome| Error::ShuttingDown { outcome });
        self.log.close().await.map_err(Error::failed)
    }

    /// Stops at once, as a crash would, so that the log's files can be replaced.
    pub(crate) async fn abandon(&self) {
        let lane = self.group;
        self.role.set(Role::Following);
        self.stop(|outcome| Error::NotLeader { lane, outcome });
        self.log.abandon().await;
    }

    pub(super) fn stop(&self, error: impl Fn(Outcome) -> Error) {
        self.stopped.replace(Some(error(Outcome::NotAccepted)));
        // The only voter goes on serving reads. Any other steps down.
        if self.expiry.get().is_some() {
            self.role.set(Role::Following);
        }
        self.proposals.take();
        self.replies.fail(Duration::MAX, &error(Outcome::Unknown));
        self.work.raise();
        self.changed.raise();
    }
}
