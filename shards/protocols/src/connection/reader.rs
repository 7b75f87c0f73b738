//! Reads a connection's frames, admits them by their size, and hands them to its adapter.

use std::io;
use std::rc::Rc;
use std::time::Duration;

use futures_lite::future::{or, pending, poll_fn, yield_now};
use millrace_broker::api::Pause;
use millrace_runtime::{Permit, Task, pace};
use millrace_state::quotas::QuotaKey;

use super::adapter::{Adapter, Frame, FrameRejection, PendingReply, Violation};
use super::buffers::Held;
use super::connections::Connections;
use super::input::{FIRST_REQUEST_BYTES, Input, REQUEST_OVERHEAD_BYTES, SMALL_BYTES};
use super::pipeline::{Kind, Pipeline};
use super::reply::Reply;
use super::session::Session;
use super::signed_frames::{FirstFrame, read_first};
use super::socket::Socket;

/// A connection that always has input gives way after this much, so that flushes are cut.
const TURN_BYTES: usize = 256 * 1024;
const HANGUP_POLL: Duration = Duration::from_millis(500);

/// Why the reading stopped.
pub(super) enum End {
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

pub(super) struct Reader<'a> {
    connections: &'a Connections,
    session: &'a Rc<Session>,
    socket: &'a Socket,
    pipeline: &'a Pipeline,
    input: &'a mut Input,
    /// Whether a quota has kept the next request waiting.
    was_paused: bool,
    /// Whether the client has sent a large frame to its end.
    is_proven: bool,
    /// The input's own buffer.
    buffer: Held,
}

impl<'a> Reader<'a> {
    pub fn new(
        connections: &'a Connections,
        session: &'a Rc<Session>,
        socket: &'a Socket,
        pipeline: &'a Pipeline,
        input: &'a mut Input,
    ) -> Self {
        Self {
            connections,
            session,
            socket,
            pipeline,
            input,
            was_paused: false,
            is_proven: false,
            buffer: session.hold(0),
        }
    }

    pub async fn run(&mut self, adapter: &mut impl Adapter) -> End {
        let mut turn_bytes = 0;
        loop {
            match self.serve_one(adapter).await {
                Ok(bytes) => turn_bytes += bytes + REQUEST_OVERHEAD_BYTES,
                Err(end) => return end,
            }
            if turn_bytes >= TURN_BYTES {
                turn_bytes = 0;
                yield_now().await;
            } else if !self.input.unread().is_empty() || self.socket.may_have_input() {
                pace().await;
            }
        }
    }

