//! Between the SDKs' records and stored batches, with one copy each way.
//!
//! Record fields that a stored batch has no place for travel as headers with
//! reserved names, numbers in decimal. The producer is kept once, beside the
//! batch, by the broker.

mod deliver;
mod store;

pub use deliver::{Delivered, ReplyWriter, Window};
pub use store::{
    Options, SinglePublish, StoredBatch, TranscodeError, Transcoded, store_batch,
    store_batch_in_steps, store_record, store_record_in_steps,
};
