//! A connection on a load core. Frames are read in place, in a buffer as large as the largest.

use std::io::ErrorKind;
use std::net::SocketAddr;
use std::pin::Pin;
use std::task::{Context, Poll};

use futures_lite::future::poll_fn;
use futures_lite::{AsyncRead, AsyncWrite, ready};
use millrace_runtime::uring::set_socket_option;
use millrace_shards::Tls;

use super::error::BenchError;
use super::phase::Core;
use super::protocol::traits::FrameBytes;
use super::reactor::Stream;
use super::socket::Socket;

const BUFFER_BYTES_MIN: usize = 64 << 10;
/// How much of a large frame must have come before this side is woken. On loopback the sender
/// pays for each wake-up.
const WAKE_BYTES: usize = 512 << 10;

pub(super) struct Connection {
    stream: Stream,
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
    pub(super) fn open(core: &Core, leader: SocketAddr) -> Result<Self, BenchError> {
        let protocol = &core.shared.protocol;
        let Socket { tcp, tls } = protocol.connect(leader)?;
        let stream =
            Stream::new(&core.reactor, tcp).map_err(BenchError::io("set up a connection"))?;
        let buffer = vec![0; BUFFER_BYTES_MIN];
        Ok(Self {
            stream,
            tls,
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
        let (stream, failed) = (&mut self.stream, || BenchError::io("send to the broker"));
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
                Some(tls) => tls.poll_read(context, &mut self.stream, room),
                None => Pin::new(&mut self.stream).poll_read(context, room),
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
        set_socket_option(&self.stream.tcp, option, bytes as libc::c_int)
            .map_err(BenchError::io("set up a connection"))
    }

    pub(super) fn take(&mut self, frame_bytes: usize) -> &[u8] {
        self.start += frame_bytes;
        &self.buffer[self.start - frame_bytes..self.start]
    }
}
