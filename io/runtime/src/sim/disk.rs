//! A simulated machine's disk, as a test sees it: the faults it can be given, and direct access to
//! its files. The `Disk` that the code under test sees is in `operations`.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::io::{self, ErrorKind};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::time::Duration;

use super::contents::{Contents, Write};
use super::counters::Counters;
use super::names::{Inode, Names, Node};
use super::world::{Life, Process, Sim, World};
use crate::disk::{BLOCK_BYTES, Disk};

/// A kind of operation, named after its method.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Op {
    Create,
    Open,
    Rename,
    Remove,
    List,
    CreateDir,
    SyncDir,
    Write,
    Read,
    Sync,
    Allocate,
    Size,
}

/// A way for a machine's processes to die.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Crash {
    /// See [`SimDisk::power_loss`].
    PowerLoss,
    /// See [`SimDisk::kill`].
    Kill,
}

pub(super) struct FileState {
    pub(super) contents: Contents,
    /// Each handle holds a clone.
    pub(super) handles: Rc<()>,
}

pub(super) struct WriteInFlight {
    pub(super) inode: Inode,
    pub(super) write: Write,
    pub(super) life: Life,
}

/// Says whether a fault strikes an operation that is about to begin on a path.
type Rule = Box<dyn FnMut(Op, &Path) -> bool>;

pub(super) struct State {
    pub(super) names: Names,
    pub(super) files: BTreeMap<Inode, FileState>,
    pub(super) inodes_made: u64,
    /// By the number of the operation.
    pub(super) writes_in_flight: BTreeMap<u64, WriteInFlight>,
    pub(super) capacity_bytes: Option<u64>,
    pub(super) is_copy_on_write: bool,
    pub(super) has_short_transfers: bool,
    pub(super) latency: Range<Duration>,
    pub(super) crash: Option<(u64, Crash)>,
    pub(super) crash_rule: Option<(Crash, Rule)>,
    pub(super) failure_rule: Option<Rule>,
    pub(super) counters: Counters,
    /// The last write's buffer, whose bytes the next write may find.
    pub(super) buffer: Vec<u8>,
    processes: Vec<Process>,
    wall_skew_ms: Rc<Cell<i64>>,
}

impl State {
    pub(super) fn contents(&mut self, inode: Inode) -> &mut Contents {
        &mut self
            .files
            .get_mut(&inode)
            .expect("a file in use is kept")
            .contents
    }

    #[track_caller]
    fn contents_at(&mut self, path: &Path) -> &mut Contents {
        match self.names.file(path) {
            Ok(inode) => self.contents(inode),
            Err(error) => panic!("{}: {error}", path.display()),
        }
    }

    pub(super) fn create(&mut self, path: &Path) -> io::Result<Inode> {
        match self.names.file(path) {
            Ok(inode) => {
                self.contents(inode).empty();
                Ok(inode)
            }
            Err(error) if error.kind() == ErrorKind::NotFound => {
                self.inodes_made += 1;
                self.names.set(path, Some(Node::File(self.inodes_made)))?;
                let file = FileState {
                    contents: Contents::default(),
                    handles: Rc::default(),
                };
                self.files.insert(self.inodes_made, file);
                Ok(self.inodes_made)
            }
            Err(error) => Err(error),
        }
    }

    pub(super) fn used_bytes(&self) -> u64 {
        let linked = self.names.linked();
        (self.files.iter())
            .filter(|(inode, file)| linked.contains(inode) || Rc::strong_count(&file.handles) > 1)
            .map(|(_, file)| file.contents.size().next_multiple_of(BLOCK_BYTES as u64))
            .sum()
    }

    pub(super) fn free_bytes(&self) -> u64 {
        self.capacity_bytes
            .map_or(u64::MAX, |bytes| bytes.saturating_sub(self.used_bytes()))
    }

    pub(super) fn forget_unreachable_files(&mut self) {
        let reachable = self.names.reachable();
        self.files
            .retain(|inode, file| reachable.contains(inode) || Rc::strong_count(&file.handles) > 1);
    }
}

/// One machine's disk. Clones are the same disk; [`Self::copy`] makes another.
///
/// An operation begins when its future is first polled. The methods that reach files directly take
/// no time, are durable at once, and panic if the file is missing.
#[derive(Clone)]
pub struct SimDisk {
    pub(super) world: Rc<World>,
    pub(super) state: Rc<RefCell<State>>,
}

