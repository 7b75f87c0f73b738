//! The batches that a shard's queues have read lately, unpacked and indexed, so that many small
//! POPs cost one read and one decompression. Adding one evicts those that are old or over the limit.
//!
//! It holds only what a read-committed reader would get. Only compaction changes that.

use std::cell::{Ref, RefCell};
use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::rc::Rc;
use std::time::Duration;

use millrace_model::Offset;
use millrace_model::batch::{HEADER_BYTES, IndexedBatch, Record};
use millrace_model::compression::Codec;
use millrace_replication::inflate::{Inflater, steps};
use millrace_replication::{Options, Responder, STORED_BYTES_MAX};
use millrace_runtime::Mutex;
use millrace_state::{Error, PartitionId, Placement};

use super::lane_queues::SLICE_PAUSE;
use crate::lane::{Feature, Isolation, Lane};
use crate::services::records::{Allowance, Page, Reader, Want};

const CACHE_BYTES_MAX: usize = 16 << 20;
/// Workers have usually finished a batch by then. A late retry reads it again.
const RANGE_LIFE: Duration = Duration::from_secs(30);
/// Of one read, unless its first batch is larger.
const READ_BYTES_MAX: usize = 512 << 10;
/// What a range takes beside its batch.
const RANGE_BYTES: usize = 96;
const READS_MAX: usize = 16;
/// A batch that takes the cache past its limit stays this long at most.
const OVERSIZE_LIFE: Duration = Duration::from_secs(1);

/// A partition, and the offset after a range's last.
type Key = (PartitionId, Offset);

/// Some offsets, and all the messages among them.
struct CachedRange {
    first: Offset,
    batch: Option<Rc<IndexedBatch>>,
    /// What [`rewrites`] gave before it was read.
    rewrites: u64,
}

/// Changes whenever compaction may have rewritten the partition, which outdates its ranges.
fn rewrites(lane: &Lane, partition: PartitionId) -> u64 {
    let is_compacted = lane.state().compactions().get(partition).is_some();
    u64::from(is_compacted) * lane.log().compaction_rewrites()
}

#[derive(Default)]
struct Ranges {
    by_end: BTreeMap<Key, CachedRange>,
    /// With its size, and when it was read.
    by_age: VecDeque<(Key, usize, Duration)>,
    bytes: usize,
}

pub struct BatchCache {
    inflater: Rc<Inflater>,
    ranges: RefCell<Ranges>,
    /// POPs that miss the same batch wait for one read of it.
    reading: [Mutex; READS_MAX],
    /// Of the batches that are larger than one read, only one is loaded at a time.
    reading_large: Mutex,
}

/// One partition's part.
pub struct CachedPartition<'a> {
    ranges: Ref<'a, Ranges>,
    partition: PartitionId,
    rewrites: u64,
}

impl BatchCache {
    pub fn new(inflater: Rc<Inflater>) -> Self {
        Self {
            inflater,
            ranges: RefCell::default(),
            reading: std::array::from_fn(|_| Mutex::default()),
            reading_large: Mutex::default(),
        }
    }

    pub fn of(&self, lane: &Lane, partition: PartitionId) -> CachedPartition<'_> {
        CachedPartition {
            ranges: self.ranges.borrow(),
            partition,
            rewrites: rewrites(lane, partition),
        }
    }

    /// Caches `offset`, with about `records` more, unless it has just been deleted or compacted.
    /// It stays cached until the caller's next await.
    pub async fn load(
        &self,
        reader: &Rc<Reader>,
        partition: PartitionId,
        offset: Offset,
        records: u32,
    ) -> Result<(), Error> {
        let lane = reader.lane();
        let reading = &self.reading[partition.0 as usize % READS_MAX];
        let _lock = reading.lock().await;
        if self.of(lane, partition).find(offset).is_some() {
            return Ok(());
        }
        let rewrites = rewrites(lane, partition);
        let (mut page, mut _large) = (
            read(reader, partition, offset, records, READ_BYTES_MAX).await,
            None,
        );
        if matches!(page, Ok(None)) {
            _large = Some(self.reading_large.lock().await);
            page = read(reader, partition, offset, records, usize::MAX).await;
        }
        let page = match page {
            Err(Error::OffsetOutOfRange { .. } | Error::PartitionRetired) => {
                lane.host.sleep(SLICE_PAUSE).await;
                return Ok(());
            }
            page => page?.expect("any first batch fits"),
        };
        // The inflater counts the last batch until the cache does.
        let (mut inflated, steps) = (None, &mut steps());
        let (mut new, mut first, mut bytes) = (Vec::new(), offset, 0);
        let mut end = page.next_offset;
        for stored in &page.batches {
            if bytes > 2 * READ_BYTES_MAX {
                end = first;
                break;
            }
            let batch = stored.batch();
            drop(inflated.take());
            let plain = match batch.codec() {
                Codec::None => stored.batch.slice(HEADER_BYTES..),
                _ => {
                    let plain = self.inflater.inflate_batch(&batch, STORED_BYTES_MAX).await;
                    let (plain, permit) = plain.map_err(Error::damaged)?.keep().await;
                    inflated = permit;
                    plain
                }
            };
            let indexed = IndexedBatch::in_steps(&batch, plain, steps).await;
            let range = CachedRange {
                first: first.min(Offset(batch.base_offset())),
                batch: Some(Rc::new(indexed.map_err(Error::damaged)?)),
                rewrites,
            };
            bytes += range.bytes();
            first = Offset(batch.next_offset());
            new.extend((range.first < first).then_some((first, range)));
        }
        if first < end {
            new.push((
                end,
                CachedRange {
                    first,
                    batch: None,
                    rewrites,
                },
            ));
        }
        if end <= offset {
            return Err(Error::damaged(format_args!(
                "offset {offset} cannot be found"
            )));
        }
        self.ranges
            .borrow_mut()
            .add(partition, new, bytes_max(&lane.options), lane.host.now());
        Ok(())
    }

    /// Evicts what is old, though nothing is added.
    pub fn expire(&self, options: &Options, now: Duration) {
        let mut ranges = self.ranges.borrow_mut();
        let is_in_use =
            (ranges.by_age.back()).is_some_and(|(.., read_at)| now < *read_at + OVERSIZE_LIFE);
        if !is_in_use {
            ranges.trim(bytes_max(options), now);
        }
    }
}

