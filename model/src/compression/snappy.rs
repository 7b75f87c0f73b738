//! Snappy input, as one raw block or as xerial's series of them.
//!
//! A block that fits in a step goes to the library. It cannot pause, so a
//! larger block is decoded here, element by element.

use super::codec::{Codec, DecompressError, SLICE_BYTES, grow, invalid, repeat};
use crate::steps::STEP_BYTES;

pub(super) const XERIAL_MAGIC: &[u8] = b"\x82SNAPPY\0";
const XERIAL_HEADER_BYTES: usize = 16;

pub(super) struct Decoder {
    xerial: bool,
    position: usize,
    block: Option<Block>,
    /// What is left to copy of a literal.
    literal_bytes: usize,
}

/// The bounds of a block that is partly decoded.
#[derive(Clone, Copy)]
struct Block {
    input_end: usize,
    out_start: usize,
    out_end: usize,
}

fn broken() -> DecompressError {
    invalid(Codec::Snappy, "a length or distance is out of range")
}

impl Decoder {
    pub(super) fn new(input: &[u8]) -> Self {
        let xerial = input.len() >= XERIAL_HEADER_BYTES && input.starts_with(XERIAL_MAGIC);
        Self {
            xerial,
            position: if xerial { XERIAL_HEADER_BYTES } else { 0 },
            block: None,
            literal_bytes: 0,
        }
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
        while self.position + out.len() < pause_at {
            match self.block {
                _ if self.literal_bytes > 0 => {
                    let run = self.literal_bytes.min(STEP_BYTES);
                    grow(out, run, bytes_max);
                    out.extend_from_slice(&input[self.position..][..run]);
                    self.position += run;
                    self.literal_bytes -= run;
                }
                Some(block) if self.position < block.input_end => {
                    self.element(input, out, block, bytes_max)
                        .ok_or_else(broken)?;
                }
                Some(block) if out.len() == block.out_end => self.block = None,
                Some(_) => return Err(broken()),
                None if self.position == input.len() && !input.is_empty() => return Ok(true),
                None => self.open_block(input, out, bytes_max)?,
            }
        }
        Ok(false)
    }

    fn open_block(
        &mut self,
        input: &[u8],
        out: &mut Vec<u8>,
        bytes_max: usize,
    ) -> Result<(), DecompressError> {
        let mut block = &input[self.position..];
        if self.xerial {
            let (length, rest) = block.split_first_chunk().ok_or_else(broken)?;
            block = rest
                .get(..u32::from_be_bytes(*length) as usize)
                .ok_or_else(broken)?;
            self.position += 4;
        }
        let length_end = block.iter().take(10).position(|byte| byte & 0x80 == 0);
        let length_bytes = length_end.ok_or_else(broken)? + 1;
        let length = snap::raw::decompress_len(block).map_err(|e| invalid(Codec::Snappy, e))?;
        let out_start = out.len();
        if length > bytes_max.saturating_sub(out_start) {
            return Err(DecompressError::TooLarge { bytes_max });
        }
        if length <= SLICE_BYTES {
            grow(out, length, bytes_max);
            out.resize(out_start + length, 0);
            snap::raw::Decoder::new()
                .decompress(block, &mut out[out_start..])
                .map_err(|error| invalid(Codec::Snappy, error))?;
            self.position += block.len();
        } else {
            self.block = Some(Block {
                input_end: self.position + block.len(),
                out_start,
                out_end: out_start + length,
            });
            self.position += length_bytes;
        }
        Ok(())
    }

    /// Decodes one copy, or the length of a literal.
    fn element(
        &mut self,
        input: &[u8],
        out: &mut Vec<u8>,
        block: Block,
        bytes_max: usize,
    ) -> Option<()> {
        let mut take = |bytes: usize| {
            let taken = input[self.position..block.input_end].get(..bytes)?;
            self.position += bytes;
            Some(taken)
        };
        let number = |bytes: &[u8]| bytes.iter().rfold(0, |n, b| n << 8 | usize::from(*b));
        let tag = usize::from(take(1)?[0]);
        let (length, distance) = match (tag & 3, tag >> 2) {
            (0, size @ ..60) => (size + 1, None),
            (0, size) => (number(take(size - 59)?).checked_add(1)?, None),
            (1, size) => (4 + (size & 7), Some((size >> 3) << 8 | number(take(1)?))),
            (2, size) => (size + 1, Some(number(take(2)?))),
            (_, size) => (size + 1, Some(number(take(4)?))),
        };
        if length > block.out_end - out.len() {
            return None;
        }
        let Some(distance) = distance else {
            (length <= block.input_end - self.position).then_some(())?;
            self.literal_bytes = length;
            return Some(());
        };
        if distance == 0 || distance > out.len() - block.out_start {
            return None;
        }
        repeat(out, distance, length, bytes_max);
        Some(())
    }
}
