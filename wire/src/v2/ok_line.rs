//! Text replies: `OK key=value key=value`, and the line that ends a stream.

use std::fmt::Display;
use std::str::FromStr;

use millrace_model::binary::{DecodeError, put_display, require};

const STREAM_END: &str = "STREAM_CONTROL type=CLOSE";

/// Appends a line, which is complete after every call. The format has no
/// quoting, so a value must not hold spaces outside square brackets.
#[derive(Debug)]
pub struct OkWriter<'o>(&'o mut Vec<u8>);

impl<'o> OkWriter<'o> {
    /// Starts with `OK`.
    pub fn new(out: &'o mut Vec<u8>) -> Self {
        out.extend_from_slice(b"OK");
        Self(out)
    }

    /// Goes on with the line at the end of `out`.
    pub fn resume(out: &'o mut Vec<u8>) -> Self {
        Self(out)
    }

    /// Starts the payload of a stream's last frame; `offset` is the first
    /// one not delivered.
    pub fn stream_end(out: &'o mut Vec<u8>, reason: &str, offset: u64) -> Self {
        put_display(
            out,
            format_args!("{STREAM_END} reason={reason} offset={offset}"),
        );
        Self(out)
    }

    /// Adds ` key=value`.
    pub fn field(&mut self, key: &str, value: impl Display) -> &mut Self {
        put_display(self.0, format_args!(" {key}={value}"));
        self
    }
}

/// A decoded line.
#[derive(Clone, Copy, Debug)]
pub struct OkLine<'a>(&'a str);

impl<'a> OkLine<'a> {
    /// Reads a payload that starts with `OK`.
    pub fn decode(payload: &'a [u8]) -> Result<Self, DecodeError> {
        Self::after("OK", payload)
    }

    /// Reads the payload of a stream's last frame.
    pub fn decode_stream_end(payload: &'a [u8]) -> Result<Self, DecodeError> {
        Self::after(STREAM_END, payload)
    }

    fn after(lead: &str, payload: &'a [u8]) -> Result<Self, DecodeError> {
        let line = str::from_utf8(payload).map_err(|_| DecodeError::NotUtf8("reply line"))?;
        let rest = line.strip_prefix(lead);
        let rest = rest.ok_or(DecodeError::Invalid("reply line"))?;
        require(rest.is_empty() || rest.starts_with(' '), "reply line")?;
        Ok(Self(rest))
    }

    /// The pairs in order. A value in square brackets may hold spaces.
    pub fn pairs(&self) -> impl Iterator<Item = (&'a str, &'a str)> + use<'a> {
        let mut rest = self.0;
        std::iter::from_fn(move || {
            let (key, tail) = rest.trim_start().split_once('=')?;
            let closed_at = tail.starts_with('[').then(|| tail.find(']')).flatten();
            let from = closed_at.unwrap_or(0);
            let end = tail[from..].find(' ').map_or(tail.len(), |at| from + at);
            rest = &tail[end..];
            Some((key, &tail[..end]))
        })
    }

    /// The value of `key`.
    pub fn get(&self, key: &str) -> Option<&'a str> {
        self.pairs().find(|pair| pair.0 == key).map(|pair| pair.1)
    }

    /// The value of `key`, which must be there and parse.
    pub fn parse<T: FromStr>(&self, key: &'static str) -> Result<T, DecodeError> {
        let value = self.get(key).and_then(|value| value.parse().ok());
        value.ok_or(DecodeError::Invalid(key))
    }
}
