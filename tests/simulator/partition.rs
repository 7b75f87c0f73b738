//! The model of one partition: what clients sent, what they were told, and what they have seen.
//! It shares no rule with the broker.
//!
//! A record's number is its place in `records`, and travels as its timestamp. Requests overlap, so
//! a read is judged by what was known when it began.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::time::Duration;

use millrace_model::batch;
use millrace_state::Placement;

use crate::producer::Outgoing;

pub struct Record {
    pub key: u8,
    /// `None` is a tombstone.
    pub value: Option<Vec<u8>>,
    /// Its share of its batch, rounded up.
    pub bytes: u64,
    pub sent_at: Duration,
    pub fate: Fate,
    /// When it was first known to have been compacted away.
    pub removed_at: Option<Duration>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fate {
    /// Sent, and no answer settles whether it is stored.
    Unknown,
    /// Acknowledged at this offset, which a crash may undo.
    Accepted(u64),
    /// Acknowledged as durable, or seen by a reader, at this offset.
    Stored(u64),
    /// Refused, or not there after a restart. It must never be read.
    Absent,
    /// As `Absent`, but it may once have been stored below this offset, and cleaned away unseen.
    Untraced(u64),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Status {
    Live,
    /// A deletion or truncation was asked for, and its outcome is not known.
    Exhausted,
    Retired,
}

/// The most that any setting ever asked of the topic lets the broker remove.
#[derive(Clone, Copy, Debug, Default)]
pub struct Leave {
    pub retention: Option<Duration>,
    pub retention_bytes: Option<u64>,
    pub compacts: bool,
}

pub const TOMBSTONE_RETENTION: Duration = Duration::from_secs(1);
/// The broker's clock counts whole milliseconds.
const ROUNDING: Duration = Duration::from_millis(2);

/// What was known when a read began.
#[derive(Clone, Copy)]
pub struct Known {
    pub at: Duration,
    pub status: Status,
    pub start: u64,
    pub end: u64,
}

pub struct Partition {
    pub place: Placement,
    pub status: Status,
    pub leave: Leave,
    pub records: Vec<Record>,
    /// For each idempotent producer, the batches that it has to send again.
    pub unacknowledged: BTreeMap<u8, VecDeque<Outgoing>>,
    pub sequences: BTreeMap<u8, u64>,
    /// The record at each offset, accepted or stored.
    offsets: BTreeMap<u64, usize>,
    /// The highest start and readable end that anyone was shown.
    start: u64,
    end: u64,
    audited_end: u64,
}

impl Partition {
    pub fn new(place: Placement, leave: Leave) -> Self {
        Self {
            place,
            status: Status::Live,
            leave,
            records: Vec::new(),
            unacknowledged: BTreeMap::new(),
            sequences: BTreeMap::new(),
            offsets: BTreeMap::new(),
            start: 0,
            end: 0,
            audited_end: 0,
        }
    }

    pub fn known(&self, at: Duration) -> Known {
        Known {
            at,
            status: self.status,
            start: self.start,
            end: self.end,
        }
    }

    /// Notes where a record is, by an acknowledgement or by a read.
    pub fn bind(&mut self, number: usize, offset: u64, is_durable: bool) {
        let (id, record) = (self.place.id, &mut self.records[number]);
        match record.fate {
            Fate::Accepted(first) | Fate::Stored(first) => ensure!(
                first == offset,
                "partition {id}: record {number} is stored twice, at {first} and {offset}"
            ),
            Fate::Absent | Fate::Untraced(_) => {
                violation!("partition {id}: record {number} was refused or cut, and is at {offset}")
            }
            Fate::Unknown => record.fate = Fate::Accepted(offset),
        }
        if is_durable {
            record.fate = Fate::Stored(offset);
        }
        let earlier = *self.offsets.entry(offset).or_insert(number);
        ensure!(
            earlier == number,
            "partition {id}: offset {offset} has changed from record {earlier} to {number}"
        );
    }

    pub fn must_be_readable_to(&mut self, end: u64) {
        self.end = self.end.max(end);
    }

    /// After a clean stop, accepted records are stored. After any other, nobody knows.
    pub fn node_stopped(&mut self, cleanly: bool) {
        for record in &mut self.records {
            match record.fate {
                Fate::Accepted(offset) if cleanly => record.fate = Fate::Stored(offset),
                Fate::Accepted(offset) => {
                    record.fate = Fate::Unknown;
                    self.offsets.remove(&offset);
                }
                _ => {}
            }
        }
        self.must_be_readable_to(self.offsets.keys().next_back().map_or(0, |last| last + 1));
    }

    /// Checks the bounds that a reader was shown. Returns how many more offsets are trimmed.
    pub fn see_bounds(
        &mut self,
        known: Known,
        Range { start, end }: Range<u64>,
        now: Duration,
    ) -> u64 {
        let id = self.place.id;
        ensure!(
            known.status != Status::Retired,
            "partition {id} was deleted, and has returned"
        );
        ensure!(
            end >= known.end,
            "partition {id} ends at {end}, not {}: records are lost",
            known.end
        );
        ensure!(
            start >= known.start,
            "partition {id} starts at {start}, not {}: trimmed records have returned",
            known.start
        );
        ensure!(
            start <= end && end <= self.records.len() as u64,
            "partition {id} holds {start}..{end}, which was never sent"
        );
        let trimmed = start.saturating_sub(self.start);
        ensure!(
            trimmed == 0 || self.may_trim_to(start, now),
            "partition {id} is trimmed to {start}, and {:?} does not allow that",
            self.leave
        );
        self.start += trimmed;
        self.must_be_readable_to(end);
        trimmed
    }

    fn may_trim_to(&self, start: u64, now: Duration) -> bool {
        let trimmed = || {
            self.offsets
                .range(..start)
                .map(|(_, number)| &self.records[*number])
        };
        let sent_at = trimmed()
            .next_back()
            .map_or(Duration::ZERO, |last| last.sent_at);
        let possible = self
            .records
            .iter()
            .filter(|record| record.fate != Fate::Absent);
        let kept_bytes = possible.map(|record| record.bytes).sum::<u64>()
            - trimmed().map(|record| record.bytes).sum::<u64>();
        self.leave
            .retention
            .is_some_and(|retention| now + ROUNDING >= sent_at + retention)
            || self
                .leave
                .retention_bytes
                .is_some_and(|bytes| kept_bytes >= bytes)
    }

    pub fn see_record(&mut self, known: Known, read: &batch::Record<'_>) {
        let (id, offset, number) = (self.place.id, read.offset, read.timestamp as usize);
        let sent = self.records.get(number).filter(|sent| {
            read.key == Some(&[sent.key])
                && read.value == sent.value.as_deref()
                && read.headers.len() == 0
        });
        let Some(sent) = sent else {
            violation!("partition {id}: the record at {offset} is not one that was sent")
        };
        ensure!(
            sent.removed_at.is_none_or(|at| at >= known.at),
            "partition {id}: the record at {offset} was compacted away, and has returned"
        );
        self.bind(number, offset, true);
    }

    /// Checks offsets that a read passed over. Only compaction leaves such gaps.
    pub fn see_gap(&mut self, gap: Range<u64>, now: Duration) {
        let id = self.place.id;
        ensure!(
            self.leave.compacts,
            "partition {id} has nothing at {gap:?}: records are lost"
        );
        for (&offset, &number) in self.offsets.range(gap) {
            let Record {
                key,
                sent_at,
                ref value,
                removed_at: None,
                ..
            } = self.records[number]
            else {
                continue;
            };
            let replaces = |other: &Record| {
                other.key == key
                    && match other.fate {
                        Fate::Accepted(later) | Fate::Stored(later) | Fate::Untraced(later) => {
                            later > offset
                        }
                        Fate::Unknown => true,
                        Fate::Absent => false,
                    }
            };
            let is_replaced = self.records.iter().any(replaces);
            let has_expired = value.is_none() && now + ROUNDING >= sent_at + TOMBSTONE_RETENTION;
            ensure!(
                is_replaced || has_expired,
                "partition {id} lacks the latest of key {key}, at {offset}: records are lost"
            );
            self.records[number].removed_at = Some(now);
            if !is_replaced {
                // With its tombstone gone, no earlier value of the key may be read again.
                for earlier in self.records.iter_mut().filter(|earlier| earlier.key == key) {
                    earlier.removed_at =
                        earlier
                            .removed_at
                            .or(matches!(earlier.fate, Fate::Stored(_)).then_some(now));
                }
            }
        }
    }

    /// The whole partition has been read while nothing was in flight, so what is not there now
    /// must never be.
    pub fn audited(&mut self) {
        let unaudited = self.audited_end..self.end;
        let is_traced = self.offsets.range(unaudited.clone()).count() == unaudited.count();
        for record in self
            .records
            .iter_mut()
            .filter(|record| record.fate == Fate::Unknown)
        {
            record.fate = if is_traced {
                Fate::Absent
            } else {
                Fate::Untraced(self.end)
            };
        }
        self.audited_end = self.end;
    }
}
