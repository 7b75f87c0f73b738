//! Which of a partition's records may be compacted, and when that is worth a pass.
//!
//! Kafka leaves a partition's active segment alone. Partitions here have no segments of their own,
//! so the *window* of the newest `segment.ms` and `segment.bytes` takes its place.

use millrace_io::{Find, Found};
use millrace_model::Offset;
use millrace_state::compaction::Boundary;
use millrace_state::settings::Compaction;
use millrace_state::{Error, PartitionId};
use rustc_hash::FxHashMap;

use super::review::{Review, SLICE_PAUSE};
use crate::lane::Lane;

/// A pass that has become due waits this long, so that it takes a burst of records whole.
const GATHER_MS: u64 = 1000;
/// The dirty ratio of a partition that is over its size limit, unless its own is lower.
const OVER_LIMIT_MILLIONTHS: u32 = 125_000;

/// When each partition reached some size. Those that a pass did not ask for are dropped.
#[derive(Default)]
pub struct AppendTimes {
    asked: FxHashMap<(PartitionId, u64), i64>,
    earlier: FxHashMap<(PartitionId, u64), i64>,
}

impl AppendTimes {
    pub fn begin_pass(&mut self) {
        self.earlier = std::mem::take(&mut self.asked);
    }

    /// Whether the partition has had `bytes` appended for at least `age_ms`.
    async fn is_old(
        &mut self,
        lane: &Lane,
        review: &Review,
        bytes: u64,
        age_ms: u64,
    ) -> Result<bool, Error> {
        if bytes > review.extent().end_bytes || age_ms >= i64::MAX as u64 {
            return Ok(false);
        }
        let key = (review.id, bytes);
        let append_ms = match self.earlier.get(&key) {
            Some(append_ms) => *append_ms,
            None => match first_kept(lane, review, i64::MIN, bytes - 1).await?.at {
                Some(place) => place.append_ms,
                None => return Ok(false),
            },
        };
        self.asked.insert(key, append_ms);
        Ok(append_ms < lane.clock.cutoff_ms(age_ms.saturating_add(GATHER_MS)))
    }
}

/// The first batch that was appended at this time or later, and ends beyond these bytes.
async fn first_kept(
    lane: &Lane,
    review: &Review,
    append_ms_min: i64,
    stream_bytes_min: u64,
) -> Result<Found, Error> {
    lane.host.sleep(SLICE_PAUSE).await;
    let query = Find::Retained {
        append_ms_min,
        stream_bytes_min,
    };
    let found = lane.log().find(review.id.0, review.extent().start.0, query);
    found.await.map_err(Error::damaged)
}

/// The boundary before the batch that a search found.
fn before(found: Found) -> Boundary {
    found.before.map_or(Boundary::default(), |place| Boundary {
        offset: Offset(place.last_offset).next(),
        bytes: place.stream_bytes,
    })
}

fn window_ms(policy: &Compaction) -> u64 {
    policy.segment_ms.min(policy.lag_max_ms)
}

/// The first byte of the window. A window above the size limit would make that meaningless.
fn window_from(review: &Review, policy: &Compaction) -> u64 {
    let limit = review.partition.rules.retention_bytes.unwrap_or(u64::MAX);
    (review.extent().end_bytes).saturating_sub(policy.segment_bytes.min(limit))
}

/// Where a partition's window begins, and how much before that is older than the least lag.
pub async fn reach(
    lane: &Lane,
    review: &Review,
    policy: &Compaction,
) -> Result<(Boundary, Boundary), Error> {
    let cutoff_ms = lane.clock.cutoff_ms(window_ms(policy));
    let window = before(first_kept(lane, review, cutoff_ms, window_from(review, policy)).await?);
    if policy.lag_min_ms == 0 {
        return Ok((window, window));
    }
    let cutoff_ms = lane.clock.cutoff_ms(policy.lag_min_ms);
    let old_enough = before(first_kept(lane, review, cutoff_ms, 0).await?);
    Ok((window, old_enough.min(window)))
}

/// How far a partition may be compacted now.
async fn compactable(lane: &Lane, review: &Review, policy: &Compaction) -> Result<Boundary, Error> {
    let (_, old_enough) = reach(lane, review, policy).await?;
    // Records that came during the search may be in an open transaction too.
    let stable_end = review.extent().stable_end();
    if old_enough.offset <= stable_end {
        return Ok(old_enough);
    }
    let open = lane.log().places(review.id.0, stable_end.0, 1).await;
    let bytes = (open.map_err(Error::damaged)?.first()).map_or(0, |place| place.stream_bytes);
    let found = first_kept(lane, review, i64::MIN, bytes.saturating_sub(1)).await?;
    Ok(before(found))
}

/// Where the partition's next pass should end, if one is due.
pub async fn next_end(
    lane: &Lane,
    review: &Review,
    times: &mut AppendTimes,
) -> Result<Option<Boundary>, Error> {
    let (Some(policy), extent) = (&review.policy, review.extent()) else {
        return Ok(None);
    };
    let (compacted, mut ratio) = (review.compacted(), policy.dirty_ratio_millionths);
    if (review.partition.rules.retention_bytes).is_some_and(|limit| extent.bytes() > limit) {
        ratio = ratio.min(OVER_LIMIT_MILLIONTHS);
    }
    let (first, due_at) = (
        compacted.dirty_from(extent) + 1,
        compacted.due_at(extent, ratio),
    );
    let is_overdue = times.is_old(lane, review, first, policy.lag_max_ms).await?;
    let is_old = match (due_at <= window_from(review, policy), policy.lag_min_ms) {
        (true, 0) => true,
        (true, lag_ms) => times.is_old(lane, review, due_at, lag_ms).await?,
        (false, lag_ms) => {
            let age_ms = lag_ms.max(window_ms(policy));
            times.is_old(lane, review, due_at, age_ms).await?
        }
    };
    if !is_overdue && !is_old {
        return Ok(None);
    }
    let end = compactable(lane, review, policy).await?;
    let is_due = is_overdue || end.bytes >= due_at;
    Ok((is_due && end.offset > compacted.end.offset).then_some(end))
}
