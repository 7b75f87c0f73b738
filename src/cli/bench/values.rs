//! The values that producers send: a 16-byte stamp, then random filler.
//!
//! The filler depends only on a value's size and its position in its batch, so a request is built once
//! and only its stamps change, and any later run can check every byte. Stamps are scrambled, so
//! nothing in a batch's values compresses.

use fastrand::Rng;

pub(super) const STAMP_BYTES: usize = 16;
pub(super) const BATCH_BYTES_MAX: usize = 48 << 20;
pub(super) const PRODUCERS_MAX: i64 = 1 << 12;

const TIME_BITS: u32 = 47;
const TIME_MASK: u64 = (1 << TIME_BITS) - 1;
const SCRAMBLE: u64 = 0x9E37_79B9_7F4A_7C15;
const UNSCRAMBLE: u64 = 0xF1DE_83E1_9937_733D;
const _: () = assert!(SCRAMBLE.wrapping_mul(UNSCRAMBLE) == 1);

/// Names a producer among those of all runs.
pub(super) fn producer_tag(run: u32, producer: u32) -> u32 {
    run.wrapping_mul(PRODUCERS_MAX as u32) + producer
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Stamp {
    pub(super) producer_tag: u32,
    /// Counts one producer's records in one partition, from 0. It wraps.
    pub(super) sequence: u32,
    pub(super) position: u32,
    /// When the record was due to be sent. Only its low bits travel.
    pub(super) time_ns: u64,
}

impl Stamp {
    pub(super) fn write(self, value: &mut [u8]) {
        let who =
            (u64::from(self.producer_tag) << 32 | u64::from(self.sequence)).wrapping_mul(SCRAMBLE);
        let when = (u64::from(self.position) << TIME_BITS | self.time_ns & TIME_MASK)
            ^ who.rotate_left(29);
        value[..8].copy_from_slice(&who.to_le_bytes());
        value[8..STAMP_BYTES].copy_from_slice(&when.to_le_bytes());
    }

    fn read(value: &[u8]) -> Option<Self> {
        let (who, rest) = value.split_first_chunk()?;
        let who = u64::from_le_bytes(*who);
        let when = u64::from_le_bytes(*rest.first_chunk()?) ^ who.rotate_left(29);
        let who = who.wrapping_mul(UNSCRAMBLE);
        Some(Self {
            producer_tag: (who >> 32) as u32,
            sequence: who as u32,
            position: (when >> TIME_BITS) as u32,
            time_ns: when & TIME_MASK,
        })
    }

    pub(super) fn age_ns(self, now_ns: u64) -> u64 {
        now_ns.wrapping_sub(self.time_ns) & TIME_MASK
    }
}

/// The same random bytes in every run, made as they are needed, up to [`BATCH_BYTES_MAX`].
pub(super) struct Filler {
    bytes: Vec<u8>,
    rng: Rng,
}

impl Filler {
    pub(super) fn new() -> Self {
        Self {
            bytes: Vec::new(),
            rng: Rng::with_seed(SCRAMBLE),
        }
    }

    /// The values of a batch, not yet stamped.
    pub(super) fn values(
        &mut self,
        size: usize,
        count: usize,
    ) -> impl ExactSizeIterator<Item = &[u8]> {
        self.first(size * count).chunks(size)
    }

    /// The stamp of a value, unless the value is not one that a producer made.
    pub(super) fn verify(&mut self, value: &[u8]) -> Option<Stamp> {
        let stamp = Stamp::read(value)?;
        let start = stamp.position as usize * value.len();
        let end = start + value.len();
        (end <= BATCH_BYTES_MAX && self.first(end)[start + STAMP_BYTES..] == value[STAMP_BYTES..])
            .then_some(stamp)
    }

    fn first(&mut self, bytes: usize) -> &[u8] {
        while self.bytes.len() < bytes {
            self.bytes
                .extend_from_slice(&self.rng.u64(..).to_le_bytes());
        }
        &self.bytes[..bytes]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn stamped(position: u32, value: &[u8]) -> (Stamp, Vec<u8>) {
        let stamp = Stamp {
            producer_tag: 7,
            sequence: 5000 + position,
            position,
            time_ns: 123_456,
        };
        let mut value = value.to_vec();
        stamp.write(&mut value);
        (stamp, value)
    }

    #[test]
    fn a_value_verifies_until_its_filler_is_changed_or_cut() {
        let (stamp, mut value) = stamped(3, Filler::new().values(100, 4).last().unwrap());
        let mut reader = Filler::new();
        assert_eq!(reader.verify(&value), Some(stamp));
        assert_eq!(reader.verify(&value[..99]), None);
        assert_eq!(reader.verify(&value[..5]), None);
        value[60] ^= 1;
        assert_eq!(reader.verify(&value), None);
    }

    #[test]
    fn a_batch_of_values_does_not_compress() {
        let mut filler = Filler::new();
        let values = (0..).zip(filler.values(100, 1000));
        let batch: Vec<u8> = values
            .flat_map(|(position, value)| stamped(position, value).1)
            .collect();
        assert!(zstd::bulk::compress(&batch, 3).unwrap().len() > batch.len() * 99 / 100);
    }
}
