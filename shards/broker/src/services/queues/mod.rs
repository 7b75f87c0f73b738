//! Topics read as work queues. Any shard of any node takes a request, and asks the lanes.
//!
//! ```text
//! routes   where a group's queues are, by the current catalog
//! pop      a POP, on the shard that took it ...
//! rooms    ... and its wait there, until a lane hints that it has something
//! watch    those hints, on the lane
//! take     granting leases, on the lane ...
//! shelf    ... from the batches that a shard has at hand
//! settle   acks and extensions
//! reaper   the move to the dead-letter topic
//! admin    settings, reset, redrive and deletion
//! survey   counts, for descriptions and metrics
//! ```
//!
//! Only a lane's leader grants or ends a lease, in one step against its entries in flight. No
//! message and no confirmation leaves before that entry is replicated.

mod admin;
mod pop;
mod reaper;
mod rooms;
mod routes;
mod settle;
mod shelf;
mod survey;
mod take;
mod watch;

use std::cell::RefCell;
use std::ops::Range;
use std::rc::Rc;
use std::time::Duration;

use millrace_runtime::Signal;
use millrace_state::entry::Change;
use millrace_state::queues::QueueChange;
use millrace_state::{Error, PartitionId};

use crate::lane::Lane;
use crate::routing::{Handler, Router};

pub use admin::{Redrive, Reset};
pub use pop::Pop;
pub use settle::Settle;
pub use survey::{CountQueues, samples};
pub use take::Take;
pub use watch::Watch;

/// Between the slices of a long job. Unlike a yield, it lets the reactor poll.
const SLICE_PAUSE: Duration = Duration::from_micros(20);

/// What a shard keeps for queues, beside its lanes' states.
#[derive(Default)]
pub struct ShardQueues {
    /// Raised when the shard has a new catalog.
    pub catalog_changed: Signal,
    routes: RefCell<routes::QueueRoutes>,
    rooms: RefCell<rooms::Rooms>,
    shelves: shelf::Shelves,
    reaper: reaper::Reaper,
    survey: RefCell<Vec<survey::Series>>,
}

impl Router {
    /// Starts the tasks that look after queues.
    pub fn spawn_queue_tasks(self: &Rc<Self>) {
        self.host.spawn(Box::pin(self.clone().follow_catalog()));
        self.host.spawn(Box::pin(self.clone().reap()));
        self.host.spawn(Box::pin(self.clone().survey_queues()));
    }

    /// A group may have gained partitions or a dead-letter topic, or may be gone.
    async fn follow_catalog(self: Rc<Self>) {
        loop {
            self.queues.catalog_changed.take().await;
            self.review_rooms();
            self.lanes()
                .iter()
                .for_each(|lane| lane.polls.wake_all_queue_watches());
            self.queues.reaper.wake_by(Duration::ZERO);
        }
    }
}

impl Lane {
    /// The offsets of a partition that may be delivered, unless it is deleted.
    fn deliverable(&self, partition: PartitionId) -> Option<Range<u64>> {
        let start = self
            .proposed_state()
            .partitions()
            .get(partition)
            .ok()?
            .extent
            .start;
        let extent = self.state().partitions().get(partition).ok()?.extent;
        Some(start..extent.stable_end())
    }

    /// As [`Lane::propose`]. The group's waiters may now have something, or be due at another time.
    fn change_queue(&self, change: QueueChange) {
        let group = change.queue().group;
        self.propose(Change::Queue(change), Vec::new());
        self.polls.wake_queue_watches(group);
    }
}

/// Whether the cause passes by itself, with an election or with the catalog's spread.
fn is_passing(error: &Error) -> bool {
    matches!(
        error,
        Error::NotLeader { .. } | Error::NotReady | Error::Timeout { .. }
    )
}

pub fn calls() -> Vec<Handler> {
    vec![
        Handler::of::<Take>(),
        Handler::of::<Watch>(),
        Handler::of::<Settle>(),
        Handler::of::<Redrive>(),
        Handler::of::<Reset>(),
        Handler::of::<CountQueues>(),
    ]
}
