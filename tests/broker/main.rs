//! The real `millrace` binary, driven from outside over real sockets.
//!
//! Every area is a module of this one test binary, so that it is linked once.

mod bench;
pub mod support;

mod cli_records;
mod cli_topics;
mod rust_client;
