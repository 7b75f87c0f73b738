//! The bare server: the least that a durable broker on one core can do, and a client for it.
//!
//! It receives straight into an aligned buffer, overwrites a file with two durable writes in flight,
//! and acknowledges. It polls and never sleeps, and it parses, checks and indexes nothing.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, ErrorKind, Read, Write};
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use io_uring::{IoUring, opcode, types};
use millrace_runtime::disk::BLOCK_BYTES;
use rustix::event::epoll::{self, CreateFlags, Event, EventData, EventFlags};
use rustix::io::Errno;
use rustix::net::{RecvFlags, recv};

use super::latency::Latencies;
use super::reactor::{EVENTS_MAX, NAP_MAX, wait};

/// The server goes round and round this much of its file.
pub(super) const FILE_BYTES: u64 = 256 << 20;
const FLUSH_BYTES_MAX: u64 = 2 << 20;
const FLUSHES_IN_FLIGHT: usize = 2;
const ACK_BYTES: usize = 64;
const ACKS_BYTES_MAX: usize = 64 << 10;
const SEND_BYTES_MAX: u64 = 2 << 20;
/// How long past its time the client waits for a first acknowledgement.
const FIRST_ACK_WAIT: Duration = Duration::from_secs(10);

/// The requests that the client sends.
#[derive(Clone, Copy)]
pub struct Shape {
    pub connections: usize,
    /// For each connection.
    pub in_flight: u64,
    pub record_bytes: u64,
    /// In each request.
    pub records: u64,
}

impl Shape {
    /// One record of 100 bytes at a time.
    pub const LONE: Self = Self {
        connections: 1,
        in_flight: 1,
        record_bytes: 100,
        records: 1,
    };

    pub(super) fn request_bytes(self) -> u64 {
        self.record_bytes * self.records
    }
}

/// What the client saw.
#[derive(Clone, Default)]
pub(super) struct Exchanges {
    pub(super) latencies: Latencies,
    pub(super) requests: u64,
    pub(super) time: Duration,
}

/// Random bytes that start on a block boundary, as direct I/O needs.
pub(super) struct Aligned(Vec<u8>);

impl Aligned {
    pub(super) fn random(bytes: usize) -> Self {
        let mut storage = vec![0; bytes + BLOCK_BYTES];
        fastrand::fill(&mut storage);
        Self(storage)
    }

    pub(super) fn bytes(&mut self) -> &mut [u8] {
        let start = self.0.as_ptr().align_offset(BLOCK_BYTES);
        let bytes = self.0.len() - BLOCK_BYTES;
        &mut self.0[start..start + bytes]
    }
}

/// The client's ends and the server's ends of connections over loopback.
pub(super) fn connect(connections: usize) -> io::Result<(Vec<TcpStream>, Vec<TcpStream>)> {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
    let pair = |_| {
        let client = TcpStream::connect(listener.local_addr()?)?;
        let (server, _) = listener.accept()?;
        client.set_nodelay(true)?;
        server.set_nodelay(true)?;
        client.set_nonblocking(true)?;
        Ok((client, server))
    };
    (0..connections).map(pair).collect()
}

/// An event's data is its socket's place in `sockets`.
fn watch(sockets: &[TcpStream], flags: EventFlags) -> io::Result<OwnedFd> {
    let epoll = epoll::create(CreateFlags::CLOEXEC)?;
    for (place, socket) in (0..).zip(sockets) {
        epoll::add(&epoll, socket, EventData::new_u64(place), flags)?;
    }
    Ok(epoll)
}

struct Flush {
    buffer: Aligned,
    filled: usize,
    /// The connections whose requests end in it, and how many of each.
    owed: Vec<(usize, usize)>,
    is_in_flight: bool,
}

pub(super) struct Server<'a> {
    file: &'a File,
    file_bytes: u64,
    position: u64,
    ring: IoUring,
    sockets: Vec<TcpStream>,
    request_bytes: usize,
    /// How much of its next request each connection has sent.
    partial_bytes: Vec<usize>,
    /// One is being filled while the others are in flight.
    flushes: [Flush; FLUSHES_IN_FLIGHT + 1],
    open: usize,
    acks: Vec<u8>,
}

