//! Runs producers and consumers on one pinned executor for each load core.
//!
//! Each core keeps its own tally. The calling thread only watches: it shows progress, stops the
//! run, and tells the consumers where the partitions end.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::rc::Rc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::{Duration, Instant};

use futures_lite::future::or;
use glommio::{LocalExecutorBuilder, Placement};
use millrace_runtime::uring::{PREEMPT_NEVER, UringHost};
use millrace_runtime::{Host, Task};
use serde::Serialize;

use super::args::Plan;
use super::check::Checker;
use super::consumer::Consumer;
use super::latency::Latencies;
use super::producer::Producer;
use super::protocol::{PATIENCE, Protocol};
use super::worker::Worker;
use super::{BenchError, Watch};

const WATCH_INTERVAL: Duration = Duration::from_millis(100);
/// How long records that were sent may take to become readable, once nothing else changes.
const SETTLE_TIME: Duration = Duration::from_secs(10);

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
pub(super) struct Tally {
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

impl Tally {
    pub(super) fn add(&mut self, other: Tally) {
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
    start: OnceLock<Instant>,
    aborted: AtomicBool,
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

    /// Waits for what was sent to be readable, which an early acknowledgement does not promise.
    fn find_ends(&self, watch: &mut Watch) -> Result<Vec<u64>, BenchError> {
        let mut stall = Stall::new();
        loop {
            let offsets = self
                .protocol
                .offsets()?
                .filter(|offsets| offsets.len() >= self.start_offsets.len());
            let offsets = offsets.ok_or_else(|| BenchError::NoTopic(self.plan.topic.clone()))?;
            let ends: Vec<u64> = offsets.iter().map(|offsets| offsets.end).collect();
            let gained = self.gained(&ends);
            if gained >= self.produced_records.load(Relaxed) || stall.length(gained) > SETTLE_TIME {
                return Ok(ends);
            }
            watch.check()?;
            std::thread::sleep(WATCH_INTERVAL / 10);
        }
    }
}

/// Times how long a count has stood still.
struct Stall {
    count: u64,
    since: Instant,
}

impl Stall {
    fn new() -> Self {
        Self {
            count: 0,
            since: Instant::now(),
        }
    }

