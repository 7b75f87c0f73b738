//! What the host can do with no broker in the way, measured with plain blocking system calls on
//! the cores that the broker and the load use.

use std::fs::{File, OpenOptions};
use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::Path;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::thread::{self, ScopedJoinHandle};
use std::time::{Duration, Instant};

use millrace_runtime::disk::BLOCK_BYTES;
use rustix::fs::{FallocateFlags, fallocate};
use serde::Serialize;

use super::latency::{Latencies, Percentiles};
use super::machine;

const CHUNK_BYTES: u64 = 1 << 20;
const FILE_BYTES_MAX: u64 = 1 << 30;
const MESSAGE_BYTES: usize = 128;
/// A disk reads faster with several requests in flight, and a broker is free to use that.
const READERS: [usize; 2] = [1, 4];

#[derive(Clone, Copy, Default)]
struct Transfer {
    bytes: u64,
    time: Duration,
}

impl Transfer {
    fn plus(self, other: Self) -> Self {
        Self {
            bytes: self.bytes + other.bytes,
            time: self.time + other.time,
        }
    }

    fn megabytes_per_second(self) -> f64 {
        (self.bytes as f64 / 1e5 / self.time.as_secs_f64()).round() / 10.0
    }
}

/// Where the floor is measured, and what it may use.
#[derive(Clone, Copy)]
pub struct Bounds {
    pub broker_core: usize,
    pub load_core: usize,
    /// For each measurement.
    pub time: Duration,
    pub min_free_bytes: u64,
}

/// The raw results of measuring the floor.
#[derive(Clone)]
pub struct Samples {
    round_trips: Latencies,
    preallocated: Transfer,
    overwritten: Transfer,
    read: Transfer,
}

#[derive(Debug, Serialize)]
pub struct Figures {
    /// A loopback round trip with a durable 4 KiB overwrite in the middle.
    pub latency_us: Option<Percentiles>,
    pub preallocated_megabytes_per_second: f64,
    pub overwritten_megabytes_per_second: f64,
    pub read_megabytes_per_second: f64,
}

#[derive(Debug, Serialize)]
pub struct Floor {
    /// Percentiles of all the round trips together, and all the bytes over all the time.
    #[serde(flatten)]
    pub pooled: Figures,
    pub before: Figures,
    pub after: Figures,
}

impl Floor {
    pub fn new(before: &Samples, after: &Samples) -> Self {
        let mut pooled = Samples {
            round_trips: before.round_trips.clone(),
            preallocated: before.preallocated.plus(after.preallocated),
            overwritten: before.overwritten.plus(after.overwritten),
            read: before.read.plus(after.read),
        };
        pooled.round_trips.add(&after.round_trips);
        Self {
            pooled: pooled.figures(),
            before: before.figures(),
            after: after.figures(),
        }
    }
}

impl Samples {
    /// Leaves its file at `path`, since freeing the blocks now could disturb the workload.
    pub fn measure(bounds: Bounds, path: &Path, interrupted: &AtomicBool) -> io::Result<Self> {
        let file = create_durable(path)?;
        let room = machine::free_bytes(path)?.saturating_sub(bounds.min_free_bytes) / 4;
        let file_bytes = room.clamp(CHUNK_BYTES, FILE_BYTES_MAX) / CHUNK_BYTES * CHUNK_BYTES;
        fallocate(&file, FallocateFlags::empty(), 0, file_bytes)?;
        file.sync_all()?;

        let probe = Probe {
            bounds,
            file,
            interrupted,
        };
        let write = |chunk: &mut [u8], position| probe.file.write_all_at(chunk, position);
        let read = |chunk: &mut [u8], position| probe.file.read_exact_at(chunk, position);
        let preallocated = probe.transfer(1, file_bytes, write)?;
        let written_bytes = preallocated.bytes;
        let overwritten = probe.transfer(1, written_bytes, write)?;
        let [one, several] = READERS.map(|readers| probe.transfer(readers, written_bytes, read));
        let read = std::cmp::max_by(one?, several?, |a, b| {
            a.megabytes_per_second()
                .total_cmp(&b.megabytes_per_second())
        });
        Ok(Self {
            round_trips: probe.round_trips(written_bytes)?,
            preallocated,
            overwritten,
            read,
        })
    }

    pub fn figures(&self) -> Figures {
        Figures {
            latency_us: self.round_trips.percentiles(),
            preallocated_megabytes_per_second: self.preallocated.megabytes_per_second(),
            overwritten_megabytes_per_second: self.overwritten.megabytes_per_second(),
            read_megabytes_per_second: self.read.megabytes_per_second(),
        }
    }
}

