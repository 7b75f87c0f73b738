//! The executor of one load core: an epoll loop that adds no system call to a request's own.
//!
//! A request costs one `send` and one `recv`, and a turn one `epoll_wait`, as in the bare server's
//! client. Events are edge-triggered, and a short read counts as having emptied its socket.

use std::cell::{Cell, RefCell};
use std::io::{self, ErrorKind, Read, Write};
use std::net::TcpStream;
use std::os::fd::{AsFd, OwnedFd};
use std::pin::Pin;
use std::rc::Rc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, mpsc};
use std::task::{Context, Poll, Wake, Waker};
use std::time::Duration;

use futures_lite::{AsyncRead, AsyncWrite};
use rustix::buffer::spare_capacity;
use rustix::event::Timespec;
use rustix::event::epoll::{self, CreateFlags, Event, EventData, EventFlags};
use rustix::io::Errno;
use rustix::time::{
    Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, timerfd_create, timerfd_settime,
};

pub(super) const EVENTS_MAX: usize = 1024;
/// The longest wait before looking whether the run was stopped.
pub(super) const NAP_MAX: Duration = Duration::from_millis(100);

pub(super) type Task<E> = Pin<Box<dyn Future<Output = Result<(), E>>>>;

/// Replaces `events` with those that come within `timeout`. A signal ends the wait with none.
pub(super) fn wait(epoll: &OwnedFd, events: &mut Vec<Event>, timeout: Duration) -> io::Result<()> {
    events.clear();
    match epoll::wait(epoll, spare_capacity(events), Some(&timespec(timeout))) {
        Ok(_) | Err(Errno::INTR) => Ok(()),
        Err(error) => Err(error.into()),
    }
}

fn timespec(time: Duration) -> Timespec {
    Timespec {
        tv_sec: time.as_secs() as i64,
        tv_nsec: time.subsec_nanos().into(),
    }
}

/// What is known of one descriptor, and the task that last used it.
struct Readiness {
    is_readable: Cell<bool>,
    is_writable: Cell<bool>,
    /// No further event will come, so reads must go on until they find the end.
    has_closed: Cell<bool>,
    waker: RefCell<Waker>,
}

impl Readiness {
    fn wake_at_next_event(&self, context: &Context<'_>) {
        self.waker.borrow_mut().clone_from(context.waker());
    }

    fn note(&self, flags: EventFlags) {
        let has_closed = flags.intersects(EventFlags::RDHUP | EventFlags::HUP | EventFlags::ERR);
        self.has_closed.set(has_closed);
        (self.is_readable).update(|was| was || has_closed || flags.contains(EventFlags::IN));
        (self.is_writable).update(|was| was || has_closed || flags.contains(EventFlags::OUT));
        self.waker.borrow().wake_by_ref();
    }
}

struct TaskWaker {
    task: usize,
    is_queued: AtomicBool,
    queue: mpsc::SyncSender<usize>,
}

impl Wake for TaskWaker {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        if !self.is_queued.swap(true, Relaxed) {
            // The queue has a place for every task, and is gone only once the loop has ended.
            let _ = self.queue.try_send(self.task);
        }
    }
}

pub(super) struct Reactor {
    epoll: OwnedFd,
    /// An event's data is a place here.
    watched: RefCell<Vec<Rc<Readiness>>>,
}

impl Reactor {
    pub(super) fn new() -> io::Result<Self> {
        Ok(Self {
            epoll: epoll::create(CreateFlags::CLOEXEC)?,
            watched: RefCell::default(),
        })
    }

    fn watch(&self, descriptor: impl AsFd) -> io::Result<Rc<Readiness>> {
        let mut watched = self.watched.borrow_mut();
        let flags = EventFlags::IN | EventFlags::OUT | EventFlags::RDHUP | EventFlags::ET;
        let place = EventData::new_u64(watched.len() as u64);
        epoll::add(&self.epoll, descriptor, place, flags)?;
        let readiness = Rc::new(Readiness {
            is_readable: Cell::new(false),
            is_writable: Cell::new(true),
            has_closed: Cell::new(false),
            waker: RefCell::new(Waker::noop().clone()),
        });
        watched.push(readiness.clone());
        Ok(readiness)
    }

