//! The real [`Host`] and [`Disk`], on the glommio executor of the calling thread.

use std::future::Future;
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::rc::Rc;
use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

use glommio::io::{Directory, DmaFile, OpenOptions};
use glommio::{GlommioError, timer::Timer};

use crate::device;
use crate::disk::{Access, BLOCK_BYTES, Disk, File, ReadBuffer, Unwritten, is_full};
use crate::host::{Class, Host, Task};
pub use crate::linger::PolledStream;
pub use crate::scheduler::{Activity, PREEMPT_NEVER, Stall, activity, drop_tasks};
use crate::scheduler::{end_turn, spawn};

/// A write this large ends the turn, so that it is submitted without waiting for other tasks.
const URGENT_BYTES_MIN: usize = 64 << 10;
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

    fn wall_ms(&self) -> i64 {
        let since_epoch = SystemTime::now().duration_since(UNIX_EPOCH);
        since_epoch.map_or(0, |time| time.as_millis() as i64)
    }

    fn random(&self) -> u64 {
        // Each `RandomState` is SipHash under a new secret key.
        std::hash::BuildHasher::hash_one(&std::hash::RandomState::new(), self.now())
    }

    fn sleep(&self, duration: Duration) -> Task<()> {
        let timer = Timer::new(duration);
        Box::pin(async move {
            timer.await;
        })
    }

    fn spawn(&self, task: Task<()>) {
        spawn(Class::Request, task);
    }

    fn spawn_in(&self, class: Class, task: Task<()>) {
        spawn(class, task);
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
pub struct UringDisk {
    /// Whether glommio can look up every device in use. See `device.rs`.
    is_described: bool,
}

impl UringDisk {
    /// `probes` names one file with a written block on each device that will be used.
    ///
    /// glommio puts a device on its polled ring if it can read the first file that a thread opens
    /// there. On that ring an executor cannot sleep, some kernels refuse every read, and others,
    /// such as 6.1, retry for ever a request that the device must split. So the probes are opened
    /// for writing alone, unless the store is read-only.
    pub async fn new(probes: &[&Path]) -> io::Result<Self> {
        use io::ErrorKind::{PermissionDenied, ReadOnlyFilesystem};
        for probe in probes {
            if !device::is_described(probe)? {
                return Ok(Self {
                    is_described: false,
                });
            }
        }
        for probe in probes {
            let unreadable = OpenOptions::new().write(true).dma_open(probe).await;
            let file = match unreadable.map_err(os_error) {
                Err(error) if matches!(error.kind(), PermissionDenied | ReadOnlyFilesystem) => {
                    DmaFile::open(probe).await.map_err(os_error)?
                }
                file => file?,
            };
            file.close().await.map_err(os_error)?;
        }
        Ok(Self { is_described: true })
    }

    fn open_file(
        &self,
        path: &Path,
        access: Access,
        create: bool,
    ) -> Task<io::Result<Rc<dyn File>>> {
        let mut options = OpenOptions::new();
        options.read(true).write(access != Access::Read);
        options.create(create).truncate(create);
        if access == Access::WriteDurably {
            options.custom_flags(libc::O_DSYNC);
        }
        let (path, is_described) = (path.to_owned(), self.is_described);
        operation(async move {
            let file = match is_described {
                true => options.dma_open(path).await?,
                false => device::open_undescribed(&options, &path).await?,
            };
            Ok(Rc::new(UringFile(Rc::new(file))) as Rc<dyn File>)
        })
    }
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
    Box::pin(async move { future.await.map_err(os_error) })
}

impl Disk for UringDisk {
    fn create(&self, path: &Path, access: Access) -> Task<io::Result<Rc<dyn File>>> {
        self.open_file(path, access, true)
    }

    fn open(&self, path: &Path, access: Access) -> Task<io::Result<Rc<dyn File>>> {
        self.open_file(path, access, false)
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
                Timer::new(REMOVAL_REST_MAX.min(2 * began.elapsed())).await;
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
    Box::pin(async move { glommio::executor().spawn_blocking(work).await })
}

struct UringFile(Rc<DmaFile>);

impl File for UringFile {
    fn write(
        &self,
        position: u64,
        bytes: usize,
        fill: &mut dyn FnMut(&mut [u8]),
    ) -> Task<io::Result<()>> {
        let file = self.0.clone();
        let mut buffer = file.alloc_dma_buffer(bytes);
        fill(buffer.as_bytes_mut());
        let buffer = Rc::new(buffer);
        Box::pin(async move {
            if bytes >= URGENT_BYTES_MIN {
                end_turn();
            }
            let written = file.write_rc_at(buffer.clone(), position).await;
            let rest = |done: usize| buffer.as_bytes()[done..].to_vec();
            match written.map_err(os_error) {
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
        let file = self.0.clone();
        operation(async move {
            Ok(Box::new(file.read_at_aligned(position, bytes).await?) as ReadBuffer)
        })
    }

    fn sync(&self) -> Task<io::Result<()>> {
        let file = self.0.clone();
        operation(async move { file.fdatasync().await })
    }

    fn allocate(&self, bytes: u64) -> Task<io::Result<()>> {
        let file = self.0.clone();
        operation(async move { file.pre_allocate(bytes, false).await })
    }

    fn size(&self) -> Task<io::Result<u64>> {
        // glommio asks by path, which is wrong after a rename. An open inode is in memory.
        // SAFETY: `self.0` keeps the descriptor open for the whole call.
        let descriptor = unsafe { BorrowedFd::borrow_raw(self.0.as_raw_fd()) };
        let size = rustix::fs::fstat(descriptor).map(|stat| stat.st_size as u64);
        Box::pin(std::future::ready(size.map_err(io::Error::from)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn files_stay_off_the_polled_ring() {
        let dir = tempfile::tempdir().unwrap();
        let [probe, log] = ["probe", "log"].map(|name| dir.path().join(name));
        // On every kernel and device, reading an empty file would choose that ring.
        std::fs::write(&probe, []).unwrap();
        let builder = glommio::LocalExecutorBuilder::default().preempt_timer(PREEMPT_NEVER);
        builder.make().unwrap().run(async {
            let disk = UringDisk::new(&[&probe]).await.unwrap();
            let file = disk.create(&log, Access::WriteDurably).await.unwrap();
            let bytes = 8 << 20;
            file.write(0, bytes, &mut |it| it.fill(7)).await.unwrap();
            assert!(file.read(0, bytes).await.unwrap()[..] == vec![7; bytes]);
            let polled = glommio::executor().io_stats().poll_ring;
            assert_eq!((polled.file_reads().0, polled.file_writes().0), (0, 0));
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
            let disk = UringDisk::new(&[]).await.unwrap();
            for path in [&alone, &linked] {
                disk.remove_gently(path).await.unwrap();
                let again = disk.remove_gently(path).await;
                assert_eq!(again.unwrap_err().kind(), io::ErrorKind::NotFound);
            }
        });
        assert_eq!(copy.metadata().unwrap().len(), bytes);
    }
}
