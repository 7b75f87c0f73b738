//! Sockets that a busy executor watches by itself.
//!
//! Waiting for a socket through io_uring costs a request each time, and whoever makes it readable
//! must interrupt this core, even while it is running. With many brisk connections that is about
//! half of all their cost. So while there is such a crowd, a socket that has run dry *lingers*: one
//! `poll` looks at all of them every few tens of microseconds. After [`LINGER`] it goes to io_uring.

use std::cell::{Cell, RefCell};
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, RawFd};
use std::pin::Pin;
use std::rc::{Rc, Weak};
use std::task::{Context, Poll, Waker, ready};
use std::time::{Duration, Instant};

use futures_lite::{AsyncRead, AsyncWrite};
use glommio::net::TcpStream;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::net::{RecvFlags, recv};

/// A connection is brisk if its last wait was shorter. Crowds are counted over the same time.
const LINGER: Duration = Duration::from_millis(10);
const SWEEP: Duration = Duration::from_micros(30);
/// With fewer brisk connections, or fewer waits of theirs, sweeping would cost more than it saves.
const CROWD_CONNECTIONS_MIN: u32 = 12;
const CROWD_WAITS_MIN: u32 = 100;
const LINGERING_MAX: usize = 256;

thread_local! {
    static CROWD: RefCell<Crowd> = RefCell::default();
}

/// Set while its socket lingers. It lives no longer than that socket is open.
type Slot = Cell<Option<Waker>>;

struct Waiter {
    descriptor: RawFd,
    slot: Weak<Slot>,
    until: Instant,
}

#[derive(Default)]
struct Crowd {
    /// The end of the period being counted, which also names it.
    period_end: Option<Instant>,
    connections: u32,
    waits: u32,
    /// Whether the last period had a crowd.
    is_there: bool,
    waiters: Vec<Waiter>,
    is_swept: bool,
}

impl Crowd {
    /// Counts one wait of a brisk connection, which was last counted in the period `counted`.
    fn has_room(&mut self, now: Instant, counted: &mut Option<Instant>) -> bool {
        if self.period_end.is_none_or(|end| now >= end) {
            self.is_there = self.period_end.is_some_and(|end| now < end + LINGER)
                && self.connections >= CROWD_CONNECTIONS_MIN
                && self.waits >= CROWD_WAITS_MIN;
            (self.period_end, self.connections, self.waits) = (Some(now + LINGER), 0, 0);
        }
        self.connections +=
            u32::from(std::mem::replace(counted, self.period_end) != self.period_end);
        self.waits += 1;
        self.is_there && self.waiters.len() < LINGERING_MAX
    }

    /// Wakes those that can read, or whose time is up. Returns whether any are left.
    fn sweep(&mut self) -> bool {
        self.waiters.retain(|it| it.slot.strong_count() > 0);
        let watch = |waiter: &Waiter| {
            // SAFETY: its slot is alive, so its socket is open, and nothing else runs meanwhile.
            PollFd::from_borrowed_fd(
                unsafe { BorrowedFd::borrow_raw(waiter.descriptor) },
                PollFlags::IN,
            )
        };
        let mut sockets = Vec::from_iter(self.waiters.iter().map(watch));
        // After a failure, each waits out its time.
        _ = poll(&mut sockets, Some(&Timespec::default()));
        let (now, mut sockets) = (Instant::now(), sockets.iter());
        self.waiters.retain(|waiter| {
            let is_quiet = sockets.next().is_some_and(|it| it.revents().is_empty());
            let stays = is_quiet && now < waiter.until;
            let slot = waiter.slot.upgrade().filter(|_| !stays);
            slot.and_then(|slot| slot.take())
                .into_iter()
                .for_each(Waker::wake);
            stays
        });
        self.is_swept = !self.waiters.is_empty();
        self.is_swept
    }
}

async fn keep_sweeping() {
    loop {
        glommio::timer::sleep(SWEEP).await;
        if !CROWD.with_borrow_mut(Crowd::sweep) {
            return;
        }
    }
}

/// A glommio stream that is cheaper to wait for while its executor has many busy ones.
pub struct Lingering {
    slot: Rc<Slot>,
    stream: TcpStream,
    /// The last read took all that there was.
    is_dry: bool,
    has_lingered: bool,
    waiting_since: Option<Instant>,
    is_brisk: bool,
    counted: Option<Instant>,
}

impl From<TcpStream> for Lingering {
    fn from(stream: TcpStream) -> Self {
        Self {
            slot: Rc::default(),
            stream,
            is_dry: false,
            has_lingered: false,
            waiting_since: None,
            is_brisk: false,
            counted: None,
        }
    }
}

