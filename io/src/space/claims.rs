//! How much room a lane needs, and what it claims under the store's size limit.

use super::SMALL_SEGMENT_BYTES;
use crate::api::LogOptions;
use crate::format::BLOCK;
use crate::shared::{Limits, Shared};

/// The part of the reserve that takes the entries already accepted, and then control entries.
pub(super) fn control_bytes(limits: &Limits) -> u64 {
    limits.unflushed_bytes as u64 + 4 * limits.segment_bytes.min(SMALL_SEGMENT_BYTES)
}

/// That, one output of the cleaner, and two checkpoints with their runs.
pub(super) fn reserve_bytes(limits: &Limits, checkpoint_bytes: u64) -> u64 {
    let checkpoints = 2 * next_checkpoint_bytes(limits, checkpoint_bytes);
    (control_bytes(limits) + limits.segment_bytes + checkpoints).next_multiple_of(BLOCK)
}

/// What the checkpoint after one of `checkpoint_bytes` may take, with its runs.
pub(super) fn next_checkpoint_bytes(limits: &Limits, checkpoint_bytes: u64) -> u64 {
    let run_bytes = (limits.recent_items as u64 * 32).min(limits.segment_bytes);
    checkpoint_bytes.next_power_of_two() + run_bytes + 8 * BLOCK
}

/// See [`crate::Log::claimed_bytes`].
pub(crate) fn claimed_bytes(shared: &Shared, more_bytes: u64) -> u64 {
    let (bytes, space) = (shared.disk_bytes(), shared.space.borrow());
    let checkpoint_bytes = shared.version().newer().bytes.max(BLOCK);
    if space.is_full {
        let with_reserve = bytes + reserve_bytes(&shared.limits, checkpoint_bytes);
        (bytes + more_bytes).max(with_reserve.min(space.bytes_when_full))
    } else {
        bytes + more_bytes + next_checkpoint_bytes(&shared.limits, checkpoint_bytes)
    }
}

/// Claims room under the size limit for `bytes` more.
pub(crate) fn may_add(shared: &Shared, bytes: u64) -> bool {
    (shared.options.may_grow)(claimed_bytes(shared, bytes))
}

/// Counts a merge's output toward the size limit, until it is dropped.
pub(crate) struct MergeClaim<'a>(&'a Shared, u64);

impl<'a> MergeClaim<'a> {
    /// `None` if the merge must wait for room.
    pub fn new(shared: &'a Shared, bytes: u64) -> Option<Self> {
        let is_paid_by_reserve =
            shared.space.borrow().is_full && bytes <= shared.limits.segment_bytes;
        let fits = bytes == 0 || is_paid_by_reserve || may_add(shared, bytes);
        fits.then(|| {
            shared.space.borrow_mut().merging_bytes += bytes;
            Self(shared, bytes)
        })
    }
}

impl Drop for MergeClaim<'_> {
    fn drop(&mut self) {
        self.0.space.borrow_mut().merging_bytes -= self.1;
    }
}

/// See [`crate::Log::can_spare`]. Such entries may use half of what the reserve has for control entries.
pub(crate) fn can_spare(shared: &Shared, bytes: u64) -> bool {
    let (limits, writer) = (&shared.limits, shared.writer.borrow());
    let (is_full, ceiling_bytes) = {
        let space = shared.space.borrow();
        (space.is_full, space.ceiling_bytes)
    };
    let (needed, allowance) = (
        writer.unflushed_bytes as u64 + bytes,
        control_bytes(limits) / 2,
    );
    if !is_full && (needed <= allowance || writer.unflushed_bytes == 0) {
        return true;
    }
    let unused = writer.unused_bytes();
    let may_add = |more| may_add(shared, more);
    if !is_full {
        return needed <= unused + allowance || may_add(needed - unused);
    }
    let segment_bytes = limits.segment_bytes.min(SMALL_SEGMENT_BYTES);
    shared.disk_bytes() + needed + allowance <= ceiling_bytes + unused
        // With padding, even what seems to fit can take another segment.
        && may_add(needed.saturating_sub(unused) + segment_bytes)
}

impl LogOptions {
    /// The least that `may_grow` must allow for the lane to keep taking records: the active
    /// segment, a spare, the reserve, a checkpoint, and a margin for the small files.
    pub fn disk_bytes_min(&self) -> u64 {
        let limits = Limits::new(self);
        let claims = reserve_bytes(&limits, BLOCK) + next_checkpoint_bytes(&limits, BLOCK);
        2 * limits.segment_bytes + claims + 2 * control_bytes(&limits)
    }
}
