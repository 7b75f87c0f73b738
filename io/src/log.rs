//! The handle to one lane's log. Only the core that opened it touches it.

use std::io::ErrorKind;
use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::rc::Rc;
use std::task::{Context, Poll};
use std::time::Duration;

use bytes::Bytes;
use millrace_runtime::disk::Disk;
use millrace_runtime::{Class, Host, Task};

use crate::api::{
    Backpressure, Entry, Find, Found, HardState, LogOptions, Recovered, Stats, StreamPosition,
    TornTail, WriteId,
};
use crate::claims;
use crate::compaction::Progress;
use crate::dir::Dir;
use crate::error::{Failure, IoError, JobError, OpenError, ReadError};
use crate::index::item::Item;
use crate::index::keys::row::KeyRow;
use crate::owner::Owner;
use crate::read::merged::{self, StreamRead};
use crate::read::ranges::{self, Scanned};
use crate::read::{by_index, entries, find, keys};
use crate::recovery::OpenArgs;
use crate::shared::{Phase, Shared};
use crate::snapshot::Export;
use crate::suffix::Keep;
use crate::tasks::{
    checkpointer, cleaner, flusher, index_merger, key_merger, space_manager, zeroer,
};

/// A commit log with its index and background tasks. Clones are handles to the same log.
///
/// Dropping the last one without [`Log::close`] ends the tasks soon after, as a crash would.
#[derive(Clone)]
pub struct Log(Rc<Running>);

struct Running(Rc<Shared>);

impl Drop for Running {
    fn drop(&mut self) {
        self.0.phase.set(Phase::Closed);
    }
}

impl Log {
    /// Makes an empty log in `dir`, in place of any log files that are there.
    pub async fn create(
        host: Rc<dyn Host>,
        disk: Rc<dyn Disk>,
        dir: PathBuf,
        options: LogOptions,
        owner: Rc<dyn Owner>,
    ) -> Result<(Self, Recovered), OpenError> {
        let dir = Dir::with_options(disk, dir, &options);
        let (shared, recovered) = OpenArgs {
            host,
            dir,
            options,
            owner,
        }
        .create()
        .await?;
        Ok((Self::start(shared), recovered))
    }

    /// Recovers the log in `dir`, and brings `owner` up to the last entry known to be committed.
    /// All that it returns is durable.
    pub async fn open(
        host: Rc<dyn Host>,
        disk: Rc<dyn Disk>,
        dir: PathBuf,
        options: LogOptions,
        owner: Rc<dyn Owner>,
    ) -> Result<(Self, Recovered), OpenError> {
        Self::open_reporting_torn_tail(host, disk, dir, options, owner, async |_| Ok(())).await
    }

    /// As [`Log::open`]. A torn tail is truncated only after `note` has succeeded, since the
    /// truncation leaves no trace.
    pub async fn open_reporting_torn_tail(
        host: Rc<dyn Host>,
        disk: Rc<dyn Disk>,
        dir: PathBuf,
        options: LogOptions,
        owner: Rc<dyn Owner>,
        note: impl AsyncFnOnce(TornTail) -> Result<(), IoError>,
    ) -> Result<(Self, Recovered), OpenError> {
        let dir = Dir::with_options(disk, dir, &options);
        let (shared, recovered) = OpenArgs {
            host,
            dir,
            options,
            owner,
        }
        .open(note)
        .await?;
        shared.count(|stats| {
            stats.recovery = recovered.case;
            stats.used_older_checkpoint = recovered.used_older_checkpoint;
            stats.mended_manifest = recovered.mended_manifest;
            stats.leftovers_removed = recovered.leftovers_removed;
        });
        Ok((Self::start(shared), recovered))
    }

