//! What can go wrong with a log's files.

use std::io;
use std::path::PathBuf;
use std::sync::Arc;

use crate::format::FORMAT_VERSION;

/// The disk refused an operation.
#[derive(Clone, Debug, thiserror::Error)]
#[error("cannot {operation} {}: {cause}", file.display())]
pub struct IoError {
    pub operation: &'static str,
    pub file: PathBuf,
    pub cause: Arc<io::Error>,
}

impl IoError {
    /// Whether the disk or a quota had no room.
    pub fn is_full(&self) -> bool {
        millrace_runtime::disk::is_full(&self.cause)
    }
}

/// Which part of a file is not as it was written.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum DamageKind {
    #[error("the file is missing")]
    Missing,
    #[error("the file's header is not valid")]
    Header,
    #[error("a flush that was durable is not valid")]
    Flush,
    #[error("an entry fails its checksum")]
    Entry,
    #[error("a part of the index is not valid")]
    Index,
    #[error("the contents fail their checksum")]
    Contents,
}

/// Bytes that were durable have changed or gone.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{} is damaged at byte {position}: {kind}", file.display())]
pub struct Damage {
    pub file: PathBuf,
    pub position: u64,
    pub kind: DamageKind,
}

/// A write or a sync failed, so the log takes no more. What it covered may or may not be on
/// disk: open the log again to find out.
#[derive(Clone, Debug, thiserror::Error)]
#[error("the log has stopped: {0}")]
pub struct Failure(pub IoError);

/// Why a log did not open.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum OpenError {
    /// Opening again may work.
    #[error(transparent)]
    Io(#[from] IoError),
    /// The lane needs a repair, or a copy from a replica.
    #[error(transparent)]
    Damaged(#[from] Damage),
    #[error(
        "{} has format version {version}, and this release reads up to {FORMAT_VERSION}",
        file.display()
    )]
    NewerFormat { file: PathBuf, version: u32 },
    #[error("{} belongs to lane {lane} of store {store_id:032x}", file.display())]
    Foreign {
        file: PathBuf,
        store_id: u128,
        lane: u32,
    },
    /// The bytes are as they were written, but the owner does not understand them.
    #[error("cannot load {} at entry {index}: {cause}", file.display())]
    Owner {
        file: PathBuf,
        index: u64,
        cause: OwnerError,
    },
}

/// Why a read failed. The log carries on.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum ReadError {
    /// Reading again may work.
    #[error(transparent)]
    Io(#[from] IoError),
    #[error(transparent)]
    Damaged(#[from] Damage),
}

/// Why a background job ended early.
#[derive(Debug, thiserror::Error)]
pub(crate) enum JobError {
    /// Nothing listed in the manifest changed, so the job can run again.
    #[error(transparent)]
    Io(#[from] IoError),
    #[error(transparent)]
    Damaged(Damage),
    /// A sync failed: the log must stop.
    #[error(transparent)]
    Sync(IoError),
    #[error("the log is closing")]
    Halted,
}

impl From<ReadError> for OpenError {
    fn from(error: ReadError) -> Self {
        match error {
            ReadError::Io(error) => Self::Io(error),
            ReadError::Damaged(damage) => Self::Damaged(damage),
        }
    }
}

impl From<JobError> for OpenError {
    fn from(error: JobError) -> Self {
        match error {
            JobError::Io(error) | JobError::Sync(error) => Self::Io(error),
            JobError::Damaged(damage) => Self::Damaged(damage),
            JobError::Halted => unreachable!("nothing can close a log that is not open"),
        }
    }
}

impl From<ReadError> for JobError {
    fn from(error: ReadError) -> Self {
        match error {
            ReadError::Io(error) => Self::Io(error),
            ReadError::Damaged(damage) => Self::Damaged(damage),
        }
    }
}

/// Why the owner could not use some bytes.
pub type OwnerError = Box<dyn std::error::Error + Send + Sync>;
