//! What is known in memory of each stream's end: the index items that no run has yet, and the data
//! of the latest entries.
//!
//! Checkpoints bound the items. The data has a bound in bytes, and the oldest goes first.

use std::cell::Cell;
use std::collections::{BTreeMap, VecDeque};
use std::ops::RangeInclusive;

use bytes::Bytes;

use super::item::Item;
use crate::api::{Key, StreamPosition};
use crate::format::{NUMBER_MAX, Position};
use crate::liveness::{Liveness, UNORDERED_STREAMS};

/// What caching an entry costs beyond its data.
const CACHED_OVERHEAD_BYTES: usize = 128;
/// The cache's limit while nobody reads, so that the writer reuses memory that is still in the
/// CPU's cache.
const UNREAD_BYTES_MAX: usize = 1 << 20;
/// What a stream takes here with no items and no data. Such streams may take as much as the cache.
/// One that is kept has its next entry read from memory.
const IDLE_STREAM_BYTES: usize = 320;

#[derive(Default)]
struct StreamTail {
    items: Vec<Item>,
    /// By last offset.
    cached: VecDeque<(u64, Bytes)>,
    /// Every entry that ends at or after this offset is in `cached`.
    cached_from: u64,
}

pub(crate) struct Recent {
    streams: BTreeMap<u64, StreamTail>,
    /// The items of the streams whose offsets come in any order.
    unordered: BTreeMap<Key, Item>,
    pub items: usize,
    /// Of the latest item. Entries are applied in the order that they lie in.
    pub last_position: Position,
    /// The runs have the items up to here, which are about to be pruned.
    pub written_through: Position,
    /// Each cached entry and its cost, oldest first.
    cache_order: VecDeque<(Key, usize)>,
    cache_bytes: usize,
    cache_bytes_max: usize,
    /// What has been cached since anyone last tried to read.
    unread_bytes: Cell<usize>,
}

impl Recent {
    pub fn new(cache_bytes_max: usize) -> Self {
        Self {
            streams: BTreeMap::new(),
            unordered: BTreeMap::new(),
            items: 0,
            last_position: Position::default(),
            written_through: Position::default(),
            cache_order: VecDeque::new(),
            cache_bytes: 0,
            cache_bytes_max,
            unread_bytes: Cell::new(0),
        }
    }

    /// Whether an item at this place may be inserted next.
    pub fn admits(&self, place: &StreamPosition) -> bool {
        place.stream.max(place.last_offset) < NUMBER_MAX
            && self
                .items_from((place.stream, place.last_offset))
                .is_empty()
    }

    /// Indexes an entry, and caches its data if given.
    pub fn insert(&mut self, item: Item, data: Option<&Bytes>) {
        let (id, last_offset) = item.key();
        self.last_position = item.position;
        if id >= UNORDERED_STREAMS {
            self.items += usize::from(self.unordered.insert(item.key(), item).is_none());
            return;
        }
        // Where a stream's first entry here begins is unknown, so the cache covers only its last
        // offset.
        let new = || StreamTail {
            cached_from: last_offset,
            ..StreamTail::default()
        };
        let stream = self.streams.entry(id).or_insert_with(new);
        assert!(
            stream
                .items
                .last()
                .is_none_or(|last| last.place.last_offset < last_offset),
            "the offsets of stream {id} must rise"
        );
        stream.items.push(item);
        self.items += 1;
        let Some(data) = data else {
            stream.cached_from = last_offset + 1;
            return;
        };
        stream.cached.push_back((last_offset, data.clone()));
        let cost = data.len() + CACHED_OVERHEAD_BYTES;
        self.cache_order.push_back((item.key(), cost));
        self.cache_bytes += cost;
        self.unread_bytes.update(|bytes| bytes.saturating_add(cost));
        let bytes_max = match self.unread_bytes.get() > self.cache_bytes_max {
            true => self.cache_bytes_max.min(UNREAD_BYTES_MAX),
            false => self.cache_bytes_max,
        };
        while self.cache_bytes > bytes_max
            && let Some((key, cost)) = self.cache_order.pop_front()
        {
            self.cache_bytes -= cost;
            self.evict_through(key);
        }
    }

