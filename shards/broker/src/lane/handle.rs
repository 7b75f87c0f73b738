//! This node's replica of a lane, as a feature sees it: its log, the state built from it, and the
//! way to propose entries. Only its shard's core touches it.
//!
//! - Requests are checked against `proposed`, which has every entry in flight. Readers see only
//!   the applied state. `proposed` is thrown away when the lane stops leading.
//! - Check and propose are one step, with no await between.
//! - A reply that rests on `proposed`, a refusal too, waits for the entries proposed before it.

use std::cell::{Cell, Ref, RefCell};
use std::rc::{Rc, Weak};
use std::sync::Arc;
use std::time::Duration;

use futures_lite::future::or;
use millrace_io::{Log, StreamPosition};
use millrace_model::{Offset, batch};
use millrace_replication::cluster::Context;
use millrace_replication::limits::MEMORY_KEY;
use millrace_replication::replica::{Observer, Replica, Stage};
use millrace_replication::{Options, Responder};
use millrace_runtime::{Class, Host, Signal, pace, run_or_spawn};
use millrace_state::entry::{Change, Entry, Records};
use millrace_state::footprint::Kind;
use millrace_state::partitions::Extent;
use millrace_state::reserve::Room;
use millrace_state::settings::Durability;
use millrace_state::streams::PlacedEvent;
use millrace_state::{Error, LaneId, LaneState, PartitionId};

use super::append::{Append, INDEXED_RECORDS_MAX, Indexing};
use super::clock::{self, LaneClock};
use super::counters::LaneCounters;
use super::epoch::{PARTITION_ID_PROTOCOL, leader_epoch};
use super::fair_share::ProducerShares;
use super::isolation::Isolation;
use super::long_polls::LongPolls;
use super::memory::LaneMemory;
use super::poll_table::{Ticket, Wanted};

const BUSY_PAUSE: Duration = Duration::from_millis(1);
/// A wait for more partitions is woken by any new record in them, whatever its offset.
const EXACT_WAIT_MAX: usize = 4;
/// How many partitions of a wait are parked in one step.
const WAIT_STEP: usize = 256;

/// What a lane tells its features. No borrow of the replica is held during a call.
pub trait LaneListener {
    /// The lane has begun or ceased to lead, or is closed: drop all that only a leader keeps.
    fn term_changed(&self);

    /// Entries were applied, or there may be room for more.
    fn progressed(&self) {}

    /// The entry that was just proposed makes these events final.
    fn events_proposed(&self, _events: &[PlacedEvent]) {}
    /// This change is about to be applied to the proposed state.
    fn proposing(&self, _change: &Change<'_>) {}
    /// Readers can see a new batch. The replica is borrowed during this call alone.
    fn batch_applied(&self, _partition: PartitionId) {}
}

/// One commit log and its state, on the core that owns it.
pub struct Lane {
    pub id: LaneId,
    pub host: Rc<dyn Host>,
    pub options: Arc<Options>,
    pub context: Rc<Context>,
    pub counters: LaneCounters,
    pub replica: Rc<Replica<LaneState>>,
    pub clock: LaneClock,
    pub polls: LongPolls,
    pub memory: LaneMemory,
    pub producer_shares: ProducerShares,

    proposed: RefCell<LaneState>,
    /// Raised when either state may have wide commits to file.
    has_unfiled: Signal,
    /// The last topic change after which its memory was counted.
    counted_sequence: Cell<u64>,
    indexing: RefCell<Indexing>,
    listeners: RefCell<Vec<Weak<dyn LaneListener>>>,
    /// One for each background task, raised to end it.
    tasks: RefCell<Vec<Rc<Signal>>>,
}

struct Progress(Rc<Lane>);

impl Observer for Progress {
    fn batch_applied(&self, place: &StreamPosition) {
        self.0
            .tell(|listener| listener.batch_applied(PartitionId(place.stream)));
        self.0.context.usage.count_write(self.0.context.shard);
        self.0
            .polls
            .wake_through(PartitionId(place.stream), Offset(place.last_offset));
    }

    fn leadership_changed(&self, is_leading: bool) {
        let lane = &self.0;
        let old = lane.proposed.replace(match is_leading {
            true => lane.state().clone(),
            false => LaneState::default(),
        });
        lane.memory.discard(old);
        lane.clock.reset(is_leading);
        lane.forget_term();
    }

