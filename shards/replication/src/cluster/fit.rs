//! Whether a whole copy of a log fits on this node, and what to do if it does not.
//!
//! A full follower cannot reach the entries that would let it delete data, since records come before
//! them. It gets its space back by a whole copy, once the leader's log has become the smaller.

use std::rc::Rc;
use std::time::Duration;

use millrace_io::LogOptions;
use millrace_runtime::disk::BLOCK_BYTES;
use millrace_state::LaneId;

use super::ReplicaSupervisor;
use crate::replica::{Machine, Size};

/// How often a node without room asks how large the leader's log is.
const ASK_PAUSE: Duration = Duration::from_secs(2);
/// Each try fills the disk for a moment, which other lanes feel.
const NO_ROOM_PAUSE: Duration = Duration::from_secs(20);
/// The size of the segment that a copy ends with.
const FIRST_SEGMENT_BYTES_MAX: u64 = 1 << 20;

/// Why a copy is fetched.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Purpose {
    /// Entries cannot bring this node up to date.
    Rebuild,
    /// They could, if it had room for them.
    Shrink,
}

impl<M: Machine> ReplicaSupervisor<M> {
    /// Whether to fetch a copy of this size now. If so, its space is claimed. Release 0.1.0 does not
    /// say the size.
    pub fn make_room(&self, purpose: Purpose, size: Option<Size>) -> bool {
        let (context, own) = (&self.context, self.replica().map(|replica| replica.size()));
        // A copy costs too much to be made for a small gain.
        let is_smaller = |(size, own): (Size, Size)| size.weight < own.weight - own.weight / 16;
        let is_smaller = size.zip(own).is_some_and(is_smaller);
        let bytes = files_bytes(size.map_or(0, |size| size.bytes_min), self.segment_bytes());
        let (usage, limit) = (&context.usage, self.limit());
        let is_futile = match purpose {
            Purpose::Rebuild => !is_smaller && !usage.would_fit(self.group, bytes, limit),
            Purpose::Shrink => !is_smaller,
        };
        if !is_futile && usage.may_copy(context.shard, bytes, limit) {
            self.lacks_room.set(false);
            return true;
        }
        if !is_futile {
            self.give_way();
        }
        self.wait_for_room(ASK_PAUSE);
        false
    }

    /// For a copy that is built beside the old one.
    pub fn copy_options(&self) -> LogOptions {
        let (context, limit, segment_bytes) = (&self.context, self.limit(), self.segment_bytes());
        let (usage, shard) = (context.usage.clone(), context.shard);
        LogOptions {
            may_grow: Rc::new(move |bytes| {
                usage.may_copy(shard, files_bytes(bytes, segment_bytes), limit)
            }),
            ..context.log_options(self.group)
        }
    }

    /// After a copy ran out of space on the way.
    pub fn note_copy_too_large(&self) {
        self.give_way();
        self.wait_for_room(NO_ROOM_PAUSE);
    }

    /// Offers the old copy's space. Its leader lets it go only if the others are sound.
    fn give_way(&self) {
        self.replica().inspect(|replica| replica.give_up());
        self.is_cramped.set(true);
    }

    fn wait_for_room(&self, pause: Duration) {
        self.copy_from.set(self.context.host.now() + pause);
        if !self.lacks_room.replace(true) {
            tracing::warn!(group = %self.name(), "out of space: waiting for room to catch up");
        }
    }

    fn limit(&self) -> Option<u64> {
        let limit = self.context.options.store_bytes_max;
        limit.filter(|_| self.group != LaneId::CATALOG)
    }

    fn segment_bytes(&self) -> u64 {
        self.context.options.segment_bytes
    }
}

/// What a copy with `bytes` of entries and index takes, with its padding and its small files.
fn files_bytes(bytes: u64, segment_bytes: u64) -> u64 {
    // Each segment has a header block, and a last block that is not full.
    let padding = bytes / 128 + bytes / segment_bytes * 2 * BLOCK_BYTES as u64;
    bytes.saturating_add(padding + 2 * segment_bytes.min(FIRST_SEGMENT_BYTES_MAX))
}
