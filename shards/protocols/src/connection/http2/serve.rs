//! Runs one HTTP/2 connection, starts a task for each of its streams, and closes it.

use std::cell::Cell;
use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::rc::Rc;
use std::task::{Context, Poll};

use futures_lite::future::or;
use h2::server::{Builder, Connection, SendResponse};
use h2::{Reason, RecvStream};
use http::Request;
use http::request::Parts;
use millrace_broker::api::Routing;
use millrace_runtime::{Broadcast, Task};

use super::incoming::Incoming;
use super::io::Io;
use super::link::{CONNECTION_WINDOW_BYTES, Link};
use super::outgoing::{Chunk, Outgoing};
use crate::connection::serve::linger;
use crate::connection::socket::Socket;
use crate::connection::{Connections, Session};

/// A client queues its calls beyond these.
const STREAMS_MAX: usize = 256;
/// As HTTP/2 counts them, with 32 bytes for each header.
const HEADER_BYTES_MAX: u32 = 16 << 10;
/// What `h2` holds of one stream's reply.
const QUEUED_BYTES_MAX: usize = 64 << 10;
/// What `h2` takes for an idle connection: its two buffers and its tables of headers.
const CONNECTION_BYTES: usize = 40 << 10;
/// What it takes for a stream, beside its headers' text.
const STREAM_BYTES: usize = 2 << 10;

/// One connection's protocol.
pub trait Service: 'static {
    /// Whether the protocol's clients follow redirects, or need their requests forwarded.
    const ROUTING: Routing;

    fn new(link: Rc<Link>) -> Self;

    /// Answers one stream. If the connection closes first, the task is polled once more and dropped.
    fn serve(&self, exchange: Exchange) -> Task<()>;
}

/// One stream.
pub struct Exchange {
    pub head: Parts,
    pub incoming: Incoming,
    pub outgoing: Outgoing,
}

/// The tasks of a connection's streams. They are counted here too, since `h2` forgets a stream as soon as
/// its client resets it.
#[derive(Default)]
struct Tasks {
    count: Cell<usize>,
    closed: Broadcast,
}

struct Server<'a, S> {
    link: &'a Rc<Link>,
    connection: Connection<&'a Io<'a>, Chunk>,
    service: S,
    tasks: &'a Rc<Tasks>,
    window_bytes: usize,
    stage: Stage,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    Open,
    /// It answers the calls that it has, and refuses new ones.
    Draining,
    /// It is sending its last frame.
    Closing,
}

pub(in crate::connection) async fn serve<S: Service>(
    connections: &Rc<Connections>,
    session: &Rc<Session>,
    socket: &Socket,
) {
    let (timeouts, tasks) = (&session.timeouts, Rc::new(Tasks::default()));
    let link = Link::new(connections.clone(), session.clone());
    let (io, _held) = (Io::new(&link, socket), link.hold(CONNECTION_BYTES));
    timeouts.handshake_since.update(|it| it.or(session.now()));
    let expired = async {
        timeouts.expired.wait().await;
        Ok(())
    };
    let result = {
        let mut run = pin!(or(expired, run::<S>(&link, &io, &tasks)));
        poll_fn(|cx| session.control.timed(|| run.as_mut().poll(cx))).await
    };
    session.hang_up();
    session.control.stop().raise();
    tasks.closed.raise();
    if let Err(cause) = result
        && cause.is_library()
    {
        session.counters().protocol_violations.add(1);
        tracing::warn!(peer = %session.peer, %cause, "closing an HTTP/2 connection");
    }
    if !timeouts.expired.is_raised() {
        linger(session, socket).await;
    }
}