    fn start(shared: Shared) -> Self {
        let shared = Rc::new(shared);
        let spawn = |class: Class, task: Task<()>| {
            let own = shared.clone();
            shared.tasks_running.set(shared.tasks_running.get() + 1);
            shared.host.spawn_in(
                class,
                Box::pin(async move {
                    task.await;
                    own.tasks_running.set(own.tasks_running.get() - 1);
                    own.signals.closer.raise();
                }),
            );
        };
        spawn(Class::Raft, Box::pin(flusher::run(shared.clone())));
        spawn(Class::Raft, Box::pin(space_manager::run(shared.clone())));
        spawn(
            Class::Background,
            Box::pin(checkpointer::run(shared.clone())),
        );
        spawn(Class::Background, Box::pin(cleaner::run(shared.clone())));
        spawn(
            Class::Background,
            Box::pin(index_merger::run(shared.clone(), false)),
        );
        spawn(
            Class::Background,
            Box::pin(index_merger::run(shared.clone(), true)),
        );
        spawn(
            Class::Background,
            Box::pin(key_merger::run(shared.clone(), false)),
        );
        spawn(
            Class::Background,
            Box::pin(key_merger::run(shared.clone(), true)),
        );
        if shared.options.zero_ahead {
            spawn(Class::Background, Box::pin(zeroer::run(shared.clone())));
        }
        // The one timer of an idle log. It does not keep a closed one alive.
        let (host, weak) = (shared.host.clone(), Rc::downgrade(&shared));
        shared.host.spawn(Box::pin(async move {
            loop {
                host.sleep(Duration::from_secs(1)).await;
                let Some(shared) = weak.upgrade() else { return };
                shared.signals.notify_background();
                if shared.is_halted() {
                    return;
                }
            }
        }));
        Self(Rc::new(Running(shared)))
    }

    fn shared(&self) -> &Shared {
        &self.0.0
    }

    /// Queues `entries`, and starts a flush if another may be in flight. An index that is not above
    /// the last voids the earlier entries from there on. Nothing is promised until
    /// [`Log::poll_durable`] reaches the returned id. Call that next: it is what moves flushes on.
    pub fn append(
        &self,
        entries: impl IntoIterator<Item = Entry>,
        hard_state: HardState,
    ) -> WriteId {
        let shared = self.shared();
        let mut writer = shared.writer.borrow_mut();
        let id = writer.append(entries.into_iter(), hard_state);
        if !shared.is_halted() {
            writer.issue_flushes();
        }
        id
    }

    /// Records the commit index with the next flush. The entries up to it must have been appended.
    pub fn set_commit(&self, commit: u64) {
        if self.shared().writer.borrow_mut().set_commit(commit) {
            self.shared().signals.writer.raise();
        }
    }

    /// When the latest durable flush was issued and when it completed, by the host's clock.
    pub fn durable_span(&self) -> std::ops::Range<std::time::Duration> {
        self.shared().writer.borrow().durable_span.clone()
    }

    /// Ready with the latest durable write once that is past `seen`. Only the last caller is woken,
    /// and it is also woken when [`Log::backpressure`] may have changed.
    pub fn poll_durable(
        &self,
        seen: WriteId,
        cx: &mut Context<'_>,
    ) -> Poll<Result<WriteId, Failure>> {
        let shared = self.shared();
        flusher::poll_as_owner(shared, cx);
        let durable = shared.writer.borrow().durable_write;
        if durable > seen {
            return Poll::Ready(Ok(durable));
        }
        if let Some(failure) = &*shared.failure.borrow() {
            return Poll::Ready(Err(failure.clone()));
        }
        shared.signals.owner.watch(cx);
        Poll::Pending
    }

    /// Reports an entry that is committed, durable here, and part of the owner's state. Every entry
    /// is reported, in order. One with a place becomes readable, as do the rows that the owner
    /// hands over.
    pub fn applied(&self, entry: &Entry, place: Option<StreamPosition>) {
        let shared = self.shared();
        shared.first_row_ahead.set(None);
        let had_room = shared.unwritten() < shared.limits.recent_items;
        (shared.owner).take_rows(&mut |row| shared.key_rows.borrow_mut().insert(row));
        let mut writer = shared.writer.borrow_mut();
        let replay_start = writer.replay_start().position;
        let position = writer.unapplied.apply(entry.index, entry.term);
        assert!(
            position < writer.durable.position,
            "entry {} is not durable",
            entry.index
        );
        shared.suffix.borrow_mut().note_applied(
            &shared.version.borrow(),
            entry.index,
            position,
            replay_start,
        );
        if let Some(place) = place {
            let item = Item::of(entry, place, position);
            shared.recent.borrow_mut().insert(item, Some(&entry.data));
        }
        if (had_room && shared.unwritten() >= shared.limits.recent_items)
            || writer.replay_start().position.segment != replay_start.segment
        {
            shared.signals.checkpointer.raise();
        }
    }

