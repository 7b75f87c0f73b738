//! The 32-byte frame header: its rules, and writing a frame in place.
//!
//! Every [`FrameError`] is a protocol violation: close the connection. An
//! unknown command is not one, so that it can get a typed error.

use millrace_model::binary::{Reader, patch};
use millrace_model::compression::{self, Codec, DecompressError, Decompressor};

use super::command::Command;
use crate::splice::Splices;

/// The size of a frame's header.
pub const HEADER_BYTES: usize = 32;
/// The largest payload, before and after compression.
pub const PAYLOAD_BYTES_MAX: usize = 64 * 1024 * 1024;
/// The first four bytes of every frame.
pub const MAGIC: [u8; 4] = *b"CRS2";
/// The protocol version.
pub const VERSION: u16 = 2;

/// A frame's role in the conversation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// The client's first frame.
    NegotiationRequest = 1,
    /// The server's first frame.
    NegotiationResponse = 2,
    /// Every later frame of the client.
    Request = 3,
    /// A reply to anything but STREAM.
    Response = 4,
    /// A reply to STREAM.
    Stream = 5,
}

/// How a request went.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Status {
    /// On the client's frames.
    None = 0,
    /// Success.
    Ok = 1,
    /// The payload is a typed error.
    Error = 2,
    /// The last frame of a stream.
    StreamEnd = 3,
}

/// A protocol violation.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum FrameError {
    #[error("not a Wire v2 frame: it starts with {0:02x?}")]
    Magic([u8; 4]),
    #[error("frame has an invalid {field}: {value}")]
    Field { field: &'static str, value: u64 },
    #[error("payload of {bytes} bytes exceeds the limit of {PAYLOAD_BYTES_MAX}")]
    TooLarge { bytes: usize },
    #[error("a frame of kind {0:?} is out of place")]
    Unexpected(Kind),
    #[error("frame uses compression {used}, but {negotiated} was negotiated")]
    Compression { used: Codec, negotiated: Codec },
    #[error("frame checksum is {stored:#010x}, but its payload gives {computed:#010x}")]
    Checksum { stored: u32, computed: u32 },
    #[error(transparent)]
    Decompress(#[from] DecompressError),
}

/// The part of a header that does not depend on the payload.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Envelope {
    /// The frame's role.
    pub kind: Kind,
    /// What is asked; replies echo it.
    pub command: Command,
    /// How it went.
    pub status: Status,
    /// The client's number for the request; replies echo it.
    pub request_id: u64,
}

impl Envelope {
    /// A client's frame. NEGOTIATE takes id 0, and all others do not.
    pub fn request(command: Command, request_id: u64) -> Self {
        let kind = match command {
            Command::NEGOTIATE => Kind::NegotiationRequest,
            _ => Kind::Request,
        };
        Self {
            kind,
            command,
            status: Status::None,
            request_id,
        }
    }

    /// A server's frame, of the kind that answers `command`.
    pub fn reply(command: Command, request_id: u64, status: Status) -> Self {
        let kind = match command {
            Command::NEGOTIATE => Kind::NegotiationResponse,
            Command::STREAM => Kind::Stream,
            _ => Kind::Response,
        };
        Self {
            kind,
            command,
            status,
            request_id,
        }
    }

    fn is_negotiation(&self) -> bool {
        matches!(
            self.kind,
            Kind::NegotiationRequest | Kind::NegotiationResponse
        )
    }
}

/// A header that obeys every rule which needs no knowledge of the connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FrameHeader {
    /// The frame's role.
    pub kind: Kind,
    /// What is asked. It may be unknown, but is not 0.
    pub command: Command,
    /// How it went.
    pub status: Status,
    /// The client's number for the request.
    pub request_id: u64,
    /// How the payload is compressed.
    pub codec: Codec,
    /// The bytes that follow the header.
    pub encoded_len: usize,
    /// The payload's size after decompression.
    pub decoded_len: usize,
    /// CRC-32C of the bytes that follow.
    pub checksum: u32,
}

impl FrameHeader {
    /// Reads a client's header. `negotiated` is `None` before the handshake.
    pub fn decode_from_client(
        bytes: &[u8; HEADER_BYTES],
        negotiated: Option<Codec>,
    ) -> Result<Self, FrameError> {
        let header = Self::decode(bytes)?;
        match (header.kind, negotiated) {
            (Kind::NegotiationRequest, None) => Ok(header),
            (Kind::Request, Some(codec)) => header.using(codec),
            (kind, _) => Err(FrameError::Unexpected(kind)),
        }
    }

    /// Reads a server's header. `negotiated` is `None` before the handshake.
    pub fn decode_from_server(
        bytes: &[u8; HEADER_BYTES],
        negotiated: Option<Codec>,
    ) -> Result<Self, FrameError> {
        let header = Self::decode(bytes)?;
        match (header.kind, negotiated) {
            (Kind::NegotiationResponse, None) => Ok(header),
            (Kind::Response | Kind::Stream, Some(codec)) => header.using(codec),
            (kind, _) => Err(FrameError::Unexpected(kind)),
        }
    }

