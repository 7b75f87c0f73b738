//! Why a batch is refused.

use crate::compression::DecompressError;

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
    #[error("{}", .0.first().map(Violation::to_string).unwrap_or_default())]
    Violations(Vec<Violation>),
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

/// A record that its topic does not take.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("record {index} {rule}")]
pub struct Violation {
    /// Its place in its batch.
    pub index: u32,
    /// The first of the rules that it breaks.
    pub rule: Rule,
}

/// Which of the [`RecordRules`] a record breaks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Rule {
    #[error("has no key, and a compacted topic takes only records with keys")]
    Key,
    #[error("has the timestamp {0}, which message.timestamp.before.max.ms does not allow")]
    TooEarly(i64),
    #[error("has the timestamp {0}, which message.timestamp.after.max.ms does not allow")]
    TooLate(i64),
    #[error("expands to {0} bytes, which max.decompressed.message.bytes does not allow")]
    Expanded(usize),
}
