//! The ordered queue of appends into one lane, whichever node leads it.
//!
//! Appends go through one queue, so they keep their order across a change of leader: into the local
//! lane while it serves and has room, or on to the leader if they may be forwarded. Nothing goes to
//! a new leader until the old one has answered, or is given up on. The queue holds only requests
//! that admission has counted, here or on the node that forwarded them.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::future::poll_fn;
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context as TaskContext, Poll};
use std::time::Duration;

use bytes::Bytes;
use millrace_model::batch::{Batch, SPARE_BYTES};
use millrace_replication::cluster::{Channel, Context, Op, Traffic, decode, encode};
use millrace_replication::{Answer, Responder};
use millrace_runtime::Signal;
use millrace_state::{Error, LaneId, NodeId, Outcome};

use crate::lane::{Append, Lane, LaneListener, Written};

/// The most that is forwarded and unanswered, beyond one append.
const FORWARDED_BYTES_MAX: usize = 4 << 20;
/// How long a deposed leader has to answer before its appends count as unknown.
const DEPOSED_GRACE: Duration = Duration::from_millis(150);
/// How long an append waits for its lane to have a leader.
const LEADERLESS_MAX: Duration = Duration::from_secs(3);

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
    fn write(&self, append: Append, responder: Responder<Written>);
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
    target: Target,
    since: Duration,
    responder: Responder<Written>,
}

/// A leader and its term.
type Route = (NodeId, u64);

#[derive(Default)]
struct Forwarded {
    to: Option<Route>,
    /// In the order in which they were sent.
    unanswered: VecDeque<(Waiting, Answer<(Written, Bytes)>)>,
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
    queue: RefCell<VecDeque<Waiting>>,
    forwarded: RefCell<Forwarded>,
    /// A leader that has refused an append, and when. It gets no more for a while.
    spent: Cell<Option<(Route, Duration)>>,
    sent: Signal,
}

