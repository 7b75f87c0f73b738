//! One copy of each distinct set of topic settings. They take more memory than the rest of a topic,
//! and most topics have the same.

use std::sync::Arc;

use imbl::OrdMap;

use crate::definition::Topic;
use crate::footprint::{heap_bytes, shared_bytes};
use crate::settings::{Given, Settings};

/// A node of a [`Given`], which holds at least half a dozen settings.
const NODE_BYTES: usize = 640;

#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct SharedSettings {
    /// Each with how many topics have it.
    by_given: OrdMap<Arc<Given>, (Arc<Settings>, usize)>,
    pub bytes: usize,
}

pub(crate) fn bytes_of(
    Topic {
        definition,
        settings,
    }: &Topic,
) -> usize {
    let given = definition
        .given
        .iter()
        .flat_map(|(name, value)| [name, value]);
    let users = settings.read_acl.iter().chain(&settings.write_acl);
    let texts = given
        .chain(users)
        .map(|text| size_of::<String>() + heap_bytes(text.len()));
    128 + shared_bytes(size_of::<Settings>())
        + definition.given.len().div_ceil(6) * NODE_BYTES
        + texts.sum::<usize>()
}

impl SharedSettings {
    /// The bytes that [`Self::add`] would add.
    pub fn growth(&self, topic: &Topic) -> usize {
        match self.by_given.contains_key(&topic.given) {
            true => 0,
            false => bytes_of(topic),
        }
    }

    /// Makes `topic` use the copy that others have.
    pub fn add(&mut self, topic: &mut Arc<Topic>) {
        let Some((given, (settings, count))) = self.by_given.get_key_value_mut(&topic.given) else {
            self.bytes += bytes_of(topic);
            self.by_given
                .insert(topic.given.clone(), (topic.settings.clone(), 1));
            return;
        };
        *count += 1;
        let topic = Arc::make_mut(topic);
        (topic.definition.given, topic.settings) = (given.clone(), settings.clone());
    }

    pub fn remove(&mut self, topic: &Topic) {
        match self.by_given.get_mut(&topic.given) {
            Some((_, count @ 2..)) => *count -= 1,
            _ => {
                self.by_given.remove(&topic.given);
                self.bytes -= bytes_of(topic);
            }
        }
    }
}
