//! Kafka's group and offset requests.

pub mod member;
mod membership;
mod offsets;
mod with_wire;

use crate::support::{Broker, Setup};

/// Two shards, so that requests cross the mesh, and topics `t` and `u` of two partitions.
fn start() -> Broker {
    let broker = Setup::new().shards(2).start();
    broker.client().create("t", 2);
    broker.client().create("u", 2);
    broker
}
