//! Stream sockets and listeners, on the executor of the calling thread.

use std::cell::OnceCell;
use std::future::poll_fn;
use std::io;
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll};

use futures_lite::{AsyncRead, AsyncWrite};
use rustix::io::{Errno, retry_on_intr};
use rustix::net::{RecvFlags, SendFlags, Shutdown, SocketFlags};

use crate::reactor::{Reactor, Watch};
use crate::scheduler::reactor;
use crate::signal::Signal;

/// A descriptor that joins the reactor when it first has to wait.
struct Socket {
    /// `None` only once it has been given up.
    descriptor: Option<OwnedFd>,
    watched: OnceCell<(Rc<Reactor>, Rc<Watch>)>,
}

impl Socket {
    fn new(descriptor: OwnedFd) -> Self {
        Self {
            descriptor: Some(descriptor),
            watched: OnceCell::new(),
        }
    }

    fn descriptor(&self) -> BorrowedFd<'_> {
        self.descriptor.as_ref().expect("it is open").as_fd()
    }

    fn watch(&self) -> Option<&Watch> {
        self.watched.get().map(|(_, watch)| &**watch)
    }

    fn leave_reactor(&mut self) {
        if let Some((reactor, watch)) = self.watched.take() {
            reactor.sockets.remove(self.descriptor(), &watch);
        }
    }

    /// Makes a call that does not block. If it would have, waits for `signal`.
    fn poll<T>(
        &self,
        cx: &Context<'_>,
        signal: fn(&Watch) -> &Signal,
        call: impl FnMut() -> rustix::io::Result<T>,
    ) -> Poll<io::Result<T>> {
        match retry_on_intr(call) {
            Err(Errno::AGAIN) => {}
            done => return Poll::Ready(done.map_err(io::Error::from)),
        }
        if self.watch().is_none() {
            let reactor = reactor();
            let watch = reactor.sockets.add(self.descriptor())?;
            _ = self.watched.set((reactor, watch));
        }
        let signal = signal(self.watch().expect("it was just added"));
        signal.lower();
        signal.watch(cx);
        Poll::Pending
    }
}

impl Drop for Socket {
    fn drop(&mut self) {
        self.leave_reactor();
    }
}

/// A connected TCP or Unix socket. One task may read it while one writes.
pub struct Stream(Socket);

impl From<OwnedFd> for Stream {
    fn from(descriptor: OwnedFd) -> Self {
        Self(Socket::new(descriptor))
    }
}

/// For another thread to go on with. No byte is lost.
impl From<Stream> for OwnedFd {
    fn from(Stream(mut socket): Stream) -> Self {
        socket.leave_reactor();
        socket.descriptor.take().expect("it is open")
    }
}

impl AsFd for Stream {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.descriptor()
    }
}

impl AsyncRead for &Stream {
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut [u8],
    ) -> Poll<io::Result<usize>> {
        if let Some(watch) = self.0.watch().filter(|watch| !watch.readable.is_raised()) {
            watch.readable.watch(cx);
            return Poll::Pending;
        }
        let receive = || Ok(rustix::net::recv(*self, &mut *buffer, RecvFlags::DONTWAIT)?.0);
        let bytes = std::task::ready!(self.0.poll(cx, |watch| &watch.readable, receive))?;
        // A short read took all that there was, and another would be a wasted system call.
        if let Some(watch) = self.0.watch()
            && (1..buffer.len()).contains(&bytes)
            && !watch.may_read_short.get()
        {
            watch.readable.lower();
        }
        Poll::Ready(Ok(bytes))
    }
}

impl AsyncWrite for &Stream {
    fn poll_write(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        let send = || rustix::net::send(*self, bytes, SendFlags::DONTWAIT | SendFlags::NOSIGNAL);
        self.0.poll(cx, |watch| &watch.writable, send)
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_close(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(rustix::net::shutdown(*self, Shutdown::Write)?))
    }
}

impl AsyncRead for Stream {
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut [u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut &*self).poll_read(cx, buffer)
    }
}

impl AsyncWrite for Stream {
    fn poll_write(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut &*self).poll_write(cx, bytes)
    }

    fn poll_flush(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut &*self).poll_flush(cx)
    }

    fn poll_close(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut &*self).poll_close(cx)
    }
}

/// A listening TCP socket that does not block. Several threads may each have a duplicate.
pub struct Listener(Socket);

impl From<OwnedFd> for Listener {
    fn from(descriptor: OwnedFd) -> Self {
        Self(Socket::new(descriptor))
    }
}

impl Listener {
    /// The next connection, and its peer's address.
    pub async fn accept(&self) -> io::Result<(Stream, SocketAddr)> {
        let flags = SocketFlags::NONBLOCK | SocketFlags::CLOEXEC;
        let accept = || rustix::net::acceptfrom_with(self.0.descriptor(), flags);
        let (socket, peer) = poll_fn(|cx| self.0.poll(cx, |watch| &watch.readable, accept)).await?;
        Ok((socket.into(), peer.ok_or(Errno::NOTCONN)?.try_into()?))
    }
}
