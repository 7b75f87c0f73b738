//! This node's replica of a lane: its log, the state built from it, and the requests that wait on
//! it while it leads. Only its shard's core touches it.
//!
//! - Requests are checked against `proposed`, the state after every proposed entry. Readers see only
//!   the applied state. `proposed` is thrown away when the lane stops leading.
//! - Check and propose are one step, with no await between.
//! - A reply that rests on `proposed`, a refusal too, waits for the entries proposed before it.

mod append;
mod clock;
mod compaction;
mod epochs;
pub(crate) mod held;
mod isolation;
mod lookup;
mod producers;
mod read;
mod retention;
mod streams;

use std::cell::{Cell, Ref, RefCell};
use std::rc::{Rc, Weak};
use std::sync::Arc;
use std::time::Duration;

use futures_lite::future::or;
use millrace_io::{Log, Place};
use millrace_runtime::{Budget, Host, Signal};
use millrace_state::entry::{Change, Entry};
use millrace_state::partitions::PartitionChange;
use millrace_state::settings::Durability;
use millrace_state::{Error, LaneId, LaneState, PartitionId};

use crate::Options;
use crate::cluster::Context;
use crate::deferred::{Deferred, Ticket};
use crate::events::Events;
use crate::groups::{Heartbeats, IdleGroups, KafkaGroups, Survey};
use crate::mesh::Responder;
use crate::metrics::LaneCounters;
use crate::replica::{Observer, Replica, Stage};
use crate::seat::Seat;
use crate::transactions::Watch;

pub use append::{Append, NewBatch, Written};
pub(crate) use append::{INDEXED_RECORDS_MAX, count_records};
pub(crate) use compaction::CleanOffsets;
pub(crate) use epochs::leader_epoch;
pub use held::{Checked, FoundHeld, HeldState, Holding, Listed, NewHalf};
pub use isolation::Isolation;
pub(crate) use read::{Allowance, damaged};
pub use read::{Page, Stored, Want};

/// How long the long polls' timer sleeps when none is waiting.
const TIMER_IDLE: Duration = Duration::from_secs(60);

/// One commit log and its state, on the core that owns it.
pub struct Lane {
    pub(crate) id: LaneId,
    pub(crate) host: Rc<dyn Host>,
    pub(crate) options: Arc<Options>,
    pub(crate) context: Rc<Context>,
    pub(crate) counters: LaneCounters,
    pub(crate) events: Events,
    pub(crate) kafka_groups: KafkaGroups,
    pub(crate) heartbeats: RefCell<Heartbeats>,
    pub(crate) idle_groups: RefCell<IdleGroups>,
    pub(crate) survey: RefCell<Survey>,
    pub(crate) queue_watches: crate::queues::Watches,
    pub(crate) transaction_watch: Watch,
    pub(crate) replica: Rc<Replica<LaneState>>,
    proposed: RefCell<LaneState>,
    time: clock::Timekeeper,
    deferred: RefCell<Deferred>,
    streams: RefCell<streams::Streams>,
    held: held::Holder,
    indexing: RefCell<append::Indexing>,
    disk_reads: Rc<Budget>,
    read_weight: Cell<lookup::ReadWeight>,
    timer_due: Cell<Duration>,
    timer_moved: Signal,
    /// One for each background task, raised to end it.
    tasks: RefCell<Vec<Rc<Signal>>>,
}

struct Progress {
    lane: Rc<Lane>,
    seat: Weak<Seat>,
}

impl Observer for Progress {
    fn placed(&self, place: &Place) {
        let mut deferred = self.lane.deferred.borrow_mut();
        deferred.wake_through(PartitionId(place.stream), place.last_offset);
    }

    fn led(&self, is_leading: bool) {
        let lane = &self.lane;
        lane.proposed.replace(match is_leading {
            true => lane.state().clone(),
            false => LaneState::default(),
        });
        lane.reset_clock(is_leading);
        lane.forget_term();
        self.seat.upgrade().inspect(|seat| seat.review());
    }

    fn progressed(&self) {
        self.lane.note_applied_time();
        self.seat.upgrade().inspect(|seat| seat.pump());
    }
}

impl Lane {
    pub(crate) fn start(
        id: LaneId,
        context: &Rc<Context>,
        replica: Rc<Replica<LaneState>>,
        seat: Weak<Seat>,
    ) -> Rc<Self> {
        let options = context.options.clone();
        // Each read can overshoot its allowance by one entry.
        let disk_reads = (options.lane_bytes(1) / options.record_bytes_max).clamp(2, 16);
        let lane = Rc::new(Self {
            id,
            host: context.host.clone(),
            events: Events::new(replica.log().memory_bytes()),
            options,
            context: context.clone(),
            counters: LaneCounters::default(),
            kafka_groups: KafkaGroups::default(),
            heartbeats: RefCell::default(),
            idle_groups: RefCell::default(),
            survey: RefCell::default(),
            queue_watches: Default::default(),
            transaction_watch: Watch::default(),
            replica: replica.clone(),
            proposed: RefCell::default(),
            time: clock::Timekeeper::default(),
            deferred: RefCell::default(),
            streams: RefCell::default(),
            held: held::Holder::default(),
            indexing: RefCell::default(),
            disk_reads: Budget::new(disk_reads),
            read_weight: Cell::default(),
            timer_due: Cell::default(),
            timer_moved: Signal::default(),
            tasks: RefCell::default(),
        });
        let progress = Progress {
            lane: lane.clone(),
            seat,
        };
        lane.note_applied_time();
        lane.host.spawn(Box::pin(replica.drive(progress)));
        lane.spawn(lane.clone().read_clock());
        lane.spawn(lane.clone().time_long_polls());
        lane.spawn(lane.clone().fire_timers());
        lane.spawn(lane.clone().run_parked_appends());
        lane.spawn(retention::run(lane.clone()));
        lane.spawn(compaction::run(lane.clone()));
        lane.spawn(lane.clone().time_kafka_groups());
        lane
    }

