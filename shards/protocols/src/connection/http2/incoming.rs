//! The bytes of one stream's request. A message is reserved before more than one window of it can come.

use std::future::{pending, poll_fn};
use std::rc::Rc;
use std::task::Poll;

use bytes::Bytes;
use futures_lite::future::or;
use h2::RecvStream;
use millrace_runtime::{Permit, pace};

use super::link::{Cut, Link, Owed};
use crate::connection::adapter::{Frame, FrameRejection};
use crate::connection::buffers::Held;
use crate::connection::input::{REQUEST_OVERHEAD_BYTES, SMALL_BYTES};

pub enum ReadError {
    Cut,
    /// The request ended inside a message.
    Short,
    /// More came after what had to be its last message.
    Excess,
    /// The message is left unread.
    Rejected(FrameRejection),
}

impl From<Cut> for ReadError {
    fn from(Cut: Cut) -> Self {
        Self::Cut
    }
}

pub struct Incoming {
    link: Rc<Link>,
    stream: RecvStream,
    /// What has come and is not admitted. The client gets no window for it until it is.
    unread: Vec<u8>,
    held: Held,
    has_ended: bool,
    /// While the client must send more.
    owed: Option<Owed>,
}

impl Incoming {
    pub(super) fn new(link: Rc<Link>, stream: RecvStream) -> Self {
        Self {
            held: link.hold(0),
            link,
            stream,
            unread: Vec::new(),
            has_ended: false,
            owed: None,
        }
    }

    /// Runs `wait`, and takes in what comes meanwhile, so that it is counted. Whatever a stream waits for
    /// before it has read its request, it must wait for in this.
    pub async fn meanwhile<T>(&mut self, wait: impl Future<Output = T>) -> Result<T, Cut> {
        let take_in = async {
            while let Some(bytes) = self.stream.data().await {
                self.keep(&bytes?);
                self.link.review_window();
            }
            pending().await
        };
        or(async { Ok(wait.await) }, take_in).await
    }

    /// Waits, under no deadline, until there is something to read. False if the request has ended.
    /// It can be cancelled.
    pub async fn has_more(&mut self) -> Result<bool, Cut> {
        while self.unread.is_empty() {
            match self.stream.data().await {
                Some(bytes) => self.keep(&bytes?),
                None => return Ok(false),
            }
        }
        Ok(true)
    }

    /// The few bytes that tell the size of a message.
    pub async fn read_prefix<const N: usize>(&mut self) -> Result<[u8; N], ReadError> {
        self.fill(N).await?;
        let prefix = std::array::from_fn(|at| self.unread[at]);
        self.admit(N)?;
        Ok(prefix)
    }

    /// A message of `bytes`, with the memory for it and for what is made of it. If it `is_last`, the
    /// request must end there.
    pub async fn read_message(
        &mut self,
        bytes: usize,
        is_last: bool,
    ) -> Result<(Bytes, Permit), ReadError> {
        let link = self.link.clone();
        let (session, expanded_bytes) = (&link.session, 0);
        let frame = Frame {
            bytes,
            expanded_bytes,
        };
        if let Some(why) = session.check_size(frame, false) {
            return Err(ReadError::Rejected(why));
        }
        let read = match bytes {
            ..=SMALL_BYTES => self.read_small(bytes, is_last).await?,
            // Boxed, or every call would carry room for it.
            _ => Box::pin(self.read_large(bytes, is_last)).await?,
        };
        session.counters().requests.add(1);
        session.counters().received_bytes.add(bytes as u64);
        Ok(read)
    }

    /// It is reserved only once it has all come, so that stalled clients hold none of that budget.
    async fn read_small(
        &mut self,
        bytes: usize,
        is_last: bool,
    ) -> Result<(Bytes, Permit), ReadError> {
        self.fill(bytes).await?;
        if is_last {
            self.expect_end(bytes, false).await?;
        }
        self.owed = None;
        let link = self.link.clone();
        let budget = &link.session.resources.budgets.small_frames;
        let reserve = budget.reserve(bytes + REQUEST_OVERHEAD_BYTES);
        let permit = self.meanwhile(reserve).await?;
        let message = Bytes::copy_from_slice(&self.unread[..bytes]);
        self.admit(bytes)?;
        Ok((message, permit))
    }

