//! What a replica needs of its node. A single node runs the same code, with no network.
//!
//! ```text
//! network   the links between nodes, as a trait
//! message   what travels over them
//! status    each node's status, and the leaders that follow from them
//! context   what one shard's replicas share, and their requests to other nodes
//! record    the file that names a replica and its directory
//! ```

mod context;
mod message;
mod network;
mod record;
mod status;

pub use context::{Context, ShardSetup};
pub use message::{Body, Op, PROTOCOL_MAX, PROTOCOL_MIN, RaftHead, RaftKind, decode, encode};
pub use network::{Channel, Inbox, MESSAGE_BYTES_MAX, Network, Peer, Traffic};
pub(crate) use record::LIST_MAX;
pub use record::{ReplicaRecord, TornFlush};
pub use status::{CUT_OFF, ClusterStatus, LeaderStatus, NodeStatus, ReplicaStatus};
