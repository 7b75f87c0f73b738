//! What the streams of one connection share. They and the connection's task are on one shard.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::time::Duration;

use millrace_broker::api::Pause;
use millrace_runtime::{Budget, Mutex, MutexGuard, Signal};
use slab::Slab;

use crate::connection::buffers::Held;
use crate::connection::{Connections, Session};

/// What a connection may send ahead of its admission, on all its streams.
pub(super) const CONNECTION_WINDOW_BYTES: usize = 1 << 20;
/// What a connection may have reserved for messages that have yet to come. A larger one comes alone.
const ARRIVING_BYTES_MAX: usize = 2 << 20;
/// No call starts while this much of the replies is unsent.
const UNSENT_BYTES_MAX: usize = 4 << 20;

/// The stream cannot go on: its client has reset it, or the connection is closing.
#[derive(Clone, Copy, Debug)]
pub struct Cut;

impl From<h2::Error> for Cut {
    fn from(_: h2::Error) -> Self {
        Self
    }
}

pub struct Link {
    pub session: Rc<Session>,
    pub(super) connections: Rc<Connections>,
    /// Wakes the connection's task.
    pub(super) changed: Signal,
    pub(super) arriving: Rc<Budget>,
    /// Whether the client has sent a large message to its end.
    pub(super) is_proven: Cell<bool>,
    /// Bytes that have come, and that their streams have yet to admit.
    pub(super) unadmitted_bytes: Cell<usize>,
    /// Replies that hold budget which others need, for want of room on disk.
    pub(super) stuck_replies: Cell<usize>,
    line: Mutex,
    paused_until: Cell<Duration>,
    calls: Cell<usize>,
    /// When each stream that waits for bytes of a request began to.
    owed: RefCell<Slab<Duration>>,
    /// How many of those hold budget.
    owed_with_budget: Cell<usize>,
    unsent_bytes: Cell<usize>,
    sent: Signal,
}

/// The front of a connection's line. Its calls pass it one at a time, in the order that they came.
pub struct Turn<'a> {
    link: &'a Link,
    _first: MutexGuard,
}

impl Turn<'_> {
    /// Lets the next call in, once this one has shown its credentials. If it has logged in a user who
    /// has too many connections, that closes this one.
    pub async fn end(self) -> Result<(), Cut> {
        let (connections, session) = (&self.link.connections, &self.link.session);
        if session.place.borrow().is_none() && !session.must_log_in() {
            // Boxed, or every call would carry room for it.
            if !Box::pin(connections.give_place(session)).await {
                session.timeouts.expired.raise();
                return Err(Cut);
            }
        }
        let since = &session.timeouts.handshake_since;
        since.set((since.get().or(session.now())).filter(|_| session.must_log_in()));
        Ok(())
    }
}

/// Keeps a connection from being idle.
pub struct Busy<'a>(&'a Link);

impl Drop for Busy<'_> {
    fn drop(&mut self) {
        let link = self.0;
        link.calls.update(|count| count - 1);
        if link.calls.get() == 0 {
            link.session.timeouts.idle_since.set(link.session.now());
        }
    }
}

/// Holds the client to a deadline for the rest of a request.
pub(super) struct Owed {
    link: Rc<Link>,
    key: usize,
    has_budget: bool,
}

impl Owed {
    pub fn note_progress(&self) {
        if self.has_budget {
            let session = &self.link.session;
            session.timeouts.body_since.set(session.now());
        }
    }
}

impl Drop for Owed {
    fn drop(&mut self) {
        let (link, timeouts) = (&self.link, &self.link.session.timeouts);
        let mut owed = link.owed.borrow_mut();
        owed.remove(self.key);
        (timeouts.frame_since).set(owed.iter().map(|(_, since)| *since).min());
        (link.owed_with_budget).update(|count| count - usize::from(self.has_budget));
        if link.owed_with_budget.get() == 0 {
            timeouts.body_since.set(None);
        }
    }
}

/// Bytes of a reply that the socket has yet to take. The client is under a deadline while there are any.
pub(super) struct Unsent {
    link: Rc<Link>,
    bytes: usize,
}

