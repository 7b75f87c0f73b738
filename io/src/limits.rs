//! The bounds on memory and disk space that follow from a log's options.
//!
//! | Use of a lane's memory | 32nds |
//! |---|---|
//! | The owner's entries in flight | 8 |
//! | Flushes in flight, at their default size | 4 |
//! | Index items and rows that wait for a checkpoint | 6 |
//! | The tail cache | 3 |
//! | The two block caches | 2 |
//! | The cleaner's key map, its reads, and its transactions | 5, 1, 1 |
//! | The owner's caches of stream heads and of due timers | 1, 1 |

use crate::api::{ENTRY_BYTES_MAX, LogOptions};
use crate::format::BLOCK;

const SMALL_SEGMENT_BYTES: u64 = 1 << 20;

#[derive(Clone, Copy)]
pub(crate) struct Limits {
    pub segment_bytes: u64,
    pub flushes_in_flight: usize,
    pub flush_bytes: usize,
    pub unflushed_bytes: usize,
    pub tail_bytes: usize,
    /// A checkpoint is due at this many unwritten items and rows, and the log is busy at twice that.
    pub recent_items: usize,
    /// For each of the two indexes.
    pub block_cache_bytes: usize,
    /// The same, for pages of fences. They count as state.
    pub fence_cache_bytes: usize,
    /// The part of the offset index's block cache that holds streams' spans.
    pub span_bytes: usize,
    pub key_map_bytes: usize,
}

impl Limits {
    pub fn new(options: &LogOptions) -> Self {
        let flushes_in_flight = options.flushes_in_flight.max(1);
        let flush_bytes = options
            .flush_bytes_max
            .clamp(BLOCK as usize, ENTRY_BYTES_MAX);
        Self {
            segment_bytes: options.segment_bytes.max(4 * BLOCK).next_multiple_of(BLOCK),
            flushes_in_flight,
            flush_bytes,
            unflushed_bytes: flush_bytes * (flushes_in_flight + 2),
            tail_bytes: (options.memory_bytes / 32 * 3).min(16 << 20),
            // An item takes 64 bytes, in vectors that may be half empty.
            recent_items: (options.memory_bytes / 1024).clamp(16, 1 << 19),
            fence_cache_bytes: options.memory_bytes / 32,
            block_cache_bytes: options.memory_bytes / 32,
            span_bytes: options.memory_bytes / 96,
            key_map_bytes: options.memory_bytes / 32 * 5,
        }
    }

    /// The size of a lane's first segment, and of those that take control entries on a full disk.
    pub fn small_segment_bytes(&self) -> u64 {
        self.segment_bytes.min(SMALL_SEGMENT_BYTES)
    }

    /// The part of the reserve for entries already accepted, and then for control entries.
    pub fn control_bytes(&self) -> u64 {
        self.unflushed_bytes as u64 + 4 * self.small_segment_bytes()
    }

    /// The whole reserve: the control part, one output of the cleaner, and two checkpoints.
    pub fn reserve_bytes(&self, last_checkpoint_bytes: u64) -> u64 {
        let checkpoints = 2 * self.next_checkpoint_bytes(last_checkpoint_bytes);
        (self.control_bytes() + self.segment_bytes + checkpoints).next_multiple_of(BLOCK)
    }

    /// An estimate of the next checkpoint's size, with its runs.
    pub fn next_checkpoint_bytes(&self, last_checkpoint_bytes: u64) -> u64 {
        let run_bytes = (self.recent_items as u64 * 32).min(self.segment_bytes);
        last_checkpoint_bytes.max(BLOCK).next_power_of_two() + run_bytes + 8 * BLOCK
    }
}

impl LogOptions {
    /// The least that `may_grow` must allow for the lane to keep taking records: the active
    /// segment, a spare, the reserve, a checkpoint, and a margin for the small files.
    pub fn disk_bytes_min(&self) -> u64 {
        let limits = Limits::new(self);
        let claims = limits.reserve_bytes(0) + limits.next_checkpoint_bytes(0);
        2 * limits.segment_bytes + claims + 2 * limits.control_bytes()
    }
}
