//! Which entries the owner still wants. A stream is one sequence of offsets, such as a partition.

use serde::{Deserialize, Serialize};

use crate::api::Key;
use crate::codec;

/// A stream with this id or a higher one is live only while a [`Liveness`] lists it.
pub const SIDE_STREAMS: u64 = 1 << 60;

/// A stream with this id or a higher one may have its offsets applied in any order, each once, and
/// is read in the order of its offsets. It has no tail in memory, and no `Find`.
pub const UNORDERED_STREAMS: u64 = 1 << 61;

/// Marks a stream as compacted. The cleaner goes by [`Bounds`](crate::Bounds); release 0.1.0, which
/// may read this checkpoint during an upgrade, goes by these fields.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Compaction {
    /// How long after its append a tombstone must stay.
    pub tombstone_ms: u64,
    /// Records from here on may yet be taken back, so they supersede nothing for now.
    pub end_offset: u64,
}

/// What to keep of one stream.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct StreamRule {
    pub stream: u64,
    pub start_offset: u64,
    /// Only groups rewritten entries by expiry. Nothing is deleted because of it.
    pub retention_ms: Option<u64>,
    pub compaction: Option<Compaction>,
}

/// Which entries are still wanted. An entry is dead if it has no position, if its stream is not
/// listed and is a side stream or at most `stream_max`, or if it ends before its stream's
/// `start_offset`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Liveness {
    pub stream_max: u64,
    /// Sorted by stream.
    pub streams: Vec<StreamRule>,
    /// Also live: the entries of unlisted, unordered streams from one stream and offset through
    /// another. Sorted and disjoint.
    pub ranges: Vec<((u64, u64), (u64, u64))>,
}

impl Liveness {
    /// Appends it as postcard would, a slice at a time.
    pub(crate) async fn encode(&self, bytes: Vec<u8>) -> Vec<u8> {
        let bytes =
            codec::append_all(self.streams.iter(), codec::append(&self.stream_max, bytes)).await;
        codec::append_all(self.ranges.iter(), bytes).await
    }

    pub(crate) async fn decode(mut bytes: &[u8]) -> Option<Self> {
        Some(Self {
            stream_max: codec::take(&mut bytes)?,
            streams: codec::take_all(&mut bytes).await?,
            ranges: codec::take_all(&mut bytes).await?,
        })
    }

    /// The rule of a stream, if it is listed.
    pub fn rule(&self, stream: u64) -> Option<&StreamRule> {
        let at = self
            .streams
            .binary_search_by_key(&stream, |rule| rule.stream);
        at.ok().map(|at| &self.streams[at])
    }

    /// Whether the entry of `stream` that ends at `last_offset` may be dropped.
    pub fn is_dead(&self, stream: u64, last_offset: u64) -> bool {
        match self.rule(stream) {
            Some(rule) => last_offset < rule.start_offset,
            None if stream >= UNORDERED_STREAMS => {
                !self.has_range_in((stream, last_offset), (stream, last_offset))
            }
            None => stream <= self.stream_max || stream >= SIDE_STREAMS,
        }
    }

    /// Whether one of the live ranges has a key from `first` to `last`.
    pub(crate) fn has_range_in(&self, first: Key, last: Key) -> bool {
        let at = self.ranges.partition_point(|range| range.1 < first);
        self.ranges.get(at).is_some_and(|range| range.0 <= last)
    }

    /// Ranges that cover every key which is in one of these ranges and in none of `new`'s.
    pub(crate) fn ranges_lost(&self, new: &Self) -> impl Iterator<Item = (Key, Key)> {
        self.ranges.iter().filter_map(|&(first, last)| {
            let at = new.ranges.partition_point(|range| range.1 < last);
            let kept_from = new.ranges.get(at).map(|range| range.0);
            match kept_from.filter(|from| *from <= last) {
                Some(from) => (first < from).then_some((first, from)),
                None => Some((first, last)),
            }
        })
    }
}
