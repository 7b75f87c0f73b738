//! A connection on a load core. Frames are read in place, in a buffer as large as the largest.

use std::io::ErrorKind;
use std::net::SocketAddr;
use std::os::fd::{FromRawFd, IntoRawFd};
use std::pin::Pin;
use std::task::{Context, Poll};

use futures_lite::{AsyncRead, AsyncWrite, ready};
use glommio::net::TcpStream;

use super::BenchError;
use super::protocol::{FrameBytes, Protocol};

const BUFFER_BYTES_MIN: usize = 64 << 10;

pub(super) struct Connection {
    stream: TcpStream,
    frame_bytes: FrameBytes,
    buffer: Vec<u8>,
    /// `buffer[start..end]` has been received and not yet taken.
    start: usize,
    end: usize,
}

impl Connection {
    /// Blocks, so it must be called before the measurement starts.
    pub(super) fn open(protocol: &dyn Protocol, leader: SocketAddr) -> Result<Self, BenchError> {
        let stream = protocol.connect(leader)?;
        stream
            .set_nonblocking(true)
            .map_err(BenchError::io("set up a connection"))?;
        // SAFETY: `into_raw_fd` gives up an open socket, so the new stream is its only owner.
        let stream = unsafe { TcpStream::from_raw_fd(stream.into_raw_fd()) };
        let buffer = vec![0; BUFFER_BYTES_MIN];
        Ok(Self {
            stream,
            frame_bytes: protocol.frame_bytes(),
            buffer,
            start: 0,
            end: 0,
        })
    }

    /// Sends `bytes[*sent..]`, and is ready when all of it has gone.
    pub(super) fn poll_send(
        &mut self,
        context: &mut Context<'_>,
        bytes: &[u8],
        sent: &mut usize,
    ) -> Poll<Result<(), BenchError>> {
        while *sent < bytes.len() {
            *sent += ready!(Pin::new(&mut self.stream).poll_write(context, &bytes[*sent..]))
                .map_err(BenchError::io("send to the broker"))?;
        }
        Poll::Ready(Ok(()))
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
            if self.start > 0 {
                self.buffer.copy_within(self.start..self.end, 0);
                (self.start, self.end) = (0, self.end - self.start);
            }
            if frame_bytes > self.buffer.len() {
                self.buffer.resize(frame_bytes, 0);
            }
            let read =
                ready!(Pin::new(&mut self.stream).poll_read(context, &mut self.buffer[self.end..]));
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

    pub(super) fn take(&mut self, frame_bytes: usize) -> &[u8] {
        self.start += frame_bytes;
        &self.buffer[self.start - frame_bytes..self.start]
    }
}
