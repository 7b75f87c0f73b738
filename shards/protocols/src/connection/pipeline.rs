//! The requests that a connection has yet to answer, and the limit on them.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;

use millrace_runtime::{Signal, Task};

use super::buffers::Held;
use super::reply::Reply;

/// What the ordered requests of a connection may weigh together.
const WEIGHT_MAX: usize = 1024;
const QUERY_WEIGHT: usize = 64;
/// A RocketMQ consumer keeps one waiting for each queue that it reads.
const UNORDERED_MAX: usize = 4096;
/// The room that an empty pipeline keeps.
const IDLE_CAPACITY: usize = 16;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Kind {
    Write,
    Query,
    Unordered,
}

/// An ordered reply.
pub(super) struct Queued {
    pub reply: Task<Reply>,
    pub kind: Kind,
    /// What its request holds outside the budgets.
    pub held: Held,
}

/// A connection's reader and writer share this and one task. The reader is polled first, so adding
/// a reply needs no wake-up.
#[derive(Default)]
pub(super) struct Pipeline {
    /// The ordered replies that the writer has not begun.
    ordered: RefCell<VecDeque<Queued>>,
    writes: Cell<usize>,
    queries: Cell<usize>,
    unordered: Cell<usize>,
    has_ended: Cell<bool>,
    /// Watched only while the reader waits for replies to leave.
    shrunk: Signal,
}

impl Pipeline {
    fn count_of(&self, kind: Kind) -> &Cell<usize> {
        match kind {
            Kind::Write => &self.writes,
            Kind::Query => &self.queries,
            Kind::Unordered => &self.unordered,
        }
    }

    /// Adds a reply that leaves after those before it.
    pub fn push(&self, reply: Task<Reply>, kind: Kind, held: Held) {
        assert!(
            kind != Kind::Unordered,
            "an unordered reply has its own task"
        );
        self.count_of(kind).update(|count| count + 1);
        self.ordered
            .borrow_mut()
            .push_back(Queued { reply, kind, held });
    }

    pub fn count_unordered(&self) {
        self.unordered.update(|count| count + 1);
    }

    /// The next ordered reply. Its request counts until [`Pipeline::finish`].
    pub fn pop(&self) -> Option<Queued> {
        let mut ordered = self.ordered.borrow_mut();
        let next = ordered.pop_front();
        if ordered.is_empty() {
            ordered.shrink_to(IDLE_CAPACITY);
        }
        next
    }

    pub fn finish(&self, kind: Kind) {
        let count = self.count_of(kind);
        assert!(count.get() > 0, "a request is answered once");
        count.set(count.get() - 1);
        self.shrunk.raise();
    }

    /// Notes that no more requests will be read.
    pub fn end(&self) {
        self.has_ended.set(true);
    }

    /// Whether the last request has been read and answered.
    pub fn is_done(&self) -> bool {
        self.has_ended.get() && self.is_empty()
    }

    pub fn is_full(&self) -> bool {
        self.writes.get() + self.queries.get() * QUERY_WEIGHT >= WEIGHT_MAX
            || self.unordered.get() >= UNORDERED_MAX
    }

    pub fn is_empty(&self) -> bool {
        !self.has_ordered() && self.unordered.get() == 0
    }

    pub fn has_ordered(&self) -> bool {
        self.writes.get() + self.queries.get() > 0
    }

    /// The ordered replies that wait behind the one being made.
    pub fn depth(&self) -> usize {
        self.ordered.borrow().len()
    }

    /// Whether any unanswered request may wait for long.
    pub fn may_wait_long(&self) -> bool {
        self.queries.get() + self.unordered.get() > 0
    }

    pub async fn until(&self, reached: impl Fn(&Self) -> bool) {
        while !reached(self) {
            self.shrunk.take().await;
        }
    }
}