struct Probe<'a> {
    bounds: Bounds,
    file: File,
    interrupted: &'a AtomicBool,
}

impl Probe<'_> {
    fn is_over(&self, start: Instant) -> bool {
        start.elapsed() >= self.bounds.time || self.interrupted.load(Ordering::Relaxed)
    }

    /// Moves through the file's first `bytes` in chunks, until they or the time run out.
    fn transfer(
        &self,
        threads: usize,
        bytes: u64,
        step: impl Fn(&mut [u8], u64) -> io::Result<()> + Sync,
    ) -> io::Result<Transfer> {
        let next = AtomicU64::new(0);
        let work = |mut storage: Vec<u8>| {
            machine::pin(&[self.bounds.broker_core])?;
            let (chunk, start) = (aligned(&mut storage), Instant::now());
            loop {
                let position = next.fetch_add(CHUNK_BYTES, Ordering::Relaxed);
                if position < bytes {
                    step(chunk, position)?;
                }
                if position >= bytes || self.is_over(start) {
                    return Ok((start, Instant::now()));
                }
            }
        };
        let buffers: Vec<_> = (0..threads)
            .map(|_| random_storage(CHUNK_BYTES as usize))
            .collect();
        let spans = thread::scope(|scope| {
            let threads: Vec<_> = buffers
                .into_iter()
                .map(|buffer| scope.spawn(|| work(buffer)))
                .collect();
            threads
                .into_iter()
                .map(join)
                .collect::<io::Result<Vec<_>>>()
        })?;
        let (start, end) = spans
            .iter()
            .fold(spans[0], |all, one| (all.0.min(one.0), all.1.max(one.1)));
        Ok(Transfer {
            bytes: next.into_inner().min(bytes),
            time: end - start,
        })
    }

    fn round_trips(&self, written_bytes: u64) -> io::Result<Latencies> {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
        let client = TcpStream::connect(listener.local_addr()?)?;
        let (server, _) = listener.accept()?;
        thread::scope(|scope| {
            let server = scope.spawn(|| self.serve(server, written_bytes));
            let client = scope.spawn(|| self.ask(client));
            join(server).and(join(client))
        })
    }

    fn serve(&self, mut stream: TcpStream, written_bytes: u64) -> io::Result<()> {
        machine::pin(&[self.bounds.broker_core])?;
        stream.set_nodelay(true)?;
        let mut storage = random_storage(BLOCK_BYTES);
        let block = aligned(&mut storage);
        for position in (0..written_bytes).step_by(BLOCK_BYTES).cycle() {
            if stream.read_exact(&mut block[..MESSAGE_BYTES]).is_err() {
                break;
            }
            self.file.write_all_at(block, position)?;
            stream.write_all(&block[..MESSAGE_BYTES])?;
        }
        Ok(())
    }

    fn ask(&self, mut stream: TcpStream) -> io::Result<Latencies> {
        machine::pin(&[self.bounds.load_core])?;
        stream.set_nodelay(true)?;
        let (mut latencies, mut message) = (Latencies::default(), [1; MESSAGE_BYTES]);
        let start = Instant::now();
        loop {
            let sent = Instant::now();
            stream.write_all(&message)?;
            stream.read_exact(&mut message)?;
            latencies.record(sent.elapsed().as_nanos() as u64);
            if self.is_over(start) {
                return Ok(latencies);
            }
        }
    }
}

fn join<T>(thread: ScopedJoinHandle<'_, T>) -> T {
    thread
        .join()
        .unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}

/// Direct I/O where the file system has it.
fn create_durable(path: &Path) -> io::Result<File> {
    let open = |flags| {
        OpenOptions::new()
            .read(true)
            .write(true)
            .create(true)
            .truncate(true)
            .custom_flags(flags)
            .open(path)
    };
    match open(libc::O_DSYNC | libc::O_DIRECT) {
        Err(error) if error.kind() == io::ErrorKind::InvalidInput => open(libc::O_DSYNC),
        opened => opened,
    }
}

/// Room for `bytes` bytes that start on a block boundary.
fn random_storage(bytes: usize) -> Vec<u8> {
    let mut storage = vec![0; bytes + BLOCK_BYTES];
    fastrand::fill(&mut storage);
    storage
}

fn aligned(storage: &mut [u8]) -> &mut [u8] {
    let start = storage.as_ptr().align_offset(BLOCK_BYTES);
    let bytes = storage.len() - BLOCK_BYTES;
    &mut storage[start..start + bytes]
}
