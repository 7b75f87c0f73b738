//! The numbers behind the two limits that span shards: connections, and the size of the store.
//! Each has one writer; other shards only read it.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use millrace_state::LaneId;
use millrace_state::cluster::LANES_MAX;

use crate::Options;

/// One broker's tallies.
#[derive(Debug)]
pub struct Tallies {
    connections: Vec<AtomicU64>,
    lane_bytes: Vec<AtomicU64>,
}

fn sum(counts: &[AtomicU64]) -> u64 {
    counts.iter().map(|count| count.load(Relaxed)).sum()
}

impl Tallies {
    /// Make one for a node, and give it to each of its shards.
    pub fn new(options: &Options) -> Arc<Self> {
        let zeros = |count: usize| (0..count).map(|_| AtomicU64::new(0)).collect();
        Arc::new(Self {
            connections: zeros(options.cores.len()),
            lane_bytes: zeros(options.store_bytes_max.map_or(0, |_| LANES_MAX)),
        })
    }

    pub(crate) fn set_connections(&self, shard: usize, count: usize) {
        self.connections[shard].store(count as u64, Relaxed);
    }

    pub(crate) fn connections(&self) -> usize {
        sum(&self.connections) as usize
    }

    /// Returns the size before.
    pub(crate) fn set_lane_bytes(&self, lane: LaneId, bytes: u64) -> u64 {
        self.lane_bytes
            .get(lane.0 as usize)
            .map_or(0, |own| own.swap(bytes, Relaxed))
    }

    /// Claims room for `lane` to have `bytes`, if the store then stays within its limit.
    pub(crate) fn may_grow(&self, lane: LaneId, bytes: u64, store_bytes_max: Option<u64>) -> bool {
        let before = self.set_lane_bytes(lane, bytes);
        let allowed = store_bytes_max.is_none_or(|bytes_max| sum(&self.lane_bytes) <= bytes_max);
        if !allowed {
            self.set_lane_bytes(lane, before);
        }
        allowed
    }
}
