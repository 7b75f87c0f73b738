//! What the connections of one phase of a run share: its plan, its progress and its counts.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Instant;

use serde::Serialize;

use super::args::Plan;
use super::check::Checker;
use super::error::BenchError;
use super::latency::Latencies;
use super::protocol::traits::Protocol;
use super::reactor::Reactor;

/// Why the producers stopped.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Stop {
    Duration,
    ByteLimit,
    LowDiskSpace,
}

/// Records that moved after the warm-up, and when the last of them did.
#[derive(Clone, Copy, Default)]
pub(super) struct Flow {
    pub(super) records: u64,
    pub(super) bytes: u64,
    pub(super) last_ns: u64,
}

impl Flow {
    pub(super) fn count(&mut self, records: u64, bytes: u64, now_ns: u64) {
        self.records += records;
        self.bytes += bytes;
        self.last_ns = self.last_ns.max(now_ns);
    }
}

#[derive(Default)]
pub(super) struct Counts {
    pub(super) produced: Flow,
    pub(super) consumed: Flow,
    pub(super) acks: Latencies,
    pub(super) commits: Latencies,
    /// The least and the most offsets that transactions' markers have taken.
    pub(super) markers: (u64, u64),
    pub(super) end_to_end: Latencies,
    pub(super) send_delays: Latencies,
    /// By producer tag, the records sent to each partition, the warm-up included.
    pub(super) sent: BTreeMap<u32, Vec<u64>>,
    pub(super) checkers: Vec<Checker>,
}

impl Counts {
    pub(super) fn add(&mut self, other: Counts) {
        self.produced.count(
            other.produced.records,
            other.produced.bytes,
            other.produced.last_ns,
        );
        self.consumed.count(
            other.consumed.records,
            other.consumed.bytes,
            other.consumed.last_ns,
        );
        self.acks.add(&other.acks);
        self.commits.add(&other.commits);
        self.markers = (
            self.markers.0 + other.markers.0,
            self.markers.1 + other.markers.1,
        );
        self.end_to_end.add(&other.end_to_end);
        self.send_delays.add(&other.send_delays);
        self.sent.extend(other.sent);
        self.checkers.extend(other.checkers);
    }
}

/// What every core knows about one phase of a run.
pub(super) struct Shared {
    pub(super) plan: Arc<Plan>,
    pub(super) protocol: Arc<dyn Protocol>,
    pub(super) start_offsets: Vec<u64>,
    /// The brokers that lead a partition, and for each partition its leader's place among them.
    pub(super) leaders: Vec<SocketAddr>,
    pub(super) routes: Vec<usize>,
    /// Set once the producers have finished.
    pub(super) end_offsets: OnceLock<Vec<u64>>,
    /// Set to stop the producers early.
    pub(super) stop: OnceLock<Stop>,
    pub(super) claimed_bytes: AtomicU64,
    pub(super) produced_records: AtomicU64,
    pub(super) consumed_records: AtomicU64,
    pub(super) producers_running: AtomicU32,
    pub(super) workers_done: AtomicU32,
    pub(super) queue_checker: Mutex<Checker>,
    /// Set when every connection is open. Times count from it.
    pub(super) start: OnceLock<Instant>,
    pub(super) aborted: AtomicBool,
}

impl Shared {
    pub(super) fn new(
        plan: &Arc<Plan>,
        protocol: &Arc<dyn Protocol>,
        start_offsets: Vec<u64>,
    ) -> Result<Arc<Self>, BenchError> {
        let by_partition = protocol.leaders(start_offsets.len())?;
        let mut leaders = by_partition.clone();
        leaders.sort();
        leaders.dedup();
        let place = |leader| leaders.partition_point(|other| other < leader);
        Ok(Arc::new(Self {
            routes: by_partition.iter().map(place).collect(),
            leaders,
            plan: plan.clone(),
            protocol: protocol.clone(),
            start_offsets,
            end_offsets: OnceLock::new(),
            stop: OnceLock::new(),
            claimed_bytes: AtomicU64::new(0),
            produced_records: AtomicU64::new(0),
            consumed_records: AtomicU64::new(0),
            producers_running: AtomicU32::new(0),
            workers_done: AtomicU32::new(0),
            queue_checker: Mutex::default(),
            start: OnceLock::new(),
            aborted: AtomicBool::new(false),
        }))
    }

    pub(super) fn now_ns(&self) -> u64 {
        self.start.wait().elapsed().as_nanos() as u64
    }

    pub(super) fn warm_ns(&self) -> u64 {
        self.plan.args.warmup.as_nanos() as u64
    }

    pub(super) fn end_ns(&self) -> u64 {
        self.warm_ns() + self.plan.args.duration.as_nanos() as u64
    }

    /// How many records the partitions have gained, given their `ends`.
    pub(super) fn gained(&self, ends: &[u64]) -> u64 {
        ends.iter()
            .zip(&self.start_offsets)
            .map(|(end, start)| end.saturating_sub(*start))
            .sum()
    }
}

/// What the connections of one core share.
pub(super) struct Core {
    pub(super) shared: Arc<Shared>,
    pub(super) counts: RefCell<Counts>,
    pub(super) reactor: Reactor,
}

impl Core {
    pub(super) fn count_produced(&self, now_ns: u64) {
        let (plan, records) = (&self.shared.plan, self.shared.plan.args.batch.into());
        self.shared.produced_records.fetch_add(records, Relaxed);
        if now_ns >= self.shared.warm_ns() {
            self.counts
                .borrow_mut()
                .produced
                .count(records, plan.batch_bytes(), now_ns);
        }
    }
}
