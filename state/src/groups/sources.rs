//! The topics that a Wire v2 group has found, which its generations share.

use millrace_model::TopicId;
use std::ops::Range;

/// What a group, a member or a topic takes in memory beside its name.
pub(super) const ITEM_BYTES: usize = 96;

/// A topic that a subscription covers.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Source {
    pub topic: TopicId,
    pub name: String,
    /// Where its partitions are among all of the group's.
    pub(super) places: Range<usize>,
}

impl Source {
    pub fn partitions(&self) -> usize {
        self.places.len()
    }
}

#[derive(Debug, Default, PartialEq, Eq)]
pub(super) struct Sources {
    /// In the order of their names.
    pub all: Vec<Source>,
    /// About the memory that they take.
    pub bytes: usize,
}

impl Sources {
    pub fn push(&mut self, topic: TopicId, name: String, partitions: usize) {
        let first = self.all.last().map_or(0, |last| last.places.end);
        self.bytes += ITEM_BYTES + name.len();
        self.all.push(Source {
            topic,
            name,
            places: first..first + partitions,
        });
    }

    /// The places of all partitions: those numbered 0, then those numbered 1, and so on.
    pub fn places_by_number(&self) -> Vec<usize> {
        let mut left = Vec::from_iter(self.all.iter().map(|source| source.places.clone()));
        let mut places = Vec::with_capacity(left.last().map_or(0, |last| last.end));
        while left.len() > 1 {
            left.retain_mut(|rest| rest.next().map(|place| places.push(place)).is_some());
        }
        places.extend(left.into_iter().flatten());
        places
    }
}
