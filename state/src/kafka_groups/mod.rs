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
mod messages;
mod records;
#[cfg(test)]
mod tests;

use std::ops::RangeInclusive;
use std::time::Duration;

pub use consumer::CONSUMER;
pub use coordinator::Coordinator;
pub use messages::{Action, Caller, Description, Join, Joined, Phase, Refusal, Sync, Synced};
pub(crate) use records::Row;
pub use records::{Member, Protocol, Record, Records};

/// Groups with members, on one lane.
pub const GROUPS_MAX: usize = 10_000;
/// Groups without members that a lane remembers. Committed offsets do not depend on this.
pub const EMPTY_GROUPS_MAX: usize = 10_000;
/// In one group.
pub const MEMBERS_MAX: usize = 2_000;
/// Offered by one member.
pub const PROTOCOLS_MAX: usize = 16;
/// Of an instance id, a protocol type or a protocol's name.
pub const NAME_BYTES_MAX: usize = 255;
/// Member ids of one lane that are given out and not yet used. The oldest makes way.
pub const PENDING_IDS_MAX: usize = 4_096;
/// The members of one group, with their metadata and assignments.
pub const GROUP_BYTES_MAX: usize = 4 << 20;
/// The same for all the groups of a lane.
pub const LANE_BYTES_MAX: usize = 16 << 20;
/// The session timeouts that a member may ask for.
pub const SESSION_TIMEOUT_MS: RangeInclusive<u32> = 1_000..=1_800_000;

/// A group that was empty waits this long after each new member, for others that start with it.
const GATHER: Duration = Duration::from_millis(100);
/// The longest that it waits in all.
const GATHER_MAX: Duration = Duration::from_secs(1);