    /// Runs `tasks` until all have ended, one has failed, or `aborted` is set.
    pub(super) fn run<E>(
        &self,
        tasks: Vec<Task<E>>,
        aborted: &AtomicBool,
    ) -> io::Result<Result<(), E>> {
        let (queue, woken) = mpsc::sync_channel(tasks.len());
        let (mut running, mut turn) = (tasks.len(), Vec::from_iter(0..tasks.len()));
        let start = |(task, future)| {
            let (is_queued, queue) = (AtomicBool::new(true), queue.clone());
            let state = Arc::new(TaskWaker {
                task,
                is_queued,
                queue,
            });
            (Some(future), Waker::from(state.clone()), state)
        };
        let mut tasks = Vec::from_iter(tasks.into_iter().enumerate().map(start));
        let mut events = Vec::with_capacity(EVENTS_MAX);
        loop {
            for task in turn.drain(..) {
                let (slot, waker, state): &mut (Option<Task<E>>, _, _) = &mut tasks[task];
                let Some(future) = slot else { continue };
                state.is_queued.store(false, Relaxed);
                match future.as_mut().poll(&mut Context::from_waker(waker)) {
                    Poll::Ready(Ok(())) => (*slot, running) = (None, running - 1),
                    Poll::Ready(failure) => return Ok(failure),
                    Poll::Pending => {}
                }
            }
            if running == 0 || aborted.load(Relaxed) {
                return Ok(Ok(()));
            }
            turn.extend(woken.try_iter());
            let timeout = match turn.is_empty() {
                true => NAP_MAX,
                false => Duration::ZERO,
            };
            wait(&self.epoll, &mut events, timeout)?;
            for &Event { flags, data, .. } in &events {
                self.watched.borrow()[data.u64() as usize].note(flags);
            }
            turn.extend(woken.try_iter());
        }
    }
}

/// A socket that belongs to one task. Once that has read or written, every event wakes it.
pub(super) struct Stream {
    pub(super) tcp: TcpStream,
    readiness: Rc<Readiness>,
}

impl Stream {
    pub(super) fn new(reactor: &Reactor, tcp: TcpStream) -> io::Result<Self> {
        tcp.set_nonblocking(true)?;
        let readiness = reactor.watch(&tcp)?;
        Ok(Self { tcp, readiness })
    }
}

/// Makes `call` only if it may succeed, and notes when it would have blocked.
fn attempt(
    is_ready: &Cell<bool>,
    call: impl FnOnce() -> io::Result<usize>,
) -> Poll<io::Result<usize>> {
    if !is_ready.get() {
        return Poll::Pending;
    }
    match call() {
        Err(error) if error.kind() == ErrorKind::WouldBlock => {
            is_ready.set(false);
            Poll::Pending
        }
        result => Poll::Ready(result),
    }
}

impl AsyncRead for Stream {
    fn poll_read(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        room: &mut [u8],
    ) -> Poll<io::Result<usize>> {
        let readiness = &self.readiness;
        readiness.wake_at_next_event(context);
        attempt(&readiness.is_readable, || {
            let bytes = (&self.tcp).read(room)?;
            (readiness.is_readable).set(bytes == room.len() || readiness.has_closed.get());
            Ok(bytes)
        })
    }
}

impl AsyncWrite for Stream {
    fn poll_write(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.readiness.wake_at_next_event(context);
        attempt(&self.readiness.is_writable, || (&self.tcp).write(bytes))
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_close(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }
}

/// Wakes one task at a time of its choice. A timerfd is exact, where epoll counts milliseconds.
pub(super) struct Timer {
    descriptor: OwnedFd,
    readiness: Rc<Readiness>,
    /// What it is set for, so that setting it again costs nothing.
    due_ns: u64,
}

impl Timer {
    pub(super) fn new(reactor: &Reactor) -> io::Result<Self> {
        let descriptor = timerfd_create(TimerfdClockId::Monotonic, TimerfdFlags::CLOEXEC)?;
        Ok(Self {
            readiness: reactor.watch(&descriptor)?,
            descriptor,
            due_ns: 0,
        })
    }

    /// Wakes the task at `due_ns`, which is after `now_ns`, or after [`NAP_MAX`] if that is sooner.
    pub(super) fn set(
        &mut self,
        context: &Context<'_>,
        now_ns: u64,
        due_ns: u64,
    ) -> io::Result<()> {
        let has_fired = self.readiness.is_readable.replace(false);
        if std::mem::replace(&mut self.due_ns, due_ns) == due_ns && !has_fired {
            return Ok(());
        }
        self.readiness.wake_at_next_event(context);
        let once = Itimerspec {
            it_interval: timespec(Duration::ZERO),
            it_value: timespec(Duration::from_nanos(due_ns - now_ns).min(NAP_MAX)),
        };
        timerfd_settime(&self.descriptor, TimerfdTimerFlags::empty(), &once)?;
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::net::{Ipv4Addr, TcpListener};

    use futures_lite::{AsyncReadExt, AsyncWriteExt};

    use super::*;

    #[test]
    fn more_than_the_sockets_hold_arrives_whole_and_then_its_end() {
        let reactor = Reactor::new().unwrap();
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
        let dialed = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        let [mut near, mut far] =
            [dialed, listener.accept().unwrap().0].map(|tcp| Stream::new(&reactor, tcp).unwrap());
        let bytes = 16 << 20 | 1;
        let send = async move { near.write_all(&vec![7; bytes]).await };
        let receive = async move {
            let mut received = Vec::new();
            far.read_to_end(&mut received).await?;
            assert!(received == vec![7; bytes]);
            Ok(())
        };
        let tasks: Vec<Task<io::Error>> = vec![Box::pin(send), Box::pin(receive)];
        let outcome = reactor.run(tasks, &AtomicBool::new(false));
        outcome.unwrap().unwrap();
    }
}
