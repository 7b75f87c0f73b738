//! The task that prepares segments for the writer, removes files, and handles a full disk.
//!
//! - Only this task makes the log's own segments, so their ids rise in the order of use.
//! - While the lane takes records it holds a reserve file. When space runs out the lane becomes
//!   full and deletes that file, which leaves space for control entries, checkpoints and cleaning.
//! - On a copy-on-write file system, a refused overwrite waits and makes the lane full too.
//! - The lane stops being full when a reserve and a whole spare segment fit again.

use std::cell::Cell;
use std::rc::Rc;
use std::time::Duration;

use futures_lite::future;
use millrace_runtime::disk::Access;

use crate::claims::{claimed_unless_full, may_add, reserve_wanted};
use crate::dir::Name;
use crate::error::JobError;
use crate::format::BLOCK;
use crate::manifest::{Origin, Segment, Version};
use crate::open_segment::{OpenSegment, prepare};
use crate::shared::Shared;
use crate::space::{RESERVE, Retired};
use crate::writer::Stall;

const PROBE: Name = Name::Reserve(1);

/// The pool is given back when the lane has not started a segment for this long.
const POOL_IDLE: Duration = Duration::from_secs(8);

const SECOND: Duration = Duration::from_secs(1);

struct SpaceManager<'a> {
    shared: &'a Shared,
    probed_at: Cell<Duration>,
    stalled_at: Option<Duration>,
}

/// Maps success to `true` and a full disk to `false`.
fn found_space(result: Result<(), JobError>) -> Result<bool, JobError> {
    match result {
        Err(JobError::Io(error)) if error.is_full() => Ok(false),
        other => other.map(|()| true),
    }
}

