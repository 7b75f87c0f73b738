//! Where the time of each write went: a histogram for each stage, and a log of the slow ones.

use std::cell::{Cell, RefCell};
use std::net::SocketAddr;
use std::time::Duration;

use millrace_runtime::Counter;
use millrace_state::LaneId;

use crate::lane::LaneTimes;

pub const STAGES: [&str; 6] = [
    "admission",
    "mesh",
    "queueing",
    "disk",
    "replication",
    "reply",
];
/// Bucket `n` holds times of up to 2^n microseconds, and the last one all the rest.
const BUCKETS: usize = 26;
/// A shard logs one slow write in this time, however many there are.
const LOG_PERIOD: Duration = Duration::from_secs(1);
/// A request behind this many unanswered ones takes about as long as they do, so it is sampled.
const SAMPLED_DEPTH: usize = 8;
/// A prime, so that it does not keep in step with a client's window.
const SAMPLE_PERIOD: u64 = 61;

/// When a timed request's header was seen, and how many requests it stands for.
#[derive(Clone, Copy)]
pub struct Arrival {
    at: Duration,
    weight: u64,
}

/// Chooses which of a connection's requests are timed.
#[derive(Default)]
pub struct Sampler {
    deep_requests: Cell<u64>,
    latest: Cell<Option<Arrival>>,
}

impl Sampler {
    /// Notes a request that has `depth` unanswered ones before it.
    pub fn arrive(&self, depth: usize, now: impl FnOnce() -> Duration) {
        let weight = match depth {
            ..SAMPLED_DEPTH => Some(1),
            _ => {
                let count = self.deep_requests.get() + 1;
                self.deep_requests.set(count);
                count.is_multiple_of(SAMPLE_PERIOD).then_some(SAMPLE_PERIOD)
            }
        };
        self.latest
            .set(weight.map(|weight| Arrival { at: now(), weight }));
    }

    /// `None` if the latest request is not timed.
    pub fn latest(&self) -> Option<Arrival> {
        self.latest.get()
    }
}

/// A write that has succeeded, and whose reply has yet to leave.
pub struct Timeline {
    pub lane: LaneId,
    pub arrived: Arrival,
    pub admitted: Duration,
    pub on_lane: LaneTimes,
}

impl Timeline {
    /// In the order of [`STAGES`]. They add up to the whole, even where two overlapped.
    fn stages(&self, sent: Duration) -> [Duration; STAGES.len()] {
        let lane = self.on_lane;
        let ends = [
            self.admitted,
            lane.queued_at,
            lane.issued,
            lane.durable,
            lane.settled,
            sent,
        ];
        let mut reached = self.arrived.at;
        ends.map(|end| {
            let time = end.saturating_sub(reached);
            reached += time;
            time
        })
    }
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Histogram {
    counts: [u64; BUCKETS],
    pub sum: Duration,
}

impl Histogram {
    fn record(&mut self, time: Duration, weight: u64) {
        let micros = (time.as_nanos() as u64).div_ceil(1000);
        let bucket = u64::BITS - micros.saturating_sub(1).leading_zeros();
        self.counts[(bucket as usize).min(BUCKETS - 1)] += weight;
        self.sum += time * weight as u32;
    }

    pub fn count(&self) -> u64 {
        self.counts.iter().sum()
    }

    /// Each bucket's bound in seconds, and its own count.
    pub fn buckets(&self) -> [(f64, u64); BUCKETS] {
        std::array::from_fn(|at| match at + 1 {
            BUCKETS => (f64::MAX, self.counts[at]),
            _ => ((1_u64 << at) as f64 / 1e6, self.counts[at]),
        })
    }
}

/// One shard's record of the writes that its connections made.
#[derive(Default)]
pub struct Stages {
    pub histograms: RefCell<[Histogram; STAGES.len()]>,
    pub slow_writes: Counter,
    logged_at: Cell<Option<Duration>>,
}

impl Stages {
    /// Counts a write whose reply was `sent` then, and logs it if it took over `slow`.
    pub fn record(
        &self,
        write: &Timeline,
        sent: Duration,
        slow: Option<Duration>,
        peer: SocketAddr,
    ) {
        let (stages, Arrival { at, weight }) = (write.stages(sent), write.arrived);
        for (histogram, time) in self.histograms.borrow_mut().iter_mut().zip(stages) {
            histogram.record(time, weight);
        }
        let total = sent.saturating_sub(at);
        if slow.is_none_or(|slow| total <= slow) {
            return;
        }
        let count = self.slow_writes.add(weight);
        if self
            .logged_at
            .get()
            .is_none_or(|at| sent >= at + LOG_PERIOD)
        {
            self.logged_at.set(Some(sent));
            let [admission, mesh, queueing, disk, replication, reply] = stages;
            tracing::warn!(
                %peer, lane = write.lane.0, count, ?total,
                ?admission, ?mesh, ?queueing, ?disk, ?replication, ?reply,
                "slow write"
            );
        }
    }
}

/// The most timelines that a connection keeps while their replies wait to be sent.
const UNSENT_MAX: usize = 64;
const UNSENT_KEPT: usize = 4;

/// Times one connection's writes.
#[derive(Default)]
pub struct WriteTimer {
    pub sampler: Sampler,
    /// Writes whose replies are about to leave.
    unsent: RefCell<Vec<Timeline>>,
}

impl WriteTimer {
    /// Says whether the list is full, and should be taken now.
    pub fn note_write(&self, write: Timeline) -> bool {
        let mut unsent = self.unsent.borrow_mut();
        unsent.push(write);
        unsent.len() >= UNSENT_MAX
    }

    /// Hands over the timelines. The room for a few stays, so that a lone write allocates none.
    pub fn take_unsent(&self, take: impl FnMut(Timeline)) {
        let mut unsent = self.unsent.borrow_mut();
        unsent.drain(..).for_each(take);
        unsent.shrink_to(UNSENT_KEPT);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_time_falls_in_the_first_bucket_that_holds_it() {
        for (nanos, bound) in [
            (0, 1e-6),
            (1000, 1e-6),
            (1001, 2e-6),
            (64_001, 128e-6),
            (1 << 50, f64::MAX),
        ] {
            let mut histogram = Histogram::default();
            histogram.record(Duration::from_nanos(nanos), 1);
            assert!(histogram.buckets().contains(&(bound, 1)), "{nanos}");
        }
    }

    #[test]
    fn stages_add_up_when_a_retry_is_answered_by_an_earlier_flush() {
        let [arrived, admitted, queued_at, issued, durable, settled, sent] =
            [10, 12, 15, 3, 5, 16, 20].map(Duration::from_micros);
        let on_lane = LaneTimes {
            queued_at,
            issued,
            durable,
            settled,
        };
        let write = Timeline {
            lane: LaneId(0),
            arrived: Arrival {
                at: arrived,
                weight: 1,
            },
            admitted,
            on_lane,
        };
        assert_eq!(
            write.stages(sent).map(|it| it.as_micros()),
            [2, 3, 0, 0, 1, 4]
        );
    }
}
