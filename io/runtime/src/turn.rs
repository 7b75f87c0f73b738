//! Keeps busy tasks from starving I/O and timers, in place of glommio's preemption timer.
//!
//! glommio 0.9 takes "that timer fired before any task ran" for "no task is runnable", and goes to
//! sleep on its runnable tasks, maybe for ever. A thread that loses its CPU for one period at the
//! wrong moment is enough. So its timer is set to [`PREEMPT_NEVER`], and tasks yield by themselves:
//! once they have run for a turn, each waits for the reactor's next pass.

use std::cell::{Cell, RefCell};
use std::future::poll_fn;
use std::panic::Location;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker};
use std::time::{Duration, Instant};

use glommio::timer::Timer;

use crate::host::Task;
use crate::pace::{Slice, set_slice};

/// The `preempt_timer` for an executor whose tasks a [`UringHost`](crate::uring::UringHost) spawns.
/// With a short one, the executor can fall asleep on runnable tasks.
pub const PREEMPT_NEVER: Duration = Duration::from_secs(365 * 24 * 3600);

const TURN: Duration = Duration::from_micros(250);

/// A task that runs this long without a break has stalled its executor.
const STALL: Duration = Duration::from_millis(20);

/// What an executor's tasks have done since it started.
#[derive(Clone, Copy, Debug)]
pub struct Activity {
    /// Time in tasks. Spinning, sleeping and the reactor's own work are not in it.
    pub busy: Duration,
    pub stalls: u64,
    /// How long the last stall was, and where its task was spawned.
    pub last_stall: Option<(Duration, &'static Location<'static>)>,
}

thread_local! {
    /// Time spent in this executor's tasks since one last waited for the reactor.
    static BUSY: Cell<Duration> = const { Cell::new(Duration::ZERO) };
    static ACTIVITY: RefCell<Activity> = const {
        RefCell::new(Activity { busy: Duration::ZERO, stalls: 0, last_stall: None })
    };
}

/// The activity of the calling thread's executor.
pub fn activity() -> Activity {
    ACTIVITY.with_borrow(|activity| *activity)
}

/// Runs `task`, pausing it between polls when the turn is over.
pub(crate) async fn take_turns(mut task: Task<()>, origin: &'static Location<'static>) {
    let mut pause = None;
    poll_fn(|cx| {
        // A task that has paused always runs next, so every task makes progress.
        if pause.take().is_none() && BUSY.get() > TURN {
            pause = Some(wake_on_next_pass(cx.waker()));
            return Poll::Pending;
        }
        let began = Instant::now();
        set_slice(Slice::Until(began + TURN));
        let progress = task.as_mut().poll(cx);
        let time = began.elapsed();
        BUSY.set(BUSY.get() + time);
        ACTIVITY.with_borrow_mut(|activity| {
            activity.busy += time;
            if time >= STALL {
                activity.stalls += 1;
                activity.last_stall = Some((time, origin));
            }
        });
        progress
    })
    .await;
}

/// Has every task wait for the reactor's next pass, which is what submits I/O.
pub(crate) fn end_turn() {
    BUSY.set(BUSY.get() + 4 * TURN);
}

/// Only the reactor fires timers, and it polls I/O first.
fn wake_on_next_pass(task: &Waker) -> Timer {
    let waker = Waker::from(Arc::new(NewTurn(task.clone())));
    let mut delay = Duration::from_nanos(250);
    loop {
        let mut timer = Timer::new(delay);
        // A timer that is due at its first poll never reaches the reactor.
        if Pin::new(&mut timer)
            .poll(&mut Context::from_waker(&waker))
            .is_pending()
        {
            return timer;
        }
        delay *= 2;
    }
}

struct NewTurn(Waker);

impl Wake for NewTurn {
    fn wake(self: Arc<Self>) {
        BUSY.set(Duration::ZERO);
        self.0.wake_by_ref();
    }
}

#[cfg(test)]
mod tests {
    use std::rc::Rc;

    use futures_lite::future::yield_now;

    use super::*;
    use crate::host::Host;
    use crate::uring::UringHost;

    #[test]
    fn a_task_that_blocks_counts_as_busy_and_is_named_as_a_stall() {
        let builder = glommio::LocalExecutorBuilder::default().preempt_timer(PREEMPT_NEVER);
        builder.make().unwrap().run(async {
            let host: Rc<dyn Host> = Rc::new(UringHost::new(Instant::now()));
            host.spawn(Box::pin(async { std::thread::sleep(STALL) }));
            while activity().stalls == 0 {
                host.sleep(Duration::from_millis(1)).await;
            }
            assert!(activity().busy >= STALL);
            assert_eq!(activity().last_stall.unwrap().1.file(), file!());
        });
    }

    #[test]
    fn tasks_that_only_yield_do_not_starve_a_timer() {
        let builder = glommio::LocalExecutorBuilder::default().preempt_timer(PREEMPT_NEVER);
        builder.make().unwrap().run(async {
            let began = Instant::now();
            let host = UringHost::new(began);
            let (spins, timeout) = (Rc::new(Cell::new(0_u64)), Duration::from_secs(60));
            for spins in [spins.clone(), spins.clone()] {
                host.spawn(Box::pin(async move {
                    while began.elapsed() < timeout {
                        spins.set(spins.get() + 1);
                        yield_now().await;
                    }
                }));
            }
            while spins.get() < 10_000 {
                host.sleep(Duration::from_millis(1)).await;
            }
            assert!(began.elapsed() < timeout);
        });
    }
}
