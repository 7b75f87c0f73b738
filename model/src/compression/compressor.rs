//! Compression: fast and in one go, or in slices at the level that a topic asks for.

use std::cell::RefCell;
use std::io::{self, Write};

use flate2::write::GzEncoder;
use lz4_flex::frame::{BlockSize, FrameEncoder, FrameInfo};

use super::codec::Codec;
use super::snappy::XERIAL_MAGIC;

/// Bounds zstd's tables, which at the highest levels would otherwise take hundreds of MiB.
const ZSTD_WINDOW_LOG: u32 = 19;
const INFALLIBLE: &str = "compressing into memory cannot fail";

/// How hard the codecs that have levels try. The defaults are Kafka's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Levels {
    /// 1 to 9.
    pub gzip: u32,
    /// Up to 22.
    pub zstd: i32,
}

impl Levels {
    /// Those of [`compress`].
    pub const FAST: Self = Self { gzip: 1, zstd: 1 };
}

impl Default for Levels {
    fn default() -> Self {
        Self { gzip: 6, zstd: 3 }
    }
}

/// Compresses its input a slice at a time.
pub struct Compressor<'a> {
    slices: std::slice::Chunks<'a, u8>,
    engine: Engine,
}

enum Engine {
    Plain(Vec<u8>),
    Gzip(GzEncoder<Vec<u8>>),
    /// With xerial's framing.
    Snappy(Vec<u8>, Box<snap::raw::Encoder>),
    /// One raw block. Its parts are those of smaller blocks, without their lengths.
    RawSnappy(Vec<u8>, Box<snap::raw::Encoder>),
    Lz4(Box<FrameEncoder<Vec<u8>>>),
    Zstd(zstd::stream::write::Encoder<'static, Vec<u8>>),
}

impl<'a> Compressor<'a> {
    /// Nothing is compressed yet.
    pub fn new(codec: Codec, levels: Levels, input: &'a [u8]) -> Self {
        Self::after(Vec::new(), codec, levels, input)
    }

    /// One whose output follows what `out` holds.
    pub fn after(mut out: Vec<u8>, codec: Codec, levels: Levels, input: &'a [u8]) -> Self {
        // Each takes about a millisecond at most.
        let slice_bytes = match (codec, levels.zstd) {
            (Codec::Zstd, 16..) => 2 << 10,
            (Codec::Gzip, _) | (Codec::Zstd, 11..) => 4 << 10,
            (Codec::Zstd, 6..) => 16 << 10,
            (Codec::Snappy, _) => 32 << 10,
            _ => 64 << 10,
        };
        // Growing would copy megabytes in one step.
        out.reserve_exact(input.len() + input.len() / 64 + 256);
        Self {
            slices: input.chunks(slice_bytes),
            engine: Engine::new(out, codec, levels, input.len()).expect(INFALLIBLE),
        }
    }

    /// With the formats and levels of [`compress`].
    pub fn fast(codec: Codec, input: &'a [u8]) -> Self {
        let mut compressor = Self::new(codec, Levels { gzip: 1, zstd: 1 }, input);
        if codec == Codec::Snappy {
            let (mut length, mut rest) = (Vec::new(), input.len());
            while rest >= 0x80 {
                length.push(rest as u8 | 0x80);
                rest >>= 7;
            }
            length.push(rest as u8);
            compressor.engine = Engine::RawSnappy(length, Box::new(snap::raw::Encoder::new()));
        }
        compressor
    }

    /// Compresses one more slice, and says whether the input is finished.
    pub fn step(&mut self) -> bool {
        if let Some(slice) = self.slices.next() {
            self.engine.write(slice).expect(INFALLIBLE);
        }
        self.slices.len() == 0
    }

    /// Compresses whatever is left and returns the whole output.
    pub fn finish(mut self) -> Vec<u8> {
        while !self.step() {}
        match self.engine {
            Engine::Plain(out) | Engine::Snappy(out, _) | Engine::RawSnappy(out, _) => out,
            Engine::Gzip(encoder) => encoder.finish().expect(INFALLIBLE),
            Engine::Lz4(encoder) => encoder.finish().expect(INFALLIBLE),
            Engine::Zstd(encoder) => encoder.finish().expect(INFALLIBLE),
        }
    }
}

impl Engine {
    fn new(mut out: Vec<u8>, codec: Codec, levels: Levels, input_bytes: usize) -> io::Result<Self> {
        Ok(match codec {
            Codec::None => Self::Plain(out),
            Codec::Gzip => {
                let level = flate2::Compression::new(levels.gzip);
                Self::Gzip(GzEncoder::new(out, level))
            }
            Codec::Snappy => {
                let version = 1u32.to_be_bytes();
                out.extend([XERIAL_MAGIC, &version, &version].concat());
                Self::Snappy(out, Box::new(snap::raw::Encoder::new()))
            }
            Codec::Lz4 => {
                let info = FrameInfo::new().block_size(BlockSize::Max64KB);
                Self::Lz4(Box::new(FrameEncoder::with_frame_info(info, out)))
            }
            Codec::Zstd => {
                let mut encoder = zstd::stream::write::Encoder::new(out, levels.zstd)?;
                encoder.set_pledged_src_size(Some(input_bytes as u64))?;
                encoder.window_log(ZSTD_WINDOW_LOG)?;
                Self::Zstd(encoder)
            }
        })
    }

    fn write(&mut self, slice: &[u8]) -> io::Result<()> {
        match self {
            Self::Plain(out) => out.write_all(slice),
            Self::Gzip(encoder) => encoder.write_all(slice),
            Self::Lz4(encoder) => encoder.write_all(slice),
            Self::Snappy(out, encoder) => {
                let block = encoder.compress_vec(slice)?;
                out.write_all(&(block.len() as u32).to_be_bytes())?;
                out.write_all(&block)
            }
            Self::RawSnappy(out, encoder) => {
                let block = encoder.compress_vec(slice)?;
                let length_bytes = 1 + block.iter().take_while(|byte| **byte >= 0x80).count();
                out.write_all(&block[length_bytes..])
            }
            // Unless it is flushed, it saves its work up for 128 KiB.
            Self::Zstd(encoder) => encoder.write_all(slice).and_then(|()| encoder.flush()),
        }
    }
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
