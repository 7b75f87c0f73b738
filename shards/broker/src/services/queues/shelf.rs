//! The batches that a shard's queues have read lately, unpacked and indexed, so that many small
//! POPs cost one read and one decompression. Each new one pushes out the old and the stale.
//!
//! Only what a read-committed reader would get is here, which only compaction changes.

use std::cell::{Ref, RefCell};
use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::rc::Rc;
use std::time::Duration;

use millrace_model::batch::{HEADER_BYTES, IndexedBatch, Record};
use millrace_model::compression::Codec;
use millrace_replication::replica::damaged;
use millrace_replication::{Responder, STORED_BYTES_MAX};
use millrace_runtime::Mutex;
use millrace_state::{Error, PartitionId, Placement};

use super::SLICE_PAUSE;
use crate::lane::{Isolation, Lane};
use crate::routing::Router;
use crate::services::records::{Allowance, Fetcher, Page, Reader, Want};

const SHELF_BYTES_MAX: usize = 16 << 20;
/// By then a batch has been worked, as a rule. A late retry reads it again.
const SHELF_LIFE: Duration = Duration::from_secs(30);
/// Of one read, unless its first batch is larger.
const READ_BYTES_MAX: usize = 512 << 10;
/// What a slot takes beside its batch.
const SLOT_BYTES: usize = 96;
const READS_MAX: usize = 64;

/// A partition, and the offset after a slot's last.
type Key = (PartitionId, u64);

/// Some offsets, and all the messages among them.
struct Slot {
    first: u64,
    batch: Option<IndexedBatch>,
    /// See [`rewrites`].
    rewrites: u64,
}

/// A slot is out of date unless this is as it was before the slot was read.
fn rewrites(lane: &Lane, partition: PartitionId) -> u64 {
    let is_compacted = lane.state().compactions().get(partition).is_some();
    u64::from(is_compacted) * lane.log().compaction_rewrites()
}

#[derive(Default)]
struct Slots {
    by_end: BTreeMap<Key, Slot>,
    /// With its size, and when it was read.
    by_age: VecDeque<(Key, usize, Duration)>,
    bytes: usize,
}

pub struct Shelves {
    slots: RefCell<Slots>,
    /// POPs that miss the same batch wait for one read of it.
    reading: [Mutex; READS_MAX],
}

/// One partition's part.
pub struct Shelf<'a> {
    slots: Ref<'a, Slots>,
    partition: PartitionId,
    rewrites: u64,
}

impl Default for Shelves {
    fn default() -> Self {
        Self {
            slots: RefCell::default(),
            reading: std::array::from_fn(|_| Mutex::default()),
        }
    }
}

impl Shelves {
    pub fn of(&self, lane: &Lane, partition: PartitionId) -> Shelf<'_> {
        Shelf {
            slots: self.slots.borrow(),
            partition,
            rewrites: rewrites(lane, partition),
        }
    }
}

impl Slot {
    fn bytes(&self) -> usize {
        SLOT_BYTES + self.batch.as_ref().map_or(0, IndexedBatch::bytes)
    }
}

impl Slots {
    fn add(
        &mut self,
        partition: PartitionId,
        new: Vec<(u64, Slot)>,
        bytes_max: usize,
        now: Duration,
    ) {
        self.bytes += new.iter().map(|(_, slot)| slot.bytes()).sum::<usize>();
        self.trim(bytes_max, now);
        for (end, slot) in new {
            // Compaction may have made one slot of what were several.
            let covered = (partition, slot.first + 1)..(partition, end);
            self.by_end.extract_if(covered, |_, _| true).for_each(drop);
            self.by_age.push_back(((partition, end), slot.bytes(), now));
            self.by_end.insert((partition, end), slot);
        }
    }

    fn trim(&mut self, bytes_max: usize, now: Duration) {
        while let Some((key, bytes, _)) = (self.by_age)
            .pop_front_if(|(.., read_at)| self.bytes > bytes_max || now > *read_at + SHELF_LIFE)
        {
            self.by_end.remove(&key);
            self.bytes -= bytes;
        }
    }
}

