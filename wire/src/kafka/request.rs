//! A request frame: its header, and the check of every length in its body.

use super::apis::Api;
use super::reader::{FrameError, Reader};
use super::shape::{Walk, Walked};

/// The length that precedes every frame.
pub const LENGTH_BYTES: usize = 4;

/// The part of a request's header that is the same in every version.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Header {
    pub key: i16,
    pub version: i16,
    pub correlation_id: i32,
}

impl Header {
    /// Its size, with the frame's length.
    pub const BYTES: usize = LENGTH_BYTES + 8;

    /// Reads the start of a frame.
    pub fn decode(frame: &[u8; Self::BYTES]) -> Self {
        let [_, _, _, _, k0, k1, v0, v1, correlation_id @ ..] = *frame;
        Self {
            key: i16::from_be_bytes([k0, k1]),
            version: i16::from_be_bytes([v0, v1]),
            correlation_id: i32::from_be_bytes(correlation_id),
        }
    }
}

/// A request whose every length has been checked against its frame.
#[derive(Clone, Copy, Debug)]
pub struct Request<'a> {
    /// Empty if the client gave none.
    pub client_id: &'a [u8],
    /// Without any bytes that trail the last field: Kafka ignores them, and librdkafka sends some.
    pub body: &'a [u8],
    /// In all its arrays together. Each decodes to at most [`ELEMENT_BYTES`](super::ELEMENT_BYTES).
    pub elements: usize,
}

impl<'a> Request<'a> {
    /// Checks a whole frame, which names `api` in a `version` that we advertise.
    pub fn parse(api: &Api, version: i16, frame: &'a [u8]) -> Result<Self, FrameError> {
        let (client_id, reader) = Self::open(api, version, frame)?;
        let rest = reader.rest();
        let walked = Walk::structure(reader, version, api.fields).finish_at_once()?;
        Ok(Self::new(client_id, rest, walked))
    }

    /// As [`Request::parse`], for a frame that may be large. It awaits `pause` now and then.
    pub async fn parse_in_steps(
        api: &Api,
        version: i16,
        frame: &'a [u8],
        pause: impl AsyncFn(),
    ) -> Result<Self, FrameError> {
        let (client_id, reader) = Self::open(api, version, frame)?;
        let rest = reader.rest();
        let walked = Walk::structure(reader, version, api.fields)
            .finish(pause)
            .await?;
        Ok(Self::new(client_id, rest, walked))
    }

    fn new(client_id: &'a [u8], rest: &'a [u8], Walked { bytes, elements }: Walked) -> Self {
        Self {
            client_id,
            body: &rest[..bytes],
            elements,
        }
    }

    /// The client id of a frame that may be incomplete, and a reader at its body.
    pub fn open(
        api: &Api,
        version: i16,
        frame: &'a [u8],
    ) -> Result<(&'a [u8], Reader<'a>), FrameError> {
        let rest = frame.get(Header::BYTES..).ok_or(FrameError::Truncated)?;
        // The client id keeps its old form in flexible versions.
        let mut reader = Reader::new(rest, false);
        let client_id = reader.string()?.unwrap_or_default();
        let mut reader = Reader::new(reader.rest(), api.is_flexible(version));
        reader.skip_tags()?;
        Ok((client_id, reader))
    }
}
