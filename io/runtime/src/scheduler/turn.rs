//! One turn: Raft's tasks, the requests that run briefly, and one slice of everything else. Raft's
//! run again after the requests, so that these share a flush.

use std::cell::Cell;
use std::future::poll_fn;
use std::panic::Location;
use std::pin::Pin;
use std::task::{Poll, Wake, Waker};
use std::time::{Duration, Instant};

use glommio::timer::Timer;

use super::activity;
use super::ready::Queue;
use super::tasks::{self, Origin, SLICE};
use crate::host::{Class, Task};

/// The `preempt_timer` for an executor whose tasks a [`UringHost`](crate::uring::UringHost) spawns.
///
/// glommio 0.9 takes "that timer fired before any task ran" for "no task is runnable", so with a
/// short one it can fall asleep on runnable tasks.
pub const PREEMPT_NEVER: Duration = Duration::from_secs(365 * 24 * 3600);

/// Raft's tasks may run this long in a row, and so may brief requests.
const TURN: Duration = Duration::from_micros(250);
/// Between slices of background work. The kernel's threads that finish writes need the core too.
const REST: Duration = Duration::from_micros(20);

thread_local! {
    static IS_ENDED: Cell<bool> = const { Cell::new(false) };
}

/// Has requests wait for the reactor's next pass, which is what submits I/O.
pub(crate) fn end_turn() {
    IS_ENDED.set(true);
}

#[track_caller]
pub(crate) fn spawn(class: Class, task: Task<()>) {
    let (executor, origin) = (glommio::executor(), Location::caller());
    if let Some(wake_ups) = tasks::with(|tasks| tasks.adopt(executor.id())) {
        let pass_on = async move {
            while let Ok(waker) = wake_ups.recv().await {
                waker.wake();
            }
        };
        for own in [Box::pin(run_turns()) as Task<()>, Box::pin(pass_on)] {
            // `spawn_local` would poll it before it returns.
            let own = glommio::spawn_local_into(own, executor.current_task_queue());
            own.expect("the current task queue exists").detach();
        }
    }
    let runner = tasks::with(|tasks| tasks.add(class, task, origin));
    runner.into_iter().for_each(Waker::wake);
}

async fn run_turns() {
    let mut last_slice = Instant::now();
    loop {
        poll_fn(|cx| {
            tasks::with(|tasks| {
                if tasks.ready.has_any() {
                    return Poll::Ready(());
                }
                tasks.runner = Some(cx.waker().clone());
                Poll::Pending
            })
        })
        .await;
        let sliced = Turn::begin().run(&mut last_slice);
        let (has_any, has_foreground) =
            tasks::with(|tasks| (tasks.ready.has_any(), tasks.ready.has_foreground()));
        if has_any {
            let rests = !has_foreground && sliced == Some(Queue::Background);
            wait_for_reactor(if rests {
                REST
            } else {
                Duration::from_nanos(250)
            })
            .await;
        }
    }
}

/// Only the reactor fires timers, and it polls I/O when it does. A task that it wakes ends the wait.
async fn wait_for_reactor(mut delay: Duration) {
    let mut timer = None;
    poll_fn(|cx| {
        if timer.is_some() {
            tasks::with(|tasks| tasks.runner = None);
            return Poll::Ready(());
        }
        // A timer that is due at its first poll never reaches the reactor.
        while Pin::new(timer.insert(Timer::new(delay)))
            .poll(cx)
            .is_ready()
        {
            delay *= 2;
        }
        if delay >= REST {
            tasks::with(|tasks| tasks.runner = Some(cx.waker().clone()));
        }
        Poll::Pending
    })
    .await;
}

struct Turn {
    began: Instant,
    now: Instant,
    /// The longest poll so far, and where its task was spawned.
    longest: Option<(Duration, Origin)>,
}

impl Turn {
    fn begin() -> Self {
        IS_ENDED.set(false);
        let began = Instant::now();
        activity::begin_turn(began);
        Self {
            began,
            now: began,
            longest: None,
        }
    }

    /// Returns the queue that had the slice, if one did. That of `last_slice` ended then.
    fn run(mut self, last_slice: &mut Instant) -> Option<Queue> {
        self.run_raft();
        let (end, mut sliced) = (self.now + TURN, None);
        while !IS_ENDED.get() {
            self.run_until(Queue::Brief, end);
            // The I/O that other tasks have just asked for is not kept waiting, for up to a turn.
            let is_due = self.longest.is_none() || self.now >= *last_slice + TURN;
            if is_due && sliced.is_none() && !IS_ENDED.get() {
                sliced = tasks::with(|tasks| tasks.ready.rotate());
                if let Some(queue) = sliced {
                    self.run_until(queue, self.now + SLICE);
                }
                *last_slice = self.now;
            }
            self.run_raft();
            let has_more = |tasks: &mut tasks::Tasks| {
                tasks.ready.has(Queue::Raft) || tasks.ready.has(Queue::Brief)
            };
            if self.now >= end || !tasks::with(has_more) {
                break;
            }
        }
        if let Some((_, origin)) = self.longest {
            activity::end_turn(self.began, self.now, origin);
        }
        sliced
    }

    fn run_raft(&mut self) {
        let end = self.now + TURN;
        while self.now < end && self.run_next(Queue::Raft) {}
        tasks::with(tasks::Tasks::requeue_yielded);
    }

    fn run_until(&mut self, queue: Queue, end: Instant) {
        while self.now < end && !IS_ENDED.get() && self.run_next(queue) {}
    }

    fn run_next(&mut self, queue: Queue) -> bool {
        let Some((ended, origin)) = tasks::run_next(queue, self.now) else {
            return false;
        };
        let time = ended - std::mem::replace(&mut self.now, ended);
        if self.longest.is_none_or(|(longest, _)| time > longest) {
            self.longest = Some((time, origin));
        }
        true
    }
}
