//! Compaction: keeps only the latest record of each key.
//!
//! A pass maps the keys of the uncompacted records until the map is full, then rewrites every
//! segment that holds its streams up to there. Progress is stored only when all of them are done,
//! and a tombstone is dropped only below stored progress, so no older value can outlive it.

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;
use std::time::Duration;

use super::key_map::KeyMap;
use super::ledger::{Dirty, Ledger};
use super::rewrite::Chunk;
use crate::api::{Entry, RecordKey, Retained, StreamRule};
use crate::error::JobError;
use crate::index::Item;
use crate::index::cursor::{Cursor, Source};
use crate::index::run::Fence;
use crate::manifest::Progress;
use crate::shared::{Pacer, Shared};

/// How long a stream is left alone after damage stopped its compaction.
const DAMAGED_REST: Duration = Duration::from_secs(600);

/// One stream's part in a pass.
struct Work {
    /// Tombstones below this offset that were appended by this time may go.
    settled_offset: u64,
    expired_ms: i64,
    /// The last offset of the last entry that the pass looks into.
    last_offset: u64,
    mapped_bytes: u64,
    /// What to store when the pass is done.
    progress: Progress,
}

pub(super) struct Pass {
    /// The segments still to be rewritten.
    pub victims: BTreeSet<u64>,
    map: KeyMap,
    streams: BTreeMap<u64, Work>,
    is_map_full: bool,
    started: Duration,
}

#[derive(Default)]
pub(super) struct Compactor {
    /// Before this, only streams that are half uncompacted get a pass.
    rests_until: Duration,
    /// Where the last pass ran out of map, so that every stream gets its turn.
    next_stream: u64,
    damaged_at: BTreeMap<u64, Duration>,
}

/// The live items of one stream in a range of offsets, as far as the cleaner may touch them.
struct Walk<'a> {
    cursor: Cursor<'a>,
    pacer: Pacer<'a>,
}

impl<'a> Walk<'a> {
    fn new(shared: &'a Shared, stream: u64, first: u64, last: u64) -> Self {
        let cursor = Cursor::new(
            Source::Disk(&shared.dir),
            &shared.version().runs,
            (stream, first)..=(stream, last),
        );
        Self {
            cursor,
            pacer: Pacer::new(shared),
        }
    }

    async fn next(&mut self, ledger: &Ledger) -> Result<Option<Vec<Item>>, JobError> {
        let wanted = |fence: &Fence| {
            ledger
                .accounts
                .range(fence.segment_min..=fence.segment_max)
                .next()
                .is_some()
        };
        let Some(items) = self.cursor.next(&wanted).await? else {
            return Ok(None);
        };
        self.pacer.items(2 * items.len() + 4).await?;
        Ok(Some(
            items
                .iter()
                .filter(|item| ledger.accounts.contains_key(&item.position.segment))
                .copied()
                .collect(),
        ))
    }
}

async fn segments_of(
    shared: &Shared,
    ledger: &Ledger,
    rule: &StreamRule,
    last: u64,
) -> Result<BTreeSet<u64>, JobError> {
    let (mut walk, mut segments) = (
        Walk::new(shared, rule.stream, rule.start_offset, last),
        BTreeSet::new(),
    );
    while let Some(items) = walk.next(ledger).await? {
        segments.extend(items.iter().map(|item| item.position.segment));
    }
    Ok(segments)
}

fn expired_ms(shared: &Shared, rule: &StreamRule) -> Option<i64> {
    Some(
        shared
            .host
            .wall_ms()
            .saturating_sub_unsigned(rule.compaction?.tombstone_ms),
    )
}

