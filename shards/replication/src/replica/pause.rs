//! Pausing a leader briefly, so that a backup can cut every log at the same moment.

use std::cell::Cell;
use std::time::Duration;

/// No heartbeat leaves during a pause, so this stays well within the election timeout.
pub(super) const PAUSE_MAX: Duration = Duration::from_millis(200);

/// The ticket of the backup for which the replica is paused, if any.
#[derive(Default)]
pub(super) struct Pause(Cell<Option<u64>>);

impl Pause {
    pub fn is_active(&self) -> bool {
        self.0.get().is_some()
    }

    pub fn begin(&self, ticket: u64) {
        let earlier = self.0.replace(Some(ticket));
        assert!(earlier.is_none(), "one backup pauses a replica at a time");
    }

    /// Ends the pause if it is this ticket's, and says whether it was.
    pub fn end(&self, ticket: u64) -> bool {
        let is_own = self.0.get() == Some(ticket);
        if is_own {
            self.0.set(None);
        }
        is_own
    }
}