    /// Stops serving a stream's entries from memory, up to and including `key`.
    pub fn evict_through(&mut self, (id, offset): Key) {
        let Some(stream) = self.streams.get_mut(&id) else {
            return;
        };
        while let Some((last_offset, _)) = stream.cached.pop_front_if(|(last, _)| *last <= offset) {
            stream.cached_from = last_offset + 1;
        }
        if stream.cached.capacity() > 16.max(4 * stream.cached.len()) {
            stream.cached.shrink_to(2 * stream.cached.len());
        }
    }

    pub fn read_cached(&self, id: u64, from_offset: u64, bytes_max: usize) -> Option<Vec<Bytes>> {
        self.unread_bytes.set(0);
        let stream = self
            .streams
            .get(&id)
            .filter(|stream| from_offset >= stream.cached_from)?;
        let first = stream
            .cached
            .partition_point(|(last_offset, _)| *last_offset < from_offset);
        let (mut found, mut bytes) = (Vec::new(), 0);
        for (_, data) in stream.cached.range(first..) {
            bytes += data.len();
            if bytes > bytes_max && !found.is_empty() {
                break;
            }
            found.push(data.clone());
        }
        Some(found)
    }

    /// The items of a stream of either kind from an offset on.
    pub fn all_from(&self, from: Key) -> impl Iterator<Item = &Item> {
        let unordered = self.unordered.range(from..=(from.0, u64::MAX));
        (self.items_from(from).iter()).chain(unordered.map(|(_, item)| item))
    }

    /// The items of unordered streams within a range of keys.
    pub fn unordered_in(&self, keys: RangeInclusive<Key>) -> impl Iterator<Item = &Item> {
        let from = self.unordered.range(*keys.start()..).map(|(_, item)| item);
        from.take_while(move |item| item.key() <= *keys.end())
    }

    /// An ordered stream's items from an offset on.
    pub fn items_from(&self, (id, from_offset): Key) -> &[Item] {
        let items = self
            .streams
            .get(&id)
            .map_or(&[][..], |stream| &stream.items);
        &items[items.partition_point(|item| item.place.last_offset < from_offset)..]
    }

    /// The items that no run has.
    pub fn unwritten(&self) -> Vec<Item> {
        let all = self.streams.values().flat_map(|stream| &stream.items);
        all.chain(self.unordered.values())
            .filter(|item| item.position > self.written_through)
            .copied()
            .collect()
    }

    /// Up to `count` items from a key on, of all streams, that lie no later than `through`.
    pub fn items_through(&self, from: Key, through: Position, count: usize) -> Vec<Item> {
        let of_each = self.streams.range(from.0..).flat_map(|(_, stream)| {
            let first = stream.items.partition_point(|item| item.key() < from);
            stream.items[first..]
                .iter()
                .take_while(|item| item.position <= through)
        });
        let unordered = self.unordered.range(from..).map(|(_, item)| item);
        let unordered = unordered.filter(|item| item.position <= through);
        of_each.chain(unordered).take(count).copied().collect()
    }

    /// Of `count` unordered items from a key on, forgets those up to `through`. Returns the key to
    /// go on from.
    pub fn prune_unordered(&mut self, from: Key, through: Position, count: usize) -> Option<Key> {
        let next = self.unordered.range(from..).nth(count).map(|(key, _)| *key);
        let keys = from..next.unwrap_or((u64::MAX, u64::MAX));
        let written = self
            .unordered
            .extract_if(keys, |_, item| item.position <= through);
        self.items -= written.count();
        next
    }

    /// For `count` streams from `first` on, forgets the items up to `through`, and the stream if it
    /// was deleted or is one of too many idle ones. Returns the stream to go on from.
    pub fn prune(
        &mut self,
        first: u64,
        through: Position,
        liveness: &Liveness,
        count: usize,
    ) -> Option<u64> {
        let mut deleted = Vec::new();
        let has_too_many = self.streams.len() > self.cache_bytes_max / IDLE_STREAM_BYTES;
        let mut streams = self.streams.range_mut(first..);
        for (id, stream) in streams.by_ref().take(count) {
            let written = stream
                .items
                .partition_point(|item| item.position <= through);
            stream.items = stream.items.split_off(written);
            self.items -= written;
            let is_spare = has_too_many && stream.cached.is_empty();
            if stream.items.is_empty() && (is_spare || liveness.is_dead(*id, u64::MAX)) {
                deleted.push(*id);
            }
        }
        let next = streams.next().map(|(id, _)| *id);
        for id in deleted {
            self.streams.remove(&id);
        }
        next
    }
}
