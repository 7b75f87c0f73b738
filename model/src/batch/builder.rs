//! Writing a batch record by record, with one copy of each.

use super::layout::{
    CONTROL, HEADER_BYTES, MAGIC, SPARE_BYTES, TRANSACTIONAL, at, put, seal, seal_in_steps,
};
use super::record::{Header, Record};
use super::varint;
use crate::compression::{self, Codec};
use crate::steps::{STEP_BYTES, Steps};

/// The most that precedes a record's key: its length, attributes and deltas.
const RECORD_HEAD_BYTES_MAX: usize = 21;

/// A batch in the making. Its base offset is 0 and it names no producer
/// until told otherwise. The caller keeps it under 2 GiB.
#[derive(Clone, Debug)]
pub struct BatchBuilder {
    out: Vec<u8>,
    count: u32,
    attributes: u16,
    base_timestamp: i64,
    max_timestamp: i64,
}

impl Default for BatchBuilder {
    fn default() -> Self {
        Self::new()
    }
}

impl BatchBuilder {
    /// An empty batch with no room reserved for records.
    pub fn new() -> Self {
        Self::with_capacity(0)
    }

    /// An empty batch with room for `record_bytes` of encoded records.
    pub fn with_capacity(record_bytes: usize) -> Self {
        let mut out: Vec<u8> = Vec::with_capacity(HEADER_BYTES + record_bytes + SPARE_BYTES);
        out.resize(HEADER_BYTES, 0);
        out[at::MAGIC] = MAGIC;
        put(&mut out, at::LEADER_EPOCH, (-1i32).to_be_bytes());
        out[at::PRODUCER_ID..at::COUNT].fill(0xff);
        Self {
            out,
            count: 0,
            attributes: 0,
            base_timestamp: -1,
            max_timestamp: -1,
        }
    }

    /// As [`BatchBuilder::with_capacity`], with that memory written to once, which is most of the
    /// cost of adding a large record.
    pub async fn warmed(record_bytes: usize, steps: &mut Steps) -> Self {
        let mut this = Self::with_capacity(record_bytes);
        while this.out.len() < record_bytes {
            this.out
                .resize(record_bytes.min(this.out.len() + STEP_BYTES), 0);
            steps.end_step().await;
        }
        this.out.truncate(HEADER_BYTES);
        this
    }

    /// Sets Kafka's producer fields.
    pub fn set_producer(&mut self, id: i64, epoch: i16, base_sequence: i32) {
        let batch = &mut self.out[..];
        put(batch, at::PRODUCER_ID, id.to_be_bytes());
        put(batch, at::PRODUCER_EPOCH, epoch.to_be_bytes());
        put(batch, at::BASE_SEQUENCE, base_sequence.to_be_bytes());
    }

    /// Marks the records as part of a transaction.
    pub fn set_transactional(&mut self) {
        self.attributes |= TRANSACTIONAL;
    }

    /// Marks the batch as a transaction marker.
    pub fn set_control(&mut self) {
        self.attributes |= TRANSACTIONAL | CONTROL;
    }

    /// Adds a record. A `None` value is a tombstone.
    #[inline]
    pub fn push(
        &mut self,
        timestamp_ms: i64,
        key: Option<&[u8]>,
        value: Option<&[u8]>,
        headers: &[Header<'_>],
    ) {
        self.push_with(timestamp_ms, key, value, headers.iter().copied());
    }

    /// Like [`BatchBuilder::push`], with headers from an iterator.
    #[inline]
    pub fn push_with<'h>(
        &mut self,
        timestamp_ms: i64,
        key: Option<&[u8]>,
        value: Option<&[u8]>,
        headers: impl Iterator<Item = Header<'h>> + Clone,
    ) {
        let (mut header_count, mut content_bytes) = (0, 0);
        for (name, value) in headers.clone() {
            header_count += 1;
            content_bytes += varint::bytes_size(Some(name)) + varint::bytes_size(value);
        }
        content_bytes +=
            varint::bytes_size(key) + varint::bytes_size(value) + varint::size(header_count);

        self.begin(timestamp_ms, content_bytes);
        let out = &mut self.out;
        varint::put_bytes(out, key);
        varint::put_bytes(out, value);
        varint::put(out, header_count);
        for (name, value) in headers {
            varint::put_bytes(out, Some(name));
            varint::put_bytes(out, value);
        }
    }

