//! Reading a batch in place.

use std::borrow::Cow;

use super::error::BatchError;
use super::layout::{CODEC_MASK, CONTROL, HEADER_BYTES, LOG_APPEND_TIME, MAGIC, TRANSACTIONAL, at};
use super::record::RecordIter;
use crate::compression::{self, Codec};

/// A view of one whole batch whose header is sound.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Batch<'a> {
    pub(super) bytes: &'a [u8],
    pub(super) codec: Codec,
}

impl<'a> Batch<'a> {
    /// The batch at the front of `bytes`. Anything behind it is ignored.
    pub fn parse(bytes: &'a [u8]) -> Result<Self, BatchError> {
        let truncated = |needed| BatchError::Truncated {
            needed,
            available: bytes.len(),
        };
        match bytes.get(at::MAGIC) {
            Some(&magic) if magic != MAGIC => return Err(BatchError::Magic(magic)),
            _ if bytes.len() < HEADER_BYTES => return Err(truncated(HEADER_BYTES)),
            _ => {}
        }
        let mut batch = Self {
            bytes,
            codec: Codec::None,
        };
        let total = usize::try_from(i32::from_be_bytes(batch.field(at::LENGTH)))
            .map(|length| length + at::LEADER_EPOCH)
            .ok()
            .filter(|total| *total >= HEADER_BYTES)
            .ok_or(BatchError::Field("length"))?;
        batch.bytes = bytes.get(..total).ok_or_else(|| truncated(total))?;
        let codec = (batch.attributes() & CODEC_MASK) as u8;
        batch.codec = Codec::from_id(codec).ok_or(BatchError::Codec(codec))?;
        Ok(batch)
    }

    /// Like [`Batch::parse`], but nothing may follow the batch.
    pub fn parse_exact(bytes: &'a [u8]) -> Result<Self, BatchError> {
        let batch = Self::parse(bytes)?;
        match bytes.len() - batch.bytes.len() {
            0 => Ok(batch),
            extra => Err(BatchError::Trailing(extra)),
        }
    }

    #[inline]
    pub(super) fn field<const N: usize>(&self, at: usize) -> [u8; N] {
        *self.bytes[at..].first_chunk().expect("inside the header")
    }

    /// The whole batch, header included.
    pub fn bytes(&self) -> &'a [u8] {
        self.bytes
    }

    /// What follows the header: the records, still compressed if they are.
    pub fn body(&self) -> &'a [u8] {
        &self.bytes[HEADER_BYTES..]
    }

    /// The offset that the records' deltas count from.
    pub fn base_offset(&self) -> u64 {
        u64::from_be_bytes(self.field(at::BASE_OFFSET))
    }

    /// The delta of the last record written, even if compaction removed it.
    pub fn last_offset_delta(&self) -> u32 {
        u32::from_be_bytes(self.field(at::LAST_OFFSET_DELTA))
    }

    /// The last offset that the batch covers.
    pub fn last_offset(&self) -> u64 {
        let delta = u64::from(self.last_offset_delta());
        self.base_offset().saturating_add(delta)
    }

    /// The first offset after the batch.
    pub fn next_offset(&self) -> u64 {
        self.last_offset().saturating_add(1)
    }

    /// How many records the header declares.
    pub fn count(&self) -> u32 {
        u32::from_be_bytes(self.field(at::COUNT))
    }

    /// The time that the records' deltas count from, in milliseconds.
    pub fn base_timestamp(&self) -> i64 {
        i64::from_be_bytes(self.field(at::BASE_TIMESTAMP))
    }

    /// The latest record time according to the header, in milliseconds.
    pub fn max_timestamp(&self) -> i64 {
        i64::from_be_bytes(self.field(at::MAX_TIMESTAMP))
    }

    /// Kafka's producer id, or -1.
    pub fn producer_id(&self) -> i64 {
        i64::from_be_bytes(self.field(at::PRODUCER_ID))
    }

    /// Kafka's producer epoch, or -1.
    pub fn producer_epoch(&self) -> i16 {
        i16::from_be_bytes(self.field(at::PRODUCER_EPOCH))
    }

    /// Kafka's sequence number of the first record, or -1.
    pub fn base_sequence(&self) -> i32 {
        i32::from_be_bytes(self.field(at::BASE_SEQUENCE))
    }

    /// The partition's leader epoch when the batch was stored.
    pub fn leader_epoch(&self) -> i32 {
        i32::from_be_bytes(self.field(at::LEADER_EPOCH))
    }

    /// The raw attribute bits.
    pub fn attributes(&self) -> u16 {
        u16::from_be_bytes(self.field(at::ATTRIBUTES))
    }

    /// How the body is compressed.
    pub fn codec(&self) -> Codec {
        self.codec
    }

    /// Whether the records belong to a transaction.
    pub fn is_transactional(&self) -> bool {
        self.attributes() & TRANSACTIONAL != 0
    }

    /// Whether it holds a transaction marker instead of data.
    pub fn is_control(&self) -> bool {
        self.attributes() & CONTROL != 0
    }

    /// Whether every record takes the header's maximum timestamp as its own.
    pub fn has_log_append_time(&self) -> bool {
        self.attributes() & LOG_APPEND_TIME != 0
    }

    /// Checks the CRC-32C, which reads the whole batch.
    pub fn verify_checksum(&self) -> Result<(), BatchError> {
        self.compare_checksum(crc_fast::crc32_iscsi(&self.bytes[at::ATTRIBUTES..]))
    }

    pub(super) fn compare_checksum(&self, computed: u32) -> Result<(), BatchError> {
        let stored = u32::from_be_bytes(self.field(at::CRC));
        if stored != computed {
            return Err(BatchError::Checksum { stored, computed });
        }
        Ok(())
    }

    /// The records. Compressed ones may expand to `decompressed_bytes_max`;
    /// others are borrowed, whatever their size.
    pub fn records(&self, decompressed_bytes_max: usize) -> Result<Records<'a>, BatchError> {
        let plain = match self.codec() {
            Codec::None => Cow::Borrowed(self.body()),
            codec => compression::decompress(codec, self.body(), decompressed_bytes_max)?.into(),
        };
        Ok(Records {
            batch: *self,
            plain,
        })
    }

    /// The records in `plain`, the body as the caller has decompressed it.
    pub fn records_in<'b>(&self, plain: &'b [u8]) -> RecordIter<'b> {
        RecordIter {
            rest: plain,
            index: 0,
            count: self.count(),
            base_offset: self.base_offset(),
            base_timestamp: self.base_timestamp(),
            append_time: self.has_log_append_time().then(|| self.max_timestamp()),
        }
    }
}

/// The batches that lie back to back in `bytes`. An error is the last item.
pub fn batches(mut bytes: &[u8]) -> impl Iterator<Item = Result<Batch<'_>, BatchError>> {
    std::iter::from_fn(move || {
        if bytes.is_empty() {
            return None;
        }
        let result = Batch::parse(bytes);
        bytes = match &result {
            Ok(batch) => &bytes[batch.bytes.len()..],
            Err(_) => &[],
        };
        Some(result)
    })
}

/// A batch's records, decompressed if they had to be.
#[derive(Debug)]
pub struct Records<'a> {
    batch: Batch<'a>,
    plain: Cow<'a, [u8]>,
}

impl Records<'_> {
    /// The records in order. An error is the last item.
    pub fn iter(&self) -> RecordIter<'_> {
        self.batch.records_in(&self.plain)
    }

    /// The encoded records, uncompressed.
    pub fn plain(&self) -> &[u8] {
        &self.plain
    }
}
