//! Client connections, and an adapter for each protocol.
//!
//! ```text
//! security     certificates, TLS and tokens, with threads for their slow work
//! connection   framing, admission by memory, logins and the order of replies, for any protocol
//! wire, kafka  the adapters, with the two in `rocketmq`
//! ```
//!
//! An adapter decodes, sends typed requests through its [`millrace_broker::api::Caller`], and
//! encodes. It can reach nothing else of the broker.

mod chunks;
pub mod connection;
mod guess;
pub mod kafka;
pub mod rocketmq;
pub mod security;
pub mod wire;

/// One shard's counters of every adapter that has its own, for [`connection::Connections::start`].
pub fn adapter_counters() -> Vec<Box<dyn connection::AdapterCounters>> {
    vec![
        Box::new(kafka::Counters::default()),
        rocketmq::remoting::new_counters(),
        rocketmq::grpc::new_counters(),
    ]
}
