//! Transactions, as every protocol runs them.
//!
//! ```text
//! coordinator  a producer's requests, on the node that leads its id's slot
//! participant  what the coordinator asks of the lanes that a transaction touches
//! offsets      a group's offsets inside a transaction
//! survey       lists and descriptions, for people
//! watch        timeouts, and completion after a restart or a change of leader
//! ```
//!
//! A commit takes two writes in a row: the decision, then the markers on all lanes at once. It is
//! answered after the markers, so that a reader who starts then sees it.

mod coordinator;
mod offsets;
mod participant;
mod survey;
mod watch;

use std::rc::Rc;

use millrace_state::transactions::{Participant, Transactor};
use millrace_state::{Error, LaneId};

use crate::routing::{Handler, Router};

pub use coordinator::Coordinate;
pub use coordinator::{Request, TransactionStatus};
pub use offsets::{STABLE_PATIENCE, STABLE_POLL, StageOffsets};
pub use participant::Participate;
pub use survey::{ListHolds, ListTransactions};
pub use watch::Watch;

impl Router {
    /// The lane that coordinates a transactional id.
    pub fn transaction_lane(&self, id: &str) -> Result<LaneId, Error> {
        let catalog = self.catalog();
        let has_slots = catalog.lanes().next().is_some();
        has_slots
            .then(|| catalog.coordinator(id))
            .ok_or(Error::NotReady)
    }

    /// Whether a forced recovery gave the lane up, so that it will never answer.
    fn is_given_up(&self, lane: LaneId) -> bool {
        let catalog = self.catalog();
        let cluster = catalog.cluster();
        (lane.0 as usize) < cluster.lanes.len() && cluster.plan(lane).is_none()
    }

    /// Has the coordinator of `id` serve `request`, on whichever node that is.
    pub async fn transact(
        self: &Rc<Self>,
        id: &str,
        request: Request,
    ) -> Result<TransactionStatus, Error> {
        let (lane, id) = (self.transaction_lane(id)?, id.into());
        self.ask(lane, Coordinate { id, request }).await
    }

    /// Makes `participant` part of the open Wire v2 transaction of `who`, unless it is already.
    pub async fn join_transaction(
        self: &Rc<Self>,
        who: &Transactor,
        participant: Participant,
    ) -> Result<(), Error> {
        let known = Participate::Check(who.clone(), participant.clone());
        match self.ask(participant.lane(), known).await {
            Err(Error::Transaction(_)) => {
                let request = Request::Add(who.clone(), vec![participant]);
                self.transact(&who.id, request).await.map(drop)
            }
            result => result.map(drop),
        }
    }
}

/// Wire v2's epochs outgrow the field that Kafka has for them. Readers do not act on it.
pub fn kafka_epoch(epoch: i64) -> i16 {
    epoch.try_into().unwrap_or(i16::MAX)
}

pub fn calls() -> Vec<Handler> {
    vec![
        Handler::of::<Coordinate>(),
        Handler::of::<Participate>(),
        Handler::of::<StageOffsets>(),
        Handler::of::<ListTransactions>(),
        Handler::of::<ListHolds>(),
    ]
}