    /// Starts on the next request, and returns its size.
    async fn serve_one(&mut self, adapter: &mut impl Adapter) -> Result<usize, End> {
        let (session, resources) = (self.session, &self.session.resources);
        let since = &session.timeouts.handshake_since;
        if session.place.borrow().is_none() && adapter.is_handshake_done() && !session.must_log_in()
        {
            self.take_place().await?;
        }
        let is_in_handshake = !adapter.is_handshake_done() || session.must_log_in();
        since.set(since.get().or(session.now()).filter(|_| is_in_handshake));
        let frame = loop {
            match adapter.measure(self.input.unread())? {
                Some(frame) => break frame,
                None => self.fill_small().await?,
            }
        };
        self.buffer.resize(SMALL_BYTES);
        // A query's pause is known only once it is answered.
        if let Some(pause) = session.control.take_pause() {
            session.timeouts.frame_since.set(None);
            self.pause(pause).await?;
        }
        if self.destination().is_some() {
            self.pipeline.until(Pipeline::is_empty).await;
            if let Some(shard) = self.destination() {
                return Err(End::Moving(shard));
            }
        }
        session.control.note_arrival(self.pipeline.depth());
        let cost = frame.bytes + frame.expanded_bytes;
        let is_small = cost <= SMALL_BYTES;
        let signed = adapter.signed_frames();
        if let Some(why) = session.check_size(frame, signed.is_some()) {
            return self.discard(adapter, frame, why).await;
        }
        let mut first_permit = None;
        if let Some(protocol) = signed.filter(|_| !is_small && session.must_log_in()) {
            // The login may have ended while the connection waited for this frame.
            since.set(since.get().or(session.now()));
            // Boxed, or every connection would carry room for it.
            match Box::pin(read_first(
                session,
                self.socket,
                self.input,
                frame,
                protocol,
            ))
            .await?
            {
                FirstFrame::Proven(permit) => first_permit = Some(permit),
                FirstFrame::Malformed(violation) => return Err(violation.into()),
                FirstFrame::Refused(reply) => {
                    self.answer(reply).await;
                    return Ok(frame.bytes);
                }
            }
            since.set(None);
        }
        while frame.bytes <= SMALL_BYTES && self.input.unread().len() < frame.bytes {
            self.fill_small().await?;
        }
        session.timeouts.frame_since.set(None);
        session.timeouts.idle_since.set(None);
        self.wait_for_pipeline(|pipeline| !pipeline.is_full()).await;
        // A large frame is held twice while it is served: as it came, and as what is made of it.
        let buffer_bytes = if is_small { 0 } else { cost };
        let reserved = cost + buffer_bytes + REQUEST_OVERHEAD_BYTES;
        let budget = (resources.budgets).for_frame(cost, reserved, self.is_proven);
        let permit = Rc::new(budget.reserve(reserved).await);
        let buffer_permit = (!is_small).then(|| permit.split(buffer_bytes));
        if first_permit.take().is_none() {
            self.input.widen(frame.bytes, &resources.spares);
        }
        while self.input.unread().len() < frame.bytes {
            session.timeouts.body_since.set(session.now());
            self.fill().await?;
            pace().await;
        }
        self.is_proven |= frame.bytes > SMALL_BYTES;
        session.timeouts.frame_since.set(None);
        session.timeouts.body_since.set(None);

        session.counters().requests.add(1);
        session.counters().received_bytes.add(frame.bytes as u64);
        if std::mem::take(&mut self.was_paused) && self.socket.is_closed_by_peer() {
            session.control.note_given_up();
        }
        let bytes = &self.input.unread()[..frame.bytes];
        // Boxed, or every idle connection would carry kilobytes of room for it.
        let pending_reply = Box::pin(adapter.serve(session, bytes, &permit)).await?;
        // The request may have logged in, and may be a stream that no other follows.
        let has_logged_in =
            is_in_handshake && adapter.is_handshake_done() && !session.must_log_in();
        if has_logged_in {
            since.set(None);
        }
        session.timeouts.idle_since.set(None);
        let pause = session.control.take_pause();
        self.input.consume(frame.bytes, &resources.spares);
        drop(buffer_permit);
        self.buffer.resize(self.input.buffer_bytes());
        // A small query counts among its connection's buffers, so a long poll holds no budget.
        let permit = Some(permit).filter(|_| !is_small);
        let is_barrier = matches!(pending_reply, PendingReply::Barrier(_));
        self.enqueue(pending_reply, permit, if is_small { cost } else { 0 });
        if has_logged_in && session.place.borrow().is_none() {
            self.take_place().await?;
        }
        if let Some(pause) = pause {
            self.pause(pause).await?;
        }
        if is_barrier {
            self.wait_for_pipeline(|pipeline| !pipeline.has_ordered())
                .await;
        }
        Ok(frame.bytes)
    }

    /// Ends the connection if its user has too many.
    async fn take_place(&self) -> Result<(), End> {
        // Boxed, or every connection would carry room for it.
        let may_stay = Box::pin(self.connections.give_place(self.session)).await;
        may_stay.then_some(()).ok_or(End::Closed)
    }

    /// The shard to move to, unless something that may last keeps the connection here.
    fn destination(&self) -> Option<usize> {
        let shard = self.session.better_shard()?;
        let must_stay = self.pipeline.may_wait_long() || self.session.send_queue.expects_pushes();
        (!must_stay).then_some(shard)
    }