impl SimDisk {
    /// An empty disk without a limit on space. Only `/` and the working directory exist.
    pub fn new(sim: &Sim) -> Self {
        let state = State {
            names: Names::new(),
            files: BTreeMap::new(),
            inodes_made: 0,
            writes_in_flight: BTreeMap::new(),
            capacity_bytes: None,
            is_copy_on_write: false,
            has_short_transfers: false,
            latency: Duration::from_micros(20)..Duration::from_micros(300),
            crash: None,
            crash_rule: None,
            failure_rule: None,
            counters: Counters::default(),
            buffer: Vec::new(),
            processes: Vec::new(),
            wall_skew_ms: Rc::default(),
        };
        Self {
            world: sim.world.clone(),
            state: Rc::new(RefCell::new(state)),
        }
    }

    /// A separate disk in `sim` with the same files, unsynced changes included, and no faults set.
    pub fn copy(&self, sim: &Sim) -> Self {
        let copy = Self::new(sim);
        let (from, mut to) = (self.state.borrow(), copy.state.borrow_mut());
        to.names = from.names.clone();
        to.inodes_made = from.inodes_made;
        for (inode, file) in &from.files {
            let file = FileState {
                contents: file.contents.clone(),
                handles: Rc::default(),
            };
            to.files.insert(*inode, file);
        }
        drop(to);
        copy
    }

    /// This disk, in the form that the code under test takes.
    pub fn disk(&self) -> Rc<dyn Disk> {
        Rc::new(self.clone())
    }

    /// Starts a process on this disk's machine. It dies when the machine crashes.
    pub fn boot(&self) -> Process {
        let mut state = self.state.borrow_mut();
        let process = Process::new(&self.world, state.wall_skew_ms.clone());
        state.processes.push(process.clone());
        process
    }

    /// Kills the machine's processes as [`Process::kill`] does.
    pub fn kill(&self) {
        tracing::trace!("kill");
        self.state.borrow_mut().counters.kills += 1;
        self.kill_processes();
    }

    /// Kills the machine's processes, and keeps, drops or tears whatever was not durable. Handles
    /// from before fail from now on. The disk is ready for the next [`Self::boot`] at once.
    pub fn power_loss(&self) {
        tracing::trace!("power loss");
        self.kill_processes();
        let (state, rng) = (&mut *self.state.borrow_mut(), &mut *self.world.rng());
        state.counters.power_losses += 1;
        for flight in std::mem::take(&mut state.writes_in_flight).into_values() {
            state.contents(flight.inode).write(flight.write);
        }
        state.names.power_loss(rng, &mut state.counters);
        for file in state.files.values_mut() {
            file.contents.power_loss(rng, &mut state.counters);
            file.handles = Rc::default();
        }
        state.forget_unreachable_files();
    }

    fn kill_processes(&self) {
        self.cancel_crash();
        let processes = std::mem::take(&mut self.state.borrow_mut().processes);
        processes.iter().for_each(Process::kill);
    }

    /// Crashes now.
    pub fn crash(&self, crash: Crash) {
        match crash {
            Crash::PowerLoss => self.power_loss(),
            Crash::Kill => self.kill(),
        }
    }

    /// Lets `operations` more operations begin, and crashes while the next is in flight.
    pub fn crash_after(&self, operations: u64, crash: Crash) {
        let mut state = self.state.borrow_mut();
        state.crash = Some((state.counters.operations + operations, crash));
    }

    /// Crashes while the first operation for which `rule` is true is in flight. The rule is as for
    /// [`Self::fail_when`].
    pub fn crash_when(&self, crash: Crash, rule: impl FnMut(Op, &Path) -> bool + 'static) {
        self.state.borrow_mut().crash_rule = Some((crash, Box::new(rule)));
    }

    /// Undoes [`Self::crash_after`] and [`Self::crash_when`]. Every crash does so too.
    pub fn cancel_crash(&self) {
        let mut state = self.state.borrow_mut();
        (state.crash, state.crash_rule) = (None, None);
    }

    /// Fails with EIO every operation for which `rule` is true; it gets the path that a file was
    /// opened by, and must not use the disk. A failed write may land in part, a failed change of
    /// name may happen, and a failed sync may lose the unsynced writes for good.
    pub fn fail_when(&self, rule: impl FnMut(Op, &Path) -> bool + 'static) {
        self.state.borrow_mut().failure_rule = Some(Box::new(rule));
    }

    /// Lets `operations` more operations begin, and fails the next one.
    pub fn fail_after(&self, operations: u64) {
        let mut numbers = 0..;
        self.fail_when(move |_, _| numbers.next() == Some(operations));
    }

    /// Fails the next operation of one kind.
    pub fn fail_next(&self, op: Op) {
        let mut armed = true;
        self.fail_when(move |next, _| next == op && std::mem::take(&mut armed));
    }

