//! TLS over a socket that it does not own, so that a connection can move between shards.
//!
//! rustls works on our buffers, many records at a time. A large read lands in the caller's buffer
//! and is decrypted there. Everything else passes through a buffer that a core's connections share,
//! so an idle connection holds none.

use std::cell::RefCell;
use std::future::poll_fn;
use std::io::{self, ErrorKind};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use futures_lite::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use futures_rustls::pki_types::ServerName;
use futures_rustls::rustls::client::UnbufferedClientConnection;
use futures_rustls::rustls::server::UnbufferedServerConnection;
use futures_rustls::rustls::{ClientConfig, ServerConfig};

use super::certificates::Certificates;
use super::tls_records::{Records, Side};
use super::worker::Worker;
use crate::guess::guess_protocol;

const CHUNK_BYTES: usize = 128 << 10;
const READ_BYTES_MIN: usize = 4 << 10;
/// Decrypting this much takes under a tenth of a millisecond.
const READ_BYTES_MAX: usize = 512 << 10;
/// The first byte that a client of TLS sends.
pub const HANDSHAKE_RECORD: u8 = 0x16;

thread_local! {
    /// A chunk, with room for its records' headers and for what rustls had queued.
    static SCRATCH: RefCell<Box<[u8]>> = RefCell::new(vec![0; CHUNK_BYTES + READ_BYTES_MIN].into());
}

/// One side of a connection whose handshake is over. The socket is passed to each call.
pub struct Tls {
    records: Records,
    /// Decrypted, and not yet read for want of room.
    unread: Vec<u8>,
}

impl Tls {
    /// The most that one write takes.
    pub const CHUNK_BYTES: usize = CHUNK_BYTES;

    fn new(side: Side) -> Self {
        Self {
            records: Records::new(side),
            unread: Vec::new(),
        }
    }

    fn server(config: Arc<ServerConfig>) -> io::Result<Self> {
        let connection = UnbufferedServerConnection::new(config).map_err(io::Error::other)?;
        Ok(Self::new(Side::Server(connection)))
    }

    /// Shakes hands as a client, on the calling thread.
    pub async fn connect(
        config: Arc<ClientConfig>,
        name: ServerName<'static>,
        socket: &mut (impl AsyncRead + AsyncWrite + Unpin + ?Sized),
    ) -> io::Result<Self> {
        let connection = UnbufferedClientConnection::new(config, name).map_err(io::Error::other)?;
        let (mut tls, mut received) = (Self::new(Side::Client(connection)), Vec::new());
        loop {
            let verdict = tls.take_handshake(&received);
            if tls.answer_handshake(verdict, socket).await? {
                return Ok(tls);
            }
            received = receive(socket).await?;
        }
    }

    fn take_handshake(&mut self, received: &[u8]) -> io::Result<()> {
        let mut buffer = [&vec![0; self.records.partial_bytes()], received].concat();
        let plain_bytes = self.records.open(&mut buffer)?;
        self.unread.extend_from_slice(&buffer[..plain_bytes]);
        Ok(())
    }

    /// Returns whether the handshake is over.
    async fn answer_handshake(
        &mut self,
        verdict: io::Result<()>,
        socket: &mut (impl AsyncWrite + Unpin + ?Sized),
    ) -> io::Result<bool> {
        // After a failure too: the alert tells the peer why.
        let flushed = poll_fn(|cx| self.poll_flush(cx, socket)).await;
        if verdict.is_err() {
            _ = socket.close().await;
        }
        verdict.and(flushed)?;
        match self.records.is_handshaking() {
            true if self.records.has_ended() => Err(ErrorKind::UnexpectedEof.into()),
            is_handshaking => Ok(!is_handshaking),
        }
    }

    /// As [`AsyncRead::poll_read`]. It may also change `out` beyond the bytes that it reports.
    pub fn poll_read(
        &mut self,
        cx: &mut Context<'_>,
        socket: &mut (impl AsyncRead + Unpin + ?Sized),
        out: &mut [u8],
    ) -> Poll<io::Result<usize>> {
        if !self.unread.is_empty() {
            let bytes = out.len().min(self.unread.len());
            out[..bytes].copy_from_slice(&self.unread[..bytes]);
            self.unread = self.unread[bytes..].to_vec();
            return Poll::Ready(Ok(bytes));
        }
        while !self.records.has_ended() && !out.is_empty() {
            let partial_bytes = self.records.partial_bytes();
            let filled = if out.len() >= partial_bytes + READ_BYTES_MIN {
                let room = out.len().min(READ_BYTES_MAX);
                ready!(self.poll_open(cx, socket, &mut out[..room]))?
            } else {
                ready!(SCRATCH.with_borrow_mut(|scratch| {
                    let room = partial_bytes + out.len().max(READ_BYTES_MIN);
                    let room = room.min(scratch.len());
                    let plain_bytes = ready!(self.poll_open(cx, socket, &mut scratch[..room]))?;
                    Poll::Ready(io::Result::Ok(plain_bytes.map(|plain_bytes| {
                        let (now, later) =
                            scratch[..plain_bytes].split_at(plain_bytes.min(out.len()));
                        out[..now.len()].copy_from_slice(now);
                        self.unread = later.to_vec();
                        now.len()
                    })))
                }))?
            };
            if let Some(bytes) = filled {
                return Poll::Ready(Ok(bytes));
            }
        }
        Poll::Ready(Ok(0))
    }

