//! Where streams that were read lately begin and end in each run.
//!
//! A block holds several streams, so its fence cannot say that. Without this, a read of a stream
//! would take a block of every run, only to find that most lie before or after its offset.

use std::collections::BTreeMap;

use super::item::Item;
use crate::api::Key;

/// What one span takes, with its share of the tree.
const SPAN_BYTES: usize = 80;

/// No item of a stream in a run has a key before `first` or after `last`.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Span {
    pub first: Key,
    pub last: Key,
}

impl Span {
    pub const UNKNOWN: Self = Self {
        first: (0, 0),
        last: (u64::MAX, u64::MAX),
    };
}

/// By stream and run. Runs never change, and their ids are not reused.
pub(crate) struct Spans {
    known: BTreeMap<(u64, u64), Span>,
    count_max: usize,
}

impl Spans {
    pub fn new(bytes_max: usize) -> Self {
        Self {
            known: BTreeMap::new(),
            count_max: bytes_max / SPAN_BYTES,
        }
    }

    pub fn get(&self, run: u64, stream: u64) -> Span {
        self.known
            .get(&(stream, run))
            .copied()
            .unwrap_or(Span::UNKNOWN)
    }

    /// Notes what one of a run's blocks shows of `stream`.
    pub fn learn(&mut self, run: u64, stream: u64, block: &[Item]) {
        let (known, inner) = (self.get(run, stream), 1..block.len());
        let start = block.partition_point(|item| item.place.stream < stream);
        let end = block.partition_point(|item| item.place.stream <= stream);
        let span = Span {
            first: if inner.contains(&start) {
                block[start].key()
            } else {
                known.first
            },
            last: if inner.contains(&end) {
                block[end - 1].key()
            } else {
                known.last
            },
        };
        if span != known {
            // Starting afresh also drops those of runs that have gone.
            if self.known.len() >= self.count_max {
                self.known.clear();
            }
            self.known.insert((stream, run), span);
        }
    }
}
