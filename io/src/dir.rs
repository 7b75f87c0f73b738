//! One lane's directory: the names of its files, their headers, and a bounded set of open handles.
//! Every error that leaves this module names its file.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::sync::Arc;
use std::{fmt, io};

use millrace_runtime::Task;
use millrace_runtime::disk::{Access, Disk, File, ReadBuffer, finish_read, finish_write};

use crate::api::LogOptions;
use crate::error::{Damage, DamageKind, IoError, JobError, OpenError, ReadError};
use crate::format::{BLOCK, FORMAT_VERSION, FileHeader, frame_header, padded};

const READ_HANDLES_MAX: usize = 64;
/// Such a run has about a million entries.
const RESIDENT_BLOCKS_MAX: usize = 4096;
/// The size of one background read or write: small, so that a flush never queues long behind it.
pub(crate) const BACKGROUND_IO_BYTES: usize = 256 << 10;

/// A file that a lane may own.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Name {
    /// Copy 0 or 1.
    Manifest(u64),
    Segment(u64),
    Run(u64),
    /// A run of the key index.
    Keys(u64),
    Checkpoint(u64),
    /// Number 0 is the reserve; number 1 only tests for free space.
    Reserve(u64),
    Torn(u64),
}

impl Name {
    pub fn number(self) -> u64 {
        self.parts().2
    }

    fn parts(self) -> (&'static str, [u8; 4], u64) {
        match self {
            Self::Manifest(number) => ("manifest", *b"MANI", number),
            Self::Segment(number) => ("segment", *b"SEGM", number),
            Self::Run(number) => ("run", *b"IRUN", number),
            Self::Keys(number) => ("keys", *b"KEYS", number),
            Self::Checkpoint(number) => ("checkpoint", *b"CKPT", number),
            Self::Reserve(number) => ("reserve", *b"RSRV", number),
            Self::Torn(number) => ("torn", *b"TORN", number),
        }
    }

    fn parse(text: &str) -> Option<Self> {
        let number = text.split_once('.')?.0.parse().ok()?;
        [
            Self::Manifest,
            Self::Segment,
            Self::Run,
            Self::Keys,
            Self::Checkpoint,
            Self::Reserve,
            Self::Torn,
        ]
        .into_iter()
        .map(|kind| kind(number))
        .find(|name| name.to_string() == text)
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (extension, _, number) = self.parts();
        write!(f, "{number:010}.{extension}")
    }
}

pub(crate) struct Dir {
    disk: Rc<dyn Disk>,
    pub path: PathBuf,
    store_id: u128,
    lane: u32,
    /// A run with more blocks than this keeps few of its fences in memory.
    pub resident_blocks_max: usize,
    /// The most recently used is last.
    readers: RefCell<VecDeque<(Name, Handle)>>,
}

fn io_error(operation: &'static str, file: PathBuf, cause: io::Error) -> IoError {
    IoError {
        operation,
        file,
        cause: Arc::new(cause),
    }
}

impl Dir {
    pub fn new(disk: Rc<dyn Disk>, path: PathBuf, store_id: u128, lane: u32) -> Self {
        Self {
            disk,
            path,
            store_id,
            lane,
            resident_blocks_max: RESIDENT_BLOCKS_MAX,
            readers: RefCell::default(),
        }
    }

    /// For a log that runs.
    pub fn with_options(disk: Rc<dyn Disk>, path: PathBuf, options: &LogOptions) -> Self {
        Self {
            resident_blocks_max: (options.memory_bytes >> 14).min(RESIDENT_BLOCKS_MAX),
            ..Self::new(disk, path, options.store_id, options.lane)
        }
    }

    pub fn path_of(&self, name: Name) -> PathBuf {
        self.path.join(name.to_string())
    }

    pub fn damage(&self, name: Name, position: u64, kind: DamageKind) -> Damage {
        Damage {
            file: self.path_of(name),
            position,
            kind,
        }
    }

    /// Makes the directory itself, durably.
    pub async fn make(&self) -> Result<(), IoError> {
        let made = self.disk.create_dir(&self.path).await;
        made.map_err(|cause| io_error("create", self.path.clone(), cause))?;
        let Some(parent) = self
            .path
            .parent()
            .filter(|parent| !parent.as_os_str().is_empty())
        else {
            return Ok(());
        };
        let synced = self.disk.sync_dir(parent).await;
        synced.map_err(|cause| io_error("sync", parent.to_owned(), cause))
    }

    /// The lane's own files, sorted. Others are left out, and so left alone.
    pub async fn list(&self) -> Result<Vec<Name>, IoError> {
        let listed = self.disk.list(&self.path).await;
        let texts = listed.map_err(|cause| io_error("list", self.path.clone(), cause))?;
        let mut names: Vec<_> = texts.iter().filter_map(|text| Name::parse(text)).collect();
        names.sort_unstable();
        Ok(names)
    }