impl Unsent {
    /// Moves `bytes` of them to a count of their own.
    pub fn split(&mut self, bytes: usize) -> Self {
        self.bytes -= bytes;
        let link = self.link.clone();
        Self { link, bytes }
    }
}

impl Drop for Unsent {
    fn drop(&mut self) {
        let (link, session) = (&self.link, &self.link.session);
        link.unsent_bytes.update(|bytes| bytes - self.bytes);
        let is_behind = link.unsent_bytes.get() > 0;
        (session.timeouts.write_since).set(session.now().filter(|_| is_behind));
        link.sent.raise();
    }
}

impl Link {
    pub(super) fn new(connections: Rc<Connections>, session: Rc<Session>) -> Rc<Self> {
        Rc::new(Self {
            session,
            connections,
            changed: Signal::default(),
            arriving: Budget::new(ARRIVING_BYTES_MAX),
            is_proven: Cell::new(false),
            unadmitted_bytes: Cell::new(0),
            stuck_replies: Cell::new(0),
            line: Mutex::default(),
            paused_until: Cell::default(),
            calls: Cell::new(0),
            owed: RefCell::default(),
            owed_with_budget: Cell::new(0),
            unsent_bytes: Cell::new(0),
            sent: Signal::default(),
        })
    }

    /// Waits until the connection may start another call.
    pub async fn turn(&self) -> Turn<'_> {
        let (session, first) = (&self.session, self.line.lock().await);
        while self.unsent_bytes.get() > UNSENT_BYTES_MAX {
            self.sent.take().await;
        }
        loop {
            // It is kept, since this call may be cancelled while it waits.
            if let Some(Pause { until, .. }) = session.control.take_pause() {
                self.paused_until.set(until);
            }
            let until = self.paused_until.get();
            if until.is_zero() {
                break;
            }
            Box::pin(session.control.pause_until(until)).await;
            self.paused_until.take();
        }
        session
            .control
            .note_arrival(self.calls.get().saturating_sub(1));
        Turn {
            link: self,
            _first: first,
        }
    }

    /// Hold the result while a request is served. A stream that is only open does not count, or a client
    /// that vanished would stay for ever.
    pub fn busy(&self) -> Busy<'_> {
        self.calls.update(|count| count + 1);
        self.session.timeouts.idle_since.set(None);
        Busy(self)
    }

    /// Resolves once the broker is stopping, or the connection is to close for another reason.
    pub async fn stopping(&self) {
        self.session.control.stop().wait().await;
    }

    /// The window that the connection should have. Streams that wait for their turn may use it up, but not
    /// while another is owed bytes: it may hold what they wait for.
    pub(super) fn window_bytes(&self) -> usize {
        let unadmitted = self.unadmitted_bytes.get();
        match unadmitted > CONNECTION_WINDOW_BYTES / 2 && !self.owed.borrow().is_empty() {
            true => CONNECTION_WINDOW_BYTES + unadmitted,
            false => CONNECTION_WINDOW_BYTES,
        }
    }

    /// Has the connection's task look at the window again, if that may be needed.
    pub(super) fn review_window(&self) {
        if self.window_bytes() > CONNECTION_WINDOW_BYTES {
            self.changed.raise();
        }
    }

    pub(super) fn owe(self: &Rc<Self>, has_budget: bool) -> Owed {
        let (session, timeouts) = (&self.session, &self.session.timeouts);
        let now = session.resources.coarse_now.get();
        let key = self.owed.borrow_mut().insert(now);
        timeouts.frame_since.update(|since| since.or(Some(now)));
        if has_budget {
            self.owed_with_budget.update(|count| count + 1);
            timeouts.body_since.update(|since| since.or(Some(now)));
        }
        self.review_window();
        Owed {
            link: self.clone(),
            key,
            has_budget,
        }
    }

    pub(super) fn count_unsent(self: &Rc<Self>, bytes: usize) -> Unsent {
        let session = &self.session;
        self.unsent_bytes.update(|all| all + bytes);
        (session.timeouts.write_since).update(|since| since.or(session.now()));
        let link = self.clone();
        Unsent { link, bytes }
    }

    /// Counts `bytes` among the connection's buffers.
    pub fn hold(&self, bytes: usize) -> Held {
        self.session.hold(bytes)
    }
}
