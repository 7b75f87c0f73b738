//! Millrace's codecs: record batches and protocol frames, with no I/O.
//!
//! Decoders borrow from their input and never panic on it, whatever it holds.
//! Encoders append to a buffer that the caller owns.

pub mod batch;
pub mod compression;
pub mod kafka;
pub mod splice;
pub mod v2;