impl SpaceManager<'_> {
    fn may_add(&self, bytes: u64) -> bool {
        may_add(self.shared, bytes)
    }

    async fn add_spare(&self, bytes: u64) -> Result<bool, JobError> {
        let shared = self.shared;
        let id = shared.new_id();
        let recycled = shared.space.borrow_mut().pool.pop_front();
        let (file, bytes, initialized_bytes) = match recycled {
            Some(Retired {
                name: Name::Segment(file),
                bytes,
                initialized_bytes,
                ..
            }) => (file, bytes, initialized_bytes),
            _ => (id, bytes, 0),
        };
        shared.space.borrow_mut().preparing_bytes = bytes;
        let segment = Segment {
            file,
            initialized_bytes: Cell::new(initialized_bytes),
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
        found_space(added)
    }

    /// A commit may wait for space, which only this task can free.
    async fn list_spare(&self, spare: &OpenSegment) -> Result<(), JobError> {
        let (shared, is_committing) = (self.shared, Cell::new(true));
        let commit = async {
            let add = |version: &mut Version| version.add_segment(spare.segment.clone());
            let committed = shared.commit(add).await;
            is_committing.set(false);
            shared.signals.space.raise();
            committed
        };
        let free_space = async {
            while is_committing.get() {
                if std::mem::take(&mut shared.space.borrow_mut().needs_space) {
                    // A file that cannot be removed now is tried again by a later step.
                    drop(self.handle_out_of_space().await);
                } else {
                    shared.signals.space.take().await;
                }
            }
        };
        future::zip(commit, free_space).await.0
    }

    /// Removes a file that is not needed, or else marks the lane full.
    async fn handle_out_of_space(&self) -> Result<(), JobError> {
        if self.remove_one_file().await? {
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
            space.ceiling_bytes = bytes + shared.limits.control_bytes() - space.reserve_bytes;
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
        if !found_space(active.handle.allocate(bytes).await.map_err(JobError::Io))? {
            return Ok(false);
        }
        active.handle.sync().await?;
        active.segment.bytes.set(bytes);
        self.shared.signals.writer.raise();
        Ok(true)
    }

    async fn preallocate(&self, name: Name, bytes: u64) -> Result<bool, JobError> {
        let dir = &self.shared.dir;
        let allocated = async {
            let handle = match dir.open(name, Access::Write).await {
                Ok(handle) => handle,
                Err(_) => dir.create(name, Access::Write).await?,
            };
            Ok(handle.allocate(bytes).await?)
        };
        found_space(allocated.await)
    }

    async fn top_up_reserve(&self) -> Result<bool, JobError> {
        let (wanted, allocated) = (
            reserve_wanted(self.shared),
            self.shared.space.borrow().reserve_bytes,
        );
        if allocated < wanted {
            if !self.may_add(wanted - allocated) {
                return Ok(false);
            }
            self.shared.space.borrow_mut().preparing_bytes = wanted - allocated;
            let fits = self.preallocate(RESERVE, wanted).await;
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
    async fn supply_writer(&self) -> Result<bool, JobError> {
        let shared = self.shared;
        let (spares, stall, is_rolling_fast) = {
            let writer = shared.writer.borrow();
            (writer.spares.len(), writer.stall, writer.is_rolling_fast)
        };
        let needs_space = std::mem::take(&mut shared.space.borrow_mut().needs_space);
        let had_space = if needs_space || !self.top_up_reserve().await? {
            false
        } else if let Some(bytes) = self.growth_wanted(stall) {
            let more_bytes = bytes - shared.writer.borrow().active.segment.bytes.get();
            self.may_add(more_bytes) && self.grow_active(bytes).await?
        } else if spares == 0 {
            self.add_whole_spare().await?
        } else if spares == 1 && is_rolling_fast {
            shared.writer.borrow_mut().is_rolling_fast = false;
            return self.add_whole_spare().await;
        } else {
            return Ok(false);
        };
        if !had_space {
            self.handle_out_of_space().await?;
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
    async fn step_while_full(&mut self) -> Result<bool, JobError> {
        let (shared, now) = (self.shared, self.shared.host.now());
        let (spares, stall) = {
            let writer = shared.writer.borrow();
            (writer.spares.len(), writer.stall)
        };
        if self.remove_one_file().await? {
            return Ok(true);
        }
        if now >= self.probed_at.get() + SECOND / 2 {
            self.probed_at.set(now);
            shared.space.borrow_mut().needs_space = false;
            let recovered = self.try_to_recover().await;
            if matches!(recovered, Ok(true)) {
                tracing::info!(
                    lane = shared.options.lane,
                    "there is space again: records are accepted"
                );
                let mut space = shared.space.borrow_mut();
                (space.is_full, space.needs_space) = (false, false);
                shared.signals.owner.raise();
                return Ok(true);
            }
            self.release_reserve().await?;
            recovered?;
        }
        if let Some(bytes) = self.growth_wanted(stall) {
            return self.grow_active(bytes).await;
        }
        // The ceiling leaves space for the checkpoints that will free these segments. It is ignored
        // after a stall of a second, since the waiting entry may be an order to delete data.
        self.stalled_at = stall.map(|_| self.stalled_at.unwrap_or(now));
        let bytes = shared.limits.small_segment_bytes();
        let is_overdue = self.stalled_at.is_some_and(|since| now >= since + SECOND);
        let is_allowed = shared.disk_bytes() + bytes <= shared.space.borrow().ceiling_bytes;
        // A lane that started over the size limit never had a reserve counted under that limit.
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
        let margin_bytes = limits.control_bytes().next_multiple_of(BLOCK);
        let more_bytes = reserve_wanted(self.shared) + spare_bytes + margin_bytes;
        if !(self.shared.options.may_grow)(claimed_unless_full(self.shared, more_bytes))
            || !self.top_up_reserve().await?
        {
            return Ok(false);
        }
        let fits = self.preallocate(PROBE, spare_bytes + margin_bytes).await;
        self.shared.dir.remove(PROBE).await?;
        Ok(fits? && (has_spare || self.add_whole_spare().await?))
    }

    /// Removes one file that is no longer needed, or is in the pool. Returns whether there was one.
    async fn remove_one_file(&self) -> Result<bool, JobError> {
        let file = self.recycle(false);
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

    /// See [`Space::recycle`](crate::space::Space::recycle).
    fn recycle(&self, keeps_pool: bool) -> Option<Retired> {
        let (segment_bytes, now) = (self.shared.limits.segment_bytes, self.shared.host.now());
        let mut space = self.shared.space.borrow_mut();
        space.recycle(segment_bytes, now, keeps_pool)
    }

    fn fill_pool(&self) {
        let unwanted = self.recycle(true);
        self.shared.space.borrow_mut().retired.extend(unwanted);
    }

    async fn step(&mut self) -> Result<bool, JobError> {
        let shared = self.shared;
        if shared.space.borrow().is_full {
            return self.step_while_full().await;
        }
        // Recycling comes before anything that could make a new file.
        self.fill_pool();
        if self.supply_writer().await? {
            return Ok(true);
        }
        let keeps_pool = shared.host.now() < shared.writer.borrow().rolled_at + POOL_IDLE;
        let file = self.recycle(keeps_pool);
        match file {
            Some(file) => self.remove_while_supplying(file).await.map(|()| true),
            None => Ok(false),
        }
    }
}

pub(crate) async fn run(shared: Rc<Shared>) {
    let mut manager = SpaceManager {
        shared: &shared,
        probed_at: Cell::default(),
        stalled_at: None,
    };
    while !shared.is_halted() {
        match manager.step().await {
            Ok(true) => {}
            Ok(false) => {
                // Nothing signals that a reader has released a file, so poll briefly.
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
            Err(error) => shared.back_off("prepare a segment", error).await,
        }
    }
}
