//! The executor and the clock.
//!
//! - Tasks run in rounds, in an order that the seed picks. A task woken or spawned during a round
//!   runs in a later one.
//! - Timers and disk completions fire between rounds. Every poll takes a little virtual time, so a
//!   task that only yields cannot stop the clock.
//! - No borrow is held while a task is polled or dropped.

use std::cell::{Cell, RefCell, RefMut};
use std::collections::BTreeMap;
use std::future::Future;
use std::pin::{Pin, pin};
use std::rc::Rc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, Wake, Waker};
use std::time::Duration;

use fastrand::Rng;

use crate::host::{Host, Task};
use crate::pace::{Slice, set_slice};

const POLL_NS: u64 = 500;
const WALL_START_MS: i64 = 1_800_000_000_000;
const RUN_TIME_MAX: Duration = Duration::from_secs(3600);
/// The task number of the future that [`Process::run`] drives from the caller's stack.
const CALLER: usize = usize::MAX;

/// Why a future did not finish.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Halt {
    #[error("the process was killed or lost power")]
    Killed,
    #[error("stalled: no task is ready, and no timer or I/O is pending")]
    Stalled,
    #[error("still not finished at the limit of virtual time")]
    TimedOut,
}

/// Owns a world. Dropping it drops every task.
pub struct Sim {
    pub(super) world: Rc<World>,
}

impl Sim {
    /// A world with no tasks, at time zero. A panic prints the seed as the world is dropped.
    pub fn new(seed: u64) -> Self {
        let world = World {
            seed,
            rng: RefCell::new(Rng::with_seed(seed)),
            now_ns: Cell::new(0),
            skipped_ns: Cell::new(0),
            events: RefCell::default(),
            events_made: Cell::new(0),
            tasks: RefCell::default(),
            vacant: RefCell::default(),
            ready: Arc::default(),
            running: RefCell::default(),
        };
        Self {
            world: Rc::new(world),
        }
    }

    /// A generator for the test's own choices, derived from the seed.
    pub fn rng(&self) -> Rng {
        self.world.rng().fork()
    }

    /// Virtual time since the world was made.
    pub fn now(&self) -> Duration {
        self.world.now()
    }

    /// A process that no power loss touches, such as a client. See also
    /// [`SimDisk::boot`](super::SimDisk::boot).
    pub fn process(&self) -> Process {
        Process::new(&self.world, Rc::default())
    }

    /// Drives the world until `future` finishes, in a process of its own.
    ///
    /// # Panics
    /// If it stalls or takes more than a virtual hour.
    #[track_caller]
    pub fn block_on<T>(&self, future: impl Future<Output = T>) -> T {
        self.process().block_on(future)
    }

    /// Drives the world for `duration` of virtual time.
    pub fn run_for(&self, duration: Duration) {
        let process = self.process();
        let _ = process.run_within(Duration::MAX, process.sleep(duration));
    }
}

impl Drop for Sim {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("the simulation's seed was {}", self.world.seed);
        }
        // Tasks and events point back at the world, and dropping one can make another.
        while self.world.drop_tasks(|_| true) || !self.world.events.borrow().is_empty() {
            drop(self.world.events.take());
        }
    }
}

/// A set of tasks that die together, and their [`Host`]. Clones are the same process.
#[derive(Clone)]
pub struct Process {
    world: Rc<World>,
    alive: Life,
    wall_skew_ms: Rc<Cell<i64>>,
}

/// True until its process is killed.
pub(super) type Life = Rc<Cell<bool>>;

impl Process {
    pub(super) fn new(world: &Rc<World>, wall_skew_ms: Rc<Cell<i64>>) -> Self {
        Self {
            world: world.clone(),
            alive: Rc::new(Cell::new(true)),
            wall_skew_ms,
        }
    }

    /// This process, in the form that the code under test takes.
    pub fn host(&self) -> Rc<dyn Host> {
        Rc::new(self.clone())
    }

    pub fn is_alive(&self) -> bool {
        self.alive.get()
    }

    /// Drops every task, as SIGKILL would. Unsynced data stays unsynced, and writes in flight land
    /// later, perhaps much later.
    pub fn kill(&self) {
        self.alive.set(false);
        self.world.drop_tasks(|spawned| !spawned.life.get());
    }

    /// Moves the wall clock of this process's machine.
    pub fn jump_wall_ms(&self, by_ms: i64) {
        self.wall_skew_ms.set(self.wall_skew_ms.get() + by_ms);
    }

