//! What was written to a table, and what a reader makes of it. It shares no rule with the broker.

use std::collections::BTreeMap;
use std::ops::Range;
use std::time::Duration;

/// The broker's clock counts whole milliseconds.
const ROUNDING: Duration = Duration::from_millis(2);

#[derive(Clone, Copy)]
pub struct Write {
    pub key: u8,
    /// `None` is a tombstone.
    pub value_bytes: Option<usize>,
    pub sent_at: Duration,
}

/// There is one writer, with one batch in flight, so a write's place here is its offset.
#[derive(Clone)]
pub struct Model {
    writes: Vec<Write>,
    acknowledged: usize,
    segment_time: Duration,
}

impl Model {
    pub fn new(segment_time: Duration) -> Self {
        Self {
            writes: Vec::new(),
            acknowledged: 0,
            segment_time,
        }
    }

    pub fn end(&self) -> u64 {
        self.writes.len() as u64
    }

    pub fn send(&mut self, writes: impl Iterator<Item = Write>) {
        self.writes.extend(writes);
    }

    /// The batch in flight, and its first offset.
    pub fn unacknowledged(&self) -> Option<(u64, Vec<Write>)> {
        let writes = &self.writes[self.acknowledged..];
        (!writes.is_empty()).then(|| (self.acknowledged as u64, writes.to_vec()))
    }

    pub fn acknowledge(&mut self, last_offset: u64) {
        ensure!(
            last_offset + 1 == self.end(),
            "write {} is stored at {last_offset}",
            self.end() - 1
        );
        self.acknowledged = self.writes.len();
    }

    /// The offset of each key's value, after the writes before `end`.
    fn table(&self, end: u64) -> BTreeMap<u8, u64> {
        let mut table = BTreeMap::new();
        for (offset, write) in (0..end).zip(&self.writes) {
            match write.value_bytes {
                Some(_) => table.insert(write.key, offset),
                None => table.remove(&write.key),
            };
        }
        table
    }

    pub fn live_offsets(&self) -> Vec<u64> {
        let mut offsets = Vec::from_iter(self.table(self.end()).into_values());
        offsets.sort_unstable();
        offsets
    }

    fn check_removed(&self, offset: u64, now: Duration) {
        let write = self.writes[offset as usize];
        let is_old = |write: &Write| now + ROUNDING >= write.sent_at + self.segment_time;
        ensure!(
            is_old(&write),
            "the newest records are compacted: {offset} went after {:?}",
            now - write.sent_at
        );
        let mut later = self.writes[offset as usize + 1..].iter();
        ensure!(
            write.value_bytes.is_none() || later.any(|it| it.key == write.key && is_old(it)),
            "live keys are lost: nothing that may be compacted replaces {offset}"
        );
    }
}

/// One reader's way through a table.
#[derive(Default)]
pub struct Rebuild {
    pub position: u64,
    /// The offset of each key's value, and when the read of it began.
    table: BTreeMap<u8, (u64, Duration)>,
}

impl Rebuild {
    /// Takes the offsets of a page's records. Returns how many offsets had none.
    pub fn read(
        &mut self,
        model: &Model,
        offsets: impl Iterator<Item = u64>,
        next_offset: u64,
        during: Range<Duration>,
    ) -> u64 {
        let (mut offsets, mut passed) = (offsets.peekable(), 0);
        while offsets.next_if(|offset| *offset < self.position).is_some() {}
        for offset in self.position..next_offset {
            let write = model.writes[offset as usize];
            if offsets.next_if_eq(&offset).is_none() {
                model.check_removed(offset, during.end);
                passed += 1;
            } else if write.value_bytes.is_some() {
                self.table.insert(write.key, (offset, during.start));
            } else {
                self.table.remove(&write.key);
            }
        }
        self.position = self.position.max(next_offset);
        passed
    }

    /// At the partition's end. Returns false if the reader was too slow to be promised anything.
    pub fn check(&self, model: &Model, now: Duration, tombstone_retention: Duration) -> bool {
        let expected = model.table(self.position);
        for (key, (offset, read_at)) in &self.table {
            if now + ROUNDING >= *read_at + tombstone_retention {
                return false;
            }
            ensure!(
                expected.get(key) == Some(offset),
                "a reader keeps a deleted key: {key}, read at {offset} only {:?} ago",
                now - *read_at
            );
        }
        ensure!(
            self.table.keys().eq(expected.keys()),
            "live keys are lost: a reader has {:?}, not {expected:?}",
            self.table
        );
        true
    }
}
