//! The real [`Host`] and [`Disk`], on the glommio executor of the calling thread.

use std::future::Future;
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::rc::Rc;
use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

use glommio::GlommioError;
use glommio::io::{BufferedFile, Directory, DmaBuffer, OpenOptions};
use rustix::fs::{OFlags, fcntl_getfl, fcntl_setfl, fstatfs};

use crate::disk::{Access, BLOCK_BYTES, Disk, File, ReadBuffer, Unwritten, is_full};
use crate::host::{Class, Host, Task};
use crate::reactor::{Reactor, Transfer};
pub use crate::scheduler::{Activity, PREEMPT_NEVER, Stall, activity, drop_tasks, set_spin};
use crate::scheduler::{reactor, spawn, start_reactor, with_backstop};

/// Longer sleeps are cut to this, so that their ends fit an `Instant`.
const SLEEP_MAX: Duration = Duration::from_secs(100 * 365 * 24 * 3600);
const REMOVAL_STEP_BYTES: u64 = 4 << 20;
const REMOVAL_REST_MAX: Duration = Duration::from_millis(10);

/// The clocks and tasks of the executor that runs the calling thread.
pub struct UringHost {
    epoch: Instant,
}

impl UringHost {
    /// Every core of a process must be given the same `epoch`.
    pub fn new(epoch: Instant) -> Self {
        Self { epoch }
    }
}

impl Host for UringHost {
    fn now(&self) -> Duration {
        self.epoch.elapsed()
    }

    fn recent(&self) -> Duration {
        crate::pace::checked_at().map_or_else(|| self.now(), |at| at - self.epoch)
    }

    fn wall_ms(&self) -> i64 {
        let since_epoch = SystemTime::now().duration_since(UNIX_EPOCH);
        since_epoch.map_or(0, |time| time.as_millis() as i64)
    }

    fn random(&self) -> u64 {
        // Each `RandomState` is SipHash under a new secret key.
        std::hash::BuildHasher::hash_one(&std::hash::RandomState::new(), self.now())
    }

    fn sleep(&self, duration: Duration) -> Task<()> {
        Box::pin(sleep(duration))
    }

    fn spawn(&self, task: Task<()>) {
        spawn(Class::Request, task);
    }

    fn spawn_in(&self, class: Class, task: Task<()>) {
        spawn(class, task);
    }
}

fn sleep(duration: Duration) -> impl Future<Output = ()> {
    let deadline = Instant::now() + duration.min(SLEEP_MAX);
    async move {
        let reactor = reactor();
        reactor.timers.wait_until(deadline, &reactor.changed).await;
    }
}

