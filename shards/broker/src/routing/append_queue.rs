//! The ordered queue of appends into one lane, whichever node leads it.
//!
//! Appends go through one queue, so a connection's keep their order across a change of leader: into
//! the local lane while it serves and has room, or on to the leader if they may be forwarded. Nothing
//! goes to a new leader until the old one has answered, or is given up on.
//!
//! - Connections take turns by bytes, so a small append passes the backlogs of others.
//! - An append that takes many steps has its partition and its connection to itself meanwhile.
//! - One that waits for the key index lets other connections pass.
//! - The queue holds only requests that admission has counted, here or on the node that forwarded them.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::future::poll_fn;
use std::pin::Pin;
use std::rc::{Rc, Weak};
use std::task::{Context as TaskContext, Poll, Waker};
use std::time::Duration;

use bytes::Bytes;
use millrace_model::PartitionId;
use millrace_model::steps::at_once;
use millrace_replication::cluster::{Channel, Context, Op, Traffic};
use millrace_replication::inflate::steps;
use millrace_replication::{Answer, Responder};
use millrace_runtime::{Signal, Task, is_slice_spent};
use millrace_state::{Error, LaneId, NodeId, Outcome};

use super::fair_queue::{Client, Turn, Turns};
use super::forwarded::{copy_bodies, encode_forwarded};
use crate::lane::{Append, Lane, LaneListener, Written};

/// The most that is forwarded and unanswered, beyond one append.
const FORWARDED_BYTES_MAX: usize = 4 << 20;
/// How long a deposed leader has to answer before its appends count as unknown.
const DEPOSED_GRACE: Duration = Duration::from_millis(150);
/// How long an append waits for its lane to have a leader.
const LEADERLESS_MAX: Duration = Duration::from_secs(3);

/// What a batch counts as in taking turns, beyond its bytes.
const BATCH_COST_BYTES: usize = 2048;
/// A larger append from another node is copied in steps.
const COPIED_BYTES_MAX: usize = 512 << 10;
/// The appends that share one look at the clock.
const APPENDS_PER_STEP: usize = 8;

/// What may be done with an append if this node does not lead.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Target {
    Local,
    Forward,
    /// It came from another node, for the leader of this term alone. A leader that refuses one such
    /// append so refuses all the later ones, which keeps them in order when they are sent again.
    Term(u64),
}

/// Checks and proposes the appends of a lane that this node leads.
pub trait AppendSink {
    /// Returns the work if it may take more than a step. No other append to the partition may be
    /// written until that has ended.
    fn write(&self, append: Append, responder: Responder<Written>) -> Option<Task<()>>;
}

/// What to do with a request for a lane that another node leads.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Routing {
    /// Pass it on to that node.
    Forward,
    /// Fail with [`Error::NotLeader`], for a client that then asks that node itself.
    Redirect,
}

struct Waiting {
    append: Append,
    turn: Turn,
    target: Target,
    since: Duration,
    responder: Responder<Written>,
}

impl Waiting {
    fn client(&self) -> Client {
        self.append.caller.address
    }
}

/// What the appends that take many steps, or the key index, keep waiting.
#[derive(Default)]
struct Blocked {
    /// One for each of those appends.
    running: BTreeMap<PartitionId, Client>,
    /// One for each large append from another node that is being copied out of its message.
    copying: BTreeMap<Turn, Client>,
    /// Their clients, and those of `appends`.
    clients: BTreeSet<Client>,
    appends: BTreeMap<Turn, Waiting>,
    /// Whether some of `appends` wait for room in the key index.
    awaits_index: bool,
}

impl Blocked {
    fn add(&mut self, waiting: Waiting) {
        self.clients.insert(waiting.client());
        self.appends.insert(waiting.turn, waiting);
    }

    fn blocks(&self, append: &Append) -> bool {
        self.running.contains_key(&append.partition)
            || self.clients.contains(&append.caller.address)
    }
}

/// A leader and its term.
type Route = (NodeId, u64);

struct Sent {
    /// Its batches have lent their bytes to `bodies`.
    waiting: Waiting,
    bodies: Vec<Bytes>,
    answer: Answer<(Written, Bytes)>,
}

#[derive(Default)]
struct Forwarded {
    to: Option<Route>,
    /// In the order in which they were sent.
    unanswered: VecDeque<Sent>,
    bytes: usize,
    /// Refused by that leader, to go first to the next.
    refused: Vec<Waiting>,
    /// When the route was first seen to have changed.
    deposed: Option<Duration>,
}

