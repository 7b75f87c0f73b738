//! Everything that the Kafka adapter says about nodes: which there are, and which serves a lane.
//! A broker's id is its node's.

use std::collections::BTreeSet;

use kafka_protocol::messages::BrokerId;
use kafka_protocol::protocol::StrBytes;
use millrace_broker::api::Routes;
use millrace_state::cluster::Listener;
use millrace_state::{LaneId, NodeId, Placement};

use super::errors::{Code, epoch_code};
use super::text::text;

const NO_EPOCH: i32 = -1;

/// A node, and where Kafka clients reach it.
#[derive(Clone)]
pub(super) struct Broker {
    pub id: BrokerId,
    pub host: StrBytes,
    pub port: i32,
}

fn broker_id(node: NodeId) -> BrokerId {
    BrokerId(node.0 as i32)
}

/// The nodes that hold a lane.
pub(super) struct Replicas {
    /// `None` while there is no leader.
    pub leader: Option<BrokerId>,
    pub all: Vec<BrokerId>,
    pub in_sync: Vec<BrokerId>,
    pub offline: Vec<BrokerId>,
}

/// The cluster as one shard knew it at one moment, for the clients of one listener.
pub(super) struct Brokers<'a>(pub Routes, pub &'a Listener);

impl Brokers<'_> {
    /// `None` if the node lacks the listener.
    pub fn broker(&self, node: NodeId) -> Option<Broker> {
        self.0.address(node, self.1).map(|address| Broker {
            id: broker_id(node),
            host: text(&address.host),
            port: address.port.into(),
        })
    }

    fn has_listener(&self, node: NodeId) -> bool {
        self.0.address(node, self.1).is_some()
    }

    pub fn cluster_id(&self) -> StrBytes {
        text(format!("{:032x}", self.0.cluster_id()))
    }

    /// The node that is answering.
    pub fn own(&self) -> BrokerId {
        broker_id(self.0.own())
    }

    /// The live members. A node that is cut off lists them all, since clients forget the others.
    /// One that was just lost stays too: librdkafka hangs in a transaction if its group's
    /// coordinator is unlisted before it has looked for the next.
    pub fn brokers(&self) -> Vec<Broker> {
        let (routes, is_cut_off) = (&self.0, self.0.is_cut_off());
        let members = routes.members().into_iter();
        let is_recent = |node| routes.is_live(node) || routes.is_just_lost(node);
        let listed = members.filter(|info| is_cut_off || is_recent(info.id));
        listed.filter_map(|info| self.broker(info.id)).collect()
    }

    /// Where clients send topic changes. Any node passes them on to the catalog's leader.
    pub fn controller(&self) -> BrokerId {
        let leader = self.0.leader_id(LaneId::CATALOG);
        (leader.filter(|node| self.has_listener(*node))).map_or(self.own(), broker_id)
    }

    pub fn replicas(&self, lane: LaneId) -> Replicas {
        let (routes, all) = (&self.0, self.0.replicas(lane));
        let leader = routes
            .leader_id(lane)
            .filter(|node| self.has_listener(*node));
        let is_online = |node| routes.is_live(node) && self.has_listener(node);
        let offline = all.iter().copied().filter(|node| !is_online(*node));
        Replicas {
            leader: leader.map(broker_id),
            offline: offline.map(broker_id).collect(),
            in_sync: routes.in_sync(lane).into_iter().map(broker_id).collect(),
            all: all.into_iter().map(broker_id).collect(),
        }
    }

    /// It never falls. It is -1 until this node has heard of a leader.
    pub fn leader_epoch(&self, place: Placement) -> i32 {
        self.0.leader_epoch(place).unwrap_or(NO_EPOCH)
    }

    /// Whether a new partition is sure to be placed on just these nodes.
    pub fn would_place_on(&self, nodes: &[BrokerId]) -> bool {
        let members = BTreeSet::from_iter(self.0.members().iter().map(|info| broker_id(info.id)));
        nodes.len() == self.0.copies() && members == BTreeSet::from_iter(nodes.iter().copied())
    }

    /// See [`Routes::check_epoch`].
    pub fn check_epoch(&self, place: Placement, believed: i32) -> Result<(), Code> {
        self.0.check_epoch(place, believed).map_err(epoch_code)
    }
}
