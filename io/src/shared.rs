//! The state that a log's handle, its readers and its background tasks share. One core owns all of
//! it, and no borrow is held across an await or a call to the owner.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::time::Duration;

use millrace_runtime::{Host, Mutex, Task, pace};

use crate::api::{LogOptions, Stats};
use crate::compaction::Progress;
use crate::dir::{Dir, Name};
use crate::error::{Failure, IoError, JobError, ReadError};
use crate::index::block_cache::BlockCache;
use crate::index::cursor::CachedReader;
use crate::index::item::Item;
use crate::index::keys;
use crate::index::keys::pending::Pending;
use crate::index::keys::row::KeyRow;
use crate::index::recent::Recent;
use crate::index::run::Fence;
use crate::index::spans::Spans;
use crate::limits::Limits;
use crate::liveness::Liveness;
use crate::manifest::{ManifestFiles, Version};
use crate::owner::Owner;
use crate::read::traffic::ReadTraffic;
use crate::signals::Signals;
use crate::space::Space;
use crate::suffix::Suffix;
use crate::writer::Writer;

const RETRY_PAUSE: Duration = Duration::from_millis(100);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Phase {
    Running,
    /// The last appends are being flushed and vouched for.
    Draining,
    /// Background tasks are ending.
    Stopping,
    /// They have ended, and the last checkpoint is being written.
    Closing,
    Closed,
}

pub(crate) struct Shared {
    pub host: Rc<dyn Host>,
    pub dir: Dir,
    pub options: LogOptions,
    pub limits: Limits,
    pub owner: Rc<dyn Owner>,
    pub writer: RefCell<Writer>,
    pub recent: RefCell<Recent>,
    pub blocks: RefCell<BlockCache<Item>>,
    pub spans: RefCell<Spans>,
    pub fences: RefCell<BlockCache<Fence>>,
    pub key_fences: RefCell<BlockCache<keys::run::Fence>>,
    pub key_rows: RefCell<Pending>,
    /// The first of those that were added ahead of their entry, until that is applied.
    pub first_row_ahead: Cell<Option<KeyRow>>,
    pub key_blocks: RefCell<BlockCache<u8>>,
    pub space: RefCell<Space>,
    pub version: RefCell<Rc<Version>>,
    /// What each of the version's checkpoints holds live, by checkpoint id, where that is known.
    pub liveness: RefCell<Vec<(u64, Rc<Liveness>)>>,
    pub manifest: ManifestFiles,
    pub committing: Mutex,
    pub next_id: Cell<u64>,
    pub phase: Cell<Phase>,
    pub failure: RefCell<Option<Failure>>,
    pub tasks_running: Cell<usize>,
    pub signals: Rc<Signals>,
    pub stats: RefCell<Stats>,
    /// The cleaner is so far behind that appends must wait.
    pub is_cleaner_behind: Cell<bool>,
    /// How much more was written than freed since the cleaner's debt passed its limit.
    pub cleaner_lag_bytes: Cell<u64>,
    pub suffix: RefCell<Suffix>,
    pub read_traffic: ReadTraffic,
}

impl Shared {
    pub fn version(&self) -> Rc<Version> {
        self.version.borrow().clone()
    }