impl Shelf<'_> {
    fn slot(&self, offset: u64) -> Option<(Option<&IndexedBatch>, u64)> {
        let after = (self.partition, offset + 1)..=(self.partition, u64::MAX);
        let (&(_, end), slot) = self.slots.by_end.range(after).next()?;
        (slot.first <= offset && slot.rewrites == self.rewrites)
            .then_some((slot.batch.as_ref(), end))
    }

    /// Appends the messages at `offsets` as batches. They have just been picked from here.
    pub fn write(&self, mut offsets: Range<u64>, out: &mut Vec<u8>) {
        while !offsets.is_empty() {
            let (batch, end) = self.slot(offsets.start).expect("it was picked");
            batch.inspect(|batch| batch.write_part(offsets.clone(), out));
            offsets.start = end;
        }
    }
}

impl millrace_state::queues::BatchSource for Shelf<'_> {
    fn at(&self, offset: u64) -> Option<(impl Iterator<Item = Record<'_>>, u64)> {
        let (batch, end) = self.slot(offset)?;
        let records = batch.map(|batch| batch.records_from(offset));
        Some((records.into_iter().flatten(), end))
    }
}

impl Router {
    /// Puts `offset` on the shelf, with about `records` more, unless it has just been deleted or
    /// compacted. It stays there until the caller's next await.
    pub async fn shelve(
        &self,
        lane: &Rc<Lane>,
        (partition, offset): (PartitionId, u64),
        records: u32,
    ) -> Result<(), Error> {
        let (shelves, inflater) = (
            &self.queues.shelves,
            self.service::<Fetcher>().inflater.clone(),
        );
        let reading = &shelves.reading[partition.0 as usize % READS_MAX];
        let _turn = reading.lock().await;
        if shelves.of(lane, partition).slot(offset).is_some() {
            return Ok(());
        }
        let rewrites = rewrites(lane, partition);
        let page = match read(self, lane, partition, offset, records).await {
            Err(Error::OffsetOutOfRange { .. } | Error::PartitionRetired) => {
                self.host.sleep(SLICE_PAUSE).await;
                return Ok(());
            }
            page => page?,
        };
        let (mut new, mut first, mut bytes) = (Vec::new(), offset, 0);
        let mut end = page.next_offset;
        for stored in &page.batches {
            if bytes > 2 * READ_BYTES_MAX {
                end = first;
                break;
            }
            let batch = stored.batch();
            let plain = match batch.codec() {
                Codec::None => stored.batch.slice(HEADER_BYTES..),
                _ => {
                    let inflated = inflater.inflate_batch(&batch, STORED_BYTES_MAX).await;
                    inflated.map_err(damaged)?.into()
                }
            };
            let slot = Slot {
                first: first.min(batch.base_offset()),
                batch: Some(IndexedBatch::new(&batch, plain).map_err(damaged)?),
                rewrites,
            };
            bytes += slot.bytes();
            first = batch.next_offset();
            new.extend((slot.first < first).then_some((first, slot)));
        }
        if first < end {
            new.push((
                end,
                Slot {
                    first,
                    batch: None,
                    rewrites,
                },
            ));
        }
        if end <= offset {
            return Err(damaged(format_args!("offset {offset} cannot be found")));
        }
        let bytes_max = (self.options.reply_bytes() / 4).min(SHELF_BYTES_MAX);
        shelves
            .slots
            .borrow_mut()
            .add(partition, new, bytes_max, self.host.now());
        Ok(())
    }
}

async fn read(
    shard: &Router,
    lane: &Rc<Lane>,
    id: PartitionId,
    offset: u64,
    records: u32,
) -> Result<Page, Error> {
    let want = Want {
        place: Placement { id, lane: lane.id },
        offset,
        bytes_max: READ_BYTES_MAX,
        records_max: Some(records),
    };
    let allowance = Allowance {
        wanted: READ_BYTES_MAX,
        first_max: Some(usize::MAX),
        needed: None,
        taken: 0,
    };
    let (responder, answer) = Responder::local();
    shard
        .feature::<Reader>(lane.id)
        .ok_or(Error::not_leader(lane.id))?
        .read(
            vec![want],
            allowance,
            false,
            Isolation::Committed,
            responder,
        );
    answer.await?.0.remove(0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_slot_goes_with_age_though_there_is_room() {
        let mut slots = Slots::default();
        for first in 0..4 {
            let new = vec![(
                first + 1,
                Slot {
                    first,
                    batch: None,
                    rewrites: 0,
                },
            )];
            slots.add(PartitionId(1), new, usize::MAX, SHELF_LIFE * first as u32);
        }
        let ends = Vec::from_iter(slots.by_end.keys().map(|(_, end)| *end));
        assert_eq!((ends, slots.bytes), (vec![3, 4], 2 * SLOT_BYTES));
    }
}
