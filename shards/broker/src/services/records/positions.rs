//! The partitions of a fetch and where to read them from, packed into a few bytes each.
//!
//! A position is two or four varints: how its partition follows the last, with two flags; its
//! offset; and its limits if they differ from the last's.

use std::sync::Arc;

use millrace_model::Offset;
use millrace_state::{Error, Topic};

use super::page::Want;

const NEW_TOPIC: u64 = 1;
const NEW_LIMITS: u64 = 2;
const FLAG_BITS: u32 = 2;

/// Where to read one partition from, and how much.
#[derive(Clone, Copy, Debug)]
pub struct FetchFrom {
    pub partition: i64,
    pub offset: Offset,
    pub bytes_max: usize,
    /// How many records the adapter will pass on. It may get more.
    pub records_max: Option<u32>,
}

/// One partition of a fetch.
#[derive(Clone, Copy)]
pub struct FetchPosition<'a> {
    pub topic: &'a Arc<Topic>,
    pub number: u32,
    pub want: Want,
}

/// What a position need not repeat.
#[derive(Clone, Copy, Default)]
struct Last {
    number: i64,
    bytes_max: usize,
    records_max: Option<u32>,
}

#[derive(Default)]
pub struct Positions {
    /// One for each run of positions in the same topic.
    topics: Vec<Arc<Topic>>,
    packed: Vec<u8>,
    count: usize,
    last: Last,
}

impl Positions {
    pub fn push(&mut self, topic: &Arc<Topic>, from: FetchFrom) -> Result<(), Error> {
        topic.partition(from.partition)?;
        let (last, mut flags) = (self.last, 0);
        if !(self.topics.last()).is_some_and(|known| Arc::ptr_eq(known, topic)) {
            self.topics.push(topic.clone());
            flags |= NEW_TOPIC;
        }
        if (from.bytes_max, from.records_max) != (last.bytes_max, last.records_max) {
            flags |= NEW_LIMITS;
        }
        let step = from.partition - last.number;
        let zigzag = ((step << 1) ^ (step >> 63)) as u64;
        self.packed.reserve(24);
        put(&mut self.packed, zigzag << FLAG_BITS | flags);
        put(&mut self.packed, from.offset.0);
        if flags & NEW_LIMITS != 0 {
            put(&mut self.packed, from.bytes_max as u64);
            let records = from.records_max.map_or(0, |most| u64::from(most) + 1);
            put(&mut self.packed, records);
        }
        self.last = Last {
            number: from.partition,
            bytes_max: from.bytes_max,
            records_max: from.records_max,
        };
        self.count += 1;
        Ok(())
    }

    pub fn len(&self) -> usize {
        self.count
    }

    /// A topic is there again if another came between its positions.
    pub fn topics(&self) -> impl Iterator<Item = &Topic> + Clone {
        self.topics.iter().map(|topic| &**topic)
    }

    pub fn iter(&self) -> impl Iterator<Item = FetchPosition<'_>> {
        let (mut packed, mut last, mut runs) = (&self.packed[..], Last::default(), 0);
        (0..self.count).map(move |_| {
            let (head, offset) = (take(&mut packed), Offset(take(&mut packed)));
            let zigzag = head >> FLAG_BITS;
            last.number += (zigzag >> 1) as i64 ^ -((zigzag & 1) as i64);
            runs += usize::from(head & NEW_TOPIC != 0);
            if head & NEW_LIMITS != 0 {
                last.bytes_max = take(&mut packed) as usize;
                last.records_max = take(&mut packed).checked_sub(1).map(|most| most as u32);
            }
            let topic = &self.topics[runs - 1];
            FetchPosition {
                topic,
                number: last.number as u32,
                want: Want {
                    place: topic.partitions[last.number as usize],
                    offset,
                    bytes_max: last.bytes_max,
                    records_max: last.records_max,
                },
            }
        })
    }

    /// Gives back spare room, and says how much memory is left in use.
    pub(super) fn shrink(&mut self) -> usize {
        self.topics.shrink_to_fit();
        self.packed.shrink_to_fit();
        size_of_val(&self.topics[..]) + self.packed.len()
    }

    pub(super) fn is_same_as(&self, other: &Self) -> bool {
        let mut topics = self.topics.iter().zip(&other.topics);
        self.packed == other.packed && topics.all(|(own, other)| Arc::ptr_eq(own, other))
    }
}

impl FetchPosition<'_> {
    /// The same partition and limits, from `offset`.
    pub fn at(&self, offset: Offset) -> FetchFrom {
        FetchFrom {
            partition: self.number.into(),
            offset,
            bytes_max: self.want.bytes_max,
            records_max: self.want.records_max,
        }
    }
}

fn put(out: &mut Vec<u8>, mut value: u64) {
    while value >= 0x80 {
        out.push(value as u8 | 0x80);
        value >>= 7;
    }
    out.push(value as u8);
}

fn take(packed: &mut &[u8]) -> u64 {
    let (mut value, mut shift) = (0, 0);
    while let Some(&byte) = packed.split_off_first() {
        value |= u64::from(byte & 0x7f) << shift;
        shift += 7;
        if byte < 0x80 {
            break;
        }
    }
    value
}
