//! A connection's socket, as `h2` sees it.
//!
//! `h2` reads and writes until it must wait, and flushes after each frame. So this gives way for it when
//! the task's slice is spent, and gathers its frames into few writes.

use std::cell::{Cell, RefCell};
use std::io;
use std::pin::{Pin, pin};
use std::rc::Rc;
use std::task::{Context, Poll, ready};

use millrace_runtime::is_slice_spent;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use super::link::{Link, Unsent};
use crate::connection::buffers::Held;
use crate::connection::socket::Socket;

const GATHERED_BYTES_MAX: usize = 64 << 10;

pub(super) struct Io<'a> {
    link: &'a Rc<Link>,
    socket: &'a Socket,
    gathered: RefCell<Vec<u8>>,
    /// While the socket is full.
    blocked: RefCell<Option<(Held, Unsent)>>,
    /// Each poll of the connection gets one read, however little is left of its slice.
    has_read: Cell<bool>,
    /// Whether the reading gave way in this poll.
    gave_way: Cell<bool>,
}

impl<'a> Io<'a> {
    pub fn new(link: &'a Rc<Link>, socket: &'a Socket) -> Self {
        Self {
            link,
            socket,
            gathered: RefCell::default(),
            blocked: RefCell::default(),
            has_read: Cell::new(false),
            gave_way: Cell::new(false),
        }
    }

    /// Runs `h2` once, and sends what it wrote. It fails if the socket is broken.
    pub fn run<T>(
        &self,
        cx: &mut Context<'_>,
        poll: impl FnOnce(&mut Context<'_>) -> Poll<T>,
    ) -> Poll<io::Result<T>> {
        self.has_read.set(false);
        let polled = poll(cx);
        if self.gave_way.take() {
            cx.waker().wake_by_ref();
        }
        if let Poll::Ready(Err(error)) = self.poll_send(cx)
            && polled.is_pending()
        {
            return Poll::Ready(Err(error));
        }
        polled.map(Ok)
    }

    /// Ready once the socket has taken all that is gathered.
    pub fn poll_send(&self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let (mut gathered, mut blocked) = (self.gathered.borrow_mut(), self.blocked.borrow_mut());
        let mut write = || -> Poll<io::Result<()>> {
            while !gathered.is_empty() {
                let written = ready!(pin!(self.socket.write(&gathered)).poll(cx))?;
                if written == 0 {
                    return Poll::Ready(Err(io::ErrorKind::WriteZero.into()));
                }
                self.link.session.counters().sent_bytes.add(written as u64);
                gathered.drain(..written);
                *blocked = None;
            }
            *gathered = Vec::new();
            pin!(self.socket.flush()).poll(cx)
        };
        let sent = write();
        if sent.is_ready() {
            *blocked = None;
            self.link.session.control.note_sent();
        } else if blocked.is_none() {
            let bytes = GATHERED_BYTES_MAX + self.socket.sealed_bytes_max(GATHERED_BYTES_MAX);
            *blocked = Some((self.link.hold(bytes), self.link.count_unsent(1)));
        }
        sent
    }
}

impl AsyncRead for &Io<'_> {
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        if self.has_read.replace(true) && self.socket.may_have_input() && is_slice_spent() {
            self.gave_way.set(true);
            return Poll::Pending;
        }
        let bytes = ready!(self.socket.poll_read(cx, buffer.initialize_unfilled()))?;
        buffer.advance(bytes);
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for &Io<'_> {
    fn poll_write(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        if self.gathered.borrow().len() >= GATHERED_BYTES_MAX {
            ready!(self.poll_send(cx))?;
            if is_slice_spent() {
                self.gave_way.set(true);
                return Poll::Pending;
            }
        }
        let mut gathered = self.gathered.borrow_mut();
        let taken = bytes.len().min(GATHERED_BYTES_MAX - gathered.len());
        gathered.extend_from_slice(&bytes[..taken]);
        Poll::Ready(Ok(taken))
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.poll_send(cx)
    }
}