    /// Drops the rule for failures. Operations that it has already matched still fail.
    pub fn stop_failing(&self) {
        self.state.borrow_mut().failure_rule = None;
    }

    /// Past this many bytes in all, no file can be made or grow. `None` lifts the limit.
    pub fn set_capacity(&self, bytes: Option<u64>) {
        self.state.borrow_mut().capacity_bytes = bytes;
    }

    /// As on btrfs: an overwrite needs free space too, and on a full disk a sync can fail and lose
    /// the writes that it should have covered.
    pub fn set_copy_on_write(&self, is_on: bool) {
        self.state.borrow_mut().is_copy_on_write = is_on;
    }

    pub fn is_copy_on_write(&self) -> bool {
        self.state.borrow().is_copy_on_write
    }

    /// Whether some reads and writes stop after only a part of their blocks.
    pub fn set_short_transfers(&self, is_on: bool) {
        self.state.borrow_mut().has_short_transfers = is_on;
    }

    /// The usual time of an operation. A few take thirty times as long.
    pub fn set_latency(&self, latency: Range<Duration>) {
        self.state.borrow_mut().latency = latency;
    }

    /// The sizes of all files that have a name or a handle.
    pub fn used_bytes(&self) -> u64 {
        self.state.borrow().used_bytes()
    }

    /// The sizes of the files below `dir`.
    pub fn bytes_under(&self, dir: impl AsRef<Path>) -> u64 {
        let (files, mut state) = (self.files(), self.state.borrow_mut());
        let below = files.iter().filter(|file| file.starts_with(&dir));
        below.map(|file| state.contents_at(file).size()).sum()
    }

    pub fn counters(&self) -> Counters {
        self.state.borrow().counters
    }

    /// Every file, sorted within its directory.
    pub fn files(&self) -> Vec<PathBuf> {
        self.state.borrow().names.files()
    }

    pub fn create_dir_all(&self, dir: impl AsRef<Path>) {
        let names = &mut self.state.borrow_mut().names;
        let ancestors: Vec<&Path> = dir.as_ref().ancestors().collect();
        for dir in ancestors.into_iter().rev() {
            names.create_dir(dir).expect("no file is in the way");
        }
        names.sync_ancestors(dir.as_ref());
    }

    /// The positions of a file's blocks that hold anything but zeros.
    #[track_caller]
    pub fn written_blocks(&self, path: impl AsRef<Path>) -> Vec<u64> {
        self.state
            .borrow_mut()
            .contents_at(path.as_ref())
            .written_blocks()
    }

    /// What a read would see now, unsynced writes included.
    #[track_caller]
    pub fn read_file(&self, path: impl AsRef<Path>) -> Vec<u8> {
        self.state
            .borrow_mut()
            .contents_at(path.as_ref())
            .read(0, usize::MAX)
    }

    /// Makes or replaces a file, and the directories above it.
    pub fn write_file(&self, path: impl AsRef<Path>, bytes: &[u8]) {
        let path = path.as_ref();
        self.create_dir_all(path.parent().expect("a file has a directory"));
        let mut state = self.state.borrow_mut();
        let inode = state.create(path).expect("no directory is in the way");
        state.names.sync_ancestors(path);
        state.contents(inode).resize(0);
        state.contents(inode).patch(0, bytes);
    }

    /// Overwrites bytes at any position.
    #[track_caller]
    pub fn patch(&self, path: impl AsRef<Path>, position: u64, bytes: &[u8]) {
        self.state
            .borrow_mut()
            .contents_at(path.as_ref())
            .patch(position, bytes);
    }

    /// Inverts bit `bit` (0 to 7) of the byte at `position`.
    #[track_caller]
    pub fn flip_bit(&self, path: impl AsRef<Path>, position: u64, bit: u8) {
        let mut state = self.state.borrow_mut();
        state.counters.bits_flipped += 1;
        let contents = state.contents_at(path.as_ref());
        let within = position % BLOCK_BYTES as u64;
        let byte = contents.read(position - within, BLOCK_BYTES)[within as usize];
        contents.patch(position, &[byte ^ (1 << bit)]);
    }

    /// Cuts a file or pads it with zeros. Its unsynced writes become durable too.
    #[track_caller]
    pub fn truncate_file(&self, path: impl AsRef<Path>, size: u64) {
        self.state
            .borrow_mut()
            .contents_at(path.as_ref())
            .resize(size);
    }

    #[track_caller]
    pub fn remove_file(&self, path: impl AsRef<Path>) {
        let (path, mut state) = (path.as_ref(), self.state.borrow_mut());
        state.contents_at(path);
        state
            .names
            .set(path, None)
            .expect("the file was just found");
        state.names.sync_ancestors(path);
    }
}
