//! The values that pass between a log and its owner.

use std::rc::Rc;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

/// The most data one entry can hold.
pub const ENTRY_BYTES_MAX: usize = 64 << 20;

/// A stream and an offset in it. An entry is found by the offset of its last record.
pub(crate) type Key = (u64, u64);

/// One entry of the Raft log.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Entry {
    pub index: u64,
    pub term: u64,
    /// Stored and returned, never interpreted.
    pub kind: u8,
    /// From empty to [`ENTRY_BYTES_MAX`].
    pub data: Bytes,
}

/// What Raft must remember beside its entries.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct HardState {
    pub term: u64,
    pub vote: u64,
    pub commit: u64,
}

/// Identifies one call of [`Log::append`](crate::Log::append). Ids rise from 1 at each open.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct WriteId(pub u64);

/// Where an applied entry belongs. Within a stream, offsets rise, and `append_ms` and
/// `stream_bytes` never fall.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct StreamPosition {
    pub stream: u64,
    pub last_offset: u64,
    pub append_ms: i64,
    pub timestamp_max: i64,
    /// The stream's size from its beginning through this entry.
    pub stream_bytes: u64,
}

/// A log's identity and bounds. All but the identity may change between opens.
#[derive(Clone)]
pub struct LogOptions {
    pub store_id: u128,
    pub lane: u32,
    /// Rounded up to whole blocks, and to at least four.
    pub segment_bytes: u64,
    /// How many writes the disk may have at once. Appends beyond that share the next flush.
    pub flushes_in_flight: usize,
    /// A flush is larger only when its one entry is.
    pub flush_bytes_max: usize,
    /// Covers the tail cache, the unwritten index, the index caches and the cleaner.
    pub memory_bytes: usize,
    /// Whether to write zeros ahead of the log under light load, which makes flushes quicker.
    pub zero_ahead: bool,
    /// Whether the lane's files may total this many bytes.
    pub may_grow: Rc<dyn Fn(u64) -> bool>,
}

/// Whether the log wants more records.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Backpressure {
    Open,
    /// Hold appends back. The waker of `poll_durable` is woken when this may have passed.
    Busy,
    /// Refuse records. Small control entries are still written.
    Full,
}

/// A search of one stream's index.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Find {
    /// The first entry with `append_ms >= append_ms_min` and `stream_bytes > stream_bytes_min`.
    Retained {
        append_ms_min: i64,
        stream_bytes_min: u64,
    },
    /// The first entry whose `timestamp_max` is at least this.
    Timestamp(i64),
    /// The first entry with the greatest `timestamp_max`.
    TimestampMax,
}

/// The answer to a [`Find`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Found {
    /// The last entry that the search passed over.
    pub before: Option<StreamPosition>,
    pub at: Option<StreamPosition>,
}

/// How the log ended when it was opened.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum RecoveryCase {
    /// The log is new.
    #[default]
    Created,
    /// Every flush was whole, and a later flush or a checkpoint recorded that all entries and votes
    /// were durable.
    Proven,
    /// The last flush was whole but nothing recorded that it was durable. It was kept and synced.
    Unproven,
    /// The last flush was incomplete, and was truncated.
    TornEntries,
    /// A flush was missing, and a later one had reached the disk first. Both were truncated.
    TornOutOfOrder,
}

/// An upper bound on what the flushes that recovery truncates contained. They look torn, but so
/// does a last flush that was durable and later damaged.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct TornTail {
    pub term: u64,
    pub vote: u64,
    /// No entry of theirs had a greater term and index. Zeros if they had no entries.
    pub log_end: (u64, u64),
    /// False if the last one's header cannot be read, so that it may have held anything.
    pub is_legible: bool,
}

/// What an open found.
#[derive(Clone, Debug, Default)]
pub struct Recovered {
    pub hard_state: HardState,
    pub applied_index: u64,
    pub applied_term: u64,
    /// The durable entries past the commit index.
    pub unapplied: Vec<Entry>,
    pub case: RecoveryCase,
    /// The newer checkpoint was damaged, so the older one was used.
    pub used_older_checkpoint: bool,
    /// One copy of the manifest was behind or damaged, and was written again.
    pub mended_manifest: bool,
    pub replayed_entries: u64,
    pub leftovers_removed: u64,
}

/// Counters since the log was opened, and gauges.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stats {
    /// What the open found: see [`Recovered`] for these four.
    pub recovery: RecoveryCase,
    pub used_older_checkpoint: bool,
    pub mended_manifest: bool,
    pub leftovers_removed: u64,
    pub flushes: u64,
    /// Bytes of flushes, with their padding.
    pub written_bytes: u64,
    pub zeroed_bytes: u64,
    /// Bytes read from segments for readers.
    pub read_bytes: u64,
    pub checkpoints: u64,
    pub merges: u64,
    pub recycled_segments: u64,
    pub cleaner_freed_bytes: u64,
    pub cleaner_rewritten_bytes: u64,
    pub compaction_passes: u64,
    /// Rewrites that compacted, each of which may change what a read gives.
    pub compaction_rewrites: u64,
    pub compacted_records: u64,
    /// Damage met by readers.
    pub damaged_reads: u64,
    /// Damage met by the cleaner or by a merge.
    pub damaged_in_background: u64,
    /// Background jobs that met damage or an error, and will be retried.
    pub background_errors: u64,
    pub tail_hits: u64,
    pub tail_misses: u64,
    /// Blocks of the key index that look-ups read from disk.
    pub key_block_reads: u64,
    /// Gauge: the size of the lane's files.
    pub disk_bytes: u64,
    /// Gauge.
    pub segments: u64,
    /// Gauge.
    pub runs: u64,
    /// Gauge.
    pub key_runs: u64,
    /// Gauge: appended and not yet durable.
    pub unflushed_bytes: u64,
    /// Gauge: dead bytes in segments that are waiting to be rewritten.
    pub cleaner_debt_bytes: u64,
}

impl Stats {
    /// Whether anything has met damage since the log was opened.
    pub fn is_damaged(&self) -> bool {
        self.damaged_reads + self.damaged_in_background > 0
    }
}