    fn progressed(&self) {
        self.0.polls.wake_trimmed(self.0.applied());
        self.0.clock.note_applied();
        self.0.memory.note_applied();
        // The memory of a deleted topic must be free for the next one at once.
        let sequence = self.0.state().partition_change_sequence();
        if self.0.counted_sequence.replace(sequence) != sequence {
            self.0.memory.count(&self.0.state());
        }
        if self.0.state().offsets().unfiled_group().is_some() {
            self.0.has_unfiled.raise();
        }
        self.0.tell(|listener| listener.progressed());
    }
}

impl Lane {
    /// Drives `replica` from now on.
    pub fn start(id: LaneId, context: &Rc<Context>, replica: Rc<Replica<LaneState>>) -> Rc<Self> {
        let lane = Rc::new(Self {
            id,
            host: context.host.clone(),
            options: context.options.clone(),
            context: context.clone(),
            counters: LaneCounters::default(),
            producer_shares: ProducerShares::default(),
            replica: replica.clone(),
            clock: LaneClock::new(id, context.clone(), replica.clone()),
            memory: LaneMemory::new(context.clone(), replica.clone()),
            polls: LongPolls::new(context.host.clone()),

            proposed: RefCell::default(),
            has_unfiled: Signal::default(),
            counted_sequence: Cell::new(0),
            indexing: RefCell::default(),
            listeners: RefCell::default(),
            tasks: RefCell::default(),
        });
        lane.clock.note_applied();
        lane.review_memory();
        lane.host
            .spawn_in(Class::Raft, Box::pin(replica.drive(Progress(lane.clone()))));
        lane.spawn(lane.clone().read_clock());
        let own = lane.clone();
        lane.spawn(async move { own.polls.expire_on_time().await });
        let own = lane.clone();
        lane.spawn(async move {
            loop {
                own.file_commits().await;
                own.has_unfiled.take().await;
            }
        });
        lane
    }

    /// Listeners are told in the order in which they were added. The lane does not keep them alive.
    pub fn listen<L: LaneListener + 'static>(&self, listener: &Rc<L>) {
        let listener: Weak<L> = Rc::downgrade(listener);
        self.listeners.borrow_mut().push(listener);
    }

    fn tell(&self, news: impl Fn(&dyn LaneListener)) {
        for listener in self.listeners.borrow().iter().filter_map(Weak::upgrade) {
            news(&*listener);
        }
    }

    /// Ends the background tasks of a replica that has closed or been replaced.
    pub fn retire(&self) {
        self.tasks.take().iter().for_each(|retired| retired.raise());
        self.forget_term();
        self.memory.retire();
    }

    /// Drops all that only a leader keeps, and sends those who wait on it to look again.
    fn forget_term(&self) {
        self.polls.wake_all();
        self.indexing.take();

        self.tell(|listener| listener.term_changed());
    }

    /// Runs `task` for as long as this replica is the node's, whether or not it leads.
    pub fn spawn(&self, task: impl Future<Output = ()> + 'static) {
        self.spawn_in(Class::Request, task);
    }

    pub fn spawn_in(&self, class: Class, task: impl Future<Output = ()> + 'static) {
        let retired = Rc::new(Signal::default());
        self.tasks.borrow_mut().push(retired.clone());
        (self.host).spawn_in(
            class,
            Box::pin(async move { or(retired.wait(), task).await }),
        );
    }

    pub fn log(&self) -> &Log {
        self.replica.log()
    }