impl<'a> Server<'a> {
    /// The first `written_bytes` of `file`, a whole number of blocks, must have been written.
    pub(super) fn new(
        file: &'a File,
        written_bytes: u64,
        sockets: Vec<TcpStream>,
        shape: Shape,
    ) -> io::Result<Self> {
        Ok(Self {
            file,
            file_bytes: written_bytes.min(FILE_BYTES),
            position: 0,
            ring: IoUring::new(8)?,
            partial_bytes: vec![0; sockets.len()],
            sockets,
            request_bytes: shape.request_bytes() as usize,
            flushes: std::array::from_fn(|_| Flush {
                buffer: Aligned::random(FLUSH_BYTES_MAX.min(written_bytes) as usize),
                filled: 0,
                owed: Vec::new(),
                is_in_flight: false,
            }),
            open: 0,
            acks: vec![0; ACKS_BYTES_MAX],
        })
    }

    /// Serves until the client has gone. Polling on the client's own core would only hold that up.
    pub(super) fn run(mut self, has_own_core: bool) -> io::Result<()> {
        let epoll = watch(&self.sockets, EventFlags::IN)?;
        let ring = self.sockets.len();
        let data = EventData::new_u64(ring as u64);
        epoll::add(&epoll, &self.ring, data, EventFlags::IN)?;
        let timeout = match has_own_core {
            true => Duration::ZERO,
            false => NAP_MAX,
        };
        let mut events = Vec::with_capacity(EVENTS_MAX);
        let mut turn = || {
            wait(&epoll, &mut events, timeout)?;
            let ready = events.iter().map(|&Event { data, .. }| data.u64() as usize);
            (ready.filter(|place| *place != ring)).try_for_each(|from| self.receive(from))?;
            self.acknowledge()?;
            self.write()
        };
        loop {
            match turn() {
                Ok(()) => {}
                Err(error) if has_gone(&error) => return Ok(()),
                Err(error) => return Err(error),
            }
        }
    }

    fn receive(&mut self, from: usize) -> io::Result<()> {
        let flush = &mut self.flushes[self.open];
        let room = &mut flush.buffer.bytes()[flush.filled..];
        if room.is_empty() {
            return Ok(());
        }
        let bytes = match recv(&self.sockets[from], room, RecvFlags::DONTWAIT) {
            Ok((0, _)) => return Err(ErrorKind::UnexpectedEof.into()),
            Ok((bytes, _)) => bytes,
            Err(Errno::AGAIN) => return Ok(()),
            Err(error) => return Err(error.into()),
        };
        flush.filled += bytes;
        let received = self.partial_bytes[from] + bytes;
        self.partial_bytes[from] = received % self.request_bytes;
        match (flush.owed.last_mut(), received / self.request_bytes) {
            (_, 0) => {}
            (Some((last, owed)), requests) if *last == from => *owed += requests,
            (_, requests) => flush.owed.push((from, requests)),
        }
        Ok(())
    }

    fn acknowledge(&mut self) -> io::Result<()> {
        for done in self.ring.completion() {
            let flush = &mut self.flushes[done.user_data() as usize];
            flush.is_in_flight = false;
            match usize::try_from(done.result()) {
                Ok(bytes) if bytes >= std::mem::take(&mut flush.filled) => {}
                Ok(_) => return Err(ErrorKind::WriteZero.into()),
                Err(_) => return Err(io::Error::from_raw_os_error(-done.result())),
            }
            for (to, requests) in flush.owed.drain(..) {
                let mut bytes = requests * ACK_BYTES;
                while bytes > 0 {
                    bytes -= self.sockets[to].write(&self.acks[..bytes.min(ACKS_BYTES_MAX)])?;
                }
            }
        }
        Ok(())
    }

    /// Starts to write the open flush, if it holds anything and another is free to be filled.
    fn write(&mut self) -> io::Result<()> {
        let is_free = |at: &usize| *at != self.open && !self.flushes[*at].is_in_flight;
        let next = (0..self.flushes.len()).find(is_free);
        let flush = &mut self.flushes[self.open];
        let Some(next) = next.filter(|_| flush.filled > 0) else {
            return Ok(());
        };
        let blocks = &flush.buffer.bytes()[..flush.filled.next_multiple_of(BLOCK_BYTES)];
        if self.position + blocks.len() as u64 > self.file_bytes {
            self.position = 0;
        }
        let file = types::Fd(self.file.as_raw_fd());
        let write = opcode::Write::new(file, blocks.as_ptr(), blocks.len() as u32);
        let write = write.offset(self.position).build();
        // SAFETY: the buffer is not touched while `is_in_flight`, and `drop` waits until then.
        unsafe {
            self.ring
                .submission()
                .push(&write.user_data(self.open as u64))
        }
        .expect("the ring has room for every flush");
        self.position += blocks.len() as u64;
        flush.is_in_flight = true;
        self.open = next;
        self.ring.submit().map(drop)
    }
}

