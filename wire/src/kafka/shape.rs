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
    /// An array of numbers or of strings.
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

/// No structure of a request lies deeper.
const DEPTH_MAX: usize = 4;
/// The values that a walk passes between two pauses.
const STEPS_MAX: usize = 2048;
/// A shorter array is not worth a look at whether it is a [`Run`].
const RUN_MIN: usize = 4;

/// A walk past one structure or value, which checks every length in it. It can pause anywhere.
#[derive(Debug)]
pub struct Walk<'a> {
    reader: Reader<'a>,
    version: i16,
    start_bytes: usize,
    elements: usize,
    /// The first `depth` are the structures that it is in.
    levels: [Level; DEPTH_MAX],
    depth: usize,
    /// Of the array of strings that it is in.
    strings_left: usize,
    run: Run,
}

/// The rest of an array of structures that have only fields of a fixed size.
#[derive(Clone, Copy, Debug, Default)]
struct Run {
    /// Of each, before its tags.
    bytes: usize,
    left: usize,
}

#[derive(Clone, Copy, Debug, Default)]
struct Level {
    fields: &'static [Field],
    next_field: usize,
    /// In its array, with this one.
    structures_left: usize,
}

/// What a [`Walk`] has passed.
#[derive(Clone, Copy, Debug)]
pub struct Walked {
    /// Its size.
    pub bytes: usize,
    /// In all its arrays together.
    pub elements: usize,
}

impl<'a> Walk<'a> {
    /// Past the structure at `reader`.
    pub fn structure(reader: Reader<'a>, version: i16, fields: &'static [Field]) -> Self {
        let mut walk = Self::new(reader, version);
        walk.enter(fields, 1);
        walk
    }

    /// Past the value at `reader`.
    pub fn value(reader: Reader<'a>, version: i16, kind: Kind) -> Result<Self, FrameError> {
        let mut walk = Self::new(reader, version);
        walk.begin(kind).map(|()| walk)
    }

    fn new(reader: Reader<'a>, version: i16) -> Self {
        Self {
            start_bytes: reader.rest().len(),
            reader,
            version,
            elements: 0,
            levels: Default::default(),
            depth: 0,
            strings_left: 0,
            run: Run::default(),
        }
    }

    /// Goes to the end, and awaits `pause` now and then.
    pub async fn finish(mut self, pause: impl AsyncFn()) -> Result<Walked, FrameError> {
        loop {
            match self.advance()? {
                Some(walked) => return Ok(walked),
                None => pause().await,
            }
        }
    }

    pub(super) fn finish_at_once(mut self) -> Result<Walked, FrameError> {
        loop {
            if let Some(walked) = self.advance()? {
                return Ok(walked);
            }
        }
    }

    fn advance(&mut self) -> Result<Option<Walked>, FrameError> {
        for _ in 0..STEPS_MAX {
            if self.run.left > 0 {
                self.run.left -= 1;
                self.reader.take(self.run.bytes)?;
                let tag_bytes = self.reader.skip_tags()?;
                self.count(tag_bytes * ELEMENTS_PER_TAG_BYTE)?;
                continue;
            }
            if self.strings_left > 0 {
                self.strings_left -= 1;
                self.reader.string()?;
                continue;
            }
            let Some(level) = self.levels[..self.depth].last_mut() else {
                let (bytes, elements) =
                    (self.start_bytes - self.reader.rest().len(), self.elements);
                return Ok(Some(Walked { bytes, elements }));
            };
            if let Some(field) = level.fields.get(level.next_field) {
                level.next_field += 1;
                if field.is_in(self.version) {
                    self.begin(field.kind)?;
                }
            } else {
                (level.next_field, level.structures_left) = (0, level.structures_left - 1);
                self.depth -= usize::from(level.structures_left == 0);
                let tag_bytes = self.reader.skip_tags()?;
                self.count(tag_bytes * ELEMENTS_PER_TAG_BYTE)?;
            }
        }
        Ok(None)
    }

    /// Passes a value, or the length of an array whose elements take steps of their own.
    #[inline]
    fn begin(&mut self, kind: Kind) -> Result<(), FrameError> {
        match kind {
            Kind::Fixed(bytes) => _ = self.reader.take(bytes)?,
            Kind::String => _ = self.reader.string()?,
            Kind::Bytes => _ = self.reader.bytes()?,
            Kind::Values(Kind::Fixed(bytes)) => {
                let length = self.array()?;
                self.reader.take(length * bytes)?;
            }
            Kind::Values(_) => self.strings_left = self.array()?,
            Kind::Structs(fields) => {
                let length = self.array()?;
                if length >= RUN_MIN
                    && let Some(bytes) = self.fixed_bytes(fields)
                {
                    self.run = Run {
                        bytes,
                        left: length,
                    };
                } else {
                    self.enter(fields, length);
                }
            }
        }
        Ok(())
    }

    fn fixed_bytes(&self, fields: &[Field]) -> Option<usize> {
        let present = fields.iter().filter(|field| field.is_in(self.version));
        present
            .map(|field| match field.kind {
                Kind::Fixed(bytes) => Some(bytes),
                _ => None,
            })
            .sum()
    }

    fn enter(&mut self, fields: &'static [Field], structures_left: usize) {
        if structures_left > 0 {
            self.levels[self.depth] = Level {
                fields,
                next_field: 0,
                structures_left,
            };
            self.depth += 1;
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
