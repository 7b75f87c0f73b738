//! Input in the LZ4 frame format: exactly one frame, with no dictionary.
//!
//! A block that fits in a step goes to the library. It cannot pause, so a larger block is decoded
//! here, a run of bytes at a time.

use std::hash::Hasher;

use lz4_flex::block::{DecompressError as BlockError, decompress_into_with_dict};
use twox_hash::XxHash32;

use super::codec::{Codec, DecompressError, SLICE_BYTES, grow, invalid, repeat};
use crate::steps::STEP_BYTES;

const MAGIC: u32 = 0x184d_2204;
const INDEPENDENT_BLOCKS: u8 = 0x20;
const BLOCK_CHECKSUMS: u8 = 0x10;
const CONTENT_SIZE: u8 = 0x08;
const CONTENT_CHECKSUM: u8 = 0x04;
const STORED_BLOCK: u32 = 1 << 31;
/// No byte of a block stands for more.
const RATIO_MAX: usize = 255;

pub(super) struct Decoder {
    flags: u8,
    block_bytes_max: usize,
    content_bytes: Option<u64>,
    position: usize,
    /// Where the open block ends in the input and starts in the output.
    block_end: usize,
    block_start: usize,
    next: Next,
    block_hash: XxHash32,
    content_hash: XxHash32,
}

/// What the input holds at the decoder's position.
#[derive(Clone, Copy)]
enum Next {
    Block,
    Token,
    /// Each of these two has a length so far, and says whether more bytes add to it.
    Literals {
        bytes: usize,
        goes_on: bool,
        token: u8,
    },
    Match {
        bytes: usize,
        goes_on: bool,
        distance: usize,
    },
    BlockEnd,
    Nothing,
}

fn broken() -> DecompressError {
    invalid(Codec::Lz4, "not exactly one whole frame")
}

fn require(holds: bool) -> Result<(), DecompressError> {
    holds.then_some(()).ok_or_else(broken)
}

impl Decoder {
    pub(super) fn new(input: &[u8]) -> Result<Self, DecompressError> {
        let mut this = Self {
            flags: 0,
            block_bytes_max: 0,
            content_bytes: None,
            position: 0,
            block_end: 0,
            block_start: 0,
            next: Next::Block,
            block_hash: XxHash32::with_seed(0),
            content_hash: XxHash32::with_seed(0),
        };
        require(u32::from_le_bytes(this.take(input)?) == MAGIC)?;
        let [flags, sizes] = this.take(input)?;
        require(flags & 0xc3 == 0x40 && sizes & 0xcf == 0x40)?;
        (this.flags, this.block_bytes_max) = (flags, 1 << (8 + 2 * (sizes >> 4)));
        if flags & CONTENT_SIZE != 0 {
            this.content_bytes = Some(u64::from_le_bytes(this.take(input)?));
        }
        let hash = XxHash32::oneshot(0, &input[4..this.position]);
        require(this.take(input)? == [(hash >> 8) as u8])?;
        Ok(this)
    }

    fn take<const N: usize>(&mut self, input: &[u8]) -> Result<[u8; N], DecompressError> {
        let taken = *input[self.position..].first_chunk().ok_or_else(broken)?;
        self.position += N;
        Ok(taken)
    }

    /// True once all of `input` is decoded.
    pub(super) fn step(
        &mut self,
        input: &[u8],
        out: &mut Vec<u8>,
        slice_bytes: usize,
        bytes_max: usize,
    ) -> Result<bool, DecompressError> {
        let pause_at = (self.position + out.len()).saturating_add(slice_bytes);
        while self.position + out.len() < pause_at && out.len() <= bytes_max {
            let (read, written) = (self.position, out.len());
            match self.next {
                Next::Nothing => return Ok(true),
                Next::Block => self.open_block(input, out, bytes_max)?,
                Next::BlockEnd => {
                    if self.flags & BLOCK_CHECKSUMS != 0 {
                        require(self.take(input)? == self.block_hash.finish_32().to_le_bytes())?;
                        self.block_hash = XxHash32::with_seed(0);
                    }
                    self.next = Next::Block;
                    // However small the block was, the library was given room for a whole one.
                    return Ok(false);
                }
                _ => {
                    self.run(&input[..self.block_end], out, bytes_max)?;
                    self.hash_block(&input[read..self.position]);
                }
            }
            if self.flags & CONTENT_CHECKSUM != 0 {
                self.content_hash.write(&out[written..]);
            }
        }
        Ok(false)
    }

