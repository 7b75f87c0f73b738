//! CRQ2, the payload of most requests: positional words, then named fields.

use std::fmt::Display;
use std::str::FromStr;

use millrace_model::binary::{
    DecodeError, Reader, patch, put_bytes, put_display, put_with, require,
};

use super::command::Command;
use super::error::TypedError;

const MAGIC: [u8; 4] = *b"CRQ2";
const VERSION: u16 = 2;
const COUNT_MAX: u16 = 1024;

/// A decoded request. Values stay bytes, since `message` may be binary.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Request<'a> {
    positionals: Vec<&'a str>,
    /// Sorted by name.
    fields: Vec<(&'a str, &'a [u8])>,
}

impl<'a> Request<'a> {
    /// Whether `payload` starts as this format does.
    pub fn has_magic(payload: &[u8]) -> bool {
        payload.starts_with(&MAGIC)
    }

    /// Reads a whole payload. An error is a protocol violation.
    pub fn decode(payload: &'a [u8]) -> Result<Self, DecodeError> {
        let mut reader = Reader(payload);
        require(reader.u32("magic")?.to_be_bytes() == MAGIC, "CRQ2 magic")?;
        require(reader.u16("version")? == VERSION, "CRQ2 version")?;
        let mut request = Self::default();

        let count = reader.u16("positional count")?;
        require(count <= COUNT_MAX, "positional count")?;
        for _ in 0..count {
            let word = reader.text("positional")?;
            let spaced = word.contains([' ', '\t', '\r', '\n']);
            require(!word.is_empty() && !spaced, "positional")?;
            request.positionals.push(word);
        }

        let count = reader.u16("field count")?;
        require(count <= COUNT_MAX, "field count")?;
        for _ in 0..count {
            let name = reader.text("field name")?;
            require(is_field_name(name), "field name")?;
            request.fields.push((name, reader.bytes("field value")?));
        }
        reader.end("the last field")?;
        request.fields.sort_unstable_by_key(|(name, _)| *name);
        let distinct = request.fields.windows(2).all(|two| two[0].0 != two[1].0);
        require(distinct, "repeated field name")?;
        Ok(request)
    }

    /// The words that have no name.
    pub fn positionals(&self) -> &[&'a str] {
        &self.positionals
    }

    /// Every field, sorted by name.
    pub fn all(&self) -> &[(&'a str, &'a [u8])] {
        &self.fields
    }

    /// A field's value, even if it is empty.
    pub fn bytes(&self, name: &str) -> Option<&'a [u8]> {
        let found = self.fields.binary_search_by_key(&name, |(name, _)| name);
        found.ok().map(|index| self.fields[index].1)
    }

    /// Shortens a field's value to at most `bytes`.
    pub fn truncate(&mut self, name: &str, bytes: usize) {
        if let Some((_, value)) = self.fields.iter_mut().find(|(known, _)| *known == name) {
            *value = &value[..bytes.min(value.len())];
        }
    }

    /// Typed access, with errors that name `command`.
    pub fn fields(&self, command: Command) -> Fields<'_, 'a> {
        Fields {
            request: self,
            command,
        }
    }
}

fn is_field_name(name: &str) -> bool {
    name.starts_with(|first: char| first.is_ascii_lowercase() || first == '_')
        && name.bytes().all(|b| b.is_ascii_alphanumeric() || b == b'_')
}

/// A request's fields as text and numbers. A field `seqNum` that is needed
/// but absent or empty gives `missing_seq_num`, a bad one `invalid_seq_num`.
#[derive(Clone, Copy, Debug)]
pub struct Fields<'r, 'a> {
    request: &'r Request<'a>,
    command: Command,
}

impl<'a> Fields<'_, 'a> {
    /// A value that must be there, as bytes.
    pub fn required_bytes(&self, name: &str) -> Result<&'a [u8], TypedError> {
        let value = self.request.bytes(name).filter(|value| !value.is_empty());
        value.ok_or_else(|| self.missing(name))
    }

    /// A value as text, even if it is empty.
    pub fn text(&self, name: &str) -> Result<Option<&'a str>, TypedError> {
        let text = self.request.bytes(name).map(str::from_utf8).transpose();
        text.map_err(|_| self.invalid(name))
    }

    /// A value that must be there, as text.
    pub fn required_text(&self, name: &str) -> Result<&'a str, TypedError> {
        str::from_utf8(self.required_bytes(name)?).map_err(|_| self.invalid(name))
    }

    /// A number or a boolean; an empty value counts as absent.
    pub fn optional<T: FromStr>(&self, name: &str) -> Result<Option<T>, TypedError> {
        let text = self.text(name)?.filter(|text| !text.is_empty());
        let value = text.map(str::parse).transpose();
        value.map_err(|_| self.invalid(name))
    }

    /// A number or a boolean that must be there.
    pub fn required<T: FromStr>(&self, name: &str) -> Result<T, TypedError> {
        self.optional(name)?.ok_or_else(|| self.missing(name))
    }

    /// The error for an absent field.
    pub fn missing(&self, name: &str) -> TypedError {
        self.error("missing_", name)
    }

    /// The error for a field whose value will not do.
    pub fn invalid(&self, name: &str) -> TypedError {
        self.error("invalid_", name)
    }

    fn error(&self, prefix: &str, name: &str) -> TypedError {
        let mut code = prefix.to_owned();
        for letter in name.chars() {
            if letter.is_ascii_uppercase() {
                code.push('_');
            }
            code.push(letter.to_ascii_lowercase());
        }
        TypedError::new(code).with("command", self.command)
    }
}

/// Appends a request, which is complete after every call. The caller keeps
/// names valid, distinct and at most 1,024.
#[derive(Debug)]
pub struct RequestWriter<'o> {
    out: &'o mut Vec<u8>,
    count_at: usize,
    count: u16,
}

impl<'o> RequestWriter<'o> {
    /// A request with no positionals and, so far, no fields.
    pub fn new(out: &'o mut Vec<u8>) -> Self {
        Self::with_positionals(out, &[])
    }

    /// A request that starts with these words.
    pub fn with_positionals(out: &'o mut Vec<u8>, words: &[&str]) -> Self {
        out.extend_from_slice(&MAGIC);
        out.extend_from_slice(&VERSION.to_be_bytes());
        out.extend_from_slice(&(words.len() as u16).to_be_bytes());
        words.iter().for_each(|word| put_bytes(out, word));
        let count_at = out.len();
        out.extend_from_slice(&[0; 2]);
        Self {
            out,
            count_at,
            count: 0,
        }
    }

    /// Adds a field, written as text.
    pub fn field(&mut self, name: &str, value: impl Display) -> &mut Self {
        self.add(name, |out| put_display(out, value))
    }

    /// Adds a field if it has a value.
    pub fn optional(&mut self, name: &str, value: Option<impl Display>) -> &mut Self {
        match value {
            Some(value) => self.field(name, value),
            None => self,
        }
    }

    /// Adds a field with a binary value.
    pub fn bytes(&mut self, name: &str, value: &[u8]) -> &mut Self {
        self.add(name, |out| out.extend_from_slice(value))
    }

    fn add(&mut self, name: &str, value: impl FnOnce(&mut Vec<u8>)) -> &mut Self {
        put_bytes(self.out, name);
        put_with(self.out, value);
        self.count += 1;
        patch(self.out, self.count_at, self.count.to_be_bytes());
        self
    }
}
