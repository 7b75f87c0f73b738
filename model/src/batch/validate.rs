//! The checks that a client's batch passes before it is stored.

use super::error::{BatchError, Rule, Violation};
use super::layout::checksum;
use super::record::{Headers, Record};
use super::view::Batch;
use crate::compression::Codec;
use crate::steps::{STEP_BYTES, Steps, at_once};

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
    /// `bytes` is the record's size if its batch is compressed, and otherwise 0.
    fn broken_by(&self, record: &Record<'_>, bytes: usize) -> Option<Rule> {
        match record.timestamp {
            _ if self.needs_key && record.key.is_none() => Some(Rule::Key),
            _ if self.expanded_bytes_max.is_some_and(|most| bytes > most) => {
                Some(Rule::Expanded(bytes))
            }
            NO_TIMESTAMP => None,
            time if time < self.earliest_ms.unwrap_or(i64::MIN) => Some(Rule::TooEarly(time)),
            time if time > self.latest_ms.unwrap_or(i64::MAX) => Some(Rule::TooLate(time)),
            _ => None,
        }
    }
}

impl Batch<'_> {
    /// Checks everything about a batch from a client.
    pub fn validate(&self, limits: &Limits) -> Result<Validated, BatchError> {
        at_once(async |steps| {
            self.validate_header(steps).await?;
            let records = self.records(limits.decompressed_bytes_max)?;
            self.validate_records(
                records.plain(),
                limits.record_bytes_max,
                &RecordRules::default(),
                steps,
            )
            .await
        })
    }

    /// The first half of [`Batch::validate`], for a caller that decompresses
    /// the body in slices: the checksum and the header's own rules.
    pub async fn validate_header(&self, steps: &mut Steps) -> Result<(), BatchError> {
        self.compare_checksum(checksum(self.bytes, steps).await)?;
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

    /// The second half of [`Batch::validate`], on the decompressed body, with a topic's `rules`.
    pub async fn validate_records(
        &self,
        plain: &[u8],
        record_bytes_max: usize,
        rules: &RecordRules,
        steps: &mut Steps,
    ) -> Result<Validated, BatchError> {
        let mut found = Validated {
            max_timestamp: i64::MIN,
            has_keyless_record: false,
        };
        let (has_rules, mut violations) = (*rules != RecordRules::default(), Vec::new());
        for (record, index) in self.records_in(plain).zip(0..) {
            let record = record?;
            if record.offset_delta != index {
                return Err(BatchError::OffsetDelta { index });
            }
            let mut bytes = length(record.key) + length(record.value);
            if record.headers.len() > 0 {
                bytes += check_headers(record.headers.clone(), index, steps).await?;
            }
            if bytes > record_bytes_max {
                return Err(BatchError::RecordTooLarge {
                    index,
                    bytes,
                    bytes_max: record_bytes_max,
                });
            }
            found.max_timestamp = found.max_timestamp.max(record.timestamp);
            found.has_keyless_record |= record.key.is_none();
            if has_rules && violations.len() < VIOLATIONS_MAX {
                let expanded_bytes = if self.codec() == Codec::None {
                    0
                } else {
                    bytes
                };
                let rule = rules.broken_by(&record, expanded_bytes);
                violations.extend(rule.map(|rule| Violation { index, rule }));
            }
            if steps.add(0) {
                steps.end_step().await;
            }
        }
        match violations.is_empty() {
            true => Ok(found),
            false => Err(BatchError::Violations(violations)),
        }
    }
}

fn length(bytes: Option<&[u8]>) -> usize {
    bytes.map_or(0, <[u8]>::len)
}

/// Checks the headers of record `index`, and returns the size of their names and values.
async fn check_headers(
    mut headers: Headers<'_>,
    index: u32,
    steps: &mut Steps,
) -> Result<usize, BatchError> {
    let mut bytes = 0;
    for _ in 0..headers.len() {
        let Some((mut name, value)) = headers.next() else {
            return Err(BatchError::Record { index });
        };
        bytes += name.len() + length(value);
        loop {
            let part = &name[..name.len().min(STEP_BYTES)];
            let valid = match str::from_utf8(part) {
                Ok(_) => part.len(),
                // The step ends inside a character.
                Err(error) if part.len() < name.len() && error.error_len().is_none() => {
                    error.valid_up_to()
                }
                Err(_) => return Err(BatchError::HeaderName { index }),
            };
            name = &name[valid..];
            if steps.add(valid) {
                steps.end_step().await;
            }
            if name.is_empty() {
                break;
            }
        }
    }
    match headers.is_used_up() {
        true => Ok(bytes),
        false => Err(BatchError::Record { index }),
    }
}
