//! The five codecs shared by frames and record batches.
//!
//! - Output never passes the caller's limit by more than one byte, and grows
//!   with what is really decoded, not with what the input claims.
//! - A [`Decompressor`] works in slices, so that a core can do other work
//!   between them.

mod codec;
mod compressor;
mod decompressor;
mod lz4;
mod snappy;

pub use codec::{Codec, DecompressError, SLICE_BYTES};
pub use compressor::{Compressor, Levels, compress};
pub use decompressor::{Decompressor, decompress};
