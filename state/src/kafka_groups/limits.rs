//! The bounds on the Kafka groups of one lane.

use std::ops::RangeInclusive;

/// The most groups with members on one lane.
pub const GROUPS_MAX: usize = 10_000;
/// Groups without members that a lane remembers. Committed offsets do not depend on this.
pub const EMPTY_GROUPS_MAX: usize = 10_000;
/// The most members of one group.
pub const MEMBERS_MAX: usize = 2_000;
/// The most protocols that one member may offer.
pub const PROTOCOLS_MAX: usize = 16;
/// The longest instance id, protocol type or protocol name.
pub const NAME_BYTES_MAX: usize = 255;
/// The most member ids of one lane that are issued and not yet used. The oldest is evicted.
pub const PENDING_IDS_MAX: usize = 4_096;
/// The most bytes of one group's members, with their metadata and assignments.
pub const GROUP_BYTES_MAX: usize = 4 << 20;
/// The same for all the groups of a lane.
pub const LANE_BYTES_MAX: usize = 16 << 20;
/// The session timeouts that a member may ask for.
pub const SESSION_TIMEOUT_MS: RangeInclusive<u32> = 1_000..=1_800_000;
