//! Everything that the Kafka adapter says about nodes: which there are, and which serves a lane.
//! A single node is broker 1, and leads every lane in epoch 0.

use std::cmp::Ordering;

use kafka_protocol::messages::BrokerId;
use kafka_protocol::protocol::StrBytes;
use millrace_state::LaneId;
use millrace_state::cluster::Address;

use super::errors::Code;
use super::text;
use crate::Shard;

const NODE: BrokerId = BrokerId(1);

/// A node, and where Kafka clients reach it.
#[derive(Clone)]
pub(super) struct Broker {
    pub id: BrokerId,
    pub host: StrBytes,
    pub port: i32,
}

/// The nodes that hold a lane.
pub(super) struct Replicas {
    /// `None` while there is no leader.
    pub leader: Option<BrokerId>,
    pub all: Vec<BrokerId>,
    pub in_sync: Vec<BrokerId>,
}

/// The cluster as one shard knows it now.
#[derive(Clone, Copy)]
pub(super) struct Routes<'a> {
    shard: &'a Shard,
    advertised: &'a Address,
}

impl<'a> Routes<'a> {
    pub fn new(shard: &'a Shard, advertised: &'a Address) -> Self {
        Self { shard, advertised }
    }

    pub fn cluster_id(self) -> StrBytes {
        text(format!("{:032x}", self.shard.catalog().cluster().id))
    }

    /// The node that is answering.
    pub fn own(self) -> Broker {
        Broker {
            id: NODE,
            host: text(&self.advertised.host),
            port: self.advertised.port.into(),
        }
    }

    pub fn brokers(self) -> Vec<Broker> {
        vec![self.own()]
    }

    /// Where clients send topic changes.
    pub fn controller(self) -> BrokerId {
        NODE
    }

    /// The leader of `lane`, which coordinates the groups of its slots.
    pub fn coordinator(self, _lane: LaneId) -> Option<Broker> {
        Some(self.own())
    }

    pub fn replicas(self, _lane: LaneId) -> Replicas {
        Replicas {
            leader: Some(NODE),
            all: vec![NODE],
            in_sync: vec![NODE],
        }
    }

    /// It never falls.
    pub fn leader_epoch(self, lane: LaneId) -> i32 {
        crate::lane::leader_epoch(self.shard.view().term(lane))
    }

    /// Whether a new partition is sure to be placed on just these nodes.
    pub fn would_place_on(self, nodes: &[BrokerId]) -> bool {
        nodes == [NODE]
    }

    /// Compares the epoch that a client believes in, or -1 for none, with the lane's.
    pub fn check_epoch(self, lane: LaneId, believed: i32) -> Result<(), Code> {
        match believed.cmp(&self.leader_epoch(lane)) {
            Ordering::Less if believed >= 0 => Err(Code::FencedLeaderEpoch),
            Ordering::Greater => Err(Code::UnknownLeaderEpoch),
            _ => Ok(()),
        }
    }
}
