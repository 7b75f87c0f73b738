//! How much a log's readers may ask of the disk at once. A long read, such as a backlog's, gives way
//! to writes. A short one waits for nothing.

use std::cell::Cell;
use std::rc::Rc;
use std::time::Duration;

use millrace_runtime::{Budget, Permit};

/// A read of more than this is long.
pub const SHORT_READ_BYTES: usize = 64 << 10;
/// Long reads up to this size, which stock clients ask of one partition, take turns among themselves.
pub const MEDIUM_READ_BYTES: usize = 5 << 18;
/// What long reads have in flight beside writes, and as much more as those have. So a reader can
/// still catch up with a writer that fills the disk's queue.
const BESIDE_WRITES_BYTES: usize = 384 << 10;
/// What a request to the disk counts as, at least.
const REQUEST_BYTES_MIN: usize = 32 << 10;
/// For so long after a write, another is likely to follow.
const WRITES_LAST: Duration = Duration::from_millis(50);

pub(crate) struct ReadTraffic {
    /// The entries that long reads are gathering. This and the next are for medium reads, and for the rest.
    gathered: [Rc<Budget>; 2],
    beside_writes: [Rc<Budget>; 2],
    other_write_at: Cell<Option<Duration>>,
}

impl ReadTraffic {
    pub fn new(memory_bytes: usize) -> Self {
        Self {
            gathered: [memory_bytes / 2; 2].map(Budget::new),
            beside_writes: [BESIDE_WRITES_BYTES; 2].map(Budget::new),
            other_write_at: Cell::new(None),
        }
    }

    pub fn note_other_write(&self, now: Duration) {
        self.other_write_at.set(Some(now));
    }

    pub(super) fn has_other_writes(&self, now: Duration) -> bool {
        (self.other_write_at.get()).is_some_and(|at| now < at + WRITES_LAST)
    }

    /// Waits until a long read may gather `bytes`.
    pub(super) async fn gather(&self, bytes: usize) -> Permit {
        self.gathered[class(bytes)].reserve(bytes).await
    }

    /// A turn to read `bytes` of `total_bytes`, while writes have `write_bytes` under way. A reader that has another
    /// turn must not wait, and may get none.
    pub(super) async fn turn(
        &self,
        bytes: usize,
        total_bytes: usize,
        write_bytes: usize,
        may_wait: bool,
    ) -> Option<Permit> {
        let (budget, bytes) = (
            &self.beside_writes[class(total_bytes)],
            bytes.max(REQUEST_BYTES_MIN),
        );
        budget.set_limit(BESIDE_WRITES_BYTES + write_bytes);
        match may_wait {
            true => Some(budget.reserve(bytes).await),
            false => budget.try_reserve(bytes),
        }
    }
}

fn class(total_bytes: usize) -> usize {
    usize::from(total_bytes > MEDIUM_READ_BYTES)
}
