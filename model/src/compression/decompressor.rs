//! Decompression within a size limit, in one go or in slices.

use std::io::{self, BufRead, Read};

use flate2::bufread::{MultiGzDecoder, ZlibDecoder};

use super::codec::{Codec, DecompressError, SLICE_BYTES, grow, invalid};
use super::{lz4, snappy};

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
/// Beside its output it holds one window: 32 KiB for gzip, and for zstd no more than the output.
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
    Zlib(Box<ZlibDecoder<Source<B>>>),
    Snappy(B, snappy::Decoder),
    Lz4(B, lz4::Decoder),
    Zstd(Box<zstd::stream::read::Decoder<'static, Source<B>>>),
}

impl<B: AsRef<[u8]>> Decompressor<B> {
    /// For input of unknown size, which may expand to `bytes_max`.
    pub fn new(codec: Codec, input: B, bytes_max: usize) -> Result<Self, DecompressError> {
        let engine = match codec {
            Codec::None => Engine::Plain(Source::new(input)),
            Codec::Gzip => Engine::Gzip(Box::new(MultiGzDecoder::new(Source::new(input)))),
            Codec::Lz4 => {
                let decoder = lz4::Decoder::new(input.as_ref())?;
                Engine::Lz4(input, decoder)
            }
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
        Ok(Self::with_engine(codec, engine, bytes_max))
    }

    /// For RFC 1950, in which only RocketMQ's clients send. Its errors name gzip.
    pub fn zlib(input: B, bytes_max: usize) -> Self {
        let engine = Engine::Zlib(Box::new(ZlibDecoder::new(Source::new(input))));
        Self::with_engine(Codec::Gzip, engine, bytes_max)
    }

    fn with_engine(codec: Codec, engine: Engine<B>, bytes_max: usize) -> Self {
        Self {
            codec,
            engine,
            out: Vec::new(),
            bytes_max,
            exact: false,
            done: false,
        }
    }

    /// For a frame's payload, which must expand to exactly `declared_bytes`.
    pub fn exact(codec: Codec, input: B, declared_bytes: usize) -> Result<Self, DecompressError> {
        let mut this = Self::new(codec, input, declared_bytes)?;
        this.exact = true;
        Ok(this)
    }

    /// Makes room for this much output, or for the limit if that is less.
    pub fn reserve(&mut self, bytes: usize) {
        self.out
            .reserve_exact(bytes.min(self.bytes_max.saturating_add(1)));
    }

    /// The output so far.
    pub fn expanded_bytes(&self) -> usize {
        self.out.len()
    }

    /// Decodes about `slice_bytes` more, and says whether the input is finished. Do not go on after an error.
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
            // A few bytes of input can have any of these build its tables anew.
            Engine::Gzip(decoder) => {
                decoder.get_mut().allowance = slice_bytes.div_ceil(32);
                pull(decoder, out, wanted, bytes_max)
            }
            Engine::Zlib(decoder) => {
                decoder.get_mut().allowance = slice_bytes.div_ceil(32);
                pull(decoder, out, wanted, bytes_max)
            }
            Engine::Zstd(decoder) => {
                decoder.get_mut().allowance = slice_bytes.div_ceil(8);
                pull(decoder, out, wanted, bytes_max)
            }
            Engine::Lz4(input, decoder) => {
                Ok(decoder.step(input.as_ref(), out, slice_bytes, bytes_max)?)
            }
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
    wanted: usize,
    bytes_max: usize,
) -> io::Result<bool> {
    let (mut filled, end) = (out.len(), out.len() + wanted);
    let result = loop {
        if filled == end {
            break Ok(false);
        }
        // Room is zeroed once, however little each read gives.
        if filled == out.len() {
            let chunk = (end - filled).min(filled.clamp(4096, 32 << 10));
            grow(out, chunk, bytes_max);
            out.resize(filled + chunk, 0);
        }
        match reader.read(&mut out[filled..]) {
            Ok(0) => break Ok(true),
            Ok(read) => filled += read,
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => break Ok(false),
            Err(error) => break Err(error),
        }
    };
    out.truncate(filled);
    result
}

/// Input that pauses when its allowance is spent, so that a step also ends on
/// input which decodes to nothing.
struct Source<B> {
    bytes: B,
    position: usize,
    allowance: usize,
}

impl<B: AsRef<[u8]>> Source<B> {
    fn new(bytes: B) -> Self {
        Self {
            bytes,
            position: 0,
            allowance: usize::MAX,
        }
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

        self.consume(read);
        Ok(read)
    }
}
