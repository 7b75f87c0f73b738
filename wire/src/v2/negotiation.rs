//! The handshake's payloads, which settle a version and a codec.

use super::frame::VERSION;
use millrace_model::binary::{DecodeError, Reader, require};
use millrace_model::compression::Codec;

/// The longest valid offer. A server need not read a longer first frame.
pub const OFFER_BYTES_MAX: usize = 6 + Codec::ALL.len();

/// Appends a client's offer of distinct `codecs`, best first.
pub fn encode_offer(out: &mut Vec<u8>, codecs: &[Codec]) {
    for number in [VERSION, VERSION, codecs.len() as u16] {
        out.extend_from_slice(&number.to_be_bytes());
    }
    out.extend(codecs.iter().map(|codec| codec.id()));
}

/// The codecs that a client offers, best first and at least one. An offer
/// that leaves out version 2 is an error.
pub fn decode_offer(payload: &[u8]) -> Result<Vec<Codec>, DecodeError> {
    let mut reader = Reader(payload);
    let (min, max) = (reader.u16("version range")?, reader.u16("version range")?);
    require(min >= 1 && (min..=max).contains(&VERSION), "version range")?;
    let count = usize::from(reader.u16("codec count")?);
    require((1..=Codec::ALL.len()).contains(&count), "codec count")?;
    let mut codecs = Vec::with_capacity(count);
    for _ in 0..count {
        let codec = Codec::from_id(reader.u8("codec")?).filter(|codec| !codecs.contains(codec));
        codecs.push(codec.ok_or(DecodeError::Invalid("codec"))?);
    }
    reader.end("the offer")?;
    Ok(codecs)
}

/// Appends the server's choice.
pub fn encode_choice(out: &mut Vec<u8>, codec: Codec) {
    out.extend_from_slice(&VERSION.to_be_bytes());
    out.push(codec.id());
}

/// The codec that the server chose.
pub fn decode_choice(payload: &[u8]) -> Result<Codec, DecodeError> {
    let mut reader = Reader(payload);
    require(reader.u16("version")? == VERSION, "version")?;
    let codec = Codec::from_id(reader.u8("codec")?);
    reader.end("the choice")?;
    codec.ok_or(DecodeError::Invalid("codec"))
}