impl Compactor {
    /// Chooses the streams that are due, and maps their keys.
    pub async fn plan(
        &mut self,
        shared: &Shared,
        ledger: &mut Ledger,
        is_quiet: bool,
    ) -> Result<Option<Pass>, JobError> {
        let (started, progress) = (shared.host.now(), shared.version().progress.clone());
        self.damaged_at.retain(|_, at| started < *at + DAMAGED_REST);
        let (mut due, mut keys) = (Vec::new(), 0u64);
        for rule in ledger
            .liveness
            .streams
            .iter()
            .filter(|rule| rule.compaction.is_some())
        {
            let done = progress.get(&rule.stream).copied().unwrap_or_default();
            let end_offset = rule.compaction.map_or(0, |it| it.end_offset);
            let dirty = (ledger.dirty.get(&rule.stream))
                .filter(|_| done.clean_offset < end_offset)
                .map(|dirty| Dirty {
                    last_offset: dirty.last_offset.min(end_offset - 1),
                    ..*dirty
                });
            let has_expired = done
                .tombstone_append_ms
                .is_some_and(|at| Some(at) <= expired_ms(shared, rule));
            let is_due = dirty.is_some_and(|dirty| dirty.bytes >= done.clean_bytes)
                || (started >= self.rests_until && (has_expired || (is_quiet && dirty.is_some())));
            if is_due && !self.damaged_at.contains_key(&rule.stream) {
                let first = done.clean_offset.max(rule.start_offset);
                keys = keys.saturating_add(
                    dirty.map_or(0, |dirty| (dirty.last_offset + 1).saturating_sub(first)),
                );
                due.push((*rule, done, dirty));
            }
        }
        if due.is_empty() {
            return Ok(None);
        }
        let first = due.partition_point(|(rule, ..)| rule.stream < self.next_stream);
        due.rotate_left(first);

        let map = KeyMap::new(shared, keys).await?;
        let mut pass = Pass {
            victims: BTreeSet::new(),
            map,
            streams: BTreeMap::new(),
            is_map_full: false,
            started,
        };
        for (rule, done, dirty) in due {
            let added = pass.add(shared, ledger, &rule, done, dirty).await;
            if matches!(added, Ok(false) | Err(JobError::Damaged(_))) {
                self.damaged_at.insert(rule.stream, started);
            }
            added?;
            if pass.is_map_full {
                self.next_stream = rule.stream + 1;
                break;
            }
        }
        Ok(Some(pass).filter(|pass| !pass.streams.is_empty()))
    }

    /// Stores the progress of a pass whose segments have all been rewritten.
    pub async fn finish(
        &mut self,
        shared: &Shared,
        ledger: &mut Ledger,
        pass: Pass,
    ) -> Result<(), JobError> {
        shared
            .commit(|version| {
                let progress = Rc::make_mut(&mut version.progress);
                progress.extend(
                    pass.streams
                        .iter()
                        .map(|(stream, work)| (*stream, work.progress)),
                );
                progress.retain(|stream, _| !ledger.liveness.is_dead(*stream, u64::MAX));
            })
            .await?;
        for (stream, work) in &pass.streams {
            match ledger.dirty.get_mut(stream) {
                Some(dirty) if dirty.last_offset >= work.progress.clean_offset => {
                    dirty.bytes = dirty.bytes.saturating_sub(work.mapped_bytes).max(1);
                }
                _ => drop(ledger.dirty.remove(stream)),
            }
        }
        let now = shared.host.now();
        self.rests_until = if pass.is_map_full {
            now
        } else if pass.started < self.rests_until {
            // Or a stream that is always due would keep every other's tombstones for ever.
            self.rests_until
        } else {
            now + Duration::from_secs(1) + 4 * (now - pass.started)
        };
        shared.count(|stats| stats.compaction_passes += 1);
        Ok(())
    }
}

