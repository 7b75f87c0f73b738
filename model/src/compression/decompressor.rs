//! Decompression within a size limit, in one go or in slices.

use std::io::{self, BufRead, Read};

use flate2::bufread::MultiGzDecoder;
use lz4_flex::frame::FrameDecoder;

use super::codec::{Codec, DecompressError, SLICE_BYTES, grow, invalid};
use super::snappy;

/// Decompresses all of `input` in one go, to at most `bytes_max` bytes.
pub fn decompress(
    codec: Codec,
    input: &[u8],
    bytes_max: usize,
) -> Result<Vec<u8>, DecompressError> {
    Decompressor::new(codec, input, bytes_max)?.finish()
}

/// Decompression that can be paused. `B` is `&[u8]` or any owned buffer.
///
/// Beside its output it holds one window: 32 KiB for gzip, at most 13 MiB for
/// lz4, and for zstd 8 MiB or the limit rounded up to a power of two.
pub struct Decompressor<B: AsRef<[u8]>> {
    codec: Codec,
    engine: Engine<B>,
    out: Vec<u8>,
    bytes_max: usize,
    exact: bool,
    done: bool,
}

enum Engine<B: AsRef<[u8]>> {
    Plain(Source<B>),
    Gzip(Box<MultiGzDecoder<Source<B>>>),
    Snappy(B, snappy::Decoder),
    Lz4(Box<FrameDecoder<Source<B>>>),
    Zstd(Box<zstd::stream::read::Decoder<'static, Source<B>>>),
}

impl<B: AsRef<[u8]>> Decompressor<B> {
    /// For input of unknown size, which may expand to `bytes_max`.
    pub fn new(codec: Codec, input: B, bytes_max: usize) -> Result<Self, DecompressError> {
        let engine = match codec {
            Codec::None => Engine::Plain(Source::new(input)),
            Codec::Gzip => Engine::Gzip(Box::new(MultiGzDecoder::new(Source::new(input)))),
            Codec::Lz4 => Engine::Lz4(Box::new(FrameDecoder::new(Source::new(input)))),
            Codec::Snappy => {
                let decoder = snappy::Decoder::new(input.as_ref());
                Engine::Snappy(input, decoder)
            }
            Codec::Zstd => {
                let window = bytes_max.clamp(1 << 23, 1 << 27).next_power_of_two();
                let mut decoder = zstd::stream::read::Decoder::with_buffer(Source::new(input))
                    .map_err(|error| invalid(codec, error))?;
                decoder
                    .window_log_max(window.ilog2())
                    .map_err(|error| invalid(codec, error))?;
                Engine::Zstd(Box::new(decoder))
            }
        };
        Ok(Self {
            codec,
            engine,
            out: Vec::new(),
            bytes_max,
            exact: false,
            done: false,
        })
    }

    /// For a frame's payload, which must expand to exactly `declared_bytes`.
    pub fn exact(codec: Codec, input: B, declared_bytes: usize) -> Result<Self, DecompressError> {
        let mut this = Self::new(codec, input, declared_bytes)?;
        this.exact = true;
        Ok(this)
    }

    /// Decodes about `slice_bytes` more (an lz4 block is never split), and says
    /// whether the input is finished. Do not go on after an error.
    pub fn step(&mut self, slice_bytes: usize) -> Result<bool, DecompressError> {
        if self.done {
            return Ok(true);
        }
        let (codec, bytes_max, out) = (self.codec, self.bytes_max, &mut self.out);
        let slice_bytes = slice_bytes.max(1);
        // One byte past the limit is how an overrun shows itself.
        let wanted = slice_bytes.min(bytes_max.saturating_sub(out.len()).saturating_add(1));
        self.done = match &mut self.engine {
            Engine::Snappy(input, decoder) => {
                Ok(decoder.step(input.as_ref(), out, slice_bytes, bytes_max)?)
            }
            Engine::Plain(source) => pull(source, out, wanted, bytes_max),
            Engine::Gzip(decoder) => {
                decoder.get_mut().allowance = slice_bytes;
                pull(decoder, out, wanted, bytes_max)
            }
            Engine::Zstd(decoder) => {
                decoder.get_mut().allowance = slice_bytes;
                pull(decoder, out, wanted, bytes_max)
            }
            Engine::Lz4(decoder) => match pull(decoder, out, wanted, bytes_max) {
                // The library takes a missing end mark for the end.
                Ok(true) if !decoder.get_ref().ended_exactly() => {
                    Err(io::Error::other("not exactly one whole frame"))
                }
                other => other,
            },
        }
        .map_err(|error| invalid(codec, error))?;
        if out.len() > bytes_max {
            return Err(DecompressError::TooLarge { bytes_max });
        }
        if self.done && self.exact && out.len() != bytes_max {
            return Err(DecompressError::WrongSize {
                declared: bytes_max,
                actual: out.len(),
            });
        }
        Ok(self.done)
    }

    /// Decodes whatever is left and returns the whole output.
    pub fn finish(mut self) -> Result<Vec<u8>, DecompressError> {
        while !self.step(SLICE_BYTES)? {}
        Ok(self.out)
    }
}

/// Reads up to `wanted` bytes; true at the end of the stream.
fn pull(
    reader: &mut impl Read,
    out: &mut Vec<u8>,
    mut wanted: usize,
    bytes_max: usize,
) -> io::Result<bool> {
    while wanted > 0 {
        let start = out.len();
        let chunk = wanted.min(start.clamp(4096, 64 * 1024));
        grow(out, chunk, bytes_max);
        out.resize(start + chunk, 0);
        let result = reader.read(&mut out[start..]);
        out.truncate(start + result.as_ref().map_or(0, |read| *read));
        match result {
            Ok(0) => return Ok(true),
            Ok(read) => wanted -= read,
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => break,
            Err(error) => return Err(error),
        }
    }
    Ok(false)
}

/// Input that pauses when its allowance is spent, so that a step also ends on
/// input which decodes to nothing.
struct Source<B> {
    bytes: B,
    position: usize,
    allowance: usize,
    overran: bool,
}

impl<B: AsRef<[u8]>> Source<B> {
    fn new(bytes: B) -> Self {
        Self {
            bytes,
            position: 0,
            allowance: usize::MAX,
            overran: false,
        }
    }

    fn ended_exactly(&self) -> bool {
        !self.overran && self.position == self.bytes.as_ref().len()
    }
}

impl<B: AsRef<[u8]>> BufRead for Source<B> {
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        let rest = &self.bytes.as_ref()[self.position..];
        if self.allowance == 0 && !rest.is_empty() {
            return Err(io::ErrorKind::WouldBlock.into());
        }
        Ok(&rest[..rest.len().min(self.allowance)])
    }

    fn consume(&mut self, bytes: usize) {
        self.position += bytes;
        self.allowance -= bytes;
    }
}

impl<B: AsRef<[u8]>> Read for Source<B> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let read = self.fill_buf()?.read(buffer)?;
        self.overran |= read < buffer.len();
        self.consume(read);
        Ok(read)
    }
}
