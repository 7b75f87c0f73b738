//! What a shard counts of its client connections.

use std::any::Any;

use millrace_runtime::{Counter, Metric};

/// What one adapter counts on one shard.
pub trait AdapterCounters: Any {
    fn samples(&self, shard: usize) -> Vec<Metric>;
}

#[derive(Default)]
pub struct Counters {
    pub connections_accepted: Counter,
    pub connections_refused: Counter,
    pub connections_moved: Counter,
    pub connections_timed_out: Counter,
    pub protocol_violations: Counter,
    pub requests: Counter,
    pub failed_requests: Counter,
    pub oversized_requests: Counter,
    pub received_bytes: Counter,
    pub sent_bytes: Counter,
    pub tls_handshakes: Counter,
    pub failed_tls_handshakes: Counter,
    pub(super) of_adapters: Vec<Box<dyn AdapterCounters>>,
}

impl Counters {
    /// An adapter's own counters, which the shard was given at its start.
    pub fn of<T: AdapterCounters>(&self) -> &T {
        let mut all = self.of_adapters.iter();
        let found = all.find_map(|counters| (&**counters as &dyn Any).downcast_ref());
        found.expect("an adapter's counters are listed in adapter_counters")
    }

    #[rustfmt::skip]
    pub(super) fn metrics(&self, connections: usize, admitted_bytes: usize) -> Vec<Metric> {
        vec![
            Metric::gauge("connections", "Open client connections", connections as u64),
            Metric::counter("connections_accepted", "Connections accepted", self.connections_accepted.get()),
            Metric::counter("connections_refused", "Connections closed at a limit on their number", self.connections_refused.get()),
            Metric::counter("connections_moved", "Connections handed to the shard that owns their traffic", self.connections_moved.get()),
            Metric::counter("connections_timed_out", "Connections closed for idling or stalling", self.connections_timed_out.get()),
            Metric::counter("protocol_violations", "Connections closed for a malformed frame", self.protocol_violations.get()),
            Metric::counter("requests", "Requests admitted", self.requests.get()),
            Metric::counter("failed_requests", "Requests refused or failed", self.failed_requests.get()),
            Metric::counter("oversized_requests", "Frames too large ever to be admitted", self.oversized_requests.get()),
            Metric::counter("received_bytes", "Bytes of admitted requests", self.received_bytes.get()),
            Metric::counter("sent_bytes", "Bytes sent to clients", self.sent_bytes.get()),
            Metric::gauge("admitted_bytes", "Request bytes held now", admitted_bytes as u64),
            Metric::counter("tls_handshakes", "TLS handshakes with clients that succeeded", self.tls_handshakes.get()),
            Metric::counter("failed_tls_handshakes", "TLS handshakes with clients that failed", self.failed_tls_handshakes.get()),
        ]
    }
}
