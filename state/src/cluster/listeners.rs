//! The client listeners of a node. [`NodeInfo`](super::NodeInfo) has the addresses of `wire` and
//! `kafka`, and the catalog keeps the others beside it.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::Address;

/// The most `[[listeners]]` of one node.
pub const LISTENERS_MAX: usize = 16;
/// The first protocol between nodes in which the catalog records them.
pub const LISTENERS_PROTOCOL: u16 = 3;

/// What a listener's clients speak. It is stored, so it grows only at the end.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum ClientProtocol {
    Wire,
    Kafka,
    /// RocketMQ's remoting protocol: name server and broker in one.
    RocketMq,
    RocketMqGrpc,
}

impl ClientProtocol {
    pub const ALL: [Self; 4] = [Self::Wire, Self::Kafka, Self::RocketMq, Self::RocketMqGrpc];

    /// Its name in a configuration, which is also that of its listener in `[broker]`.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Wire => "wire",
            Self::Kafka => "kafka",
            Self::RocketMq => "rocketmq",
            Self::RocketMqGrpc => "rocketmq-grpc",
        }
    }

    pub fn is_rocketmq(self) -> bool {
        matches!(self, Self::RocketMq | Self::RocketMqGrpc)
    }
}

impl fmt::Display for ClientProtocol {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(self.as_str())
    }
}

/// One client listener of one node.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Listener {
    pub name: String,
    pub protocol: ClientProtocol,
    /// What its clients are told to dial.
    pub address: Address,
    /// Whether it takes nothing but TLS.
    pub has_tls: bool,
}

impl Listener {
    /// The protocol's listener in `[broker]`, without TLS.
    pub fn of_broker(protocol: ClientProtocol, address: Address) -> Self {
        Self {
            name: protocol.as_str().into(),
            protocol,
            address,
            has_tls: false,
        }
    }

    /// Whether it is one of `[[listeners]]`.
    pub fn is_extra(&self) -> bool {
        self.name != self.protocol.as_str()
    }

    /// Whether other nodes learn of it from the catalog, and not from its node's `NodeInfo`.
    pub fn is_in_catalog(&self) -> bool {
        self.is_extra() || self.protocol.is_rocketmq()
    }

    /// Whether this listener's clients may be sent to `other`, which is on another node.
    pub fn matches(&self, other: &Self) -> bool {
        self.name == other.name && self.protocol == other.protocol
    }
}