    /// Lets `duration` pass for the whole world, with no task running meanwhile.
    pub fn skip(&self, duration: Duration) {
        let world = &self.world;
        let before_ns = world.now_ns.replace(world.after(duration));
        (world.skipped_ns).update(|skipped_ns| skipped_ns + (world.now_ns.get() - before_ns));
    }

    /// Like [`Self::run`], but a [`Halt`] panics.
    #[track_caller]
    pub fn block_on<T>(&self, future: impl Future<Output = T>) -> T {
        match self.run(future) {
            Ok(value) => value,
            Err(halt) => panic!("seed {}: {halt}", self.world.seed),
        }
    }

    /// Drives the whole world until `future`, a part of this process, finishes. It gets an hour.
    pub fn run<T>(&self, future: impl Future<Output = T>) -> Result<T, Halt> {
        self.run_within(RUN_TIME_MAX, future)
    }

    /// Like [`Self::run`], with the caller's limit on virtual time.
    pub fn run_within<T>(
        &self,
        limit: Duration,
        future: impl Future<Output = T>,
    ) -> Result<T, Halt> {
        let world = &self.world;
        assert!(world.running.borrow().is_none(), "a task may not block");
        let unskipped_deadline_ns = world.after(limit) - world.skipped_ns.get();
        let mut future = pin!(future);
        let task_waker = world.task_waker(CALLER);
        let waker = Waker::from(task_waker.clone());
        waker.wake_by_ref();
        let mut round = Vec::new();
        loop {
            world.fire_due_events();
            if !self.is_alive() {
                return Err(Halt::Killed);
            }
            let deadline_ns = unskipped_deadline_ns.saturating_add(world.skipped_ns.get());
            if world.now_ns.get() > deadline_ns {
                return Err(Halt::TimedOut);
            }
            std::mem::swap(&mut round, &mut world.ready.lock().unwrap());
            if round.is_empty() {
                let next_ns = world.events.borrow().keys().next().ok_or(Halt::Stalled)?.0;
                world.now_ns.set(next_ns.min(deadline_ns.saturating_add(1)));
                continue;
            }
            world.rng().shuffle(&mut round);
            while let Some(task) = round.pop() {
                if task != CALLER {
                    world.poll_task(task);
                } else if self.is_alive()
                    && let Poll::Ready(value) =
                        world.poll(&self.alive, &task_waker, &waker, future.as_mut())
                {
                    world.ready.lock().unwrap().append(&mut round);
                    return Ok(value);
                }
            }
        }
    }
}

impl Host for Process {
    fn now(&self) -> Duration {
        self.world.now()
    }

    fn wall_ms(&self) -> i64 {
        WALL_START_MS + (self.world.now_ns.get() / 1_000_000) as i64 + self.wall_skew_ms.get()
    }

    fn random(&self) -> u64 {
        self.world.rng().u64(..)
    }

    fn sleep(&self, duration: Duration) -> Task<()> {
        let late = Duration::from_nanos(self.world.rng().u64(1..20_000));
        let key = self.world.key(duration.saturating_add(late));
        Box::pin(Sleep {
            world: self.world.clone(),
            key,
        })
    }

    fn spawn(&self, task: Task<()>) {
        if !self.is_alive() {
            return;
        }
        let mut tasks = self.world.tasks.borrow_mut();
        let number = self.world.vacant.borrow_mut().pop().unwrap_or_else(|| {
            tasks.push(None);
            tasks.len() - 1
        });
        let task_waker = self.world.task_waker(number);
        let waker = Waker::from(task_waker.clone());
        waker.wake_by_ref();
        tasks[number] = Some(Spawned {
            task,
            life: self.alive.clone(),
            task_waker,
            waker,
        });
    }
}

/// When an event fires, and a serial number that breaks ties.
type EventKey = (u64, u64);

enum Event {
    Wake(Waker),
    Call(Box<dyn FnOnce()>),
}

struct Spawned {
    task: Task<()>,
    life: Life,
    task_waker: Arc<TaskWaker>,
    waker: Waker,
}

pub(super) struct World {
    seed: u64,
    rng: RefCell<Rng>,
    now_ns: Cell<u64>,
    /// Does not count towards the limit of a run.
    skipped_ns: Cell<u64>,
    events: RefCell<BTreeMap<EventKey, Event>>,
    events_made: Cell<u64>,
    tasks: RefCell<Vec<Option<Spawned>>>,
    vacant: RefCell<Vec<usize>>,
    /// Behind a lock only because a `Waker` must be `Send`.
    ready: Arc<Mutex<Vec<usize>>>,
    running: RefCell<Option<Life>>,
}

