//! Just enough of a message's layout to find every length in it, and the walk that checks them.

use super::reader::{ELEMENTS_MAX, FrameError, Reader};

/// No element of a request takes more memory once decoded.
pub const ELEMENT_BYTES: usize = 128;
/// A tagged field can be two bytes long, and cost a node of a B-tree.
const ELEMENTS_PER_TAG_BYTE: usize = 2;

/// How a value is laid out.
#[derive(Clone, Copy, Debug)]
pub enum Kind {
    /// This many bytes of numbers, flags or ids.
    Fixed(usize),
    String,
    Bytes,
    /// An array of plain values.
    Values(&'static Kind),
    /// An array of structures.
    Structs(&'static [Field]),
}

/// A value, and the versions that have it.
#[derive(Clone, Copy, Debug)]
pub struct Field {
    pub kind: Kind,
    first: i16,
    last: i16,
}

impl Field {
    pub(super) const fn new(kind: Kind) -> Self {
        Self {
            kind,
            first: 0,
            last: i16::MAX,
        }
    }

    pub(super) const fn since(self, first: i16) -> Self {
        Self { first, ..self }
    }

    pub(super) const fn through(self, last: i16) -> Self {
        Self { last, ..self }
    }

    /// Whether `version` has this field.
    pub fn is_in(&self, version: i16) -> bool {
        (self.first..=self.last).contains(&version)
    }
}

/// Reads past one message, and returns how many elements it has.
pub(super) fn walk(
    fields: &[Field],
    version: i16,
    reader: &mut Reader<'_>,
) -> Result<usize, FrameError> {
    let mut walk = Walk {
        reader,
        version,
        elements: 0,
    };
    walk.structure(fields)?;
    Ok(walk.elements)
}

struct Walk<'r, 'a> {
    reader: &'r mut Reader<'a>,
    version: i16,
    elements: usize,
}

impl Walk<'_, '_> {
    fn structure(&mut self, fields: &[Field]) -> Result<(), FrameError> {
        for field in fields {
            if field.is_in(self.version) {
                self.value(&field.kind)?;
            }
        }
        let tag_bytes = self.reader.skip_tags()?;
        self.count(tag_bytes * ELEMENTS_PER_TAG_BYTE)
    }

    fn value(&mut self, kind: &Kind) -> Result<(), FrameError> {
        match *kind {
            Kind::Fixed(bytes) => self.reader.take(bytes).map(drop),
            Kind::String => self.reader.string().map(drop),
            Kind::Bytes => self.reader.bytes().map(drop),
            Kind::Values(kind) => (0..self.array()?).try_for_each(|_| self.value(kind)),
            Kind::Structs(fields) => (0..self.array()?).try_for_each(|_| self.structure(fields)),
        }
    }

    fn array(&mut self) -> Result<usize, FrameError> {
        let length = self.reader.array()?;
        self.count(length).map(|()| length)
    }

    fn count(&mut self, elements: usize) -> Result<(), FrameError> {
        self.elements += elements;
        if self.elements > ELEMENTS_MAX {
            return Err(FrameError::TooManyElements);
        }
        Ok(())
    }
}
