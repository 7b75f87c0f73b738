//! One producer, with a connection to each leader. It sends to the partitions in turn, and reads
//! replies while it sends.
//!
//! A request is timed from when it was due: at a fixed rate that is its place in the schedule,
//! however late it left, and otherwise the moment that the window had room for it.

use std::collections::VecDeque;
use std::rc::Rc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll};

use futures_lite::future::poll_fn;

use super::args::Acks;
use super::connection::Connection;
use super::error::BenchError;
use super::phase::{Core, Stop};
use super::protocol::traits::{Publisher, Transactor};
use super::reactor::{NAP_MAX, Timer};
use super::values::{Filler, Stamp, producer_tag};

/// Smaller frames that are due together share one system call.
const COALESCE_BYTES_MAX: usize = 32 << 10;

pub(super) struct Producer {
    core: Rc<Core>,
    number: u32,
    links: Vec<Link>,
    publisher: Box<dyn Publisher>,
    /// Records sent to each partition.
    sequences: Vec<u64>,
    requests: u64,
    /// Where the open transaction ends.
    requests_max: u64,
    coordinator: Option<(Connection, Box<dyn Transactor>)>,
    /// When each of the last requests was due, back to the oldest unanswered one.
    due_ns: VecDeque<Option<u64>>,
    unanswered: usize,
    /// For a run at a fixed rate.
    timer: Option<Timer>,
    finished: bool,
}

/// The connection to one leader.
struct Link {
    connection: Connection,
    unanswered: usize,
    /// Frames being sent. If it is empty, the publisher's own frame may be.
    coalesced: Vec<u8>,
    /// How much has gone, while a send is under way.
    sent_bytes: Option<usize>,
}

impl Producer {
    pub(super) fn connect(core: &Rc<Core>, number: u32) -> Result<Self, BenchError> {
        let (shared, mut filler) = (&core.shared, Filler::new());
        let args = &shared.plan.args;
        let values: Vec<&[u8]> = filler
            .values(args.size as usize, args.batch as usize)
            .collect();
        let link = |leader: &_| {
            Ok::<_, BenchError>(Link {
                connection: Connection::open(core, *leader)?,
                unanswered: 0,
                coalesced: Vec::new(),
                sent_bytes: None,
            })
        };
        let mut publisher = shared.protocol.publisher(number, &values)?;
        let coordinator = match publisher.take_transactor() {
            Some(transactor) => Some((link(&transactor.coordinator())?.connection, transactor)),
            None => None,
        };
        let timer = args.rate.map(|_| Timer::new(&core.reactor)).transpose();
        Ok(Self {
            core: core.clone(),
            number,
            links: shared.leaders.iter().map(link).collect::<Result<_, _>>()?,
            publisher,
            coordinator,
            requests_max: u64::MAX,
            sequences: vec![0; shared.start_offsets.len()],
            requests: 0,
            due_ns: VecDeque::new(),
            unanswered: 0,
            timer: timer.map_err(BenchError::io("make a timer"))?,
            finished: false,
        })
    }

    pub(super) async fn run(mut self) -> Result<(), BenchError> {
        match self.coordinator.take() {
            Some((mut connection, transactor)) => {
                while !self.finished {
                    self.transact(&mut connection, &*transactor).await?;
                }
            }
            None => self.send_all().await?,
        }
        let (shared, mut counts) = (&self.core.shared, self.core.counts.borrow_mut());
        counts
            .sent
            .insert(producer_tag(shared.plan.run, self.number), self.sequences);
        shared.producers_running.fetch_sub(1, Relaxed);
        Ok(())
    }

    async fn send_all(&mut self) -> Result<(), BenchError> {
        poll_fn(|context| self.poll_step(context)).await
    }

    fn has_more(&self) -> bool {
        !self.finished && self.requests < self.requests_max
    }

    fn has_room(&self) -> bool {
        self.has_more() && self.unanswered < self.core.shared.plan.in_flight
    }

    /// One transaction. Nothing overlaps its two requests to the coordinator.
    async fn transact(
        &mut self,
        coordinator: &mut Connection,
        transactor: &dyn Transactor,
    ) -> Result<(), BenchError> {
        let (core, first) = (self.core.clone(), self.requests);
        self.requests_max = first + u64::from(core.shared.plan.args.transaction.unwrap_or(1));
        let requests = (first..self.requests_max).take(self.sequences.len());
        let partitions = Vec::from_iter(requests.map(|request| self.partition_of(request)));
        let begin = transactor.begin(&partitions)?;
        while !transactor.has_begun(coordinator.call(&begin).await?)? {}
        self.send_all().await?;
        let began_ns = core.shared.now_ns();
        transactor.check_committed(coordinator.call(&transactor.commit()?).await?)?;
        let (now_ns, mut counts) = (core.shared.now_ns(), core.counts.borrow_mut());
        // Brokers differ on whether a partition that was never written to gets a marker.
        counts.markers.0 += (self.requests - first).min(partitions.len() as u64);
        counts.markers.1 += partitions.len() as u64;
        if began_ns >= core.shared.warm_ns() && self.requests > first {
            counts.commits.record(now_ns - began_ns);
            counts.produced.count(0, 0, now_ns);
        }
        Ok(())
    }

    fn partition_of(&self, request: u64) -> usize {
        ((request + u64::from(self.number)) % self.sequences.len() as u64) as usize
    }

    fn is_sending(&self) -> bool {
        self.links.iter().any(|link| link.sent_bytes.is_some())
    }

