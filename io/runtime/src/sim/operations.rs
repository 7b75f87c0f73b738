//! `Disk` and `File` on a simulated disk.
//!
//! An operation takes effect at the moment it completes, which is an event of the world and does
//! not depend on its future. Only writes outlive their process; nothing outlives a power loss.

use std::cell::Cell;
use std::io::{self, ErrorKind};
use std::ops::Range;
use std::path::Path;
use std::rc::Rc;
use std::task::{Poll, Waker};
use std::time::Duration;

use fastrand::Rng;
use futures_lite::future::{pending, poll_fn};

use super::contents::{Contents, Write};
use super::disk::{Op, SimDisk, State, WriteInFlight};
use super::names::Inode;
use super::world::Life;
use crate::disk::{Access, BLOCK_BYTES, Disk, File, ReadBuffer, Unwritten};
use crate::host::Task;

/// The longest single delay of a write whose process has died.
const ORPHAN_DELAY_MAX_US: u64 = 50_000;

/// An operation that has begun.
struct Begun {
    number: u64,
    life: Life,
    power_losses: u64,
    fails: bool,
    latency: Duration,
}

/// Carries an operation's result to its future, if that is still there.
struct Completion<T> {
    result: Cell<Option<io::Result<T>>>,
    waker: Cell<Option<Waker>>,
}

impl<T> Completion<T> {
    fn new() -> Rc<Self> {
        Rc::new(Self {
            result: Cell::new(None),
            waker: Cell::new(None),
        })
    }

    fn finish(&self, result: io::Result<T>) {
        self.result.set(Some(result));
        if let Some(waker) = self.waker.take() {
            waker.wake();
        }
    }

    async fn wait(&self) -> io::Result<T> {
        poll_fn(|context| {
            self.waker.set(Some(context.waker().clone()));
            self.result.take().map_or(Poll::Pending, Poll::Ready)
        })
        .await
    }
}

fn io_error(state: &mut State) -> io::Error {
    state.counters.io_errors += 1;
    io::Error::from_raw_os_error(libc::EIO)
}

fn full_error(state: &mut State) -> io::Error {
    state.counters.full_errors += 1;
    io::Error::from_raw_os_error(libc::ENOSPC)
}

fn refuse_write(state: &mut State, write: Write) -> io::Error {
    let (position, bytes) = write.into_parts();
    Unwritten::because(full_error(state), position, bytes)
}

/// How many of a transfer's blocks are done. It is at least one.
fn transferred(state: &mut State, rng: &mut Rng, blocks: usize) -> usize {
    if !state.has_short_transfers || blocks < 2 || rng.u8(..4) > 0 {
        return blocks;
    }
    state.counters.short_transfers += 1;
    rng.usize(1..blocks)
}

impl SimDisk {
    async fn begin(&self, op: Op, path: &Path, span: Range<u64>) -> Begun {
        let bytes = span.end - span.start;
        let life = self.world.running();
        if !life.get() {
            return pending().await;
        }
        let (state, mut rng) = (&mut *self.state.borrow_mut(), self.world.rng());
        let counters = &mut state.counters;
        let number = counters.operations;
        counters.operations += 1;
        match op {
            Op::Read => {
                counters.reads += 1;
                counters.read_bytes += bytes;
            }
            Op::Write => {
                counters.writes += 1;
                counters.written_bytes += bytes;
            }
            Op::Sync | Op::SyncDir => counters.syncs += 1,
            _ => {}
        }
        let usual_ns =
            rng.u64(state.latency.start.as_nanos() as u64..=state.latency.end.as_nanos() as u64);
        let latency_ns = usual_ns * if rng.u8(..32) == 0 { 30 } else { 1 } + bytes + 1;
        if let Some((crash, _)) = state.crash_rule.take_if(|(_, rule)| rule(op, path)) {
            state.crash = Some((number, crash));
        }
        if let Some((at, crash)) = state.crash.filter(|(at, _)| *at == number) {
            let disk = self.clone();
            self.world
                .call_after(Duration::from_nanos(rng.u64(..latency_ns)), move || {
                    if disk.state.borrow().crash == Some((at, crash)) {
                        disk.crash(crash);
                    }
                });
        }
        let fails = state
            .failure_rule
            .as_mut()
            .is_some_and(|rule| rule(op, path));
        counters.failing_operations += u64::from(fails);
        let (now, latency) = (self.world.now(), Duration::from_nanos(latency_ns));
        tracing::trace!(?now, ?latency, fails, "{op:?} {} {span:?}", path.display());
        Begun {
            number,
            life,
            power_losses: counters.power_losses,
            fails,
            latency,
        }
    }

