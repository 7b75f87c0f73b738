//! The periods of Raft's clock.

use std::time::Duration;

pub const TICK: Duration = Duration::from_millis(50);
pub(super) const HEARTBEAT_TICKS: usize = 2;
/// A follower that hears nothing campaigns after 400 to 650 ms: nodes that come first in the
/// group's plan go first, so that two seldom split the vote.
pub(super) const ELECTION_TICKS_MIN: usize = 8;
pub(super) const ELECTION_TICKS_MAX: usize = 14;
pub(super) const ELECTION_TIMEOUT: Duration = TICK.saturating_mul(ELECTION_TICKS_MIN as u32);
