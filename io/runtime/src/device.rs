//! Opens files for direct I/O on a device that glommio cannot describe.
//!
//! glommio 0.9 looks a file's disk up in sysfs as `MAJOR:0`, and panics unless that is a whole disk.
//! NVMe disks and their partitions share one major number, so it may be any of them. The look-up
//! happens only as a [`DmaFile`] is opened. So one is opened on a file system in memory, and the
//! real file is then put behind its descriptor.

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use glommio::io::{DmaFile, OpenOptions};
use rustix::fs::{OFlags, fcntl_getfl, fcntl_setfl, fstatfs};

const STAND_IN: &str = "/dev/null";
/// What glommio reads of a disk.
const QUEUE_FILES: [&str; 8] = [
    "rotational",
    "minimum_io_size",
    "optimal_io_size",
    "logical_block_size",
    "physical_block_size",
    "max_sectors_kb",
    "max_segment_size",
    "write_cache",
];

/// Whether glommio can open `file` by itself. It blocks.
pub(crate) fn is_described(file: &Path) -> io::Result<bool> {
    let major = rustix::fs::major(file.metadata()?.dev());
    let disk = PathBuf::from(format!("/sys/dev/block/{major}:0"));
    let is_readable = |name: &&str| std::fs::read(disk.join("queue").join(name)).is_ok();
    Ok(match disk.canonicalize() {
        Ok(_) => QUEUE_FILES.iter().all(is_readable) && disk.join("slaves").read_dir().is_ok(),
        Err(error) => error.kind() == io::ErrorKind::NotFound,
    })
}

/// As [`OpenOptions::dma_open`]. The file never uses the polled ring.
pub(crate) async fn open_undescribed(
    options: &OpenOptions,
    path: &Path,
) -> glommio::Result<DmaFile, ()> {
    let (real, file) = (
        options.buffered_open(path).await?,
        DmaFile::open(STAND_IN).await?,
    );
    // SAFETY: `real` keeps the descriptor open until it is closed below.
    go_direct(unsafe { BorrowedFd::borrow_raw(real.as_raw_fd()) })?;
    // SAFETY: both descriptors are open and ours, and `file` has no request in flight.
    if unsafe { libc::dup3(real.as_raw_fd(), file.as_raw_fd(), libc::O_CLOEXEC) } < 0 {
        return Err(io::Error::last_os_error().into());
    }
    real.close().await?;
    Ok(file)
}

fn go_direct(file: BorrowedFd<'_>) -> io::Result<()> {
    // tmpfs has no direct I/O before Linux 6.6, and needs none.
    if fstatfs(file)?.f_type != libc::TMPFS_MAGIC as rustix::fs::FsWord {
        fcntl_setfl(file, fcntl_getfl(file)? | OFlags::DIRECT)?;
    }
    Ok(())
}
