//! The checks that a client's batch passes before it is stored.

use super::{Batch, BatchError, RESERVED_HEADER_PREFIX};

/// What a client's batch may hold.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    /// For one record's key, value and headers together.
    pub record_bytes_max: usize,
    /// For a compressed body once expanded.
    pub decompressed_bytes_max: usize,
}

/// What validation found in the records.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Validated {
    /// The latest record time, which the header may misstate.
    pub max_timestamp: i64,
    /// Whether some record lacks a key, which a compacted topic refuses.
    pub has_keyless_record: bool,
}

impl Batch<'_> {
    /// Checks everything about a batch from a client.
    pub fn validate(&self, limits: &Limits) -> Result<Validated, BatchError> {
        self.validate_header()?;
        let records = self.records(limits.decompressed_bytes_max)?;
        self.validate_records(records.plain(), limits.record_bytes_max)
    }

    /// The first half of [`Batch::validate`], for a caller that decompresses
    /// the body in slices: the checksum and the header's own rules.
    pub fn validate_header(&self) -> Result<(), BatchError> {
        self.verify_checksum()?;
        match self.count() {
            _ if self.is_control() => Err(BatchError::Control),
            0 => Err(BatchError::Empty),
            declared if declared - 1 != self.last_offset_delta() => {
                Err(BatchError::Count { declared })
            }
            _ => Ok(()),
        }
    }

    /// The second half of [`Batch::validate`], on the decompressed body.
    pub fn validate_records(
        &self,
        plain: &[u8],
        record_bytes_max: usize,
    ) -> Result<Validated, BatchError> {
        let mut found = Validated {
            max_timestamp: i64::MIN,
            has_keyless_record: false,
        };
        for (record, index) in self.records_in(plain).zip(0..) {
            let record = record?;
            if record.offset_delta != index {
                return Err(BatchError::OffsetDelta { index });
            }
            let bytes = record.size();
            if bytes > record_bytes_max {
                return Err(BatchError::RecordTooLarge {
                    index,
                    bytes,
                    bytes_max: record_bytes_max,
                });
            }
            for (name, _) in record.headers {
                if name.starts_with(RESERVED_HEADER_PREFIX.as_bytes()) {
                    return Err(BatchError::ReservedHeader { index });
                }
                str::from_utf8(name).map_err(|_| BatchError::HeaderName { index })?;
            }
            found.max_timestamp = found.max_timestamp.max(record.timestamp);
            found.has_keyless_record |= record.key.is_none();
        }
        Ok(found)
    }
}
