//! A worker whose leases last for as long as it keeps its jobs.
//!
//! A thread of its own renews them, so a job may block its executor. A renewal replaces receipts,
//! so settling and renewing take turns.

use std::collections::BTreeMap;
use std::fmt;
use std::ops::Deref;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use async_channel::{Receiver, Sender};
use async_io::Timer;
use futures_lite::future::or;

use super::{pop, settle};
use crate::error::Error;
use crate::pool::Pool;
use crate::queue::pop::PopOptions;
use crate::queue::settle::QueueReceipt;
use crate::record::ConsumedRecord;
use crate::retry::after;
use crate::sync::{lock, spawn};

/// A lease is renewed this many times in its length, so that one failure does not lose it.
const RENEWALS_PER_LEASE: u32 = 3;

/// How a [`Worker`] takes and keeps its jobs.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct WorkerConfig {
    /// Its `invisible` is how soon others get the jobs of a worker that has died. Default: one
    /// message, for 30 s, with a wait of 20 s.
    pub pop: PopOptions,
    /// A job is not renewed beyond this, so that one which hangs comes back. Default: 3 h.
    pub hold_max: Duration,
}

impl Default for WorkerConfig {
    fn default() -> Self {
        Self {
            pop: PopOptions {
                wait: Duration::from_secs(20),
                ..PopOptions::default()
            },
            hold_max: Duration::from_secs(3 * 3600),
        }
    }
}

/// Takes jobs from a queue, and renews their leases until they are settled or dropped. Clones are
/// cheap, and any of them can settle a job.
#[derive(Clone)]
pub struct Worker {
    shared: Arc<Shared>,
    /// The thread ends once every worker and job has dropped its copy.
    alive: Sender<()>,
}

/// A message whose lease is being renewed. Dropping it lets the lease run out.
pub struct Job {
    record: ConsumedRecord,
    attempt: u32,
    number: u64,
    worker: Worker,
}

struct Shared {
    pool: Pool,
    topic: String,
    group: String,
    config: WorkerConfig,
    leases: Mutex<Leases>,
    /// An async mutex, locked while a renewal replaces receipts.
    receipts_lock: (Sender<()>, Receiver<()>),
}

#[derive(Default)]
struct Leases {
    /// In the order of delivery, in which neighbours share a lease.
    by_number: BTreeMap<u64, Lease>,
    jobs: u64,
}

struct Lease {
    receipt: QueueReceipt,
    hold_until: Instant,
    is_lost: bool,
}

struct ReceiptsLock<'a>(&'a Receiver<()>);

impl Drop for ReceiptsLock<'_> {
    fn drop(&mut self) {
        _ = self.0.try_recv();
    }
}

impl Worker {
    pub(crate) fn start(
        pool: &Pool,
        topic: &str,
        group: &str,
        config: WorkerConfig,
    ) -> Result<Self, Error> {
        let shared = Arc::new(Shared {
            pool: pool.clone(),
            topic: topic.into(),
            group: group.into(),
            config,
            leases: Mutex::default(),
            receipts_lock: async_channel::bounded(1),
        });
        let ((alive, ended), renewing) = (async_channel::bounded(1), shared.clone());
        let run = async move {
            or(async { _ = ended.recv().await }, renewing.keep_renewing()).await;
        };
        spawn("millrace-worker", || async_io::block_on(run))?;
        Ok(Worker { shared, alive })
    }

    /// The next jobs, or none if the wait ends first.
    pub async fn receive(&self) -> Result<Vec<Job>, Error> {
        let shared = &self.shared;
        let options = &shared.config.pop;
        let messages = (pop::pop(&shared.pool, &shared.topic, &shared.group, options)).await?;
        let hold_until = after(Instant::now(), shared.config.hold_max);
        let leases = &mut *lock(&shared.leases);
        let jobs = messages.into_iter().map(|message| {
            let lease = Lease {
                receipt: message.receipt,
                hold_until,
                is_lost: false,
            };
            leases.jobs += 1;
            leases.by_number.insert(leases.jobs, lease);
            Job {
                record: message.record,
                attempt: message.attempt,
                number: leases.jobs,
                worker: self.clone(),
            }
        });
        Ok(jobs.collect())
    }

