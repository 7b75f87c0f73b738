//! Bounds-checked reading and writing of big-endian integers and length-prefixed strings.

/// Why a payload could not be decoded. Each cause names the field.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum DecodeError {
    #[error("payload ends inside {0}")]
    Truncated(&'static str),
    #[error("invalid {0}")]
    Invalid(&'static str),
    #[error("{0} is not UTF-8")]
    NotUtf8(&'static str),
    #[error("unexpected bytes after {0}")]
    Trailing(&'static str),
}

pub type Decoded<T> = Result<T, DecodeError>;

/// Refuses `what` unless it is `valid`.
#[inline]
pub fn require(valid: bool, what: &'static str) -> Decoded<()> {
    valid.then_some(()).ok_or(DecodeError::Invalid(what))
}

/// The part of a payload that is still unread.
#[derive(Clone, Debug)]
pub struct Reader<'a>(pub &'a [u8]);

macro_rules! integers {
    ($($int:ident)*) => {$(
        #[inline]
        pub fn $int(&mut self, what: &'static str) -> Decoded<$int> {
            let (head, rest) = self.0.split_first_chunk().ok_or(DecodeError::Truncated(what))?;
            self.0 = rest;
            Ok($int::from_be_bytes(*head))
        }
    )*};
}

impl<'a> Reader<'a> {
    integers!(u8 u16 u32 u64 i16 i32 i64);

    #[inline]
    pub fn bytes(&mut self, what: &'static str) -> Decoded<&'a [u8]> {
        let length = self.u32(what)? as usize;
        let bytes = self.0.split_off(..length);
        bytes.ok_or(DecodeError::Truncated(what))
    }

    #[inline]
    pub fn text(&mut self, what: &'static str) -> Decoded<&'a str> {
        str::from_utf8(self.bytes(what)?).map_err(|_| DecodeError::NotUtf8(what))
    }

    #[inline]
    pub fn end(&self, what: &'static str) -> Decoded<()> {
        let ended = self.0.is_empty();
        ended.then_some(()).ok_or(DecodeError::Trailing(what))
    }
}

/// Appends a length-prefixed string.
#[inline]
pub fn put_bytes(out: &mut Vec<u8>, bytes: impl AsRef<[u8]>) {
    let bytes = bytes.as_ref();
    out.extend_from_slice(&(bytes.len() as u32).to_be_bytes());
    out.extend_from_slice(bytes);
}

/// Appends a length-prefixed string whose content `write` appends.
#[inline]
pub fn put_with(out: &mut Vec<u8>, write: impl FnOnce(&mut Vec<u8>)) {
    let at = out.len();
    out.extend_from_slice(&[0; 4]);
    write(out);
    let length = (out.len() - at - 4) as u32;
    patch(out, at, length.to_be_bytes());
}

/// Fills in a field that was left open.
#[inline]
pub fn patch<const N: usize>(out: &mut [u8], at: usize, value: [u8; N]) {
    out[at..at + N].copy_from_slice(&value);
}

/// Appends `value` as text.
pub fn put_display(out: &mut Vec<u8>, value: impl std::fmt::Display) {
    use std::io::Write;
    write!(out, "{value}").expect("writing to memory cannot fail");
}
