//! Kafka's classic group protocol: members join, their leader assigns, and all sync.
//!
//! [`Records`] is the durable half, one [`Record`] for each group. [`Coordinator`] is the volatile
//! half: the rebalances in progress and the members' timers. It can be rebuilt from the records at
//! any time.
//!
//! A generation is stored when its members are known and again when it is assigned, each time
//! before any member hears of it. So no generation number or member id is given out twice, and a
//! rebuilt coordinator knows every member that has been told of a generation.

mod consumer;
mod coordinator;
mod group;
mod limits;
mod messages;
mod phase;
mod records;
mod session;
#[cfg(test)]
mod tests;

pub use consumer::CONSUMER;
pub use coordinator::Coordinator;
pub use limits::{
    EMPTY_GROUPS_MAX, GROUP_BYTES_MAX, GROUPS_MAX, LANE_BYTES_MAX, MEMBERS_MAX, NAME_BYTES_MAX,
    PENDING_IDS_MAX, PROTOCOLS_MAX, SESSION_TIMEOUT_MS,
};
pub use messages::{Action, Caller, Description, Join, Joined, Refusal, Sync, Synced};
pub use phase::Phase;
pub(crate) use records::Row;
pub use records::{Member, Protocol, Record, Records};
