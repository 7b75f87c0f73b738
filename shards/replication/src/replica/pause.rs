//! Standing still for a moment, so that a backup can cut every log at the same one.

use std::rc::Rc;
use std::time::Duration;

use millrace_state::{Error, LaneId};

use super::{Machine, Replica};

/// No heartbeat leaves meanwhile, so this stays well within the election timeout.
const PAUSE_MAX: Duration = Duration::from_millis(200);

impl<M: Machine> Replica<M> {
    /// Has a serving leader write, send and apply nothing until [`Replica::resume`], or until
    /// [`PAUSE_MAX`] has passed. Requests queue as they would for a slow disk.
    pub fn pause(self: &Rc<Self>, ticket: u64) -> Result<(), Error> {
        self.check_running()?;
        // The catalog's followers act on what is committed, and may have done so already.
        let is_overtaken = self.group == LaneId::CATALOG
            && self.driver.borrow().node.raft.raft_log.committed > self.applied();
        if is_overtaken || self.paused_for.get().is_some() {
            return Err(Error::not_leader(self.group));
        }
        self.paused_for.set(Some(ticket));
        let replica = self.clone();
        self.context.host.spawn(Box::pin(async move {
            replica.context.host.sleep(PAUSE_MAX).await;
            replica.resume(ticket);
        }));
        Ok(())
    }

    /// Returns whether it had stood still ever since that pause. It moves only once the caller yields.
    pub fn resume(&self, ticket: u64) -> bool {
        let was_paused = self.paused_for.get() == Some(ticket);
        if was_paused {
            self.paused_for.set(None);
            self.work.raise();
        }
        was_paused
    }
}
