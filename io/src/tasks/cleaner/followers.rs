//! Which segments the cleaner must leave for followers that read entries by index.

use crate::shared::Shared;
use crate::suffix::{Keep, holder, segments};

/// The first such segment.
pub(super) fn kept_from(shared: &Shared) -> u64 {
    let suffix = shared.suffix.borrow();
    let unlimited = suffix.hold.map(|index| Keep {
        index,
        bytes_max: u64::MAX,
    });
    let requests = [suffix.keep, unlimited].into_iter().flatten();
    let firsts = requests.map(|keep| kept_for(shared, keep));
    firsts.min().unwrap_or(u64::MAX)
}

fn kept_for(shared: &Shared, keep: Keep) -> u64 {
    let (index, mut bytes_left) = (keep.index, keep.bytes_max);
    if index > shared.writer.borrow().unapplied.applied_index || shared.space.borrow().is_full {
        return u64::MAX;
    }
    let version = shared.version();
    let (first, end) = (
        holder(&version, index).map_or(0, |segment| segment.id),
        version.older().replay.position.segment,
    );
    let mut kept_from = u64::MAX;
    for segment in segments(&version)
        .rev()
        .filter(|segment| (first..end).contains(&segment.id))
    {
        let Some(left) = bytes_left.checked_sub(segment.bytes.get()) else {
            break;
        };
        (kept_from, bytes_left) = (segment.id, left);
    }
    kept_from
}
