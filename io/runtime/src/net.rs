//! Stream sockets and listeners, on the executor of the calling thread.

use std::cell::OnceCell;
use std::future::poll_fn;
use std::io::{self, IoSlice};
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll};

use futures_lite::{AsyncRead, AsyncWrite};
use rustix::io::{Errno, retry_on_intr};
use rustix::net::{RecvFlags, SendAncillaryBuffer, SendFlags, Shutdown, SocketFlags};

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

impl Stream {
    /// Waits for the next byte, and leaves it unread. `None` at the end of the stream.
    pub async fn peek(&self) -> io::Result<Option<u8>> {
        let receive = || {
            let (mut byte, flags) = ([0], RecvFlags::DONTWAIT | RecvFlags::PEEK);
            let (bytes, _) = rustix::net::recv(self, &mut byte[..], flags)?;
            Ok((bytes > 0).then_some(byte[0]))
        };
        std::future::poll_fn(|cx| self.0.poll(cx, |watch| &watch.readable, receive)).await
    }

    /// False if nothing has come since a read took all that there was.
    pub fn may_be_readable(&self) -> bool {
        self.0
            .watch()
            .is_none_or(|watch| watch.readable.is_raised())
    }
}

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

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        if let [only] = slices {
            return self.poll_write(cx, only);
        }
        let flags = SendFlags::DONTWAIT | SendFlags::NOSIGNAL;
        let send =
            || rustix::net::sendmsg(*self, slices, &mut SendAncillaryBuffer::default(), flags);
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

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut &*self).poll_write_vectored(cx, slices)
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

#[cfg(test)]
mod tests {
    use std::io::{Read, Write};
    use std::net::{TcpListener, TcpStream};
    use std::time::Duration;

    use futures_lite::future::poll_once;
    use futures_lite::{AsyncReadExt, AsyncWriteExt};

    use super::*;
    use crate::scheduler::tests::run;

    async fn connect() -> (Stream, TcpStream) {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        listener.set_nonblocking(true).unwrap();
        let address = listener.local_addr().unwrap();
        let listener = Listener::from(OwnedFd::from(listener));
        assert!(poll_once(listener.accept()).await.is_none());
        let client = TcpStream::connect(address).unwrap();
        let (stream, peer) = listener.accept().await.unwrap();
        assert_eq!(peer, client.local_addr().unwrap());
        (stream, client)
    }

    #[test]
    fn the_end_is_read_when_it_comes_in_one_event_with_the_last_bytes() {
        run(async |_| {
            let ((mut stream, mut client), mut buffer) = (connect().await, [0; 8]);
            assert!(poll_once(stream.read(&mut buffer)).await.is_none());
            client.write_all(b"last").unwrap();
            drop(client);
            assert_eq!(stream.read(&mut buffer).await.unwrap(), 4);
            assert_eq!(stream.read(&mut buffer).await.unwrap(), 0);
        });
    }

    #[test]
    fn a_stream_that_moves_to_another_executor_loses_no_byte() {
        let (mut moved, mut buffer) = (None, [0; 3]);
        run(async |host| {
            let (mut stream, mut client) = connect().await;
            assert!(poll_once(stream.read(&mut buffer)).await.is_none());
            client.write_all(b"onetwo").unwrap();
            stream.read_exact(&mut buffer).await.unwrap();
            host.sleep(Duration::from_millis(1)).await;
            moved = Some((OwnedFd::from(stream), client));
        });
        run(async |_| {
            let (descriptor, mut client) = moved.unwrap();
            let mut stream = Stream::from(descriptor);
            stream.read_exact(&mut buffer).await.unwrap();
            assert_eq!(&buffer, b"two");
            assert!(poll_once(stream.read(&mut buffer)).await.is_none());
            client.write_all(b"six").unwrap();
            stream.read_exact(&mut buffer).await.unwrap();
            assert_eq!(&buffer, b"six");
        });
    }

    #[test]
    fn a_full_socket_takes_the_rest_as_its_peer_reads() {
        run(async |_| {
            let ((mut stream, mut client), mut sent) = (connect().await, 0);
            let bytes = Vec::from_iter((0..16_u32 << 20).map(|at| (at % 251) as u8));
            while let Some(written) = poll_once(stream.write(&bytes[sent..])).await {
                sent += written.unwrap();
            }
            let reader = std::thread::spawn(move || {
                let mut all = Vec::new();
                client.read_to_end(&mut all).map(|_| all)
            });
            stream.write_all(&bytes[sent..]).await.unwrap();
            stream.close().await.unwrap();
            assert!(reader.join().unwrap().unwrap() == bytes);
        });
    }
}
