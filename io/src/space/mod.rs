//! The task that keeps the writer in segments, gives back files, and foresees a full disk.
//!
//! - Only this task makes the log's own segments, so their ids rise in the order of use.
//! - While the lane takes records it holds a reserve file. When space runs out it turns full and
//!   gives up the reserve, which then pays for control entries, checkpoints and cleaning.
//! - Where overwrites need space too, a refused one waits, and turns the lane full in the same way.
//! - It stops being full when a reserve and a whole spare fit again.

mod claims;

use std::any::Any;
use std::cell::Cell;
use std::collections::VecDeque;
use std::ops::RangeInclusive;
use std::rc::{Rc, Weak};
use std::time::Duration;

use futures_lite::future;
use millrace_runtime::Host;
use millrace_runtime::disk::Access;

use crate::api::LogOptions;
use crate::dir::{Dir, Name};
use crate::error::JobError;
use crate::format::{BLOCK, Link, Position};
use crate::manifest::{Origin, Segment, Version};
use crate::shared::{Limits, Shared};
use crate::writer::{OpenSegment, Stall};
use claims::{control_bytes, next_checkpoint_bytes, reserve_bytes};

pub(crate) use claims::{MergeClaim, can_spare, claimed_bytes, may_add};

pub(crate) const RESERVE: Name = Name::Reserve(0);
const PROBE: Name = Name::Reserve(1);
/// Retention frees segments in bursts. Between these bounds, the pool keeps as many as the lane has
/// used in the last [`POOL_HORIZON`], so that a busy lane neither removes files nor makes them.
const POOL_SEGMENTS: RangeInclusive<usize> = 4..=32;
const POOL_HORIZON: Duration = Duration::from_secs(4);
/// The pool is given back when the lane has not started a segment for this long.
const POOL_IDLE: Duration = Duration::from_secs(8);
const REMOVAL_PATIENCE: Duration = Duration::from_secs(30);
const SECOND: Duration = Duration::from_secs(1);
/// The size of a lane's first segment, and of those that take control entries on a full disk.
const SMALL_SEGMENT_BYTES: u64 = 1 << 20;

/// A file that the manifest has dropped.
struct Retired {
    name: Name,
    bytes: u64,
    warm_bytes: u64,
    /// Alive while a reader may still use the file.
    readers: Weak<dyn Any>,
    at: Duration,
}

#[derive(Default)]
pub(crate) struct Space {
    pub is_full: bool,
    /// A flush or a background job found the disk full.
    pub starved: bool,
    /// While full, the size that the lane's files may reach for the sake of control entries.
    ceiling_bytes: u64,
    /// The size of its files, with the reserve, when it turned full.
    bytes_when_full: u64,
    pub reserve_bytes: u64,
    /// What the cleaner expects its unfinished outputs to reach.
    pub copying_bytes: u64,
    /// The same, for the merges of the indexes.
    merging_bytes: u64,
    /// The spare that is being prepared, until the manifest lists it, or what the reserve is growing by.
    preparing_bytes: u64,
    /// The file that is being removed.
    removing_bytes: u64,
    /// Bounded by the files that the manifest listed.
    retired: Vec<Retired>,
    pool: Vec<Retired>,
    /// When each spare of the last [`POOL_HORIZON`] was made.
    spares_made: VecDeque<Duration>,
}

impl Space {
    pub fn with_reserve(reserve_bytes: u64) -> Self {
        Self {
            reserve_bytes,
            ..Self::default()
        }
    }

    pub fn unlisted_bytes(&self) -> u64 {
        self.reserve_bytes
            + self.copying_bytes
            + self.merging_bytes
            + self.preparing_bytes
            + self.removing_bytes
            + self
                .retired
                .iter()
                .chain(&self.pool)
                .map(|file| file.bytes)
                .sum::<u64>()
    }

    /// Whether some file has waited so long for its removal that it is time to hurry.
    fn is_backlogged(&self, now: Duration) -> bool {
        let is_overdue = |file: &Retired| now > file.at + REMOVAL_PATIENCE;
        (self.retired.iter()).any(|file| file.readers.strong_count() == 0 && is_overdue(file))
    }

