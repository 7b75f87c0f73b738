//! The fields of an event that a record batch has no place for.

/// The names of the headers that carry them. Numbers are decimal text.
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
