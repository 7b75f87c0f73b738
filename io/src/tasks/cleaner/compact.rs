//! Chooses when to compact which streams. How far is the owner's choice: see [`Bounds`].

use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;

use super::ledger::Ledger;
use super::pass::{Job, Pass};
use crate::compaction::Bounds;
use crate::error::JobError;
use crate::read::entries;
use crate::shared::Shared;

/// How long a stream is left alone after damage stopped its compaction.
const DAMAGED_REST: Duration = Duration::from_secs(600);

#[derive(Default)]
pub(super) struct Compactor {
    /// The newest segment that keeps some stream from reaching its bounds.
    pub awaited_segment: Option<u64>,
    /// Before this, only streams that are half uncompacted get a pass.
    rests_until: Duration,
    /// Where the last pass ran out of memory, so that every stream gets its turn.
    next_stream: u64,
    damaged_at: BTreeMap<u64, Duration>,
}

impl Compactor {
    /// Chooses the streams that are due, and maps their keys.
    pub async fn plan(
        &mut self,
        shared: &Shared,
        ledger: &mut Ledger,
        is_quiet: bool,
    ) -> Result<Option<Pass>, JobError> {
        let now = shared.host.now();
        self.damaged_at.retain(|_, at| now < *at + DAMAGED_REST);
        self.awaited_segment = None;
        let mut due = Vec::new();
        for bounds in shared.owner.compactable().bounds() {
            if !self.damaged_at.contains_key(&bounds.stream) {
                let job = self.job(shared, ledger, bounds, is_quiet).await;
                due.extend(self.record_damage(bounds.stream, now, job)?);
            }
            shared.pace().await?;
        }
        if due.is_empty() {
            return Ok(None);
        }
        let first = due.partition_point(|job| job.stream < self.next_stream);
        due.rotate_left(first);

        let keys = due.iter().map(|job| job.end_offset - job.first_offset());
        let mut pass = Pass::new(shared, keys.fold(0, u64::saturating_add)).await?;
        for job in due {
            let added = pass.add(shared, ledger, job).await;
            if !self.record_damage(job.stream, now, added)? {
                self.damaged_at.insert(job.stream, now);
            }
            if pass.is_full {
                self.next_stream = job.stream + 1;
                break;
            }
        }
        Ok(Some(pass).filter(|pass| !pass.streams.is_empty()))
    }

    fn record_damage<T>(
        &mut self,
        stream: u64,
        now: Duration,
        result: Result<T, JobError>,
    ) -> Result<T, JobError> {
        if let Err(JobError::Damaged(_)) = result {
            self.damaged_at.insert(stream, now);
        }
        result
    }

    /// What can be done of `bounds`, if it is worth a pass now.
    async fn job(
        &mut self,
        shared: &Shared,
        ledger: &Ledger,
        bounds: Bounds,
        is_quiet: bool,
    ) -> Result<Option<Job>, JobError> {
        let stream = bounds.stream;
        let Some(rule) = ledger.liveness.rule(stream) else {
            return Ok(None);
        };
        let (done, dirty) = (shared.progress(stream), ledger.dirty.get(&stream));
        let first = done.clean_offset.max(rule.start_offset);
        let reachable = dirty.map_or(0, |dirty| dirty.last_offset + 1);
        let mut end_offset = reachable.min(bounds.end_offset).max(first);
        if end_offset < bounds.end_offset && bounds.end_offset != u64::MAX {
            let next = entries::items(shared, (stream, end_offset), 1).await?.pop();
            match next.filter(|next| next.place.last_offset < bounds.end_offset) {
                Some(next) => {
                    self.awaited_segment = self.awaited_segment.max(Some(next.position.segment));
                }
                None => end_offset = bounds.end_offset,
            }
        }
        let has_dirty = first < end_offset;
        let has_expired = (done.first_unexpired).is_some_and(|first| first < bounds.tombstone_end);
        let is_wanted = has_expired || (has_dirty && (is_quiet || end_offset == bounds.end_offset));
        let is_due = (has_dirty && dirty.is_some_and(|dirty| dirty.bytes >= done.clean_bytes))
            || (is_wanted && shared.host.now() >= self.rests_until);
        Ok(is_due.then_some(Job {
            stream,
            start_offset: rule.start_offset,
            end_offset,
            tombstone_end: bounds.tombstone_end,
            done,
        }))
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
        self.rests_until = if pass.is_full {
            now
        } else if pass.started < self.rests_until {
            // Otherwise a stream that is always due would keep postponing the removal of other
            // streams' tombstones.
            self.rests_until
        } else {
            now + Duration::from_secs(1) + 4 * (now - pass.started)
        };
        shared.count(|stats| stats.compaction_passes += 1);
        Ok(())
    }
}
