//! One member of one Raft group, over one commit log: the only write path, for lanes and the
//! catalog alike. raft-rs is used in this module and nowhere else.
//!
//! - An entry is applied once it is committed and on this node's disk.
//! - A replica starts fenced. It serves only while it leads, has applied an entry of its own term,
//!   and has lately heard from a majority. It serves reads only while no other can be elected.
//! - A reply is held until its entry gets as far as it asks. If leadership goes first, its outcome
//!   is unknown.

mod compactable;
mod convert;
mod doubt;
mod driver;
mod elections;
mod followers;
mod group;
mod lease;
mod machine;
mod pause;
mod room;
mod storage;
mod timing;

use std::cell::{Cell, Ref, RefCell};
use std::collections::VecDeque;
use std::path::PathBuf;
use std::rc::Rc;
use std::time::Duration;

use bytes::Bytes;
use millrace_io::{ImportError, IoError, Log, LogOptions, OpenError, Place};
use millrace_runtime::{Counter, Signal};
use millrace_state::{Error, LaneId, Outcome, ReplicaId};
use raft::eraftpb;

use crate::cluster::{Context, Record};
use crate::responder::Responder;
use driver::Driver;

pub use convert::from_peer;
pub use doubt::Doubt;
pub use elections::TICK;
pub use group::Membership;
pub use machine::MEMBERSHIP_KIND;
pub use machine::{Machine, Owned, Size};