    /// Adds a row of the next entry to be applied, which is committed and durable here, so that the
    /// owner can index a large one in steps. They come in the order of their offsets. A row that
    /// recovery adds again counts once.
    pub fn add_row(&self, row: KeyRow) {
        let shared = self.shared();
        shared.first_row_ahead.update(|first| first.or(Some(row)));
        shared.key_rows.borrow_mut().insert(row);
        if shared.unwritten() == shared.limits.recent_items {
            shared.signals.checkpointer.raise();
        }
    }

    /// Whether to append more records now.
    pub fn backpressure(&self) -> Backpressure {
        self.backpressure_at(self.shared().unwritten())
    }

    /// The same, for records that add no rows to the key index.
    pub fn backpressure_without_rows(&self) -> Backpressure {
        self.backpressure_at(self.shared().recent.borrow().items)
    }

    fn backpressure_at(&self, unwritten: usize) -> Backpressure {
        let shared = self.shared();
        let (writer, limits) = (shared.writer.borrow(), &shared.limits);
        if shared.space.borrow().is_full {
            Backpressure::Full
        } else if writer.unflushed_bytes >= limits.unflushed_bytes
            || writer.stall.is_some()
            || unwritten >= 2 * limits.recent_items
            || shared.is_cleaner_behind.get()
        {
            Backpressure::Busy
        } else {
            Backpressure::Open
        }
    }

    /// Whether the log can take `bytes` of optional entries, and still keep within its size limit
    /// and leave enough of its reserve for mandatory ones.
    pub fn has_space_for_optional(&self, bytes: usize) -> bool {
        claims::has_space_for_optional(self.shared(), bytes as u64)
    }

    /// The bytes that count toward the size limit: the log's files, plus its next checkpoint or,
    /// while it is full, what is left of its reserve.
    pub fn claimed_bytes(&self) -> u64 {
        claims::claimed_bytes(self.shared(), 0)
    }

    /// About the memory that the summaries of its index runs take.
    pub fn index_bytes(&self) -> usize {
        self.shared().index_bytes()
    }

    /// Notes that the disk has just been written, maybe by another log. Long reads give way for a while.
    pub fn note_other_writes(&self) {
        let shared = self.shared();
        shared.read_traffic.note_other_write(shared.host.now());
    }

    /// As [`Log::read`], but only from memory: `None` if the first entry needed may not be there.
    pub fn read_tail(&self, stream: u64, from_offset: u64, bytes_max: usize) -> Option<Vec<Bytes>> {
        let found = self
            .shared()
            .recent
            .borrow()
            .read_cached(stream, from_offset, bytes_max);
        self.shared().count(|stats| match found {
            Some(_) => stats.tail_hits += 1,
            None => stats.tail_misses += 1,
        });
        found
    }

    /// The data of a stream's entries that end at or after `from_offset`, in order and verified.
    /// There is at least one if any exists, and more only within `bytes_max`.
    pub async fn read(
        &self,
        stream: u64,
        from_offset: u64,
        bytes_max: usize,
    ) -> Result<Vec<Bytes>, ReadError> {
        let cached = self
            .shared()
            .recent
            .borrow()
            .read_cached(stream, from_offset, bytes_max);
        match cached {
            Some(found) => Ok(found),
            None => self.shared().record_damage(
                entries::read(self.shared(), (stream, from_offset), bytes_max).await,
            ),
        }
    }

