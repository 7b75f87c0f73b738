//! Decoding the files that users save.

use std::borrow::Cow;

/// A file's bytes are not text in an encoding that is read.
#[derive(Debug, thiserror::Error)]
#[error("is not UTF-8 text, or UTF-16 with a byte order mark; save it as UTF-8")]
pub struct EncodingError {
    /// The first line with a bad character, from 1.
    pub line: usize,
}

/// The text of a file that a user saved: UTF-8, or whatever its byte order mark names.
pub fn decode_text(bytes: &[u8]) -> Result<Cow<'_, str>, EncodingError> {
    let (text, _, is_malformed) = encoding_rs::UTF_8.decode(bytes);
    // No text file holds a NUL, but UTF-32 and unmarked UTF-16 decode to many without an error.
    let is_bad = |c| c == '\0' || (is_malformed && c == char::REPLACEMENT_CHARACTER);
    match text.find(is_bad).map(|at| line_at(text.as_bytes(), at)) {
        Some(line) => Err(EncodingError { line }),
        None => Ok(text),
    }
}

pub(crate) fn line_at(text: &[u8], position: usize) -> usize {
    1 + text.iter().take(position).filter(|&&b| b == b'\n').count()
}
