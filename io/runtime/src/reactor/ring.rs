//! The shard's own io_uring, for reads and writes of files.
//!
//! The ring owns a transfer's buffer and file until the kernel has finished with them, even if its
//! future is dropped.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::future::poll_fn;
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::rc::Rc;
use std::sync::atomic::{Ordering, fence};
use std::task::{Poll, Waker};
use std::time::{Duration, Instant};

use glommio::io::{BufferedFile, DmaBuffer};
use io_uring::types::Fd;
use io_uring::{IoUring, opcode, squeue};
use slab::Slab;

use super::notifier::Notifier;

/// Requests in the kernel at once. Its queue of completions is twice as long, so it cannot overflow.
const DEPTH: usize = 128;
/// Of those, the ones that reads leave free. Writes leave one, for the poll of the sockets.
const DEPTH_KEPT: usize = 16;
/// Names the completion of the poll that [`Ring::begin_sleep`] makes.
const SOCKETS_KEY: u64 = u64::MAX;
/// How long an executor that ends waits for its transfers.
const CLOSE_WAIT: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Transfer {
    Read,
    Write,
    /// A write that is durable when it completes.
    Flush,
}

struct Operation {
    transfer: Transfer,
    buffer: DmaBuffer,
    _file: Rc<BufferedFile>,
    result: Option<i32>,
    /// `None` once nobody waits for it.
    waker: Option<Waker>,
}

struct State {
    ring: IoUring,
    operations: Slab<Operation>,
    /// Not yet given to the kernel. Callers reserve their buffers, which bounds these.
    reads: VecDeque<squeue::Entry>,
    writes: VecDeque<squeue::Entry>,
    sockets_poll: VecDeque<squeue::Entry>,
    in_kernel: usize,
    flushes: usize,
    flushes_done: u64,
    watches_sockets: bool,
}

pub(crate) struct Ring(RefCell<State>);

/// Gives an operation up if its future is dropped.
struct Pending<'a>(&'a Ring, usize);

impl Drop for Pending<'_> {
    fn drop(&mut self) {
        let mut state = self.0.0.borrow_mut();
        let operation = &mut state.operations[self.1];
        let (waker, is_done) = (operation.waker.take(), operation.result.is_some());
        if is_done {
            state.operations.remove(self.1);
        }
        drop(state);
        drop(waker);
    }
}

impl Ring {
    pub(super) fn new(notifier: &Notifier) -> io::Result<Self> {
        // From Linux 5.19, a completion can wait for the next system call, and interrupt no core.
        let mut ring = match IoUring::builder().setup_coop_taskrun().build(DEPTH as u32) {
            Err(error) if error.raw_os_error() == Some(libc::EINVAL) => IoUring::new(DEPTH as u32)?,
            ring => ring?,
        };
        ring.submitter().register_eventfd(notifier.as_raw_fd())?;
        ring.completion().disable_eventfd();
        Ok(Self(RefCell::new(State {
            ring,
            operations: Slab::new(),
            reads: VecDeque::new(),
            writes: VecDeque::new(),
            sockets_poll: VecDeque::new(),
            in_kernel: 0,
            flushes: 0,
            flushes_done: 0,
            watches_sockets: false,
        })))
    }

    /// A write is submitted at once, and a read with the others of its turn.
    pub(super) async fn transfer(
        &self,
        transfer: Transfer,
        file: Rc<BufferedFile>,
        position: u64,
        mut buffer: DmaBuffer,
    ) -> (io::Result<usize>, DmaBuffer) {
        let waker = poll_fn(|cx| Poll::Ready(cx.waker().clone())).await;
        let pending = {
            let (state, descriptor) = (&mut *self.0.borrow_mut(), Fd(file.as_raw_fd()));
            let bytes = u32::try_from(buffer.len()).expect("a transfer is under 4 GiB");
            let (start, key) = (buffer.as_mut_ptr(), state.operations.vacant_key() as u64);
            if transfer == Transfer::Read {
                let read = opcode::Read::new(descriptor, start, bytes).offset(position);
                state.reads.push_back(read.build().user_data(key));
            } else {
                let write = opcode::Write::new(descriptor, start, bytes).offset(position);
                state.writes.push_back(write.build().user_data(key));
            }
            state.flushes += usize::from(transfer == Transfer::Flush);
            let operation = Operation {
                transfer,
                buffer,
                _file: file,
                result: None,
                waker: Some(waker),
            };
            Pending(self, state.operations.insert(operation))
        };
        if transfer != Transfer::Read {
            self.submit();
        }

        let result = poll_fn(|cx| {
            let mut state = self.0.borrow_mut();
            let operation = &mut state.operations[pending.1];
            if let Some(result) = operation.result {
                return Poll::Ready(result);
            }
            let is_known = |waker: &Waker| waker.will_wake(cx.waker());
            if !operation.waker.as_ref().is_some_and(is_known) {
                let replaced = operation.waker.replace(cx.waker().clone());
                drop(state);
                drop(replaced);
            }
            Poll::Pending
        })
        .await;
        let operation = self.0.borrow_mut().operations.remove(pending.1);
        std::mem::forget(pending);
        let moved = usize::try_from(result).map_err(|_| io::Error::from_raw_os_error(-result));
        (moved, operation.buffer)
    }

