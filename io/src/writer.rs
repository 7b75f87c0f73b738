//! The write path: groups appended entries into flushes, and tracks which are durable.
//!
//! - `durable <= issued <= appended`. Flushes become durable in the order that they were issued.
//! - A flush is whole blocks, so no write touches a block that holds durable data.
//! - A flush's commit index never passes the entries written up to and including it.
//! - A flush's header records how far the log was durable. It *vouches* for the flushes before
//!   that point: recovery treats a fault in them as damage, not as a torn write.

use std::collections::VecDeque;
use std::io;
use std::ops::Range;
use std::rc::Rc;
use std::task::{Context, Poll};
use std::time::Duration;

use millrace_runtime::disk::Unwritten;
use millrace_runtime::{Host, Task};

use crate::api::{ENTRY_BYTES_MAX, Entry, HardState, WriteId};
use crate::dir::Handle;
use crate::format::{
    BLOCK, ENTRY_HEADER_BYTES, FLUSH_HEADER_BYTES, FlushHeader, Link, Position, padded,
};
use crate::in_order::InOrder;
use crate::large_flush;
use crate::limits::Limits;
use crate::open_segment::OpenSegment;
use crate::signals::Signals;
use crate::unapplied::Unapplied;

/// One call of `append`, until its last entry is in a flush.
struct Append {
    id: WriteId,
    hard_state: HardState,
    entries: usize,
}

/// A flush in flight, and the state that it will make durable.
pub(crate) struct Flush {
    issued_at: Duration,
    pub handle: Handle,
    start: Position,
    end: Link,
    hard_state: HardState,
    write: WriteId,
    entry_bytes: usize,
    voids_from: Option<u64>,
}

/// Why the next flush cannot be issued.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Stall {
    NoSpare,
    /// The active segment is empty, and must grow to this size.
    TooSmall(u64),
}

/// Where a recovered or new log goes on from.
pub(crate) struct Resume {
    /// The active segment, then the spares.
    pub segments: VecDeque<OpenSegment>,
    pub head: Link,
    pub hard_state: HardState,
    pub last_index: u64,
    pub unapplied: Unapplied,
    pub needs_proof: bool,
}

pub(crate) struct Writer {
    host: Rc<dyn Host>,
    limits: Limits,
    signals: Rc<Signals>,
    pub active: OpenSegment,
    /// Listed in the manifest, empty, and in the order of their ids.
    pub spares: VecDeque<OpenSegment>,
    /// Where the next flush goes.
    pub head: Link,
    pub durable: Link,
    pub durable_state: HardState,
    pub durable_write: WriteId,
    /// When the last durable flush was issued, and when it completed.
    pub durable_span: Range<Duration>,
    pub unapplied: Unapplied,
    /// Entry bytes that are queued or in flight.
    pub unflushed_bytes: usize,
    pub stall: Option<Stall>,
    /// Blocks ahead of `head` that a write of zeros is in flight to.
    pub zeroing: Option<Range<Position>>,
    /// Counted since the log was opened.
    pub flushes: u64,
    /// The bytes of those flushes, with their padding.
    pub written_bytes: u64,
    pub flushed_at: Duration,
    /// The size of the last flush.
    pub flush_bytes: u64,
    pub rolled_at: Duration,
    /// The last segment filled so quickly that one spare may not be enough.
    pub is_rolling_fast: bool,
    /// The flusher's task will wake by itself for the idle flush.
    pub has_idle_timer: bool,
    /// The next flush starts a new segment.
    wants_roll: bool,
    /// Bounded by the owner, which stops appending while the log is busy.
    entries: VecDeque<Entry>,
    appends: VecDeque<Append>,
    in_flight: InOrder<Flush, io::Result<()>>,
    appended_write: WriteId,
    /// As of the last flush that was issued.
    issued_write: WriteId,
    issued_state: HardState,
    issued_index: u64,
    /// The highest commit index heard of.
    commit: u64,
    /// Something was written that no later flush vouches for.
    needs_proof: bool,
    /// The oldest flush in flight has been refused for lack of space.
    is_refused: bool,
    salt: u64,
}

