//! The size of a partition that compaction has left gaps in, and its size limit.
//!
//! Sizes are summed from the leader's index, and reach every replica as a trim. The limit leaves out
//! the window and what is about to be compacted, so that values which are no longer wanted never
//! push a live key out.

use std::ops::{ControlFlow, Range};
use std::time::Duration;

use millrace_io::{Progress, StreamPosition};
use millrace_model::Offset;
use millrace_state::compaction::Boundary;
use millrace_state::{Error, PartitionId};
use rustc_hash::FxHashMap;

use super::review::{Review, SLICE_PAUSE};
use super::window;
use crate::lane::Lane;

const BATCHES_PER_SLICE: usize = 1024;
/// A partition is summed again no sooner than this many times as long as that took.
const REST_FACTOR: u32 = 20;

#[derive(Default)]
struct Measured {
    /// The cleaner's progress and the partition's start, when it was last summed.
    at: Option<(Progress, Offset)>,
    rests_until: Duration,
}

#[derive(Default)]
pub struct Sizes(FxHashMap<PartitionId, Measured>);

impl Sizes {
    /// Forgets all but these partitions, which are sorted.
    pub fn keep(&mut self, ids: &[PartitionId]) {
        self.0.retain(|id, _| ids.binary_search(id).is_ok());
    }

    /// Corrects the size in `review`, and holds it to its limit. Unless compaction `goes_on`, all
    /// that is before the window counts.
    pub async fn review(
        &mut self,
        lane: &Lane,
        review: &mut Review,
        goes_on: bool,
    ) -> Result<(), Error> {
        let (measured, began) = (self.0.entry(review.id).or_default(), lane.host.now());
        let progress = lane.log().progress(review.id.0);
        let is_after_pass = measured.at.is_none_or(|(last, _)| last != progress);
        if !is_after_pass && began < measured.rests_until {
            return Ok(());
        }
        let now = Some((progress, review.extent().start));
        if measured.at != now {
            let end = review.compacted().gaps_end();
            let stored = stored_bytes(lane, review.id, review.extent().start..end.offset).await?;
            review.trim(review.extent().start, end.bytes.saturating_sub(stored));
            measured.at = now;
        }
        if let Some(last) = excess(lane, review, goes_on).await? {
            review.trim(Offset(last.last_offset).next(), last.stream_bytes);
        }
        measured.rests_until = began + (lane.host.now() - began) * REST_FACTOR;
        Ok(())
    }
}

/// Visits each batch that ends within `offsets`, with its size. The index knows that exactly for a
/// batch that compaction has left as it was, after another. Any other counts with its entry's fields.
async fn visit(
    lane: &Lane,
    id: PartitionId,
    mut offsets: Range<Offset>,
    mut visitor: impl FnMut(&StreamPosition, u64) -> ControlFlow<()>,
) -> Result<(), Error> {
    let mut bytes_before = 0;
    while !offsets.is_empty() {
        let places = lane
            .log()
            .sized_places(id.0, offsets.start.0, BATCHES_PER_SLICE);
        let places = places.await.map_err(Error::damaged)?;
        offsets.start = places
            .last()
            .map_or(Offset::MAX, |it| Offset(it.0.last_offset).next());
        for (place, entry_bytes) in places.iter().filter(|it| it.0.last_offset < offsets.end.0) {
            let appended = Some(place.stream_bytes.saturating_sub(bytes_before));
            let bytes = appended.filter(|bytes| *bytes > 0).unwrap_or(u64::MAX);
            bytes_before = place.stream_bytes;
            if visitor(place, bytes.min((*entry_bytes).into())).is_break() {
                return Ok(());
            }
        }
        lane.host.sleep(SLICE_PAUSE).await;
    }
    Ok(())
}

async fn stored_bytes(lane: &Lane, id: PartitionId, offsets: Range<Offset>) -> Result<u64, Error> {
    let mut total = 0;
    let add = |_: &StreamPosition, bytes| {
        total += bytes;
        ControlFlow::Continue(())
    };
    visit(lane, id, offsets, add).await.map(|()| total)
}

/// The last batch that the size limit deletes, if it deletes any.
async fn excess(
    lane: &Lane,
    review: &Review,
    goes_on: bool,
) -> Result<Option<StreamPosition>, Error> {
    let (id, extent, clean) = (review.id, review.extent(), review.compacted().end);
    let limit = review.partition.rules.retention_bytes;
    let Some(limit) = limit.filter(|limit| extent.bytes() > *limit) else {
        return Ok(None);
    };
    let (window, old_enough) = match &review.policy {
        Some(policy) => window::reach(lane, review, policy).await?,
        None => (Boundary::end_of(extent), clean),
    };
    // What the least lag keeps from being compacted counts as it is.
    let young = if goes_on {
        old_enough.max(clean)
    } else {
        clean
    };
    let kept_back = young.offset.max(extent.start)..window.offset;
    let mut counted = clean.bytes.saturating_sub(extent.start_bytes);
    counted += (window.bytes).saturating_sub(young.bytes.max(extent.start_bytes));
    if counted <= limit {
        return Ok(None);
    }
    // Those figures can be out of date, and only too high.
    counted = stored_bytes(lane, id, extent.start..clean.offset).await?;
    counted += stored_bytes(lane, id, kept_back).await?;

    let (mut left, mut last) = (counted.saturating_sub(limit), None);
    let delete = |place: &StreamPosition, bytes| {
        let Some(rest) = left.checked_sub(bytes) else {
            return ControlFlow::Break(());
        };
        (left, last) = (rest, Some(*place));
        ControlFlow::Continue(())
    };
    visit(lane, id, extent.start..extent.end, delete).await?;
    Ok(last)
}
