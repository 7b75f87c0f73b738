//! What a client quota limits, and whom it is for. The names are Kafka's.

use std::fmt;
use std::str::FromStr;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

/// What a quota limits, on each node.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum QuotaKey {
    /// Bytes of records written in a second.
    ProducerByteRate,
    /// Bytes of records read in a second.
    ConsumerByteRate,
    /// The time that requests run, in percent of one core.
    RequestPercentage,
    /// Partitions created or deleted in a second.
    ControllerMutationRate,
}

impl QuotaKey {
    /// Every key.
    pub const ALL: [Self; 4] = [
        Self::ProducerByteRate,
        Self::ConsumerByteRate,
        Self::RequestPercentage,
        Self::ControllerMutationRate,
    ];

    /// As both protocols spell it.
    pub fn name(self) -> &'static str {
        match self {
            Self::ProducerByteRate => "producer_byte_rate",
            Self::ConsumerByteRate => "consumer_byte_rate",
            Self::RequestPercentage => "request_percentage",
            Self::ControllerMutationRate => "controller_mutation_rate",
        }
    }

    /// Whether its value is bytes a second.
    pub fn is_byte_rate(self) -> bool {
        matches!(self, Self::ProducerByteRate | Self::ConsumerByteRate)
    }
}

impl FromStr for QuotaKey {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        let found = Self::ALL.into_iter().find(|key| key.name() == name);
        found.ok_or_else(|| format!("a quota is one of {}", Self::ALL.map(Self::name).join(", ")))
    }
}

/// Whom a quota is for: a user, a client id, or that client id of that user.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct QuotaEntity {
    /// A name, or [`QuotaEntity::DEFAULT`].
    pub user: Option<Arc<str>>,
    /// The same.
    pub client_id: Option<Arc<str>>,
}

impl QuotaEntity {
    /// Stands for each user, or each client id, that has no quota of its own.
    pub const DEFAULT: &str = "<default>";

    /// All the clients of one user together.
    pub fn user(name: &str) -> Self {
        Self {
            user: Some(name.into()),
            client_id: None,
        }
    }

    /// The clients with this id, of whichever users.
    pub fn client_id(id: &str) -> Self {
        Self::default().with_client_id(id)
    }

    /// Only its clients with this id.
    pub fn with_client_id(self, id: &str) -> Self {
        Self {
            client_id: Some(id.into()),
            ..self
        }
    }
}

impl fmt::Display for QuotaEntity {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (&self.user, &self.client_id) {
            (Some(user), Some(id)) => write!(formatter, "client id {id} of user {user}"),
            (Some(user), None) => write!(formatter, "user {user}"),
            (None, Some(id)) => write!(formatter, "client id {id}"),
            (None, None) => formatter.write_str("nobody"),
        }
    }
}