    /// As [`Log::read`] for many streams, whose entries share reads of the disk. Each gets the first
    /// one or more of the entries that it would get alone. Together they stay within `bytes_max`,
    /// but for the very first entry. The results may end early, though never before the first stream.
    pub async fn read_many(
        &self,
        reads: &[StreamRead],
        bytes_max: usize,
    ) -> Vec<Result<Vec<Bytes>, ReadError>> {
        merged::read(self.shared(), reads, bytes_max).await
    }

    /// The places of the first `count` entries of a stream that end at or after `from_offset`, or
    /// of a few thousand if `count` is more. It reads only the index.
    pub async fn places(
        &self,
        stream: u64,
        from_offset: u64,
        count: usize,
    ) -> Result<Vec<StreamPosition>, ReadError> {
        let sized = self.sized_places(stream, from_offset, count).await?;
        Ok(sized.into_iter().map(|(place, _)| place).collect())
    }

    /// As [`Log::places`], each with the length of its entry's data as it is stored now.
    pub async fn sized_places(
        &self,
        stream: u64,
        from_offset: u64,
        count: usize,
    ) -> Result<Vec<(StreamPosition, u32)>, ReadError> {
        let shared = self.shared();
        let items =
            shared.record_damage(entries::items(shared, (stream, from_offset), count).await)?;
        Ok(items.iter().map(|it| (it.place, it.data_bytes)).collect())
    }

    /// How far this log has compacted a stream.
    pub fn progress(&self, stream: u64) -> Progress {
        self.shared().progress(stream)
    }

    /// A counter that rises whenever compaction may have removed something that an earlier read
    /// gave.
    pub fn compaction_rewrites(&self) -> u64 {
        self.shared().stats.borrow().compaction_rewrites
    }

    /// The entries of a stream that hold `offsets`, which rise, each once and in order. There is at
    /// least one if any exists, and more only within `bytes_max`. If an entry was deleted, the next
    /// one is returned instead. Also returns how many of the offsets were dealt with.
    pub async fn read_each(
        &self,
        stream: u64,
        offsets: &[u64],
        bytes_max: usize,
    ) -> Result<(Vec<Bytes>, usize), ReadError> {
        let shared = self.shared();
        shared.record_damage(entries::read_each(shared, stream, offsets, bytes_max).await)
    }

    /// The first `count` rows of a key that have one of `orders`, in order. Their records may have
    /// been trimmed or compacted.
    pub async fn key_rows(
        &self,
        stream: u64,
        key: u128,
        orders: RangeInclusive<u64>,
        count: usize,
    ) -> Result<Vec<KeyRow>, ReadError> {
        let shared = self.shared();
        let keys = (stream, key, *orders.start())..=(stream, key, *orders.end());
        shared.record_damage(keys::first(shared, keys, count).await)
    }

    /// The row of a key that has the greatest order, as of the first poll.
    pub async fn last_key_row(&self, stream: u64, key: u128) -> Result<Option<KeyRow>, ReadError> {
        let shared = self.shared();
        shared.record_damage(keys::last(shared, stream, key).await)
    }

    /// Reads the entries of unordered streams that have one of `keys`, a stream and an offset, as
    /// far as the key `through`. It reads at least one if it may, and more only within `bytes_max`.
    pub async fn scan(
        &self,
        keys: RangeInclusive<(u64, u64)>,
        through: (u64, u64),
        bytes_max: usize,
    ) -> Result<Scanned, ReadError> {
        let shared = self.shared();
        shared.record_damage(ranges::scan(shared, keys, through, bytes_max).await)
    }

    /// Searches the entries of a stream that end at or after `from_offset`.
    pub async fn find(
        &self,
        stream: u64,
        from_offset: u64,
        query: Find,
    ) -> Result<Found, ReadError> {
        self.shared()
            .record_damage(find::find(self.shared(), (stream, from_offset), query).await)
    }

    /// The lowest index from which every applied entry can still be had from [`Log::entries`].
    pub fn first_index(&self) -> u64 {
        by_index::first_index(self.shared())
    }

