//! What a read asks for, and what it gets.

use bytes::Bytes;
use millrace_model::Offset;
use millrace_model::batch::Batch;
use millrace_state::entry::{Change, Entry};
use millrace_state::partitions::Extent;
use millrace_state::producers::Producer;
use millrace_state::transactions::Visibility;
use millrace_state::{Error, LaneState, Placement};
use serde::{Deserialize, Serialize};

/// Where to read one partition from, and how much.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Want {
    pub place: Placement,
    pub offset: Offset,
    pub bytes_max: usize,
    /// A hint that saves reading far more than the caller will use.
    pub records_max: Option<u32>,
}

/// The most worth reading for a [`Want`], and how much that is likely to give.
#[derive(Clone, Copy)]
pub(super) struct Estimate {
    pub bytes_max: usize,
    pub likely: usize,
    /// Of an average record.
    pub record_bytes: usize,
    /// From the offset to the partition's end.
    pub backlog_bytes: usize,
}

impl Want {
    /// For an offset within `extent`, when the reader has `left` bytes for all its partitions.
    pub(super) fn estimate(&self, extent: &Extent, left: usize) -> Estimate {
        // The first is too low where compaction has left gaps.
        let record_bytes = (extent.bytes().div_ceil(extent.end - extent.start))
            .max(extent.end_bytes / extent.end.0) as usize;
        let bytes_of = |records: u64| record_bytes.saturating_mul(records as usize);
        // Twice the average, and room for the entries' own fields, so that the hint seldom cuts short.
        let hinted = |records: u32| bytes_of(2 * u64::from(records)).saturating_add(64 * 1024);
        let bytes_max = self
            .bytes_max
            .min(left)
            .min(self.records_max.map_or(usize::MAX, hinted));
        let backlog_bytes = bytes_of(extent.end - self.offset);
        Estimate {
            bytes_max,
            likely: backlog_bytes.min(bytes_max).max(record_bytes),
            record_bytes,
            backlog_bytes,
        }
    }
}

/// One stored record batch.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(into = "(Bytes, Visibility)", try_from = "(Bytes, Visibility)")]
pub struct Stored {
    /// The whole entry.
    data: Bytes,
    pub batch: Bytes,
    pub unpacked_bytes: Option<u32>,
    pub next_offset: Offset,
    pub visibility: Visibility,
}

impl Stored {
    /// Without a `state`, its fate is not looked up.
    pub fn new(data: Bytes, state: Option<&LaneState>) -> Result<Self, Error> {
        let (entry, body) = Entry::decode(&data).map_err(Error::damaged)?;
        let Change::Records(records) = entry.change else {
            return Err(Error::damaged(
                "the index names an entry that holds no records",
            ));
        };
        Ok(Self {
            next_offset: Offset(
                Batch::parse_exact(body)
                    .map_err(Error::damaged)?
                    .next_offset(),
            ),
            visibility: state.map_or(Visibility::Visible, |state| state.visibility(&records)),
            unpacked_bytes: records.unpacked_bytes,
            batch: data.slice(..body.len()),
            data,
        })
    }

    pub fn batch(&self) -> Batch<'_> {
        Batch::parse(&self.batch).expect("it parsed when it was read")
    }

    /// As the entry names it. A batch's header has no room for a Wire v2 producer.
    pub fn producer(&self) -> Producer<&str> {
        match Entry::decode(&self.data).map(|(entry, _)| entry.change) {
            Ok(Change::Records(records)) => records.producer,
            _ => Producer::Anonymous,
        }
    }

    /// Its size in a reply.
    pub(super) fn served_bytes(&self) -> usize {
        self.unpacked_bytes
            .map_or(self.batch.len(), |bytes| bytes as usize)
    }
}

/// What was read from one partition.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Page {
    pub extent: Extent,
    /// Whole batches. The first may begin before the offset asked for.
    pub batches: Vec<Stored>,
    /// Where the next read starts. With no batches it still passes offsets that compaction emptied,
    /// or that the reader's isolation hides.
    pub next_offset: Offset,
}

/// What is left of a request's bytes, as it goes from lane to lane.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Allowance {
    /// What the client still wants.
    pub wanted: usize,
    /// Until a batch is taken, the most that the first may have whatever the client wants.
    pub first_max: Option<usize>,
    /// Set if the first batch is larger than that, or is likely to be, to its size.
    pub needed: Option<usize>,
    pub taken: usize,
}

impl Allowance {
    /// With this a read gives only extents.
    pub(super) const NONE: Self = Self {
        wanted: 0,
        first_max: None,
        needed: None,
        taken: 0,
    };

    pub(super) fn take(&mut self, bytes: usize, partition_left: usize) -> bool {
        match self.first_max {
            _ if self.needed.is_some() => return false,
            Some(first_max) if bytes > first_max => {
                self.needed = Some(bytes);
                return false;
            }
            None if bytes > self.wanted.min(partition_left) => return false,
            _ => {}
        }
        self.first_max = None;
        self.wanted = self.wanted.saturating_sub(bytes);
        self.taken += bytes;
        true
    }

    pub(super) fn is_spent(&self) -> bool {
        self.needed.is_some() || (self.first_max.is_none() && self.wanted == 0)
    }
}

/// A page for each want, and the allowance after them.
pub type Pages = (Vec<Result<Page, Error>>, Allowance);

impl From<Stored> for (Bytes, Visibility) {
    fn from(stored: Stored) -> Self {
        (stored.data, stored.visibility)
    }
}

impl TryFrom<(Bytes, Visibility)> for Stored {
    type Error = Error;

    fn try_from((data, visibility): (Bytes, Visibility)) -> Result<Self, Error> {
        Ok(Self {
            visibility,
            ..Self::new(data, None)?
        })
    }
}
