//! The numbers that span shards: connections, the size of the store, and whether it is being written.
//! Each has one writer; other shards only read it.

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use millrace_state::LaneId;
use millrace_state::cluster::LANES_MAX;

use crate::layout::Layout;
use crate::options::Options;

/// One node's counts.
#[derive(Debug)]
pub struct Usage {
    connections: Vec<AtomicU64>,
    lane_bytes: Vec<AtomicU64>,
    /// For each shard, the copy that it is fetching from a leader.
    copy_bytes: Vec<AtomicU64>,
    writes: Vec<WriteCount>,
}

/// The batches that one shard has stored. It changes often, so it has a cache line to itself.
#[derive(Debug, Default)]
#[repr(align(128))]
struct WriteCount(AtomicU64);

fn sum(counts: &[AtomicU64]) -> u64 {
    counts.iter().map(|count| count.load(Relaxed)).sum()
}

impl Usage {
    /// Make one for a node, and give it to each of its shards.
    pub fn new(options: &Options) -> Arc<Self> {
        let zeros = |count: usize| (0..count).map(|_| AtomicU64::new(0)).collect();
        Arc::new(Self {
            connections: zeros(options.cores.len()),
            lane_bytes: zeros(options.store_bytes_max.map_or(0, |_| LANES_MAX)),
            copy_bytes: zeros(options.cores.len()),
            writes: options
                .cores
                .iter()
                .map(|_| WriteCount::default())
                .collect(),
        })
    }

    /// Counts the lanes that are on disk, before any shard runs. Otherwise the first to open would
    /// take the others' space for free. `dir_bytes` gives the size of a directory's files.
    pub fn measure(&self, layout: &Layout, dir_bytes: impl Fn(&Path) -> u64) {
        for (lane, bytes) in (0..layout.identity.lanes).zip(&self.lane_bytes) {
            let dirs = [false, true].map(|is_alternate| layout.log_dir(LaneId(lane), is_alternate));
            bytes.store(dirs.iter().map(|dir| dir_bytes(dir)).sum(), Relaxed);
        }
    }

    pub fn set_connections(&self, shard: usize, count: usize) {
        self.connections[shard].store(count as u64, Relaxed);
    }

    pub fn connections(&self) -> usize {
        sum(&self.connections) as usize
    }

    pub fn count_write(&self, shard: usize) {
        let own = &self.writes[shard].0;
        own.store(own.load(Relaxed) + 1, Relaxed);
    }

    /// Changes whenever any shard stores a batch.
    pub fn writes(&self) -> u64 {
        self.writes.iter().map(|count| count.0.load(Relaxed)).sum()
    }

    /// Returns the size before.
    pub fn set_lane_bytes(&self, lane: LaneId, bytes: u64) -> u64 {
        self.lane_bytes
            .get(lane.0 as usize)
            .map_or(0, |own| own.swap(bytes, Relaxed))
    }

    /// Claims space for `lane` to have `bytes`, if the store then stays within its limit.
    pub(crate) fn may_grow(&self, lane: LaneId, bytes: u64, store_bytes_max: Option<u64>) -> bool {
        let before = self.set_lane_bytes(lane, bytes);
        let allowed = store_bytes_max.is_none_or(|bytes_max| self.store_bytes() <= bytes_max);
        if !allowed {
            self.set_lane_bytes(lane, before);
        }
        allowed
    }

    /// Whether the store would be within its limit if `lane` had `bytes` in place of what it has.
    pub(crate) fn would_fit(&self, lane: LaneId, bytes: u64, store_bytes_max: Option<u64>) -> bool {
        let own = self.lane_bytes.get(lane.0 as usize);
        let others = (self.store_bytes()).saturating_sub(own.map_or(0, |own| own.load(Relaxed)));
        store_bytes_max.is_none_or(|bytes_max| others.saturating_add(bytes) <= bytes_max)
    }

    /// Claims space for `shard`'s copy to have at least `bytes`, beside all that the lanes have.
    pub(crate) fn may_copy(&self, shard: usize, bytes: u64, store_bytes_max: Option<u64>) -> bool {
        let Some(bytes_max) = store_bytes_max else {
            return true;
        };
        let own = &self.copy_bytes[shard];
        let before = own.fetch_max(bytes.min(bytes_max), Relaxed);
        let allowed = bytes <= before || (bytes <= bytes_max && self.store_bytes() <= bytes_max);
        if !allowed {
            own.store(before, Relaxed);
        }
        allowed
    }

    /// The copy becomes the lane, and the lane's old files take the copy's place until they go.
    pub(crate) fn install_copy(&self, shard: usize, lane: LaneId) {
        let own = &self.copy_bytes[shard];
        own.store(self.set_lane_bytes(lane, own.load(Relaxed)), Relaxed);
    }

    pub(crate) fn end_copy(&self, shard: usize) {
        self.copy_bytes[shard].store(0, Relaxed);
    }

    pub(crate) fn store_bytes(&self) -> u64 {
        sum(&self.lane_bytes) + sum(&self.copy_bytes)
    }
}