    fn hash_block(&mut self, bytes: &[u8]) {
        if self.flags & BLOCK_CHECKSUMS != 0 {
            self.block_hash.write(bytes);
        }
    }

    /// The first byte of the output that the open block may refer to.
    fn window_start(&self) -> usize {
        match self.flags & INDEPENDENT_BLOCKS {
            0 => 0,
            _ => self.block_start,
        }
    }

    fn open_block(
        &mut self,
        input: &[u8],
        out: &mut Vec<u8>,
        bytes_max: usize,
    ) -> Result<(), DecompressError> {
        let head = u32::from_le_bytes(self.take(input)?);
        if head == 0 {
            if self.flags & CONTENT_CHECKSUM != 0 {
                require(self.take(input)? == self.content_hash.finish_32().to_le_bytes())?;
            }
            self.next = Next::Nothing;
            let is_whole = self.content_bytes.is_none_or(|it| it == out.len() as u64);
            return require(is_whole && self.position == input.len());
        }
        let bytes = (head & !STORED_BLOCK) as usize;
        require(bytes <= self.block_bytes_max)?;
        let block = input[self.position..].get(..bytes).ok_or_else(broken)?;
        (self.block_end, self.block_start) = (self.position + bytes, out.len());
        let room = self.block_bytes_max.min(bytes * RATIO_MAX);
        if head & STORED_BLOCK != 0 {
            self.next = Next::Literals {
                bytes,
                goes_on: false,
                token: 0,
            };
        } else if room > SLICE_BYTES {
            self.next = Next::Token;
        } else {
            let (start, allowed) = (out.len(), room.min(bytes_max - out.len()));
            grow(out, allowed, bytes_max);
            out.resize(start + allowed, 0);
            let (earlier, free) = out.split_at_mut(start);
            match decompress_into_with_dict(block, free, &earlier[self.window_start()..]) {
                Ok(written) => out.truncate(start + written),
                Err(BlockError::OutputTooSmall { .. }) if allowed < room => {
                    return Err(DecompressError::TooLarge { bytes_max });
                }
                Err(error) => return Err(invalid(Codec::Lz4, error)),
            }
            self.hash_block(block);
            (self.position, self.next) = (self.block_end, Next::BlockEnd);
        }
        Ok(())
    }

    /// Decodes a token, one byte of a length, or a run of literals or of a match.
    fn run(
        &mut self,
        block: &[u8],
        out: &mut Vec<u8>,
        bytes_max: usize,
    ) -> Result<(), DecompressError> {
        // One byte past the limit is how an overrun shows itself.
        let run_max = STEP_BYTES.min((bytes_max - out.len()).saturating_add(1));
        self.next = match self.next {
            Next::Literals {
                bytes,
                goes_on: true,
                token,
            } => {
                let [more] = self.take(block)?;
                Next::Literals {
                    bytes: bytes + usize::from(more),
                    goes_on: more == 255,
                    token,
                }
            }
            Next::Literals { bytes: 0, .. } if self.position == block.len() => Next::BlockEnd,
            Next::Literals {
                bytes: 0, token, ..
            } => {
                let distance = usize::from(u16::from_le_bytes(self.take(block)?));
                require((1..=out.len() - self.window_start()).contains(&distance))?;
                Next::Match {
                    bytes: 4 + usize::from(token & 15),
                    goes_on: token & 15 == 15,
                    distance,
                }
            }
            Next::Literals {
                bytes,
                goes_on,
                token,
            } => {
                let run = bytes.min(run_max);
                let literals = block[self.position..].get(..run).ok_or_else(broken)?;
                grow(out, run, bytes_max);
                out.extend_from_slice(literals);
                self.position += run;
                Next::Literals {
                    bytes: bytes - run,
                    goes_on,
                    token,
                }
            }
            Next::Match {
                bytes,
                goes_on: true,
                distance,
            } => {
                let [more] = self.take(block)?;
                Next::Match {
                    bytes: bytes + usize::from(more),
                    goes_on: more == 255,
                    distance,
                }
            }
            Next::Match {
                bytes: bytes @ 1..,
                goes_on,
                distance,
            } => {
                let run = bytes.min(run_max);
                repeat(out, distance, run, bytes_max);
                Next::Match {
                    bytes: bytes - run,
                    goes_on,
                    distance,
                }
            }
            _ => {
                let [token] = self.take(block)?;
                Next::Literals {
                    bytes: usize::from(token >> 4),
                    goes_on: token >> 4 == 15,
                    token,
                }
            }
        };
        require(out.len() - self.block_start <= self.block_bytes_max)
    }
}
