//! A small lane on a simulated disk, whose files the harnesses replace before they open it.

use std::future::poll_fn;
use std::ops::ControlFlow;
use std::path::PathBuf;
use std::rc::Rc;
use std::time::Duration;

use millrace_broker::fuzzing;
use millrace_io::inspect::{self, Target};
use millrace_io::{Find, HardState, Import, Log, LogOptions, UNORDERED_STREAMS, WriteId};
use millrace_runtime::Host;
use millrace_runtime::sim::{Process, Sim, SimDisk};

use super::state;

pub const BLOCK_BYTES: usize = 4096;
pub const FILE_HEADER_BYTES: usize = 56;
const DIR: &str = "/lane";
/// Less than a real disk, so that a file which claims to be huge is soon read to its end.
const FREE_BYTES: u64 = 1 << 20;

pub fn number_at(bytes: &[u8], at: usize) -> u64 {
    u64::from_le_bytes(*bytes[at..].first_chunk().unwrap())
}

pub fn length_at(bytes: &[u8], at: usize) -> usize {
    u32::from_le_bytes(*bytes[at..].first_chunk().unwrap()) as usize
}

pub fn id_of(file: &[u8]) -> u64 {
    number_at(file, 36)
}

pub fn frame(id: u64, payload: &[u8]) -> Vec<u8> {
    let length = (payload.len() as u32).to_le_bytes();
    let checksum = crc32c::crc32c(&[&id.to_le_bytes()[..], &length, payload].concat());
    [&length[..], &checksum.to_le_bytes(), payload].concat()
}

/// The payloads of the frames that `bytes` starts with, up to the padding.
pub fn payloads(mut bytes: &[u8]) -> Vec<&[u8]> {
    let mut payloads = Vec::new();
    while bytes.len() >= 8 && number_at(bytes, 0) != 0 {
        let (frame, rest) = bytes.split_at(8 + length_at(bytes, 0));
        payloads.push(&frame[8..]);
        bytes = rest;
    }
    payloads
}

/// Cut or padded to that size.
pub fn sized(bytes: &[u8], size: usize) -> Vec<u8> {
    let (mut out, kept) = (vec![0; size], bytes.len().min(size));
    out[..kept].copy_from_slice(&bytes[..kept]);
    out
}

fn options() -> LogOptions {
    LogOptions {
        store_id: 7,
        lane: 0,
        segment_bytes: 64 << 10,
        flushes_in_flight: 2,
        flush_bytes_max: 16 << 10,
        memory_bytes: 256 << 10,
        zero_ahead: false,
        may_grow: Rc::new(|_| true),
    }
}

pub struct Store {
    disk: SimDisk,
    _sim: Sim,
}

impl Store {
    pub fn empty() -> Self {
        let sim = Sim::new(1);
        Self {
            disk: SimDisk::new(&sim),
            _sim: sim,
        }
    }

    /// Each clean stop leaves a checkpoint and a run of each kind. With none, all is in a segment.
    pub fn after_stops(stops: u64) -> Self {
        let store = Self::empty();
        for life in 0..stops.max(1) {
            let process = store.disk.boot();
            process.block_on(store.live(&process, life, stops > 0));
            store.disk.kill();
        }
        store
    }

    async fn live(&self, process: &Process, life: u64, stops: bool) {
        let (host, disk, owner) = (process.host(), self.disk.disk(), fuzzing::lane());
        let opened = match life {
            0 => Log::create(host, disk, DIR.into(), options(), owner.clone()).await,
            _ => Log::open(host, disk, DIR.into(), options(), owner.clone()).await,
        };
        let (log, recovered) = opened.unwrap();
        let records = [(1, 0), (2, 0), (1, 2)].map(|(id, at)| state::records(id, 4 * life + at));
        let all = (life == 0).then(state::order).into_iter().chain(records);
        for (data, commit) in all.zip(recovered.applied_index..) {
            let entry = state::log_entry(commit + 1, &data);
            let write = log.append(
                [entry.clone()],
                HardState {
                    term: 1,
                    vote: 0,
                    commit,
                },
            );
            let seen = WriteId(write.0 - 1);
            poll_fn(|cx| log.poll_durable(seen, cx)).await.unwrap();
            log.applied(&entry, owner.replay(&entry).unwrap());
            log.set_commit(entry.index);
        }
        process.sleep(Duration::from_millis(100)).await;
        if stops {
            log.close().await.unwrap();
        }
    }

