//! Millrace's commit log. It knows nothing of topics or protocols.
//!
//! A [`Log`] is one lane's Raft log and the store of its records at once: entries are written a
//! single time, in flushes that many streams share, and found again through a sorted index. It runs
//! on one core, over the host and the disk of `millrace-runtime`.
//! `docs/storage-format.md` describes its files.
//!
//! From the top down:
//!
//! - `log` is the handle, and `recovery` creates or opens one. `snapshot` and [`inspect`] copy,
//!   check and repair a lane.
//! - `read` holds the read paths, and `tasks` the background tasks. Both work on `shared`.
//! - `shared` is the state of an open log: the `writer`, the `index`, the `manifest` and `space`.
//! - `dir` reaches the files, and `format` defines their bytes.

pub mod inspect;

mod api;
mod builder;
mod checkpoint;
mod claims;
mod codec;
mod compaction;
mod copy;
mod dir;
mod error;
mod format;
mod in_order;
mod index;
mod large_flush;
mod limits;
mod liveness;
mod log;
mod manifest;
mod open_segment;
mod output;
mod owner;

mod read;
mod recovery;
mod scan;
mod shared;
mod signals;
mod snapshot;
mod space;
mod suffix;
mod tail;
mod tasks;
mod unapplied;
mod writer;

pub use api::{
    Backpressure, ENTRY_BYTES_MAX, Entry, Find, Found, HardState, LogOptions, Recovered,
    RecoveryCase, Stats, StreamPosition, TornTail, WriteId,
};
pub use compaction::{
    Abort, Aborts, Bounds, Compactable, Paced, Progress, RecordKey, Retained, Role,
};
pub use error::{Damage, DamageKind, Failure, IoError, OpenError, OwnerError, ReadError};
pub use format::FORMAT_VERSION;
pub use index::keys::row::{KeyRow, RowKind};
pub use liveness::{Compaction, Liveness, SIDE_STREAMS, StreamRule, UNORDERED_STREAMS};
pub use log::Log;
pub use owner::{Owner, StateSnapshot};
pub use read::merged::StreamRead;
pub use read::ranges::Scanned;
pub use read::traffic::{MEDIUM_READ_BYTES, SHORT_READ_BYTES};
pub use snapshot::{Export, Import, ImportError};
