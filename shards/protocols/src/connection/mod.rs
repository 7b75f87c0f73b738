//! One client connection, in any protocol: frames in, admission by bytes, replies out in order.
//!
//! - A frame's header is always read. A large frame reserves its whole size before its body is.
//! - Until its client has logged in, a connection takes only small frames, under a deadline.
//! - A full budget or pipeline, or a spent write quota, stops the reading; nothing else grows.
//! - A connection whose requests keep going to one other shard moves there, once it has nothing
//!   outstanding.

mod counters;
mod input;
pub mod listen;
mod login;
mod output;
mod session;
mod socket;

use std::io;
use std::rc::Rc;
use std::time::Duration;

use futures_lite::future::{or, pending, poll_fn, yield_now};
use millrace_broker::api::limits::{DECOMPRESSED_KEY, FRAME_KEY};
use millrace_runtime::{Permit, Task};

use input::SMALL_BYTES;
use output::{Pipeline, QUERY_WEIGHT};

pub use counters::Counters;
pub use input::Input;
pub use login::Transport;
pub use output::{Reply, Then};
pub use session::{Connections, Session};
pub use socket::Socket;

/// Stands for a request's bookkeeping, which small frames would otherwise get for nothing.
const REQUEST_OVERHEAD_BYTES: usize = 512;
const SMALL_COST_MAX: usize = SMALL_BYTES + REQUEST_OVERHEAD_BYTES;
/// Stock clients' requests stay within this on their default settings.
const ORDINARY_BYTES: usize = (1 << 20) + (128 << 10);
/// A connection that always has input gives way after this much, so that flushes are cut.
const TURN_BYTES: usize = 256 * 1024;
/// How long a closing connection discards input, so that no reset overtakes its last replies.
const LINGER: Duration = Duration::from_millis(200);

/// A breach of the protocol, which closes the connection. It is logged, never sent.
#[derive(Debug)]
pub struct Violation(pub String);

impl<E: std::error::Error> From<E> for Violation {
    fn from(error: E) -> Self {
        Self(error.to_string())
    }
}

/// What a client whose first bytes do not suit the port is likely to be speaking.
pub fn guess_protocol(start: &[u8; 4]) -> &'static str {
    match start {
        &millrace_wire::v2::frame::MAGIC => "Wire v2 (it has its own port, broker.listen)",
        [0x16, 3, ..] => "TLS",
        [0, ..] => "Kafka (it has its own port, broker.kafka_listen)",
        b"GET " | b"POST" | b"PUT " | b"HEAD" | b"PRI " => "HTTP",
        _ => "an unknown protocol",
    }
}

/// The size of the frame at the front of the input.
#[derive(Clone, Copy)]
pub struct Frame {
    /// With its header.
    pub bytes: usize,
    /// The memory that decoding it takes beyond that.
    pub expanded_bytes: usize,
}

/// What an adapter makes of a request. Its reply is polled once those before it have been.
pub enum Step {
    /// Already handed to its lanes, whose answers hold the request's permit.
    Write(Task<Reply>),
    /// Starts when its reply is polled. Later writes do not wait for it.
    Query(Task<Reply>),
    /// Like a query, but no later request starts before it is answered.
    Barrier(Task<Reply>),
}

/// Why a frame is not read.
#[derive(Clone, Copy)]
pub enum Unread {
    /// It could never fit in this many bytes. The key names the limit.
    TooLarge(&'static str, usize),
    /// It is not small, and its client has yet to log in.
    Anonymous,
}

/// One connection's protocol. It moves between cores with its connection.
pub trait Adapter: Send + 'static {
    /// The size of the next frame, or `None` until `unread` holds enough of it to tell.
    fn measure(&self, unread: &[u8]) -> Result<Option<Frame>, Violation>;

    /// Whether the client owes no handshake of the protocol's own.
    fn has_greeted(&self) -> bool;

    /// The answer to a frame whose body is discarded. `unread` holds its first 8 KiB, or all of it.
    fn refuse(&self, unread: &[u8], why: Unread) -> Result<Reply, Violation>;

    /// Starts on one whole frame. The next is not read until this returns.
    fn serve(
        &mut self,
        session: &Rc<Session>,
        frame: &[u8],
        permit: &Rc<Permit>,
    ) -> impl Future<Output = Result<Step, Violation>>;
}

enum End {
    Closed,
    Violation(Violation),
    Moving(usize),
}

impl From<io::Error> for End {
    fn from(_: io::Error) -> Self {
        Self::Closed
    }
}

impl From<Violation> for End {
    fn from(violation: Violation) -> Self {
        Self::Violation(violation)
    }
}

