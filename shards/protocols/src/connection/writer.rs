//! Sends a connection's frames: ordered replies in their order, and between them whatever its
//! send queue holds.

use std::future::poll_fn;
use std::pin::Pin;
use std::task::Poll;

use futures_lite::future::{or, poll_once};
use millrace_runtime::{Task, pace};

use super::input::SMALL_BYTES;
use super::output::Output;
use super::pipeline::{Kind, Pipeline, Queued};
use super::reply::{AfterReply, Reply};
use super::send_queue::FrameKind;
use super::session::Session;
use super::socket::Socket;

/// A reply has asked to close the connection.
struct Close;

pub(super) struct Writer<'a> {
    session: &'a Session,
    output: Output<'a>,
    pipeline: &'a Pipeline,
    /// Small replies that are ready together go out in one write.
    gathered: Vec<u8>,
}

impl<'a> Writer<'a> {
    pub fn new(session: &'a Session, socket: &'a Socket, pipeline: &'a Pipeline) -> Self {
        Self {
            session,
            output: Output::new(session, socket),
            pipeline,
            gathered: Vec::new(),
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
                Some(Queued { reply, kind, held }) => {
                    self.answer(reply).await?;
                    drop(held);
                    if pipeline.depth() == 0 {
                        self.flush().await;
                    }
                    self.finish(kind);
                    // The reader runs first in each slice, so not after each write: they would pile up.
                    if kind == Kind::Query || pipeline.depth() % 64 == 63 {
                        pace().await;
                    }
                }
                None if queue.len() > 0 => self.send_queued().await?,
                None => return Ok(()),
            }
        }
    }

    /// Sends all of one ordered reply.
    async fn answer(&mut self, mut task: Task<Reply>) -> Result<(), Close> {
        let queue = &self.session.send_queue;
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
            pace().await;
        }
    }

    /// Sends what is gathered, and then the frames that are queued while `work` runs. That goes on
    /// even if the socket blocks, since it may hold what other clients wait for.
    async fn wait_for<T>(
        &mut self,
        mut work: Pin<&mut (impl Future<Output = T> + ?Sized)>,
    ) -> Result<T, Close> {
        let queue = &self.session.send_queue;
        let flushed = async {
            self.flush().await;
            None
        };
        if let Some(output) = or(flushed, async { Some(work.as_mut().await) }).await {
            return Ok(output);
        }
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
        if bytes > SMALL_BYTES || reply.splices.bytes() > 0 {
            let before = std::mem::take(&mut self.gathered);
            // Boxed, or every connection would carry room for it.
            Box::pin((self.output).send_large(before, reply.bytes, reply.splices, reply.permit))
                .await;
        } else {
            drop(reply.permit);
            if self.gathered.len() + bytes > SMALL_BYTES {
                let _held = self.session.hold(reply.bytes.capacity());
                self.flush().await;
            }
            match self.gathered.is_empty() {
                true => self.gathered = reply.bytes,
                false => self.gathered.extend_from_slice(&reply.bytes),
            }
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

    /// If it is cancelled, the rest stays gathered.
    async fn flush(&mut self) {
        self.output.send_small(&mut self.gathered).await;
        self.session.control.note_sent();
    }
}
