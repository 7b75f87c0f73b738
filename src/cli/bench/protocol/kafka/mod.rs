//! The Kafka protocol, for any broker that speaks it.

mod call;
mod fetch;
mod produce;
mod setup;
mod transaction;

pub(super) use setup::Kafka;