/// Why a replica cannot open, or takes no more writes.
#[derive(Debug, thiserror::Error)]
pub enum ReplicaError {
    #[error(transparent)]
    Open(#[from] OpenError),
    #[error(transparent)]
    Write(#[from] millrace_io::Failure),
    #[error(transparent)]
    Import(#[from] ImportError),
    #[error(transparent)]
    Record(#[from] std::io::Error),
    #[error("the store is damaged: {0:?} is missing")]
    Missing(PathBuf),
    #[error("entry {index} cannot be applied: {reason}")]
    Entry { index: u64, reason: String },
    #[error("the Raft log is inconsistent: {0}")]
    Raft(#[from] raft::Error),
    #[error("its leader did not send a copy: {0}")]
    Copy(#[from] Error),
}

impl ReplicaError {
    /// Whether the files are sound and this release is too old for them, so they must be left alone.
    pub fn is_from_newer_release(&self) -> bool {
        match self {
            Self::Open(error) => !matches!(error, OpenError::Damaged(_) | OpenError::Io(_)),
            Self::Record(error) => error.kind() == std::io::ErrorKind::Unsupported,
            _ => false,
        }
    }

    /// Whether the host failed, and the files may be sound.
    pub fn may_pass(&self) -> bool {
        match self {
            Self::Open(error) => matches!(error, OpenError::Io(_)),
            Self::Record(error) => error.kind() != std::io::ErrorKind::InvalidData,
            _ => false,
        }
    }

    pub fn is_copy_too_large(&self) -> bool {
        matches!(self, Self::Import(ImportError::Io(error)) if error.is_full())
    }
}

/// What a replica tells the one that it works for. No borrow of the replica is held in `led` or
/// `progressed`.
pub trait Observer {
    /// A record batch was applied.
    fn placed(&self, _place: &Place) {}
    /// It has begun to serve a term, or has stopped.
    fn led(&self, is_leading: bool);
    /// Entries were applied, or there may be room for more.
    fn progressed(&self);
}

/// How far an entry must get before a reply that rests on it is sent.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stage {
    Persisted,
    Applied,
    /// Applied, and on this many disks even if that is more than a majority.
    Copied(usize),
}

struct Held {
    index: u64,
    copies: usize,
    since: Duration,
    release: Box<dyn FnOnce(Result<(), Error>)>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Role {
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
    group: LaneId,
    context: Rc<Context>,
    log: Log,
    state: Rc<Owned<M>>,
    driver: RefCell<Driver>,
    proposals: RefCell<Vec<eraftpb::Entry>>,
    proposal_bytes: Cell<usize>,
    /// One queue for each [`Stage`]. They hold only requests that admission has counted.
    held: [RefCell<VecDeque<Held>>; 3],
    role: Cell<Role>,
    /// Copies of what the driver knows, for callers that it is calling.
    term: Cell<u64>,
    proposed: Cell<u64>,
    persisted: Cell<u64>,
    flushes: RefCell<timing::Flushes>,
    applied: Cell<u64>,
    /// Until when a majority's last word lets it serve. `None` if it is the only voter.
    expiry: Cell<Option<lease::Expiry>>,
    is_throttled: Cell<bool>,
    room: room::GroupRoom,
    /// Whether its log had met damage at the last tick, in a cluster that can rebuild it.
    is_damaged: Cell<bool>,
    has_lost_entries: Cell<bool>,
    /// The time of the last tick, which is exact enough for timeouts.
    ticked: Cell<Duration>,
    /// The ticket of the backup for which it stands still.
    paused_for: Cell<Option<u64>>,
    /// Why it takes no writes, once it has failed or closed.
    stopped: RefCell<Option<Error>>,
    work: Signal,
    /// Its berth's, raised when its report may have changed.
    changed: Rc<Signal>,
}

impl<M: Machine> Replica<M> {
    /// Recovers the log that `record` names, or makes it. A tail that is cut is noted in the record.
    /// Nothing else is written until it is driven.
    pub async fn open(
        context: Rc<Context>,
        group: LaneId,
        record: &mut Record,
        (options, exists): (LogOptions, bool),
        changed: Rc<Signal>,
    ) -> Result<Rc<Self>, ReplicaError> {
        let state = Rc::new(Owned::<M>::default());
        let (host, disk) = (context.host.clone(), context.disk.clone());
        let dir = context.layout.log_dir(group, record.is_alternate);
        let memory_bytes = options.memory_bytes;
        let note = async |cut| {
            if context.options.cluster.is_none() {
                return Ok(());
            }
            record.doubt = Some(record.doubt.unwrap_or_default().with(cut));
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
        // A repair may have lost the entries that would have said so.
        if applied > 0 {
            state
                .group
                .borrow_mut()
                .note(applied, recovered.applied_term);
        }
        let suffix = storage::Suffix::new(state.group.clone(), applied, log.first_index());
        let driver = Driver::new(&context, group, record, suffix, recovered, memory_bytes)?;
        Ok(Rc::new(Self {
            id: ReplicaId(driver.node.raft.id),
            terms_led: Counter::default(),
            group,
            log,
            state,
            proposals: RefCell::default(),
            proposal_bytes: Cell::new(0),
            held: Default::default(),
            role: Cell::new(Role::Following),
            term: Cell::new(driver.node.raft.term),
            proposed: Cell::new(applied),
            persisted: Cell::new(applied),
            flushes: RefCell::default(),
            applied: Cell::new(applied),
            expiry: Cell::new(None),
            is_throttled: Cell::new(false),
            room: room::GroupRoom::default(),
            is_damaged: Cell::new(false),
            has_lost_entries: Cell::new(record.has_lost_entries),
            ticked: Cell::new(context.host.now()),
            paused_for: Cell::new(None),
            stopped: RefCell::default(),
            work: Signal::default(),
            driver: RefCell::new(driver),
            changed,
            context,
        }))
    }

    pub fn log(&self) -> &Log {
        &self.log
    }

    /// The state after every applied entry.
    pub fn state(&self) -> Ref<'_, M> {
        self.state.machine.borrow()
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

    /// When the flush that made `index` durable was with the disk, if it is a recent one.
    pub fn flush_span(&self, index: u64) -> Option<std::ops::Range<Duration>> {
        self.flushes.borrow().span_of(index)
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
        self.is_damaged.get() || self.has_lost_entries() || self.driver.borrow().has_lost_term()
    }

    /// Asks to be taken out of its group and rebuilt.
    pub fn give_up(&self) {
        self.is_damaged.set(true);
    }

    /// Whether it lacks entries that it once acknowledged. Its vote could then lose them for all.
    pub fn has_lost_entries(&self) -> bool {
        self.has_lost_entries.get()
    }

    /// Whether records should wait: for this disk, for a majority, or for a follower that is close.
    pub fn is_busy(&self) -> bool {
        self.proposal_bytes.get() >= self.context.options.flush_bytes_max
            || self.is_throttled.get()
            || self.waits_for_room()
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

    fn propose_entry(&self, entry: millrace_io::Entry) {
        assert!(
            self.role.get() == Role::Serving,
            "only a serving leader proposes"
        );
        self.proposal_bytes
            .set(self.proposal_bytes.get() + entry.data.len());
        self.proposed.set(self.proposed.get() + 1);
        self.proposals.borrow_mut().push(convert::to_raft(entry));
        self.work.raise();
    }

    /// Sends `result` once all that was proposed so far has reached `stage`. Among several voters
    /// that includes an entry from after this call, which proves that this one still led.
    pub fn reply_when<T: Send + 'static>(
        &self,
        stage: Stage,
        responder: Responder<T>,
        result: Result<T, Error>,
    ) {
        let is_alone = self.expiry.get().is_none();
        let (queue, reached, copies) = match stage {
            Stage::Persisted => (0, self.persisted.get(), 0),
            Stage::Applied | Stage::Copied(..=1) => (1, self.applied.get(), 0),
            Stage::Copied(copies) => (2, 0, copies),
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
        self.held[queue].borrow_mut().push_back(Held {
            index: self.proposed.get(),
            copies,
            since: self.ticked.get(),
            release: Box::new(move |outcome| responder.send(outcome.and(result))),
        });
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
    pub async fn abandon(&self) {
        let lane = self.group;
        self.role.set(Role::Following);
        self.stop(|outcome| Error::NotLeader { lane, outcome });
        self.log.abandon().await;
    }

    fn stop(&self, error: impl Fn(Outcome) -> Error) {
        self.stopped.replace(Some(error(Outcome::NotAccepted)));
        // The only voter goes on serving reads. Any other makes way.
        if self.expiry.get().is_some() {
            self.role.set(Role::Following);
        }
        self.proposals.take();
        self.fail_held(Duration::MAX, &error(Outcome::Unknown));
        self.work.raise();
        self.changed.raise();
    }

    /// Fails the replies that have been held since before `cutoff`.
    fn fail_held(&self, cutoff: Duration, error: &Error) {
        for queue in 0..self.held.len() {
            self.release(queue, |held| held.since < cutoff, &Err(error.clone()));
        }
    }

    fn release(&self, queue: usize, is_due: impl Fn(&Held) -> bool, outcome: &Result<(), Error>) {
        let mut queue = self.held[queue].borrow_mut();
        while let Some(held) = queue.pop_front_if(|held| is_due(held)) {
            (held.release)(outcome.clone());
        }
    }
}

pub fn damaged(reason: impl ToString) -> Error {
    Error::StorageDamaged {
        reason: reason.to_string(),
    }
}