    /// Reads the replies that have come, and sends once. Ready when every request is answered.
    fn poll_step(&mut self, context: &mut Context<'_>) -> Poll<Result<(), BenchError>> {
        for at in 0..self.links.len() {
            while let link = &mut self.links[at]
                && link.unanswered > 0
                && let Poll::Ready(frame_bytes) = link.connection.poll_frame(context)
            {
                let now_ns = self.core.shared.now_ns();
                let reply = link.connection.take(frame_bytes?);
                let request = self.publisher.acknowledged(reply)?;
                link.unanswered -= 1;
                self.settle(request, now_ns)?;
            }
        }
        let is_early = !self.is_sending() && self.prepare_due_requests(context)?;
        for link in &mut self.links {
            let Some(sent_bytes) = &mut link.sent_bytes else {
                continue;
            };
            let bytes = if link.coalesced.is_empty() {
                self.publisher.frame()
            } else {
                &link.coalesced
            };
            if link
                .connection
                .poll_send(context, bytes, sent_bytes)?
                .is_ready()
            {
                link.sent_bytes = None;
                link.coalesced.clear();
            }
        }
        if self.is_sending() {
            return Poll::Pending;
        }
        if !self.has_more() && self.unanswered == 0 {
            return Poll::Ready(Ok(()));
        }
        if self.has_room() && !is_early {
            context.waker().wake_by_ref();
        }
        Poll::Pending
    }

    /// True if it stopped at a request that is not yet due, for which it has set the timer.
    fn prepare_due_requests(&mut self, context: &Context<'_>) -> Result<bool, BenchError> {
        let core = self.core.clone();
        let (shared, plan) = (&core.shared, &core.shared.plan);
        let mut coalesced_bytes = 0;
        while self.has_room() && coalesced_bytes < COALESCE_BYTES_MAX {
            let now_ns = shared.now_ns();
            let due_ns = self.scheduled_ns(self.requests).unwrap_or(now_ns);
            // A request that fell due in time still goes if it is only a little late.
            let too_late = now_ns >= shared.end_ns() + NAP_MAX.as_nanos() as u64;
            if due_ns >= shared.end_ns() || too_late || shared.stop.get().is_some() {
                self.finished = true;
                break;
            }
            if due_ns > now_ns
                && let Some(timer) = &mut self.timer
            {
                timer
                    .set(context, now_ns, due_ns)
                    .map_err(BenchError::io("set a timer"))?;
                return Ok(true);
            }
            if shared.claimed_bytes.fetch_add(plan.batch_bytes(), Relaxed) + plan.batch_bytes()
                > plan.args.max_bytes
            {
                let _ = shared.stop.set(Stop::ByteLimit);
                continue;
            }
            let partition = self.prepare(due_ns, now_ns)?;
            let (link, frame) = (
                &mut self.links[shared.routes[partition]],
                self.publisher.frame(),
            );
            link.unanswered += usize::from(plan.acks != Acks::None);
            link.sent_bytes = Some(0);
            if link.coalesced.is_empty() && frame.len() >= COALESCE_BYTES_MAX {
                break;
            }
            link.coalesced.extend_from_slice(frame);
            coalesced_bytes += frame.len();
        }
        Ok(false)
    }

    /// The producers' schedules interleave evenly.
    fn scheduled_ns(&self, request: u64) -> Option<u64> {
        let args = &self.core.shared.plan.args;
        let turn = u128::from(request) * u128::from(args.producers) + u128::from(self.number);
        Some((turn * u128::from(args.batch) * 1_000_000_000 / u128::from(args.rate?)) as u64)
    }

    /// Readies the next request, and says which partition it is for.
    fn prepare(&mut self, due_ns: u64, now_ns: u64) -> Result<usize, BenchError> {
        let plan = &self.core.shared.plan;
        let partition = self.partition_of(self.requests);
        let first_sequence = self.sequences[partition];
        let producer_tag = producer_tag(plan.run, self.number);
        self.sequences[partition] += u64::from(plan.args.batch);
        self.requests += 1;
        self.publisher.prepare(
            self.requests,
            partition as u32,
            first_sequence,
            &mut |position, value| {
                let sequence = (first_sequence as u32).wrapping_add(position);
                Stamp {
                    producer_tag,
                    sequence,
                    position,
                    time_ns: due_ns,
                }
                .write(value);
            },
        )?;
        if plan.args.rate.is_some() && due_ns >= self.core.shared.warm_ns() {
            self.core
                .counts
                .borrow_mut()
                .send_delays
                .record(now_ns - due_ns);
        }
        if plan.acks == Acks::None {
            self.core.count_produced(now_ns);
        } else {
            self.due_ns.push_back(Some(due_ns));
            self.unanswered += 1;
        }
        Ok(partition)
    }

    fn settle(&mut self, request: u64, now_ns: u64) -> Result<(), BenchError> {
        let oldest = self.requests + 1 - self.due_ns.len() as u64;
        let due_ns = (request.checked_sub(oldest))
            .and_then(|index| self.due_ns.get_mut(index as usize)?.take())
            .ok_or_else(|| BenchError::Reply(format!("request {request} was not awaiting one")))?;
        while self.due_ns.front() == Some(&None) {
            self.due_ns.pop_front();
        }
        self.unanswered -= 1;
        self.core.count_produced(now_ns);
        if due_ns >= self.core.shared.warm_ns() {
            self.core.counts.borrow_mut().acks.record(now_ns - due_ns);
        }
        Ok(())
    }
}