async fn run<'a, S: Service>(
    link: &'a Rc<Link>,
    io: &'a Io<'a>,
    tasks: &'a Rc<Tasks>,
) -> Result<(), h2::Error> {
    let session = &link.session;
    let mut handshake = Builder::new()
        .max_concurrent_streams(STREAMS_MAX as u32)
        .max_pending_accept_reset_streams(STREAMS_MAX)
        .max_header_list_size(HEADER_BYTES_MAX)
        .initial_connection_window_size(CONNECTION_WINDOW_BYTES as u32)
        .max_send_buffer_size(QUEUED_BYTES_MAX)
        .handshake(io);
    let shaken = poll_fn(|cx| {
        let shaken = io.run(cx, |cx| Pin::new(&mut handshake).poll(cx));
        shaken.map(Result::ok)
    });
    let stopped = async {
        link.stopping().await;
        None
    };
    let Some(connection) = or(stopped, shaken).await.transpose()? else {
        return Ok(());
    };
    if link.turn().await.end().await.is_err() {
        return Ok(());
    }
    let mut server = Server {
        link,
        connection,
        service: S::new(link.clone()),
        tasks,
        window_bytes: CONNECTION_WINDOW_BYTES,
        stage: Stage::Open,
    };
    let is_busy = || tasks.count.get() > 0;
    let mut stop = pin!(or(link.stopping(), session.expiry_while(is_busy)));
    let served = poll_fn(|cx| {
        if server.stage == Stage::Open && stop.as_mut().poll(cx).is_ready() {
            server.drain();
        }
        io.run(cx, |cx| server.poll(cx))
    });
    served.await.unwrap_or(Ok(()))
}

impl<S: Service> Server<'_, S> {
    fn drain(&mut self) {
        self.stage = Stage::Draining;
        self.link.session.hang_up();
        self.link.session.control.stop().raise();
        self.connection.graceful_shutdown();
    }

    fn poll(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), h2::Error>> {
        self.link.changed.lower();
        self.link.changed.watch(cx);
        let window_bytes = self.link.window_bytes();
        if std::mem::replace(&mut self.window_bytes, window_bytes) != window_bytes {
            self.connection.set_target_window_size(window_bytes as u32);
        }
        loop {
            if self.tasks.count.get() >= STREAMS_MAX {
                return self.connection.poll_closed(cx);
            }
            match self.connection.poll_accept(cx)? {
                Poll::Ready(Some((request, respond))) => self.start(request, respond),
                Poll::Ready(None) => return Poll::Ready(Ok(())),
                // A graceful shutdown would go on to wait for the client.
                Poll::Pending if self.stage == Stage::Draining && self.is_done() => {
                    self.stage = Stage::Closing;
                    self.connection.abrupt_shutdown(Reason::NO_ERROR);
                }
                Poll::Pending => return Poll::Pending,
            }
        }
    }

    fn is_done(&self) -> bool {
        self.tasks.count.get() == 0 && !self.connection.has_streams()
    }

    fn start(&self, request: Request<RecvStream>, respond: SendResponse<Chunk>) {
        let (link, tasks) = (self.link.clone(), self.tasks.clone());
        let outgoing = Outgoing::new(link.clone(), respond);
        if self.stage != Stage::Open {
            return outgoing.refuse();
        }
        let (head, body) = request.into_parts();
        let text_bytes = |(name, value): (&http::HeaderName, &http::HeaderValue)| {
            name.as_str().len() + value.len()
        };
        let head_bytes = head.headers.iter().map(text_bytes).sum::<usize>() + head.uri.path().len();
        let answer = self.service.serve(Exchange {
            head,
            incoming: Incoming::new(link.clone(), body),
            outgoing,
        });
        let held = link.hold(STREAM_BYTES + head_bytes + size_of_val(&*answer));
        tasks.count.update(|count| count + 1);
        self.link.session.caller.host().spawn(Box::pin(async move {
            let control = &link.session.control;
            {
                let mut answer = pin!(or(answer, tasks.closed.wait()));
                poll_fn(|cx| control.timed(|| answer.as_mut().poll(cx))).await;
            }
            drop(held);
            let count = tasks.count.replace(tasks.count.get() - 1);
            if count == STREAMS_MAX || control.stop().is_raised() {
                link.changed.raise();
            }
        }));
    }
}
