//! One workload against a running broker: its topic, its phases, and the verdict on its records.

use std::sync::Arc;
use std::time::Instant;

use super::args::Plan;
use super::check::Faults;
use super::error::BenchError;
use super::phase::{Counts, Shared, Stop};
use super::protocol::traits::Protocol;
use super::report::{Measured, Throughput, Usage, round};
use super::supervisor::Supervisor;
use super::{load, machine};

/// A topic that is made here is also removed here, whatever happens in between.
pub(super) fn run(
    plan: &Arc<Plan>,
    protocol: &Arc<dyn Protocol>,
    supervisor: &mut Supervisor,
) -> Result<Measured, BenchError> {
    if protocol.offsets()?.is_some() {
        if !plan.args.set.is_empty() {
            return Err(BenchError::Flags(
                "--set is for a new topic, and this one exists".to_owned(),
            ));
        }
        return measure(plan, protocol, false, supervisor);
    }
    if plan.args.producers == 0 {
        return Err(BenchError::NoTopic(plan.topic.clone()));
    }
    protocol.create_topic()?;
    let measured = measure(plan, protocol, true, supervisor);
    if plan.args.keep || supervisor.broker.is_some() {
        return measured;
    }
    let deleted = protocol.delete_topic();
    if deleted.is_err() {
        supervisor.notice(format!("the topic {} could not be removed", plan.topic));
    }
    measured.and_then(|measured| deleted.map(|()| measured))
}

fn measure(
    plan: &Arc<Plan>,
    protocol: &Arc<dyn Protocol>,
    own_topic: bool,
    supervisor: &mut Supervisor,
) -> Result<Measured, BenchError> {
    let args = &plan.args;
    let offsets = protocol
        .offsets()?
        .ok_or_else(|| BenchError::NoTopic(plan.topic.clone()))?;
    if !args.queue && args.consumers as usize > offsets.len() {
        return Err(BenchError::Flags(format!(
            "--consumers is more than the {} partitions that they share",
            offsets.len()
        )));
    }
    let (earliest, latest): (Vec<u64>, Vec<u64>) = offsets
        .iter()
        .map(|offsets| (offsets.start, offsets.end))
        .unzip();
    let (starts, mut ends) = (
        if args.producers > 0 {
            latest.clone()
        } else {
            earliest
        },
        latest,
    );
    let meters = [
        supervisor.broker.as_ref().map(|broker| broker.pid()),
        Some(std::process::id()),
    ]
    .map(|pid| Meter::start(pid?));

    let (mut counts, mut stopped_by, mut faults) = (Counts::default(), None, Faults::default());
    let warm_ns = args.warmup.as_nanos() as u64;
    if args.producers > 0 {
        let shared = Shared::new(plan, protocol, starts.clone())?;
        let consumers = if plan.consumes_live() {
            args.consumers
        } else {
            0
        };
        counts = load::run(&shared, args.producers, consumers, supervisor)?;
        ends = shared.end_offsets.wait().clone();
        stopped_by = Some(shared.stop.get().copied().unwrap_or(Stop::Duration));
        if args.rate.is_some() && stopped_by == Some(Stop::Duration) {
            counts.produced.last_ns = counts.produced.last_ns.max(shared.end_ns());
        }
        if args.consumers == 0 {
            let (sent, gained) = (
                counts.sent.values().flatten().sum::<u64>(),
                shared.gained(&ends),
            );
            faults.lost = (sent + counts.markers.0).saturating_sub(gained);
            // Others may be writing to a topic that is not ours.
            faults.duplicated = if own_topic {
                gained.saturating_sub(sent + counts.markers.1)
            } else {
                0
            };
        }
    }
    if args.consumers > 0 && !plan.consumes_live() {
        let shared = Shared::new(plan, protocol, starts)?;
        let _ = shared.end_offsets.set(ends);
        counts.add(load::run(&shared, 0, args.consumers, supervisor)?);
    }
    let [broker, load] = meters.map(|meter| meter?.read());

    let sent = |partition: u32, tag| {
        counts
            .sent
            .get(&tag)
            .map_or(0, |sent| sent[partition as usize])
    };
    counts
        .checkers
        .iter()
        .for_each(|checker| faults.add(checker.finish(sent)));
    let consumed = Throughput::new(
        counts.consumed,
        if plan.consumes_live() { warm_ns } else { 0 },
    );
    let throughput = if args.producers > 0 {
        Throughput::new(counts.produced, warm_ns)
    } else {
        consumed
    };
    match stopped_by {
        Some(Stop::ByteLimit) => supervisor.notice("stopped early, at --max-bytes".to_owned()),
        Some(Stop::LowDiskSpace) => {
            supervisor.notice("stopped early: free space fell below --min-free".to_owned())
        }
        _ => {}
    }
    if throughput.records == 0 {
        return Err(BenchError::NothingMeasured);
    }
    if let Some(rate) = args
        .rate
        .filter(|rate| throughput.records_per_second < *rate as f64 * 0.95)
    {
        supervisor.notice(format!("the rate of {rate} was not reached, and the latencies leave out the records that were never sent"));
    }
    Ok(Measured {
        stages: Vec::new(),
        shards_busy_percent: Vec::new(),
        throughput,
        consumed: (args.consumers > 0).then_some(consumed),
        ack_latency_us: counts.acks.percentiles(),
        commit_latency_us: counts.commits.percentiles(),
        end_to_end_latency_us: counts.end_to_end.percentiles(),
        send_delay_us: counts.send_delays.percentiles(),
        faults,
        stopped_by,
        broker,
        load,
        partitions: offsets.len() as u32,
    })
}

/// Measures what a process uses from one moment on.
struct Meter {
    pid: u32,
    start: Instant,
    cpu_seconds: f64,
}

impl Meter {
    fn start(pid: u32) -> Option<Self> {
        Some(Self {
            pid,
            start: Instant::now(),
            cpu_seconds: machine::cpu_seconds(pid)?,
        })
    }

    fn read(&self) -> Option<Usage> {
        let cpu_seconds = machine::cpu_seconds(self.pid)? - self.cpu_seconds;
        Some(Usage {
            cpu_percent: round(100.0 * cpu_seconds / self.start.elapsed().as_secs_f64()),
            peak_rss_bytes: machine::proc_bytes(&format!("/proc/{}/status", self.pid), "VmHWM")?,
        })
    }
}