    /// See [`Client::ack`](crate::Client::ack).
    pub async fn ack(&self, jobs: Vec<Job>) -> Result<(), Error> {
        settle::ack(&self.shared.pool, &self.release(jobs).await).await
    }

    /// See [`Client::nack`](crate::Client::nack).
    pub async fn nack(&self, jobs: Vec<Job>) -> Result<(), Error> {
        settle::nack(&self.shared.pool, &self.release(jobs).await).await
    }

    /// See [`Client::nack_delayed`](crate::Client::nack_delayed).
    pub async fn nack_delayed(&self, jobs: Vec<Job>, delay: Duration) -> Result<(), Error> {
        let receipts = self.release(jobs).await;
        let results = settle::nack_delayed_each(&self.shared.pool, &receipts, delay);
        results.await?.into_iter().collect()
    }

    /// See [`Client::dead_letter`](crate::Client::dead_letter).
    pub async fn dead_letter(&self, jobs: Vec<Job>) -> Result<(), Error> {
        let receipts = self.release(jobs).await;
        let results = settle::dead_letter_each(&self.shared.pool, &receipts);
        results.await?.into_iter().collect()
    }

    /// Stops renewing `jobs`, and gives their current receipts, to settle in some other way.
    pub async fn release(&self, jobs: Vec<Job>) -> Vec<QueueReceipt> {
        let mut receipts = Vec::with_capacity(jobs.len());
        for own in jobs.chunk_by(|one, next| one.worker.alive.same_channel(&next.worker.alive)) {
            let shared = &own[0].worker.shared;
            let _lock = shared.lock_receipts().await;
            let leases = &mut lock(&shared.leases).by_number;
            let released = own.iter().filter_map(|job| leases.remove(&job.number));
            receipts.extend(released.map(|lease| lease.receipt));
        }
        receipts
    }
}

impl Shared {
    async fn lock_receipts(&self) -> ReceiptsLock<'_> {
        _ = self.receipts_lock.0.send(()).await;
        ReceiptsLock(&self.receipts_lock.1)
    }

    async fn keep_renewing(&self) {
        let period = self.config.pop.invisible / RENEWALS_PER_LEASE;
        let period = period.max(Duration::from_millis(1));
        let mut next = after(Instant::now(), period);
        loop {
            Timer::at(next).await;
            next = after(Instant::now(), period);
            self.renew().await;
        }
    }

    async fn renew(&self) {
        let _lock = self.lock_receipts().await;
        let (now, mut numbers, mut receipts) = (Instant::now(), Vec::new(), Vec::new());
        for (&number, lease) in &mut lock(&self.leases).by_number {
            lease.is_lost |= lease.hold_until <= now;
            if !lease.is_lost {
                numbers.push(number);
                receipts.push(lease.receipt);
            }
        }
        let renewed = settle::extend_each(&self.pool, &receipts, self.config.pop.invisible);
        // If the brokers cannot be reached, the next renewal learns what has become of the leases.
        let Ok(results) = renewed.await else { return };
        let leases = &mut lock(&self.leases).by_number;
        for (number, result) in numbers.iter().zip(results) {
            match (leases.get_mut(number), result) {
                (Some(lease), Ok(receipt)) => lease.receipt = receipt,
                (Some(lease), Err(error)) => lease.is_lost = !error.is_retryable(),
                (None, _) => {}
            }
        }
    }
}

impl Job {
    /// Which delivery this is, from 1.
    pub fn attempt(&self) -> u32 {
        self.attempt
    }

    /// Whether its lease is no longer being renewed, so that another worker may get the message.
    pub fn is_lost(&self) -> bool {
        let leases = lock(&self.worker.shared.leases);
        (leases.by_number.get(&self.number)).is_none_or(|lease| lease.is_lost)
    }
}

impl Deref for Job {
    type Target = ConsumedRecord;

    fn deref(&self) -> &ConsumedRecord {
        &self.record
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        let shared = &self.worker.shared;
        lock(&shared.leases).by_number.remove(&self.number);
    }
}

impl fmt::Debug for Job {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut tuple = f.debug_tuple("Job");
        tuple.field(&self.record).field(&self.attempt).finish()
    }
}

impl fmt::Debug for Worker {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Shared { topic, group, .. } = &*self.shared;
        f.debug_tuple("Worker").field(topic).field(group).finish()
    }
}