    /// Runs `effect` when the operation's time is up, unless its process has died by then.
    async fn complete<T: 'static>(
        &self,
        begun: Begun,
        effect: impl FnOnce(&mut State, &mut Rng) -> io::Result<T> + 'static,
    ) -> io::Result<T> {
        let completion = Completion::new();
        let (disk, sender) = (self.clone(), completion.clone());
        self.world.call_after(begun.latency, move || {
            let state = &mut *disk.state.borrow_mut();
            if state.counters.power_losses != begun.power_losses {
                sender.finish(Err(lost_power()));
            } else if begun.life.get() {
                let result = effect(state, &mut disk.world.rng());
                sender.finish(if begun.fails {
                    Err(io_error(state))
                } else {
                    result
                });
            }
        });
        completion.wait().await
    }

    /// An operation by name. When it fails, it may or may not have happened.
    fn by_name<T: 'static>(
        &self,
        op: Op,
        path: &Path,
        effect: impl FnOnce(&mut State, &Path) -> io::Result<T> + 'static,
    ) -> Task<io::Result<T>> {
        let (disk, path) = (self.clone(), path.to_owned());
        Box::pin(async move {
            let begun = disk.begin(op, &path, 0..0).await;
            let fails = begun.fails;
            disk.complete(begun, move |state, rng| {
                if fails && rng.bool() {
                    Err(ErrorKind::Other.into())
                } else {
                    effect(state, &path)
                }
            })
            .await
        })
    }

    fn handle(&self, state: &State, inode: Inode, path: &Path, access: Access) -> Rc<dyn File> {
        Rc::new(SimFile(Rc::new(Handle {
            disk: self.clone(),
            inode,
            path: path.into(),
            access,
            power_losses: state.counters.power_losses,
            _open_count: state.files[&inode].handles.clone(),
        })))
    }
}

fn lost_power() -> io::Error {
    io::Error::other("the disk lost power")
}

impl Disk for SimDisk {
    fn create(&self, path: &Path, access: Access) -> Task<io::Result<Rc<dyn File>>> {
        let disk = self.clone();
        self.by_name(Op::Create, path, move |state, path| {
            if state.free_bytes() == 0 && state.names.file(path).is_err() {
                return Err(full_error(state));
            }
            let inode = state.create(path)?;
            Ok(disk.handle(state, inode, path, access))
        })
    }

    fn open(&self, path: &Path, access: Access) -> Task<io::Result<Rc<dyn File>>> {
        let disk = self.clone();
        self.by_name(Op::Open, path, move |state, path| {
            Ok(disk.handle(state, state.names.file(path)?, path, access))
        })
    }

    fn rename(&self, from: &Path, to: &Path) -> Task<io::Result<()>> {
        let from = from.to_owned();
        self.by_name(Op::Rename, to, move |state, to| {
            state.names.rename(&from, to)
        })
    }

    fn remove(&self, path: &Path) -> Task<io::Result<()>> {
        self.by_name(Op::Remove, path, |state, path| {
            state.names.file(path)?;
            state.names.set(path, None)
        })
    }

    fn list(&self, dir: &Path) -> Task<io::Result<Vec<String>>> {
        self.by_name(Op::List, dir, |state, dir| state.names.list(dir))
    }

    fn create_dir(&self, dir: &Path) -> Task<io::Result<()>> {
        self.by_name(Op::CreateDir, dir, |state, dir| state.names.create_dir(dir))
    }