impl World {
    pub(super) fn now(&self) -> Duration {
        Duration::from_nanos(self.now_ns.get())
    }

    pub(super) fn rng(&self) -> RefMut<'_, Rng> {
        self.rng.borrow_mut()
    }

    /// The life of the process whose task is being polled.
    pub(super) fn running(&self) -> Life {
        let running = self.running.borrow().clone();
        running.expect("a simulated disk works only inside its own simulation")
    }

    pub(super) fn call_after(&self, delay: Duration, call: impl FnOnce() + 'static) {
        self.events
            .borrow_mut()
            .insert(self.key(delay), Event::Call(Box::new(call)));
    }

    fn after(&self, delay: Duration) -> u64 {
        let delay_ns = u64::try_from(delay.as_nanos()).unwrap_or(u64::MAX);
        self.now_ns.get().saturating_add(delay_ns)
    }

    fn key(&self, delay: Duration) -> EventKey {
        (
            self.after(delay),
            self.events_made.replace(self.events_made.get() + 1),
        )
    }

    fn task_waker(&self, task: usize) -> Arc<TaskWaker> {
        Arc::new(TaskWaker {
            task,
            queued: AtomicBool::new(false),
            ready: self.ready.clone(),
        })
    }

    fn fire_due_events(&self) {
        loop {
            let event = match self.events.borrow_mut().first_entry() {
                Some(first) if first.key().0 <= self.now_ns.get() => first.remove(),
                _ => return,
            };
            match event {
                Event::Wake(waker) => waker.wake(),
                Event::Call(call) => call(),
            }
        }
    }

    fn poll<F: Future + ?Sized>(
        &self,
        life: &Life,
        task_waker: &TaskWaker,
        waker: &Waker,
        future: Pin<&mut F>,
    ) -> Poll<F::Output> {
        task_waker.queued.store(false, Ordering::Relaxed);
        self.now_ns.set(self.now_ns.get().saturating_add(POLL_NS));
        self.running.replace(Some(life.clone()));
        // Slices of many lengths, so that work is cut at each of its steps under some seed.
        set_slice(Slice::Checks((self.now_ns.get() % 61) as u32));
        let poll = future.poll(&mut Context::from_waker(waker));
        set_slice(Slice::Endless);
        self.running.take();
        poll
    }

    fn poll_task(&self, number: usize) {
        let Some(mut spawned) = self.tasks.borrow_mut()[number].take() else {
            return;
        };
        let poll = self.poll(
            &spawned.life,
            &spawned.task_waker,
            &spawned.waker,
            spawned.task.as_mut(),
        );
        if poll.is_pending() && spawned.life.get() {
            self.tasks.borrow_mut()[number] = Some(spawned);
        } else {
            self.retire(spawned);
        }
    }

    /// Makes sure that no wake-up meant for this task reaches the next one with its number.
    fn retire(&self, spawned: Spawned) {
        if spawned.task_waker.queued.swap(true, Ordering::Relaxed) {
            return;
        }
        self.vacant.borrow_mut().push(spawned.task_waker.task);
    }

    /// Drops the matching tasks. Returns whether there were any.
    fn drop_tasks(&self, should_drop: impl Fn(&Spawned) -> bool) -> bool {
        let dropped: Vec<Spawned> = (self.tasks.borrow_mut().iter_mut())
            .filter_map(|spawned| spawned.take_if(|spawned| should_drop(spawned)))
            .collect();
        let any = !dropped.is_empty();
        dropped.into_iter().for_each(|spawned| self.retire(spawned));
        any
    }
}

struct TaskWaker {
    task: usize,
    queued: AtomicBool,
    ready: Arc<Mutex<Vec<usize>>>,
}

impl Wake for TaskWaker {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        if !self.queued.swap(true, Ordering::Relaxed) {
            self.ready.lock().unwrap().push(self.task);
        }
    }
}

struct Sleep {
    world: Rc<World>,
    key: EventKey,
}

impl Future for Sleep {
    type Output = ();

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<()> {
        if self.world.now_ns.get() >= self.key.0 {
            return Poll::Ready(());
        }
        let wake = Event::Wake(context.waker().clone());
        self.world.events.borrow_mut().insert(self.key, wake);
        Poll::Pending
    }
}

impl Drop for Sleep {
    fn drop(&mut self) {
        self.world.events.borrow_mut().remove(&self.key);
    }
}