    /// Runs `task` for as long as this replica is the node's, whether or not it leads.
    fn spawn(&self, task: impl Future<Output = ()> + 'static) {
        let retired = Rc::new(Signal::default());
        self.tasks.borrow_mut().push(retired.clone());
        self.host
            .spawn(Box::pin(async move { or(retired.wait(), task).await }));
    }

    /// Ends the background tasks of a replica that has closed or been replaced.
    pub(crate) fn retire(&self) {
        self.tasks.take().iter().for_each(|retired| retired.raise());
        self.forget_term();
    }

    /// Drops all that only a leader keeps, and sends those who wait on it to look again.
    fn forget_term(&self) {
        self.deferred.borrow_mut().expire(Duration::MAX);
        self.indexing.take();
        self.forget_heads();
        self.kafka_groups.reset();
        self.reset_timers();
        self.heartbeats.borrow_mut().reset();
    }

    pub fn id(&self) -> LaneId {
        self.id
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
    pub(crate) fn proposed_state(&self) -> Ref<'_, LaneState> {
        self.proposed.borrow()
    }

    /// Whether entries can be proposed at all.
    pub(crate) fn check_running(&self) -> Result<(), Error> {
        self.replica.check_running()
    }

    /// Appends an entry. The caller has checked it against [`Lane::proposed_state`], and that the lane runs,
    /// with no await since.
    pub(crate) fn propose(&self, change: Change<'_>, body: Vec<u8>) {
        assert!(
            change.protocol() == 1
                || change.protocol() <= self.context.catalog().cluster().protocol(),
            "a request is refused before it needs an entry that some node could not apply"
        );
        self.store_clock_if_changed();
        self.propose_entry(change, body);
    }

    fn propose_entry(&self, change: Change<'_>, body: Vec<u8>) {
        let time_ms = self.stamp_ms();
        let mut proposed = self.proposed.borrow_mut();
        let entry = Entry { time_ms, change };
        let is_indexed = proposed
            .apply(&entry, body.len())
            .is_some_and(|it| it.is_indexed);
        self.replica.propose(entry.encode(body).into());
        if is_indexed && let Change::Records(records) = &entry.change {
            let mut indexing = self.indexing.borrow_mut();
            indexing.after(self.applied());
            indexing.add(self.replica.proposed_index(), records.count);
        }
        self.note_final_events(proposed.take_final_events());
    }

    /// Proposes an entry that has no body, and answers once it is replicated.
    pub(crate) fn commit(&self, change: Change<'_>, responder: Responder<()>) {
        if let Err(error) = self.check_running() {
            return responder.send(Err(error));
        }
        if matches!(change, Change::Trim(_)) {
            // It may delete the message that holds a key back.
            self.wake_all_queue_watches();
        }
        self.propose(change, Vec::new());
        self.reply_when(Durability::Replicated, responder, Ok(()));
    }

    /// Sends `result` once everything proposed so far has reached `durability`. In a cluster,
    /// `Replicated` also confirms with a majority that this node still led at this call.
    pub(crate) fn reply_when<T: Send + 'static>(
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

    /// Carries out this lane's part of a topic change.
    pub(crate) fn change_partitions(
        self: &Rc<Self>,
        order: PartitionChange,
        responder: Responder<()>,
    ) {
        let (lane, retired) = (self.clone(), order.retired.clone());
        let changed = Responder::calling(move |result| {
            for partition in retired {
                lane.deferred.borrow_mut().wake_through(partition, u64::MAX);
            }
            responder.send(result);
        });
        self.upgrade();
        self.commit(Change::PartitionChange(order), changed);
    }

    /// Answers once any of `wanted` has its offset or is deleted, at `deadline`, or when the lane
    /// stops leading.
    pub(crate) fn wait(
        &self,
        ticket: Ticket,
        wanted: Vec<(PartitionId, u64)>,
        deadline: Duration,
        isolation: Isolation,
        responder: Responder<()>,
    ) {
        let state = self.state();
        let lacks = |&(id, offset): &(PartitionId, u64)| {
            let partition = state.partitions().get(id);
            partition.is_ok_and(|partition| isolation.end(&partition.extent) <= offset)
        };
        if !wanted.iter().all(lacks) {
            return responder.send(Ok(()));
        }
        let mut deferred = self.deferred.borrow_mut();
        deferred.park(ticket, wanted, deadline, responder);
        if deadline < self.timer_due.get() {
            self.timer_moved.raise();
        }
    }

    /// Takes back a wait or a stream claim.
    pub(crate) fn cancel(&self, ticket: Ticket) {
        self.deferred.borrow_mut().wake(ticket);
        self.streams.borrow_mut().release(ticket);
    }

    /// Long polls parked here.
    pub(crate) fn waiters(&self) -> usize {
        self.deferred.borrow().count()
    }

    /// One timer serves every long poll. It is set again only for an earlier deadline, so a reader
    /// that is woken and waits again, over and over, seldom touches it.
    async fn time_long_polls(self: Rc<Self>) {
        loop {
            let now = self.host.now();
            self.deferred.borrow_mut().expire(now);
            let next = self.deferred.borrow().next_deadline();
            let due = next.unwrap_or(now + TIMER_IDLE);
            self.timer_due.set(due);
            or(self.timer_moved.take(), self.host.sleep(due - now)).await;
        }
    }
}
