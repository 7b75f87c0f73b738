//! Sockets that a busy executor polls directly, in place of io_uring.
//!
//! Waiting for a socket through io_uring costs a request each time, and whoever makes it readable
//! must interrupt this core, even while it is running. For many busy connections that is about half
//! of their cost. So while 12 or more connections are sending requests back to back, a socket with
//! nothing to read *lingers*: one `poll` call checks all such sockets every [`POLL_INTERVAL`].
//! After [`LINGER`] a socket goes back to io_uring.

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

/// A connection is busy if its last wait was shorter than this. Busy connections are counted over
/// periods of the same length.
const LINGER: Duration = Duration::from_millis(10);
const POLL_INTERVAL: Duration = Duration::from_micros(30);
/// With fewer busy connections or waits in a period, polling would cost more than it saves.
const BUSY_CONNECTIONS_MIN: u32 = 12;
const BUSY_WAITS_MIN: u32 = 100;
const LINGERING_MAX: usize = 256;

thread_local! {
    static POLLER: RefCell<Poller> = RefCell::default();
}

/// Set while its socket lingers. It lives no longer than that socket is open.
type WakerCell = Cell<Option<Waker>>;

struct Waiter {
    descriptor: RawFd,
    waker: Weak<WakerCell>,
    until: Instant,
}

#[derive(Default)]
struct Poller {
    /// The end of the period being counted, which also identifies it.
    period_end: Option<Instant>,
    connections: u32,
    waits: u32,
    /// Whether the last period had enough busy connections and waits.
    is_enabled: bool,
    waiters: Vec<Waiter>,
    is_running: bool,
}

impl Poller {
    /// Counts one wait of a busy connection, which was last counted in the period `counted`.
    /// Returns whether its socket may linger.
    fn admits(&mut self, now: Instant, counted: &mut Option<Instant>) -> bool {
        if self.period_end.is_none_or(|end| now >= end) {
            self.is_enabled = self.period_end.is_some_and(|end| now < end + LINGER)
                && self.connections >= BUSY_CONNECTIONS_MIN
                && self.waits >= BUSY_WAITS_MIN;
            (self.period_end, self.connections, self.waits) = (Some(now + LINGER), 0, 0);
        }
        self.connections +=
            u32::from(std::mem::replace(counted, self.period_end) != self.period_end);
        self.waits += 1;
        self.is_enabled && self.waiters.len() < LINGERING_MAX
    }

    /// Wakes those that can read, or whose time is up. Returns whether any are left.
    fn poll_all(&mut self) -> bool {
        self.waiters.retain(|it| it.waker.strong_count() > 0);
        let watch = |waiter: &Waiter| {
            // SAFETY: its waker cell is alive, so its socket is open, and nothing else runs
            // meanwhile.
            PollFd::from_borrowed_fd(
                unsafe { BorrowedFd::borrow_raw(waiter.descriptor) },
                PollFlags::IN,
            )
        };
        let mut sockets = Vec::from_iter(self.waiters.iter().map(watch));
        // If the call fails, each socket waits until its deadline.
        _ = poll(&mut sockets, Some(&Timespec::default()));
        let (now, mut sockets) = (Instant::now(), sockets.iter());
        self.waiters.retain(|waiter| {
            let is_quiet = sockets.next().is_some_and(|it| it.revents().is_empty());
            let stays = is_quiet && now < waiter.until;
            let waker = waiter.waker.upgrade().filter(|_| !stays);
            waker
                .and_then(|waker| waker.take())
                .into_iter()
                .for_each(Waker::wake);
            stays
        });
        self.is_running = !self.waiters.is_empty();
        self.is_running
    }
}

async fn keep_polling() {
    loop {
        glommio::timer::sleep(POLL_INTERVAL).await;
        if !POLLER.with_borrow_mut(Poller::poll_all) {
            return;
        }
    }
}

/// A glommio stream that is cheaper to wait for while its executor has many busy ones.
pub struct PolledStream {
    waker: Rc<WakerCell>,
    stream: TcpStream,
    /// The last read took all that there was.
    is_drained: bool,
    has_lingered: bool,
    waiting_since: Option<Instant>,
    is_busy: bool,
    counted: Option<Instant>,
}

