//! New batches from stored ones: for compaction, compression at rest, and
//! retries that overlap what is already stored.

use super::builder::begin_record;
use super::error::BatchError;
use super::layout::{CODEC_MASK, HEADER_BYTES, SPARE_BYTES, at, put, seal};
use super::record::Record;
use super::view::Batch;
use crate::compression::{self, Codec};

/// What is left of a batch after [`Batch::retain`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Retained {
    /// Every record: keep the batch as it is.
    All,
    /// Some records, in this new batch.
    Some(Vec<u8>),
    /// No record.
    Nothing,
}

impl Batch<'_> {
    /// Removes the records that `keep` rejects. Offsets, the header's offset
    /// range and timestamps, the producer fields and the codec do not change.
    pub fn retain(
        &self,
        decompressed_bytes_max: usize,
        mut keep: impl FnMut(&Record<'_>) -> bool,
    ) -> Result<Retained, BatchError> {
        let (mut plain, mut count) = (Vec::new(), 0u32);
        for record in self.records(decompressed_bytes_max)?.iter() {
            let record = record?;
            if keep(&record) {
                copy_record(&mut plain, &record, record.offset_delta);
                count += 1;
            }
        }
        Ok(match count {
            0 => Retained::Nothing,
            _ if count == self.count() => Retained::All,
            _ => Retained::Some(self.rebuild(self.codec(), &plain, |header| {
                put(header, at::COUNT, count.to_be_bytes());
            })),
        })
    }

    /// The same batch under another codec; [`Codec::None`] expands it.
    pub fn recompress(
        &self,
        codec: Codec,
        decompressed_bytes_max: usize,
    ) -> Result<Vec<u8>, BatchError> {
        let records = self.records(decompressed_bytes_max)?;
        Ok(self.rebuild(codec, records.plain(), |_| {}))
    }

    /// The same batch uncompressed, for a caller that expanded its body in slices.
    pub fn with_plain_body(&self, plain: &[u8]) -> Vec<u8> {
        self.rebuild(Codec::None, plain, |_| {})
    }

    /// The same batch with this body, for a caller that compressed its records in slices.
    pub fn with_body(&self, codec: Codec, body: &[u8]) -> Vec<u8> {
        let attributes = self.attributes() & !CODEC_MASK | u16::from(codec.id());
        self.rebuild(Codec::None, body, |header| {
            put(header, at::ATTRIBUTES, attributes.to_be_bytes());
        })
    }

    /// A validated batch without its first `dropped` records, as if the
    /// producer had sent only the rest: deltas restart at 0, and Kafka's base
    /// sequence moves on. Dropping them all is [`BatchError::Empty`].
    pub fn drop_first(
        &self,
        dropped: u32,
        decompressed_bytes_max: usize,
    ) -> Result<Vec<u8>, BatchError> {
        let (mut plain, mut count, mut max_timestamp) = (Vec::new(), 0u32, i64::MIN);
        for (record, index) in self.records(decompressed_bytes_max)?.iter().zip(0..) {
            let record = record?;
            if index >= dropped {
                copy_record(&mut plain, &record, count);
                max_timestamp = max_timestamp.max(record.timestamp);
                count += 1;
            }
        }
        let last_delta = count.checked_sub(1).ok_or(BatchError::Empty)?;
        let sequence = match self.base_sequence() {
            none @ ..0 => none,
            first => first.wrapping_add_unsigned(dropped) & i32::MAX,
        };
        Ok(self.rebuild(self.codec(), &plain, |header| {
            put(header, at::COUNT, count.to_be_bytes());
            put(header, at::LAST_OFFSET_DELTA, last_delta.to_be_bytes());
            put(header, at::MAX_TIMESTAMP, max_timestamp.to_be_bytes());
            put(header, at::BASE_SEQUENCE, sequence.to_be_bytes());
        }))
    }

    fn rebuild(&self, codec: Codec, plain: &[u8], amend: impl FnOnce(&mut [u8])) -> Vec<u8> {
        let mut out = Vec::with_capacity(HEADER_BYTES + plain.len() + SPARE_BYTES);
        out.extend_from_slice(&self.bytes()[..HEADER_BYTES]);
        let attributes = self.attributes() & !CODEC_MASK | u16::from(codec.id());
        put(&mut out, at::ATTRIBUTES, attributes.to_be_bytes());
        amend(&mut out);
        compression::compress(codec, plain, &mut out);
        seal(&mut out);
        out.shrink_to(out.len() + SPARE_BYTES);
        out.reserve_exact(SPARE_BYTES);
        out
    }
}

fn copy_record(out: &mut Vec<u8>, record: &Record<'_>, offset_delta: u32) {
    let content = record.content;
    begin_record(out, record.timestamp_delta, offset_delta, content.len());
    out.extend_from_slice(content);
}
