//! Writing a response frame value by value, so that stored batches are copied only once.

use super::apis::{Api, key};
use super::request::LENGTH_BYTES;
use crate::splice::Splices;

/// A response being written. The caller keeps it under 2 GiB, and its strings under 32 KiB.
#[derive(Debug)]
pub struct Writer {
    out: Vec<u8>,
    flexible: bool,
}

impl Writer {
    /// A frame with its header written, and room for a body of `body_bytes`.
    pub fn response(api: &Api, version: i16, correlation_id: i32, body_bytes: usize) -> Self {
        let mut writer = Self {
            out: Vec::with_capacity(LENGTH_BYTES + 5 + body_bytes),
            flexible: api.is_flexible(version),
        };
        writer.i32(0).i32(correlation_id);
        // A client must be able to read this one header before it knows what we speak.
        if api.key != key::API_VERSIONS {
            writer.no_tags();
        }
        writer
    }

    /// The frame so far, to append to.
    #[inline]
    pub fn buffer(&mut self) -> &mut Vec<u8> {
        &mut self.out
    }

    /// Bytes with no length before them.
    pub fn raw(&mut self, bytes: &[u8]) -> &mut Self {
        self.out.extend_from_slice(bytes);
        self
    }

    /// An `INT16`.
    pub fn i16(&mut self, value: i16) -> &mut Self {
        self.raw(&value.to_be_bytes())
    }

    /// An `INT32`.
    pub fn i32(&mut self, value: i32) -> &mut Self {
        self.raw(&value.to_be_bytes())
    }

    /// An `INT64`.
    pub fn i64(&mut self, value: i64) -> &mut Self {
        self.raw(&value.to_be_bytes())
    }

    /// A string.
    pub fn text(&mut self, text: &str) -> &mut Self {
        match self.flexible {
            true => self.length(text.len()),
            false => self.i16(text.len() as i16),
        };
        self.raw(text.as_bytes())
    }

    /// A nullable string that is null.
    pub fn no_text(&mut self) -> &mut Self {
        match self.flexible {
            true => self.raw(&[0]),
            false => self.i16(-1),
        }
    }

    /// The length of the array or bytes that follow.
    pub fn length(&mut self, length: usize) -> &mut Self {
        put_length(&mut self.out, self.flexible, length);
        self
    }

    /// Ends a structure.
    pub fn no_tags(&mut self) -> &mut Self {
        if self.flexible {
            self.out.push(0);
        }
        self
    }

    /// The whole frame.
    pub fn finish(self) -> Vec<u8> {
        self.finish_spliced(&Splices::default())
    }

    /// The frame but for `splices`, which its length counts.
    pub fn finish_spliced(self, splices: &Splices) -> Vec<u8> {
        self.finish_before(splices.bytes())
    }

    /// The frame but for `missing_bytes`, which its length counts.
    pub fn finish_before(mut self, missing_bytes: usize) -> Vec<u8> {
        let length = (self.out.len() + missing_bytes - LENGTH_BYTES) as i32;
        self.out[..LENGTH_BYTES].copy_from_slice(&length.to_be_bytes());
        self.out
    }
}

/// Appends the length of the array or bytes that follow.
#[inline]
pub fn put_length(out: &mut Vec<u8>, flexible: bool, length: usize) {
    if !flexible {
        return out.extend_from_slice(&(length as i32).to_be_bytes());
    }
    let mut rest = length + 1;
    while rest >= 0x80 {
        out.push(rest as u8 | 0x80);
        rest >>= 7;
    }
    out.push(rest as u8);
}