    /// The state that readers see: every entry in it is replicated.
    pub fn state(&self) -> Ref<'_, LaneState> {
        self.replica.state()
    }

    /// The index of the last entry in [`Lane::state`].
    pub fn applied(&self) -> u64 {
        self.replica.applied()
    }

    /// On the leader: the state that writes are checked against, with the entries still in flight.
    pub fn proposed_state(&self) -> Ref<'_, LaneState> {
        self.proposed.borrow()
    }

    /// On the leader: how many more bytes of this kind of state the shard has the memory for.
    pub fn room(&self, kind: Kind) -> isize {
        self.memory.count(&self.proposed_state());
        self.context
            .state_memory
            .room(kind, &self.context.catalog.borrow())
    }

    /// The tighter of a table's own room and the shard's for its kind, in rows of `row_bytes`.
    pub fn tighter_room(&self, table: Room, kind: Kind, row_bytes: usize) -> Room {
        let free = self.room(kind).max(0) as usize / row_bytes;
        if table.free <= free {
            return table;
        }
        let used = (self.context.state_memory).used(&self.context.catalog.borrow())[kind];
        let used = used / row_bytes;
        Room { used, free }
    }

    /// Whether there is [`Lane::room`] for `bytes`. A caller that then refuses must count that.
    pub fn has_room(&self, kind: Kind, bytes: usize) -> bool {
        bytes == 0 || bytes as isize <= self.room(kind)
    }

    /// Refuses new state that the shard has no memory for, and counts the refusal.
    pub fn check_room(&self, kind: Kind, bytes: usize) -> Result<(), Error> {
        match self.has_room(kind, bytes) {
            true => Ok(()),
            false => Err(self.refuse_for_memory()),
        }
    }

    /// Whether what is idle of this kind should be forgotten, to leave room for the others.
    pub fn is_crowded_by(&self, kind: Kind) -> bool {
        self.memory.count(&self.proposed_state());
        self.context
            .state_memory
            .is_crowded_by(kind, &self.context.catalog.borrow())
    }

    pub fn refuse_for_memory(&self) -> Error {
        self.context.limits.note(MEMORY_KEY);
        self.context.state_memory.refusal()
    }

    /// Puts wide commits in the tables of both states. Until then they are not counted as memory.
    pub async fn file_commits(&self) {
        while self.proposed.borrow_mut().file_commits()
            || self.replica.rearrange_state(LaneState::file_commits)
        {
            pace().await;
        }
    }

    /// To be called every so often.
    pub fn review_memory(&self) {
        self.memory.review(&mut self.proposed.borrow_mut());
    }

    /// Whether entries can be proposed at all.
    pub fn check_running(&self) -> Result<(), Error> {
        self.replica.check_running()
    }

    /// As [`Lane::check_running`], for work in steps that began in `term`.
    pub fn check_term(&self, term: u64) -> Result<(), Error> {
        self.check_running()?;
        match self.replica.term() == term {
            true => Ok(()),
            false => Err(Error::not_leader(self.id)),
        }
    }

    /// Appends an entry. The caller has checked it against [`Lane::proposed_state`], and that the lane runs,
    /// with no await since.
    pub fn propose(&self, change: Change<'_>, body: Vec<u8>) {
        assert!(
            change.protocol() == 1
                || change.protocol() <= self.context.catalog().cluster().protocol(),
            "a request is refused before it needs an entry that some node could not apply"
        );
        if self.clock.is_unstored() {
            self.store_clock();
        }
        self.tell(|listener| listener.proposing(&change));
        if let Change::Trim(trims) = &change {
            let index = self.replica.proposed_index() + 1;
            self.polls.ready_sets.borrow_mut().note_trims(index, trims);
        }
        self.propose_entry(change, body);
    }

    fn propose_entry(&self, change: Change<'_>, body: Vec<u8>) {
        let time_ms = self.clock.stamp_ms();
        let mut proposed = self.proposed.borrow_mut();
        let entry = Entry { time_ms, change };
        let is_indexed = proposed
            .apply(&entry, body.len())
            .is_some_and(|it| it.is_indexed);
        let (body_bytes, data) = (body.len(), entry.encode(body));
        let field_bytes = data.len() - body_bytes;
        self.replica.propose(data.into());
        if is_indexed && let Change::Records(records) = &entry.change {
            let mut indexing = self.indexing.borrow_mut();
            indexing.after(self.applied());
            indexing.add(self.replica.proposed_index(), records.count);
        }
        let events = proposed.take_final_events();
        self.memory.note_proposed(&proposed, field_bytes);
        drop(proposed);
        if !events.is_empty() {
            self.tell(|listener| listener.events_proposed(&events));
        }
    }

    /// Proposes an entry that has no body, and answers once it is replicated.
    pub fn commit(&self, change: Change<'_>, responder: Responder<()>) {
        if let Err(error) = self.check_running() {
            return responder.send(Err(error));
        }

        self.propose(change, Vec::new());
        self.reply_when(Durability::Replicated, responder, Ok(()));
    }

    /// Sends `result` once everything proposed so far has reached `durability`. In a cluster,
    /// `Replicated` also confirms with a majority that this node still led at this call.
    pub fn reply_when<T: Send + 'static>(
        &self,
        durability: Durability,
        responder: Responder<T>,
        result: Result<T, Error>,
    ) {
        match durability {
            Durability::Accepted => responder.send(result),
            Durability::Persisted => self.replica.reply_when(Stage::Persisted, responder, result),
            Durability::Replicated => self.replica.reply_when(Stage::Applied, responder, result),
        }
    }

    /// Whether [`Lane::write`] should be called now, if only to refuse.
    pub fn takes_append(&self) -> bool {
        let replica = &self.replica;
        let indexing = self.indexing.borrow_mut().after(self.applied());
        let is_busy = replica.has_backpressure() || indexing >= INDEXED_RECORDS_MAX;
        replica.is_stopped() || (replica.check_running().is_ok() && (!is_busy || replica.is_full()))
    }

    /// As [`Lane::takes_append`], but one that adds no rows does not wait for the key index.
    pub fn takes(&self, append: &Append) -> bool {
        let is_indexed = || {
            let state = self.proposed_state();
            (state.partitions().get(append.partition)).is_ok_and(|it| it.indexed_from.is_some())
        };
        self.takes_append()
            || (self.takes_without_rows() && !append.is_event_sourced && !is_indexed())
    }

    /// Whether an append that adds no rows to the key index can be written now.
    pub fn takes_without_rows(&self) -> bool {
        self.check_running().is_ok() && self.replica.has_room_without_rows()
    }

    /// Whether records can be appended.
    pub fn check_writable(&self) -> Result<(), Error> {
        self.check_running()?;
        match self.replica.is_full() {
            true => Err(Error::StorageFull),
            false => Ok(()),
        }
    }

    pub fn check_in_sync(&self, needed: usize) -> Result<(), Error> {
        let in_sync = if needed > 1 {
            self.replica.in_sync().len()
        } else {
            1
        };
        match in_sync < needed {
            true => Err(Error::TooFewInSync { in_sync, needed }),
            false => Ok(()),
        }
    }

    /// As [`Lane::propose`], for a batch. It gets its offsets and leader epoch, and is counted.
    pub fn propose_records(&self, records: Records<'_>, mut body: Vec<u8>) {
        batch::set_base_offset(&mut body, records.base_offset.0);
        batch::set_leader_epoch(&mut body, self.leader_epoch(records.partition));
        self.counters.appended_records.add(records.count.into());
        self.counters.appended_bytes.add(body.len() as u64);
        self.propose(Change::Records(records), body);
    }

    pub fn extent(&self, partition: PartitionId) -> Result<Extent, Error> {
        Ok(self.state().partitions().get(partition)?.extent)
    }

    /// Proposes [`Change::Upgrade`], once, as soon as every node can apply it.
    pub fn upgrade(&self) {
        if self.check_running().is_ok()
            && !self.proposed_state().is_upgraded()
            && self.context.catalog().cluster().protocol() >= Change::Upgrade.protocol()
        {
            self.propose(Change::Upgrade, Vec::new());
        }
    }

    /// Runs `step`, which checks and proposes with no await, and answers once all that its result
    /// rests on is replicated.
    pub fn step<T: Send + 'static>(
        &self,
        responder: Responder<T>,
        step: impl FnOnce() -> Result<T, Error>,
    ) {
        match self.check_running() {
            Ok(()) => self.reply_when(Durability::Replicated, responder, step()),
            Err(error) => responder.send(Err(error)),
        }
    }

    /// As [`Lane::step`], for a read that may be long. It gets the proposed state as it is now, and can
    /// give way.
    pub fn read<T: Send + 'static>(
        self: &Rc<Self>,
        responder: Responder<T>,
        read: impl AsyncFnOnce(LaneState) -> Result<T, Error> + 'static,
    ) {
        if let Err(error) = self.check_running() {
            return responder.send(Err(error));
        }
        let (lane, term, state) = (
            self.clone(),
            self.replica.term(),
            self.proposed_state().clone(),
        );
        run_or_spawn(&*self.host, async move {
            let result = read(state).await;
            // What an earlier term proposed may never be committed.
            lane.step(responder, || match lane.replica.term() == term {
                true => result,
                false => Err(Error::not_leader(lane.id)),
            });
        });
    }

    pub fn leader_epoch(&self, partition: PartitionId) -> i32 {
        // A starting node's catalog may be behind its lanes.
        let protocol = match self.context.protocol.get() {
            ..PARTITION_ID_PROTOCOL if self.state().clock().is_some() => PARTITION_ID_PROTOCOL,
            protocol => protocol,
        };
        leader_epoch(self.replica.term(), partition, protocol)
    }

    /// Resolves once the log's index has every entry proposed so far.
    pub async fn caught_up(&self) -> Result<(), Error> {
        if !self.replica.has_unapplied() {
            return Ok(());
        }
        let (responder, answer) = Responder::local();
        self.reply_when(Durability::Replicated, responder, Ok(()));
        answer.await
    }

    /// Gives way between two steps of long work. It fails if what the earlier ones proposed, in
    /// `term`, may have been lost. Otherwise the caller may propose.
    pub async fn pace_in(&self, term: u64) -> Result<(), Error> {
        pace().await;
        self.check_running()?;
        match self.replica.term() == term {
            true => Ok(()),
            false => Err(Error::not_leader(self.id)),
        }
    }

    /// Waits out a pause in leading, such as a handover. Says whether the lane runs again in `term`.
    pub async fn resumes(&self, term: u64) -> bool {
        let replica = &self.replica;
        while replica.is_leader() && replica.term() == term && !replica.is_stopped() {
            if self.check_running().is_ok() {
                return true;
            }
            self.host.sleep(BUSY_PAUSE).await;
        }
        false
    }

    /// Waits while the log is busy, but no longer than a request may take.
    pub async fn await_room(&self) {
        let deadline = self.host.now() + self.options.request_timeout;
        while self.check_running().is_ok() && !self.takes_append() && self.host.now() < deadline {
            self.host.sleep(BUSY_PAUSE).await;
        }
    }

    /// Until every node knows that kind of entry, the clock lasts only for the term.
    #[cold]
    fn store_clock(&self) {
        // A starting node's catalog may be behind its lanes.
        let may_store = self.proposed_state().clock().is_some()
            || self.context.catalog().cluster().protocol() >= clock::PROTOCOL;
        if may_store && let Some(clock) = self.clock.take_for_storing() {
            self.propose_entry(Change::Clock(Arc::new(clock)), Vec::new());
        }
    }

    async fn read_clock(self: Rc<Self>) {
        loop {
            self.host.sleep(clock::READ_PERIOD).await;
            if self.clock.read() && self.check_writable().is_ok() {
                self.store_clock();
            }
        }
    }

    /// Answers once any of `wanted` has its offset or is deleted, at `deadline`, or when the lane
    /// stops leading. It may answer sooner.
    pub fn wait(
        self: &Rc<Self>,
        ticket: Ticket,
        wanted: Vec<(PartitionId, Offset)>,
        deadline: Duration,
        isolation: Isolation,
        responder: Responder<()>,
    ) {
        if wanted.len() <= EXACT_WAIT_MAX {
            return match self.lacks_all(&wanted, isolation) {
                true => self
                    .polls
                    .park(ticket, Wanted::Offsets(wanted), deadline, responder),
                false => responder.send(Ok(())),
            };
        }
        self.polls
            .park(ticket, Wanted::Blocks(Vec::new()), deadline, responder);
        let lane = self.clone();
        run_or_spawn(&*self.host, async move {
            for some in wanted.chunks(WAIT_STEP) {
                if !lane.lacks_all(some, isolation)
                    || !lane.polls.widen(ticket, some.iter().map(|(id, _)| *id))
                {
                    return lane.polls.wake(ticket);
                }
                pace().await;
            }
        });
    }

    fn lacks_all(&self, wanted: &[(PartitionId, Offset)], isolation: Isolation) -> bool {
        let state = self.state();
        wanted.iter().all(|&(id, offset)| {
            let partition = state.partitions().get(id);
            partition.is_ok_and(|partition| isolation.end(&partition.extent) <= offset)
        })
    }
}
