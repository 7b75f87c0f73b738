//! One client connection, in any protocol: frames in, admission by bytes, replies out in order.
//!
//! - A frame's header is always read. A large frame reserves its whole size before its body is.
//! - A full budget or pipeline stops the reading; nothing else grows.
//! - A connection whose requests keep going to one other shard moves there, once it has nothing
//!   outstanding.

mod input;
mod output;
mod session;

use std::cell::RefCell;
use std::future::poll_fn;
use std::io;
use std::pin::Pin;
use std::rc::Rc;
use std::time::Duration;

use futures_lite::future::{or, pending, yield_now};
use futures_lite::{AsyncRead, AsyncWrite};
use millrace_io::host::Task;

pub(crate) use input::Input;
use input::SMALL_BYTES;
use output::{Pipeline, QUERY_WEIGHT};
pub(crate) use output::{Reply, Then};
pub(crate) use session::{Affinity, Connections, Session};

use crate::budget::Permit;

/// Stands for a request's bookkeeping, which small frames would otherwise get for nothing.
const REQUEST_OVERHEAD_BYTES: usize = 512;
/// A connection that always has input gives way after this much, so that flushes are cut.
const TURN_BYTES: usize = 256 * 1024;
/// How long a closing connection discards input, so that no reset overtakes its last replies.
const LINGER: Duration = Duration::from_millis(200);

/// A breach of the protocol, which closes the connection. It is logged, never sent.
#[derive(Debug)]
pub(crate) struct Violation(pub String);

impl<E: std::error::Error> From<E> for Violation {
    fn from(error: E) -> Self {
        Self(error.to_string())
    }
}

/// What a client whose first bytes do not suit the port is likely to be speaking.
pub(crate) fn guess_protocol(start: &[u8; 4]) -> &'static str {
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
pub(crate) struct Frame {
    /// With its header.
    pub bytes: usize,
    /// The memory that decoding it takes beyond that.
    pub expanded_bytes: usize,
}

/// What an adapter makes of a request. Its reply is polled once those before it have been.
pub(crate) enum Step {
    /// Already handed to its lanes, whose answers hold the request's permit.
    Write(Task<Reply>),
    /// Starts when its reply is polled. Later writes do not wait for it.
    Query(Task<Reply>),
    /// Like a query, but no later request starts before it is answered.
    Barrier(Task<Reply>),
}

/// One connection's protocol. It moves between cores with its connection.
pub(crate) trait Adapter: Send + 'static {
    /// The size of the next frame, or `None` until `unread` holds enough of it to tell.
    fn measure(&self, unread: &[u8]) -> Result<Option<Frame>, Violation>;

    /// The answer to a frame that could never fit in `bytes_max`, whose body is then discarded.
    /// `unread` holds its first 8 KiB, or all of it.
    fn refuse(&self, unread: &[u8], bytes_max: usize) -> Result<Reply, Violation>;

    /// Starts on one whole frame. The next is not read until this returns.
    async fn serve(
        &mut self,
        session: &Rc<Session>,
        frame: &[u8],
        permit: &Rc<Permit>,
    ) -> Result<Step, Violation>;
}

/// A stream of bytes to and from a client.
pub(crate) trait Transport: AsyncRead + AsyncWrite + Unpin {}

impl<T: AsyncRead + AsyncWrite + Unpin> Transport for T {}

/// Lets a connection's reader and writer share its transport.
pub(crate) struct Socket(pub RefCell<Box<dyn Transport>>);

impl Socket {
    async fn read(&self, buffer: &mut [u8]) -> io::Result<usize> {
        poll_fn(|cx| Pin::new(&mut **self.0.borrow_mut()).poll_read(cx, buffer)).await
    }

    async fn write(&self, bytes: &[u8]) -> io::Result<usize> {
        poll_fn(|cx| Pin::new(&mut **self.0.borrow_mut()).poll_write(cx, bytes)).await
    }

    async fn close(&self) -> io::Result<()> {
        poll_fn(|cx| Pin::new(&mut **self.0.borrow_mut()).poll_close(cx)).await
    }
}

