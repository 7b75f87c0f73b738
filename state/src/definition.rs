//! One topic: its stored definition, its parsed settings, and where its partitions are.

use std::sync::Arc;

use millrace_model::{LaneId, PartitionId, TopicId};
use serde::{Deserialize, Serialize};

use crate::error::Error;
use crate::footprint::{heap_bytes, map_row_bytes, shared_bytes};
use crate::settings::{Given, Settings};

/// A node of a [`Given`], which holds at least half a dozen settings.
const NODE_BYTES: usize = 640;

/// Between the names of a dead-letter topic's sources.
pub(crate) const SOURCE_SEPARATOR: &str = ",";

/// Where a partition lives.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Placement {
    pub id: PartitionId,
    pub lane: LaneId,
}

/// The stored form of a topic.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Definition {
    pub id: TopicId,
    pub name: String,
    /// Rises with every change to the partitions or to a setting's value.
    pub revision: u64,
    /// Rises with every truncation.
    pub lifecycle_epoch: u64,
    /// The revision that the last truncation replaced. It identifies a retry of that truncation.
    pub truncated_revision: Option<u64>,
    pub partitions: Vec<Placement>,
    pub given: Arc<Given>,
    /// Set for a dead-letter topic, to its [`Definition::sources`] and the group that it serves.
    pub dead_letters_of: Option<(String, String)>,
}

impl Definition {
    /// The names of the topics whose records it holds copies of.
    pub fn sources(&self) -> impl Iterator<Item = &str> {
        let lists = self.dead_letters_of.iter();
        lists.flat_map(|(names, _)| names.split_terminator(SOURCE_SEPARATOR))
    }
}

/// A topic's definition, with its settings parsed.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(try_from = "Definition")]
pub struct Topic {
    pub definition: Definition,
    pub settings: Arc<Settings>,
}

impl std::ops::Deref for Topic {
    type Target = Definition;

    fn deref(&self) -> &Definition {
        &self.definition
    }
}

impl TryFrom<Definition> for Topic {
    type Error = Error;

    fn try_from(definition: Definition) -> Result<Self, Error> {
        Self::new(definition)
    }
}

impl Serialize for Topic {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.definition.serialize(serializer)
    }
}

impl Topic {
    /// Parses the definition's settings.
    pub fn new(definition: Definition) -> Result<Self, Error> {
        Ok(Self {
            settings: Settings::from_given(&definition.given)?.into(),
            definition,
        })
    }

    /// About the microseconds that it takes to decode and store it. Batches are bounded by this.
    pub fn weight(&self) -> usize {
        let given = self.given.values().map(|value| 1 + value.len() / 32);
        4 + self.partitions.len() / 32 + given.sum::<usize>()
    }

    /// About the memory that it takes in the catalog, apart from its settings.
    pub fn bytes(&self) -> usize {
        let rows = map_row_bytes::<Arc<str>, usize>() + map_row_bytes::<TopicId, usize>();
        let source = (self.dead_letters_of.as_ref()).map_or(0, |(topic, group)| {
            rows * self.sources().count() + 2 * shared_bytes(topic.len()) + heap_bytes(group.len())
        });
        rows + source
            + shared_bytes(size_of::<Self>())
            + heap_bytes(self.name.len())
            + shared_bytes(self.name.len())
            + heap_bytes(size_of_val(&self.partitions[..]))
    }

    /// What its settings take in memory, if no other topic has the same.
    pub fn settings_bytes(&self) -> usize {
        let given = self.given.iter().flat_map(|(name, value)| [name, value]);
        let users = self
            .settings
            .read_acl
            .iter()
            .chain(&self.settings.write_acl);
        let texts = given
            .chain(users)
            .map(|text| size_of::<String>() + heap_bytes(text.len()));
        128 + shared_bytes(size_of::<Settings>())
            + self.given.len().div_ceil(6) * NODE_BYTES
            + texts.sum::<usize>()
    }

    /// The partition that clients know by `number`.
    pub fn partition(&self, number: i64) -> Result<Placement, Error> {
        usize::try_from(number)
            .ok()
            .and_then(|index| self.partitions.get(index).copied())
            .ok_or(Error::PartitionNotFound { partition: number })
    }
}
