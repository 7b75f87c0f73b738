//! Runs producers and consumers on one pinned thread for each load core.
//!
//! Each core keeps its own counts. The calling thread only watches: it shows progress, stops the
//! run, and tells the consumers where the partitions end.

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::thread;
use std::time::{Duration, Instant};

use super::consumer::Consumer;
use super::error::BenchError;
use super::machine;
use super::phase::{Core, Counts, Shared, Stop};
use super::producer::Producer;
use super::reactor::{Reactor, Task};
use super::socket::BROKER_TIMEOUT;
use super::supervisor::Supervisor;
use super::worker::Worker;

const POLL_INTERVAL: Duration = Duration::from_millis(100);
/// How long records that were sent may take to become readable, once nothing else changes.
const SETTLE_TIME: Duration = Duration::from_secs(10);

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

enum Event {
    Connected,
    Finished(Box<Counts>),
    Failed(BenchError),
}

/// Runs one phase to its end. Connections are dealt to the cores in turn, producers first.
pub(super) fn run(
    shared: &Arc<Shared>,
    producers: u32,
    consumers: u32,
    supervisor: &mut Supervisor,
) -> Result<Counts, BenchError> {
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
        let thread = thread::Builder::new()
            .name("load".to_owned())
            .spawn(move || {
                let result = machine::pin(&[core])
                    .map_err(BenchError::io("move to a load core"))
                    .and_then(|()| run_core(shared, numbers, producers, &sender));
                let _ = sender.send(
                    result.map_or_else(Event::Failed, |counts| Event::Finished(counts.into())),
                );
            });
        threads.push(thread.map_err(|error| BenchError::Executor(error.to_string())));
    }
    drop(sender);

    let result = supervise(shared, &events, cores, supervisor);
    shared.aborted.store(true, Relaxed);
    shared.start.get_or_init(Instant::now);
    for thread in threads {
        thread?
            .join()
            .map_err(|_| BenchError::Executor("it panicked".to_owned()))?;
    }
    result
}

fn supervise(
    shared: &Shared,
    events: &mpsc::Receiver<Event>,
    cores: usize,
    supervisor: &mut Supervisor,
) -> Result<Counts, BenchError> {
    let args = &shared.plan.args;
    let pause_s = args.rate.map_or(0, |rate| u64::from(args.batch) / rate);
    let (mut connecting, mut running) = (cores, cores);
    let (mut total, mut stall) = (Counts::default(), Stall::new());
    while running > 0 {
        match events.recv_timeout(POLL_INTERVAL) {
            Ok(Event::Connected) => connecting -= 1,
            Ok(Event::Finished(counts)) => {
                total.add(*counts);
                running -= 1;
            }
            Ok(Event::Failed(error)) => return Err(error),
            Err(RecvTimeoutError::Timeout) => {}
            Err(RecvTimeoutError::Disconnected) => {
                return Err(BenchError::Executor("it ended early".to_owned()));
            }
        }
        supervisor.check()?;
        if supervisor.is_low_on_space()? {
            let _ = shared.stop.set(Stop::LowDiskSpace);
        }
        if connecting == 0 {
            shared.start.get_or_init(Instant::now);
        }
        let (produced, consumed) = (
            shared.produced_records.load(Relaxed),
            shared.consumed_records.load(Relaxed),
        );
        supervisor.show(format!("{produced} records produced, {consumed} consumed"));
        if stall.length(produced + consumed) > BROKER_TIMEOUT + Duration::from_secs(pause_s) {
            return Err(BenchError::Stalled(BROKER_TIMEOUT));
        }
        if shared.producers_running.load(Relaxed) == 0 && shared.end_offsets.get().is_none() {
            let _ = shared.end_offsets.set(find_ends(shared, supervisor)?);
        }
    }
    Ok(total)
}

/// Connection numbers below `producers` are producers, and the rest consumers.
fn run_core(
    shared: Arc<Shared>,
    numbers: Vec<u32>,
    producers: u32,
    events: &Sender<Event>,
) -> Result<Counts, BenchError> {
    let core = Rc::new(Core {
        shared,
        counts: RefCell::default(),
        reactor: Reactor::new().map_err(BenchError::io("set up a load core"))?,
    });
    let mut connections: Vec<Task<BenchError>> = Vec::new();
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

    let outcome = core.reactor.run(connections, &core.shared.aborted);
    outcome.map_err(BenchError::io("wait for the broker"))??;
    Ok(core.counts.take())
}

/// Waits for what was sent to be readable, which an early acknowledgement does not promise.
fn find_ends(shared: &Shared, supervisor: &mut Supervisor) -> Result<Vec<u64>, BenchError> {
    let mut stall = Stall::new();
    loop {
        let offsets = shared
            .protocol
            .offsets()?
            .filter(|offsets| offsets.len() >= shared.start_offsets.len());
        let offsets = offsets.ok_or_else(|| BenchError::NoTopic(shared.plan.topic.clone()))?;
        let ends: Vec<u64> = offsets.iter().map(|offsets| offsets.end).collect();
        let gained = shared.gained(&ends);
        if gained >= shared.produced_records.load(Relaxed) || stall.length(gained) > SETTLE_TIME {
            return Ok(ends);
        }
        supervisor.check()?;
        thread::sleep(POLL_INTERVAL / 10);
    }
}
