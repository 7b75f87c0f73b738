//! Opens and seals TLS records in the caller's buffers, through rustls's unbuffered interface. No I/O.

use std::io;

use futures_rustls::rustls::CommonState;
use futures_rustls::rustls::client::UnbufferedClientConnection;
use futures_rustls::rustls::server::UnbufferedServerConnection;
use futures_rustls::rustls::unbuffered::{ConnectionState, EncodeError, UnbufferedStatus};

/// The most that is kept of a message that has not all come. rustls sets no limit on its fragments' headers.
const PARTIAL_BYTES_MAX: usize = 64 << 10;
/// More than a closing notice takes, with a key update before it.
const CLOSE_BYTES_MAX: usize = 256;

pub(super) enum Side {
    Client(UnbufferedClientConnection),
    Server(UnbufferedServerConnection),
}

pub(super) struct Records {
    side: Side,
    /// The start of a record or of a handshake message. rustls must be shown it in every call.
    partial: Vec<u8>,
    /// Sealed, and not yet taken by the socket. rustls's own messages go here.
    pub unsent: Vec<u8>,
    has_ended: bool,
    has_failed: bool,
}

/// What to do once rustls has nothing else to do, and may send.
enum Goal<'a> {
    Open,
    Seal { plain: &'a [u8], out: &'a mut [u8] },
    Close { out: &'a mut [u8] },
}

/// What one call of rustls came to.
enum Step {
    Again,
    /// It put this many plain bytes in the room that it was given.
    Opened(usize),
    PeerClosed,
    /// It met its goal with this many bytes.
    Sealed(usize),
    /// It needs more input, or the connection is closed.
    Idle,
}

impl Records {
    pub fn new(side: Side) -> Self {
        Self {
            side,
            partial: Vec::new(),
            unsent: Vec::new(),
            has_ended: false,
            has_failed: false,
        }
    }

    fn state(&self) -> &CommonState {
        match &self.side {
            Side::Client(connection) => connection,
            Side::Server(connection) => connection,
        }
    }

    pub fn is_handshaking(&self) -> bool {
        self.state().is_handshaking()
    }

    /// In DER form.
    pub fn peer_certificate(&self) -> Option<&[u8]> {
        Some(self.state().peer_certificates()?.first()?)
    }

    /// Whether the peer has said that it will send no more.
    pub fn has_ended(&self) -> bool {
        self.has_ended
    }

    pub fn partial_bytes(&self) -> usize {
        self.partial.len()
    }

    /// Fails if an earlier call has. rustls itself would go on after some errors.
    pub fn check(&self) -> io::Result<()> {
        match self.has_failed {
            true => Err(io::Error::other("the TLS session has failed")),
            false => Ok(()),
        }
    }

    /// Takes the bytes that were received, which follow a gap of [`Self::partial_bytes`] in `buffer`.
    /// Returns how many plain bytes it has left at the front of `buffer`.
    pub fn open(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        buffer[..self.partial.len()].copy_from_slice(&self.partial);
        self.run(buffer, Goal::Open)
    }

    /// Returns how many bytes it has put in `out`, which must leave after [`Self::unsent`].
    pub fn seal(&mut self, plain: &[u8], out: &mut [u8]) -> io::Result<usize> {
        let mut partial = std::mem::take(&mut self.partial);
        self.run(&mut partial, Goal::Seal { plain, out })
    }

    pub fn close(&mut self) {
        let (mut partial, mut out) = (std::mem::take(&mut self.partial), [0; CLOSE_BYTES_MAX]);
        let bytes = self.run(&mut partial, Goal::Close { out: &mut out });
        self.unsent.extend_from_slice(&out[..bytes.unwrap_or(0)]);
    }

    fn run(&mut self, buffer: &mut [u8], goal: Goal<'_>) -> io::Result<usize> {
        self.check()?;
        let result = self.advance(buffer, goal);
        if result.is_err() {
            (self.has_failed, self.partial) = (true, Vec::new());
            // The alert that says why.
            while self.state().wants_write()
                && let (_, Ok(Step::Again)) = self.step(&mut [], &mut [], &mut Goal::Open)
            {
            }
        }
        result
    }

