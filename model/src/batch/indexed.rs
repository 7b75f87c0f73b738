//! A batch that is read a few records at a time, without passing over those before them again.

use std::ops::Range;

use bytes::Bytes;

use super::error::BatchError;
use super::layout::{CODEC_MASK, HEADER_BYTES, TRANSACTIONAL, at, put, seal_in_steps};
use super::record::Record;
use super::view::Batch;
use crate::compression::Codec;
use crate::steps::{Steps, at_once};

/// The records of one batch, uncompressed, and where each of them lies.
#[derive(Debug)]
pub struct IndexedBatch {
    header: [u8; HEADER_BYTES],
    plain: Bytes,
    /// Each record's offset delta, and its end in `plain`.
    ends: Vec<(u32, u32)>,
}

impl IndexedBatch {
    /// `plain` is the body of `batch`, decompressed. It is under 4 GiB.
    pub fn new(batch: &Batch<'_>, plain: Bytes) -> Result<Self, BatchError> {
        at_once(async |steps| Self::in_steps(batch, plain, steps).await)
    }

    /// As [`IndexedBatch::new`].
    pub async fn in_steps(
        batch: &Batch<'_>,
        plain: Bytes,
        steps: &mut Steps,
    ) -> Result<Self, BatchError> {
        let mut ends = Vec::with_capacity((batch.count() as usize).min(plain.len()));
        for record in batch.records_in(&plain) {
            let record = record?;
            let end = record.content.as_ptr_range().end.addr() - plain.as_ptr().addr();
            ends.push((record.offset_delta, end as u32));
            steps.count(0).await;
        }
        let mut header: [u8; HEADER_BYTES] = batch.field(0);
        let attributes = batch.attributes() & !(CODEC_MASK | TRANSACTIONAL);
        put(&mut header, at::ATTRIBUTES, attributes.to_be_bytes());
        Ok(Self {
            header,
            plain,
            ends,
        })
    }

    /// The memory that it keeps.
    pub fn bytes(&self) -> usize {
        size_of::<Self>() + self.plain.len() + size_of_val(&self.ends[..])
    }

    /// The records at `offset` and after.
    pub fn records_from(&self, offset: u64) -> impl Iterator<Item = Record<'_>> {
        let (skipped, start) = self.locate(offset);
        let records = self.header().records_in(&self.plain[start..]);
        records.take(self.ends.len() - skipped).flatten()
    }

    /// Appends an uncompressed batch of the records within `offsets`, unless there are none.
    pub fn write_part(&self, offsets: Range<u64>, out: &mut Vec<u8>) {
        at_once(async |steps| self.write_part_in_steps(offsets, out, steps).await);
    }

    /// As [`IndexedBatch::write_part`].
    pub async fn write_part_in_steps(
        &self,
        offsets: Range<u64>,
        out: &mut Vec<u8>,
        steps: &mut Steps,
    ) {
        let ((skipped, start), (through, end)) =
            (self.locate(offsets.start), self.locate(offsets.end));
        if skipped < through {
            let batch_at = out.len();
            steps.reserve(out, HEADER_BYTES + end - start).await;
            out.extend_from_slice(&self.header);
            steps.extend(out, &self.plain[start..end]).await;
            let batch = &mut out[batch_at..];
            put(batch, at::COUNT, ((through - skipped) as u32).to_be_bytes());
            seal_in_steps(batch, steps).await;
        }
    }

    fn header(&self) -> Batch<'_> {
        Batch {
            bytes: &self.header,
            codec: Codec::None,
        }
    }

    /// How many records, and how many bytes, lie before `offset`.
    fn locate(&self, offset: u64) -> (usize, usize) {
        let delta = offset.saturating_sub(self.header().base_offset());
        let before = self.ends.partition_point(|end| u64::from(end.0) < delta);
        let last = self.ends[..before].last();
        (before, last.map_or(0, |end| end.1 as usize))
    }
}
