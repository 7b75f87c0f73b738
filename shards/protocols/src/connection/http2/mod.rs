//! HTTP/2 connections, for a protocol that has streams in place of frames. They are in the same table,
//! and under the same limits and budgets, as the others.
//!
//! ```text
//! serve      one connection's task: it runs `h2` over `io`, and gives each stream a task
//! link       what a connection's streams share: their line, and the times that the sweep reads
//! incoming   a request's bytes, admitted by their size
//! outgoing   a reply's bytes, and where they wait for a slow reader
//! ```
//!
//! - Flow control is the back-pressure. A stream gets more window only for bytes that are admitted,
//!   and until then it holds one window at most, which counts among its connection's buffers.
//! - No call starts while a quota pauses the connection, or while the client is behind with its replies.
//! - A connection stays on the shard that accepted it.

mod incoming;
mod io;
mod link;
mod outgoing;
mod serve;

pub use incoming::{Incoming, ReadError};
pub use link::{Busy, Cut, Link, Turn};
pub use outgoing::Outgoing;
pub(super) use serve::serve;
pub use serve::{Exchange, Service};