    async fn read_large(
        &mut self,
        bytes: usize,
        is_last: bool,
    ) -> Result<(Bytes, Permit), ReadError> {
        self.owed = None;
        let link = self.link.clone();
        let reserve = async {
            let own_share = link.arriving.reserve(bytes).await;
            let reserved = 2 * bytes + REQUEST_OVERHEAD_BYTES;
            let budgets = &link.session.resources.budgets;
            let budget = budgets.for_frame(bytes, reserved, link.is_proven.get());
            (own_share, budget.reserve(reserved).await)
        };
        let (_own_share, permit) = self.meanwhile(reserve).await?;
        let mut message = Vec::with_capacity(bytes);
        message.extend_from_slice(&self.unread[..bytes.min(self.unread.len())]);
        self.admit(message.len())?;
        while message.len() < bytes {
            let piece = self.next(true).await?.ok_or(ReadError::Short)?;
            let (own, rest) = piece.split_at(piece.len().min(bytes - message.len()));
            message.extend_from_slice(own);
            self.release(own.len())?;
            self.keep(rest);
            pace().await;
        }
        if is_last {
            self.expect_end(0, true).await?;
        }
        self.owed = None;
        link.is_proven.set(true);
        Ok((message.into(), permit))
    }

    async fn fill(&mut self, bytes: usize) -> Result<(), ReadError> {
        while self.unread.len() < bytes {
            let piece = self.next(false).await?.ok_or(ReadError::Short)?;
            self.keep(&piece);
        }
        Ok(())
    }

    /// Fails unless the request ends after `bytes` of what is unread.
    async fn expect_end(&mut self, bytes: usize, has_budget: bool) -> Result<(), ReadError> {
        while self.unread.len() == bytes {
            match self.next(has_budget).await? {
                Some(piece) => self.keep(&piece),
                None => return Ok(()),
            }
        }
        Err(ReadError::Excess)
    }

    /// More of a request that has begun, under its deadline.
    async fn next(&mut self, has_budget: bool) -> Result<Option<Bytes>, Cut> {
        if self.has_ended {
            return Ok(None);
        }
        let next = poll_fn(|cx| {
            let polled = self.stream.poll_data(cx);
            match (&polled, &self.owed) {
                (Poll::Pending, None) => self.owed = Some(self.link.owe(has_budget)),
                (Poll::Pending, Some(_)) => self.link.review_window(),
                (Poll::Ready(_), owed) => owed.iter().for_each(Owed::note_progress),
            }
            polled
        });
        let piece = next.await.transpose()?;
        self.has_ended = piece.is_none();
        Ok(piece)
    }

    /// They are copied, since each piece would keep one of the connection's read buffers alive.
    fn keep(&mut self, bytes: &[u8]) {
        self.unread.extend_from_slice(bytes);
        self.held.resize(self.unread.capacity());
        (self.link.unadmitted_bytes).update(|all| all + bytes.len());
    }

    /// Drops the first `bytes` of what is unread, and lets the client send as many more.
    fn admit(&mut self, bytes: usize) -> Result<(), Cut> {
        self.unread.drain(..bytes);
        if self.unread.is_empty() {
            self.unread = Vec::new();
            self.held.resize(0);
        }
        self.link.unadmitted_bytes.update(|all| all - bytes);
        self.release(bytes)
    }

    fn release(&mut self, bytes: usize) -> Result<(), Cut> {
        Ok(self.stream.flow_control().release_capacity(bytes)?)
    }
}

impl Drop for Incoming {
    fn drop(&mut self) {
        _ = self.admit(self.unread.len());
    }
}
