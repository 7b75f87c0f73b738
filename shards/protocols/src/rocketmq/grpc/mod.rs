//! The gRPC protocol of RocketMQ 5's SDKs.
//!
//! ```text
//! service      one stream: its headers, its login, its deadline and its trailers
//! methods      the table of methods; `call` is what their handlers take and give
//! client       what is kept for a connection; `renewals` extends its push consumer's leases
//! messages     gRPC's form of a message, in both directions
//! routes, sends, receives, settles, telemetry      the handlers
//! ```
//!
//! Results travel in each reply's `status`. gRPC's own status is only for what is wrong with the call itself.

mod call;
mod client;
mod client_id;
mod counters;
mod messages;
mod methods;
mod receives;
mod renewals;
mod routes;
mod sends;
mod service;
mod settles;
mod status;
mod stream;
mod telemetry;

pub use methods::method_names;
pub use service::GrpcService;

pub(crate) fn new_counters() -> Box<dyn crate::connection::AdapterCounters> {
    Box::new(counters::Counters::new(method_names()))
}