fn bytes_max(options: &Options) -> usize {
    (options.reply_bytes() / 4).min(CACHE_BYTES_MAX)
}

impl CachedRange {
    fn bytes(&self) -> usize {
        RANGE_BYTES + self.batch.as_ref().map_or(0, |batch| batch.bytes())
    }
}

impl Ranges {
    fn add(
        &mut self,
        partition: PartitionId,
        new: Vec<(Offset, CachedRange)>,
        bytes_max: usize,
        now: Duration,
    ) {
        self.bytes += new.iter().map(|(_, range)| range.bytes()).sum::<usize>();
        self.trim(bytes_max, now);
        for (end, range) in new {
            // Compaction may have made one range of what were several.
            let covered = (partition, range.first.next())..(partition, end);
            self.by_end.extract_if(covered, |_, _| true).for_each(drop);
            self.by_age
                .push_back(((partition, end), range.bytes(), now));
            self.by_end.insert((partition, end), range);
        }
    }

    fn trim(&mut self, bytes_max: usize, now: Duration) {
        while let Some((key, bytes, _)) = (self.by_age)
            .pop_front_if(|(.., read_at)| self.bytes > bytes_max || now > *read_at + RANGE_LIFE)
        {
            self.by_end.remove(&key);
            self.bytes -= bytes;
        }
    }
}

impl CachedPartition<'_> {
    /// The batch, if any, that has the messages from `offset` up to the offset that comes with it.
    pub fn find(&self, offset: Offset) -> Option<(Option<&Rc<IndexedBatch>>, Offset)> {
        let after = (self.partition, offset.next())..=(self.partition, Offset::MAX);
        let (&(_, end), range) = self.ranges.by_end.range(after).next()?;
        (range.first <= offset && range.rewrites == self.rewrites)
            .then_some((range.batch.as_ref(), end))
    }

    /// The batches of the messages at `offsets`, which have just been picked from here.
    pub fn batches(&self, mut offsets: Range<Offset>) -> impl Iterator<Item = Rc<IndexedBatch>> {
        let ranges = std::iter::from_fn(move || {
            (!offsets.is_empty()).then(|| {
                let (batch, end) = self.find(offsets.start).expect("it was picked");
                offsets.start = end;
                batch
            })
        });
        ranges.flatten().cloned()
    }
}

impl millrace_state::queues::BatchSource for CachedPartition<'_> {
    fn at(&self, offset: Offset) -> Option<(impl Iterator<Item = Record<'_>>, Offset)> {
        let (batch, end) = self.find(offset)?;
        let records = batch.map(|batch| batch.records_from(offset.0));
        Some((records.into_iter().flatten(), end))
    }
}

/// `None` if the first batch has more than `first_bytes_max`.
async fn read(
    reader: &Rc<Reader>,
    id: PartitionId,
    offset: Offset,
    records: u32,
    first_bytes_max: usize,
) -> Result<Option<Page>, Error> {
    let want = Want {
        place: Placement {
            id,
            lane: reader.lane().id,
        },
        offset,
        bytes_max: READ_BYTES_MAX,
        records_max: Some(records),
    };
    let allowance = Allowance {
        wanted: READ_BYTES_MAX,
        first_max: Some(first_bytes_max),
        needed: None,
        taken: 0,
    };
    let (responder, answer) = Responder::local();
    reader.read(
        vec![want],
        allowance,
        false,
        Isolation::Committed,
        responder,
    );
    let (mut pages, left) = answer.await?;
    Ok(Some(pages.remove(0)?).filter(|_| left.needed.is_none()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_old_range_is_evicted_though_there_is_room() {
        let mut ranges = Ranges::default();
        for first in 0..4 {
            let new = vec![(
                Offset(first + 1),
                CachedRange {
                    first: Offset(first),
                    batch: None,
                    rewrites: 0,
                },
            )];
            ranges.add(PartitionId(1), new, usize::MAX, RANGE_LIFE * first as u32);
        }
        let ends = Vec::from_iter(ranges.by_end.keys().map(|(_, end)| end.0));
        assert_eq!((ends, ranges.bytes), (vec![3, 4], 2 * RANGE_BYTES));
    }
}
