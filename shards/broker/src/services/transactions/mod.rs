//! Transactions, as every protocol runs them.
//!
//! ```text
//! service      the way in, on the shard that took the request
//! coordinate   one request to a coordinator, with the calls to participants that it takes
//! coordinator  the transactional ids that a lane coordinates
//! participant  a lane's part in the transactions that touch it
//! offsets      a group's offsets inside a transaction
//! listing      ids and open transactions, for operators
//! producers    the producers of a partition, for operators
//! sweeper      timeouts, and completion after a restart or a change of leader
//! ```
//!
//! A commit is the decision, then the markers on all lanes at once. Those on the coordinator's own
//! lane share the decision's flush. It is answered after the markers, so that a reader who starts
//! then sees it.

mod coordinate;
mod coordinator;
mod listing;
mod metrics;
mod offsets;
mod participant;
mod producers;
mod service;
mod status;
mod sweeper;

use std::rc::Rc;

use millrace_runtime::Class;

use crate::lane::{Features, Lane};
use crate::routing::{Handler, Router};
use crate::services::groups::Groups;

pub use coordinate::CoordinatorRequest;
pub use listing::{FindTransactionalId, ListedId};
pub use metrics::metrics;
pub use offsets::GroupMember;
pub use participant::kafka_epoch;
pub use producers::{ListProducers, ProducerInfo};
pub use service::Transactions;
pub use status::TransactionStatus;

/// Adds the features for transactions to a lane that has opened.
pub fn attach(lane: &Rc<Lane>, groups: Rc<Groups>, features: &mut Features) {
    let coordinator = Rc::new(coordinator::TransactionCoordinator::new(lane.clone()));
    let participant = Rc::new(participant::TransactionParticipant::new(
        lane.clone(),
        groups,
    ));
    features.add(coordinator.clone());
    features.add(participant.clone());
    features.add(Rc::new(sweeper::Sweeper::new(coordinator, participant)));
}

/// Starts a shard's service, and the task that sweeps its lanes until the service is dropped.
pub fn start(router: &Rc<Router>) -> Rc<Transactions> {
    let service = Rc::new(Transactions::new(router.clone()));
    router.context.mesh.register(&service);
    let task = sweeper::run(Rc::downgrade(&service), router.host.clone());
    router.host.spawn_in(Class::Background, Box::pin(task));
    service
}

pub fn calls() -> Vec<Handler> {
    vec![
        Handler::of::<FindTransactionalId>(),
        Handler::of::<ListProducers>(),
        Handler::of::<coordinate::Coordinate>(),
        Handler::of::<listing::ListIds>(),
        Handler::of::<listing::ListOpenPartitions>(),
        Handler::of::<listing::ListStatuses>(),
        Handler::of::<offsets::StageKafkaOffsets>(),
        Handler::of::<offsets::StageWireOffsets>(),
        Handler::of::<offsets::StageWireOffsetsFor>(),
        Handler::of::<participant::Participate>(),
    ]
}