    /// Adds a record of another batch, with `added` in place of its headers of those names.
    pub async fn push_amended(
        &mut self,
        record: &Record<'_>,
        added: &[Header<'_>],
        steps: &mut Steps,
    ) {
        let is_kept = |(name, _): &Header<'_>| added.iter().all(|(new, _)| new != name);
        let size =
            |(name, value): Header<'_>| varint::bytes_size(Some(name)) + varint::bytes_size(value);
        let (mut count, mut content_bytes) = (
            added.len() as i64,
            added.iter().copied().map(size).sum::<usize>(),
        );
        for header in record.headers.clone() {
            if is_kept(&header) {
                (count, content_bytes) = (count + 1, content_bytes + size(header));
            }
            steps.count(0).await;
        }
        content_bytes +=
            varint::bytes_size(record.key) + varint::bytes_size(record.value) + varint::size(count);
        steps
            .reserve(
                &mut self.out,
                content_bytes + RECORD_HEAD_BYTES_MAX + SPARE_BYTES,
            )
            .await;
        self.begin(record.timestamp, content_bytes);
        self.put_in_steps([record.key, record.value], steps).await;
        varint::put(&mut self.out, count);
        for header in record.headers.clone() {
            if is_kept(&header) {
                self.put_in_steps([Some(header.0), header.1], steps).await;
            }
            steps.count(0).await;
        }
        for &(name, value) in added {
            self.put_in_steps([Some(name), value], steps).await;
        }
    }

    async fn put_in_steps(&mut self, strings: [Option<&[u8]>; 2], steps: &mut Steps) {
        for string in strings {
            varint::put(&mut self.out, string.map_or(-1, |bytes| bytes.len() as i64));
            steps
                .extend(&mut self.out, string.unwrap_or_default())
                .await;
        }
    }

    /// Adds a record of another batch as it is, without walking its headers.
    pub async fn push_record(&mut self, record: &Record<'_>, steps: &mut Steps) {
        steps
            .reserve(
                &mut self.out,
                record.content.len() + RECORD_HEAD_BYTES_MAX + SPARE_BYTES,
            )
            .await;
        self.begin(record.timestamp, record.content.len());
        steps.extend(&mut self.out, record.content).await;
    }

    #[inline]
    fn begin(&mut self, timestamp_ms: i64, content_bytes: usize) {
        if self.count == 0 {
            (self.base_timestamp, self.max_timestamp) = (timestamp_ms, timestamp_ms);
        }
        self.max_timestamp = self.max_timestamp.max(timestamp_ms);
        let timestamp_delta = timestamp_ms.wrapping_sub(self.base_timestamp);
        begin_record(&mut self.out, timestamp_delta, self.count, content_bytes);
        self.count += 1;
    }

    /// The records added so far.
    #[inline]
    pub fn count(&self) -> u32 {
        self.count
    }

    /// The batch's size so far, header included.
    #[inline]
    pub fn size(&self) -> usize {
        self.out.len()
    }

    /// The latest record time so far, or -1 with no records.
    pub fn max_timestamp(&self) -> i64 {
        self.max_timestamp
    }

    /// Completes the batch and hands back the buffer.
    pub fn finish(self) -> Vec<u8> {
        self.finish_compressed(Codec::None)
    }

    /// As [`BatchBuilder::finish`], for a batch that may be large.
    pub async fn finish_in_steps(self, steps: &mut Steps) -> Vec<u8> {
        let mut batch = self.unsealed(Codec::None);
        seal_in_steps(&mut batch, steps).await;
        batch
    }

    /// Completes the batch with its records compressed.
    pub fn finish_compressed(self, codec: Codec) -> Vec<u8> {
        let mut batch = self.unsealed(codec);
        seal(&mut batch);
        batch
    }

    fn unsealed(mut self, codec: Codec) -> Vec<u8> {
        if codec != Codec::None {
            let plain = self.out.split_off(HEADER_BYTES);
            compression::compress(codec, &plain, &mut self.out);
        }
        let batch = &mut self.out[..];
        let attributes = self.attributes | u16::from(codec.id());
        let last_offset_delta = self.count.saturating_sub(1);
        put(batch, at::ATTRIBUTES, attributes.to_be_bytes());
        put(
            batch,
            at::LAST_OFFSET_DELTA,
            last_offset_delta.to_be_bytes(),
        );
        put(batch, at::BASE_TIMESTAMP, self.base_timestamp.to_be_bytes());
        put(batch, at::MAX_TIMESTAMP, self.max_timestamp.to_be_bytes());
        put(batch, at::COUNT, self.count.to_be_bytes());
        self.out.reserve_exact(SPARE_BYTES);
        self.out
    }
}

/// Writes what precedes a record's key, value and headers.
#[inline]
pub(super) fn begin_record(
    out: &mut Vec<u8>,
    timestamp_delta: i64,
    offset_delta: u32,
    content_bytes: usize,
) {
    let offset_delta = i64::from(offset_delta);
    let length = 1 + varint::size(timestamp_delta) + varint::size(offset_delta) + content_bytes;
    // With the spare bytes counted in, `finish` never has to move the batch.
    out.reserve(varint::size(length as i64) + length + SPARE_BYTES);
    if offset_delta > 0 {
        prefetch(out, length);
    }
    varint::put(out, length as i64);
    out.push(0);
    varint::put(out, timestamp_delta);
    varint::put(out, offset_delta);
}

/// Asks for the memory that a later record of about `bytes` will go to. Without this the CPU waits
/// out a cache miss for each record. It finds the way through a large one by itself.
#[inline]
fn prefetch(out: &[u8], bytes: usize) {
    const AHEAD_BYTES: usize = 4096;
    const LINE_BYTES: usize = 64;
    for at in (0..bytes.min(AHEAD_BYTES)).step_by(LINE_BYTES) {
        let _line = out.as_ptr_range().end.wrapping_add(AHEAD_BYTES + at);
        #[cfg(target_arch = "x86_64")]
        #[allow(unused_unsafe)]
        // SAFETY: a prefetch is only a hint: it reads nothing and cannot fault, at any address.
        unsafe {
            use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
            _mm_prefetch::<_MM_HINT_T0>(_line.cast());
        }
    }
}
