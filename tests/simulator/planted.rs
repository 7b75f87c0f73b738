//! Bugs planted around the real code, to show that the simulator can fail. They live only here, so
//! no build of the broker can have them.

use std::io;
use std::path::Path;
use std::rc::Rc;

use millrace_runtime::Task;
use millrace_runtime::disk::{Access, Disk, File, ReadBuffer};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Planted {
    /// The lane answers as soon as it has accepted a batch, whatever the producer asked for.
    AckBeforeSync,
    /// A leader answers once the batch is on its own disk.
    AckBeforeReplication,
    /// The lane is not told that a producer is idempotent.
    NoDeduplication,
    /// Segments are opened without `O_DSYNC`.
    FlushWithoutDsync,
    /// A new file's directory is never synced.
    NoDirectorySync,
    /// A write that failed is taken for done.
    IgnoredWriteError,
    /// The lane is not told that a queue group is ordered.
    NoKeyOrder,
    /// A reader of committed records is given the aborted ones too.
    DirtyRead,
}

pub struct LyingDisk(pub Rc<dyn Disk>, pub Planted);

type Opening = Task<io::Result<Rc<dyn File>>>;

impl LyingDisk {
    fn access(&self, path: &Path, access: Access) -> Access {
        let is_segment = path.extension().is_some_and(|kind| kind == "segment");
        match (self.1, access) {
            (Planted::FlushWithoutDsync, Access::WriteDurably) if is_segment => Access::Write,
            _ => access,
        }
    }

    fn wrap(&self, opening: Opening) -> Opening {
        if self.1 != Planted::IgnoredWriteError {
            return opening;
        }
        Box::pin(async move { Ok(Rc::new(CarelessFile(opening.await?)) as Rc<dyn File>) })
    }
}

impl Disk for LyingDisk {
    fn create(&self, path: &Path, access: Access) -> Opening {
        self.wrap(self.0.create(path, self.access(path, access)))
    }

    fn open(&self, path: &Path, access: Access) -> Opening {
        self.wrap(self.0.open(path, self.access(path, access)))
    }

    fn rename(&self, from: &Path, to: &Path) -> Task<io::Result<()>> {
        self.0.rename(from, to)
    }

    fn remove(&self, path: &Path) -> Task<io::Result<()>> {
        self.0.remove(path)
    }

    fn list(&self, dir: &Path) -> Task<io::Result<Vec<String>>> {
        self.0.list(dir)
    }

    fn create_dir(&self, dir: &Path) -> Task<io::Result<()>> {
        self.0.create_dir(dir)
    }

    fn sync_dir(&self, dir: &Path) -> Task<io::Result<()>> {
        match self.1 {
            Planted::NoDirectorySync => Box::pin(async { Ok(()) }),
            _ => self.0.sync_dir(dir),
        }
    }
}

struct CarelessFile(Rc<dyn File>);

impl File for CarelessFile {
    fn write(
        &self,
        position: u64,
        bytes: usize,
        fill: &mut dyn FnMut(&mut [u8]),
    ) -> Task<io::Result<()>> {
        let write = self.0.write(position, bytes, fill);
        Box::pin(async move { write.await.or(Ok(())) })
    }

    fn read(&self, position: u64, bytes: usize) -> Task<io::Result<ReadBuffer>> {
        self.0.read(position, bytes)
    }

    fn sync(&self) -> Task<io::Result<()>> {
        self.0.sync()
    }

    fn allocate(&self, bytes: u64) -> Task<io::Result<()>> {
        self.0.allocate(bytes)
    }

    fn size(&self) -> Task<io::Result<u64>> {
        self.0.size()
    }
}