    /// Reads once, and leaves the plain bytes at the front of `buffer`. There are none at the end
    /// of the stream. `None` if no record of them is whole yet.
    fn poll_open(
        &mut self,
        cx: &mut Context<'_>,
        socket: &mut (impl AsyncRead + Unpin + ?Sized),
        buffer: &mut [u8],
    ) -> Poll<io::Result<Option<usize>>> {
        self.records.check()?;
        let start = self.records.partial_bytes();
        Poll::Ready(Ok(
            match ready!(Pin::new(socket).poll_read(cx, &mut buffer[start..]))? {
                0 => Some(0),
                bytes => {
                    Some(self.records.open(&mut buffer[..start + bytes])?).filter(|it| *it > 0)
                }
            },
        ))
    }

    /// As [`AsyncWrite::poll_write`]. Only [`Tls::poll_flush`] makes sure that it all leaves.
    pub fn poll_write(
        &mut self,
        cx: &mut Context<'_>,
        socket: &mut (impl AsyncWrite + Unpin + ?Sized),
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        ready!(self.poll_flush(cx, socket))?;
        let taken = &bytes[..bytes.len().min(CHUNK_BYTES)];
        SCRATCH.with_borrow_mut(|scratch| {
            let sealed_bytes = self.records.seal(taken, scratch)?;
            let sent = match self.records.unsent.is_empty() {
                true => send(cx, socket, &scratch[..sealed_bytes])?,
                false => 0,
            };
            self.records
                .unsent
                .extend_from_slice(&scratch[sent..sealed_bytes]);
            Poll::Ready(Ok(taken.len()))
        })
    }

    /// Ready once the socket has taken every record. It does not flush the socket itself.
    pub fn poll_flush(
        &mut self,
        cx: &mut Context<'_>,
        socket: &mut (impl AsyncWrite + Unpin + ?Sized),
    ) -> Poll<io::Result<()>> {
        let unsent = &mut self.records.unsent;
        if !unsent.is_empty() {
            let sent = send(cx, socket, unsent)?;
            unsent.drain(..sent);
            unsent.shrink_to_fit();
        }
        match unsent.is_empty() {
            true => Poll::Ready(Ok(())),
            false => Poll::Pending,
        }
    }

    /// The one that the peer showed and the handshake checked, in DER form.
    pub fn peer_certificate(&self) -> Option<&[u8]> {
        self.records.peer_certificate()
    }

    /// Queues the notice that nothing more will be written.
    pub fn close(&mut self) {
        self.records.close();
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

/// The next bytes of a handshake.
async fn receive(socket: &mut (impl AsyncRead + Unpin + ?Sized)) -> io::Result<Vec<u8>> {
    let mut received = vec![0; READ_BYTES_MIN];
    match socket.read(&mut received).await? {
        0 => return Err(ErrorKind::UnexpectedEof.into()),
        bytes => received.truncate(bytes),
    }
    Ok(received)
}

/// Shakes hands as the server. The shard moves the bytes, and `worker` does the cryptography. With
/// `alpn`, a client that names its protocols must name that one.
pub async fn accept(
    worker: &Worker<Certificates>,
    alpn: Option<&'static [u8]>,
    socket: &mut (impl AsyncRead + AsyncWrite + Unpin + ?Sized),
) -> io::Result<Tls> {
    let mut begun: Option<Tls> = None;
    loop {
        let received = receive(socket).await?;
        if begun.is_none() && received[0] != HANDSHAKE_RECORD {
            let protocol = guess_protocol(&std::array::from_fn(|at| {
                received.get(at).copied().unwrap_or(0)
            }));
            return Err(io::Error::other(format!(
                "the client speaks {protocol} without TLS"
            )));
        }
        let step = worker.run(move |certificates| {
            let mut tls = match begun {
                Some(tls) => tls,
                None => {
                    let mut config = certificates.current();
                    if let Some(alpn) = alpn {
                        Arc::make_mut(&mut config).alpn_protocols = vec![alpn.into()];
                    }
                    Tls::server(config)?
                }
            };
            let verdict = tls.take_handshake(&received);
            io::Result::Ok((tls, verdict))
        });
        let (mut tls, verdict) = step.await.ok_or(ErrorKind::ConnectionAborted)??;
        if tls.answer_handshake(verdict, socket).await? {
            return Ok(tls);
        }
        begun = Some(tls);
    }
}
