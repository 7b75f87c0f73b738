//! A connection's replies, which leave in the order of their requests.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::future::poll_fn;
use std::task::Poll;

use futures_lite::future::{poll_once, yield_now};
use millrace_runtime::{Permit, Signal, Task};
use millrace_wire::splice::Splices;

use super::input::SMALL_BYTES;
use super::{Session, Socket};

/// What a connection may have unanswered: this many writes, or a sixty-fourth as many queries.
const PIPELINE_MAX: usize = 1024;
pub(super) const QUERY_WEIGHT: usize = 64;
/// The kernel copies this much in about a tenth of a millisecond.
const SEND_BYTES_MAX: usize = 320 << 10;

/// Bytes to send, which may be none, and what follows them.
#[derive(Default)]
pub struct Reply {
    pub bytes: Vec<u8>,
    /// What `bytes` leaves out.
    pub splices: Splices,
    /// Held until the bytes are sent.
    pub permit: Option<Permit>,
    pub then: Then,
}

#[derive(Default)]
pub enum Then {
    /// The request is answered.
    #[default]
    Done,
    /// The same request has more to send.
    More(Task<Reply>),
    Close,
}

impl From<Vec<u8>> for Reply {
    fn from(bytes: Vec<u8>) -> Self {
        Self {
            bytes,
            ..Self::default()
        }
    }
}

/// The replies that a connection owes. Its reader and writer share one task, the reader polled
/// first, so adding a reply needs no wake-up.
#[derive(Default)]
pub(super) struct Pipeline {
    replies: RefCell<VecDeque<(Task<Reply>, usize)>>,
    weight: Cell<usize>,
    queries: Cell<usize>,
    ended: Cell<bool>,
    /// Watched only while the reader waits for replies to leave.
    shrunk: Signal,
}

impl Pipeline {
    pub fn push(&self, reply: Task<Reply>, weight: usize) {
        self.weight.set(self.weight.get() + weight);
        self.queries
            .set(self.queries.get() + usize::from(weight > 1));
        self.replies.borrow_mut().push_back((reply, weight));
    }

    pub fn end(&self) {
        self.ended.set(true);
    }

    pub fn is_full(&self) -> bool {
        self.weight.get() >= PIPELINE_MAX
    }

    pub fn is_empty(&self) -> bool {
        self.weight.get() == 0
    }

    /// The replies that wait behind the one being made.
    pub fn depth(&self) -> usize {
        self.replies.borrow().len()
    }

    /// Whether any unanswered request may wait for long.
    pub fn has_queries(&self) -> bool {
        self.queries.get() > 0
    }

    pub async fn until(&self, reached: impl Fn(&Self) -> bool) {
        while !reached(self) {
            self.shrunk.take().await;
        }
    }

    /// Sends every reply, until the reader has ended or one closes the connection.
    pub async fn drain(&self, session: &Session, socket: &Socket) {
        let mut writer = Writer {
            session,
            socket,
            gathered: Vec::new(),
            broken: false,
        };
        loop {
            let next = poll_fn(|_| match self.replies.borrow_mut().pop_front() {
                None if !self.ended.get() => Poll::Pending,
                next => Poll::Ready(next),
            });
            let Some((task, weight)) = next.await else {
                return;
            };
            if !writer.answer(task, weight > 1).await {
                return writer.flush().await;
            }
            if self.replies.borrow().is_empty() {
                writer.flush().await;
            }
            self.weight.set(self.weight.get() - weight);
            self.queries
                .set(self.queries.get() - usize::from(weight > 1));
            self.shrunk.raise();
            if self.is_empty() {
                session.watch.idle_since.set(session.now());
            }
        }
    }
}

struct Writer<'a> {
    session: &'a Session,
    socket: &'a Socket,
    /// Small replies that are ready together go out in one write.
    gathered: Vec<u8>,
    /// The client has gone. Its requests still run to their end.
    broken: bool,
}

impl Writer<'_> {
    /// Sends all of one request's reply, and says whether the connection goes on.
    async fn answer(&mut self, mut task: Task<Reply>, is_query: bool) -> bool {
        let listings = &self.session.connections.listings;
        if is_query && listings.used() > listings.limit() {
            self.flush().await;
            listings.reserve(0).await;
        }
        loop {
            let reply = match poll_once(&mut task).await {
                Some(reply) => reply,
                None => {
                    self.flush().await;
                    task.await
                }
            };
            let bytes = reply.bytes.len() + reply.splices.bytes();
            if self.gathered.len() + bytes > SMALL_BYTES {
                self.flush().await;
            }
            if bytes > SMALL_BYTES {
                let permit = reply.permit.unwrap_or_else(|| listings.charge(0));
                permit.resize(reply.bytes.capacity() + reply.splices.bytes());
                let pieces = reply.splices.pieces(&reply.bytes, 0);
                for slice in pieces.flat_map(|piece| piece.chunks(SEND_BYTES_MAX)) {
                    self.write(slice).await;
                    // A client that keeps up never blocks us, and must not keep the core.
                    yield_now().await;
                }
            } else if self.gathered.is_empty() {
                self.gathered = reply.bytes;
            } else {
                self.gathered.extend_from_slice(&reply.bytes);
            }
            match reply.then {
                Then::Done => return true,
                Then::More(more) => task = more,
                Then::Close => return false,
            }
        }
    }

    async fn flush(&mut self) {
        let gathered = std::mem::take(&mut self.gathered);
        self.write(&gathered).await;
        self.session.control.note_sent();
    }

    async fn write(&mut self, mut bytes: &[u8]) {
        let session = self.session;
        while !bytes.is_empty() && !self.broken {
            session.watch.write_since.set(session.now());
            match self.socket.write(bytes).await {
                Ok(written @ 1..) => {
                    session.counters().sent_bytes.add(written as u64);
                    bytes = &bytes[written..];
                }
                _ => {
                    self.broken = true;
                    session.control.hang_up();
                }
            }
        }
        session.watch.write_since.set(None);
    }
}