impl Pass {
    /// Returns false if the stream lies partly in a damaged segment.
    async fn add(
        &mut self,
        shared: &Shared,
        ledger: &mut Ledger,
        rule: &StreamRule,
        done: Progress,
        dirty: Option<Dirty>,
    ) -> Result<bool, JobError> {
        let clean_offset = dirty
            .map_or(0, |dirty| dirty.last_offset + 1)
            .max(done.clean_offset);
        let mut work = Work {
            settled_offset: done.clean_offset,
            expired_ms: expired_ms(shared, rule).unwrap_or(i64::MIN),
            last_offset: clean_offset.saturating_sub(1),
            mapped_bytes: 0,
            progress: Progress {
                clean_offset,
                ..Progress::default()
            },
        };
        let mut segments = segments_of(shared, ledger, rule, work.last_offset).await?;
        if !segments
            .iter()
            .all(|id| ledger.accounts[id].is_usable(self.started))
        {
            return Ok(false);
        }
        let mut walk = Walk::new(
            shared,
            rule.stream,
            done.clean_offset.max(rule.start_offset),
            work.last_offset,
        );
        let mut chunk = Chunk::default();
        while !self.is_map_full
            && let Some(items) = walk.next(ledger).await?
        {
            for item in &items {
                if !self.is_map_full && chunk.push(shared, item) {
                    self.map_keys(shared, chunk.read(shared, ledger).await?, &mut work)
                        .await?;
                }
            }
        }
        self.map_keys(shared, chunk.read(shared, ledger).await?, &mut work)
            .await?;
        if self.is_map_full {
            segments = segments_of(shared, ledger, rule, work.last_offset).await?;
        }
        shared
            .recent
            .borrow_mut()
            .evict_through((rule.stream, work.last_offset));
        self.victims.extend(segments);
        self.streams.insert(rule.stream, work);
        Ok(true)
    }

    async fn map_keys(
        &mut self,
        shared: &Shared,
        entries: Vec<(Item, Entry)>,
        work: &mut Work,
    ) -> Result<(), JobError> {
        let mut pacer = Pacer::new(shared);
        for (item, entry) in entries {
            let (mut refused, mut records) = (None, 1);
            // An entry that the owner cannot read supersedes nothing, and is kept whole.
            let _ = shared.owner.keys(&entry.data, &mut |record| {
                records += 1;
                if let Some(key) = record.key
                    && refused.is_none()
                    && record.offset >= work.settled_offset
                    && !self.map.insert(item.place.stream, key, record.offset)
                {
                    refused = Some(record.offset);
                }
            });
            if let Some(offset) = refused {
                (work.progress.clean_offset, work.last_offset) = (offset, item.place.last_offset);
                self.is_map_full = true;
                break;
            }
            work.mapped_bytes += item.stored_bytes();
            pacer.spend(records * 100).await?;
        }
        Ok(())
    }

    /// Drops the superseded records of an entry. Returns whether any are left, and how many it had.
    pub fn filter(&mut self, shared: &Shared, item: &Item, entry: &mut Entry) -> (bool, usize) {
        let (stream, last_offset) = item.key();
        let Some(work) = self
            .streams
            .get_mut(&stream)
            .filter(|work| last_offset <= work.last_offset)
        else {
            return (true, 0);
        };
        let append_ms = item.place.append_ms;
        let (mut records, mut dropped, mut keeps_tombstone) = (0, 0, false);
        let retained = shared
            .owner
            .retain(&entry.data, &mut |record: RecordKey<'_>| {
                let RecordKey {
                    offset,
                    key,
                    is_tombstone,
                } = record;
                let has_expired =
                    is_tombstone && offset < work.settled_offset && append_ms <= work.expired_ms;
                let goes =
                    key.is_some_and(|key| has_expired || self.map.has_later(stream, key, offset));
                keeps_tombstone |=
                    is_tombstone && key.is_some() && !goes && offset < work.progress.clean_offset;
                records += 1;
                dropped += u64::from(goes);
                !goes
            });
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
        let progress = &mut work.progress;
        progress.clean_bytes += if is_kept { entry.data.len() as u64 } else { 0 };
        if keeps_tombstone {
            let oldest_ms = progress.tombstone_append_ms.get_or_insert(append_ms);
            *oldest_ms = append_ms.min(*oldest_ms);
        }
        (is_kept, records)
    }
}
