//! The Kafka adapter: it decodes each request, sends typed requests, and encodes the reply.
//!
//! - A frame's lengths are all checked before anything is allocated for it.
//! - A request that cannot be understood closes the connection, as in Kafka, and is logged.
//! - Only [`brokers`] knows which nodes there are. [`errors`] gives each error its usual code.

mod acls;
mod adapter;
mod brokers;
mod call;
mod cluster;
mod configs;
mod counters;
mod credentials;
mod decode;
mod describe_configs;
mod encode;
mod errors;
mod fetch;
mod fetch_reply;
mod fetch_request;
mod fetch_session;
mod first_batches;
mod gaps;
mod gate;
mod group_admin;
mod groups;
mod listing;
mod metadata;
mod offsets;
mod partitions;
mod produce;
mod produce_response;
mod quotas;
mod sasl;
#[cfg(test)]
mod tests;
mod text;
mod throttle;
mod topic_change;
mod topics;
mod transactions;

pub use adapter::KafkaAdapter;
pub use counters::Counters;