impl From<TcpStream> for PolledStream {
    fn from(stream: TcpStream) -> Self {
        Self {
            waker: Rc::default(),
            stream,
            is_drained: false,
            has_lingered: false,
            waiting_since: None,
            is_busy: false,
            counted: None,
        }
    }
}

impl PolledStream {
    /// Bypasses glommio, which asks io_uring to watch a socket after every short read.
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
        if !self.is_busy || !POLLER.with_borrow_mut(|it| it.admits(now, &mut self.counted)) {
            return false;
        }
        let was_running = POLLER.with_borrow_mut(|poller| {
            poller.waiters.push(Waiter {
                descriptor: self.as_raw_fd(),
                waker: Rc::downgrade(&self.waker),
                until: now + LINGER,
            });
            std::mem::replace(&mut poller.is_running, true)
        });
        if !was_running {
            // `spawn_local` could poll before this socket has its waker.
            let queue = glommio::executor().current_task_queue();
            let task = glommio::spawn_local_into(keep_polling(), queue);
            task.expect("the current task queue exists").detach();
        }
        true
    }
}

impl AsRawFd for PolledStream {
    fn as_raw_fd(&self) -> RawFd {
        self.stream.as_raw_fd()
    }
}

impl AsyncRead for PolledStream {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut [u8],
    ) -> Poll<io::Result<usize>> {
        if self.waker.take().is_some()
            || (std::mem::take(&mut self.is_drained) && self.begin_waiting())
        {
            self.waker.set(Some(cx.waker().clone()));
            self.has_lingered = true;
            return Poll::Pending;
        }
        let bytes = match self.read_after_lingering(buffer) {
            Err(Errno::AGAIN) => ready!(Pin::new(&mut self.stream).poll_read(cx, buffer))?,
            read => read?,
        };
        if let Some(since) = self.waiting_since.take() {
            self.is_busy = since.elapsed() < LINGER;
        }
        self.is_drained = (1..buffer.len()).contains(&bytes);
        Poll::Ready(Ok(bytes))
    }
}

impl AsyncWrite for PolledStream {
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
    use crate::scheduler::PREEMPT_NEVER;

    #[test]
    fn polling_starts_only_when_many_connections_wait_often() {
        for (connections, waits, is_enabled) in
            [(12, 108, true), (11, 1100, false), (50, 50, false)]
        {
            let (mut poller, began) = (Poller::default(), Instant::now());
            let mut counted = vec![None; connections];
            assert!(!(0..waits).any(|wait| poller.admits(began, &mut counted[wait % connections])));
            assert_eq!(poller.admits(began + LINGER, &mut None), is_enabled);
            assert!(!poller.admits(began + 2 * LINGER, &mut None));
        }
    }

    #[test]
    fn a_lingering_socket_gets_early_bytes_and_late_ones_and_the_end() {
        let builder = glommio::LocalExecutorBuilder::default().preempt_timer(PREEMPT_NEVER);
        builder.make().unwrap().run(async {
            let listener = glommio::net::TcpListener::bind("127.0.0.1:0").unwrap();
            let mut sender = std::net::TcpStream::connect(listener.local_addr().unwrap()).unwrap();
            let mut socket = PolledStream::from(listener.accept().await.unwrap());
            let period_end = Some(Instant::now() + PREEMPT_NEVER);
            POLLER.with_borrow_mut(|poller| {
                (poller.period_end, poller.is_enabled) = (period_end, true)
            });
            let mut buffer = [0; 8];
            for (is_late, bytes) in [(false, &b"early"[..]), (true, b"late"), (false, b"")] {
                (socket.is_drained, socket.is_busy) = (true, true);
                assert!(poll_once(socket.read(&mut buffer)).await.is_none());
                assert_eq!(POLLER.with_borrow(|poller| poller.waiters.len()), 1);
                while is_late && POLLER.with_borrow(|poller| poller.is_running) {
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
