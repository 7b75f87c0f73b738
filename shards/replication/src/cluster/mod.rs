//! Keeps each Raft group's replicas on the nodes that the catalog names.
//!
//! ```text
//! supervisor       this node's part in one group: opens and removes its replica
//! reconcile        the supervisor's task, which decides what is due
//! plan             on a leader: hands over and changes members, as `next_step` says
//! exports          sending a snapshot of a whole log
//! snapshot         fetching one, if `snapshot_space` finds the space
//! recover          going on without a lost majority
//! ```
//!
//! Nothing here is a one-off command. The catalog says what should be, statuses say what is, and
//! each part keeps taking the next step between the two, so any step can be lost or repeated.

mod exports;
mod next_step;
mod plan;
mod reconcile;
mod recover;
mod snapshot;
mod snapshot_space;
mod supervisor;

pub use recover::{LaneRecovery, Recovery, recover};
pub use supervisor::ReplicaSupervisor;

pub use crate::node::{
    Body, CUT_OFF, Channel, ClusterStatus, Context, Inbox, LeaderStatus, MESSAGE_BYTES_MAX,
    Network, NodeStatus, Op, PROTOCOL_MAX, PROTOCOL_MIN, Peer, RaftHead, RaftKind, ReplicaRecord,
    ReplicaStatus, ShardSetup, Traffic, decode, encode,
};
