//! The bytes of one stream's reply.
//!
//! `h2` is given a large reply only as the client's window allows. Meanwhile the rest waits where that of
//! any other protocol does: see [`output`](crate::connection::output).

use std::cell::Cell;
use std::future::{pending, poll_fn};
use std::rc::Rc;
use std::task::{Poll, ready};

use bytes::{Buf, Bytes};
use futures_lite::future::or;
use h2::server::SendResponse;
use h2::{Reason, SendStream};
use http::{HeaderMap, Response};
use millrace_broker::api::SentReply;
use millrace_runtime::{Permit, pace};

use super::link::{Cut, Link, Unsent};
use crate::connection::buffers::Held;
use crate::connection::connections::STALL_CONTENDED;
use crate::connection::input::SMALL_BYTES;
use crate::connection::output::{HOLD_MAX, REVIEW};
use crate::connection::spill::Spilled;

/// Part of a reply, which counts among its connection's buffers until `h2` has written it.
pub(super) struct Chunk {
    bytes: Bytes,
    _held: Held,
    _unsent: Unsent,
}

impl Buf for Chunk {
    fn remaining(&self) -> usize {
        self.bytes.len()
    }

    fn chunk(&self) -> &[u8] {
        &self.bytes
    }

    fn advance(&mut self, bytes: usize) {
        self.bytes.advance(bytes);
    }
}

/// If it is dropped before its end, the stream is reset.
pub struct Outgoing {
    link: Rc<Link>,
    respond: SendResponse<Chunk>,
    /// Once the headers are sent.
    stream: Option<SendStream<Chunk>>,
}

/// Counts a reply that could not go to disk.
struct Stuck(Rc<Link>);

impl Stuck {
    fn new(link: Rc<Link>) -> Self {
        link.stuck_replies.update(|count| count + 1);
        link.session.timeouts.is_in_the_way.set(true);
        Self(link)
    }
}

impl Drop for Stuck {
    fn drop(&mut self) {
        let (stuck, timeouts) = (&self.0.stuck_replies, &self.0.session.timeouts);
        stuck.update(|count| count - 1);
        timeouts.is_in_the_way.set(stuck.get() > 0);
    }
}

impl Outgoing {
    pub(super) fn new(link: Rc<Link>, respond: SendResponse<Chunk>) -> Self {
        Self {
            link,
            respond,
            stream: None,
        }
    }

    /// Resolves once the client has reset the stream, or gone.
    pub async fn cut(&mut self) -> Cut {
        let reset = poll_fn(|cx| match &mut self.stream {
            Some(stream) => stream.poll_reset(cx),
            None => self.respond.poll_reset(cx),
        });
        _ = reset.await;
        Cut
    }

    pub fn has_begun(&self) -> bool {
        self.stream.is_some()
    }

    /// Sends the headers.
    pub fn begin(&mut self, head: Response<()>) -> Result<(), Cut> {
        self.stream = Some(self.respond.send_response(head, false)?);
        Ok(())
    }

    /// A reply that is headers alone.
    pub fn end_with_head(mut self, head: Response<()>) {
        _ = self.respond.send_response(head, true);
    }

    /// Ends a reply that has begun.
    pub fn end(mut self, trailers: HeaderMap) {
        _ = self.stream().send_trailers(trailers);
    }

    /// Tells the client that nothing was done, so that it may try elsewhere.
    pub fn refuse(mut self) {
        self.respond.send_reset(Reason::REFUSED_STREAM);
    }

    /// Waits until the client's window has room. A reply that is many sends must wait for it between them.
    pub async fn room(&mut self) -> Result<(), Cut> {
        let _unsent = (self.stream().capacity() == 0).then(|| self.link.count_unsent(1));
        self.room_for(1).await.map(drop)
    }

    /// Sends part of a reply that has begun. `permit` is from the budget that made it.
    pub async fn send(&mut self, bytes: Vec<u8>, permit: Option<Permit>) -> Result<(), Cut> {
        let unsent = self.link.count_unsent(bytes.len());
        match bytes.len() {
            0 => Ok(()),
            1..=SMALL_BYTES => self.queue(bytes, unsent),
            // Boxed, or every call would carry room for it.
            _ => Box::pin(self.send_large(bytes, permit, unsent)).await,
        }
    }

