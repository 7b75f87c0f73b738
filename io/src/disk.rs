//! The one way to reach files. All I/O is direct: positions and lengths are multiples of
//! [`BLOCK_BYTES`].
//!
//! Dropping a returned future does not stop an operation that has begun, and operations in flight
//! together complete in any order. A full disk is `ErrorKind::StorageFull`.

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
    /// Writes `bytes` bytes or fails. `fill` runs once, inside this call, and must set every byte
    /// of a buffer that holds old data.
    fn write(
        &self,
        position: u64,
        bytes: usize,
        fill: &mut dyn FnMut(&mut [u8]),
    ) -> Task<io::Result<()>>;
    /// Reads `bytes` bytes, or fewer where the file ends.
    fn read(&self, position: u64, bytes: usize) -> Task<io::Result<ReadBuffer>>;
    /// Makes the size, and every write that has completed, durable.
    fn sync(&self) -> Task<io::Result<()>>;
    /// Grows the file to at least `bytes` of reserved space, which reads as zeros. On ext4 and XFS
    /// this also waits for direct writes that a killed process left in flight.
    fn allocate(&self, bytes: u64) -> Task<io::Result<()>>;
    fn size(&self) -> Task<io::Result<u64>>;
}
