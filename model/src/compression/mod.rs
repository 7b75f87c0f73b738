//! The five codecs shared by frames and record batches.
//!
//! - Output never passes the caller's limit by more than one byte, and grows
//!   with what is really decoded, not with what the input claims.
//! - A [`Decompressor`] works in slices, so that a core can do other work
//!   between them.

mod compressor;
mod snappy;

pub use compressor::{Compressor, Levels};

use std::cell::RefCell;
use std::io::{self, BufRead, Read, Write};

use flate2::bufread::MultiGzDecoder;
use lz4_flex::frame::{BlockSize, FrameDecoder, FrameEncoder, FrameInfo};

/// A step size that takes well under a millisecond with the common codecs.
pub const SLICE_BYTES: usize = 256 * 1024;

/// A compression format. Wire v2 and Kafka number them alike.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Codec {
    /// The bytes as they are.
    #[default]
    None = 0,
    /// RFC 1952.
    Gzip = 1,
    /// Written as a raw block; read as that or with xerial framing.
    Snappy = 2,
    /// The LZ4 frame format.
    Lz4 = 3,
    /// Zstandard. In Wire v2 only Millrace's own client offers it.
    Zstd = 4,
}

impl Codec {
    /// Every codec, in the order of their ids.
    pub const ALL: [Self; 5] = [Self::None, Self::Gzip, Self::Snappy, Self::Lz4, Self::Zstd];

    /// The codec with this id, if there is one.
    pub fn from_id(id: u8) -> Option<Self> {
        Self::ALL.get(usize::from(id)).copied()
    }

    /// The number that stands for it on the wire.
    pub fn id(self) -> u8 {
        self as u8
    }

    /// The name that users type.
    pub fn name(self) -> &'static str {
        ["none", "gzip", "snappy", "lz4", "zstd"][self as usize]
    }

    /// The inverse of [`Codec::name`].
    pub fn from_name(name: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|codec| codec.name() == name)
    }
}

impl std::fmt::Display for Codec {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(self.name())
    }
}

/// Why compressed input was refused.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum DecompressError {
    /// The input expands beyond the limit.
    #[error("decompressed data exceeds {bytes_max} bytes")]
    TooLarge { bytes_max: usize },
    /// The input ended before the size that was declared for it.
    #[error("decompressed to {actual} bytes, but {declared} were declared")]
    WrongSize { declared: usize, actual: usize },
    /// The input is not in the codec's format.
    #[error("invalid {codec} data: {reason}")]
    Invalid { codec: Codec, reason: String },
}

fn invalid(codec: Codec, reason: impl ToString) -> DecompressError {
    let reason = reason.to_string();
    DecompressError::Invalid { codec, reason }
}

/// Appends `input`, compressed at a fast level, to `out`.
///
/// # Panics
/// If `input` is over 2 GiB, which no frame or batch can be.
pub fn compress(codec: Codec, input: &[u8], out: &mut Vec<u8>) {
    try_compress(codec, input, out).expect("compressing into memory cannot fail");
}

fn try_compress(codec: Codec, input: &[u8], out: &mut Vec<u8>) -> io::Result<()> {
    thread_local! {
        // Setting a context up costs more than compressing a small input.
        static ZSTD: RefCell<zstd::bulk::Compressor<'static>> =
            RefCell::new(zstd::bulk::Compressor::new(1).expect("level 1 is valid"));
    }
    let start = out.len();
    match codec {
        Codec::None => out.extend_from_slice(input),
        Codec::Gzip => {
            let mut encoder = flate2::write::GzEncoder::new(out, flate2::Compression::fast());
            encoder.write_all(input)?;
            encoder.finish()?;
        }
        Codec::Snappy => {
            out.resize(start + snap::raw::max_compress_len(input.len()), 0);
            let written = snap::raw::Encoder::new().compress(input, &mut out[start..])?;
            out.truncate(start + written);
        }
        Codec::Lz4 => {
            let info = FrameInfo::new().block_size(BlockSize::Max64KB);
            let mut encoder = FrameEncoder::with_frame_info(info, out);
            encoder.write_all(input)?;
            encoder.finish()?;
        }
        Codec::Zstd => {
            out.resize(start + zstd::zstd_safe::compress_bound(input.len()), 0);
            let written =
                ZSTD.with_borrow_mut(|zstd| zstd.compress_to_buffer(input, &mut out[start..]))?;
            out.truncate(start + written);
        }
    }
    Ok(())
}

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

/// Makes room for `bytes` more by doubling, but not past the limit.
fn grow(out: &mut Vec<u8>, bytes: usize, bytes_max: usize) {
    let needed = out.len() + bytes;
    if needed > out.capacity() {
        let doubled = (out.capacity() * 2).min(bytes_max.saturating_add(1));
        out.reserve_exact(doubled.max(needed) - out.len());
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
