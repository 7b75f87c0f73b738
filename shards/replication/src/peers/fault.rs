//! Why a link failed, and the counting and logging of that.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::io;
use std::ops::RangeInclusive;
use std::time::Duration;

use futures_rustls::rustls;
use millrace_state::NodeId;

use super::credentials::AuthMethods;

/// Each shard logs each reason at most this often, for each direction.
const LOG_PERIOD: Duration = Duration::from_secs(10);

#[derive(Debug, thiserror::Error)]
pub(super) enum Fault {
    #[error("cannot connect: {0}")]
    Unreachable(io::Error),
    #[error("{step} took over {limit:?}")]
    TimedOut { step: &'static str, limit: Duration },
    #[error("it closed the connection without a greeting; is that its cluster.listen address?")]
    NoGreeting,
    #[error("it speaks {0}, and cluster.listen is only for the nodes of a cluster")]
    WrongProtocol(&'static str),
    #[error("no common protocol version: node {node} speaks {theirs:?}, and this node {ours:?}")]
    Version {
        node: NodeId,
        theirs: RangeInclusive<u16>,
        ours: RangeInclusive<u16>,
    },
    #[error("node {node} authenticates with {theirs}, and this node with {ours}")]
    AuthMethods {
        node: NodeId,
        theirs: AuthMethods,
        ours: AuthMethods,
    },
    #[error("it has this node's own cluster.node_id")]
    OwnId,
    #[error("node {0} answers at that address")]
    OtherNode(NodeId),
    #[error("TLS failed: {0}")]
    Tls(io::Error),
    #[error("its cluster token differs from this node's")]
    Token,
    #[error("too many connections are waiting to authenticate")]
    TooManyHandshakes,
    #[error("it sent {0}")]
    Malformed(&'static str),
    #[error("it takes messages more slowly than they are queued")]
    Overflow,
    #[error("the connection ended")]
    Ended,
    #[error("the connection broke: {0}")]
    Broken(io::Error),
}

impl Fault {
    /// The values of the metric's label.
    pub const REASONS: [&str; 12] = [
        "unreachable",
        "timeout",
        "protocol",
        "version",
        "means",
        "node_id",
        "tls",
        "token",
        "crowded",
        "malformed",
        "overflow",
        "closed",
    ];

    fn reason(&self) -> &'static str {
        match self {
            Self::Unreachable(_) => "unreachable",
            Self::TimedOut { .. } => "timeout",
            Self::NoGreeting | Self::WrongProtocol(_) => "protocol",
            Self::Version { .. } => "version",
            Self::AuthMethods { .. } => "means",
            Self::OwnId | Self::OtherNode(_) => "node_id",
            Self::Tls(_) => "tls",
            Self::Token => "token",
            Self::TooManyHandshakes => "crowded",
            Self::Malformed(_) => "malformed",
            Self::Overflow => "overflow",
            Self::Ended | Self::Broken(_) => "closed",
        }
    }
}

impl From<io::Error> for Fault {
    fn from(error: io::Error) -> Self {
        match error.get_ref() {
            Some(cause) if cause.is::<rustls::Error>() => Self::Tls(error),
            _ if error.kind() == io::ErrorKind::UnexpectedEof => Self::Ended,
            _ => Self::Broken(error),
        }
    }
}

#[derive(Default)]
pub(super) struct Faults {
    counts: RefCell<BTreeMap<&'static str, u64>>,
    /// By reason and direction.
    quiet_until: RefCell<BTreeMap<(&'static str, &'static str), Duration>>,
}

impl Faults {
    /// `direction` is "to" or "from".
    pub fn note(&self, now: Duration, direction: &'static str, address: &str, fault: &Fault) {
        let reason = fault.reason();
        *self.counts.borrow_mut().entry(reason).or_default() += 1;
        let mut quiet_until = self.quiet_until.borrow_mut();
        let quiet_until = quiet_until.entry((reason, direction)).or_default();
        // A node that stops ends all its links, and the log says so once elsewhere.
        if now < *quiet_until || matches!(fault, Fault::Ended) {
            tracing::debug!(address, "no link {direction} a peer: {fault}");
        } else {
            *quiet_until = now + LOG_PERIOD;
            tracing::warn!(address, "no link {direction} a peer: {fault}");
        }
    }

    pub fn counts(&self) -> BTreeMap<&'static str, u64> {
        self.counts.borrow().clone()
    }
}