impl AppendQueue {
    pub fn new(context: Rc<Context>, id: LaneId) -> Rc<Self> {
        let queue = Rc::new(Self {
            id,
            context,
            lane: RefCell::default(),
            sink: RefCell::default(),
            queue: RefCell::default(),
            forwarded: RefCell::default(),
            spent: Cell::new(None),
            sent: Signal::default(),
        });
        if queue.context.is_clustered() {
            let own = queue.clone();
            queue
                .context
                .host
                .spawn(Box::pin(poll_fn(move |cx| own.poll_answers(cx))));
        }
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
        let sink = self.sink.borrow().clone();
        sink.expect("a lane has a sink").write(append, responder);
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

    pub fn append_forwarded(&self, term: u64, append: Append, responder: Responder<Written>) {
        tracing::debug!(lane = self.id.0, caller = ?append.caller, "forwarded append");
        self.admit(append, Target::Term(term), responder);
    }

    /// Appends that are not yet with a lane, or that a leader has yet to answer.
    pub fn backlog(&self) -> usize {
        let forwarded = self.forwarded.borrow();
        self.queue.borrow().len() + forwarded.unanswered.len() + forwarded.refused.len()
    }

    fn admit(&self, append: Append, target: Target, responder: Responder<Written>) {
        let lane = self.lane();
        if !is_viable(target, lane.as_deref()) {
            return responder.send(Err(self.refusal(lane.as_deref())));
        }
        match lane {
            Some(lane) if self.backlog() == 0 && lane.takes_append() => {
                self.write(append, responder)
            }
            lane => {
                lane.iter()
                    .for_each(|lane| _ = lane.counters.parked_appends.add(1));
                self.queue.borrow_mut().push_back(Waiting {
                    append,
                    target,
                    since: self.context.host.now(),
                    responder,
                });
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
        while let Some(next) = queue.pop_front() {
            match (leader, route) {
                _ if !is_viable(next.target, leader) => {
                    next.responder.send(Err(self.refusal(lane.as_deref())));
                }
                (Some(lane), _) if is_clear && lane.takes_append() => {
                    self.write(next.append, next.responder)
                }
                (_, Some(route))
                    if (is_clear || forwarded.to == Some(route))
                        && forwarded.bytes < FORWARDED_BYTES_MAX =>
                {
                    self.forward(&mut forwarded, route, next);
                }
                _ => return queue.push_front(next),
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
        for waiting in self.queue.take() {
            if !is_viable(waiting.target, lane.as_deref()) {
                waiting.responder.send(Err(self.refusal(lane.as_deref())));
            } else if now >= waiting.since + patience {
                waiting.responder.send(Err(late.clone()));
            } else {
                self.queue.borrow_mut().push_back(waiting);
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

    fn forward(&self, forwarded: &mut Forwarded, (node, term): Route, waiting: Waiting) {
        let batches = &waiting.append.batches;
        let sizes: Vec<usize> = batches.iter().map(|batch| batch.bytes.len()).collect();
        let mut parts = vec![encode(&(term, &waiting.append, &sizes))];
        parts.extend(
            batches
                .iter()
                .map(|batch| Bytes::copy_from_slice(&batch.bytes)),
        );
        let timeout = self.context.options.request_timeout;
        let answer = self
            .context
            .call((node, self.channel()), Op::APPEND, parts, timeout);
        self.context.forwarded_appends.add(1);
        (forwarded.to, forwarded.deposed) = (Some((node, term)), None);
        forwarded.bytes += waiting.append.bytes();
        forwarded.unanswered.push_back((waiting, answer));
        self.sent.raise();
    }

    /// Passes the leader's answers on, in order.
    fn poll_answers(&self, cx: &mut TaskContext<'_>) -> Poll<()> {
        self.sent.watch(cx);
        let mut forwarded = self.forwarded.borrow_mut();
        while let Some((_, answer)) = forwarded.unanswered.front_mut()
            && let Poll::Ready(result) = Pin::new(answer).poll(cx)
            && let Some((waiting, _)) = forwarded.unanswered.pop_front()
        {
            forwarded.bytes -= waiting.append.bytes();
            match result {
                Err(error) if error == Error::not_leader(self.id) => {
                    self.spent
                        .set(forwarded.to.zip(Some(self.context.host.now())));
                    forwarded.refused.push(waiting);
                }
                result => waiting.responder.send(result.map(|(written, _)| written)),
            }
        }
        if forwarded.unanswered.is_empty() {
            let refused = std::mem::take(&mut *forwarded).refused.into_iter();
            refused
                .rev()
                .for_each(|waiting| self.queue.borrow_mut().push_front(waiting));
        }
        drop(forwarded);
        self.pump();
        Poll::Pending
    }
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

/// The term and the append that another node forwarded, unless they are malformed.
pub fn decode_forwarded(request: &Bytes) -> Option<(u64, Append)> {
    let ((term, mut append, sizes), raw) = decode::<(u64, Append, Vec<usize>)>(request)?;
    let mut rest = &raw[..];
    for (batch, &bytes) in append.batches.iter_mut().zip(&sizes) {
        let parsed = Batch::parse_exact(rest.split_off(..bytes)?).ok()?;
        if batch.count == 0 || parsed.last_offset_delta() != batch.count - 1 {
            return None;
        }
        batch.bytes = Vec::with_capacity(bytes + SPARE_BYTES);
        batch.bytes.extend_from_slice(parsed.bytes());
    }
    let fits = sizes
        .iter()
        .all(|bytes| *bytes < millrace_io::ENTRY_BYTES_MAX / 2);
    (fits && !sizes.is_empty() && sizes.len() == append.batches.len()).then_some((term, append))
}

impl LaneListener for AppendQueue {
    fn term_changed(&self) {
        self.review();
    }

    fn progressed(&self) {
        self.pump();
    }
}
