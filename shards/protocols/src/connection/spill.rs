//! Replies that wait on disk for a client that reads slowly, so that they hold no memory.
//!
//! A shard has one file of equal pages, which has no name and is closed while no reply is in it.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::io;
use std::path::PathBuf;
use std::rc::Rc;

use millrace_broker::api::Api;
use millrace_runtime::disk::{
    Access, BLOCK_BYTES, Disk, File, ReadBuffer, finish_read, finish_write,
};
use millrace_runtime::{Budget, Counter, Host, Mutex, Permit, join_all};

const PAGE_BYTES: usize = 64 << 10;
/// So few that a log's flush is not kept waiting.
const PAGES_AT_ONCE: usize = 4;
const FILE_BYTES_MAX: usize = 4 << 30;
/// The file grows only while its disk has this much free: the logs come first.
const FREE_BYTES_MIN: u64 = 1 << 30;
const READS_MAX: usize = 8;

pub(super) struct SpillFile {
    disk: Rc<dyn Disk>,
    dir: PathBuf,
    host: Rc<dyn Host>,
    file: RefCell<Option<Rc<dyn File>>>,
    /// Every page below this is in use or vacant.
    pages: Cell<usize>,
    vacant: RefCell<Vec<usize>>,
    /// Pages that a cancelled write may still land on. They are never used again.
    lost: Cell<usize>,
    writing: Mutex,
    reads: Rc<Budget>,
    pub written_bytes: Counter,
}

/// The rest of one reply.
pub(super) struct Spilled<'a> {
    owner: &'a SpillFile,
    file: Rc<dyn File>,
    pages: VecDeque<usize>,
    /// Where the rest begins in the first page.
    start: usize,
    bytes: usize,
    is_being_written: bool,
}

/// The next bytes of a [`Spilled`]. Others wait to read until it is dropped.
pub(super) struct Page {
    buffer: ReadBuffer,
    range: std::ops::Range<usize>,
    _turn: Permit,
}

impl SpillFile {
    pub fn new(api: &Api) -> Self {
        Self {
            disk: api.disk().clone(),
            dir: api.data_dir().to_owned(),
            host: api.host().clone(),
            file: RefCell::default(),
            pages: Cell::new(0),
            vacant: RefCell::default(),
            lost: Cell::new(0),
            writing: Mutex::default(),
            reads: Budget::new(READS_MAX),
            written_bytes: Counter::default(),
        }
    }

    /// Stores `pieces`, which are `bytes` long together.
    pub async fn write(
        &self,
        mut pieces: impl Iterator<Item = &[u8]>,
        bytes: usize,
    ) -> io::Result<Spilled<'_>> {
        let _one_at_a_time = self.writing.lock().await;
        let mut spilled = Spilled {
            owner: self,
            file: self.open().await?,
            pages: self.take_pages(bytes.div_ceil(PAGE_BYTES))?,
            start: 0,
            bytes,
            is_being_written: true,
        };
        let mut piece: &[u8] = &[];
        let mut fill = |mut out: &mut [u8]| {
            while !out.is_empty() {
                if piece.is_empty() {
                    let Some(next) = pieces.next() else {
                        return out.fill(0);
                    };
                    piece = next;
                }
                let length = piece.len().min(out.len());
                out[..length].copy_from_slice(&piece[..length]);
                (piece, out) = (&piece[length..], &mut out[length..]);
            }
        };
        let mut failure = Ok(());
        for pages in Vec::from(spilled.pages.clone()).chunks(PAGES_AT_ONCE) {
            let file = &*spilled.file;
            let mut write = |page| file.write((page * PAGE_BYTES) as u64, PAGE_BYTES, &mut fill);
            let writes = pages.iter().map(|page| finish_write(file, write(page)));
            failure = join_all(writes).await.into_iter().collect();
            if failure.is_err() {
                break;
            }
        }
        spilled.is_being_written = false;
        self.written_bytes.add(bytes as u64);
        failure.map(|()| spilled)
    }

    /// Gives the file's space back, if no reply is in it.
    pub fn close_if_empty(&self) {
        if self.used_bytes() == 0 && self.writing.try_lock().is_some() {
            drop((
                self.file.take(),
                self.pages.take(),
                self.vacant.take(),
                self.lost.take(),
            ));
        }
    }

    pub fn used_bytes(&self) -> usize {
        (self.pages.get() - self.vacant.borrow().len() - self.lost.get()) * PAGE_BYTES
    }

    async fn open(&self) -> io::Result<Rc<dyn File>> {
        if let Some(file) = self.file.borrow().clone() {
            return Ok(file);
        }
        let path = self
            .dir
            .join(format!("replies-{:x}.tmp", self.host.random()));
        let file = self.disk.create(&path, Access::Write).await?;
        self.disk.remove(&path).await?;
        Ok(self.file.borrow_mut().insert(file).clone())
    }

    fn take_pages(&self, count: usize) -> io::Result<VecDeque<usize>> {
        let (mut vacant, end) = (self.vacant.borrow_mut(), self.pages.get());
        let new = count.saturating_sub(vacant.len());
        if new > 0 {
            let space = rustix::fs::statvfs(&self.dir)?;
            let is_tight = space.f_bavail.saturating_mul(space.f_frsize) < FREE_BYTES_MIN;
            if is_tight || (end + new) * PAGE_BYTES > FILE_BYTES_MAX {
                return Err(io::ErrorKind::StorageFull.into());
            }
        }
        self.pages.set(end + new);
        let kept = vacant.len() + new - count;
        Ok(vacant.drain(kept..).chain(end..end + new).collect())
    }
}

impl Spilled<'_> {
    /// `None` at the end.
    pub async fn read(&self) -> io::Result<Option<Page>> {
        let Some(page) = self.pages.front().filter(|_| self.bytes > 0) else {
            return Ok(None);
        };
        let _turn = self.owner.reads.reserve(1).await;
        let skipped = self.start - self.start % BLOCK_BYTES;
        let (position, bytes) = ((page * PAGE_BYTES + skipped) as u64, PAGE_BYTES - skipped);
        let first = self.file.read(position, bytes).await?;
        let buffer = finish_read(&*self.file, position, bytes, first).await?;
        if buffer.len() < bytes {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        let start = self.start - skipped;
        let range = start..bytes.min(start + self.bytes);
        Ok(Some(Page {
            buffer,
            range,
            _turn,
        }))
    }

    /// Notes that this much of the last [`Page`] has been sent.
    pub fn advance(&mut self, bytes: usize) {
        (self.start, self.bytes) = (self.start + bytes, self.bytes - bytes);
        if self.start == PAGE_BYTES {
            self.owner
                .vacant
                .borrow_mut()
                .extend(self.pages.pop_front());
            self.start = 0;
        }
    }
}

impl Drop for Spilled<'_> {
    fn drop(&mut self) {
        match self.is_being_written {
            true => self.owner.lost.update(|lost| lost + self.pages.len()),
            false => self.owner.vacant.borrow_mut().extend(&self.pages),
        }
    }
}

impl Page {
    pub fn bytes(&self) -> &[u8] {
        &self.buffer[self.range.clone()]
    }
}
