//! Whether a snapshot fits on this node, and what to do if it does not.
//!
//! A full follower cannot reach the entries that would let it delete data, since records come before
//! them. It gets its space back through a snapshot, once the leader's log has become the smaller.

use std::cell::Cell;
use std::rc::Rc;
use std::time::Duration;

use millrace_io::LogOptions;
use millrace_runtime::disk::BLOCK_BYTES;
use millrace_state::LaneId;

use crate::node::Context;
use crate::replica::{Machine, Replica, Size};

/// How often a node without space asks how large the leader's log is.
const ASK_PAUSE: Duration = Duration::from_secs(2);
/// Each try fills the disk for a moment, which other lanes feel.
const OVERFLOW_PAUSE: Duration = Duration::from_secs(20);
/// The size of the segment that a snapshot ends with.
const FIRST_SEGMENT_BYTES_MAX: u64 = 1 << 20;

/// Why a snapshot is fetched.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Purpose {
    /// Entries cannot bring this node up to date.
    Rebuild,
    /// They could, if it had space for them.
    Shrink,
}

/// Whether one group is waiting for the space to fetch a snapshot.
pub(super) struct SnapshotSpace {
    context: Rc<Context>,
    group: LaneId,
    /// A snapshot did not fit beside the old log.
    must_drop_old_log: Cell<bool>,
    is_waiting: Cell<bool>,
    /// No snapshot is asked for before this.
    ask_from: Cell<Duration>,
}

impl SnapshotSpace {
    pub fn new(context: Rc<Context>, group: LaneId) -> Self {
        Self {
            context,
            group,
            must_drop_old_log: Cell::new(false),
            is_waiting: Cell::new(false),
            ask_from: Cell::default(),
        }
    }

    pub fn must_drop_old_log(&self) -> bool {
        self.must_drop_old_log.get()
    }

    pub fn is_waiting(&self) -> bool {
        self.is_waiting.get()
    }

    pub fn stop_waiting(&self) {
        self.is_waiting.set(false);
    }

    pub fn may_ask(&self) -> bool {
        self.context.host.now() >= self.ask_from.get()
    }

    pub fn note_log_opened(&self) {
        self.must_drop_old_log.set(false);
        self.stop_waiting();
    }

    pub fn note_log_removed(&self) {
        self.ask_from.take();
    }

    /// Whether to fetch a snapshot of this size now, beside the `old` replica. If so, its space is
    /// claimed. Release 0.1.0 does not say the size.
    pub fn claim<M: Machine>(
        &self,
        purpose: Purpose,
        size: Option<Size>,
        old: Option<Rc<Replica<M>>>,
    ) -> bool {
        let (context, own) = (&self.context, old.as_ref().map(|replica| replica.size()));
        // A snapshot costs too much to be fetched for a small gain.
        let is_smaller = |(size, own): (Size, Size)| size.weight < own.weight - own.weight / 16;
        let is_smaller = size.zip(own).is_some_and(is_smaller);
        let bytes = files_bytes(
            size.map_or(0, |size| size.bytes_min),
            context.options.segment_bytes,
        );
        let (usage, limit) = (&context.usage, self.limit());
        let is_futile = match purpose {
            Purpose::Rebuild => !is_smaller && !usage.would_fit(self.group, bytes, limit),
            Purpose::Shrink => !is_smaller,
        };
        if !is_futile && usage.may_copy(context.shard, bytes, limit) {
            self.stop_waiting();
            return true;
        }
        if !is_futile {
            self.give_up_old_log(old);
        }
        self.wait(ASK_PAUSE);
        false
    }

    /// For a log that is built beside the old one.
    pub fn log_options(&self) -> LogOptions {
        let (context, limit) = (&self.context, self.limit());
        let (usage, shard) = (context.usage.clone(), context.shard);
        let segment_bytes = context.options.segment_bytes;
        LogOptions {
            may_grow: Rc::new(move |bytes| {
                usage.may_copy(shard, files_bytes(bytes, segment_bytes), limit)
            }),
            ..context.log_options(self.group)
        }
    }

    /// After a snapshot ran out of space part of the way.
    pub fn note_overflow<M: Machine>(&self, old: Option<Rc<Replica<M>>>) {
        self.give_up_old_log(old);
        self.wait(OVERFLOW_PAUSE);
    }

    /// Asks to have the old replica removed. Its leader agrees only if the others are sound.
    fn give_up_old_log<M: Machine>(&self, old: Option<Rc<Replica<M>>>) {
        old.inspect(|replica| replica.mark_for_rebuild());
        self.must_drop_old_log.set(true);
    }

    fn wait(&self, pause: Duration) {
        self.ask_from.set(self.context.host.now() + pause);
        if !self.is_waiting.replace(true) {
            tracing::warn!(group = %self.group.describe(), "out of space: waiting for room to catch up");
        }
    }

    fn limit(&self) -> Option<u64> {
        let limit = self.context.options.store_bytes_max;
        limit.filter(|_| self.group != LaneId::CATALOG)
    }
}

/// What a snapshot with `bytes` of entries and index takes, with its padding and its small files.
fn files_bytes(bytes: u64, segment_bytes: u64) -> u64 {
    // Each segment has a header block, and a last block that is not full.
    let padding = bytes / 128 + bytes / segment_bytes * 2 * BLOCK_BYTES as u64;
    bytes.saturating_add(padding + 2 * segment_bytes.min(FIRST_SEGMENT_BYTES_MAX))
}
