//! What the host can do with no broker in the way, on the cores that the broker and the load use:
//! the bare server in the shape of the workload, and the disk alone.

use std::fs::{File, OpenOptions};
use std::io;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::Path;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::mpsc;
use std::thread::{self, ScopedJoinHandle};
use std::time::{Duration, Instant};

use rustix::fs::{FallocateFlags, fallocate};
use serde::Serialize;

use super::machine;

pub use super::bare::Shape;
use super::bare::{self, Aligned, Exchanges};
use super::latency::Percentiles;

const CHUNK_BYTES: u64 = 1 << 20;
const FILE_BYTES_MAX: u64 = 1 << 30;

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
    pub shape: Shape,
    /// For each measurement.
    pub time: Duration,
    pub min_free_bytes: u64,
}

/// The raw results of measuring the floor.
#[derive(Clone)]
pub struct Samples {
    shape: Shape,
    exchanges: Exchanges,
    preallocated: Transfer,
    overwritten: Transfer,
    read: Transfer,
}

/// What the bare server did.
#[derive(Debug, Serialize)]
pub struct Bare {
    pub latency_us: Option<Percentiles>,
    pub records_per_second: f64,
    pub megabytes_per_second: f64,
}

impl Bare {
    fn new(exchanges: &Exchanges, shape: Shape) -> Self {
        let requests_per_second = exchanges.requests as f64 / exchanges.time.as_secs_f64();
        let bytes_per_second = requests_per_second * shape.request_bytes() as f64;
        Self {
            latency_us: exchanges.latencies.percentiles(),
            records_per_second: (requests_per_second * shape.records as f64 * 1e3).round() / 1e3,
            megabytes_per_second: (bytes_per_second / 1e3).round() / 1e3,
        }
    }

    /// Leaves out the rest of the floor. Its file is under `dir`.
    pub(super) fn measure(
        bounds: Bounds,
        dir: &Path,
        interrupted: &AtomicBool,
    ) -> io::Result<Self> {
        let name = tempfile::NamedTempFile::new_in(dir)?;
        let (probe, bytes) = Probe::new(bounds, name.path(), bare::FILE_BYTES, interrupted)?;
        name.close()?;
        let written = probe.transfer(1, bytes, |chunk, at| probe.file.write_all_at(chunk, at))?;
        Ok(Self::new(&probe.exchange(written.bytes)?, bounds.shape))
    }
}

#[derive(Debug, Serialize)]
pub struct Figures {
    #[serde(flatten)]
    pub bare: Bare,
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
            shape: before.shape,
            exchanges: Exchanges {
                latencies: before.exchanges.latencies.clone(),
                requests: before.exchanges.requests + after.exchanges.requests,
                time: before.exchanges.time + after.exchanges.time,
            },
            preallocated: before.preallocated.plus(after.preallocated),
            overwritten: before.overwritten.plus(after.overwritten),
            read: before.read.plus(after.read),
        };
        pooled.exchanges.latencies.add(&after.exchanges.latencies);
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
        let (probe, file_bytes) = Probe::new(bounds, path, FILE_BYTES_MAX, interrupted)?;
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
            shape: bounds.shape,
            exchanges: probe.exchange(written_bytes)?,
            preallocated,
            overwritten,
            read,
        })
    }

    pub fn figures(&self) -> Figures {
        Figures {
            bare: Bare::new(&self.exchanges, self.shape),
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

impl<'a> Probe<'a> {
    /// Also says how many bytes it allocated at `path`: `bytes_max`, if the disk has room to spare.
    fn new(
        bounds: Bounds,
        path: &Path,
        bytes_max: u64,
        interrupted: &'a AtomicBool,
    ) -> io::Result<(Self, u64)> {
        let file = create_durable(path)?;
        let room = machine::free_bytes(path)?.saturating_sub(bounds.min_free_bytes) / 4;
        let file_bytes = room.clamp(CHUNK_BYTES, bytes_max) / CHUNK_BYTES * CHUNK_BYTES;
        fallocate(&file, FallocateFlags::empty(), 0, file_bytes)?;
        file.sync_all()?;
        let probe = Self {
            bounds,
            file,
            interrupted,
        };
        Ok((probe, file_bytes))
    }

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
        let work = |mut storage: Aligned| {
            machine::pin(&[self.bounds.broker_core])?;
            let (chunk, start) = (storage.bytes(), Instant::now());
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
            .map(|_| Aligned::random(CHUNK_BYTES as usize))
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

    /// Runs the bare server over the file's first `written_bytes`, and its client.
    fn exchange(&self, written_bytes: u64) -> io::Result<Exchanges> {
        let Bounds {
            broker_core,
            load_core,
            shape,
            time,
            ..
        } = self.bounds;
        let (clients, servers) = bare::connect(shape.connections)?;
        let (ready, when_ready) = mpsc::channel::<()>();
        thread::scope(|scope| {
            let server = scope.spawn(|| {
                machine::pin(&[broker_core])?;
                let server = bare::Server::new(&self.file, written_bytes, servers, shape)?;
                drop(ready);
                server.run(broker_core != load_core)
            });
            let client = scope.spawn(move || {
                machine::pin(&[load_core])?;
                let _ = when_ready.recv();
                bare::load(clients, shape, time, self.interrupted)
            });
            join(server).and(join(client))
        })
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
