//! Fetch sessions: what a connection's fetches remember, so that each costs only what has changed.
//!
//! ```text
//! on the shard of the connection   store, session, table
//! on the lane                      watch
//! ```

mod session;
mod store;
mod table;
mod watch;

pub use session::Session;
pub use store::Sessions;
pub use table::{Outcome, Row, SessionFrom, Table, TopicName};
pub use watch::Bounds;