    /// Takes over the files that `previous` lists and `next` does not.
    pub fn retire(&mut self, previous: &Version, next: &Version, at: Duration) {
        let mut push = |name, bytes, warm_bytes, readers: Weak<dyn Any>| {
            self.retired.push(Retired {
                name,
                bytes,
                warm_bytes,
                readers,
                at,
            });
        };
        for old in previous
            .segments
            .iter()
            .filter(|old| next.segment(old.id).is_none())
        {
            push(
                old.name(),
                old.bytes.get(),
                old.warm_bytes.get(),
                Rc::<Segment>::downgrade(old),
            );
        }
        for old in previous
            .runs
            .iter()
            .filter(|old| next.runs.iter().all(|run| run.id != old.id))
        {
            push(
                Name::Run(old.id),
                old.bytes,
                0,
                Rc::downgrade(&(old.clone() as Rc<dyn Any>)),
            );
        }
        for old in &previous.key_runs {
            if next.key_runs.iter().all(|run| run.id != old.id) {
                let readers = Rc::downgrade(&(old.clone() as Rc<dyn Any>));
                push(Name::Keys(old.id), old.bytes, 0, readers);
            }
        }
        for old in previous
            .checkpoints
            .iter()
            .filter(|old| !next.checkpoints.contains(old))
        {
            let bytes = old.bytes.next_multiple_of(BLOCK);
            push(Name::Checkpoint(old.id), bytes, 0, Weak::<()>::new());
        }
    }

    /// Moves what can be recycled to the pool, and returns a file that should be removed.
    fn sort_out(&mut self, shared: &Shared, keeps_pool: bool) -> Option<Retired> {
        let (segment_bytes, now) = (shared.limits.segment_bytes, shared.host.now());
        self.spares_made.retain(|at| now < *at + POOL_HORIZON);
        let pool_max = (self.spares_made.len()).clamp(*POOL_SEGMENTS.start(), *POOL_SEGMENTS.end());
        let is_free = |file: &Retired| file.readers.strong_count() == 0;
        let pool_max = if keeps_pool { pool_max } else { 0 };
        let surplus = self.pool.drain(pool_max.min(self.pool.len())..);
        // Its time in the pool was no wait for removal.
        (self.retired).extend(surplus.map(|file| Retired { at: now, ..file }));
        while self.pool.len() < pool_max {
            let fits = |file: &Retired| {
                matches!(file.name, Name::Segment(_)) && file.bytes == segment_bytes
            };
            let Some(at) = self
                .retired
                .iter()
                .position(|file| is_free(file) && fits(file))
            else {
                break;
            };
            self.pool.push(self.retired.swap_remove(at));
        }
        let at = self.retired.iter().position(is_free)?;
        Some(self.retired.swap_remove(at))
    }
}

/// Makes the file of an empty segment, new or recycled, durable under its name.
async fn prepare(dir: &Dir, segment: Segment) -> Result<OpenSegment, JobError> {
    let is_new = segment.file == segment.id;
    let handle = if is_new {
        let handle = dir.create(segment.name(), Access::WriteDurably).await?;
        handle.allocate(segment.bytes.get()).await?;
        handle
    } else {
        dir.open(segment.name(), Access::WriteDurably).await?
    };
    handle
        .write(0, &dir.header(segment.name(), segment.id, segment.nonce))
        .await?;
    if is_new {
        handle.sync_new().await?;
        dir.sync().await?;
    }
    Ok(OpenSegment {
        segment: Rc::new(segment),
        handle,
    })
}

/// Makes the small segment that a log starts in, and returns it with the place of its first flush.
pub(crate) async fn first_segment(
    host: &dyn Host,
    dir: &Dir,
    options: &LogOptions,
    id: u64,
) -> Result<(OpenSegment, Link), JobError> {
    let bytes = Limits::new(options).segment_bytes.min(SMALL_SEGMENT_BYTES);
    let first = prepare(dir, Segment::new(id, host.random(), Origin::Log, bytes)).await?;
    if options.zero_ahead {
        first.handle.zero(BLOCK, (bytes - BLOCK) as usize).await?;
        first.segment.warm_bytes.set(bytes);
    }
    Ok((
        first,
        Link {
            position: Position {
                segment: id,
                offset: BLOCK,
            },
            previous: 0,
        },
    ))
}

struct Keeper<'a> {
    shared: &'a Shared,
    probed_at: Cell<Duration>,
    stalled_at: Option<Duration>,
}