impl Writer {
    pub fn new(
        mut resume: Resume,
        host: Rc<dyn Host>,
        limits: Limits,
        signals: Rc<Signals>,
    ) -> Self {
        let (salt, now) = (host.random(), host.now());
        Self {
            host,
            limits,
            signals,
            active: resume
                .segments
                .pop_front()
                .expect("a log has an active segment"),
            spares: resume.segments,
            head: resume.head,
            durable: resume.head,
            durable_state: resume.hard_state,
            durable_write: WriteId(0),
            durable_span: now..now,
            unapplied: resume.unapplied,
            unflushed_bytes: 0,
            stall: None,
            zeroing: None,
            flushes: 0,
            written_bytes: 0,
            flushed_at: now,
            flush_bytes: BLOCK,
            rolled_at: now,
            is_rolling_fast: false,
            has_idle_timer: false,
            wants_roll: false,
            entries: VecDeque::new(),
            appends: VecDeque::new(),
            in_flight: InOrder::new(),
            appended_write: WriteId(0),
            issued_write: WriteId(0),
            issued_state: resume.hard_state,
            issued_index: resume.last_index,
            commit: resume.hard_state.commit,
            needs_proof: resume.needs_proof,
            is_refused: false,
            salt,
        }
    }

    pub fn append(
        &mut self,
        entries: impl Iterator<Item = Entry>,
        mut hard_state: HardState,
    ) -> WriteId {
        let queued = self.entries.len();
        for entry in entries {
            assert!(
                entry.data.len() <= ENTRY_BYTES_MAX,
                "entry {} is too large",
                entry.index
            );
            self.unflushed_bytes += ENTRY_HEADER_BYTES + entry.data.len();
            self.entries.push_back(entry);
        }
        self.commit = self.commit.max(hard_state.commit);
        hard_state.commit = self.commit;
        self.appended_write.0 += 1;
        let entries = self.entries.len() - queued;
        self.appends.push_back(Append {
            id: self.appended_write,
            hard_state,
            entries,
        });
        self.appended_write
    }

    /// Returns whether the task must wake, to time an idle flush that was not needed before.
    pub fn set_commit(&mut self, commit: u64) -> bool {
        let was_needed = self.needs_idle_flush();
        self.commit = self.commit.max(commit);
        // Earlier appends may hold entries that a later one voids, so they keep their own index.
        if let Some(append) = self.appends.back_mut() {
            append.hard_state.commit = self.commit;
        }
        !was_needed && self.needs_idle_flush()
    }

    /// Ends the active segment early, so that the cleaner can rewrite it.
    pub fn request_roll(&mut self, segment: u64) {
        self.wants_roll =
            self.head.position.segment == segment && self.head.position.offset > BLOCK;
    }

    pub fn is_drained(&self) -> bool {
        self.appends.is_empty() && self.in_flight.len() == 0
    }

    pub fn needs_idle_flush(&self) -> bool {
        self.needs_proof
            || self.commit.min(self.issued_index) > self.issued_state.commit
            || (self.wants_roll && !self.spares.is_empty())
    }

    /// Whether everything is durable, and vouched for unless there is nowhere to write that.
    pub fn is_settled(&self) -> bool {
        (self.is_drained() && (!self.needs_idle_flush() || self.stall.is_some()))
            || (self.is_refused && self.durable_write == self.appended_write)
    }

    /// The space ahead of the head, in the files that are there already.
    pub fn unused_bytes(&self) -> u64 {
        let segments = [&self.active].into_iter().chain(&self.spares);
        let bytes: u64 = segments.map(|open| open.segment.bytes.get()).sum();
        bytes.saturating_sub(self.head.position.offset)
    }

