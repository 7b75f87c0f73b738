//! A thread that does slow work for the shards, one job at a time. A full queue makes them wait.

use std::io;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use rustix::process::{getpriority_process, setpriority_process};
use rustix::thread::{gettid, sched_getaffinity, sched_setaffinity};

const JOBS_MAX: usize = 64;
/// On a core that it shares with a busy shard, the thread gets about a tenth of the time.
const NICER_BY: i32 = 10;

type Job<State> = Box<dyn FnOnce(&mut State) + Send>;

pub(super) struct Thread<State> {
    name: &'static str,
    worker: Worker<State>,
    handle: JoinHandle<()>,
}

pub struct Worker<State>(async_channel::Sender<Job<State>>);

impl<State> Clone for Worker<State> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<State> Worker<State> {
    /// `None` if the thread has stopped. A job whose caller has gone by its turn is skipped.
    pub async fn run<T: Send + 'static>(
        &self,
        work: impl FnOnce(&mut State) -> T + Send + 'static,
    ) -> Option<T> {
        let (sender, result) = async_channel::bounded(1);
        let job: Job<State> = Box::new(move |state| {
            if !sender.is_closed() {
                drop(sender.try_send(work(state)));
            }
        });
        self.0.send(job).await.ok()?;
        result.recv().await.ok()
    }
}

impl<State: Send + 'static> Thread<State> {
    pub fn spawn(name: &'static str, mut state: State, shard_cores: &[usize]) -> io::Result<Self> {
        let (sender, jobs) = async_channel::bounded::<Job<State>>(JOBS_MAX);
        let shard_cores = shard_cores.to_vec();
        let handle = std::thread::Builder::new()
            .name(name.into())
            .spawn(move || {
                avoid_shard_cores(&shard_cores);
                while let Ok(job) = jobs.recv_blocking() {
                    job(&mut state);
                }
            })?;
        Ok(Self {
            name,
            worker: Worker(sender),
            handle,
        })
    }

    pub fn worker(&self) -> Worker<State> {
        self.worker.clone()
    }

    /// Says what is unfinished, if anything.
    pub fn stop(self, deadline: Instant) -> Option<String> {
        self.worker.0.close();
        while !self.handle.is_finished() {
            if Instant::now() >= deadline {
                return Some(format!("the {} thread is still at work", self.name));
            }
            std::thread::sleep(Duration::from_micros(200));
        }
        None
    }
}

/// Lowers this thread's priority, and keeps it off the shards' cores if there are others.
/// A refusal by the kernel costs only latency, so it is ignored.
fn avoid_shard_cores(shard_cores: &[usize]) {
    let thread = Some(gettid());
    if let Ok(niceness) = getpriority_process(thread) {
        _ = setpriority_process(thread, niceness + NICER_BY);
    }
    if let Ok(mut cores) = sched_getaffinity(None) {
        shard_cores.iter().for_each(|core| cores.unset(*core));
        if cores.count() > 0 {
            _ = sched_setaffinity(None, &cores);
        }
    }
}