    /// Consecutive applied entries from `from_index` on: at least one, and more only within
    /// `bytes_max`. None if that entry is not applied yet, or is before [`Log::first_index`].
    /// `is_current` says whether an index and a term belong to the log, or were voided.
    pub async fn entries(
        &self,
        from_index: u64,
        bytes_max: usize,
        is_current: &dyn Fn(u64, u64) -> bool,
    ) -> Result<Vec<Entry>, ReadError> {
        let shared = self.shared();
        shared.record_damage(by_index::entries(shared, from_index, bytes_max, is_current).await)
    }

    /// Asks the cleaner to leave the entries from `index` on readable by index. It holds back only
    /// the newest `bytes_max` of segments for that, and none while the lane is full.
    pub fn keep_from(&self, index: u64, bytes_max: u64) {
        self.shared().suffix.borrow_mut().keep = Some(Keep { index, bytes_max });
    }

    /// As [`Log::keep_from`], but independent of it and with no limit in bytes.
    pub fn pin_from(&self, index: Option<u64>) {
        self.shared().suffix.borrow_mut().hold = index;
    }

    /// A snapshot of the lane as of the last call of [`Log::applied`].
    pub fn export(&self) -> Export {
        Export::new(self.0.0.clone())
    }

    /// See [`LogOptions::memory_bytes`].
    pub fn memory_bytes(&self) -> usize {
        self.shared().options.memory_bytes
    }

    /// Counters and gauges for metrics.
    pub fn stats(&self) -> Stats {
        let (shared, version) = (self.shared(), self.shared().version());
        let writer = shared.writer.borrow();
        Stats {
            flushes: writer.flushes,
            written_bytes: writer.written_bytes,
            disk_bytes: shared.disk_bytes(),
            segments: version.segments.len() as u64,
            runs: version.runs.len() as u64,
            key_runs: version.key_runs.len() as u64,
            unflushed_bytes: writer.unflushed_bytes as u64,
            ..*shared.stats.borrow()
        }
    }

    /// Makes all that was appended durable and vouches for it, ends the background tasks, and takes
    /// a checkpoint if there is room for one. Call it once, after the last append.
    pub async fn close(&self) -> Result<(), Failure> {
        let shared = self.shared();
        if shared.phase.get() == Phase::Running {
            shared.phase.set(Phase::Draining);
            shared.signals.writer.raise();
            while !shared.is_halted() && !shared.writer.borrow().is_settled() {
                shared.signals.closer.take().await;
            }
            let is_settled = !shared.is_halted();
            self.stop_tasks().await;
            shared.phase.set(Phase::Closing);
            if !shared.is_halted() && checkpointer::is_behind(shared) {
                match checkpointer::write(shared).await {
                    Err(JobError::Sync(error)) => shared.fail(error),
                    Err(error) => tracing::warn!(%error, "closing without a last checkpoint"),
                    Ok(()) => {}
                }
            }
            shared.phase.set(Phase::Closed);
            // Every entry is durable, so a manifest that found no space has lost nothing.
            (shared.failure.borrow_mut()).take_if(|failure| is_settled && failure.0.is_full());
        }
        shared.failure.borrow().clone().map_or(Ok(()), Err)
    }

    /// Stops the log without a flush or a checkpoint, failed or not. Afterwards it starts no write,
    /// and its files may be removed or replaced. Use it in place of [`Log::close`].
    pub async fn abandon(&self) {
        self.stop_tasks().await;
        self.shared().phase.set(Phase::Closed);
    }

    async fn stop_tasks(&self) {
        let shared = self.shared();
        shared.phase.set(Phase::Stopping);
        shared.signals.notify_background();
        while shared.tasks_running.get() > 0 {
            shared.signals.closer.take().await;
        }
    }

    /// Removes the files of a log that is not open, or of an unfinished import. The directory stays,
    /// and need not exist.
    pub async fn destroy(disk: Rc<dyn Disk>, dir: PathBuf) -> Result<(), IoError> {
        match Dir::new(disk, dir, 0, 0).wipe().await {
            Err(JobError::Io(error) | JobError::Sync(error))
                if error.cause.kind() != ErrorKind::NotFound =>
            {
                Err(error)
            }
            _ => Ok(()),
        }
    }
}
