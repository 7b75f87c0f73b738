//! Topics read as work queues. Any shard of any node takes a request, and asks the lanes.
//!
//! ```text
//! on the shard that took the request   pop, start, round, wait_list, settle, admin
//! on the lane's shard, for requests    leader, ready, take, watch, counts, batch_cache
//! on the lane's shard, unasked         dead_letter, monitor
//! on both                              routes, lease
//! ```
//!
//! Only a lane's leader grants or ends a lease, in one step against its entries in flight. No
//! message and no confirmation leaves before that entry is replicated.

mod admin;
mod batch_cache;
mod counts;
mod dead_letter;
mod lane_queues;
mod leader;
mod lease;
mod monitor;
mod pop;
mod ready;
mod round;
mod routes;
mod runs;
mod service;
mod settle;
mod start;
mod take;
mod wait_list;
mod watch;

use std::rc::Rc;

use crate::lane::{Features, Lane};
use crate::routing::Handler;

pub use counts::message_statuses;
pub use lease::Lease;
pub use pop::{PopOptions, Popped};
pub use service::QueueService;
pub use start::YOUNG_PARTITION_MS;

/// Adds the feature for queues to a lane that has opened.
pub fn attach(lane: &Rc<Lane>, features: &mut Features) {
    let ready = Rc::new(ready::ReadyQueues::new(lane.clone()));
    lane.listen(&ready);
    features.add(ready);
}

pub fn calls() -> Vec<Handler> {
    vec![
        Handler::of::<admin::Redrive>(),
        Handler::of::<admin::Reset>(),
        Handler::of::<counts::CountQueues>(),
        Handler::of::<settle::Settle>(),
        Handler::of::<take::Take>(),
        Handler::of::<take::TakeShare>(),
        Handler::of::<watch::CountReady>(),
        Handler::of::<watch::IdleTime>(),
        Handler::of::<watch::Watch>(),
    ]
}