impl Drop for Server<'_> {
    fn drop(&mut self) {
        let in_flight = self.flushes.iter().filter(|it| it.is_in_flight).count();
        let is_interrupted = |error: io::Error| error.kind() == ErrorKind::Interrupted;
        while (self.ring.submit_and_wait(in_flight)).is_err_and(is_interrupted) {}
    }
}

fn has_gone(error: &io::Error) -> bool {
    use ErrorKind::{BrokenPipe, ConnectionReset, UnexpectedEof};
    matches!(error.kind(), UnexpectedEof | ConnectionReset | BrokenPipe)
}

/// The client's side of one connection.
struct Link {
    socket: TcpStream,
    unsent_bytes: u64,
    /// How much of the next acknowledgement has come.
    partial_bytes: usize,
    /// When the unanswered requests were due, and how many at each time.
    due: VecDeque<(Instant, u64)>,
}

impl Link {
    fn send(&mut self, filler: &[u8]) -> io::Result<()> {
        while self.unsent_bytes > 0 {
            let bytes = self.unsent_bytes.min(filler.len() as u64) as usize;
            match self.socket.write(&filler[..bytes]) {
                Ok(sent) => self.unsent_bytes -= sent as u64,
                Err(error) if error.kind() == ErrorKind::WouldBlock => break,
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }

    /// How many more requests have been acknowledged.
    fn receive(&mut self, room: &mut [u8]) -> io::Result<u64> {
        loop {
            let bytes = match self.socket.read(room) {
                Ok(0) => return Err(ErrorKind::UnexpectedEof.into()),
                Err(error) if error.kind() == ErrorKind::WouldBlock => 0,
                read => read?,
            };
            self.partial_bytes += bytes;
            if bytes < room.len() {
                let acks = self.partial_bytes / ACK_BYTES;
                self.partial_bytes %= ACK_BYTES;
                return Ok(acks as u64);
            }
        }
    }

    fn ask(&mut self, requests: u64, shape: Shape, now: Instant) {
        self.unsent_bytes += requests * shape.request_bytes();
        self.due.push_back((now, requests));
    }

    fn settle(&mut self, acks: u64, now: Instant, latencies: &mut Latencies) {
        for _ in 0..acks {
            let (due, requests) = self.due.front_mut().expect("only requests get answers");
            latencies.record((now - *due).as_nanos() as u64);
            *requests -= 1;
            self.due.pop_front_if(|(_, requests)| *requests == 0);
        }
    }
}

/// Keeps `shape`'s requests in flight for `time`, and then hangs up.
pub(super) fn load(
    sockets: Vec<TcpStream>,
    shape: Shape,
    time: Duration,
    interrupted: &AtomicBool,
) -> io::Result<Exchanges> {
    let epoll = watch(&sockets, EventFlags::IN | EventFlags::OUT | EventFlags::ET)?;
    // As many bytes as the load generator has in one request, so that they are as warm in the cache.
    let filler_bytes = shape.request_bytes().clamp(32 << 10, SEND_BYTES_MAX);
    let mut filler = Aligned::random(filler_bytes as usize);
    let (mut room, mut events) = (vec![0; ACKS_BYTES_MAX], Vec::with_capacity(EVENTS_MAX));
    let (mut seen, start) = (Exchanges::default(), Instant::now());
    // Each socket's first event says that it can be written to, and so sends these.
    let link = |socket| Link {
        socket,
        unsent_bytes: shape.in_flight * shape.request_bytes(),
        partial_bytes: 0,
        due: [(start, shape.in_flight)].into(),
    };
    let mut links = Vec::from_iter(sockets.into_iter().map(link));
    loop {
        wait(&epoll, &mut events, NAP_MAX)?;
        for &Event { data, .. } in &events {
            let link = &mut links[data.u64() as usize];
            let acks = link.receive(&mut room)?;
            if acks > 0 {
                let now = Instant::now();
                link.settle(acks, now, &mut seen.latencies);
                link.ask(acks, shape, now);
                seen.requests += acks;
            }
            link.send(filler.bytes())?;
        }
        seen.time = start.elapsed();
        let is_over =
            seen.time >= time && (seen.requests > 0 || seen.time >= time + FIRST_ACK_WAIT);
        if is_over || interrupted.load(Relaxed) {
            return Ok(seen);
        }
    }
}