pub struct AppendQueue {
    id: LaneId,
    context: Rc<Context>,
    lane: RefCell<Option<Rc<Lane>>>,
    sink: RefCell<Option<Rc<dyn AppendSink>>>,
    queue: RefCell<BTreeMap<Turn, Waiting>>,
    turns: RefCell<Turns>,
    blocked: RefCell<Blocked>,
    forwarded: RefCell<Forwarded>,
    /// A leader that has refused an append, and when. It gets no more for a while.
    spent: Cell<Option<(Route, Duration)>>,
    /// Raised for the queue's own task: something was forwarded, or a slice ended with more to do.
    work: Signal,
    this: Weak<Self>,
}

impl AppendQueue {
    pub fn new(context: Rc<Context>, id: LaneId) -> Rc<Self> {
        let queue = Rc::new_cyclic(|this| Self {
            id,
            context,
            lane: RefCell::default(),
            sink: RefCell::default(),
            queue: RefCell::default(),
            turns: RefCell::default(),
            blocked: RefCell::default(),
            forwarded: RefCell::default(),
            spent: Cell::new(None),
            work: Signal::default(),
            this: this.clone(),
        });
        let own = queue.clone();
        queue
            .context
            .host
            .spawn(Box::pin(poll_fn(move |cx| own.poll_answers(cx))));
        queue
    }

    /// Changes the replica that takes the appends, and returns the old one.
    pub(super) fn connect(
        self: &Rc<Self>,
        new: Option<(Rc<Lane>, Rc<dyn AppendSink>)>,
    ) -> Option<Rc<Lane>> {
        let (lane, sink) = new.unzip();
        lane.iter().for_each(|lane| lane.listen(self));
        self.sink.replace(sink);
        self.lane.replace(lane)
    }

    fn write(&self, append: Append, responder: Responder<Written>) {
        let (partition, client) = (append.partition, append.caller.address);
        let sink = self.sink.borrow().clone();
        let Some(mut task) = sink.expect("a lane has a sink").write(append, responder) else {
            return;
        };
        if task
            .as_mut()
            .poll(&mut TaskContext::from_waker(Waker::noop()))
            .is_ready()
        {
            return;
        }
        let mut blocked = self.blocked.borrow_mut();
        blocked.running.insert(partition, client);
        blocked.clients.insert(client);
        let this = self.this.upgrade().expect("it is being called");
        self.context.host.spawn(Box::pin(async move {
            task.await;
            this.blocked.borrow_mut().running.remove(&partition);
            this.unblock();
        }));
    }

    fn unblock(&self) {
        let mut blocked = self.blocked.borrow_mut();
        blocked.awaits_index = false;
        blocked.clients = (blocked.running.values().chain(blocked.copying.values()))
            .copied()
            .collect();
        self.queue.borrow_mut().append(&mut blocked.appends);
        self.work.raise();
    }

    /// This node's replica, leading or not.
    pub fn lane(&self) -> Option<Rc<Lane>> {
        self.lane.borrow().clone()
    }

    /// Appends in the order of the calls, and answers at the append's durability.
    pub fn append(&self, append: Append, routing: Routing, responder: Responder<Written>) {
        let target = match routing {
            Routing::Forward => Target::Forward,
            Routing::Redirect => Target::Local,
        };
        self.admit(append, target, responder);
    }

    /// The batches of `append` have yet to get their `bodies`.
    pub fn append_forwarded(
        &self,
        term: u64,
        mut append: Append,
        bodies: Vec<Bytes>,
        responder: Responder<Written>,
    ) {
        tracing::debug!(lane = self.id.0, caller = ?append.caller, "forwarded append");
        let (target, cost) = (Target::Term(term), cost(bodies.iter().map(Bytes::len)));
        if cost <= COPIED_BYTES_MAX {
            at_once(async |steps| copy_bodies(&mut append, &bodies, steps).await);
            return self.admit(append, target, responder);
        }
        let (client, mut blocked) = (append.caller.address, self.blocked.borrow_mut());
        let (turn, since) = (
            self.turns.borrow_mut().give(client, cost),
            self.context.host.now(),
        );
        blocked.copying.insert(turn, client);
        blocked.clients.insert(client);
        let this = self.this.upgrade().expect("it is being called");
        self.context.host.spawn(Box::pin(async move {
            copy_bodies(&mut append, &bodies, &mut steps()).await;
            this.blocked.borrow_mut().copying.remove(&turn);
            this.queue.borrow_mut().insert(
                turn,
                Waiting {
                    append,
                    turn,
                    target,
                    since,
                    responder,
                },
            );
            this.unblock();
        }));
    }

