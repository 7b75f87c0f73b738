//! The remoting protocol, as name server and broker on one port.
//!
//! `adapter` takes frames, and `requests` lists the handler of each. Sends are stored and answered in
//! their order. Every other request runs as a task of its own, and is answered when it is ready.

#![allow(dead_code)]

mod adapter;
mod call;
mod counters;
mod halves;
mod members;
mod replies;
mod requests;
mod routes;
mod sends;
mod state;

pub use adapter::Remoting;
pub use counters::Counters;
pub use requests::REQUESTS;
