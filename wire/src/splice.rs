//! Large batches that are sent as part of a frame without being copied into its buffer.

use bytes::Bytes;

/// Copying fewer bytes than this costs less than sending them separately.
const SPLICE_BYTES_MIN: usize = 64 << 10;

/// What a frame's buffer leaves out, and where each part belongs in it.
#[derive(Debug, Default)]
pub struct Splices(Vec<(usize, Bytes)>);

impl Splices {
    /// How much of the frame's buffer [`Splices::put`] takes for `batch`.
    pub fn copied_bytes(batch: &[u8]) -> usize {
        match batch.len() {
            SPLICE_BYTES_MIN.. => 0,
            bytes => bytes,
        }
    }

    /// Adds `batch` to the end of the frame whose buffer is `out`.
    pub fn put(&mut self, out: &mut Vec<u8>, batch: &Bytes) {
        match Self::copied_bytes(batch) {
            0 => self.0.push((out.len(), batch.clone())),
            _ => out.extend_from_slice(batch),
        }
    }

    /// Adds other frames, whose buffer is `bytes` and which left out `splices`, behind those in `out`.
    pub fn append(&mut self, out: &mut Vec<u8>, bytes: Vec<u8>, splices: Self) {
        let (bytes, mut from) = (Bytes::from(bytes), 0);
        for (at, batch) in splices.0 {
            self.put(out, &bytes.slice(std::mem::replace(&mut from, at)..at));
            self.put(out, &batch);
        }
        self.put(out, &bytes.slice(from..));
    }

    /// The size of all that was left out.
    pub fn bytes(&self) -> usize {
        self.0.iter().map(|(_, batch)| batch.len()).sum()
    }

    /// The frame whose buffer is `out`, in order, from a position before the first splice.
    pub fn pieces<'a>(&'a self, out: &'a [u8], mut from: usize) -> impl Iterator<Item = &'a [u8]> {
        let spliced = self.0.iter().map(|(at, batch)| (*at, &batch[..]));
        spliced
            .chain([(out.len(), &[][..])])
            .flat_map(move |(at, batch)| [&out[std::mem::replace(&mut from, at)..at], batch])
            .filter(|piece| !piece.is_empty())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_pieces_join_into_what_was_put_and_only_small_batches_are_copied() {
        let (mut splices, mut out, mut whole) = (Splices::default(), vec![9], vec![9]);
        let large = SPLICE_BYTES_MIN;
        for (fill, bytes) in (0..).zip([large, large + 1, 5, 0, large - 1, large]) {
            splices.put(&mut out, &vec![fill; bytes].into());
            whole.extend(vec![fill; bytes]);
        }
        assert!(splices.pieces(&out, 1).flatten().eq(&whole[1..]));
        assert_eq!((out.len(), splices.bytes()), (large + 5, 3 * large + 1));
    }
}
