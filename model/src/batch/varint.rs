//! Zigzag varints, and byte strings prefixed by one, where -1 means null.

#[inline]
fn zigzag(value: i64) -> u64 {
    ((value << 1) ^ (value >> 63)) as u64
}

#[inline]
pub(super) fn size(value: i64) -> usize {
    (zigzag(value) | 1).ilog2() as usize / 7 + 1
}

#[inline]
pub(super) fn put(out: &mut Vec<u8>, value: i64) {
    let mut rest = zigzag(value);
    while rest >= 0x80 {
        out.push(rest as u8 | 0x80);
        rest >>= 7;
    }
    out.push(rest as u8);
}

#[inline]
fn take_up_to(input: &mut &[u8], bytes_max: usize) -> Option<i64> {
    let mut raw = 0u64;
    for index in 0..bytes_max {
        let (byte, rest) = input.split_first()?;
        *input = rest;
        raw |= u64::from(byte & 0x7f) << (7 * index);
        if byte & 0x80 == 0 {
            return Some((raw >> 1) as i64 ^ -((raw & 1) as i64));
        }
    }
    None
}

#[inline]
pub(super) fn take_i64(input: &mut &[u8]) -> Option<i64> {
    take_up_to(input, 10)
}

/// Stops at five bytes, as Kafka's readers do: what we store, they must read.
#[inline]
pub(super) fn take_i32(input: &mut &[u8]) -> Option<i32> {
    take_up_to(input, 5)?.try_into().ok()
}

#[inline]
pub(super) fn bytes_size(bytes: Option<&[u8]>) -> usize {
    bytes.map_or(1, |bytes| size(bytes.len() as i64) + bytes.len())
}

#[inline]
pub(super) fn put_bytes(out: &mut Vec<u8>, bytes: Option<&[u8]>) {
    match bytes {
        Some(bytes) => {
            put(out, bytes.len() as i64);
            out.extend_from_slice(bytes);
        }
        None => put(out, -1),
    }
}

/// The outer `None` is malformed input, the inner one a null.
#[inline]
pub(super) fn take_bytes<'a>(input: &mut &'a [u8]) -> Option<Option<&'a [u8]>> {
    match take_i32(input)? {
        -1 => Some(None),
        length => input.split_off(..usize::try_from(length).ok()?).map(Some),
    }
}
