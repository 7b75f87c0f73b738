//! The stored form of records: a Kafka record batch, magic 2.
//!
//! - [`Batch::parse`] reads only the header. Bytes from a client must also pass
//!   [`Batch::validate`] before they are stored.
//! - The checksum leaves out the base offset and the leader epoch, so the
//!   broker sets both without reading the records.
//! - Every batch made here has [`SPARE_BYTES`] of unused capacity.

mod builder;
mod indexed;
mod marker;
mod record;
mod rewrite;
mod validate;
mod varint;

pub use builder::{BatchBuilder, Header};
pub use indexed::IndexedBatch;
pub use marker::{GapRecord, gap, marker, set_transactional};
pub use record::{Headers, Record, RecordIter, Records};
pub use rewrite::Retained;
pub use validate::{Breach, Limits, RecordRules, Rule, Validated};

use crate::compression::{Codec, DecompressError};

/// The size of a batch with no records.
pub const HEADER_BYTES: usize = 61;
/// Capacity left free behind a finished batch, for the broker's trailer.
pub const SPARE_BYTES: usize = 128;
/// The header that holds a record's tag.
pub const TAG_HEADER: &str = "millrace-tag";

/// Where each field of the header starts.
mod at {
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

const MAGIC: u8 = 2;
const CODEC_MASK: u16 = 0x07;
const LOG_APPEND_TIME: u16 = 0x08;
const TRANSACTIONAL: u16 = 0x10;
const CONTROL: u16 = 0x20;

/// Why a batch was refused. [`BatchError::kind`] groups the causes.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum BatchError {
    #[error("batch needs {needed} bytes, but only {available} are there")]
    Truncated { needed: usize, available: usize },
    #[error("batch has magic {0}; only 2 is supported")]
    Magic(u8),
    #[error("batch has an impossible {0}")]
    Field(&'static str),
    #[error("batch names the unknown compression codec {0}")]
    Codec(u8),
    #[error("batch checksum is {stored:#010x}, but its bytes give {computed:#010x}")]
    Checksum { stored: u32, computed: u32 },
    #[error(transparent)]
    Decompress(#[from] DecompressError),
    #[error("record {index} is malformed")]
    Record { index: u32 },
    #[error("batch declares {declared} records, which is not what it holds")]
    Count { declared: u32 },
    #[error("batch has no records")]
    Empty,
    #[error("record offsets are not consecutive at record {index}")]
    OffsetDelta { index: u32 },
    #[error("record {index} has {bytes} bytes; the limit is {bytes_max}")]
    RecordTooLarge {
        index: u32,
        bytes: usize,
        bytes_max: usize,
    },
    #[error("clients may not write control batches")]
    Control,
    #[error("only the broker may set a batch's timestamp type to LogAppendTime")]
    LogAppendTime,
    #[error("the batch has {bytes} bytes; the limit is {bytes_max}")]
    TooLarge { bytes: usize, bytes_max: usize },
    /// At least one, in order.
    #[error("{}", .0.first().map(Breach::to_string).unwrap_or_default())]
    Breaches(Vec<Breach>),
    #[error("record {index} has a header name that is not UTF-8")]
    HeaderName { index: u32 },
    #[error("{0} bytes follow the batch")]
    Trailing(usize),
}

/// The three ways in which Kafka refuses a batch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ErrorKind {
    /// Damaged bytes: `CORRUPT_MESSAGE`.
    Corrupt,
    /// Intact, but against the rules: `INVALID_RECORD`.
    Invalid,
    /// Over a size limit: `MESSAGE_TOO_LARGE`.
    TooLarge,
}

impl BatchError {
    /// Which refusal this cause calls for.
    pub fn kind(&self) -> ErrorKind {
        match self {
            Self::TooLarge { .. }
            | Self::RecordTooLarge { .. }
            | Self::Decompress(DecompressError::TooLarge { .. }) => ErrorKind::TooLarge,
            Self::Truncated { .. }
            | Self::Field(_)
            | Self::Codec(_)
            | Self::Checksum { .. }
            | Self::Decompress(_) => ErrorKind::Corrupt,
            _ => ErrorKind::Invalid,
        }
    }
}

/// A view of one whole batch whose header is sound.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Batch<'a> {
    bytes: &'a [u8],
    codec: Codec,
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
    fn field<const N: usize>(&self, at: usize) -> [u8; N] {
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
        let stored = u32::from_be_bytes(self.field(at::CRC));
        let computed = crc_fast::crc32_iscsi(&self.bytes[at::ATTRIBUTES..]);
        if stored != computed {
            return Err(BatchError::Checksum { stored, computed });
        }
        Ok(())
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

/// A batch with no records that covers `offsets`, or as many of them as one batch can.
pub fn empty(offsets: std::ops::Range<u64>) -> Vec<u8> {
    let last_delta = offsets.end.saturating_sub(offsets.start).saturating_sub(1);
    let last_delta = i32::try_from(last_delta).unwrap_or(i32::MAX);
    let mut batch = BatchBuilder::new().finish();
    set_base_offset(&mut batch, offsets.start);
    put(&mut batch, at::LAST_OFFSET_DELTA, last_delta.to_be_bytes());
    seal(&mut batch);
    batch
}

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

fn put<const N: usize>(batch: &mut [u8], at: usize, value: [u8; N]) {
    batch[at..at + N].copy_from_slice(&value);
}

/// Writes the length and the checksum of exactly one batch.
fn seal(batch: &mut [u8]) {
    let length = i32::try_from(batch.len() - at::LEADER_EPOCH).expect("a batch is under 2 GiB");
    put(batch, at::LENGTH, length.to_be_bytes());
    let crc = crc_fast::crc32_iscsi(&batch[at::ATTRIBUTES..]);
    put(batch, at::CRC, crc.to_be_bytes());
}