impl Lingering {
    /// Goes past glommio, which asks io_uring to watch a socket after every short read.
    fn read_after_lingering(&mut self, buffer: &mut [u8]) -> Result<usize, Errno> {
        if !std::mem::take(&mut self.has_lingered) {
            return Err(Errno::AGAIN);
        }
        // SAFETY: `self.stream` keeps the descriptor open for the whole call.
        let socket = unsafe { BorrowedFd::borrow_raw(self.as_raw_fd()) };
        recv(socket, buffer, RecvFlags::DONTWAIT).map(|(bytes, _)| bytes)
    }

    /// Returns whether the socket now lingers.
    fn begin_waiting(&mut self) -> bool {
        let now = Instant::now();
        self.waiting_since = Some(now);
        if !self.is_brisk || !CROWD.with_borrow_mut(|it| it.has_room(now, &mut self.counted)) {
            return false;
        }
        let was_swept = CROWD.with_borrow_mut(|crowd| {
            crowd.waiters.push(Waiter {
                descriptor: self.as_raw_fd(),
                slot: Rc::downgrade(&self.slot),
                until: now + LINGER,
            });
            std::mem::replace(&mut crowd.is_swept, true)
        });
        if !was_swept {
            // `spawn_local` could sweep before this socket has its waker.
            let queue = glommio::executor().current_task_queue();
            let sweeper = glommio::spawn_local_into(keep_sweeping(), queue);
            sweeper.expect("the current task queue exists").detach();
        }
        true
    }
}

impl AsRawFd for Lingering {
    fn as_raw_fd(&self) -> RawFd {
        self.stream.as_raw_fd()
    }
}

impl AsyncRead for Lingering {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut [u8],
    ) -> Poll<io::Result<usize>> {
        if self.slot.take().is_some() || (std::mem::take(&mut self.is_dry) && self.begin_waiting())
        {
            self.slot.set(Some(cx.waker().clone()));
            self.has_lingered = true;
            return Poll::Pending;
        }
        let bytes = match self.read_after_lingering(buffer) {
            Err(Errno::AGAIN) => ready!(Pin::new(&mut self.stream).poll_read(cx, buffer))?,
            read => read?,
        };
        if let Some(since) = self.waiting_since.take() {
            self.is_brisk = since.elapsed() < LINGER;
        }
        self.is_dry = (1..buffer.len()).contains(&bytes);
        Poll::Ready(Ok(bytes))
    }
}

impl AsyncWrite for Lingering {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write(cx, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(cx)
    }

    fn poll_close(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_close(cx)
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use futures_lite::AsyncReadExt;
    use futures_lite::future::poll_once;

    use super::*;
    use crate::turn::PREEMPT_NEVER;

    #[test]
    fn only_many_connections_that_wait_often_make_a_crowd() {
        for (connections, waits, is_crowd) in [(12, 108, true), (11, 1100, false), (50, 50, false)]
        {
            let (mut crowd, began) = (Crowd::default(), Instant::now());
            let mut counted = vec![None; connections];
            assert!(
                !(0..waits).any(|wait| crowd.has_room(began, &mut counted[wait % connections]))
            );
            assert_eq!(crowd.has_room(began + LINGER, &mut None), is_crowd);
            assert!(!crowd.has_room(began + 2 * LINGER, &mut None));
        }
    }

    #[test]
    fn a_lingering_socket_gets_early_bytes_and_late_ones_and_the_end() {
        let builder = glommio::LocalExecutorBuilder::default().preempt_timer(PREEMPT_NEVER);
        builder.make().unwrap().run(async {
            let listener = glommio::net::TcpListener::bind("127.0.0.1:0").unwrap();
            let mut sender = std::net::TcpStream::connect(listener.local_addr().unwrap()).unwrap();
            let mut socket = Lingering::from(listener.accept().await.unwrap());
            let period_end = Some(Instant::now() + PREEMPT_NEVER);
            CROWD.with_borrow_mut(|crowd| (crowd.period_end, crowd.is_there) = (period_end, true));
            let mut buffer = [0; 8];
            for (is_late, bytes) in [(false, &b"early"[..]), (true, b"late"), (false, b"")] {
                (socket.is_dry, socket.is_brisk) = (true, true);
                assert!(poll_once(socket.read(&mut buffer)).await.is_none());
                assert_eq!(CROWD.with_borrow(|crowd| crowd.waiters.len()), 1);
                while is_late && CROWD.with_borrow(|crowd| crowd.is_swept) {
                    glommio::timer::sleep(LINGER).await;
                }
                match bytes {
                    [] => sender.shutdown(std::net::Shutdown::Write).unwrap(),
                    _ => sender.write_all(bytes).unwrap(),
                }
                let read = socket.read(&mut buffer).await.unwrap();
                assert_eq!(&buffer[..read], bytes);
            }
        });
    }
}