    async fn send_large(
        &mut self,
        bytes: Vec<u8>,
        permit: Option<Permit>,
        mut unsent: Unsent,
    ) -> Result<(), Cut> {
        let session = self.link.session.clone();
        let (resources, host) = (&session.resources, session.resources.api.host());
        let mut permit = permit.unwrap_or_else(|| resources.api.reply_budget().charge(0));
        permit.resize(bytes.capacity());
        let (began, total, sent) = (host.now(), bytes.len(), Cell::new(0));
        let must_move = async {
            loop {
                host.sleep(REVIEW).await;
                if let Some(blocked) = resources.budgets.blocked.try_reserve(permit.bytes()) {
                    permit = blocked;
                    return pending().await;
                }
                if permit.is_contended() || host.now() - began >= HOLD_MAX {
                    return Ok(true);
                }
            }
        };
        let from_memory = async {
            let done = self.send_from_memory(&bytes, &sent, &mut unsent).await;
            done.map(|()| false)
        };
        let is_crowded = or(from_memory, must_move).await?;
        if is_crowded {
            let rest = &bytes[sent.get()..];
            match resources.spill.write([rest].into_iter(), rest.len()).await {
                Ok(spilled) => {
                    drop((bytes, permit));
                    self.send_spilled(spilled, total - sent.get(), &mut unsent)
                        .await?;
                }
                Err(_) => {
                    let _stuck = Stuck::new(self.link.clone());
                    let in_the_way = async {
                        // Reading a little now and then buys it no more time.
                        loop {
                            host.sleep(HOLD_MAX).await;
                            if permit.is_contended() && host.now() - began > STALL_CONTENDED {
                                return Err(Cut);
                            }
                        }
                    };
                    let rest = self.send_from_memory(&bytes, &sent, &mut unsent);
                    or(rest, in_the_way).await?;
                }
            }
        }
        session.control.note_reply(SentReply {
            bytes: total,
            blocked: host.now() - began,
            is_crowded,
        });
        Ok(())
    }

    /// It can be cancelled.
    async fn send_from_memory(
        &mut self,
        bytes: &[u8],
        sent: &Cell<usize>,
        unsent: &mut Unsent,
    ) -> Result<(), Cut> {
        while let rest @ [_, ..] = &bytes[sent.get()..] {
            let room = self.room_for(rest.len()).await?;
            self.queue(rest[..room].to_vec(), unsent.split(room))?;
            sent.set(sent.get() + room);
            pace().await;
        }
        Ok(())
    }

    async fn send_spilled(
        &mut self,
        mut spilled: Spilled<'_>,
        mut left: usize,
        unsent: &mut Unsent,
    ) -> Result<(), Cut> {
        while left > 0 {
            let room = self.room_for(left).await?;
            let page = spilled.read().await.inspect_err(|error| {
                let peer = self.link.session.peer;
                tracing::warn!(%peer, %error, "cannot read a reply back from disk; resetting its stream");
            });
            let page = page.ok().flatten().ok_or(Cut)?;
            let taken = room.min(page.bytes().len());
            self.queue(page.bytes()[..taken].to_vec(), unsent.split(taken))?;
            spilled.advance(taken);
            left -= taken;
        }
        Ok(())
    }

    /// How many of `wanted` bytes may be queued, once any may.
    async fn room_for(&mut self, wanted: usize) -> Result<usize, Cut> {
        let stream = self.stream();
        stream.reserve_capacity(wanted);
        poll_fn(|cx| {
            while stream.capacity() == 0 {
                ready!(stream.poll_capacity(cx)).ok_or(Cut)??;
            }
            Poll::Ready(Ok(stream.capacity().min(wanted)))
        })
        .await
    }

    fn queue(&mut self, bytes: Vec<u8>, unsent: Unsent) -> Result<(), Cut> {
        let chunk = Chunk {
            _held: self.link.hold(bytes.capacity() + size_of::<Chunk>()),
            _unsent: unsent,
            bytes: bytes.into(),
        };
        Ok(self.stream().send_data(chunk, false)?)
    }

    fn stream(&mut self) -> &mut SendStream<Chunk> {
        self.stream.as_mut().expect("the headers are sent first")
    }
}
