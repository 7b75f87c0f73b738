//! New batches from stored ones: for compaction, compression at rest, and
//! retries that overlap what is already stored.

use super::builder::begin_record;
use super::error::BatchError;
use super::layout::{CODEC_MASK, HEADER_BYTES, SPARE_BYTES, at, put, seal_in_steps};
use super::record::Record;
use super::view::Batch;
use crate::compression::{self, Codec, Compressor, Levels};
use crate::steps::{STEP_BYTES, Steps, at_once};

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

/// The most that [`compression::compress`] is given, which cannot pause.
fn at_once_bytes_max(codec: Codec) -> usize {
    match codec {
        Codec::None => 0,
        Codec::Gzip => STEP_BYTES / 2,
        _ => 2 * STEP_BYTES,
    }
}

impl Batch<'_> {
    /// [`Batch::retain_in`] at once.
    pub fn retain(
        &self,
        decompressed_bytes_max: usize,
        mut keep: impl FnMut(&Record<'_>) -> bool,
    ) -> Result<Retained, BatchError> {
        let records = self.records(decompressed_bytes_max)?;
        at_once(async |steps| {
            let keep = async |record: &Record<'_>, _: &mut Steps| keep(record);
            self.retain_in(records.plain(), self.codec(), keep, steps)
                .await
        })
    }

    /// Removes the records of `plain`, the expanded body, that `keep` rejects, and gives the rest
    /// `codec`. Offsets, the header's offset range and timestamps, and the producer fields stay.
    pub async fn retain_in(
        &self,
        plain: &[u8],
        codec: Codec,
        mut keep: impl AsyncFnMut(&Record<'_>, &mut Steps) -> bool,
        steps: &mut Steps,
    ) -> Result<Retained, BatchError> {
        let (mut out, mut count) = (self.copy_header(), 0u32);
        // The records that stay and are not copied yet.
        let mut run = 0..0;
        let mut records = self.records_in(plain);
        while let Some(record) = records.next() {
            let end = plain.len() - records.rest.len();
            if keep(&record?, steps).await {
                (run.end, count) = (end, count + 1);
            } else {
                if !run.is_empty() {
                    out.reserve_exact(plain.len() - run.start + SPARE_BYTES);
                    steps.extend(&mut out, &plain[run]).await;
                }
                run = end..end;
            }
            steps.count(0).await;
        }
        if count == 0 {
            return Ok(Retained::Nothing);
        } else if count == self.count() {
            return Ok(Retained::All);
        }
        steps.extend(&mut out, &plain[run]).await;
        put(&mut out, at::COUNT, count.to_be_bytes());
        Ok(Retained::Some(finish(out, codec, steps).await))
    }

    /// The same batch under another codec, at once; [`Codec::None`] expands it.
    pub fn recompress(
        &self,
        codec: Codec,
        decompressed_bytes_max: usize,
    ) -> Result<Vec<u8>, BatchError> {
        let records = self.records(decompressed_bytes_max)?;
        Ok(at_once(async |steps| {
            self.recode(records.plain(), codec, Levels::FAST, steps)
                .await
        }))
    }

    /// The same batch uncompressed, at once, for a caller that has expanded its body.
    pub fn with_plain_body(&self, plain: &[u8]) -> Vec<u8> {
        at_once(async |steps| self.recode(plain, Codec::None, Levels::FAST, steps).await)
    }

    /// The same batch with `plain`, its expanded body, in `codec`.
    pub async fn recode(
        &self,
        plain: &[u8],
        codec: Codec,
        levels: Levels,
        steps: &mut Steps,
    ) -> Vec<u8> {
        encode(self.copy_header(), plain, codec, levels, steps).await
    }

    /// [`Batch::drop_first_in`] at once.
    pub fn drop_first(
        &self,
        dropped: u32,
        decompressed_bytes_max: usize,
    ) -> Result<Vec<u8>, BatchError> {
        let records = self.records(decompressed_bytes_max)?;
        at_once(async |steps| self.drop_first_in(records.plain(), dropped, steps).await)
    }

    /// A validated batch, whose expanded body is `plain`, without its first `dropped` records, as if
    /// the producer had sent only the rest: deltas restart at 0, and Kafka's base sequence moves on.
    /// Dropping them all is [`BatchError::Empty`].
    pub async fn drop_first_in(
        &self,
        plain: &[u8],
        dropped: u32,
        steps: &mut Steps,
    ) -> Result<Vec<u8>, BatchError> {
        let (mut out, mut count, mut max_timestamp) = (self.copy_header(), 0u32, i64::MIN);
        out.reserve_exact(plain.len() + SPARE_BYTES);
        for (record, index) in self.records_in(plain).zip(0..) {
            let record = record?;
            if index >= dropped {
                begin_record(
                    &mut out,
                    record.timestamp_delta,
                    count,
                    record.content.len(),
                );
                steps.extend(&mut out, record.content).await;
                max_timestamp = max_timestamp.max(record.timestamp);
                count += 1;
            }
            steps.count(0).await;
        }
        let last_delta = count.checked_sub(1).ok_or(BatchError::Empty)?;
        let sequence = match self.base_sequence() {
            none @ ..0 => none,
            first => first.wrapping_add_unsigned(dropped) & i32::MAX,
        };
        put(&mut out, at::COUNT, count.to_be_bytes());
        put(&mut out, at::LAST_OFFSET_DELTA, last_delta.to_be_bytes());
        put(&mut out, at::MAX_TIMESTAMP, max_timestamp.to_be_bytes());
        put(&mut out, at::BASE_SEQUENCE, sequence.to_be_bytes());
        Ok(finish(out, self.codec(), steps).await)
    }

    fn copy_header(&self) -> Vec<u8> {
        self.bytes()[..HEADER_BYTES].to_vec()
    }
}

/// Completes `batch`, a header and plain records, in `codec`.
async fn finish(batch: Vec<u8>, codec: Codec, steps: &mut Steps) -> Vec<u8> {
    let (header, plain) = batch.split_at(HEADER_BYTES);
    match codec {
        Codec::None => seal_as(batch, codec, steps).await,
        _ => encode(header.to_vec(), plain, codec, Levels::FAST, steps).await,
    }
}

async fn encode(
    mut header: Vec<u8>,
    plain: &[u8],
    codec: Codec,
    levels: Levels,
    steps: &mut Steps,
) -> Vec<u8> {
    if codec == Codec::None {
        header.reserve_exact(plain.len() + SPARE_BYTES);
        steps.extend(&mut header, plain).await;
    } else if levels == Levels::FAST && plain.len() <= at_once_bytes_max(codec) {
        compression::compress(codec, plain, &mut header);
        steps.end_step().await;
    } else {
        let mut compressor = Box::new(Compressor::after(header, codec, levels, plain));
        loop {
            steps.end_step().await;
            if compressor.step() {
                break;
            }
        }
        header = compressor.finish();
    }
    seal_as(header, codec, steps).await
}

/// Completes `batch`, whose body is in `codec`.
async fn seal_as(mut batch: Vec<u8>, codec: Codec, steps: &mut Steps) -> Vec<u8> {
    // The codec's bits are in the attributes' low byte.
    batch[at::ATTRIBUTES + 1] = batch[at::ATTRIBUTES + 1] & !(CODEC_MASK as u8) | codec.id();
    seal_in_steps(&mut batch, steps).await;
    let capacity = batch.len() + SPARE_BYTES;
    if !(capacity..=capacity + capacity / 8).contains(&batch.capacity()) {
        steps.reallocate(&mut batch, capacity).await;
    }
    batch
}