    fn using(self, negotiated: Codec) -> Result<Self, FrameError> {
        match self.codec {
            used if used == negotiated => Ok(self),
            used => Err(FrameError::Compression { used, negotiated }),
        }
    }

    /// Reads a header from either side.
    pub fn decode(bytes: &[u8; HEADER_BYTES]) -> Result<Self, FrameError> {
        const WHOLE: &str = "the header is whole";
        let bad = |field, value: u64| Err(FrameError::Field { field, value });
        let mut reader = Reader(bytes);
        let magic = reader.u32("magic").expect(WHOLE).to_be_bytes();
        let version = reader.u16("version").expect(WHOLE);
        let [kind, flags] = reader.u16("kind and flags").expect(WHOLE).to_be_bytes();
        let command = Command(reader.u16("command").expect(WHOLE));
        let status = reader.u16("status").expect(WHOLE);
        let request_id = reader.u64("request id").expect(WHOLE);
        let encoded_len = reader.u32("length").expect(WHOLE) as usize;
        let decoded_len = reader.u32("length").expect(WHOLE) as usize;
        let checksum = reader.u32("checksum").expect(WHOLE);

        if magic != MAGIC {
            return Err(FrameError::Magic(magic));
        }
        if version != VERSION {
            return bad("version", version.into());
        }
        let (kind, negotiating) = match kind {
            1 => (Kind::NegotiationRequest, true),
            2 => (Kind::NegotiationResponse, true),
            3 => (Kind::Request, false),
            4 => (Kind::Response, false),
            5 => (Kind::Stream, false),
            _ => return bad("kind", kind.into()),
        };
        let status = match (kind, status) {
            (Kind::NegotiationRequest | Kind::Request, 0) => Status::None,
            (Kind::NegotiationResponse | Kind::Response | Kind::Stream, 1) => Status::Ok,
            (Kind::NegotiationResponse | Kind::Response | Kind::Stream, 2) => Status::Error,
            (Kind::Stream, 3) => Status::StreamEnd,
            _ => return bad("status", status.into()),
        };
        let codec = match Codec::from_id(flags >> 1) {
            Some(codec) if !negotiating && flags & 1 == 1 => codec,
            _ if negotiating && flags == 0 => Codec::None,
            _ => return bad("flags byte", flags.into()),
        };
        if command.0 == 0 || negotiating != (command == Command::NEGOTIATE) {
            return bad("command", command.0.into());
        }
        if negotiating != (request_id == 0) {
            return bad("request id", request_id);
        }
        check_size(encoded_len.max(decoded_len))?;
        if codec == Codec::None && encoded_len != decoded_len {
            return bad("decoded length", decoded_len as u64);
        }
        Ok(Self {
            kind,
            command,
            status,
            request_id,
            codec,
            encoded_len,
            decoded_len,
            checksum,
        })
    }

    /// Checks the bytes that followed the header against its checksum.
    pub fn verify(&self, encoded: &[u8]) -> Result<(), FrameError> {
        self.compare_checksum(crc_fast::crc32_iscsi(encoded))
    }

    /// As [`FrameHeader::verify`], for a payload that may be large.
    pub async fn verify_in_steps(
        &self,
        encoded: &[u8],
        pause: impl AsyncFn(),
    ) -> Result<(), FrameError> {
        match encoded.len() {
            ..=STEP_BYTES => self.verify(encoded),
            _ => self.compare_checksum(Box::pin(checksum([encoded].into_iter(), pause)).await),
        }
    }

    fn compare_checksum(&self, computed: u32) -> Result<(), FrameError> {
        let stored = self.checksum;
        if stored != computed {
            return Err(FrameError::Checksum { stored, computed });
        }
        Ok(())
    }

    /// Starts to expand a verified payload to the size the header declares.
    pub fn decompressor<B: AsRef<[u8]>>(&self, encoded: B) -> Result<Decompressor<B>, FrameError> {
        Ok(Decompressor::exact(self.codec, encoded, self.decoded_len)?)
    }

    /// Verifies a payload and, if it is compressed, expands it in one go.
    pub fn open(&self, encoded: Vec<u8>) -> Result<Vec<u8>, FrameError> {
        self.verify(&encoded)?;
        match self.codec {
            Codec::None => Ok(encoded),
            _ => Ok(self.decompressor(encoded)?.finish()?),
        }
    }

    /// The envelope of a reply to this frame.
    pub fn reply(&self, status: Status) -> Envelope {
        Envelope::reply(self.command, self.request_id, status)
    }
}

fn check_size(bytes: usize) -> Result<(), FrameError> {
    if bytes > PAYLOAD_BYTES_MAX {
        return Err(FrameError::TooLarge { bytes });
    }
    Ok(())
}

