//! What the shards need of the network between nodes. TCP provides it in a broker, and a seeded
//! model in the simulator.

use std::sync::Arc;

use bytes::Bytes;
use millrace_runtime::Class;
use millrace_state::{LaneId, NodeId};

/// No message is larger: the largest forwarded publish, with room for its other fields.
pub const MESSAGE_BYTES_MAX: usize = 160 << 20;

/// What a channel carries. Each kind has connections of its own, so that none holds up another.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Traffic {
    /// Raft's messages, which may be lost, repeated and reordered.
    Raft = 0,
    /// Forwarded requests, their replies, and each node's status.
    Calls = 1,
    /// The pieces of snapshots.
    Bulk = 2,
}

impl Traffic {
    /// Of the tasks that carry it. Calls are those of all clients, and the nodes' signs of life, so
    /// one client's heavy use must not put their link behind other requests.
    pub(crate) fn class(self) -> Class {
        match self {
            Self::Raft | Self::Calls => Class::Raft,
            Self::Bulk => Class::Request,
        }
    }
}

/// A one-way stream of messages about one Raft group. On every node it belongs to the shard that
/// [`Channel::shard`] names, whatever that node's core count.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Channel {
    /// A lane, or [`LaneId::CATALOG`].
    pub group: LaneId,
    pub traffic: Traffic,
}

impl Channel {
    /// Which of a node's `shards` sends and receives on it.
    pub fn shard(&self, shards: usize) -> usize {
        match self.group {
            LaneId::CATALOG => 0,
            lane => lane.0 as usize % shards,
        }
    }
}

/// Another node.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Peer {
    /// `None` for an address in `cluster.join`, until that node has spoken.
    pub node: Option<NodeId>,
    /// The `host:port` of its internal listener.
    pub address: Arc<str>,
}

/// One shard's way to other nodes.
///
/// A message arrives whole, through [`Inbox::receive`] on its channel's
/// shard. Except on [`Traffic::Raft`], a channel's messages arrive in order and at most once, and
/// any that are lost go with a call of [`Inbox::link_lost`] on the sender.
/// The receiver gets that call too when it sees the channel break, or
/// [`Inbox::link_closed`] if the sender is dead or has had its own call.
pub trait Network {
    /// Queues the message that is `parts` joined. It never waits, and never calls back into the
    /// shard from within this call.
    fn send(&self, to: &Peer, channel: Channel, parts: Vec<Bytes>);
}

/// Takes what arrives from other nodes on one shard. No call waits.
pub trait Inbox {
    /// One message from a peer that has authenticated.
    fn receive(&self, channel: Channel, message: Bytes);

    /// Messages to or from `node` on `channel` may have been lost.
    fn link_lost(&self, node: NodeId, channel: Channel);

    /// As [`Inbox::link_lost`], when `node` itself has closed the link on which it sends. A reset or
    /// a timeout is not that: `node` may not know of it.
    fn link_closed(&self, node: NodeId, channel: Channel);
}