    fn enqueue(&self, pending_reply: PendingReply, permit: Option<Rc<Permit>>, small_bytes: usize) {
        let counted = usize::from(self.pipeline.is_empty()) * FIRST_REQUEST_BYTES;
        let hold = |reply: &Task<Reply>, bytes| {
            let bytes: usize = bytes + size_of_val(&**reply) + REQUEST_OVERHEAD_BYTES;
            self.session.hold(bytes.saturating_sub(counted))
        };
        match pending_reply {
            PendingReply::Write(reply) => {
                let held = hold(&reply, 0);
                self.pipeline.push(reply, Kind::Write, held);
            }
            PendingReply::Query(reply) | PendingReply::Barrier(reply) => {
                let held = hold(&reply, small_bytes);
                let reply = match permit {
                    None => reply,
                    Some(permit) => {
                        let session = self.session.clone();
                        let now = session.resources.coarse_now.get();
                        session.queued_frames.push(permit, session.hold(0), now);
                        Box::pin(async move {
                            // One running query is the connection's own allowance.
                            let _moved = session.queued_frames.pop();
                            reply.await
                        })
                    }
                };
                self.pipeline.push(reply, Kind::Query, held);
            }
            PendingReply::Unordered(reply) => {
                self.pipeline.count_unordered();
                let (held, session, mut reply) =
                    (hold(&reply, small_bytes), self.session.clone(), reply);
                let timed = poll_fn(move |cx| {
                    let _held = &held;
                    session.control.timed(|| reply.as_mut().poll(cx))
                });
                self.session.send_queue.spawn(Box::pin(timed), permit);
            }
        }
    }

    /// Reads nothing meanwhile, for a quota. Replies leave as usual: one that was held back
    /// would make its client time out, and send again what is stored.
    async fn pause(&mut self, Pause { until, cause }: Pause) -> Result<(), End> {
        let session = self.session;
        let stay_busy = async {
            self.pipeline.until(Pipeline::is_empty).await;
            session.timeouts.idle_since.set(None);
            if cause != QuotaKey::ConsumerByteRate {
                return pending().await;
            }
            // A reader that has left has no writes waiting, and need not keep its place.
            while !self.socket.is_closed_by_peer() {
                session.caller.host().sleep(HANGUP_POLL).await;
            }
            Err(End::Closed)
        };
        let paused = async {
            session.control.pause_until(until).await;
            Ok(())
        };
        // Boxed, or every connection would carry room for it.
        Box::pin(or(paused, stay_busy)).await?;
        if self.pipeline.is_empty() {
            session.timeouts.idle_since.set(session.now());
        }
        self.was_paused = true;
        Ok(())
    }

    /// Reads on meanwhile, as far as the small buffer allows, to notice a client that leaves.
    async fn wait_for_pipeline(&mut self, reached: impl Fn(&Pipeline) -> bool) {
        let notice_hangup = async {
            while !self.input.is_full() {
                self.buffer.resize(self.input.buffer_bytes());
                if self.input.fill(self.socket).await.is_err() {
                    self.session.hang_up();
                    break;
                }
            }
            pending().await
        };
        or(self.pipeline.until(reached), notice_hangup).await;
    }

    async fn fill_small(&mut self) -> io::Result<()> {
        self.buffer.resize(self.input.buffer_bytes());
        match self.input.unread() {
            [] => self.input.fill(self.socket).await,
            _ => self.fill().await,
        }
    }

    /// Reads more of a frame that has begun, under its deadline.
    async fn fill(&mut self) -> io::Result<()> {
        let since = &self.session.timeouts.frame_since;
        since.set(since.get().or(self.session.now()));
        self.input.fill(self.socket).await
    }

    async fn discard(
        &mut self,
        adapter: &impl Adapter,
        frame: Frame,
        why: FrameRejection,
    ) -> Result<usize, End> {
        let resources = &self.session.resources;
        while self.input.unread().len() < frame.bytes.min(SMALL_BYTES) {
            self.fill().await?;
        }
        let reply = adapter.refuse(self.input.unread(), why)?;
        let mut left = frame.bytes;
        loop {
            let bytes = left.min(self.input.unread().len());
            self.input.consume(bytes, &resources.spares);
            left -= bytes;
            if left == 0 {
                break;
            }
            self.fill().await?;
            yield_now().await;
        }
        self.answer(reply).await;
        Ok(frame.bytes)
    }

    /// Replies to a frame that was not served.
    async fn answer(&mut self, reply: Reply) {
        self.session.timeouts.frame_since.set(None);
        self.wait_for_pipeline(|pipeline| !pipeline.is_full()).await;
        self.enqueue(PendingReply::Write(reply.ready()), None, 0);
    }
}
