//! The checks that a client's batch passes before it is stored.

use super::error::{BatchError, Rule, Violation};
use super::record::Record;
use super::view::Batch;
use crate::compression::Codec;

/// The records that one refusal names.
const VIOLATIONS_MAX: usize = 4096;
/// Kafka's mark of a record that has no time.
const NO_TIMESTAMP: i64 = -1;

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

/// What a topic asks of each record. The default is nothing.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct RecordRules {
    /// Whether it must have a key.
    pub needs_key: bool,
    /// The earliest time that it may have.
    pub earliest_ms: Option<i64>,
    /// The latest time that it may have.
    pub latest_ms: Option<i64>,
    /// For a record of a compressed batch.
    pub expanded_bytes_max: Option<usize>,
}

impl RecordRules {
    fn broken_by(&self, record: &Record<'_>) -> Option<Rule> {
        match record.timestamp {
            _ if self.needs_key && record.key.is_none() => Some(Rule::Key),
            _ if (self.expanded_bytes_max).is_some_and(|most| record.size() > most) => {
                Some(Rule::Expanded(record.size()))
            }
            NO_TIMESTAMP => None,
            time if time < self.earliest_ms.unwrap_or(i64::MIN) => Some(Rule::TooEarly(time)),
            time if time > self.latest_ms.unwrap_or(i64::MAX) => Some(Rule::TooLate(time)),
            _ => None,
        }
    }
}

impl Batch<'_> {
    /// Checks the validated records `plain` against a topic's rules. It reads them again only if
    /// `found` does not settle it.
    pub fn check_rules(
        &self,
        plain: &[u8],
        found: &Validated,
        rules: &RecordRules,
    ) -> Result<(), BatchError> {
        let is_doubtful = |most: &usize| self.codec() != Codec::None && plain.len() > *most;
        let rules = RecordRules {
            needs_key: rules.needs_key && found.has_keyless_record,
            earliest_ms: rules.earliest_ms,
            latest_ms: (rules.latest_ms).filter(|latest| found.max_timestamp > *latest),
            expanded_bytes_max: rules.expanded_bytes_max.filter(is_doubtful),
        };
        if rules == RecordRules::default() {
            return Ok(());
        }
        let violation = |(record, index)| {
            let rule = rules.broken_by(&record)?;
            Some(Violation { index, rule })
        };
        let records = self.records_in(plain).map_while(Result::ok).zip(0..);
        let violations = Vec::from_iter(records.filter_map(violation).take(VIOLATIONS_MAX));
        match violations.is_empty() {
            true => Ok(()),
            false => Err(BatchError::Violations(violations)),
        }
    }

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
            _ if self.has_log_append_time() => Err(BatchError::LogAppendTime),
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
                str::from_utf8(name).map_err(|_| BatchError::HeaderName { index })?;
            }
            found.max_timestamp = found.max_timestamp.max(record.timestamp);
            found.has_keyless_record |= record.key.is_none();
        }
        Ok(found)
    }
}