    fn length(&mut self, count: u64) -> Duration {
        if count != self.count {
            *self = Self {
                count,
                since: Instant::now(),
            };
        }
        self.since.elapsed()
    }
}

/// What the connections of one core share.
pub(super) struct Core {
    pub(super) shared: Arc<Shared>,
    pub(super) tally: RefCell<Tally>,
}

impl Core {
    pub(super) fn count_produced(&self, now_ns: u64) {
        let (plan, records) = (&self.shared.plan, self.shared.plan.args.batch.into());
        self.shared.produced_records.fetch_add(records, Relaxed);
        if now_ns >= self.shared.warm_ns() {
            self.tally
                .borrow_mut()
                .produced
                .count(records, plan.batch_bytes(), now_ns);
        }
    }
}

enum Event {
    Connected,
    Finished(Box<Tally>),
    Failed(BenchError),
}

/// Runs one phase to its end. Connections are dealt to the cores in turn, producers first.
pub(super) fn run(
    shared: &Arc<Shared>,
    producers: u32,
    consumers: u32,
    watch: &mut Watch,
) -> Result<Tally, BenchError> {
    let plan = &shared.plan;
    shared.producers_running.store(producers, Relaxed);
    let (sender, events) = mpsc::channel();
    let cores = plan.cores.len().min((producers + consumers) as usize);
    let mut threads = Vec::new();
    for (index, &core) in plan.cores[..cores].iter().enumerate() {
        let numbers = (index as u32..producers + consumers)
            .step_by(cores)
            .collect();
        let (shared, sender) = (shared.clone(), sender.clone());
        let builder = LocalExecutorBuilder::new(Placement::Fixed(core))
            .name("load")
            .preempt_timer(PREEMPT_NEVER)
            .io_memory(0);
        let thread = builder.spawn(move || async move {
            let result = run_core(shared, numbers, producers, &sender).await;
            let _ = sender
                .send(result.map_or_else(Event::Failed, |tally| Event::Finished(tally.into())));
        });
        threads.push(thread.map_err(|error| BenchError::Executor(error.to_string())));
    }
    drop(sender);

    let result = supervise(shared, &events, cores, watch);
    shared.aborted.store(true, Relaxed);
    shared.start.get_or_init(Instant::now);
    for thread in threads {
        thread?
            .join()
            .map_err(|error| BenchError::Executor(error.to_string()))?;
    }
    result
}

fn supervise(
    shared: &Shared,
    events: &mpsc::Receiver<Event>,
    cores: usize,
    watch: &mut Watch,
) -> Result<Tally, BenchError> {
    let args = &shared.plan.args;
    let pause_s = args.rate.map_or(0, |rate| u64::from(args.batch) / rate);
    let (mut connecting, mut running) = (cores, cores);
    let (mut total, mut stall) = (Tally::default(), Stall::new());
    while running > 0 {
        match events.recv_timeout(WATCH_INTERVAL) {
            Ok(Event::Connected) => connecting -= 1,
            Ok(Event::Finished(tally)) => {
                total.add(*tally);
                running -= 1;
            }
            Ok(Event::Failed(error)) => return Err(error),
            Err(RecvTimeoutError::Timeout) => {}
            Err(RecvTimeoutError::Disconnected) => {
                return Err(BenchError::Executor("it ended early".to_owned()));
            }
        }
        watch.check()?;
        if watch.is_low_on_space()? {
            let _ = shared.stop.set(Stop::LowDiskSpace);
        }
        if connecting == 0 {
            shared.start.get_or_init(Instant::now);
        }
        let (produced, consumed) = (
            shared.produced_records.load(Relaxed),
            shared.consumed_records.load(Relaxed),
        );
        watch.show(format!("{produced} records produced, {consumed} consumed"));
        if stall.length(produced + consumed) > PATIENCE + Duration::from_secs(pause_s) {
            return Err(BenchError::Stalled(PATIENCE));
        }
        if shared.producers_running.load(Relaxed) == 0 && shared.end_offsets.get().is_none() {
            let _ = shared.end_offsets.set(shared.find_ends(watch)?);
        }
    }
    Ok(total)
}

/// Connection numbers below `producers` are producers, and the rest consumers.
async fn run_core(
    shared: Arc<Shared>,
    numbers: Vec<u32>,
    producers: u32,
    events: &Sender<Event>,
) -> Result<Tally, BenchError> {
    let core = Rc::new(Core {
        shared,
        tally: RefCell::default(),
    });
    let mut connections: Vec<Task<Result<(), BenchError>>> = Vec::new();
    for number in numbers {
        let Some(number) = number.checked_sub(producers) else {
            connections.push(Box::pin(Producer::connect(&core, number)?.run()));
            continue;
        };
        if core.shared.plan.args.queue {
            connections.push(Box::pin(Worker::connect(&core, number)?.run()));
            continue;
        }
        for leader in 0..core.shared.leaders.len() {
            if let Some(consumer) = Consumer::connect(&core, number, leader)? {
                connections.push(Box::pin(consumer.run()));
            }
        }
    }
    let _ = events.send(Event::Connected);
    core.shared.start.wait();

    // The channel closes when the last connection has dropped its end.
    let (running, all_done) = async_channel::bounded::<()>(1);
    let host = UringHost::new(Instant::now());
    for connection in connections {
        let (events, running) = (events.clone(), running.clone());
        host.spawn(Box::pin(async move {
            if let Err(error) = connection.await {
                let _ = events.send(Event::Failed(error));
            }
            drop(running);
        }));
    }
    drop(running);
    let finished = async { all_done.recv().await.unwrap_or_default() };
    let aborted = async {
        while !core.shared.aborted.load(Relaxed) {
            glommio::timer::sleep(WATCH_INTERVAL).await;
        }
    };
    or(finished, aborted).await;
    Ok(core.tally.take())
}
