//! What a log's owner tells the cleaner about compaction, and how far the cleaner has got.

use std::pin::Pin;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::error::OwnerError;

/// How far one stream is to be compacted. Logs that hold the same entries and have carried out the
/// same bounds keep the same records.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Bounds {
    pub stream: u64,
    /// Of the records below this offset, only each key's last stays. None is in an open transaction.
    pub end_offset: u64,
    /// Below this offset tombstones go too, and the markers of transactions that have no record left.
    pub tombstone_end: u64,
}

/// How far one stream has been compacted.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Progress {
    /// Below this offset each key occurs once, and no record is aborted.
    pub clean_offset: u64,
    pub(crate) clean_bytes: u64,
    /// The first tombstone or marker below `clean_offset` that was too young to go.
    pub(crate) first_unexpired: Option<u64>,
    /// Whether any commit's marker is left below `clean_offset`.
    pub(crate) has_commits: bool,
}

/// One transaction's aborted records in one stream.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Abort {
    pub producer: i64,
    pub first_offset: u64,
    pub marker_offset: u64,
}

/// What an owner remembers of a stream's aborts.
#[derive(Clone, Debug, Default)]
pub struct Aborts {
    pub known: Vec<Abort>,
    /// The markers of all others are at or below this offset.
    pub forgotten_through: Option<u64>,
}

/// An entry's part in a transaction.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Plain,
    Transactional {
        producer: i64,
    },
    Marker {
        producer: i64,
        first_offset: u64,
        is_abort: bool,
    },
}

/// What compaction needs to know of one record.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RecordKey<'a> {
    pub offset: u64,
    /// A short one, or what stands for a long one.
    pub key: Option<&'a [u8]>,
    pub is_tombstone: bool,
}

/// What is left of an entry after compaction.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Retained {
    All,
    Nothing,
    /// New data for the entry. Its [`StreamPosition`](crate::StreamPosition) does not change.
    Part(Bytes),
}

/// An owner's work on one entry, which gives way between its steps.
pub type Paced<'a, T> = Pin<Box<dyn Future<Output = Result<T, OwnerError>> + 'a>>;

/// The part of an [`Owner`](crate::Owner) that compaction asks, which answers as of the last
/// applied entry.
pub trait Compactable {
    /// Sorted by stream.
    fn bounds(&self) -> Vec<Bounds>;
    fn aborts(&self, stream: u64) -> Aborts;
    fn role(&self, data: &[u8]) -> Role;
    /// Visits the records in an entry's data, in order.
    fn keys<'a>(&'a self, data: &'a [u8], visit: &'a mut dyn FnMut(RecordKey<'_>))
    -> Paced<'a, ()>;
    /// Drops the records of an entry that `keep` refuses.
    fn retain<'a>(
        &'a self,
        data: &'a [u8],
        keep: &'a mut dyn FnMut(RecordKey<'_>) -> bool,
    ) -> Paced<'a, Retained>;
}