/// Serves a connection until it ends, or until it should move to the shard that is returned.
pub async fn serve<A: Adapter>(
    session: &Rc<Session>,
    socket: &Socket,
    adapter: &mut A,
    input: &mut Input,
) -> Option<usize> {
    let (watch, pipeline) = (&session.watch, Pipeline::default());
    let mut reader = Reader {
        session,
        socket,
        pipeline: &pipeline,
        input,
        was_paused: false,
    };
    let mut moving = None;
    let read = async {
        let stopped = async {
            session.control.stop().wait().await;
            End::Closed
        };
        match or(stopped, reader.run(adapter)).await {
            End::Moving(shard) => moving = Some(shard),
            End::Closed => {}
            End::Violation(Violation(cause)) => {
                session.counters().protocol_violations.add(1);
                tracing::warn!(peer = %session.peer, cause, "closing a connection");
            }
        }
        watch.frame_since.set(None);
        watch.body_since.set(None);
        session.control.hang_up();
        pipeline.end();
        pending().await
    };
    let aborted = async {
        watch.abort.wait().await;
        let cause = watch.abort_reason.get();
        tracing::debug!(peer = %session.peer, cause, "closing a connection");
    };
    or(aborted, or(read, pipeline.drain(session, socket))).await;

    if moving.is_none() && !watch.abort.is_raised() && !input.has_ended() {
        let discard = async {
            let mut unwanted = vec![0; SMALL_BYTES];
            let mut open = socket.close().await.is_ok();
            while open {
                open = matches!(
                    poll_fn(|cx| socket.poll_read(cx, &mut unwanted)).await,
                    Ok(1..)
                );
                yield_now().await;
            }
        };
        or(session.connections.api.host().sleep(LINGER), discard).await;
    }
    moving
}

struct Reader<'a> {
    session: &'a Rc<Session>,
    socket: &'a Socket,
    pipeline: &'a Pipeline,
    input: &'a mut Input,
    /// Whether a write quota has kept the next request waiting.
    was_paused: bool,
}

