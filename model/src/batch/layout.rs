//! Where the fields of a batch's header are, and how to change them in place.

use crate::compression::SLICE_BYTES;
use crate::steps::Steps;

/// The size of a batch with no records.
pub const HEADER_BYTES: usize = 61;

/// Capacity left free behind a finished batch, for the broker's trailer.
pub const SPARE_BYTES: usize = 128;

/// Where each field of the header starts.
pub(super) mod at {
    pub const BASE_OFFSET: usize = 0;
    pub const LENGTH: usize = 8;
    pub const LEADER_EPOCH: usize = 12;
    pub const MAGIC: usize = 16;
    pub const CRC: usize = 17;
    pub const ATTRIBUTES: usize = 21;
    pub const LAST_OFFSET_DELTA: usize = 23;
    pub const BASE_TIMESTAMP: usize = 27;
    pub const MAX_TIMESTAMP: usize = 35;
    pub const PRODUCER_ID: usize = 43;
    pub const PRODUCER_EPOCH: usize = 51;
    pub const BASE_SEQUENCE: usize = 53;
    pub const COUNT: usize = 57;
}

pub(super) const MAGIC: u8 = 2;
pub(super) const CODEC_MASK: u16 = 0x07;
pub(super) const LOG_APPEND_TIME: u16 = 0x08;
pub(super) const TRANSACTIONAL: u16 = 0x10;
pub(super) const CONTROL: u16 = 0x20;

/// Gives the batch at the front of `batch`, which must parse, its place in a partition.
pub fn set_base_offset(batch: &mut [u8], offset: u64) {
    put(batch, at::BASE_OFFSET, offset.to_be_bytes());
}

/// Stamps the batch at the front of `batch`, which must parse, with its leader's epoch.
pub fn set_leader_epoch(batch: &mut [u8], epoch: i32) {
    put(batch, at::LEADER_EPOCH, epoch.to_be_bytes());
}

/// Corrects the maximum timestamp of exactly one batch, and with it the checksum.
pub fn set_max_timestamp(batch: &mut [u8], timestamp_ms: i64) {
    put(batch, at::MAX_TIMESTAMP, timestamp_ms.to_be_bytes());
    seal(batch);
}

/// Gives every record of exactly one batch the broker's time, and renews the checksum.
pub fn set_log_append_time(batch: &mut [u8], now_ms: i64) {
    batch[at::ATTRIBUTES + 1] |= LOG_APPEND_TIME as u8;
    set_max_timestamp(batch, now_ms);
}

pub(super) fn put<const N: usize>(batch: &mut [u8], at: usize, value: [u8; N]) {
    batch[at..at + N].copy_from_slice(&value);
}

/// As [`seal_in_steps`], at once.
pub(super) fn seal(batch: &mut [u8]) {
    put_length(batch);
    let crc = crc_fast::crc32_iscsi(&batch[at::ATTRIBUTES..]);
    put(batch, at::CRC, crc.to_be_bytes());
}

/// The checksum of exactly one batch.
pub(super) async fn checksum(batch: &[u8], steps: &mut Steps) -> u32 {
    let covered = &batch[at::ATTRIBUTES..];
    if covered.len() <= SLICE_BYTES {
        steps.count(covered.len() / 4).await;
        return crc_fast::crc32_iscsi(covered);
    }
    // Boxed, to keep its callers' futures small.
    let mut digest = Box::new(crc_fast::Digest::new(crc_fast::CrcAlgorithm::Crc32Iscsi));
    for part in covered.chunks(SLICE_BYTES) {
        digest.update(part);
        steps.end_step().await;
    }
    digest.finalize() as u32
}

/// Writes the length and the checksum of exactly one batch.
pub(super) async fn seal_in_steps(batch: &mut [u8], steps: &mut Steps) {
    put_length(batch);
    let crc = checksum(batch, steps).await;
    put(batch, at::CRC, crc.to_be_bytes());
}

fn put_length(batch: &mut [u8]) {
    let length = i32::try_from(batch.len() - at::LEADER_EPOCH).expect("a batch is under 2 GiB");
    put(batch, at::LENGTH, length.to_be_bytes());
}
