//! A lane: one replicated log, the state built from it, and the requests that wait on it.
//! Only its shard's core touches it.
//!
//! - Requests are checked against `ahead`, the state after every proposed entry. Readers see only
//!   the applied state.
//! - Check and propose are one step, with no await between.
//! - A reply that rests on `ahead`, a refusal too, waits for the entries proposed before it.

mod append;
mod read;
mod retention;
mod streams;

use std::cell::{Cell, Ref, RefCell};
use std::collections::VecDeque;
use std::future::poll_fn;
use std::rc::Rc;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use futures_lite::future::or;
use millrace_io::host::Host;
use millrace_io::{Log, Room};
use millrace_state::entry::{Change, Entry};
use millrace_state::partitions::Order;
use millrace_state::settings::Durability;
use millrace_state::{Error, LaneId, LaneState, Outcome, PartitionId};

pub use append::{Append, NewBatch, Written};
pub(crate) use read::{Allowance, damaged};
pub use read::{Page, Stored, Want};

use crate::Options;
use crate::budget::Budget;
use crate::deferred::{Deferred, Ticket};
use crate::groups::{Heartbeats, KafkaGroups, Survey};
use crate::mesh::Responder;
use crate::metrics::LaneCounters;
use crate::replica::{Replica, ReplicaError, Site};
use crate::signal::Signal;

/// How often a lane looks for writes that have waited too long.
const TICK: Duration = Duration::from_secs(1);

/// A reply that waits for an entry.
struct Held {
    index: u64,
    since: Duration,
    release: Box<dyn FnOnce(Result<(), Error>)>,
}

/// One commit log and its state, on the core that owns it.
pub struct Lane {
    pub(crate) id: LaneId,
    pub(crate) host: Rc<dyn Host>,
    pub(crate) options: Arc<Options>,
    pub(crate) counters: LaneCounters,
    pub(crate) kafka_groups: KafkaGroups,
    pub(crate) heartbeats: RefCell<Heartbeats>,
    pub(crate) survey: RefCell<Survey>,
    replica: Replica<LaneState>,
    ahead: RefCell<LaneState>,
    /// These three hold only requests that admission has counted.
    parked: RefCell<VecDeque<append::Parked>>,
    until_persisted: RefCell<VecDeque<Held>>,
    until_applied: RefCell<VecDeque<Held>>,
    deferred: RefCell<Deferred>,
    streams: RefCell<streams::Streams>,
    disk_reads: Rc<Budget>,
    /// The time of the last tick, which is exact enough for timeouts.
    ticked: Cell<Duration>,
    timer_due: Cell<Duration>,
    timer_moved: Signal,
    work: Signal,
    /// Why the lane takes no writes, once it has failed or closed.
    stopped: RefCell<Option<Error>>,
}

impl Lane {
    pub(crate) async fn open(
        id: LaneId,
        site: Site,
        options: Arc<Options>,
    ) -> Result<Rc<Self>, ReplicaError> {
        let host = site.host.clone();
        // Each read can overshoot its allowance by one entry.
        let disk_reads = (site.options.memory_bytes / options.record_bytes_max).clamp(2, 16);
        let replica = Replica::<LaneState>::open(site).await?;
        let ahead = RefCell::new(replica.state().clone());
        let lane = Rc::new(Self {
            id,
            options,
            counters: LaneCounters::default(),
            kafka_groups: KafkaGroups::default(),
            heartbeats: RefCell::default(),
            survey: RefCell::default(),
            replica,
            ahead,
            parked: RefCell::default(),
            until_persisted: RefCell::default(),
            until_applied: RefCell::default(),
            deferred: RefCell::default(),
            streams: RefCell::default(),
            disk_reads: Budget::new(disk_reads),
            ticked: Cell::new(host.now()),
            timer_due: Cell::default(),
            timer_moved: Signal::default(),
            work: Signal::default(),
            stopped: RefCell::default(),
            host,
        });
        lane.host.spawn(Box::pin(lane.clone().drive()));
        lane.host.spawn(Box::pin(lane.clone().keep_time()));
        lane.host.spawn(Box::pin(retention::run(lane.clone())));
        lane.host.spawn(Box::pin(lane.clone().time_kafka_groups()));
        Ok(lane)
    }

    pub fn log(&self) -> &Log {
        self.replica.log()
    }

