//! A set of numbers that takes memory for each run of them, not for each one.

use std::collections::BTreeMap;
use std::ops::Range;

/// The end of each run, by its first number. Runs neither overlap nor touch.
#[derive(Clone, Debug, Default)]
pub struct Runs(BTreeMap<u32, u32>);

impl Runs {
    /// Every number below `end`.
    pub fn below(end: u32) -> Self {
        Self(BTreeMap::from_iter((end > 0).then_some((0, end))))
    }

    /// The last run that starts at or before `number`.
    fn run_before(&self, number: u32) -> Option<Range<u32>> {
        let (&start, &end) = self.0.range(..=number).next_back()?;
        Some(start..end)
    }

    pub fn insert(&mut self, number: u32) {
        let start = match self.run_before(number) {
            Some(run) if run.contains(&number) => return,
            Some(run) if run.end == number => run.start,
            _ => number,
        };
        let end = self.0.remove(&(number + 1)).unwrap_or(number + 1);
        self.0.insert(start, end);
    }

    pub fn remove(&mut self, number: u32) {
        let Some(run) = self.run_before(number).filter(|run| run.contains(&number)) else {
            return;
        };
        if run.start == number {
            self.0.remove(&number);
        } else {
            self.0.insert(run.start, number);
        }
        if number + 1 < run.end {
            self.0.insert(number + 1, run.end);
        }
    }

    /// The least that is at least `number`.
    pub fn first_from(&self, number: u32) -> Option<u32> {
        match self.run_before(number) {
            Some(run) if run.contains(&number) => Some(number),
            _ => self.0.range(number..).next().map(|(start, _)| *start),
        }
    }

    pub fn into_numbers(self) -> impl Iterator<Item = u32> {
        self.0.into_iter().flat_map(|(start, end)| start..end)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn every_change_to_every_small_set_agrees_with_a_plain_set() {
        for members in 0..1_u32 << 7 {
            for (number, is_added) in (0..8).flat_map(|it| [(it, true), (it, false)]) {
                let (mut runs, mut plain) = (Runs::below(7), BTreeSet::from_iter(0..7));
                for absent in (0..7).filter(|it| members >> it & 1 == 0) {
                    runs.remove(absent);
                    plain.remove(&absent);
                }
                if is_added {
                    runs.insert(number);
                    plain.insert(number);
                } else {
                    runs.remove(number);
                    plain.remove(&number);
                }
                for from in 0..9 {
                    assert_eq!(runs.first_from(from), plain.range(from..).next().copied());
                }
                let ends = plain.iter().filter(|it| !plain.contains(&(**it + 1)));
                assert_eq!(runs.0.len(), ends.count());
                assert!(runs.into_numbers().eq(plain));
            }
        }
    }
}
