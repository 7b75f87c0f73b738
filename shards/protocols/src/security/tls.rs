//! TLS over a socket that it does not own, so that a connection can move between shards.
//!
//! rustls reads and writes a record at a time. A buffer that a core's connections share turns that
//! into one system call for many records, and an idle connection holds none of it.

use std::cell::RefCell;
use std::future::poll_fn;
use std::io::{self, ErrorKind, Read, Write};
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use futures_lite::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use futures_rustls::rustls::{Connection, ServerConnection};

use super::certificates::Certificates;
use super::worker::Worker;
use crate::guess::guess_protocol;

const CHUNK_BYTES: usize = 128 << 10;
const READ_BYTES_MIN: usize = 4 << 10;
const HANDSHAKE_RECORD: u8 = 0x16;

thread_local! {
    /// A chunk, with room for its records' headers and for what rustls had queued.
    static SCRATCH: RefCell<Box<[u8]>> = RefCell::new(vec![0; CHUNK_BYTES + READ_BYTES_MIN].into());
}

/// One side of a connection whose handshake is over.
pub struct Tls {
    connection: Connection,
    /// Received, and not yet decrypted for want of room.
    unread: Vec<u8>,
    /// Encrypted, and not yet taken by the socket.
    unsent: Vec<u8>,
}

impl Tls {
    /// The most that one write takes.
    pub const CHUNK_BYTES: usize = CHUNK_BYTES;

    /// Takes a client or a server connection. The socket is passed to each call.
    pub fn new(connection: impl Into<Connection>) -> Self {
        let mut connection = connection.into();
        connection.set_buffer_limit(None);
        Self {
            connection,
            unread: Vec::new(),
            unsent: Vec::new(),
        }
    }

    /// As [`AsyncRead::poll_read`].
    pub fn poll_read(
        &mut self,
        cx: &mut Context<'_>,
        socket: &mut (impl AsyncRead + Unpin + ?Sized),
        out: &mut [u8],
    ) -> Poll<io::Result<usize>> {
        let kept = std::mem::take(&mut self.unread);
        let mut filled = self.decrypt(&kept, out)?;
        SCRATCH.with_borrow_mut(|scratch| {
            loop {
                if let Some(bytes) = filled {
                    return Poll::Ready(Ok(bytes));
                }
                let room = &mut scratch[..out.len().clamp(READ_BYTES_MIN, CHUNK_BYTES)];
                filled = match ready!(Pin::new(&mut *socket).poll_read(cx, room))? {
                    0 => Some(0),
                    bytes => self.decrypt(&room[..bytes], out)?,
                };
            }
        })
    }

    /// How much of `out` it filled, which is none at the end. `None` if it needs more input.
    fn decrypt(&mut self, mut received: &[u8], out: &mut [u8]) -> io::Result<Option<usize>> {
        let mut filled = 0;
        while filled < out.len() {
            match self.connection.reader().read(&mut out[filled..]) {
                Ok(0) => break,
                Ok(bytes) => filled += bytes,
                Err(error) if error.kind() != ErrorKind::WouldBlock => return Err(error),
                Err(_) if received.is_empty() => return Ok((filled > 0).then_some(filled)),
                Err(_) => {
                    self.connection.read_tls(&mut received)?;
                    (self.connection.process_new_packets()).map_err(io::Error::other)?;
                }
            }
        }
        self.unread.extend_from_slice(received);
        Ok(Some(filled))
    }

    /// As [`AsyncWrite::poll_write`]. Only [`Tls::poll_flush`] makes sure that it all leaves.
    pub fn poll_write(
        &mut self,
        cx: &mut Context<'_>,
        socket: &mut (impl AsyncWrite + Unpin + ?Sized),
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        ready!(self.poll_flush(cx, socket))?;
        let taken = (self.connection.writer()).write(&bytes[..bytes.len().min(CHUNK_BYTES)])?;
        _ = self.poll_flush(cx, socket)?;
        Poll::Ready(Ok(taken))
    }

    /// Ready once the socket has taken every record. It does not flush the socket itself.
    pub fn poll_flush(
        &mut self,
        cx: &mut Context<'_>,
        socket: &mut (impl AsyncWrite + Unpin + ?Sized),
    ) -> Poll<io::Result<()>> {
        if !self.unsent.is_empty() {
            let sent = send(cx, socket, &self.unsent)?;
            self.unsent.drain(..sent);
            self.unsent.shrink_to_fit();
        }
        while self.unsent.is_empty() && self.connection.wants_write() {
            SCRATCH.with_borrow_mut(|scratch| {
                let bytes = self.connection.write_tls(&mut &mut scratch[..])?;
                let sent = send(cx, socket, &scratch[..bytes])?;
                self.unsent.extend_from_slice(&scratch[sent..bytes]);
                io::Result::Ok(())
            })?;
        }
        match self.unsent.is_empty() {
            true => Poll::Ready(Ok(())),
            false => Poll::Pending,
        }
    }

    /// Queues the notice that nothing more will be written.
    pub fn close(&mut self) {
        self.connection.send_close_notify();
    }
}

/// Writes until the socket is full, and returns how much it took.
fn send(
    cx: &mut Context<'_>,
    socket: &mut (impl AsyncWrite + Unpin + ?Sized),
    bytes: &[u8],
) -> io::Result<usize> {
    let mut sent = 0;
    while sent < bytes.len() {
        match Pin::new(&mut *socket).poll_write(cx, &bytes[sent..])? {
            Poll::Ready(0) => return Err(ErrorKind::WriteZero.into()),
            Poll::Ready(bytes) => sent += bytes,
            Poll::Pending => break,
        }
    }
    Ok(sent)
}

/// Shakes hands as the server. The shard moves the bytes, and `worker` does the cryptography.
pub async fn accept(
    worker: &Worker<Certificates>,
    socket: &mut (impl AsyncRead + AsyncWrite + Unpin + ?Sized),
) -> io::Result<Tls> {
    let mut begun: Option<Tls> = None;
    loop {
        let mut received = vec![0; READ_BYTES_MIN];
        match socket.read(&mut received).await? {
            0 => return Err(ErrorKind::UnexpectedEof.into()),
            _ if begun.is_none() && received[0] != HANDSHAKE_RECORD => {
                let protocol = guess_protocol(&std::array::from_fn(|at| received[at]));
                return Err(io::Error::other(format!(
                    "the client speaks {protocol} without TLS"
                )));
            }
            bytes => received.truncate(bytes),
        }
        let step = worker.run(move |certificates| {
            let mut tls = match begun {
                Some(tls) => tls,
                None => Tls::new(
                    ServerConnection::new(certificates.current()).map_err(io::Error::other)?,
                ),
            };
            let mut rest = &received[..];
            while tls.connection.is_handshaking() && !rest.is_empty() {
                if tls.connection.read_tls(&mut rest)? == 0 {
                    return Err(ErrorKind::UnexpectedEof.into());
                }
                if let Err(error) = tls.connection.process_new_packets() {
                    return Ok((tls, Err(io::Error::other(error))));
                }
            }
            tls.unread = rest.to_vec();
            io::Result::Ok((tls, Ok(())))
        });
        let (mut tls, verdict) = step.await.ok_or(ErrorKind::ConnectionAborted)??;
        // After a failure too: the alert tells the client why.
        let flushed = poll_fn(|cx| tls.poll_flush(cx, socket)).await;
        if verdict.is_err() {
            _ = socket.close().await;
        }
        verdict.and(flushed)?;
        if !tls.connection.is_handshaking() {
            return Ok(tls);
        }
        begun = Some(tls);
    }
}