    /// Where recovery would have to start for a checkpoint taken now.
    pub fn replay_start(&self) -> Link {
        self.unapplied
            .first_flush()
            .map_or(self.durable, |first| first.min(self.durable))
    }

    /// Issues as many flushes as may be in flight.
    pub fn issue_flushes(&mut self) {
        while !self.appends.is_empty()
            && self.in_flight.len() < self.limits.flushes_in_flight
            && self.issue_flush()
        {}
    }

    /// Moves to a spare if `bytes` do not fit or a roll was requested. Returns the bytes that are
    /// free in the active segment.
    fn roll_if_needed(&mut self, bytes: u64) -> Result<u64, Stall> {
        let fits = self.head.position.offset + bytes <= self.active.segment.bytes.get();
        if self.head.position.offset > BLOCK && (!fits || self.wants_roll) {
            if let Some(spare) = self.spares.pop_front() {
                let now = self.host.now();
                self.is_rolling_fast = self.active.segment.bytes.get() >= self.limits.segment_bytes
                    && now < self.rolled_at + Duration::from_millis(500);
                self.rolled_at = now;
                self.wants_roll = false;
                self.head.position = Position {
                    segment: spare.segment.id,
                    offset: BLOCK,
                };
                self.active = spare;
                self.signals.space.raise();
            } else if !fits {
                return Err(Stall::NoSpare);
            }
        }
        let free_bytes = self
            .active
            .segment
            .bytes
            .get()
            .saturating_sub(self.head.position.offset);
        if free_bytes < bytes {
            Err(Stall::TooSmall(BLOCK + bytes))
        } else {
            Ok(free_bytes)
        }
    }

    /// Issues one flush of what is queued, which may be nothing. Returns whether it could.
    pub fn issue_flush(&mut self) -> bool {
        let stored = |entry: &Entry| ENTRY_HEADER_BYTES + entry.data.len();
        let least = padded(FLUSH_HEADER_BYTES + self.entries.front().map_or(0, stored));
        let free_bytes = self.roll_if_needed(least as u64);
        let stalled_before = std::mem::replace(&mut self.stall, free_bytes.err());
        if stalled_before != self.stall {
            self.signals.space.raise();
            self.signals.owner.raise();
        }
        let Ok(free_bytes) = free_bytes else {
            return false;
        };
        let limit = free_bytes.min(self.limits.flush_bytes as u64) as usize;

        let (mut count, mut bytes, mut last_index) = (0, FLUSH_HEADER_BYTES, self.issued_index);
        for entry in &self.entries {
            if count > 0 && (entry.index <= last_index || bytes + stored(entry) > limit) {
                break;
            }
            (count, bytes, last_index) = (count + 1, bytes + stored(entry), entry.index);
        }
        let start = self.head.position;
        let end = Position {
            offset: start.offset + padded(bytes) as u64,
            ..start
        };
        if self
            .zeroing
            .as_ref()
            .is_some_and(|zeros| zeros.start < end && start < zeros.end)
        {
            return false;
        }

        let previous_state = self.issued_state;
        self.take_appends(count, last_index);
        let mut header = FlushHeader {
            nonce: self.active.segment.nonce,
            start: self.head,
            durable: self.durable.position,
            hard_state: self.issued_state,
            salt: self.salt,
            ..FlushHeader::default()
        };
        let (file, entries) = (&self.active.handle.file, self.entries.range(..count));
        let write = match count == 1 && bytes > large_flush::BYTES_MIN {
            true => Box::pin(large_flush::write(
                file.clone(),
                start.offset,
                header.encode_apart(entries),
            )),
            false => file.write(start.offset, padded(bytes), &mut |out| {
                header.encode(entries.clone(), out)
            }),
        };

        let first_index = self.entries.front().map(|entry| entry.index);
        let voids_from = first_index.filter(|first| *first <= self.issued_index);
        let mut position = Position {
            offset: start.offset + FLUSH_HEADER_BYTES as u64,
            ..start
        };
        for entry in self.entries.drain(..count) {
            self.unapplied.push_entry(entry.index, position);
            position.offset += stored(&entry) as u64;
        }
        if count > 0 {
            self.unapplied.push_flush(self.head, last_index);
        }
        let must_be_vouched = count > 0
            || (previous_state.term, previous_state.vote)
                != (self.issued_state.term, self.issued_state.vote);
        self.needs_proof = must_be_vouched || (self.needs_proof && self.in_flight.len() > 0);
        self.issued_index = last_index;
        self.head = Link {
            position: end,
            previous: header.checksum,
        };
        self.flushed_at = self.host.now();
        self.flush_bytes = end.offset - start.offset;
        let flush = Flush {
            issued_at: self.flushed_at,
            handle: self.active.handle.clone(),
            start,
            end: self.head,
            hard_state: self.issued_state,
            write: self.issued_write,
            entry_bytes: bytes - FLUSH_HEADER_BYTES,
            voids_from,
        };
        self.in_flight.push(flush, write);

        let initialized_bytes = &self.active.segment.initialized_bytes;
        initialized_bytes.set(initialized_bytes.get().max(end.offset));
        if start.offset >> 20 != end.offset >> 20 {
            self.signals.zeroer.raise();
        }
        self.flushes += 1;
        self.written_bytes += self.flush_bytes;
        self.assert_invariants();
        true
    }