/// Sets a socket option, named by its level and number, that neither std nor rustix has.
pub fn set_socket_option(
    socket: &impl AsRawFd,
    (level, name): (libc::c_int, libc::c_int),
    value: libc::c_int,
) -> io::Result<()> {
    let (pointer, bytes) = ((&raw const value).cast(), size_of_val(&value));
    // SAFETY: the call only reads `value`, whose size it is given.
    match unsafe { libc::setsockopt(socket.as_raw_fd(), level, name, pointer, bytes as _) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}

/// Files through io_uring, with direct I/O.
pub struct UringDisk(());

impl UringDisk {
    /// Starts the reactor of the calling thread's executor, or fails for want of descriptors or memory.
    pub fn new() -> io::Result<Self> {
        start_reactor().map(|_| Self(()))
    }
}

/// Not as glommio's `DmaFile`, which looks its device up in sysfs, and panics on some.
fn open_file(path: &Path, access: Access, create: bool) -> Task<io::Result<Rc<dyn File>>> {
    let mut options = OpenOptions::new();
    options.read(true).write(access != Access::Read);
    options.create(create).truncate(create);
    if access == Access::WriteDurably {
        options.custom_flags(libc::O_DSYNC);
    }
    let path = path.to_owned();
    operation(async move {
        let file = UringFile {
            file: Rc::new(options.buffered_open(path).await?),
            reactor: reactor(),
            access,
        };
        file.go_direct()?;
        Ok(Rc::new(file) as Rc<dyn File>)
    })
}

/// Keeps the error number, from which callers tell a full disk.
fn os_error(error: GlommioError<()>) -> io::Error {
    match error {
        GlommioError::IoError(source) | GlommioError::EnhancedIoError { source, .. } => source,
        other => other.into(),
    }
}

fn operation<T>(
    future: impl Future<Output = glommio::Result<T, ()>> + 'static,
) -> Task<io::Result<T>> {
    Box::pin(async move { in_glommio(future).await.map_err(os_error) })
}

async fn in_glommio<T>(operation: impl Future<Output = T>) -> T {
    reactor().in_glommio(with_backstop(operation)).await
}

impl Disk for UringDisk {
    fn create(&self, path: &Path, access: Access) -> Task<io::Result<Rc<dyn File>>> {
        open_file(path, access, true)
    }

    fn open(&self, path: &Path, access: Access) -> Task<io::Result<Rc<dyn File>>> {
        open_file(path, access, false)
    }

    fn rename(&self, from: &Path, to: &Path) -> Task<io::Result<()>> {
        let (from, to) = (from.to_owned(), to.to_owned());
        blocking(move || std::fs::rename(from, to))
    }

    fn remove(&self, path: &Path) -> Task<io::Result<()>> {
        let path = path.to_owned();
        blocking(move || std::fs::remove_file(path))
    }

    /// A file system mounted with `discard` trims what a file frees there and then. For a whole
    /// segment that can hold every write to the device up for seconds.
    fn remove_gently(&self, path: &Path) -> Task<io::Result<()>> {
        let path = path.to_owned();
        Box::pin(async move {
            let unlinked = blocking(move || {
                let file = std::fs::File::options().write(true).open(&path)?;
                std::fs::remove_file(path)?;
                // Shortening a file that has another name would destroy somebody's copy.
                let own = file.metadata().ok().filter(|it| it.nlink() == 0);
                io::Result::Ok(own.map(|it| (file, it.len())))
            });
            let mut left = unlinked.await?;
            while let Some((file, bytes)) = left {
                let (began, bytes) = (Instant::now(), bytes.saturating_sub(REMOVAL_STEP_BYTES));
                // After an error, closing the file frees the rest.
                let shorten =
                    move || (bytes > 0 && file.set_len(bytes).is_ok()).then_some((file, bytes));
                left = blocking(shorten).await;
                sleep(REMOVAL_REST_MAX.min(2 * began.elapsed())).await;
            }
            Ok(())
        })
    }

    fn list(&self, dir: &Path) -> Task<io::Result<Vec<String>>> {
        let dir = dir.to_owned();
        blocking(move || {
            let mut names = std::fs::read_dir(dir)?
                .map(|entry| Ok(entry?.file_name().to_string_lossy().into_owned()))
                .collect::<io::Result<Vec<String>>>()?;
            names.sort();
            Ok(names)
        })
    }

    fn create_dir(&self, dir: &Path) -> Task<io::Result<()>> {
        let dir = dir.to_owned();
        blocking(move || match std::fs::create_dir(&dir) {
            Err(_) if dir.is_dir() => Ok(()),
            result => result,
        })
    }

    fn sync_dir(&self, dir: &Path) -> Task<io::Result<()>> {
        let dir = dir.to_owned();
        operation(async move {
            let directory = Directory::open(dir).await?;
            directory.sync().await?;
            directory.close().await
        })
    }
}

fn blocking<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> Task<T> {
    Box::pin(async move { in_glommio(glommio::executor().spawn_blocking(work)).await })
}

struct UringFile {
    file: Rc<BufferedFile>,
    reactor: Rc<Reactor>,
    access: Access,
}

/// The bytes that a read gave.
struct Filled(DmaBuffer, usize);

impl std::ops::Deref for Filled {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.0.as_bytes()[..self.1]
    }
}

impl UringFile {
    fn descriptor(&self) -> BorrowedFd<'_> {
        // SAFETY: `self.file` keeps the descriptor open for as long as it is borrowed.
        unsafe { BorrowedFd::borrow_raw(self.file.as_raw_fd()) }
    }

    fn go_direct(&self) -> io::Result<()> {
        let file = self.descriptor();
        // tmpfs has no direct I/O before Linux 6.6, and needs none.
        if fstatfs(file)?.f_type == libc::TMPFS_MAGIC as rustix::fs::FsWord {
            return Ok(());
        }
        fcntl_setfl(file, fcntl_getfl(file)? | OFlags::DIRECT).map_err(|_| {
            io::Error::new(
                io::ErrorKind::Unsupported,
                "its file system does not allow direct I/O",
            )
        })
    }
}

