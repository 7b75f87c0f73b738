//! What a shard needs to serve queue calls for the lanes that it leads. Its lanes share one, since
//! the cache and the limit on leases are the shard's.

use std::rc::Rc;

use millrace_replication::Responder;
use millrace_runtime::Budget;
use millrace_state::LaneId;

use super::batch_cache::BatchCache;
use super::dead_letter::DeadLetterMover;
use super::routes::QueueRoutes;
use crate::lane::Feature;
use crate::routing::Router;

pub(super) struct QueueLeader {
    pub router: Rc<Router>,
    pub routes: Rc<QueueRoutes>,
    pub cache: Rc<BatchCache>,
    pub dead_letters: Rc<DeadLetterMover>,
    /// Shared with fetches.
    pub replies: Rc<Budget>,
}

/// Calls `serve` with a feature of `lane` if this node leads it, and refuses otherwise.
pub(super) fn serve_as_leader<F: Feature, T: Send + 'static>(
    router: &Router,
    lane: LaneId,
    responder: Responder<T>,
    serve: impl FnOnce(Rc<QueueLeader>, Rc<F>, Responder<T>),
) {
    match router.leader(lane) {
        Ok(feature) => serve(router.service(), feature, responder),
        Err(error) => responder.send(Err(error)),
    }
}
