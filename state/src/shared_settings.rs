//! One copy of each distinct set of topic settings. They take more memory than the rest of a topic,
//! and most topics have the same.

use std::sync::Arc;

use imbl::OrdMap;

use crate::definition::Topic;
use crate::settings::{Given, Settings};

#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct SharedSettings {
    /// Each with how many topics have it.
    by_given: OrdMap<Arc<Given>, (Arc<Settings>, usize)>,
    pub bytes: usize,
}

impl SharedSettings {
    /// The bytes that [`Self::add`] would add.
    pub fn growth(&self, topic: &Topic) -> usize {
        match self.by_given.contains_key(&topic.given) {
            true => 0,
            false => topic.settings_bytes(),
        }
    }

    /// Makes `topic` use the copy that others have.
    pub fn add(&mut self, topic: &mut Arc<Topic>) {
        let Some((given, (settings, count))) = self.by_given.get_key_value_mut(&topic.given) else {
            self.bytes += topic.settings_bytes();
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
                self.bytes -= topic.settings_bytes();
            }
        }
    }
}