    /// The state that readers see: every entry in it is replicated.
    pub fn state(&self) -> Ref<'_, LaneState> {
        self.replica.state()
    }

    /// The state that writes are checked against, with the entries still in flight.
    pub(crate) fn ahead(&self) -> Ref<'_, LaneState> {
        self.ahead.borrow()
    }

    /// Whether entries can be proposed at all.
    pub(crate) fn check_running(&self) -> Result<(), Error> {
        self.stopped.borrow().clone().map_or(Ok(()), Err)
    }

    /// Whether records can be appended.
    pub(crate) fn check_writable(&self) -> Result<(), Error> {
        self.check_running()?;
        match self.log().room() {
            Room::Full => Err(Error::StorageFull),
            Room::Open | Room::Busy => Ok(()),
        }
    }

    /// Appends an entry. The caller has checked it against [`Lane::ahead`], and that the lane runs.
    pub(crate) fn propose(&self, change: Change<'_>, body: Vec<u8>) {
        let mut ahead = self.ahead.borrow_mut();
        let time_ms = ahead.time_ms().max(self.host.wall_ms());
        let entry = Entry { time_ms, change };
        ahead.apply(&entry, body.len());
        self.replica.propose(entry.encode(body).into());
        self.work.raise();
    }

    /// Proposes an entry that has no body, and answers once it is replicated.
    pub(crate) fn commit(&self, change: Change<'_>, responder: Responder<()>) {
        if let Err(error) = self.check_running() {
            return responder.send(Err(error));
        }
        self.propose(change, Vec::new());
        self.reply_when(Durability::Replicated, responder, Ok(()));
    }

    /// Sends `result` once everything proposed so far has reached `durability`.
    pub(crate) fn reply_when<T: Send + 'static>(
        &self,
        durability: Durability,
        responder: Responder<T>,
        result: Result<T, Error>,
    ) {
        let index = self.replica.proposed();
        let (queue, reached) = match durability {
            Durability::Accepted => return responder.send(result),
            Durability::Persisted => (&self.until_persisted, self.replica.persisted()),
            Durability::Replicated => (&self.until_applied, self.replica.applied()),
        };
        if index <= reached {
            return responder.send(result);
        }
        if let Err(error) = self.check_running() {
            return responder.send(Err(error));
        }
        queue.borrow_mut().push_back(Held {
            index,
            since: self.ticked.get(),
            release: Box::new(move |outcome| responder.send(outcome.and(result))),
        });
    }

    /// Carries out this lane's part of a topic change.
    pub(crate) fn obey(self: &Rc<Self>, order: Order, responder: Responder<()>) {
        let retired = order.retired.clone();
        let (committed, answer) = Responder::local();
        self.commit(Change::Order(order), committed);
        let lane = self.clone();
        self.host.spawn(Box::pin(async move {
            let result = answer.await;
            for partition in retired {
                lane.deferred.borrow_mut().wake_through(partition, u64::MAX);
            }
            responder.send(result);
        }));
    }

    /// Answers once any of `wanted` has its offset or is deleted, or at `deadline`.
    pub(crate) fn wait(
        &self,
        ticket: Ticket,
        wanted: Vec<(PartitionId, u64)>,
        deadline: Duration,
        responder: Responder<()>,
    ) {
        let state = self.state();
        let lacks = |&(id, offset): &(PartitionId, u64)| {
            let partition = state.partitions().get(id);
            partition.is_ok_and(|partition| partition.extent.end <= offset)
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

    /// Makes every accepted write durable, then closes the log with a checkpoint.
    pub async fn close(&self) -> Result<(), Error> {
        while self.check_running().is_ok()
            && (self.replica.applied() < self.replica.proposed() || self.has_parked())
        {
            self.host.sleep(Duration::from_millis(1)).await;
        }
        self.check_running()?;
        self.stop(|outcome| Error::ShuttingDown { outcome });
        let closed = self.log().close().await;
        closed.map_err(|failure| Error::StorageFailed {
            reason: failure.to_string(),
            outcome: Outcome::Unknown,
        })
    }

    /// Runs behind the connections that had input ready, so one flush takes all that they brought.
    async fn drive(self: Rc<Self>) {
        let ended = poll_fn(|cx| match self.turn(cx) {
            Ok(()) if self.check_running().is_ok() => Poll::Pending,
            ended => Poll::Ready(ended),
        });
        if let Err(error) = ended.await {
            tracing::error!(lane = self.id.0, %error, "the lane has stopped taking writes");
            let reason = format!("lane {}: {error}", self.id);
            self.stop(|outcome| Error::StorageFailed {
                reason: reason.clone(),
                outcome,
            });
        }
    }

    fn turn(&self, cx: &mut Context<'_>) -> Result<(), ReplicaError> {
        while self.check_running().is_ok() {
            let polled = self.replica.poll(cx, &mut |place| {
                let mut deferred = self.deferred.borrow_mut();
                deferred.wake_through(PartitionId(place.stream), place.last_offset);
            });
            let (persisted, applied) = (self.replica.persisted(), self.replica.applied());
            release(
                &self.until_persisted,
                |held| held.index <= persisted,
                Ok(()),
            );
            release(&self.until_applied, |held| held.index <= applied, Ok(()));
            polled?;
            if !self.unpark() {
                break;
            }
        }
        self.work.watch(cx);
        Ok(())
    }

    /// One timer serves every long poll, and times out writes that a stuck disk holds up.
    async fn keep_time(self: Rc<Self>) {
        while self.check_running().is_ok() || self.failed() {
            let now = self.host.now();
            self.ticked.set(now);
            self.deferred.borrow_mut().expire(now);
            if let Some(cutoff) = now.checked_sub(self.options.request_timeout + TICK) {
                self.give_up(cutoff, |outcome| Error::Timeout { outcome });
            }
            let next = self.deferred.borrow().next_deadline();
            let due = next.unwrap_or(Duration::MAX).min(now + TICK);
            self.timer_due.set(due);
            or(self.timer_moved.take(), self.host.sleep(due - now)).await;
        }
    }

    /// A failed lane goes on serving reads.
    fn failed(&self) -> bool {
        matches!(*self.stopped.borrow(), Some(Error::StorageFailed { .. }))
    }

    fn stop(&self, error: impl Fn(Outcome) -> Error) {
        *self.stopped.borrow_mut() = Some(error(Outcome::NotAccepted));
        self.give_up(Duration::MAX, error);
        self.work.raise();
    }

    /// Fails the writes that have been waiting since before `cutoff`.
    fn give_up(&self, cutoff: Duration, error: impl Fn(Outcome) -> Error) {
        for queue in [&self.until_persisted, &self.until_applied] {
            let unknown = Err(error(Outcome::Unknown));
            release(queue, |held| held.since < cutoff, unknown);
        }
        self.refuse_parked(cutoff, &error(Outcome::NotAccepted));
    }
}

fn release(
    queue: &RefCell<VecDeque<Held>>,
    due: impl Fn(&Held) -> bool,
    outcome: Result<(), Error>,
) {
    let mut queue = queue.borrow_mut();
    while let Some(held) = queue.pop_front_if(|held| due(held)) {
        (held.release)(outcome.clone());
    }
}
