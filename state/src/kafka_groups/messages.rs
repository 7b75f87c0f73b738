//! What goes into the coordinator, and what comes out.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::consumer::CONSUMER;
use super::phase::Phase;
use super::records::{Member, Record};

/// Why a group refused a request. Nothing changed.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error, Serialize, Deserialize)]
pub enum Refusal {
    #[error("join again with the member id {id}")]
    MemberIdRequired { id: Arc<str> },
    /// Join again with no id.
    #[error("the group has no such member")]
    UnknownMember,
    /// Join again.
    #[error("the group is at another generation")]
    IllegalGeneration,
    /// Join again.
    #[error("the group is rebalancing")]
    Rebalancing,
    /// This process must stop.
    #[error("another process has taken over this instance id")]
    FencedInstance,
    #[error("the member has no protocol in common with the group")]
    InconsistentProtocol,
    #[error("the session timeout is outside the allowed range")]
    InvalidSessionTimeout,
    #[error("a name is too long, or too many protocols are offered")]
    InvalidRequest,
    #[error("the group has reached its limit of members or bytes")]
    GroupFull,
    /// Retry later.
    #[error("the coordinator has reached its limit of groups or bytes")]
    CoordinatorFull,
}

/// Who a request says that it comes from.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Caller {
    pub member: Arc<str>,
    pub instance: Option<Arc<str>>,
    pub generation: i32,
}

/// A request to be in the next generation.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Join {
    /// Its id is empty if it has none yet.
    pub member: Member,
    pub protocol_type: Arc<str>,
    /// Whether the client understands `MEMBER_ID_REQUIRED`.
    pub takes_id_first: bool,
    /// Whether the client can lead a generation without assigning it again.
    pub can_skip_assignment: bool,
    /// Makes a new member's id unique.
    pub random: u128,
}

/// A member's place in a generation.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Joined {
    pub member: Arc<str>,
    pub generation: i32,
    pub protocol_type: Arc<str>,
    pub protocol: Arc<str>,
    pub leader: Arc<str>,
    /// The assignments are unchanged, and the leader need not compute them.
    pub skip_assignment: bool,
    /// Empty for all but the leader.
    pub members: Arc<[Member]>,
}

/// A request for the caller's assignment. The leader's brings everyone's.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Sync {
    pub caller: Caller,
    pub protocol_type: Option<Arc<str>>,
    pub protocol: Option<Arc<str>>,
    /// By member id.
    pub assignments: Vec<(Arc<str>, Arc<[u8]>)>,
}

/// A member's assignment.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Synced {
    pub protocol_type: Arc<str>,
    pub protocol: Arc<str>,
    pub assignment: Arc<[u8]>,
}

/// What the coordinator's owner must do, in order. `J` and `S` stand for a waiting join and sync.
/// An answer may leave only once every record before it is replicated.
#[derive(Debug)]
pub enum Action<J, S> {
    Store(Arc<str>, Arc<Record>),
    Joined(J, Result<Joined, Refusal>),
    Synced(S, Result<Synced, Refusal>),
}

/// A group as it is now.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Description {
    pub phase: Phase,
    pub record: Record,
}

impl Description {
    /// Whether its members' metadata and assignments name topics.
    pub fn is_of_consumers(&self) -> bool {
        *self.record.protocol_type == *CONSUMER
    }
}
