//! The batches of transactions, and the markers that end them.

use super::{Batch, BatchBuilder, TRANSACTIONAL, at, put, seal};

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
