//! What a fetch session asks of a lane. These calls never leave their node, so none has a handler.

use std::rc::Rc;
use std::time::Duration;

use millrace_model::Offset;
use millrace_replication::Responder;
use millrace_replication::cluster::Op;
use millrace_state::partitions::Extent;
use millrace_state::{Error, LaneId};
use serde::{Deserialize, Serialize};

use crate::lane::{Isolation, Lane, Ticket, Watched};
use crate::routing::{Call, LaneCall, Router};

/// The most partitions in one call or one reply.
pub(super) const CALL_ROWS_MAX: usize = 512;

/// What a reader is told of a partition beside its records.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Bounds {
    pub start: Offset,
    pub stable_end: Offset,
    pub end: Offset,
    pub(super) end_bytes: u64,
}

impl Bounds {
    /// Unlike those of any partition.
    pub(super) const UNKNOWN: Self = Self {
        start: Offset::MAX,
        stable_end: Offset::ZERO,
        end: Offset::ZERO,
        end_bytes: 0,
    };

    pub fn of(extent: &Extent) -> Self {
        Self {
            start: extent.start,
            stable_end: extent.stable_end(),
            end: extent.end,
            end_bytes: extent.end_bytes,
        }
    }

    pub(super) fn readable_end(&self, isolation: Isolation) -> Offset {
        match isolation {
            Isolation::Uncommitted => self.end,
            _ => self.stable_end,
        }
    }
}

/// Partitions that have changed, each with its bounds unless it was deleted.
pub(super) type Ready = Vec<(Watched, Option<Bounds>)>;

/// Watches more partitions, and takes those that have changed.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct TakeReady {
    pub ticket: Ticket,
    /// Otherwise it fails if the lane has lost the session's earlier watches.
    pub is_first: bool,
    /// Each with the bounds that the session knows. One that has others is ready at once.
    pub watches: Vec<(Watched, Bounds)>,
    /// How long to wait while none is ready.
    pub timeout: Duration,
}

impl LaneCall for TakeReady {
    const OP: Op = Op(49);
    const IS_REPEATABLE: bool = false;
    type Feature = Lane;
    type Reply = Ready;

    fn serve(self, lane: &Rc<Lane>, responder: Responder<Ready>) {
        let (ticket, mut sets) = (self.ticket, lane.polls.ready_sets.borrow_mut());
        if self.is_first {
            sets.open(ticket);
        }
        if sets.set(ticket).is_none() {
            return responder.send(Err(Error::not_leader(lane.id)));
        }
        let mut changed = Vec::new();
        for (watched, known) in self.watches {
            match bounds(lane, watched) == Some(known) {
                true => sets.watch(ticket, watched),
                false => changed.push(watched),
            }
        }
        let set = sets.set(ticket).expect("it was found above");
        set.extend(changed);
        let must_wait = set.is_empty() && !self.timeout.is_zero();
        drop(sets);
        if !must_wait {
            return responder.send(take(lane, ticket));
        }
        let own = Rc::downgrade(lane);
        let woken = Responder::calling(move |_| {
            if let Some(lane) = own.upgrade() {
                responder.send(take(&lane, ticket));
            }
        });
        let deadline = lane.host.now().saturating_add(self.timeout);
        lane.polls.await_ready_set(ticket, deadline, woken);
    }
}

fn bounds(lane: &Lane, (partition, _): Watched) -> Option<Bounds> {
    lane.extent(partition).ok().as_ref().map(Bounds::of)
}

fn take(lane: &Lane, ticket: Ticket) -> Result<Ready, Error> {
    let mut sets = lane.polls.ready_sets.borrow_mut();
    let set = sets.set(ticket).ok_or(Error::not_leader(lane.id))?;
    let ready = set.drain(..set.len().min(CALL_ROWS_MAX));
    Ok(ready
        .map(|watched| (watched, bounds(lane, watched)))
        .collect())
}

/// Ends a session's set and its wait, and takes back some of its watches, on any replica.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Unwatch {
    pub ticket: Ticket,
    pub watches: Vec<Watched>,
}

impl Call for Unwatch {
    const OP: Op = Op(50);
    type Reply = ();

    fn serve(self, router: &Rc<Router>, lane: LaneId, responder: Responder<()>) {
        if let Some(lane) = router.feature::<Lane>(lane) {
            let mut sets = lane.polls.ready_sets.borrow_mut();
            sets.close(self.ticket);
            (self.watches.into_iter()).for_each(|watched| sets.unwatch(self.ticket, watched));
            drop(sets);
            lane.polls.wake(self.ticket);
        }
        responder.send(Ok(()));
    }
}
