//! The one way to reach files. All I/O is direct: positions and lengths are multiples of
//! [`BLOCK_BYTES`].
//!
//! Dropping a returned future does not stop an operation that has begun, and operations in flight
//! together complete in any order. A full disk is `ErrorKind::StorageFull`. On a copy-on-write
//! file system, an overwrite or a sync can meet it too.

use std::io;
use std::ops::Deref;
use std::path::Path;
use std::rc::Rc;

use crate::host::Task;

/// The unit of every read and write, whatever the device's own block size.
pub const BLOCK_BYTES: usize = 4096;

/// Bytes that were read, in the buffer that the device filled.
pub type ReadBuffer = Box<dyn Deref<Target = [u8]>>;

/// What a completed write promises.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    /// Writes are refused.
    Read,
    /// A write is durable only after a later [`File::sync`].
    Write,
    /// A write is durable when it completes (`O_DSYNC`).
    WriteDurably,
}

/// A file system. A new, renamed or removed name is durable only after [`Disk::sync_dir`] on the
/// directory that holds it.
pub trait Disk {
    /// Makes an empty file, emptying one that is there.
    fn create(&self, path: &Path, access: Access) -> Task<io::Result<Rc<dyn File>>>;
    fn open(&self, path: &Path, access: Access) -> Task<io::Result<Rc<dyn File>>>;
    /// Replaces `to` atomically. Neither name may be in the middle of being opened.
    fn rename(&self, from: &Path, to: &Path) -> Task<io::Result<()>>;
    /// Handles that are open stay readable, and hold the space until they are dropped.
    fn remove(&self, path: &Path) -> Task<io::Result<()>>;
    /// As [`Disk::remove`], for a file that nobody has open. It may take longer, so as to leave
    /// the device to other work.
    fn remove_gently(&self, path: &Path) -> Task<io::Result<()>> {
        self.remove(path)
    }
    /// The names in a directory, sorted.
    fn list(&self, dir: &Path) -> Task<io::Result<Vec<String>>>;
    /// Makes one directory. It succeeds if the directory is there already.
    fn create_dir(&self, dir: &Path) -> Task<io::Result<()>>;
    fn sync_dir(&self, dir: &Path) -> Task<io::Result<()>>;
}

/// An open file. Dropping the last handle closes it.
pub trait File {
    /// Writes `bytes` bytes or fails, with [`Unwritten`] if the rest may be tried again. `fill` runs
    /// once, inside this call, and must set every byte of a buffer that holds old data.
    fn write(
        &self,
        position: u64,
        bytes: usize,
        fill: &mut dyn FnMut(&mut [u8]),
    ) -> Task<io::Result<()>>;
    /// Reads `bytes` bytes or fewer. See [`finish_read`].
    fn read(&self, position: u64, bytes: usize) -> Task<io::Result<ReadBuffer>>;
    /// Makes the size, and every write that has completed, durable.
    fn sync(&self) -> Task<io::Result<()>>;
    /// Grows the file to at least `bytes` of reserved space, which reads as zeros. On ext4 and XFS
    /// this also waits for direct writes that a killed process left in flight.
    fn allocate(&self, bytes: u64) -> Task<io::Result<()>>;
    fn size(&self) -> Task<io::Result<u64>>;
}

/// The error of a write that stopped short, or found no space. The blocks before `position` are
/// written as promised. Those from there on may hold anything, until all of `bytes` is written again.
#[derive(thiserror::Error)]
#[error("{cause}")]
pub struct Unwritten {
    pub position: u64,
    pub bytes: Vec<u8>,
    cause: io::Error,
}

impl Unwritten {
    /// For a write that did at least one block, and gave no reason for stopping.
    pub fn short(position: u64, bytes: Vec<u8>) -> io::Error {
        let cause = io::Error::new(io::ErrorKind::WriteZero, "only a part was written");
        Self::because(cause, position, bytes)
    }

    /// For a write that lacked space.
    pub fn because(cause: io::Error, position: u64, bytes: Vec<u8>) -> io::Error {
        let kind = cause.kind();
        let rest = Self {
            position,
            bytes,
            cause,
        };
        io::Error::new(kind, rest)
    }

    pub fn lacked_space(&self) -> bool {
        is_full(&self.cause)
    }

    pub fn write(&self, file: &dyn File) -> Task<io::Result<()>> {
        let mut fill = |out: &mut [u8]| out.copy_from_slice(&self.bytes);
        file.write(self.position, self.bytes.len(), &mut fill)
    }
}

impl std::fmt::Debug for Unwritten {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Self {
            position, cause, ..
        } = self;
        write!(f, "Unwritten from {position}: {cause:?}")
    }
}

/// Whether the disk or a quota had no room.
pub fn is_full(error: &io::Error) -> bool {
    matches!(
        error.kind(),
        io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded
    )
}

/// Carries a write on for as long as it only stops short.
pub async fn finish_write(file: &dyn File, mut write: Task<io::Result<()>>) -> io::Result<()> {
    loop {
        let Err(error) = write.await else {
            return Ok(());
        };
        match error.downcast::<Unwritten>()? {
            rest if rest.lacked_space() => return Err(rest.cause),
            rest => write = rest.write(file),
        }
    }
}

/// Carries on a read of `bytes` at `position` that gave `first`, until it has all or the file ends.
pub async fn finish_read(
    file: &dyn File,
    position: u64,
    bytes: usize,
    first: ReadBuffer,
) -> io::Result<ReadBuffer> {
    if first.len() == bytes {
        return Ok(first);
    }
    let there = file.size().await?.saturating_sub(position);
    let wanted = there.min(bytes as u64) as usize;
    if first.len() >= wanted {
        return Ok(first);
    }
    let mut all = first.to_vec();
    while all.len() < wanted {
        let had = all.len();
        let done = had - had % BLOCK_BYTES;
        all.truncate(done);
        all.extend_from_slice(&file.read(position + done as u64, bytes - done).await?);
        if all.len() <= had {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
    }
    Ok(Box::new(all))
}
