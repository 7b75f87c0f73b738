//! One pass of compaction.
//!
//! It maps the keys of the uncompacted records until the map is full, then rewrites every segment
//! that holds its streams up to there, in no order. Progress is stored only when all are done. A
//! tombstone or a marker is dropped only below stored progress, so no record that it voids can
//! outlive it.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use super::aborted::Aborted;
use super::key_map::KeyMap;
use super::ledger::Ledger;
use super::walk::Walk;
use crate::api::Entry;
use crate::compaction::{Progress, RecordKey, Retained, Role};
use crate::error::JobError;
use crate::index::item::Item;
use crate::shared::Shared;

/// Bounds the search for spent markers. Only a stream whose commits have no markers, as release
/// 0.1.0 left them, has more producers without one than can be open at once.
const PRODUCERS_MAX: usize = 1 << 16;

/// What a pass is to do with one stream.
#[derive(Clone, Copy)]
pub(super) struct Job {
    pub stream: u64,
    pub start_offset: u64,
    /// The cleaner may touch every entry below this.
    pub end_offset: u64,
    pub tombstone_end: u64,
    pub done: Progress,
}

impl Job {
    /// The first offset that is not compacted yet.
    pub fn first_offset(&self) -> u64 {
        self.done.clean_offset.max(self.start_offset)
    }
}

/// One stream's part in a pass.
pub(super) struct StreamPass {
    /// Tombstones and markers below this offset may go.
    expired_end: u64,
    /// The pass looks into the entries that end below this.
    end_offset: u64,
    aborted: Aborted,
    /// The expired markers of commits that will have no record left, in order.
    spent_markers: Vec<u64>,
    pub mapped_bytes: u64,
    /// What to store when the pass is done.
    pub progress: Progress,
}

pub(super) struct Pass {
    /// The segments still to be rewritten.
    pub inputs: BTreeSet<u64>,
    pub streams: BTreeMap<u64, StreamPass>,
    /// It ran out of memory, so another pass must follow.
    pub is_full: bool,
    pub started: Duration,
    map: KeyMap,
    /// How many more aborts and markers it may note.
    transactions_left: usize,
}

impl StreamPass {
    fn drops(&self, map: &KeyMap, stream: u64, record: RecordKey<'_>) -> bool {
        let has_expired = record.is_tombstone && record.offset < self.expired_end;
        (record.key).is_some_and(|key| has_expired || map.has_later(stream, key, record.offset))
    }

    /// Notes a tombstone or a marker that stays.
    fn note_kept(&mut self, offset: u64) {
        if (self.expired_end..self.progress.clean_offset).contains(&offset) {
            let first = self.progress.first_unexpired.get_or_insert(offset);
            *first = offset.min(*first);
        }
    }
}

impl Pass {
    pub async fn new(shared: &Shared, keys: u64) -> Result<Self, JobError> {
        Ok(Self {
            inputs: BTreeSet::new(),
            streams: BTreeMap::new(),
            is_full: false,
            started: shared.host.now(),
            map: KeyMap::new(shared, keys).await?,
            transactions_left: (shared.options.memory_bytes / 4096).max(4),
        })
    }

    /// Returns false if the stream lies partly in a damaged segment.
    pub async fn add(
        &mut self,
        shared: &Shared,
        ledger: &mut Ledger,
        job: Job,
    ) -> Result<bool, JobError> {
        let is_usable = |id| (ledger.accounts.get(id)).is_some_and(|it| it.is_usable(self.started));
        let mut segments = segments_of(shared, &job, job.end_offset).await?;
        if !segments.iter().all(is_usable) {
            return Ok(false);
        }
        let (dirty, count_max) = (job.first_offset()..job.end_offset, self.transactions_left);
        let (aborted, end_offset) =
            Aborted::find(shared, ledger, job.stream, dirty, count_max).await?;
        self.transactions_left = self.transactions_left.saturating_sub(aborted.len());
        let mut work = StreamPass {
            expired_end: job.tombstone_end.min(job.done.clean_offset),
            end_offset,
            aborted,
            spent_markers: Vec::new(),
            mapped_bytes: 0,
            progress: Progress {
                clean_offset: end_offset,
                ..Progress::default()
            },
        };
        self.map_keys(shared, ledger, &job, &mut work).await?;
        if job.done.has_commits {
            self.find_spent_markers(shared, ledger, &job, &mut work)
                .await?;
        }
        self.is_full |= self.transactions_left == 0;
        if work.end_offset < job.end_offset {
            segments = segments_of(shared, &job, work.end_offset).await?;
        }
        if let Some(last_offset) = work.end_offset.checked_sub(1) {
            let mut recent = shared.recent.borrow_mut();
            recent.evict_through((job.stream, last_offset));
        }
        self.inputs.extend(segments);
        self.streams.insert(job.stream, work);
        Ok(true)
    }