    /// Marks `count` entries as issued, with the empty appends among and after them.
    fn take_appends(&mut self, mut count: usize, last_index: u64) {
        let mut state = HardState {
            commit: self.commit,
            ..self.issued_state
        };
        while let Some(append) = self.appends.front_mut() {
            if count == 0 && append.entries > 0 {
                break;
            }
            state = append.hard_state;
            let taken = append.entries.min(count);
            append.entries -= taken;
            count -= taken;
            if append.entries == 0 {
                self.issued_write = append.id;
                self.appends.pop_front();
            }
        }
        state.commit = state.commit.min(last_index).max(self.issued_state.commit);
        self.issued_state = state;
    }

    /// Advances every write, and yields the oldest once it is done. `None` if there are none.
    pub fn poll_oldest(&mut self, cx: &mut Context<'_>) -> Poll<Option<(Flush, io::Result<()>)>> {
        self.in_flight.poll_next(cx)
    }

    fn assert_invariants(&self) {
        assert!(self.durable.position <= self.head.position);
        assert!(self.durable_write <= self.issued_write);
        assert!(self.issued_write <= self.appended_write);
        assert_eq!(self.head.position.segment, self.active.segment.id);
        assert!(self.head.position.offset.is_multiple_of(BLOCK));
    }

    /// Records that the oldest flush is durable.
    pub fn mark_durable(&mut self, flush: Flush) {
        assert!(
            self.durable.position <= flush.start && self.durable_write <= flush.write,
            "flushes become durable in order"
        );
        if flush.end.position.segment != self.durable.position.segment {
            self.signals.checkpointer.raise();
        }
        self.is_refused = false;
        self.durable = flush.end;
        self.durable_state = flush.hard_state;
        self.unflushed_bytes -= flush.entry_bytes;
        if let Some(index) = flush.voids_from {
            self.unapplied.void_durably(index, flush.start);
        }
        self.durable_write = flush.write;
        self.durable_span = flush.issued_at..self.host.now();
        self.assert_invariants();
    }

    /// Retries the end of a flush after `pause`. It stays the oldest in flight, so no later flush
    /// counts as durable meanwhile.
    pub fn write_rest(&mut self, flush: Flush, rest: Unwritten, pause: Option<Task<()>>) {
        self.is_refused = rest.lacked_space();
        self.signals.closer.raise();
        let file = flush.handle.file.clone();
        let write = async move {
            if let Some(pause) = pause {
                pause.await;
            }
            rest.write(&*file).await
        };
        self.in_flight.push_front(flush, Box::pin(write));
    }
}
