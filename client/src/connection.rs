//! One connection: requests out, checked frames in. Its owner matches them up.
//!
//! All progress is kept in the struct, so a future that uses it can be dropped
//! at any point. After an error other than the broker's own, drop it.

use std::future::poll_fn;
use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker, ready};
use std::time::{Duration, Instant};

use bytes::Bytes;
use futures_lite::io::{AsyncRead, AsyncWrite, BufReader};
use millrace_model::compression::Codec;
use millrace_wire::v2::frame::{self, Envelope, FrameHeader, HEADER_BYTES, Status};
use millrace_wire::v2::{Command, TypedError, negotiation};

use crate::error::Error;

/// A byte stream to a broker.
pub(crate) trait Transport: AsyncRead + AsyncWrite + Send + Sync + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Sync + Unpin> Transport for T {}

/// A frame from the broker, decompressed.
pub(crate) struct Reply {
    pub request_id: u64,
    pub status: Status,
    payload: Bytes,
}

impl Reply {
    /// The payload, or the error that it holds.
    pub fn into_result(self) -> Result<Bytes, Error> {
        match self.status {
            Status::Error => Err(TypedError::decode(&self.payload)?.into()),
            _ => Ok(self.payload),
        }
    }
}

pub(crate) struct Connection {
    address: Address,
    stream: BufReader<Box<dyn Transport>>,
    /// `None` until the handshake is over.
    codec: Option<Codec>,
    next_request_id: u64,
    outbox: Vec<u8>,
    written: usize,
    header: [u8; HEADER_BYTES],
    body: Option<(FrameHeader, Vec<u8>)>,
    /// How much of the header, or else of the body, has arrived.
    filled: usize,
    /// When its login is about to expire.
    retire_at: Option<Instant>,
}

impl Connection {
    /// Shakes hands over `stream`, offering `compression`.
    pub async fn negotiate(
        address: &Address,
        stream: Box<dyn Transport>,
        compression: Codec,
    ) -> Result<Self, Error> {
        let mut this = Self {
            address: address.clone(),
            stream: BufReader::new(stream),
            codec: None,
            next_request_id: 0,
            outbox: Vec::new(),
            written: 0,
            header: [0; HEADER_BYTES],
            body: None,
            filled: 0,
            retire_at: None,
        };
        let mut offer = vec![compression, Codec::None];
        offer.dedup();
        let id = this.enqueue(Command::NEGOTIATE, |out| {
            negotiation::encode_offer(out, &offer)
        })?;
        let choice = this.receive(id).await?.into_result()?;
        this.codec = Some(negotiation::decode_choice(&choice)?);
        Ok(this)
    }

    /// The address that was dialed.
    pub fn address(&self) -> &Address {
        &self.address
    }

    /// Queues a request and returns its id.
    pub fn enqueue(
        &mut self,
        command: Command,
        payload: impl FnOnce(&mut Vec<u8>),
    ) -> Result<u64, Error> {
        let id = self.next_request_id;
        let (envelope, codec) = (
            Envelope::request(command, id),
            self.codec.unwrap_or_default(),
        );
        frame::write(&mut self.outbox, envelope, codec, payload)
            .map_err(|error| Error::Invalid(error.to_string()))?;
        self.next_request_id += 1;
        Ok(id)
    }

    /// The id that the next request will get.
    pub fn next_request_id(&self) -> u64 {
        self.next_request_id
    }

    /// Whether every queued request has been handed to the operating system.
    pub fn is_flushed(&self) -> bool {
        self.outbox.is_empty()
    }

    /// Writes what the socket takes. The task is woken when it takes more.
    pub fn write_some(&mut self, cx: &mut Context<'_>) -> Result<(), Error> {
        match self.poll_flush(cx) {
            Poll::Ready(Err(error)) => Err(self.broken(error)),
            _ => Ok(()),
        }
    }

    /// Sends a request ahead of the call that will wait for its reply, which
    /// is also the one to meet any error.
    pub fn write_ahead(&mut self) {
        _ = self.poll_flush(&mut Context::from_waker(Waker::noop()));
    }

    fn poll_flush(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        while self.written < self.outbox.len() {
            let rest = &self.outbox[self.written..];
            match ready!(Pin::new(&mut self.stream).poll_write(cx, rest))? {
                0 => return Poll::Ready(Err(io::ErrorKind::WriteZero.into())),
                bytes => self.written += bytes,
            }
        }
        ready!(Pin::new(&mut self.stream).poll_flush(cx))?;
        self.outbox.clear();
        self.written = 0;
        Poll::Ready(Ok(()))
    }

    /// The next frame.
    pub fn poll_reply(&mut self, cx: &mut Context<'_>) -> Poll<Result<Reply, Error>> {
        loop {
            let unfilled = match &mut self.body {
                Some((_, body)) => &mut body[self.filled..],
                None => &mut self.header[self.filled..],
            };
            if !unfilled.is_empty() {
                match ready!(Pin::new(&mut self.stream).poll_read(cx, unfilled)) {
                    Ok(0) => {
                        let kind = io::ErrorKind::UnexpectedEof;
                        let closed = io::Error::new(kind, "closed by the other side");
                        return Poll::Ready(Err(self.broken(closed)));
                    }
                    Ok(bytes) => self.filled += bytes,
                    Err(error) => return Poll::Ready(Err(self.broken(error))),
                }
                continue;
            }
            self.filled = 0;
            if let Some((header, body)) = self.body.take() {
                return Poll::Ready(Ok(Reply {
                    request_id: header.request_id,
                    status: header.status,
                    payload: header.open(body).map_err(Error::protocol)?.into(),
                }));
            }
            let header = FrameHeader::decode_from_server(&self.header, self.codec)
                .map_err(Error::protocol)?;
            self.body = Some((header, vec![0; header.encoded_len]));
        }
    }

    /// Sends what is queued and waits for a frame, which must answer `request_id`.
    pub async fn receive(&mut self, request_id: u64) -> Result<Reply, Error> {
        let reply = poll_fn(|cx| {
            self.write_some(cx)?;
            self.poll_reply(cx)
        });
        match reply.await? {
            reply if reply.request_id == request_id => Ok(reply),
            _ => Err(Error::protocol("it answers another request")),
        }
    }

    /// It is not reused in the last tenth of that time, in which a request might be cut short.
    pub fn note_login_expiry(&mut self, left: Duration) {
        self.retire_at = Instant::now().checked_add(left / 10 * 9);
    }

    /// Whether a connection with nothing outstanding is still open, silent and logged in.
    pub fn is_usable(&mut self) -> bool {
        let mut cx = Context::from_waker(Waker::noop());
        self.retire_at.is_none_or(|at| Instant::now() < at) && self.poll_reply(&mut cx).is_pending()
    }

    fn broken(&self, error: io::Error) -> Error {
        Error::Disconnected {
            address: self.address.to_string(),
            source: error.into(),
        }
    }
}

/// One request and its reply, on a connection that has no other outstanding.
pub(crate) async fn exchange<const FRAMES: usize>(
    connection: &mut Connection,
    command: Command,
    payload: &[u8],
) -> Result<[Bytes; FRAMES], Error> {
    let id = connection.enqueue(command, |out| out.extend_from_slice(payload))?;
    let mut frames = [const { Bytes::new() }; FRAMES];
    for frame in &mut frames {
        *frame = connection.receive(id).await?.into_result()?;
    }
    Ok(frames)
}

/// A node's `host:port`.
pub(crate) type Address = Arc<str>;