/// Whether space could be had. A full disk is an answer here, not an error.
fn fitted(result: Result<(), JobError>) -> Result<bool, JobError> {
    match result {
        Err(JobError::Io(error)) if error.is_full() => Ok(false),
        other => other.map(|()| true),
    }
}

impl Keeper<'_> {
    fn may_add(&self, bytes: u64) -> bool {
        may_add(self.shared, bytes)
    }

    fn reserve_wanted(&self) -> u64 {
        reserve_bytes(
            &self.shared.limits,
            self.shared.version().newer().bytes.max(BLOCK),
        )
    }

    async fn add_spare(&self, bytes: u64) -> Result<bool, JobError> {
        let shared = self.shared;
        let id = shared.new_id();
        let recycled = shared.space.borrow_mut().pool.pop();
        let (file, bytes, warm_bytes) = match recycled {
            Some(Retired {
                name: Name::Segment(file),
                bytes,
                warm_bytes,
                ..
            }) => (file, bytes, warm_bytes),
            _ => (id, bytes, 0),
        };
        shared.space.borrow_mut().preparing_bytes = bytes;
        let segment = Segment {
            file,
            warm_bytes: Cell::new(warm_bytes),
            ..Segment::new(id, shared.host.random(), Origin::Log, bytes)
        };
        let added = async {
            let spare = prepare(&shared.dir, segment).await?;
            self.list_spare(&spare).await?;
            shared.writer.borrow_mut().spares.push_back(spare);
            (shared.space.borrow_mut().spares_made).push_back(shared.host.now());
            shared.count(|stats| stats.recycled_segments += u64::from(file != id));
            shared.signals.writer.raise();
            shared.signals.zeroer.raise();
            Ok(())
        }
        .await;
        if added.is_err() {
            shared.discard(Name::Segment(file)).await;
        }
        shared.space.borrow_mut().preparing_bytes = 0;
        fitted(added)
    }

    /// A commit may wait for space, which only this task can give back.
    async fn list_spare(&self, spare: &OpenSegment) -> Result<(), JobError> {
        let (shared, is_committing) = (self.shared, Cell::new(true));
        let commit = async {
            let add = |version: &mut Version| version.add_segment(spare.segment.clone());
            let committed = shared.commit(add).await;
            is_committing.set(false);
            shared.signals.space.raise();
            committed
        };
        let relieve = async {
            while is_committing.get() {
                if std::mem::take(&mut shared.space.borrow_mut().starved) {
                    // A file that cannot be removed now is tried again by a later step.
                    drop(self.run_short().await);
                } else {
                    shared.signals.space.take().await;
                }
            }
        };
        future::zip(commit, relieve).await.0
    }

    /// Gives back a file that is not needed, or else turns the lane full.
    async fn run_short(&self) -> Result<(), JobError> {
        if self.give_back().await? {
            return Ok(());
        }
        let shared = self.shared;
        if !shared.space.borrow().is_full {
            tracing::warn!(
                lane = shared.options.lane,
                "out of space: this node takes no records until some is freed"
            );
            let bytes = shared.disk_bytes();
            let space = &mut *shared.space.borrow_mut();
            (space.is_full, space.bytes_when_full) = (true, bytes);
            space.ceiling_bytes = bytes + control_bytes(&shared.limits) - space.reserve_bytes;
            shared.signals.owner.raise();
        }
        let released = self.release_reserve().await;
        self.probed_at.set(shared.host.now());
        shared.signals.notify_background();
        released
    }

    async fn add_whole_spare(&self) -> Result<bool, JobError> {
        let bytes = self.shared.limits.segment_bytes;
        let is_pooled = !self.shared.space.borrow().pool.is_empty();
        Ok((is_pooled || self.may_add(bytes)) && self.add_spare(bytes).await?)
    }

    async fn grow_active(&self, bytes: u64) -> Result<bool, JobError> {
        let active = self.shared.writer.borrow().active.clone();
        if !fitted(active.handle.allocate(bytes).await.map_err(JobError::Io))? {
            return Ok(false);
        }
        active.handle.sync().await?;
        active.segment.bytes.set(bytes);
        self.shared.signals.writer.raise();
        Ok(true)
    }

    async fn hold(&self, name: Name, bytes: u64) -> Result<bool, JobError> {
        let dir = &self.shared.dir;
        let held = async {
            let handle = match dir.open(name, Access::Write).await {
                Ok(handle) => handle,
                Err(_) => dir.create(name, Access::Write).await?,
            };
            Ok(handle.allocate(bytes).await?)
        };
        fitted(held.await)
    }

    async fn top_up_reserve(&self) -> Result<bool, JobError> {
        let (wanted, held) = (
            self.reserve_wanted(),
            self.shared.space.borrow().reserve_bytes,
        );
        if held < wanted {
            if !self.may_add(wanted - held) {
                return Ok(false);
            }
            self.shared.space.borrow_mut().preparing_bytes = wanted - held;
            let fits = self.hold(RESERVE, wanted).await;
            self.shared.space.borrow_mut().preparing_bytes = 0;
            if !fits? {
                return Ok(false);
            }
            self.shared.space.borrow_mut().reserve_bytes = wanted;
        }
        Ok(true)
    }

    async fn release_reserve(&self) -> Result<(), JobError> {
        self.shared.dir.remove(RESERVE).await?;
        self.shared.space.borrow_mut().reserve_bytes = 0;
        Ok(())
    }

    /// The next job of a lane that takes records. Returns whether there was one.
    async fn provide(&self) -> Result<bool, JobError> {
        let shared = self.shared;
        let (spares, stall, is_hurried) = {
            let writer = shared.writer.borrow();
            (writer.spares.len(), writer.stall, writer.is_hurried)
        };
        let starved = std::mem::take(&mut shared.space.borrow_mut().starved);
        let provided = if starved || !self.top_up_reserve().await? {
            false
        } else if let Some(bytes) = self.growth_wanted(stall) {
            let more_bytes = bytes - shared.writer.borrow().active.segment.bytes.get();
            self.may_add(more_bytes) && self.grow_active(bytes).await?
        } else if spares == 0 {
            self.add_whole_spare().await?
        } else if spares == 1 && is_hurried {
            shared.writer.borrow_mut().is_hurried = false;
            return self.add_whole_spare().await;
        } else {
            return Ok(false);
        };
        if !provided {
            self.run_short().await?;
        }
        Ok(true)
    }

    fn growth_wanted(&self, stall: Option<Stall>) -> Option<u64> {
        let Some(Stall::TooSmall(bytes)) = stall else {
            return None;
        };
        (bytes > self.shared.writer.borrow().active.segment.bytes.get()).then_some(bytes)
    }

    /// The next job of a full lane. Returns whether there was one.
    async fn make_do(&mut self) -> Result<bool, JobError> {
        let (shared, now) = (self.shared, self.shared.host.now());
        let (spares, stall) = {
            let writer = shared.writer.borrow();
            (writer.spares.len(), writer.stall)
        };
        if self.give_back().await? {
            return Ok(true);
        }
        if now >= self.probed_at.get() + SECOND / 2 {
            self.probed_at.set(now);
            shared.space.borrow_mut().starved = false;
            let recovered = self.try_to_recover().await;
            if matches!(recovered, Ok(true)) {
                tracing::info!(
                    lane = shared.options.lane,
                    "there is space again: records are accepted"
                );
                let mut space = shared.space.borrow_mut();
                (space.is_full, space.starved) = (false, false);
                shared.signals.owner.raise();
                return Ok(true);
            }
            self.release_reserve().await?;
            recovered?;
        }
        if let Some(bytes) = self.growth_wanted(stall) {
            return self.grow_active(bytes).await;
        }
        // The ceiling leaves room for the checkpoints that will free these segments. It yields in
        // the end, since the entry that is waiting may be the order to delete something.
        self.stalled_at = stall.map(|_| self.stalled_at.unwrap_or(now));
        let bytes = shared.limits.segment_bytes.min(SMALL_SEGMENT_BYTES);
        let is_overdue = self.stalled_at.is_some_and(|since| now >= since + SECOND);
        let is_allowed = shared.disk_bytes() + bytes <= shared.space.borrow().ceiling_bytes;
        // A lane that started over the size limit has no reserve's place under it.
        let may = || is_overdue || (is_allowed && (stall.is_some() || self.may_add(bytes)));
        Ok(spares == 0 && may() && self.add_spare(bytes).await?)
    }

    async fn try_to_recover(&self) -> Result<bool, JobError> {
        let limits = &self.shared.limits;
        let has_spare = {
            let writer = self.shared.writer.borrow();
            writer
                .spares
                .iter()
                .any(|spare| spare.segment.bytes.get() >= limits.segment_bytes)
        };
        let spare_bytes = if has_spare { 0 } else { limits.segment_bytes };
        // The margin is for other full lanes, whose released reserves are part of the free space.
        let margin_bytes = control_bytes(limits).next_multiple_of(BLOCK);
        let last_bytes = self.shared.version().newer().bytes.max(BLOCK);
        let checkpoint_bytes = next_checkpoint_bytes(limits, last_bytes);
        if !self.may_add(self.reserve_wanted() + spare_bytes + margin_bytes + checkpoint_bytes)
            || !self.top_up_reserve().await?
        {
            return Ok(false);
        }
        let fits = self.hold(PROBE, spare_bytes + margin_bytes).await;
        self.shared.dir.remove(PROBE).await?;
        Ok(fits? && (has_spare || self.add_whole_spare().await?))
    }

    /// Removes one file that is no longer needed, or is in the pool. Returns whether there was one.
    async fn give_back(&self) -> Result<bool, JobError> {
        let file = self.shared.space.borrow_mut().sort_out(self.shared, false);
        match file {
            Some(file) => self.remove(file, false).await.map(|()| true),
            None => Ok(false),
        }
    }

    async fn remove(&self, file: Retired, is_gentle: bool) -> Result<(), JobError> {
        self.shared.space.borrow_mut().removing_bytes = file.bytes;
        let removed = match is_gentle {
            true => self.shared.dir.remove_gently(file.name).await,
            false => self.shared.dir.remove(file.name).await,
        };
        let mut space = self.shared.space.borrow_mut();
        space.removing_bytes = 0;
        if removed.is_err() {
            space.retired.push(file);
        }
        Ok(removed?)
    }

    /// A removal can take seconds, and the writer must not run out of segments meanwhile.
    async fn remove_while_supplying(&self, file: Retired) -> Result<(), JobError> {
        let (shared, is_removing) = (self.shared, Cell::new(true));
        let remove = async {
            let is_gentle =
                shared.is_active() && !shared.space.borrow().is_backlogged(shared.host.now());
            let removed = self.remove(file, is_gentle).await;
            is_removing.set(false);
            shared.signals.space.raise();
            removed
        };
        let supply = async {
            while is_removing.get() && !shared.is_halted() {
                self.fill_pool();
                if !shared.writer.borrow().spares.is_empty() {
                    shared.signals.space.take().await;
                } else if !self.add_whole_spare().await? {
                    break;
                }
            }
            Ok(())
        };
        let (removed, supplied) = future::zip(remove, supply).await;
        // A failed sync is among the errors of the second, and must not be lost.
        supplied.and(removed)
    }

    fn fill_pool(&self) {
        let mut space = self.shared.space.borrow_mut();
        let unwanted = space.sort_out(self.shared, true);
        space.retired.extend(unwanted);
    }

    async fn step(&mut self) -> Result<bool, JobError> {
        let shared = self.shared;
        if shared.space.borrow().is_full {
            return self.make_do().await;
        }
        // Recycling comes before anything that could make a new file.
        self.fill_pool();
        if self.provide().await? {
            return Ok(true);
        }
        let keeps_pool = shared.host.now() < shared.writer.borrow().rolled_at + POOL_IDLE;
        let file = shared.space.borrow_mut().sort_out(shared, keeps_pool);
        match file {
            Some(file) => self.remove_while_supplying(file).await.map(|()| true),
            None => Ok(false),
        }
    }
}

pub(crate) async fn run(shared: Rc<Shared>) {
    let mut keeper = Keeper {
        shared: &shared,
        probed_at: Cell::default(),
        stalled_at: None,
    };
    while !shared.is_halted() {
        match keeper.step().await {
            Ok(true) => {}
            Ok(false) => {
                // Readers let go without a word, and nearly always at once.
                let now = shared.host.now();
                if shared
                    .space
                    .borrow()
                    .retired
                    .iter()
                    .any(|file| now < file.at + SECOND)
                {
                    future::or(shared.signals.space.take(), shared.host.sleep(SECOND / 200)).await;
                } else {
                    shared.signals.space.take().await;
                }
            }
            Err(error) => shared.put_off("prepare a segment", error).await,
        }
    }
}