    pub fn index_reader(&self) -> CachedReader<'_> {
        CachedReader {
            dir: &self.dir,
            cache: &self.blocks,
            fence_cache: &self.fences,
            spans: &self.spans,
        }
    }

    pub fn progress(&self, stream: u64) -> Progress {
        let version = self.version.borrow();
        version.progress.get(&stream).copied().unwrap_or_default()
    }

    /// How many items and rows wait for a checkpoint.
    pub fn unwritten(&self) -> usize {
        self.recent.borrow().items + self.key_rows.borrow().len()
    }

    pub fn new_id(&self) -> u64 {
        self.next_id.replace(self.next_id.get() + 1)
    }

    pub fn count(&self, update: impl FnOnce(&mut Stats)) {
        update(&mut self.stats.borrow_mut());
    }

    pub fn is_halted(&self) -> bool {
        matches!(self.phase.get(), Phase::Stopping | Phase::Closed)
            || self.failure.borrow().is_some()
    }

    pub fn check_running(&self) -> Result<(), JobError> {
        if self.is_halted() {
            Err(JobError::Halted)
        } else {
            Ok(())
        }
    }

    /// Gives way between two steps of a background job, which ends here if the log has halted.
    pub async fn pace(&self) -> Result<(), JobError> {
        pace().await;
        self.check_running()
    }

    /// Stops the log for good. The first cause is the one that is kept.
    pub fn fail(&self, error: IoError) {
        if self.failure.borrow().is_none() {
            tracing::error!(lane = self.options.lane, %error, "the log takes no more writes");
            self.failure.replace(Some(Failure(error)));
        }
        self.signals.notify_background();
        self.signals.owner.raise();
        self.signals.closer.raise();
    }

    /// Handles the error of a background job, and waits a little so that its retry cannot spin.
    pub async fn back_off(&self, job: &'static str, error: JobError) {
        match error {
            JobError::Halted => return,
            JobError::Sync(error) => return self.fail(error),
            JobError::Io(error) if error.is_full() => return self.ask_for_space().await,
            error => {
                self.count(|stats| {
                    stats.background_errors += 1;
                    stats.damaged_in_background += u64::from(matches!(error, JobError::Damaged(_)));
                });
                // Powers of two keep a lasting fault from flooding the log.
                if self.stats.borrow().background_errors.is_power_of_two() {
                    tracing::warn!(lane = self.options.lane, job, %error, "a background job failed and will be retried");
                }
            }
        }
        self.host.sleep(RETRY_PAUSE).await;
    }

    /// Tells the space manager that the disk is full. Returns the pause before a retry.
    pub fn ask_for_space(&self) -> Task<()> {
        self.space.borrow_mut().needs_space = true;
        self.signals.space.raise();
        self.host.sleep(RETRY_PAUSE)
    }

    /// Counts and logs the damage that a reader met.
    pub fn record_damage<T>(&self, result: Result<T, ReadError>) -> Result<T, ReadError> {
        if let Err(ReadError::Damaged(damage)) = &result {
            let mut stats = self.stats.borrow_mut();
            stats.damaged_reads += 1;
            // Powers of two keep a reader that retries from flooding the log.
            if stats.damaged_reads.is_power_of_two() {
                tracing::error!(%damage, count = stats.damaged_reads, "a read met damage");
            }
        }
        result
    }

    /// Removes a file that no manifest lists.
    pub async fn discard(&self, name: Name) {
        // After a failed commit the manifest on disk may list it after all.
        if self.failure.borrow().is_none() && self.phase.get() != Phase::Closed {
            // What stays is a leftover, which the next open removes.
            let _ = self.dir.remove(name).await;
        }
    }

    /// Makes an edit of the manifest durable, then visible, and retires the files that it drops.
    pub async fn commit(&self, edit: impl FnOnce(&mut Version)) -> Result<(), JobError> {
        let _turn = self.committing.lock().await;
        self.check_running()?;
        let mut next = Version::clone(&self.version());
        edit(&mut next);
        let manifest = next.to_manifest(self.next_id.get());
        let may_wait = || matches!(self.phase.get(), Phase::Running | Phase::Draining);
        let wait = || (may_wait() && !self.is_halted()).then(|| self.ask_for_space());
        let written = (self.manifest.write_or_wait(&self.dir, &manifest, wait)).await;
        if let Err(JobError::Sync(error)) = &written {
            self.fail(error.clone());
        }
        written?;
        let previous = self.version.replace(Rc::new(next));
        self.space
            .borrow_mut()
            .retire(&previous, &self.version(), self.host.now());
        self.forget_dropped_runs(&previous);
        self.signals.space.raise();
        self.signals.notify_mergers();
        Ok(())
    }

    fn forget_dropped_runs(&self, previous: &Version) {
        let version = self.version();
        let has_run = |id| version.runs.iter().any(|run| run.id == id);
        if !previous.runs.iter().all(|run| has_run(run.id)) {
            self.blocks.borrow_mut().keep_runs(has_run);
            self.fences.borrow_mut().keep_runs(has_run);
        }
        let has_key_run = |id| version.key_runs.iter().any(|run| run.id == id);
        if !previous.key_runs.iter().all(|run| has_key_run(run.id)) {
            self.key_blocks.borrow_mut().keep_runs(has_key_run);
            self.key_fences.borrow_mut().keep_runs(has_key_run);
        }
    }

    pub fn index_bytes(&self) -> usize {
        let version = self.version.borrow();
        let runs = version.runs.iter().map(|run| run.memory_bytes());
        let key_runs = version.key_runs.iter().map(|run| run.memory_bytes());
        runs.chain(key_runs).sum::<usize>()
            + self.fences.borrow().bytes()
            + self.key_fences.borrow().bytes()
    }

    pub fn disk_bytes(&self) -> u64 {
        self.version.borrow().bytes() + self.manifest.bytes() + self.space.borrow().unlisted_bytes()
    }

    /// Whether a flush was issued so lately that another is likely to follow.
    pub fn is_active(&self) -> bool {
        self.host.now() < self.writer.borrow().flushed_at + Duration::from_millis(50)
    }
}
