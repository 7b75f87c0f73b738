//! The one glommio task that runs all of a shard's own: a turn, a poll, and a wait if nothing is ready.

use std::cell::{Cell, RefCell};
use std::io;
use std::panic::Location;
use std::rc::{Rc, Weak};
use std::time::{Duration, Instant};

use super::activity;
use super::ready::Queue;
use super::sleep::{Sleeper, run_glommio};
use super::spin::{Policy, Spin, Waited};
use super::tasks;
use super::turn::Turn;
use crate::host::{Class, Task};
use crate::reactor::Reactor;

/// The `preempt_timer` for an executor whose tasks a [`UringHost`](crate::uring::UringHost) spawns.
///
/// glommio 0.9 takes "that timer fired before any task ran" for "no task is runnable", so with a
/// short one it often falls asleep on runnable tasks.
pub const PREEMPT_NEVER: Duration = Duration::from_secs(365 * 24 * 3600);

/// Between slices of background work. The kernel's threads that finish writes need the core too.
const REST: Duration = Duration::from_micros(20);
/// How often a shard that does not sleep lets glommio run, while it waits for an operation there,
const GLOMMIO_BUSY: Duration = Duration::from_micros(50);
/// and otherwise, when glommio has little to do but close files.
const GLOMMIO_IDLE: Duration = Duration::from_millis(10);

thread_local! {
    /// The executor that last ran on this thread, and its reactor.
    static CURRENT: RefCell<Option<(usize, Weak<Reactor>)>> = RefCell::default();
    static SPIN: Cell<Spin> = const { Cell::new(Spin::For(Duration::ZERO)) };
}

/// Says how long the calling thread's executor polls before it sleeps. By default it does not.
pub fn set_spin(spin: Spin) {
    SPIN.set(spin);
}

/// The reactor of the calling thread's executor. The first call starts it.
pub(crate) fn start_reactor() -> io::Result<Rc<Reactor>> {
    let executor = glommio::executor();
    let running = CURRENT.with_borrow(|current| {
        let current = current.as_ref().filter(|(id, _)| *id == executor.id());
        current.and_then(|(_, reactor)| reactor.upgrade())
    });
    if let Some(reactor) = running {
        return Ok(reactor);
    }
    let reactor = Rc::new(Reactor::new()?);
    CURRENT.set(Some((executor.id(), Rc::downgrade(&reactor))));
    tasks::start(reactor.clone());
    // `spawn_local` would poll it before it returns.
    let runner = Runner::new(reactor.clone()).run();
    let runner = glommio::spawn_local_into(runner, executor.current_task_queue());
    runner.expect("the current task queue exists").detach();
    Ok(reactor)
}

/// As [`start_reactor`], for callers that come after the disk was opened, which reports a failure.
pub(crate) fn reactor() -> Rc<Reactor> {
    start_reactor().expect("an epoll and a ring can be made")
}

#[track_caller]
pub(crate) fn spawn(class: Class, task: Task<()>) {
    let (_started, origin) = (reactor(), Location::caller());
    tasks::add(class, task, origin);
}

/// Drops every task that a [`UringHost`](crate::uring::UringHost) has spawned on this executor, and
/// ends its reactor. The executor's own future calls it last; otherwise they are leaked.
pub fn drop_tasks() {
    tasks::drop_all();
    CURRENT.take();
}

struct Runner {
    reactor: Rc<Reactor>,
    sleeper: Sleeper,
    policy: Policy,
    now: Instant,
    glommio_ran_at: Instant,
}

impl Runner {
    fn new(reactor: Rc<Reactor>) -> Self {
        let now = Instant::now();
        Self {
            sleeper: Sleeper::new(reactor.clone()),
            reactor,
            policy: Policy::new(SPIN.get(), now),
            now,
            glommio_ran_at: now,
        }
    }

    async fn run(mut self) {
        let mut last_slice = self.now;
        while self.is_running() {
            let sliced;
            (sliced, self.now) = Turn::begin(self.now).run(&self.reactor, &mut last_slice);
            self.poll().await;
            let (has_any, has_foreground) =
                tasks::with(|tasks| (tasks.ready.has_any(), tasks.ready.has_foreground()));
            if !has_any {
                self.wait().await;
            } else if !has_foreground && sliced == Some(Queue::Background) {
                self.sleep(Some(self.now + REST)).await;
            }
        }
    }

    fn is_running(&self) -> bool {
        tasks::with(|tasks| tasks.belong_to(&self.reactor))
    }

    fn has_work(&self) -> bool {
        tasks::with(|tasks| tasks.ready.has_any()) || !self.is_running()
    }

    async fn poll(&mut self) {
        let interval = match self.reactor.waits_for_glommio() {
            true => GLOMMIO_BUSY,
            false => GLOMMIO_IDLE,
        };
        if self.now >= self.glommio_ran_at + interval {
            run_glommio(&self.reactor).await;
            self.glommio_ran_at = Instant::now();
        }
        self.reactor.poll(self.now);
        tasks::take_wake_ups();
        self.now = Instant::now();
    }

    async fn sleep(&mut self, deadline: Option<Instant>) {
        let has_slept =
            self.is_running() && self.sleeper.sleep(deadline, tasks::has_wake_ups).await;
        self.now = Instant::now();
        if has_slept {
            activity::update(|activity| activity.sleeps += 1);
            self.glommio_ran_at = self.now;
        }
        self.poll().await;
    }

    /// Polls for as long as the policy says, and then sleeps, until a task is ready.
    async fn wait(&mut self) {
        let wait = self
            .policy
            .classify(self.reactor.ring.is_flushing(), self.now);
        let (began, flushes_done) = (self.now, self.reactor.ring.flushes_done());
        self.policy.spin = SPIN.get();
        let (poll_time, mut longest_poll) = (self.policy.poll_time(wait, began), Duration::ZERO);
        while self.now - began < poll_time && !self.has_work() {
            let before = self.now;
            // The kernel's thread that finishes a write may be waiting for this core.
            std::thread::yield_now();
            self.poll().await;
            longest_poll = longest_poll.max(self.now - before);
        }
        let polled = self.now - began;
        while !self.has_work() {
            self.sleep(None).await;
        }
        self.policy.note(Waited {
            wait,
            began,
            ended: self.now,
            was_polled: !poll_time.is_zero(),
            longest_poll,
            ended_in_flush: self.reactor.ring.flushes_done() != flushes_done,
        });
        activity::update(|activity| {
            activity.polling += polled;
            activity.polling_pauses = self.policy.pauses;
        });
    }
}