    pub fn copy(&self) -> Self {
        let sim = Sim::new(1);
        let disk = self.disk.copy(&sim);
        disk.set_capacity(Some(disk.used_bytes() + FREE_BYTES));
        Self { disk, _sim: sim }
    }

    /// The files with that ending, oldest first.
    pub fn paths(&self, ending: &str) -> Vec<PathBuf> {
        let mut paths = self.disk.files();
        paths.retain(|path| path.extension().is_some_and(|own| own == ending));
        paths.sort();
        paths
    }

    pub fn read(&self, path: &PathBuf) -> Vec<u8> {
        self.disk.read_file(path)
    }

    pub fn write(&self, path: &PathBuf, bytes: &[u8]) {
        self.disk.write_file(
            path,
            &sized(bytes, bytes.len().next_multiple_of(BLOCK_BYTES)),
        );
    }

    /// Walks the segments as `millrace log dump` does.
    pub fn dump(&self) {
        let (disk, dir) = (self.disk.disk(), DIR.into());
        let target = Target {
            disk,
            dir,
            options: options(),
        };
        let dump = async { inspect::dump(&target, &mut |_| ControlFlow::Continue(())).await };
        self.disk.boot().block_on(dump).unwrap();
    }

    /// Opens the lane, reads it in every way, lets it merge and clean, and stops it. Returns the
    /// pieces of its snapshot if it gave one, so if nothing live was damaged.
    pub fn exercise(&self) -> Option<Vec<Vec<u8>>> {
        let process = self.disk.boot();
        // The simulation panics if this stalls.
        let pieces = process.block_on(async {
            let (host, disk) = (process.host(), self.disk.disk());
            let opened = Log::open(host, disk, DIR.into(), options(), fuzzing::lane()).await;
            let (log, _) = opened.ok()?;
            read_everything(&log).await;
            let pieces = export(&log).await;
            process.sleep(Duration::from_secs(5)).await;
            log.close().await.ok().and(pieces)
        });
        // A process and its disk point at each other until then.
        self.disk.kill();
        pieces
    }

    pub fn import(&self, pieces: &[&[u8]]) -> Option<()> {
        let process = self.disk.boot();
        let imported = process.block_on(async {
            let import = Import::begin(process.host(), self.disk.disk(), DIR.into(), options());
            let mut import = import.await.unwrap();
            for (piece, number) in pieces.iter().zip(0..) {
                import.put(&frame(number, piece)).await.ok()?;
            }
            import.finish(HardState::default()).await.ok()
        });
        self.disk.kill();
        imported
    }
}

async fn read_everything(log: &Log) {
    for stream in [1, 2] {
        if let Ok(places) = log.places(stream, 1, 64).await {
            assert!(places.is_sorted_by(|a, b| a.last_offset < b.last_offset));
            assert!(places.iter().all(|place| place.stream == stream));
        }
        drop(log.read(stream, 0, 1 << 20).await);
        for query in [Find::Timestamp(1000), Find::TimestampMax] {
            drop(log.find(stream, 0, query).await);
        }
        let key = fuzzing::record_key(b"key");
        if let Ok(rows) = log.key_rows(stream, key, 0..=u64::MAX, 64).await {
            assert!(
                rows.iter()
                    .all(|row| (row.stream, row.key) == (stream, key))
            );
        }
        drop(log.last_key_row(stream, key).await);
    }
    let last = (u64::MAX, u64::MAX);
    drop(log.scan((UNORDERED_STREAMS, 0)..=last, last, 1 << 20).await);
    drop(log.entries(log.first_index(), 1 << 20, &|_, _| true).await);
}

async fn export(log: &Log) -> Option<Vec<Vec<u8>>> {
    let (mut export, mut pieces) = (log.export(), Vec::new());
    while let Some(piece) = export.next().await.ok()? {
        pieces.push(piece[8..].to_vec());
    }
    Some(pieces)
}