impl File for UringFile {
    fn write(
        &self,
        position: u64,
        bytes: usize,
        fill: &mut dyn FnMut(&mut [u8]),
    ) -> Task<io::Result<()>> {
        let mut buffer = glommio::allocate_dma_buffer(bytes);
        fill(buffer.as_bytes_mut());
        let transfer = match self.access {
            Access::WriteDurably => Transfer::Flush,
            Access::Read | Access::Write => Transfer::Write,
        };
        let (file, reactor) = (self.file.clone(), self.reactor.clone());
        Box::pin(async move {
            let (written, buffer) = reactor.transfer(transfer, file, position, buffer).await;
            let rest = |done: usize| buffer.as_bytes()[done..].to_vec();
            match written {
                Ok(written) if written == bytes => Ok(()),
                Ok(written @ BLOCK_BYTES..) => {
                    let done = written - written % BLOCK_BYTES;
                    Err(Unwritten::short(position + done as u64, rest(done)))
                }
                // Not even a block fitted.
                Ok(_) => Err(Unwritten::because(
                    io::ErrorKind::StorageFull.into(),
                    position,
                    rest(0),
                )),
                Err(error) if is_full(&error) => Err(Unwritten::because(error, position, rest(0))),
                Err(error) => Err(error),
            }
        })
    }

    fn read(&self, position: u64, bytes: usize) -> Task<io::Result<ReadBuffer>> {
        let (file, reactor) = (self.file.clone(), self.reactor.clone());
        Box::pin(async move {
            if bytes == 0 {
                return Ok(Box::new(Vec::new()) as ReadBuffer);
            }
            let buffer = glommio::allocate_dma_buffer(bytes);
            let (read, buffer) = reactor
                .transfer(Transfer::Read, file, position, buffer)
                .await;
            Ok(Box::new(Filled(buffer, read?)))
        })
    }

    fn sync(&self) -> Task<io::Result<()>> {
        let file = self.file.clone();
        operation(async move { file.fdatasync().await })
    }

    fn allocate(&self, bytes: u64) -> Task<io::Result<()>> {
        let file = self.file.clone();
        operation(async move { file.pre_allocate(bytes, false).await })
    }

    fn size(&self) -> Task<io::Result<u64>> {
        // glommio asks by path, which is wrong after a rename. An open inode is in memory.
        let size = rustix::fs::fstat(self.descriptor()).map(|stat| stat.st_size as u64);
        Box::pin(std::future::ready(size.map_err(io::Error::from)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn more_transfers_than_the_ring_holds_all_complete_and_dropped_ones_land() {
        let dir = tempfile::tempdir().unwrap();
        let builder = glommio::LocalExecutorBuilder::default().preempt_timer(PREEMPT_NEVER);
        builder.make().unwrap().run(async {
            let (disk, path) = (UringDisk::new().unwrap(), dir.path().join("log"));
            let file = disk.create(&path, Access::WriteDurably).await.unwrap();
            let position = |block: usize| (block * BLOCK_BYTES) as u64;
            let write =
                |block| file.write(position(block), BLOCK_BYTES, &mut |it| it.fill(block as u8));
            assert!(
                crate::join_all((0..300).map(write))
                    .await
                    .iter()
                    .all(Result::is_ok)
            );
            let reads = (0..300).map(|block| file.read(position(block), BLOCK_BYTES));
            for (block, read) in crate::join_all(reads).await.into_iter().enumerate() {
                assert!(read.unwrap()[..] == [block as u8; BLOCK_BYTES]);
            }
            assert_eq!(
                file.read(position(299), 2 * BLOCK_BYTES)
                    .await
                    .unwrap()
                    .len(),
                BLOCK_BYTES
            );

            assert!(futures_lite::future::poll_once(write(300)).await.is_none());
            drop(file);
            while reactor().ring.is_flushing() {
                sleep(Duration::from_millis(1)).await;
            }
            assert!(std::fs::read(path).unwrap()[300 * BLOCK_BYTES..] == [44; BLOCK_BYTES]);
            drop_tasks();
        });
    }

    #[test]
    fn a_gentle_removal_frees_a_file_and_spares_one_that_has_another_name() {
        let dir = tempfile::tempdir().unwrap();
        let [alone, linked, copy] = ["alone", "linked", "copy"].map(|name| dir.path().join(name));
        let bytes = 3 * REMOVAL_STEP_BYTES;
        for path in [&alone, &linked] {
            std::fs::File::create(path).unwrap().set_len(bytes).unwrap();
        }
        std::fs::hard_link(&linked, &copy).unwrap();
        let builder = glommio::LocalExecutorBuilder::default().preempt_timer(PREEMPT_NEVER);
        builder.make().unwrap().run(async {
            let disk = UringDisk::new().unwrap();
            for path in [&alone, &linked] {
                disk.remove_gently(path).await.unwrap();
                let again = disk.remove_gently(path).await;
                assert_eq!(again.unwrap_err().kind(), io::ErrorKind::NotFound);
            }
        });
        assert_eq!(copy.metadata().unwrap().len(), bytes);
    }
}
