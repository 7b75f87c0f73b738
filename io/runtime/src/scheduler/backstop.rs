//! Timers that end a sleep which glommio should not have begun.
//!
//! If a completion reaches glommio 0.9's latency ring just before it runs its tasks, it runs none and
//! sleeps. It cancels a timer on that ring in every pass, and the kernel posts that late when another
//! core is finishing a transfer of the same thread. glommio sees none of the shard's sockets and
//! timers, so only a timer of its own gets it going again.
//!
//! That can happen again as the timer fires, and a thread that was kept off its core finds several
//! due at once. So there is a series of them, each later than the last.

use std::cell::RefCell;
use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Context, Wake, Waker};
use std::thread::{self, ThreadId};
use std::time::{Duration, Instant};

use glommio::timer::Timer;

const FIRST_DELAY: Duration = Duration::from_micros(100);
const GROWTH: u32 = 4;
/// The last is days away.
const TIMERS: usize = 16;

thread_local! {
    static ARMED: RefCell<[Option<(Instant, Timer)>; TIMERS]> = RefCell::default();
}

/// Replaces the timers of any executor that ran on this thread before.
pub(super) fn start() {
    ARMED.take();
    arm(Instant::now());
}

/// For a task that should run at `due`. A timer is moved only if it is far from its place, so the
/// late ones seldom are.
pub(super) fn arm(due: Instant) {
    ARMED.with_borrow_mut(|armed| {
        let mut delay = FIRST_DELAY;
        for slot in armed {
            let place = due + delay..due + 2 * delay;
            if !slot.as_ref().is_some_and(|(at, _)| place.contains(at)) {
                let at = place.start + delay / 2;
                let mut timer = Timer::new(at.saturating_duration_since(Instant::now()));
                // It needs no task to wake: glommio looks at them all after any timer.
                _ = Pin::new(&mut timer).poll(&mut Context::from_waker(Waker::noop()));
                *slot = Some((at, timer));
            }
            delay *= GROWTH;
        }
    });
}

struct ArmingWaker {
    task: Waker,
    executor: ThreadId,
}

impl Wake for ArmingWaker {
    fn wake(self: Arc<Self>) {
        self.task.wake_by_ref();
        if thread::current().id() == self.executor {
            arm(Instant::now());
        }
    }
}

/// Arms the timers as glommio completes `operation`. That must not wait for a timer of glommio's,
/// which fires while its table is borrowed.
pub(crate) async fn with_backstop<T>(operation: impl Future<Output = T>) -> T {
    let mut operation = pin!(operation);
    poll_fn(|cx| {
        let waker = Waker::from(Arc::new(ArmingWaker {
            task: cx.waker().clone(),
            executor: thread::current().id(),
        }));
        operation.as_mut().poll(&mut Context::from_waker(&waker))
    })
    .await
}
