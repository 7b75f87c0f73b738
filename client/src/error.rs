//! What can go wrong, and whether trying again can help.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use millrace_model::Outcome;
use millrace_model::binary::DecodeError;
use millrace_wire::v2::{ErrorClass, TypedError};

/// Why a call failed.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The broker refused. The code says why.
    #[error(transparent)]
    Broker(Box<TypedError>),
    /// No broker could be reached, so nothing was sent.
    #[error("cannot connect to {address}: {source}")]
    #[non_exhaustive]
    Connect {
        /// The last address tried.
        address: String,
        /// What happened there.
        source: Arc<io::Error>,
    },
    /// The connection broke. A change that was asked for may have been made.
    #[error("lost the connection to {address}: {source}")]
    #[non_exhaustive]
    Disconnected {
        /// The broker.
        address: String,
        /// How it broke.
        source: Arc<io::Error>,
    },
    /// No answer came in time. A change that was asked for may have been made.
    #[error("timed out after {0:?}")]
    Timeout(Duration),
    /// The other side broke the protocol, or sent damaged data.
    #[error("bad reply from the broker: {0}")]
    Protocol(String),
    /// The call or the configuration is wrong in itself. Nothing was sent.
    #[error("{0}")]
    Invalid(String),
    /// The broker ended a subscription for good, for this reason.
    #[error("the broker ended the stream: {}", .0.escape_debug())]
    StreamEnded(String),
    /// The operating system refused the client a resource.
    #[error("cannot start a thread: {0}")]
    System(Arc<io::Error>),
}

impl Error {
    /// The broker's error, if it sent one.
    pub fn broker(&self) -> Option<&TypedError> {
        match self {
            Self::Broker(error) => Some(error),
            _ => None,
        }
    }

    /// The broker's error code, such as `topic_not_found`.
    pub fn code(&self) -> Option<&str> {
        self.broker().map(|error| error.code.as_str())
    }

    /// Whether the cause may pass by itself.
    pub fn is_retryable(&self) -> bool {
        match self {
            Self::Broker(error) => error.retryable,
            Self::Connect { .. } | Self::Disconnected { .. } | Self::Timeout(_) => true,
            _ => false,
        }
    }

    /// A numeric field of the broker's error.
    pub(crate) fn number(&self, name: &str) -> Option<u64> {
        self.broker()?.field(name)?.parse().ok()
    }

    /// The node that the broker says to ask instead.
    pub(crate) fn redirect(&self) -> Option<String> {
        let error = self
            .broker()
            .filter(|error| error.class == ErrorClass::Routing)?;
        match (
            error.field("leader"),
            error.field("host").zip(error.field("port")),
        ) {
            (Some(leader), _) => Some(leader.to_owned()),
            (_, Some((host, port))) if host.contains(':') => Some(format!("[{host}]:{port}")),
            (_, found) => found.map(|(host, port)| format!("{host}:{port}")),
        }
    }

    /// Whether the broker refused for a reason that another node may not have.
    pub(crate) fn is_node_local(&self) -> bool {
        const CODES: [&str; 4] = [
            "leader_not_found",
            "coordinator_not_available",
            "cluster_not_available",
            "shutting_down",
        ];
        self.code().is_some_and(|code| CODES.contains(&code))
    }

    /// Whether the host answered that nothing listens there.
    pub(crate) fn is_refused_connection(&self) -> bool {
        matches!(self, Self::Connect { source, .. } if source.kind() == io::ErrorKind::ConnectionRefused)
    }

    /// A failure of a connection before the request was sent on it.
    pub(crate) fn unreachable(address: &str, cause: Self) -> Self {
        Self::Connect {
            address: address.to_owned(),
            source: io::Error::other(cause).into(),
        }
    }

    /// What became of one attempt at a write that ended like this.
    pub(crate) fn outcome(&self) -> Outcome {
        match self {
            Self::Broker(error) => error.outcome().unwrap_or(match error.class {
                ErrorClass::Availability | ErrorClass::Internal => Outcome::Unknown,
                _ => Outcome::NotAccepted,
            }),
            Self::Connect { .. } | Self::Invalid(_) | Self::System(_) => Outcome::NotAccepted,
            _ => Outcome::Unknown,
        }
    }

    pub(crate) fn protocol(cause: impl ToString) -> Self {
        Self::Protocol(cause.to_string())
    }
}

impl From<TypedError> for Error {
    fn from(error: TypedError) -> Self {
        Self::Broker(Box::new(error))
    }
}

impl From<DecodeError> for Error {
    fn from(error: DecodeError) -> Self {
        Self::protocol(error)
    }
}

/// Why a record was not acknowledged, and whether it may be stored all the same.
#[derive(Clone, Debug, thiserror::Error)]
#[error("write failed with outcome {outcome}: {cause}")]
#[non_exhaustive]
pub struct SendError {
    /// Over all attempts. After `NotAccepted`, sending it again cannot duplicate it.
    pub outcome: Outcome,
    /// The refusal; or, when time ran out, the last obstacle.
    #[source]
    pub cause: Error,
}

impl SendError {
    pub(crate) fn not_accepted(cause: impl Into<Error>) -> Self {
        Self {
            outcome: Outcome::NotAccepted,
            cause: cause.into(),
        }
    }
}
