//! Expanding a compressed body. It is stored plain, so that every protocol can read it.

use std::rc::Rc;

use millrace_broker::api::limits::DECOMPRESSED_KEY;
use millrace_broker::api::{Caller, FREE_BYTES, Inflated};
use millrace_model::compression::{Codec, DecompressError, Decompressor};
use millrace_runtime::Permit;

use super::message::too_large;
use super::refusal::Refusal;

/// A guess at how far a body expands, which saves most a false start.
const RATIO: usize = 8;

/// How a producer has compressed a body.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Compression {
    Zlib,
    Gzip,
    Lz4,
    Zstd,
}

impl Compression {
    fn start(self, body: &[u8], bytes_max: usize) -> Result<Decompressor<&[u8]>, DecompressError> {
        match self {
            Self::Zlib => Ok(Decompressor::zlib(body, bytes_max)),
            Self::Gzip => Decompressor::new(Codec::Gzip, body, bytes_max),
            Self::Lz4 => Decompressor::new(Codec::Lz4, body, bytes_max),
            Self::Zstd => Decompressor::new(Codec::Zstd, body, bytes_max),
        }
    }
}

/// The plain body, and the memory for a copy of it: the request's `permit`, or a larger one.
///
/// Whoever holds an expanded body may not wait for memory. So that is reserved first, by a guess, and
/// a body that outgrows the guess starts again.
pub(super) async fn inflate(
    caller: &Caller,
    (body, compression): (&[u8], Compression),
    record_bytes_max: usize,
    permit: &Rc<Permit>,
) -> Result<(Inflated<'static>, Rc<Permit>), Refusal> {
    let bytes_max = record_bytes_max.min(caller.decompressed_bytes_max().unwrap_or(usize::MAX));
    let mut guess = (body.len() * RATIO).max(FREE_BYTES);
    loop {
        let (size, memory) = (guess.min(bytes_max), caller.reservation());
        memory.grow(size).await;
        let start = || compression.start(body, size);
        match caller.inflater().inflate_within(start, size).await {
            Ok(plain) => {
                let held = memory.take().map_or_else(|| permit.clone(), Rc::new);
                let others = if Rc::ptr_eq(&held, permit) {
                    permit.bytes()
                } else {
                    0
                };
                held.resize(others + plain.len());
                return Ok((plain, held));
            }
            Err(DecompressError::TooLarge { .. }) if size < bytes_max => guess = size * RATIO,
            Err(DecompressError::TooLarge { .. }) if bytes_max < record_bytes_max => {
                caller.note_limit(DECOMPRESSED_KEY);
                return Err(Refusal::too_large(format_args!(
                    "the body expands past {DECOMPRESSED_KEY}, which is {bytes_max} bytes"
                )));
            }
            Err(DecompressError::TooLarge { .. }) => return Err(too_large(record_bytes_max)),
            Err(_) => {
                let remark = format!("the body is not valid {compression:?} data");
                return Err(Refusal::bad_message(remark));
            }
        }
    }
}
