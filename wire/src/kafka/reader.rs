//! Reading Kafka's primitive values from borrowed bytes.

/// The most elements in all the arrays of one request: enough to name every partition of a store.
pub const ELEMENTS_MAX: usize = 128 * 1024;

/// Why a frame is no request that we serve.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum FrameError {
    #[error("a field runs past the end of the frame")]
    Truncated,
    #[error("a length is negative or malformed")]
    Length,
    #[error("an array of {claimed} elements cannot fit in the {available} bytes that remain")]
    ArrayBeyondFrame { claimed: usize, available: usize },
    #[error("the request has more than {ELEMENTS_MAX} array elements")]
    TooManyElements,
    #[error("a name is not UTF-8")]
    Text,
}

/// A position in a message. Flexible versions have compact lengths and tagged fields.
#[derive(Clone, Debug)]
pub struct Reader<'a> {
    rest: &'a [u8],
    flexible: bool,
}

impl<'a> Reader<'a> {
    /// At the start of `bytes`.
    pub fn new(bytes: &'a [u8], flexible: bool) -> Self {
        Self {
            rest: bytes,
            flexible,
        }
    }

    /// What has not been read.
    pub fn rest(&self) -> &'a [u8] {
        self.rest
    }

    /// The next `count` bytes.
    #[inline]
    pub fn take(&mut self, count: usize) -> Result<&'a [u8], FrameError> {
        self.rest.split_off(..count).ok_or(FrameError::Truncated)
    }

    /// An `INT16`.
    #[inline]
    pub fn i16(&mut self) -> Result<i16, FrameError> {
        self.fixed().map(i16::from_be_bytes)
    }

    /// An `INT32`.
    #[inline]
    pub fn i32(&mut self) -> Result<i32, FrameError> {
        self.fixed().map(i32::from_be_bytes)
    }

    /// An `INT64`.
    #[inline]
    pub fn i64(&mut self) -> Result<i64, FrameError> {
        self.fixed().map(i64::from_be_bytes)
    }

    /// A `UUID`.
    #[inline]
    pub fn uuid(&mut self) -> Result<[u8; 16], FrameError> {
        self.fixed()
    }

    /// A string that may be null, not checked for UTF-8.
    #[inline]
    pub fn string(&mut self) -> Result<Option<&'a [u8]>, FrameError> {
        let length = self.length(|reader| reader.i16().map(i32::from))?;
        if length.is_some_and(|length| length > i16::MAX as usize) {
            return Err(FrameError::Length);
        }
        length.map(|length| self.take(length)).transpose()
    }

    /// A string as text. Null reads as empty.
    #[inline]
    pub fn text(&mut self) -> Result<&'a str, FrameError> {
        str::from_utf8(self.string()?.unwrap_or_default()).map_err(|_| FrameError::Text)
    }

    /// Bytes that may be null.
    #[inline]
    pub fn bytes(&mut self) -> Result<Option<&'a [u8]>, FrameError> {
        let length = self.length(Self::i32)?;
        length.map(|length| self.take(length)).transpose()
    }

    /// The length of an array, never more than the bytes that remain. Null reads as empty.
    #[inline]
    pub fn array(&mut self) -> Result<usize, FrameError> {
        let claimed = self.length(Self::i32)?.unwrap_or(0);
        let available = self.rest.len();
        if claimed > available {
            return Err(FrameError::ArrayBeyondFrame { claimed, available });
        }
        Ok(claimed)
    }

    /// Passes the tagged fields that end a structure, and returns their size.
    #[inline]
    pub fn skip_tags(&mut self) -> Result<usize, FrameError> {
        if !self.flexible {
            return Ok(0);
        }
        let count = self.varint()?;
        let before = self.rest.len();
        if count > ELEMENTS_MAX {
            return Err(FrameError::TooManyElements);
        }
        for _ in 0..count {
            let (_tag, bytes) = (self.varint()?, self.varint()?);
            self.take(bytes)?;
        }
        Ok(before - self.rest.len())
    }

    #[inline]
    fn fixed<const N: usize>(&mut self) -> Result<[u8; N], FrameError> {
        let (bytes, rest) = self.rest.split_first_chunk().ok_or(FrameError::Truncated)?;
        self.rest = rest;
        Ok(*bytes)
    }

    #[inline]
    fn length(
        &mut self,
        classic: impl FnOnce(&mut Self) -> Result<i32, FrameError>,
    ) -> Result<Option<usize>, FrameError> {
        if self.flexible {
            return Ok(self.varint()?.checked_sub(1));
        }
        match classic(self)? {
            -1 => Ok(None),
            length @ 0.. => Ok(Some(length as usize)),
            _ => Err(FrameError::Length),
        }
    }

    #[inline]
    fn varint(&mut self) -> Result<usize, FrameError> {
        let mut value = 0u64;
        for shift in [0, 7, 14, 21, 28] {
            let [byte] = self.fixed()?;
            value |= u64::from(byte & 0x7f) << shift;
            if byte < 0x80 && value <= u32::MAX.into() {
                return Ok(value as usize);
            }
        }
        Err(FrameError::Length)
    }
}
