//! The tasks of the calling thread's executor. No borrow is held while one is polled or dropped.

use std::cell::RefCell;
use std::mem::ManuallyDrop;
use std::panic::Location;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Wake, Waker};
use std::time::{Duration, Instant};

use concurrent_queue::ConcurrentQueue;

use super::ready::{Load, Queue, Ready};
use crate::host::{Class, Task};
use crate::pace::{Slice, begin_slice, set_slice};
use crate::reactor::{Notifier, Reactor};

/// How long a task runs before [`pace`](crate::pace) has it give way.
pub(super) const SLICE: Duration = Duration::from_micros(100);

pub(super) type Origin = &'static Location<'static>;

thread_local! {
    /// A task cannot be dropped once its executor has gone. See [`drop_all`].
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
struct Home {
    /// It has each task's waker once at most.
    woken: ConcurrentQueue<Arc<TaskWaker>>,
    notifier: Arc<Notifier>,
}

struct TaskWaker {
    home: Arc<Home>,
    index: usize,
    serial: u64,
    is_in_woken: AtomicBool,
}

impl Wake for TaskWaker {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        let is_local = with(|tasks| {
            let is_local = tasks
                .home()
                .is_some_and(|home| Arc::ptr_eq(home, &self.home));
            if is_local {
                tasks.wake(self);
            }
            is_local
        });
        if !is_local && !self.is_in_woken.swap(true, Ordering::AcqRel) {
            // It fails only once that executor has ended.
            _ = self.home.woken.push(self.clone());
            self.home.notifier.notify();
        }
    }
}

#[derive(Default)]
pub(super) struct Tasks {
    pub ready: Ready,
    /// `None` before the executor starts, and after it has ended.
    owner: Option<(Rc<Reactor>, Arc<Home>)>,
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
    pub fn belong_to(&self, reactor: &Rc<Reactor>) -> bool {
        self.owner
            .as_ref()
            .is_some_and(|(own, _)| Rc::ptr_eq(own, reactor))
    }

    fn home(&self) -> Option<&Arc<Home>> {
        self.owner.as_ref().map(|(_, home)| home)
    }

    /// Ends the runner's sleep, if one of glommio's own tasks or operations made a task ready.
    fn note_change(&self) {
        self.owner
            .iter()
            .for_each(|(reactor, _)| reactor.changed.raise());
    }

    fn add(&mut self, class: Class, task: Task<()>, origin: Origin) {
        let index = self.vacant.pop().unwrap_or_else(|| {
            self.entries.push(None);
            self.entries.len() - 1
        });
        self.serial += 1;
        let (serial, load) = (self.serial, self.running_load);
        let home = self.home().expect("the reactor was started").clone();
        let waker = Waker::from(Arc::new(TaskWaker {
            home,
            index,
            serial,
            is_in_woken: AtomicBool::new(false),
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
        self.note_change();
    }

    fn wake(&mut self, waker: &TaskWaker) {
        let Some(Some(entry)) = self.entries.get_mut(waker.index) else {
            return;
        };
        match entry.state {
            _ if entry.serial != waker.serial => {}
            State::Waiting => {
                entry.state = State::Queued;
                self.ready.push(entry.class, entry.load, waker.index);
                self.note_change();
            }
            State::Running => entry.state = State::Yielding,
            State::Queued | State::Yielding => {}
        }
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
    begin_slice(now, SLICE);
    let progress = task.as_mut().poll(&mut Context::from_waker(&waker));
    let unfinished = Some((task, waker)).filter(|_| progress.is_pending());
    set_slice(Slice::Endless);
    let ended = Instant::now();
    with(|tasks| tasks.put_back(index, unfinished, ended - now));
    Some((ended, origin))
}

/// Starts afresh, for an executor that is new to this thread. The tasks of an earlier one are leaked.
pub(super) fn start(reactor: Rc<Reactor>) {
    let home = Arc::new(Home {
        woken: ConcurrentQueue::unbounded(),
        notifier: reactor.notifier.clone(),
    });
    let new = Tasks {
        owner: Some((reactor, home)),
        ..Tasks::default()
    };
    with(|tasks| std::mem::forget(std::mem::replace(tasks, new)));
}

pub(super) fn add(class: Class, task: Task<()>, origin: Origin) {
    with(|tasks| tasks.add(class, task, origin));
}

/// Whether another thread has woken a task.
pub(super) fn has_wake_ups() -> bool {
    with(|tasks| tasks.home().is_some_and(|home| !home.woken.is_empty()))
}

/// Queues the tasks that other threads have woken.
pub(super) fn take_wake_ups() {
    with(|tasks| {
        while let Some(waker) = tasks.home().and_then(|home| home.woken.pop().ok()) {
            // A swap, so that the task sees what any thread did before a wake-up that was skipped.
            waker.is_in_woken.swap(false, Ordering::AcqRel);
            tasks.wake(&waker);
        }
    });
}

pub(super) fn drop_all() {
    // Dropping a task can spawn another.
    loop {
        let entries = with(|tasks| {
            (tasks.ready, tasks.vacant, tasks.yielded) = Default::default();
            std::mem::take(&mut tasks.entries)
        });
        if entries.is_empty() {
            break;
        }
    }
    if let Some((reactor, home)) = with(|tasks| tasks.owner.take()) {
        home.woken.close();
        home.woken.try_iter().for_each(drop);
        reactor.changed.raise();
    }
}