    /// Appends that are not yet with a lane, or that a leader has yet to answer.
    pub fn backlog(&self) -> usize {
        let blocked = self.blocked.borrow();
        self.ahead() + blocked.running.len() + blocked.copying.len() + blocked.appends.len()
    }

    /// Those of them that a new append may have to follow, even if it is not blocked.
    fn ahead(&self) -> usize {
        let forwarded = self.forwarded.borrow();
        self.queue.borrow().len() + forwarded.unanswered.len() + forwarded.refused.len()
    }

    fn admit(&self, append: Append, target: Target, responder: Responder<Written>) {
        let lane = self.lane();
        if !is_viable(target, lane.as_deref()) {
            return responder.send(Err(self.refusal(lane.as_deref())));
        }
        match lane {
            Some(lane)
                if self.ahead() == 0
                    && lane.takes(&append)
                    && !self.blocked.borrow().blocks(&append) =>
            {
                self.write(append, responder)
            }
            lane => {
                lane.iter()
                    .for_each(|lane| _ = lane.counters.parked_appends.add(1));
                let cost = cost(append.batches.iter().map(|batch| batch.bytes.len()));
                let (turn, since) = (
                    self.turns.borrow_mut().give(append.caller.address, cost),
                    self.context.host.now(),
                );
                self.queue.borrow_mut().insert(
                    turn,
                    Waiting {
                        append,
                        turn,
                        target,
                        since,
                        responder,
                    },
                );
                self.pump();
            }
        }
    }

    fn refusal(&self, lane: Option<&Lane>) -> Error {
        let failure = lane.and_then(|lane| lane.replica.failure());
        failure
            .filter(|_| !self.context.is_clustered())
            .unwrap_or(Error::not_leader(self.id))
    }

    fn route(&self) -> Option<Route> {
        let cluster_status = self.context.cluster_status.borrow();
        let leader = cluster_status
            .leader(self.id)
            .filter(|leader| *leader != self.context.node);
        leader.map(|leader| (leader, cluster_status.term(self.id)))
    }

    /// Moves the queue on as far as it can go now.
    pub fn pump(&self) {
        let is_busy = |lane: Rc<Lane>| lane.replica.is_leader() && !lane.takes_append();
        if self.blocked.borrow().awaits_index && !self.lane().is_some_and(is_busy) {
            self.unblock();
        }
        let mut queue = self.queue.borrow_mut();
        if queue.is_empty() {
            return;
        }
        let (lane, mut forwarded) = (self.lane(), self.forwarded.borrow_mut());
        let leader = lane.as_deref().filter(|lane| lane.replica.is_leader());
        let is_clear = forwarded.unanswered.is_empty();
        // One whose lease had only just lapsed may renew it in the same term.
        if is_clear
            && self
                .spent
                .get()
                .is_some_and(|(_, at)| self.context.host.now() > at + DEPOSED_GRACE)
        {
            self.spent.take();
        }
        let spent = self.spent.get().map(|(route, _)| route);
        let route = self
            .route()
            .filter(|route| leader.is_none() && Some(*route) != spent);
        let mut moved = 0;
        while let Some(first) = queue.first_entry() {
            moved += APPENDS_PER_STEP.min(1 + first.get().append.bytes() / BATCH_COST_BYTES);
            let take = |next: Waiting| {
                self.turns.borrow_mut().take(next.client(), next.turn);
                next
            };
            match (leader, route) {
                _ if self.blocked.borrow().blocks(&first.get().append) => {
                    self.blocked.borrow_mut().add(first.remove());
                }
                _ if !is_viable(first.get().target, leader) => {
                    take(first.remove())
                        .responder
                        .send(Err(self.refusal(lane.as_deref())));
                }
                (Some(lane), _) if is_clear && lane.takes(&first.get().append) => {
                    let next = take(first.remove());
                    self.write(next.append, next.responder);
                }
                (Some(lane), _) if is_clear && lane.takes_without_rows() => {
                    let mut blocked = self.blocked.borrow_mut();
                    blocked.awaits_index = true;
                    blocked.add(first.remove());
                }
                (_, Some(route))
                    if (is_clear || forwarded.to == Some(route))
                        && forwarded.bytes < FORWARDED_BYTES_MAX =>
                {
                    self.forward(&mut forwarded, route, take(first.remove()));
                }
                _ => return,
            }
            if moved >= APPENDS_PER_STEP {
                if is_slice_spent() {
                    return self.work.raise();
                }
                moved = 0;
            }
        }
    }

