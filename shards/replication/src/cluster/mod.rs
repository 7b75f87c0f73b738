//! What makes nodes a cluster. A single node runs the same code, with no network.
//!
//! ```text
//! network    what the shards need of the links between nodes
//! message    what travels over them
//! context    one shard's view of the cluster, and its requests to other nodes
//! calls      the requests that another node may make of this one
//! view       each node's status, and the routes that follow from them
//! atlas      those routes and the plan, as clients and operators are told of them
//! gossip     on shard 0: exchanges statuses, and publishes catalog and view to the shards
//! berth      this node's place in one Raft group: opens, rebuilds and drops its replica
//! steer      a leader's next step towards the catalog's plan for its group
//! snapshot   copying a whole log to a node that needs one
//! fit        whether this node has room for such a copy
//! record     the file that names a replica and its directory
//! recover    going on without a lost majority
//! ```
//!
//! Nothing here is a one-off command. The catalog says what should be, statuses say what is, and
//! each part keeps taking the next step between the two, so any step can be lost or repeated.

mod cluster_status;
mod context;
mod fit;
mod message;
mod network;
mod record;
mod recover;
mod snapshot;
mod steer;
mod supervisor;

pub use cluster_status::{ClusterStatus, Leading, NodeStatus, Report};
pub use context::{Context, Setup};
pub use message::{Body, Op, RaftHead, RaftKind, decode, encode};
pub use message::{PROTOCOL_MAX, PROTOCOL_MIN};
pub use network::{Channel, Inbox, MESSAGE_BYTES_MAX, Network, Peer, Traffic};
pub use record::Record;
pub use recover::{Kept, Recovery, recover};
pub use supervisor::ReplicaSupervisor;