    pub async fn create(&self, name: Name, access: Access) -> Result<Handle, IoError> {
        let path = self.path_of(name);
        match self.disk.create(&path, access).await {
            Ok(file) => Ok(Handle {
                file,
                path: Rc::new(path),
            }),
            Err(cause) => Err(io_error("create", path, cause)),
        }
    }

    pub async fn open(&self, name: Name, access: Access) -> Result<Handle, ReadError> {
        let path = self.path_of(name);
        match self.disk.open(&path, access).await {
            Ok(file) => Ok(Handle {
                file,
                path: Rc::new(path),
            }),
            Err(cause) if cause.kind() == io::ErrorKind::NotFound => {
                Err(self.damage(name, 0, DamageKind::Missing).into())
            }
            Err(cause) => Err(io_error("open", path, cause).into()),
        }
    }

    /// A handle for reading, which stays open for the next caller.
    pub async fn reader(&self, name: Name) -> Result<Handle, ReadError> {
        let handle = match self.forget(name) {
            Some(handle) => handle,
            None => self.open(name, Access::Read).await?,
        };
        self.forget(name);
        let mut readers = self.readers.borrow_mut();
        if readers.len() == READ_HANDLES_MAX {
            readers.pop_front();
        }
        readers.push_back((name, handle.clone()));
        Ok(handle)
    }

    fn forget(&self, name: Name) -> Option<Handle> {
        let mut readers = self.readers.borrow_mut();
        let at = readers.iter().rposition(|(open, _)| *open == name)?;
        readers.remove(at).map(|(_, handle)| handle)
    }

    /// Succeeds if the file is already gone.
    pub async fn remove(&self, name: Name) -> Result<(), IoError> {
        self.remove_by(name, <dyn Disk>::remove).await
    }

    /// See [`Disk::remove_gently`].
    pub async fn remove_gently(&self, name: Name) -> Result<(), IoError> {
        self.remove_by(name, <dyn Disk>::remove_gently).await
    }

