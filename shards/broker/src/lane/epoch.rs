//! Kafka's leader epochs, by which a consumer learns that the offsets it has read were cut off.
//!
//! Whatever issues offsets a second time first raises the epoch, and every batch carries the epoch
//! in which it was stored. So an epoch ends at the first batch of a later one.

use millrace_state::PartitionId;

/// The protocol from which partition ids count. Every node must name the same epoch.
pub(super) const PARTITION_ID_PROTOCOL: u16 = 3;

/// A partition's epoch in a term of its lane. A truncation leaves the term alone, and puts a
/// partition with a higher id on the same lane.
pub fn leader_epoch(term: u64, partition: PartitionId, protocol: u16) -> i32 {
    let added = partition.0 * u64::from(protocol >= PARTITION_ID_PROTOCOL);
    term.saturating_add(added).try_into().unwrap_or(i32::MAX)
}
