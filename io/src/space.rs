//! Accounts for a lane's disk space outside the manifest: the reserve, files being written, files
//! awaiting removal, and the pool of segments to recycle.

use std::any::Any;
use std::collections::VecDeque;
use std::ops::RangeInclusive;
use std::rc::{Rc, Weak};
use std::time::Duration;

use crate::dir::Name;
use crate::format::BLOCK;
use crate::manifest::{Segment, Version};

pub(crate) const RESERVE: Name = Name::Reserve(0);
/// Retention frees segments in bursts. Between these bounds, the pool keeps as many as the lane has
/// used in the last [`POOL_HORIZON`], so that a busy lane neither removes files nor makes them.
const POOL_SEGMENTS: RangeInclusive<usize> = 4..=32;
const POOL_HORIZON: Duration = Duration::from_secs(4);
const REMOVAL_WAIT_MAX: Duration = Duration::from_secs(30);

/// A file that the manifest has dropped.
pub(crate) struct Retired {
    pub name: Name,
    pub bytes: u64,
    pub initialized_bytes: u64,
    /// Alive while a reader may still use the file.
    pub readers: Weak<dyn Any>,
    pub at: Duration,
}

#[derive(Default)]
pub(crate) struct Space {
    pub is_full: bool,
    /// A flush or a background job found the disk full.
    pub needs_space: bool,
    /// While full, the size that the lane's files may reach for the sake of control entries.
    pub ceiling_bytes: u64,
    /// The size of its files, with the reserve, when it turned full.
    pub bytes_when_full: u64,
    pub reserve_bytes: u64,
    /// What the cleaner expects its unfinished outputs to reach.
    pub copying_bytes: u64,
    /// The same, for the merges of the indexes.
    pub merging_bytes: u64,
    /// The spare that is being prepared, until the manifest lists it, or what the reserve is growing by.
    pub preparing_bytes: u64,
    /// The file that is being removed.
    pub removing_bytes: u64,
    /// Bounded by the files that the manifest listed.
    pub retired: Vec<Retired>,
    /// The oldest is used first, so that no deleted record stays on disk for long.
    pub pool: VecDeque<Retired>,
    /// When each spare of the last [`POOL_HORIZON`] was made.
    pub spares_made: VecDeque<Duration>,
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

    /// Whether some file has waited so long that removals should go at full speed.
    pub fn is_backlogged(&self, now: Duration) -> bool {
        let is_overdue = |file: &Retired| now > file.at + REMOVAL_WAIT_MAX;
        (self.retired.iter()).any(|file| file.readers.strong_count() == 0 && is_overdue(file))
    }

    /// Queues for removal the files that `previous` lists and `next` does not.
    pub fn retire(&mut self, previous: &Version, next: &Version, at: Duration) {
        let mut push = |name, bytes, initialized_bytes, readers: Weak<dyn Any>| {
            self.retired.push(Retired {
                name,
                bytes,
                initialized_bytes,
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
                old.initialized_bytes.get(),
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
    pub fn recycle(
        &mut self,
        segment_bytes: u64,
        now: Duration,
        keeps_pool: bool,
    ) -> Option<Retired> {
        self.spares_made.retain(|at| now < *at + POOL_HORIZON);
        let pool_max = (self.spares_made.len()).clamp(*POOL_SEGMENTS.start(), *POOL_SEGMENTS.end());
        let is_free = |file: &Retired| file.readers.strong_count() == 0;
        let pool_max = if keeps_pool { pool_max } else { 0 };
        let surplus = self.pool.drain(pool_max.min(self.pool.len())..);
        // Time in the pool does not count as waiting for removal.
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
            self.pool.push_back(self.retired.swap_remove(at));
        }
        let at = self.retired.iter().position(is_free)?;
        Some(self.retired.swap_remove(at))
    }
}
