//! The stored form of records: a Kafka record batch, magic 2.
//!
//! - [`Batch::parse`] reads only the header. Bytes from a client must also pass
//!   [`Batch::validate`] before they are stored.
//! - The checksum leaves out the base offset and the leader epoch, so the
//!   broker sets both without reading the records.
//! - Every batch made here has [`SPARE_BYTES`] of unused capacity.

mod builder;
mod error;
mod indexed;
mod layout;
mod marker;
mod record;
mod rewrite;
mod validate;
mod varint;
mod view;

pub use builder::BatchBuilder;
pub use error::{BatchError, ErrorKind, Rule, Violation};
pub use indexed::IndexedBatch;
pub use layout::{
    HEADER_BYTES, SPARE_BYTES, set_base_offset, set_leader_epoch, set_log_append_time,
    set_max_timestamp,
};
pub use marker::{GapRecord, empty, gap, marker, set_transactional};
pub use record::{Header, Headers, Record, RecordIter, TAG_HEADER};
pub use rewrite::Retained;
pub use validate::{Limits, RecordRules, Validated};
pub use view::{Batch, Records, batches};
