//! Keeps copies of a log on several nodes, and carries requests between shards and between nodes.
//!
//! Each row imports only from those above it:
//!
//! ```text
//! options, layout, usage   a shard's configuration, its store's directories, and their size
//! limits, pem              counts of refusals at limits, and certificates
//! responder, mesh          answers to requests, and requests to the node's other shards
//! key_index, held_index    the rows that an applied entry adds to the log's indexes
//! node                     the messages between nodes, their statuses, and a shard's `Context`
//! peers                    the TCP links that carry those messages
//! replica                  one member of one Raft group
//! cluster                  opening, rebuilding and moving replicas; it re-exports `node`
//! ```

pub mod cluster;
pub mod held_index;
pub mod inflate;
pub mod key_index;
pub mod limits;
pub mod peers;
pub mod pem;
pub mod replica;

mod budgets;
mod layout;
mod memory;
mod mesh;
mod node;
mod options;
mod responder;
mod state_memory;
mod usage;
mod work_memory;

pub use budgets::Memory;
pub use layout::{IDENTITY_FILE, Identity, Layout, Root};
pub use memory::Share;
pub use mesh::{Mesh, Message, Outbox};
pub use options::{ClusterOptions, Options, STORED_BYTES_MAX, Sizes};
pub use responder::{Answer, Responder, Settled, Stamp};
pub use state_memory::StateMemory;
pub use usage::Usage;
pub use work_memory::{FREE_BYTES, Reservation, WorkMemory};