    fn sync_dir(&self, dir: &Path) -> Task<io::Result<()>> {
        let (disk, dir) = (self.clone(), dir.to_owned());
        Box::pin(async move {
            let point = disk.state.borrow().names.sync_point(&dir);
            disk.by_name(Op::SyncDir, &dir, move |state, dir| {
                state.names.sync(dir, point)?;
                state.forget_unreachable_files();
                Ok(())
            })
            .await
        })
    }
}

struct SimFile(Rc<Handle>);

/// Shared with the operations in flight, which keep the file open.
struct Handle {
    disk: SimDisk,
    inode: Inode,
    path: Box<Path>,
    access: Access,
    power_losses: u64,
    _open_count: Rc<()>,
}

impl Handle {
    fn contents<'a>(&self, state: &'a mut State) -> &'a mut Contents {
        state.contents(self.inode)
    }

    async fn begin(&self, op: Op, span: Range<u64>) -> io::Result<Begun> {
        let begun = self.disk.begin(op, &self.path, span).await;
        if begun.power_losses != self.power_losses {
            return Err(lost_power());
        }
        if self.access == Access::Read && matches!(op, Op::Write | Op::Allocate) {
            return Err(io::Error::from_raw_os_error(libc::EBADF));
        }
        Ok(begun)
    }

    fn assert_aligned(&self, position: u64, bytes: usize) {
        assert!(
            position.is_multiple_of(BLOCK_BYTES as u64) && bytes.is_multiple_of(BLOCK_BYTES),
            "unaligned I/O of {bytes} bytes at {position} in {}",
            self.path.display()
        );
    }

    fn land_write_later(self: Rc<Self>, mut begun: Begun, completion: Rc<Completion<()>>) {
        self.disk.world.clone().call_after(begun.latency, move || {
            if !begun.life.get() && self.disk.world.rng().bool() {
                begun.latency =
                    Duration::from_micros(self.disk.world.rng().u64(1..ORPHAN_DELAY_MAX_US));
                return self.land_write_later(begun, completion);
            }
            completion.finish(self.land_write(&begun));
        });
    }

    fn land_write(&self, begun: &Begun) -> io::Result<()> {
        let state = &mut *self.disk.state.borrow_mut();
        let mut write = state
            .writes_in_flight
            .remove(&begun.number)
            .ok_or_else(lost_power)?
            .write;
        state.counters.writes_orphaned += u64::from(!begun.life.get());
        let growth = write
            .end()
            .saturating_sub(state.contents(self.inode).size());
        if growth > 0 && growth > state.free_bytes() {
            return Err(refuse_write(state, write));
        }
        let mut blocks = transferred(state, &mut self.disk.world.rng(), write.blocks());
        if state.is_copy_on_write {
            blocks = blocks.min((state.free_bytes() / BLOCK_BYTES as u64) as usize);
            if blocks == 0 {
                // The refusal may come from the sync, after the bytes have gone somewhere.
                let mut counters = state.counters;
                if growth == 0 {
                    let rng = &mut self.disk.world.rng();
                    (state.contents(self.inode)).write_partly(&write, rng, &mut counters);
                }
                state.counters = counters;
                state.counters.overwrites_refused += 1;
                return Err(refuse_write(state, write));
            }
        }
        let rest = write.split_off(blocks);
        let contents = &mut state
            .files
            .get_mut(&self.inode)
            .expect("it is open")
            .contents;
        if begun.fails {
            contents.write_partly(&write, &mut self.disk.world.rng(), &mut state.counters);
            return Err(io_error(state));
        }
        // Nobody saw a dead process's write complete, so nothing says that its flush happened.
        if self.access == Access::WriteDurably && begun.life.get() {
            contents.write_durably(&write);
        } else {
            contents.write(write);
        }
        match rest.into_parts() {
            (_, bytes) if bytes.is_empty() => Ok(()),
            (position, bytes) => Err(Unwritten::short(position, bytes)),
        }
    }

    fn has_orphaned_writes(&self) -> bool {
        (self.disk.state.borrow().writes_in_flight.values())
            .any(|flight| flight.inode == self.inode && !flight.life.get())
    }
}

