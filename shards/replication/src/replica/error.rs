//! Why a replica fails.

use std::path::PathBuf;

use millrace_io::{ImportError, OpenError};
use millrace_state::Error;

/// Why a replica cannot open, or takes no more writes.
#[derive(Debug, thiserror::Error)]
pub enum ReplicaError {
    #[error(transparent)]
    Open(#[from] OpenError),
    #[error(transparent)]
    Write(#[from] millrace_io::Failure),
    #[error(transparent)]
    Import(#[from] ImportError),
    #[error(transparent)]
    Record(#[from] std::io::Error),
    #[error("the store is damaged: {0:?} is missing")]
    Missing(PathBuf),
    #[error("entry {index} cannot be applied: {reason}")]
    Entry { index: u64, reason: String },
    #[error("the Raft log is inconsistent: {0}")]
    Raft(#[from] raft::Error),
    #[error("its leader did not send a copy: {0}")]
    Copy(#[from] Error),
}

impl ReplicaError {
    /// Whether the files are sound and this release is too old for them, so they must be left alone.
    pub(crate) fn is_from_newer_release(&self) -> bool {
        match self {
            Self::Open(error) => !matches!(error, OpenError::Damaged(_) | OpenError::Io(_)),
            Self::Record(error) => error.kind() == std::io::ErrorKind::Unsupported,
            _ => false,
        }
    }

    /// Whether the host failed, and the files may be sound.
    pub(crate) fn is_transient(&self) -> bool {
        match self {
            Self::Open(error) => matches!(error, OpenError::Io(_)),
            Self::Record(error) => error.kind() != std::io::ErrorKind::InvalidData,
            _ => false,
        }
    }

    pub(crate) fn is_copy_too_large(&self) -> bool {
        matches!(self, Self::Import(ImportError::Io(error)) if error.is_full())
    }
}