    pub fn is_flushing(&self) -> bool {
        self.0.borrow().flushes > 0
    }

    pub fn flushes_done(&self) -> u64 {
        self.0.borrow().flushes_done
    }

    /// False if the kernel lacked memory for some. They are tried again at the next call.
    pub(super) fn submit(&self) -> bool {
        let state = &mut *self.0.borrow_mut();
        let mut queue = state.ring.submission();
        for (waiting, depth) in [
            (&mut state.sockets_poll, DEPTH),
            (&mut state.writes, DEPTH - 1),
            (&mut state.reads, DEPTH - DEPTH_KEPT),
        ] {
            while state.in_kernel < depth
                && let Some(entry) = waiting.pop_front()
            {
                // SAFETY: its operation keeps the buffer and the file until the completion is reaped.
                unsafe { queue.push(&entry) }.expect("the queue has room for its depth");
                state.in_kernel += 1;
            }
        }
        let queued = queue.len();
        drop(queue);
        queued == 0 || state.ring.submit().is_ok_and(|taken| taken == queued)
    }

    /// Wakes the tasks whose transfers have completed. It makes no system call.
    pub fn reap(&self) {
        loop {
            let mut state = self.0.borrow_mut();
            let Some(completion) = state.ring.completion().next() else {
                return;
            };
            state.in_kernel -= 1;
            if completion.user_data() == SOCKETS_KEY {
                state.watches_sockets = false;
                continue;
            }
            let key = completion.user_data() as usize;
            let operation = &mut state.operations[key];
            operation.result = Some(completion.result());
            let waker = operation.waker.take();
            if operation.transfer == Transfer::Flush {
                state.flushes -= 1;
                state.flushes_done += 1;
            }
            match waker {
                Some(waker) => {
                    drop(state);
                    waker.wake();
                }
                None => drop(state.operations.remove(key)),
            }
        }
    }

    /// Has the notifier signalled for any completion, and when `sockets` is readable. False if there
    /// is something to do first.
    pub fn begin_sleep(&self, sockets: BorrowedFd<'_>) -> bool {
        let mut state = self.0.borrow_mut();
        if !std::mem::replace(&mut state.watches_sockets, true) {
            let poll = opcode::PollAdd::new(Fd(sockets.as_raw_fd()), libc::POLLIN as u32);
            state
                .sockets_poll
                .push_back(poll.build().user_data(SOCKETS_KEY));
        }
        drop(state);
        let is_submitted = self.submit();
        let mut state = self.0.borrow_mut();
        state.ring.completion().enable_eventfd();
        fence(Ordering::SeqCst);
        is_submitted && state.ring.completion().is_empty()
    }

    pub fn end_sleep(&self) {
        self.0.borrow_mut().ring.completion().disable_eventfd();
    }
}

impl Drop for Ring {
    /// No future is left, so every operation was given up. The executor has no more work to hold up.
    fn drop(&mut self) {
        let deadline = Instant::now() + CLOSE_WAIT;
        while !self.0.get_mut().operations.is_empty() && Instant::now() < deadline {
            self.submit();
            std::thread::sleep(Duration::from_millis(1));
            self.reap();
        }
        // The kernel may still use these buffers.
        self.0
            .get_mut()
            .operations
            .drain()
            .for_each(std::mem::forget);
    }
}
