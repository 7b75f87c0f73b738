//! How much of each segment is live, and how much of each stream awaits compaction.
//!
//! A segment is counted from the index once, when the cleaner may first touch it. After that only
//! the key ranges that newly died are swept. Nothing here is stored: a restart counts again.

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;
use std::time::Duration;

use super::followers;
use crate::api::Key;
use crate::error::{JobError, ReadError};
use crate::format::BLOCK;
use crate::index::cursor::{Cursor, Source};
use crate::index::item::Item;
use crate::index::run::{Fence, Run};
use crate::liveness::{Liveness, UNORDERED_STREAMS};
use crate::manifest::{Checkpoint, Origin, Segment};
use crate::shared::Shared;

pub(super) struct Account {
    pub origin: Origin,
    pub bytes: u64,
    pub live_bytes: u64,
    /// When some of its entries last died.
    pub drained_at: Option<Duration>,
    /// When damage last kept it from being rewritten.
    pub damaged_at: Option<Duration>,
}

impl Account {
    pub fn new(segment: &Segment, live_bytes: u64) -> Self {
        let (origin, bytes) = (segment.origin, segment.bytes.get());
        Self {
            origin,
            bytes,
            live_bytes,
            drained_at: None,
            damaged_at: None,
        }
    }

    /// Whether copying out what is live would free nearly half of the segment.
    pub fn is_sparse(&self) -> bool {
        let copy_bytes = self.live_bytes + self.live_bytes / 32 + 2 * BLOCK;
        copy_bytes * 100 < self.bytes * 55
    }

    /// A damaged segment is tried again seldom, or soon if none of it needs to be read.
    pub fn is_usable(&self, now: Duration) -> bool {
        let rest = Duration::from_secs(if self.live_bytes == 0 { 10 } else { 600 });
        self.damaged_at.is_none_or(|at| now >= at + rest)
    }
}

/// The part of a stream that the cleaner may touch and has not compacted.
#[derive(Clone, Copy, Default)]
pub(super) struct Dirty {
    pub bytes: u64,
    pub last_offset: u64,
}

/// What one segment holds.
#[derive(Default)]
pub(super) struct SegmentUsage {
    pub live_bytes: u64,
    pub dead_bytes: u64,
    /// It holds some of a stream that is compacted to its very end.
    pub needs_compaction: bool,
}

#[derive(Default)]
pub(super) struct Ledger {
    /// The older checkpoint, and what it holds live.
    pub checkpoint: Checkpoint,
    pub liveness: Rc<Liveness>,
    /// The log's own segments before this one have accounts.
    opened_to: u64,
    /// Those from this one on are kept for followers.
    kept_from: u64,
    /// Every segment that the cleaner may touch.
    pub accounts: BTreeMap<u64, Account>,
    /// Kept for all streams, since any can be turned to compaction.
    pub dirty: BTreeMap<u64, Dirty>,
}

/// The runs that have an item in one of `segments`.
pub(super) fn runs_of(shared: &Shared, segments: &BTreeSet<u64>) -> Vec<Rc<Run>> {
    let holds = |run: &&Rc<Run>| run.segments.keys().any(|id| segments.contains(id));
    shared
        .version()
        .runs
        .iter()
        .filter(holds)
        .cloned()
        .collect()
}

/// Visits the items of `segments`, in no order. Damaged blocks are passed over: a rewrite that
/// needs one reports the damage.
async fn visit(
    shared: &Shared,
    segments: &BTreeSet<u64>,
    wanted: &dyn Fn(&Fence) -> bool,
    mut visitor: impl FnMut(&Item),
) -> Result<(), JobError> {
    for run in runs_of(shared, segments) {
        let mut cursor = Cursor::new(Source::Disk(&shared.dir), &[run], Cursor::ALL);
        loop {
            let items = match cursor
                .next(&|fence| fence.touches(segments) && wanted(fence))
                .await
            {
                Ok(Some(items)) => items,
                Ok(None) => break,
                Err(ReadError::Damaged(_)) => {
                    shared.count(|stats| stats.damaged_in_background += 1);
                    continue;
                }
                Err(error) => return Err(error.into()),
            };
            items
                .iter()
                .filter(|item| segments.contains(&item.position.segment))
                .for_each(&mut visitor);
            shared.pace().await?;
        }
    }
    Ok(())
}

/// Sorted, disjoint ranges that cover every key which is dead in `new` and not in `old`.
fn newly_dead(old: &Liveness, new: &Liveness) -> Vec<(Key, Key)> {
    let mut ranges = Vec::from_iter(old.ranges_lost(new));
    for rule in &old.streams {
        if new.rule(rule.stream).is_none() {
            ranges.push(((rule.stream, rule.start_offset), (rule.stream, u64::MAX)));
        }
    }
    for rule in &new.streams {
        let start = old.rule(rule.stream).map_or(0, |old| old.start_offset);
        if start < rule.start_offset {
            ranges.push(((rule.stream, start), (rule.stream, rule.start_offset - 1)));
        }
    }
    if old.stream_max < new.stream_max {
        ranges.push(((old.stream_max + 1, 0), (new.stream_max, u64::MAX)));
    }
    ranges.sort_unstable();
    ranges.dedup_by(|next, kept| {
        let overlaps = next.0 <= kept.1;
        if overlaps {
            kept.1 = kept.1.max(next.1);
        }
        overlaps
    });
    ranges
}