    fn advance(&mut self, buffer: &mut [u8], mut goal: Goal<'_>) -> io::Result<usize> {
        // Plain bytes take the place of the records that rustls has finished with.
        let (mut plain_bytes, mut used_bytes) = (0, 0);
        let result = loop {
            let (used, received) = buffer.split_at_mut(used_bytes);
            let (discarded, step) = self.step(received, &mut used[plain_bytes..], &mut goal);
            used_bytes += discarded;
            match step? {
                Step::Again => {}
                Step::Opened(bytes) => plain_bytes += bytes,
                Step::PeerClosed => self.has_ended = true,
                Step::Sealed(bytes) => break bytes,
                Step::Idle if matches!(goal, Goal::Open) => break plain_bytes,
                Step::Idle => return Err(io::ErrorKind::BrokenPipe.into()),
            }
        };
        let partial = if self.has_ended {
            &[]
        } else {
            &buffer[used_bytes..]
        };
        if partial.len() > PARTIAL_BYTES_MAX {
            return Err(io::Error::other("a TLS message is too long"));
        }
        self.partial = partial.to_vec();
        Ok(result)
    }

    /// Also returns how many bytes of `received` rustls has finished with.
    fn step(
        &mut self,
        received: &mut [u8],
        room: &mut [u8],
        goal: &mut Goal<'_>,
    ) -> (usize, io::Result<Step>) {
        let unsent = &mut self.unsent;
        match &mut self.side {
            Side::Client(connection) => {
                let status = connection.process_tls_records(received);
                (status.discard, follow(status, room, unsent, goal))
            }
            Side::Server(connection) => {
                let status = connection.process_tls_records(received);
                (status.discard, follow(status, room, unsent, goal))
            }
        }
    }
}

/// Does what rustls asks for.
fn follow<Data>(
    status: UnbufferedStatus<'_, '_, Data>,
    room: &mut [u8],
    unsent: &mut Vec<u8>,
    goal: &mut Goal<'_>,
) -> io::Result<Step> {
    Ok(match status.state.map_err(io::Error::other)? {
        // rustls keeps the plain bytes until the next call, in which their record's place is free.
        ConnectionState::ReadTraffic(_) if status.discard > 0 => Step::Again,
        ConnectionState::ReadTraffic(mut traffic) => {
            let record = traffic
                .next_record()
                .transpose()
                .map_err(io::Error::other)?;
            let plain = record.map_or(&[][..], |record| record.payload);
            let room = room
                .get_mut(..plain.len())
                .ok_or(io::ErrorKind::InvalidData)?;
            room.copy_from_slice(plain);
            Step::Opened(plain.len())
        }
        ConnectionState::EncodeTlsData(mut message) => {
            let start = unsent.len();
            if let Err(EncodeError::InsufficientSize(size)) = message.encode(&mut []) {
                unsent.resize(start + size.required_size, 0);
                message
                    .encode(&mut unsent[start..])
                    .map_err(io::Error::other)?;
            }
            Step::Again
        }
        ConnectionState::TransmitTlsData(encoded) => {
            encoded.done();
            Step::Again
        }
        ConnectionState::PeerClosed => Step::PeerClosed,
        ConnectionState::WriteTraffic(mut traffic) => {
            let sealed = match goal {
                Goal::Open => return Ok(Step::Idle),
                Goal::Seal { plain, out } => traffic.encrypt(plain, out),
                Goal::Close { out } => traffic.queue_close_notify(out),
            };
            Step::Sealed(sealed.map_err(io::Error::other)?)
        }
        ConnectionState::BlockedHandshake | ConnectionState::Closed => Step::Idle,
        // Early data, which no configuration here allows.
        _ => return Err(io::ErrorKind::InvalidData.into()),
    })
}
