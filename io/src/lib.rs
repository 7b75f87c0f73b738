//! Millrace's commit log. It knows nothing of topics or protocols.
//!
//! A [`Log`] is one lane's Raft log and the store of its records at once: entries are written a
//! single time, in flushes that many streams share, and found again through a sorted index. It runs
//! on one core, over the host and the disk of `millrace-runtime`.
//! `docs/storage-format.md` describes its files.

pub mod inspect;

mod api;
mod builder;
mod checkpoint;
mod cleaner;
mod compaction;
mod dir;
mod error;
mod format;
mod in_order;
mod index;
mod log;
mod manifest;
mod output;
mod ranges;
mod read;
mod recovery;
mod scan;
mod shared;
mod snapshot;
mod space;
mod suffix;
mod tail;
mod unapplied;
mod writer;
mod zeroer;

pub use api::{
    Compaction, Cut, ENTRY_BYTES_MAX, Entry, Find, Found, Frozen, HardState, Liveness, LogOptions,
    Owner, OwnerError, Place, Recovered, RecoveryCase, Room, SIDE_STREAMS, Stats, StreamRule,
    UNORDERED_STREAMS, WriteId,
};
pub use compaction::{Abort, Aborts, Bounds, Compactable, Progress, RecordKey, Retained, Role};
pub use error::{Damage, DamageKind, Failure, IoError, OpenError, ReadError};
pub use format::FORMAT_VERSION;
pub use index::keys::{KeyRow, RowKind};
pub use log::Log;
pub use ranges::Scanned;
pub use snapshot::{Export, Import, ImportError};