    async fn map_keys(
        &mut self,
        shared: &Shared,
        ledger: &mut Ledger,
        job: &Job,
        work: &mut StreamPass,
    ) -> Result<(), JobError> {
        let owner = shared.owner.compactable();
        let mut walk = Walk::new(shared, job.stream, job.first_offset()..work.end_offset);
        while let Some(entries) = walk.entries(ledger).await? {
            for (item, entry) in entries {
                let mut refused = None;
                let role = owner.role(&entry.data);
                if !matches!(role, Role::Marker { .. })
                    && !work.aborted.has(role, item.place.last_offset)
                {
                    // An entry that the owner cannot read supersedes nothing, and is kept whole.
                    let _ = owner
                        .keys(&entry.data, &mut |record| {
                            if let Some(key) = record.key
                                && refused.is_none()
                                && record.offset >= job.done.clean_offset
                                && !self.map.insert(job.stream, key, record.offset)
                            {
                                refused = Some(record.offset);
                            }
                        })
                        .await;
                }
                if let Some(offset) = refused {
                    work.progress.clean_offset = offset;
                    work.end_offset = item.place.last_offset + 1;
                    self.is_full = true;
                    return Ok(());
                }
                work.mapped_bytes += item.stored_bytes();
                shared.pace().await?;
            }
        }
        Ok(())
    }

    /// The rewrite meets a marker and its records in any order, so this looks at them in advance.
    async fn find_spent_markers(
        &mut self,
        shared: &Shared,
        ledger: &mut Ledger,
        job: &Job,
        work: &mut StreamPass,
    ) -> Result<(), JobError> {
        let owner = shared.owner.compactable();
        // For each producer, its last entry with a record that stays.
        let mut last_kept = BTreeMap::new();
        let mut walk = Walk::new(shared, job.stream, job.start_offset..work.expired_end);
        while let Some(entries) = walk.entries(ledger).await? {
            for (item, entry) in entries {
                let offset = item.place.last_offset;
                match owner.role(&entry.data) {
                    Role::Plain => {}
                    Role::Transactional { producer } => {
                        let mut stays = false;
                        let read = owner
                            .keys(&entry.data, &mut |record| {
                                stays = stays || !work.drops(&self.map, job.stream, record);
                            })
                            .await;
                        if stays || read.is_err() {
                            last_kept.insert(producer, offset);
                        }
                        if last_kept.len() > PRODUCERS_MAX {
                            last_kept.pop_first();
                        }
                    }
                    Role::Marker {
                        producer,
                        first_offset,
                        is_abort,
                    } => {
                        let kept = last_kept.remove(&producer);
                        if !is_abort && kept.is_none_or(|kept| kept < first_offset) {
                            if self.transactions_left == 0 && !work.spent_markers.is_empty() {
                                work.expired_end = offset;
                                return Ok(());
                            }
                            self.transactions_left = self.transactions_left.saturating_sub(1);
                            work.spent_markers.push(offset);
                        }
                    }
                }
                shared.pace().await?;
            }
        }
        Ok(())
    }

    /// Removes the compacted records from an entry. Returns whether anything is left.
    pub async fn filter(&mut self, shared: &Shared, item: &Item, entry: &mut Entry) -> bool {
        let (stream, offset) = item.key();
        let Some(work) = (self.streams.get_mut(&stream)).filter(|work| offset < work.end_offset)
        else {
            return true;
        };
        let owner = shared.owner.compactable();
        let mut dropped = 0;
        let retained = match owner.role(&entry.data) {
            Role::Marker { is_abort, .. } => {
                let is_spent = is_abort || work.spent_markers.binary_search(&offset).is_ok();
                if offset < work.expired_end && is_spent {
                    Ok(Retained::Nothing)
                } else {
                    work.note_kept(offset);
                    work.progress.has_commits |= !is_abort;
                    Ok(Retained::All)
                }
            }
            role if work.aborted.has(role, offset) => Ok(Retained::Nothing),
            _ => {
                owner
                    .retain(&entry.data, &mut |record| {
                        let goes = work.drops(&self.map, stream, record);
                        if !goes && record.is_tombstone && record.key.is_some() {
                            work.note_kept(record.offset);
                        }

                        dropped += u64::from(goes);
                        !goes
                    })
                    .await
            }
        };
        let is_kept = match retained {
            Ok(Retained::All) | Err(_) => {
                dropped = 0;
                true
            }
            Ok(Retained::Nothing) => false,
            Ok(Retained::Part(data)) => {
                entry.data = data;
                true
            }
        };
        shared.count(|stats| stats.compacted_records += dropped);
        work.progress.clean_bytes += if is_kept { entry.data.len() as u64 } else { 0 };
        is_kept
    }
}

/// The segments that hold a job's stream below `end_offset`.
async fn segments_of(
    shared: &Shared,
    job: &Job,
    end_offset: u64,
) -> Result<BTreeSet<u64>, JobError> {
    let mut walk = Walk::new(shared, job.stream, job.start_offset..end_offset);
    let mut segments = BTreeSet::new();
    while let Some(items) = walk.items().await? {
        segments.extend(items.iter().map(|item| item.position.segment));
    }
    Ok(segments)
}
