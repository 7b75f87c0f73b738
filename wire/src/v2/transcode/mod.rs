//! Between the SDKs' records and stored batches, with one copy each way.
//!
//! Record fields that a stored batch has no place for travel as headers with
//! reserved names, numbers in decimal. The producer is kept once, beside the
//! batch, by the broker.

mod deliver;
mod store;

pub use deliver::{Delivered, ReplyWriter, Window};
pub use store::{
    Options, SinglePublish, StoredBatch, TranscodeError, Transcoded, store_batch, store_record,
};

/// The names of the headers that carry Wire v2's record fields.
pub mod header {
    /// The event type.
    pub const EVENT_TYPE: &[u8] = b"millrace.v2.event_type";
    /// The schema version.
    pub const SCHEMA_VERSION: &[u8] = b"millrace.v2.schema_version";
    /// The aggregate version.
    pub const AGGREGATE_VERSION: &[u8] = b"millrace.v2.aggregate_version";
    /// The metadata.
    pub const METADATA: &[u8] = b"millrace.v2.metadata";
    /// The event id.
    pub const EVENT_ID: &[u8] = b"millrace.v2.event_id";
    /// The payload digest.
    pub const PAYLOAD_DIGEST: &[u8] = b"millrace.v2.payload_digest";
}