enum End {
    Closed,
    Violation(Violation),
    Moving(usize, Affinity),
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
pub(crate) async fn serve<A: Adapter>(
    session: &Rc<Session>,
    socket: &Socket,
    adapter: &mut A,
    input: &mut Input,
) -> Option<(usize, Affinity)> {
    let (watch, pipeline) = (&session.watch, Pipeline::default());
    let mut reader = Reader {
        session,
        socket,
        pipeline: &pipeline,
        input,
    };
    let mut moving = None;
    let read = async {
        let stopped = async {
            watch.stop.wait().await;
            End::Closed
        };
        match or(stopped, reader.run(adapter)).await {
            End::Moving(shard, affinity) => moving = Some((shard, affinity)),
            End::Closed => {}
            End::Violation(Violation(cause)) => {
                session.shard.counters.protocol_violations.add(1);
                tracing::warn!(peer = %session.peer, cause, "closing a connection");
            }
        }
        watch.frame_since.set(None);
        watch.body_since.set(None);
        watch.hangup.raise();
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
                open = matches!(socket.read(&mut unwanted).await, Ok(1..));
                yield_now().await;
            }
        };
        or(session.shard.host.sleep(LINGER), discard).await;
    }
    moving
}

struct Reader<'a> {
    session: &'a Rc<Session>,
    socket: &'a Socket,
    pipeline: &'a Pipeline,
    input: &'a mut Input,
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
        let frame = loop {
            match adapter.measure(self.input.unread())? {
                Some(frame) => break frame,
                None => self.fill_small().await?,
            }
        };
        if let Some((shard, affinity)) = session.destination()
            && !self.pipeline.has_queries()
        {
            self.pipeline.until(Pipeline::is_empty).await;
            return Err(End::Moving(shard, affinity));
        }
        let cost = frame.bytes + frame.expanded_bytes;
        let is_small = cost <= SMALL_BYTES;
        let budget = match is_small {
            true => &connections.arrived,
            false => &connections.requests,
        };
        if cost > budget.limit() {
            return self.discard(adapter, frame).await;
        }
        while frame.bytes <= SMALL_BYTES && self.input.unread().len() < frame.bytes {
            self.fill_small().await?;
        }
        session.watch.frame_since.set(None);
        session.watch.idle_since.set(None);
        self.wait_for_pipeline(|pipeline| !pipeline.is_full()).await;
        let permit = Rc::new(budget.reserve(cost + REQUEST_OVERHEAD_BYTES).await);
        self.input.widen(frame.bytes, &connections.spares);
        while self.input.unread().len() < frame.bytes {
            session.watch.body_since.set(session.now());
            self.fill().await?;
        }
        session.watch.frame_since.set(None);
        session.watch.body_since.set(None);

        session.shard.counters.requests.add(1);
        session
            .shard
            .counters
            .received_bytes
            .add(frame.bytes as u64);
        let bytes = &self.input.unread()[..frame.bytes];
        let step = adapter.serve(session, bytes, &permit).await?;
        self.input.consume(frame.bytes, &connections.spares);
        // The pipeline's length bounds small queries, so a long poll need hold no budget.
        let permit = (!is_small).then_some(permit);
        let is_barrier = matches!(step, Step::Barrier(_));
        match step {
            Step::Write(reply) => self.pipeline.push(reply, 1),
            Step::Query(reply) | Step::Barrier(reply) => {
                let reply = async move {
                    // Held while it queues. One running query is the connection's own allowance.
                    drop(permit);
                    reply.await
                };
                self.pipeline.push(Box::pin(reply), QUERY_WEIGHT);
            }
        }
        if is_barrier {
            self.wait_for_pipeline(Pipeline::is_empty).await;
        }
        Ok(frame.bytes)
    }

    /// Reads on meanwhile, as far as the small buffer allows, to notice a client that leaves.
    async fn wait_for_pipeline(&mut self, reached: impl Fn(&Pipeline) -> bool) {
        let notice_hangup = async {
            while !self.input.is_full() {
                if self.input.fill(self.socket).await.is_err() {
                    self.session.watch.hangup.raise();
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

    async fn discard(&mut self, adapter: &impl Adapter, frame: Frame) -> Result<usize, End> {
        let connections = &self.session.connections;
        while self.input.unread().len() < frame.bytes.min(SMALL_BYTES) {
            self.fill().await?;
        }
        self.session.shard.counters.oversized_requests.add(1);
        let reply = adapter.refuse(self.input.unread(), connections.requests.limit())?;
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
