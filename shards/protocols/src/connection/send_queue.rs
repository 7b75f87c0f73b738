//! Frames that leave in no particular order: unordered replies, and the server's own.
//!
//! Other tasks of the shard add to the queue. The connection's writer takes from it between frames.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::rc::Rc;
use std::task::{Context, Poll};

use futures_lite::future::or;
use millrace_runtime::{Broadcast, Permit, Signal, Task};

use super::reply::Reply;
use super::resources::Resources;

const PUSHED_FRAMES_MAX: usize = 256;
/// No frame is added once this much is queued, so a larger frame can still be pushed.
const PUSHED_BYTES_MAX: usize = 256 << 10;

/// Why a frame was not pushed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum PushError {
    /// Try again later, or give the frame up.
    #[error("the client has yet to read the frames that were pushed before")]
    Full,
    /// Drop the [`Pusher`].
    #[error("the connection is closed")]
    Closed,
}

/// Sends frames of the server's own on one connection, from any task of its shard. While one
/// exists, the connection stays on that shard. It does not keep the connection open.
pub struct Pusher(Rc<SendQueue>);

impl Pusher {
    /// Queues one whole frame. Pushed frames leave in their order, and never inside another frame.
    pub fn push(&self, frame: Vec<u8>) -> Result<(), PushError> {
        self.check_room()?;
        let queue = &self.0;
        queue.pushed_frames.update(|count| count + 1);
        queue.pushed_bytes.update(|bytes| bytes + frame.len());
        queue.add(frame.into(), FrameKind::Push);
        Ok(())
    }

    /// Fails if [`Pusher::push`] would now.
    pub fn check_room(&self) -> Result<(), PushError> {
        let queue = &self.0;
        if queue.refuses_pushes.get() {
            return Err(PushError::Closed);
        }
        let (frames, bytes) = (&queue.pushed_frames, &queue.pushed_bytes);
        if frames.get() >= PUSHED_FRAMES_MAX || bytes.get() >= PUSHED_BYTES_MAX {
            return Err(PushError::Full);
        }
        Ok(())
    }
}

impl Drop for Pusher {
    fn drop(&mut self) {
        self.0.pushers.update(|count| count - 1);
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum FrameKind {
    Reply,
    Push,
}

/// A reply that has not been polled, and what it holds until it is made.
type Unstarted = (Task<Reply>, Option<Rc<Permit>>);

/// A task's right to the oldest unstarted reply. Tasks do not run in the order of their spawning.
struct Claim(Option<Rc<SendQueue>>);

impl Claim {
    fn take(&mut self) -> Option<Unstarted> {
        self.0.take()?.unstarted.borrow_mut().pop_front()
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        self.take();
    }
}

pub(super) struct SendQueue {
    resources: Rc<Resources>,
    /// One for each [`Claim`].
    unstarted: RefCell<VecDeque<Unstarted>>,
    /// The pipeline's weight bounds the replies here, and [`Pusher::push`] the rest.
    ready: RefCell<VecDeque<(Reply, FrameKind)>>,
    added: Signal,
    pushed_frames: Cell<usize>,
    pushed_bytes: Cell<usize>,
    pushers: Cell<usize>,
    refuses_pushes: Cell<bool>,
    /// Cancels the replies that are still being made.
    closed: Broadcast,
}

impl SendQueue {
    pub fn new(resources: Rc<Resources>) -> Rc<Self> {
        Rc::new(Self {
            resources,
            unstarted: RefCell::default(),
            ready: RefCell::default(),
            added: Signal::default(),
            pushed_frames: Cell::new(0),
            pushed_bytes: Cell::new(0),
            pushers: Cell::new(0),
            refuses_pushes: Cell::new(false),
            closed: Broadcast::default(),
        })
    }

    pub fn pusher(self: &Rc<Self>) -> Pusher {
        self.pushers.update(|count| count + 1);
        Pusher(self.clone())
    }

    /// Whether a pushed frame is queued, or a task may push one.
    pub fn expects_pushes(&self) -> bool {
        self.pushers.get() > 0 || self.pushed_frames.get() > 0
    }

    /// Makes a reply in a task of its own, so that a wake-up polls no other. `permit` is held
    /// meanwhile. Replies begin in the order of these calls.
    pub fn spawn(self: &Rc<Self>, reply: Task<Reply>, permit: Option<Rc<Permit>>) {
        self.unstarted.borrow_mut().push_back((reply, permit));
        let mut claim = Claim(Some(self.clone()));
        let queue = self.clone();
        self.resources.api.host().spawn(Box::pin(async move {
            let make = async {
                let budgets = &queue.resources.budgets;
                if budgets.has_too_many_replies() {
                    budgets.replies.reserve(0).await;
                }
                let (reply, _permit) = claim.take().expect("each task has one reply");
                queue.add(reply.await, FrameKind::Reply);
            };
            or(queue.closed.wait(), make).await;
        }));
    }

    fn add(&self, mut reply: Reply, kind: FrameKind) {
        let replies = &self.resources.budgets.replies;
        let permit = reply.permit.get_or_insert_with(|| replies.charge(0));
        permit.resize(reply.bytes.capacity() + reply.splices.bytes());
        self.ready.borrow_mut().push_back((reply, kind));
        self.added.raise();
    }

    pub fn len(&self) -> usize {
        self.ready.borrow().len()
    }

    pub fn pop(&self) -> Option<(Reply, FrameKind)> {
        let (reply, kind) = self.ready.borrow_mut().pop_front()?;
        if kind == FrameKind::Push {
            self.pushed_frames.update(|count| count - 1);
            self.pushed_bytes.update(|bytes| bytes - reply.bytes.len());
        }
        Some((reply, kind))
    }

    /// Ready while the queue holds a frame.
    pub fn poll_ready(&self, cx: &Context<'_>) -> Poll<()> {
        if self.len() > 0 {
            return Poll::Ready(());
        }
        self.added.watch(cx);
        Poll::Pending
    }

    /// Frames that are queued already will still be sent.
    pub fn refuse_pushes(&self) {
        self.refuses_pushes.set(true);
    }

    /// Drops what is queued, and cancels the replies that are being made.
    pub fn close(&self) {
        self.refuse_pushes();
        self.closed.raise();
        while self.pop().is_some() {}
    }
}
