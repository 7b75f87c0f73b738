//! Finds loss, duplication and reordering in the records that a consumer receives.
//!
//! A *stream* is one producer's records in one partition. Its sequences must arrive as 0, 1, 2...

use std::collections::BTreeMap;

use serde::Serialize;

/// Past this many gaps in a stream, a record that comes late counts as lost and as duplicated.
const GAPS_MAX: usize = 4096;

/// Records that went wrong, by how.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Faults {
    pub lost: u64,
    pub duplicated: u64,
    pub reordered: u64,
    pub corrupt: u64,
}

impl Faults {
    pub(super) fn add(&mut self, other: Self) {
        self.lost += other.lost;
        self.duplicated += other.duplicated;
        self.reordered += other.reordered;
        self.corrupt += other.corrupt;
    }
}

#[derive(Default)]
struct Stream {
    next: u64,
    /// The start and end of each run of skipped sequences.
    gaps: BTreeMap<u64, u64>,
}

#[derive(Default)]
pub(super) struct Checker {
    /// By partition and producer tag.
    streams: BTreeMap<(u32, u32), Stream>,
    faults: Faults,
}

impl Checker {
    /// Says that a stream is read from its start. Any other is checked from its first record seen.
    pub(super) fn expect(&mut self, partition: u32, producer_tag: u32) {
        self.streams
            .insert((partition, producer_tag), Stream::default());
    }

    pub(super) fn see_corrupt(&mut self) {
        self.faults.corrupt += 1;
    }

    pub(super) fn see(&mut self, partition: u32, producer_tag: u32, sequence: u32) {
        let joined_late = || Stream {
            next: sequence.into(),
            gaps: BTreeMap::new(),
        };
        let stream = self
            .streams
            .entry((partition, producer_tag))
            .or_insert_with(joined_late);
        // Sequences wrap, so take the reading nearest to the one expected.
        let ahead = sequence.wrapping_sub(stream.next as u32) as i32;
        let sequence = stream.next.saturating_add_signed(ahead.into());
        if ahead >= 0 {
            if ahead > 0 && stream.gaps.len() < GAPS_MAX {
                stream.gaps.insert(stream.next, sequence);
            }
            self.faults.lost += ahead as u64;
            stream.next = sequence + 1;
            return;
        }
        match stream.gaps.range(..=sequence).next_back() {
            Some((&start, &end)) if sequence < end => {
                stream.gaps.remove(&start);
                let rest = [(start, sequence), (sequence + 1, end)];
                stream
                    .gaps
                    .extend(rest.into_iter().filter(|(start, end)| start < end));
                self.faults.lost -= 1;
                self.faults.reordered += 1;
            }
            _ => self.faults.duplicated += 1,
        }
    }

    /// For readers that were promised no order.
    pub(super) fn unordered(mut self) -> Self {
        self.faults.reordered = 0;
        self
    }

    /// `sent` gives the length of a stream, by partition and producer tag, or 0 if it is not known.
    pub(super) fn finish(&self, sent: impl Fn(u32, u32) -> u64) -> Faults {
        let mut faults = self.faults;
        for (&(partition, producer_tag), stream) in &self.streams {
            faults.lost += sent(partition, producer_tag).saturating_sub(stream.next);
        }
        faults
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Lost, duplicated and reordered, when five records were sent.
    fn faults(received: &[u32]) -> [u64; 3] {
        let mut checker = Checker::default();
        checker.expect(0, 9);
        received
            .iter()
            .for_each(|sequence| checker.see(0, 9, *sequence));
        let faults = checker.finish(|_, _| 5);
        [faults.lost, faults.duplicated, faults.reordered]
    }

    #[test]
    fn a_whole_stream_has_no_faults() {
        assert_eq!(faults(&[0, 1, 2, 3, 4]), [0, 0, 0]);
    }

    #[test]
    fn loss_is_caught_at_the_start_in_the_middle_and_at_the_end() {
        assert_eq!(faults(&[1, 2, 3, 4]), [1, 0, 0]);
        assert_eq!(faults(&[0, 3, 4]), [2, 0, 0]);
        assert_eq!(faults(&[0, 1]), [3, 0, 0]);
        assert_eq!(faults(&[]), [5, 0, 0]);
    }

    #[test]
    fn duplication_is_caught_and_does_not_hide_a_loss() {
        assert_eq!(faults(&[0, 1, 2, 1, 2, 3, 4, 4]), [0, 3, 0]);
        assert_eq!(faults(&[0, 1, 1, 3, 4]), [1, 1, 0]);
    }

    #[test]
    fn a_late_record_is_reordered_and_not_lost() {
        assert_eq!(faults(&[0, 4, 2, 1, 3]), [0, 0, 3]);
        assert_eq!(faults(&[0, 2, 1, 1, 3, 4]), [0, 1, 1]);
    }

    #[test]
    fn streams_are_checked_apart_and_across_a_wrap() {
        let mut checker = Checker::default();
        for sequence in [u32::MAX - 1, u32::MAX, 0, 2] {
            checker.see(0, 1, sequence);
            checker.see(1, 1, sequence);
            checker.see(1, 2, sequence);
        }
        assert_eq!(
            checker.finish(|_, _| 0),
            Faults {
                lost: 3,
                ..Faults::default()
            }
        );
    }
}