/// Leaves room for a header and returns where it starts. Append the payload,
/// then call [`finish`].
pub fn begin(out: &mut Vec<u8>) -> usize {
    let start = out.len();
    out.extend_from_slice(&[0; HEADER_BYTES]);
    start
}

/// Completes the frame begun at `start`, compressing its payload unless it is
/// a negotiation frame. A frame that is too large is taken out of `out` again.
pub fn finish(
    out: &mut Vec<u8>,
    start: usize,
    envelope: Envelope,
    codec: Codec,
) -> Result<(), FrameError> {
    let payload_at = start + HEADER_BYTES;
    let decoded_len = out.len() - payload_at;
    check_size(decoded_len).inspect_err(|_| out.truncate(start))?;
    if flags(envelope, codec) > 1 {
        let plain = out.split_off(payload_at);
        compression::compress(codec, &plain, out);
    }
    let encoded_len = out.len() - payload_at;
    check_size(encoded_len).inspect_err(|_| out.truncate(start))?;

    let (header, payload) = out[start..].split_at_mut(HEADER_BYTES);
    let checksum = crc_fast::crc32_iscsi(payload);
    fill(
        header,
        envelope,
        codec,
        [encoded_len, decoded_len],
        checksum,
    );
    Ok(())
}

/// Completes an uncompressed frame that is all of `out` and its `splices`. It awaits `pause`
/// between pieces, since they may be many and out of the CPU's cache.
pub async fn finish_spliced(
    out: &mut [u8],
    splices: &Splices,
    envelope: Envelope,
    pause: impl AsyncFn(),
) -> Result<(), FrameError> {
    let bytes = out.len() - HEADER_BYTES + splices.bytes();
    check_size(bytes)?;
    let checksum = checksum(splices.pieces(out, HEADER_BYTES), pause).await;
    fill(out, envelope, Codec::None, [bytes; 2], checksum);
    Ok(())
}

/// As [`finish_spliced`], for a frame that is compressed. Returns its header and its payload.
pub async fn finish_compressed(
    out: Vec<u8>,
    splices: Splices,
    envelope: Envelope,
    codec: Codec,
    pause: impl AsyncFn(),
) -> Result<(Vec<u8>, Vec<u8>), FrameError> {
    let bytes = out.len() - HEADER_BYTES + splices.bytes();
    check_size(bytes)?;
    let mut plain = Vec::with_capacity(bytes);
    for piece in (splices.pieces(&out, HEADER_BYTES)).flat_map(|it| it.chunks(STEP_BYTES)) {
        plain.extend_from_slice(piece);
        pause().await;
    }
    drop((out, splices));
    let mut compressor = compression::Compressor::fast(codec, &plain);
    while !compressor.step() {
        pause().await;
    }
    let (mut header, payload) = (vec![0; HEADER_BYTES], compressor.finish());
    check_size(payload.len())?;
    let checksum = checksum([&payload[..]].into_iter(), pause).await;
    fill(
        &mut header,
        envelope,
        codec,
        [payload.len(), bytes],
        checksum,
    );
    Ok((header, payload))
}

/// What is copied or summed between two pauses.
const STEP_BYTES: usize = 256 << 10;

async fn checksum(pieces: impl Iterator<Item = &[u8]>, pause: impl AsyncFn()) -> u32 {
    let mut digest = crc_fast::Digest::new(crc_fast::CrcAlgorithm::Crc32Iscsi);
    for (index, piece) in pieces.flat_map(|it| it.chunks(STEP_BYTES)).enumerate() {
        if index > 0 {
            pause().await;
        }
        digest.update(piece);
    }
    digest.finalize() as u32
}

fn flags(envelope: Envelope, codec: Codec) -> u8 {
    match envelope.is_negotiation() {
        true => 0,
        false => 1 + 2 * codec.id(),
    }
}

fn fill(
    header: &mut [u8],
    envelope: Envelope,
    codec: Codec,
    [encoded_len, decoded_len]: [usize; 2],
    checksum: u32,
) {
    patch(header, 0, MAGIC);
    patch(header, 4, VERSION.to_be_bytes());
    patch(header, 6, [envelope.kind as u8, flags(envelope, codec)]);
    patch(header, 8, envelope.command.0.to_be_bytes());
    patch(header, 10, (envelope.status as u16).to_be_bytes());
    patch(header, 12, envelope.request_id.to_be_bytes());
    patch(header, 20, (encoded_len as u32).to_be_bytes());
    patch(header, 24, (decoded_len as u32).to_be_bytes());
    patch(header, 28, checksum.to_be_bytes());
}

/// Appends a whole frame whose payload `payload` appends.
pub fn write(
    out: &mut Vec<u8>,
    envelope: Envelope,
    codec: Codec,
    payload: impl FnOnce(&mut Vec<u8>),
) -> Result<(), FrameError> {
    let start = begin(out);
    payload(out);
    finish(out, start, envelope, codec)
}
