//! Sends a connection's frames: ordered replies in their order, and between them whatever its
//! send queue holds.

use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::task::Poll;

use futures_lite::future::{poll_once, yield_now};
use millrace_runtime::Task;

use super::input::SMALL_BYTES;
use super::pipeline::{Kind, Pipeline};
use super::reply::{AfterReply, Reply};
use super::send_queue::FrameKind;
use super::session::Session;
use super::socket::Socket;

/// The kernel copies this much in about a tenth of a millisecond.
const SEND_BYTES_MAX: usize = 320 << 10;

/// A reply has asked to close the connection.
struct Close;

pub(super) struct Writer<'a> {
    session: &'a Session,
    socket: &'a Socket,
    pipeline: &'a Pipeline,
    /// Small replies that are ready together go out in one write.
    gathered: Vec<u8>,
    /// The client has gone. Its requests still run to their end.
    is_broken: bool,
}

impl<'a> Writer<'a> {
    pub fn new(session: &'a Session, socket: &'a Socket, pipeline: &'a Pipeline) -> Self {
        Self {
            session,
            socket,
            pipeline,
            gathered: Vec::new(),
            is_broken: false,
        }
    }

    /// Sends every reply, until the reader has ended or a reply closes the connection.
    pub async fn run(mut self) {
        if let Err(Close) = self.send_all().await {
            self.flush().await;
        }
    }

    async fn send_all(&mut self) -> Result<(), Close> {
        let (pipeline, queue) = (self.pipeline, &self.session.send_queue);
        loop {
            let has_work = poll_fn(|cx| match pipeline.depth() > 0 || pipeline.is_done() {
                true => Poll::Ready(()),
                false => queue.poll_ready(cx),
            });
            has_work.await;
            match pipeline.pop() {
                Some((task, kind)) => {
                    self.answer(task, kind).await?;
                    if pipeline.depth() == 0 {
                        self.flush().await;
                    }
                    self.finish(kind);
                }
                None if queue.len() > 0 => self.send_queued().await?,
                None => return Ok(()),
            }
        }
    }

    /// Sends all of one ordered reply.
    async fn answer(&mut self, mut task: Task<Reply>, kind: Kind) -> Result<(), Close> {
        let (budgets, queue) = (&self.session.resources.budgets, &self.session.send_queue);
        if kind == Kind::Query && budgets.has_too_many_replies() {
            self.wait_for(pin!(budgets.replies.reserve(0))).await?;
        }
        loop {
            let reply = match poll_once(&mut task).await {
                Some(reply) => reply,
                None => self.wait_for(task.as_mut()).await?,
            };
            let more = self.send(reply).await?;
            // Ordered replies that are always ready must not keep the queue waiting.
            if queue.len() > 0 {
                self.send_queued().await?;
            }
            match more {
                Some(more) => task = more,
                None => return Ok(()),
            }
        }
    }

    /// Sends what is gathered, and then the frames that are queued while `work` runs.
    async fn wait_for<T>(
        &mut self,
        mut work: Pin<&mut (impl Future<Output = T> + ?Sized)>,
    ) -> Result<T, Close> {
        let queue = &self.session.send_queue;
        self.flush().await;
        loop {
            let next = poll_fn(|cx| match work.as_mut().poll(cx) {
                Poll::Ready(output) => Poll::Ready(Some(output)),
                Poll::Pending => queue.poll_ready(cx).map(|()| None),
            });
            match next.await {
                Some(output) => return Ok(output),
                None => self.send_queued().await?,
            }
        }
    }

    /// Sends the frames that are queued now. Later ones wait, so that ordered replies get a turn.
    async fn send_queued(&mut self) -> Result<(), Close> {
        let (session, queue) = (self.session, &self.session.send_queue);
        let mut answered = 0;
        for _ in 0..queue.len() {
            let (reply, kind) = queue.pop().expect("only the writer takes from the queue");
            match self.send(reply).await? {
                Some(more) => queue.spawn(more, None),
                None => answered += usize::from(kind == FrameKind::Reply),
            }
        }
        self.flush().await;
        (0..answered).for_each(|_| self.finish(Kind::Unordered));
        let idle_since = &session.timeouts.idle_since;
        idle_since.set(idle_since.get().and(session.now()));
        Ok(())
    }

    /// Sends or gathers `reply`, and returns the rest of its request's answer.
    async fn send(&mut self, reply: Reply) -> Result<Option<Task<Reply>>, Close> {
        let bytes = reply.bytes.len() + reply.splices.bytes();
        if self.gathered.len() + bytes > SMALL_BYTES {
            self.flush().await;
        }
        if bytes > SMALL_BYTES {
            let replies = &self.session.resources.budgets.replies;
            let permit = reply.permit.unwrap_or_else(|| replies.charge(0));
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
            AfterReply::Done => Ok(None),
            AfterReply::More(more) => Ok(Some(more)),
            AfterReply::Close => Err(Close),
        }
    }

    fn finish(&self, kind: Kind) {
        self.pipeline.finish(kind);
        if self.pipeline.is_empty() {
            self.session.timeouts.idle_since.set(self.session.now());
        }
    }

    async fn flush(&mut self) {
        let gathered = std::mem::take(&mut self.gathered);
        self.write(&gathered).await;
        self.session.control.note_sent();
    }

    async fn write(&mut self, mut bytes: &[u8]) {
        let session = self.session;
        while !bytes.is_empty() && !self.is_broken {
            session.timeouts.write_since.set(session.now());
            match self.socket.write(bytes).await {
                Ok(written @ 1..) => {
                    session.counters().sent_bytes.add(written as u64);
                    bytes = &bytes[written..];
                }
                _ => {
                    self.is_broken = true;
                    session.hang_up();
                }
            }
        }
        session.timeouts.write_since.set(None);
    }
}
