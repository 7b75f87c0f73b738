//! A connection on a load core. Frames are read in place, in a buffer as large as the largest.

use std::io::{self, ErrorKind, Read};
use std::net::SocketAddr;
use std::os::fd::{FromRawFd, IntoRawFd};
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use futures_lite::future::poll_fn;
use futures_lite::{AsyncRead, AsyncWrite, ready};
use glommio::net::TcpStream;
use millrace_runtime::uring::{PolledStream, set_socket_option};
use millrace_shards::Tls;

use super::error::BenchError;
use super::protocol::traits::{FrameBytes, Protocol};
use super::socket::Socket;

const BUFFER_BYTES_MIN: usize = 64 << 10;
/// How much of a large frame must have come before this side is woken. On loopback the sender
/// pays for each wake-up.
const WAKE_BYTES: usize = 512 << 10;
/// After this a blocking read leaves the wait to the executor, which notices a stopped run.
const BLOCKING_MAX: Duration = Duration::from_millis(100);

/// The bytes as they travel.
struct Line {
    stream: PolledStream,
    /// The same socket, if waiting for a reply may block the core.
    blocking: Option<std::net::TcpStream>,
}

impl AsyncRead for Line {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        room: &mut [u8],
    ) -> Poll<io::Result<usize>> {
        match self.blocking.as_mut().map(|stream| stream.read(room)) {
            Some(Ok(bytes)) => Poll::Ready(Ok(bytes)),
            _ => Pin::new(&mut self.stream).poll_read(context, room),
        }
    }
}

pub(super) struct Connection {
    line: Line,
    tls: Option<Tls>,
    frame_bytes: FrameBytes,
    buffer: Vec<u8>,
    /// `buffer[start..end]` has been received and not yet taken.
    start: usize,
    end: usize,
    wake_bytes: usize,
}

impl Connection {
    /// Blocks, so it must be called before the measurement starts.
    ///
    /// A connection that `is_alone`, with one request in flight and nothing else on its core, waits
    /// in a blocking read as the floor's client does, so that the executor's cost is not measured.
    pub(super) fn open(
        protocol: &dyn Protocol,
        leader: SocketAddr,
        is_alone: bool,
    ) -> Result<Self, BenchError> {
        let Socket { tcp: stream, tls } = protocol.connect(leader)?;
        let blocking = (stream.set_nonblocking(!is_alone))
            .and_then(|()| stream.set_read_timeout(Some(BLOCKING_MAX)))
            .and_then(|()| is_alone.then(|| stream.try_clone()).transpose())
            .map_err(BenchError::io("set up a connection"))?;
        // SAFETY: `into_raw_fd` gives up an open socket, so the new stream is its only owner.
        let stream = unsafe { TcpStream::from_raw_fd(stream.into_raw_fd()) }.into();
        let buffer = vec![0; BUFFER_BYTES_MIN];
        Ok(Self {
            line: Line { stream, blocking },
            tls: tls.map(Tls::new),
            frame_bytes: protocol.frame_bytes(),
            buffer,
            start: 0,
            end: 0,
            wake_bytes: 1,
        })
    }

    /// Sends `bytes[*sent..]`, and is ready when all of it has gone.
    pub(super) fn poll_send(
        &mut self,
        context: &mut Context<'_>,
        bytes: &[u8],
        sent: &mut usize,
    ) -> Poll<Result<(), BenchError>> {
        let (stream, failed) = (&mut self.line.stream, || {
            BenchError::io("send to the broker")
        });
        while *sent < bytes.len() {
            let written = match &mut self.tls {
                Some(tls) => tls.poll_write(context, stream, &bytes[*sent..]),
                None => Pin::new(&mut *stream).poll_write(context, &bytes[*sent..]),
            };
            *sent += ready!(written).map_err(failed())?;
        }
        match &mut self.tls {
            Some(tls) => tls.poll_flush(context, stream).map_err(failed()),
            None => Poll::Ready(Ok(())),
        }
    }

    /// Ready with the length of the next frame, once [`Self::take`] can have all of it.
    pub(super) fn poll_frame(
        &mut self,
        context: &mut Context<'_>,
    ) -> Poll<Result<usize, BenchError>> {
        loop {
            let unread = &self.buffer[self.start..self.end];
            let frame_bytes = (self.frame_bytes)(unread)?.unwrap_or(BUFFER_BYTES_MIN);
            if frame_bytes <= unread.len() {
                return Poll::Ready(Ok(frame_bytes));
            }
            let missing_bytes = frame_bytes - unread.len();
            // With TLS, up to a record of what is missing may have left the socket already.
            let held_bytes = self.tls.as_ref().map_or(0, |_| BUFFER_BYTES_MIN);
            self.wake_at(match missing_bytes > BUFFER_BYTES_MIN {
                true => (missing_bytes - held_bytes).min(WAKE_BYTES),
                false => 1,
            })?;
            if self.start > 0 {
                self.buffer.copy_within(self.start..self.end, 0);
                (self.start, self.end) = (0, self.end - self.start);
            }
            if frame_bytes > self.buffer.len() {
                self.buffer.resize(frame_bytes, 0);
            }
            let room = &mut self.buffer[self.end..];
            let read = ready!(match &mut self.tls {
                Some(tls) => tls.poll_read(context, &mut self.line, room),
                None => Pin::new(&mut self.line).poll_read(context, room),
            });
            self.end += read
                .and_then(|bytes| {
                    if bytes == 0 {
                        Err(ErrorKind::UnexpectedEof.into())
                    } else {
                        Ok(bytes)
                    }
                })
                .map_err(BenchError::io("read from the broker"))?;
        }
    }

    /// One request and its reply, on a connection that has no other in flight.
    pub(super) async fn call(&mut self, request: &[u8]) -> Result<&[u8], BenchError> {
        let mut sent_bytes = 0;
        poll_fn(|context| self.poll_send(context, request, &mut sent_bytes)).await?;
        let frame_bytes = poll_fn(|context| self.poll_frame(context)).await?;
        Ok(self.take(frame_bytes))
    }

    fn wake_at(&mut self, bytes: usize) -> Result<(), BenchError> {
        if std::mem::replace(&mut self.wake_bytes, bytes) == bytes {
            return Ok(());
        }
        let option = (libc::SOL_SOCKET, libc::SO_RCVLOWAT);
        set_socket_option(&self.line.stream, option, bytes as libc::c_int)
            .map_err(BenchError::io("set up a connection"))
    }

    pub(super) fn take(&mut self, frame_bytes: usize) -> &[u8] {
        self.start += frame_bytes;
        &self.buffer[self.start - frame_bytes..self.start]
    }
}
