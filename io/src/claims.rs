//! How much of the store's size limit a lane claims, and whether it may grow.

use crate::shared::Shared;

/// The size that the reserve should have.
pub(crate) fn reserve_wanted(shared: &Shared) -> u64 {
    shared.limits.reserve_bytes(shared.version().newer().bytes)
}

/// What a lane that is not full claims, after adding `more_bytes`.
pub(crate) fn claimed_unless_full(shared: &Shared, more_bytes: u64) -> u64 {
    let last_bytes = shared.version().newer().bytes;
    shared.disk_bytes() + more_bytes + shared.limits.next_checkpoint_bytes(last_bytes)
}

/// See [`crate::Log::claimed_bytes`].
pub(crate) fn claimed_bytes(shared: &Shared, more_bytes: u64) -> u64 {
    let space = shared.space.borrow();
    if !space.is_full {
        return claimed_unless_full(shared, more_bytes);
    }
    let bytes = shared.disk_bytes();
    let with_reserve = bytes + reserve_wanted(shared);
    (bytes + more_bytes).max(with_reserve.min(space.bytes_when_full))
}

/// Claims space under the size limit for `bytes` more.
pub(crate) fn may_add(shared: &Shared, bytes: u64) -> bool {
    (shared.options.may_grow)(claimed_bytes(shared, bytes))
}

/// Counts a merge's output toward the size limit, until it is dropped.
pub(crate) struct MergeClaim<'a> {
    shared: &'a Shared,
    bytes: u64,
}

impl<'a> MergeClaim<'a> {
    /// `None` if the merge must wait for space.
    pub fn new(shared: &'a Shared, bytes: u64) -> Option<Self> {
        let is_paid_by_reserve =
            shared.space.borrow().is_full && bytes <= shared.limits.segment_bytes;
        let fits = bytes == 0 || is_paid_by_reserve || may_add(shared, bytes);
        fits.then(|| {
            shared.space.borrow_mut().merging_bytes += bytes;
            Self { shared, bytes }
        })
    }
}

impl Drop for MergeClaim<'_> {
    fn drop(&mut self) {
        self.shared.space.borrow_mut().merging_bytes -= self.bytes;
    }
}

/// See [`crate::Log::has_space_for_optional`].
/// Such entries may use half of the reserve's control part.
pub(crate) fn has_space_for_optional(shared: &Shared, bytes: u64) -> bool {
    let (limits, writer) = (&shared.limits, shared.writer.borrow());
    let (is_full, ceiling_bytes) = {
        let space = shared.space.borrow();
        (space.is_full, space.ceiling_bytes)
    };
    let (needed, allowance) = (
        writer.unflushed_bytes as u64 + bytes,
        limits.control_bytes() / 2,
    );
    if !is_full && (needed <= allowance || writer.unflushed_bytes == 0) {
        return true;
    }
    let unused = writer.unused_bytes();
    let may_add = |more| may_add(shared, more);
    if !is_full {
        return needed <= unused + allowance || may_add(needed - unused);
    }
    let segment_bytes = limits.small_segment_bytes();
    shared.disk_bytes() + needed + allowance <= ceiling_bytes + unused
        // With padding, even what seems to fit can take another segment.
        && may_add(needed.saturating_sub(unused) + segment_bytes)
}
