//! Identifiers. None but a node's is ever reused within a store.

use std::fmt;

use serde::{Deserialize, Serialize};

macro_rules! identifier {
    ($(#[$doc:meta])* $name:ident($number:ty)) => {
        $(#[$doc])*
        #[derive(
            Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
        )]
        pub struct $name(pub $number);

        impl fmt::Display for $name {
            fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
                self.0.fmt(formatter)
            }
        }
    };
}

identifier! {
    /// One commit log and the state built from it, counted from 0.
    LaneId(u32)
}

identifier! {
    /// A partition, counted from 1. Truncating or re-creating its topic gives it a new id.
    PartitionId(u64)
}

identifier! {
    /// A topic, counted from 1. Re-creating it gives it a new id.
    TopicId(u64)
}

identifier! {
    /// One broker of a cluster, as its configuration numbers it. A single node is 1.
    NodeId(u32)
}

identifier! {
    /// One node's replica of a log: its id in Raft. A replica that is lost or damaged comes back
    /// under a new id, so that nothing relies on the old one's votes and acknowledgements.
    ReplicaId(u64)
}

identifier! {
    /// A queue group on one topic. The high half counts up. The low half is random, so that a catalog
    /// recovered from an older copy never reuses an id.
    QueueGroupId(u64)
}

identifier! {
    /// A Kafka producer, or the holder of a transactional id. It is random, and a negative one
    /// means none.
    ProducerId(i64)
}

impl ProducerId {
    /// The lower bound of a range of keys.
    pub const MIN: Self = Self(i64::MIN);
    /// The upper bound of a range of keys.
    pub const MAX: Self = Self(i64::MAX);

    /// A new id: 62 of the bits of `random`.
    pub fn from_random(random: u64) -> Self {
        Self((random >> 2) as i64)
    }
}

impl LaneId {
    /// Names the catalog's Raft group.
    pub const CATALOG: Self = Self(u32::MAX);
    /// A lane that no node has or leads.
    pub const UNKNOWN: Self = Self(u32::MAX - 1);

    /// `lane 3`, or `the catalog`.
    pub fn describe(self) -> String {
        match self {
            Self::CATALOG => "the catalog".into(),
            lane => format!("lane {lane}"),
        }
    }
}

impl ReplicaId {
    /// The node is the high half, and the incarnation the low one.
    pub fn new(node: NodeId, incarnation: u32) -> Self {
        Self(u64::from(node.0) << 32 | u64::from(incarnation))
    }

    pub fn node(self) -> NodeId {
        NodeId((self.0 >> 32) as u32)
    }
}

/// The longest producer id. The broker keeps one per producer and partition.
pub const PRODUCER_ID_BYTES_MAX: usize = 255;
