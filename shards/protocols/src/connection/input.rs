//! A connection's unread bytes. It has one small buffer while there are any, and borrows a large one
//! for each large frame, after that frame's bytes are admitted.

use std::cell::{Cell, RefCell};
use std::future::poll_fn;
use std::io;
use std::task::{Context, Poll};

use super::socket::Socket;

/// Frames up to this size need no buffer beyond the connection's own.
pub const SMALL_BYTES: usize = 8 * 1024;
/// Stands for a request's bookkeeping, which small frames would otherwise get for nothing.
pub(super) const REQUEST_OVERHEAD_BYTES: usize = 512;
/// Every connection is counted with this much for one request, which is enough for a long poll.
pub(super) const FIRST_REQUEST_BYTES: usize = 3 * 1024;
/// One read takes no more, and a large buffer is zeroed this much at a time.
const READ_BYTES_MAX: usize = 512 << 10;
const SPARES_MAX: usize = 4;
const SPARE_BYTES_MAX: usize = 2 << 20;

thread_local! {
    /// The small buffer that a connection last gave up, for the next one that reads.
    static UNUSED: Cell<Vec<u8>> = const { Cell::new(Vec::new()) };
}

/// Large buffers between uses. Reusing them saves zeroing, and keeps them in the CPU's cache.
#[derive(Default)]
pub(super) struct SpareBuffers(RefCell<Vec<Vec<u8>>>);

impl SpareBuffers {
    fn take(&self, bytes: usize) -> Vec<u8> {
        let mut spares = self.0.borrow_mut();
        // A far larger buffer would hold more than its frame reserved.
        let fits = |spare: &Vec<u8>| (bytes..=2 * bytes).contains(&spare.capacity());
        match spares.iter().rposition(fits) {
            Some(at) => spares.remove(at),
            None => {
                let mut buffer = Vec::with_capacity(bytes.next_multiple_of(SMALL_BYTES));
                buffer.resize(SMALL_BYTES, 0);
                buffer
            }
        }
    }

    fn give(&self, buffer: Vec<u8>) {
        let mut spares = self.0.borrow_mut();
        if buffer.capacity() <= SPARE_BYTES_MAX {
            if spares.len() == SPARES_MAX {
                spares.remove(0);
            }
            spares.push(buffer);
        }
    }
}

pub(super) struct Input {
    buffer: Vec<u8>,
    /// The connection's own buffer, while `buffer` is a large one.
    own: Option<Vec<u8>>,
    start: usize,
    end: usize,
    /// Reads stop here, so that what follows a large frame fits the small buffer.
    limit: usize,
    ended: bool,
}

impl Default for Input {
    fn default() -> Self {
        Self {
            buffer: Vec::new(),
            own: None,
            start: 0,
            end: 0,
            limit: SMALL_BYTES,
            ended: false,
        }
    }
}

impl Input {
    pub fn unread(&self) -> &[u8] {
        &self.buffer[self.start..self.end]
    }

    /// The size of the connection's own buffer, which it gives up while it has nothing unread.
    pub fn buffer_bytes(&self) -> usize {
        if self.unread().is_empty() {
            0
        } else {
            SMALL_BYTES
        }
    }

    pub fn is_full(&self) -> bool {
        self.unread().len() == self.limit
    }

    /// Whether the client will send no more.
    pub fn has_ended(&self) -> bool {
        self.ended
    }

    /// Makes room for a frame of `bytes`, and for the start of the next.
    pub fn widen(&mut self, bytes: usize, spares: &SpareBuffers) {
        if bytes > SMALL_BYTES {
            let limit = bytes + SMALL_BYTES;
            self.own = Some(self.replace(spares.take(limit), limit));
        }
    }

    pub fn consume(&mut self, bytes: usize, spares: &SpareBuffers) {
        self.start += bytes;
        if let Some(own) = self.own.take() {
            spares.give(self.replace(own, SMALL_BYTES));
        }
    }

    /// Reads once into a buffer that is not full. A failed read counts as the end.
    pub async fn fill(&mut self, socket: &Socket) -> io::Result<()> {
        if self.start > 0 {
            self.buffer.copy_within(self.start..self.end, 0);
            (self.start, self.end) = (0, self.end - self.start);
        }
        let read = match self.ended {
            true => Ok(0),
            false => poll_fn(|cx| self.poll_read(cx, socket)).await,
        };
        self.ended = !matches!(read, Ok(1..));
        match read? {
            0 => Err(io::ErrorKind::UnexpectedEof.into()),
            bytes => {
                self.end += bytes;
                Ok(())
            }
        }
    }

    /// An idle connection holds no buffer.
    fn poll_read(&mut self, cx: &mut Context<'_>, socket: &Socket) -> Poll<io::Result<usize>> {
        if self.buffer.is_empty() {
            self.buffer = UNUSED.take();
            self.buffer.resize(SMALL_BYTES, 0);
        }
        // A large buffer is first touched as its bytes come, so that declaring a frame costs nothing.
        if self.end == self.buffer.len() {
            self.buffer
                .resize(self.limit.min(self.end + self.end.min(READ_BYTES_MAX)), 0);
        }
        let room = self.end
            ..self
                .limit
                .min(self.buffer.len())
                .min(self.end + READ_BYTES_MAX);
        let read = socket.poll_read(cx, &mut self.buffer[room]);
        if read.is_pending() && self.end == 0 && self.own.is_none() {
            UNUSED.set(std::mem::take(&mut self.buffer));
        }
        read
    }

    fn replace(&mut self, mut buffer: Vec<u8>, limit: usize) -> Vec<u8> {
        let bytes = self.unread().len();
        buffer[..bytes].copy_from_slice(self.unread());
        (self.start, self.end, self.limit) = (0, bytes, limit);
        std::mem::replace(&mut self.buffer, buffer)
    }
}