    async fn remove_by(
        &self,
        name: Name,
        remove: impl FnOnce(&(dyn Disk + 'static), &Path) -> Task<io::Result<()>>,
    ) -> Result<(), IoError> {
        self.forget(name);
        let path = self.path_of(name);
        match remove(&*self.disk, &path).await {
            Err(cause) if cause.kind() != io::ErrorKind::NotFound => {
                Err(io_error("remove", path, cause))
            }
            _ => Ok(()),
        }
    }

    /// Removes all of the lane's files, the manifest durably first so that what is left never opens.
    pub async fn wipe(&self) -> Result<(), JobError> {
        let names = self.list().await?;
        let (manifests, others) =
            names.split_at(names.partition_point(|name| matches!(name, Name::Manifest(_))));
        for names in [manifests, others]
            .into_iter()
            .filter(|names| !names.is_empty())
        {
            for name in names {
                self.remove(*name).await?;
            }
            self.sync().await?;
        }
        Ok(())
    }

    /// The error for growth that the store's size limit forbids.
    pub fn over_limit(&self) -> IoError {
        io_error("grow", self.path.clone(), io::ErrorKind::StorageFull.into())
    }

    pub async fn sync(&self) -> Result<(), JobError> {
        let synced = self.disk.sync_dir(&self.path).await;
        synced.map_err(|cause| JobError::Sync(io_error("sync", self.path.clone(), cause)))
    }

    pub fn header(&self, name: Name, id: u64, nonce: u64) -> Vec<u8> {
        let (kind, store_id, lane) = (name.parts().1, self.store_id, self.lane);
        FileHeader {
            kind,
            version: FORMAT_VERSION,
            store_id,
            lane,
            id,
            nonce,
        }
        .encode()
    }

    /// Checks that `bytes` start a file of this kind, lane and format, and with this id if given.
    pub fn check_header(
        &self,
        name: Name,
        id: Option<u64>,
        bytes: &[u8],
    ) -> Result<FileHeader, OpenError> {
        let damaged = || self.damage(name, 0, DamageKind::Header);
        let header = FileHeader::decode(bytes).ok_or_else(damaged)?;
        let FileHeader {
            version,
            store_id,
            lane,
            ..
        } = header;
        if version > FORMAT_VERSION {
            return Err(OpenError::NewerFormat {
                file: self.path_of(name),
                version,
            });
        }
        if (store_id, lane) != (self.store_id, self.lane) {
            return Err(OpenError::Foreign {
                file: self.path_of(name),
                store_id,
                lane,
            });
        }
        if header.kind != name.parts().1 || id.is_some_and(|id| id != header.id) {
            return Err(damaged().into());
        }
        Ok(header)
    }
}

/// An open file that knows its name.
#[derive(Clone)]
pub(crate) struct Handle {
    pub file: Rc<dyn File>,
    path: Rc<PathBuf>,
}

impl Handle {
    pub fn error(&self, operation: &'static str, cause: io::Error) -> IoError {
        io_error(operation, self.path.to_path_buf(), cause)
    }

    pub async fn read(&self, position: u64, bytes: usize) -> Result<ReadBuffer, IoError> {
        let first = self.file.read(position, bytes).await;
        self.finish_read(position, bytes, first).await
    }

    /// Completes a read that the caller began on `file` itself.
    pub async fn finish_read(
        &self,
        position: u64,
        bytes: usize,
        first: io::Result<ReadBuffer>,
    ) -> Result<ReadBuffer, IoError> {
        let read = async { finish_read(&*self.file, position, bytes, first?).await };
        read.await.map_err(|cause| self.error("read", cause))
    }

    /// Reads from `start` up to `end` or the end of the file.
    pub async fn read_range(&self, start: u64, end: u64) -> Result<Vec<u8>, IoError> {
        let (mut bytes, position) = (Vec::new(), start / BLOCK * BLOCK);
        let wanted = end.saturating_sub(position) as usize;
        while bytes.len() < wanted {
            let step = padded(wanted - bytes.len()).min(1 << 20);
            let buffer = self.read(position + bytes.len() as u64, step).await?;
            bytes.extend_from_slice(&buffer);
            if buffer.len() < step {
                break;
            }
        }
        bytes.truncate(wanted);
        bytes.drain(..bytes.len().min((start - position) as usize));
        Ok(bytes)
    }

    /// Writes `bytes`, then zeros up to a block boundary.
    pub async fn write(&self, position: u64, bytes: &[u8]) -> Result<(), IoError> {
        let write = self.file.write(position, padded(bytes.len()), &mut |out| {
            out[..bytes.len()].copy_from_slice(bytes);
            out[bytes.len()..].fill(0);
        });
        let written = finish_write(&*self.file, write).await;
        written.map_err(|cause| self.error("write", cause))
    }

    pub async fn zero(&self, position: u64, bytes: usize) -> Result<(), IoError> {
        let write = self.file.write(position, bytes, &mut |out| out.fill(0));
        let written = finish_write(&*self.file, write).await;
        written.map_err(|cause| self.error("write", cause))
    }

    pub async fn allocate(&self, bytes: u64) -> Result<(), IoError> {
        self.file
            .allocate(bytes)
            .await
            .map_err(|cause| self.error("allocate", cause))
    }

    pub async fn size(&self) -> Result<u64, IoError> {
        self.file
            .size()
            .await
            .map_err(|cause| self.error("measure", cause))
    }

    pub async fn sync(&self) -> Result<(), JobError> {
        self.file
            .sync()
            .await
            .map_err(|cause| JobError::Sync(self.error("sync", cause)))
    }

    /// For a new file, which the caller must give up after an error. Nothing then depends on a
    /// failed sync, so a lack of space need not stop the log.
    pub async fn sync_new(&self) -> Result<(), JobError> {
        self.sync().await.map_err(|error| match error {
            JobError::Sync(error) if error.is_full() => JobError::Io(error),
            other => other,
        })
    }
}

/// Writes a new file from front to back.
pub(crate) struct Appender {
    handle: Handle,
    written_bytes: u64,
    buffer: Vec<u8>,
}

impl Appender {
    /// Starts the file with its header.
    pub async fn create(dir: &Dir, name: Name, id: u64, nonce: u64) -> Result<Self, IoError> {
        let handle = dir.create(name, Access::Write).await?;
        Ok(Self {
            handle,
            written_bytes: 0,
            buffer: dir.header(name, id, nonce),
        })
    }

    pub fn position(&self) -> u64 {
        self.written_bytes + self.buffer.len() as u64
    }

    pub fn pad_to_block(&mut self) {
        self.buffer.resize(padded(self.buffer.len()), 0);
    }

    pub async fn put(&mut self, mut bytes: &[u8]) -> Result<(), IoError> {
        while self.buffer.len() + bytes.len() >= BACKGROUND_IO_BYTES {
            let (head, rest) = bytes.split_at(BACKGROUND_IO_BYTES - self.buffer.len());
            self.buffer.extend_from_slice(head);
            self.handle.write(self.written_bytes, &self.buffer).await?;
            self.written_bytes += self.buffer.len() as u64;
            self.buffer.clear();
            bytes = rest;
        }
        self.buffer.extend_from_slice(bytes);
        Ok(())
    }

    pub async fn put_frame(&mut self, id: u64, payload: &[u8]) -> Result<(), IoError> {
        self.put(&frame_header(id, payload)).await?;
        self.put(payload).await
    }

    /// Makes the contents durable, though not yet the name. Returns the bytes before the padding.
    pub async fn finish(self) -> Result<u64, JobError> {
        if !self.buffer.is_empty() {
            self.handle.write(self.written_bytes, &self.buffer).await?;
        }
        self.handle.sync_new().await?;
        Ok(self.position())
    }
}
