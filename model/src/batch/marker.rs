//! The batches of transactions, the markers that end them, and the marker that stands for a gap.

use std::ops::Range;

use super::builder::BatchBuilder;
use super::layout::{CONTROL, TRANSACTIONAL, at, put, seal, set_base_offset};
use super::varint;
use super::view::Batch;

/// The key of a marker's one record is a version, 0, and then the decision.
const ABORT_KEY: [u8; 4] = [0, 0, 0, 0];
const COMMIT_KEY: [u8; 4] = [0, 0, 0, 1];
/// A version and the coordinator's epoch, which no client acts on.
const VALUE: [u8; 6] = [0; 6];

/// The control batch that ends a producer's transaction in one partition.
pub fn marker(producer: i64, epoch: i16, commits: bool, now_ms: i64) -> Vec<u8> {
    let mut builder = BatchBuilder::with_capacity(32);
    builder.set_producer(producer, epoch, -1);
    builder.set_control();
    let key = if commits { COMMIT_KEY } else { ABORT_KEY };
    builder.push(now_ms, Some(&key), Some(&VALUE), &[]);
    builder.finish()
}

/// Where the one record of a [`gap`] lies.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum GapRecord {
    /// At the last offset, for a reader that moves by records and hides markers.
    Last,
    /// Just before the first, for a reader that moves by batches and would show a marker.
    Before,
}

/// A marker of no producer that covers `offsets`, or as many of them as one batch can.
pub fn gap(offsets: Range<u64>, record: GapRecord) -> Vec<u8> {
    let mut batch = empty(offsets);
    let offset_delta = match record {
        GapRecord::Last => Batch::parse(&batch).map_or(0, |it| it.last_offset_delta().into()),
        GapRecord::Before => -1,
    };
    // Its attributes and the delta of its time.
    let mut fields = vec![0, 0];
    varint::put(&mut fields, offset_delta);
    varint::put_bytes(&mut fields, Some(&COMMIT_KEY));
    varint::put_bytes(&mut fields, Some(&VALUE));
    varint::put(&mut fields, 0);
    varint::put_bytes(&mut batch, Some(&fields));
    put(&mut batch, at::ATTRIBUTES, CONTROL.to_be_bytes());
    put(&mut batch, at::COUNT, 1u32.to_be_bytes());
    seal(&mut batch);
    batch
}

/// Makes exactly one batch part of a producer's transaction, and renews the checksum if need be.
pub fn set_transactional(batch: &mut [u8], producer: i64, epoch: i16) {
    let is_done = |it: Batch<'_>| it.is_transactional() && it.producer_id() == producer;
    if !Batch::parse(batch).is_ok_and(is_done) {
        batch[at::ATTRIBUTES + 1] |= TRANSACTIONAL as u8;
        put(batch, at::PRODUCER_ID, producer.to_be_bytes());
        put(batch, at::PRODUCER_EPOCH, epoch.to_be_bytes());
        seal(batch);
    }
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
