//! A connection's stream of bytes, with or without TLS, which its reader and writer share.

use std::cell::RefCell;
use std::future::poll_fn;
use std::io;
use std::os::fd::OwnedFd;
use std::pin::Pin;
use std::task::{Context, Poll};

use futures_lite::{AsyncRead, AsyncWrite};
use millrace_runtime::net::Stream;
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use crate::security::Tls;

pub(super) struct Socket {
    stream: Stream,
    tls: Option<Box<RefCell<Tls>>>,
}

impl Socket {
    pub fn new(stream: Stream, tls: Option<Box<RefCell<Tls>>>) -> Self {
        Self { stream, tls }
    }

    /// Whether the client has closed its end, even behind bytes that are still unread.
    pub fn is_closed_by_peer(&self) -> bool {
        let mut watched = [PollFd::new(&self.stream, PollFlags::RDHUP)];
        poll(&mut watched, Some(&Timespec::default())) == Ok(1)
    }

    /// What another shard needs to go on.
    pub fn into_parts(self) -> (OwnedFd, Option<Box<RefCell<Tls>>>) {
        (self.stream.into(), self.tls)
    }

    pub fn poll_read(&self, cx: &mut Context<'_>, buffer: &mut [u8]) -> Poll<io::Result<usize>> {
        let stream = &mut &self.stream;
        match &self.tls {
            Some(tls) => tls.borrow_mut().poll_read(cx, stream, buffer),
            None => Pin::new(stream).poll_read(cx, buffer),
        }
    }

    /// How many of `bytes` were taken. With TLS, only [`Socket::flush`] makes sure that they leave.
    pub async fn write(&self, bytes: &[u8]) -> io::Result<usize> {
        poll_fn(|cx| {
            let stream = &mut &self.stream;
            match &self.tls {
                Some(tls) => tls.borrow_mut().poll_write(cx, stream, bytes),
                None => Pin::new(stream).poll_write(cx, bytes),
            }
        })
        .await
    }

    /// False if the next read will wait.
    pub fn may_have_input(&self) -> bool {
        self.has_tls() || self.stream.may_be_readable()
    }

    pub fn has_tls(&self) -> bool {
        self.tls.is_some()
    }

    /// The most that stays in memory after a write of `bytes`.
    pub fn sealed_bytes_max(&self, bytes: usize) -> usize {
        self.tls.as_ref().map_or(0, |_| bytes.min(Tls::CHUNK_BYTES))
    }

    pub async fn flush(&self) -> io::Result<()> {
        poll_fn(|cx| match &self.tls {
            Some(tls) => (tls.borrow_mut()).poll_flush(cx, &mut &self.stream),
            None => Poll::Ready(Ok(())),
        })
        .await
    }

    pub async fn close(&self) -> io::Result<()> {
        self.tls.iter().for_each(|tls| tls.borrow_mut().close());
        self.flush().await?;
        poll_fn(|cx| Pin::new(&mut &self.stream).poll_close(cx)).await
    }
}
