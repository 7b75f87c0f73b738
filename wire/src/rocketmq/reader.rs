//! Taking big-endian numbers and counted bytes from the front of a slice.

pub(super) struct Reader<'a>(pub &'a [u8]);

impl<'a> Reader<'a> {
    pub fn array<const N: usize>(&mut self) -> Option<[u8; N]> {
        self.bytes(N)?.try_into().ok()
    }

    pub fn bytes(&mut self, count: usize) -> Option<&'a [u8]> {
        self.0.split_off(..count)
    }

    pub fn i16(&mut self) -> Option<i16> {
        self.array().map(i16::from_be_bytes)
    }

    pub fn i32(&mut self) -> Option<i32> {
        self.array().map(i32::from_be_bytes)
    }

    /// Bytes behind their count as an `i16`.
    pub fn short_bytes(&mut self) -> Option<&'a [u8]> {
        let count = self.i16()?.try_into().ok()?;
        self.bytes(count)
    }

    /// Bytes behind their count as an `i32`.
    pub fn long_bytes(&mut self) -> Option<&'a [u8]> {
        let count = self.i32()?.try_into().ok()?;
        self.bytes(count)
    }
}
