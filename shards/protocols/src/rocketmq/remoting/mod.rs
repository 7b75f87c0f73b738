//! The remoting protocol, as name server and broker on one port.
//!
//! `adapter` takes frames, and `requests` lists the handler of each. Sends are stored and answered in
//! their order. Every other request runs as a task of its own, and is answered when it is ready.

mod adapter;
mod admin;
mod assignments;
mod call;
mod counters;
mod halves;
mod locks;
mod lookups;
mod members;
mod offsets;
mod origins;
mod pop;
mod progress;
mod pulled;
mod pulls;
mod questions;
mod replies;
mod requests;
mod retries;
mod retry_limit;
mod routes;
mod send_header;
mod sends;
mod state;

pub use adapter::Remoting;
pub use requests::REQUESTS;

pub(crate) fn new_counters() -> Box<dyn crate::connection::AdapterCounters> {
    Box::new(counters::Counters::new(
        REQUESTS.iter().map(|(_, name)| *name),
    ))
}