impl File for SimFile {
    fn write(
        &self,
        position: u64,
        bytes: usize,
        fill: &mut dyn FnMut(&mut [u8]),
    ) -> Task<io::Result<()>> {
        let file = self.0.clone();
        file.assert_aligned(position, bytes);
        let mut buffer = std::mem::take(&mut file.disk.state.borrow_mut().buffer);
        if buffer.len() < bytes {
            buffer = vec![0xDB; bytes];
        } else if file.disk.world.rng().bool() {
            buffer[..bytes].fill(0xDB);
        }
        fill(&mut buffer[..bytes]);
        let write = Write::new(position, &buffer[..bytes]);
        file.disk.state.borrow_mut().buffer = buffer;
        Box::pin(async move {
            let begun = file
                .begin(Op::Write, position..position + bytes as u64)
                .await?;
            let flight = WriteInFlight {
                inode: file.inode,
                write,
                life: begun.life.clone(),
            };
            file.disk
                .state
                .borrow_mut()
                .writes_in_flight
                .insert(begun.number, flight);
            let completion = Completion::new();
            file.land_write_later(begun, completion.clone());
            completion.wait().await
        })
    }

    fn read(&self, position: u64, bytes: usize) -> Task<io::Result<ReadBuffer>> {
        let file = self.0.clone();
        file.assert_aligned(position, bytes);
        Box::pin(async move {
            let begun = file
                .begin(Op::Read, position..position + bytes as u64)
                .await?;
            let disk = file.disk.clone();
            disk.complete(begun, move |state, rng| {
                let bytes = transferred(state, rng, bytes / BLOCK_BYTES) * BLOCK_BYTES;
                Ok(Box::new(file.contents(state).read(position, bytes)) as ReadBuffer)
            })
            .await
        })
    }

    fn sync(&self) -> Task<io::Result<()>> {
        let file = self.0.clone();
        Box::pin(async move {
            let begun = file.begin(Op::Sync, 0..0).await?;
            let (disk, fails) = (file.disk.clone(), begun.fails);
            let point = file.contents(&mut disk.state.borrow_mut()).sync_point();
            disk.complete(begun, move |state, rng| {
                let is_refused = state.is_copy_on_write
                    && state.free_bytes() < 4 * BLOCK_BYTES as u64
                    && file.contents(state).has_unsynced();
                if !fails && !is_refused {
                    file.contents(state).sync(point);
                } else if rng.u8(..4) > 0 {
                    let mut counters = state.counters;
                    file.contents(state).lose_unsynced(rng, &mut counters);
                    state.counters = counters;
                }
                match is_refused {
                    true => Err(full_error(state)),
                    false => Ok(()),
                }
            })
            .await
        })
    }

    fn allocate(&self, bytes: u64) -> Task<io::Result<()>> {
        let file = self.0.clone();
        Box::pin(async move {
            let disk = file.disk.clone();
            while file.has_orphaned_writes() {
                let pause = Completion::new();
                let sender = pause.clone();
                disk.world
                    .call_after(Duration::from_millis(1), move || sender.finish(Ok(())));
                pause.wait().await?;
            }
            let begun = file.begin(Op::Allocate, bytes..bytes).await?;
            let fails = begun.fails;
            disk.complete(begun, move |state, rng| {
                let (size, free) = (file.contents(state).size(), state.free_bytes());
                if bytes.saturating_sub(size) > free {
                    // As on ext4, a refused allocation can keep what it got.
                    if rng.bool() {
                        file.contents(state)
                            .grow(size + free - free % BLOCK_BYTES as u64);
                    }
                    return Err(full_error(state));
                }
                if !fails || rng.bool() {
                    file.contents(state).grow(bytes);
                }
                Ok(())
            })
            .await
        })
    }

    fn size(&self) -> Task<io::Result<u64>> {
        let file = self.0.clone();
        Box::pin(async move {
            let begun = file.begin(Op::Size, 0..0).await?;
            let disk = file.disk.clone();
            disk.complete(begun, move |state, _| Ok(file.contents(state).size()))
                .await
        })
    }
}