    /// Refuses what has waited too long or can no longer be served here, and gives up on a deposed
    /// leader. It is called when the view or the leadership changes, and on a timer.
    pub fn review(&self) {
        if self.backlog() == 0 {
            return;
        }
        let (now, lane, route) = (self.context.host.now(), self.lane(), self.route());
        let has_leader =
            route.is_some() || lane.as_ref().is_some_and(|lane| lane.replica.is_leader());
        let outcome = Outcome::NotAccepted;
        let (patience, late) = match has_leader {
            true => (
                self.context.options.request_timeout,
                Error::Timeout { outcome },
            ),
            false if self.context.is_stopping.get() => {
                (Duration::ZERO, Error::ShuttingDown { outcome })
            }
            false => (LEADERLESS_MAX, self.refusal(lane.as_deref())),
        };
        let is_hopeless = |waiting: &Waiting| !is_viable(waiting.target, lane.as_deref());
        for queue in [
            &mut *self.queue.borrow_mut(),
            &mut self.blocked.borrow_mut().appends,
        ] {
            for (turn, waiting) in
                queue.extract_if(.., |_, it| is_hopeless(it) || now >= it.since + patience)
            {
                self.turns.borrow_mut().take(waiting.client(), turn);
                let error = match is_hopeless(&waiting) {
                    true => self.refusal(lane.as_deref()),
                    false => late.clone(),
                };
                waiting.responder.send(Err(error));
            }
        }
        let mut forwarded = self.forwarded.borrow_mut();
        if let Some((node, _)) = forwarded.to.filter(|to| Some(*to) != route)
            && now >= *forwarded.deposed.get_or_insert(now) + DEPOSED_GRACE
        {
            self.context.abandon_calls(node, self.channel());
        }
        drop(forwarded);
        self.pump();
    }

    fn channel(&self) -> Channel {
        Channel {
            group: self.id,
            traffic: Traffic::Calls,
        }
    }

    fn forward(&self, forwarded: &mut Forwarded, (node, term): Route, mut waiting: Waiting) {
        let (parts, bodies) = encode_forwarded(term, &mut waiting.append);
        let timeout = self.context.options.request_timeout;
        let answer = self
            .context
            .call((node, self.channel()), Op::APPEND, parts, timeout);
        self.context.forwarded_appends.add(1);
        (forwarded.to, forwarded.deposed) = (Some((node, term)), None);
        forwarded.bytes += bodies.iter().map(Bytes::len).sum::<usize>();
        forwarded.unanswered.push_back(Sent {
            waiting,
            bodies,
            answer,
        });
        self.work.raise();
    }

    /// Passes the leader's answers on, in order, and moves the queue on.
    fn poll_answers(&self, cx: &mut TaskContext<'_>) -> Poll<()> {
        self.work.watch(cx);
        let mut forwarded = self.forwarded.borrow_mut();
        while let Some(Sent { answer, .. }) = forwarded.unanswered.front_mut()
            && let Poll::Ready(result) = Pin::new(answer).poll(cx)
            && let Some(Sent {
                mut waiting,
                bodies,
                ..
            }) = forwarded.unanswered.pop_front()
        {
            forwarded.bytes -= bodies.iter().map(Bytes::len).sum::<usize>();
            match result {
                Err(error) if error == Error::not_leader(self.id) => {
                    self.spent
                        .set(forwarded.to.zip(Some(self.context.host.now())));
                    for (batch, body) in waiting.append.batches.iter_mut().zip(bodies) {
                        batch.bytes = body.into();
                    }
                    forwarded.refused.push(waiting);
                }
                result => waiting.responder.send(result.map(|(written, _)| written)),
            }
        }
        if forwarded.unanswered.is_empty() {
            let refused = std::mem::take(&mut *forwarded).refused.into_iter();
            self.queue
                .borrow_mut()
                .extend(refused.map(|it| (it.turn, it)));
        }
        drop(forwarded);
        self.pump();
        Poll::Pending
    }
}

/// What an append with batches of these sizes counts as in taking turns.
fn cost(sizes: impl Iterator<Item = usize>) -> usize {
    sizes.map(|bytes| bytes + BATCH_COST_BYTES).sum()
}

/// Whether an append can still be served, here or by forwarding.
fn is_viable(target: Target, lane: Option<&Lane>) -> bool {
    let leader = lane
        .map(|lane| &lane.replica)
        .filter(|replica| replica.is_leader());
    match target {
        Target::Forward => true,
        Target::Local => leader.is_some(),
        Target::Term(term) => leader.is_some_and(|leader| leader.term() == term),
    }
}

impl LaneListener for AppendQueue {
    fn term_changed(&self) {
        self.review();
    }

    fn progressed(&self) {
        self.pump();
    }
}
