//! The tasks of the calling thread's executor. No borrow is held while one is polled or dropped.

use std::cell::RefCell;
use std::mem::ManuallyDrop;
use std::panic::Location;
use std::sync::Arc;
use std::task::{Context, Wake, Waker};
use std::time::{Duration, Instant};

use async_channel::{Receiver, Sender};

use super::ready::{Load, Queue, Ready};
use crate::host::{Class, Task};
use crate::pace::{Slice, set_slice};

/// How long a task runs before [`pace`](crate::pace) has it give way.
pub(super) const SLICE: Duration = Duration::from_micros(100);

pub(super) type Origin = &'static Location<'static>;

thread_local! {
    /// A task cannot be dropped once its executor has gone. See [`drop_tasks`].
    static TASKS: RefCell<ManuallyDrop<Tasks>> = RefCell::default();
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    Waiting,
    Queued,
    Running,
    /// Woken while it runs: it has more to do.
    Yielding,
}

struct Entry {
    /// `None` while it runs.
    task: Option<(Task<()>, Waker)>,
    serial: u64,
    state: State,
    class: Class,
    load: Load,
    ran_at: Option<Instant>,
    origin: Origin,
}

/// Carries wake-ups from other threads, and tells one executor's wakers from another's.
struct Home(Sender<Arc<TaskWaker>>);

pub(super) struct TaskWaker {
    home: Arc<Home>,
    index: usize,
    serial: u64,
}

impl Wake for TaskWaker {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        let is_home = |home: &Arc<Home>| Arc::ptr_eq(home, &self.home);
        let woken = with(|tasks| {
            tasks
                .home
                .as_ref()
                .is_some_and(is_home)
                .then(|| tasks.wake(self))
        });
        match woken {
            Some(runner) => runner.into_iter().for_each(Waker::wake),
            // It fails only once that executor has ended.
            None => _ = self.home.0.try_send(self.clone()),
        }
    }
}

#[derive(Default)]
pub(super) struct Tasks {
    pub ready: Ready,
    /// Wakes the task that runs the turns, if it waits for a task to be ready.
    pub runner: Option<Waker>,
    executor: Option<usize>,
    home: Option<Arc<Home>>,
    entries: Vec<Option<Entry>>,
    vacant: Vec<usize>,
    serial: u64,
    /// That of the running task, which the tasks that it spawns start with.
    running_load: Load,
    /// Raft's tasks that gave way. They run again after the requests have.
    yielded: Vec<usize>,
}

pub(super) fn with<T>(work: impl FnOnce(&mut Tasks) -> T) -> T {
    TASKS.with_borrow_mut(|tasks| work(tasks))
}

impl Tasks {
    /// Starts afresh if `executor` is new to this thread, and then gives its wake-ups from others.
    pub fn adopt(&mut self, executor: usize) -> Option<Receiver<Arc<TaskWaker>>> {
        if self.executor == Some(executor) {
            return None;
        }
        // Only channels and thread pools wake from outside, once for each wait.
        let (sender, receiver) = async_channel::unbounded();
        let new = Self {
            executor: Some(executor),
            home: Some(Arc::new(Home(sender))),
            ..Self::default()
        };
        std::mem::forget(std::mem::replace(self, new));
        Some(receiver)
    }

    /// Returns the runner's waker, if that must be woken.
    pub fn add(&mut self, class: Class, task: Task<()>, origin: Origin) -> Option<Waker> {
        let index = self.vacant.pop().unwrap_or_else(|| {
            self.entries.push(None);
            self.entries.len() - 1
        });
        self.serial += 1;
        let (serial, load) = (self.serial, self.running_load);
        let home = self.home.clone().expect("the executor was adopted");
        let waker = Waker::from(Arc::new(TaskWaker {
            home,
            index,
            serial,
        }));
        self.entries[index] = Some(Entry {
            task: Some((task, waker)),
            serial,
            state: State::Queued,
            class,
            load,
            ran_at: None,
            origin,
        });
        self.ready.push(class, load, index);
        self.runner.take()
    }

    fn wake(&mut self, waker: &TaskWaker) -> Option<Waker> {
        let entry = self.entries.get_mut(waker.index)?.as_mut()?;
        match entry.state {
            _ if entry.serial != waker.serial => {}
            State::Waiting => {
                entry.state = State::Queued;
                self.ready.push(entry.class, entry.load, waker.index);
                return self.runner.take();
            }
            State::Running => entry.state = State::Yielding,
            State::Queued | State::Yielding => {}
        }
        None
    }

    pub fn requeue_yielded(&mut self) {
        for index in self.yielded.drain(..) {
            self.ready.push(Class::Raft, Load::default(), index);
        }
    }

    fn entry(&mut self, index: usize) -> &mut Entry {
        self.entries[index].as_mut().expect("a queued task exists")
    }

    fn take_next(
        &mut self,
        queue: Queue,
        now: Instant,
    ) -> Option<(usize, (Task<()>, Waker), Origin)> {
        let index = self.ready.pop(queue)?;
        let entry = self.entry(index);
        entry.state = State::Running;
        if let Some(before) = entry.ran_at.replace(now) {
            entry.load.note_interval(now - before);
        }
        let (task, origin) = (entry.task.take().expect("it is not running"), entry.origin);
        self.running_load = match entry.class {
            Class::Request => entry.load,
            Class::Raft => Load::default(),
            Class::Background => Load::UNKNOWN,
        };
        Some((index, task, origin))
    }

    /// Takes back a task that ran for `time`. `None` has finished.
    fn put_back(&mut self, index: usize, task: Option<(Task<()>, Waker)>, time: Duration) {
        self.running_load = Load::default();
        if task.is_none() {
            self.entries[index] = None;
            return self.vacant.push(index);
        }
        let entry = self.entry(index);
        entry.task = task;
        entry.load.add(time);
        if entry.state == State::Running {
            entry.state = State::Waiting;
            return entry.load.note_wait();
        }
        entry.state = State::Queued;
        if time >= SLICE {
            entry.load.note_spent_slice();
        }
        match (entry.class, entry.load) {
            (Class::Raft, _) => self.yielded.push(index),
            (class, load) => self.ready.push(class, load, index),
        }
    }
}

/// Polls the first task of `queue`, and returns when that ended and where it was spawned.
pub(super) fn run_next(queue: Queue, now: Instant) -> Option<(Instant, Origin)> {
    let (index, (mut task, waker), origin) = with(|tasks| tasks.take_next(queue, now))?;
    set_slice(Slice::Until(now + SLICE));
    let progress = task.as_mut().poll(&mut Context::from_waker(&waker));
    let unfinished = Some((task, waker)).filter(|_| progress.is_pending());
    set_slice(Slice::Endless);
    let ended = Instant::now();
    with(|tasks| tasks.put_back(index, unfinished, ended - now));
    Some((ended, origin))
}

/// Drops every task that a [`UringHost`](crate::uring::UringHost) has spawned on this executor.
/// The executor's own future calls it last; otherwise they are leaked.
pub fn drop_tasks() {
    loop {
        let entries = with(|tasks| {
            (tasks.ready, tasks.vacant, tasks.yielded) = Default::default();
            std::mem::take(&mut tasks.entries)
        });
        // Dropping a task can spawn another.
        if entries.is_empty() {
            return drop(with(|tasks| {
                (
                    tasks.home.take(),
                    tasks.executor.take(),
                    tasks.runner.take(),
                )
            }));
        }
    }
}
