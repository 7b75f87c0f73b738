//! The messages between nodes: a postcard head, then raw bytes that are never copied into it.
//!
//! A later protocol may add variants at the end of these enums. It changes no field.

use bytes::Bytes;
use millrace_state::{NodeId, ReplicaId};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::status::NodeStatus;

/// The oldest protocol between nodes that this release speaks.
pub const PROTOCOL_MIN: u16 = 1;
/// The newest. `docs/cluster.md` lists what each adds.
pub const PROTOCOL_MAX: u16 = 3;

/// A message's head. On the wire the sender's [`NodeId`] comes before it.
#[derive(Debug, Serialize, serde::Deserialize)]
pub enum Body {
    /// The data of its entries follows.
    Raft(RaftHead),
    NodeStatus {
        status: NodeStatus,
        /// The sender's wall clock.
        wall_ms: i64,
    },
    /// The request follows.
    Call { token: u64, op: Op },
    /// The result follows.
    Reply { token: u64 },
}

/// The Raft messages that may cross the network. A peer can never propose.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, serde::Deserialize)]
pub enum RaftKind {
    Append,
    AppendReply,
    Heartbeat,
    HeartbeatReply,
    PreVote,
    PreVoteReply,
    Vote,
    VoteReply,
    TimeoutNow,
    /// The leader's log starts at `index`, which is past what it thinks the follower has.
    Behind,
}

#[derive(Debug, Serialize, serde::Deserialize)]
pub struct RaftHead {
    pub kind: RaftKind,
    pub from: ReplicaId,
    pub to: ReplicaId,
    pub term: u64,
    pub log_term: u64,
    /// In a heartbeat, the leader's last.
    pub index: u64,
    pub commit: u64,
    pub commit_term: u64,
    pub reject: bool,
    /// Raft needs it only in an `AppendReply`. In others it is the [`RaftHead::stamp`].
    pub reject_hint: u64,
    /// A vote that the old leader asked for, which its lease must not hold up.
    pub is_handover: bool,
    /// From a leader: the first index that some replica still lacks.
    pub keep_from: u64,
    /// From a follower: it is out of space. From a leader: the lane refuses records for lack of it.
    pub is_full: bool,
    /// The term, kind and size of each entry after `index`.
    pub entries: Vec<(u64, u8, u32)>,
}

impl RaftHead {
    /// A time on the leader's clock, for its lease. A node of 0.1.0 neither sends nor reads one.
    pub fn stamp(&self) -> Option<u64> {
        Some(self.reject_hint).filter(|stamp| *stamp > 0)
    }

    pub(crate) fn set_stamp(&mut self, stamp: u64) {
        self.reject_hint = stamp;
    }
}

impl Body {
    pub fn encode(&self, from: NodeId) -> Bytes {
        encode(&(from, self))
    }
}

pub fn encode(value: &impl Serialize) -> Bytes {
    let encoded = postcard::to_extend(value, Vec::with_capacity(128));
    encoded.expect("messages have known lengths").into()
}

/// The value at the front of `bytes`, and what follows it.
pub fn decode<T: DeserializeOwned>(bytes: &Bytes) -> Option<(T, Bytes)> {
    let (value, rest) = postcard::take_from_bytes(bytes).ok()?;
    Some((value, bytes.slice(bytes.len() - rest.len()..)))
}

/// The number of a kind of request between nodes. A number is never used for another kind.
///
/// Each call declares its own, so search `shards/` for `Op(` and take one above the highest. If older
/// nodes of the newest protocol lack the call, it needs a new protocol, and an arm in [`Op::protocol`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, serde::Deserialize)]
pub struct Op(pub u32);

impl Op {
    pub const APPEND: Self = Self(0);
    pub const EXPORT_OPEN: Self = Self(1);
    pub const EXPORT_NEXT: Self = Self(2);
    pub const BACKUP: Self = Self(34);

    /// The first protocol in which every node is sure to know it.
    pub fn protocol(self) -> u16 {
        match self.0 {
            ..36 => PROTOCOL_MIN,
            _ => 3,
        }
    }
}