impl Ledger {
    pub fn usable(&self, now: Duration) -> impl Iterator<Item = (u64, &Account)> {
        self.accounts
            .iter()
            .filter(|(id, account)| account.origin != Origin::Log || **id < self.kept_from)
            .filter(move |(_, account)| account.is_usable(now))
            .map(|(id, account)| (*id, account))
    }

    /// Advances to the current older checkpoint.
    pub async fn update(&mut self, shared: &Shared) -> Result<(), JobError> {
        let older = *shared.version().older();
        let known = shared
            .liveness
            .borrow()
            .iter()
            .find(|(id, _)| *id == older.id)
            .cloned();
        let Some((_, liveness)) = known else {
            return Ok(());
        };
        self.kept_from = followers::kept_from(shared);
        if older.id != self.checkpoint.id {
            self.sweep(shared, liveness).await?;
            self.checkpoint = older;
        }
        let end = older.replay.position.segment.min(self.kept_from);
        if end > self.opened_to {
            self.open_accounts(shared, end).await?;
            self.opened_to = end;
        }
        Ok(())
    }

    async fn sweep(&mut self, shared: &Shared, new: Rc<Liveness>) -> Result<(), JobError> {
        let ranges = newly_dead(&self.liveness, &new);
        let mut died = BTreeMap::<u64, u64>::new();
        if !ranges.is_empty() {
            let wanted = |fence: &Fence| {
                let next = ranges.get(ranges.partition_point(|(_, last)| *last < fence.first));
                next.is_some_and(|(first, _)| *first <= fence.last_key())
            };
            visit(
                shared,
                &self.accounts.keys().copied().collect(),
                &wanted,
                |item| {
                    let (stream, offset) = item.key();
                    if new.is_dead(stream, offset) && !self.liveness.is_dead(stream, offset) {
                        *died.entry(item.position.segment).or_default() += item.stored_bytes();
                    }
                },
            )
            .await?;
            self.dirty
                .retain(|stream, dirty| !new.is_dead(*stream, dirty.last_offset));
        }
        for (id, bytes) in died {
            let account = self
                .accounts
                .get_mut(&id)
                .expect("only accounts were visited");
            account.live_bytes = account.live_bytes.saturating_sub(bytes);
            account.drained_at = Some(shared.host.now());
        }
        self.liveness = new;
        Ok(())
    }

    async fn open_accounts(&mut self, shared: &Shared, end: u64) -> Result<(), JobError> {
        let is_new = |segment: &&Rc<Segment>| {
            (segment.origin != Origin::Log || segment.id < end)
                && !self.accounts.contains_key(&segment.id)
        };
        let account = |segment: &Rc<Segment>| (segment.id, Account::new(segment, 0));
        let mut accounts: BTreeMap<_, _> = shared
            .version()
            .segments
            .iter()
            .filter(is_new)
            .map(account)
            .collect();
        let (progress, now) = (shared.version().progress.clone(), shared.host.now());
        let mut dirty = BTreeMap::<u64, Dirty>::new();
        visit(
            shared,
            &accounts.keys().copied().collect(),
            &|_| true,
            |item| {
                let account = accounts
                    .get_mut(&item.position.segment)
                    .expect("only these were visited");
                let (stream, offset) = item.key();
                if self.liveness.is_dead(stream, offset) {
                    account.drained_at = Some(now);
                    return;
                }
                account.live_bytes += item.stored_bytes();
                // Unordered streams are never compacted, and may be as many as their entries.
                if stream < UNORDERED_STREAMS
                    && progress
                        .get(&stream)
                        .is_none_or(|progress| offset >= progress.clean_offset)
                {
                    let dirty = dirty.entry(stream).or_default();
                    *dirty = Dirty {
                        bytes: dirty.bytes + item.stored_bytes(),
                        last_offset: dirty.last_offset.max(offset),
                    };
                }
            },
        )
        .await?;
        self.accounts.extend(accounts);
        for (stream, more) in dirty {
            let dirty = self.dirty.entry(stream).or_default();
            *dirty = Dirty {
                bytes: dirty.bytes + more.bytes,
                last_offset: dirty.last_offset.max(more.last_offset),
            };
        }
        Ok(())
    }

    /// Counts what the runs have of a segment that the cleaner may not touch yet.
    pub async fn examine(&self, shared: &Shared, segment: u64) -> Result<SegmentUsage, JobError> {
        let mut found = SegmentUsage::default();
        visit(shared, &BTreeSet::from([segment]), &|_| true, |item| {
            let (stream, offset) = item.key();
            if self.liveness.is_dead(stream, offset) {
                found.dead_bytes += item.stored_bytes();
            } else {
                found.live_bytes += item.stored_bytes();
                let compaction = self.liveness.rule(stream).and_then(|rule| rule.compaction);
                found.needs_compaction |= compaction.is_some_and(|it| it.end_offset == u64::MAX);
            }
        })
        .await?;
        Ok(found)
    }
}