impl Reader<'_> {
    async fn run(&mut self, adapter: &mut impl Adapter) -> End {
        let mut turn_bytes = 0;
        loop {
            match self.serve_one(adapter).await {
                Ok(bytes) => turn_bytes += bytes + REQUEST_OVERHEAD_BYTES,
                Err(end) => return end,
            }
            if turn_bytes >= TURN_BYTES {
                turn_bytes = 0;
                yield_now().await;
            }
        }
    }

    /// Starts on the next request, and returns its size.
    async fn serve_one(&mut self, adapter: &mut impl Adapter) -> Result<usize, End> {
        let (session, connections) = (self.session, &self.session.connections);
        let since = &session.watch.stranger_since;
        let is_stranger = !adapter.has_greeted() || session.must_log_in();
        since.set(since.get().or(session.now()).filter(|_| is_stranger));
        let frame = loop {
            match adapter.measure(self.input.unread())? {
                Some(frame) => break frame,
                None => self.fill_small().await?,
            }
        };
        if let Some(shard) = session.destination()
            && !self.pipeline.has_queries()
        {
            self.pipeline.until(Pipeline::is_empty).await;
            return Err(End::Moving(shard));
        }
        session.control.note_arrival(self.pipeline.depth());
        let cost = frame.bytes + frame.expanded_bytes;
        let is_small = cost <= SMALL_BYTES;
        if let Some(why) = self.judge(frame) {
            return self.discard(adapter, frame, why).await;
        }
        while frame.bytes <= SMALL_BYTES && self.input.unread().len() < frame.bytes {
            self.fill_small().await?;
        }
        session.watch.frame_since.set(None);
        session.watch.idle_since.set(None);
        self.wait_for_pipeline(|pipeline| !pipeline.is_full()).await;
        let reserved = cost + REQUEST_OVERHEAD_BYTES;
        let budget = match cost {
            ..=SMALL_BYTES => &connections.arrived,
            ..=ORDINARY_BYTES if !connections.requests.has_room(reserved) => &connections.ordinary,
            _ => &connections.requests,
        };
        let permit = Rc::new(budget.reserve(reserved).await);
        self.input.widen(frame.bytes, &connections.spares);
        while self.input.unread().len() < frame.bytes {
            session.watch.body_since.set(session.now());
            self.fill().await?;
        }
        session.watch.frame_since.set(None);
        session.watch.body_since.set(None);

        session.counters().requests.add(1);
        session.counters().received_bytes.add(frame.bytes as u64);
        if std::mem::take(&mut self.was_paused) && self.socket.is_closed_by_peer() {
            session.control.note_given_up();
        }
        let bytes = &self.input.unread()[..frame.bytes];
        let step = adapter.serve(session, bytes, &permit).await?;
        // The request may have logged in, and may be a stream that no other follows.
        if is_stranger && adapter.has_greeted() && !session.must_log_in() {
            since.set(None);
        }
        session.watch.idle_since.set(None);
        let throttle = session.control.take_throttle();
        self.input.consume(frame.bytes, &connections.spares);
        // The pipeline's length bounds small queries, so a long poll need hold no budget.
        let permit = Some(permit).filter(|_| !is_small);
        let is_barrier = matches!(step, Step::Barrier(_));
        match step {
            Step::Write(reply) => {
                drop(permit);
                self.pipeline.push(reply, 1);
            }
            Step::Query(reply) | Step::Barrier(reply) => {
                let reply = async move {
                    // Held while it queues. One running query is the connection's own allowance.
                    drop(permit);
                    reply.await
                };
                self.pipeline.push(Box::pin(reply), QUERY_WEIGHT);
            }
        }
        if let Some(until) = throttle {
            self.pause_until(until).await;
        }
        if is_barrier {
            self.wait_for_pipeline(Pipeline::is_empty).await;
        }
        Ok(frame.bytes)
    }

    /// Reads nothing meanwhile, for a write quota. Replies leave as usual: one that was held back
    /// would make its client time out, and send again what is stored.
    async fn pause_until(&mut self, until: Duration) {
        let session = self.session;
        let stay_busy = async {
            self.pipeline.until(Pipeline::is_empty).await;
            session.watch.idle_since.set(None);
            pending().await
        };
        or(session.control.pause_until(until), stay_busy).await;
        if self.pipeline.is_empty() {
            session.watch.idle_since.set(session.now());
        }
        self.was_paused = true;
    }

    fn judge(&self, frame: Frame) -> Option<Unread> {
        let (session, options) = (self.session, self.session.connections.api.options());
        let cost = frame.bytes + frame.expanded_bytes;
        if cost > SMALL_BYTES && session.must_log_in() {
            session.control.note_denial();
            return Some(Unread::Anonymous);
        }
        let expanded_bytes_max = options.decompressed_bytes_max.unwrap_or(usize::MAX);
        let limits = [
            (FRAME_KEY, frame.bytes, options.frame_bytes_max),
            (DECOMPRESSED_KEY, frame.expanded_bytes, expanded_bytes_max),
            ("broker.memory", cost, session.connections.requests.limit()),
        ];
        let (key, _, bytes_max) = limits.into_iter().find(|(_, bytes, most)| bytes > most)?;
        session.counters().oversized_requests.add(1);
        session.connections.api.limits().note(key);
        Some(Unread::TooLarge(key, bytes_max))
    }

    /// Reads on meanwhile, as far as the small buffer allows, to notice a client that leaves.
    async fn wait_for_pipeline(&mut self, reached: impl Fn(&Pipeline) -> bool) {
        let notice_hangup = async {
            while !self.input.is_full() {
                if self.input.fill(self.socket).await.is_err() {
                    self.session.control.hang_up();
                    break;
                }
            }
            pending().await
        };
        or(self.pipeline.until(reached), notice_hangup).await;
    }

    async fn fill_small(&mut self) -> io::Result<()> {
        match self.input.unread() {
            [] => self.input.fill(self.socket).await,
            _ => self.fill().await,
        }
    }

    /// Reads more of a frame that has begun, under its deadline.
    async fn fill(&mut self) -> io::Result<()> {
        let since = &self.session.watch.frame_since;
        since.set(since.get().or(self.session.now()));
        self.input.fill(self.socket).await
    }

    async fn discard(
        &mut self,
        adapter: &impl Adapter,
        frame: Frame,
        why: Unread,
    ) -> Result<usize, End> {
        let connections = &self.session.connections;
        while self.input.unread().len() < frame.bytes.min(SMALL_BYTES) {
            self.fill().await?;
        }
        let reply = adapter.refuse(self.input.unread(), why)?;
        let mut left = frame.bytes;
        loop {
            let bytes = left.min(self.input.unread().len());
            self.input.consume(bytes, &connections.spares);
            left -= bytes;
            if left == 0 {
                break;
            }
            self.fill().await?;
            yield_now().await;
        }
        self.session.watch.frame_since.set(None);
        self.wait_for_pipeline(|pipeline| !pipeline.is_full()).await;
        self.pipeline.push(Box::pin(async { reply }), 1);
        Ok(frame.bytes)
    }
}
